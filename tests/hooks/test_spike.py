"""SpikeHook sees every step, explains a spike, and leaves training alone unless told otherwise."""

import signal

import jax
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxhooks as jh
from jaxhooks.debug.spikes import rows
from tests import members
from tests.debug.past import jobs


def train(data, hook, library="plain", **settings):
    return jh.train(
        **jobs.job(data, library) | settings | {"hooks": [hook, *settings.get("hooks", ())]}
    )


@pytest.mark.slow
@pytest.mark.parametrize("library", ["linen", "nnx", "plain"])
def test_it_finds_a_mislabelled_row_among_256_and_changes_no_bit(library, tmp_path, caplog):
    data = jobs.batches(130, at117=[137])
    result = train(data, hook := jh.SpikeHook(), library, workdir=tmp_path)
    [spike] = hook.spikes
    assert (spike.step, spike.rows, spike.update) == (117, (137,), None)
    assert spike.value > 10 * spike.median
    assert any(("layers/2" if library == "nnx" else "head") in name for name in spike.layers)
    members.assert_same(result.state, train(data, jh.Hook(), library).state)

    assert "row 137 of its 256" in str(spike)
    assert str(spike) in caplog.text
    assert (tmp_path / "spikes/117/report.txt").read_text() == f"{spike}\n"
    [event] = EventAccumulator(str(tmp_path / "logs/train")).Reload().Tensors("spikes")
    assert (event.step, b"row 137" in event.tensor_proto.string_val[0]) == (117, True)
    step_fn, state = jobs.model(library)
    kept = jh.debug.load_failed_step(tmp_path, state)
    assert step_fn(kept.state, kept.batch)[1]["loss"] == pytest.approx(spike.value)


@pytest.mark.parametrize("way", ["checkpoints", "generator", "8 devices", "large state"])
def test_it_blames_the_earlier_update_once_though_the_loss_stays_high(
    way, tmp_path, monkeypatch, mesh_of
):
    def step(state, batch, sign):
        state, metrics = jobs.plain_step(state, batch)
        return state | {"head": sign * state["head"]}, metrics

    data, settings = jobs.batches(90), {"step_fn": step}
    hooks = [jh.FeedFnHook(lambda step: {"sign": -1.0 if step == 80 else 1.0})]
    if way in ("checkpoints", "large state"):  # the last lies between the update and the spike
        hooks.append(jh.CheckpointSaverHook(every_steps=20))
        settings["workdir"] = tmp_path
    if way == "large state":
        monkeypatch.setattr("jaxhooks.engine.timeline.SMALL_STATE_BYTES", 0)
    if way == "8 devices":
        settings["mesh"] = mesh_of(8)
    train(
        iter(data) if way == "generator" else data,
        hook := jh.SpikeHook(),
        hooks=hooks,
        steps=82,
        **settings,
    )
    [spike] = hook.spikes
    assert (spike.step, spike.update, spike.rows) == (81, 80, ())
    assert spike.layers == ("head",)
    assert "The update of step 80 has caused it" in str(spike)


def mean_step(state, batch):
    return state + 1, {"loss": batch.mean()}


def flat(count, rows=16, **high):
    data = np.ones((count, rows), np.float32)
    for name, where in high.items():
        data[int(name[2:]) - 1, where] = 1000
    return list(data)


def test_the_whole_batch_or_nothing_may_be_to_blame():
    train(flat(20, at15=slice(None)), hook := jh.SpikeHook(), step_fn=mean_step, state=0.0)
    assert hook.spikes[0].rows == tuple(range(16))
    feed = jh.FeedFnHook(lambda step: {"scale": 99.0 if step == 15 else 1.0})
    step = lambda state, batch, scale: (state + 1, {"loss": batch.mean() * scale})  # noqa: E731
    train(flat(20), hook, step_fn=step, state=0.0, hooks=[feed])
    assert (hook.spikes[0].rows, hook.spikes[0].update) == ((), None)
    assert "what hooks feed" in str(hook.spikes[0])


@settings(max_examples=60)
@given(data=st.data(), size=st.integers(64, 700), reduce=st.sampled_from([np.mean, np.sum, np.max]))
def test_a_few_rows_are_found_in_far_fewer_runs_than_there_are_rows(data, size, reduce):
    losses, runs = np.random.default_rng(size).exponential(size=size), []
    guilty = data.draw(st.sets(st.integers(0, size - 1), min_size=1, max_size=3))
    losses[[*guilty]] = data.draw(st.sampled_from([20.0 * size, np.nan]))

    def measure(order):
        runs.append(order)
        return rows.as_number(reduce(losses[order]))

    found = rows.search(measure, size, 10**6, too_high=rows.as_number(reduce(losses)) / 4)
    assert (set(found.rows), found.is_complete) == (guilty, True)
    assert len(runs) <= 8 + 2 * len(guilty) * np.ceil(np.log2(size))


def test_any_step_will_do_and_runs_far_fewer_times_than_there_are_rows(mesh):
    runs = []

    def count(x):
        runs.append(1)
        return x

    def step(state, batch):
        centred = batch["x"] - batch["x"].mean()  # which ties all rows together
        worst = jax.pure_callback(count, jax.ShapeDtypeStruct((), "float32"), abs(centred).max())
        return state + 1, {"gap": worst * batch["scale"].sum() + 1}

    rng = np.random.default_rng(0)
    data = [
        {"x": rng.random((3, 256), np.float32), "scale": np.ones(2, np.float32)} for _ in range(9)
    ]
    data[7]["x"][1, 99] = 500
    given = {"step_fn": step, "state": 0.0, "mesh": mesh}
    train(
        data,
        hook := jh.SpikeHook("gap"),
        batch_sharding={"x": jax.P(None, "data"), "scale": jax.P()},
        default_hooks=False,
        **given,
    )
    assert hook.spikes[0].rows == (99,)
    assert len(runs) < 64


def test_it_keeps_three_steps_and_its_findings_through_resumes(tmp_path):
    data = flat(60, at10=3, at20=4, at30=5, at40=6, at50=7)
    given = {"step_fn": mean_step, "state": 0.0, "workdir": tmp_path}
    interrupt = jh.CallbackHook(lambda ctx: signal.raise_signal(signal.SIGINT), every_steps=25)
    with pytest.raises(KeyboardInterrupt):
        train(data, jh.SpikeHook(), hooks=[interrupt], **given)
    train(data, hook := jh.SpikeHook(), **given)
    assert [(s.step, s.rows) for s in hook.spikes] == [(10 * n, (n + 2,)) for n in range(1, 6)]
    assert sorted(path.name for path in (tmp_path / "spikes").iterdir()) == ["30", "40", "50"]
    assert jh.debug.load_failed_step(tmp_path).step == 50
    assert jh.debug.load_failed_step(tmp_path, step=30).state == 29
    with pytest.raises(FileNotFoundError, match=r"\[30, 40, 50\], and not step 10"):
        jh.debug.load_failed_step(tmp_path, step=10)


def test_a_loop_gets_its_own_metrics_while_a_spike_is_explained():
    hook, data, seen = jh.SpikeHook(), flat(40, at12=2), []
    step = lambda state, batch: (state + 1, {"loss": batch.mean(), "n": state + 1})  # noqa: E731
    with jh.Loop(step, 0.0, hooks=[hook], steps_per_run=4, mesh=jobs.one_device()) as loop:
        seen = [int(loop.advance(batch)["n"]) for batch in data]
    assert (seen, hook.spikes[0].rows) == ([*range(1, 41)], (2,))


@pytest.mark.slow
@pytest.mark.parametrize("steps_per_run", [1, 16])
def test_it_raises_stops_or_rolls_back(steps_per_run, tmp_path):
    data = flat(40, at13=5, at27=6)
    given = {"step_fn": mean_step, "state": 0.0, "steps_per_run": steps_per_run}
    with pytest.raises(jh.SpikeError, match=r"(?s)At step 13.*row 5 of its 16") as caught:
        train(data, jh.SpikeHook(action="raise"), **given)
    assert caught.value.step == 13

    for _ in range(2):
        result = train(data, hook := jh.SpikeHook(action="stop"), workdir=tmp_path / "a", **given)
        assert (result.step, result.state, result.stop_reason) == (12, 12, "spike")
        assert [spike.rows for spike in hook.spikes] == [(5,)]

    given |= {"hooks": [jh.CheckpointSaverHook(every_steps=10)]}
    result = train(data, hook := jh.SpikeHook(action="rollback"), workdir=tmp_path / "b", **given)
    assert [(spike.step, spike.rows) for spike in hook.spikes] == [(13, (5,)), (24, (6,))]
    assert (result.step, result.history["spikes/rollbacks"].steps.tolist()) == (33, [10, 20])
    assert jh.debug.replay(**jobs.job(data) | given, workdir=tmp_path / "b", at=21).verified
    with pytest.raises(jh.SpikeError, match="max_rollbacks=1 is used up"):
        train(
            data, jh.SpikeHook(action="rollback", max_rollbacks=1), workdir=tmp_path / "c", **given
        )


def test_a_spike_is_explained_though_a_nan_in_its_run_stops_the_job():
    data, hooks = flat(40, at20=3), [jh.NanTensorHook(action="stop")]
    data[20][0] = np.nan
    given = {"step_fn": mean_step, "state": 0.0, "steps_per_run": 16}
    assert train(data, hook := jh.SpikeHook(), hooks=hooks, **given).step == 20
    assert hook.spikes[0].rows == (3,)


def test_a_spike_that_cannot_be_replayed_is_named_and_training_goes_on(caplog):
    given, hook = {"step_fn": mean_step, "state": 0.0}, jh.SpikeHook()
    double = jh.CallbackHook(lambda ctx: ctx.replace_state(2 * ctx.state), every_steps=20)
    large = given | {"state": np.zeros(100)}  # too many numbers for the journal
    assert jh.train(**jobs.job(flat(30, at20=1)) | large, hooks=[double, hook]).state[0] == 50
    assert "Its cause is unknown, because a hook has changed the state" in str(hook.spikes[0])
    train(flat(30, at20=1), hook := jh.SpikeHook(time_limit=0), **given)
    assert (hook.spikes[0].step, hook.spikes[0].rows) == (20, ())
    assert "spiked to 63.4375 from a median of 1." in caplog.text


def test_bad_arguments_are_refused():
    for make, message in [
        (lambda: jh.SpikeHook(factor=1), "factor must be a number above 1"),
        (lambda: jh.SpikeHook(action="skip"), "action must be one of"),
        (lambda: jh.SpikeHook(["loss"]), "name of a metric"),
        (lambda: train(jobs.batches(1), jh.SpikeHook("los")), "'los', but the metrics are"),
        (lambda: members.train(members.configs(2), hooks=[jh.SpikeHook()]), "has members"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            make()


def scaled_step(count, batch):
    scale = 2 * batch["gain"]
    scaled = batch["x"] * scale
    return count + 1, {"loss": (scaled**2).mean()}


@pytest.mark.parametrize(
    ("batch_size", "devices", "resumed_at"), [(8, 1, 0), ({0: 8, 60: 16}, 8, 55)], ids=str
)
def test_under_epochs_it_names_the_row_of_the_dataset_and_the_line(
    batch_size, devices, resumed_at, tmp_path, mesh_of, caplog
):
    data = {"x": np.ones(1200, np.float32), "gain": np.ones(1200), "row": np.arange(1200)}
    row = [*jh.epochs(data, batch_size, epochs=1, seed=3)][69]["row"][5]
    data["x"][row] = 100
    for steps in filter(None, (resumed_at, 80)):
        job = {"hooks": [hook := jh.SpikeHook()], "workdir": tmp_path, "mesh": mesh_of(devices)}
        jh.train(scaled_step, 0, jh.epochs(data, batch_size, seed=3), steps=steps, **job)
    [spike] = hook.spikes
    assert (spike.step, spike.rows, spike.dataset_rows) == (70, (5,), (row,))
    assert f"In the dataset, that is row {row}." in caplog.text
    first = (
        f"(100 times their usual size) are at {__file__}:{scaled_step.__code__.co_firstlineno + 2}"
    )
    assert f'{first}:\n    scaled = batch["x"] * scale' in str(spike)


@pytest.mark.parametrize("members", [None, jh.grid(seed=[1, 2])])
def test_so_does_a_nan_in_the_batch(members, mesh_of):
    data = {"x": np.ones(64, np.float32), "gain": np.ones(64)}
    data["x"][41] = np.nan
    batches = jh.epochs(data, 8, seed="member" if members else 1)
    with pytest.raises(jh.NanLossDuringTrainingError) as raised:
        jh.train(scaled_step, 0, batches, steps=8, members=members, mesh=mesh_of(1))
    assert raised.value.origin.dataset_rows == (41,)
    assert 'scaled = batch["x"] * scale' in str(raised.value)


def test_luck_in_the_state_does_not_shift_the_blame_from_a_row_to_an_update(mesh_of):
    def step(count, batch):
        luck = jax.numpy.where(count == 68, 0.02, 1)  # as when dropout hides most of an outlier
        return count + 1, {"loss": (1 + luck * batch).mean()}

    data = np.zeros((80, 8), np.float32)
    data[69, 5] = 1e4
    jh.train(step, 0, list(data), hooks=[hook := jh.SpikeHook()], mesh=mesh_of(1))
    assert [(spike.rows, spike.update) for spike in hook.spikes] == [((5,), None)]
