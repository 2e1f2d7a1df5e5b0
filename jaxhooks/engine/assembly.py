"""Puts a job together: first its form, which needs no device, and then its parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from etils import epath

from jaxhooks.cluster.peers import Peers
from jaxhooks.data.epochs import Epochs
from jaxhooks.data.gathering import Gatherer
from jaxhooks.data.layouts import Layout, Layouts
from jaxhooks.data.sources import Source
from jaxhooks.data.stream import PrefetchedStream, PushedStream
from jaxhooks.devices.mesh import make_mesh
from jaxhooks.engine.checkpointer import Checkpointer
from jaxhooks.engine.control import Control
from jaxhooks.engine.hook_set import HookSet, merged_feed
from jaxhooks.engine.planner import Agenda, Pace, Planner
from jaxhooks.engine.recovery import Recovery
from jaxhooks.log import logger, warn
from jaxhooks.programs.metrics import ExposingTables, Tables
from jaxhooks.programs.program import Feeds, ProgramCache, StepProgram
from jaxhooks.programs.runner import Runner
from jaxhooks.programs.state import Constants, InitialState
from jaxhooks.programs.strategies import Fuse, Guards, Strategy, choose_strategy
from jaxhooks.programs.tracing import StepSignature, TracedStep
from jaxhooks.protocol.hook import Settings
from jaxhooks.protocol.views import Stopwatch
from jaxhooks.summaries.fan_out import Summaries
from jaxhooks.trees import PyTree, bytes_a_device

PUSHED = object()  # in the place of `batches`: the caller pushes them one at a time
_MANY_PROGRAMS = 4


@dataclass(frozen=True)
class Blueprint:
    """All that a job's programs are made from. `jaxhooks check` needs no more."""

    settings: Settings
    signature: StepSignature
    constants: Constants
    source: Source | None
    layouts: Layouts
    gatherer: Gatherer | None
    feeds: Feeds

    @classmethod
    def of(cls, settings: Settings, state: PyTree, batches: Any) -> tuple[Self, InitialState]:
        """The initial state comes apart, so that it can be let go of."""
        mesh = make_mesh() if settings.mesh is None else settings.mesh
        source = None if batches is PUSHED else Source(batches, mesh)
        layouts = Layouts(mesh, _fixed_run(settings), stack=source is not None)
        initial = InitialState.of(state, settings.sharding, mesh)
        constants = Constants(settings.constants, mesh)
        forms = initial.skeleton, initial.specs, constants.skeleton, constants.specs
        signature = StepSignature(settings.step_fn, *forms, settings.seed, mesh)
        feeds = Feeds(merged_feed(settings.hooks))
        gatherer = None
        if isinstance(batches, Epochs):
            taken = bytes_a_device([*initial.specs, *constants.specs])
            gatherer = Gatherer(batches, layouts, mesh, taken)
        return cls(settings, signature, constants, source, layouts, gatherer, feeds), initial

    @property
    def is_pushed(self) -> bool:
        return self.source is None

    def trace(self, layout: Layout, step: int) -> tuple[TracedStep, Strategy]:
        fed = self.feeds.specs(step, self.signature.replicated)
        traced = TracedStep(self.signature, layout, fed)
        return traced, choose_strategy(traced, self.settings.fuse, _fixed_run(self.settings))

    def program(self, traced: TracedStep, strategy: Strategy, guards: Guards) -> StepProgram:
        tables = ExposingTables if self.is_pushed else Tables
        return StepProgram(traced, strategy, tables, guards, self.settings.compiler_options)


class Parts:
    """None of them gets this object or the trainer. Each touches only what it is given here."""

    def __init__(self, blueprint: Blueprint, workdir: epath.Path | None, peers: Peers) -> None:
        settings, signature, source = blueprint.settings, blueprint.signature, blueprint.source
        self.blueprint, self.workdir = blueprint, workdir
        self.stopwatch = Stopwatch(settings.clock)
        self.control = Control(peers, settings.clock)
        self.hooks = HookSet(settings.hooks, self.control, self.stopwatch)
        overriding = self.hooks.overriding
        agendas = [
            Agenda(pauses=i in overriding["at_pause"], inspects=i in overriding["before_step"])
            for i in range(len(settings.hooks))
        ]
        self.planner = Planner(agendas, settings.steps, _fixed_run(settings))
        buffers = len(signature.specs) * signature.mesh.size // peers.count
        self.pace = Pace(buffers if signature.platform == "cpu" else 0)
        self.summaries = Summaries(*((workdir, settings.writers) if peers.is_chief else (None, ())))
        layouts = blueprint.layouts
        self.batches = (
            PrefetchedStream(source, layouts, blueprint.gatherer)
            if source
            else PushedStream(layouts)
        )
        self.runner = Runner(signature, blueprint.constants.place(), ProgramCache())
        self.checkpointer = Checkpointer(workdir, signature)
        may_replay = bool(overriding["on_halt"])
        self.recovery = Recovery(self.runner, self.batches, keeps_points=may_replay)


def warn_of_likely_mistakes(programs: Sequence[StepProgram], fuse: Fuse) -> None:
    """`programs` are a job's, of which the last was just compiled."""
    if len(programs) == 1 and not programs[0].traced.changes_state:
        warn(
            "The step function returns its state unchanged, so nothing is trained. "
            "Return the updated state."
        )
    if fuse is True and not programs[-1].strategy.is_fused:
        logger.warning(
            "fuse=True has no effect for (%s). Steps share a program only if `train` can stack "
            "their batches, which must be on the host and take at most 4 MiB each.",
            programs[-1].layout.name,
        )
    if len(programs) == _MANY_PROGRAMS:
        warn(
            f"The step has been compiled for {_MANY_PROGRAMS} shapes of batch, and each new "
            f"one recompiles it. The last two were ({programs[-2].layout.name}) and "
            f"({programs[-1].layout.name}). Pad batches to one shape, or to a few."
        )


def _fixed_run(settings: Settings) -> int | None:
    return None if settings.steps_per_run == "auto" else int(settings.steps_per_run)
