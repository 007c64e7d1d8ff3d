"""Lets gloo's threads free the last collective's tensors before a rank forks a loader worker.

On an early Python 3.11, a child that is forked while such a thread asks for the GIL deadlocks
(python/cpython#112275). A search, and a config with workers, fork far more often than the script.
"""

import os
import sys
import time

from ...probes.runtime.ranks import distributed

IS_AFFECTED = (3, 11) <= sys.version_info < (3, 11, 10)
_PAUSE_S = 0.002


def pause_before_forks() -> None:
    if IS_AFFECTED:
        os.register_at_fork(before=_pause)


def _pause() -> None:
    if distributed():
        time.sleep(_PAUSE_S)
