"""Tells subscribers when the training thread enters and leaves each phase of a step."""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, get_args

from msgspec import Struct, field

from ..records import Phase
from . import private
from .patching import Function, Patcher

# The optimizer that closes a step is replaced once another has stepped this often without it.
_STEPS_TO_TAKE_OVER = 3


class Call(Struct, eq=False):
    """One outermost call into a phase.

    | phase              | label                           | subject                  |
    |--------------------|---------------------------------|--------------------------|
    | data               | iter, next                      | the DataLoader           |
    | forward, inference |                                 | the outermost module     |
    | backward           |                                 | the loss or losses       |
    | optimizer          | step, zero_grad, unscale, clip  | the optimizer; for clip, None |
    | comm               | the operation                   | its process group        |
    | checkpoint         | the function                    | None                     |

    A script that passes a closure has its forward and backward calls inside `step`.
    """

    phase: Phase
    label: str = ""
    subject: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    # Set before `ended` subscribers run. `returned` stays false if the call raised.
    result: Any = None
    returned: bool = False
    # Take back what a `began` subscriber set for this call, once every `ended` one has seen it.
    undo: tuple[Callable[[], object], ...] = ()


def has_closure(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """From the arguments of an optimizer's `step`, of which the first is the optimizer."""
    return bool(args[1:] or kwargs) and any(map(callable, (*args[1:], *kwargs.values())))


Subscriber = Callable[[Call], object]
OnError = Callable[[Exception], object]
# With the runtime or scope through which it came.
_Subscription = tuple[Subscriber, OnError | None, "Runtime"]


class Runtime:
    """The events of one process. Torch is patched only for the phases that have a subscriber."""

    def __init__(self, sources: Mapping[Phase, Callable[["Runtime"], None]]) -> None:
        """`sources` has, for each phase, what patches torch to publish it."""
        self._sources = sources
        self.patcher = Patcher()
        # Holds the one patch that publishes forward passes: see `beneath_forward_events`.
        self.module_patcher = Patcher()
        # Other threads do not hold up the step, so their calls pass unseen.
        self.thread = threading.get_ident()
        self.stack: list[Call] = []
        # False inside a call that makes a module call no forward pass of its own.
        self.expects_forward = True
        self.wants_gradients_ready = False
        # How many backward passes are running inside the outermost.
        self.inner_passes = 0
        # True while an iterator is started that only takes over the rest of an epoch.
        self.resumes_epoch = False
        self._began: dict[Phase, list[_Subscription]] = {phase: [] for phase in get_args(Phase)}
        self._ended: dict[Phase, list[_Subscription]] = {phase: [] for phase in get_args(Phase)}
        self._updated: list[Callable[[Any], object]] = []
        self._gradients_ready: list[Callable[[], object]] = []
        self._inner_ready: list[Callable[[], object]] = []
        self._inner_ended: list[Callable[[], object]] = []
        self._installed: set[object] = set()
        self._closer: Any = None
        self._steps_since_closer: dict[int, int] = {}

    @property
    def has_updated(self) -> bool:
        return self._closer is not None

    def scope(self) -> "Runtime":
        """The same events. Its `close` takes out only what was plugged in through it."""
        scope = _Scope(self)
        self.patcher.on_undo(scope.patcher.undo)
        return scope

    def on_switch_off(self, callback: Callable[[], object]) -> None:
        """Call back if training goes on after this runtime is closed: only a scope's can."""

    def subscribe(
        self,
        phases: Iterable[Phase],
        began: Subscriber | None = None,
        ended: Subscriber | None = None,
        on_error: OnError | None = None,
    ) -> None:
        """`began` subscribers run in the order of subscription, and so do `ended` ones.

        Without `on_error`, what they raise reaches the script.
        """
        for phase in phases:
            self._install(phase)
            for table, subscriber in ((self._began, began), (self._ended, ended)):
                if subscriber:
                    table[phase].append((subscriber, on_error, self))

    def unsubscribe(self, *subscribers: Subscriber) -> None:
        """Another scope keeps its own subscriptions of these."""
        # New lists, since this may be called from inside a subscriber.
        for table in (self._began, self._ended):
            for phase, listed in table.items():
                table[phase] = [
                    (subscriber, on_error, owner)
                    for subscriber, on_error, owner in listed
                    if owner is not self or subscriber not in subscribers
                ]

    def on_update(self, callback: Callable[[Any], object]) -> None:
        """Call back with the optimizer, once a step, also when the script has several."""
        self._install("optimizer")
        self._updated.append(callback)

    def on_gradients_ready(self, callback: Callable[[], object]) -> None:
        """Call back when a backward pass has its last gradient, before DDP waits for its buckets.

        On CUDA this runs on autograd's thread, while the training thread waits in `backward`.
        """
        self._install("backward")
        self._gradients_ready.append(callback)
        self.wants_gradients_ready = True

    def on_inner_backward(self, ready: Callable[[], object], ended: Callable[[], object]) -> None:
        """As `on_gradients_ready`, and at its end, for a pass inside another, which has no events.

        Reentrant checkpointing runs one for each block, and GradCache for each part of a batch.
        """
        self._install("backward")
        self._inner_ready.append(ready)
        self._inner_ended.append(ended)
        self.wants_gradients_ready = True

    def wrap(self, owner: object, name: str, around: Function, *also: object) -> None:
        """`Patcher.wrap`, for a function that compiled code may call: no graph starts in ours."""
        private.skip_frames(around.__code__)
        private.skip_frames(self.patcher.wrap(owner, name, around, also).__code__)

    def close(self) -> None:
        """Undo all patches and drop all subscribers."""
        self.patcher.undo()
        for listed in (*self._began.values(), *self._ended.values()):
            listed.clear()
        for each in (self._updated, self._gradients_ready, self._inner_ready, self._inner_ended):
            each.clear()
        self.wants_gradients_ready = False

    def gradients_ready(self) -> None:
        for callback in self._inner_ready if self.inner_passes else self._gradients_ready:
            callback()

    def run_inner(self, call: Call, function: Function) -> Any:
        self.inner_passes += 1
        try:
            return function(*call.args, **call.kwargs)
        finally:
            self.inner_passes -= 1
            self._end_inner()

    def _end_inner(self) -> None:
        for callback in self._inner_ended:
            callback()

    def run(self, call: Call, function: Function) -> Any:
        """Call `function` with the call's arguments, between its two events."""
        try:
            self.begin(call)
            call.result = function(*call.args, **call.kwargs)
            call.returned = True
            return call.result
        finally:
            self.end(call)

    def begin(self, call: Call) -> None:
        self.stack.append(call)
        self.expects_forward = call.phase == "optimizer"
        for subscriber, on_error, _ in self._began[call.phase]:
            try:
                subscriber(call)
            except Exception as error:
                if on_error is None:
                    raise
                on_error(error)

    def end(self, call: Call) -> None:
        stack = self.stack
        while stack and stack.pop() is not call:
            pass  # An optimizer step that raised has had no end event.
        self.expects_forward = not stack or stack[-1].phase == "optimizer"
        for subscriber, on_error, _ in self._ended[call.phase]:
            try:
                subscriber(call)
            except Exception as error:
                if on_error is None:
                    raise
                on_error(error)
        for undo in call.undo:
            undo()
        if call.label == "step" and call.returned and self._closes_step(call.subject):
            # A callback may close a scope, and open another.
            for callback in tuple(self._updated):
                callback(call.subject)

    def _closes_step(self, optimizer: object) -> bool:
        """A step runs from one update of the first optimizer to its next, whatever lies between."""
        if self._closer is not None and optimizer is not self._closer:
            steps = self._steps_since_closer.get(id(optimizer), 0) + 1
            self._steps_since_closer[id(optimizer)] = steps
            if steps < _STEPS_TO_TAKE_OVER:
                return False
        self._closer = optimizer
        self._steps_since_closer.clear()
        return True

    def _install(self, phase: Phase) -> None:
        source = self._sources[phase]
        if source not in self._installed:
            self._installed.add(source)
            source(self)


class _Scope(Runtime):
    def __init__(self, root: Runtime) -> None:
        self._root, self.patcher, self.stack = root, Patcher(), root.stack
        self._switching_off = Patcher()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._root, name)

    def subscribe(
        self,
        phases: Iterable[Phase],
        began: Subscriber | None = None,
        ended: Subscriber | None = None,
        on_error: OnError | None = None,
    ) -> None:
        super().subscribe(phases, began, ended, on_error)
        self.patcher.on_undo(partial(self.unsubscribe, *filter(None, (began, ended))))

    def on_update(self, callback: Callable[[Any], object]) -> None:
        self._root.on_update(callback)
        self.patcher.on_undo(partial(_discard, self._updated, callback))

    def on_gradients_ready(self, callback: Callable[[], object]) -> None:
        self._root.on_gradients_ready(callback)
        self.patcher.on_undo(partial(_discard, self._gradients_ready, callback))

    def on_inner_backward(self, ready: Callable[[], object], ended: Callable[[], object]) -> None:
        self._root.on_inner_backward(ready, ended)
        self.patcher.on_undo(partial(_discard, self._inner_ready, ready))
        self.patcher.on_undo(partial(_discard, self._inner_ended, ended))

    def run(self, call: Call, function: Function) -> Any:
        return self._root.run(call, function)

    def on_switch_off(self, callback: Callable[[], object]) -> None:
        self._switching_off.on_undo(callback)

    def close(self) -> None:
        self._switching_off.undo()
        self.patcher.undo()

    def _install(self, phase: Phase) -> None:
        self._root._install(phase)


def _discard(callbacks: list[Any], callback: object) -> None:
    """Only once: another scope may have added an equal one."""
    if callback in callbacks:
        callbacks.remove(callback)


private.skip_frames(_Scope.__getattr__.__code__)
private.skip_frames(vars(Runtime)["has_updated"].fget.__code__)
private.skip_frames(Runtime.run.__code__)
private.skip_frames(Runtime.run_inner.__code__)
private.skip_frames(Runtime._end_inner.__code__, callees_too=True)
private.skip_frames(Runtime.begin.__code__, callees_too=True)
private.skip_frames(Runtime.end.__code__, callees_too=True)
private.skip_frames(Runtime.gradients_ready.__code__, callees_too=True)
