"""Starts a job from `train`'s arguments, with none of its side effects."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxhooks.engine.course import Course
from jaxhooks.engine.forks import Fork
from jaxhooks.engine.hook_set import PRISTINE, guards_of, overrides
from jaxhooks.engine.session import running
from jaxhooks.engine.steered import SteeredTrainer, Stopped
from jaxhooks.protocol.hook import Context, Hook, Settings, state_as_values
from jaxhooks.protocol.views import Program, Run
from jaxhooks.training import job_from, train
from jaxhooks.trees import Skeleton


class Rerun:
    """A job that writes nothing, and of whose hooks only what they feed and guard is left.

    Attributes:
        settings, fork: the job's own.
    """

    def __init__(self, job: Mapping[str, Any], asker: str) -> None:
        try:
            arguments = inspect.signature(train).bind(**job)
        except TypeError as error:
            raise TypeError(f"{asker} must be the arguments of jh.train, but: {error}.") from None
        arguments.apply_defaults()
        self.settings: Settings
        self.settings, self._state, self.batches, self.fork = job_from(arguments.arguments)

    @contextlib.contextmanager
    def started(
        self, fork: Fork | None, guide: "Guide", hooks: Sequence[Hook]
    ) -> Iterator[SteeredTrainer]:
        feeders = [_Feeder.of(hook) for hook in self.settings.hooks if overrides(hook, "feed")]
        quiet: dict[str, Any] = {"workdir": None, "writers": (), "config": None}
        settings = replace(self.settings, hooks=[guide, *feeders, *hooks], steps=None, **quiet)
        with running(SteeredTrainer, settings, self._state, self.batches, fork) as session:
            try:
                yield session.trainer
            except Stopped:
                session.trainer.stop()


class Guide(Hook):
    """Has the step compiled with the guards of the job's `hooks`, and passes its runs on.

    With `halts`, a step that is not finite halts as it did then, and training goes on from it.
    """

    may_roll_back = False
    _shows_settings = True  # the job's own hooks may have, and are left out

    def __init__(
        self, hooks: Sequence[Hook], course: Course, on_run: Callable[[Run], None], *, halts: bool
    ) -> None:
        self._hooks, self._course, self._on_run, self._halts = hooks, course, on_run, halts

    def begin(self, ctx: Context) -> None:
        known = Skeleton.split(state_as_values(ctx)[0])[0].names("state")
        ctx.allow_non_finite({*self._course.unwatched} & {*known})

    def on_compile(self, ctx: Context, program: Program) -> None:
        guards = guards_of(self._hooks, program.metrics, ())
        self.halt_on = (
            guards.halt_on if self._halts and program.fused and not ctx.population else ()
        )
        self.skip_on = (*{*guards.skip_on, *self._course.skip_on} & program.metrics.keys(),)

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
