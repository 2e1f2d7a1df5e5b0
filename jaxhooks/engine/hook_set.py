"""Calls a job's hooks in order, and keeps one's error from disturbing the others."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxhooks import checks, exact_json
from jaxhooks.engine.control import Agreement
from jaxhooks.protocol.activity import Activity
from jaxhooks.protocol.context import Context
from jaxhooks.protocol.hook import Hook, Run
from jaxhooks.summaries.writer import Writer

_METHODS = [name for name, value in vars(Hook).items() if callable(value)]
_PRISTINE = "_jaxhooks_pristine_state"


class Roster:
    """Hooks are known by their place in the list.

    Attributes:
        keys: what each hook's state is saved under: its class name and occurrence.
        overriding: for each method of `Hook`, the hooks that have their own.
        calling: the method that is being called now.
    """

    def __init__(
        self,
        hooks: Sequence[Hook],
        context: Callable[[int], Context],
        agreement: Agreement,
        activity: Activity,
    ) -> None:
        self.hooks = hooks
        self.keys = _keys(hooks)
        self.overriding = {
            method: [index for index, hook in enumerate(hooks) if _overrides(hook, method)]
            for method in _METHODS
        }
        self.calling: str | None = None
        self._contexts = [context(index) for index in range(len(hooks))]
        self._agreement = agreement
        self._activity = activity
        self._failed: dict[int, str] = {}  # the method that raised
        self._states: dict[str, Any] = {}

    def call(self, index: int, method: str, *arguments: Any) -> None:
        """An error fails the job, which still serves the other hooks and saves before it raises."""
        with self._activity("hooks", method):
            self._call(index, method, arguments)

    def call_all(self, method: str, *arguments: Any) -> None:
        for index in self.overriding[method]:
            self.call(index, method, *arguments)

    def deliver(self, run: Run, due: Mapping[int, Sequence[int]]) -> None:
        """Calls `after_run`, which with short runs is the hottest path in Python."""
        with self._activity("hooks", "after_run"):
            for index in self.overriding["after_run"]:
                own = replace(run, due=np.array(due[index])) if index in due else run
                self._call(index, "after_run", (own,))

    def _call(self, index: int, method: str, arguments: tuple[Any, ...]) -> None:
        if index in self._failed:
            return
        hook, self.calling = self.hooks[index], method
        self._activity.detail = f"{type(hook).__name__}.{method}"
        try:
            getattr(hook, method)(self._contexts[index], *arguments)
        except BaseException as error:
            self._failed[index] = method
            self._agreement.fail(error)
        finally:
            self.calling = None

    def failed_in(self, method: str) -> list[str]:
        """The keys of the hooks that raised there."""
        return [self.keys[index] for index, where in self._failed.items() if where == method]

    def feed(self, step: int) -> dict[str, Any]:
        fed: dict[str, Any] = {}
        for index in self.overriding["feed"]:
            name, values = type(self.hooks[index]).__name__, self.hooks[index].feed(step)
            if values is not None and not isinstance(values, Mapping):
                raise TypeError(
                    f"{name} feeds {values!r}, but must feed a dict of keywords for the step, "
                    "such as {'rate': 0.1}."
                )
            if twice := fed.keys() & (values or {}).keys():
                raise ValueError(f"{name} feeds {min(twice)!r}, as another hook does. Rename one.")
            fed |= values or {}
        return fed

    def watched(self, attribute: str, known: Iterable[str]) -> list[str]:
        """The metrics in all hooks' `halt_on` or `skip_on`."""
        watched: list[str] = []
        for hook in self.hooks:
            asker = f"{type(hook).__name__}.{attribute}"
            names = checks.names(asker, getattr(hook, attribute))
            checks.known_metrics(asker, names, list(known))
            watched += names
        return sorted(set(watched))

    def start_afresh(self) -> None:
        """Gives each hook the state that it had before its first job."""
        for index in self.overriding["get_state"]:
            hook = self.hooks[index]
            if _PRISTINE not in vars(hook):
                try:
                    vars(hook)[_PRISTINE] = [self._encoded_state(index)]
                except AttributeError:  # its `begin` makes its state
                    vars(hook)[_PRISTINE] = []
            else:
                for state in vars(hook)[_PRISTINE]:
                    hook.set_state(exact_json.decode(state))

    def get_states(self) -> dict[str, Any]:
        """By key. A hook that fails here fails the job, and its last good state stands in."""
        for index in self.overriding["get_state"]:
            try:
                self._states[self.keys[index]] = self._encoded_state(index)
            except BaseException as error:
                self._agreement.fail(error)
        return dict(self._states)

    def set_states(self, states: Mapping[str, Any], *, but: int | None = None) -> None:
        for index, key in enumerate(self.keys):
            if key in states and index != but:
                self._states[key] = states[key]
                self.hooks[index].set_state(exact_json.decode(states[key]))

    def close(self) -> None:
        self._contexts.clear()  # they lead back to the job, which would wait for the collector
        for error in close_all(self.hooks):
            if not self._agreement.abandoned:
                self._agreement.fail(error)

    def _encoded_state(self, index: int) -> Any:
        hook = self.hooks[index]
        return exact_json.encode(hook.get_state(), f"{type(hook).__name__}.get_state()")


def close_all(hooks: Iterable[Hook | Writer]) -> list[Exception]:
    """Closes all of them, and returns what they raised."""
    errors = []
    for hook in hooks:
        try:
            hook.close()
        except Exception as error:
            errors.append(error)
    return errors


def _overrides(hook: Hook, method: str) -> bool:
    return getattr(getattr(hook, method), "__func__", None) is not getattr(Hook, method)


def _keys(hooks: Sequence[Hook]) -> list[str]:
    seen: Counter[str] = Counter()
    keys = []
    for hook in hooks:
        name = type(hook).__name__
        keys.append(f"{name}/{seen[name]}")
        seen[name] += 1
    return keys
