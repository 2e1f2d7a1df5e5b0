"""Correct training jobs in Equinox that resemble common bugs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from jax import lax

import jaxhooks as jh


def _normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def _classes(rng, classes):
    x = _normal(rng, 256, 8)
    return {"x": x, "y": (x @ _normal(rng, 8, classes)).argmax(-1).astype(np.int32)}


def _arrays(model):
    return eqx.filter(model, eqx.is_inexact_array)


def triplet_embedding():
    """A batch-hard triplet loss over the matrix of distances between a batch's rows."""

    def loss_fn(model, batch):
        z = jax.vmap(model)(batch["x"])
        z /= jnp.sqrt(jnp.sum(z**2, axis=1, keepdims=True) + 1e-8)
        norms = jnp.sum(z**2, axis=1)
        distances = norms[:, None] + norms - 2 * z @ z.T
        same = batch["y"][:, None] == batch["y"]
        farthest = jnp.where(same, distances, 0).max(1)
        nearest = jnp.where(same, 4.0, distances).min(1)
        return jax.nn.relu(farthest - nearest + 0.2).mean()

    optimizer = optax.adam(3e-3)
    return {
        "step_fn": jh.make_step(loss_fn, optimizer),
        "state": jh.make_state(eqx.nn.MLP(8, 16, 16, 1, key=jr.key(0)), optimizer),
        "batches": jh.epochs(_classes(np.random.default_rng(0), 4), 16),
    }


def readout_of_an_echo_state_network():
    """A fixed random reservoir, partitioned from the readout that is trained."""
    rng = np.random.default_rng(1)

    class Network(eqx.Module):
        inputs: jax.Array
        reservoir: jax.Array
        readout: eqx.nn.Linear

        def __call__(self, series):
            def cell(h, x):
                return 0.5 * h + 0.5 * jnp.tanh(self.inputs * x + self.reservoir @ h), None

            return self.readout(lax.scan(cell, jnp.zeros(16), series)[0])

    model = Network(
        jnp.asarray(_normal(rng, 16)),
        jnp.asarray(0.9 * np.linalg.qr(_normal(rng, 16, 16))[0]),
        eqx.nn.Linear(16, "scalar", key=jr.key(1)),
    )
    trained = eqx.tree_at(lambda m: m.readout, jax.tree.map(lambda _: False, model), True)
    optimizer = optax.adamw(1e-2)

    @eqx.filter_jit
    def step(state, series):
        model, opt_state = state
        params, fixed = eqx.partition(model, trained)

        def loss_fn(params):
            predicted = jax.vmap(eqx.combine(params, fixed))(series[:, :-1])
            return jnp.mean((predicted - series[:, -1]) ** 2)

        loss, grads = eqx.filter_value_and_grad(loss_fn)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (eqx.apply_updates(model, updates), opt_state), {"loss": loss}

    series = np.sin(3 * _normal(rng, 256, 1) + 0.4 * np.arange(17, dtype=np.float32))
    state = (model, optimizer.init(eqx.filter(model, trained)))
    return {"step_fn": step, "state": state, "batches": jh.epochs(series, 16)}


def mixup_classifier_with_batch_norm():
    """Mixup that permutes inputs and labels with one key, through batch norm and dropout."""

    class Net(eqx.Module):
        hidden: eqx.nn.Linear
        norm: eqx.nn.BatchNorm
        dropout: eqx.nn.Dropout
        out: eqx.nn.Linear

        def __init__(self, key):
            hidden_key, out_key = jr.split(key)
            self.hidden = eqx.nn.Linear(8, 16, use_bias=False, key=hidden_key)
            self.norm = eqx.nn.BatchNorm(16, axis_name="rows", mode="batch")
            self.dropout = eqx.nn.Dropout(0.1)
            self.out = eqx.nn.Linear(16, 4, key=out_key)

        def __call__(self, x, stats, key):
            x, stats = self.norm(self.hidden(x), stats)
            return self.out(self.dropout(jax.nn.relu(x), key=key)), stats

    model, stats = eqx.nn.make_with_state(Net)(jr.PRNGKey(2))
    params, static = eqx.partition(model, eqx.is_inexact_array)
    optimizer = optax.sgd(0.05, momentum=0.9, nesterov=True)

    def step(state, batch):
        params, stats, opt_state, key = state
        key, order_key, share_key, dropout_key = jr.split(key, 4)
        share = jr.uniform(share_key)
        x, y = (
            share * a + (1 - share) * jr.permutation(order_key, a)
            for a in (batch["x"], jax.nn.one_hot(batch["y"], 4))
        )

        def loss_fn(params):
            model = eqx.combine(params, static)
            apply = jax.vmap(model, (0, None, 0), (0, None), axis_name="rows")
            logits, new_stats = apply(x, stats, jr.split(dropout_key, len(x)))
            return optax.softmax_cross_entropy(logits, y).mean(), new_stats

        (loss, new_stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(params)
        updates, opt_state = optimizer.update(grads, opt_state)
        return (eqx.apply_updates(params, updates), new_stats, opt_state, key), {"loss": loss}

    state = (params, stats, optimizer.init(params), jr.PRNGKey(3))
    batches = jh.epochs(_classes(np.random.default_rng(2), 4), 16)
    return {"step_fn": step, "state": state, "batches": batches}


def offline_actor_with_twin_critics():
    """TD3 with behaviour cloning: twin critics, slow targets, and an actor on alternate steps."""
    rng = np.random.default_rng(3)
    keys = jr.split(jr.key(3), 3)
    nets = {
        "actor": eqx.nn.MLP(4, 2, 16, 1, final_activation=jnp.tanh, key=keys[0]),
        "critics": [eqx.nn.MLP(6, 1, 16, 1, key=key) for key in keys[1:]],
    }
    params, static = eqx.partition(nets, eqx.is_array)
    optimizer = optax.adam(3e-4)

    def act(actor, observation):
        return jax.vmap(eqx.combine(actor, static["actor"]))(observation)

    def q_values(critics, observation, action):
        x = jnp.concatenate([observation, action], axis=1)
        return jnp.hstack([jax.vmap(q)(x) for q in eqx.combine(critics, static["critics"])])

    def step(state, batch, key):
        online, target, opt = state["online"], state["target"], state["opt"]
        noise = jnp.clip(0.2 * jr.normal(key, batch["action"].shape), -0.5, 0.5)
        action = jnp.clip(act(target["actor"], batch["next"]) + noise, -1, 1)
        future = q_values(target["critics"], batch["next"], action).min(1)
        backup = batch["reward"] + 0.99 * (1 - batch["done"]) * future

        def critic_loss(critics):
            q = q_values(critics, batch["observation"], batch["action"])
            return jnp.mean((q - backup[:, None]) ** 2)

        loss, grads = jax.value_and_grad(critic_loss)(online["critics"])
        updates, critics_opt = optimizer.update(grads, opt["critics"])
        critics = eqx.apply_updates(online["critics"], updates)

        def actor_loss(actor):
            action = act(actor, batch["observation"])
            q = q_values(critics, batch["observation"], action)[:, 0]
            weight = 2.5 / lax.stop_gradient(jnp.abs(q).mean())
            return jnp.mean((action - batch["action"]) ** 2) - weight * q.mean()

        def improve():
            updates, actor_opt = optimizer.update(
                jax.grad(actor_loss)(online["actor"]), opt["actor"]
            )
            actor = eqx.apply_updates(online["actor"], updates)
            moved = optax.incremental_update({"actor": actor, "critics": critics}, target, 0.005)
            return actor, actor_opt, moved

        actor, actor_opt, new_target = lax.cond(
            state["count"] % 2 == 1, improve, lambda: (online["actor"], opt["actor"], target)
        )
        return {
            "online": {"actor": actor, "critics": critics},
            "target": new_target,
            "opt": {"actor": actor_opt, "critics": critics_opt},
            "count": state["count"] + 1,
        }, {"loss": loss}

    observation, action = _normal(rng, 256, 4), np.tanh(_normal(rng, 256, 2))
    data = {
        "observation": observation,
        "action": action,
        "reward": -((action - np.tanh(observation[:, :2])) ** 2).sum(1),
        "next": 0.9 * observation + 0.1 * np.tile(action, 2),
        "done": (rng.random(256) < 0.05).astype(np.uint8),
    }
    opt = {name: optimizer.init(net) for name, net in params.items()}
    state = {"online": params, "target": params, "opt": opt, "count": 0}
    return {"step_fn": step, "state": state, "batches": jh.epochs(data, 16), "seed": 3}


def cox_survival_model():
    """The Cox partial likelihood, which sums over each row's set of rows still at risk."""
    rng = np.random.default_rng(4)

    def loss_fn(model, batch):
        risk = jax.vmap(model)(batch["x"])
        at_risk = batch["time"] >= batch["time"][:, None]
        relative = jnp.exp(risk.ravel() - risk)
        losses = jnp.log(jnp.sum(at_risk * relative, axis=1))
        return jnp.sum(losses * batch["event"]) / jnp.maximum(batch["event"].sum(), 1)

    x = _normal(rng, 256, 8)
    death, censoring = rng.exponential(np.exp(-x[:, 0])), rng.exponential(3.0, 256)
    time = np.minimum(death, censoring).astype(np.float32)
    model = eqx.nn.MLP(8, 1, 16, 1, use_final_bias=False, key=jr.key(4))
    optimizer = optax.adam(3e-3)
    return {
        "step_fn": jh.make_step(loss_fn, optimizer),
        "state": jh.make_state(model, optimizer),
        "batches": jh.epochs({"x": x, "time": time, "event": death <= censoring}, 32),
    }


def categorical_autoencoder():
    """A VAE with hard Gumbel-softmax samples, drawn from normalised log-probabilities."""
    groups, classes = 4, 4

    def loss_fn(model, x, key):
        def one(x, key):
            log_probs = jax.nn.log_softmax(model["encoder"](x).reshape(groups, classes))
            soft = jax.nn.softmax((log_probs + jr.gumbel(key, log_probs.shape)) / 0.7)
            hard = jax.nn.one_hot(soft.argmax(-1), classes)
            logits = model["decoder"]((soft + lax.stop_gradient(hard - soft)).ravel())
            divergence = jnp.sum(jnp.exp(log_probs) * (log_probs + jnp.log(classes)))
            return optax.sigmoid_binary_cross_entropy(logits, x).sum() + divergence

        return jax.vmap(one)(x, jr.split(key, len(x))).mean()

    encoder_key, decoder_key = jr.split(jr.key(5))
    model = {
        "encoder": eqx.nn.MLP(8, groups * classes, 16, 1, key=encoder_key),
        "decoder": eqx.nn.MLP(groups * classes, 8, 16, 1, key=decoder_key),
    }
    optimizer = optax.adam(3e-3)
    x = (_normal(np.random.default_rng(5), 256, 8).cumsum(1) > 0).astype(np.float32)
    return {
        "step_fn": jh.make_step(loss_fn, optimizer),
        "state": jh.make_state(model, optimizer),
        "batches": jh.epochs(x, 16),
        "seed": 5,
    }


def poisson_solver_on_random_features():
    """A physics-informed net with no batches, whose Fourier features come from a stored key."""

    class Field(eqx.Module):
        basis_key: jax.Array
        mlp: eqx.nn.MLP

        def __call__(self, x):
            # The basis is part of the function, so it is regenerated unchanged at every call.
            angles = 2 * jr.normal(self.basis_key, (4,)) * x
            return self.mlp(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)]))

    optimizer = optax.adam(3e-3)

    @eqx.filter_value_and_grad
    def loss_and_grad(field, points):
        curvature = jax.vmap(jax.grad(jax.grad(lambda x: field(x))))(points)
        residual = curvature + jnp.pi**2 * jnp.sin(jnp.pi * points)
        return jnp.mean(residual**2) + 10 * (field(0.0) ** 2 + field(1.0) ** 2)

    def step(state, batch):
        field, opt_state, key = state
        key, subkey = jr.split(key)
        loss, grads = loss_and_grad(field, jr.uniform(subkey, (32,)))
        updates, opt_state = optimizer.update(grads, opt_state)
        return (eqx.apply_updates(field, updates), opt_state, key), {"loss": loss}

    basis_key, mlp_key, key = jr.split(jr.key(6), 3)
    field = Field(basis_key, eqx.nn.MLP(8, "scalar", 16, 1, jnp.tanh, key=mlp_key))
    return {"step_fn": step, "state": (field, optimizer.init(_arrays(field)), key), "batches": None}
