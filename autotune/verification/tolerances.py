"""Every bound that a verdict rests on. Errors are relative: a distance divided by a size."""

from collections.abc import Iterable

# What a change in the order of sums may do to the first gradient, by the coarsest format in use.
_ROUNDING = {"float64": 1e-9, "float32": 1e-4, "tf32": 2e-3, "float16": 2e-3, "bfloat16": 1e-2}
_FLOAT8 = 5e-2
# After the first update the weights differ too, and Adam magnifies that.
_LATER, _MOST_LATER = 10, 0.1

# How many times the reference's distance from its own repeat is added to a tolerance.
MARGIN = 4
# How much further off a single tensor may be than the model as a whole.
PER_TENSOR = 5
# One sign that Adam takes otherwise moves a small tensor far: by up to this many noise floors.
FLIPPED_SIGN = 50
# With a tolerance above this, a pass would show nothing.
DECISIVE = 0.25

# A difference below this may be one ReLU that rounding flipped, so the floor is measured again.
NEAR_MISS = 0.05
# From other first weights, a gap within this factor persists, and one below this share is gone.
PERSISTS, VANISHES = 2, 0.1

SETTINGS = 1e-6
REPLICAS = 1e-6
# A saved tensor that is no weight, such as a moment: enough to tell one that is stale or partial.
SAVED = 0.25
# A tensor this much smaller than the model as a whole is rounding error itself.
NEGLIGIBLE = 1e-7
# What storing a weight adds to the distance it has moved, relative to the weight itself.
STORAGE = 2.5e-7

# A lossy config: the first gradient, those that follow, and the distance the weights have moved.
LOSSY_FIRST, LOSSY_LATER, LOSSY_MOVEMENT = 0.1, 0.25, 0.75
LOSSY_TENSOR = 0.75
LOSSY_UPDATES = 5
# Rounding that a deep net amplifies turns the gradient, and changes its norm by less than this.
TURNED_NORM = 0.25

# Against other random draws: a distance of more than this many times theirs is a difference, and
# so is a gradient's norm that is off by this share plus this many standard errors, up to the last.
DRAWS_MARGIN = 2
SCALE_SLACK, SCALE_ERRORS, SCALE_DECISIVE = 0.05, 3, 0.4


def rounding(arithmetic: Iterable[str], first: bool) -> float:
    known = [_FLOAT8 if name.startswith("float8") else _ROUNDING.get(name) for name in arithmetic]
    coarsest = max(filter(None, known), default=_ROUNDING["float32"])
    return coarsest if first else min(coarsest * _LATER, _MOST_LATER)
