"""Prints what a script can tell of how it was started."""

import json
import os
import sys

names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "OMP_NUM_THREADS")
seen = {
    "argv": sys.argv,
    "name": __name__,
    "file": __file__,
    "package": __package__,
    "main": sys.modules["__main__"].__dict__ is globals(),
    "cwd": os.getcwd(),
    "path": sys.path,
    "variables": {name: os.environ.get(name) for name in names},
}
os.write(1, f"{json.dumps(seen)}\n".encode())
