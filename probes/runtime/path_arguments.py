"""The functions of torch and safetensors that open a file in C, out of sight of `open` and `os`."""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

from .patching import Function, Patcher, when_imported

READ = os.O_RDONLY
REPLACE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
UPDATE = os.O_RDWR | os.O_CREAT

Access = int | Callable[[tuple[Any, ...], dict[str, Any]], int]
Translate = Callable[[Any, int], Any]


class PathArgument(NamedTuple):
    """A function that takes a path, and what it does to the file."""

    module: str
    function: str
    position: int
    keyword: str
    access: Access
    raw_system_calls: bool = False
    """Whether it goes past libc too."""

    def path_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _argument(args, kwargs, self.position, self.keyword)


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, keyword: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(keyword)


def _mapped(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    return UPDATE if _argument(args, kwargs, 1, "shared") else READ


PATH_ARGUMENTS = (
    PathArgument("torch", "_C.PyTorchFileWriter.__init__", 1, "file_name", REPLACE),
    PathArgument("torch", "_C.PyTorchFileReader.__init__", 1, "file_name", READ),
    PathArgument("torch", "UntypedStorage.from_file", 0, "filename", _mapped),
    PathArgument("torch", "_C.ScriptModule.save", 1, "filename", REPLACE),
    PathArgument("torch", "_C.ScriptFunction.save", 1, "filename", REPLACE),
    PathArgument("torch", "_C.import_ir_module", 1, "filename", READ),
    PathArgument("torch", "_C._autograd._ProfilerResult.save", 1, "path", REPLACE),
    PathArgument("torch", "_C._distributed_c10d.FileStore.__init__", 1, "file_name", UPDATE),
    PathArgument("safetensors", "serialize_file", 1, "filename", REPLACE, raw_system_calls=True),
    PathArgument("safetensors", "safe_open", 0, "filename", READ),
)


def translate_paths(arguments: Iterable[PathArgument], translate: Translate) -> None:
    """Have these functions called with `translate(path, flags)` in place of their path."""
    for argument in arguments:
        when_imported(argument.module, functools.partial(_translate, argument, translate))


def _translate(argument: PathArgument, translate: Translate, module: ModuleType) -> None:
    def around(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        path = argument.path_in(args, kwargs)
        if not isinstance(path, str | os.PathLike):
            return original(*args, **kwargs)
        flags = argument.access(args, kwargs) if callable(argument.access) else argument.access
        path = translate(path, flags)
        if argument.position < len(args):
            args = (*args[: argument.position], path, *args[argument.position + 1 :])
        else:
            kwargs[argument.keyword] = path
        return original(*args, **kwargs)

    wrap_function(argument, module, around)


def wrap_function(argument: PathArgument, module: ModuleType, around: Function) -> None:
    *owners, name = argument.function.split(".")
    owner = functools.reduce(lambda found, part: getattr(found, part, None), owners, module)  # type: ignore[arg-type,return-value]
    if hasattr(owner, name) and owner is not None:  # Builds differ: some have no c10d.
        # Submodules that were imported before us have taken the function by name.
        also = [m for key, m in list(sys.modules.items()) if key.startswith(f"{argument.module}.")]
        Patcher().wrap(owner, name, around, also=also if owner is module else ())
