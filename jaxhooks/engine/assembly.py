"""Puts a job together: its parts, from its blueprint."""

from etils import epath

from jaxhooks.cluster.peers import Peers
from jaxhooks.data.stream import PrefetchedStream, PushedStream
from jaxhooks.engine.agreement import Agreement
from jaxhooks.engine.blueprint import Blueprint, fixed_run
from jaxhooks.engine.changes import Changes
from jaxhooks.engine.checkpointer import Checkpointer
from jaxhooks.engine.control import Control
from jaxhooks.engine.course import Course
from jaxhooks.engine.fates import Fates
from jaxhooks.engine.hook_set import HookSet
from jaxhooks.engine.planner import Agenda, Pace, Planner
from jaxhooks.engine.records import Records
from jaxhooks.engine.recovery import Recovery
from jaxhooks.programs.hyperparameters import Hyperparameters
from jaxhooks.programs.member_runner import PopulationRunner
from jaxhooks.programs.program import ProgramCache
from jaxhooks.programs.runner import Runner
from jaxhooks.protocol.views import Stopwatch
from jaxhooks.summaries.fan_out import Summaries
from jaxhooks.summaries.memory import MemoryWriter
from jaxhooks.workdir.lock import WorkdirLock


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
        members = len(settings.members or ())
        memory = MemoryWriter(members) if workdir is None and peers.is_chief else None
        self.summaries = Summaries(logs, trackers, lock.may_write, memory)
        layouts = blueprint.layouts
        self.batches = (
            PrefetchedStream(source, layouts, blueprint.gatherer)
            if source
            else PushedStream(layouts)
        )
        running = signature, blueprint.constants.place(), ProgramCache()
        self.runner, self.fates = Runner(*running), None
        if blueprint.seats:
            self.runner = PopulationRunner(*running, blueprint.seats)
            self.fates = Fates(self.runner, self.summaries, peers.is_chief)
        self.agreement = Agreement(self.control, self.planner, self.runner)
        self.hyperparameters = Hyperparameters(blueprint.saved_signature)
        may_roll_back = self.hooks.may_roll_back and not members
        self.checkpointer = Checkpointer(
            workdir, lock, blueprint, self.hyperparameters, may_roll_back=may_roll_back
        )
        self.changes, self.course = Changes(blueprint, peers, self.hyperparameters), Course()
        may_replay = bool(overriding["on_halt"]) or workdir is not None
        looks_back = any(hook.looks_back for hook in settings.hooks)
        self.recovery = Recovery(
            self.runner, self.batches, keeps_points=may_replay or looks_back, looks_back=looks_back
        )
        self.records = Records(
            self.control,
            self.hooks,
            self.planner,
            self.runner,
            self.batches,
            self.summaries,
            self.changes,
            self.fates,
            self.course,
            self.hyperparameters,
        )
