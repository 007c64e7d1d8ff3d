"""What a search is about, so that it never goes on with the trials of another."""

import hashlib
import os
import socket
from collections.abc import Iterator
from importlib import metadata
from itertools import islice
from pathlib import Path

from ..errors import UsageError
from ..launch.target import Target
from ..probes import machine
from .options import Options
from .space import identity

_MOST_FILES = 2000
_LARGEST_READ_BYTES = 1 << 20
_GIB = 1 << 30


def subject_of(target: Target, options: Options, output: Path) -> dict[str, str]:
    """Digests, since a command may hold a secret. Each key reads after "the"."""
    settings = [
        *(options.steps, options.warmup, options.memory_limit_bytes, options.knobs),
        *(options.exact, options.tune, options.accumulation_args),
    ]
    # A scheduler gives a resumed job another host of the same kind.
    hardware = [machine.cpus(), round(machine.memory_bytes() / _GIB), _device_names()]
    texts = {
        "version of torch": _torch_version(),
        "command": identity([target.kind, target.words, target.nnodes]),
        "number of ranks": identity(target.nproc_per_node),
        "script": identity({str(path): _content(path) for path in _sources(target, output)}),
        "search's options": identity(settings),
        "machine": identity(hardware),
    }
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}


def check_unchanged(earlier: dict[str, str], now: dict[str, str], folder: Path) -> None:
    if changed := [name for name in now if earlier.get(name) != now[name]]:
        raise UsageError(
            f"{folder} holds another search: the {' and the '.join(changed)} changed since, so its "
            "trials cannot be compared with new ones. Name a new output folder."
        )


def _sources(target: Target, output: Path) -> Iterator[Path]:
    """The code and the configs that the command names, and the Python files around the code."""
    named = [Path(word.rpartition("=")[2]) for word in target.words]
    code = [path for path in named if path.suffix == ".py" and os.path.isfile(path)]
    configs = (".yaml", ".yml", ".json", ".toml", ".sh")
    yield from (path for path in named if path.suffix in configs and os.path.isfile(path))
    yield from code
    yield from islice(_python_files(code[0].parent if code else Path(), output), _MOST_FILES)


def _python_files(root: Path, output: Path) -> Iterator[Path]:
    """Those of the folder and of its packages, so that no dataset or environment is walked."""
    for folder, children, files in os.walk(root):
        here = Path(folder)
        if here.resolve() == output.resolve():
            continue
        children[:] = sorted(name for name in children if (here / name / "__init__.py").exists())
        yield from (here / name for name in sorted(files) if name.endswith(".py"))


def _torch_version() -> str:
    """Empty where only the user's own launcher has torch."""
    return next((each.version for each in metadata.distributions(name="torch")), "")


def _content(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.sha256(file.read(_LARGEST_READ_BYTES)).hexdigest()
    except OSError:
        return ""


def _device_names() -> list[str]:
    """Without torch, which this process never imports."""
    paths = [Path("/proc/cpuinfo"), *Path("/proc/driver/nvidia/gpus").glob("*/information")]
    lines = (line for path in paths if path.exists() for line in path.read_text().splitlines())
    names = {line for line in lines if line.lower().startswith(("model name", "model:"))}
    return sorted(names) or [socket.gethostname()]
