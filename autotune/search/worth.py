"""What each change of a winner is worth, from all that the search has timed by its end."""

import math
from collections.abc import Iterable

from .evidence import Evidence
from .finalist import Finalist
from .space import Space, choice_of, identity


def worth_of(
    finalist: Finalist, winners: Iterable[Finalist], space: Space, evidence: Evidence
) -> dict[str, float]:
    """By dimension. One that is missing is needed to fit in memory, or was not weighed."""
    config, ratio, choice = finalist.config, finalist.ratio, choice_of(finalist.config)
    confirmed = {identity(each.config): each.ratio.estimate for each in winners if each.ratio}
    confirmed[identity({})] = 1.0
    worth: dict[str, float] = {}
    for name in sorted(choice, key=lambda each: len(space.dependants(config, each))):
        without = space.without(config, name)
        if ratio and without is not None and identity(without) in confirmed:
            gain = ratio.estimate / confirmed[identity(without)]
        elif name in finalist.weighed:
            gain = evidence.overall(*finalist.weighed[name]).typical
        else:
            continue
        # It has the share that is left by the changes which need it.
        worth[name] = gain / math.prod(worth.get(n, 1) for n in space.dependants(config, name))
    if not (ratio and finalist.wins):
        return worth
    # Noise may put a change that was kept outside that range.
    return {name: min(max(each, 1.0), ratio.estimate) for name, each in worth.items()}
