"""Every use of torch's private API by the remedies.

The tests in `tests/remedies/` fail when torch moves one of them.
"""

import pickle
from typing import Any

import torch
from torch import serialization
from torch.nn.parallel import DistributedDataParallel

OPEN_ARCHIVE = "_open_zipfile_writer"


def serialize(obj: object, archive: object) -> None:
    """Pickle as `torch.save` does, and hand each record to `archive.write_record`."""
    serialization._save(obj, archive, pickle, serialization.DEFAULT_PROTOCOL, False)


def stock_archive(file: Any) -> Any:
    """torch's own writer, which has `write_record` and `write_end_of_file`."""
    return serialization._open_zipfile_writer_buffer(file).file_like


def skips_data() -> bool:
    """Inside `torch.serialization.skip_data`, which leaves holes for the script to fill."""
    return bool(serialization._serialization_tls.skip_data)


def saved(node: Any, name: str) -> Any:
    """What the node has kept of its operation's argument, or None if it has no such one."""
    return getattr(node, f"_saved_{name}", None)


def blank_gradient(node: Any, output: int) -> torch.Tensor:
    """Zeros like that result of the node's operation."""
    known = node._input_metadata[output]
    return torch.zeros(tuple(known.shape), dtype=known.dtype, device=known.device)


def shape_of(node: Any, output: int = 0) -> torch.Size:
    return torch.Size(node._input_metadata[output].shape)


def version_of(tensor: torch.Tensor) -> int:
    """Goes up with every change in place."""
    return 0 if tensor.is_inference() else tensor._version


def leave_out_of_ddp(model: torch.nn.Module, names: list[str]) -> None:
    """Call it before the wrap. DDP then neither broadcasts nor reduces these parameters."""
    already = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, [*already, *names])
