"""What a checkpoint holds beside the state: taken from a job's parts, and given back to them."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from jaxhooks import exact_json
from jaxhooks.checkpointing.manifest import Address
from jaxhooks.checkpointing.scores import ExtremeScores
from jaxhooks.data.stream import BatchStream
from jaxhooks.engine.bests import scalars_of
from jaxhooks.engine.changes import Changes
from jaxhooks.engine.control import Control
from jaxhooks.engine.course import Course
from jaxhooks.engine.fates import Fates
from jaxhooks.engine.hook_set import HookSet
from jaxhooks.engine.planner import Planner
from jaxhooks.errors import summary_of
from jaxhooks.exact_json import Json
from jaxhooks.members import population_in
from jaxhooks.programs.hyperparameters import Hyperparameters
from jaxhooks.programs.runner import Runner
from jaxhooks.protocol.requests import LastStepRequest, SaveRequest, StopRequest
from jaxhooks.summaries.curves import write_metrics
from jaxhooks.summaries.fan_out import Summaries
from jaxhooks.trees import Leaves


@dataclass(frozen=True)
class Record:
    """What a checkpoint holds beside the state. Its JSON form is part of the checkpoint format.

    A new field needs a default, for the checkpoints that lack it.

    Attributes:
        data: each process's `Position`, as a dict.
        hooks: each hook's encoded state, by key.
        pauses: by hook key, what `Agenda.get_state` gave.
        metrics: those of the checkpoint's step, encoded.
        unwatched: the names of the leaves that did not begin finite.
        failed: by key, the schedules of the hooks that raised at this step's pause.
        stop_reason, stop_at: what hooks had asked for, and the job did not get to.
        job: what `Changes` compares at the next start.
        best, directions: `Directions.kept` and `Directions.sure`.
        rollback_to: the step that a rollback returns to from here on. None means this one.
        members: in a population, what `Fates.to_json` gave.
        course: what `Course.to_json` gave.
        scores: what `ExtremeScores.to_json` gave.
        hyperparameters: what `Hyperparameters.to_json` gave.
    """

    data: list[Json]
    hooks: dict[str, Json]
    pauses: dict[str, Json]
    metrics: dict[str, Json]
    unwatched: list[str]
    failed: dict[str, str] = field(default_factory=dict)
    stop_reason: str | None = None
    stop_at: int | None = None
    job: Json = None
    best: dict[str, str] | None = None
    rollback_to: int | None = None
    members: Json = None
    course: Json = None
    scores: Json = None
    directions: dict[str, str] | None = None
    hyperparameters: Json = None


@dataclass(frozen=True)
class Snapshot:
    step: int
    leaves: Leaves
    metrics: dict[str, Any]
    record: Record
    new_schedules: Collection[Address] | None = None  # only a fork's has them

    @classmethod
    def of(cls, step: int, leaves: Leaves, record: Record) -> Self:
        """With the metrics that the record holds."""
        metrics = {name: exact_json.decode(value) for name, value in record.metrics.items()}
        return cls(step, leaves, metrics, record)

    @property
    def scalars(self) -> dict[str, float]:
        """What retention goes by."""
        return scalars_of(self.metrics, population_in(vars(self.record)), self.step)


@dataclass(frozen=True)
class Records:
    _control: Control
    _hooks: HookSet
    _planner: Planner
    _runner: Runner
    _batches: BatchStream
    _summaries: Summaries
    _changes: Changes
    _fates: Fates | None
    _course: Course
    _hyperparameters: Hyperparameters
    scores: ExtremeScores = field(default_factory=ExtremeScores)

    def note_added_metrics(
        self,
        step: int,
        before: Mapping[str, Any],
        after: Mapping[str, Any],
        logged: Collection[str],
    ) -> dict[str, float]:
        """Returns the scalars that hooks have set at a pause, and logs the new ones among them.

        `logged` names those that the hooks have written themselves.
        """
        population = self._fates.population if self._fates else None
        changed = {name: value for name, value in after.items() if value is not before.get(name)}
        new = {name: value for name, value in changed.items() if name not in before}
        new_scalars = scalars_of(new, population, step)
        unlogged = {name: value for name, value in new_scalars.items() if name not in logged}
        if unlogged:
            write_metrics(self._summaries.writer("train"), step, unlogged)
        added = scalars_of(changed, population, step)
        self.scores.enter(step, added)
        return added

    def take(self, step: int, metrics: Mapping[str, Any], *, is_finished: bool) -> Record:
        """With this process's position alone. The checkpointer adds its own fields."""
        return self._record(step, metrics, self._hooks.get_states(), is_finished)

    def take_for_result(self, step: int, *, is_finished: bool, is_saved: bool) -> Record | str:
        """Or why there is none. That must not fail a job, whose result may never be forked."""
        hooks = self._hooks
        try:
            states = hooks.saved_states if is_saved else hooks.get_states(may_raise=True)
            return self._record(step, {}, states, is_finished)
        except Exception as error:
            return summary_of(error)

    def _record(
        self, step: int, metrics: Mapping[str, Any], states: dict[str, Json], is_finished: bool
    ) -> Record:
        hooks, planner, spoiled = self._hooks, self._planner, self._runner.spoiled_at_first
        names = self._runner.signature.leaf_names if spoiled else []
        # A job that is interrupted more often than it saves would have nothing to roll back to.
        now = self._control.now if hooks.may_roll_back else None
        # A resume takes back all that is written for later steps.
        pauses = planner.get_states(step, now, inspects_again=self._summaries.furthest > step)
        stop_at = planner.lasting_stop
        return Record(
            data=[asdict(self._batches.resume_point())],
            hooks=states,
            pauses={key: state for key, state in zip(hooks.keys, pauses, strict=True) if state},
            metrics=_encoded(metrics),
            unwatched=[names[index] for index in sorted(spoiled)],
            failed={hooks.keys[h]: repr(planner.schedule(h)) for h in hooks.failed_in("at_pause")},
            stop_reason=None if is_finished else self._control.decision.stop_reason,
            stop_at=None if is_finished and stop_at == step else stop_at,
            job=self._changes.to_json(),
            members=self._fates.to_json() if self._fates else None,
            course=self._course.to_json(),
            scores=self.scores.to_json(),
            hyperparameters=self._hyperparameters.to_json(),
        )

    def give_back(self, snapshot: Snapshot, *, but: int | None = None) -> None:
        """The hook `but` keeps its state."""
        step, record = snapshot.step, snapshot.record
        self._course.take_over(record.course)
        self.scores.take_over(record.scores)
        self._hooks.set_states(record.hooks, but=but)
        self._planner.set_states(step, [record.pauses.get(key, {}) for key in self._hooks.keys])
        if record.stop_at is not None:
            self._control.request(LastStepRequest(record.stop_at, is_lasting=True, cause=step))

    def take_up_unfinished(self, record: Record, step: int) -> bool:
        """Asks for what the interrupted start would have gone on to do. Returns if there is any."""
        if record.stop_reason is not None:
            self._control.request(StopRequest(record.stop_reason, cause=step))
        has_work = record.stop_reason is not None
        for hook, key in enumerate(self._hooks.keys):
            # Another schedule means another hook, though its class is the same.
            if record.failed.get(key) == repr(self._planner.schedule(hook)):
                self._planner.pause_at(hook, step, cause=step)
                has_work = True
            if step in record.pauses.get(key, {}).get("at", ()):  # a signal cut the pause short
                self._control.request(SaveRequest(is_target=False))
                has_work = True
        return has_work


def _encoded(metrics: Mapping[str, Any]) -> dict[str, Json]:
    encoded = {}
    for name, value in metrics.items():
        with contextlib.suppress(TypeError):  # a hook's odd value must not cost the checkpoint
            encoded[str(name)] = exact_json.encode(value)
    return encoded
