import re

import pytest
from click.testing import CliRunner

from jaxhooks.cli import main

JOB = """
import itertools, time
import jax, numpy as np
import jaxhooks as jh

def step(state, batch, key, scale):
    w = state["w"] + scale * batch.mean() + jax.random.normal(key)
    return state | {"w": w}, {"loss": w}

def job(batches=jh.epochs(np.ones((64, 2), np.float32), 8)):
    mesh = jh.make_mesh(devices=jax.devices()[:1])
    state = {"w": 0.0, "name": "mine"}
    return dict(step_fn=step, state=state, batches=batches, seed=0, constants={"scale": 2.0},
                steps=3, workdir="precious", mesh=mesh)

class SlowCompiler(jh.Hook):
    def on_compile(self, ctx, program):
        time.sleep(0.1)
        print("read while compiling:", len(self.read))

def counted():
    hook = SlowCompiler()
    hook.read = []
    batches = (hook.read.append(n) or np.ones(8, np.float32) for n in itertools.count())
    return job(batches) | {"hooks": [hook]}

def capped():
    read = []
    batches = (time.sleep(0.02) or read.append(n) or np.ones(8) for n in itertools.count())
    return job(batches) | {"clock": lambda: len(read) / 50}

def short():
    return job([np.ones(8)] * 2)

def stopped():
    return job() | {"hooks": [jh.StopAtStepHook(last_step=3)]}

def unlisted():
    return job() | {"hooks": jh.StopAtStepHook(last_step=3)}

def empty():
    return job([])

def faulty():
    return job() | {"step_fn": lambda state, batch, key, scale: int("mine")}
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    (tmp_path / "timed_job.py").write_text(JOB)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    options = ["--seconds=0.05", "--steps-per-run=4"]
    return lambda name, *more: CliRunner().invoke(
        main, ["bench", f"timed_job:{name}", *options, *more]
    )


@pytest.mark.slow
def test_bench_reports_each_way_and_leaves_the_workdir_alone(bench, tmp_path):
    result = bench("job")
    assert result.exit_code == 0, result.output
    rows = re.findall(r"^(\S.*?) +([\d,.]+) +([\d.]+)$", result.output, re.MULTILINE)
    assert [name for name, _, _ in rows] == [
        "loop that reads the loss",
        "plain dispatch, data resident",
        "one scan, data resident",
        "jaxhooks, steps_per_run=4",
        "jaxhooks, steps_per_run=auto",
    ]
    assert "1.00" in [over_the_limit for _, _, over_the_limit in rows[:3]]
    assert sum(map(float, re.findall(r"([\d.]+)%", result.output))) == pytest.approx(100, abs=5)
    assert not (tmp_path / "precious").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("short", "nothing to time. Give it more batches"),
        ("stopped", "nothing to time. Leave out the hook that stops it"),
        ("unlisted", "Error: timed_job:unlisted: hooks must be a list"),
        ("empty", "Error: timed_job:empty: `batches` is empty"),
    ],
)
def test_a_job_that_cannot_be_timed_is_explained(bench, name, message):
    result = bench(name)
    assert result.exit_code == 1
    assert message in result.output


def test_an_error_in_the_step_keeps_its_traceback(bench):
    assert isinstance(bench("faulty").exception, ValueError)


@pytest.mark.slow
def test_a_loader_gets_no_head_start_while_the_step_compiles(bench):
    _, *timed = re.findall(r"read while compiling: (\d+)", bench("counted").output)
    assert timed == ["1", "1"]


@pytest.mark.alone
def test_a_loader_of_50_batches_a_second_gives_about_50_steps(bench):
    rates = re.findall(r"steps_per_run=\w+ +([\d.]+)", bench("capped", "--seconds=2").output)
    assert list(map(float, rates)) == pytest.approx([50, 50], rel=0.12)
