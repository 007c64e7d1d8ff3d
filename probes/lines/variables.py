"""The script's variables: what it calls its models, and which of them keep growing."""

import ast
import inspect
import itertools
import linecache
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import FrameType

import torch

from ..records import GrowthRecord, Place
from ..runtime import private
from .places import Line, origin_of, place_of

# Names of a variable and of attributes, and a dictionary's keys in brackets.
Path = tuple[str, ...]

_DEPTH, _MOST_VALUES, _SMALL_DICT = 6, 20_000, 64
_CONTAINERS = (list, dict, set, deque)
_ADDS = ("append", "appendleft", "extend", "add", "add_", "insert", "update", "setdefault")
_MOST_GROWING = 5


def script_frames() -> list[FrameType]:
    frames, frame = [], inspect.currentframe()
    while frame is not None:
        if origin_of(frame) == "script":
            frames.append(frame)
        frame = frame.f_back
    return frames


def variables() -> Iterator[tuple[str, object]]:
    """Those in reach of the script's running functions."""
    for frame in script_frames():
        snapshot, code = frame.f_locals, frame.f_code
        yield from list(snapshot.items())
        # Before Python 3.13 the frame keeps that copy, and with it a step's tensors.
        is_copy = isinstance(snapshot, dict) and code.co_flags & inspect.CO_OPTIMIZED
        if is_copy and not {"locals", "vars"} & {*code.co_names}:
            snapshot.clear()
        yield from list(frame.f_globals.items())


class Growth:
    """Compares the variables at two moments, some steps apart."""

    def __init__(self, models: Iterable[torch.nn.Module]) -> None:
        self._models = list(models)
        self._first_node = private.next_sequence_number()
        self._sizes = {path: _size(value) for path, value in self._values()}

    def records(self, steps: int, files: Iterable[str]) -> list[GrowthRecord]:
        """The heaviest first. `files` are those of the script that have been seen to run."""
        growths = ((path, self._growth(path, value, steps)) for path, value in self._values())
        growing = [(path, record) for path, record in growths if record]
        files = {*files, *(frame.f_code.co_filename for frame in script_frames())}
        additions = [each for file in sorted(files if growing else ()) for each in _additions(file)]
        found = []
        for path, record in growing:
            words = {record.name, path[-1].strip("[]")}
            lines = dict.fromkeys(line for word, line in additions if word in words)
            # A list that no line of the script adds to may be a framework's, and bounded.
            places: list[Place | None] = [*map(place_of, lines)] or [None] * record.keeps_graph
            found += [replace(record, place=place) for place in places]
        found.sort(key=lambda each: (each.keeps_graph, each.bytes_per_step), reverse=True)
        return found[:_MOST_GROWING]

    def _growth(self, path: Path, value: object, steps: int) -> GrowthRecord | None:
        """Without a place. None if it has not grown."""
        if self._has_history(value):
            return GrowthRecord(_last_name(path), None, True, 0.0, keeps_tensors=True)
        added = _size(value) - self._sizes.get(path, sys.maxsize)
        if added <= 0 or added < steps / 2:
            return None
        tensors, size = _added(value)
        graph = any(private.node_of(each) is not None for each in tensors)
        limit = value.maxlen if isinstance(value, deque) else None
        to_fill = limit and (limit - _size(value)) * steps / added
        pace = added * size / steps
        return GrowthRecord(_last_name(path), None, graph, pace, to_fill, bool(tensors))

    def _has_history(self, value: object) -> bool:
        """Whether it is a new tensor whose graph reaches back to before the first moment."""
        node = private.node_of(value) if type(value) is torch.Tensor else None
        if node is None or private.sequence_number(node) < self._first_node:
            return False
        while node is not None and private.sequence_number(node) >= self._first_node:
            earlier = (each for each, _ in node.next_functions if each is not None)
            node = min(earlier, key=private.sequence_number, default=None)
        return node is not None

    def _values(self) -> Iterator[tuple[Path, object]]:
        modules = (each for model in self._models for each in model.modules())
        waiting: deque[tuple[Path, object, int]] = deque(
            ((name,), value, 1) for name, value in variables() if not name.startswith("__")
        )
        waiting += (((f"module {i}",), each, _DEPTH - 2) for i, each in enumerate(modules))
        seen: set[int] = set()
        while waiting and len(seen) < _MOST_VALUES:
            path, value, depth = waiting.popleft()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if issubclass(type(value), (*_CONTAINERS, torch.Tensor)):
                yield path, value
            if depth < _DEPTH:
                waiting += ((inner, each, depth + 1) for inner, each in _parts(path, value))


def _last_name(path: Path) -> str:
    return next(each for each in reversed(path) if not each.startswith("["))


def _parts(path: Path, value: object) -> Iterator[tuple[Path, object]]:
    """Reads no property, since that could run any code."""
    if issubclass(type(value), dict) and isinstance(value, dict):
        items = list(dict.items(value)) if len(value) < _SMALL_DICT else []
        for index, (key, each) in enumerate(items):
            yield (*path, f"[{key if type(key) is str else index}]"), each
    elif not issubclass(type(value), (type, type(sys), torch.Tensor, torch.optim.Optimizer)):
        try:
            attributes = list(object.__getattribute__(value, "__dict__").items())
        except AttributeError:
            return
        yield from (((*path, str(name)), each) for name, each in attributes)


def _size(value: object) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() if type(value) is torch.Tensor else 0
    return len(value) if isinstance(value, _CONTAINERS) else 0


def _added(value: object) -> tuple[list[torch.Tensor], int]:
    """The tensors in what was last added to it, and that one's bytes."""
    if isinstance(value, torch.Tensor):
        return [value], value.element_size()
    assert isinstance(value, _CONTAINERS)
    last = deque(value.values() if isinstance(value, dict) else value, maxlen=1)
    leaves = list(_leaves(last[0]))
    sizes = (getattr(each, "nbytes", None) or sys.getsizeof(each) for each in leaves)
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    return tensors, sum(size for size in sizes if isinstance(size, int))


def _leaves(value: object, depth: int = 3) -> Iterator[object]:
    yield value
    if depth and isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        for each in itertools.islice(items, _MOST_VALUES):
            yield from _leaves(each, depth - 1)


def _additions(file: str) -> Iterator[tuple[str, Line]]:
    """The lines that add to a variable or an attribute, each with that one's name or key."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return  # It has been edited since it was started.
    for node in ast.walk(tree):
        if isinstance(node, ast.AugAssign):
            yield _name(node.target), (file, node.lineno)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr in _ADDS:
                yield _name(node.func.value), (file, node.lineno)
        elif isinstance(node, ast.Assign):
            read = {_name(each) for each in ast.walk(node.value)}
            for target in node.targets:
                parts = target.elts if isinstance(target, ast.Tuple) else [target]
                for each in parts:
                    new_key = isinstance(each, ast.Subscript) and not isinstance(
                        each.slice, ast.Constant
                    )
                    if new_key or _name(each) in read:
                        yield _name(each), (file, node.lineno)


def _name(node: ast.AST) -> str:
    while isinstance(node, ast.Subscript):
        node = node.value
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
        return str(node.args[0].value)  # As in `meters.get("loss")`.
    return node.attr if isinstance(node, ast.Attribute) else ""
