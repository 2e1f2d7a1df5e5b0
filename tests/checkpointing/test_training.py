"""Checkpoints as a job takes, keeps and resumes them."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxhooks as jh
from jaxhooks.errors import CheckpointError
from tests import probe
from tests.checkpointing.stored import flip, folders, largest_file, truncate
from tests.cluster.processes import ROOT


def train(workdir, steps, *hooks, every_steps=4, job=None, **retention):
    saver = jh.CheckpointSaverHook(every_steps=every_steps, **retention)
    settings = {"steps": steps, "workdir": workdir, "default_hooks": False} | (job or {})
    return probe.train(hooks=[*hooks, saver], **settings)


class Diary(jh.Hook):
    """Changes its state in place."""

    def __init__(self):
        self.steps = []

    def after_run(self, ctx, run):
        self.steps.extend(run.steps.tolist())

    def get_state(self):
        return self.steps

    def set_state(self, saved):
        self.steps = saved


@pytest.mark.slow
def test_each_checkpoint_of_a_large_donated_state_holds_its_own_step(tmp_path):
    job = {
        "state": lambda: jnp.zeros(12_500_000),
        "step_fn": lambda state, batch: (state + 1, {"loss": state[0]}),
    }
    train(tmp_path, 3, Diary(), every_steps=1, job=job)
    for step in (3, 2, 1):
        assert (np.asarray(jh.restore(tmp_path, step=step)) == step).all()
        train(tmp_path, step, diary := Diary(), job=job)
        assert diary.steps == list(range(1, step + 1))
        (tmp_path / f"checkpoints/{step}").rename(tmp_path / f"seen {step}")


@pytest.mark.parametrize(
    ("given", "place"),
    [("runs/a", "here/runs/a"), ("~/a", "home/a"), (Path("my run [1]/été"), "here/my run [1]/été")],
)
def test_a_workdir_is_resolved_once_at_the_start(tmp_path, monkeypatch, given, place):
    for name in ("here", "there"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    train(given, 8, jh.CallbackHook(lambda ctx: os.chdir(tmp_path / "there"), every_steps=2))
    assert jh.checkpoints(tmp_path / place) == [0, 4, 8]
    assert not any((tmp_path / "there").iterdir())
    assert int(jh.restore(tmp_path / place)["hash"]) == probe.hash_after(8)


def tear(file):
    folder = next(parent for parent in file.parents if parent.name == "12")
    (folder / "manifest.json").unlink()
    folder.rename(folder.with_name("12.saving"))


@pytest.mark.parametrize("damage", [tear, truncate, Path.unlink, flip])
def test_a_job_resumes_from_before_the_damage_and_saves_that_step_again(tmp_path, damage):
    train(tmp_path, 12)
    damage(largest_file(tmp_path, 12))
    began = []
    with pytest.warns(UserWarning, match="step 12 (is damaged|was cut short)"):
        result = train(
            tmp_path, 12, jh.CallbackHook(lambda ctx: began.append(ctx.step), every_steps=1)
        )
    assert began == [9, 10, 11, 12]
    for state in (result.state, jh.restore(tmp_path, step=12)):
        assert int(state["hash"]) == probe.hash_after(12)
    assert folders(tmp_path) == {"0", "4", "8", "12", "12.torn" if damage is tear else "12.damaged"}


def test_a_job_with_no_readable_checkpoint_does_not_start_over(tmp_path):
    train(tmp_path, 4, keep=1)
    flip(largest_file(tmp_path, 4))
    with pytest.raises(CheckpointError, match="holds no readable checkpoint"):
        train(tmp_path, 8)
    assert folders(tmp_path) == {"4"}


def test_a_changed_state_is_refused_with_every_difference(tmp_path):
    def job(**leaves):
        def step(state, batch):
            return state | {"n": state["n"] + 1}, {"loss": state["n"]}

        return {"state": {"n": 0, "layer": leaves}, "step_fn": step}

    one = np.ones(2, np.float32)
    train(tmp_path, 1, job=job(removed=one, reshaped=one, cast=one))
    with pytest.raises(ValueError, match="does not match the checkpoint of step 1") as caught:
        train(tmp_path, 2, job=job(added=one, reshaped=one[None], cast=one.astype(jnp.bfloat16)))
    assert str(caught.value).splitlines()[1:-1] == [
        "  layer/cast: float32[2] in the checkpoint, bfloat16[2] here",
        "  layer/removed: float32[2] in the checkpoint, absent here",
        "  layer/reshaped: float32[2] in the checkpoint, float32[1,2] here",
        "  layer/added: absent in the checkpoint, float32[2] here",
    ]
    assert folders(tmp_path) == {"0", "1"}


def test_a_job_saved_on_eight_devices_resumes_on_two_and_on_one(tmp_path, mesh_of):
    for devices, steps in [(8, 3), (2, 5), (1, 7)]:
        mesh = mesh_of(devices)
        state = probe.state() | {"w": np.arange(8, dtype=np.float32)}
        job = {"mesh": mesh, "state": state, "sharding": [("w", jax.P("data")), (".*", None)]}
        result = train(tmp_path, steps, job=job)
        assert result.state["w"].sharding.device_set == set(mesh.devices.flat)
        assert result.state["w"].addressable_shards[0].data.shape == (8 // devices,)
    whole = probe.train(state=state, steps=7, default_hooks=False)
    jax.tree.map(np.testing.assert_array_equal, result.state, whole.state)


def test_odd_leaves_come_back_as_they_were(tmp_path):
    odd = {"empty": np.zeros((0, 4), np.float32), "half": jnp.full(3, 1.5, jnp.bfloat16)}
    odd |= {"none": None, "nothing": {}, "int": 7, "text": "adam", "function": jax.nn.relu}

    def step(state, batch):
        return state | {"n": state["n"] + 1}, {"loss": state["n"]}

    job = {"state": odd | {"n": 0}, "step_fn": step}
    train(tmp_path, 1, job=job)
    resumed = train(tmp_path, 2, job=job).state
    with_like, without = jh.restore(tmp_path, job["state"]), jh.restore(tmp_path)
    for state in (resumed, with_like, without):
        assert (state["empty"].shape, state["half"].dtype) == ((0, 4), jnp.bfloat16)
        assert state["half"].tolist() == [1.5] * 3
        assert [state[name] for name in ("none", "nothing", "int", "text", "n")] == [
            None,
            {},
            7,
            "adam",
            2,
        ]
    assert resumed["function"] is with_like["function"] is jax.nn.relu
    assert type(with_like["int"]) is type(without["int"]) is int


def test_a_hook_can_warm_start_from_part_of_another_job(tmp_path):
    donor = train(tmp_path / "old", 4).state

    class WarmStart(jh.Hook):
        def begin(self, ctx):
            ctx.replace_state(ctx.state | jh.restore(tmp_path / "old", {"w": ctx.state["w"]}))

    result = train(tmp_path / "new", 1, WarmStart())
    np.testing.assert_array_equal(result.state["w"], donor["w"] / 2 + 1)
    assert result.state["count"] == 1


def score(values):
    """Adds a metric at the steps that `values` has, as an evaluation does."""

    def add(ctx):
        if ctx.step in values:
            ctx.metrics["eval/loss"] = values[ctx.step]

    return jh.CallbackHook(add, every_steps=1)


@pytest.mark.parametrize(
    ("retention", "kept"),
    [
        ({}, [3, 4, 5, 6, 7]),
        ({"keep": None}, [0, 1, 2, 3, 4, 5, 6, 7]),
        ({"keep": 2, "keep_every": 3}, [0, 3, 6, 7]),
        ({"keep": 2, "keep_best": "eval/loss"}, [2, 6, 7]),
        ({"keep": 2, "keep_best": "eval/loss", "best": "max"}, [5, 6, 7]),
    ],
)
def test_retention_holds_across_a_resume(tmp_path, retention, kept):
    scores = score({1: float("nan"), 2: 0.5, 3: 0.5, 5: 0.9})
    for steps in (4, 7):
        train(tmp_path, steps, scores, every_steps=1, **retention)
    assert folders(tmp_path) == set(map(str, kept))


@pytest.mark.parametrize("every_steps", [None, 3])
def test_each_multiple_that_is_to_be_kept_is_saved_whatever_the_schedule(tmp_path, every_steps):
    for steps in (5, 14):
        train(tmp_path, steps, keep=1, keep_every=4, every_steps=every_steps)
    assert jh.checkpoints(tmp_path) == [0, 4, 8, 12, 14]


@pytest.mark.parametrize("keep", [1, 5])
def test_a_misspelt_best_metric_warns_once_and_deletes_nothing(tmp_path, keep):
    with pytest.warns(UserWarning, match="keep_best='los'.* metrics of step . are: 'loss'") as seen:
        train(tmp_path, 3, every_steps=1, keep=keep, keep_best="los", best="min")
    assert len(seen) == 1
    assert jh.checkpoints(tmp_path) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keep": 0}, "keep must be a whole number of at least 1, but is 0"),
        ({"keep_every": 2.5}, "keep_every must be a whole number of at least 1, but is 2.5"),
        ({"keep_best": True}, "keep_best must be the name of a metric, but is True"),
        ({"best": "lowest"}, "best must be one of 'min', 'max', but is 'lowest'"),
    ],
)
def test_bad_retention_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jh.CheckpointSaverHook(every_steps=1, **arguments)


def test_files_that_are_not_ours_are_never_deleted(tmp_path):
    train(tmp_path, 4)
    theirs = ["notes.txt", "checkpoints/7", "checkpoints/best/a", "checkpoints/004/a"]
    theirs += ["checkpoints/4/tokenizer.json", "checkpoints/1/weights.npz"]
    for name in theirs:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    for steps in (8, 12):
        train(tmp_path, steps, keep=1)
    assert [(tmp_path / name).read_text() for name in theirs] == theirs
    assert jh.checkpoints(tmp_path) == [12]


@pytest.mark.slow
def test_a_job_that_is_killed_again_and_again_ends_in_the_same_bits():
    command = [sys.executable, "-m", "benchmarks.soak", "--kills", "4"]
    soak = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert soak.returncode == 0, soak.stdout + soak.stderr
    assert soak.stdout.endswith("The same bits.\n")


def test_the_best_evaluated_step_is_kept_although_no_save_is_due_there(tmp_path):
    def distance_from_six(state, batch):
        return {"loss": jnp.abs(state["count"] - 6.0)}

    evaluation = jh.EvalHook(distance_from_six, probe.batches(1), every_steps=3)
    train(tmp_path, 10, evaluation, every_steps=2**10, keep=1, keep_best="eval/loss")
    assert jh.checkpoints(tmp_path) == [6, 10]
