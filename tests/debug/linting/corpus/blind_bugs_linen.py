"""Training jobs in Flax Linen, each with one silent bug. A case returns the keywords of `train`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training import train_state

import jaxhooks as jh


class _MLP(nn.Module):
    outputs: int
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.gelu(nn.Dense(24)(x))
        x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return nn.Dense(self.outputs)(x)


def _classes(seed, classes=4):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(256, 10)).astype(np.float32)
    return {"x": x, "label": x[:, :classes].argmax(axis=1).astype(np.int32)}


def _cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def folded_key_is_not_the_one_used():
    """constant-key: the step is folded into a key, but dropout gets the key from before."""
    data, model = _classes(0), _MLP(4, dropout=0.2)
    params_key, dropout_key = jax.random.split(jax.random.PRNGKey(0))

    @jax.jit
    def train_step(state, batch):
        rngs = {"dropout": dropout_key}
        step_rngs = {name: jax.random.fold_in(k, state.step) for name, k in rngs.items()}

        def loss_fn(params, step_rngs):
            logits = state.apply_fn({"params": params}, batch["x"], train=True, rngs=rngs)  # bug
            return _cross_entropy(logits, batch["label"])

        loss, grads = jax.value_and_grad(loss_fn)(state.params, step_rngs)
        return state.apply_gradients(grads=grads), {"loss": loss}

    params = model.init(params_key, data["x"][:1])["params"]
    state = train_state.TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-3))
    return {"step_fn": train_step, "state": state, "batches": jh.epochs(data, 32)}


def replace_omits_the_optimizer_state():
    """unchanged-state: Adam's new moments are computed and left out of `replace`."""
    data, model = _classes(1), _MLP(4)

    def train_step(state, batch):
        def loss_fn(params):
            return _cross_entropy(state.apply_fn({"params": params}, batch["x"]), batch["label"])

        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        updates, _opt_state = state.tx.update(grads, state.opt_state, state.params)
        params = optax.apply_updates(state.params, updates)
        state = state.replace(step=state.step + 1, params=params)  # bug
        return state, {"loss": loss, "update_norm": optax.tree.norm(updates)}

    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    params = model.init(jax.random.key(1), data["x"][:1])["params"]
    state = train_state.TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    return {"step_fn": train_step, "state": state, "batches": jh.epochs(data, 16)}


def decoder_reads_the_outer_params():
    """no-gradient: the decoder is applied with the state's parameters, not the argument's."""
    x = _classes(2)["x"]
    encoder, decoder = _MLP(3), _MLP(10)

    def train_step(state, batch):
        def loss_fn(params):
            code = encoder.apply({"params": params["encoder"]}, batch)
            output = decoder.apply({"params": state.params["decoder"]}, code)  # bug
            return optax.squared_error(output, batch).mean()

        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        return state.apply_gradients(grads=grads), {"loss": loss}

    k1, k2 = jax.random.split(jax.random.key(2))
    params = {
        "encoder": encoder.init(k1, x[:1])["params"],
        "decoder": decoder.init(k2, jnp.zeros((1, 3)))["params"],
    }
    state = train_state.TrainState.create(apply_fn=None, params=params, tx=optax.adam(1e-3))
    return {"step_fn": train_step, "state": state, "batches": jh.epochs(x, 32)}


def example_weights_are_a_column():
    """outer-broadcast: a column of example weights multiplies a vector of losses."""
    data, model = _classes(3), _MLP(4)
    data["weight"] = np.where(data["label"] == 0, 3.0, 1.0).astype(np.float32)[:, None]

    def loss_fn(variables, batch):
        logits = model.apply(variables, batch["x"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        loss = jnp.sum(losses * batch["weight"]) / jnp.sum(batch["weight"])  # bug
        return loss, {"accuracy": jnp.mean(logits.argmax(-1) == batch["label"])}

    tx = optax.adam(1e-3)
    return {
        "step_fn": jh.make_step(loss_fn, tx),
        "state": jh.make_state(model.init(jax.random.key(3), data["x"][:1]), tx),
        "batches": jh.epochs(data, 16),
    }


def classifier_ends_in_softmax():
    """double-softmax: the network ends in a softmax, and the loss takes logits."""

    class ConvNet(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.relu(nn.Conv(6, (3, 3))(x))
            x = nn.avg_pool(x, (2, 2), strides=(2, 2))
            x = nn.Dense(5)(x.reshape((x.shape[0], -1)))
            return nn.softmax(x)  # bug

    rng = np.random.default_rng(4)
    data = {
        "image": rng.random((128, 4, 4, 1), dtype=np.float32),
        "label": rng.integers(0, 5, 128, dtype=np.int32),
    }
    model = ConvNet()

    def loss_fn(variables, batch):
        targets = optax.smooth_labels(jax.nn.one_hot(batch["label"], 5), 0.1)
        return optax.softmax_cross_entropy(model.apply(variables, batch["image"]), targets).mean()

    tx = optax.sgd(0.05, momentum=0.9)
    return {
        "step_fn": jh.make_step(loss_fn, tx, micro_batches=2),
        "state": jh.make_state(model.init(jax.random.PRNGKey(4), data["image"][:1]), tx),
        "batches": jh.epochs(data, 16),
    }


def audio_squared_in_int16():
    """integer-wrap: int16 samples are squared for their energy before they become floats."""

    class VoiceDetector(nn.Module):
        @nn.compact
        def __call__(self, pcm):
            windows = pcm.reshape(pcm.shape[0], 8, 4)
            energy = jnp.mean(windows * windows, axis=-1) / 2**24  # bug
            return nn.Dense(1)(nn.tanh(nn.Dense(12)(energy))).squeeze(-1)

    rng = np.random.default_rng(5)
    voiced = rng.random(128) < 0.5
    pcm = rng.normal(size=(128, 32)) * np.where(voiced, 4000, 300)[:, None]
    data = {"pcm": pcm.astype(np.int16), "voiced": voiced.astype(np.float32)}
    model = VoiceDetector()

    def loss_fn(variables, batch):
        logits = model.apply(variables, batch["pcm"])
        return optax.sigmoid_binary_cross_entropy(logits, batch["voiced"]).mean()

    tx = optax.adam(1e-2)
    return {
        "step_fn": jh.make_step(loss_fn, tx),
        "state": jh.make_state(model.init(jax.random.key(5), data["pcm"][:1]), tx),
        "batches": jh.epochs(data, 16),
    }


def teacher_averaged_in_bfloat16():
    """lost-update: a mean teacher is kept in bfloat16, where a step of 0.1% rounds to nothing."""

    class State(train_state.TrainState):
        teacher: dict

    data, model = _classes(6), _MLP(4)

    def train_step(state, batch, key):
        targets = nn.softmax(model.apply({"params": state.teacher}, batch["x"]))
        noisy = batch["x"] + 0.1 * jax.random.normal(key, batch["x"].shape)

        def loss_fn(params):
            logits = model.apply({"params": params}, noisy)
            consistency = jnp.mean((nn.softmax(logits) - targets) ** 2)
            return _cross_entropy(logits, batch["label"]) + consistency

        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        state = state.apply_gradients(grads=grads)

        def average(old, new):
            return (old + 0.001 * (new - old)).astype(old.dtype)  # bug

        teacher = jax.tree.map(average, state.teacher, state.params)
        return state.replace(teacher=teacher), {"loss": loss}

    params = model.init(jax.random.key(6), data["x"][:1])["params"]
    teacher = jax.tree.map(lambda p: p.astype(jnp.bfloat16), params)
    state = State.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-3), teacher=teacher)
    return {"step_fn": train_step, "state": state, "batches": jh.epochs(data, 32), "seed": 6}


def prior_bias_on_a_hidden_layer():
    """dead-units: the negative bias meant for a rare class's logit also starts a ReLU layer."""
    prior = nn.initializers.constant(-np.log(99.0))

    class Detector(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.relu(nn.Dense(24, name="trunk")(x))
            x = nn.relu(nn.Dense(32, bias_init=prior, name="head")(x))  # bug
            return nn.Dense(1, bias_init=prior, name="logit")(x)[:, 0]

    x = _classes(7)["x"]
    data = {"x": x, "fraud": (x[:, 0] > 1.5).astype(np.float32)}
    model = Detector()

    def loss_fn(variables, batch):
        return optax.sigmoid_focal_loss(model.apply(variables, batch["x"]), batch["fraud"]).mean()

    tx = optax.adam(1e-3)
    return {
        "step_fn": jh.make_step(loss_fn, tx),
        "state": jh.make_state(model.init(jax.random.key(7), x[:1]), tx),
        "batches": jh.epochs(data, 32),
    }
