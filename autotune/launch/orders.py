"""What a search tells a job that stays alive: the config to switch to, and the block to time.

Orders are lines that are appended to one file. On NFS, a reader sees those as soon as it opens
the file again, where it may take a minute to see a new name.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..probes import status
from ..probes.schedule import Window


@dataclass
class Order:
    # The switchable keys.
    config: dict[str, Any] = field(default_factory=dict)
    # None to stop.
    window: Window | None = None

    def encode(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def decode(cls, line: str) -> "Order":
        fields = json.loads(line)
        return cls(fields["config"], fields["window"] and Window(**fields["window"]))


def orders_path(folder: Path) -> Path:
    return status.folder_of(folder) / "orders.jsonl"


def block_name(number: int) -> str:
    """For `status.mark_done`. The plan's own window is block 0, and the nth order's is block n."""
    return f"block-{number}"


def send(folder: Path, order: Order) -> None:
    with orders_path(folder).open("a") as file:
        file.write(f"{order.encode()}\n")


def read(folder: Path, number: int) -> Order | None:
    lines = orders_path(folder).read_text().split("\n")[:-1]
    return Order.decode(lines[number - 1]) if number <= len(lines) else None
