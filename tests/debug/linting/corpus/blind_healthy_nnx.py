"""Correct training jobs in Flax NNX that resemble common bugs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxhooks as jh

_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def _normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def _classes(rng, classes):
    x = _normal(rng, 256, 16)
    return {"x": x, "y": (x @ _normal(rng, 16, classes)).argmax(-1).astype(np.int32)}


def _unit(x):
    return x * jax.lax.rsqrt(jnp.sum(x**2, axis=-1, keepdims=True) + 1e-8)


class _MLP(nnx.Module):
    def __init__(self, outputs, rngs, dropout=0.0, norm=False):
        self.hidden = nnx.Linear(16, 16, use_bias=not norm, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs) if norm else None
        self.dropout = nnx.Dropout(dropout, rngs=rngs) if dropout else None
        self.out = nnx.Linear(16, outputs, rngs=rngs)

    def __call__(self, x):
        x = self.hidden(x)
        x = nnx.relu(self.norm(x) if self.norm else x)
        return self.out(self.dropout(x) if self.dropout else x)


def low_rank_adapters():
    """LoRA factors, one of each pair zero at first, on frozen layers with dropout."""
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.LoRALinear(16, 16, lora_rank=4, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.1, rngs=rngs),
        nnx.LoRALinear(16, 4, lora_rank=4, rngs=rngs),
    )

    def loss_fn(model, batch):
        return _cross_entropy(model(batch["x"]), batch["y"]).mean()

    optimizer = optax.adamw(optax.linear_schedule(0.0, 1e-2, 20))
    return {
        "step_fn": jh.make_step(loss_fn, optimizer),
        "state": jh.make_state(model, optimizer, frozen=nnx.Not(nnx.LoRAParam)),
        "batches": jh.epochs(_classes(np.random.default_rng(0), 4), 16),
    }


def contrastive_encoder():
    """SimCLR on two noisy views, folded into the rows, with a learned temperature."""

    class Encoder(nnx.Module):
        def __init__(self, rngs):
            self.body = _MLP(16, rngs, norm=True)
            self.log_scale = nnx.Param(jnp.log(jnp.float32(5)))

    def step(state, x):
        model, optimizer, rngs = state
        views = jnp.stack([x + 0.3 * jax.random.normal(rngs.augment(), x.shape) for _ in "ab"], 1)

        def loss_fn(model):
            z = _unit(model.body(views.swapaxes(0, 1).reshape(-1, x.shape[-1])))
            logits = jnp.exp(model.log_scale[...]) * z @ z.T
            logits = jnp.where(jnp.eye(len(z), dtype=bool), -1e9, logits)
            return _cross_entropy(logits, (jnp.arange(len(z)) + len(x)) % len(z)).mean()

        loss, grads = nnx.value_and_grad(loss_fn)(model)
        optimizer.update(model, grads)
        return state, {"loss": loss}

    model = Encoder(nnx.Rngs(1))
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    return {
        "step_fn": step,
        "state": (model, optimizer, nnx.Rngs(params=2, augment=3)),
        "batches": jh.epochs(_normal(np.random.default_rng(1), 256, 16), 16),
    }


def self_distilled_encoder():
    """DINO: a student matches the centred, sharpened outputs of its own moving average."""

    def step(state, x, key):
        student, teacher = state["student"], state["teacher"]
        views = x * jax.random.bernoulli(key, 0.8, (2, *x.shape))
        scores = teacher(views)
        targets = nnx.softmax((scores - state["centre"]) / 0.04)

        def loss_fn(student):
            return optax.softmax_cross_entropy(student(views) / 0.1, targets[::-1]).mean()

        loss, grads = nnx.value_and_grad(loss_fn)(student)
        state["optimizer"].update(student, grads)
        average = optax.incremental_update(
            nnx.state(student, nnx.Param), nnx.state(teacher, nnx.Param), 0.004
        )
        nnx.update(teacher, average)
        centre = 0.9 * state["centre"] + 0.1 * scores.mean((0, 1))
        return state | {"centre": centre}, {"loss": loss}

    student = _MLP(16, nnx.Rngs(2))
    state = {
        "student": student,
        "teacher": _MLP(16, nnx.Rngs(2)),
        "optimizer": nnx.Optimizer(student, optax.adamw(1e-3), wrt=nnx.Param),
        "centre": jnp.zeros(16),
    }
    batches = jh.epochs(_normal(np.random.default_rng(2), 256, 16), 16)
    return {"step_fn": step, "state": state, "batches": batches, "seed": 2}


def student_of_an_ensemble():
    """Distillation from the averaged probabilities of two teachers, tempered through their log."""
    teachers = [_MLP(4, nnx.Rngs(seed), dropout=0.1, norm=True) for seed in (10, 11)]
    for teacher in teachers:
        teacher.eval()

    def loss_fn(student, batch, teachers):
        probs = sum(nnx.softmax(teacher(batch["x"])) for teacher in teachers) / len(teachers)
        softened = nnx.softmax(jnp.log(probs) / 2)
        logits = student(batch["x"])
        soft = optax.kl_divergence(nnx.log_softmax(logits / 2), softened).mean()
        hard = _cross_entropy(logits, batch["y"]).mean()
        return 0.5 * 4 * soft + 0.5 * hard, {"confidence": nnx.softmax(logits).max(-1).mean()}

    optimizer = optax.adam(3e-3)
    return {
        "step_fn": jh.make_step(loss_fn, optimizer),
        "state": jh.make_state(_MLP(4, nnx.Rngs(3)), optimizer),
        "batches": jh.epochs(_classes(np.random.default_rng(3), 4), 32),
        "constants": {"teachers": teachers},
    }


def linear_probe_with_accumulation():
    """A probe on an encoder in evaluation mode, updated at every fourth step."""

    class Probe(nnx.Module):
        def __init__(self, rngs):
            self.encoder = _MLP(16, rngs, dropout=0.1, norm=True)
            self.head = nnx.Linear(16, 4, rngs=rngs)

    model = Probe(nnx.Rngs(4))
    model.encoder.eval()
    head = nnx.All(nnx.Param, nnx.PathContains("head"))
    optimizer = nnx.Optimizer(model, optax.MultiSteps(optax.adam(1e-2), 4), wrt=head)
    graph, state = nnx.split((model, optimizer))

    def loss_fn(model, batch):
        return _cross_entropy(model.head(model.encoder(batch["x"])), batch["y"]).mean()

    def step(state, batch):
        model, optimizer = nnx.merge(graph, state)
        loss, grads = nnx.value_and_grad(loss_fn, argnums=nnx.DiffState(0, head))(model, batch)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer)), {"loss": loss}

    batches = jh.epochs(_classes(np.random.default_rng(4), 4), 8)
    return {"step_fn": step, "state": state, "batches": batches}


def windowed_vision_transformer():
    """Attention within windows that are folded into the rows, in bfloat16, on uint8 images."""
    rng = np.random.default_rng(5)

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Linear(4, 16, rngs=rngs)
            self.position = nnx.Param(jnp.asarray(0.02 * _normal(rng, 4, 4, 16)))
            self.norm = nnx.LayerNorm(16, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
            self.layer_scale = nnx.Param(jnp.full(16, 1e-4))
            self.head = _MLP(4, rngs)

        def __call__(self, image):
            rows = len(image)
            patches = (image / 127.5 - 1).reshape(rows, 4, 2, 4, 2).swapaxes(2, 3)
            x = self.embed(patches.reshape(rows, 4, 4, 4)) + self.position[...]
            x = x.reshape(rows, 2, 2, 2, 2, 16).swapaxes(2, 3).reshape(rows * 4, 4, 16)
            x += self.layer_scale[...] * self.attention(self.norm(x))
            return self.head(nnx.gelu(x).reshape(rows, 16, 16).mean(1))

    def loss_fn(model, batch):
        return _cross_entropy(model(batch["image"]).astype(jnp.float32), batch["label"]).mean()

    label = rng.integers(0, 4, 256, dtype=np.int32)
    image = (rng.integers(0, 136, (256, 8, 8)) + 40 * label[:, None, None]).astype(np.uint8)
    optimizer = optax.adamw(3e-4)
    return {
        "step_fn": jh.make_step(loss_fn, optimizer, compute_dtype=jnp.bfloat16),
        "state": jh.make_state(Net(nnx.Rngs(5)), optimizer),
        "batches": jh.epochs({"image": image, "label": label}, 16),
    }


def importance_weighted_autoencoder():
    """An IWAE with antithetic samples, as many as a batch has rows, and an annealed prior term."""
    samples = 8

    class Autoencoder(nnx.Module):
        def __init__(self, rngs):
            self.encoder, self.decoder = _MLP(32, rngs), _MLP(16, rngs)
            self.rngs = rngs

        def __call__(self, x, beta):
            mean, log_scale = jnp.split(self.encoder(x), 2, axis=-1)
            noise = jax.random.normal(self.rngs.latent(), (samples // 2, *mean.shape))
            noise = jnp.concatenate([noise, -noise])
            z = mean + jnp.exp(log_scale) * noise
            logits = self.decoder(z.reshape(-1, 16)).reshape(samples, *x.shape)
            likelihood = -optax.sigmoid_binary_cross_entropy(logits, x).sum(-1)
            ratio = 0.5 * (noise**2 - z**2).sum(-1) + log_scale.sum(-1)
            return jax.nn.logsumexp(likelihood + beta * ratio, axis=0) - jnp.log(samples)

    def step(state, x):
        model, optimizer = state
        beta = jnp.minimum(optimizer.step[...] / 100, 1.0)
        loss, grads = nnx.value_and_grad(lambda model: -model(x, beta).mean())(model)
        optimizer.update(model, grads)
        return (model, optimizer), {"loss": loss}

    model = Autoencoder(nnx.Rngs(params=6, latent=7))
    state = (model, nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param))
    x = (np.random.default_rng(6).random((256, 16)) < np.linspace(0.1, 0.9, 16)).astype(np.float32)
    return {"step_fn": step, "state": state, "batches": jh.epochs(x, 8)}


def recurrent_tagger_with_padding():
    """A recurrent tagger, scanned time-major, whose tokens and tags are padded with -1."""
    rng = np.random.default_rng(7)
    vocab, tags, length = 16, 4, 8

    class Tagger(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(vocab, 16, rngs=rngs)
            self.input = nnx.Linear(16, 16, rngs=rngs)
            self.recurrent = nnx.Linear(16, 16, use_bias=False, rngs=rngs)
            self.out = nnx.Linear(16, tags, rngs=rngs)

        def __call__(self, tokens):
            def cell(h, token):
                new = jnp.tanh(self.input(self.embed(token)) + self.recurrent(h))
                h = jnp.where(token[:, None] >= 0, new, h)
                return h, h

            _, states = jax.lax.scan(cell, jnp.zeros((len(tokens), 16)), tokens.T)
            return self.out(states.reshape(-1, 16))

    def step(state, batch):
        model, optimizer = state
        labels = batch["tags"].T.reshape(-1)

        def loss_fn(model):
            log_probs = nnx.log_softmax(model(batch["tokens"]))
            picked = jnp.take_along_axis(log_probs, labels[:, None], axis=1).squeeze(1)
            return -jnp.mean(picked, where=labels >= 0)

        loss, grads = nnx.value_and_grad(loss_fn)(model)
        optimizer.update(model, grads)
        return state, {"loss": loss}

    tokens = rng.integers(0, vocab, (128, length), dtype=np.int32)
    real = np.arange(length) < rng.integers(3, length + 1, (128, 1))
    data = {"tokens": np.where(real, tokens, -1), "tags": np.where(real, tokens % tags, -1)}
    model = Tagger(nnx.Rngs(7))
    state = (model, nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param))
    return {"step_fn": step, "state": state, "batches": jh.epochs(data, 8)}
