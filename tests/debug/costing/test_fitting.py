"""Running out of memory, and `micro_batches="auto"`."""

import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxhooks as jh
from jaxhooks.cli.dry_run import CheckedJob
from tests.debug.costing import planted

MIB = 1 << 20
OVERCOMMIT = Path("/proc/sys/vm/overcommit_memory")
REFUSES_TERABYTES = OVERCOMMIT.exists() and OVERCOMMIT.read_text().strip() != "1"
SGD = optax.sgd(0.1)


@pytest.fixture
def memory(monkeypatch):
    """Sets the bytes that each device is said to have."""

    def set_to(count):
        monkeypatch.setattr("jaxhooks.hooks.memory.memory_limit", lambda mesh: count)

    return set_to


def wide_job(width, rows=16, **options):
    """Each row has an intermediate of `width` squared."""

    def loss_fn(w, batch):
        pairs = jnp.sort(batch[:, :, None] * batch[:, None] * w)  # pairs
        return pairs[:, :, 0].mean()

    rng = np.random.default_rng(0)
    batches = [rng.normal(size=(rows, width)).astype(np.float32) for _ in range(4)]
    state = jh.make_state(jnp.ones(()), SGD)
    return {"step_fn": jh.make_step(loss_fn, SGD, **options), "state": state, "batches": batches}


def chosen(caplog):
    return list(map(int, re.findall(r"micro_batches='auto' is (\d+)", caplog.text)))


@pytest.mark.skipif(not REFUSES_TERABYTES, reason="does not apply: the kernel would promise them")
@pytest.mark.slow
def test_out_of_memory_names_the_line_and_the_micro_batches_that_fit(mesh_of, memory):
    memory(1 << 40)
    job = wide_job(60_000, rows=256) | {"mesh": mesh_of(1)}
    job["batches"] = job["batches"][:1]
    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of memory") as raised:
        jh.train(**job)
    note = "\n".join(raised.value.__notes__)
    assert re.search(r"test_fitting.py:\d+ .*\[[\d,]+\] +pairs = jnp.sort\(", note), note
    count = int(re.search(r"With make_step\(\.\.\., micro_batches=(\d+)\) it would fit", note)[1])

    def needed(count):
        step = wide_job(8, micro_batches=count)["step_fn"]
        compiled = jax.jit(step).lower(job["state"], job["batches"][0]).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert needed(count) <= 0.9 * (1 << 40) < needed(count // 2)


@pytest.mark.slow
def test_auto_takes_the_fewest_that_fit_and_a_resume_and_a_replay_keep_that(
    mesh_of, memory, caplog, tmp_path
):
    def job(micro_batches):
        made = wide_job(256, micro_batches=micro_batches)
        return made | {"mesh": mesh_of(1), "step_fn": jax.jit(made["step_fn"]), "fuse": False}

    memory(16 * MIB)
    auto = job("auto")
    jh.train(**auto, steps=2, workdir=tmp_path)
    (count,) = chosen(caplog)
    needs = {n: jh.debug.costs(**job(n)).memory.total for n in (count // 2, count)}
    assert needs[count] < 16 * MIB * 0.9 < needs[count // 2] + 8 * MIB

    memory(1 << 40)
    caplog.clear()
    result = jh.train(**auto, steps=4, workdir=tmp_path)
    assert result.state.params == jh.train(**job(count), steps=4).state.params
    assert jh.debug.replay(**auto, workdir=tmp_path, at=3).verified
    assert chosen(caplog) == [] and "changed" not in caplog.text

    jh.train(**auto, steps=1)
    assert chosen(caplog) == [1]


@pytest.mark.slow
def test_auto_keeps_to_the_rows_of_a_device_and_takes_a_shorter_batch(mesh_of, memory, caplog):
    memory(10 * MIB)
    job = wide_job(256, micro_batches="auto") | {"mesh": mesh_of(2), "fuse": False}
    job["batches"][1] = job["batches"][1][:6]
    result = jh.train(**job, steps=2)
    assert chosen(caplog)[0] in (2, 4, 8)
    state, step = job["state"], jax.jit(wide_job(256)["step_fn"])
    for batch in job["batches"][:2]:
        state, _ = step(state, batch)
    assert float(result.state.params) == pytest.approx(float(state.params), rel=1e-5)
    assert re.search(
        r"Compiled the step again for step 2, in [\d.]+ s, since batch is float32\[6,256\], and "
        r"not float32\[16,256\]\.",
        caplog.text,
    )


@pytest.mark.slow
def test_auto_refuses_where_nothing_fits_and_names_a_sharded_state_that_would(mesh_of, memory):
    memory(12 * MIB)
    step = jh.make_step(lambda w, x: (w * w).mean() * x.mean(), SGD, micro_batches="auto")
    job = step, jh.make_state(np.ones((2048, 2048), np.float32), SGD), [np.ones(8, np.float32)]
    with pytest.raises(ValueError, match="no number that fits") as raised:
        jh.train(*job, mesh=mesh_of(8))
    assert re.search(r"16.0 MiB +state.params +float32\[2048,2048\], whole", str(raised.value))
    assert "With sharding='fsdp' it would fit" in str(raised.value)
    assert jh.train(*job, mesh=mesh_of(8), sharding="fsdp").step == 1


def counting_job():
    """Its metric is the number of rows in a micro-batch."""

    def loss_fn(w, batch):
        return (w * batch).mean(), {"rows": float(len(batch))}

    step = jh.make_step(loss_fn, SGD, micro_batches="auto")
    return step, jh.make_state(jnp.ones(()), SGD), [np.ones(32, np.float32)] * 4


def test_a_stored_job_keeps_its_number(tmp_path):
    stored = Path(__file__).parents[2] / "fixtures/micro-batches-1"
    result = jh.train(*counting_job(), workdir=shutil.copytree(stored, tmp_path / "job"))
    assert (result.step, result.metrics["rows"]) == (4, 8)


def test_check_promises_no_fit_that_an_evaluation_or_the_given_state_would_spoil():
    def cures(limit, **more):
        step = jh.make_step(lambda w, x: (w * x.mean()).mean(), SGD)
        state = jh.make_state(jnp.ones(16 * MIB), SGD)  # 64 MiB, which its gradients double
        job = {"step_fn": step, "state": state, "batches": [np.ones(2, np.float32)], **more}
        return CheckedJob(job | {"mesh": jh.make_mesh(devices=one)}, one, limit * MIB).cures()

    one = (jax.devices()[0],)
    hook = jh.EvalHook(lambda state, x: {"loss": x.mean()}, [np.ones(2)], every_steps=1)
    (cure,) = cures(4096)
    needed = float(re.search(r"needs ([\d.]+) MiB", cure)[1])
    assert cures(round((needed + 32) / 0.9)) == []
    assert cures(4096, hooks=[hook]) == []


def test_outside_a_job_auto_is_one():
    job = planted.job(micro_batches="auto")
    assert "scan" not in str(jax.make_jaxpr(job["step_fn"])(job["state"], job["batches"][0]))
