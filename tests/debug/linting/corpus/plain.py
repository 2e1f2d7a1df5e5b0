"""What the cases in `bugs` and `healthy` share."""

import jax
import numpy as np

ROWS, WIDTH, CLASSES = 16, 6, 4


def batches(**more):
    """Eight batches. `more` has a function of a generator for each further leaf."""
    rng = np.random.default_rng(0)
    return [
        {
            "x": rng.normal(size=(ROWS, WIDTH)).astype(np.float32),
            "y": rng.normal(size=ROWS).astype(np.float32),
            "label": rng.integers(CLASSES, size=ROWS, dtype=np.int32),
            **{name: make(rng) for name, make in more.items()},
        }
        for _ in range(8)
    ]


def weights(dtype=np.float32, **shapes):
    rng = np.random.default_rng(1)
    return {name: (0.4 * rng.normal(size=shape)).astype(dtype) for name, shape in shapes.items()}


def sgd(loss_fn, params, data=None, rate=0.1, **arguments):
    """The job that descends `loss_fn(params, batch, **keywords)`."""

    def step(params, batch, **keywords):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch, **keywords)
        return jax.tree.map(lambda p, g: p - rate * g, params, grads), {"loss": loss}

    return {"step_fn": step, "state": params, "batches": data or batches(), **arguments}
