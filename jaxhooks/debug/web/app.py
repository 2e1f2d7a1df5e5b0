"""The page's requests. Its script fetches parts of the page, which templates render here."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from markupsafe import Markup
from werkzeug.wrappers import Request, Response

from jaxhooks.debug.remote.front import job_in_words
from jaxhooks.debug.remote.job import Job
from jaxhooks.debug.watch.choice import Watchable
from jaxhooks.debug.watch.packing import Value
from jaxhooks.debug.watch.slices import index_in_words
from jaxhooks.debug.web import tensors, tree
from jaxhooks.debug.web.guard import guarded, new_token, refusal_of
from jaxhooks.debug.web.workbench import Workbench
from jaxhooks.escaping import presentable
from jaxhooks.reports.drawing import COLORS, Line, draw_curves
from jaxhooks.reports.templating import environment
from jaxhooks.trees import describe

_VIEWS = ("numbers", "histogram", "heat map")
_LINES_AROUND = 5
_REFUSALS = (ValueError, RuntimeError, OSError)


class DebuggerApp:
    """A WSGI application, which works under any path.

    With no `workbench`, the page asks for a port, and `listen` makes one that listens there.
    """

    def __init__(
        self,
        token: str,
        workbench: Workbench | None = None,
        listen: Callable[[int], Workbench] | None = None,
    ) -> None:
        self._token = token
        self._workbench = workbench
        self._listen = listen
        self._templates = environment("jaxhooks.debug.web")
        self._read = functools.lru_cache(2)(_read)  # a summary and a value, for a change of view

    def __call__(self, environ: Any, start_response: Any) -> Any:
        request = Request(environ)
        return self._answer(request)(environ, start_response)

    def _answer(self, request: Request) -> Response:
        refusal = refusal_of(request, self._token)
        if refusal:
            return _text(refusal, 403)
        routes = {
            ("GET", ""): self._page,
            ("GET", "index.html"): self._page,  # TensorBoard drops a slash at the end of a path
            ("GET", "state"): self._state,
            ("GET", "tree"): self._tree,
            ("GET", "value"): self._value,
            ("GET", "heat-map"): self._heat_map,
            ("POST", "do"): self._do,
        }
        route = routes.get((request.method, request.path.rpartition("/")[2]))
        if route is None:
            return _text("There is no such page.", 404)
        try:
            return route(request)
        except _REFUSALS as error:
            return _text(presentable(str(error)), 400)

    def _page(self, request: Request) -> Response:
        nonce = new_token()
        page = self._templates.get_template("debugger.html").render(nonce=nonce)
        allowed = f"script-src 'nonce-{nonce}'", "connect-src 'self'", "frame-src 'self'"
        return guarded(Response(page, mimetype="text/html"), *allowed)

    def _state(self, request: Request) -> Response:
        workbench = self._workbench
        job = workbench.job(request.args.get("job", "")) if workbench else None
        return self._part("state", workbench=workbench, job=job, job_in_words=job_in_words)

    def _tree(self, request: Request) -> Response:
        watchables = _watchables(self._job(request)[1])
        text = request.args.get("search", "").strip()
        if text:
            level = tree.search(watchables, text)
        else:
            level = tree.level_of(watchables, request.args.get("folder", ""))
        return self._part("tree", level=level, describe=describe)

    def _value(self, request: Request) -> Response:
        workbench, job = self._job(request)
        item = _named(job, request.args.get("name", ""))
        view = request.args.get("view", _VIEWS[0])
        index = request.args.get("index", tensors.first_slice(item.shape))
        shown: dict[str, Any] = dict.fromkeys(["problem", "summary", "numbers", "drawing"])
        try:
            if job.held_before is not None:
                shown["summary"] = str(self._value_of(request, item, index, is_summary=True))
                part = self._part_of(request, item, index)
                if view == "numbers":
                    shown["numbers"] = tensors.numbers_of(part)
                elif view == "histogram":
                    shown["drawing"] = tensors.histogram_of(part)
        except _REFUSALS as error:
            shown["problem"] = str(error)
        curve = workbench.curve(job, item.name)
        lines = [Line(item.name, curve, COLORS[0], "members")] if curve else []
        return self._part(
            "value",
            job=job,
            item=item,
            type=describe(item),
            index=index,
            view=view,
            views=_VIEWS,
            source=_source(job, item),
            curve=draw_curves(lines, tensors.CHART) if lines else None,
            **shown,
        )

    def _heat_map(self, request: Request) -> Response:
        item = _named(self._job(request)[1], request.args.get("name", ""))
        part = self._part_of(request, item, request.args.get("index", ""))
        if not part.array.size:
            raise ValueError("That part has no elements.")
        figure = Markup(tensors.heat_map_of(part))
        page = self._templates.get_template("heat_map.html").render(figure=figure)
        # The sandbox gives its scripts an origin of their own.
        allowed = (
            "sandbox allow-scripts",
            "script-src 'unsafe-inline' 'unsafe-eval'",
            "font-src data:",
        )
        return guarded(Response(page, mimetype="text/html"), *allowed)

    def _do(self, request: Request) -> Response:
        if request.form.get("action") == "listen" and self._listen and not self._workbench:
            self._workbench = self._listen(int(request.form.get("port", "")))
        else:
            workbench, job = self._job(request)
            workbench.do(job, request.form)
        return _text("", 200)

    def _job(self, request: Request) -> tuple[Workbench, Job]:
        workbench = self._workbench
        job = workbench.job(request.args.get("job", "")) if workbench else None
        if workbench is None or job is None:
            raise ValueError("No job has connected yet.")
        return workbench, job

    def _part_of(self, request: Request, item: Watchable, index: str) -> tensors.Part:
        array = np.asarray(self._value_of(request, item, index, is_summary=False))
        return tensors.Part.of(array, item.shape, index)

    def _value_of(self, request: Request, item: Watchable, index: str, is_summary: bool) -> Value:
        workbench, job = self._job(request)
        if job.connected and job.held_before is None:
            raise ValueError("The job is running. Hold it to read a value.")
        hold = workbench.hold_number(job)
        return self._read(job, hold, item.name, index_in_words(index), is_summary)

    def _part(self, macro: str, **values: Any) -> Response:
        parts = self._templates.get_template("debugger_parts.html").module
        return guarded(Response(str(getattr(parts, macro)(**values)), mimetype="text/html"))


def _read(job: Job, hold: int, name: str, index: str, is_summary: bool) -> Value:
    """`hold` is for the cache."""
    values = job._read([name], is_summary, index)
    if name not in values:
        raise ValueError("This step does not reach that value.")
    return values[name]


def _watchables(job: Job) -> dict[str, Watchable]:
    return job.watchables | job.operations


def _named(job: Job, name: str) -> Watchable:
    item = job.watchables.get(name) or job.operations.get(name)
    if item is None:
        raise ValueError(f"This job has no value called {name!r}.")
    return item


def _source(job: Job, item: Watchable) -> list[tuple[int, str]]:
    """The numbered lines around that of its innermost call."""
    if not item.traceback:
        return []
    file, line, _ = item.traceback[-1]
    lines = [*enumerate(job.sources.get(file, "").split("\n"), 1)]
    return lines[max(0, line - 1 - _LINES_AROUND) : line + _LINES_AROUND]


def _text(text: str, status: int) -> Response:
    return guarded(Response(text, status, mimetype="text/plain"))
