"""The lines that give each rank its own samples, in the words of the script's own loader."""

import ast
import re

from ...probes.records import SamplingRecord

# DataLoader's arguments, as far as any that an edit touches.
_POSITIONS = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler")
_REMEDIES = "from autotune.remedies.sampling import"


def sharding_edit(sampling: SamplingRecord, replicas: list[int], world_size: int) -> str:
    """`replicas` are the ranks that must not share samples."""
    call = _Call(sampling)
    everyone = len(replicas) == world_size
    group = "" if everyone else ", group"
    lines = [] if everyone else ["# `group` is the process group of DistributedDataParallel."]
    if sampling.kind == "iterable":
        call.set("dataset", f"ShardedStream({call.get('dataset')}{group})")
        return "\n".join([f"{_REMEDIES} ShardedStream", *lines, *call.lines()])
    if sampling.kind in ("sampler", "batch_sampler"):
        call.set(sampling.kind, f"ShardedSampler({call.get(sampling.kind)}{group})")
        lines.append("# A random sampler needs a generator with the same seed on every rank.")
        return "\n".join([f"{_REMEDIES} ShardedSampler", *lines, *call.lines()])
    share = "" if everyone else ", num_replicas=group.size(), rank=group.rank()"
    if sampling.kind == "distributed":
        rank, count = sampling.share if len(sampling.share) == 2 else ("?", "?")
        return "\n".join(
            [
                *lines,
                f"# Its DistributedSampler has rank={rank} and num_replicas={count} here. If other",
                "# ranks have the same, build it as below. If not, the dataset ignores its index.",
                f"DistributedSampler({call.get('dataset')}{share})",
            ]
        )
    shuffles = sampling.kind != "sequential"
    if not re.fullmatch(r"[\w.]+", dataset := call.get("dataset")):
        call.before.append(f"dataset = {dataset}")
        call.set("dataset", dataset := "dataset")
    call.drop("shuffle")
    call.set("sampler", f"DistributedSampler({dataset}{share}, shuffle={shuffles})")
    lines = ["from torch.utils.data import DistributedSampler", *lines, *call.lines()]
    return "\n".join([*lines, epoch_edit(sampling)] if shuffles else lines)


def epoch_edit(sampling: SamplingRecord) -> str:
    place, _, code = (sampling.loop or "").partition(" ")
    looped = re.search(r"\b(?:in|from) +(?:(?:enumerate|tqdm|iter)\()*([\w.]+) *(?:[:,)]|$)", code)
    name = looped[1] if looped else sampling.name or "loader"
    where = f"At {place}, before `{code}`" if code else "Before each pass over the loader"
    sampler = "batch_sampler.sampler" if sampling.nested else "sampler"
    return f"# {where}, with `epoch` counting the passes:\n{name}.{sampler}.set_epoch(epoch)"


class _Call:
    """The script's call of DataLoader or, where that cannot be read, an outline of one."""

    def __init__(self, sampling: SamplingRecord) -> None:
        self.before: list[str] = []
        self._sampling, self._function = sampling, "DataLoader"
        self._arguments, self._positional = {"dataset": "dataset"}, 1
        call = _parsed(sampling.source)
        self._exact = call is not None
        if call:
            self._function, self._positional = ast.unparse(call.func), len(call.args)
            self._arguments = dict(zip(_POSITIONS, map(ast.unparse, call.args), strict=False))
            self._arguments |= {str(each.arg): ast.unparse(each.value) for each in call.keywords}

    def get(self, name: str) -> str:
        return self._arguments.get(name, name)

    def set(self, name: str, code: str) -> None:
        self._arguments[name] = code

    def drop(self, name: str) -> None:
        self._arguments.pop(name, None)
        self._positional = min(self._positional, _POSITIONS.index(name))

    def lines(self) -> list[str]:
        words = [
            code if index < self._positional else f"{name}={code}"
            for index, (name, code) in enumerate(self._arguments.items())
        ]
        place = f"At {at}" if (at := self._sampling.built_at) else "Where the loader is built"
        heading = f"# {place}:"
        if not self._exact:
            words.append("...")
            heading = f"# {place}, with its other arguments, and without `shuffle`:"
        target = f"{self._sampling.name} = " if self._exact and self._sampling.name else ""
        return [heading, *self.before, f"{target}{self._function}({', '.join(words)})"]


def _parsed(source: str | None) -> ast.Call | None:
    try:
        call = ast.parse(f"({source})", mode="eval").body
    except (SyntaxError, ValueError):
        return None
    if not isinstance(call, ast.Call) or ast.unparse(call.func).split(".")[-1] != "DataLoader":
        return None
    # What is unpacked may hold `shuffle` or a sampler.
    unpacks = any(isinstance(each, ast.Starred) for each in call.args)
    unpacks |= any(each.arg is None for each in call.keywords)
    return None if unpacks or len(call.args) > len(_POSITIONS) else call
