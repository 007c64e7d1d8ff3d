"""The name and colour of each budget part, for every view."""

from typing import NamedTuple

from .summary import Part


class Look(NamedTuple):
    label: str
    color: str
    # Stands in for the colour where there is none.
    letter: str


# Okabe and Ito's palette, with Paul Tol's wine as the ninth: all stay apart for colour-blind
# readers. Useful work is cool, and lost time is warm.
PALETTE: dict[Part, Look] = {
    "data": Look("data", "#E69F00", "D"),
    "forward": Look("forward", "#56B4E9", "F"),
    "backward": Look("backward", "#0072B2", "B"),
    "optimizer": Look("optimizer", "#009E73", "O"),
    "comm_transfer": Look("transfer", "#CC79A7", "T"),
    "comm_wait": Look("wait", "#D55E00", "W"),
    "checkpoint": Look("saving", "#F0E442", "S"),
    "gc": Look("gc", "#882255", "G"),
    "other": Look("other", "#999999", "."),
}

# A kind of memory has the colour of the part that allocates it. The fifth is Paul Tol's sand.
MEMORY_COLORS = {
    "parameters": "#DDCC77",
    "optimizer": PALETTE["optimizer"].color,
    "other": PALETTE["other"].color,
    "gradients": PALETTE["backward"].color,
    "activations": PALETTE["forward"].color,
}
