"""A warm parent whose ranks are cheaper still, and less like cold ones, than a search's."""

import gc
import importlib
import socket
import sys

from autotune.launch.local.warm import WarmParent, serve

# Each rank that compiles would otherwise import these, which takes longer than its compiling.
COMPILER = "torch._inductor.compile_fx", "torch._dynamo.repro.after_dynamo"


class FrozenParent(WarmParent):
    def __init__(self, *modules):
        self.program = __file__, *modules
        super().__init__()


if __name__ == "__main__":
    *modules, descriptor = sys.argv[1:]
    for name in modules:
        importlib.import_module(name)
    # A rank that walks the collector's objects would copy every page that these lie on.
    gc.freeze()
    serve(socket.socket(fileno=int(descriptor)))
