"""A gloo group of our own, over which a rank asks another for something that it holds.

A thread on each rank answers, so the script on that rank need not know, and may be waiting in a
collective. The group is unknown to torch.distributed, so it outlives `destroy_process_group`.
"""

import contextlib
import itertools
import json
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ...probes.runtime.attempts import fresh_keys
from ...probes.runtime.tensors import dtype_name
from .errors import give_up

# Tensors, and values that JSON can hold.
Answer = dict[str, Any]

PATIENCE = timedelta(minutes=10)
# Ranks wait for each other as long as the script has them do. Its own timeouts still apply.
_FOREVER = timedelta(days=3650)
_QUESTIONS, _QUESTION_BYTES = 0, 512


class Refused(Exception):
    """Raised by the rank that answers, with the reason for the rank that asked."""


class Wire:
    def __init__(self, ranks: list[int], answer: Callable[..., Answer]) -> None:
        self.ranks, self.index = ranks, ranks.index(dist.get_rank())
        self.others = [index for index in range(len(ranks)) if index != self.index]
        self._answer = answer
        self._tags = itertools.count(_QUESTIONS + 1)
        self._interrupted = False
        store = fresh_keys("sharding", ranks)
        self._group: Any = dist.ProcessGroupGloo(store, self.index, len(ranks), _FOREVER)
        self._thread = threading.Thread(target=self._listen, name="autotune-shards", daemon=True)
        self._thread.start()

    def largest(self, numbers: torch.Tensor) -> Any:
        """Start an all-reduce, in place, to the largest of each number."""
        options: Any = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX
        return self._group.allreduce([numbers], options)

    def ask(self, index: int, *question: object) -> Answer:
        """One rank at a time: two that each wait for several could hold each other up."""
        if self._interrupted:
            give_up("an earlier exchange of shards between ranks was cut short")
        self._interrupted = True
        try:
            answer, refusal = self._exchange(index, question)
        except RuntimeError:
            self._interrupted = False
            give_up(f"rank {self.ranks[index]} is gone, and its shards with it")
        self._interrupted = False
        if refusal:
            give_up(f"rank {self.ranks[index]} {refusal}")
        return answer

    def close(self) -> None:
        """Every rank calls this, once none will ask again."""
        # Gloo has no way to cancel a receive or to send to oneself, so a neighbour wakes us.
        with contextlib.suppress(RuntimeError):
            neighbour = (self.index + 1) % len(self.ranks)
            self._send(_encoded(None, _QUESTION_BYTES), neighbour, _QUESTIONS)
            self._thread.join(timeout=30)

    def _exchange(self, index: int, question: tuple[object, ...]) -> tuple[Answer, str]:
        tag = next(self._tags)
        self._send(_encoded([self.index, tag, *question], _QUESTION_BYTES), index, _QUESTIONS)
        size = self._receive(torch.empty(1, dtype=torch.int64, device="cpu"), index, tag)
        entries, refusal = _decoded(self._receive(_buffer(int(size)), index, tag))
        answer = {}
        for key, dtype, value in entries:
            if dtype is not None:
                value = torch.empty(value, dtype=getattr(torch, dtype), device="cpu")
                if value.numel():
                    self._receive(value, index, tag)
            answer[key] = value
        return answer, refusal

    def _listen(self) -> None:
        while True:
            message = _buffer(_QUESTION_BYTES)
            try:
                self._group.recv_anysource([message], _QUESTIONS).wait()
            except RuntimeError:
                return
            if (decoded := _decoded(message)) is None:
                return
            # If the rank that asked has died since, there is nobody to tell.
            with contextlib.suppress(RuntimeError):
                self._reply(*decoded)

    def _reply(self, index: int, tag: int, *question: object) -> None:
        try:
            answer = self._answer(*question)
            head = _encoded([[_entry(*item) for item in answer.items()], ""])
        except Exception as error:
            refusal = str(error) if isinstance(error, Refused) else f"failed with {error!r}"
            answer, head = {}, _encoded([[], refusal])
        for value in (torch.tensor([len(head)], device="cpu"), head, *answer.values()):
            if torch.is_tensor(value) and value.numel():
                self._send(value.contiguous(), index, tag)

    def _send(self, tensor: torch.Tensor, index: int, tag: int) -> None:
        self._group.send([tensor], index, tag).wait(PATIENCE)

    def _receive(self, tensor: torch.Tensor, index: int, tag: int) -> torch.Tensor:
        self._group.recv([tensor], index, tag).wait(PATIENCE)
        return tensor


def _entry(key: str, value: Any) -> tuple[str, str | None, Any]:
    if torch.is_tensor(value):
        return key, dtype_name(value.dtype), list(value.shape)
    return key, None, value


def _buffer(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _encoded(value: object, size: int = 0) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode().ljust(size)), dtype=torch.uint8)


def _decoded(message: torch.Tensor) -> Any:
    return json.loads(message.numpy().tobytes())
