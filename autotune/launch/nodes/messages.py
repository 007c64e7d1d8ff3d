"""What nodes say to each other, and the connection that carries it as typed MessagePack."""

import contextlib
import socket
import struct
from collections import deque
from typing import Any

import msgspec

from ...probes.fingerprint.format import Request
from ...probes.schedule import Window
from ..file_transfer import PIECE_BYTES, FileChunk
from ..local.processes import Exit
from ..local.tree import Placement

PROTOCOL = 3
_LENGTH = struct.Struct("!I")
_MAX_MESSAGE_BYTES = 2 * PIECE_BYTES
# A node that loses power says no goodbye. These notice that within about two minutes.
_KEEP_ALIVE = {
    "TCP_KEEPIDLE": 15,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 20,
    "TCP_USER_TIMEOUT": 120_000,
}


class Hello(msgspec.Struct, tag=True):
    protocol: int
    host: str
    nnodes: str
    node_rank: int | None
    ranks: int


class Start(msgspec.Struct, tag=True):
    config: dict[str, Any]
    window: Window | None
    fingerprint: Request | None
    placement: Placement
    port: int
    live: dict[str, Any] | None


class Salvage(msgspec.Struct, tag=True):
    """Have the ranks write what they have measured."""


class Stop(msgspec.Struct, tag=True):
    """End the job, and send its files."""


class Failed(msgspec.Struct, tag=True):
    exit: Exit


class Ended(msgspec.Struct, tag=True):
    """The node's processes are gone, and all its files have been sent."""

    notes: list[str]
    kernel_enforced: bool
    # If the node's scratch layer has likely made the job fail, what to do about it.
    advice: str | None = None


class Goodbye(msgspec.Struct, tag=True):
    """The sender's command ends, with this status."""

    status: int
    reason: str = ""


Message = Hello | Start | Salvage | Stop | Failed | Ended | Goodbye | FileChunk
_DECODER: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class Link:
    """Raises OSError when the other side is gone, or does not speak this protocol."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._buffer = bytearray()
        self.inbox: deque[Message] = deque()
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Message) -> None:
        body = msgspec.msgpack.encode(message)
        self._socket.sendall(_LENGTH.pack(len(body)) + body)

    def read(self) -> None:
        """Add the messages that have arrived to `inbox`. Blocks unless `fileno` is readable."""
        if not (chunk := self._socket.recv(PIECE_BYTES)):
            raise ConnectionError("the connection was closed")
        self._buffer += chunk
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if end > _MAX_MESSAGE_BYTES:
                raise ConnectionError("what it sent is not an autotune message")
            if len(self._buffer) < end:
                return
            try:
                self.inbox.append(_DECODER.decode(self._buffer[_LENGTH.size : end]))
            except (msgspec.DecodeError, RecursionError, ValueError) as error:
                raise ConnectionError(f"what it sent cannot be read: {error}") from None
            del self._buffer[:end]

    def receive(self) -> Message:
        while not self.inbox:
            self.read()
        return self.inbox.popleft()

    def close(self, goodbye: Goodbye | None = None) -> None:
        with self._socket, contextlib.suppress(OSError):
            self._socket.settimeout(1)
            if goodbye:
                self.send(goodbye)
