"""The innocent neighbours of `bugs`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import random

from tests.debug.linting.corpus.plain import CLASSES, ROWS, WIDTH, batches, sgd, weights

_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def _error(w, x, y):
    return jnp.mean((x @ w - y) ** 2)


def _with_optax(loss_fn, params, optimizer):
    def step(state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(state[0], batch)
        updates, opt_state = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), {"loss": loss}

    return {"step_fn": step, "state": (params, optimizer.init(params)), "batches": batches()}


def backbone_behind_stop_gradient():
    def loss_fn(p, batch):
        features = jax.lax.stop_gradient(jnp.tanh(batch["x"] @ p["backbone"]))
        return _error(p["head"], features, batch["y"])

    return _with_optax(loss_fn, weights(backbone=(WIDTH, 5), head=(5,)), optax.adamw(1e-2))


def unused_head_that_the_optimizer_freezes():
    groups = {"w": optax.adam(1e-2), "spare": optax.set_to_zero()}
    optimizer = optax.partition(groups, {"w": "w", "spare": "spare"})
    params = weights(w=(WIDTH,), spare=(WIDTH,))
    return _with_optax(lambda p, b: _error(p["w"], b["x"], b["y"]), params, optimizer)


def warm_up_from_nearly_nothing():
    optimizer = optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0, 1e-3, 1_000_000))
    return _with_optax(lambda p, b: _error(p["w"], b["x"], b["y"]), weights(w=(WIDTH,)), optimizer)


def key_folded_with_the_count():
    def step(state, batch):
        key = random.fold_in(state["key"], state["count"])
        x = batch["x"] + random.normal(key, batch["x"].shape)
        loss, grad = jax.value_and_grad(_error)(state["w"], x, batch["y"])
        return {**state, "w": state["w"] - 0.1 * grad, "count": state["count"] + 1}, {"loss": loss}

    state = {**weights(w=(WIDTH,)), "key": random.key(0), "count": 0}
    return {"step_fn": step, "state": state, "batches": batches()}


def random_features_as_wide_as_the_batch():
    def loss_fn(p, batch):
        first, second = random.split(random.key(0))
        angles = batch["x"] @ random.normal(first, (WIDTH, ROWS)) + random.uniform(second, (ROWS,))
        return _error(p["w"], jnp.cos(angles), batch["y"])

    return sgd(loss_fn, weights(w=(ROWS,)))


def one_order_for_inputs_and_targets():
    def loss_fn(p, batch, key):
        x, y = random.permutation(key, batch["x"]), random.permutation(key, batch["y"])
        return _error(p["w"], (x + batch["x"]) / 2, (y + batch["y"]) / 2)

    return sgd(loss_fn, weights(w=(WIDTH,)), seed=0)


def perturbation_that_is_made_again():
    def step(w, batch, key):
        def loss_at(scale):
            return _error(w + scale * random.normal(key, w.shape), batch["x"], batch["y"])

        slope = (loss_at(0.01) - loss_at(-0.01)) / 0.02
        return w - 0.01 * slope * random.normal(key, w.shape), {"loss": slope}

    return {"step_fn": step, "state": np.zeros(WIDTH, np.float32), "batches": batches(), "seed": 0}


def one_mask_for_all_times():
    def loss_fn(p, batch, key):
        def cell(h, _):
            return jnp.tanh((h * random.bernoulli(key, 0.9, h.shape)) @ p["w"]), None

        h, _ = jax.lax.scan(cell, batch["x"], length=3)
        for _ in range(3):
            h, _ = cell(h, None)
        return jnp.mean(h**2)

    return sgd(loss_fn, weights(w=(WIDTH, WIDTH)), seed=0)


def one_key_for_either_branch():
    def loss_fn(p, batch, key):
        draws = (lambda: random.normal(key, (ROWS, 1)), lambda: random.uniform(key, (ROWS, 1)))
        return _error(p["w"], batch["x"] + jax.lax.cond(batch["y"][0] > 0, *draws), batch["y"])

    return sgd(loss_fn, weights(w=(WIDTH,)), seed=0)


def all_positives_against_all_negatives():
    def loss_fn(p, batch):
        positive, negative = batch["x"] @ p["w"], -batch["x"] @ p["w"]
        spread = jnp.abs(positive[:, None] - positive).mean()
        return jax.nn.relu(1 - positive[:, None] + negative).mean() + spread

    return sgd(loss_fn, weights(w=(WIDTH,)))


def pairs_weighted_by_a_mask():
    def loss_fn(p, batch):
        gaps = batch["x"] @ p["w"] - batch["y"]
        return jnp.sum(gaps**2 * (batch["label"][:, None] == batch["label"][None]))

    return sgd(loss_fn, weights(w=(WIDTH, 1)), rate=1e-3)


def tokens_in_groups_and_back():
    def loss_fn(p, batch):
        groups = batch["x"].reshape(WIDTH, ROWS)
        scaled = (groups / jnp.abs(groups).max(1, keepdims=True)).reshape(ROWS, WIDTH)
        return _error(p["w"], scaled, batch["y"])

    return sgd(loss_fn, weights(w=(WIDTH,)))


def all_pairs_by_repeat_and_tile():
    def loss_fn(p, batch):
        score = batch["x"] @ p["w"]
        return jnp.exp(-((jnp.repeat(score, ROWS) - jnp.tile(score, ROWS)) ** 2)).mean()

    return sgd(loss_fn, weights(w=(WIDTH,)))


def logarithm_of_probabilities_as_logits():
    def loss_fn(p, batch):
        probabilities = jax.nn.softmax(batch["x"] @ p["w"])
        gates = jax.nn.softmax(jax.lax.top_k(probabilities, 2)[0])
        return _cross_entropy(jnp.log(probabilities), batch["label"]).mean() + gates[:, 0].mean()

    return sgd(loss_fn, weights(w=(WIDTH, CLASSES)))


def gradients_averaged_by_hand():
    def local(w, batch):
        loss, grad = jax.value_and_grad(_error)(w, batch["x"], batch["y"])
        return w - 0.1 * jax.lax.pmean(grad, "data"), {"loss": loss}

    def step(w, batch):
        specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
        return jax.shard_map(local, **specs, check_vma=False)(w, batch)

    return {"step_fn": step, "state": weights(w=(WIDTH,))["w"], "batches": batches()}


def padding_ids_under_a_mask():
    def loss_fn(p, batch):
        return jnp.mean((p["table"][batch["ids"]] - batch["y"]) ** 2 * (batch["ids"] < 10))

    return sgd(loss_fn, weights(table=(10,)), batches(ids=lambda rng: rng.integers(12, size=ROWS)))


def labels_to_ignore():
    def loss_fn(p, batch):
        targets = jax.nn.one_hot(batch["digit"], CLASSES)
        sums = jax.ops.segment_sum(batch["x"] @ p["w"], batch["group"], 3)
        return optax.softmax_cross_entropy(batch["x"] @ p["w"], targets).mean() + sums.var()

    data = batches(
        digit=lambda rng: rng.integers(-1, CLASSES, size=ROWS),
        group=lambda rng: rng.integers(4, size=ROWS),
    )
    return sgd(loss_fn, weights(w=(WIDTH, CLASSES)), data)


def bytes_hashed_and_compared():
    def loss_fn(p, batch):
        a, b = batch["bytes"][:, 0], batch["bytes"][:, 1]
        gap = jnp.where(a > b, a - b, b - a)
        signed = (a - 128).astype(jnp.int8)
        return jnp.mean((p["table"][(a * 31 + b) % 8] - gap / 255 + signed / 128) ** 2)

    data = batches(bytes=lambda rng: rng.integers(256, size=(ROWS, 2), dtype=np.uint8))
    return sgd(loss_fn, weights(table=(8,)), data)


def bfloat16_with_compensated_sums():
    def step(state, batch):
        w, rest = state
        update = rest - 1e-5 * jax.grad(_error)(w, batch["x"], batch["y"])
        new = w + update
        return (new, update - (new - w)), {"loss": update @ update}

    state = np.ones(WIDTH, jnp.bfloat16), np.zeros(WIDTH, jnp.bfloat16)
    return {"step_fn": step, "state": state, "batches": batches()}


def hinges_that_are_all_met():
    def loss_fn(p, batch):
        scores = jax.nn.relu(batch["x"] @ p["w"]) @ p["v"]
        return jax.nn.relu(scores - 99).mean() + jnp.mean(scores**2)

    return sgd(loss_fn, weights(w=(WIDTH, 12), v=(12, 12)))


def distances_from_norms_and_products():
    def loss_fn(p, batch):
        a, b = batch["x"] @ p["w"], batch["x"]
        squares = (a**2).sum(1, keepdims=True) + (b**2).sum(1) - 2 * a @ b.T
        return jnp.exp(-squares).mean() + jnp.abs(a.sum(1)[:, None] - batch["y"]).mean()

    return sgd(loss_fn, weights(w=(WIDTH, WIDTH)))


def as_many_weighted_features_as_rows():
    def loss_fn(p, batch):
        return jnp.mean((batch["x"] @ p["w"]) ** 2 * batch["y"])

    return sgd(loss_fn, weights(w=(WIDTH, ROWS)))


def gradients_summed_round_a_ring():
    def local(w, batch):
        total = passing = jax.grad(_error)(w, batch["x"], batch["y"])
        for _ in range(7):
            passing = jax.lax.ppermute(passing, "data", [(i, (i + 1) % 8) for i in range(8)])
            total += passing
        return w - 0.01 * total, {"loss": w.sum()}

    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    step = jax.shard_map(local, **specs, check_vma=False)
    return {"step_fn": step, "state": weights(w=(WIDTH,))["w"], "batches": batches()}


def best_score_on_fixed_noise():
    def loss_at(w, batch, key):
        noises = random.normal(key, (ROWS, 1)), random.uniform(key, (ROWS, 1))
        return _error(w, batch["x"] + jnp.where(batch["y"][:, None] > 0, *noises), batch["y"])

    def step(state, batch, key):
        loss, grad = jax.value_and_grad(loss_at)(state[0], batch, key)
        best = jnp.minimum(state[1], loss_at(state[0], batch, random.key(1)))
        return (state[0] - 0.1 * grad, best), {"loss": loss}

    state = weights(w=(WIDTH,))["w"], 1e9
    return {"step_fn": step, "state": state, "batches": batches(), "seed": 0}


def two_optimizers_for_one_tree():
    adam, params = optax.adam(1e-2), weights(actor=(WIDTH,), critic=(WIDTH,))

    def step(state, batch):
        p, opt_states = state[0], dict(state[1])
        for part in p:
            grads = jax.grad(lambda p, part=part: _error(p[part], batch["x"], batch["y"]))(p)
            updates, opt_states[part] = adam.update(grads, opt_states[part])
            p = optax.apply_updates(p, updates)
        return (p, opt_states), {"loss": p["actor"].sum()}

    state = params, {part: adam.init(params) for part in params}
    return {"step_fn": step, "state": state, "batches": batches()}


def cutout_and_shift_over_the_edge():
    def loss_fn(p, batch, key):
        cut = batch["x"].at[:, random.randint(key, (), 0, WIDTH) + jnp.arange(4)].set(0)
        places = jnp.arange(WIDTH) + batch["label"][0]
        return _error(p["w"], jnp.take(cut, places, 1, mode="fill", fill_value=0), batch["y"])

    return sgd(loss_fn, weights(w=(WIDTH,)), seed=0)


def softmax_that_is_allowed_on_a_later_line():
    def loss_fn(p, batch):
        softened = jax.nn.softmax(
            batch["x"] @ p["w"],
        )  # jaxhooks: allow double-softmax
        return _cross_entropy(softened, batch["label"]).mean()

    return sgd(loss_fn, weights(w=(WIDTH, CLASSES)))


def frozen_in_a_loss_that_is_not_reported():
    def loss_fn(p, batch):
        features = jnp.tanh(batch["x"] @ p["backbone"])
        return _error(p["head"], jax.lax.stop_gradient(features), batch["y"]), features.std()

    def step(p, batch):
        grads, spread = jax.grad(loss_fn, has_aux=True)(p, batch)
        return jax.tree.map(lambda x, g: x - 0.1 * g, p, grads), {"spread": spread}

    return {"step_fn": step, "state": weights(backbone=(WIDTH, 5), head=(5,)), "batches": batches()}
