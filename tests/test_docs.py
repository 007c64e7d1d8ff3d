import json
import re
import shlex
from pathlib import Path

import pytest

from support.jobs import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {name}#{anchor}"
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []


@pytest.mark.slow
def test_the_guides_commands_work_as_written(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    commands = re.findall(r"^autotune (.+)$", (ROOT / "docs/guide.md").read_text(), re.MULTILINE)
    for command in commands:
        done = cli(*shlex.split(command), cwd=tmp_path, env={"XDG_STATE_HOME": str(tmp_path)})
    assert json.loads(done.stdout.splitlines()[-1])["steps"] == 40
    before = json.loads((tmp_path / "runs/before/summary.json").read_text())
    assert "redundant_gradient_sync" in [finding["kind"] for finding in before["findings"]]
    assert json.loads((tmp_path / "runs/verify/verify.json").read_text())["to_the_end"]
