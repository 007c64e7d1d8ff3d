"""What a job's processes are to do. It travels in the environment, as JSON."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..probes.fingerprint.format import Request
from ..probes.schedule import Window

VARIABLE = "AUTOTUNE_PLAN"
HOOK_FOLDER = Path(__file__).parent / "hook"
# Set once a process's output goes to its rank's log, so that its children leave it there.
LOGGED_VARIABLE = "AUTOTUNE_LOGGED_RANK"
# The status mark of a script that sets variables before it imports torch.
NEEDS_COLD_START = "needs-cold-start"


@dataclass
class Plan:
    config: dict[str, Any] = field(default_factory=dict)
    # Where records, logs and status files go.
    folder: str | None = None
    # Measure this, and then stop.
    window: Window | None = None
    # Whether each rank's output goes to a log, instead of where the launcher sends it.
    logs: bool = True
    # Record this for `verify`, and then stop.
    fingerprint: Request | None = None

    def environment(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, (str(HOOK_FOLDER), os.environ.get("PYTHONPATH"))))
        variables = {VARIABLE: json.dumps(dataclasses.asdict(self)), "PYTHONPATH": path}
        if self.fingerprint:
            # The order of a set of strings, such as a vocabulary, is a random draw too.
            variables["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED", "0")
        return variables

    @classmethod
    def from_environment(cls) -> "Plan":
        plan = cls(**json.loads(os.environ[VARIABLE]))
        if isinstance(plan.window, dict):
            plan.window = Window(**plan.window)
        if isinstance(plan.fingerprint, dict):
            plan.fingerprint = Request(**plan.fingerprint)
        return plan


def log_path(folder: Path, rank: int | None) -> Path:
    return folder / "logs" / ("launcher.log" if rank is None else f"rank-{rank}.log")
