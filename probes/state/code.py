"""What functions and classes add to a dataset's state: the outer variables that they read."""

import contextlib
import dis
import functools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from ..runtime.ranks import distributed

# Their objects are compared, and their code is not followed: it is large, and its globals are
# registries that fill as it is used. Any other package counts as the user's, wherever it lies.
_LIBRARIES = sys.stdlib_module_names | {
    *("autotune", "typing_extensions", "pydantic", "attr", "omegaconf", "yaml", "rich", "loguru"),
    *("torch", "torchvision", "torchaudio", "torchdata", "torchcodec", "timm", "kornia", "einops"),
    *("numpy", "scipy", "pandas", "polars", "pyarrow", "sklearn", "skimage", "numba", "xarray"),
    *("transformers", "tokenizers", "datasets", "accelerate", "huggingface_hub", "safetensors"),
    *("lightning", "pytorch_lightning", "trl", "peft", "webdataset", "torch_geometric", "dgl"),
    *("PIL", "imageio", "matplotlib", "librosa", "nibabel", "zarr", "dask", "sympy", "networkx"),
}
# Their objects stand for something outside the process, and hold none of the data.
HANDLE_PACKAGES = {
    *("_thread", "multiprocessing", "concurrent", "asyncio", "logging", "socket", "ssl", "sqlite3"),
    *("h5py", "tables", "netCDF4", "lmdb", "cv2", "av", "decord", "soundfile", "rasterio", "tqdm"),
    *("fsspec", "s3fs", "gcsfs", "boto3", "botocore", "urllib3", "requests", "httpx", "wandb"),
}
# Python fills these in as a class is used, and the rest say nothing of what it loads.
_NO_STATE = {
    *("__slotnames__", "__module__", "__dict__", "__weakref__", "__annotations__", "_abc_impl"),
    *("__init__", "__post_init__", "__orig_bases__", "__parameters__", "__dataclass_fields__"),
    *("__annotate_func__", "__annotations_cache__", "__repr__"),
}
_BY_NAME = {"getattr", "vars", "globals", "eval"}


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_followed(module: object) -> bool:
    package = package_of(module)
    return package not in _LIBRARIES and package not in HANDLE_PACKAGES


def class_contents(kind: type) -> object:
    if not is_followed(kind.__module__):
        return kind.__module__
    return kind.__bases__, {k: v for k, v in vars(kind).items() if k not in _NO_STATE}


def function_contents(function: types.FunctionType) -> object:
    # Not `__module__`, which a decorator copies from the function that it wraps.
    if not is_followed(function.__globals__.get("__name__")):
        return getattr(function, "__wrapped__", None)
    defaults = function.__defaults__, function.__kwdefaults__
    return function.__code__, defaults, vars(function), list(_read_by(function))


def _read_by(function: types.FunctionType) -> Iterator[object]:
    code = function.__code__
    variables, names, texts = _names_in(code)
    # A name that is put together at run time may be any.
    by_name = not _BY_NAME.isdisjoint(variables)
    if "globals" in variables:
        variables += texts
    values = [function.__globals__.get(name) for name in variables]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    # A module that is imported inside the function.
    values += [sys.modules[name] for name in _imports_in(code) if name in sys.modules]
    yield from values
    # As in `augment.crop(image)` and `project.settings.SIZE`. The list grows with submodules.
    modules = list(dict.fromkeys(filter(_is_followed_module, values)))
    for module in modules:
        held = vars(module)
        every = (name for name in held if not name.startswith("__"))
        for value in [held[name] for name in (every if by_name else names) if name in held]:
            yield value
            if _is_followed_module(value) and value not in modules and not by_name:
                modules.append(value)
    if "environ" in names or "getenv" in names:
        yield [os.environ.get(text) for text in texts if text.isidentifier()]
    if "get_rank" in names and distributed():
        yield dist.get_rank()


def _is_followed_module(value: Any) -> bool:
    return issubclass(type(value), types.ModuleType) and is_followed(value.__name__)


@functools.cache
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], ...]:
    """Its globals, all its names, and its strings. Also those of its comprehensions and lambdas."""
    found = (
        [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"],
        list(code.co_names),
        [each for each in code.co_consts if isinstance(each, str)],
    )
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for own, more in zip(found, _names_in(inner), strict=True):
                own.extend(more)
    return tuple(tuple(dict.fromkeys(each)) for each in found)


@functools.cache
def _imports_in(code: types.CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]
