"""Calls a job's hooks in order, and keeps one's error from disturbing the others."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxhooks import checks, exact_json
from jaxhooks.engine.control import Control
from jaxhooks.errors import Interrupted
from jaxhooks.exact_json import Json
from jaxhooks.notices import notice
from jaxhooks.programs.runner import FinishedRun
from jaxhooks.programs.strategies import Guards
from jaxhooks.protocol.hook import Context, Hook, keys_of
from jaxhooks.protocol.schedule import Schedule
from jaxhooks.protocol.views import Halt, Run, Stopwatch
from jaxhooks.summaries.writer import Writer
from jaxhooks.trees import PyTree

_METHODS = [name for name, value in vars(Hook).items() if callable(value)]
PRISTINE = "_jaxhooks_pristine_state"


class HookSet:
    """Hooks are known by their place in the list.

    Attributes:
        keys: what each hook's state is saved under: its class name and occurrence.
        overriding: for each method of `Hook`, the hooks that have their own.
        calling: the method that is being called now.
        may_roll_back: whether any of them may.
    """

    def __init__(
        self, hooks: Sequence[Hook], contexts: list[Context], control: Control, stopwatch: Stopwatch
    ) -> None:
        self.keys = keys_of(hooks)
        self.overriding = {
            method: [index for index, hook in enumerate(hooks) if overrides(hook, method)]
            for method in _METHODS
        }
        self.calling: str | None = None
        self.may_roll_back = any(hooks[i].may_roll_back for i in self.overriding["on_halt"])
        self._thread = 0
        self._may_interrupt = False
        self._hooks = tuple(hooks)
        self._contexts = contexts
        self._control = control
        self._stopwatch = stopwatch
        self._receivers = [
            (i, hooks[i], f"{type(hooks[i]).__name__}.after_run")
            for i in self.overriding["after_run"]
        ]
        self._failed: dict[int, str] = {}  # the method that raised
        self._states: dict[str, Json] = {}

    def call(self, index: int, method: str, *more: object) -> None:
        """An error fails the job, which still serves the other hooks and saves before it raises."""
        if index not in self._failed:
            hook = self._hooks[index]
            self.calling = method
            self._thread = threading.get_ident()
            with self._stopwatch("hooks", f"{type(hook).__name__}.{method}"):
                try:
                    getattr(hook, method)(self._contexts[index], *more)
                except Interrupted:
                    raise
                except BaseException as error:
                    self._fail(index, method, error)
            self.calling = None

    @property
    def calling_here(self) -> str | None:
        """`calling`, unless another thread asks."""
        return self.calling if self._thread == threading.get_ident() else None

    def pause(self, due: Sequence[int], *, can_resume: bool) -> Sequence[int]:
        """Calls `at_pause`. Returns the hook that a signal has interrupted, and those after it.

        Unless the job `can_resume` and call it again, a hook is left to give way by itself.
        """
        for place, index in enumerate(due):
            before = self._state_to_return_to(index) if can_resume else None
            try:
                self._may_interrupt = before is not None
                self.call(index, "at_pause")
                self._may_interrupt = False
            except Interrupted:
                self._may_interrupt = False
                self.calling = None
                self._return_to(index, before or [])
                if can_resume:
                    name = type(self._hooks[index]).__name__
                    text = f"The signal has cut {name} short. The resume calls it again."
                    notice("hook-interrupted", text)
                return due[place:]
        return ()

    def interrupt(self) -> None:
        """For a signal handler. Raises into an `at_pause` that can be called again."""
        if self._may_interrupt:
            self._may_interrupt = False
            raise Interrupted

    def let_finish(self) -> None:
        """The hook that is being called has done what must not be done twice."""
        self._may_interrupt = False

    def _state_to_return_to(self, index: int) -> list[Json] | None:
        if not self._control.is_alone:  # they could not be interrupted at the same point
            return None
        try:
            return [self._encoded_state(index)] if index in self.overriding["get_state"] else []
        except Exception:  # the next save reports it
            return None

    def _return_to(self, index: int, states: Sequence[Json]) -> None:
        for state in states:
            self._hooks[index].set_state(exact_json.decode(state))

    def call_all(self, method: str, *more: object) -> None:
        for index in self.overriding[method]:
            self.call(index, method, *more)

    def call_together(self, method: str) -> None:
        """As `call_all`. Afterwards what they have asked for, on any process, is agreed."""
        if self.overriding[method]:
            self.call_all(method)
            self._control.agree(f"the hooks' {method}")

    def deliver(
        self,
        run: FinishedRun,
        finished_at: float,
        due: Mapping[int, Sequence[int]],
    ) -> None:
        """Calls `after_run`, which with short runs is the hottest path in Python."""
        steps = np.arange(run.first, run.last + 1)
        sizes = run.batch_sizes
        shared = Run(steps, run.metrics, steps[:0], run.skipped, sum(sizes), finished_at, sizes)
        activity, contexts = self._stopwatch, self._contexts
        kind, detail = activity.kind, activity.detail
        self.calling = "after_run"
        self._thread = threading.get_ident()
        for index, hook, label in self._receivers:
            if index not in self._failed:
                own = replace(shared, due=np.array(due[index])) if index in due else shared
                activity.switch("hooks", label)
                try:
                    hook.after_run(contexts[index], own)
                except BaseException as error:
                    self._fail(index, "after_run", error)
        self.calling = None
        activity.switch(kind, detail)

    def _fail(self, index: int, method: str, error: BaseException) -> None:
        self._failed[index] = method
        self._control.fail(error)

    def failed_in(self, method: str) -> list[int]:
        return [index for index, where in self._failed.items() if where == method]

    def schedules(self) -> list[Schedule | None]:
        for hook in self._hooks:
            if not isinstance(hook.schedule, Schedule | None):
                raise TypeError(
                    f"{type(hook).__name__}.schedule is {hook.schedule!r}, but must be None or a "
                    "Schedule, such as jh.Schedule(every_steps=100)."
                )
        return [hook.schedule for hook in self._hooks]

    def checked_guards(self, metrics: Collection[str], unwatched: Collection[int]) -> Guards:
        for attribute in ("halt_on", "skip_on"):
            for hook in self._hooks:
                asker = f"{type(hook).__name__}.{attribute}"
                checks.known_metrics(asker, _watched(hook, attribute), metrics)
        return guards_of(self._hooks, metrics, unwatched)

    def handlers_of(self, halt: Halt, requester: int | None) -> list[int]:
        """The hooks whose `on_halt` is to be called."""
        able, causes = self.overriding["on_halt"], halt.metrics.keys()
        if requester is not None:
            return [index for index in able if index == requester]
        return [i for i in able if halt.leaves or causes & _watched(self._hooks[i], "halt_on")]

    def start_afresh(self) -> None:
        """Gives each hook the state that it had before its first job."""
        for index in self.overriding["get_state"]:
            hook = self._hooks[index]
            if PRISTINE not in vars(hook):
                try:
                    vars(hook)[PRISTINE] = [self._encoded_state(index)]
                except AttributeError:  # its `begin` makes its state
                    vars(hook)[PRISTINE] = []
            else:
                self._return_to(index, vars(hook)[PRISTINE])

    def get_states(self, *, may_raise: bool = False) -> dict[str, Json]:
        """By key. A hook that fails here fails the job, and its last good state stands in."""
        for index in self.overriding["get_state"]:
            try:
                self._states[self.keys[index]] = self._encoded_state(index)
            except BaseException as error:
                if may_raise:
                    raise
                self._control.fail(error)
        return dict(self._states)

    def states_of(self, hooks: Iterable[int]) -> dict[str, Json]:
        """By key, the present states of those of these hooks that can give one."""
        states = {}
        for index in set(hooks) & set(self.overriding["get_state"]):
            with contextlib.suppress(Exception):  # the next save reports it
                states[self.keys[index]] = self._encoded_state(index)
        return states

    @property
    def saved_states(self) -> dict[str, Json]:
        """Those of the checkpoint that was last taken or loaded."""
        return dict(self._states)

    def set_states(self, states: Mapping[str, Json], *, except_hook: int | None = None) -> None:
        """`except_hook` is one that rolls back. Then a hook that has no state there starts anew."""
        for index, key in enumerate(self.keys):
            if index == except_hook:
                continue
            if key in states:
                self._states[key] = states[key]
                self._return_to(index, [states[key]])
            elif except_hook is not None:
                self._return_to(index, vars(self._hooks[index]).get(PRISTINE, []))

    def close(self) -> None:
        for error in close_all(self._hooks):
            if not self._control.is_abandoned:
                self._control.fail(error)

    def release(self) -> None:
        """The contexts lead back to the job, which would otherwise wait for the collector."""
        self._contexts.clear()

    def _encoded_state(self, index: int) -> Json:
        hook = self._hooks[index]
        return exact_json.encode(hook.get_state(), f"{type(hook).__name__}.get_state()")


def merged_feed(hooks: Sequence[Hook]) -> Callable[[int], dict[str, PyTree]]:
    """A function from a step to what all hooks feed it."""
    feeding = [hook for hook in hooks if overrides(hook, "feed")]

    def feed(step: int) -> dict[str, PyTree]:
        fed: dict[str, PyTree] = {}
        for hook in feeding:
            values = hook.feed(step)
            if values is None:
                continue
            if not isinstance(values, (dict, Mapping)):  # the first is several times quicker
                raise TypeError(
                    f"{type(hook).__name__} feeds {values!r}, but must feed a dict of keywords for "
                    "the step, such as {'rate': 0.1}."
                )
            if fed and not fed.keys().isdisjoint(values):
                raise ValueError(
                    f"{type(hook).__name__} feeds {min(fed.keys() & values.keys())!r}, as another "
                    "hook does. Rename one."
                )
            fed.update(values)
        return fed

    return feed


def guards_of(
    hooks: Sequence[Hook], metrics: Collection[str], unwatched: Collection[int]
) -> Guards:
    """Those of `metrics` that are in any hook's `halt_on` and `skip_on`."""
    halt_on, skip_on = (
        sorted({name for hook in hooks for name in _watched(hook, attribute) if name in metrics})
        for attribute in ("halt_on", "skip_on")
    )
    return Guards(tuple(halt_on), tuple(skip_on), frozenset(unwatched))


def close_all(hooks: Iterable[Hook | Writer]) -> list[Exception]:
    """Closes all of them, and returns what they raised."""
    errors = []
    for hook in hooks:
        try:
            hook.close()
        except Exception as error:
            errors.append(error)
    return errors


def _watched(hook: Hook, attribute: str) -> tuple[str, ...]:
    return checks.names(f"{type(hook).__name__}.{attribute}", getattr(hook, attribute))


def overrides(hook: Hook, method: str) -> bool:
    return getattr(getattr(hook, method), "__func__", None) is not getattr(Hook, method)
