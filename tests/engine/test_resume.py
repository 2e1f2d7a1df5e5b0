"""An interrupted job equals an uninterrupted one."""

import contextlib
import gc
import weakref

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxhooks as jh
from tests import probe

IDS = np.arange(1, 81, dtype=np.uint32)  # ten batches an epoch


def grain_dataset(batch_size=8, threads=0):
    rows = grain.MapDataset.source(IDS.tolist()).shuffle(seed=1).repeat().map(np.uint32)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=8 * threads)
    return rows.to_iter_dataset(options).batch(batch_size).map(lambda ids: {"id": ids})


def epochs():
    return jh.epochs({"id": IDS}, 8, epochs=3)


class Loader:
    """Keeps its state itself, as PyTorch's stateful loaders do, and changes it in place."""

    def __init__(self):
        self.state = {"next": np.array([1])}

    def __iter__(self):
        while True:
            self.state["next"] += 1
            yield probe.batch(self.state["next"][0] - 1)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = {"next": np.array(state["next"])}


SOURCES = {
    "epochs": epochs,
    "list": lambda: list(epochs()),
    "function": lambda: lambda done: list(epochs())[done:],
    "generator": lambda: (batch for batch in epochs()),
    "grain": grain_dataset,
    "grain iterator": lambda: iter(grain_dataset()),
    "grain with prefetch": lambda: grain.experimental.ThreadPrefetchIterDataset(
        grain_dataset(threads=2), prefetch_buffer_size=4
    ),
    "state_dict": Loader,
}


@pytest.mark.parametrize("name", SOURCES)
def test_the_data_goes_on_after_the_last_batch_that_was_trained_on(name, tmp_path):
    class Stop(jh.Hook):  # so that the prefetcher has read ahead, not knowing where the job ends
        def begin(self, ctx):
            ctx.pause_at(stop)

        def at_pause(self, ctx):
            ctx.request_stop()

    for stop in (17, 20, 26):
        skips = name == "generator" and stop > 17
        warns = pytest.warns(UserWarning, match="repeats itself")
        with warns if skips else contextlib.nullcontext():
            result = probe.train(SOURCES[name](), steps=30, workdir=tmp_path, hooks=[Stop()])

    source = SOURCES[name]()
    batches = iter(source(0) if callable(source) else source)
    assert result.state["hash"] == probe.hash_of(next(batches)["id"].max() for _ in range(26))
    getattr(batches, "close", lambda: None)()


def test_a_stateful_source_is_repositioned_and_not_read_again(tmp_path):
    probe.train(Loader(), steps=5000, workdir=tmp_path)
    restored = []
    loader = Loader()
    loader.load_state_dict = lambda state: (
        restored.append(state) or Loader.load_state_dict(loader, state)
    )
    result = probe.train(loader, steps=5001, workdir=tmp_path)
    assert restored[0]["next"] > 3900
    assert result.state["hash"] == probe.hash_after(5001)


def test_a_grain_pipeline_of_another_batch_size_is_refused(tmp_path):
    probe.train(grain_dataset(8), steps=3, workdir=tmp_path)
    with pytest.raises(ValueError, match="batches that had 8 rows, and these have 4"):
        probe.train(grain_dataset(4), steps=4, workdir=tmp_path)


def test_batches_that_end_before_the_position_warn(tmp_path):
    probe.train(steps=5, workdir=tmp_path)
    with pytest.warns(UserWarning, match="trained on 5 batches, but `batches` has only 3"):
        assert probe.train(probe.batches(3), workdir=tmp_path).stop_reason == "data"


def test_a_finished_job_does_no_step_and_no_save_and_gives_its_result_again(tmp_path):
    first = probe.train(steps=5, workdir=tmp_path)
    saves, recorder = [], probe.Recorder()
    recorder.before_save = saves.append
    again = probe.train(lambda done: 1 / 0, steps=5, workdir=tmp_path, hooks=[recorder])
    assert (again.step, again.metrics, recorder.steps, saves) == (5, first.metrics, [], [])
    probe.assert_same_bits(again.state, first.state)


class Calls(nnx.Variable):
    pass


class Net(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.calls = Calls(jnp.zeros((), jnp.int32))

    def __call__(self, x):
        self.calls[...] += 1
        return self.dropout(self.norm(self.linear(x)))


@pytest.mark.slow
def test_an_nnx_job_with_dropout_batch_norm_and_a_warm_up_resumes_bit_for_bit(mesh, tmp_path):
    optimizer = optax.adam(optax.linear_schedule(0, 0.1, 10))

    def build():
        model = Net(nnx.Rngs(0))
        return model, nnx.Optimizer(model, optimizer, wrt=nnx.Param)

    def step(state, batch, key):
        noise = jax.random.normal(key, batch.shape)
        loss, grads = nnx.value_and_grad(lambda m: ((m(batch) - noise) ** 2).mean())(state[0])
        state[1].update(state[0], grads)
        return state, {"loss": loss, "noise": noise[0, 0]}

    def train(steps, workdir):
        data = jh.epochs(np.random.default_rng(0).normal(size=(40, 4)), 8)
        history = jh.HistoryHook()
        # Switching the view to evaluation must not reach the state that trains.
        hooks = [history, jh.CallbackHook(lambda ctx: ctx.state[0].eval(), every_steps=3)]
        settings = {"steps": steps, "workdir": workdir, "seed": 3, "hooks": hooks, "mesh": mesh}
        return jh.train(step, build, data, **settings).state, history.metrics["noise"]

    (whole, noises), (_, first), (resumed, rest) = (
        train(12, None),
        *(train(n, tmp_path) for n in (5, 12)),
    )
    probe.assert_same_bits(resumed, whole)
    assert first + rest == noises
    assert (len(set(noises)), resumed[0].calls[...]) == (12, 12)


class Patience(jh.Hook):
    """Stops at the third pause in a row at which the loss has not fallen. Here it never does."""

    schedule = jh.Schedule(every_steps=4)

    def __init__(self):
        self.losses = []

    def at_pause(self, ctx):
        self.losses.append(float(ctx.metrics["loss"]))
        if len(self.losses) - 1 - np.argmin(self.losses) >= 3:
            ctx.request_stop("patience")

    def get_state(self):
        return self.losses

    def set_state(self, saved):
        self.losses = saved


@pytest.mark.parametrize("order", [1, -1])
def test_hook_state_resumes_whether_listed_before_or_after_the_saver(order, tmp_path):
    for steps in (12, 100):
        patience = Patience()
        hooks = [patience, jh.CheckpointSaverHook(every_steps=4)][::order]
        result = probe.train(steps=steps, workdir=tmp_path, hooks=hooks)
    assert (result.step, result.stop_reason, patience.losses) == (16, "patience", [4, 8, 12, 16])


def test_hooks_and_devices_may_differ_from_one_start_to_the_next(mesh_of, tmp_path):
    probe.train(steps=5, workdir=tmp_path, hooks=[Patience()], mesh=mesh_of(8))
    result = probe.train(steps=9, workdir=tmp_path, default_hooks=False, mesh=mesh_of(2))
    assert result.state["hash"] == probe.hash_after(9)


def test_a_leaf_that_began_infinite_may_be_so_again_after_a_resume(tmp_path):
    def step(best, batch):
        return jnp.where(batch["id"].max() % 2 == 0, jnp.inf, 1.0), {"loss": 0.0}

    for steps in (1, 2):
        result = probe.train(step_fn=step, state=jnp.inf, steps=steps, workdir=tmp_path)
    assert (result.state, jh.latest_checkpoint(tmp_path)) == (jnp.inf, 2)


def test_a_spoiled_state_is_not_saved_even_without_the_nan_guard(tmp_path):
    def step(state, batch):
        return {"w": state["w"] / (8 - batch["id"].max())}, {"loss": 0.0}

    settings = {"default_hooks": False, "hooks": [jh.CheckpointSaverHook(every_steps=4, keep=1)]}
    with pytest.raises(jh.NanLossDuringTrainingError, match=r"step 8 .* in state\['w'\]"):
        probe.train(step_fn=step, state={"w": 1.0}, steps=20, workdir=tmp_path, **settings)
    assert probe.saved_steps(tmp_path) == [4]


@pytest.mark.slow
def test_a_resume_holds_no_more_device_memory_than_a_fresh_start(tmp_path):
    size, live = 200 << 20, []

    def measure(ctx):
        gc.collect()
        buffers = {
            x.unsafe_buffer_pointer(): x.nbytes for x in jax.live_arrays() if x.nbytes > size / 9
        }
        live.append(sum(buffers.values()))

    def step(state, batch):
        return [leaf + 1 for leaf in state], {"loss": 0.0}

    def build():
        return [jnp.zeros(size // 16) for _ in range(4)]

    for steps in (2, 4):
        hook = jh.CallbackHook(measure, every_steps=2)
        hook.begin = measure
        probe.train(None, step_fn=step, state=build, steps=steps, workdir=tmp_path, hooks=[hook])
    assert live[0] == live[2] == size
    assert live[3] == size


@pytest.mark.parametrize("has_workdir", [False, True])
def test_a_job_that_has_ended_lets_go_of_its_loader_at_once(has_workdir, tmp_path):
    """Left to the collector, a PyTorch loader waits 5 s for each worker, wherever that strikes."""

    class Loader(list):
        pass

    probe.train(steps=1, workdir=tmp_path / "imports")  # whose frames the collector must free
    loader = Loader([np.ones(8)] * 3)
    alive, workdir = weakref.ref(loader), tmp_path / "job" if has_workdir else None
    gc.disable()
    try:
        jh.train(lambda n, batch: (n + batch.sum(), {"loss": n}), 0.0, loader, workdir=workdir)
        del loader
        assert alive() is None
    finally:
        gc.enable()
