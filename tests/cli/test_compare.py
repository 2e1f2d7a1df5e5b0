import contextlib
import json
from pathlib import Path

import jax.numpy as jnp
import pytest
from click.testing import CliRunner
from PIL import Image

import jaxhooks as jh
from jaxhooks.cli import main
from tests import probe

NAMES = "loss", "accuracy", "reward", "gain"
SCORES = {"a": [0.5, 0.75, 0.25], "b": [0.125, 0.25, 0.5], "c": [jnp.nan] * 3}


def compare(*arguments):
    return CliRunner().invoke(main, ["compare", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    configs = {"a": {"rate": 1}, "b": {"rate": 1.0, "note": "\x1b[2J"}, "c": {"rate": 0.1}}
    for name, scores in SCORES.items():

        def eval_fn(state, _, scores=scores):
            return dict.fromkeys(NAMES, jnp.array(scores)[state["count"] - 1])

        hooks = [
            jh.EvalHook(eval_fn, probe.batches(1), every_steps=1),
            jh.CheckpointSaverHook(every_steps=9, keep_best="eval/accuracy", best="max"),
        ]
        config = {"depth": 2, "optimizer": configs[name]}
        probe.train(steps=3, workdir=folder / name, hooks=hooks, config=config)
    return folder


@pytest.fixture(autouse=True)
def among_them(runs, monkeypatch):
    monkeypatch.chdir(runs)


def test_the_table_has_what_differs_beside_the_last_and_best_values():
    assert compare("a", "b", "c").output.splitlines() == [
        "workdir  optimizer/rate  optimizer/note  last eval/loss  step  best (min)  step  ended",
        "b        1.0             \\x1b[2J         0.5             3     0.125       1",
        "a        1               -               0.25            3     0.25        3",
        "c        0.1             -               nan             3     -           -     "
        "failed at 3",
    ]
    assert "rate" not in compare("a", "b").output


def test_best_is_the_jobs_own_direction_unless_one_is_given():
    def report(*options):
        shown = compare("b", "c", "a", "--json", "--metric", "eval/accuracy", *options).stdout
        return json.loads(shown, parse_constant=pytest.fail)

    assert report()["jobs"][0] == {
        "workdir": "a",
        "settings": {"optimizer/rate": 1},
        "metrics": {"eval/accuracy": {"last": 0.25, "last_step": 3, "best": 0.75, "best_step": 2}},
    }
    assert [job["workdir"] for job in report("--best", "min")["jobs"]] == ["b", "a", "c"]


def test_each_metric_has_its_direction_from_its_name_or_its_own_option():
    def directions(*options):
        return [*json.loads(compare("a", "--json", *options).stdout)["best"].values()]

    assert directions("--metric", "eval/reward", "--metric", "loss") == ["max", "min"]
    both = "--metric", "loss", "--metric", "eval/gain"
    assert directions(*both, "--best", "min", "--best", "max") == ["min", "max"]


@pytest.mark.parametrize("action", ["raise", "stop", "skip", None])
def test_a_job_that_went_nan_at_a_lower_loss_is_last_and_marked(action, tmp_path):
    def step(count, batch):
        return count + 1, {"loss": jnp.where(count == 2, jnp.nan, -1.0)}

    hooks = [jh.SummarySaverHook(every_steps=1)]
    if action:
        hooks.append(jh.NanTensorHook(action=action, time_limit=0))
    given = {"step_fn": step, "state": 0, "steps": 3, "default_hooks": False}
    with contextlib.suppress(jh.NanLossDuringTrainingError):
        probe.train(None, workdir=tmp_path, hooks=hooks, **given)
    first, last = compare(tmp_path, "a", "--metric", "loss").stdout.splitlines()[1:]
    if action == "skip":
        assert first.startswith(str(tmp_path)) and "failed" not in first
    else:
        assert last.startswith(str(tmp_path)) and "failed at" in last and "failed" not in first


def test_it_draws_a_chart_which_a_later_glob_passes_over(runs):
    compare("a", "b", "--metric", "loss", "--metric", "eval/loss", "--plot", "chart.png")
    assert Image.open("chart.png").width > 500
    shown = compare(*sorted(runs.iterdir()), "--json")
    assert len(json.loads(shown.stdout)["jobs"]) == 3 and "chart.png, where no" in shown.stderr


def test_a_released_job_is_compared_too():
    released = Path(__file__).parents[1] / "fixtures/jobs-1/grain_with_rollbacks"
    jobs = json.loads(compare("a", released, "--json").stdout)["jobs"]
    assert jobs[1] == {"workdir": str(released), "settings": {}, "metrics": {"eval/loss": None}}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a", "typo"], "There is no folder"),
        (["."], "No job has run in"),
        (["a", "--metric", "los"], "No job has a curve 'los'. They have: 'loss'"),
        (["a", "--metric", "eval/gain"], "Write --best 'min' or --best 'max'"),
        (["a", "--best", "min", "--best", "max"], "--best is given 2 times"),
        (["a", "--plot", "chart"], "End it in .png"),
        (["a", "--plot", "chart.docx"], "not supported"),
        (["a", "--plot", "no/chart.png"], "No such file"),
    ],
)
def test_mistakes_get_one_line(arguments, words):
    shown = compare(*arguments)
    assert shown.exit_code == 1 and words in shown.output and len(shown.output.splitlines()) == 1
