"""An LSTM whose time is unrolled fully, by ten or not at all: only the program's size differs.

    python examples/lstm.py

Its step is written by hand, and reports the gradients as metrics. A small hook notes the size of
each program, and how long it took to compile.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxhooks as jh

TIME, HIDDEN, ROWS, STEPS = 40, 4, 16, 30
RATE = 0.5


def loss_fn(params, sequences, unroll=1):
    """How well the LSTM's last output gives the mean of its inputs."""

    def read(carry, inputs):
        h, c = carry
        gates = jnp.concatenate([inputs[:, None], h], axis=1) @ params["gates"]
        enter, forget, leave, candidate = jnp.split(gates, 4, axis=1)
        c = jax.nn.sigmoid(forget + 1) * c + jax.nn.sigmoid(enter) * jnp.tanh(candidate)
        return (jax.nn.sigmoid(leave) * jnp.tanh(c), c), None

    zeros = jnp.zeros((len(sequences), HIDDEN))
    (h, _), _ = jax.lax.scan(read, (zeros, zeros), sequences.T, unroll=unroll)
    return jnp.mean((h @ params["readout"] - sequences.mean(1)) ** 2)


def step_fn(params, sequences, unroll):
    loss, grads = jax.value_and_grad(loss_fn)(params, sequences, unroll)
    params = jax.tree.map(lambda param, grad: param - RATE * grad, params, grads)
    return params, {"loss": loss, "grads": grads}


class Compilation(jh.Hook):
    def on_compile(self, ctx, program):
        self.program = program

    def end(self, ctx):
        self.lines = self.program.compiled.as_text().count(" = ")
        self.seconds = ctx.activity.seconds()["compiling"]


def make_problem():
    rng = np.random.default_rng(0)
    shapes = {"gates": (1 + HIDDEN, 4 * HIDDEN), "readout": (HIDDEN,)}
    params = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    return params, list(rng.normal(size=(STEPS, ROWS, TIME)).astype(np.float32))


def main():
    params, batches = make_problem()
    outcomes = {}
    for unroll in 1, 10, TIME:
        history, compilation = jh.HistoryHook(), Compilation()
        step = functools.partial(step_fn, unroll=unroll)
        jh.train(step, params, batches, hooks=[history, compilation])
        grads = {name: np.array(history.metrics[f"grads/{name}"]) for name in params}
        outcomes[unroll] = grads, compilation.lines
        gap = max(abs(grads[name] - outcomes[1][0][name]).max() for name in params)
        print(
            f"Unrolled by {unroll:2}: {compilation.lines:6,} instructions, compiled in "
            f"{compilation.seconds:4.1f} s. The gradients differ from the first by {gap:.0e}."
        )
    return outcomes


if __name__ == "__main__":
    main()
