"""Puts glibc's allocator into one state, whichever configs a process has run before.

It hands freed memory back to the system from twice the size of the largest block that it has ever
freed, and the next step then faults those pages in again. So a config with small tensors would be
faster after one with large tensors than from cold, and nothing lowers that threshold again.
"""

# Just under the most that counts.
_BLOCK_BYTES = 31 << 20


def raise_trim_threshold() -> None:
    """No page of the block is touched. Other allocators and the user's `MALLOC_*_` ignore it."""
    bytes(_BLOCK_BYTES)
