"""Correct training jobs in Flax Linen that resemble common bugs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from jax import lax

import jaxhooks as jh

_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def _normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def _classes(rng, features, classes):
    x = _normal(rng, 256, features)
    return {"x": x, "y": (x @ _normal(rng, features, classes)).argmax(-1).astype(np.int32)}


def _init(model, seed, *inputs):
    """Draws variables on the host, which spares a compilation of the model's initialisers."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        name = path[-1].key
        if name in ("bias", "mean", "scale", "var"):
            return np.full(leaf.shape, name in ("scale", "var"), leaf.dtype)
        return _normal(rng, *leaf.shape) * (leaf.size / leaf.shape[-1]) ** -0.5

    return jax.tree.map_with_path(draw, jax.eval_shape(model.init, jax.random.key(0), *inputs))


class _MLP(nn.Module):
    outputs: int
    width: int = 16
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(self.width)(x))
        return nn.Dense(self.outputs)(nn.Dropout(self.dropout, deterministic=False)(x))


def segmenter_of_uint8_images():
    """A convolutional net with batch norm, one flip for image and mask, and 255 as void label."""
    rng = np.random.default_rng(0)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Conv(8, (3, 3), use_bias=False)(x)
            return nn.Conv(3, (1, 1))(nn.relu(nn.BatchNorm(use_running_average=False)(x)))

    class State(TrainState):
        batch_stats: dict
        key: jax.Array

    def flip(key, x):
        return jnp.where(jax.random.bernoulli(key), x[:, ::-1], x)

    @jax.jit
    def step(state, batch):
        keys = jax.random.split(jax.random.fold_in(state.key, state.step), len(batch["image"]))
        image = jax.vmap(flip)(keys, batch["image"]) / 127.5 - 1
        mask = jax.vmap(flip)(keys, batch["mask"])

        def loss_fn(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            logits, new = state.apply_fn(variables, image, mutable=["batch_stats"])
            valid, target = mask != 255, jax.nn.one_hot(mask, 3)
            entropy = optax.softmax_cross_entropy(logits, target).sum() / valid.sum()
            probs = nn.softmax(logits) * valid[..., None]
            dice = 2 * (probs * target).sum((0, 1, 2)) / (probs + target).sum((0, 1, 2))
            return entropy + 1 - dice.mean(), new["batch_stats"]

        (loss, stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, batch_stats=stats), {"loss": loss}

    image = rng.integers(0, 256, (128, 8, 8, 3), dtype=np.uint8)
    mask = np.where(rng.random((128, 8, 8)) < 0.1, 255, image.argmax(-1)).astype(np.uint8)
    variables = _init(Net(), 0, np.zeros((1, 8, 8, 3), np.float32))
    state = State.create(
        apply_fn=Net().apply, tx=optax.adam(1e-2), key=jax.random.key(0), **variables
    )
    batches = jh.epochs({"image": image, "mask": mask}, 8)
    return {"step_fn": step, "state": state, "batches": batches}


def masked_language_model():
    """A padded transformer with labels of -100, micro-batches and a warm-up from zero."""
    rng = np.random.default_rng(1)
    vocab, length, width, heads = 24, 16, 16, 4

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, mask):
            qkv = nn.Dense(3 * width, use_bias=False)(nn.LayerNorm()(x))
            q, k, v = qkv.reshape(len(x), length, 3, heads, -1).transpose(2, 0, 3, 1, 4)
            scores = q @ k.swapaxes(-1, -2) / (width // heads) ** 0.5
            weights = nn.softmax(jnp.where(mask[:, None, None, :], scores, -1e9))
            weights = nn.Dropout(0.1, deterministic=False)(weights)
            x += nn.Dense(width)((weights @ v).transpose(0, 2, 1, 3).reshape(x.shape))
            return x + _MLP(width, 32, 0.1)(nn.LayerNorm()(x))

    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(vocab, width)
            x = embed(tokens) + nn.Embed(32, width)(jnp.arange(length))
            return embed.attend(nn.LayerNorm()(nn.remat(Block)()(x, tokens != 0)))

    def loss_fn(variables, batch, key):
        logits = Encoder().apply(variables, batch["tokens"], rngs={"dropout": key})
        counted = batch["labels"] != -100
        losses = _cross_entropy(logits, jnp.where(counted, batch["labels"], 0))
        return (losses * counted).sum() / counted.sum()

    text = 2 + (rng.integers(0, vocab, (256, 1)) + np.arange(length)) % (vocab - 2)
    text[np.arange(length) >= rng.integers(8, length + 1, (256, 1))] = 0
    hidden = (rng.random(text.shape) < 0.25) & (text != 0)
    data = {
        "tokens": np.where(hidden, 1, text).astype(np.int32),
        "labels": np.where(hidden, text, -100).astype(np.int32),
    }
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0.0, 3e-3, 100, 1000))
    return {
        "step_fn": jh.make_step(loss_fn, optimizer, micro_batches=2),
        "state": jh.make_state(_init(Encoder(), 1, data["tokens"][:1]), optimizer),
        "batches": jh.epochs(data, 16),
        "seed": 1,
    }


def gan_with_two_optimizers():
    """A GAN with an R1 penalty whose generator moves at every fifth step, on the same latents."""
    rng = np.random.default_rng(2)
    generator, critic = _MLP(2), _MLP(1)

    def step(state, real):
        g, d = state["generator"], state["critic"]
        key, latent_key = jax.random.split(state["key"])

        def generate(params):
            return generator.apply(params, jax.random.normal(latent_key, (len(real), 4)))

        def critic_loss(params):
            slope = jax.grad(lambda x: critic.apply(params, x).sum())(real)
            on_real = nn.softplus(-critic.apply(params, real))
            on_fake = nn.softplus(critic.apply(params, generate(g.params)))
            return jnp.mean(on_real + on_fake) + 0.5 * jnp.mean(jnp.sum(slope**2, axis=1))

        loss, grads = jax.value_and_grad(critic_loss)(d.params)
        d = d.apply_gradients(grads=grads)

        def generator_loss(params):
            return nn.softplus(-critic.apply(d.params, generate(params))).mean()

        def train_generator(g):
            return g.apply_gradients(grads=jax.grad(generator_loss)(g.params))

        new_g = lax.cond(d.step % 5 == 0, train_generator, lambda g: g, g)
        return {"generator": new_g, "critic": d, "key": key}, {"loss": loss}

    def create(model, seed, features, rate):
        params = _init(model, seed, np.zeros((1, features), np.float32))
        return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(rate, b1=0.5))

    state = {
        "generator": create(generator, 0, 4, 1e-3),
        "critic": create(critic, 1, 2, 2e-3),
        "key": jax.random.PRNGKey(2),
    }
    return {"step_fn": step, "state": state, "batches": jh.epochs(_normal(rng, 256, 2) + 1, 16)}


def quantile_q_network():
    """Double QR-DQN with pairwise errors between quantiles and a periodically copied target."""
    rng = np.random.default_rng(3)
    actions, quantiles = 3, 16
    net, optimizer = _MLP(actions * quantiles), optax.adam(1e-3)
    levels = (np.arange(quantiles, dtype=np.float32) + 0.5) / quantiles

    def values(params, observation):
        return net.apply(params, observation).reshape(-1, actions, quantiles)

    def step(state, batch):
        rows = jnp.arange(len(batch["action"]))

        def loss_fn(params):
            greedy = values(params, batch["next"]).mean(-1).argmax(-1)
            future = values(state["target"], batch["next"])[rows, greedy]
            target = batch["reward"][:, None] + 0.99 * ~batch["done"][:, None] * future
            predicted = values(params, batch["observation"])[rows, batch["action"]]

            def pinball(predicted, target):
                errors = lax.stop_gradient(target) - predicted[:, None]
                weights = jnp.abs(levels[:, None] - (errors < 0))
                return (weights * optax.huber_loss(errors)).mean(1).sum()

            return jax.vmap(pinball)(predicted, target).mean()

        loss, grads = jax.value_and_grad(loss_fn)(state["online"])
        updates, opt = optimizer.update(grads, state["opt"])
        online, count = optax.apply_updates(state["online"], updates), state["count"] + 1
        target = optax.periodic_update(online, state["target"], count, 100)
        return {"online": online, "target": target, "opt": opt, "count": count}, {"loss": loss}

    observation, action = _normal(rng, 256, 4), rng.integers(0, actions, 256, dtype=np.int32)
    data = {
        "observation": observation,
        "action": action,
        "reward": observation[np.arange(256), action],
        "next": 0.9 * observation + 0.1 * _normal(rng, 256, 4),
        "done": rng.random(256) < 0.1,
    }
    params = _init(net, 3, observation[:1])
    state = {"online": params, "target": params, "opt": optimizer.init(params), "count": 0}
    return {"step_fn": step, "state": state, "batches": jh.epochs(data, 16)}


def mixture_of_experts_tagger():
    """Top-2 routing of flattened tokens, in which tokens past an expert's capacity are dropped."""
    rng = np.random.default_rng(4)
    experts, capacity, width = 4, 32, 16

    class Tagger(nn.Module):
        @nn.compact
        def __call__(self, x):
            tokens = nn.Dense(width)(x).reshape(-1, width)
            probs = nn.softmax(nn.Dense(experts, use_bias=False)(tokens))
            gates, chosen = lax.top_k(probs, 2)
            gates /= gates.sum(-1, keepdims=True)
            assigned = jax.nn.one_hot(chosen.ravel(), experts, dtype=jnp.int32)
            slot = (assigned.cumsum(0) * assigned).sum(-1).reshape(chosen.shape) - 1
            buffers = jnp.zeros((experts, capacity, width))
            buffers = buffers.at[chosen, slot].add(tokens[:, None], mode="drop")
            stack = nn.vmap(_MLP, variable_axes={"params": 0}, split_rngs={"params": True})
            routed = stack(width)(buffers).at[chosen, slot].get(mode="fill", fill_value=0)
            tokens += (gates[..., None] * routed).sum(1)
            balance = experts * jnp.sum(assigned.mean(0) * probs.mean(0))
            return nn.Dense(3)(tokens.reshape(*x.shape[:2], width)), balance

    def step(state, batch):
        def loss_fn(params):
            logits, balance = state.apply_fn({"params": params}, batch["x"])
            return _cross_entropy(logits, batch["y"]).mean() + 0.01 * balance

        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        return state.apply_gradients(grads=grads), {"loss": loss}

    x = _normal(rng, 128, 4, 8)
    state = TrainState.create(
        apply_fn=Tagger().apply, tx=optax.adam(3e-3), **_init(Tagger(), 4, x[:1])
    )
    data = {"x": x, "y": x[..., :3].argmax(-1).astype(np.int32)}
    return {"step_fn": step, "state": state, "batches": jh.epochs(data, 16)}


def head_on_a_frozen_backbone():
    """Fine-tuning with a backbone behind stop_gradient and set_to_zero, and a head of zeros."""
    rng = np.random.default_rng(5)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            features = lax.stop_gradient(_MLP(16, name="backbone")(x))
            return nn.Dense(5, name="head")(nn.relu(nn.Dense(16, name="neck")(features)))

    def labels(params):
        return {name: "frozen" if name == "backbone" else "trained" for name in params}

    def loss_fn(params, batch):
        log_probs = nn.log_softmax(Net().apply({"params": params}, batch["x"]))
        targets = optax.smooth_labels(jax.nn.one_hot(batch["y"], 5), 0.1)
        return -(targets * log_probs).sum(-1).mean()

    data = _classes(rng, 8, 5)
    params = _init(Net(), 5, data["x"][:1])["params"]
    params["head"] = jax.tree.map(np.zeros_like, params["head"])
    optimizer = optax.multi_transform(
        {"frozen": optax.set_to_zero(), "trained": optax.adamw(1e-2)}, labels
    )
    return {
        "step_fn": jh.make_step(loss_fn, optimizer),
        "state": jh.make_state(params, optimizer),
        "batches": jh.epochs(data, 16),
    }


def conditional_diffusion_model():
    """A denoiser with a null class, fixed Fourier features of time, and averaged weights."""
    rng = np.random.default_rng(6)
    times, classes = 100, 3
    signal = np.cumprod(1 - np.linspace(1e-3, 0.1, times, dtype=np.float32))

    class Denoiser(nn.Module):
        @nn.compact
        def __call__(self, x, t, label):
            frequencies = self.param("frequencies", nn.initializers.normal(1.0), (8,))
            angles = 2 * jnp.pi * (t / times)[:, None] * lax.stop_gradient(frequencies)
            condition = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
            condition += nn.Embed(classes + 1, 16)(label)
            scale, shift = jnp.split(nn.Dense(32)(nn.silu(condition)), 2, axis=-1)
            return nn.Dense(2)(nn.silu(nn.Dense(16)(x) * (1 + scale) + shift))

    def loss_fn(variables, batch, key):
        time_key, noise_key, label_key = jax.random.split(key, 3)
        x = batch["x"]
        t = jax.random.randint(time_key, (len(x),), 0, times)
        noise = jax.random.normal(noise_key, x.shape)
        label = jnp.where(jax.random.bernoulli(label_key, 0.1, t.shape), classes, batch["y"])
        alpha = jnp.asarray(signal)[t][:, None]
        noisy = jnp.sqrt(alpha) * x + jnp.sqrt(1 - alpha) * noise
        errors = jnp.mean((Denoiser().apply(variables, noisy, t, label) - noise) ** 2, axis=-1)
        snr = (alpha / (1 - alpha)).squeeze(1)
        return jnp.mean(jnp.minimum(snr, 5) / snr * errors)

    data, optimizer = _classes(rng, 2, classes), optax.adam(2e-3)
    variables = _init(Denoiser(), 6, data["x"][:1], np.zeros(1, np.int32), data["y"][:1])
    return {
        "step_fn": jh.make_step(loss_fn, optimizer),
        "state": jh.make_state(variables, optimizer, frozen="frequencies", ema=0.9999),
        "batches": jh.epochs(data, 16),
        "seed": 6,
    }


def sharpness_aware_classifier():
    """SAM, whose ascent and descent passes see the same dropout mask."""
    rng = np.random.default_rng(7)
    model, data = _MLP(4, 32, 0.2), _classes(rng, 8, 4)

    def step(state, batch, key):
        def loss_fn(params):
            logits = state.apply_fn({"params": params}, batch["x"], rngs={"dropout": key})
            return _cross_entropy(logits, batch["y"]).mean()

        loss, ascent = jax.value_and_grad(loss_fn)(state.params)
        radius = 0.05 / (optax.tree.norm(ascent) + 1e-12)
        grads = jax.grad(loss_fn)(jax.tree.map(lambda p, g: p + radius * g, state.params, ascent))
        return state.apply_gradients(grads=grads), {"loss": loss}

    state = TrainState.create(
        apply_fn=model.apply, tx=optax.sgd(0.05, momentum=0.9), **_init(model, 7, data["x"][:1])
    )
    return {"step_fn": step, "state": state, "batches": jh.epochs(data, 32), "seed": 7}


def vector_quantised_autoencoder():
    """A VQ-VAE with a straight-through estimator and a codebook kept by moving averages."""
    rng = np.random.default_rng(8)
    codes, depth = 32, 4
    encoder, decoder, optimizer = _MLP(4 * depth), _MLP(12), optax.adam(3e-3)

    def step(state, x):
        codebook = state["sums"] / (state["counts"][:, None] + 1e-5)

        def loss_fn(params):
            z = encoder.apply(params["encoder"], x).reshape(-1, depth)
            distances = (z**2).sum(1, keepdims=True) - 2 * z @ codebook.T + (codebook**2).sum(1)
            nearest = distances.argmin(1)
            passed = z + lax.stop_gradient(codebook[nearest] - z)
            rebuilt = decoder.apply(params["decoder"], passed.reshape(len(x), -1))
            commitment = jnp.mean((z - codebook[nearest]) ** 2)
            return jnp.mean((rebuilt - x) ** 2) + 0.25 * commitment, (z, nearest)

        (loss, (z, nearest)), grads = jax.value_and_grad(loss_fn, has_aux=True)(state["params"])
        updates, opt = optimizer.update(grads, state["opt"])
        used = jax.nn.one_hot(nearest, codes)
        return {
            "params": optax.apply_updates(state["params"], updates),
            "opt": opt,
            "counts": 0.99 * state["counts"] + 0.01 * used.sum(0),
            "sums": 0.99 * state["sums"] + 0.01 * used.T @ z,
        }, {"loss": loss}

    x = _normal(rng, 256, 12)
    params = {
        "encoder": _init(encoder, 0, x[:1]),
        "decoder": _init(decoder, 1, np.zeros((1, 4 * depth), np.float32)),
    }
    state = {
        "params": params,
        "opt": optimizer.init(params),
        "counts": np.ones(codes, np.float32),
        "sums": _normal(rng, codes, depth),
    }
    return {"step_fn": step, "state": state, "batches": jh.epochs(x, 8)}
