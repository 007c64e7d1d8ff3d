"""Resolves a path as the job sees it: the user's files, overlaid with what the job has changed.

The user's tree is the *lower* one and the scratch tree the *upper* one. A deleted lower entry is
hidden by a *whiteout* in the upper tree. All state is in the file system, so processes share it.
This module calls `posix`, since the functions in `os` are the ones that get redirected.
"""

import errno
import fcntl
import os
import posix
import sys
from stat import S_IFDIR, S_ISDIR, S_ISLNK, S_ISREG
from typing import NamedTuple

from .layout import SYSTEM_FOLDERS, Layout, files_of

# A whiteout is a symbolic link to here, so C code that meets one finds no file either.
WHITEOUT = "/.autotune-deleted/file"
MAX_LINKS = 40
MAX_CACHED_FOLDERS = 50_000


class Place(NamedTuple):
    """What is at one path. A mode of 0 means nothing."""

    path: str
    tree: str
    """The upper tree that serves this path."""
    mode: int
    lower_mode: int
    changed: bool
    """The upper tree has an entry here, be it a whiteout."""
    allowed: bool

    @property
    def upper(self) -> str:
        return self.tree + self.path

    @property
    def merged(self) -> bool:
        return S_ISDIR(self.mode) and S_ISDIR(self.lower_mode)

    @property
    def physical(self) -> str:
        """Where to read it. A folder keeps its identity when the job first writes into it."""
        if self.allowed or self.merged or (self.mode and not self.changed):
            return self.path or "/"
        return self.upper


class _Shortcut(NamedTuple):
    """The way to a folder that the job has not changed. Opening a sample must stay cheap."""

    folder: Place
    direct: bool
    forks: list[tuple[str | None, str]]
    """Where the way leaves the upper tree: its last folder there, and the name that this lacks."""

    def holds(self) -> bool:
        for present, absent in self.forks:
            if posix.access(absent, os.F_OK, follow_symlinks=False):
                return False
            if present and not S_ISDIR(mode_at(present)):
                return False
        return True


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def mode_at(path: str) -> int:
    try:
        return posix.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def is_whiteout(path: str) -> bool:
    try:
        return posix.readlink(path) == WHITEOUT
    except OSError:
        return False


def descriptor_path(descriptor: int) -> str:
    posix.fstat(descriptor)
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return posix.readlink(f"/proc/self/fd/{descriptor}")


class View:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._temp = layout.temp
        self._mounts = {mount: files_of(root) for mount, root in layout.mounts.items()}
        self._trees = frozenset(self._mounts.values())
        self._roots = frozenset(layout.roots)
        self._root_parents = frozenset(os.path.dirname(root) for root in layout.roots)
        self._allowed = frozenset([*layout.allowed, *layout.roots, *SYSTEM_FOLDERS])
        self._top = Place("", self._mounts["/"], S_IFDIR, S_IFDIR, True, "/" in self._allowed)
        # The job cannot change lower folders, and on a network disk each look-up costs.
        self._lower_folders: set[str] = set()
        self._shortcuts: dict[str, _Shortcut] = {}

    def locate(
        self, path: str, follow: bool = True, dir_fd: int | None = None
    ) -> tuple[Place, bool]:
        """The place at `path`, and whether the kernel would reach the same one by itself."""
        if not path:
            raise failure(errno.ENOENT)
        if path[0] != "/":
            path = f"{posix.getcwd() if dir_fd is None else descriptor_path(dir_fd)}/{path}"
        folder, _, name = path.rpartition("/")
        shortcut = self._shortcuts.get(folder)
        if shortcut and name not in ("", ".", "..") and shortcut.holds():
            place = self.child(shortcut.folder, name)
            if S_ISREG(place.mode) and not place.changed:
                return place, shortcut.direct
            return self._walk(path, follow, [])
        route: list[tuple[Place, Place]] = []
        place, direct = self._walk(path, follow, route)
        if S_ISREG(place.mode) and not place.allowed and not route[-1][0].changed:
            self._remember(folder)
        return place, direct

    def _remember(self, path: str) -> None:
        route: list[tuple[Place, Place]] = []
        folder, direct = self._walk(f"{path}/", True, route)
        if folder.changed or folder.allowed or len(self._shortcuts) >= MAX_CACHED_FOLDERS:
            return
        forks = []
        for parent, place in route:
            if place.changed or place.allowed:
                if S_ISLNK(place.mode) and not self._is_mirror(place):
                    return
            elif parent.changed or parent.tree != place.tree:
                forks.append((parent.upper if parent.changed else None, place.upper))
        self._shortcuts[path] = _Shortcut(folder, direct, forks)

    def _walk(
        self, path: str, follow: bool, route: list[tuple[Place, Place]]
    ) -> tuple[Place, bool]:
        """Resolve name by name. `route` collects each place met, after its parent."""
        pending = [name for name in reversed(path.split("/")) if name]
        trail, direct, links = [self._top], True, 0
        while pending:
            name, parent = pending.pop(), trail[-1]
            if not S_ISDIR(parent.mode):
                raise failure(errno.ENOTDIR if parent.mode else errno.ENOENT)
            if name == ".":
                continue
            if name == "..":
                direct = direct and parent.merged
                trail = trail[:-1] or trail
                continue
            if name == "proc" and parent is self._top:
                # Its links are the kernel's own, and need not name a path.
                rest = "/".join(["/proc", *reversed(pending)])
                return parent._replace(path=rest, changed=False, allowed=True), direct
            place = self.child(parent, name)
            route.append((parent, place))
            if place.path in self._trees:
                # A working folder or a descriptor that exists in the upper tree alone.
                trail, direct = [self._top], False
            elif S_ISLNK(place.mode) and (pending or follow or self._is_mirror(place)):
                links += 1
                if links > MAX_LINKS:
                    raise failure(errno.ELOOP)
                target = posix.readlink(place.physical)
                pending += [part for part in reversed(target.split("/")) if part]
                direct = direct and not place.changed and parent.path != self._temp
                if target.startswith("/"):
                    trail = [self._top]
            else:
                trail.append(place)
        place = trail[-1]
        if path[-1] == "/" and place.mode and not S_ISDIR(place.mode) and not S_ISLNK(place.mode):
            raise failure(errno.ENOTDIR)
        return place, direct and (place.allowed or place.physical == (place.path or "/"))

    def child(self, parent: Place, name: str) -> Place:
        path = f"{parent.path}/{name}"
        mount = self._mounts.get(path)
        tree = mount or parent.tree
        if parent.allowed or path in self._allowed:
            mode = mode_at(path)
            return Place(path, tree, mode, mode, False, True)
        if not S_ISDIR(parent.lower_mode):
            lower = 0
        elif path in self._lower_folders:
            lower = S_IFDIR
        else:
            lower = mode_at(path)
            if S_ISDIR(lower) and len(self._lower_folders) < MAX_CACHED_FOLDERS:
                self._lower_folders.add(path)
        upper = mode_at(tree + path) if parent.changed or mount else 0
        if S_ISLNK(upper) and is_whiteout(tree + path):
            return Place(path, tree, 0, lower, True, False)
        return Place(path, tree, upper or lower, lower, bool(upper), False)

    def names(self, folder: Place) -> list[str]:
        """A folder's entries. Unchanged ones keep their order, which a dataset may depend on."""
        names = dict.fromkeys(posix.listdir(folder.physical))
        if folder.changed:
            try:
                entries = list(posix.scandir(folder.upper))
            except FileNotFoundError:
                entries = []
            for entry in entries:
                if entry.is_symlink() and is_whiteout(entry.path):
                    names.pop(entry.name, None)
                else:
                    names[entry.name] = None
        return [name for name in names if f"{folder.path}/{name}" not in self._roots]

    def lists_natively(self, folder: Place) -> bool:
        return not folder.changed and folder.path not in self._root_parents

    def visible(self, physical: str) -> str:
        """The name by which the job knows a path that may lie in an upper tree."""
        for tree in self._trees:
            if physical.startswith(tree + "/"):
                return physical[len(tree) :]
        return physical

    def _is_mirror(self, link: Place) -> bool:
        """Whether this link stands in the job's temporary folder for an entry of the user's."""
        folder, _, name = link.path.rpartition("/")
        return (
            folder == self._temp and posix.readlink(link.path) == f"{self.layout.user_temp}/{name}"
        )
