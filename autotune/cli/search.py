"""`autotune search`"""

import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import UsageError
from ..search.budget import Budget
from . import options
from .nodes import across_nodes
from .output import print_json, say, stdout

if TYPE_CHECKING:
    from ..launch.target import Target
    from ..search.options import Options


def _option(metavar: str, help_text: str, panel: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help_text, rich_help_panel=panel, **more)


_BUDGET, _SPACE = "Budget", "What to try"


def search(
    words: options.Words = None,
    trials: Annotated[
        int, _option("N", "The most configs to try, the script's own among them.", _BUDGET, min=1)
    ] = 20,
    timeout: Annotated[
        float | None,
        _option("SECONDS", "The most that the whole search may take.", _BUDGET, min=1),
    ] = None,
    trial_timeout: Annotated[
        float | None, _option("SECONDS", "End a trial that takes longer.", _BUDGET, min=1)
    ] = None,
    seed: Annotated[int, _option("N", "For the sampler.", _BUDGET, min=0, max=2**31)] = 0,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="Measure the script as it is, print the plan and its time, and stop.",
            rich_help_panel=_BUDGET,
        ),
    ] = False,
    knobs: Annotated[str | None, _option("A,B", "Only these config keys.", _SPACE)] = None,
    exact: Annotated[
        bool,
        typer.Option("--exact", help="Try nothing that needs consent.", rich_help_panel=_SPACE),
    ] = False,
    accept: Annotated[
        str | None,
        _option("A,B", "Recommend values that are lossy, reordered or recounted too.", _SPACE),
    ] = None,
    tune: Annotated[
        list[str] | None,
        _option("NAME=A,B,C", "These values for a config key, or for the script's flag.", _SPACE),
    ] = None,
    memory_limit: Annotated[
        str | None, _option("SIZE", "Per rank, such as 70GiB. By default, what there is.", _SPACE)
    ] = None,
    accumulation_args: Annotated[
        str | None, _option("BATCH,ACCUMULATE", "The script's two flags, without dashes.", _SPACE)
    ] = None,
    steps: options.Steps = None,
    warmup: options.Warmup = None,
    allow_write: options.AllowWrite = None,
    output: options.Output = None,
    json: options.Json = False,
    nproc_per_node: options.NprocPerNode = None,
    nnodes: options.Nnodes = None,
    node_rank: options.NodeRank = None,
    rdzv_endpoint: options.RdzvEndpoint = None,
) -> None:
    """Find faster settings that train the same model. By default, for the script last profiled."""
    budget = Budget(timeout)
    from .. import last_profile
    from ..launch.target import Target
    from ..reports.redaction import shown_command
    from ..search import options as asked

    if exact and accept is not None:
        raise UsageError("--exact tries nothing that needs consent, so it cannot go with --accept")
    wanted = asked.Options(
        trials=trials,
        trial_timeout_s=trial_timeout,
        seed=seed,
        steps=steps,
        warmup=warmup,
        memory_limit_bytes=None if memory_limit is None else asked.parse_size(memory_limit),
        knobs=None if knobs is None else asked.parse_knobs(knobs),
        exact=exact,
        accept=[] if accept is None else asked.parse_accept(accept),
        tune=asked.parse_tune(tune or []),
        allow_write=allow_write or [],
    )
    if accumulation_args is not None:
        wanted.accumulation_args = asked.parse_accumulation_args(accumulation_args)
    launch = (nproc_per_node, nnodes, node_rank, rdzv_endpoint)
    if words:
        target = Target.parse(words, *launch)
    elif any(option is not None for option in launch):
        raise UsageError("name the script too, to search with other launch options than before")
    else:
        last = last_profile.recall()
        target = last.target
        wanted.allow_write += map(Path, last.allow_write)
    say(f"Searching for: {shown_command(target.arguments())}")
    with across_nodes(target, wanted.allow_write):
        if dry_run:
            _show_outlook(target, wanted, budget, output, json)
        else:
            _search(target, wanted, budget, output, json)


def _show_outlook(
    target: "Target", wanted: "Options", budget: Budget, output: Path | None, json: bool
) -> None:
    from ..search import running
    from .search_display import SearchDisplay

    folder = running.search_folder(output or Path(tempfile.mkdtemp(prefix="autotune-")))
    with SearchDisplay() as display:
        outlook = running.outlook(target, wanted, folder, display, budget)
    # After a failure it stays, since the message points to its logs.
    if output is None:
        shutil.rmtree(folder)
    if json:
        print_json(outlook)
    else:
        print(display.describe(outlook))


def _with_timeout(words: list[str], seconds: float) -> list[str]:
    """The first is ours, since the script's flags come after it."""
    at = next(index for index, word in enumerate(words) if word.partition("=")[0] == "--timeout")
    rest = words[at + (1 if "=" in words[at] else 2) :]
    return [*words[:at], "--timeout", f"{seconds:g}", *rest]


def _search(
    target: "Target", wanted: "Options", budget: Budget, output: Path | None, json: bool
) -> None:
    from ..reports.terminal import show_search
    from ..search import results, running
    from ..search.verdict import has_answer, has_verdict
    from .search_display import SearchDisplay

    folder = running.search_folder(output)
    with SearchDisplay() as display:
        result = running.search(target, wanted, folder, display, budget)
    following = None
    if result.interrupted or (has_answer(result) and not has_verdict(result)):
        again = [] if output else ["--output", str(folder)]
        words = sys.argv[2:]
        if budget.ran_out and budget.timeout_s and not result.interrupted:
            words = _with_timeout(words, 2 * budget.timeout_s)
        following = shlex.join(["autotune", "search", *again, *words])
    elif result.recommended.config:
        config = str(folder / results.RECOMMENDED)
        following = shlex.join(["autotune", "run", "--config", config, *result.command])
    if json:
        print_json(result)
    else:
        show_search(stdout(), result, folder, following)
    if result.interrupted:
        raise KeyboardInterrupt
    if not has_answer(result):
        raise typer.Exit(1)
