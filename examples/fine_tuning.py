"""Low-rank adapters on a frozen base model.

    python examples/fine_tuning.py runs/adapters

The base goes in `constants`, so it is never copied or saved: a checkpoint holds just the adapters
and their optimizer state.
"""

import sys

import jax.numpy as jnp
import numpy as np
import optax

import jaxhooks as jh

WIDTH, RANK, LAYERS = 32, 2, 2


def apply(base, adapters, x):
    for weight, adapter in zip(base, adapters, strict=True):
        x = jnp.tanh(x @ weight + x @ adapter["down"] @ adapter["up"])
    return x


def loss_fn(adapters, batch, base):
    return jnp.mean((apply(base, adapters, batch["x"]) - batch["y"]) ** 2)


def main(workdir):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(0, WIDTH**-0.5, shape).astype(np.float32)

    def make_adapters(scale):
        return [{"down": normal(WIDTH, RANK), "up": scale * normal(RANK, WIDTH)} for _ in base]

    base = [normal(WIDTH, WIDTH) for _ in range(LAYERS)]  # stands for pretrained weights
    x = rng.normal(size=(2048, WIDTH)).astype(np.float32)
    data = {"x": x, "y": np.asarray(apply(base, make_adapters(scale=2), x))}  # the new task

    optimizer = optax.adam(1e-2)
    adapters = make_adapters(scale=0)  # so that training starts from the base's own outputs
    result = jh.train(
        jh.make_step(loss_fn, optimizer),
        jh.make_state(adapters, optimizer),
        jh.epochs(data, batch_size=64),
        steps=400,
        workdir=workdir,
        constants={"base": base},
    )
    before, after = (loss_fn(params, data, base) for params in (adapters, result.state.params))
    print(f"The loss on the new task went from {before:.5f} to {after:.5f}.")
    return before, after


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/adapters")
