"""Accounts for a job's wall time, over all its starts."""

from dataclasses import replace
from typing import Unpack

import jax

from jaxhooks.background import BackgroundWriter
from jaxhooks.hooks.reporting import IntervalHook
from jaxhooks.notices import notice
from jaxhooks.protocol.hook import Context
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords
from jaxhooks.protocol.views import Program, Run
from jaxhooks.workdir import files
from jaxhooks.workdir.goodput import Goodput, read_goodput, write_goodput

WRITE_INTERVALS = 5  # of the file system, between two writes of the record
_EVIDENCE_SECS = 30.0  # of training, before waiting for data is worth a remark


class GoodputHook(IntervalHook):
    """Writes `goodput/fraction`, the share of wall time in steps that still count, and its parts.

    With a workdir, the figures are sums over all starts, and `jaxhooks status` shows them.
    It logs once if the device mostly waits for data.

    The sums are in `goodput.json`: delete that to count from zero. It is rewritten every 5 s, or 25
    s in a bucket, so a kill leaves at most that much unrecorded. Time between starts does not
    count.
    """

    def __init__(self, **schedule: Unpack[ScheduleKeywords]) -> None:
        self.schedule = Schedule(**schedule)
        self._account: _TimeAccount | None = None

    def begin(self, ctx: Context) -> None:
        super().begin(ctx)
        self._account = _TimeAccount(ctx)
        self._judged: dict[str, float] | None = None  # the time that was spent by the last look

    def on_compile(self, ctx: Context, program: Program) -> None:
        assert self._account
        self._account.has_work = True

    def after_run(self, ctx: Context, run: Run) -> None:
        if self._judged is None:  # the wait for the first batch says nothing of the rest
            self._judged = _spent(ctx)
        if len(run.due):
            self._judge_data(ctx, self._judged)
            if ctx.step != ctx.last_step or not self.schedule.at_end:  # or `end` adds the save
                self._report(ctx)

    def after_rewind(self, ctx: Context) -> None:
        super().after_rewind(ctx)
        assert self._account
        self._account.go_back(ctx.step)

    def before_save(self, ctx: Context) -> None:
        assert self._account
        self._account.mark(ctx.step)

    def _report_at_end(self, ctx: Context) -> None:
        if self._has_trained(ctx):
            self._report(ctx)

    def close(self) -> None:
        account = self._account
        self._account = None
        if account:
            account.close()

    def _report(self, ctx: Context) -> None:
        assert self._account
        total = self._account.total()
        parts = {f"goodput/{kind}_secs": secs for kind, secs in total.seconds.items()}
        ctx.writer.scalars(ctx.step, {"goodput/fraction": total.fraction, **parts})
        self._reported_at = ctx.step

    def _judge_data(self, ctx: Context, before: dict[str, float]) -> None:
        now = _spent(ctx)
        waiting = now["data"] - before["data"]
        stepping = now["stepping"] - before["stepping"]
        if waiting + stepping < _EVIDENCE_SECS:
            return
        self._judged = now
        if waiting > stepping:
            where = f" of process {jax.process_index()}" if jax.process_count() > 1 else ""
            notice(
                "slow-data",
                f"The device{where} mostly waits for data: {waiting:.0f} s of the last "
                f"{waiting + stepping:.0f} s of training. Make batches faster: prepare them ahead "
                "of time, or in more workers.",
                once=True,
                about="batches",
                on_every_process=True,
            )


class _TimeAccount:
    """Adds this start's time to the workdir's record, which a thread on the chief writes."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.has_work = ctx.step == 0  # a resumed job that takes no step leaves the record alone
        self._writer: BackgroundWriter | None = None
        workdir = ctx.workdir if ctx.is_chief else None
        earlier = Goodput()
        try:
            if workdir is not None:
                earlier = read_goodput(workdir) or earlier
        except Exception as error:
            notice("record-failed", f"Goodput covers this start only, and is not stored: {error}")
            workdir = None
        earlier = earlier.back_at(ctx.step)
        # The total less this start's time. Only ever replaced whole, since the thread reads it.
        self._base = replace(earlier, starts=earlier.starts + 1)
        if workdir is not None:
            self._writer = BackgroundWriter(
                lambda: write_goodput(workdir, self.total()),
                name="jaxhooks-goodput",
                every_secs=WRITE_INTERVALS * files.system_of(workdir).write_secs,
                is_needed=lambda: self.has_work,
                may_write=lambda: ctx.owns_workdir,
                failure=f"Could not store goodput in {workdir}",
            )

    def total(self) -> Goodput:
        return self._base.plus(_spent(self._ctx))

    def mark(self, step: int) -> None:
        self._base = replace(self._base, marks=self.total().marked(step).marks)

    def go_back(self, step: int) -> None:
        spent = _spent(self._ctx)
        total = self._base.plus(spent).back_at(step)
        self._base = total.plus({kind: -secs for kind, secs in spent.items()})

    def close(self) -> None:
        if self._writer:
            self.mark(self._ctx.step)
            self._writer.close()


def _spent(ctx: Context) -> dict[str, float]:
    spent: dict[str, float] = dict(ctx.activity.seconds().items())
    # Between calls of `Loop.advance` the device is at work on what they dispatched.
    spent["stepping"] += spent.pop("caller", 0.0)
    return spent
