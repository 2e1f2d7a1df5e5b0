"""A policy that learns to walk to the middle of a corridor, in a loop of its own.

    python examples/reinforce.py runs/reinforce

Each batch is played by the latest policy, so it cannot be read ahead. `Loop` leaves the loop to
you, and still gives checkpoints, summaries and the NaN guard.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxhooks as jh

CELLS, GOAL, MOVES, EPISODES = 9, 4, 6, 64


def play(logits, rng):
    """Episodes in an environment that lives on the host."""
    chance_of_right = 1 / (1 + np.exp(logits[:, 0] - logits[:, 1]))
    cell = rng.integers(CELLS, size=EPISODES)
    cells, actions, reward = [], [], 0.0
    for _ in range(MOVES):
        action = (rng.random(EPISODES) < chance_of_right[cell]).astype(np.int32)
        cells.append(cell)
        actions.append(action)
        cell = np.clip(cell + 2 * action - 1, 0, CELLS - 1)
        reward -= np.abs(cell - GOAL) / MOVES
    return {"cells": np.stack(cells, 1), "actions": np.stack(actions, 1), "reward": reward}


def loss_fn(logits, episodes):
    log_chance = jax.nn.log_softmax(logits)[episodes["cells"], episodes["actions"]].sum(1)
    reward = episodes["reward"]
    return -jnp.mean((reward - reward.mean()) * log_chance), {"reward": reward.mean()}


def main(workdir):
    optimizer = optax.adam(0.1)
    state = jh.make_state(jnp.zeros((CELLS, 2)), optimizer)
    with jh.Loop(jh.make_step(loss_fn, optimizer), state, steps=100, workdir=workdir) as loop:
        while not loop.should_stop:
            # Seeded by the step, so that a resumed job plays the same episodes.
            rng = np.random.default_rng(loop.step)
            loop.advance(play(np.asarray(loop.state.params), rng))
    policy = "".join("<>"[action] for action in np.argmax(np.asarray(loop.state.params), axis=1))
    print(f"The policy, cell by cell: {policy}")
    return policy


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/reinforce")
