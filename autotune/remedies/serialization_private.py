"""The private parts of `torch.serialization` that the checkpoint remedies use.

`tests/remedies/test_checkpoints.py` fails when torch moves one of them.
"""

import pickle
from typing import Any

from torch import serialization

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
