"""`report.html`: the views of the TensorBoard tab, as one file that needs no network."""

import base64
import hashlib
import html
from pathlib import Path

from . import storage
from .assets import PLOTLY, read_asset
from .redaction import redacted
from .runs import Document
from .units import one_line
from .views import encode, views_of
from .views.blocks import Chart

PAGE = "report.html"


def write_page(folder: Path, document: Document) -> Path:
    document = redacted(document)
    views = views_of(document, folder)
    scripts = [read_asset("app.js") + "\nshowReport();\n"]
    blocks = (block for view in views for panel in view.panels for block in panel.blocks)
    if any(isinstance(block, Chart) for block in blocks):
        scripts.append(read_asset(PLOTLY))
    # Only these scripts may run, and nothing may be fetched, whatever a name in the data says.
    allowed = " ".join(f"'sha256-{_digest(script)}'" for script in scripts)
    policy = f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data:"
    # No "<" is left to end the element early.
    data = encode(views).decode().replace("<", "\\u003c")
    lines = [
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<link rel="icon" href="data:,">',
        f"<title>{html.escape(one_line(folder.resolve().name))}</title>",
        f"<style>{read_asset('style.css')}</style>",
        f"<body>\n<noscript>{html.escape(one_line(document.verdict))}</noscript>",
        f'<script type="application/json" id="views">{data}</script>',
        f'<script type="module">{scripts[0]}</script>',
        *(f'<script type="text/plain" id="plotly">{script}</script>' for script in scripts[1:]),
        "</body>\n</html>\n",
    ]
    path = folder / PAGE
    storage.write_text(path, "\n".join(lines))
    return path


def _digest(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
