"""`lint` and `costs`: questions about a step, asked with `train`'s arguments."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jaxhooks.data.sources import Batches
from jaxhooks.debug.costing.measuring import measure
from jaxhooks.debug.costing.tables import Costs
from jaxhooks.debug.linting.findings import Findings
from jaxhooks.debug.past.rerunning import JobToReplay
from jaxhooks.devices.isolation import isolated_jax_config, isolation_for
from jaxhooks.engine.blueprint import Blueprint
from jaxhooks.hooks.lint import check_with_steps
from jaxhooks.protocol.hook import StepFunction
from jaxhooks.training import settings_for, with_all_arguments
from jaxhooks.trees import PyTree


def lint(step_fn: StepFunction, state: PyTree, batches: Batches, **arguments: Any) -> Findings:
    """Finds the bugs in a step that give no error and no NaN, and returns a list of `Finding`s.

    Give it the arguments of `train`. It reads the step's program, and takes eight steps on a copy
    of the first state. It writes nothing, and of the hooks it uses only what they feed. The list
    prints as a report, and its `passed_over` says what the checks could not follow.

    It starts from `state` or `start_from`, even if the workdir has a checkpoint, and checks the
    first shape of batch. A wrong index or sum is reported only if other values in its place change
    a result. A bug that is an omission is reported at the operation that shows it.

    Raises:
        ValueError: if `batches` is an iterator, whose first batches training would then lack.

    Examples:
        >>> def step(x, batch, key):
        ...     noise = jax.random.normal(key) * jax.random.uniform(key)
        ...     return x + noise, {"loss": x}
        >>> [finding.code for finding in jh.debug.lint(step, 0.0, None, seed=0)]
        ['reused-key']
    """
    _refuse_iterator(batches)
    return lint_job({"step_fn": step_fn, "state": state, "batches": batches, **arguments})


def lint_job(arguments: dict[str, Any]) -> Findings:
    """As `lint`, for a job that nobody will train."""
    original = JobToReplay(arguments, "lint's arguments")
    with original.started(original.fork, None, ()) as replayed:
        _only_look_at(replayed.job.stepper.blueprint)
        block = replayed.next_block()
        if block is None:
            raise ValueError("batches is empty, but the checks need at least one.")
        with replayed.job.isolated():
            traced, _, _ = replayed.job.trace(block)
            findings = check_with_steps(replayed.job, traced, last_step=None)
        replayed.stop()
    return findings


def costs(step_fn: StepFunction, state: PyTree, batches: Batches, **arguments: Any) -> Costs:
    """Says which lines of a step take its time and its memory.

    Give it the arguments of `train`. It compiles one step, and traces a few on the first batch and
    a copy of the state. It writes nothing. A step that does not fit is not run, and has only its
    memory.

    Raises:
        ValueError: if `batches` is an iterator, whose first batch training would then lack.

    Examples:
        >>> def step(total, batch):
        ...     pairs = jnp.sort(batch[:, None] * batch, axis=1)
        ...     return total + pairs[:, 3].sum(), {"loss": total}
        >>> costs = jh.debug.costs(step, 0.0, [np.ones(512, np.float32)])
        >>> costs.memory[0].line, round(sum(row.share for row in costs.time))
        (2, 1)
    """
    _refuse_iterator(batches)
    return costs_of_job({"step_fn": step_fn, "state": state, "batches": batches, **arguments})


def costs_of_job(job: dict[str, Any]) -> Costs:
    """As `costs`, for a job that nobody will train."""
    arguments = with_all_arguments(job, "costs' arguments")
    settings = replace(settings_for(arguments), fuse=False)
    with isolated_jax_config():
        blueprint, initial = Blueprint.of(settings, arguments["state"], arguments["batches"])
    _only_look_at(blueprint)
    assert blueprint.source is not None
    with contextlib.closing(blueprint.source):
        batch = blueprint.source.first_batch()
    with isolation_for(blueprint.signature.mesh)():
        return measure(blueprint, initial, batch)


def _only_look_at(blueprint: Blueprint) -> None:
    if blueprint.source and blueprint.source.draws:
        blueprint.source.draws.never_give_back()


def _refuse_iterator(batches: Batches) -> None:
    if isinstance(batches, Iterator):
        raise ValueError(
            f"batches is a {type(batches).__name__}, which can be read only once, so training "
            "would lack the batches that are taken here. Pass a function that makes it, as in "
            "`lambda done: make_batches()`, or a list of its first batches."
        )
