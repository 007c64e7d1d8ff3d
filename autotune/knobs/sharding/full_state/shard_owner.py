"""What the guards know of a sharder whose parameters are DTensors."""

from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from ....probes.runtime.events import Runtime
from ..held_model import HeldModel
from ..optimizer_state import Checkpoints
from ..sharder import Sharder
from .tensors import FullTensors

Model = TypeVar("Model", bound=HeldModel)


class ShardOwner(Sharder, Generic[Model]):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.checkpoints = Checkpoints(self)
        self.full_tensors = FullTensors(self)
        self.sharded: WeakSet[Model] = WeakSet()
        self.hook_keys: set[int] = set()
        self.shard_group: Any = None
        # In torch's own code for an update.
        self.updating = False

    @property
    @abstractmethod
    def passing(self) -> bool:
        """Whether all ranks are in a training pass."""

    @abstractmethod
    def update(self, doing: str) -> AbstractContextManager[None]:
        """For code that knows what a shard is."""
