"""`jaxhooks set`, `save` and `stop`, given to jobs that are running."""

import json
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner

import jaxhooks as jh
from jaxhooks.cli import main
from jaxhooks.hooks import steering
from tests import probe

STATE = {"t": 0, "rate": 1, "total": np.uint32(0), "on": np.True_}
FAR = 10**9  # no job gets there before it is stopped


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(steering, "_LEAST_POLL_SECS", 0.01)
    monkeypatch.setattr("jaxhooks.workdir.disks.LocalDisk.poll_secs", 0.01)


def step(state, batch, member=None):
    """The total tells at which step each rate began. A batch of 0 gives a NaN."""
    rate = state["rate"] if member is None else member["gain"]
    total = state["total"] * 31 + jnp.uint32(rate) * state["on"]
    loss = jnp.where(batch["id"].max() == 0, jnp.nan, total % 1000)
    return state | {"t": state["t"] + 1, "total": total}, {"loss": loss}


def total_of(steps, changes):
    rates = np.ones(steps, int)
    for after, rate in sorted(changes.items()):
        rates[after:] = rate
    return probe.hash_of(rates)


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def step_in(answer):
    assert answer.exit_code == 0, answer.output
    return int(re.search(r"step (\d+)", answer.output)[1])


class Operator(jh.Hook):
    """Gives each command once the job has done that step, and slows the job until it returns."""

    schedule = jh.Schedule(every_steps=1)

    def __init__(self, *commands):
        self.commands, self.answers, self._thread = list(commands), [], None

    def at_pause(self, ctx):
        if self._thread:
            self._thread.join(0.05)
        is_busy = self._thread and self._thread.is_alive()
        if self.commands and self.commands[0][0] <= ctx.step and not is_busy:
            _, name, *rest = self.commands.pop(0)
            give = lambda: self.answers.append(run(name, ctx.workdir, *rest))  # noqa: E731
            self._thread = threading.Thread(target=give)
            self._thread.start()

    def wait(self):
        self._thread.join()
        return self.answers


def train(workdir, *hooks, data=probe.batches_from, **settings):
    job = {"step_fn": step, "state": STATE, "workdir": workdir, "hooks": hooks, "steps": FAR}
    return probe.train(data, **job | settings)


def test_each_command_says_its_step_and_the_next_start_trains_on(tmp_path, mesh, caplog):
    operator = Operator((2, "set", "rate=7"), (0, "save"), (0, "stop"))
    with caplog.at_level("INFO", "jaxhooks"):
        result = train(tmp_path, operator, mesh=mesh)
    set_at, saved_at, stopped_at = map(step_in, operator.wait())
    assert (result.step, result.stop_reason) == (stopped_at, "command")
    assert result.state["total"] == total_of(stopped_at, {set_at: 7})
    assert {saved_at, stopped_at} <= {*jh.checkpoints(tmp_path)}

    assert f"After step {set_at}, set rate=7." in caplog.text
    assert jh.history(tmp_path)["set/rate"].steps.tolist() == [set_at]
    status = run("status", tmp_path).output
    assert re.search(rf"after step {set_at} +set rate=7\n", status)
    assert "`jaxhooks stop` asked it to" in status

    later = train(tmp_path, steps=stopped_at + 5, mesh=mesh)
    assert later.state["total"] == total_of(stopped_at + 5, {set_at: 7})


def test_a_refusal_comes_at_the_command_and_leaves_no_trace(tmp_path):
    refused = {
        ("rat=2",): "Did you mean 'rate'?",
        ("rate=0.5",): "holds a whole number",
        ("on=false", "rate=fast"): "holds a number",
        ("rate=2", "--member", "0"): "the job has no members",
        ("rate=2", "--at", "0"): "is at step",
        ("rate=2", "--at", FAR): "would reach none of its steps",
        ("rate",): "is not NAME=VALUE",
        ("rate=1", "rate=2"): "given twice",
    }
    operator = Operator(*[(1, "set", *each) for each in refused], (0, "stop"))
    result = train(tmp_path, operator)
    for answer, message in zip(operator.wait(), refused.values(), strict=False):
        assert answer.exit_code != 0 and message in answer.output
    assert result.state["total"] == total_of(result.step, {})
    assert len(list((tmp_path / "commands").rglob("*.json"))) == 1


def test_a_change_for_a_later_step_holds_through_a_stop_a_kill_and_a_replay(tmp_path):
    operator = Operator((1, "set", "rate=7", "--at", 300), (0, "stop"))
    stopped_at = train(tmp_path, operator).step
    assert operator.wait()[0].output == "Will set rate=7 after step 300.\n"
    assert train(tmp_path, steps=310).state["total"] == total_of(310, {300: 7})

    for later in (300, 310):  # as if it had been killed before it saved them
        shutil.rmtree(tmp_path / "checkpoints" / str(later))
    assert jh.latest_checkpoint(tmp_path) == stopped_at
    hooks = [jh.CheckpointSaverHook(keep=1)]
    assert train(tmp_path, *hooks, steps=320).state["total"] == total_of(320, {300: 7})
    job = {"workdir": tmp_path, "mesh": jh.make_mesh()}
    past = jh.debug.replay(step, STATE, probe.batches_from, at=305, **job)
    assert past.verified and past.state["total"] == total_of(304, {300: 7})


def test_a_rollback_makes_the_change_again_at_its_step(tmp_path):
    def batches(done):
        return (probe.batch(0 if n == 305 else 1) for n in range(done + 1, FAR))

    def guard():
        return jh.NanTensorHook(action="rollback")

    operator = Operator((1, "set", "rate=7", "--at", 300), (0, "stop"))
    train(tmp_path, operator, guard(), data=batches)
    operator.wait()
    result = train(tmp_path, hook := guard(), data=batches, steps=310)
    assert hook.rollbacks == 1 and result.state["total"] == total_of(310, {300: 7})
    assert jh.history(tmp_path)["set/rate"].steps.tolist() == [300]


def test_a_rollback_returns_to_the_step_that_a_command_has_saved(tmp_path, caplog):
    def batches(done):
        return (probe.batch(0 if n == 305 else 1) for n in range(done + 1, FAR))

    operator = Operator((1, "save"), (0, "stop"))
    train(tmp_path, operator, jh.NanTensorHook(action="rollback"), data=batches)
    saved_at = step_in(operator.wait()[0])
    train(tmp_path, jh.NanTensorHook(action="rollback"), data=batches, steps=310)
    assert f"Rolled back to step {saved_at}" in caplog.text


def test_a_nan_after_a_change_names_it_and_a_newer_value_takes_its_place(tmp_path):
    def diverging(state, batch):
        state, metrics = step(state, batch)
        return state, {"loss": jnp.where(state["rate"] > 99, jnp.nan, metrics["loss"])}

    operator = Operator((200, "set", "rate=1000"))
    with pytest.raises(jh.NanLossDuringTrainingError, match="a command has set rate=1000"):
        train(tmp_path, operator, step_fn=diverging)
    for later in jh.checkpoints(tmp_path)[1:]:  # as a rollback may take it back
        shutil.rmtree(tmp_path / "checkpoints" / str(later))

    operator = Operator((1, "set", "rate=7"), (0, "stop"))
    train(tmp_path, operator, step_fn=diverging)
    set_at = step_in(operator.wait()[0])
    assert train(tmp_path, steps=400, step_fn=diverging).state["total"] == total_of(
        400, {set_at: 7}
    )
    status = run("status", tmp_path).output
    assert "set rate=7" in status and "set rate=1000" not in status


def test_a_member_is_set_and_status_shows_its_last_settings(tmp_path):
    operator = Operator((1, "set", "gain=7", "name=3", "--member", 1), (0, "stop"))
    configs = [{"gain": 1, "name": "a"}, {"gain": 1, "name": "a"}]
    result = train(tmp_path, operator, members=configs)
    set_at = step_in(operator.wait()[0])
    expected = [total_of(result.step, changes) for changes in ({}, {set_at: 7})]
    assert result.state["total"].tolist() == expected
    assert result.members[1].config == {"gain": 7, "name": "3"}
    report = json.loads(run("status", tmp_path, "--json").output)
    assert [member["config"]["gain"] for member in report["members"]] == [1, 7]


def test_a_loop_takes_commands_too(tmp_path):
    operator = Operator((1, "set", "on=False"), (0, "stop"))
    with jh.Loop(step, STATE, workdir=tmp_path, hooks=[operator]) as loop:
        while not loop.should_stop:
            loop.advance(probe.batch(1))
    assert loop.state["total"] == total_of(loop.step, {step_in(operator.wait()[0]): 0})


@pytest.mark.parametrize("command", [["set", "rate=2"], ["save"], ["stop"]])
def test_where_no_job_runs_a_command_fails_at_once(tmp_path, command):
    train(tmp_path, steps=1)
    for workdir in (tmp_path, tmp_path / "missing"):
        answer = run(command[0], workdir, *command[1:])
        assert answer.exit_code == 1 and "No job is running" in answer.output
    assert not (tmp_path / "missing").exists() and not (tmp_path / "commands").exists()


def test_a_command_that_is_not_answered_in_time_is_withdrawn(tmp_path):
    answers = []
    busy = jh.CallbackHook(
        lambda ctx: answers.append(run("stop", tmp_path, "--timeout", 0.05)), every_steps=3
    )
    assert train(tmp_path, busy, steps=5).step == 5
    assert answers[0].exit_code == 1 and "withdrawn" in answers[0].output


def test_what_was_left_for_an_earlier_start_or_is_no_command_is_deleted(tmp_path):
    def litter(ctx):
        (tmp_path / "commands/2.json").write_text('{"format": 1, "action": "explode"}')

    (tmp_path / "commands").mkdir()
    (tmp_path / "commands/1.json").write_text('{"format": 1, "action": "stop"}')
    operator = Operator((3, "save"), (0, "stop"))
    train(tmp_path, jh.CallbackHook(litter, every_steps=FAR, first_step=1), operator)
    assert [answer.exit_code for answer in operator.wait()] == [0, 0]
    assert not list((tmp_path / "commands").glob("*.json"))


@pytest.mark.slow
def test_a_job_in_another_process_is_steered_killed_and_resumed_to_the_same_bits(tmp_path):
    code = f"from {__name__} import *; train(sys.argv[1])"
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], cwd=root) as process:
        try:
            while jh.latest_checkpoint(tmp_path) is None and process.poll() is None:
                threading.Event().wait(0.1)
            set_at = step_in(run("set", tmp_path, "rate=7"))
        finally:
            process.kill()
    steps = max(set_at, jh.latest_checkpoint(tmp_path)) + 9
    assert train(tmp_path, steps=steps).state["total"] == total_of(steps, {set_at: 7})
