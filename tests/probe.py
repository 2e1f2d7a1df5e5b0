"""A tiny job whose result changes if any batch is repeated, skipped or reordered."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxhooks as jh

ROWS = 8


def batch(number, rows=ROWS):
    """Batch `number`, counted from 1, so that step N trains on batch N."""
    return {"id": np.full(rows, number, np.uint32)}


def batches(count):
    return [batch(number) for number in range(1, count + 1)]


def batches_from(done):
    return map(batch, itertools.count(done + 1))


def state():
    return {"hash": np.uint32(0), "count": 0, "w": np.zeros(4, np.float32)}


def step(state, batch):
    """Its loss is the batch's number."""
    number = batch["id"].max()
    new = {
        "hash": state["hash"] * 31 + number,
        "count": state["count"] + 1,
        "w": state["w"] / 2 + number.astype(jnp.float32),
    }
    return new, {"loss": number.astype(jnp.float32)}


def hash_of(numbers):
    """`state["hash"]` after the batches with these numbers."""
    value = 0
    for number in numbers:
        value = (value * 31 + int(number)) % 2**32
    return np.uint32(value)  # JAX will not compare an array with so large a Python int


def hash_after(steps):
    return hash_of(range(1, steps + 1))


def train(data=batches_from, *, step_fn=step, **settings):
    """`jh.train` of the probe, on one device unless a mesh is given."""
    if "mesh" not in settings:
        settings["mesh"] = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))
    return jh.train(step_fn, settings.pop("state", state()), data, **settings)


class Clock:
    """A clock that moves only when it is told to."""

    def __init__(self):
        self.time = 0.0

    def __call__(self):
        return self.time


class Ticker(jh.Hook):
    """Moves a clock on as each run finishes. Give it as `clock=`, and list it first in `hooks=`.

    It reads the steps that are finished on the engine's word, which changes before timers are
    looked at and hooks are called.
    """

    def __init__(self, secs_per_step):
        self.secs_per_step = secs_per_step
        self.ctx = None

    def begin(self, ctx):
        self.ctx, self.start = ctx, ctx.step

    def __call__(self):
        return (self.ctx.step - self.start) * self.secs_per_step if self.ctx else 0.0


class Recorder(jh.Hook):
    """Notes every step that reaches `after_run`, without causing a pause."""

    def __init__(self, **schedule):
        self.schedule = jh.Schedule(**schedule) if schedule else None

    def begin(self, ctx):
        self.runs, self.due = [], []

    def after_run(self, ctx, run):
        self.runs.append(run.steps.tolist())
        self.due += run.due.tolist()

    @property
    def steps(self):
        return [step for run in self.runs for step in run]


class Pauser(jh.Hook):
    """Notes the step and the state's hash at each of its pauses."""

    def __init__(self, **schedule):
        self.schedule = jh.Schedule(**schedule)

    def begin(self, ctx):
        self.hashes = {}
        self.steps = []

    def at_pause(self, ctx):
        self.steps.append(ctx.step)
        self.hashes[ctx.step] = int(ctx.state["hash"])


def saved_steps(workdir):
    folder = workdir / "checkpoints"
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    return sorted(int(name) for name in names if name.isdigit())


def assert_same_bits(tree, other):
    def bits(leaf):
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()

    assert [bits(x) for x in jax.tree.leaves(tree)] == [bits(x) for x in jax.tree.leaves(other)]
