"""Does seeded random things to the folders in the working folder, and prints all that it sees."""

import glob
import os
import random
import shutil
import sys
from pathlib import Path


def some_path():
    parts = random.choices(["a", "b", "f", "link"], k=random.choice([1, 1, 1, 2, 2, 3]))
    return "/".join(parts)


def write(path, mode):
    with open(path, mode) as file:
        file.write(str(random.random())[: random.randint(3, 9)])


def symlink(path):
    os.symlink(random.choice(["a", "b", "f", "a/f", os.path.abspath("b")]), path)


def chmod(path):
    if os.path.isfile(path):
        os.chmod(path, random.choice([0o600, 0o640, 0o755]))


def from_inside(path):
    start = os.getcwd()
    os.chdir(path)
    try:
        write("f", "a")
        return os.path.relpath(os.getcwd(), start), sorted(os.listdir()), os.path.exists("../f")
    finally:
        os.chdir(start)


def describe(folder):
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_symlink():
            yield entry.path, os.readlink(entry).replace(os.getcwd(), ""), os.path.exists(entry)
        elif entry.is_dir():
            yield entry.path, list(describe(entry.path))
        else:
            yield entry.path, Path(entry).read_text(), entry.stat().st_mode


OPERATIONS = {
    "write": lambda path: write(path, random.choice(["w", "a", "x", "r+"])),
    "read": lambda path: Path(path).read_text(),
    "remove": lambda path: os.remove(path),
    "rmdir": lambda path: os.rmdir(path),
    "rmtree": lambda path: shutil.rmtree(path),
    "mkdir": lambda path: Path(path).mkdir(),
    "makedirs": lambda path: os.makedirs(path, exist_ok=True),
    "rename": lambda path: os.replace(path, some_path()),
    "copy": lambda path: shutil.copy2(path, some_path()),
    "copytree": lambda path: shutil.copytree(path, random.choice("abf"), symlinks=True),
    "symlink": symlink,
    "truncate": lambda path: os.truncate(path, 2),
    "touch": lambda path: Path(path).touch(),
    "chmod": chmod,
    "chdir": from_inside,
    "glob": lambda path: sorted(glob.glob(f"{path}/*/*")),
    "exists": lambda path: (os.path.lexists(path), os.path.isdir(path), os.access(path, os.R_OK)),
    "realpath": lambda path: os.path.relpath(os.path.realpath(path)),
}

if __name__ == "__main__":
    for seed in sorted(os.listdir()):
        os.chdir(seed)
        random.seed(seed)
        for step in range(1, int(sys.argv[1]) + 1):
            name, path = random.choice(list(OPERATIONS)), some_path()
            try:
                outcome = OPERATIONS[name](path)
            except OSError as error:
                outcome = type(error).__name__, error.errno
            print(seed, name, path, outcome, list(describe(".")) if step % 10 == 0 else "")
            print([os.path.isfile(path) for path in ("a/a/f", "link/f", "b/b/f")])
        os.chdir("..")
