"""Jobs for two processes. Starting processes is dear, so one pair runs all that can share it."""

import functools
import itertools
import os
import signal
import threading
import time
import traceback
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

import jaxhooks as jh
from jaxhooks.checkpointing import arrays
from tests import probe
from tests.cluster.processes import note
from tests.devices import model
from tests.summaries import readers

CASES = {}


def case(*variants):
    def register(function):
        for variant in variants:
            CASES[f"{function.__name__} {variant}"] = functools.partial(function, variant=variant)
        if not variants:
            CASES[function.__name__] = function

    return register


def run_cases(folder):
    jh.initialize()
    for name, function in CASES.items():
        if os.environ.get("ONLY", "") not in name:
            continue
        try:
            note(**{name: function(folder / name)})
        except BaseException:
            note(**{name: traceback.format_exc()})
        multihost_utils.sync_global_devices(name)


def me():
    return jax.process_index()


def batch(number, process, bad=()):
    spoiled = process == 1 and number in bad
    return {
        "id": np.full(2, number + 100 * process, np.uint32),
        "x": np.full(2, -1.0 if spoiled else 1.0, np.float32),
    }


def hash_of(numbers):
    """The hash after both processes' batches with these numbers."""
    return probe.hash_of(4 * number + 200 for number in numbers)


def batches(done=0, bad=()):
    return (batch(number, me(), bad) for number in itertools.count(done + 1))


def step(state, batch, rate=None):
    loss = jnp.log(batch["x"]).mean()
    return {"hash": state["hash"] * 31 + batch["id"].sum(), "w": state["w"] + loss}, {"loss": loss}


def start():
    return {"hash": np.uint32(0), "w": np.zeros(4, np.float32)}


def train(workdir, data=batches, **settings):
    """How the job ended, whether it returned or raised."""
    try:
        result = jh.train(step, start(), data, workdir=workdir, **{"steps_per_run": 4} | settings)
        ending = {"reason": result.stop_reason, "step": result.step}
        ending["hash"] = int(result.state["hash"])
    except BaseException as error:
        ending = {"error": f"{type(error).__name__}: {error}"}
    multihost_utils.sync_global_devices("trained")
    return ending | {"saved": workdir and jh.latest_checkpoint(workdir)}


class Saves(jh.Hook):
    def begin(self, ctx):
        self.steps = []

    def before_save(self, ctx):
        self.steps.append(ctx.step)


def on_process_1(method, act):
    """A hook that calls `act(ctx)` in `method`: once, on process 1, from step 6 on if it can."""
    done = []

    def call(self, ctx, *_):
        now = ctx if method == "feed" else ctx.step
        if me() == 1 and not done and (now >= 6 or method in ("begin", "on_compile")):
            done.append(act(ctx))
        return {"rate": 1.0} if method == "feed" else None

    return type("Meddler", (jh.Hook,), {method: call, "schedule": jh.Schedule(every_steps=6)})()


def meddling(where, act):
    """Settings with which process 1 calls `act` in a hook's method, or in the "data"."""

    def data(done):
        for number, item in enumerate(batches(done), done + 1):
            if me() == 1 and number == 7:
                act(None)
            yield item

    saver = jh.CheckpointSaverHook(every_steps=8)
    if where == "data":
        return {"data": data, "hooks": [saver]}
    return {"hooks": [on_process_1(where, act), saver]}


def fail(_):
    raise OSError("only here")


@case()
def uneven_data(workdir):
    return train(workdir, list(itertools.islice(batches(), (10, 13)[me()])))


@case()
def uneven_shapes(workdir):
    data = list(itertools.islice(batches(), 6))
    data[5] = jax.tree.map(lambda leaf: np.tile(leaf, 1 + me()), data[5])
    return train(workdir, data)


@case("steps", "seed", "hooks", "workdir")
def unlike(workdir, variant):
    chiefs_own = {
        "steps": 5,
        "seed": 1,
        "hooks": [jh.CallbackHook(print, every_steps=2)],
        "workdir": workdir,
    }
    settings = {"workdir": None, "steps": 4} | ({variant: chiefs_own[variant]} if me() == 0 else {})
    return train(**settings)["error"]


@case()
def slow_data(workdir):
    def data(done):
        for number, item in enumerate(batches(done)):
            time.sleep(0.05 * (number % 7 == 3 * me()))
            yield item

    return train(None, data, steps=30, steps_per_run="auto")


@case()
def skewed_clock(workdir):
    ticker, saves = probe.Ticker((0.125, 9.0)[me()]), Saves()
    hooks = [ticker, saves, jh.CheckpointSaverHook(every_secs=1)]
    return train(workdir, steps=24, hooks=hooks, clock=ticker) | {"saves": saves.steps}


@case()
def requests(workdir):
    saves = Saves()
    hooks = [
        on_process_1("at_pause", lambda ctx: ctx.request_save()),
        jh.CallbackHook(lambda ctx: me() == 1 and ctx.request_stop("bored"), every_steps=9),
        saves,
    ]
    return train(workdir, hooks=hooks) | {"saves": saves.steps}


@case("data", "begin", "feed", "after_run", "before_save", "end")
def failure(workdir, variant):
    return train(workdir, steps=12, **meddling(variant, fail))


@case("data", "after_run", "after_save")
def sigterm(workdir, variant):
    first = train(workdir, **meddling(variant, lambda _: os.kill(os.getpid(), signal.SIGTERM)))
    return [first, train(workdir, steps=(first["saved"] or 0) + 5)]


@case()
def ctrl_c(workdir):
    return train(workdir, **meddling("at_pause", lambda _: signal.raise_signal(signal.SIGINT)))


class Counter:
    """An iterator whose state means nothing to the other process."""

    def __init__(self):
        self.number = 100 * me()

    def __iter__(self):
        return self

    def __next__(self):
        self.number += 1
        return batch(self.number, 0)

    def get_state(self):
        return {"number": self.number}

    def set_state(self, state):
        self.number = state["number"]


@case()
def iterators(workdir):
    return [train(workdir, Counter(), steps=steps) for steps in (70, 75)]


@case("raise", "stop", "skip", "rollback")
def nan(workdir, variant):
    hooks = [jh.NanTensorHook(action=variant), jh.CheckpointSaverHook(every_steps=4)]
    return train(workdir, functools.partial(batches, bad={7}), steps=10, hooks=hooks)


def raising_step(state, batch):
    def check(largest):
        if largest == 107:
            raise ZeroDivisionError("batch 7")
        return largest

    largest = batch["id"].max()
    checked = jax.pure_callback(check, jax.typeof(largest), largest)
    return step(state, batch | {"id": batch["id"] + checked - largest})


@case()
def raising(workdir):
    try:
        jh.train(raising_step, start(), batches, workdir=workdir, steps=20, steps_per_run=4)
    except Exception as error:
        said = [type(error).__name__, str(error), *getattr(error, "__notes__", ())]
    multihost_utils.sync_global_devices("trained")
    failed = jh.debug.load_failed_step(workdir)
    return [" ".join(said), jh.latest_checkpoint(workdir), failed.step]


def said_by(work):
    try:
        return work()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        multihost_utils.sync_global_devices("tried")


@case()
def made_up(workdir):
    """The callback runs on one process, and the other would get its zeros."""
    data, losses = [batch(number, me()) for number in range(5, 9)], []

    def score(_, batch):
        return {"hash": raising_step(start(), batch)[0]["hash"]}

    def loop():
        with jh.Loop(raising_step, start()) as job:
            losses.extend(float(job.advance(each)["loss"]) for each in data)

    def predict():
        return list(jh.predict(lambda _, x: x["id"] + score(_, x)["hash"], None, data[:3]))

    said = map(said_by, [loop, lambda: jh.evaluate(score, None, data[:3]), predict])
    return [*said, len(losses)]


@case()
def too_wide(workdir):
    """Only process 1 has the value, in its seventh batch."""
    data = [batch(number, me()) for number in range(1, 10)]
    data = [each | {"id": each["id"].astype(np.uint64)} for each in data]
    data[6]["id"][0] += me() * 2**32
    results = []
    return [
        train(workdir, data),
        said_by(lambda: jh.evaluate(lambda _, x: {"id": x["id"].max()}, None, data)),
        said_by(lambda: results.extend(jh.predict(lambda _, x: x["id"], None, data))),
        len(results),
    ]


@case("0", "1")
def failed_save(workdir, variant):
    """The save of step 4 fails once on that process, and a rollback needs it."""
    finish, failures = arrays.ArrayWrite.finish, []

    def fail_once(write):
        finish(write)
        if me() == int(variant) and threading.current_thread().name[-2:] == "-4" and not failures:
            failures.append(True)
            raise OSError("once")

    hooks = [jh.NanTensorHook(action="rollback"), jh.CheckpointSaverHook(every_steps=4)]
    with mock.patch.object(arrays.ArrayWrite, "finish", fail_once):
        return train(workdir, functools.partial(batches, bad={7}), steps=10, hooks=hooks)


@case()
def interrupted_evaluation(workdir):
    def held_out(done):
        for number in itertools.count():
            if me() == 1 and number == 3:
                os.kill(os.getpid(), signal.SIGTERM)
            yield batch(number, me())

    evaluate = jh.EvalHook(lambda state, batch: {"x": 1.0}, held_out, steps=10**9, every_steps=6)
    return train(workdir, hooks=[evaluate])


@case()
def straggler(workdir):
    def data(done):
        for item in batches(done):
            time.sleep(0.05 * me())
            yield item

    tracker = readers.Recorder()
    with mock.patch("jaxhooks.cluster.stragglers._LEAST_SECS", 0.2):
        train(None, data, steps=30, writers=[tracker])
    return [
        call[2] for call in tracker.calls if call[0] == "scalars" and "hosts/slowest" in call[2]
    ]


@case()
def faulty_device(workdir):
    def drift(w, count):
        return w + (jax.lax.axis_index("data") == 3) * (count > 5)

    def faulty(state, batch):
        w = jax.shard_map(drift, out_specs=jax.P(), in_specs=jax.P(), check_vma=False)
        return state | {"w": w(state["w"], batch["id"].min())}, {"loss": 0.0}

    saver = jh.CheckpointSaverHook(every_steps=4)
    try:
        jh.train(faulty, start(), batches, workdir=workdir, hooks=[saver])
    except jh.CheckpointError as error:
        return [str(error), jh.latest_checkpoint(workdir)]


@case()
def slurms_warning(workdir):
    (folder := workdir.with_name(f"bin {me()}")).mkdir()
    (folder / "scontrol").write_text(
        f'#!/bin/sh\necho "$@" $(ls "{workdir}/checkpoints") >"$0.said"'
    )
    (folder / "scontrol").chmod(0o755)
    with mock.patch.dict(os.environ, SLURM_JOB_ID="77", PATH=f"{folder}:{os.environ['PATH']}"):
        ending = train(
            workdir, **meddling("at_pause", lambda _: signal.raise_signal(signal.SIGUSR1))
        )
    return ending | {"said": [path.read_text() for path in folder.glob("*.said")]}


@case()
def own_loop(workdir):
    with jh.Loop(step, start(), workdir=workdir) as loop:
        for item in itertools.islice(batches(), 5):
            loop.advance(item)
        return int(loop.state["hash"])


@case("split", "shared", "scattered")
def rows(workdir, variant):
    """Trains the model with the processes owning halves, all, or every other quarter of a batch."""
    mesh = {
        "split": jh.make_mesh(model=2),
        "shared": jh.make_mesh(model=4),
        "scattered": Mesh(np.array(jax.devices())[[0, 2, 3, 1]], ("data",)),
    }[variant]
    sharding = "fsdp" if variant == "scattered" else model.RULES
    workdir = workdir if variant == "split" else None
    state = model.init() if variant == "scattered" else model.init  # its key is hard to place
    result = model.train(state=state, steps=6, workdir=workdir, mesh=mesh, sharding=sharding)
    return {"shard": jh.data_shard(mesh), "loss": float(result.metrics["loss"])}


@case()
def begun_alone(workdir):
    return float(model.train(steps=6, workdir=workdir, sharding="fsdp").metrics["loss"])


@case()
def evaluation(workdir):
    data = [{"x": np.full(2, 10.0 * me() + number, np.float32)} for number in range(3)]
    hook = jh.EvalHook(lambda state, batch: {"x": batch["x"].mean()}, data, every_steps=2)
    return float(jh.train(step, start(), batches, steps=2, hooks=[hook]).metrics["eval/x"])


@case()
def uneven_mesh(workdir):
    try:
        return jh.data_shard(jh.make_mesh(devices=jax.devices()[:3]))
    except ValueError as error:
        return str(error)


def _train_for_ever(folder, **settings):
    jh.initialize()
    jh.train(step, start(), settings.pop("data", batches), workdir=folder / "run", **settings)


def raise_on_process_1(folder):
    _train_for_ever(folder, **meddling("at_pause", fail))


def terminate_process_1(folder):
    """At a moment that no hook chooses."""
    timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGTERM])
    _train_for_ever(folder, hooks=[on_process_1("at_pause", lambda _: timer.start())])


def interrupt_process_1_twice(folder):
    def twice(_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    _train_for_ever(folder, **meddling("after_save", twice))
