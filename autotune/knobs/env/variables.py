"""The variables that `env` takes, and their values as NCCL, torch and OpenMP define them."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple


class Rule(NamedTuple):
    """The values of a variable: in words, as a pattern and, for a number, as a range."""

    words: str
    pattern: str
    least: float | None = None
    most: float = float("inf")

    def allows(self, text: str) -> bool:
        if not re.fullmatch(self.pattern, text, re.ASCII):
            return False
        return self.least is None or self.least <= int(text) <= self.most


def _number(least: int, most: float = float("inf")) -> Rule:
    bounds = f"{least} or more" if most == float("inf") else f"{least} to {most}"
    # NCCL would read a leading zero as octal.
    return Rule(f"a whole number, {bounds}", r"0|-?[1-9]\d{0,17}", least, most)


def _one_of(names: str, any_case: bool = True) -> Rule:
    pattern = f"(?{'i' * any_case}:{'|'.join(names.split())})"
    return Rule(f"one of {', '.join(names.split())}", pattern)


def _selection(names: str) -> Rule:
    """Such as `Ring`, `^LL128` or `ring;allreduce:tree`."""
    one = _one_of(names).pattern
    listed = rf"\^?{one}(,{one})*"
    function = _one_of("broadcast reduce allgather reducescatter allreduce").pattern
    words = f"a list out of {', '.join(names.split())}"
    return Rule(words, f"({function}:)?{listed}(;{function}:{listed})*")


_SWITCH = _one_of("0 1")
_NAME = r"[\w.:@-]+"
_FILTER = Rule("a list of names, perhaps after ^ or =", rf"\^?=?{_NAME}(,{_NAME})*")
_FAMILY = _one_of("AF_INET AF_INET6", any_case=False)
_TEXT = Rule("text without spaces", r"[!-~]+")

THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
# Their libraries read these once, as they are loaded.
READ_ON_IMPORT: dict[str, Rule] = {
    "OPENBLAS_NUM_THREADS": _number(1, 4096),
    "OMP_WAIT_POLICY": _one_of("ACTIVE PASSIVE"),
    "OMP_PROC_BIND": _one_of("true false primary master close spread"),
    "OMP_PLACES": _TEXT,
    "GLOO_DEVICE_TRANSPORT": _one_of("TCP TCP_TLS UV IBVERBS", any_case=False),
}
RULES: dict[str, Rule] = {
    **dict.fromkeys(THREADS, _number(1, 4096)),
    **READ_ON_IMPORT,
    "GLOO_SOCKET_IFNAME": Rule("a list of interfaces", f"{_NAME}(,{_NAME})*"),
    "TORCH_GLOO_LAZY_INIT": _SWITCH,
    "NCCL_ALGO": _selection("Ring Tree CollnetChain CollnetDirect NVLS NVLSTree PAT"),
    "NCCL_PROTO": _selection("LL LL128 Simple"),
    "NCCL_MIN_NCHANNELS": _number(1, 32),
    "NCCL_MAX_NCHANNELS": _number(1),
    "NCCL_MIN_CTAS": _number(1, 64),
    "NCCL_MAX_CTAS": _number(1, 64),
    "NCCL_NTHREADS": _one_of("64 128 256 512"),
    "NCCL_BUFFSIZE": _number(1),
    "NCCL_P2P_NET_CHUNKSIZE": _number(1),
    "NCCL_SOCKET_NTHREADS": _number(1, 16),
    "NCCL_NSOCKS_PERTHREAD": _number(1, 64),
    "NCCL_SOCKET_IFNAME": _FILTER,
    "NCCL_SOCKET_FAMILY": _FAMILY,
    "NCCL_NET": _TEXT,
    "NCCL_CROSS_NIC": _number(0, 2),
    "NCCL_P2P_LEVEL": _one_of("LOC NVL PIX PXB PHB SYS 0 1 2 3 4 5", any_case=False),
    "NCCL_NET_GDR_LEVEL": _one_of("LOC PIX PXB PHB SYS 0 1 2 3 4 5", any_case=False),
    "NCCL_P2P_PXN_LEVEL": _number(0, 2),
    "NCCL_NVLS_ENABLE": _number(0, 2),
    "NCCL_IB_HCA": _FILTER,
    "NCCL_IB_ADDR_FAMILY": _FAMILY,
    "NCCL_IB_TIMEOUT": _number(0, 31),
    "NCCL_IB_RETRY_CNT": _number(0, 7),
    "NCCL_IB_GID_INDEX": _number(-1),
    "NCCL_IB_SL": _number(0),
    "NCCL_IB_TC": _number(0),
    "NCCL_IB_AR_THRESHOLD": _number(0),
    "NCCL_IB_QPS_PER_CONNECTION": _number(1, 128),
    "NCCL_IB_PCI_RELAXED_ORDERING": _number(0, 2),
    "NCCL_DEBUG": _one_of("VERSION WARN INFO TRACE"),
    "NCCL_DEBUG_SUBSYS": Rule("a list of subsystems", r"\^?\w+(,\w+)*"),
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": _number(0, 3),
    **dict.fromkeys(
        (
            *("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE", "NCCL_PXN_DISABLE"),
            *("NCCL_NVB_DISABLE", "NCCL_COLLNET_ENABLE", "NCCL_CUMEM_ENABLE", "NCCL_NET_GDR_READ"),
            *("NCCL_IB_ADAPTIVE_ROUTING", "NCCL_IB_SPLIT_DATA_ON_QPS", "NCCL_IGNORE_CPU_AFFINITY"),
            *("TORCH_NCCL_HIGH_PRIORITY", "TORCH_NCCL_BLOCKING_WAIT"),
            "TORCH_NCCL_AVOID_RECORD_STREAMS",
        ),
        _SWITCH,
    ),
}


def as_text(variables: Mapping[str, Any]) -> dict[str, str]:
    """As the environment holds them. YAML reads `true` as a truth value."""
    return {name: _text(name, value) for name, value in variables.items()}


def check_variables(variables: Mapping[Any, Any]) -> None:
    for name, value in variables.items():
        if name not in RULES:
            close = difflib.get_close_matches(str(name).upper(), RULES, n=1)
            hint = f"did you mean `{close[0]}`?" if close else "set it in your shell"
            raise ValueError(
                f"must be NCCL, gloo or thread variables (`{name}` is none that we know: {hint})"
            )
        if not isinstance(value, str | int) or not RULES[name].allows(_text(name, value)):
            raise ValueError(f"must be a mapping in which `{name}` is {RULES[name].words}")


def library_of(name: str) -> str | None:
    """The back end that reads this variable."""
    return next((each for each in ("nccl", "gloo") if f"{each.upper()}_" in name), None)


def _text(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return str(int(value)) if RULES[name] is _SWITCH else str(value).lower()
    return str(value)
