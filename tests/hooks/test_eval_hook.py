import itertools
import logging

import jax
import numpy as np
import pytest

import jaxhooks as jh
from tests import probe
from tests.evaluation.scores import HELD_OUT, count, scripted
from tests.summaries import readers


def test_scores_reach_the_logs_later_hooks_trackers_and_the_result(tmp_path, caplog):
    def eval_fn(state, batch):
        return count(state, batch) | {"w": state["w"]}

    before, after, tracker = [], [], readers.Recorder()
    hooks = [
        jh.CallbackHook(lambda ctx: before.append(ctx.metrics.get("eval/count")), every_steps=2),
        jh.EvalHook(eval_fn, HELD_OUT, every_steps=4, first_step=0, at_end=True),
        jh.EvalHook(count, HELD_OUT * 3, steps=2, name="test", reduce="sum", at_end=True),
        jh.CallbackHook(lambda ctx: after.append(ctx.metrics.get("eval/count")), every_steps=2),
    ]
    with caplog.at_level(logging.INFO, "jaxhooks"):
        result = probe.train(steps=9, workdir=tmp_path, hooks=hooks, writers=[tracker])

    assert (before, after) == ([None] * 4, [None, 4, None, 8])
    assert (result.metrics["eval/count"], result.metrics["test/count"]) == (9, 18)
    np.testing.assert_array_equal(result.metrics["eval/w"], result.state["w"])
    series = readers.series(tmp_path / "logs/eval")
    assert series["count"] == [(0, 0), (4, 4), (8, 8), (9, 9)]
    assert [step for step, _ in series["w"]] == [0, 4, 8, 9]
    assert readers.steps(tmp_path / "logs/test", "count") == [9]
    weights = {f"eval/w/{i}": 14.0078125 for i in range(4)}
    assert ("scalars", 8, {"eval/count": 8, **weights}) in tracker.calls
    assert "step 4: eval/count = 4" in caplog.messages


def test_it_changes_nothing_that_training_computes_and_compiles_once(mesh, compilations):
    def step(state, batch, *, key):
        state, metrics = probe.step(state, batch)
        return state | {"w": state["w"] + jax.random.normal(key, (4,))}, metrics

    traces, compiled = [], []

    def eval_fn(state, batch):
        traces.append(len(batch))
        state["w"] = state["w"] * 0
        return count(state, batch)

    hooks = [
        jh.EvalHook(eval_fn, jh.epochs(np.zeros(19, np.float32), 8, epochs=1), every_steps=3),
        jh.CallbackHook(lambda ctx: compiled.append(len(compilations)), every_steps=3),
    ]
    with_hook = probe.train(step_fn=step, steps=20, seed=0, mesh=mesh, hooks=hooks)
    without = probe.train(step_fn=step, steps=20, seed=0, mesh=mesh)
    probe.assert_same_bits(with_hook.state, without.state)
    assert traces == [8, 3]
    assert len(set(compiled)) == 1


def test_eval_fn_gets_the_constants_that_it_names():
    hooks = [
        jh.EvalHook(lambda s, b, *, base: {"x": base["w"]}, HELD_OUT, name="one", at_end=True),
        jh.EvalHook(lambda s, b, **all: {"x": len(all)}, HELD_OUT, name="all", at_end=True),
        jh.EvalHook(lambda state, b: {"x": 0}, HELD_OUT, name="none", at_end=True),
    ]
    result = probe.train(
        step_fn=lambda state, batch, base, other: probe.step(state, batch),
        constants={"base": {"w": 5.0}, "other": "static"},
        steps=1,
        hooks=hooks,
    )
    assert [result.metrics[f"{name}/x"] for name in ("one", "all", "none")] == [5, 2, 0]


def test_a_resume_leaves_each_point_once(tmp_path):
    class Crash(jh.Hook):
        def after_run(self, ctx, run):
            if ctx.step > 6:
                raise OSError("gone")

    def hooks():
        return [jh.EvalHook(count, HELD_OUT, every_steps=2)]

    probe.train(steps=3, workdir=tmp_path, hooks=hooks())
    with pytest.raises(OSError, match="gone"):  # it evaluates 4 and 6, and saves neither
        probe.train(workdir=tmp_path, hooks=[*hooks(), Crash()], default_hooks=False)
    assert jh.latest_checkpoint(tmp_path) == 3
    probe.train(steps=8, workdir=tmp_path, hooks=hooks())
    assert readers.steps(tmp_path / "logs/eval", "count") == [2, 4, 6, 8]


def test_it_works_in_a_loop_and_for_a_second_job(mesh_of):
    hook = jh.EvalHook(count, lambda done: iter(HELD_OUT), every_steps=2)
    seen = []
    watch = jh.CallbackHook(lambda ctx: seen.append(ctx.metrics["eval/count"]), every_steps=2)
    for mesh in (mesh_of(1), mesh_of(2)):
        with jh.Loop(probe.step, probe.state(), steps=4, hooks=[hook, watch], mesh=mesh) as loop:
            while not loop.should_stop:
                loop.advance(probe.batch(1))
    assert seen == [2, 4, 2, 4]


def test_an_iterator_is_refused_at_once_unless_one_pass_will_do():
    with pytest.raises(ValueError, match=r"an iterator \(generator\).*used up.*lambda done"):
        jh.EvalHook(count, (batch for batch in HELD_OUT), every_steps=2)
    hooks = [
        jh.EvalHook(count, iter(HELD_OUT), at_end=True),
        jh.EvalHook(count, itertools.cycle(HELD_OUT), steps=2, name="more", every_steps=1),
    ]
    metrics = probe.train(steps=3, hooks=hooks).metrics
    assert metrics["eval/count"] == metrics["more/count"] == 3


@pytest.mark.parametrize(
    ("steps", "message"), [(None, "is empty.*used up"), (2, "2 batches before and 1 now")]
)
def test_a_source_that_turns_out_used_up_is_an_error_that_loses_nothing(tmp_path, steps, message):
    once = iter(HELD_OUT * 3)
    hook = jh.EvalHook(count, lambda done: (x for x in once), steps, every_steps=2)
    with pytest.raises(ValueError, match=message):
        probe.train(steps=9, workdir=tmp_path, hooks=[hook])
    assert jh.latest_checkpoint(tmp_path) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([(count, [])], "`batches` is empty"),
        ([(count, jh.epochs(HELD_OUT[0], 8))], "never ends"),
        ([(lambda state, batch: {"x": state["typo"]}, HELD_OUT)], "typo"),
        ([(count, HELD_OUT, None, "eval", {"cuont": "sum"})], "names the metric 'cuont'"),
        ([(count, HELD_OUT, None, "train")], "name is 'train'"),
        ([(count, HELD_OUT, None, "../up")], "its folder under logs/"),
        ([(count, HELD_OUT)] * 2, "Two EvalHooks are named 'eval'"),
    ],
)
def test_mistakes_show_before_the_first_step(arguments, message):
    trained = probe.Recorder()
    trained.runs = []
    with pytest.raises((ValueError, KeyError), match=message):
        probe.train(hooks=[trained, *(jh.EvalHook(*a, every_steps=50) for a in arguments)])
    assert trained.steps == []


@pytest.mark.parametrize(("best", "kept"), [("min", 4), ("max", 10)])
def test_the_best_evaluated_step_is_kept_across_a_resume_whatever_is_saved(tmp_path, best, kept):
    losses = {2: np.nan, 4: 1, 6: 3, 8: 1, 10: 5, 12: 2}
    for steps in (7, 13):
        saver = jh.CheckpointSaverHook(every_steps=3, keep=1, keep_best="eval/loss", best=best)
        probe.train(steps=steps, workdir=tmp_path, hooks=[saver, scripted(losses, every_steps=2)])
    assert probe.saved_steps(tmp_path) == [kept, 13]
    step = jh.best_checkpoint(tmp_path, "eval/loss", best=best)
    assert jh.restore(tmp_path, step=step)["hash"] == probe.hash_after(kept)


def test_only_a_new_best_causes_a_save(tmp_path):
    for steps in (3, 6):
        saver = jh.CheckpointSaverHook(at_end=True, keep=None, keep_best="eval/loss")
        hook = scripted({1: 3, 2: 4, 3: 4, 4: 3.5, 5: 2}, every_steps=1)
        probe.train(steps=steps, workdir=tmp_path, hooks=[hook, saver])
    assert probe.saved_steps(tmp_path) == [0, 1, 3, 5, 6]
    assert jh.best_checkpoint(tmp_path) == 5


def test_a_misspelt_best_score_is_an_error_and_the_right_one_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="has no checkpoint"):
        jh.best_checkpoint(tmp_path)
    saver = jh.CheckpointSaverHook(at_end=True, keep_best="eval/los", best="min")
    with pytest.raises(ValueError, match=r"keep_best asks for .*'eval/los'.*'eval/loss', 'loss'"):
        probe.train(workdir=tmp_path, hooks=[scripted({}, every_steps=2), saver])
    with pytest.raises(ValueError, match=r"the metric 'eval/los'. They have: 'eval/loss', 'loss'"):
        jh.best_checkpoint(tmp_path, "eval/los")
