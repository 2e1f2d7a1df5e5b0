"""Correct training jobs in plain JAX that resemble common bugs."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec as P

import jaxhooks as jh


def _normal(rng, *shape, scale=1.0):
    return (scale * rng.normal(size=shape)).astype(np.float32)


def _init_mlp(rng, *sizes):
    return [
        {"w": _normal(rng, m, n, scale=m**-0.5), "b": np.zeros(n, np.float32)}
        for m, n in itertools.pairwise(sizes)
    ]


def _mlp(layers, x, activation=jax.nn.relu):
    for layer in layers[:-1]:
        x = activation(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


def _classes(rng, features, classes):
    x = _normal(rng, 256, features)
    return {"x": x, "y": (x @ _normal(rng, features, classes)).argmax(-1).astype(np.int32)}


def classifier_by_evolution_strategies():
    """Antithetic evolution strategies on accuracy, with the noise regenerated from its keys."""
    rng = np.random.default_rng(0)
    theta, unravel = ravel_pytree(_init_mlp(rng, 6, 8, 3))
    optimizer, pairs, sigma = optax.adam(2e-2), 16, 0.1

    def step(state, batch):
        key, subkey = jax.random.split(state["key"])
        keys = jax.random.split(subkey, pairs)

        def noise(key):
            return jax.random.normal(key, theta.shape)

        def fitness(key, sign):
            layers = unravel(state["theta"] + sign * sigma * noise(key))
            return jnp.mean(_mlp(layers, batch["x"]).argmax(-1) == batch["y"])

        plus, minus = lax.map(lambda k: (fitness(k, 1.0), fitness(k, -1.0)), keys)

        def accumulate(total, pair):
            key, gain = pair
            return total + gain * noise(key), None

        ascent, _ = lax.scan(accumulate, jnp.zeros_like(theta), (keys, plus - minus))
        updates, opt = optimizer.update(-ascent / (2 * pairs * sigma), state["opt"])
        state = {"theta": state["theta"] + updates, "opt": opt, "key": key}
        return state, {"loss": 1 - jnp.mean(plus + minus) / 2}

    state = {"theta": theta, "opt": optimizer.init(theta), "key": jax.random.PRNGKey(0)}
    return {"step_fn": step, "state": state, "batches": jh.epochs(_classes(rng, 6, 3), 16)}


def actor_critic_population_in_a_corridor():
    """A population of tabular actor-critics whose environments live in the state."""
    cells, envs, horizon = 8, 8, 8

    def init():
        params = {"logits": jnp.zeros((cells, 2)), "value": jnp.zeros(cells)}
        return {"params": params, "position": jnp.arange(envs) % (cells - 1)}

    def step(state, batch, key, member):
        def act(position, key):
            action_key, reset_key = jax.random.split(key)
            action = jax.random.categorical(action_key, state["params"]["logits"][position])
            moved = jnp.maximum(position + 2 * action - 1, 0)
            done = moved == cells - 1
            start = jax.random.randint(reset_key, (envs,), 0, cells - 1)
            return jnp.where(done, start, moved), (position, action, done)

        last, (seen, actions, dones) = lax.scan(
            act, state["position"], jax.random.split(key, horizon)
        )

        def discount(future, done):
            value = jnp.where(done, 1.0, 0.9 * future - 0.01)
            return value, value

        _, returns = lax.scan(discount, state["params"]["value"][last], dones, reverse=True)
        seen, actions, returns = (a.reshape(-1) for a in (seen, actions, returns))

        def loss_fn(params):
            probs = jax.nn.softmax(params["logits"][seen])
            log_probs = jax.nn.log_softmax(params["logits"][seen])
            advantage = returns - params["value"][seen]
            chosen = jnp.take_along_axis(log_probs, actions[:, None], axis=1)[:, 0]
            entropy = -(probs * log_probs).sum(-1)
            policy = -chosen * lax.stop_gradient(advantage)
            return jnp.mean(policy + 0.5 * advantage**2 - member["entropy"] * entropy)

        loss, grads = jax.value_and_grad(loss_fn)(state["params"])
        params = jax.tree.map(lambda p, g: p - 0.5 * g, state["params"], grads)
        return {"params": params, "position": last}, {"loss": loss, "goals": dones.sum()}

    members = jh.grid(seed=range(4), entropy=[0.0, 0.01])
    return {"step_fn": step, "state": init, "batches": None, "members": members}


def data_parallel_classifier():
    """Data parallelism under shard_map, with the loss averaged before it is differentiated."""
    rng = np.random.default_rng(2)
    mesh, optimizer = jh.make_mesh(), optax.sgd(0.1, momentum=0.9)
    params = _init_mlp(rng, 8, 32, 4)

    @jax.jit
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("data"), P()), out_specs=P())
    def sharded_step(state, batch, key):
        params, opt_state = state
        key = jax.random.fold_in(key, lax.axis_index("data"))
        x = batch["x"] + 0.05 * jax.random.normal(key, batch["x"].shape)

        def loss_fn(params):
            losses = optax.softmax_cross_entropy_with_integer_labels(_mlp(params, x), batch["y"])
            return lax.pmean(losses.mean(), "data")

        loss, grads = jax.value_and_grad(loss_fn)(params)
        updates, opt_state = optimizer.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), {"loss": loss}

    return {
        "step_fn": lambda state, batch, key: sharded_step(state, batch, key),
        "state": (params, optimizer.init(params)),
        "batches": jh.epochs(_classes(rng, 8, 4), 32),
        "mesh": mesh,
        "seed": 2,
    }


def regressor_with_sharded_momentum():
    """ZeRO-1: gradients are reduce-scattered, and each device updates its slice of the weights."""
    rng = np.random.default_rng(3)
    mesh = jh.make_mesh()
    devices = mesh.shape["data"]
    flat, unravel = ravel_pytree(_init_mlp(rng, 8, 16, 1))
    size = flat.size
    flat = jnp.pad(flat, (0, -size % devices))
    shard = flat.size // devices
    specs = {"weights": P(), "momentum": P("data")}

    def local_step(state, batch):
        def loss_fn(weights):
            return jnp.mean((_mlp(unravel(weights[:size]), batch["x"])[:, 0] - batch["y"]) ** 2)

        loss, grad = jax.value_and_grad(loss_fn)(state["weights"])
        momentum = 0.9 * state["momentum"] + lax.psum_scatter(grad, "data", tiled=True) / devices
        mine = lax.dynamic_slice_in_dim(state["weights"], lax.axis_index("data") * shard, shard)
        weights = lax.all_gather(mine - 0.01 * momentum, "data", tiled=True)
        return {"weights": weights, "momentum": momentum}, {"loss": lax.pmean(loss, "data")}

    step = jax.shard_map(
        local_step, mesh=mesh, in_specs=(specs, P("data")), out_specs=(specs, P()), check_vma=False
    )
    x = _normal(rng, 256, 8)
    return {
        "step_fn": step,
        "state": {"weights": flat, "momentum": jnp.zeros_like(flat)},
        "batches": jh.epochs({"x": x, "y": np.sin(x[:, 0]) + x[:, 1]}, 16),
        "mesh": mesh,
        "sharding": specs,
    }


def time_major_gru_language_model():
    """A GRU over time-major tokens, with tied embeddings and one dropout mask for all times."""
    rng = np.random.default_rng(4)
    vocab, width, length, rows = 24, 16, 8, 16
    params = {
        "embed": _normal(rng, vocab, width, scale=0.3),
        "wx": _normal(rng, width, 3, width, scale=0.25),
        "wh": _normal(rng, width, 3, width, scale=0.25),
    }
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2))

    def locked_dropout(key, x):
        return x * jax.random.bernoulli(key, 0.8, x.shape) / 0.8

    def step(state, tokens):
        key, input_key, hidden_key = jax.random.split(state["key"], 3)

        def loss_fn(params):
            @jax.checkpoint
            def cell(h, x):
                # Variational dropout: the keys, and so the masks, are the same at every time.
                a = jnp.einsum("bi,igo->gbo", locked_dropout(input_key, x), params["wx"])
                b = jnp.einsum("bi,igo->gbo", locked_dropout(hidden_key, h), params["wh"])
                reset, update = jax.nn.sigmoid(a[:2] + b[:2])
                h = update * h + (1 - update) * jnp.tanh(a[2] + reset * b[2])
                return h, h

            last, outputs = lax.scan(cell, state["hidden"], params["embed"][tokens[:-1]])
            logits = outputs.reshape(-1, width) @ params["embed"].T
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:].ravel())
            return losses.mean(), last

        (loss, hidden), grads = jax.value_and_grad(loss_fn, has_aux=True)(state["params"])
        updates, opt = optimizer.update(grads, state["opt"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "opt": opt, "hidden": hidden, "key": key}, {"loss": loss}

    text = (rng.integers(1, 4, (12 * length + 1, rows)).cumsum(0) % vocab).astype(np.int32)
    state = {
        "params": params,
        "opt": optimizer.init(params),
        "hidden": np.zeros((rows, width), np.float32),
        "key": jax.random.PRNGKey(4),
    }
    return {
        "step_fn": step,
        "state": state,
        "batches": [text[i * length : (i + 1) * length + 1] for i in range(12)],
        "batch_sharding": P(None, "data"),
    }


def click_model_on_hashed_ids():
    """A factorisation machine on ids and their crosses, hashed with wrapping 32-bit arithmetic."""
    rng = np.random.default_rng(5)
    buckets = 32

    def murmur(h):
        h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
        h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
        return h ^ (h >> 16)

    def loss_fn(params, batch):
        user, item = batch["user"].astype(jnp.uint32), batch["item"].astype(jnp.uint32)
        fields = jnp.stack([user, item + np.uint32(0x9E3779B9), user * 1000003 + item], axis=1)
        slots = murmur(fields) % buckets
        vectors = params["factors"][slots]
        pairs = 0.5 * (vectors.sum(1) ** 2 - (vectors**2).sum(1)).sum(-1)
        logits = params["bias"] + params["linear"][slots].sum(1) + pairs
        return optax.sigmoid_binary_cross_entropy(logits, batch["click"]).mean()

    user, item = rng.choice(rng.integers(0, 2**31 - 1, 12, dtype=np.int32), (2, 256))
    data = {"user": user, "item": item, "click": (user % 3 == item % 3).astype(np.float32)}
    params = {
        "factors": _normal(rng, buckets, 8, scale=0.1),
        "linear": np.zeros(buckets, np.float32),
        "bias": np.zeros(1, np.float32),
    }
    optimizer = optax.adagrad(0.1)
    return {
        "step_fn": jh.make_step(loss_fn, optimizer),
        "state": jh.make_state(params, optimizer),
        "batches": jh.epochs(data, 32),
    }


def moment_matching_generator():
    """A generator of scalars trained by MMD, and scored with fixed random Fourier features."""
    rng = np.random.default_rng(6)
    params, optimizer = _init_mlp(rng, 4, 16, 1), optax.rmsprop(3e-3)

    def kernel(a, b):
        squares = (a[:, None] - b) ** 2
        return sum(jnp.exp(-squares / (2 * scale**2)) for scale in (0.5, 1.0, 2.0)).mean()

    def features(key, x):
        frequency_key, phase_key = jax.random.split(key)
        frequencies = jax.random.normal(frequency_key, (32,))
        phases = jax.random.uniform(phase_key, (32,), maxval=2 * jnp.pi)
        return jnp.cos(x[:, None] * frequencies + phases).mean(0)

    def step(state, real, key):
        def loss_fn(params):
            fake = _mlp(params, jax.random.normal(key, (len(real), 4))).squeeze(-1)
            return kernel(fake, fake) - 2 * kernel(fake, real) + kernel(real, real), fake

        (loss, fake), grads = jax.value_and_grad(loss_fn, has_aux=True)(state[0])
        updates, opt_state = optimizer.update(grads, state[1])
        # One basis for both samples and all steps keeps the scores comparable.
        basis = jax.random.key(1234)
        gap = jnp.mean((features(basis, fake) - features(basis, real)) ** 2)
        return (optax.apply_updates(state[0], updates), opt_state), {"loss": loss, "gap": gap}

    real = _normal(rng, 256, scale=0.3) + rng.choice(np.float32([-1, 1]), 256)
    state = (params, optimizer.init(params))
    return {"step_fn": step, "state": state, "batches": jh.epochs(real, 32), "seed": 6}


def bfloat16_classifier_with_master_weights():
    """Gradients of a bfloat16 working copy accumulate over micro-batches into float32 weights."""
    rng = np.random.default_rng(7)
    master, optimizer = _init_mlp(rng, 16, 32, 4), optax.adamw(1e-4)

    def half(tree):
        return jax.tree.map(lambda a: jnp.asarray(a, jnp.bfloat16), tree)

    def loss_fn(working, batch):
        logits = _mlp(working, half(batch["x"]), jax.nn.gelu).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    def step(state, batch):
        def accumulate(total, part):
            loss, grads = jax.value_and_grad(loss_fn)(state["working"], part)
            return jax.tree.map(lambda t, g: t + g.astype(t.dtype) / 2, total, grads), loss

        parts = jax.tree.map(lambda a: a.reshape(2, -1, *a.shape[1:]), batch)
        grads, losses = lax.scan(accumulate, jax.tree.map(jnp.zeros_like, state["master"]), parts)
        updates, opt = optimizer.update(grads, state["opt"], state["master"])
        master = optax.apply_updates(state["master"], updates)
        return {"master": master, "working": half(master), "opt": opt}, {"loss": losses.mean()}

    state = {"master": master, "working": half(master), "opt": optimizer.init(master)}
    return {"step_fn": step, "state": state, "batches": jh.epochs(_classes(rng, 16, 4), 32)}


def graph_network_on_padded_graphs():
    """Message passing in which padded edges point past the last node and are dropped."""
    rng = np.random.default_rng(8)
    nodes, edges = 16, 32

    def graph():
        real = rng.integers(20, edges)
        senders, receivers = np.full((2, edges), nodes, np.int32)
        senders[:real], receivers[:real] = rng.integers(0, nodes, (2, real))
        x, y = _normal(rng, nodes, 4), np.zeros(nodes, np.float32)
        np.add.at(y, receivers[:real], x[senders[:real], 0])
        return {"x": x, "senders": senders, "receivers": receivers, "y": y}

    def loss_fn(params, graph):
        h = _mlp(params["encode"], graph["x"])
        sent = h.at[graph["senders"]].get(mode="fill", fill_value=0)
        received = jax.ops.segment_sum(_mlp(params["message"], sent), graph["receivers"], nodes)
        degree = jax.ops.segment_sum(jnp.ones(edges), graph["receivers"], nodes)
        h = h + received / jnp.sqrt(jnp.maximum(degree, 1))[:, None]
        return optax.huber_loss(_mlp(params["decode"], h).ravel(), graph["y"]).mean()

    params = {
        "encode": _init_mlp(rng, 4, 16),
        "message": _init_mlp(rng, 16, 16, 16),
        "decode": _init_mlp(rng, 16, 16, 1),
    }
    optimizer = optax.adam(3e-3)
    return {
        "step_fn": jh.make_step(loss_fn, optimizer),
        "state": jh.make_state(params, optimizer),
        "batches": [graph() for _ in range(12)],
        "batch_sharding": P(),
    }


def pairwise_ranker():
    """RankNet over all pairs of a batch, which subtracts a row of scores from a column."""
    rng = np.random.default_rng(9)

    def loss_fn(params, batch):
        scores = jax.nn.relu(_mlp(params["body"], batch["x"])) @ params["head"]
        margins = scores - scores[:, 0]
        preferred = batch["grade"][:, None] > batch["grade"]
        return jnp.sum(preferred * jax.nn.softplus(-margins)) / jnp.maximum(preferred.sum(), 1)

    x = _normal(rng, 256, 8)
    data = {"x": x, "grade": np.digitize(x[:, 0] + x[:, 1], [-1, 0, 1]).astype(np.int8)}
    params = {"body": _init_mlp(rng, 8, 16), "head": _normal(rng, 16, 1, scale=0.25)}
    optimizer = optax.adam(1e-2)
    return {
        "step_fn": jh.make_step(loss_fn, optimizer),
        "state": jh.make_state(params, optimizer),
        "batches": jh.epochs(data, 16),
    }


def binarised_network_on_packed_bits():
    """Signs for weights and activations, with a straight-through gradient, on bit-packed inputs."""
    rng = np.random.default_rng(10)

    @jax.custom_vjp
    def binarise(x):
        return jnp.where(x >= 0, 1.0, -1.0).astype(x.dtype)

    binarise.defvjp(lambda x: (binarise(x), x), lambda x, g: (g * (jnp.abs(x) <= 1),))

    def loss_fn(params, batch):
        bits = (batch["bytes"][..., None] >> jnp.arange(7, -1, -1, dtype=jnp.uint8)) & 1
        x = 2 * bits.reshape(len(bits), -1).astype(jnp.float32) - 1
        hidden = binarise(x @ binarise(params["hidden"]) / 32**0.5)
        logits = hidden @ binarise(params["out"]) / 32**0.5
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch["y"], 4)).mean()

    optimizer = optax.adam(1e-2)

    def step(state, batch):
        params, opt_state = state
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state)
        params = jax.tree.map(lambda p, u: jnp.clip(p + u, -1, 1), params, updates)
        return (params, opt_state), {"loss": loss}

    data = _classes(rng, 32, 4)
    data = {"bytes": np.packbits(data["x"] > 0, axis=1), "y": data["y"].astype(np.uint8)}
    params = {"hidden": _normal(rng, 32, 32, scale=0.1), "out": _normal(rng, 32, 4, scale=0.1)}
    state = (params, optimizer.init(params))
    return {"step_fn": step, "state": state, "batches": jh.epochs(data, 32)}


def gaussian_mixture_population():
    """Mixtures of scalars with as many components as a batch has rows, at several rates."""
    rng = np.random.default_rng(11)
    components = 8

    def init(seed):
        means = 2 * jax.random.normal(jax.random.key(seed), (components,))
        return {"mean": means, "log_scale": jnp.zeros(components), "logit": jnp.zeros(components)}

    def step(params, x, member):
        def loss_fn(params):
            scales = jnp.exp(params["log_scale"])
            joint = jax.scipy.stats.norm.logpdf(x[:, None], params["mean"], scales)
            joint += jax.nn.log_softmax(params["logit"])
            return -jax.nn.logsumexp(joint, axis=1).mean(), jax.nn.softmax(joint, axis=1)

        (loss, posterior), grads = jax.value_and_grad(loss_fn, has_aux=True)(params)
        params = jax.tree.map(lambda p, g: p - member["rate"] * g, params, grads)
        return params, {"loss": loss, "confidence": posterior.max(1).mean()}

    x = _normal(rng, 256, scale=0.5) + rng.choice(np.float32([-2, 0, 3]), 256)
    members = jh.grid(seed=range(4), rate=[0.01, 0.05])
    return {"step_fn": step, "state": init, "batches": jh.epochs(x, 8), "members": members}
