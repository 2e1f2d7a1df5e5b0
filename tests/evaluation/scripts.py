"""What other processes run for these tests."""

import collections
import os
import signal
import sys
import threading

import jax
import numpy as np

import jaxhooks as jh
from jaxhooks.errors import Interrupted
from jaxhooks.evaluation.evaluator import Evaluation, Evaluator
from jaxhooks.evaluation.held_out import HeldOut
from tests import probe
from tests.cluster.processes import note
from tests.evaluation.scores import HELD_OUT, count

X = np.random.default_rng(0).normal(3, 2, 37).astype(np.float32)
Rows = collections.namedtuple("Rows", "x")

# For each process, the sizes of its batches.
SHARES = {
    "even": ([4, 4], [4, 4]),
    "short": ([4, 3], [4, 1]),
    "uneven": ([4], [4, 4, 4, 5]),
    "none on the chief": ([], [4, 3]),
    "many": ([0, *[2] * 9], [2] * 9),
}


def follow():
    """Prints each step that it evaluates. It is killed in the evaluation of step argv[2]."""

    def announce(sums):
        if sums["count"] == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)
        print(int(sums["count"]), flush=True)
        return sums

    def batches(done):
        return HELD_OUT

    print("ready", flush=True)
    jh.evaluate_checkpoints(
        count, probe.state, batches, sys.argv[1], reduce=announce, time_limit=400
    )


def moments(state, batch):
    x = jax.tree.leaves(batch)[0]
    return {"mean": x.mean() * state["w"].mean(), "sum": x.sum(), "rows": len(x), "least": x.min()}


def draw(state, batch, key):
    return {"draw": jax.random.uniform(key)}


def interrupted_and_run_again(mesh, stalls):
    """Process 0 alone is told to give up, while process 1 reads on or `stalls` for ever."""
    me, told, opened = jax.process_index(), threading.Event(), []

    def batches(done):
        opened.append(done)
        yield from [X[2 * me : 2 * me + 2]] * 70
        while len(opened) == 1:
            told.set()
            if me == 1 and stalls:
                threading.Event().wait()
            yield X[:2]

    held_out = HeldOut(batches, None, recurs=False)
    evaluator = Evaluator.of(Evaluation(moments, held_out, "mean", None, None), mesh)
    try:
        evaluator.run({"w": np.ones(4)}, {}, lambda: me == 0 and told.is_set())
    except Interrupted:
        return evaluator.run({"w": np.ones(4)}, {}).scores()["mean"]


def two_processes(folder):
    jh.initialize()
    me, mesh = jax.process_index(), jh.make_mesh()
    reduce = {"sum": "sum", "rows": "sum", "least": "min"}

    def share(name, wrap=lambda x: {"x": x}, process=me):
        sizes, start = SHARES[name][process], sum(SHARES[name][0]) * process
        ends = start + np.cumsum(sizes, dtype=int)
        return [wrap(X[end - size : end]) for end, size in zip(ends, sizes, strict=True)]

    def scores(batches, **settings):
        try:
            return jh.evaluate(moments, {"w": np.ones(4)}, batches, reduce=reduce, **settings)
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    def failing():
        yield {"x": X[4 * me : 4 * me + 4]}
        if me == 1:
            raise OSError("the disk is gone")
        yield {"x": X[4 * me : 4 * me + 4]}

    note(**{name: scores(share(name)) for name in SHARES})
    note(
        epochs=scores(jh.epochs(X, 12, epochs=1)),
        named=scores(share("uneven", Rows)),
        explicit=scores(share("short"), mesh=jax.make_mesh((4,), ("data",))),
        one_share=scores(share("uneven", process=1), mesh=jh.make_mesh(model=4)),
        hiding_other_mesh=scores(share("short"), mesh=jh.make_mesh(devices=jax.local_devices())),
        untold=scores(share("none on the chief", Rows)),
        unlike=scores([np.ones((2, 1 + me), np.float32)]),
        empty=scores([]),
        failing=scores(failing()),
    )

    note(draws=jh.evaluate(draw, None, None, steps=3))
    note(again=[interrupted_and_run_again(mesh, stalls) for stalls in (False, True)])

    def step(state, batch):
        return {"w": state["w"] + 1}, {"loss": 0.0}

    state, batches = {"w": np.zeros(4, np.float32)}, share("none on the chief")
    hooks = [
        jh.EvalHook(moments, batches, every_steps=1),
        jh.EarlyStoppingHook("eval/mean", patience=2, best="min"),
        jh.CheckpointSaverHook(at_end=True, keep=1, keep_best="eval/mean"),
    ]
    placed = {"mesh": mesh, "sharding": "fsdp"}
    result = jh.train(step, state, None, steps=9, workdir=folder / "run", hooks=hooks, **placed)
    followed = jh.evaluate_checkpoints(moments, state, batches, folder / "run", name="b", **placed)
    note(stop=result.step, followed={step: found["mean"] for step, found in followed.items()})
