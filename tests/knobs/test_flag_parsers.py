"""Each way to parse flags: they are found, traded, and printed as that parser takes them."""

import os
import runpy
import sys
import textwrap

import pytest

from autotune import knobs
from autotune.config import check_config
from autotune.probes.flags import ScriptFlags
from autotune.probes.runtime.patching import Patcher

DATACLASS = """
from dataclasses import dataclass, field

@dataclass(frozen=True)
class Data:
    batch_size: int = 2

@dataclass
class Nested:
    data: Data = field(default_factory=Data)
    grad_accum: int = 8

@dataclass
class Flat:
    batch_size: int = 2
    grad_accum: int = 8
"""
FUNCTION = """
def main(batch_size: int = 2, *, grad_accum: int = 8):
    seen.extend([batch_size, grad_accum])
"""
FLAT, NESTED = ["batch_size", "grad_accum"], ["data.batch_size", "grad_accum"]
SEE_FLAT = "seen.extend([config.batch_size, config.grad_accum])"
SEE_NESTED = "seen.extend([config.data.batch_size, config.grad_accum])"

# The library, the flags' names, and a script whose own values are 2 and 8.
PARSERS = {
    "typer": (
        "typer",
        FLAT,
        f"{FUNCTION}\napp = typer.Typer()\napp.command()(main)\napp(standalone_mode=False)",
    ),
    "click": (
        "click",
        FLAT,
        f"""{FUNCTION}
main = click.option("-b", "--batch-size", default=2)(main)
main = click.option("--passes", "grad_accum", default=8)(main)
click.command()(main)(standalone_mode=False)""",
    ),
    "fire": ("fire", FLAT, f"{FUNCTION}\nfire.Fire(main)"),
    "tyro function": ("tyro", FLAT, f"{FUNCTION}\ntyro.cli(main)"),
    "tyro dataclass": ("tyro", NESTED, f"{DATACLASS}\nconfig = tyro.cli(Nested)\n{SEE_NESTED}"),
    "jsonargparse": (
        "jsonargparse",
        NESTED,
        f"{DATACLASS}\nconfig = jsonargparse.auto_cli(Nested)\n{SEE_NESTED}",
    ),
    "simple_parsing": (
        "simple_parsing",
        ["config.batch_size", "config.grad_accum"],
        f"{DATACLASS}\nconfig = simple_parsing.parse(Flat)\n{SEE_FLAT}",
    ),
    "HfArgumentParser": (
        "transformers",
        FLAT,
        f"""{DATACLASS}
(config,) = transformers.HfArgumentParser(Flat).parse_args_into_dataclasses()
{SEE_FLAT}""",
    ),
    "hydra": (
        "hydra",
        NESTED,
        f"""
import pathlib
pathlib.Path(__file__).with_name("config.yaml").write_text(
    "data: {{batch_size: 2, eval_batch_size: '${{data.batch_size}}'}}\\ngrad_accum: 8\\nout: ???"
)

@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    assert config.data.eval_batch_size == config.data.batch_size
    {SEE_NESTED}

main()""",
    ),
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Returns the script's `seen`, and its flags as a profile records them."""
    monkeypatch.chdir(tmp_path)

    def run(source, *words, config=None):
        script, patcher, seen = tmp_path / "train.py", Patcher(), []
        script.write_text(textwrap.dedent(source))
        monkeypatch.setitem(os.environ, "AUTOTUNE_REWRITTEN_FLAGS", "{}")
        monkeypatch.setattr(sys, "argv", [str(script), *words])
        try:
            knobs.prepare(check_config(config or {}), patcher)
            flags = ScriptFlags(patcher)
            runpy.run_path(str(script), {"seen": seen}, "__main__")
        finally:
            patcher.undo()
        return seen, flags

    return run


def traded(names):
    return {"accumulation_steps": 1, "accumulation_args": names}


@pytest.mark.parametrize(
    "parser", [pytest.param(n, marks=[] if n == "typer" else pytest.mark.slow) for n in PARSERS]
)
def test_a_parsers_flags_are_found_traded_and_spelled(run, parser):
    library, names, source = PARSERS[parser]
    pytest.importorskip(library)
    source = f"import {library}\n{source}"

    _, flags = run(source)
    assert flags.values() == dict(zip(names, (2, 8), strict=True))
    assert run(source, config=traded(names))[0] == [16, 1]
    batch, accumulate = (flags.prefixes()[name] for name in names)
    assert run(source, *f"{batch}3".split(), config=traded(names))[0] == [24, 1]
    words = f"{batch}4 {accumulate}2".split()
    assert run(source, *words)[0] == [4, 2]
    assert run(source, *words, config=traded(names))[0] == [8, 1]
    assert run(source, config={"script_args": {names[0]: 5}})[0] == [5, 8]


BY_HAND = {
    "globals": """
        batch_size, grad_accum = 2, 8
        samples = batch_size * grad_accum
        torch.manual_seed(0)
        grad_accum += 100
        torch.optim.SGD([torch.ones(1)])
        seen.extend([batch_size, grad_accum - 100])
    """,
    "a dict in a function": """
        def main():
            config = {"batch_size": 2, "grad_accum": 8}
            torch.optim.SGD([torch.ones(1)])
            seen.extend(config.values())

        main()
    """,
    "a dataclass": f"{DATACLASS}\nconfig = Flat()\ntorch.manual_seed(0)\n{SEE_FLAT}",
    "a class": f"""
        class config:
            batch_size, grad_accum = 2, 8

        torch.manual_seed(0)
        {SEE_FLAT}
    """,
}


@pytest.mark.parametrize("holder", BY_HAND)
def test_variables_are_found_and_traded_once(run, holder):
    source = f"import torch\n{textwrap.dedent(BY_HAND[holder])}"
    assert run(source)[1].values() == {"batch_size": 2, "grad_accum": 8}
    assert run(source, config=traded(FLAT))[0] == [16, 1]


@pytest.mark.parametrize(
    "lines",
    [
        "config = Flat()\niterations = 1000 * config.grad_accum",
        "config = Flat()\nother = {'grad_accum': 4}",
        "Flat.__post_init__ = lambda self: print(self.grad_accum)\nconfig = Flat()",
    ],
)
def test_a_variable_that_is_used_already_or_ambiguous_is_left_alone(run, lines):
    source = f"import torch\n{DATACLASS}\n{lines}\ntorch.manual_seed(0)\n{SEE_FLAT}"
    assert run(source)[1].values() == {"batch_size": 2}
    assert run(source, config=traded(FLAT))[0] == [2, 8]


def test_looking_at_a_functions_variables_changes_none_and_keeps_none_alive(run):
    source = """
        import weakref, torch

        def load():
            checkpoint = torch.ones(1)
            alive = weakref.ref(checkpoint)
            torch.manual_seed(0)
            del checkpoint
            seen.append(alive())

        def log(batch_size):
            settings = locals()
            torch.optim.SGD([weight := torch.ones(1)])
            seen.append(settings)

        load()
        log(2)
    """
    assert run(source)[0] == [None, {"batch_size": 2}]


def test_only_short_whole_numbers_are_recorded_from_a_command_line(run):
    words = ["--batch-size", "4", "+accum=2", "--lr=0.1", "--token=abc", "--key", "1234567890123"]
    _, flags = run("", *words)
    assert flags.values() == {"batch_size": 4, "accum": 2}
    assert flags.prefixes() == {"batch_size": "--batch-size ", "accum": "+accum="}
