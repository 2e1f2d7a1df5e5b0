"""`jh.debug.lint`, `train(lint=)` and `jaxhooks lint`."""

import importlib
import logging
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings, strategies as st

import jaxhooks as jh
from jaxhooks.cli import main
from jaxhooks.debug.linting import checking
from tests.debug.linting.corpus import bugs, healthy
from tests.debug.linting.corpus.plain import ROWS, WIDTH, batches, sgd, weights

JOB = """
import jax.numpy as jnp
import numpy as np

def error(predictions, targets):
    return jnp.mean((predictions - targets) ** 2)  {inner}

def step(w, batch):
    return w + 1, dict(loss=error(batch[0] @ w, batch[1]))  {outer}

def job():
    return dict(step_fn=step, state=np.ones((3, 1)), batches=iter([(np.ones((8, 3)), np.ones(8))]))
"""


def codes(findings):
    return [finding.code for finding in findings]


def noticed(caplog):
    return [record.notice for record in caplog.records if record.levelno == logging.WARNING]


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(inner="", outer="", encoding="utf-8"):
        text = f"# coding: {encoding}" + JOB.format(inner=inner, outer=outer)
        (tmp_path / "linted.py").write_text(text, encoding, newline="\r\n")
        importlib.invalidate_caches()
        return CliRunner().invoke(main, ["lint", "linted.py:job"])

    yield run
    sys.modules.pop("linted", None)


def test_the_command_reports_the_line_and_exits_with_1(command, tmp_path):
    result = command()
    assert result.exit_code == 1
    assert result.stdout.startswith("outer-broadcast: Shapes (8, 1) and (8,) broadcast to (8, 8)")
    assert f"{tmp_path}/linted.py:6\n    return jnp.mean((predictions - " in result.stdout
    assert "leaves  batch[0], batch[1]" in result.stdout
    assert {path.name for path in tmp_path.iterdir()} <= {"linted.py", "__pycache__"}


@pytest.mark.parametrize(
    ("comments", "status"),
    [
        ({"inner": "# jaxhooks: allow outer-broadcast"}, 0),
        ({"outer": "# für alle  # jaxhooks: allow reused-key, outer-broadcast"}, 0),
        ({"inner": "# jaxhooks: allow reused-key"}, 1),
    ],
)
def test_a_comment_on_the_line_or_its_caller_allows_its_own_code(command, comments, status):
    result = command(**comments, encoding="latin-1")
    assert result.exit_code == status
    assert ("No findings." in result.stdout) == (status == 0)


def test_a_first_start_tells_what_the_program_shows_and_a_resume_checks_nothing(
    tmp_path, caplog, monkeypatch
):
    job = bugs.softmax_before_the_loss()
    assert jh.train(**job, steps=2, workdir=tmp_path).step == 2
    assert noticed(caplog) == ["double-softmax"]
    assert "output = jax.nn.softmax(" in caplog.text

    monkeypatch.setattr(checking, "check", None)
    assert jh.train(**job, steps=4, workdir=tmp_path).step == 4
    assert jh.train(**job, steps=6, workdir=tmp_path, lint="raise").step == 6
    assert jh.train(**job, steps=2, lint=False).step == 2
    assert noticed(caplog) == ["double-softmax"]


def test_raise_refuses_what_only_steps_show_and_leaves_no_checkpoint(tmp_path):
    job = bugs.table_too_short()
    for _ in range(2):
        with pytest.raises(ValueError, match="index-out-of-range: Indices reach 11, but"):
            jh.train(**job, workdir=tmp_path, lint="raise")
    assert jh.latest_checkpoint(tmp_path) is None


def test_a_loop_is_checked_on_its_first_batch():
    job = bugs.pixels_centred_as_bytes()
    loop = jh.Loop(job["step_fn"], job["state"], lint="raise")
    with pytest.raises(ValueError, match="integer-wrap"), loop:
        loop.advance(job["batches"][0])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["generator", "epochs", "two shapes"])
def test_raise_changes_neither_the_result_nor_what_is_read(kind):
    def loss_fn(p, batch, key, scale):
        x = batch["x"] + scale * jax.random.normal(key, batch["x"].shape)
        return jnp.mean((jax.nn.relu(x @ p["w"]) @ p["v"] - batch["y"]) ** 2)

    def trained(lint):
        data = batches()
        if kind == "two shapes":
            data[1] = jax.tree.map(lambda x: x[:8], data[1])
        source = iter(data)
        if kind == "epochs":
            source = jh.epochs(jax.tree.map(lambda *x: np.concatenate(x), *data), ROWS)
        job = sgd(loss_fn, weights(w=(WIDTH, 8), v=(8,)), seed=0) | {"batches": source}
        feed = jh.FeedFnHook(lambda step: {"scale": 0.1 * step})
        state = jh.train(**job, steps=5, hooks=[feed], lint=lint).state
        return jax.tree.map(np.ndarray.tolist, jax.device_get(state)), kind == "epochs" or len(
            [*source]
        )

    assert trained("raise") == trained(False)


def test_raise_does_not_wait_for_ever_on_batches_that_wait_for_a_step(monkeypatch):
    monkeypatch.setattr("jaxhooks.data.stream._PEEK_SECS", 0)
    job, has_stepped = healthy.key_folded_with_the_count(), threading.Event()

    def waiting(first, *others):
        yield first
        assert has_stepped.wait(60)
        yield from others

    hooks = [jh.CallbackHook(lambda ctx: has_stepped.set(), every_steps=1)]
    job["batches"] = waiting(*job["batches"])
    assert jh.train(**job, hooks=hooks, lint="raise").step == 8


def test_lint_changes_no_argument_and_calls_no_callback(tmp_path, capsys):
    calls = []

    def loss_fn(p, batch):
        jax.debug.print("printed")
        jax.debug.callback(calls.append, 1)
        return jnp.mean((batch["x"] @ p["w"] - batch["y"]) ** 2)

    state = jax.tree.map(jnp.asarray, weights(w=(WIDTH,)))
    findings = jh.debug.lint(**sgd(loss_fn, state, workdir=tmp_path / "run", steps=3))
    assert findings == [] and findings.passed_over == []
    np.testing.assert_array_equal(state["w"], weights(w=(WIDTH,))["w"])
    assert calls == [] and "printed" not in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == []


def test_lint_refuses_to_use_up_an_iterator():
    job = bugs.table_too_short()
    iterator = iter(job["batches"])
    with pytest.raises(ValueError, match=r"only once.*lambda done"):
        jh.debug.lint(**job | {"batches": iterator})
    assert len(list(iterator)) == 8


@pytest.mark.slow
@pytest.mark.parametrize("ask", ["lint", "costs"])
def test_a_shuffled_loader_gives_the_same_batches_after_a_question(ask):
    import torch

    def loader():
        rows, generator = np.arange(32.0), torch.Generator().manual_seed(0)
        return torch.utils.data.DataLoader(rows, 8, shuffle=True, generator=generator)

    asked = loader()
    getattr(jh.debug, ask)(lambda x, batch: (x + batch.sum(), {"loss": x}), 0.0, asked)
    assert torch.cat([*asked]).tolist() == torch.cat([*loader()]).tolist()


def test_a_look_up_on_an_explicit_mesh_is_checked():
    def loss_fn(p, batch):
        return jnp.mean(p["table"].at[batch["label"]].get(out_sharding=jax.P("data")) ** 2)

    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Explicit,))
    findings = jh.debug.lint(**sgd(loss_fn, weights(table=(2, 3)), mesh=mesh))
    assert (codes(findings), findings.passed_over) == (["index-out-of-range"], [])


def test_lint_takes_the_weights_of_a_parent():
    job = bugs.bias_far_below_zero()
    parent = jh.train(**job | {"state": job["state"] | {"b": np.ones(12)}}, steps=1)
    assert jh.debug.lint(**job, start_from=parent) == []


def test_a_step_that_acts_on_the_world_is_not_run():
    calls = []

    def step(x, batch):
        return x + jax.experimental.io_callback(lambda: calls.append(1) or x, x), {"loss": x}

    findings = jh.debug.lint(step, np.float32(1), None)
    assert calls == [] and findings == []
    assert "io_callback" in findings.passed_over[0] and __file__ in findings.passed_over[0]


def test_a_check_that_fails_ends_no_job_and_hides_no_other(monkeypatch, caplog):
    monkeypatch.setitem(checking._OF_PROGRAM, "no-gradient", lambda step: 1 / 0)
    job = bugs.softmax_before_the_loss()
    findings = jh.debug.lint(**job)
    assert codes(findings) == ["double-softmax"]
    assert findings.passed_over == [
        "no-gradient: it failed with ZeroDivisionError: division by zero"
    ]

    monkeypatch.setattr(checking, "Subject", None)
    for lint in ("auto", "raise"):
        assert jh.train(**job, lint=lint).step == 8
    assert noticed(caplog) == []


def test_a_state_of_refs_is_followed():
    def step(state, batch):
        key, subkey = jax.random.split(state["key"][...])
        if keeps_key:
            state["key"][...] = key
        state["w"][...] += jax.random.normal(subkey)
        return state, {"loss": state["w"][...]}

    def build():
        return {"key": jax.new_ref(jax.random.key(0)), "w": jax.new_ref(jnp.zeros(()))}

    for keeps_key in (True, False):
        found = codes(jh.debug.lint(lambda *args: step(*args), build, None))
        assert found == ([] if keeps_key else ["unchanged-state"])


def test_a_members_shapes_are_told_without_the_members():
    job = bugs.column_of_predictions()
    step = job.pop("step_fn")
    (finding,) = jh.debug.lint(lambda *args: step(*args), **job, members=jh.grid(rate=[0, 1]))
    assert "Shapes (16, 1) and (16,) broadcast to (16, 16)" in finding.message


def test_the_rows_are_those_that_batch_sharding_names():
    def loss_fn(p, batch):
        return jnp.mean(((batch @ p["w"]).sum(0)[:, None] - batch[0, :, 0]) ** 2 * 1.0)

    job = sgd(loss_fn, weights(w=(WIDTH,)), [np.ones((3, ROWS, WIDTH))])
    assert jh.debug.lint(**job, batch_sharding=jax.P(None, "data")) == []  # one leaf, by hand

    def keeping_an_axis(p, batch):
        return jnp.mean(((batch @ p["w"]).sum(0) - batch[0, :, 0]) ** 2)

    job = sgd(keeping_an_axis, weights(w=(WIDTH, 1)), [np.ones((3, ROWS, WIDTH))])
    assert codes(jh.debug.lint(**job, batch_sharding=jax.P(None, "data"))) == ["outer-broadcast"]


@pytest.mark.parametrize("value", [True, "warn", None])
def test_another_value_is_refused(value):
    with pytest.raises(ValueError, match="lint must be 'auto', 'raise' or False"):
        jh.train(**healthy.key_folded_with_the_count(), lint=value)


@settings(max_examples=25)
@given(st.permutations([0, 1, 2]), st.permutations([0, 1, 2]), st.booleans())
def test_rows_are_called_scrambled_only_if_numpy_shows_that_they_are(order, sizes, is_flat):
    """Each element holds its row's number, so NumPy shows where a reshape has put the rows."""
    rows = np.broadcast_to(np.arange(8.0)[:, None, None], (8, 3, 5))
    shape = [rows.shape[axis] for axis in sizes]

    def error(x, y):
        moved = x.transpose(order).reshape(-1) if is_flat else x.transpose(order)
        return abs(moved.reshape(shape) - y.transpose(sizes)).sum()

    def step(total, batch):
        return total + 1, {"loss": error(*batch)}

    findings = jh.debug.lint(step, 0, [(rows, rows)])
    if not error(rows, rows):
        assert findings == []
    elif not is_flat:
        assert codes(findings) == ["scrambled-rows"]
