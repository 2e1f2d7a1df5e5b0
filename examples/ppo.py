"""PPO on CartPole, for 16 seeds by 4 learning rates in one job.

    python examples/ppo.py runs/ppo
    python examples/ppo.py runs/evolved --evolve

Everything below is written for one agent. A step plays in the environments, which are part of the
state, and then learns from what it saw, so the job needs no batches. It draws `episodes.png` in the
workdir. With `--evolve` all rates start too low, and the best agents replace the worst.
"""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxhooks as jh

RATES, STEPS = [1e-4, 3e-4, 1e-3, 3e-3], 200
LOW_RATES = [3e-5, 1e-4]
CARTS, MOVES, EPOCHS, PARTS = 8, 128, 4, 2  # of one step
DISCOUNT, TRACE, CLIP = 0.99, 0.95, 0.2
LONGEST = 500  # moves of an episode

GRAVITY, CART_MASS, POLE_MASS, HALF_POLE, PUSH, TICK = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
TRACK, TILT = 2.4, np.radians(12)


def new_carts(key, count):
    """Each is its place and speed, and the pole's angle and rate of turn."""
    return jax.random.uniform(key, (count, 4), minval=-0.05, maxval=0.05)


def pushed(carts, to_right):
    """The carts one tick later, and whether each has left the track or dropped its pole."""
    _, speed, angle, turn = carts.T
    sin, cos, mass = jnp.sin(angle), jnp.cos(angle), CART_MASS + POLE_MASS
    drive = (jnp.where(to_right, PUSH, -PUSH) + POLE_MASS * HALF_POLE * turn**2 * sin) / mass
    swing = (GRAVITY * sin - cos * drive) / (HALF_POLE * (4 / 3 - POLE_MASS * cos**2 / mass))
    gain = drive - POLE_MASS * HALF_POLE * swing * cos / mass
    carts += TICK * jnp.stack([speed, gain, turn, swing], axis=1)
    return carts, (abs(carts[:, 0]) > TRACK) | (abs(carts[:, 2]) > TILT)


class Agent(nn.Module):
    """Gives the log-odds of a push to the right, and the value."""

    @nn.compact
    def __call__(self, carts):
        seen = carts / jnp.array([TRACK, 2.0, TILT, 2.0])
        odds = nn.Dense(1, kernel_init=nn.initializers.zeros)(nn.tanh(nn.Dense(32)(seen)))
        value = nn.Dense(1, kernel_init=nn.initializers.zeros)(nn.relu(nn.Dense(32)(seen)))
        return odds[..., 0], value[..., 0]


def log_chance(odds, to_right):
    return nn.log_sigmoid(jnp.where(to_right, odds, -odds))


def optimizer(rate):
    falling = optax.scale_by_schedule(optax.linear_schedule(1, 0, STEPS * EPOCHS * PARTS))
    return optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate), falling)


def init(seed, rate):
    weights, carts = jax.random.split(jax.random.key(seed))
    params = Agent().init(weights, jnp.zeros(4))
    return {
        "params": params,
        "moments": optimizer(rate).init(params),
        "carts": new_carts(carts, CARTS),
    }


def play(params, carts, key):
    """`MOVES` moves in each cart, with the advantage of each. A cart that falls starts anew."""

    def move(carts, key):
        choice, restart = jax.random.split(key)
        odds, value = Agent().apply(params, carts)
        to_right = jax.random.bernoulli(choice, nn.sigmoid(odds))
        after, has_fallen = pushed(carts, to_right)
        seen = {"carts": carts, "to_right": to_right, "log_chance": log_chance(odds, to_right)}
        after = jnp.where(has_fallen[:, None], new_carts(restart, CARTS), after)
        return after, (seen, value, has_fallen)

    def look_back(later, now):
        (advantage, next_value), (value, has_fallen) = later, now
        # A fall costs 1. That ranks policies as a reward for each move does, with values near 0.
        ahead = jnp.where(has_fallen, -1, DISCOUNT * (next_value + TRACE * advantage))
        return (ahead - value, value), ahead - value

    carts, (seen, values, falls) = jax.lax.scan(move, carts, jax.random.split(key, MOVES))
    last = jnp.zeros(CARTS), Agent().apply(params, carts)[1]
    _, advantages = jax.lax.scan(look_back, last, (values, falls), reverse=True)
    seen |= {"advantage": advantages, "target": advantages + values}
    return carts, jax.tree.map(lambda x: x.reshape(MOVES * CARTS, *x.shape[2:]), seen)


def loss_fn(params, seen):
    odds, value = Agent().apply(params, seen["carts"])
    ratio = jnp.exp(log_chance(odds, seen["to_right"]) - seen["log_chance"])
    advantage = seen["advantage"] - seen["advantage"].mean()
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
    return jnp.mean((value - seen["target"]) ** 2 - gain)


def step(state, _, key, member):
    def learn(carry, rows):
        params, moments = carry
        loss, grads = jax.value_and_grad(loss_fn)(params, jax.tree.map(lambda x: x[rows], seen))
        updates, moments = optimizer(member["rate"]).update(grads, moments)
        return (optax.apply_updates(params, updates), moments), loss

    playing, shuffling = jax.random.split(key)
    carts, seen = play(state["params"], state["carts"], playing)
    parts = jnp.tile(
        jax.random.permutation(shuffling, MOVES * CARTS).reshape(PARTS, -1), (EPOCHS, 1)
    )
    (params, moments), losses = jax.lax.scan(learn, (state["params"], state["moments"]), parts)
    return {"params": params, "moments": moments, "carts": carts}, {"loss": losses.mean()}


def episodes(state, carts, key):
    """For how many moves the policy keeps the pole up, from these starts."""

    def move(carry, key):
        carts, is_up = carry
        odds, _ = Agent().apply(state["params"], carts)
        after, has_fallen = pushed(carts, jax.random.bernoulli(key, nn.sigmoid(odds)))
        return (jnp.where(is_up[:, None], after, carts), is_up & ~has_fallen), is_up

    keys = jax.random.split(key, LONGEST)
    _, were_up = jax.lax.scan(move, (carts, jnp.ones(len(carts), bool)), keys)
    return {"moves": were_up.sum(axis=0).mean()}


def train(workdir, members, *hooks):
    starts = [np.asarray(new_carts(jax.random.key(1_000), 16))]
    hooks = [jh.EvalHook(episodes, starts, every_steps=5), *hooks]
    return jh.train(step, init, None, members=members, steps=STEPS, workdir=workdir, hooks=hooks)


def sweep(workdir, seeds=16, rates=RATES):
    """Returns a typical agent of the best rate."""
    result = train(workdir, jh.grid(seed=range(seeds), rate=rates))
    figure = result.history.plot("eval/moves", over="seed")
    figure.axes[0].set(title="PPO on CartPole", ylabel="moves until the pole falls")
    figure.savefig(Path(workdir, "episodes.png"), dpi=110)
    return result.best("eval/moves", "max", over="seed")


def evolve(workdir, seeds=8, rates=LOW_RATES):
    """Returns the best agent."""
    evolution = jh.EvolutionHook("eval/moves", perturb={"rate": (0.8, 2.0)}, best="max")
    best = train(workdir, jh.grid(seed=range(seeds), rate=rates), evolution).best("eval/moves")
    for change in best.lineage:
        print(f"After step {change.step} its rate became {change.config['rate']:.2g}.")
    return best


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("workdir", nargs="?", default="runs/ppo")
    parser.add_argument("--evolve", action="store_true")
    arguments = parser.parse_args()
    agent = (evolve if arguments.evolve else sweep)(arguments.workdir)
    print(f"{agent} balances the pole for {agent.metrics['eval/moves']:.0f} moves.")
