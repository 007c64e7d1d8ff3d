"""What `balance` needs of torch's private API. `test_balance.py` fails if it moves."""

from typing import Any

from torch import overrides


def batch_sampler_of(iterator: Any) -> Any:
    return iterator._index_sampler


def draw_from(iterator: Any, batches: Any) -> None:
    iterator._index_sampler, iterator._sampler_iter = batches, iter(batches)


def current_pass(iterator: Any) -> Any:
    return iterator._sampler_iter


def remove_mode(mode: Any) -> None:
    """Wherever it is: the script may have entered a mode of its own since, as `torch.device`."""
    modes = overrides._get_current_function_mode_stack()
    if mode in modes:
        for _ in modes:
            overrides._pop_mode()
        for other in modes:
            if other is not mode:
                overrides._push_mode(other)
