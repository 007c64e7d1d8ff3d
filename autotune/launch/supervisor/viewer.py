"""Serves a folder of results with TensorBoard, on loopback."""

import logging
import os
import signal
import socket
import sys
import threading
import webbrowser
from pathlib import Path
from urllib.parse import urlsplit

from ...errors import AutotuneError, UsageError
from ...reports.runs import find_documents

HOST = "127.0.0.1"


def start(folder: Path, port: int | None) -> int:
    """Serve `folder` for as long as this process lives, and return the port."""
    _check(folder)
    from tensorboard import program

    # Its log is about its own requests and plugins, which a reader cannot act on.
    logging.getLogger("tensorboard").setLevel(logging.ERROR)
    board = program.TensorBoard()
    board.configure(
        logdir=str(folder.resolve()),
        host=HOST,
        port=port,
        # The fast loader is a second process with a port of its own. Without it, nothing can
        # outlive this process, and our events are small.
        load_fast="false",
        # Or else it waits for ever on an event file that was replaced.
        reload_multifile=True,
        reload_multifile_inactive_secs=-1,
    )
    try:
        bound = urlsplit(board.launch()).port
    except program.TensorBoardServerException as error:
        raise AutotuneError(f"{error.msg}. Choose another with --port.") from error
    assert isinstance(bound, int)
    return bound


def address(port: int) -> str:
    """Our own tab."""
    return f"http://{HOST}:{port}/#autotune"


def tunnel_command(port: int) -> str:
    return f"ssh -N -L {port}:{HOST}:{port} {socket.gethostname()}"


def has_display() -> bool:
    """Without one, `webbrowser` would start a text browser in this terminal."""
    if sys.platform in ("darwin", "win32"):
        return "SSH_CONNECTION" not in os.environ
    return bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def open_browser(url: str) -> None:
    # Some browsers return only when they are closed.
    threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()


def stop_request() -> threading.Event:
    """An event that Ctrl-C and SIGTERM set: for a server, both are the ordinary way to end."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    return stop


def _check(folder: Path) -> None:
    hint = "Run `autotune profile` first, or name the folder that it wrote."
    if not folder.exists():
        raise UsageError(f"there is no folder {folder}. {hint}")
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file. Name the folder that holds it.")
    if not any(find_documents(folder)):
        raise UsageError(f"{folder} holds no results to show. {hint}")
