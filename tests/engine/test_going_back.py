"""Going back undoes what the undone steps did, and an interruption changes nothing."""

import errno
import os
import random
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import optax
import pytest

import jaxhooks as jh
from tests import probe
from tests.debug.nan import jobs
from tests.summaries import readers


def rollback(**options):
    return jh.NanTensorHook(action="rollback", time_limit=0, **options)


def sigterm_at(step):
    return jh.CallbackHook(
        lambda ctx: ctx.step == step and signal.raise_signal(signal.SIGTERM), every_steps=step
    )


def score(state, batch):
    return {"loss": -state["count"] + 0 * state["w"].sum()}


def silent_step(state, batch):
    """A spoiled state does not show in its loss."""
    return jobs.step(state, batch)[0], {"loss": np.log(2) * batch["rate"].min() ** 0.5}


def assert_steps_go_back_only_after_a_rewind(calls):
    reached = 0
    for method, *arguments in calls:
        if arguments:
            assert method == "rewind" or arguments[0] >= reached, calls
            reached = arguments[0]


@pytest.mark.parametrize("keep", [1, 5])
def test_a_save_that_a_signal_caused_is_no_target_and_the_target_outlives_keep(tmp_path, keep):
    def train(*hooks):
        saver = jh.CheckpointSaverHook(every_steps=10, keep=keep)
        return jobs.train(jobs.batches(30, loss=[18]), *hooks, rollback(), saver, workdir=tmp_path)

    for step in (13, 15):
        with pytest.raises(SystemExit):
            train(sigterm_at(step))
    assert probe.saved_steps(tmp_path) == ([10, 15] if keep == 1 else [0, 10, 13, 15])
    assert train().state["hash"] == jobs.hash_after(30, but=range(11, 19))


def test_a_job_that_cannot_roll_back_keeps_no_more_than_it_is_told(tmp_path):
    saver = jh.CheckpointSaverHook(every_steps=10, keep=1)
    with pytest.raises(SystemExit):
        probe.train(workdir=tmp_path, hooks=[saver, sigterm_at(15)])
    assert probe.saved_steps(tmp_path) == [15]


def test_a_timed_saver_of_a_job_that_is_often_interrupted_still_makes_targets(tmp_path):
    def train(*hooks):
        clock, saver = probe.Ticker(1), jh.CheckpointSaverHook(every_secs=10)
        settings = {"workdir": tmp_path, "clock": clock, "steps_per_run": 1}
        return jobs.train(jobs.batches(20, loss=[14]), clock, *hooks, rollback(), saver, **settings)

    for step in (4, 8, 12):
        with pytest.raises(SystemExit):
            train(sigterm_at(step))
    assert train().state["hash"] == jobs.hash_after(20, but=range(11, 15))


def test_a_stop_that_an_undone_evaluation_asked_for_is_undone_with_its_points(tmp_path):
    hooks = [
        jh.EvalHook(score, probe.batches(1), every_steps=10),
        jh.EarlyStoppingHook(patience=1),
        jh.CheckpointSaverHook(every_steps=10),
    ]
    result = jobs.train(jobs.batches(50, state=[20]), *hooks, rollback(), workdir=tmp_path)
    assert (result.step, result.stop_reason) == (40, "data")
    assert readers.series(tmp_path / "logs/eval")["loss"] == [(s, -s) for s in (10, 20, 30, 40)]


@pytest.mark.parametrize(("asked_at", "last"), [(8, 22), (12, 25)])
def test_a_last_step_stands_only_if_the_step_that_asked_for_it_does(tmp_path, asked_at, last):
    def limit(ctx):
        if ctx.step == asked_at and not guard.rollbacks:
            ctx.stop_at(22)

    def train(*hooks):
        hooks = [*hooks, jh.CallbackHook(limit, every_steps=4), guard]
        saver = jh.CheckpointSaverHook(every_steps=10)
        return jobs.train(jobs.batches(30, loss=[15]), *hooks, saver, workdir=tmp_path)

    guard = rollback()
    with pytest.raises(SystemExit):
        train(sigterm_at(13))
    assert train().step == last


def test_a_stop_from_another_thread_outlasts_a_rollback(tmp_path):
    def ask(ctx):
        thread = threading.Thread(target=ctx.request_stop, args=["operator"])
        thread.start()
        thread.join()

    hooks = [jh.CallbackHook(ask, every_steps=20), jh.CheckpointSaverHook(every_steps=10)]
    result = jobs.train(jobs.batches(50, state=[20]), *hooks, rollback(), workdir=tmp_path)
    assert (result.step, result.stop_reason) == (10, "operator")


def test_two_rollbacks_to_one_checkpoint_give_each_point_once(tmp_path):
    hooks = [jh.CheckpointSaverHook(every_steps=10), jh.SummarySaverHook(every_steps=1)]
    jobs.train(jobs.batches(22, loss=[13, 16]), *hooks, rollback(), workdir=tmp_path)
    assert readers.series(tmp_path / "logs/train")["nan/rollbacks"] == [(10, 1), (11, 2)]
    assert readers.steps(tmp_path / "logs/train") == list(range(1, 17))


def test_a_fresh_restart_gives_the_point_of_step_0_once(tmp_path):
    for _ in range(2):
        hooks = [jh.EvalHook(score, probe.batches(1), every_steps=2, first_step=0)]
        probe.train(steps=2, workdir=tmp_path, hooks=hooks, default_hooks=False)
    assert readers.steps(tmp_path / "logs/eval") == [0, 2]


def test_what_was_written_before_a_step_that_a_signal_cut_off_is_written_again(tmp_path):
    class Interrupt(jh.Hook):
        schedule = jh.Schedule(every_steps=4)

        def before_step(self, ctx, call):
            signal.raise_signal(signal.SIGTERM)

    def train(*hooks):
        step = jh.make_step(lambda w, batch: w * batch["id"].sum(), optax.sgd(0.1))
        state, hooks = jh.make_state(1.0, optax.sgd(0.1)), [jh.GradientHook(every_steps=2), *hooks]
        probe.train(step_fn=step, state=state, steps=6, workdir=tmp_path, hooks=hooks)

    with pytest.raises(SystemExit):
        train(Interrupt())
    train()
    assert readers.steps(tmp_path / "logs/train", "norm/grads") == [2, 4, 6]


def test_a_tracker_gets_the_steps_of_all_hooks_in_order():
    tracker = readers.Recorder()
    probe.train(steps=3000, writers=[tracker])
    assert sum(call[0] == "scalars" and "loss" in call[2] for call in tracker.calls) == 30
    assert_steps_go_back_only_after_a_rewind(tracker.calls)


def test_a_finished_job_says_that_it_did_no_step(tmp_path, caplog):
    for steps, is_told in ((3, False), (3, True), (4, False)):
        caplog.clear()
        probe.train(steps=steps, workdir=tmp_path)
        assert ("at step 3, for the reason 'steps', so this start did no" in caplog.text) == is_told


# All of it together


class Killed(BaseException):
    pass


class Mishaps(jh.Hook):
    """Signals and kills, each at the first time that a method sees its step or a later one."""

    schedule = jh.Schedule(every_steps=1)

    def __init__(self, planned):
        self.planned = planned

    def meet(self, ctx, method):
        for mishap in self.planned:
            step, where, kind = mishap
            is_second = kind == "signal" and ctx.is_signalled  # which would end this process
            if where == method and ctx.step >= step and not is_second:
                self.planned.remove(mishap)
                return self.kill(ctx) if kind == "kill" else signal.raise_signal(signal.SIGTERM)
        return None

    def kill(self, ctx):
        """The next start gets the workdir as it is now."""
        for thread in threading.enumerate():
            if thread.name.startswith("jaxhooks-save"):
                thread.join()
        ctx.writer.flush()
        in_flux = shutil.ignore_patterns("goodput.json", "notices.json*")
        shutil.copytree(ctx.workdir, f"{ctx.workdir} as killed", ignore=in_flux)
        raise Killed

    def after_run(self, ctx, run):
        self.meet(ctx, "after_run")

    def after_rewind(self, ctx):
        self.meet(ctx, "after_rewind")

    def before_save(self, ctx):
        self.meet(ctx, "before_save")


class Job:
    def __init__(self, draw):
        self.steps_per_run = draw.choice(["auto", 1, 3, 7])
        self.step = draw.choice([jobs.step, silent_step])
        self.steps = draw.choice([None, 30, 41])
        self.action = draw.choice(["rollback"] * 4 + ["skip", "stop"])
        loss, state, spike = (draw.sample(range(2, 45), draw.randint(0, 2)) for _ in range(3))
        self.batches = jobs.batches(48, loss=loss, state=state, spike=spike)
        self.spike_factor = draw.choice([None, 10]) if self.action == "rollback" else None
        self.saving = {"every_steps": draw.randint(3, 12), "keep": draw.choice([1, 2, None])}
        self.saving |= draw.choice([{}, {"keep_best": "eval/loss"}])
        self.evaluating = {"every_steps": draw.randint(2, 9), "first_step": draw.choice([None, 0])}
        self.patience = draw.choice([None, 2, 4])
        self.reporting = {"every_steps": draw.randint(1, 5), "at_end": draw.random() < 0.5}
        self.reporting["reduce"] = draw.choice(["last", "mean"])
        self.order = draw.random()

    def train(self, workdir, mishaps, tracker):
        def noisy(state, batch):
            return {"loss": (state["hash"] % 97).astype("f4") + 0 * state["w"].sum()}

        stopping = [jh.EarlyStoppingHook(patience=self.patience)] if self.patience else []
        limits = {"action": self.action, "max_rollbacks": 9, "time_limit": 0}
        guards = [jh.NanTensorHook(**limits)]
        if self.spike_factor:
            guards.append(jh.SpikeHook(factor=self.spike_factor, **limits))
        groups = [
            [jh.EvalHook(noisy, probe.batches(2), **self.evaluating), *stopping],
            [jh.CheckpointSaverHook(**self.saving)],
            [jh.SummarySaverHook(**self.reporting)],
            guards,
            [mishaps, jh.CallbackHook(lambda ctx: mishaps.meet(ctx, "at_pause"), every_steps=6)],
        ]
        random.Random(self.order).shuffle(groups)
        settings = {"step_fn": self.step, "steps": self.steps, "steps_per_run": self.steps_per_run}
        hooks = [hook for group in groups for hook in group]
        return jobs.train(self.batches, *hooks, workdir=workdir, writers=[tracker], **settings)

    def outcome(self, workdir, planned):
        mishaps, tracker = Mishaps(planned), readers.Recorder()
        while True:
            try:
                result = self.train(workdir, mishaps, tracker)
                break
            except (SystemExit, Killed):
                pass
            except jh.NanLossDuringTrainingError as error:
                assert "the job was told to stop" in str(error)
            if (killed := Path(f"{workdir} as killed")).exists():
                shutil.rmtree(workdir)
                killed.rename(workdir)
        assert_steps_go_back_only_after_a_rewind(tracker.calls)
        curves = {
            f"{log.name}/{tag}": content_of(points)
            for log in (workdir / "logs").iterdir()
            for tag, points in readers.series(log).items()
            if points
        }
        bits = {name: np.asarray(leaf).tobytes() for name, leaf in result.state.items()}
        return {"step": result.step, "reason": result.stop_reason, "state": bits, **curves}


def content_of(points):
    """A curve's bits, or the reports. A spike is met and reported again if its rollback is lost."""
    if points[0][1].dtype == object:
        return {(step, text.item()) for step, text in points}
    return [(step, value.tobytes()) for step, value in points]


def fail_some_saves(monkeypatch, draw):
    """Before anything is written, or when all is but the folder's name."""
    failing, count = set(draw.sample(range(20), draw.randint(0, 4))), iter(range(10**6))

    def flaky(move):
        def call(source, target):
            is_saving = threading.current_thread().name.startswith("jaxhooks-save")
            is_chosen = str(source).endswith((".saving", "record.json.draft"))
            if is_saving and is_chosen and next(count) in failing:
                raise OSError(errno.EIO, "Input/output error")
            return move(source, target)

        return call

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, flaky(getattr(os, name)))


SEEDS = [*range(6), *(pytest.param(seed, marks=pytest.mark.heavy) for seed in range(6, 80))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.filterwarnings("ignore:The save of step", "ignore:.*has not seen that metric")
def test_signals_kills_and_failed_saves_change_nothing(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    job = Job(draw)
    expected = job.outcome(tmp_path / "calm", [])
    methods = ["after_run", "at_pause", "before_save", "after_rewind"]
    planned = [
        (draw.randint(0, expected["step"]), draw.choice(methods), draw.choice(["kill", "signal"]))
        for _ in range(draw.randint(1, 5))
    ]
    fail_some_saves(monkeypatch, draw)
    assert job.outcome(tmp_path / "troubled", planned) == expected
