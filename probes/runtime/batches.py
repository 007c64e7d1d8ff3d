"""Tells the batches that are trained on from those that are only evaluated."""

from typing import Generic, TypeVar

from .events import Call

Batch = TypeVar("Batch")


class PendingBatches(Generic[Batch]):
    """What has been fetched, and has yet to show its use. Subscribe both methods that take a call.

    A training batch may go through a frozen model first. So it counts as evaluated only when the
    next fetch comes, with no training pass in between.
    """

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.evaluated = False

    def fetching(self, call: Call) -> None:
        if self.evaluated:
            self.take()

    def inference(self, call: Call) -> None:
        self.evaluated = True

    def take(self) -> list[Batch]:
        """Call as training uses them."""
        taken, self.batches, self.evaluated = self.batches, [], False
        return taken
