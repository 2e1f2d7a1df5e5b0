"""Replays what TensorFlow's own hooks were recorded to do. We differ only by DIFFERENCES."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import jaxhooks as jh
from tests import probe
from tests.hooks.tracking import Curves

RECORDED = json.loads((Path(__file__).parents[1] / "reference/tensorflow_hooks.json").read_text())
_numbers = Counter()
CASES = {}
for _case in RECORDED["cases"]:
    _numbers[_case["hook"]] += 1
    CASES[f"{_case['hook']}-{_numbers[_case['hook']]}"] = _case

# For each deliberate difference, the cases that show it, with our values where they differ.
DIFFERENCES = {
    "a job at its last step does no step": {
        "StopAtStepHook-8": {"final_step": 10},
        "StopAtStepHook-9": {"final_step": 15},
        "StopAtStepHook-11": {"final_step": 0},
    },
    "num_steps below 1 is refused": {
        "StopAtStepHook-10": {"refused": True, "final_step": 0, "stop_requested": False},
        "StopAtStepHook-12": {"refused": True, "final_step": 5, "stop_requested": False},
    },
    "a resume does not save again": {
        "CheckpointSaverHook-10": {"saved_steps": []},
        "CheckpointSaverHook-12": {"saved_steps": [10, 13, 15]},
        "CheckpointSaverHook-17": {"saved_steps": [11, 15]},
    },
    "a stop requested at the first save counts": {
        "CheckpointSaverHook-16": {"saved_steps": [0], "kept_steps": [0], "final_step": 0},
    },
    "hooks are never late with several steps a run": {
        "SummarySaverHook-11": {"steps": [5, 15, 25, 35]},
        "SummarySaverHook-12": {"steps": [5, 10, 15, 20, 25, 30]},
        "SummarySaverHook-13": {"steps": [10, 15, 20, 25, 30, 35, 40, 45, 50]},
        "ProfilerHook-11": {"steps": [11, 21]},
        "ProfilerHook-12": {"steps": [10, 20, 30, 40]},
        "ProfilerHook-13": {"steps": [5, 10, 15, 20, 25, 30]},
        "NanTensorHook-8": {"bad_step": 106},
    },
    "intervals count steps, not runs": {
        "LoggingTensorHook-9": {"steps": list(range(5, 31, 2))},
        "LoggingTensorHook-10": {"steps": list(range(13, 74, 5))},
    },
    "a timed hook first fires a full interval after the start": {
        "SummarySaverHook-4": {"steps": [3, 6]},
        "SummarySaverHook-8": {"steps": [4, 8]},
        "SummarySaverHook-9": {"steps": [10, 13]},
        "SummarySaverHook-10": {"steps": [10, 20, 30]},
        "LoggingTensorHook-5": {"steps": [2]},
        "LoggingTensorHook-6": {"steps": [2, 3]},
        "LoggingTensorHook-11": {"steps": [4, 8]},
        "LoggingTensorHook-12": {"steps": [10, 13, 15]},
    },
    "infinity is a fault": {
        "NanTensorHook-5": {"raised": "NanLossDuringTrainingError", "bad_step": 2, "ended": False},
        "NanTensorHook-6": {"bad_step": 2, "warned": True},
        "NanTensorHook-7": {"raised": "NanLossDuringTrainingError", "bad_step": 2, "ended": False},
    },
    "a loss may be an array": {"NanTensorHook-10": {"raised": None, "ended": True}},
}
OURS = {name: values for cases in DIFFERENCES.values() for name, values in cases.items()}


def step(count, batch):
    return count + 1, {"loss": batch[0], "foo": batch.sum() * 0 + 42}


class Listener(jh.Hook):
    """Stands for TensorFlow's CheckpointSaverListener."""

    def __init__(self, stops_from=None):
        self.stops_from, self.calls, self.saved = stops_from, Counter(), []

    def begin(self, ctx):
        self.calls["begin"] += 1

    def before_save(self, ctx):
        self.calls["before_save"] += 1

    def after_save(self, ctx):
        self.calls["after_save"] += 1
        self.saved.append(ctx.step)
        if self.stops_from is not None and ctx.step >= self.stops_from:
            ctx.request_stop()

    def end(self, ctx):
        self.calls["end"] += 1


class Replay:
    """One case as a job. Its cap on runs is the end of the data, and step N's loss is N."""

    def __init__(self, case, workdir, saved_at, caplog):
        self.args, self.theirs, self.start = case["args"], case["observed"], case["start"]
        self.run_length, self.workdir, self.caplog = case["steps_per_run"], workdir, caplog
        self.losses = list(range(1, self.start + case["runs"] * self.run_length + 1))
        self.clock = probe.Ticker((case["secs_per_run"] or 0) / self.run_length)
        if self.start:
            shutil.copytree(saved_at(self.start), workdir)

    def schedule(self, steps, secs, first_step=None):
        if self.args.get(steps):
            return {"every_steps": self.args[steps], "first_step": first_step}
        return {"every_secs": self.args.get(secs)}

    def train(self, *hooks, **settings):
        uses_files = self.start or any(hook.needs_workdir for hook in hooks)
        return train(
            self.losses,
            hooks=[self.clock, *hooks],
            clock=self.clock,
            steps_per_run=self.run_length,
            workdir=self.workdir if uses_files else None,
            **settings,
        )


def train(losses, **settings):
    batches = [np.array([loss], np.float32) for loss in losses]
    return probe.train(batches, step_fn=step, state=0, default_hooks=False, **settings)


def pick(observed, *names):
    return {name: observed[name] for name in names}


def stop_at_step(replay):
    theirs = pick(replay.theirs, "final_step", "stop_requested") | {"refused": False}
    try:
        hook = jh.StopAtStepHook(**replay.args)
    except ValueError as error:
        assert "num_steps must be a whole number of at least 1" in str(error)
        return theirs, {"refused": True, "final_step": replay.start, "stop_requested": False}
    result = replay.train(hook)
    assert result.state == result.step
    stopped = result.stop_reason == "steps"
    return theirs, {"refused": False, "final_step": result.step, "stop_requested": stopped}


def checkpoint_saver(replay):
    fired = [replay.start]

    class Saver(jh.CheckpointSaverHook):
        def at_pause(self, ctx):
            fired.append(ctx.step)
            super().at_pause(ctx)

    listener = Listener(replay.args.get("listener_stops_from_step"))
    result = replay.train(Saver(**replay.schedule("save_steps", "save_secs")), listener)
    recorded = replay.theirs["listener_counts"], replay.theirs["saved_steps"]
    for calls, saved in (recorded, (listener.calls, listener.saved)):
        each_save = {"before_save": len(saved), "after_save": len(saved)}
        assert Counter(calls) == Counter({"begin": 1, "end": 1} | each_save)
    ours = {
        "saved_steps": listener.saved,
        "saved_in_end": result.step not in fired,
        "kept_steps": sorted(int(path.name) for path in replay.workdir.glob("checkpoints/[0-9]*")),
        "final_step": result.step,
        "stop_requested": result.stop_reason == "hook",
    }
    return pick(replay.theirs, *ours), ours


def step_counter(replay):
    curves = Curves()
    hook = jh.StepCounterHook(**replay.schedule("every_n_steps", "every_n_secs"))
    replay.train(hook, writers=[curves])
    rates = curves["global_step/sec"]
    ours = {"steps": list(rates), "values": np.float32(list(rates.values())).tolist()}
    return pick(replay.theirs, *ours), ours


def summary_saver(replay):
    curves = Curves()
    schedule = replay.schedule("save_steps", "save_secs", replay.start + replay.run_length)
    replay.train(jh.SummarySaverHook("loss", **schedule), writers=[curves])
    # TensorFlow's values show that each point was evaluated afresh; ours are those of their steps.
    assert replay.theirs["values"] == list(range(1, len(replay.theirs["steps"]) + 1))
    assert list(curves["loss"].values()) == list(curves["loss"])
    return pick(replay.theirs, "steps"), {"steps": list(curves["loss"])}


def logging_tensor(replay):
    schedule = replay.schedule("every_n_iter", "every_n_secs", replay.start + replay.run_length)
    replay.train(jh.LoggingTensorHook("foo", at_end=replay.args.get("at_end", False), **schedule))
    lines = [re.fullmatch(r"step (\d+): (.*)", line) for line in replay.caplog.messages]
    lines = [line for line in lines if line]
    theirs = replay.theirs
    at_end = [theirs["end_message"]] if theirs["end_message"] else []
    # Our lines name the step where TensorFlow's give the time since the last.
    assert {line[2] for line in lines} == {m.split(" (")[0] for m in theirs["messages"] + at_end}
    steps = theirs["steps"] + [theirs["final_step"]] * len(at_end)
    return {"steps": steps}, {"steps": [int(line[1]) for line in lines]}


def profiler(replay):
    # TensorFlow never traces its first run.
    first_step = 2 if replay.args.get("save_steps") == 1 else None
    schedule = replay.schedule("save_steps", "save_secs", first_step)
    replay.train(jh.ProfilerHook(num_steps=1, **schedule))
    traced = []
    for path in replay.workdir.glob("logs/train/timeline-*"):
        details = [event.get("args", {}) for event in json.loads(path.read_text())["traceEvents"]]
        (marked,) = [int(args["step_num"]) for args in details if "step_num" in args]
        assert path.name == f"timeline-{marked}.json"
        traced.append(marked)
    steps = replay.theirs["traced_steps"]
    assert replay.theirs["files"] == [f"timeline-{step}.json" for step in steps]
    return {"steps": steps}, {"steps": sorted(traced)}


def nan_tensor(replay):
    fed = np.repeat(np.array(replay.args["losses"], np.float32), replay.run_length, axis=0)
    replay.losses[replay.start :] = list(fed)
    action = "raise" if replay.args["fail_on_nan_loss"] else "stop"
    final = jh.FinalOpsHook(lambda ctx: True)
    try:
        result = replay.train(jh.NanTensorHook(action=action, time_limit=0), final)
        # We go back to the last good step, where TensorFlow keeps the spoiled state.
        raised, bad_step = None, result.step + 1 if result.stop_reason == "nan" else None
    except jh.NanLossDuringTrainingError as error:
        raised, bad_step = type(error).__name__, error.step
    warned = any(record.levelname == "WARNING" for record in replay.caplog.records)
    observed = replay.theirs
    theirs = {
        "raised": observed["raised"],
        "bad_step": observed["final_step"] if observed["log"] else None,
        "warned": any(level == "warning" for level, _ in observed["log"]),
        "ended": observed["end_called"],
    }
    ours = {"raised": raised, "bad_step": bad_step, "warned": warned, "ended": bool(final.value)}
    return theirs, ours


REPLAYS = {
    "StopAtStepHook": stop_at_step,
    "CheckpointSaverHook": checkpoint_saver,
    "StepCounterHook": step_counter,
    "SummarySaverHook": summary_saver,
    "LoggingTensorHook": logging_tensor,
    "ProfilerHook": profiler,
    "NanTensorHook": nan_tensor,
}


@pytest.fixture(scope="module")
def saved_at(tmp_path_factory):
    """Gives a workdir whose only checkpoint is of that step."""
    workdirs = {}

    def workdir_at(step):
        if step not in workdirs:
            workdirs[step] = tmp_path_factory.mktemp("start")
            save = jh.CallbackHook(lambda ctx: ctx.request_save(), at_end=True)
            train(range(1, step + 1), workdir=workdirs[step], hooks=[save])
        return workdirs[step]

    return workdir_at


@pytest.mark.parametrize("name", CASES)
def test_a_hook_does_as_tensorflows_but_for_a_listed_difference(name, tmp_path, saved_at, caplog):
    case, different = CASES[name], OURS.get(name, {})
    theirs, ours = REPLAYS[case["hook"]](Replay(case, tmp_path / "job", saved_at, caplog))
    assert ours == theirs | different
    assert all(theirs[key] != value for key, value in different.items())


def test_at_end_does_not_repeat_a_line_as_tensorflow_does(caplog):
    case = CASES["LoggingTensorHook-6"]
    assert case["observed"]["steps"][-1] == case["observed"]["final_step"] == 3
    assert case["observed"]["end_message"]
    train([1, 2, 3], hooks=[jh.LoggingTensorHook("foo", first_step=1, every_steps=2, at_end=True)])
    assert caplog.messages == ["step 1: foo = 42.0", "step 3: foo = 42.0"]


def test_each_difference_names_a_case_of_its_own():
    assert OURS.keys() <= CASES.keys()
    assert len(OURS) == sum(map(len, DIFFERENCES.values()))
