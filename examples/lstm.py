"""An unrolled LSTM, trained with 1, 10 and all steps in a run: only the speed differs.

python examples/lstm.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxhooks as jh

TIME, HIDDEN, ROWS, STEPS = 5, 4, 16, 30
RATE = 0.5


def loss_fn(params, sequences):
    """How well the LSTM's last output gives the mean of its inputs."""
    h = c = jnp.zeros((len(sequences), HIDDEN))
    for t in range(TIME):
        gates = jnp.concatenate([sequences[:, t, None], h], axis=1) @ params["gates"]
        enter, forget, leave, candidate = jnp.split(gates, 4, axis=1)
        c = jax.nn.sigmoid(forget + 1) * c + jax.nn.sigmoid(enter) * jnp.tanh(candidate)
        h = jax.nn.sigmoid(leave) * jnp.tanh(c)
    return jnp.mean((h @ params["readout"] - sequences.mean(1)) ** 2)


def step_fn(params, sequences):
    """A step written by hand, which reports its gradients as metrics."""
    loss, grads = jax.value_and_grad(loss_fn)(params, sequences)
    params = jax.tree.map(lambda param, grad: param - RATE * grad, params, grads)
    return params, {"loss": loss, "grads": grads}


def make_problem():
    rng = np.random.default_rng(0)
    shapes = {"gates": (1 + HIDDEN, 4 * HIDDEN), "readout": (HIDDEN,)}
    params = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    return params, list(rng.normal(size=(STEPS, ROWS, TIME)).astype(np.float32))


def main():
    params, batches = make_problem()
    outcomes = {}
    for steps_per_run in 1, 10, STEPS:
        history = jh.HistoryHook(every_steps=1)
        result = jh.train(step_fn, params, batches, steps_per_run=steps_per_run, hooks=[history])
        outcomes[steps_per_run] = result.state, history.metrics
        gap = optax.tree.norm(optax.tree.sub(result.state, outcomes[1][0]))
        print(
            f"{steps_per_run:2} a run: loss {result.metrics['loss']:.6f}, weights {gap:.1e} apart"
        )
    return outcomes


if __name__ == "__main__":
    main()
