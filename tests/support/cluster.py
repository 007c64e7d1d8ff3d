"""Two nodes on one machine: network namespaces, joined by a rate-limited link."""

import contextlib
import shutil
import subprocess
import uuid

import pytest

ADDRESSES = ("10.77.0.1", "10.77.0.2")
VARIABLES = {"GLOO_SOCKET_IFNAME": "link0"}


def _run(command):
    subprocess.run(command.split(), check=True, capture_output=True)


@contextlib.contextmanager
def two_nodes(rate):
    """Yield, for each node, the words that start a command on it."""
    if not (shutil.which("ip") and shutil.which("tc")):
        pytest.skip("needs ip and tc, from iproute2")
    names = [f"autotune-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                _run(f"ip netns add {name}")
                stack.callback(_run, f"ip netns delete {name}")
            _run(f"ip link add link0 netns {names[0]} type veth peer name link0 netns {names[1]}")
            for name, address in zip(names, ADDRESSES, strict=True):
                _run(f"ip -n {name} address add {address}/24 dev link0")
                _run(f"ip -n {name} link set link0 up")
                _run(f"ip -n {name} link set lo up")
                _run(f"tc -n {name} qdisc add dev link0 root tbf rate {rate} burst 32kb latency 1s")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs root, to make network namespaces: {error.stderr.decode().strip()}")
        yield [["ip", "netns", "exec", name] for name in names]


def with_a_small_disk(folder, size):
    """The words that start a command in a mount namespace where `folder` is small and empty."""
    words = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size={size} none "$0" && "$@"']
    words.append(str(folder))
    if not shutil.which("unshare") or subprocess.run([*words, "true"]).returncode:
        pytest.skip("needs root, to mount a small file system")
    return words
