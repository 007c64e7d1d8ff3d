"""Find out why distributed PyTorch training is slow, and make it faster."""

# Every Python process of a job imports this file as it starts, so it imports nothing itself.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api import Probe, apply

__all__ = ["Probe", "apply"]


def __getattr__(name: str) -> object:
    if name in __all__:
        from . import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
