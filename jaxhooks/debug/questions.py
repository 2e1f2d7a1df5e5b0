"""`lint`: what can be asked about a step with `train`'s arguments, and without training."""

from collections.abc import Iterator
from typing import Any

from jaxhooks.data.sources import Batches
from jaxhooks.debug.linting.findings import Findings
from jaxhooks.debug.past.rerunning import JobToReplay
from jaxhooks.hooks.lint import check_with_steps
from jaxhooks.protocol.hook import StepFunction
from jaxhooks.trees import PyTree


def lint(step_fn: StepFunction, state: PyTree, batches: Batches, **arguments: Any) -> Findings:
    """Finds the bugs in a step that give no error and no NaN, and returns a list of `Finding`s.

    Give it the arguments of `train`. It reads the step's program, and takes eight steps on a copy
    of the first state. It writes nothing, and of the hooks it uses only what they feed. The list
    prints as a report, and its `passed_over` says what the checks could not follow.

    Raises:
        ValueError: if `batches` is an iterator, whose first batches training would then lack.

    Examples:
        >>> def step(x, batch, key):
        ...     noise = jax.random.normal(key) * jax.random.uniform(key)
        ...     return x + noise, {"loss": x}
        >>> [finding.code for finding in jh.debug.lint(step, 0.0, None, seed=0)]
        ['reused-key']
    """
    if isinstance(batches, Iterator):
        raise ValueError(
            f"batches is a {type(batches).__name__}, which can be read only once, so training "
            "would lack the batches that lint takes. Pass a function that makes it, as in "
            "`lambda done: make_batches()`, or a list of its first batches."
        )
    return lint_job({"step_fn": step_fn, "state": state, "batches": batches, **arguments})


def lint_job(arguments: dict[str, Any]) -> Findings:
    """As `lint`, for a job that nobody will train."""
    original = JobToReplay(arguments, "lint's arguments")
    with original.started(original.fork, None, ()) as replayed:
        block = replayed.next_block()
        if block is None:
            raise ValueError("batches is empty, but the checks need at least one.")
        with replayed.job.isolated():
            traced, _, _ = replayed.job.stepper.trace(block)
            findings = check_with_steps(replayed.job, traced, last_step=None)
        replayed.stop()
    return findings
