"""Shows how far a job has come."""

import sys
from collections import deque
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxhooks import checks
from jaxhooks.population.members import Population, is_per_member, median
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.views import Run

_REDRAW_SECS = 0.1
_RATE_OVER_DRAWS = 30


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # or else tqdm starts a thread that never ends


class ProgressBarHook(Hook):
    """Shows step, rate, loss and time left on standard error.

    A terminal or a notebook gets a bar. A file gets a plain line every `line_secs`. Of a population
    it shows how many members are alive, and their least and median loss.
    """

    def __init__(self, *, line_secs: float = 10.0) -> None:
        self._line_secs = checks.seconds("line_secs", line_secs)
        self._bar: _Bar | None = None
        self._unshown: Context | None = None

    def begin(self, ctx: Context) -> None:
        self._interactive = _is_interactive()
        self._marks: deque[tuple[float, int]] = deque(maxlen=_RATE_OVER_DRAWS)
        self._next_time = 0.0
        self._latest_time = 0.0

    def after_run(self, ctx: Context, run: Run) -> None:
        if not ctx.is_chief:
            return
        self._latest_time = run.finished_at
        self._unshown = ctx
        if not self._marks or self._latest_time >= self._next_time:
            self._show(ctx)

    def close(self) -> None:
        if self._unshown is not None:
            self._show(self._unshown)
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _show(self, ctx: Context) -> None:
        self._unshown = None
        now = self._latest_time
        self._next_time = now + (_REDRAW_SECS if self._interactive else self._line_secs)
        self._marks.append((now, ctx.step))
        position = f"step {ctx.step}" + (f"/{ctx.last_step}" if ctx.last_step else "")
        loss = ctx.metrics.get("loss")
        population = ctx.population
        details = self._pace(ctx) + (_members(population, loss) if population else _loss(loss))
        try:
            if self._interactive:
                self._draw(ctx, position, details)
            else:
                print(", ".join([position, *details]), file=sys.stderr, flush=True)
        except OSError:
            self._next_time = float("inf")  # a closed pipe is no reason to stop training

    def _draw(self, ctx: Context, position: str, details: list[str]) -> None:
        if self._bar is None:
            # tqdm puts a comma before {postfix}, so the details go in as the unit.
            middle = " |{bar}| " if ctx.last_step else ", "
            self._bar = _Bar(bar_format="{desc}" + middle + "{unit}", unit="", dynamic_ncols=True)
        self._bar.n = ctx.step
        self._bar.total = ctx.last_step and max(ctx.last_step, ctx.step)
        self._bar.unit = ", ".join(details)
        self._bar.set_description_str(position)

    def _pace(self, ctx: Context) -> list[str]:
        (then, earlier), (now, step) = self._marks[0], self._marks[-1]
        if now <= then or step <= earlier:
            return []
        rate = (step - earlier) / (now - then)
        pace = [f"{rate:.0f} steps/s" if rate >= 100 else f"{rate:.3g} steps/s"]
        if ctx.last_step:
            pace.append(f"{tqdm.format_interval(max(ctx.last_step - step, 0) / rate)} left")
        return pace


def _loss(value: Any) -> list[str]:
    if value is None or np.size(value) == 0:
        return []
    with np.errstate(invalid="ignore"):
        mean = np.asarray(value).astype(complex if np.iscomplexobj(value) else float).mean()
    return [f"loss {mean:.4g}" + (f" (mean of {np.size(value)})" if np.size(value) > 1 else "")]


def _members(population: Population, losses: Any) -> list[str]:
    alive = population.alive
    details = [f"{alive.sum()}/{len(alive)} alive"]
    if is_per_member(losses, len(alive)) and alive.any() and not np.iscomplexobj(losses):
        with np.errstate(invalid="ignore"):
            rows = losses[alive].astype(float).reshape(alive.sum(), -1)
            each = rows.sum(axis=1) / rows.shape[1]
        details.append(f"loss {np.fmin.reduce(each):.4g} best, {median(each):.4g} median")
    return details


def _is_interactive() -> bool:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())
