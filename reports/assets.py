"""The scripts and the style sheet that draw the views."""

from importlib.util import find_spec
from pathlib import Path

PLOTLY = "plotly.min.js"
CONTENT_TYPES = {
    "tab.js": "text/javascript",
    "app.js": "text/javascript",
    "style.css": "text/css",
    PLOTLY: "text/javascript",
}


def read_asset(name: str) -> str:
    folder = Path(__file__).parent / "static"
    if name == PLOTLY:
        # Its wheel carries the JavaScript, which is all we need of it.
        spec = find_spec("plotly")
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError("the charts need plotly: pip install plotly", name="plotly")
        folder = Path(spec.origin).parent / "package_data"
    return (folder / name).read_text(encoding="utf-8")
