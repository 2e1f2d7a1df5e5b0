"""What a job has done besides steps on consecutive batches, which a replay must do again."""

import bisect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Self, TypeVar

import numpy as np

from jaxhooks import exact_json
from jaxhooks.exact_json import Json
from jaxhooks.population.changes import MemberChange

# Every checkpoint holds the journal, so it keeps only so many events of these kinds.
_MOST_REPLACEMENTS = 100
_MOST_CHANGES = 256
_MOST_MEMBER_CHANGES = 20_000
_STEP = attrgetter("step")


@dataclass(frozen=True)
class SkippedBatches:
    """A rollback has returned to `step`, and gone on after that many `batches`."""

    step: int
    batches: int


@dataclass(frozen=True)
class SetValues:
    """A hook has set a few small leaves of the state, which are named as in `Halt.leaves`."""

    step: int
    values: Mapping[str, np.ndarray]

    def since(self, earlier: object) -> Self:
        """Only the values that were added to an `earlier` event of the same step."""
        if not isinstance(earlier, SetValues):
            return self
        values = {name: x for name, x in self.values.items() if x is not earlier.values.get(name)}
        return replace(self, values=values)


@dataclass(frozen=True)
class ChangedMembers:
    """Members were copied or had values set, in that order, after any `SetValues` of the step."""

    step: int
    changes: tuple[MemberChange, ...]


@dataclass(frozen=True)
class SetHookStates:
    """Hooks that feed the step have paused, and have these states since, by their keys."""

    step: int
    states: Mapping[str, Json]


@dataclass(frozen=True)
class ReplacedState:
    """A hook has changed more than a journal can hold. Only a later checkpoint leads past it."""

    step: int


Event = SkippedBatches | SetValues | ChangedMembers | SetHookStates | ReplacedState
E = TypeVar("E", bound=Event)


class Journal:
    """An event takes effect after its step. What a rollback has undone is not in the journal.

    Attributes:
        events: in the order of their steps, with at most one of each kind for a step.
        forked_at: the step at which the job took over from another, if it did.
        skip_on, unwatched: the metrics for which it has skipped updates, and the leaves that did
            not count for that.
        uncounted, born_at: what forks have done to its optimizers, as in a `CountHistory`.
    """

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.forked_at: int | None = None
        self.skip_on: list[str] = []
        self.unwatched: list[str] = []
        self.uncounted: dict[str, int] = {}
        self.born_at: dict[str, dict[str, int]] = {}

    @classmethod
    def from_json(cls, saved: Json) -> Self:
        journal = cls()
        journal.set_state(saved)
        return journal

    def add(self, event: Event) -> int | None:
        """Returns the step of an older change of the state, if it had to forget one for this."""
        if isinstance(event, SetHookStates) and self._repeats(event):
            return None
        earlier = self._take(type(event), event.step)
        if isinstance(event, ChangedMembers) and isinstance(earlier, ChangedMembers):
            event = replace(event, changes=earlier.changes + event.changes)
        if isinstance(event, SetValues) and isinstance(earlier, SetValues):
            event = replace(event, values={**earlier.values, **event.values})
        if isinstance(event, SetHookStates) and isinstance(earlier, SetHookStates):
            event = replace(event, states={**earlier.states, **event.states})
        if isinstance(event, ReplacedState):
            self._take(SetValues, event.step)
        bisect.insort(self.events, event, key=_STEP)
        return self._keep_short()

    def of_kind(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]

    def changes_of_members(self, step: int) -> tuple[MemberChange, ...]:
        found = (event.changes for event in self.of_kind(ChangedMembers) if event.step == step)
        return next(found, ())

    def undo_after(self, step: int) -> None:
        self.events = [event for event in self.events if event.step <= step]

    def note_skipping(self, metrics: Iterable[str], unwatched: Iterable[str]) -> None:
        self.skip_on = sorted({*self.skip_on, *metrics})
        self.unwatched = sorted({*self.unwatched, *unwatched})

    def get_state(self) -> Json:
        """Part of the checkpoint format."""
        return {
            "forked_at": self.forked_at,
            "jumps": [[each.step, each.batches] for each in self.of_kind(SkippedBatches)],
            "replaced_at": [each.step for each in self.of_kind(ReplacedState)],
            "values": [[e.step, exact_json.encode(e.values)] for e in self.of_kind(SetValues)],
            "members": [
                [event.step, [exact_json.encode(vars(change)) for change in event.changes]]
                for event in self.of_kind(ChangedMembers)
            ],
            "hook_states": [[each.step, each.states] for each in self.of_kind(SetHookStates)],
            "skip_on": self.skip_on,
            "unwatched": self.unwatched,
            "uncounted": self.uncounted,
            "born_at": self.born_at,
        }

    def set_state(self, saved: Json) -> None:
        """An older checkpoint may lack any field, or have no journal."""
        saved = saved or {}
        events: list[Event] = [SkippedBatches(*jump) for jump in saved.get("jumps", ())]
        events += [ReplacedState(step) for step in saved.get("replaced_at", ())]
        events += [SetValues(step, exact_json.decode(x)) for step, x in saved.get("values", ())]
        events += [
            ChangedMembers(step, tuple(MemberChange(**x) for x in exact_json.decode(changes)))
            for step, changes in saved.get("members", ())
        ]
        events += [SetHookStates(*each) for each in saved.get("hook_states", ())]
        self.events = sorted(events, key=_STEP)
        self.forked_at = saved.get("forked_at")
        self.skip_on = saved.get("skip_on", [])
        self.unwatched = saved.get("unwatched", [])
        self.uncounted = saved.get("uncounted", {})
        self.born_at = saved.get("born_at", {})

    def _repeats(self, event: SetHookStates) -> bool:
        earlier = self.of_kind(SetHookStates)
        return bool(earlier) and earlier[-1].states == event.states

    def _take(self, kind: type, step: int) -> Event | None:
        """Removes the event of that kind at that step, if there is one."""
        for place in range(bisect.bisect_left(self.events, step, key=_STEP), len(self.events)):
            if self.events[place].step == step and isinstance(self.events[place], kind):
                return self.events.pop(place)
        return None

    def _keep_short(self) -> int | None:
        """The oldest change of values becomes a bare replacement. Of other kinds it is dropped."""
        of_members = self.of_kind(ChangedMembers)
        count = sum(len(event.changes) for event in of_members[1:])
        if len(of_members) > _MOST_CHANGES or count > _MOST_MEMBER_CHANGES:
            self._take(ChangedMembers, of_members[0].step)
            self.add(ReplacedState(of_members[0].step))
        for kind, most in ((SetHookStates, _MOST_CHANGES), (ReplacedState, _MOST_REPLACEMENTS)):
            for event in [each for each in self.events if isinstance(each, kind)][:-most]:
                self._take(kind, event.step)
        changes = self.of_kind(SetValues)
        if len(changes) <= _MOST_CHANGES:
            return None
        self.add(ReplacedState(changes[0].step))
        return changes[0].step
