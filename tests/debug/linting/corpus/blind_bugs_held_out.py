"""Small training jobs, each with one planted bug that raises no error and gives no NaN.

A case returns the keyword arguments of `jh.train`, and its docstring starts with the bug's code.
Where the mistake is an operation of the step, a comment marks its line.
"""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn, nnx
from flax.training import train_state
from jax.sharding import PartitionSpec as P

import jaxhooks as jh

_ROWS = 256


def _normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def _integers(seed, high, *shape, dtype=np.int32):
    return np.random.default_rng(seed).integers(0, high, size=shape).astype(dtype)


def _labels(x, classes):
    flat = x.reshape(len(x), -1).astype(np.float32)
    scores = (flat - flat.mean(0)) @ _normal(99, flat.shape[1], classes)
    return scores.argmax(-1).astype(np.int32)


def _matrix(seed, rows, columns):
    return _normal(seed, rows, columns) * rows**-0.5


def _transitions(seed):
    obs = _normal(seed, _ROWS, 4)
    return {
        "obs": obs,
        "action": _integers(seed + 1, 3, _ROWS),
        "reward": np.tanh(obs[:, 0] - obs[:, 1]),
        "next_obs": 0.9 * obs + 0.1 * _normal(seed + 2, _ROWS, 4),
        "done": (_integers(seed + 3, 10, _ROWS) == 0).astype(np.float32),
    }


def quantizer_without_straight_through():
    """no-gradient: the encoder of a VQ-VAE reaches the loss only through an argmin."""

    class VQVAE(eqx.Module):
        encoder: eqx.nn.MLP
        codebook: jax.Array
        decoder: eqx.nn.MLP

        def __call__(self, x):
            z = self.encoder(x)
            code = jnp.argmin(jnp.sum((z - self.codebook) ** 2, axis=-1))
            quantized = self.codebook[code]
            codebook_loss = jnp.mean((jax.lax.stop_gradient(z) - quantized) ** 2)
            return jnp.mean((self.decoder(quantized) - x) ** 2) + codebook_loss

    k1, k2, k3 = jax.random.split(jax.random.key(0), 3)
    model = VQVAE(
        eqx.nn.MLP(12, 4, 24, 1, jax.nn.gelu, key=k1),
        0.1 * jax.random.normal(k2, (8, 4)),
        eqx.nn.MLP(4, 12, 24, 1, jax.nn.gelu, key=k3),
    )
    optim = optax.adamw(1e-3)

    def step(state, x):
        model, opt_state = state
        loss, grads = eqx.filter_value_and_grad(lambda m: jax.vmap(m)(x).mean())(model)
        updates, opt_state = optim.update(grads, opt_state, eqx.filter(model, eqx.is_array))
        return (eqx.apply_updates(model, updates), opt_state), {"loss": loss}

    return {
        "step_fn": step,
        "state": (model, optim.init(eqx.filter(model, eqx.is_array))),
        "batches": jh.epochs(_normal(0, _ROWS, 12), 32),
    }


def first_norm_applied_twice():
    """no-gradient: a transformer block calls its first layer norm in place of its second."""

    class Transformer(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(20, 16, rngs=rngs)
            self.ln1 = nnx.LayerNorm(16, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 16, use_bias=False, decode=False, rngs=rngs)
            self.ln2 = nnx.LayerNorm(16, rngs=rngs)
            self.up = nnx.Linear(16, 32, rngs=rngs)
            self.down = nnx.Linear(32, 16, rngs=rngs)

        def __call__(self, tokens):
            x = self.embed(tokens)
            x = x + self.attention(self.ln1(x), mask=nnx.make_causal_mask(tokens))
            x = x + self.down(nnx.gelu(self.up(self.ln1(x))))  # bug
            return self.embed.attend(x)

    def loss_fn(model, tokens):
        logits = model(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    tx = optax.adam(1e-3)
    return {
        "step_fn": jh.make_step(loss_fn, tx),
        "state": jh.make_state(Transformer(nnx.Rngs(0)), tx),
        "batches": jh.epochs(_integers(1, 20, _ROWS, 7), 16),
    }


def new_optimizer_state_not_stored():
    """unchanged-state: the train state gets new weights and a new count, but keeps its moments."""

    class CNN(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.relu(nn.Conv(8, (3, 3), strides=2)(x))
            return nn.Dense(5)(x.reshape(x.shape[0], -1))

    images = _normal(2, _ROWS, 4, 4, 3)
    model = CNN()
    state = train_state.TrainState.create(
        apply_fn=model.apply,
        params=model.init(jax.random.PRNGKey(0), images[:1])["params"],
        tx=optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3)),
    )

    @jax.jit
    def train_step(state, batch):
        def loss_fn(params):
            logits = state.apply_fn({"params": params}, batch["image"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        updates, _ = state.tx.update(grads, state.opt_state, state.params)
        params = optax.apply_updates(state.params, updates)
        metrics = {"loss": loss, "update_norm": optax.tree.norm(updates)}
        return state.replace(step=state.step + 1, params=params), metrics

    data = {"image": images, "label": _labels(images, 5)}
    return {"step_fn": train_step, "state": state, "batches": jh.epochs(data, 32)}


def split_key_not_carried_forward():
    """unchanged-state: a flow-matching step splits the state's key and returns the old one."""

    class State(NamedTuple):
        layers: list
        opt_state: optax.OptState
        rng: jax.Array

    def velocity(layers, x, t):
        h = jnp.concatenate([x, t], axis=-1)
        for w, b in layers[:-1]:
            h = jax.nn.silu(h @ w + b)
        w, b = layers[-1]
        return h @ w + b

    def flow_loss(layers, x1, rng):
        time_rng, noise_rng = jax.random.split(rng)
        t = jax.random.uniform(time_rng, (len(x1), 1))
        x0 = jax.random.normal(noise_rng, x1.shape)
        return jnp.mean((velocity(layers, (1 - t) * x0 + t * x1, t) - (x1 - x0)) ** 2)

    opt = optax.adam(2e-3)

    def update(state, points):
        _, step_rng = jax.random.split(state.rng)
        loss, grads = jax.value_and_grad(flow_loss)(state.layers, points, step_rng)
        updates, opt_state = opt.update(grads, state.opt_state)
        layers = optax.apply_updates(state.layers, updates)
        return state._replace(layers=layers, opt_state=opt_state), {"loss": loss}

    sizes = [(3, 24), (24, 24), (24, 2)]
    layers = [(_matrix(i, m, n), jnp.zeros(n)) for i, (m, n) in enumerate(sizes)]
    return {
        "step_fn": update,
        "state": State(layers, opt.init(layers), jax.random.PRNGKey(3)),
        "batches": jh.epochs(_normal(3, _ROWS, 2) * 0.3 + 1, 32),
    }


def dropout_key_from_the_config_seed():
    """constant-key: the loss function makes its dropout key from a fixed seed."""
    config = {"seed": 42, "vocab": 24, "width": 16}

    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, tokens, train):
            x = nn.Embed(config["vocab"], config["width"])(tokens)
            h = nn.MultiHeadDotProductAttention(2, use_bias=False)(nn.LayerNorm()(x))
            x = x + nn.Dropout(0.2, deterministic=not train)(h)
            return nn.Dense(2)(x.mean(axis=1))

    model = Encoder()
    tokens = _integers(4, config["vocab"], _ROWS, 6)

    def loss_fn(variables, batch):
        rngs = {"dropout": jax.random.PRNGKey(config["seed"])}  # bug
        logits = model.apply(variables, batch["tokens"], train=True, rngs=rngs)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()
        return loss, {"accuracy": jnp.mean(logits.argmax(-1) == batch["label"])}

    tx = optax.adamw(1e-3)
    return {
        "step_fn": jh.make_step(loss_fn, tx),
        "state": jh.make_state(model.init(jax.random.PRNGKey(0), tokens[:1], train=False), tx),
        "batches": jh.epochs({"tokens": tokens, "label": _labels(tokens, 2)}, 16),
    }


def rng_streams_rebuilt_in_the_step():
    """constant-key: a VAE draws its latent noise from streams that each step creates anew."""

    class VAE(nnx.Module):
        def __init__(self, rngs):
            self.encoder = nnx.Linear(12, 8, rngs=rngs)
            self.hidden = nnx.Linear(4, 24, rngs=rngs)
            self.pixels = nnx.Linear(24, 12, rngs=rngs)

        def __call__(self, x, rngs):
            mean, log_var = jnp.split(self.encoder(x), 2, axis=-1)
            z = mean + jnp.exp(0.5 * log_var) * jax.random.normal(rngs.noise(), mean.shape)
            kl = 0.5 * jnp.sum(mean**2 + jnp.exp(log_var) - log_var - 1, axis=-1)
            return self.pixels(nnx.tanh(self.hidden(z))), kl

    def train_step(state, x):
        model, optimizer = state

        def negative_elbo(model):
            logits, kl = model(x, nnx.Rngs(noise=1))  # bug
            return jnp.mean(optax.sigmoid_binary_cross_entropy(logits, x).sum(-1) + kl)

        loss, grads = nnx.value_and_grad(negative_elbo)(model)
        optimizer.update(model, grads)
        return (model, optimizer), {"loss": loss}

    model = VAE(nnx.Rngs(0))
    return {
        "step_fn": train_step,
        "state": (model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)),
        "batches": jh.epochs(_integers(5, 2, _ROWS, 12, dtype=np.float32), 32),
    }


def one_key_for_a_whole_rollout():
    """reused-key: a scanned rollout carries its key unsplit, so each action gets the same noise."""
    horizon, agents, std = 6, 16, 0.3

    def policy(params, position):
        return jnp.tanh(position @ params["w1"] + params["b1"]) @ params["w2"]

    def rollout(params, key):
        reset_key, action_key = jax.random.split(key)

        def env_step(carry, _):
            position, key = carry
            noise = jax.random.normal(key, position.shape)  # bug
            action = policy(params, position) + std * noise
            moved = position + 0.2 * action
            return (moved, key), (position, action, -jnp.sum(moved**2, axis=-1))

        start = jax.random.uniform(reset_key, (agents, 2), minval=-1, maxval=1)
        return jax.lax.scan(env_step, (start, action_key), length=horizon)[1]

    def reinforce(state, _):
        key, rollout_key = jax.random.split(state["key"])
        positions, actions, rewards = rollout(state["params"], rollout_key)
        returns = jax.lax.cumsum(rewards, axis=0, reverse=True)
        advantages = returns - returns.mean(axis=1, keepdims=True)

        def surrogate(params):
            log_prob = jax.scipy.stats.norm.logpdf(actions, policy(params, positions), std)
            return -jnp.mean(log_prob.sum(-1) * advantages)

        loss, grads = jax.value_and_grad(surrogate)(state["params"])
        params = jax.tree.map(lambda p, g: p - 0.01 * g, state["params"], grads)
        return {"params": params, "key": key}, {"loss": loss, "return": returns[0].mean()}

    params = {"w1": _matrix(0, 2, 24), "b1": jnp.zeros(24), "w2": _matrix(1, 24, 2)}
    state = {"params": params, "key": jax.random.key(6)}
    return {"step_fn": reinforce, "state": state, "batches": None}


def timestep_and_noise_share_a_key():
    """reused-key: a diffusion loss draws each row's time and its noise from one key."""
    net = eqx.nn.MLP(7, 6, 32, 2, jax.nn.silu, key=jax.random.PRNGKey(0))

    def single_loss(net, x, key):
        t = jax.random.uniform(key, (1,), minval=0.02, maxval=0.98)
        noise = jax.random.normal(key, x.shape)  # bug
        noisy = jnp.cos(t * jnp.pi / 2) * x + jnp.sin(t * jnp.pi / 2) * noise
        return jnp.mean((net(jnp.concatenate([noisy, t])) - noise) ** 2)

    def batch_loss(net, x, key):
        keys = jax.random.split(key, x.shape[0])
        return jax.vmap(functools.partial(single_loss, net))(x, keys).mean()

    optim = optax.adabelief(1e-3)
    return {
        "step_fn": jh.make_step(batch_loss, optim),
        "state": jh.make_state(net, optim),
        "batches": jh.epochs(_normal(7, _ROWS, 6), 16),
        "seed": 7,
    }


def critic_output_not_squeezed():
    """outer-broadcast: the critic's values are a column and the returns are not."""

    class ActorCritic(nn.Module):
        @nn.compact
        def __call__(self, obs):
            h = nn.tanh(nn.Dense(24, kernel_init=nn.initializers.orthogonal(2**0.5))(obs))
            return nn.Dense(3, name="actor")(h), nn.Dense(1, name="critic")(h)

    net = ActorCritic()
    data = _transitions(8)
    rollouts = {
        "obs": data["obs"],
        "action": data["action"],
        "returns": data["reward"],
        "advantage": _normal(20, _ROWS),
        "log_prob": np.full(_ROWS, -np.log(3), np.float32),
    }

    @jax.jit
    def ppo_loss(params, batch):
        logits, value = net.apply(params, batch["obs"])
        log_prob = jnp.take_along_axis(nn.log_softmax(logits), batch["action"][:, None], 1)[:, 0]
        ratio = jnp.exp(log_prob - batch["log_prob"])
        gain = jnp.minimum(ratio * batch["advantage"], ratio.clip(0.8, 1.2) * batch["advantage"])
        value_loss = jnp.square(value - batch["returns"]).mean()  # bug
        return 0.5 * value_loss - gain.mean(), value_loss

    def update(state, batch):
        (loss, value_loss), grads = jax.value_and_grad(ppo_loss, has_aux=True)(state.params, batch)
        return state.apply_gradients(grads=grads), {"loss": loss, "value_loss": value_loss}

    params = net.init(jax.random.key(0), data["obs"][:1])
    state = train_state.TrainState.create(apply_fn=net.apply, params=params, tx=optax.adam(3e-4))
    return {"step_fn": update, "state": state, "batches": jh.epochs(rollouts, 32)}


def sample_weights_are_a_column():
    """outer-broadcast: in a sweep, a column of weights multiplies a vector of losses."""
    x = _normal(9, _ROWS, 10)
    y = (x[:, 0] + x[:, 1] > 1).astype(np.float32)
    table = {"x": x, "y": y, "weight": np.where(y, 3.0, 0.5).astype(np.float32).reshape(-1, 1)}

    def loss_fn(params, batch):
        logits = jnp.tanh(batch["x"] @ params["hidden"]) @ params["out"] + params["bias"]
        losses = optax.sigmoid_binary_cross_entropy(logits, batch["y"])
        return jnp.mean(batch["weight"] * losses)  # bug

    adam = optax.inject_hyperparams(optax.adam)

    def init(seed, rate):
        k1, k2 = jax.random.split(jax.random.key(seed))
        params = {
            "hidden": 0.3 * jax.random.normal(k1, (10, 12)),
            "out": 0.3 * jax.random.normal(k2, (12,)),
            "bias": jnp.zeros(()),
        }
        return jh.make_state(params, adam(rate))

    return {
        "step_fn": jh.make_step(loss_fn, adam(0.0)),
        "state": init,
        "batches": jh.epochs(table, 16),
        "members": jh.grid(seed=range(4), rate=[1e-3, 1e-2]),
    }


def time_major_by_reshape():
    """scrambled-rows: a GRU's inputs are made time-major by a reshape, not a transpose."""

    class Forecaster(nnx.Module):
        def __init__(self, rngs):
            self.gates = nnx.Linear(3 + 12, 24, rngs=rngs)
            self.candidate = nnx.Linear(3 + 12, 12, rngs=rngs)
            self.head = nnx.Linear(12, 1, rngs=rngs)

        def cell(self, h, x):
            reset, keep = jnp.split(nnx.sigmoid(self.gates(jnp.hstack([x, h]))), 2, axis=-1)
            new = jnp.tanh(self.candidate(jnp.hstack([x, reset * h])))
            return keep * h + (1 - keep) * new

        def __call__(self, series):
            rows, length, features = series.shape
            inputs = series.reshape(length, rows, features)  # bug
            h, _ = jax.lax.scan(lambda h, x: (self.cell(h, x), None), jnp.zeros((rows, 12)), inputs)
            return self.head(h).squeeze(-1)

    graphdef, params = nnx.split(Forecaster(nnx.Rngs(0)))
    tx = optax.rmsprop(1e-3)

    def step(state, batch):
        params, opt_state = state
        series, target = batch

        def loss_fn(params):
            return optax.huber_loss(nnx.merge(graphdef, params)(series), target).mean()

        loss, grads = jax.value_and_grad(loss_fn)(params)
        updates, opt_state = tx.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), {"loss": loss}

    series = _normal(10, _ROWS, 10, 3)
    return {
        "step_fn": step,
        "state": (params, tx.init(params)),
        "batches": jh.epochs((series, series[:, -3:, 0].mean(1)), 16),
    }


def heads_merged_without_a_transpose():
    """scrambled-rows: attention's output has the heads first, and is reshaped as if rows were."""

    @jax.checkpoint
    def attention(p, x):
        q, k, v = (jnp.einsum("btd,hdk->hbtk", x, p[name]) for name in "qkv")
        scores = jnp.einsum("hbtk,hbsk->hbts", q, k) * q.shape[-1] ** -0.5
        heads = jnp.einsum("hbts,hbsk->hbtk", jax.nn.softmax(scores), v)
        merged = heads.reshape(x.shape)  # bug
        return x + merged @ p["o"]

    def loss_fn(params, batch):
        x = attention(params["attention"], batch["patches"] @ params["embed"] + params["position"])
        log_probs = jax.nn.log_softmax(x.mean(1) @ params["head"])
        return -jnp.mean(jnp.sum(jax.nn.one_hot(batch["label"], 5) * log_probs, axis=-1))

    def sgd(params, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads), {"loss": loss}

    projections = {name: 0.2 * _normal(i, 2, 24, 12) for i, name in enumerate("qkv")}
    params = {
        "embed": _matrix(3, 4, 24),
        "position": 0.1 * _normal(4, 9, 24),
        "attention": projections | {"o": _matrix(5, 24, 24)},
        "head": _matrix(6, 24, 5),
    }
    patches = _normal(11, _ROWS, 9, 4)
    data = {"patches": patches, "label": _labels(patches, 5)}
    return {"step_fn": sgd, "state": params, "batches": jh.epochs(data, 16)}


def classifier_ends_in_softmax():
    """double-softmax: a conv net returns probabilities to a loss that takes logits."""

    class LeNet(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.avg_pool(nn.relu(nn.Conv(6, (3, 3))(x)), (2, 2), (2, 2))
            x = nn.relu(nn.Dense(20)(x.reshape(len(x), -1)))
            return nn.softmax(nn.Dense(10)(x))  # bug

    model = LeNet()

    def loss_fn(variables, batch):
        targets = optax.smooth_labels(jax.nn.one_hot(batch["label"], 10), 0.1)
        return optax.softmax_cross_entropy(model.apply(variables, batch["image"]), targets).mean()

    images = _normal(12, _ROWS, 4, 4, 1)
    tx = optax.sgd(0.05, momentum=0.9)
    return {
        "step_fn": jh.make_step(loss_fn, tx, micro_batches=2),
        "state": jh.make_state(model.init(jax.random.key(0), images[:1]), tx),
        "batches": jh.epochs({"image": images, "label": _labels(images, 10)}, 32),
    }


def actions_sampled_from_probabilities():
    """double-softmax: a bandit's policy hands its probabilities to jax.random.categorical."""
    policy = eqx.nn.MLP(6, 4, 24, 1, jnp.tanh, key=jax.random.PRNGKey(0))
    params, static = eqx.partition(policy, eqx.is_inexact_array)
    optim = optax.adam(1e-2)

    def loss_fn(params, context, payouts, key):
        probs = jax.nn.softmax(jax.vmap(eqx.combine(params, static))(context))
        arms = jax.random.categorical(key, probs)  # bug
        rows = jnp.arange(len(arms))
        reward = payouts[rows, arms]
        return -jnp.mean(jnp.log(probs[rows, arms]) * (reward - reward.mean())), reward.mean()

    def step(state, batch):
        params, opt_state, key = state
        key, subkey = jax.random.split(key)
        (loss, reward), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, *batch, subkey)
        updates, opt_state = optim.update(grads, opt_state)
        state = eqx.apply_updates(params, updates), opt_state, key
        return state, {"loss": loss, "reward": reward}

    context = _normal(13, _ROWS, 6)
    return {
        "step_fn": step,
        "state": (params, optim.init(params), jax.random.PRNGKey(13)),
        "batches": jh.epochs((context, context @ _matrix(0, 6, 4)), 32),
    }


def only_the_loss_is_averaged():
    """unreduced-gradient: the devices average the loss that they log, and not their gradients."""
    mesh = jh.make_mesh()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(10, 24, rngs=rngs), nnx.gelu, nnx.Linear(24, 3, rngs=rngs))
    graphdef, params = nnx.split(model)
    tx = optax.adamw(1e-3)

    def loss_fn(params, batch):
        logits = nnx.merge(graphdef, params)(batch["x"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=False)
    def per_device(state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(state["params"], batch)
        updates, opt_state = tx.update(grads, state["opt_state"], state["params"])
        state = {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}
        return state, jax.lax.pmean(loss, "data")

    def step(state, batch):
        state, loss = per_device(state, batch)
        return state, {"loss": loss}

    x = _normal(14, _ROWS, 10)
    return {
        "step_fn": step,
        "state": {"params": params, "opt_state": tx.init(params)},
        "batches": jh.epochs({"x": x, "y": _labels(x, 3)}, 32),
        "mesh": mesh,
    }


def gradients_averaged_over_one_axis_of_two():
    """unreduced-gradient: rows are split over two mesh axes, and gradients averaged over one."""
    mesh = jh.make_mesh(replica=2)
    axes = ("data", "replica")

    def reconstruction(params, x):
        code = jnp.tanh(x @ params["encode"] + params["bias"])
        return jnp.mean((code @ params["decode"] - x) ** 2)

    def local_grads(params, x):
        loss, grads = jax.value_and_grad(reconstruction)(params, x)
        grads = jax.lax.pmean(grads, "data")  # bug
        return jax.lax.pmean(loss, axes), grads

    tx = optax.sgd(0.05, momentum=0.9)

    def step(state, x):
        params, opt_state = state
        loss, grads = jax.shard_map(
            local_grads, mesh=mesh, in_specs=(P(), P(axes)), out_specs=P(), check_vma=False
        )(params, x)
        updates, opt_state = tx.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), {"loss": loss}

    params = {"encode": _matrix(0, 20, 6), "bias": jnp.zeros(6), "decode": _matrix(1, 6, 20)}
    return {
        "step_fn": step,
        "state": (params, tx.init(params)),
        "batches": jh.epochs(_normal(15, _ROWS, 20), 32),
        "mesh": mesh,
        "batch_sharding": P(axes),
    }


def special_tokens_beyond_the_table():
    """index-out-of-range: two added tokens have no row in an RNN's embedding table."""
    letters, width = 26, 20
    start, separator = letters, letters + 1
    text = _integers(16, letters, _ROWS, 9)
    text[:, 0], text[:, 4] = start, separator

    def loss_fn(params, batch):
        def cell(h, ids):
            x = params["embedding"][ids]  # bug
            return jnp.tanh(x + h @ params["recurrent"]), None

        h, _ = jax.lax.scan(cell, jnp.zeros((len(batch["text"]), width)), batch["text"].T)
        return optax.sigmoid_binary_cross_entropy(h @ params["readout"], batch["match"]).mean()

    opt = optax.adagrad(0.05)

    def step(state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(state["params"], batch)
        updates, opt_state = opt.update(grads, state["opt"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "opt": opt_state}, {"loss": loss}

    params = {
        "embedding": _matrix(0, letters, width),
        "recurrent": _matrix(1, width, width),
        "readout": 0.2 * _normal(2, width),
    }
    data = {"text": text, "match": (text[:, 3] % 2 == text[:, 8] % 2).astype(np.float32)}
    return {
        "step_fn": step,
        "state": {"params": params, "opt": opt.init(params)},
        "batches": jh.epochs(data, 32),
    }


def ratings_counted_from_one():
    """index-out-of-range: ratings of 1 to 5 are one-hot encoded as five classes."""

    class Recommender(eqx.Module):
        users: eqx.nn.Embedding
        items: eqx.nn.Embedding
        head: eqx.nn.Linear

        def __init__(self, key):
            k1, k2, k3 = jax.random.split(key, 3)
            self.users = eqx.nn.Embedding(20, 8, key=k1)
            self.items = eqx.nn.Embedding(30, 8, key=k2)
            self.head = eqx.nn.Linear(8, 5, key=k3)

        def __call__(self, user, item):
            return self.head(self.users(user) * self.items(item))

    def loss_fn(model, batch):
        logits = jax.vmap(model)(batch["user"], batch["item"])
        targets = jax.nn.one_hot(batch["stars"], 5)  # bug
        return optax.softmax_cross_entropy(logits, targets).mean()

    user, item = _integers(17, 20, _ROWS), _integers(18, 30, _ROWS)
    optim = optax.adam(1e-2)
    return {
        "step_fn": jh.make_step(loss_fn, optim),
        "state": jh.make_state(Recommender(jax.random.key(0)), optim),
        "batches": jh.epochs({"user": user, "item": item, "stars": 1 + (user + item) % 5}, 32),
    }


def pixels_centred_before_the_cast():
    """integer-wrap: 128 is subtracted from images that are still uint8."""

    class ConvNet(nnx.Module):
        def __init__(self, rngs):
            self.conv = nnx.Conv(3, 12, (3, 3), use_bias=False, rngs=rngs)
            self.norm = nnx.BatchNorm(12, rngs=rngs)
            self.head = nnx.Linear(12, 4, rngs=rngs)

        def __call__(self, images):
            x = (images - 128) / 128.0  # bug
            return self.head(nnx.relu(self.norm(self.conv(x))).mean(axis=(1, 2)))

    def loss_fn(model, batch):
        logits = model(batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    images = _integers(19, 256, _ROWS, 6, 6, 3, dtype=np.uint8)
    tx = optax.sgd(0.05, momentum=0.9, nesterov=True)
    return {
        "step_fn": jh.make_step(loss_fn, tx),
        "state": jh.make_state(ConvNet(nnx.Rngs(0)), tx),
        "batches": jh.epochs({"image": images, "label": _labels(images, 4)}, 16),
    }


def stereo_mixed_down_in_int16():
    """integer-wrap: the two channels of 16-bit audio are added before they become floats."""

    class Spotter(eqx.Module):
        conv: eqx.nn.Conv1d
        head: eqx.nn.Linear

        def __call__(self, pcm):
            mono = (pcm[:, 0] + pcm[:, 1]) / 2  # bug
            features = jax.nn.gelu(self.conv(mono[None] / 32768))
            return self.head(features.max(axis=-1))

    @eqx.filter_value_and_grad
    def compute_loss(model, pcm, pitch):
        return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(pcm), pitch).mean()

    optim = optax.adam(3e-3)

    @eqx.filter_jit
    def step(state, batch):
        model, opt_state = state
        loss, grads = compute_loss(model, *batch)
        updates, opt_state = optim.update(grads, opt_state)
        return (eqx.apply_updates(model, updates), opt_state), {"loss": loss}

    pitch = _integers(21, 3, _ROWS)
    tone = np.sin(0.4 * (1 + pitch[:, None]) * np.arange(30) + _normal(22, _ROWS, 1))
    pcm = (tone[..., None] * [24000, 20000] + 500 * _normal(23, _ROWS, 30, 2)).astype(np.int16)
    k1, k2 = jax.random.split(jax.random.PRNGKey(0))
    model = Spotter(eqx.nn.Conv1d(1, 10, 5, stride=2, key=k1), eqx.nn.Linear(10, 3, key=k2))
    batches = [(pcm[i : i + 16], pitch[i : i + 16]) for i in range(0, _ROWS, 16)]
    return {"step_fn": step, "state": (model, optim.init(model)), "batches": batches}


def norm_scale_stored_in_bfloat16():
    """lost-update: a norm's scale is kept in bfloat16, where Adam's steps cannot move a 1."""

    class GatedLM(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(28, 16)(tokens)
            h = nn.RMSNorm(param_dtype=jnp.bfloat16)(x)
            h = nn.silu(nn.Dense(32, use_bias=False)(h)) * nn.Dense(32, use_bias=False)(h)
            return nn.Dense(28)(x + nn.Dense(16, use_bias=False)(h))

    def train_step(state, tokens):
        def loss_fn(params):
            logits = state.apply_fn(params, tokens[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        return state.apply_gradients(grads=grads), {"loss": loss}

    tokens = (_integers(24, 28, _ROWS, 1) + np.arange(7, dtype=np.int32)) % 28
    model = GatedLM()
    state = train_state.TrainState.create(
        apply_fn=model.apply, params=model.init(jax.random.key(0), tokens[:1]), tx=optax.adam(3e-4)
    )
    return {"step_fn": train_step, "state": state, "batches": jh.epochs(tokens, 16)}


def target_network_kept_in_bfloat16():
    """lost-update: a DQN's target network is bfloat16, and its Polyak steps round away."""
    rngs = nnx.Rngs(0)
    q_net = nnx.Sequential(nnx.Linear(4, 24, rngs=rngs), nnx.relu, nnx.Linear(24, 3, rngs=rngs))
    graphdef, online = nnx.split(q_net)
    tx, tau = optax.adam(1e-3), 1e-3

    def td_loss(online, target, batch):
        best_next = nnx.merge(graphdef, target)(batch["next_obs"]).max(axis=-1)
        wanted = batch["reward"] + 0.99 * (1 - batch["done"]) * best_next
        q = nnx.merge(graphdef, online)(batch["obs"])
        return optax.huber_loss(q[jnp.arange(len(q)), batch["action"]], wanted).mean()

    def learn(agent, batch):
        loss, grads = jax.value_and_grad(td_loss)(agent["online"], agent["target"], batch)
        updates, opt_state = tx.update(grads, agent["opt_state"])
        online = optax.apply_updates(agent["online"], updates)
        target = jax.tree.map(
            lambda old, new: (old + tau * (new - old)).astype(old.dtype), agent["target"], online
        )
        return {"online": online, "target": target, "opt_state": opt_state}, {"loss": loss}

    target = jax.tree.map(lambda p: p.astype(jnp.bfloat16), online)
    return {
        "step_fn": learn,
        "state": {"online": online, "target": target, "opt_state": tx.init(online)},
        "batches": jh.epochs(_transitions(25), 32),
    }


def prior_bias_given_to_every_layer():
    """dead-units: the negative bias meant for a rare class's logit also fills the hidden layers."""
    model = eqx.nn.MLP(10, "scalar", 32, 2, key=jax.random.key(0))
    prior = float(np.log(0.05 / 0.95))
    model = eqx.tree_at(
        lambda m: [layer.bias for layer in m.layers],
        model,
        replace_fn=lambda bias: jnp.full_like(bias, prior),
    )

    def loss_fn(model, batch):
        return optax.sigmoid_focal_loss(jax.vmap(model)(batch["x"]), batch["fraud"]).mean()

    x = _normal(30, _ROWS, 10)
    optim = optax.adam(1e-3)
    return {
        "step_fn": jh.make_step(loss_fn, optim),
        "state": jh.make_state(model, optim),
        "batches": jh.epochs({"x": x, "fraud": (x[:, 0] > 1.6).astype(np.float32)}, 32),
    }


def positive_kernels_on_decibels():
    """dead-units: kernels drawn from [0, 0.05) meet spectrograms whose values are all negative."""

    class Tagger(nn.Module):
        @nn.compact
        def __call__(self, decibels):
            x = nn.Conv(24, (3,), kernel_init=nn.initializers.uniform(0.05))(decibels)
            return nn.Dense(4)(nn.relu(x).mean(axis=1))

    model, tx = Tagger(), optax.adam(1e-3)

    def step(state, batch):
        def loss_fn(params):
            logits = model.apply({"params": params}, batch["mel"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["tag"]).mean()

        params, opt_state = state
        loss, grads = jax.value_and_grad(loss_fn)(params)
        updates, opt_state = tx.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), {"loss": loss}

    mel = np.clip(-40 + 12 * _normal(31, _ROWS, 10, 8), -80, 0)
    params = model.init(jax.random.PRNGKey(0), mel[:1])["params"]
    return {
        "step_fn": step,
        "state": (params, tx.init(params)),
        "batches": jh.epochs({"mel": mel, "tag": _labels(mel, 4)}, 16),
    }
