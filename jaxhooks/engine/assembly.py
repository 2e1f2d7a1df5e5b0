"""Puts a job together: its parts, from its blueprint."""

from collections.abc import Sequence

from etils import epath

from jaxhooks.cluster.peers import Peers
from jaxhooks.data.stream import PrefetchedStream, PushedStream
from jaxhooks.engine.blueprint import Blueprint, fixed_run
from jaxhooks.engine.changes import Changes
from jaxhooks.engine.checkpointer import Checkpointer
from jaxhooks.engine.control import Control
from jaxhooks.engine.hook_set import HookSet
from jaxhooks.engine.planner import Agenda, Pace, Planner
from jaxhooks.engine.records import Records
from jaxhooks.engine.recovery import Recovery
from jaxhooks.log import logger, warn
from jaxhooks.programs.program import ProgramCache, StepProgram
from jaxhooks.programs.runner import Runner
from jaxhooks.programs.strategies import Fuse
from jaxhooks.protocol.views import Stopwatch
from jaxhooks.summaries.fan_out import Summaries
from jaxhooks.summaries.memory import MemoryWriter
from jaxhooks.workdir.lock import WorkdirLock

_MANY_PROGRAMS = 4


class Parts:
    """None of them gets this object or the trainer. Each touches only what it is given here."""

    def __init__(
        self, blueprint: Blueprint, workdir: epath.Path | None, lock: WorkdirLock, peers: Peers
    ) -> None:
        settings, signature, source = blueprint.settings, blueprint.signature, blueprint.source
        self.blueprint, self.workdir, self.lock = blueprint, workdir, lock
        self.peers, self.stopwatch = peers, Stopwatch(settings.clock)
        self.control = Control(peers, settings.clock)
        self.hooks = HookSet(settings.hooks, self.control, self.stopwatch)
        overriding = self.hooks.overriding
        agendas = [
            Agenda(pauses=i in overriding["at_pause"], inspects=i in overriding["before_step"])
            for i in range(len(settings.hooks))
        ]
        self.planner = Planner(agendas, settings.steps, fixed_run(settings))
        buffers = len(signature.specs) * signature.mesh.size // peers.count
        self.pace = Pace(buffers if signature.platform == "cpu" else 0)
        logs, trackers = (workdir, settings.writers) if peers.is_chief else (None, ())
        memory = MemoryWriter() if workdir is None and peers.is_chief else None
        self.summaries = Summaries(logs, trackers, lock.may_write, memory)
        layouts = blueprint.layouts
        self.batches = (
            PrefetchedStream(source, layouts, blueprint.gatherer)
            if source
            else PushedStream(layouts)
        )
        self.runner = Runner(signature, blueprint.constants.place(), ProgramCache())
        self.checkpointer = Checkpointer(
            workdir, lock, signature, settings.clock, may_roll_back=self.hooks.may_roll_back
        )
        self.changes = Changes(blueprint, peers)
        may_replay = bool(overriding["on_halt"]) or workdir is not None
        self.recovery = Recovery(self.runner, self.batches, keeps_points=may_replay)
        self.records = Records(
            *(self.control, self.hooks, self.planner, self.runner),
            *(self.batches, self.summaries, self.changes),
        )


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
