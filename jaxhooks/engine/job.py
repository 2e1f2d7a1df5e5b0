"""The parts of one job, and where it stands."""

from __future__ import annotations

import functools
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from etils import epath

from jaxhooks.cluster.peers import Peers
from jaxhooks.data.layout import Layouts
from jaxhooks.data.sources import Source
from jaxhooks.data.stream import Tape
from jaxhooks.devices.mesh import make_mesh
from jaxhooks.devices.queueing import is_on_cpu
from jaxhooks.engine.checkpointer import Saver
from jaxhooks.engine.control import Agreement
from jaxhooks.engine.hook_set import Roster
from jaxhooks.engine.pace import Pace
from jaxhooks.engine.planner import Planner
from jaxhooks.engine.record import Record
from jaxhooks.engine.rewind_points import RewindPoints
from jaxhooks.programs.conformance import conforming_leaves
from jaxhooks.programs.runner import Runner
from jaxhooks.programs.runs import Finished, Runs
from jaxhooks.programs.state import Constants, InitialState, copy_to_devices
from jaxhooks.programs.tracing import StepSignature
from jaxhooks.protocol.activity import Activity
from jaxhooks.protocol.context import Context
from jaxhooks.protocol.settings import Settings
from jaxhooks.summaries.fan_out import Summaries

if TYPE_CHECKING:
    from jaxhooks.engine.recovery import Recovery

T = TypeVar("T")
PUSHED = object()  # in the place of `batches`: they come one at a time, through `tape.push`


class Job:
    """What the engine's modules share.

    Attributes:
        step, metrics: the last step that hooks have been told of. `runner` may be ahead of it.
        delivered: the run that ends there.
        data_ends_at: the data position at which some process has no more batches.
        recovery: the halt that is being served.
        halts: the steps of the halts that were served.
    """

    def __init__(
        self, settings: Settings, state: Any, batches: Any, workdir: epath.Path | None, peers: Peers
    ) -> None:
        self.settings, self.workdir = settings, workdir
        self.activity = Activity(settings.clock)
        self.planner = Planner(len(settings.hooks), settings.steps, settings.fixed_run)
        self.agreement = Agreement(peers, self.planner, settings.clock)
        self.roster = Roster(
            settings.hooks, lambda hook: Context(self, hook), self.agreement, self.activity
        )
        self.summaries = (
            Summaries(workdir, settings.writers) if self.agreement.is_chief else Summaries(None, ())
        )

        self.mesh = mesh = make_mesh() if settings.mesh is None else settings.mesh
        self.is_pushed = batches is PUSHED
        source = None if self.is_pushed else Source(batches, mesh)
        self.tape = Tape(source, Layouts(mesh, settings.fixed_run, stack=not self.is_pushed))
        self.initial: InitialState | None = InitialState(state, settings.sharding, mesh)
        skeleton, specs = self.initial.skeleton, self.initial.specs
        constants = Constants(settings.constants, mesh)
        form = StepSignature(settings.step_fn, skeleton, specs, constants, settings.seed, mesh)
        self.runner = Runner(form, self.roster.feed if self.roster.overriding["feed"] else None)
        self.runs = Runs()
        self.pace = Pace(len(specs) * mesh.size // peers.count if is_on_cpu(form.replicated) else 0)
        self.saver = Saver(self)
        self.rewind_points = RewindPoints(self.runner, self.tape)

        self.step = 0
        self.metrics: dict[str, Any] = {}
        self.delivered: Finished | None = None
        self.data_ends_at: int | None = None
        self.recovery: Recovery | None = None
        self.halts: set[int] = set()
        self.resumed = self.has_trained = self.stopped = False

    @property
    def stop_reason(self) -> str | None:
        """Why training is to stop after the steps that are dispatched, if it is."""
        agreement, last_step = self.agreement, self.planner.last_step
        if agreement.failure:
            return "error"
        if agreement.signal:
            return signal.Signals(agreement.signal).name
        if agreement.stop_reason:
            return agreement.stop_reason
        if last_step is not None and self.runner.step >= last_step:
            return "steps"
        return "data" if self.runner.position == self.data_ends_at else None

    @property
    def ends_in_order(self) -> bool:
        return not (self.agreement.failure or self.agreement.signal or self.stop_reason is None)

    def agree(self, payload: Any = None) -> list[Any]:
        return self.agreement.agree(self.runner.step, payload)

    def call_all(self, method: str) -> None:
        """Calls that method of each hook, and agrees on what they ask."""
        if self.roster.overriding[method]:
            self.roster.call_all(method)
            self.agree()

    def with_feed(self, prepare: Callable[[], T]) -> T | None:
        """What `prepare` makes from the hooks' feed, or None if that has failed on any process.

        No process may start a collective that another will not join.
        """
        if not self.roster.overriding["feed"]:
            return prepare()
        try:
            prepared = prepare()
        except Exception as error:
            self.agreement.fail(error)
        self.agree()
        return None if self.agreement.failure else prepared

    def take_over(self, step: int, record: Record, *, but: int | None = None) -> None:
        """Goes on from the checkpoint that `runner` has loaded. The hook `but` keeps its state."""
        self.step, self.metrics = step, record.metrics
        self.roster.set_states(record.hooks, but=but)
        for key, agenda in zip(self.roster.keys, self.planner.agendas, strict=True):
            agenda.set_state(step, record.pauses.get(key, {}))
        self.mark_checkpoint()

    def mark_checkpoint(self) -> None:
        """The state is that of this step's checkpoint, so a replay can start there."""
        self.rewind_points.set(functools.partial(self.saver.reload, self.step), self.metrics)

    def replace_state(self, state: Any) -> None:
        runner, form = self.runner, self.runner.form
        complaint = "ctx.replace_state was given a state of another form"
        leaves = conforming_leaves(state, form.skeleton, form.specs, complaint)
        held: list[Any] = runner.leaves or [None] * len(leaves)
        leaves = [
            new if new is old else copy_to_devices([new], [spec])[0]
            for new, old, spec in zip(leaves, held, form.specs, strict=True)
        ]
        if self.recovery is not None:
            self.recovery.settle(leaves)
        runner.leaves = leaves
        self.saver.unsaved = True
        self.rewind_points.clear()
