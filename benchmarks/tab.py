"""Times the opening of the Autotune tab and of report.html, for a job of many ranks.

    python benchmarks/tab.py [--ranks 512] [--steps 40] [--repeats 3]

The job is simulated, and goes through the real analysis. Each opening has a new server and a new
browser, so nothing is cached and TensorBoard is still reading its events. The time runs from the
request for the page until the overview is drawn, so it includes TensorBoard's own start. The first
of the other views also loads plotly. Prints a Markdown table.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.browser import Report, browser_page, plain_tensorboard
from support.traces import Plan, write_job

AUTOTUNE = [sys.executable, "-m", "autotune"]


@contextlib.contextmanager
def autotune_view(folder):
    command = [*AUTOTUNE, "view", folder, "--no-browser", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1].partition("#")[0]
        finally:
            process.terminate()


def open_once(folder, server):
    """Seconds until the overview is drawn, our frame's part of them, and the slowest other view."""
    with browser_page() as page, server(folder) as url:
        start = time.perf_counter()
        report = Report.of_tab(page, url) if url else Report.of_file(page, folder)
        opening_s, switches_s = time.perf_counter() - start, []
        drawn_at = time.time()
        began_at = report.root.locator("body").evaluate("() => performance.timeOrigin") / 1000
        frame_s = drawn_at - began_at
        for view in report.names()[1:]:
            start = time.perf_counter()
            report.open(view)
            switches_s.append(time.perf_counter() - start)
    return opening_s, frame_s, max(switches_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    servers = {
        "`tensorboard --logdir`": lambda folder: plain_tensorboard("--logdir", folder),
        "`autotune view`": autotune_view,
        "`report.html`": lambda folder: contextlib.nullcontext(),
    }
    with tempfile.TemporaryDirectory() as scratch:
        traces, folder = Path(scratch, "traces"), Path(scratch, "run")
        late = args.ranks * 5 // 8
        write_job(traces, Plan(args.ranks, args.steps, layers=4, slowdown={late: 2}))
        subprocess.run([*AUTOTUNE, "analyze", "-o", folder, traces], check=True, stdout=sys.stderr)
        print(f"| {args.ranks} ranks, medians (s) | Opens | Of that, ours | Slowest other view |")
        print("|---|---|---|---|")
        for name, server in servers.items():
            runs = [open_once(folder, server) for _ in range(args.repeats)]
            figures = map(statistics.median, zip(*runs, strict=True))
            print(f"| {name} | {' | '.join(f'{each:.2f}' for each in figures)} |", flush=True)


if __name__ == "__main__":
    main()
