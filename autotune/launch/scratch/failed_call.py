"""Finds the paths that a failing call was given. Native code often leaves them out of errors."""

import ast
import itertools
import linecache
import os
import re
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import NamedTuple

DENIED = re.compile(r"permission denied|\bEACCES\b|\b(os error|errno)[ =:]*13\b", re.IGNORECASE)
NOT_FOUND = re.compile(
    r"no.such.?file|directory nonexistent|\bENOENT\b|\b(os error|errno)[ =:]*2\b", re.IGNORECASE
)
# An argument is evaluated again only if it calls nothing else.
PATH_FUNCTIONS = frozenset(
    {"str", "Path", "join", "joinpath", "fspath", "fsencode", "encode", "format", "as_posix"}
    | {"abspath", "absolute", "resolve", "expanduser", "with_name", "with_suffix"}
)
MAX_FRAMES = 4
MAX_CHAINED_ERRORS = 5
MAX_PATH_LENGTH = 4096


class FailedCall(NamedTuple):
    error: str
    """What ended the process."""
    message: str
    """What tells of files in it, in an error behind it, or in a program's captured output."""
    working_folder: str
    function: str
    arguments: list[str]


def lines_about_files(text: str) -> str:
    """The last one first."""
    lines = reversed(text.splitlines())
    return "\n".join(line for line in lines if DENIED.search(line) or NOT_FOUND.search(line))


def describe(error: BaseException) -> FailedCall | None:
    cause: BaseException | None = error
    for _ in range(MAX_CHAINED_ERRORS):
        if cause is None:
            break
        output = os.fsdecode(getattr(cause, "stderr", None) or "")
        if message := lines_about_files(f"{cause}\n{output}"):
            return FailedCall(str(error), message, os.getcwd(), *_innermost_call(cause))
        cause = cause.__cause__
    return None


def _innermost_call(error: BaseException) -> tuple[str, list[str]]:
    steps, step = [], error.__traceback__
    while step:
        steps.append(step)
        step = step.tb_next
    for step in itertools.islice(reversed(steps), MAX_FRAMES):
        call = _call_at(step)
        if call and (paths := list(_paths(call, step.tb_frame))):
            return _name(call), paths
    return "", []


def _call_at(step: TracebackType) -> ast.Call | None:
    code = step.tb_frame.f_code
    position = next(itertools.islice(code.co_positions(), step.tb_lasti // 2, None))
    for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
        if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == position[1::2]:
            return node
    return None


def _name(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _paths(call: ast.Call, frame: FrameType) -> Iterator[str]:
    for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
        calls = (node for node in ast.walk(argument) if isinstance(node, ast.Call))
        if not all(_name(each) in PATH_FUNCTIONS for each in calls):
            continue
        try:
            code = compile(ast.Expression(argument), "<argument>", "eval")
            value = eval(code, dict(frame.f_globals), dict(frame.f_locals))
        except Exception:
            continue
        if isinstance(value, str | bytes | os.PathLike):
            path = os.fsdecode(value)
            if 0 < len(path) < MAX_PATH_LENGTH and path.isprintable():
                yield path
