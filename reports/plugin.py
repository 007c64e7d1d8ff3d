"""The "Autotune" tab. Every TensorBoard on this Python imports this file, so it imports little.

The tab reads the stored documents, not events: so it shows a search's latest trial at once, and
need not wait for the events of hundreds of ranks to load.
"""

import functools
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tensorboard.backend.http_util import Respond
from tensorboard.plugins import base_plugin
from werkzeug import Request, Response
from werkzeug.utils import send_file

from .assets import CONTENT_TYPES, PLOTLY, read_asset

NAME = "autotune"
_PLOTLY_CACHE_S = 3600
# In --logdir_spec, a name may come before each path.
_NAMED = re.compile(r"(?:(?P<name>[^/:][^:]*):(?!//))?(?P<path>.*)", re.DOTALL)


class AutotunePlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = NAME

    def __init__(self, context: Any) -> None:
        self._roots = _roots(context.flags)

    def is_active(self) -> bool:
        return bool(self._runs())

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(
            es_module_path="/tab.js", tab_name="Autotune", disable_reload=True
        )

    def get_plugin_apps(self) -> dict[str, Callable[..., Any]]:
        routes: dict[str, Callable[[Request], Any]] = {
            "runs": self._serve_runs,
            "views": self._serve_views,
            "trace": self._serve_trace,
            **{name: functools.partial(_serve_asset, name) for name in CONTENT_TYPES},
        }
        return {f"/{name}": Request.application(serve) for name, serve in routes.items()}

    def _runs(self) -> dict[str, Path]:
        """Each output folder's document, by the name that the picker shows."""
        from .runs import find_documents
        from .units import printable

        runs = {}
        for prefix, root in self._roots:
            for path in find_documents(root):
                name = "/".join(filter(None, (prefix, *path.parent.relative_to(root).parts)))
                runs[printable(name or root.name)] = path
        return runs

    def _serve_runs(self, request: Request) -> Any:
        from .runs import status_of

        runs, now = [], time.time()
        for name, path in self._runs().items():
            try:
                runs.append((path.stat().st_mtime_ns, name, path))
            except OSError:
                continue
        newest_first = []
        for changed, name, path in sorted(runs, reverse=True):
            status = status_of(path, changed, now)
            # The file of a killed search stays as it is, while the age that is shown grows.
            version = f"{changed} {now // 10}" if status == "not responding" else str(changed)
            run = {"name": name, "kind": path.stem, "version": version, "status": status}
            newest_first.append(run)
        return Respond(request, newest_first, "application/json")

    def _serve_views(self, request: Request) -> Any:
        from .runs import read_document
        from .views import encode, views_of
        from .views.blocks import Empty, Panel, View

        path = self._runs().get(request.args.get("run", ""))
        try:
            if path is None:
                raise ValueError("This run's folder is gone.")
            views = views_of(read_document(path), path.parent, time.time())
        except ValueError as error:
            views = [View("Overview", [Panel(None, [Empty(str(error))])])]
        return Respond(request, encode(views), "application/json")

    def _serve_trace(self, request: Request) -> Any:
        from .runs import read_document, stored_traces
        from .summary import Summary

        path, file = self._runs().get(request.args.get("run", "")), request.args.get("path", "")
        try:
            document = path and read_document(path)
        except ValueError:
            document = None
        if not (path and isinstance(document, Summary)):
            return Respond(request, "There is no such run.", "text/plain", code=404)
        if file not in stored_traces(document, path.parent).values():
            return Respond(request, "This run has no such trace.", "text/plain", code=404)
        response: Response = send_file(
            path.parent / file,
            request.environ,
            mimetype="application/octet-stream",
            as_attachment=True,
            download_name=quote(Path(file).name),
        )
        response.headers["X-Content-Type-Options"] = "nosniff"
        return response


def _serve_asset(name: str, request: Request) -> Any:
    expires = _PLOTLY_CACHE_S if name == PLOTLY else 0
    return Respond(request, read_asset(name), CONTENT_TYPES[name], expires=expires)


def _roots(flags: Any) -> list[tuple[str, Path]]:
    """The local folders that TensorBoard was given, each with the prefix of its runs' names."""
    if logdir := getattr(flags, "logdir", None):
        named = [("", logdir)]
    else:
        specs = [spec for spec in (getattr(flags, "logdir_spec", None) or "").split(",") if spec]
        matches = [match for spec in specs if (match := _NAMED.match(spec))]
        named = [(match["name"] or match["path"], match["path"]) for match in matches]
    return [
        (name, Path(os.path.abspath(os.path.expanduser(path))))
        for name, path in named
        if "://" not in path
    ]
