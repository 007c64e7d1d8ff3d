"""`verify --record`: makes each run of the reference that a later comparison may ask for."""

import contextlib
import dataclasses
import math
import shutil

from ..errors import AutotuneError
from ..knobs.base import Config
from ..probes.fingerprint.format import Draws
from ..reports.record import Record
from ..verification import parts
from ..verification.numerics import Comparison, Inconclusive
from ..verification.pair import PINNINGS, checks_of, matters, require_repeatable
from ..verification.run_cache import RunCache
from ..verification.runner import RunFailed, Runner
from ..verification.runs import Run, distances, ratio, sizes, total
from ..verification.steadying import require_low_floor, steadily
from .dropout import with_dropout_seen
from .packing import OTHER_START, Key
from .store import without_absolute_paths, write_record
from .timing import TimingRunner

# Enough for a GAN's generator, which steps once in five or ten updates of its critic.
_UPDATES_FOR_ALL_OPTIMIZERS = 15


def record(runner: Runner, config: Config, updates: int) -> Record:
    """Into the folder above the runner's own. That one is removed, unless a run has failed."""
    timed = TimingRunner(runner, config)
    cache = RunCache(timed.run, config, updates)
    cache.locates_dropout = True
    logs = f"The script's output is in {runner.folder}: delete that to record there again."
    try:
        found = steadily(cache, lambda: _runs(cache), not parts.lowers_precision(config))
        timed.complete()
    except RunFailed as error:
        raise error.failure.declined or AutotuneError(
            f"{error.failure.as_error()}\n\nNothing was recorded. {logs}"
        ) from None
    except Inconclusive as error:
        raise AutotuneError(f"nothing was recorded, since the script {error}. {logs}") from None
    runs = found.result
    for nudge in (0, 1) if found.why else ():
        runs[Key("natural", nudge, unsteadied=True)] = cache.reference_run("natural", nudge)
    reference = runs[Key("natural")]
    described = Record(
        command=without_absolute_paths(runner.launcher.target.arguments()),
        config=_portable(config),
        lossy=parts.lossy_part(config),
        world_size=reference.world_size,
        updates=cache.updates,
        fixed_seeds=cache.fixes_seeds,
        kept_seeds=cache.kept_seeds,
        steadying=found.way,
        noise_floor=_noise_floor(reference, runs[Key("natural", 1)]),
        timing=timed.timing,
    )
    shutil.rmtree(runner.folder)
    return write_record(runner.folder.parent, described, runs)


def _runs(cache: RunCache) -> dict[Key, Run]:
    cache.outlast_overflows("natural")
    first = cache.reference_run("natural")
    if first.idle_optimizers and not first.ended:
        cache.updates = max(cache.updates, _UPDATES_FOR_ALL_OPTIMIZERS)
    cache.make_streams_repeatable()
    runs: dict[Key, Run] = {}

    def keep(draws: Draws) -> Comparison:
        reference, repeat = cache.reference_run(draws), cache.reference_run(draws, nudge=1)
        require_repeatable(reference, repeat)
        if cache.may_steady:
            require_low_floor(reference, repeat)
        # If not even its own repeat can be judged, no edit could be.
        checks_of(Comparison(reference, repeat, repeat), lossy=False)
        mirrored = cache.reference_run(draws, nudge=-1)
        seen = with_dropout_seen(cache, cache.reference, draws, reference)
        runs.update({Key(draws): seen, Key(draws, 1): repeat, Key(draws, -1): mirrored})
        return Comparison(reference, repeat, reference, mirrored)

    def keep_other_start(draws: Draws) -> None:
        # Without it a near miss is inconclusive, and all else can still be judged.
        with contextlib.suppress(RunFailed):
            run, rates = cache.reference_run(draws, start=OTHER_START), runs[Key(draws)].dropout
            runs[Key(draws, start=OTHER_START)] = dataclasses.replace(run, dropout=rates)

    comparison = keep("natural")
    # This run has all pinnings at once, so if it is like the script's own then each of them is.
    if matters(comparison, cache.reference_run("redrawn")):
        for draws in PINNINGS:
            if matters(comparison, cache.reference_run(draws)):
                comparison = keep(draws)
        if matters(comparison, cache.reference_run("redrawn")):
            runs[Key("redrawn")] = cache.reference_run("redrawn")
    # A miss is followed to the most pinned runs, so only there is a flip looked for.
    keep_other_start(next((d for d in reversed(PINNINGS) if Key(d) in runs), "natural"))
    if first.autocasts:
        # It may not fit in fp32, or have kernels that need half precision.
        with contextlib.suppress(RunFailed, Inconclusive):
            keep("unrounded")
            keep_other_start("unrounded")
    return runs


def _noise_floor(reference: Run, repeat: Run) -> float | None:
    gaps = [
        ratio(total(distances(again.gradients, step.gradients)), total(sizes(step.gradients)))
        for step, again in zip(reference.sketched, repeat.sketched, strict=False)
    ]
    return max(filter(math.isfinite, gaps), default=None)


def _portable(config: Config) -> dict[str, object]:
    def value(each: object) -> object:
        if isinstance(each, dict):
            return _portable(each)
        if isinstance(each, list):
            return list(map(value, each))
        return without_absolute_paths([each])[0] if isinstance(each, str) else each

    return {key: value(each) for key, each in config.items()}
