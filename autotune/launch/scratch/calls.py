"""The redirected versions of `open` and of the functions in `os`.

Each takes the original function, then that function's own arguments under their own names.
"""

import errno
import os
import posix
from collections.abc import Callable
from stat import S_ISDIR
from typing import Any

from . import journal
from .changes import Changes
from .layout import Layout
from .listing import Entry, Scan
from .view import Place, View, descriptor_path, failure, mode_at

Call = Callable[..., Any]

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
CREATE_FLAGS = os.O_CREAT | os.O_EXCL
UNNAMED_FILE = getattr(os, "O_TMPFILE", -1)


class naming:
    """Makes an `OSError` name the script's own paths, as it would without the layer."""

    def __init__(self, *paths: Any) -> None:
        self._paths = paths

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            for field, path in zip(("filename", "filename2"), self._paths, strict=False):
                setattr(error, field, path if isinstance(path, int) else os.fspath(path))


class Calls:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._view = View(layout)
        self._changes = Changes(self._view)
        self._read_back: set[tuple[str, str]] = set()
        self._missing: set[str] = set()

    def table(self) -> dict[str, Call]:
        """Name in `os` -> its replacement. Not every system has them all."""
        inspecting = ("stat", "access", "statvfs", "pathconf", "getxattr", "listxattr", "chdir")
        adjusting = ("chmod", "chown", "utime", "chflags", "setxattr", "removexattr")
        return {
            **dict.fromkeys(inspecting, self.inspect),
            **dict.fromkeys(("lstat", "readlink"), self.inspect_link),
            **dict.fromkeys(adjusting, self.adjust),
            **dict.fromkeys(("lchmod", "lchown", "lchflags"), self.adjust_link),
            **dict.fromkeys(("getcwd", "getcwdb"), self.getcwd),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self.remove),
            **dict.fromkeys(("rename", "replace"), self.rename),
            **dict.fromkeys(("mkfifo", "mknod"), self.make_node),
            "fchmod": lambda _, fd, mode: self.adjust(posix.chmod, fd, mode),
            "fchown": lambda _, fd, uid, gid: self.adjust(posix.chown, fd, uid, gid),
            "open": self.open,
            "truncate": self.truncate,
            "mkdir": self.mkdir,
            "link": self.link,
            "symlink": self.symlink,
            "listdir": self.listdir,
            "scandir": self.scandir,
        }

    def for_reading(self, path: Any) -> str:
        """The path at which C code finds what the job sees at `path`."""
        with naming(path):
            place, direct = self._locate(path)
        self._note_read(place)
        return os.fsdecode(path) if direct else place.physical

    def for_writing(self, path: Any, flags: int) -> str:
        """The path that C code may open with these flags in place of `path`."""
        with naming(path), self._changes.locked():
            place, _ = self._locate(path)
            return place.path if place.allowed else self._changes.prepare_file(place, flags, 0o666)

    def is_allowed(self, path: Any) -> bool:
        with naming(path):
            return self._locate(path, follow=False)[0].allowed

    def open_file(self, original: Call, /, file: Any, *args: Any, **kwargs: Any) -> Any:
        # Through an opener, the file object keeps the name that the script gave. The script's own
        # opener (the seventh argument after `file`) has to call `os.open`, which is redirected.
        if len(args) == 7 and args[6] is None:
            args = args[:6]
        if len(args) < 7 and kwargs.get("opener") is None:
            kwargs["opener"] = self.opener
        return original(file, *args, **kwargs)

    def opener(self, path: Any, flags: int) -> int:
        return self.open(posix.open, path, flags, 0o666)

    def open(
        self,
        original: Callable[..., int],
        /,
        path: Any,
        flags: int,
        mode: int = 0o777,
        *,
        dir_fd: int | None = None,
    ) -> int:
        follow = not flags & os.O_NOFOLLOW and flags & CREATE_FLAGS != CREATE_FLAGS
        with naming(path):
            place, direct = self._locate(path, follow, dir_fd)
            if place.allowed or not flags & WRITE_FLAGS:
                if direct:
                    return original(path, flags, mode, dir_fd=dir_fd)
                if not place.mode and not place.allowed:
                    raise failure(errno.ENOENT)
                self._note_read(place)
                return original(place.physical, flags, mode)
            if flags & os.O_CREAT and os.fsdecode(path).endswith("/"):
                raise failure(errno.EISDIR)
            with self._changes.locked():
                place, _ = self._locate(path, follow, dir_fd)
                if flags & UNNAMED_FILE == UNNAMED_FILE and S_ISDIR(place.mode):
                    return original(self._changes.copy_up(place), flags, mode)
                physical = self._changes.prepare_file(place, flags, mode)
            # Outside the lock, since opening a pipe waits for its reader.
            descriptor = original(physical, flags & ~os.O_EXCL, mode)
            if not place.mode and mode & 0o600 != 0o600:
                posix.fchmod(descriptor, posix.fstat(descriptor).st_mode & mode)
            return descriptor

    def inspect(self, original: Call, /, path: Any = ".", *args: Any, **kwargs: Any) -> Any:
        return self._inspect(original, path, kwargs.get("follow_symlinks", True), args, kwargs)

    def inspect_link(self, original: Call, /, path: Any, **kwargs: Any) -> Any:
        return self._inspect(original, path, False, (), kwargs)

    def adjust(self, original: Call, /, path: Any, *args: Any, **kwargs: Any) -> None:
        self._adjust(original, path, kwargs.get("follow_symlinks", True), args, kwargs)

    def adjust_link(self, original: Call, /, path: Any, *args: Any, **kwargs: Any) -> None:
        self._adjust(original, path, False, args, kwargs)

    def getcwd(self, original: Call, /) -> Any:
        folder = original()
        return _like(folder, self._view.visible(os.fsdecode(folder)))

    def truncate(self, original: Call, /, path: Any, length: int) -> None:
        original(path if isinstance(path, int) else self.for_writing(path, os.O_WRONLY), length)

    def mkdir(
        self, original: Call, /, path: Any, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> None:
        with naming(path), self._changes.locked():
            place, _ = self._locate(path, False, dir_fd)
            if not place.allowed:
                self._changes.make_folder(place, mode)
            elif not self._is_emptied(place):
                original(place.physical, mode)

    def make_node(
        self, original: Call, /, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any
    ) -> None:
        with naming(path), self._changes.locked():
            original(self._vacate(path, dir_fd), *args, **kwargs)

    def symlink(
        self,
        original: Call,
        /,
        src: Any,
        dst: Any,
        target_is_directory: bool = False,
        *,
        dir_fd: int | None = None,
    ) -> None:
        with naming(src, dst), self._changes.locked():
            original(src, self._vacate(dst, dir_fd))

    def link(
        self,
        original: Call,
        /,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        follow_symlinks: bool = True,
    ) -> None:
        with naming(src, dst), self._changes.locked():
            source, _ = self._locate(src, follow_symlinks, src_dir_fd)
            # A link to the user's own file would let a later write reach it.
            origin = source.path if source.allowed else self._changes.copy_up(source)
            original(origin, self._vacate(dst, dst_dir_fd), follow_symlinks=follow_symlinks)

    def remove(self, original: Call, /, path: Any, *, dir_fd: int | None = None) -> None:
        with naming(path), self._changes.locked():
            place, _ = self._locate(path, False, dir_fd)
            folder = original.__name__ == "rmdir"
            if not place.allowed:
                self._changes.remove(place, folder)
            elif not (folder and self._is_emptied(place)):
                original(place.physical)

    def rename(
        self,
        original: Call,
        /,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
    ) -> None:
        with naming(src, dst), self._changes.locked():
            source, _ = self._locate(src, False, src_dir_fd)
            target, _ = self._locate(dst, False, dst_dir_fd)
            if source.allowed and target.allowed:
                original(source.physical, target.physical)
            else:
                self._changes.rename(source, target)

    def listdir(self, original: Call, /, path: Any = None) -> Any:
        listing = self._list("." if path is None else path)
        return original(path) if listing is None else [_like(path, name) for name in listing[1]]

    def scandir(self, original: Call, /, path: Any = None) -> Any:
        folder = "." if path is None else path
        listing = self._list(folder)
        if listing is None:
            return original(path)
        visible, names = listing
        return Scan(Entry(folder, _like(folder, name), f"{visible}/{name}") for name in names)

    def _locate(
        self, path: Any, follow: bool = True, dir_fd: int | None = None
    ) -> tuple[Place, bool]:
        place, direct = self._view.locate(os.fsdecode(path), follow, dir_fd)
        if not place.mode and not place.allowed and place.path not in self._missing:
            self._missing.add(place.path)
            if not S_ISDIR(mode_at(os.path.dirname(place.path))):
                journal.record(self._layout, journal.MISSING, place.path)
        return place, direct

    def _list(self, path: Any) -> tuple[str, list[str]] | None:
        """A folder's visible path and entries, or None where the system's own answer is right."""
        with naming(path):
            place, direct = self._locate(descriptor_path(path) if isinstance(path, int) else path)
            if direct and self._view.lists_natively(place):
                return None
            return place.path, self._view.names(place)

    def _inspect(
        self, original: Call, path: Any, follow: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if path is None or isinstance(path, int):
            return original(path, *args, **kwargs)
        with naming(path):
            try:
                place, direct = self._locate(path, follow, kwargs.get("dir_fd"))
            except OSError:
                if original.__name__ == "access":
                    return False
                raise
            if direct:
                return original(path, *args, **kwargs)
            if not place.mode:
                # The whiteout itself must not be seen by a call that does not follow links.
                return original(f"{place.upper}/.", *args, **kwargs)
            return original(_like(path, place.physical), *args, **kwargs)

    def _adjust(
        self, original: Call, path: Any, follow: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        with naming(path), self._changes.locked():
            if isinstance(path, int):
                # A descriptor opened for reading still refers to the user's file.
                name = descriptor_path(path)
                if (
                    name[0] != "/"
                    or self._view.visible(name) != name
                    or not os.fstat(path).st_nlink
                ):
                    original(path, *args, **kwargs)
                    return
                path = name
            place, _ = self._locate(path, follow, kwargs.pop("dir_fd", None))
            if place.allowed:
                original(place.physical, *args, **kwargs)
            elif not place.merged:
                original(self._changes.copy_up(place), *args, **kwargs)

    def _vacate(self, path: Any, dir_fd: int | None) -> str:
        place, _ = self._locate(path, False, dir_fd)
        return place.physical if place.allowed else self._changes.vacate(place)

    def _is_emptied(self, place: Place) -> bool:
        """An allowed folder carries the kernel's rule, so it outlasts removal and remaking."""
        return (
            place.path in self._layout.allowed
            and S_ISDIR(place.mode)
            and not posix.listdir(place.path)
        )

    def _note_read(self, place: Place) -> None:
        """Record one example of each kind of new file that the job reads again."""
        if place.changed and place.mode and not place.lower_mode and not S_ISDIR(place.mode):
            kind = (os.path.dirname(place.path), os.path.splitext(place.path)[1])
            if kind not in self._read_back:
                self._read_back.add(kind)
                journal.record(self._layout, journal.READ_BACK, place.path)


def _like(path: Any, text: str) -> str | bytes:
    """`text` as bytes if the script gave its path as bytes."""
    given = os.fspath(path) if isinstance(path, os.PathLike) else path
    return os.fsencode(text) if isinstance(given, bytes) else text
