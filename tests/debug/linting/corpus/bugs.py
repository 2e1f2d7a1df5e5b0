"""Two planted bugs of each kind, in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import random

import jaxhooks as jh
from tests.debug.linting.corpus.plain import CLASSES, ROWS, WIDTH, batches, sgd, weights

_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def rounded_code():
    """no-gradient: a bottleneck is rounded with no straight-through estimator."""

    def loss_fn(p, batch):
        code = jnp.round(batch["x"] @ p["encoder"])  # bug
        return jnp.mean((code @ p["decoder"] - batch["x"]) ** 2)

    return sgd(loss_fn, weights(encoder=(WIDTH, 3), decoder=(3, WIDTH)))


def result_of_a_layer_dropped():
    """no-gradient: the second layer gets the input, and not the first one's result."""

    def loss_fn(p, batch):
        _hidden = jnp.tanh(batch["x"] @ p["first"])  # bug
        return jnp.mean((batch["x"] @ p["second"] - batch["y"]) ** 2)

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))
    state = jh.make_state(weights(first=(WIDTH, WIDTH), second=(WIDTH,)), optimizer)
    step = jh.make_step(loss_fn, optimizer, micro_batches=2)
    return {"step_fn": step, "state": state, "batches": batches()}


def old_key_returned():
    """unchanged-state: the key is split, and the old one goes back into the state."""

    def step(state, batch):
        _, subkey = random.split(state["key"])  # bug
        x = batch["x"] + random.normal(subkey, batch["x"].shape)
        loss, grad = jax.value_and_grad(lambda w: jnp.mean((x @ w - batch["y"]) ** 2))(state["w"])
        return {**state, "w": state["w"] - 0.1 * grad}, {"loss": loss}

    state = {**weights(w=(WIDTH,)), "key": random.PRNGKey(0)}
    return {"step_fn": step, "state": state, "batches": batches()}


def old_velocity_returned():
    """unchanged-state: momentum by hand, whose new velocity is not kept."""

    def step(state, batch):
        grad = jax.grad(lambda w: jnp.mean((batch["x"] @ w - batch["y"]) ** 2))(state["w"])
        velocity = 0.9 * state["velocity"] + grad  # bug
        return {**state, "w": state["w"] - 0.1 * velocity}, {"loss": grad @ grad}

    state = {**weights(w=(WIDTH,)), "velocity": np.zeros(WIDTH, np.float32)}
    return {"step_fn": step, "state": state, "batches": batches()}


def key_made_in_the_loss():
    """constant-key: a mask comes from a key that the loss makes for itself."""

    def loss_fn(p, batch):
        key = random.key(0)  # bug
        x = jnp.where(random.bernoulli(key, 0.8, batch["x"].shape), batch["x"], 0)
        return jnp.mean((x @ p["w"] - batch["y"]) ** 2)

    return sgd(loss_fn, weights(w=(WIDTH,)))


def generator_with_one_set_of_inputs():
    """constant-key: a generator's inputs come from a key among the constants."""

    def loss_fn(p, batch, noise_key):
        fake = random.normal(noise_key, (ROWS, 3)) @ p["w"]  # bug
        moments = jnp.mean(fake**2, 0) - jnp.mean(batch["x"] ** 2, 0)
        return jnp.sum(moments**2)

    return sgd(loss_fn, weights(w=(3, WIDTH)), constants={"noise_key": random.key(1)})


def time_and_noise_from_one_key():
    """reused-key: a diffusion step draws its times and its noise from one key."""

    def loss_fn(p, batch, key):
        time = random.uniform(key, (ROWS, 1))
        noise = random.normal(key, (ROWS, WIDTH))  # bug
        return jnp.mean((((1 - time) * batch["x"] + time * noise) @ p["w"] - noise) ** 2)

    return sgd(loss_fn, weights(w=(WIDTH, WIDTH)), seed=0)


def two_views_from_one_key():
    """reused-key: both views of a contrastive loss get the same noise."""

    def view(key, x):
        return x + random.normal(key, x.shape)

    def loss_fn(p, batch, key):
        first = view(key, batch["x"]) @ p["w"]
        second = view(key, batch["x"]) @ p["w"]  # bug
        return _cross_entropy(first @ second.T, jnp.arange(ROWS)).mean()

    return sgd(loss_fn, weights(w=(WIDTH, 3)), seed=0)


def one_shock_for_all_times():
    """reused-key: a simulated path gets the same noise at each turn of its scan."""

    def loss_fn(p, batch, key):
        def move(x, _):
            return jnp.tanh(x @ p["w"]) + random.normal(key, x.shape), None  # bug

        return jnp.mean(jax.lax.scan(move, batch["x"], length=3)[0] ** 2)

    return sgd(loss_fn, weights(w=(WIDTH, WIDTH)), seed=0)


def column_of_predictions():
    """outer-broadcast: the predictions are a column, within a remat."""

    @jax.checkpoint
    def loss_fn(p, batch):
        return optax.huber_loss(batch["x"] @ p["w"], batch["y"]).mean()  # bug

    return sgd(loss_fn, weights(w=(WIDTH, 1)))


def advantages_against_a_column():
    """outer-broadcast: the chosen log-probabilities keep their last axis."""

    def loss_fn(p, batch):
        log_probs = jax.nn.log_softmax(batch["x"] @ p["w"])
        chosen = jnp.take_along_axis(log_probs, batch["label"][:, None], axis=1)
        return -jnp.mean(chosen * batch["y"])  # bug

    return sgd(loss_fn, weights(w=(WIDTH, CLASSES)))


def reshaped_to_time_major():
    """scrambled-rows: a reshape stands for a transpose."""

    def loss_fn(p, batch):
        by_time = batch["x"].reshape(WIDTH, ROWS, 1)  # bug
        last, _ = jax.lax.scan(
            lambda h, x: (jnp.tanh(h @ p["w"] + x), None), jnp.zeros((ROWS, 3)), by_time
        )
        return jnp.mean((last.sum(1) - batch["y"]) ** 2)

    return sgd(loss_fn, weights(w=(3, 3)))


def flattened_in_two_orders():
    """scrambled-rows: time-major logits and row-major labels are flattened alike."""

    def loss_fn(p, batch):
        logits = p["table"][batch["ids"].T]
        flat = logits.reshape(-1, CLASSES)  # bug
        return _cross_entropy(flat, batch["ids"].reshape(-1)).mean()

    data = batches(ids=lambda rng: rng.integers(CLASSES, size=(ROWS, 5)))
    return sgd(loss_fn, weights(table=(CLASSES, CLASSES)), data)


def softmax_before_the_loss():
    """double-softmax: the model ends in a softmax, and the loss takes logits."""

    def loss_fn(p, batch):
        output = jax.nn.softmax(batch["x"] @ p["w"])  # bug
        return _cross_entropy(output, batch["label"]).mean()

    return sgd(loss_fn, weights(w=(WIDTH, CLASSES)))


def sigmoid_before_the_loss():
    """double-softmax: the model ends in a sigmoid, and the binary loss takes logits."""

    def loss_fn(p, batch):
        output = jax.nn.sigmoid(batch["x"] @ p["w"])  # bug
        return optax.sigmoid_binary_cross_entropy(output[:, 0], batch["y"] > 0).mean()

    return sgd(loss_fn, weights(w=(WIDTH, 1)))


def gradients_of_one_device():
    """unreduced-gradient: the gradients leave the shard_map as if they were all the same."""

    def local(w, batch):
        return jax.grad(lambda w: jnp.mean((batch["x"] @ w - batch["y"]) ** 2))(w)  # bug

    def step(w, batch):
        specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
        grad = jax.shard_map(local, **specs, check_vma=False)(w, batch)
        return w - 0.1 * grad, {"loss": grad @ grad}

    return {"step_fn": step, "state": weights(w=(WIDTH,))["w"], "batches": batches()}


def statistics_of_one_device():
    """unreduced-gradient: a running mean is updated from each device's own rows."""

    def local(mean, batch):
        return 0.9 * mean + 0.1 * batch["x"].mean(0)  # bug

    def step(mean, batch):
        specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
        return jax.shard_map(local, **specs, check_vma=False)(mean, batch), {"loss": mean.sum()}

    return {"step_fn": step, "state": np.zeros(WIDTH, np.float32), "batches": batches()}


def table_too_short():
    """index-out-of-range: the ids go past the end of their table."""

    def loss_fn(p, batch):
        return jnp.mean((p["table"][batch["ids"]] - batch["y"]) ** 2)  # bug

    return sgd(loss_fn, weights(table=(10,)), batches(ids=lambda rng: rng.integers(12, size=ROWS)))


def labels_from_one():
    """index-out-of-range: the labels count from 1, so the last class has no one-hot."""

    def loss_fn(p, batch):
        targets = jax.nn.one_hot(batch["digit"], CLASSES)  # bug
        return optax.softmax_cross_entropy(batch["x"] @ p["w"], targets).mean()

    data = batches(digit=lambda rng: rng.integers(1, CLASSES + 1, size=ROWS))
    return sgd(loss_fn, weights(w=(WIDTH, CLASSES)), data)


def pixels_centred_as_bytes():
    """integer-wrap: 128 is taken from bytes before they become floats."""

    def loss_fn(p, batch):
        x = (batch["pixels"] - 128) / 128  # bug
        return jnp.mean((x @ p["w"] - batch["y"]) ** 2)

    data = batches(pixels=lambda rng: rng.integers(256, size=(ROWS, WIDTH), dtype=np.uint8))
    return sgd(loss_fn, weights(w=(WIDTH,)), data)


def power_of_audio_samples():
    """integer-wrap: samples of 16 bits are squared as they are."""

    def loss_fn(p, batch):
        power = jnp.square(batch["audio"])  # bug
        return jnp.mean((power / 1e6 @ p["w"] - batch["y"]) ** 2)

    data = batches(audio=lambda rng: rng.integers(-999, 999, (ROWS, WIDTH), dtype=np.int16))
    return sgd(loss_fn, weights(w=(WIDTH,)), data)


def weights_in_bfloat16():
    """lost-update: small steps are added to weights in bfloat16."""

    def step(w, batch):
        grad = jax.grad(lambda w: jnp.mean((batch["x"] @ w - batch["y"]) ** 2))(w)
        return w - 1e-5 * grad, {"loss": grad @ grad}  # bug

    return {"step_fn": step, "state": np.ones(WIDTH, jnp.bfloat16), "batches": batches()}


def tokens_counted_in_a_float():
    """lost-update: a count in float32 has grown too large for what is added."""

    def step(seen, batch):
        return seen + jnp.sum(batch["y"] > 0), {"loss": seen}  # bug

    return {"step_fn": step, "state": np.float32(2e9), "batches": batches()}


def bias_far_below_zero():
    """dead-units: the first layer's bias starts far below zero."""

    def loss_fn(p, batch):
        hidden = jax.nn.relu(batch["x"] @ p["w"] + p["b"])  # bug
        hidden = jax.nn.relu(hidden @ p["middle"])
        return jnp.mean((hidden @ p["v"] - batch["y"]) ** 2)

    params = weights(w=(WIDTH, 12), middle=(12, 12), v=(12,))
    return sgd(loss_fn, {**params, "b": np.full(12, -9, np.float32)})


def one_dead_layer_in_a_scan():
    """dead-units: one of the scanned layers has such a bias."""

    def loss_fn(p, batch):
        def block(x, own):
            return x + jax.nn.relu(x @ own["up"] + own["b"]) @ own["down"], None  # bug

        return jnp.mean((jax.lax.scan(block, batch["x"], p)[0].sum(1) - batch["y"]) ** 2)

    bias = np.repeat(np.float32([[0], [-99], [0]]), 12, axis=1)
    return sgd(loss_fn, {**weights(up=(3, WIDTH, 12), down=(3, 12, WIDTH)), "b": bias}, rate=1e-4)
