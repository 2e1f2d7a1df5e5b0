"""The random keys of an evaluation: one for each batch, and the same in every evaluation.

They depend on no job's seed, so that all models are scored on the same draws.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import jax

from jaxhooks.evaluation.totals import EvalFunction
from jaxhooks.trees import PyTree

# Batch n gets the key that step n of a job with this seed would. So it is one that nobody picks,
# or data that is drawn from the key would not be held out. To change it would change all scores.
SEED = 1_702_257_004


def requires_key(eval_fn: EvalFunction) -> bool:
    """Whether it has a parameter `key` with no default, beside the state and the batch.

    A default stands: in Equinox, `key=None` means that nothing is drawn.
    """
    try:
        signature = inspect.signature(eval_fn)
        given = signature.bind_partial(None, None).arguments
    except (TypeError, ValueError):  # its signature is not known, or the call will tell of it
        return False
    key = signature.parameters.get("key")
    if key is None or "key" in given:
        return False
    return key.default is key.empty and key.kind in (key.POSITIONAL_OR_KEYWORD, key.KEYWORD_ONLY)


def call_with_key(
    eval_fn: EvalFunction,
    state: PyTree,
    batch: PyTree,
    keywords: Mapping[str, Any],
    key: jax.Array | None,
) -> Any:
    """Calls `eval_fn`, with `key` only if it cannot do without.

    Its signature does not settle that. A decorator that brings a key of its own shows the
    parameters of the function that it wraps.
    """
    try:
        return eval_fn(state, batch, **keywords)
    except TypeError as error:
        if key is None or not ("missing" in str(error) and "'key'" in str(error)):
            raise
    return eval_fn(state, batch, **keywords, key=key)
