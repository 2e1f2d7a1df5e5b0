"""`replay`: any step of a job, after the fact."""

import contextlib
import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxhooks import checks
from jaxhooks.data.epochs import Epochs
from jaxhooks.data.orders import keep_order
from jaxhooks.data.sources import Batches
from jaxhooks.debug.past.evidence import Evidence, Verifier
from jaxhooks.debug.past.past_step import PastStep
from jaxhooks.debug.past.rerunning import Guide, JobToReplay, ReplayedJob
from jaxhooks.devices.host_copy import kept_on_host
from jaxhooks.errors import CheckpointError, ReplayError
from jaxhooks.forks import Fork
from jaxhooks.hooks.progress_bar import ProgressBarHook
from jaxhooks.notices import notice, of_job
from jaxhooks.population.members import checked_member
from jaxhooks.programs.tracing import StepCall
from jaxhooks.protocol.hook import Hook, StepFunction
from jaxhooks.protocol.views import Run
from jaxhooks.summaries.series import ending_of
from jaxhooks.trees import PyTree, Skeleton

_LEAST_REACH = 1000  # how far it may go on to a recorded step, or as far as it has come
_CAUSES = (
    "The code, the data, the seed or the devices are not those of the job, or a GPU's kernels vary"
)


def replay(
    step_fn: StepFunction,
    state: PyTree,
    batches: Batches,
    *,
    at: int,
    member: int | None = None,
    **arguments: Any,
) -> PastStep:
    """Goes back to the step `at` of a finished or running job, and changes nothing in its workdir.

    It starts at the nearest checkpoint before that step, or else at the initial state, and follows
    the job's rollbacks, its skips and the settings that hooks changed. It compares what it gets
    with what the job recorded, up to the first record from `at` on, and warns of a difference. If
    `batches` is seen to be the cause, it raises a `ReplayError`.

    Give it the arguments that `train` was given, `workdir` among them. Of the hooks, only what they
    feed and guard is used. In a population, `member` is the one to look at.

    It goes on past `at` to the job's next record unless it is both over 1,000 steps away and
    further than it has come. Prints and callbacks run again. It follows the last 256 changes: sets,
    copies, a `ctx.replace_state` of up to 64 finite numbers, and up to a kilobyte of state of the
    hooks that feed. For any other, or one in a population of which a member has stopped, `doubt`
    names the step.

    Examples:
        >>> def step(x, batch):
        ...     return 2 * x, {"loss": x}
        >>> result = jh.train(step, 1.0, None, steps=10, workdir="run")
        >>> past = jh.debug.replay(step, 1.0, None, workdir="run", at=4)
        >>> float(past.state), past.verified
        (8.0, True)
    """
    job = {"step_fn": step_fn, "state": state, "batches": batches, **arguments}
    del state
    following = Following(job, at, member)
    with following.started([ProgressBarHook()]) as replayed:
        following.go_to(at - 1)
        if (call := replayed.next_call(following.member)) is None:
            raise following.lack_of_batches()
        restore = _set_aside(call)
        following.go_to(at)
        following.look_ahead()
    following.refuse_other_batches()
    batch_sharding = following.original.settings.batch_sharding
    refs = replayed.job.runner.signature.refs
    return PastStep(restore(), following.metrics, following.doubt(), batch_sharding, refs)


class Following:
    """Takes a job along the course that its workdir records.

    Attributes:
        metrics: those of the step `at`, once that is taken.
        last_step: the job's, if that is known.
    """

    def __init__(self, job: Mapping[str, Any], at: int, member: int | None) -> None:
        self.original = JobToReplay(job, "replay's arguments")
        self._at = checks.whole_number("at", at)
        settings = self.original.settings
        if settings.members and member is None:
            raise ValueError(f"The job has {len(settings.members)} members. Name one with member=.")
        if member is not None:
            member = checked_member(member, len(settings.members or ()), "the job")
        self.member, self._evidence = member, Evidence(settings.workdir, member)
        if isinstance(self.original.batches, Epochs) and not self._evidence.wraps:
            self.original.batches = copy.copy(self.original.batches)
            self.original.batches.wraps = False
        self.metrics: dict[str, Any] = {}
        self.last_step = self._last_step()
        if self.last_step is not None and at > self.last_step:
            who = "the job" if member is None else f"member {member}"
            raise ValueError(f"at is {at}, but the last step of {who} is {self.last_step}.")

    @contextlib.contextmanager
    def started(self, hooks: Sequence[Hook]) -> Iterator[ReplayedJob]:
        evidence, settings = self._evidence, self.original.settings
        guide = Guide(settings.hooks, evidence.journal, self._on_run, halts=True)
        with self._in_order_of_job(), contextlib.ExitStack() as stack:
            for fork in self._starts():
                with contextlib.nullcontext() if fork is None else _passed_over(fork, evidence):
                    self._replayed = stack.enter_context(self.original.started(fork, guide, hooks))
                    break
            else:
                raise self._lack_of_start()
            self._first = self._replayed.step
            if self._first >= self._at:
                raise self._lack_of_start()
            self._verifier = Verifier(evidence, self._first, self.member)
            self._events = deque(evidence.events_after(self._first))
            self._replayed.job.expect(self._at)
            yield self._replayed

    def go_to(self, step: int) -> None:
        if not self.try_to_reach(step):
            raise self.lack_of_batches()

    def try_to_reach(self, step: int) -> bool:
        """Returns False if the batches end before. The events after that step are followed too."""
        while self._events and self._events[0].step <= step:
            event = self._events.popleft()
            if not self._replayed.train_to(event.step):
                return False
            self._replayed.follow(event)
        return self._replayed.train_to(step)

    def look_ahead(self) -> None:
        """Goes on to the job's next record, which vouches for the steps before it."""
        verifier, at = self._verifier, self._at
        reach = at + max(_LEAST_REACH, at - self._first)
        step = verifier.next_chance(at)
        if step is None or step > reach or verifier.difference:
            return
        is_replaced = self._evidence.replacement(self._first, step - 1) is not None
        if not is_replaced and self.try_to_reach(step):
            with self._replayed.job.isolated():
                verifier.compare_state(step, self._replayed.job.state())

    @property
    def differs(self) -> bool:
        return bool(self._verifier.difference)

    def refuse_other_batches(self) -> None:
        """Raises if the replay differs from the job, and the source does too. It has ended."""
        source = self._replayed.job.stepper.blueprint.source
        with self._in_order_of_job():
            first_rows = self._evidence.first_rows
            are_others = self.differs and source and source.begins_otherwise(first_rows)
        if are_others:
            raise ReplayError(
                f"`batches` gives other batches than the job had, so step {self._at} cannot be "
                f"replayed: {self._verifier.difference}. Give the job's own data. A source can be "
                "replayed only if each batch depends on nothing but its position, so seed it."
            )

    def doubt(self) -> str:
        """Why the replay is not verified, if it is not. It is logged too."""
        verifier, doubt = self._verifier, ""
        if self.original.settings.workdir is None:
            return "With no workdir there is nothing to compare the replay with."
        if (step := self._evidence.replacement(self._first, self._at - 1)) is not None:
            doubt = (
                f"The replay may not be what the job computed: a hook replaced the state after "
                f"step {step}, which a replay cannot do, and no checkpoint lies between."
            )
        elif verifier.difference:
            doubt = f"The replay is not what the job computed: {verifier.difference}. {_CAUSES}."
        elif self._evidence.has_failed and self._at > (last := self._evidence.last_step) + 1:
            doubt = (
                f"The replay is not verified: the job failed after step {last}, and may never have "
                f"taken step {self._at}."
            )
        elif self._replayed.step == self._first:
            doubt = "The replay is not verified yet: it has taken no step."
        elif not verifier.confirmed:
            doubt = (
                f"The replay is not verified: the job has recorded nothing to compare it with from "
                f"step {self._first + 1} to step {self._replayed.step}."
            )
        if doubt:
            notice("replay-differs", doubt)
        return doubt

    def lack_of_batches(self) -> ReplayError:
        return ReplayError(
            f"The batches end after step {self._replayed.step}, so step {self._at} cannot be "
            "reached. Give the job's batches from their beginning: an iterator may be used up."
        )

    @contextlib.contextmanager
    def _in_order_of_job(self) -> Iterator[None]:
        """Has `jh.epochs` give the job's order of rows, even where no checkpoint tells it."""
        with of_job():
            keep_order(self._evidence.most_permuted)
            yield

    def _on_run(self, run: Run) -> None:
        self._verifier.compare_metrics(run)
        if run.steps[0] <= self._at <= run.steps[-1]:
            own = () if self.member is None else (self.member,)
            place = self._at - run.steps[0], *own
            self.metrics = {name: np.array(rows[place])[()] for name, rows in run.metrics.items()}

    def _starts(self) -> Iterator[Fork | None]:
        """The checkpoints before the step, the nearest first, and then the job's own start."""
        workdir, evidence = self.original.settings.workdir, self._evidence
        for step in sorted(evidence.checkpoints, reverse=True):
            if workdir is not None and step < self._at:
                yield Fork(workdir, step)
        fork, forked_at = self.original.fork, evidence.journal.forked_at
        if forked_at is None:
            yield None if evidence.checkpoints else fork
        elif fork is not None:
            yield replace(fork, step=forked_at)

    def _lack_of_start(self) -> ReplayError:
        forked_at = self._evidence.journal.forked_at
        if forked_at is None or forked_at >= self._at:
            return ReplayError(f"Step {self._at} is one of the job's parent. Replay that job.")
        return ReplayError(
            f"The job was forked at step {forked_at}, and no longer has a checkpoint before step "
            f"{self._at}. Give its start_from= too."
        )

    def _last_step(self) -> int | None:
        evidence = self._evidence
        last, start = self.original.settings.steps, evidence.start
        if start:  # a failure's step is later than the last good one
            is_known = start.stopped_at and not evidence.has_failed
            last = evidence.last_step if is_known else None
        for step in ending_of(evidence.curves).values() if self.member is not None else ():
            last = last if step is None else step
        return last


@contextlib.contextmanager
def _passed_over(fork: Fork, evidence: Evidence) -> Iterator[None]:
    """A running job may delete a checkpoint while it is read."""
    try:
        yield
    except (FileNotFoundError, CheckpointError) as error:
        if fork.step not in evidence.checkpoints:
            raise
        notice("replay-starts-earlier", f"The replay starts before step {fork.step}. {error}")


def _set_aside(call: StepCall) -> Callable[[], StepCall]:
    """The next step donates its state, and the devices may have no room for a copy."""
    skeleton, leaves = Skeleton.split(call.state)
    load, rest = kept_on_host(leaves), functools.partial(replace, replace(call, state=None))
    return lambda: rest(state=skeleton.fill(load()))
