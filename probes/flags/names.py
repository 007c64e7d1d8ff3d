"""What a flag's name says about it. That is a guess, which measured values must bear out."""

import re

_BATCH = re.compile(r"(^|_)((micro|mini)?batch(size)?|bs|bsz|mbs)($|_)|^b$")
_ACCUMULATION = re.compile(
    r"accum|(^|_)(grad_acc|acc_steps|gas|update_freq|iter_size|(num|n)_micro_?(batches|steps)"
    r"|micro_?(batches|steps))($|_)"
)


def canonical(name: str) -> str:
    """Without the dashes of an option, or the plus signs with which Hydra adds a key."""
    return name.lstrip("-+").replace("-", "_")


def words_of(name: str) -> list[str]:
    return re.split(r"[_.]", canonical(name).lower())


def counts_micro_batches(name: str) -> bool:
    return bool(_ACCUMULATION.search("_".join(words_of(name))))


def counts_samples(name: str) -> bool:
    return bool(_BATCH.search("_".join(words_of(name)))) and not counts_micro_batches(name)


def is_batch_setting(name: str) -> bool:
    return counts_samples(name) or counts_micro_batches(name)
