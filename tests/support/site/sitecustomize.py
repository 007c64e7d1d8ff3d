"""For each Python that the tests start."""

import atexit
import gc
import os
import sys
import time

# Collecting garbage takes a third of a brief one's time.
gc.set_threshold(100_000)
atexit.register(gc.freeze)


@atexit.register
def let_gloo_finish():
    """A thread of gloo's that wants the GIL while Python shuts down aborts the process.

    Ranks under autotune must see to that themselves.
    """
    if "torch" in sys.modules and "autotune.launch.in_rank.teardown" not in sys.modules:
        time.sleep(0.2 * any(name.startswith("pt_gloo") for name in thread_names()))


def thread_names():
    for thread in os.listdir("/proc/self/task") if sys.platform == "linux" else ():
        try:
            with open(f"/proc/self/task/{thread}/comm") as file:
                yield file.read()
        except OSError:
            pass  # It has ended.
