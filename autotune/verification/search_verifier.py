"""Verifies in as few launches as it can, since a search has the reference with fixed draws."""

from msgspec.structs import replace

from .. import knobs
from ..knobs.base import Config
from ..reports.verification import Verification
from . import parts, verdicts
from .numerics import AmplifiedRounding, Inconclusive
from .run_cache import Launch, RunCache
from .runner import NoReference
from .runs import Run
from .verifier import UPDATES, ConfigChecker


def needs_own_draws(config: Config, reference: Run | None = None) -> bool:
    """Whether fixed draws might hide what the config does. `reference` is a run with those."""
    used, exact = knobs.used_by(config), knobs.effect_of(config) == "exact"
    if "script_args" in config or any(knob.updates_to_react(config[knob.key]) for knob in used):
        return True
    if exact and not all(knob.leaves_draws for knob in used):
        return True
    if reference is None:
        return False
    if reference.first_not_finite() or (any(reference.streams) and parts.data_part(config)):
        return True
    # Dropout only changes values. Other noise may skip a layer, which its fixed pattern never does.
    # And ranks with the same samples would hide a wrong gradient sync.
    return exact and (reference.ranks_alike or not reference.only_dropout)


class SearchVerifier(ConfigChecker):
    """The search starts the runs. A config that may change the draws is never shown to be exact."""

    def __init__(self, launch: Launch, reference: Config) -> None:
        super().__init__(RunCache(launch, reference, UPDATES))

    def _judge(self, blank: Verification) -> Verification:
        config = blank.config
        if self._starts_fixed(config):
            try:
                evidence = self._pair(config).with_draws_fixed()
                result = verdicts.compared(blank, self._without_autocast(config, evidence))
                return result if self._may_redraw(config) else replace(result, effect="exact")
            except AmplifiedRounding:
                raise  # It would round as much with its own draws.
            except Inconclusive:
                pass
        return super()._judge(blank)

    def _starts_fixed(self, config: Config) -> bool:
        runs = self._runs
        # What stands in for the script's own settings may change the draws too.
        keys = {**runs.reference, **config}
        try:
            if needs_own_draws(keys) or needs_own_draws(keys, runs.reference_run("fixed")):
                return False
            runs.outlast_overflows("fixed")
            if any(runs.reference_run("fixed").streams):
                runs.fix_seeds_unless_repeated(runs.config_run(config, "fixed"), "fixed")
            # With fixed seeds too, the ranks may have become alike.
            return not needs_own_draws(keys, runs.reference_run("fixed"))
        except NoReference:
            return False
