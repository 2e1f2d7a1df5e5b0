"""What a hook sees of the job, and what it can ask of it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jaxhooks import checks

if TYPE_CHECKING:
    from etils import epath
    from jax.sharding import Mesh

    from jaxhooks.checkpointing.store import Retention
    from jaxhooks.engine.job import Job
    from jaxhooks.engine.recovery import Recovery
    from jaxhooks.programs.signature import StepCall
    from jaxhooks.protocol.activity import Activity
    from jaxhooks.protocol.settings import Settings
    from jaxhooks.protocol.views import Halt
    from jaxhooks.summaries.writer import Writer


class Context:
    """One hook's view of the job. A request made on any process applies to all."""

    def __init__(self, job: Job, hook_index: int) -> None:
        self._job = job
        self._hook = hook_index

    @property
    def step(self) -> int:
        """How many steps are done: the step of a pause, or the last of the run in `after_run`."""
        return self._job.step

    @property
    def last_step(self) -> int | None:
        """The step at which training will stop, if there is a limit."""
        return self._job.planner.last_step

    @property
    def metrics(self) -> dict[str, Any]:
        """The metrics of `step`, on the host. Later hooks see what a hook adds at a pause."""
        return self._job.metrics

    @property
    def state(self) -> Any:
        """A fresh view of the state at `step`. Its arrays are donated later: copy what you keep."""
        self._require_pause("ctx.state")
        if self._job.recovery is not None:
            self._job.recovery.settle()
        return self._job.runner.state()

    @property
    def constants(self) -> dict[str, Any]:
        runner = self._job.runner
        return dict(runner.form.constants.skeleton.fill(runner.constants))

    @property
    def workdir(self) -> epath.Path | None:
        return self._job.workdir

    @property
    def mesh(self) -> Mesh:
        return self._job.mesh

    @property
    def settings(self) -> Settings:
        """The arguments that the job was given."""
        return self._job.settings

    @property
    def is_chief(self) -> bool:
        return self._job.agreement.is_chief

    @property
    def writer(self) -> Writer:
        """Takes scalars, histograms, images and text for logs/train. Does nothing off the chief."""
        return self.writer_for("train")

    def writer_for(self, name: str) -> Writer:
        """The writer for logs/`name`."""
        return self._job.summaries.writer(name)

    @property
    def activity(self) -> Activity:
        """What the training thread is doing, and where its time has gone."""
        return self._job.activity

    def now(self) -> float:
        """The time in seconds on the job's clock."""
        return self._job.settings.clock()

    @property
    def stop_requested(self) -> bool:
        """Whether a hook or a signal has asked to stop. A hook that blocks should watch this."""
        return self._job.agreement.stop_requested

    def request_stop(self, reason: str = "hook") -> None:
        """Stops training: at this step from a pause, within two runs from `after_run`."""
        if not isinstance(reason, str) or not reason:
            raise TypeError(f"A stop's reason must be some text, but is {reason!r}.")
        self._job.agreement.request("stop", reason)

    def stop_at(self, step: int) -> None:
        """Lowers `last_step` to `step`."""
        step = checks.whole_number("step", step, minimum=0)
        self._job.agreement.request("last_step", step, self._job.roster.calling != "begin")

    def request_save(self) -> None:
        """Saves a checkpoint after this pause's hooks, or else as soon as the device can wait."""
        self._require_workdir("ctx.request_save()")
        self._refuse_at_end("ctx.request_save()")
        self._job.agreement.request("save")

    def keep_checkpoints(self, retention: Retention) -> None:
        """Has the job save at a fresh start and at any stop, and prune what no retention keeps.

        `retention` gets the checkpoints, oldest first, and returns the steps to keep.
        """
        self._require_workdir("ctx.keep_checkpoints()")
        self._job.saver.retentions.append(retention)

    def pause_at(self, step: int) -> None:
        """Calls this hook's `at_pause` at `step`, also after a resume.

        From `after_run` the device may be past that step: the pause then comes as soon as it can.
        From `begin`, a step that an earlier start has passed is ignored.
        """
        self._request_pause("pause_at", step)

    def pause_before(self, step: int) -> None:
        """Calls this hook's `before_step` before `step`, on the terms of `pause_at`."""
        self._request_pause("pause_before", step)

    def replace_state(self, state: Any) -> None:
        """Goes on with a copy of `state`, which has the structure and types of `ctx.state`."""
        self._require_pause("ctx.replace_state()")
        self._refuse_at_end("ctx.replace_state()")
        self._job.replace_state(state)

    @property
    def halt(self) -> Halt:
        """In `on_halt`, why training halted."""
        return self._recovery().halt

    def request_halt(self, step: int, reason: str) -> None:
        """In `after_run`, halts at a step of that run, and calls this hook's `on_halt`."""
        run = self._job.delivered if self._job.roster.calling == "after_run" else None
        if run is None or not run.first <= step <= run.last:
            raise ValueError(f"Step {step} is not of the run that after_run is being given.")
        self._job.agreement.request("halt", int(step), self._hook, reason)

    def rewind(self, time_limit: float | None = None) -> StepCall:
        """In `on_halt`, replays to just before the first step that went bad, and returns that step.

        `step`, `state` and `metrics` are then the last good ones. Raises `ReplayError`, with the
        reason, if that cannot be done or takes more than `time_limit` seconds.
        """
        return self._recovery().rewind(time_limit)

    def roll_back(self) -> None:
        """In `on_halt`, returns to the last checkpoint, and goes on with the batch after the halt.

        The other hooks get back the state that they had there.
        """
        self._require_workdir("ctx.roll_back()")
        self._recovery().roll_back(self._hook)

    def _recovery(self) -> Recovery:
        if self._job.recovery is None:
            raise RuntimeError("Training has not halted. Use this in on_halt.")
        return self._job.recovery

    def _request_pause(self, kind: str, step: int) -> None:
        step = checks.whole_number("step", step, minimum=0)
        calling = self._job.roster.calling
        if step <= self.step and calling != "after_run":
            if calling != "begin":
                raise ValueError(
                    f"ctx.{kind}({step}) names a step that is done: training is at step "
                    f"{self.step}. Name a later one."
                )
            if self._job.resumed:
                return
        self._job.agreement.request(kind, self._hook, step)

    def _require_pause(self, what: str) -> None:
        job = self._job
        if job.runner.is_released:
            raise RuntimeError(f"{what} is gone, as the job has ended. Use the result's state.")
        if job.roster.calling == "after_run" or job.runs.in_flight:
            raise RuntimeError(
                f"{what} works only while the device waits, and in {job.roster.calling or 'feed'} "
                "it may be ahead. Use it in at_pause, with a schedule or ctx.pause_at(step)."
            )

    def _refuse_at_end(self, what: str) -> None:
        if self._job.roster.calling == "end":
            raise RuntimeError(
                f"{what} is too late in end, which follows the last save. "
                "Use it in at_pause, with Schedule(at_end=True)."
            )

    def _require_workdir(self, what: str) -> None:
        if self.workdir is None:
            raise ValueError(f"{what} needs a place for checkpoints. Give the job a workdir.")
