import numpy as np
import pytest

import jaxhooks as jh
from tests import probe
from tests.evaluation.scores import scripted

LOSSES = {2: 5, 4: 6, 6: 4, 8: 4, 10: np.nan, 12: 3.9, 14: 7, 16: 7, 18: 7}


def train(*, losses=LOSSES, steps=99, workdir=None, steps_per_run="auto", **stopping):
    hook = jh.EarlyStoppingHook(**stopping)
    hooks = [scripted(losses, every_steps=2, at_end=True), hook]
    return probe.train(steps=steps, workdir=workdir, steps_per_run=steps_per_run, hooks=hooks), hook


@pytest.mark.parametrize(
    ("settings", "stop", "best"),
    [
        ({"patience": 3}, 18, 12),
        ({"patience": 3, "steps_per_run": 7}, 18, 12),
        ({"patience": 1}, 4, 2),
        ({"patience": 3, "min_delta": np.float32(0.5)}, 12, 6),
        ({"patience": 2, "best": "max"}, 8, 4),
        ({"patience": 2, "losses": {2: np.nan, 4: np.nan}}, 4, None),
        ({"patience": 2, "metric": "loss", "every_steps": 3}, 9, 3),
    ],
)
def test_it_stops_after_patience_evaluations_without_improvement(settings, stop, best):
    result, hook = train(**settings)
    assert (result.step, result.stop_reason, hook.best_step) == (stop, "early_stopping", best)


@pytest.mark.parametrize("between", [0, 9], ids=["a best", "a miss"])
def test_starts_that_end_between_evaluations_stop_where_one_start_would(tmp_path, between):
    losses = LOSSES | dict.fromkeys([9, 17], between)
    for steps in (9, 16, 17):
        result, _ = train(losses=losses, steps=steps, workdir=tmp_path)
        assert (result.stop_reason, result.metrics["eval/loss"]) == ("steps", losses[steps])
    result, hook = train(losses=losses, workdir=tmp_path)
    assert (result.step, hook.best_step, hook.best_value) == (18, 12, pytest.approx(3.9))


def test_a_job_that_stopped_early_stays_stopped_until_its_rule_changes(tmp_path):
    for _ in range(2):
        result, _ = train(workdir=tmp_path, patience=1)
        assert (result.step, result.stop_reason) == (4, "early_stopping")
        assert result.metrics["eval/loss"] == 6
    assert train(workdir=tmp_path, patience=2)[0].step == 10
    assert train(workdir=tmp_path, patience=2, best="max")[0].step == 18


def test_it_follows_a_timed_evaluation():
    clock, hook = probe.Ticker(secs_per_step=1), jh.EarlyStoppingHook("a/b/loss", patience=2)
    hooks = [clock, scripted({}, name="a", every_steps=1), scripted({}, name="a/b", every_secs=5)]
    result = probe.train(steps=99, steps_per_run=1, hooks=[*hooks, hook], clock=clock)
    assert (result.step, hook.best_step) == (15, 5)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        (lambda: [jh.EarlyStoppingHook(), scripted({}, every_steps=2)], "before the EvalHook"),
        (lambda: [jh.EarlyStoppingHook()], "no EvalHook has the name.*every_steps="),
        (lambda: [scripted({}, at_end=True), jh.EarlyStoppingHook()], "only at the end"),
        (
            lambda: [scripted({}, every_steps=2), jh.EarlyStoppingHook("eval/error")],
            "'eval/error', but the scalar metrics of step 2 are: 'eval/loss', 'loss'",
        ),
        (lambda: [jh.EarlyStoppingHook(patience=0)], "patience must be.*but is 0"),
        (lambda: [jh.EarlyStoppingHook(min_delta=-1)], "min_delta must be.*but is -1"),
        (lambda: [jh.EarlyStoppingHook(best="low")], "best must be one of"),
        (lambda: [jh.EarlyStoppingHook(3)], "metric must be the name of a metric, but is 3"),
    ],
)
def test_what_could_never_stop_is_refused(hooks, message):
    with pytest.raises((TypeError, ValueError), match=message):
        probe.train(steps=9, hooks=hooks())
