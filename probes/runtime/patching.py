"""The one way in which we change another program: reversible wrappers, set in place."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_INHERITED = object()
Function = Callable[..., Any]


class _Patch:
    def __init__(self, owner: object, name: str, wrapper: Function) -> None:
        self.owner, self.name = owner, name
        self.previous = vars(owner).get(name, _INHERITED)
        static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
        self.installed = staticmethod(wrapper) if static else wrapper
        setattr(owner, name, self.installed)

    def undo(self) -> None:
        if vars(self.owner).get(self.name) is not self.installed:
            return
        if self.previous is _INHERITED:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.previous)


class Patcher:
    """Wraps functions and methods, and remembers how to put everything back."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def wrap(
        self, owner: object, name: str, around: Function, also: Sequence[object] = ()
    ) -> Function:
        """Make `owner.name(...)` call `around(original, ...)`, and return the wrapper.

        `also` lists modules that export the same function. They get the same wrapper, since
        pickle and torch.compile recognise a function by its identity.
        """
        # Somebody may wrap our wrapper, or import it by name. After `undo` it then passes through.
        active = [around]
        self.on_undo(active.clear)

        def build(original: Function) -> Function:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if not active:
                    return original(*args, **kwargs)
                return around(original, *args, **kwargs)

            return wrapper

        return self.wrap_directly(owner, name, build, also)

    def wrap_directly(
        self,
        owner: object,
        name: str,
        build: Callable[[Function], Function],
        also: Sequence[object] = (),
    ) -> Function:
        """`wrap` with one call less, for a hot path: `build(original)` is the wrapper itself.

        If somebody wraps that in turn, it outlives `undo`, and must then pass through by itself.
        """
        original = getattr(owner, name)
        wrapper: Function = functools.wraps(original)(build(original))
        for holder in (owner, *(each for each in also if getattr(each, name, None) is original)):
            self.on_undo(_Patch(holder, name, wrapper).undo)
        return wrapper

    def set(self, owner: object, name: str, value: Any) -> None:
        """For what is no plain function, or wraps nothing."""
        self.on_undo(_Patch(owner, name, value).undo)

    def on_undo(self, callback: Callable[[], object]) -> None:
        """Have `undo` call this too: for hook handles and the like."""
        self._undo.append(callback)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


class _ImportWatcher:
    """A meta path finder that finds nothing itself, and runs callbacks after a module's body."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[ModuleType], object]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.callbacks:
            return None
        for finder in sys.meta_path:
            find = getattr(finder, "find_spec", None)
            spec: ModuleSpec | None = find and finder is not self and find(name, path, target)  # type: ignore[assignment]
            if spec:
                if spec.loader is not None:
                    spec.loader = _NotifyingLoader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None


class _NotifyingLoader:
    def __init__(self, loader: Any, watcher: _ImportWatcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in self._watcher.callbacks.pop(module.__name__, []):
            callback(sys.modules.get(module.__name__, module))


_watcher = _ImportWatcher()


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call back with the module as soon as it has been imported, which may be now or never."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _watcher.callbacks.setdefault(name, []).append(callback)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
