"""Declares `env`."""

import json
import os
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..base import Config, Knob, share_of
from ..common.values import on_cuda
from .constants import KEY
from .overrides import in_loader_worker, say_overridden
from .variables import READ_ON_IMPORT, THREADS, as_text, check_variables, library_of

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...probes.runtime.patching import Patcher
    from ...reports.summary import Network, Summary

Variables = Mapping[str, int | str]

# What the variables would be without the config, for the script's child processes.
_OWN = "AUTOTUNE_OWN_VARIABLES"
_MOST_SOCKETS = 64
_MOST_INTERFACES = 2
_MOSTLY_COMPUTE = 0.5
_SHORT_OF_CORES = {"dataloader_stall", "launch_bound", "straggler", "communication_bound"}


class Env(Knob[Mapping[str, object]]):
    key = KEY
    examples = ({"OMP_NUM_THREADS": 2},)
    relieves = ("comm_transfer", "forward", "backward", "optimizer")

    def check(self, value: object) -> None:
        if not isinstance(value, Mapping):
            raise ValueError("must be a mapping of variables, such as `{OMP_NUM_THREADS: 4}`")
        check_variables(value)

    def conflict(self, value: Mapping[str, object], config: Config) -> str | None:
        given = as_text(value)
        if len({given[name] for name in THREADS if name in given}) > 1:
            return f"torch has one number of threads, and {' and '.join(THREADS)} differ"
        threads, sockets = ("NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD")
        if int(given.get(threads, 1)) * int(given.get(sockets, 1)) > _MOST_SOCKETS:
            return f"{threads} times {sockets} cannot exceed {_MOST_SOCKETS}"
        for unit in ("NCHANNELS", "CTAS"):
            least, most = f"NCCL_MIN_{unit}", f"NCCL_MAX_{unit}"
            if most in given and int(given.get(least, 1)) > int(given[most]):
                return f"{least} is above {most}"
        unread = [name for name in given if library_of(name) == "nccl"]
        if unread and config.get("backend") == "gloo":
            return f"nothing reads {unread[0]} with `backend: gloo`"
        return None

    def hand_edit(self, value: Mapping[str, object], config: Config) -> str:
        words = (f"{name}={shlex.quote(text)}" for name, text in as_text(value).items())
        return f"# in the shell that starts the job: export {' '.join(words)}"

    def warning(self, value: Mapping[str, object], config: Config) -> str | None:
        if any(library_of(name) for name in value):
            return "These suit one cluster and one version of torch: measure again on another."
        return None

    def candidates(self, baseline: "Summary") -> Sequence[Mapping[str, object]]:
        found = [*_for_the_link(baseline), *_threads(baseline)]
        return [each for each in found if not _in_force(each, baseline)]

    def gain(self, value: Mapping[str, object], summary: "Summary") -> float:
        """Another link may do away with a transfer. Another way to use it only trims one."""
        if not all(map(library_of, value)):
            return super().gain(value, summary)
        return share_of(summary, "comm_transfer") / (1 if any("SOCK" in n for n in value) else 3)

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        if self.key in config and not config[self.key]:
            del config[self.key]

    def prepare(self, value: Mapping[str, object], config: Config, patcher: "Patcher") -> None:
        wanted = as_text(value)
        if late := read_on_import(config):
            loaded = [name for name in ("torch", "numpy") if name in sys.modules]
            if loaded:
                self.decline(f"{late[0]} is read as {loaded[0]} is imported, which has happened")
        changed = [name for name in wanted if os.environ.get(name) != wanted[name]]
        dist = sys.modules.get("torch.distributed")
        late = [name for name in changed if library_of(name)]
        if late and dist and dist.is_available() and dist.is_initialized():
            self.decline(f"{late[0]} comes too late, since the process group exists already")
        before = {name: os.environ.get(name) for name in wanted}
        noted = {_OWN: os.environ.get(_OWN)}
        patcher.on_undo(lambda: _restore(before | noted))
        # A launcher has set ours already, unless a wrapper in between has set another value.
        inherited = {name: text for name, text in _own().items() if name not in changed}
        _note_own(before | inherited)
        os.environ.update(wanted)

        def setting(original: Callable[..., None], environ: object, name: Any, text: Any) -> None:
            held = name in wanted and _OWN in os.environ and not in_loader_worker()
            if held and text != wanted[name]:
                _note_own(_own() | {name: text})
                say_overridden(f"{name}={text}", wanted[name])
                text = wanted[name]
            original(environ, name, text)

        patcher.wrap(type(os.environ), "__setitem__", setting)

    def release(self, value: Mapping[str, object]) -> None:
        own = _own()
        os.environ.pop(_OWN, None)
        # torchrun gives each of several ranks one thread, unless it finds the variable set.
        shares_node = os.environ.get("LOCAL_WORLD_SIZE", "1") != "1"
        if "TORCHELASTIC_RUN_ID" in os.environ and shares_node and THREADS[0] in own:
            own[THREADS[0]] = own[THREADS[0]] or "1"
        # One that differs was given to this child by the script.
        wanted = as_text(value)
        _restore({name: text for name, text in own.items() if os.getenv(name) == wanted.get(name)})

    def install(self, value: Mapping[str, object], config: Config, runtime: "Runtime") -> None:
        from .patch import hold_threads, hold_variables

        wanted = as_text(value)
        for threads in {int(wanted[name]) for name in THREADS if name in wanted}:
            hold_threads(runtime, threads)
        hold_variables(runtime, wanted)


def read_on_import(config: Config) -> list[str]:
    """The config's variables that are yet to be set, and must be before torch is imported."""
    wanted = as_text(config.get(Env.key, {}))
    return [name for name in wanted if name in READ_ON_IMPORT and os.getenv(name) != wanted[name]]


def _own() -> dict[str, str | None]:
    own: dict[str, str | None] = json.loads(os.environ.get(_OWN, "{}"))
    return own


def _note_own(variables: Mapping[str, str | None]) -> None:
    os.environ[_OWN] = json.dumps(variables)


def _restore(before: Mapping[str, str | None]) -> None:
    for name, text in before.items():
        os.environ.pop(name, None)
        if text is not None:
            os.environ[name] = text


def _in_force(variables: Variables, baseline: "Summary") -> bool:
    own = baseline.network.variables if baseline.network else {}
    return all(own.get(name, "").lower() == v.lower() for name, v in as_text(variables).items())


def _for_the_link(baseline: "Summary") -> Iterator[Variables]:
    network = baseline.network
    if not network or all(each.kind != "communication_bound" for each in baseline.findings):
        return
    nccl = network.backend == "nccl"
    # NCCL takes InfiniBand or RoCE where it can, and then sends no gradient through a socket.
    rdma = nccl and network.infiniband and network.variables.get("NCCL_IB_DISABLE") != "1"
    if network.hosts > 1 and not rdma:
        if nccl:
            yield {"NCCL_SOCKET_NTHREADS": 4, "NCCL_NSOCKS_PERTHREAD": 4}
        yield from _interfaces(network)
    if nccl:
        # Only all-reduce has a tree, and NCCL fails a collective that is left with no algorithm.
        sharded = baseline.setup and baseline.setup.parallelism == "fsdp"
        if baseline.world_size > 2 and not sharded:
            yield from ({"NCCL_ALGO": f"allreduce:{name}"} for name in ("ring", "tree"))
        yield from ({"NCCL_MIN_CTAS": channels} for channels in (16, 32))
        # Never LL128: forced on hardware that lacks it, it corrupts data.
        yield {"NCCL_PROTO": "Simple"}


def _interfaces(network: "Network") -> Iterator[Variables]:
    name = f"{network.backend}_SOCKET_IFNAME".upper()
    # Whoever has named one knows the cluster, and may have other reasons than speed.
    if network.backend in ("nccl", "gloo") and name not in network.variables:
        exactly = "=" if network.backend == "nccl" else ""
        for interface in network.interfaces[:_MOST_INTERFACES] if network.interfaces[1:] else ():
            yield {name: exactly + interface}


def _threads(baseline: "Summary") -> Iterator[Variables]:
    cpus, threads = baseline.environment.cpus, baseline.environment.threads
    if not (cpus and threads and baseline.ranks):
        return
    share = max(int(cpus // max(Counter(rank.host for rank in baseline.ranks).values())), 1)
    budget = baseline.ranks[0].budget_ms
    compute_ms = (budget.get("forward") or 0) + (budget.get("backward") or 0)
    computes = not on_cuda(baseline) and compute_ms >= _MOSTLY_COMPUTE * baseline.step_ms
    starved = any(finding.kind in _SHORT_OF_CORES for finding in baseline.findings)
    if (threads > share and (computes or starved)) or (threads == 1 < share and computes):
        # Half of the cores may be hyperthreads, which add little to a matrix product.
        counts = (share, share // 2) if share >= 4 else (share,)
        yield from ({"OMP_NUM_THREADS": count} for count in counts)
