"""`evaluate`, and what all ways to evaluate share: the checks, and the report of the scores."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxhooks import checks
from jaxhooks.devices.mesh import choose_mesh
from jaxhooks.evaluation.evaluator import EvalFunction, Evaluator
from jaxhooks.evaluation.totals import Reduce, Scores, check_reduce
from jaxhooks.log import logger
from jaxhooks.summaries.fan_out import check_log_name
from jaxhooks.summaries.writer import Writer


def evaluate(
    eval_fn: EvalFunction,
    state: Any,
    batches: Any,
    *,
    steps: int | None = None,
    reduce: Reduce = "mean",
    mesh: Mesh | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Scores:
    """The metrics of `eval_fn(state, batch)` over all batches: floats, or arrays of float64.

    Batches may have any number of rows, and `eval_fn` never sees padding. With several processes
    each gives its own share, however long, and all get the same result. `state` is left as it is.

    Args:
        steps: evaluate at most this many batches.
        reduce: "mean" (weighted by each batch's rows), "sum", "min" or "max"; a function from the
            dict of all metrics' sums to the result; or a dict from a metric's name to one of the
            four, or to a function from those sums to its value. Metrics not named get "mean".
        mesh: by default the one that the state is on, or else all devices.
        constants: further keywords for `eval_fn`.
    """
    check_arguments(eval_fn, steps, reduce, constants)
    mesh = choose_mesh(mesh, (state, dict(constants or {})))
    return Evaluator(eval_fn, batches, steps, reduce, mesh).run(state, constants or {}).scores()


def check_arguments(eval_fn: Any, steps: Any, reduce: Any, constants: Any = None) -> None:
    checks.function("eval_fn", eval_fn)
    if steps is not None:
        checks.whole_number("steps", steps)
    check_reduce(reduce)
    if not isinstance(constants, Mapping | None):
        raise TypeError(
            "constants must be a dict from eval_fn's keywords to pytrees, such as "
            f"{{'base': params}}, but is of type {type(constants).__name__}."
        )


def check_repeatable(batches: Any, steps: int | None) -> None:
    if isinstance(batches, Iterator) and steps is None:
        raise ValueError(
            f"batches is an iterator ({type(batches).__name__}), which would be used up by the "
            "first evaluation. Pass a list, a dataset, or a function that makes a new one, such "
            "as lambda done: make_batches()."
        )


def check_name(name: str) -> None:
    check_log_name(name)
    if name == "train":
        raise ValueError(
            "name is 'train', so the scores would mix with the step's metrics in logs/train. "
            "Use another, such as 'eval_train'."
        )


def report(writer: Writer, name: str, step: int, scores: Scores) -> None:
    """Writes the scalars as curves and the arrays as histograms, and logs a line."""
    scalars = {metric: value for metric, value in scores.items() if np.ndim(value) == 0}
    writer.scalars(step, scalars)
    writer.histograms(step, {metric: scores[metric] for metric in scores if metric not in scalars})
    listed = ", ".join(f"{name}/{metric} = {value:.6g}" for metric, value in scalars.items())
    logger.info("step %d: %s", step, listed or f"evaluated {name}")
