"""Communication by operation and process group, with waiting told from transfer."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ..reports.summary import Collective
from .message_sizes import size_classes
from .traces import Call, Trace
from .traces.intervals import Intervals
from .traces.names import SYNCHRONISING

# The step's number, the group and the operation: the calls that line up across ranks.
_Key = tuple[int, str, str]


class _Match(NamedTuple):
    """The rank that spent the least time in a collective arrived last, and only transferred."""

    shortest_ms: float
    last_rank: int


def collectives_by_rank(traces: Mapping[int, Trace]) -> dict[int, list[Collective]]:
    """Each rank's collectives per traced step, the costliest first."""
    sequences = {rank: _sequences(trace) for rank, trace in traces.items()}
    # Matched once per group, not once per member, to stay linear in the number of ranks.
    matches: dict[tuple[_Key, int], list[_Match] | None] = {}
    found = {}
    for rank, trace in traces.items():
        rows: defaultdict[tuple[str, str], list[tuple[Call, _Match | None]]] = defaultdict(list)
        for key, calls in sequences[rank].items():
            _, group, name = key
            members = trace.record.groups.get(group)
            matched = None
            if members and name in SYNCHRONISING:
                if (key, members[0]) not in matches:
                    matches[key, members[0]] = _match(key, members, sequences)
                matched = matches[key, members[0]]
            if matched and len(matched) == len(calls):
                rows[name, group] += zip(calls, matched, strict=True)
            else:
                rows[name, group] += [(call, None) for call in calls]
        collectives = [_collective(rank, trace, pairs) for pairs in rows.values()]
        found[rank] = sorted(collectives, key=lambda row: (-row.total_ms, row.name, row.group))
    return found


def _sequences(trace: Trace) -> dict[_Key, list[Call]]:
    sequences = defaultdict(list)
    for number, calls in zip(trace.step_numbers, trace.calls, strict=True):
        for call in calls:
            sequences[number, call.group, call.name].append(call)
    return sequences


def _match(
    key: _Key, members: list[int], sequences: Mapping[int, dict[_Key, list[Call]]]
) -> list[_Match] | None:
    if any(member not in sequences for member in members):
        return None
    by_member = [sequences[member].get(key, []) for member in members]
    if len({len(calls) for calls in by_member}) > 1:
        return None
    return [
        _Match(*min(zip((call.end_ms - call.start_ms for call in calls), members, strict=True)))
        for calls in zip(*by_member, strict=True)
    ]


def _collective(rank: int, trace: Trace, pairs: list[tuple[Call, _Match | None]]) -> Collective:
    steps = len(trace.calls)
    calls = [call for call, _ in pairs]
    name, group = calls[0].name, calls[0].group
    sizes = [call.bytes for call in calls if call.bytes is not None]
    total_ms = sum(call.own_ms for call in calls) / steps
    exposed_ms = sum(call.exposed_ms for call in calls) / steps
    row = Collective(
        name=name,
        group=group,
        group_size=len(trace.record.groups.get(group, ())) or None,
        count=len(calls) / steps,
        bytes=sum(sizes) / steps if len(sizes) == len(calls) else None,
        total_ms=total_ms,
        hidden_ms=total_ms - exposed_ms,
        exposed_ms=exposed_ms,
    )
    matched = [(call, match) for call, match in pairs if match]
    if len(matched) == len(pairs):
        # Data moves at the end of a collective, and collectives that overlap share the link.
        moving_from = [call.end_ms - match.shortest_ms for call, match in matched]
        row.transfer_ms = sum(min(c.exposed_ms, match.shortest_ms) for c, match in matched) / steps
        row.wait_ms = max(0.0, exposed_ms - row.transfer_ms)
        row.arrived_last = sum(match.last_rank == rank for _, match in matched) / steps
    else:
        moving_from = [call.start_ms for call in calls]
    moving_ms = Intervals.union(moving_from, [call.end_ms for call in calls]).length / steps
    if row.transfer_ms is not None:
        row.total_transfer_ms = moving_ms
    if row.bytes and row.group_size and moving_ms:
        row.bus_gb_per_s = row.bytes * bus_factor(name, row.group_size) / moving_ms / 1e6
    moved = [(call.bytes, call.end_ms - at) for call, at in zip(calls, moving_from, strict=True)]
    row.sizes = size_classes(moved, steps, row.group_size and bus_factor(name, row.group_size))
    return row


def bus_factor(name: str, ranks: int) -> float:
    """The share of a message that crosses each link, as nccl-tests counts it."""
    if name == "all_reduce":
        return 2 * (ranks - 1) / ranks
    if name in ("all_gather", "reduce_scatter", "all_to_all"):
        return (ranks - 1) / ranks
    return 1.0
