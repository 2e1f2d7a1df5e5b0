"""Training jobs in Flax NNX, each with one silent bug. A case returns the keywords of `train`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxhooks as jh


class _MLP(nnx.Module):
    def __init__(self, din, dout, rngs):
        self.hidden = nnx.Linear(din, 20, rngs=rngs)
        self.out = nnx.Linear(20, dout, rngs=rngs)

    def __call__(self, x):
        return self.out(nnx.silu(self.hidden(x)))


def _table(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(256, 6)).astype(np.float32)
    return {"x": x, "y": np.tanh(x[:, :2] + x[:, 2:4])}


def _step_of(loss_fn):
    def step(state, batch):
        model, optimizer = state
        loss, grads = nnx.value_and_grad(loss_fn)(model, batch)
        optimizer.update(model, grads)
        return (model, optimizer), {"loss": loss}

    return step


def router_picks_by_argmax():
    """no-gradient: a router's scores reach the loss only through an argmax."""

    class Mixture(nnx.Module):
        def __init__(self, rngs):
            self.router = nnx.Linear(6, 3, use_bias=False, rngs=rngs)
            self.experts = nnx.Param(0.3 * jax.random.normal(rngs.params(), (3, 6, 2)))

        def __call__(self, x):
            scores = nnx.softmax(self.router(x))
            gates = jax.nn.one_hot(scores.argmax(-1), 3)  # bug
            return jnp.einsum("be,bi,eio->bo", gates, x, self.experts[...])

    def loss_fn(model, batch):
        return ((model(batch["x"]) - batch["y"]) ** 2).mean()

    model = Mixture(nnx.Rngs(0))
    state = (model, nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param))
    return {"step_fn": _step_of(loss_fn), "state": state, "batches": jh.epochs(_table(0), 32)}


def rngs_built_in_the_forward_pass():
    """constant-key: a VAE makes a new `Rngs(0)` each time that it samples."""

    class VAE(nnx.Module):
        def __init__(self, rngs):
            self.encoder = _MLP(6, 4, rngs)
            self.decoder = _MLP(2, 6, rngs)

        def __call__(self, x):
            mean, log_var = jnp.split(self.encoder(x), 2, axis=-1)
            noise = jax.random.normal(nnx.Rngs(0).latent(), mean.shape)  # bug
            return self.decoder(mean + jnp.exp(0.5 * log_var) * noise), mean, log_var

    def loss_fn(model, x):
        output, mean, log_var = model(x)
        kl = 0.5 * jnp.sum(mean**2 + jnp.exp(log_var) - 1 - log_var, axis=-1).mean()
        return jnp.sum((output - x) ** 2, axis=-1).mean() + kl, {"kl": kl}

    tx = optax.adam(1e-3)
    return {
        "step_fn": jh.make_step(loss_fn, tx),
        "state": jh.make_state(VAE(nnx.Rngs(1)), tx),
        "batches": jh.epochs(_table(1)["x"], 16),
    }


def both_views_get_one_key():
    """reused-key: the two views of a contrastive pair are augmented with the same typed key."""

    def augment(key, x):
        jitter_key, mask_key = jax.random.split(key)
        x = x + 0.2 * jax.random.normal(jitter_key, x.shape)
        return jnp.where(jax.random.bernoulli(mask_key, 0.9, x.shape), x, 0.0)

    def embed(model, x):
        z = model(x)
        return z * jax.lax.rsqrt(jnp.sum(z**2, axis=-1, keepdims=True) + 1e-6)

    def loss_fn(model, first, second):
        logits = embed(model, first) @ embed(model, second).T / 0.2
        labels = jnp.arange(len(logits))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(state, x):
        key = state["rngs"].augment()
        first = augment(key, x)
        second = augment(key, x)  # bug
        loss, grads = nnx.value_and_grad(loss_fn)(state["model"], first, second)
        state["optimizer"].update(state["model"], grads)
        return state, {"loss": loss}

    model = _MLP(6, 8, nnx.Rngs(2))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    state = {"model": model, "optimizer": optimizer, "rngs": nnx.Rngs(augment=20)}
    return {"step_fn": step, "state": state, "batches": jh.epochs(_table(2)["x"], 16)}


def heads_merged_without_a_transpose():
    """scrambled-rows: attention's output has its heads first, and is reshaped to rows first."""

    class Attention(nnx.Module):
        def __init__(self, rngs):
            self.qkv = nnx.LinearGeneral(5, (3, 2, 4), use_bias=False, rngs=rngs)
            self.out = nnx.Linear(8, 5, rngs=rngs)

        def __call__(self, x):
            rows, length, _ = x.shape
            q, k, v = jnp.unstack(self.qkv(x), axis=2)
            weights = nnx.softmax(jnp.einsum("bqhd,bkhd->hbqk", q, k) / 2.0)
            heads = jnp.einsum("hbqk,bkhd->hbqd", weights, v)
            return x + self.out(heads.reshape(rows, length, 8))  # bug

    def loss_fn(model, batch):
        return optax.huber_loss(model(batch["noisy"]), batch["clean"]).mean()

    rng = np.random.default_rng(3)
    clean = np.repeat(rng.normal(size=(128, 1, 5)), 6, axis=1).astype(np.float32)
    data = {"clean": clean, "noisy": clean + rng.normal(0, 0.5, clean.shape).astype(np.float32)}
    model = Attention(nnx.Rngs(3))
    state = (model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param))
    return {
        "step_fn": _step_of(loss_fn),
        "state": state,
        "batches": jh.epochs(data, 16),
        "mesh": jh.make_mesh(devices=jax.devices()[:1]),
    }


def gradients_averaged_over_one_of_two_axes():
    """unreduced-gradient: rows are split over two mesh axes, and gradients averaged over one."""
    mesh = jh.make_mesh(replica=2)
    rows = P(("data", "replica"))
    graphdef, params = nnx.split(_MLP(6, 2, nnx.Rngs(4)))
    tx = optax.adam(1e-2)

    def local_gradients(params, batch):
        def loss_fn(params):
            return jnp.mean((nnx.merge(graphdef, params)(batch["x"]) - batch["y"]) ** 2)

        loss, grads = jax.value_and_grad(loss_fn)(params)
        grads = jax.lax.pmean(grads, "data")  # bug
        return jax.lax.pmean(loss, ("data", "replica")), grads

    gradients = jax.shard_map(
        local_gradients, mesh=mesh, in_specs=(P(), rows), out_specs=(P(), P()), check_vma=False
    )

    def step(state, batch):
        params, opt_state = state
        loss, grads = gradients(params, batch)
        updates, opt_state = tx.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), {"loss": loss}

    return {
        "step_fn": step,
        "state": (params, tx.init(params)),
        "batches": jh.epochs(_table(4), 32),
        "mesh": mesh,
        "batch_sharding": rows,
    }


def fewer_classes_than_labels():
    """index-out-of-range: the data has six classes, and `one_hot` gives zeros for the last two."""
    x = _table(5)["x"]
    data = {"x": x, "label": x.argmax(axis=1).astype(np.int32)}
    classes = 4

    def loss_fn(model, batch):
        targets = jax.nn.one_hot(batch["label"], classes)  # bug
        return -jnp.mean(jnp.sum(targets * nnx.log_softmax(model(batch["x"])), axis=-1))

    tx = optax.sgd(0.1, momentum=0.9, nesterov=True)
    return {
        "step_fn": jh.make_step(loss_fn, tx, grad_norm=True),
        "state": jh.make_state(_MLP(6, classes, nnx.Rngs(5)), tx),
        "batches": jh.epochs(data, 32),
    }


def norm_scale_stored_in_bfloat16():
    """lost-update: a norm's scale is 1 in bfloat16, which Adam's steps of 3e-4 cannot move."""

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.up = nnx.Linear(6, 32, rngs=rngs)
            self.norm = nnx.RMSNorm(32, param_dtype=jnp.bfloat16, rngs=rngs)  # bug
            self.down = nnx.Linear(32, 2, rngs=rngs)

        def __call__(self, x):
            return self.down(nnx.gelu(self.norm(self.up(x))))

    def loss_fn(model, batch):
        return jnp.mean(jnp.abs(model(batch["x"]) - batch["y"]))

    tx = optax.adamw(3e-4)
    return {
        "step_fn": jh.make_step(loss_fn, tx),
        "state": jh.make_state(Net(nnx.Rngs(6)), tx),
        "batches": jh.epochs(_table(6), 32),
    }
