"""Tells the ranks of a job from the other processes that its script starts, such as an evaluation.

Every descendant inherits the plan, since any of them may be a launcher. A process that shows itself
to be the training script says so in its environment, and each new process judges itself by that.
"""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

from ...probes.runtime.patching import Patcher, when_imported
from ..plan import BARE_TARGET, TRAINER_VARIABLE

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime

# How far the script has come. Each stage leaves less room for it to be a launcher.
Stage = Literal["imported torch", "built an optimizer", "joined a group"]

# The last is new in each rank of each torchrun, whatever numbers its own shell has exported.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "TORCHELASTIC_ERROR_FILE")
_LEFT_OUT = "_autotune_left_out"


@dataclass(frozen=True)
class _Trainer:
    stage: Stage
    host: str
    pid: int
    program: str
    rank: list[str | None]
    was_launched: bool
    # Set by a descendant that was left out, for its own multiprocessing children.
    left_out: bool = False

    @classmethod
    def inherited(cls) -> "_Trainer | None":
        text = os.environ.get(TRAINER_VARIABLE, "")
        return None if text in ("", BARE_TARGET) else cls(**json.loads(text))

    def publish(self) -> None:
        os.environ[TRAINER_VARIABLE] = json.dumps(asdict(self))

    def started_a_rank(self, program: str) -> bool:
        """Whether this new process, which runs `program`, is to train for the script or with it."""
        if (os.uname().nodename, os.getpid()) == (self.host, self.pid):
            return not self.left_out  # The script has called `exec`.
        has_new_rank = any(_rank()) and _rank() != self.rank
        if self.stage == "imported torch":
            return has_new_rank or (program == self.program and not self.was_launched)
        if self.stage == "built an optimizer":
            # As under Lightning, where the script itself goes on as rank 0.
            return has_new_rank and program == self.program and os.getppid() == self.pid
        return False


class Lineage:
    """This process's place in the job. Build it as Python starts, while `sys.argv` is intact."""

    def __init__(self) -> None:
        self._program = _program()
        self._was_launched = "LOCAL_RANK" in os.environ
        self._is_target = os.environ.get(TRAINER_VARIABLE) == BARE_TARGET
        self._trains = False
        self.left_out = False
        trainer = _Trainer.inherited()
        if trainer and self._program.startswith("from multiprocessing."):
            self.left_out = trainer.left_out  # The rest shows once it is given its work.
        elif trainer and not trainer.started_a_rank(self._program):
            self.left_out = True
            replace(trainer, left_out=True).publish()
        else:
            os.environ[TRAINER_VARIABLE] = ""

    def imported_torch(self) -> None:
        # So do torchrun and `accelerate launch`, which are neither of these.
        if self._is_target or self._was_launched:
            self._reach("imported torch")

    def follow(self, runtime: "Runtime") -> None:
        import torch.distributed as dist

        from ...probes.runtime import seams

        def building(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
            self._reach("built an optimizer")
            original(*args, **kwargs)

        def joining(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> Any:
            self._trains = True
            self._reach("joined a group")
            return original(*args, **kwargs)

        def updated(optimizer: object) -> None:
            self._trains = True

        seams.OPTIMIZER_INIT.wrap(runtime.patcher, building)
        if dist.is_available():
            also = [dist, dist.device_mesh]
            runtime.patcher.wrap(dist.distributed_c10d, "init_process_group", joining, also)
        runtime.on_update(updated)

    def watch_multiprocessing(self, patcher: Patcher, leave: Callable[[], object]) -> None:
        """Call `leave` in a child that is neither a rank nor a loader worker, before its work.

        The parent decides, since a fork server's children get neither its state nor its variables.
        """

        def starting(original: Callable[..., None], process: object) -> None:
            setattr(process, _LEFT_OUT, self._leaves_out(getattr(process, "_target", None)))
            original(process)

        def running(original: Callable[..., int], process: object, *args: Any, **kw: Any) -> int:
            if getattr(process, _LEFT_OUT, False) and not self.left_out:
                self.left_out = True
                replace(self._as_trainer("joined a group"), left_out=True).publish()
                leave()
            return original(process, *args, **kw)

        def imported(module: Any) -> None:
            patcher.wrap(module.BaseProcess, "start", starting)
            patcher.wrap(module.BaseProcess, "_bootstrap", running)

        when_imported("multiprocessing.process", imported)

    def _leaves_out(self, work: object) -> bool:
        if self.left_out or getattr(work, "__name__", "") == "_worker_loop":
            return self.left_out
        spawns_ranks = getattr(work, "__module__", "") == "torch.multiprocessing.spawn"
        is_a_rank = self._was_launched and "torch" in sys.modules
        return self._trains or (is_a_rank and not spawns_ranks)

    def _reach(self, stage: Stage) -> None:
        earlier, order = _Trainer.inherited(), get_args(Stage)
        if earlier is None or order.index(stage) > order.index(earlier.stage):
            self._as_trainer(stage).publish()

    def _as_trainer(self, stage: Stage) -> _Trainer:
        host = os.uname().nodename
        return _Trainer(stage, host, os.getpid(), self._program, _rank(), self._was_launched)


def is_left_out() -> bool:
    trainer = _Trainer.inherited()
    return bool(trainer and trainer.left_out)


def _rank() -> list[str | None]:
    return [os.environ.get(name) for name in _RANK_VARIABLES]


def _program() -> str:
    """The script's path, or what follows `-c` or `-m`."""
    if sys.argv[0] not in ("-c", "-m"):
        return os.path.realpath(sys.argv[0])
    word = sys.orig_argv[-len(sys.argv)]
    if sys.argv[0] == "-c":
        return word
    # Lightning starts `-m package` again as `-m package.__main__`.
    return word.removeprefix("-m").removesuffix(".__main__")
