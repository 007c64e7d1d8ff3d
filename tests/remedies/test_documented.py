"""The examples in docs/remedies.md run as written, and its table names what exists."""

import importlib
import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "remedies.md").read_text()


def test_the_table_names_what_can_be_imported():
    rows = "\n".join(line for line in PAGE.splitlines() if line.startswith("| `"))
    names = re.findall(r"`(\w+)\.(\w+)`", rows)
    assert len(names) >= 8
    for module, name in names:
        assert getattr(importlib.import_module(f"autotune.remedies.{module}"), name).__doc__


@pytest.mark.slow
def test_the_examples_run(jobs):
    start, *examples = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    script = jobs.script(f"""
        import torch

        torch.compiler.set_stance(force_backend="aot_eager")
        torch.distributed.init_process_group("gloo")
        kept = []
        for example in {examples!r}:
            kept.append({{}})
            exec({start!r} + example, kept[-1])
        torch.distributed.barrier()
        print("ran", len(kept))
    """)
    assert all(f"ran {PAGE.count('## ')}" in log for log in jobs.train(script))
