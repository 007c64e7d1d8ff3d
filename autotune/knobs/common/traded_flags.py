"""Which of the script's flags size its micro-batches, and the values that keep its global batch."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from ...probes.flags.names import canonical, counts_micro_batches, counts_samples, words_of

if TYPE_CHECKING:
    from ...reports.summary import Summary

_EVALUATION = {"eval", "val", "valid", "validation", "test"}
_WHOLE_UPDATE = {"global", "total", "effective"}


class TradedFlag(NamedTuple):
    """An item of `accumulation_args`: `name`, or `name/2` if two ranks share what it counts."""

    name: str
    ranks: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        name, _, ranks = text.rpartition("/")
        return cls(name, int(ranks)) if name and ranks.isdecimal() else cls(text)

    def __str__(self) -> str:
        return f"{self.name}/{self.ranks}" if self.ranks else self.name

    def in_this_job(self) -> Self:
        """The written number stands where no launcher says another, as before `mp.spawn`."""
        ranks = os.environ.get("WORLD_SIZE", "")
        return self._replace(ranks=int(ranks)) if self.ranks and ranks.isdecimal() else self


def traded_values(
    flags: Sequence[TradedFlag], batch: int, accumulate: int, steps: int
) -> tuple[int, int]:
    """The two flags' values for `steps` micro-batches on each rank, or ValueError."""
    batch_ranks, accumulate_ranks = (flag.ranks or 1 for flag in flags)
    if batch % batch_ranks or accumulate % accumulate_ranks:
        raise ValueError(f"the script's flags, {batch} and {accumulate}, do not divide among ranks")
    samples = batch // batch_ranks * (accumulate // accumulate_ranks)
    if samples % steps:
        raise ValueError(f"a rank's {samples} samples do not divide into {steps} micro-batches")
    return samples // steps * batch_ranks, steps * accumulate_ranks


def micro_batch_size(baseline: "Summary") -> int | None:
    if not baseline.global_batch or baseline.setup is None:
        return None
    return baseline.global_batch // (baseline.world_size * max(baseline.setup.micro_batches, 1))


def recognised_flags(baseline: "Summary") -> list[str] | None:
    """The batch and accumulation flags: named as usual, and with the values that were measured."""
    if baseline.setup is None:
        return None
    passes, found = baseline.setup.micro_batches, []
    # Without accumulation, nothing tells a micro-batch's size from that of the whole update.
    unwanted = _EVALUATION | (_WHOLE_UPDATE if passes == 1 else set())
    for is_named, measured in (
        (counts_samples, micro_batch_size(baseline)),
        (counts_micro_batches, passes),
    ):
        names = [n for n in baseline.setup.flags if is_named(n) and not unwanted & {*words_of(n)}]
        flags = [flag for name in names if (flag := _matching(name, measured, baseline))]
        if not flags:
            return None
        found.append(str(min(flags, key=_unlikeliness)))
    return found


def with_ranks(written: Sequence[str], baseline: "Summary") -> list[str]:
    """Flags that the user has named, with the ranks that the baseline shows to share them."""
    passes = baseline.setup.micro_batches if baseline.setup else None
    measured = micro_batch_size(baseline), passes
    pairs = zip(written, measured, strict=True)
    return [str(_matching(name, count, baseline) or name) for name, count in pairs]


def recorded_name(name: str, baseline: "Summary") -> str | None:
    """Under which name the baseline has a flag: argparse's `dest` may differ from its option."""
    if baseline.setup is None:
        return None
    options = {prefix[:-1]: each for each, prefix in baseline.setup.flag_prefixes.items()}
    names = options | {each: each for each in baseline.setup.flags}
    return {canonical(alias): each for alias, each in names.items()}.get(canonical(name))


def _matching(name: str, measured: int | None, baseline: "Summary") -> TradedFlag | None:
    recorded = recorded_name(name, baseline)
    if recorded is None or baseline.setup is None or not measured:
        return None
    value, ranks = baseline.setup.flags[recorded], baseline.world_size
    if value == measured:
        return TradedFlag(name)
    return TradedFlag(name, ranks) if value == measured * ranks else None


def _unlikeliness(flag: TradedFlag) -> tuple[bool, bool, bool, int]:
    whole = bool(_WHOLE_UPDATE & {*words_of(flag.name)})
    return bool(flag.ranks), whole, "train" not in flag.name, len(flag.name)
