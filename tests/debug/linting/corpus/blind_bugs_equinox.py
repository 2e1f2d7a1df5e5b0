"""Training jobs in Equinox, each with one silent bug. A case returns the keywords of `train`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax

import jaxhooks as jh


def _points(seed, features=5):
    x = np.random.default_rng(seed).normal(size=(256, features)).astype(np.float32)
    return x, np.cos(x[:, 0]) * x[:, 1]


def _state(model, optim):
    return model, optim.init(eqx.filter(model, eqx.is_inexact_array))


def _step_of(loss_fn, optim):
    def step(state, batch, **kwargs):
        model, opt_state = state
        loss, grads = eqx.filter_value_and_grad(loss_fn)(model, *batch, **kwargs)
        updates, opt_state = optim.update(grads, opt_state, eqx.filter(model, eqx.is_array))
        return (eqx.apply_updates(model, updates), opt_state), {"loss": loss}

    return step


def critic_returns_its_old_optimizer_state():
    """unchanged-state: of a GAN's two optimizers, the critic's state is returned as it came."""
    optim = optax.adam(2e-4, b1=0.5)

    def critic_loss(critic, real, fake):
        on_real, on_fake = jax.vmap(critic)(real), jax.vmap(critic)(fake)
        return jnp.mean(jax.nn.softplus(-on_real) + jax.nn.softplus(on_fake))

    def generator_loss(generator, critic, z):
        return jnp.mean(jax.nn.softplus(-jax.vmap(critic)(jax.vmap(generator)(z))))

    @eqx.filter_jit
    def step(state, real):
        generator, critic, g_opt, c_opt, key = state
        key, c_key, g_key = jr.split(key, 3)
        fake = jax.vmap(generator)(jr.normal(c_key, (len(real), 3)))
        c_loss, grads = eqx.filter_value_and_grad(critic_loss)(critic, real, fake)
        updates, _new_c_opt = optim.update(grads, c_opt)
        critic = eqx.apply_updates(critic, updates)
        z = jr.normal(g_key, (len(real), 3))
        g_loss, grads = eqx.filter_value_and_grad(generator_loss)(generator, critic, z)
        updates, new_g_opt = optim.update(grads, g_opt)
        generator = eqx.apply_updates(generator, updates)
        state = generator, critic, new_g_opt, c_opt, key  # bug
        return state, {"loss": g_loss, "critic_loss": c_loss}

    g_key, c_key, key = jr.split(jr.key(0), 3)
    generator, g_opt = _state(eqx.nn.MLP(3, 5, 16, 1, jax.nn.leaky_relu, key=g_key), optim)
    critic, c_opt = _state(eqx.nn.MLP(5, "scalar", 16, 1, jax.nn.leaky_relu, key=c_key), optim)
    state = generator, critic, g_opt, c_opt, key
    return {"step_fn": step, "state": state, "batches": jh.epochs(_points(0)[0], 32)}


def member_seed_is_the_only_source_of_noise():
    """constant-key: each member makes its dropout key from its seed alone, at every step."""

    def init(seed):
        k1, k2 = jr.split(jr.key(seed))
        layers = [
            eqx.nn.Linear(5, 24, key=k1),
            eqx.nn.Lambda(jnp.tanh),
            eqx.nn.Dropout(0.25),
            eqx.nn.Linear(24, "scalar", key=k2),
        ]
        return jh.make_state(eqx.nn.Sequential(layers), optim)

    def loss_fn(model, batch, member):
        x, y = batch
        keys = jr.split(jr.PRNGKey(member["seed"] + 1000), len(x))  # bug
        return jnp.mean((jax.vmap(model)(x, key=keys) - y) ** 2)

    optim = optax.adam(3e-3)
    return {
        "step_fn": jh.make_step(loss_fn, optim),
        "state": init,
        "batches": jh.epochs(_points(1), 16),
        "members": jh.grid(seed=range(8)),
    }


def scanned_layers_share_a_dropout_key():
    """reused-key: a scan over checkpointed layers carries its key on without splitting it."""
    dropout = eqx.nn.Dropout(0.1)

    class Tower(eqx.Module):
        blocks: eqx.nn.Linear
        head: eqx.nn.Linear

        def __init__(self, key):
            block_key, head_key = jr.split(key)
            make = eqx.filter_vmap(lambda k: eqx.nn.Linear(12, 12, key=k))
            self.blocks = make(jr.split(block_key, 4))
            self.head = eqx.nn.Linear(12, "scalar", key=head_key)

        def __call__(self, x, key):
            @jax.checkpoint
            def layer(carry, block):
                h, key = carry
                h = h + dropout(jax.nn.gelu(block(h)), key=key)  # bug
                return (h, key), None

            (x, _), _ = jax.lax.scan(layer, (x, key), self.blocks)
            return self.head(x)

    def loss_fn(model, x, y, key):
        return jnp.mean((jax.vmap(model)(x, jr.split(key, len(x))) - y) ** 2)

    optim = optax.adabelief(1e-3)
    return {
        "step_fn": _step_of(loss_fn, optim),
        "state": _state(Tower(jr.key(2)), optim),
        "batches": jh.epochs(_points(2, 12), 16),
        "seed": 2,
    }


def chosen_q_value_keeps_its_axis():
    """outer-broadcast: `take_along_axis` leaves a column, and the TD targets are a vector."""
    rng = np.random.default_rng(3)
    transitions = (
        rng.normal(size=(256, 4)).astype(np.float32),
        rng.integers(0, 3, 256, dtype=np.int32),
        rng.normal(size=256).astype(np.float32),
        rng.normal(size=(256, 4)).astype(np.float32),
        rng.random(256) < 0.1,
    )

    def td_loss(q_net, obs, action, reward, next_obs, done):
        best_next = jax.lax.stop_gradient(jax.vmap(q_net)(next_obs).max(axis=1))
        target = reward + 0.99 * jnp.where(done, 0.0, best_next)
        chosen = jnp.take_along_axis(jax.vmap(q_net)(obs), action[:, None], axis=1)
        error = jnp.abs(chosen - target)  # bug
        return jnp.where(error < 1, 0.5 * error**2, error - 0.5).mean()

    optim = optax.adam(1e-3)
    return {
        "step_fn": _step_of(td_loss, optim),
        "state": _state(eqx.nn.MLP(4, 3, 24, 2, key=jr.PRNGKey(3)), optim),
        "batches": jh.epochs(transitions, 32),
    }


def teacher_probabilities_softened_again():
    """double-softmax: a teacher's probabilities are divided by a temperature, as if logits."""
    teacher_key, student_key = jr.split(jr.key(4))
    body = eqx.nn.MLP(5, 6, 32, 1, key=teacher_key)
    teacher = eqx.nn.Sequential([body, eqx.nn.Lambda(jax.nn.softmax)])
    temperature = 2.0

    def distil(student, x, teacher):
        targets = jax.nn.softmax(jax.vmap(teacher)(x) / temperature)  # bug
        log_probs = jax.nn.log_softmax(jax.vmap(student)(x) / temperature)
        return temperature**2 * optax.kl_divergence(log_probs, targets).mean()

    optim = optax.adam(1e-3)
    return {
        "step_fn": _step_of(distil, optim),
        "state": _state(eqx.nn.MLP(5, 6, 12, 1, key=student_key), optim),
        "batches": jh.epochs(_points(4)[:1], 32),
        "constants": {"teacher": teacher},
    }


def sequence_outgrows_its_position_table():
    """index-out-of-range: a start token makes the sequence longer than the table of positions."""
    vocabulary, length, start = 20, 10, 0

    class LanguageModel(eqx.Module):
        tokens: eqx.nn.Embedding
        positions: jax.Array
        head: eqx.nn.Linear

        def __init__(self, key):
            k1, k2, k3 = jr.split(key, 3)
            self.tokens = eqx.nn.Embedding(vocabulary, 12, key=k1)
            self.positions = 0.1 * jr.normal(k2, (length, 12))
            self.head = eqx.nn.Linear(12, vocabulary, key=k3)

        def __call__(self, ids):
            h = jax.vmap(self.tokens)(ids) + self.positions[jnp.arange(len(ids))]  # bug
            return jax.vmap(self.head)(jnp.tanh(h))

    def loss_fn(model, ids):
        inputs = jnp.pad(ids, ((0, 0), (1, 0)), constant_values=start)
        labels = jnp.pad(ids, ((0, 0), (0, 1)), constant_values=start)
        logits = jax.vmap(model)(inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    text = np.random.default_rng(5).integers(1, vocabulary, (128, length), dtype=np.int32)
    optim = optax.adamw(1e-3)
    return {
        "step_fn": jh.make_step(loss_fn, optim),
        "state": jh.make_state(LanguageModel(jr.key(5)), optim),
        "batches": jh.epochs(text, 8),
    }


def initializer_centred_after_scaling():
    """dead-units: a missing bracket makes all weights negative, and the pixels are positive."""

    class Dense(eqx.Module):
        weight: jax.Array
        bias: jax.Array

        def __init__(self, fan_in, fan_out, key):
            scale = fan_in**-0.5
            self.weight = jr.uniform(key, (fan_out, fan_in)) * scale - 0.5  # bug
            self.bias = jnp.zeros(fan_out)

        def __call__(self, x):
            return jnp.maximum(self.weight @ x + self.bias, 0.0)

    def loss_fn(model, pixels, labels):
        hidden, head = model
        logits = jax.vmap(lambda x: head(hidden(x)))(pixels.astype(jnp.float32) / 255)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    rng = np.random.default_rng(6)
    pixels = rng.integers(0, 256, (192, 16), dtype=np.uint8)
    labels = pixels[:, :3].argmax(axis=1).astype(np.int32)
    k1, k2 = jr.split(jr.PRNGKey(6))
    optim = optax.sgd(0.1, momentum=0.9)
    return {
        "step_fn": _step_of(loss_fn, optim),
        "state": _state((Dense(16, 32, k1), eqx.nn.Linear(32, 3, key=k2)), optim),
        "batches": jh.epochs((pixels, labels), 24),
    }
