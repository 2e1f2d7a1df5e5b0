"""A user's names cannot drive the terminal or forge a line."""

import jax.numpy as jnp
import pytest
from click.testing import CliRunner

import jaxhooks as jh
from jaxhooks.cli import main
from tests import probe

NAME, ESCAPED = "a\x1b[2J\nforged", r"a\x1b[2J\nforged"


def assert_escaped(text):
    assert ESCAPED in text
    assert "\x1b" not in text and "\nforged" not in text


def step_with(value):
    def step(state, batch):
        number = batch["id"].max().astype(jnp.float32)
        return {NAME: state[NAME] + 1}, {"loss": number, NAME: value(number)}

    return {"step_fn": step, "state": {NAME: 0.0}}


def test_the_log_and_the_commands_escape_names(tmp_path, caplog):
    job = step_with(lambda number: number) | {"workdir": tmp_path}
    probe.train(**job, steps=1, config={NAME: 1})
    hooks = [
        jh.LoggingTensorHook(every_steps=1),
        jh.EvalHook(lambda state, batch: {NAME: state[NAME]}, probe.batches(1), every_steps=1),
        jh.EarlyStoppingHook(f"eval/{NAME}", best="min", patience=1),
    ]
    probe.train(**job, steps=5, config={NAME: 2}, hooks=hooks)
    for words in ("config differs", "loss = 2", "step 2: eval/", "has not improved"):
        (line,) = (message for message in caplog.messages if words in message)
        assert_escaped(line)
    for command in (
        ["status"],
        ["compare", "--metric", NAME, "--best", "min"],
        ["compare", "--metric", "none"],
    ):
        assert_escaped(CliRunner().invoke(main, [*command, str(tmp_path)]).output)


def test_the_report_of_a_nan_escapes_names():
    job = step_with(lambda number: jnp.log(jh.debug.tap(NAME, 2.5 - number)))
    with pytest.raises(jh.NanLossDuringTrainingError) as raised:
        probe.train(**job, steps=5, hooks=[jh.NanTensorHook(metrics=[NAME])])
    assert_escaped(str(raised.value))


def test_the_report_of_a_spike_escapes_names():
    job = step_with(lambda number: jnp.where(number == 150, 1e3, 1 + jnp.sin(number) / 100))
    with pytest.raises(jh.SpikeError) as raised:
        probe.train(**job, steps=200, hooks=[jh.SpikeHook(NAME, action="raise")])
    assert_escaped(str(raised.value))


def test_a_formatters_own_line_keeps_its_colours(caplog):
    line = "\x1b[32mfine\x1b[0m"
    probe.train(steps=1, hooks=[jh.LoggingTensorHook(formatter=lambda _: line, every_steps=1)])
    assert line in caplog.messages
