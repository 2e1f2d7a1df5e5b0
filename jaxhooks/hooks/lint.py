"""Checks the step at a job's first start, as `train(lint=)` asks.

The checks are imported only then, so that a resume does not wait for them.

With "raise", a `Loop` has only its first batch, and uses that for all of the steps. Other jobs wait
at most ten seconds for more.
"""

import functools

import jax

from jaxhooks.data.blocks import Block
from jaxhooks.debug.linting.findings import Findings, report_of
from jaxhooks.engine.job import InternalHook, Job, job_of
from jaxhooks.escaping import presentable
from jaxhooks.log import logger
from jaxhooks.notices import notice
from jaxhooks.programs.tracing import TracedStep
from jaxhooks.protocol.hook import Context
from jaxhooks.protocol.views import Program
from jaxhooks.trees import Leaves


class LintHook(InternalHook):
    def on_compile(self, ctx: Context, program: Program) -> None:
        job = job_of(ctx)
        if job.settings.lint != "raise" or not _is_first_program(job) or job.control.error:
            return
        findings = check_with_steps(job, program._traced, job.last_step)
        for text in findings.passed_over if job.is_chief else ():
            logger.info("Not checked: %s", presentable(text))
        if findings:
            raise ValueError(
                f"lint='raise' has stopped the job before its first step.\n\n{findings}\n\n"
                "If a line is meant as it is, end it with `# jaxhooks: allow CODE`."
            )

    def while_compiling(self, job: Job, traced: TracedStep, block: Block) -> None:
        if job.settings.lint == "auto" and job.is_chief and _is_first_program(job):
            from jaxhooks.debug.linting.checking import check

            for finding in check(traced):
                notice(finding.code, report_of(finding))


def _is_first_program(job: Job) -> bool:
    return not (job.has_checkpoint or job.runner.programs.ready)


def check_with_steps(job: Job, traced: TracedStep, last_step: int | None) -> Findings:
    """Runs every check on a job that is about to take a step, and leaves it where it is.

    All processes must call it. No batch is read that the job would not read by `last_step`, and
    too few are used several times.
    """
    from jaxhooks.debug.linting.checking import check
    from jaxhooks.debug.linting.trial import STEPS, Material

    runner = job.runner
    count = STEPS if last_step is None else min(STEPS, last_step - runner.step)
    batches = job.stepper.batches.peek(count, traced.layout)
    while job.control.is_so_anywhere("the batches to check", len(batches) < count):
        count -= 1

    def inputs(number: int) -> Leaves:
        step = runner.step + 1 + number
        fed = job.stepper.blueprint.feeds.of_step(traced, runner.step + 1 + number % count)
        others = batches[number % count](), runner.constant_leaves, fed, runner.counter_of(step)
        return jax.tree.leaves(others)

    makers = [functools.partial(inputs, number) for number in range(STEPS)]
    return check(traced, Material(runner.leaves, makers))
