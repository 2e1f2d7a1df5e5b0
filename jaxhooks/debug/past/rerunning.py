"""Starts a job from `train`'s arguments, with none of its side effects."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxhooks.data.blocks import Block
from jaxhooks.engine.hook_set import PRISTINE, guards_of, overrides
from jaxhooks.engine.journal import Event, Journal, SetValues
from jaxhooks.engine.session import Session, running
from jaxhooks.engine.timeline import Replay
from jaxhooks.engine.trainer import Phase
from jaxhooks.forks import Fork, fork_of, read_parent
from jaxhooks.hooks.memory import MemoryHook
from jaxhooks.programs.tracing import StepCall
from jaxhooks.protocol.hook import Context, Hook, state_as_values
from jaxhooks.protocol.requests import StopRequest
from jaxhooks.protocol.views import Program, Run
from jaxhooks.training import settings_for, with_all_arguments
from jaxhooks.trees import Skeleton

_GUIDE = 0  # the place of the `Guide` among a replayed job's hooks


class _Stopped(Exception):
    """The job has ended, by an error or a signal. Its session raises the cause."""


class JobToReplay:
    """A job that writes nothing, and of whose hooks only what they feed and guard is left.

    Attributes:
        settings, fork: the job's own.
    """

    def __init__(self, job: Mapping[str, Any], asker: str) -> None:
        arguments = with_all_arguments(job, asker)
        self.settings = settings_for(arguments)
        self.batches = arguments["batches"]
        self.fork = fork_of(arguments["start_from"], self.settings.workdir)
        self._state = arguments["state"]

    @contextlib.contextmanager
    def started(
        self, fork: Fork | None, guide: "Guide | None", hooks: Sequence[Hook]
    ) -> Iterator["ReplayedJob"]:
        feeders = [_Feeder.of(hook) for hook in self.settings.hooks if overrides(hook, "feed")]
        quiet: dict[str, Any] = {"workdir": None, "writers": (), "config": None}
        settings = replace(
            self.settings, hooks=[guide or Hook(), *feeders, *hooks], steps=None, **quiet
        )
        parent = functools.partial(read_parent, fork) if fork else None
        job = settings, self._state, self.batches, parent
        with running(*job, internal_hooks=[MemoryHook()], is_replay=True) as session:
            replayed = ReplayedJob(session)
            try:
                yield replayed
            except _Stopped:
                replayed.stop()


class ReplayedJob:
    """Takes the trainer's turns, and goes only where it is told."""

    def __init__(self, session: Session) -> None:
        self.job = session.job
        self._trainer = session.trainer
        self._replay: Replay | None = None

    @property
    def step(self) -> int:
        return self.job.step

    def train_to(self, step: int) -> bool:
        """Returns whether it has got there, which it does unless the batches end."""
        self.job.planner.pause_at(_GUIDE, step)
        with self.job.isolated():
            while self._goes_on() and (self.step < step or self._trainer.must_pause()):
                self._trainer.advance()
        return self.step >= step

    def follow(self, event: Event) -> None:
        """Changes its course as the job did at this step."""
        timeline = self.job.timeline
        with self.job.isolated():
            timeline.apply_and_record(event)
            if timeline.may_replay and not isinstance(event, SetValues):
                timeline.set_replay_start_on_host()

    def next_block(self) -> Block | None:
        """That of the next step's batch. None if the batches have ended."""
        with self.job.isolated():
            while self._goes_on():
                block, _ = self.job.stepper.agree_on_batches()
                if self._trainer.must_pause():
                    self._trainer.advance()
                elif block:
                    return block
        return None

    def next_call(self, member: int | None = None) -> StepCall | None:
        """None if the batches have ended. It is valid until the job moves."""
        job = self.job
        while block := self.next_block():
            with job.isolated():
                if block.layout in job.runner.programs.ready:
                    call = job.stepper.next_call(block)
                    return call if member is None else job.status.alone(call, member)
                self._trainer.compile(block)
        return None

    def revisit(self, step: int, *, for_good: bool = False) -> None:
        """Goes to a step since the timeline was pinned. It cannot train on afterwards.

        `for_good` says that no earlier step will be asked for.
        """
        with self.job.isolated():
            if self._replay is None:
                self._replay = self.job.timeline.replay(range(1, max(self.step, 1) + 1))
            self._replay.seek(step)
            if for_good:
                self._replay.start_here()

    def revisited_call(self) -> StepCall:
        assert self._replay is not None
        with self.job.isolated():
            return self._replay.next_call()

    def stop(self) -> None:
        """Any thread may call it."""
        self.job.control.request(StopRequest("replayed"))

    def _goes_on(self) -> bool:
        decision = self.job.control.decision
        if decision.failure or decision.signal or decision.stops:
            raise _Stopped
        return self._trainer.phase is Phase.TRAINING


class Guide(Hook):
    """Has the step compiled with the guards of the job's `hooks`, and passes its runs on.

    With `halts`, a step that is not finite halts as it did then, and training goes on from it.
    """

    may_roll_back = False

    def __init__(
        self, hooks: Sequence[Hook], journal: Journal, on_run: Callable[[Run], None], *, halts: bool
    ) -> None:
        self._hooks = hooks
        self._journal = journal
        self._on_run = on_run
        self._halts = halts

    def begin(self, ctx: Context) -> None:
        known = Skeleton.split(state_as_values(ctx)[0])[0].names("state")
        ctx.allow_non_finite({*self._journal.unwatched} & {*known})

    def on_compile(self, ctx: Context, program: Program) -> None:
        guards = guards_of(self._hooks, program.metrics, ())
        self.halt_on = (
            guards.halt_on if self._halts and program.fused and not ctx.population else ()
        )
        self.skip_on = (*{*guards.skip_on, *self._journal.skip_on} & program.metrics.keys(),)

    def after_run(self, ctx: Context, run: Run) -> None:
        self._on_run(run)

    def at_pause(self, ctx: Context) -> None:
        pass

    def on_halt(self, ctx: Context) -> None:
        pass


class _Feeder(Hook):
    """Feeds what a copy of a hook does, which gets the state that a checkpoint has for that."""

    def __init__(self, hook: Hook) -> None:
        self._hook = copy.copy(hook)
        if PRISTINE in vars(hook):  # it has trained, and must start as it did then
            vars(self)[PRISTINE] = vars(hook)[PRISTINE]

    @classmethod
    def of(cls, hook: Hook) -> Hook:
        # A hook's state is saved under the name of its class.
        return type(type(hook).__name__, (cls,), {})(hook)  # type: ignore[no-any-return]

    def feed(self, step: int) -> Mapping[str, Any] | None:
        return self._hook.feed(step)

    def get_state(self) -> Any:
        return self._hook.get_state()

    def set_state(self, saved: Any) -> None:
        self._hook.set_state(saved)
