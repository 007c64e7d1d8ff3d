"""Times two configs in turn. A trial's step time is given at the pace of its rival's own."""

import itertools
import math
from collections.abc import Callable

from ..reports.search import Trial
from .blocks import Blocks
from .evidence import Evidence, Margin
from .objective import CLEARLY_WORSE
from .space import MIN_GAIN, choice_of
from .speedups import CLEAR_GAIN, Speedups
from .trial_runner import Config, Measurement

# The block that describes the trial, and its step time unless that block has failed.
Timed = tuple[Measurement, float | None]
# For a single change. Screening times it further, together with the others that are in doubt.
_FIRST_PAIRS = 2


class Pairing:
    def __init__(self, blocks: Blocks, margin: Margin, has_time: Callable[[], bool]) -> None:
        self._blocks, self._has_time = blocks, has_time
        self.evidence = Evidence(blocks, margin)
        self._doubts_the_machine = True

    def beside(self, title: str, config: Config, rival: Trial, spare_s: float) -> Timed:
        """Between two blocks of the rival, and again while that leaves it open."""
        assert rival.step_ms is not None
        blocks, evidence = self._blocks, self.evidence
        before_ms = blocks.just_before(title, rival.config)
        first = measured = blocks.measure(title, config, before_ms, traced=True)
        old, new = choice_of(rival.config), choice_of(config)
        is_single = sum(old.get(name) != new.get(name) for name in old | new) == 1
        ratios: list[float] = []
        for pairs in itertools.count(1):
            if measured.step_ms is None:
                return measured, None
            if pairs == 1 and blocks.speedups([before_ms / measured.step_ms]).is_clear:
                ratios.append(before_ms / measured.step_ms)
                break
            after_ms = blocks.rival_ms(title, rival.config)
            # If the machine's pace has jumped, there is no telling on which side this block lay.
            jumped = abs(math.log(after_ms / before_ms)) > math.log(CLEAR_GAIN)
            may_gain = max(before_ms, after_ms) > MIN_GAIN * measured.step_ms
            if not (pairs == 1 and jumped and may_gain):
                ratios.append(math.sqrt(before_ms * after_ms) / measured.step_ms)
                known = evidence.pooled(rival.config, config, ratios, gains=False)
                is_open = known.is_open(gains=False) and blocks.are_cheap()
                most = _FIRST_PAIRS if is_single else blocks.most_pairs(after_ms, spare_s)
                if not (is_open and len(known.ratios) < most and self._has_time()):
                    break
            # Were these to give up as well, the quick ones would be timed again and the slow kept.
            before_ms, measured = after_ms, blocks.measure(title, config)
        ratio = evidence.pooled(rival.config, config, ratios, gains=False).typical
        evidence.add(rival.config, config, ratios)
        if ratio * CLEARLY_WORSE >= 1 and first.peak_bytes is None and not first.cut_short:
            # It has given up without a trace, and so without a memory peak.
            compile_ms, first = first.compile_ms, blocks.measure(title, config, traced=True)
            first.compile_ms = compile_ms
        return first, first.step_ms and rival.step_ms / ratio

    def weigh(
        self,
        title: str,
        slower: Config,
        faster: Config,
        has_time: Callable[[], bool],
        spare_s: float,
    ) -> Speedups:
        """The first's step time over the second's, in as many pairs as it takes to tell."""
        blocks = self._blocks
        ratios: list[float] = []
        while True:
            # Forth and back, so that neither always runs first.
            if len(ratios) % 2:
                slower_ms, faster_ms = blocks.ms(title, slower), blocks.ms(title, faster)
            else:
                faster_ms = (blocks.ms if ratios else blocks.just_before)(title, faster)
                slower_ms = blocks.ms(title, slower)
            ratios.append(slower_ms / faster_ms)
            known = self.evidence.pooled(slower, faster, ratios, gains=True)
            if len(ratios) == 1:
                repeats = self.evidence.repeats_a_gain(slower, faster, ratios[0])
                is_open = not (repeats or blocks.speedups(ratios).is_clear)
            else:
                is_open = known.is_open(gains=True) and blocks.are_cheap()
            most = blocks.most_pairs(faster_ms, spare_s)
            if not (is_open and len(known.ratios) < most and has_time()):
                self.evidence.add(slower, faster, ratios)
                return known

    def apart(self, title: str, config: Config, rival: Trial | None) -> Timed:
        """In a launch that cannot switch to the rival, so against that one's latest launch."""
        latest = list(self._blocks.by_launch(rival.config).values())[-1:] if rival else []
        measured = self._blocks.measure(title, config, traced=True)
        if not (rival and rival.step_ms and measured.step_ms):
            return measured, measured.step_ms
        rival_ms = latest[0] if latest else rival.step_ms
        if self._doubts_the_machine and measured.step_ms > CLEARLY_WORSE * rival_ms:
            self._doubts_the_machine = False
            rival_ms = self._blocks.ms(title, rival.config)
        return measured, rival.step_ms * measured.step_ms / rival_ms
