"""The first step, leaf and line at which two jobs differ."""

import functools
import inspect
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from click.testing import CliRunner
from hypothesis import given, settings, strategies as st

import jaxhooks as jh
from jaxhooks.cli import main
from jaxhooks.cli.demo import job as demo
from tests import probe
from tests.debug.past import jobs


def old(state, batch, turn=0):
    x = batch["id"].mean() / 100
    hidden = jnp.tanh(state["w"] - x)
    scale = jnp.where(state["count"] + 1 >= turn, 0.5, 0.25)  # the line
    return {"w": state["w"] - scale * hidden, "count": state["count"] + 1}, {"loss": x}


def new(state, batch, turn=0):
    count = state["count"] + 1
    hidden = jnp.tanh(-(batch["id"].mean() / 100) + state["w"])  # the same, by another way
    scale = jnp.where(count >= turn, 0.51, 0.25)  # the line
    return {"count": count, "w": state["w"] - scale * hidden}, {"loss": batch["id"].mean() / 100}


def line_of(function, mark="# the line"):
    lines, first = inspect.getsourcelines(function)
    return inspect.getfile(function), first + next(i for i, x in enumerate(lines) if mark in x)


def job(step_fn=old, **settings):
    state = {"w": np.arange(3, dtype=np.float32), "count": 0}
    given = {"step_fn": step_fn, "state": state, "batches": probe.batches_from}
    return given | {"mesh": jobs.one_device()} | settings


@settings(max_examples=4)
@given(turn=st.integers(1, 300), is_generator=st.booleans())
def test_it_finds_the_step_the_leaf_and_the_line_in_each(turn, is_generator):
    a, b = (
        job(
            fn,
            constants={"turn": turn},
            batches=probe.batches_from(0) if is_generator else probe.batches_from,
        )
        for fn in (old, new)
    )
    found = jh.debug.diff(a, b, steps=300)
    assert (found.step, found.leaf, found.cause) == (turn, "state['w']", "step")
    assert found.lines == (line_of(old), line_of(new))
    assert "0.51, 0.25)" in str(found)


def test_jobs_that_agree_give_none_and_their_workdirs_stay_empty(tmp_path, compilations):
    a, b = (job(fn, constants={"turn": 999}, workdir=tmp_path / "run") for fn in (old, new))
    assert jh.debug.diff(a, b, steps=998) is None
    assert compilations.count("jit(run_steps)") <= 2  # the fused programs, and nothing to bisect
    assert jh.debug.diff(a, b | {"steps": 500}) is None
    assert jh.debug.diff(a, b).step == 999
    assert not (tmp_path / "run").exists()


def other_batch(done):
    return (probe.batch(n + (n == 37)) for n in range(done + 1, 99))


@pytest.mark.parametrize(
    ("change", "step", "leaf", "cause"),
    [
        ({"state": {"w": np.ones(3, np.float32), "count": 0}}, 0, "state['w']", "initial state"),
        ({"state": {"w": np.ones(2, np.float32), "count": 0}}, 0, "state['w']", "initial state"),
        ({"batches": other_batch}, 37, "batch['id']", "batch"),
        ({"batches": probe.batches(20)}, 21, "batch", "batch"),
        ({"constants": {"turn": 9}}, 5, "turn", "keywords"),
    ],
)
def test_another_batch_state_or_keyword_is_reported_as_that(change, step, leaf, cause):
    own = job(constants={"turn": 5})
    found = jh.debug.diff(own, own | change, steps=50)
    assert (found.step, found.leaf, found.cause, found.lines) == (step, leaf, cause, None)


def test_a_metric_that_differs_at_one_step_is_found_and_can_be_ignored():
    def loud(state, batch):
        state, metrics = old(state, batch)
        return state, {"loss": metrics["loss"] + (state["count"] == 21)}  # the line

    found = jh.debug.diff(job(), job(loud), steps=50)
    assert (found.step, found.leaf, found.lines[1]) == (21, "metrics['loss']", line_of(loud))
    assert jh.debug.diff(job(), job(loud), steps=50, ignore="metrics/loss") is None


@pytest.mark.heavy
def test_rtol_compares_one_device_with_eight_and_float32_with_bfloat16(mesh_of):
    own = jobs.job(jobs.batches(12), "linen")
    exact = jh.debug.diff(own, own | {"mesh": mesh_of(8)})
    assert (exact.step, "give rtol=" in str(exact)) == (1, True)
    assert jh.debug.diff(own, own | {"mesh": mesh_of(8)}, rtol=1e-4) is None

    def narrow(scale):
        def loss_fn(params, batch):
            logits = jobs.Net().apply(params, batch["x"]).astype(jnp.float32)
            return jobs.loss_of(logits * scale, batch)  # the line

        return loss_fn, own | {
            "step_fn": jh.make_step(loss_fn, optax.sgd(1.0), compute_dtype="bfloat16")
        }

    assert jh.debug.diff(own, narrow(1.0)[1], steps=3, rtol=0.25) is None
    assert jh.debug.diff(own, narrow(1.0)[1], rtol=1e-5).step == 1
    loss_fn, wrong = narrow(2.0)
    assert jh.debug.diff(own, wrong, rtol=0.25).lines[1] == line_of(loss_fn)


def test_rtol_finds_the_line_in_a_job_whose_state_has_a_key():
    def noisy(state, batch, scale):
        key, own = jax.random.split(state["key"])
        return {"key": key, "w": scale * jax.random.normal(own)}, {}  # the line

    state = {"key": jax.random.key(0), "w": 0.0}
    a, b = (job(functools.partial(noisy, scale=scale), state=state) for scale in (2, 3))
    assert jh.debug.diff(a, b, rtol=1e-3).lines == (line_of(noisy),) * 2


def test_jobs_that_end_with_the_same_nan_agree():
    spoiled = job(lambda state, batch: (state | {"w": state["w"] / 0}, {}))
    assert jh.debug.diff(*[spoiled | {"batches": probe.batches(5)}] * 2) is None


def test_the_report_shows_numbers_in_full():
    a, b = (job(state={"w": np.ones(3), "count": 2_000_000_000 + n}) for n in (1, 2))
    assert "it is 2000000001 in job a, and 2000000002 in job b" in str(jh.debug.diff(a, b))


def test_an_update_that_only_one_job_skips_is_not_blamed_on_rounding():
    def step(state, batch):
        return state + 1, {"loss": 1 / (batch["id"].mean() - 3)}

    own = job(step, state=0.0)
    found = jh.debug.diff(own, own | {"hooks": [jh.NanTensorHook(action="skip")]})
    assert (found.step, "hooks skip" in str(found), "rounded" in str(found)) == (3, True, False)


def test_what_cannot_be_compared_is_refused():
    shared = job(batches=probe.batches_from(0))
    for arguments, message in [
        ((shared, shared), "the same iterator"),
        ((job, job()), "job_a must be a dict"),
        ((job(), job(step=1)), "job_b must be the arguments of jh.train"),
        ((job(), job(), 9, -1), "rtol must be at least 0"),
        ((job(), job(lambda state, batch: state)), r"must return \(state, metrics\)"),
        ((job(lambda state, batch: state), job()), r"must return \(state, metrics\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jh.debug.diff(*arguments)


@pytest.mark.heavy
def test_the_command_traces_a_changed_constant_in_one_layer_of_the_demo(tmp_path):
    """The two jobs' files, and those that they import, have the same names."""
    source = (
        Path(demo.__file__).read_text().replace("for _ in range(self.layers)", "for i in (0, 1)")
    )
    for name, epsilon in (("old", "1e-6"), ("new", "1e-5 if i else 1e-6"), ("same", "1e-06")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.py").write_text("from model import job")
        changed = source.replace("(nn.RMSNorm()(x))))", f"(nn.RMSNorm({epsilon})(x))))")
        (tmp_path / name / "model.py").write_text(changed)

    def diff(other):
        command = [sys.executable, "-m", "jaxhooks", "diff", "old/train.py:job", other, "--steps=3"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    done, line = diff("new/train.py:job"), line_of(demo.Transformer, "nn.relu")[1]
    assert done.returncode == 1, done.stderr
    assert "first differ at step 1" in done.stdout
    for name in ("old", "new"):
        assert f"{tmp_path}/{name}/model.py:{line}\n" in done.stdout
    assert done.stdout.count("add in Transformer/RMSNorm_3") == 2
    assert (diff("same/train.py:job").returncode, diff("new/train.py:jb").returncode) == (0, 2)


@pytest.mark.parametrize("ending", ["SystemExit(0)", "SystemExit('no GPU')", "KeyboardInterrupt"])
def test_the_command_gives_no_verdict_on_a_script_that_exits(ending, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (script := tmp_path / "exits.py").write_text(f"raise {ending}")
    done = CliRunner().invoke(main, ["diff", *[f"{script}:job"] * 2])
    assert (done.exit_code, "have not been compared" in done.output) == (2, True)
