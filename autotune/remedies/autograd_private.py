"""What `loss_terms` needs of autograd's private API.

`tests/remedies/test_loss_terms.py` fails when torch moves it.
"""

from typing import Any

import torch


def saved(node: Any, name: str) -> Any:
    """What the node has kept of its operation's argument, or None if it has no such one."""
    return getattr(node, f"_saved_{name}", None)


def blank_gradient(node: Any, output: int) -> torch.Tensor:
    """Zeros like that result of the node's operation."""
    known = node._input_metadata[output]
    return torch.zeros(tuple(known.shape), dtype=known.dtype, device=known.device)


def shape_of(node: Any, output: int = 0) -> torch.Size:
    return torch.Size(node._input_metadata[output].shape)
