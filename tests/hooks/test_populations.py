"""What each member gets from the hooks: its curves, scores, early stop and best step."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from click.testing import CliRunner
from flax import linen, nnx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxhooks as jh
from jaxhooks.cli import main
from tests import members
from tests.members import alone, assert_close, assert_same, configs, train


class Tracker(jh.Writer):
    def __init__(self):
        self.points = []

    def begin(self, info):
        self.info = info

    def scalars(self, step, values):
        self.points += [(step, name) for name in values]


def usual_hooks():
    return [
        jh.NanTensorHook(time_limit=0),
        jh.SummarySaverHook(every_steps=5),
        jh.EvalHook(members.score, members.HELD_OUT, every_steps=10),
    ]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    workdir, tracker = tmp_path_factory.mktemp("population"), Tracker()
    given = {"workdir": workdir, "writers": [tracker], "config": {"model": "tiny"}}
    return train(configs(4, m3=17), steps=33, hooks=usual_hooks(), **given), workdir, tracker


def test_a_members_history_is_that_of_its_own_job(job, tmp_path):
    result, workdir, _ = job
    own = alone(configs(4)[2], steps=33, hooks=usual_hooks(), workdir=tmp_path).history
    history = jh.history(workdir, member=2)
    assert history == result.members[2].history
    assert history.config == {"model": "tiny", **configs(4)[2]}
    assert [*history] == ["loss", "eval/loss", "number"]
    for name, curve in history.items():
        assert curve.steps.tolist() == own[name].steps.tolist()
        np.testing.assert_allclose(curve.values, own[name].values, rtol=1e-5)

    failed = result.members[3].history
    assert {name: failed[name].steps.tolist() for name in ("loss", "eval/loss", "failed_at")} == {
        "loss": [5, 10, 15],
        "eval/loss": [10],
        "failed_at": [17],
    }


def test_the_whole_history_has_medians_and_a_plot_of_all(job, tmp_path):
    result, workdir, _ = job
    history = result.history
    assert history["members/alive"].values.tolist() == [4, 4, 4, 3, 3, 3]
    each = [member.history["eval/loss"].values[-1] for member in result.members[:3]]
    assert history["eval/loss/member_median"].values[-1] == np.median(each)
    axes = history.plot().axes
    assert [(a.get_title(), len(a.lines)) for a in axes[:2]] == [("loss", 4), ("eval/loss", 4)]
    with pytest.raises(KeyError, match=r"history.member\(0\)\['loss'\]"):
        history["loss"]
    with pytest.raises(ValueError, match="has the members 0 to 3"):
        jh.history(workdir, member=4)
    alone(configs(1)[0], steps=1, workdir=tmp_path)
    with pytest.raises(ValueError, match="has no members"):
        jh.history(tmp_path, member=0)


def test_tensorboard_and_trackers_get_each_members_curves(job):
    _, workdir, tracker = job
    events = EventAccumulator(str(workdir / "logs/eval")).Reload()
    assert [event.step for event in events.Scalars("loss/member_1")] == [10, 20, 30]
    assert [event.step for event in events.Scalars("loss/member_3")] == [10]
    assert tracker.info.members == configs(4, m3=17)
    assert {(30, "eval/loss/member_1"), (17, "failed_at/member_3")} <= {*tracker.points}
    steps = [step for step, name in tracker.points if "member" in name]
    assert steps == sorted(steps)


def test_best_goes_by_the_last_score_and_passes_over_the_failed(job):
    result = job[0]
    assert "eval/loss" not in result.metrics  # step 33 had no evaluation
    scores = [member.history["eval/loss"].values[-1] for member in result.members[:3]]
    assert result.best("eval/loss").index == np.argmin(scores)
    assert result.best("eval/loss", "max").metrics["eval/loss"] == max(scores)
    assert result.best("number", best="min").index == 0  # the failed one has a 0
    with pytest.raises(ValueError, match=r"'eval/los'.*'eval/loss', 'loss', 'number'"):
        result.best("eval/los")
    with pytest.raises(ValueError, match="no members"):
        alone(configs(1)[0], steps=1).best("loss")


def test_status_and_compare_list_members(job, tmp_path):
    result, workdir, _ = job
    status = CliRunner().invoke(main, ["status", str(workdir)]).output
    assert "Members: 3 alive, 0 stopped, 1 failed" in status
    assert "member_2" not in status
    [line] = [line.split() for line in status.splitlines() if "failed at 17" in line]
    assert line[:4] == ["3", "13", "0.125", "16"]
    listed = json.loads(CliRunner().invoke(main, ["status", str(workdir), "--json"]).output)
    assert [each["failed_at"] for each in listed["members"]] == [None, None, None, 17]

    alone(configs(1)[0], steps=10, hooks=usual_hooks(), workdir=tmp_path)
    arguments = ["compare", str(workdir), str(tmp_path)]
    report = json.loads(CliRunner().invoke(main, [*arguments, "--json"]).output)
    assert [row.get("member") for row in report["jobs"]][3:] == [None, 3]
    assert report["jobs"][0]["settings"] == {"model": "tiny", **result.best("eval/loss").config}
    table = CliRunner().invoke(main, [*arguments, "--plot", str(tmp_path / "a.svg")]).output
    assert table.split()[:2] == ["workdir", "member"]
    assert table.endswith("failed at 17\n")
    assert (tmp_path / "a.svg").exists()


def test_one_members_state_goes_into_evaluate_export_and_a_job(job, tmp_path):
    result, workdir, _ = job
    state = result.members[1].state
    assert_same(jh.restore(workdir, result.members[0].state, member=1), state)
    assert jh.restore(workdir, member=1)["count"] == 33
    score = jh.evaluate(members.score, state, members.HELD_OUT, batch_sharding=jax.P())
    assert score["loss"] == pytest.approx(
        np.mean([members.score(state, b)["loss"] for b in members.HELD_OUT])
    )
    jh.export(lambda state, x: x @ state["w"], state, np.ones((2, 5), np.float32), tmp_path)
    assert jh.load_export(tmp_path)(np.eye(5, dtype=np.float32)).tolist() == state["w"].tolist()
    more = jh.train(
        lambda s, b: (s | {"count": s["count"] + 1}, {"loss": 0.0}), state, None, steps=2
    )
    assert more.state["count"] == 35

    with pytest.raises(ValueError, match=r"no state of member 3 .* failed at step 17"):
        jh.restore(workdir, member=3)
    with pytest.raises(ValueError, match="For one of them, give member="):
        jh.restore(workdir, state)


def test_evaluate_checkpoints_gives_no_one_score_for_all_members(job):
    result, workdir, _ = job
    for like in (None, result.members[0].state):
        with pytest.raises(ValueError, match=r"population of 4.*EvalHook"):
            jh.evaluate_checkpoints(
                lambda state, batch: {"loss": state["w"].mean()}, like, [0], workdir, name="later"
            )
    assert "later/loss" not in jh.history(workdir)


def test_the_progress_bar_shows_who_is_alive_and_the_best_and_median_loss(capsys):
    result = train(configs(4, m1=3), steps=9, hooks=[jh.NanTensorHook(time_limit=0)])
    best, median, _ = np.sort(result.metrics["loss"])[:3]
    assert f"3/4 alive, loss {best:.4g} best, {median:.4g} median" in capsys.readouterr().err


def test_without_a_workdir_each_member_has_curves_of_all_that_hooks_add():
    def add(ctx):
        ctx.metrics.update(first=np.asarray(ctx.state["w"][:, 0]), mean=1.0)

    result = train(configs(2), steps=100, hooks=[jh.CallbackHook(add, every_steps=50)])
    assert result.members[1].history["first"].steps.tolist() == [50, 100]
    assert result.members[1].history["first"].values[-1] == result.members[1].state["w"][0]
    assert result.members[1].history["loss"].steps.tolist() == [100]
    assert result.history["mean"].steps.tolist() == [50, 100]


def test_a_hook_may_give_the_members_values_as_a_list():
    def add(ctx):
        ctx.metrics.update(fit=[1, np.float32(ctx.step)], notes=["a", None])

    hooks = [jh.CallbackHook(add, every_steps=2), jh.EarlyStoppingHook("fit", best="max")]
    result = train(configs(2), steps=10, hooks=hooks)
    assert result.members[0].history["fit"].steps.tolist() == [2, 4, 6, 8]
    assert result.best("fit").metrics["fit"] == 10
    assert result.metrics["notes"] == ["a", None]


def test_a_metric_may_be_named_like_a_members_curve():
    def step(state, batch, member):
        return state | {"count": 1}, {"loss": 0.0, "critic/member_1": member["rate"]}

    for member in train(configs(2), step_fn=step, steps=1).members:
        assert member.history["critic/member_1"].values.tolist() == [member.config["rate"]]
        assert "critic/member_0" not in member.history


def test_each_member_stops_early_by_itself_and_keeps_its_best_step(tmp_path, mesh):
    def step(state, batch):
        return state + 1, {"loss": state}

    def score(state, batch, member):
        return {"gain": -abs(state - member["peak"])}

    def job(steps):
        hooks = [
            jh.EvalHook(score, [None], every_steps=2),
            jh.EarlyStoppingHook("eval/gain", best="max", patience=2),
            jh.CheckpointSaverHook(every_steps=100, keep=1),
        ]
        own = jh.grid(peak=[10, 4, 16])
        given = {"steps": steps, "workdir": tmp_path, "hooks": hooks, "mesh": mesh}
        return jh.train(step, 0.0, None, members=own, **given), hooks[1]

    job(11)
    result, stopper = job(99)
    assert (result.step, result.stop_reason) == (20, "early_stopping")
    assert [member.stopped_at for member in result.members] == [14, 8, 20]
    assert result.state.tolist() == [14, 8, 20]
    assert result.metrics["eval/gain"].tolist() == [-4, -4, -4]
    assert stopper.best_step == [10, 4, 16]
    assert jh.checkpoints(tmp_path) == [4, 10, 16, 20]
    for member in result.members:
        best = jh.best_checkpoint(tmp_path, "eval/gain", member=member.index)
        assert jh.restore(tmp_path, step=best, member=member.index) == member.config["peak"]
        assert member.history["eval/gain"].steps[-1] == member.stopped_at
    assert result.best("loss").index == 1
    with pytest.raises(ValueError, match="with member="):
        jh.best_checkpoint(tmp_path, "eval/gain")


def test_keep_best_keeps_each_members_best_and_gives_best_its_direction(tmp_path):
    def step(state, batch, member):
        return state + 1, {"loss": state, "gain": -abs(state + 1 - member["peak"])}

    saver = jh.CheckpointSaverHook(every_steps=1, keep=1, keep_best="gain", best="max")
    given = {"steps": 6, "workdir": tmp_path, "hooks": [saver], "mesh": members.one_device()}
    result = jh.train(step, 0.0, None, members=jh.grid(peak=[2, 4]), **given)
    assert jh.checkpoints(tmp_path) == [2, 4, 6]
    assert result.best("gain").index == 1


@pytest.mark.slow
def test_evaluation_weighs_and_merges_for_each_member_as_for_one(mesh):
    def score(state, batch):
        hits = batch["x"] @ state["w"] > 0
        average = nnx.metrics.Average()
        average.update(values=hits)
        return {"hits": average, "n": hits.sum(), "mean": (batch["x"] @ state["w"]).mean()}

    rng = np.random.default_rng(0)
    held_out = [{"x": rng.normal(size=(rows, 5)).astype(np.float32)} for rows in (9, 9, 4)]
    hook = jh.EvalHook(score, held_out, weight="n", at_end=True)
    result = train(
        configs(3, m0=1), steps=2, mesh=mesh, hooks=[hook, jh.NanTensorHook(time_limit=0)]
    )
    expected = jh.evaluate(score, result.members[2].state, held_out, weight="n")
    assert {n: result.metrics[f"eval/{n}"][2] for n in expected} == pytest.approx(
        expected, rel=1e-5
    )
    assert np.isnan(result.metrics["eval/hits"][0])


@pytest.mark.heavy
@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_make_step_trains_members_with_their_rates_dropout_and_histograms(
    library, mesh_of, tmp_path
):
    net = linen.Sequential([linen.Dense(4), linen.Dropout(0.3, deterministic=False)])
    adam = optax.inject_hyperparams(optax.adam)
    rows = np.random.default_rng(0).normal(size=(32, 3)).astype(np.float32)

    def init(seed, rate):
        if library == "linen":
            return jh.make_state(net.init(jax.random.key(seed), rows[:1]), adam(rate))
        rngs = nnx.Rngs(jax.random.key(seed))
        layers = nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        return jh.make_state(nnx.Sequential(*layers), adam(rate))

    def loss_fn(params, batch, key, member):
        out = net.apply(params, batch, rngs=key) if library == "linen" else params(batch)
        return jnp.mean((out - member["target"]) ** 2)

    own, step = (
        jh.grid(seed=[0], rate=[0.1, 0.01, 0.03], target=[2.0]),
        jh.make_step(loss_fn, adam(0.0)),
    )
    hooks = [jh.GradientHook(every_steps=4), jh.HistogramHook("^params.*kernel", every_steps=4)]
    given = {"steps": 8, "hooks": hooks, "workdir": tmp_path / "all", "mesh": mesh_of(2)}
    result = jh.train(step, init, jh.epochs(rows, 8), members=own, **given)
    given |= {"workdir": tmp_path / "one", "seed": 0, "constants": {"member": own[2]}}
    one = jh.train(step, lambda: init(0, 0.03), jh.epochs(rows, 8), **given)
    assert result.metrics["learning_rate"].tolist() == pytest.approx([0.1, 0.01, 0.03])
    assert type(result.members[2].state.params) is type(one.state.params)
    assert_close(result.members[2].state, one.state, rtol=1e-4)
    norms = [name for name in one.history if name.startswith("norm/")]
    assert len(norms) == 3
    for name in norms:
        found = result.members[2].history[name].values
        np.testing.assert_allclose(found, one.history[name].values, rtol=1e-4)
