"""What every command's help and numeric options have in common."""

import click
import pytest
from click.testing import CliRunner
from jaxhooks_tpu import cli

from jaxhooks.cli import main


def commands(group):
    for command in group.commands.values():
        yield from commands(command) if isinstance(command, click.Group) else [command]


@pytest.mark.parametrize("group", [main, main.commands["debug"], cli.main])
def test_no_summary_is_cut_short_in_the_list_of_commands(group):
    output = CliRunner().invoke(group, ["--help"], terminal_width=78).output
    assert "..." not in output.partition("Commands:")[2]


@pytest.mark.parametrize("command", [*commands(main), *commands(cli.main)])
def test_help_explains_every_option_and_argument(command):
    usage, _, text = CliRunner().invoke(command, ["--help"]).output.partition("\n")
    assert all(param.help for param in command.params if isinstance(param, click.Option))
    assert "RANGE" not in text
    for argument in ("WORKDIR", "TARGET", "FUNCTION", "COMMAND"):
        assert argument in text or argument not in usage


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("demo --steps 1e4", "'--steps': '1e4' is not a valid whole number."),
        ("profile . --timeout 5s", "'--timeout': '5s' is not a valid number of seconds."),
        ("bench a:b --seconds nan", "'--seconds': 'nan' is not a valid number of seconds."),
    ],
)
def test_a_bad_number_is_named(line, message):
    result = CliRunner().invoke(main, line.split())
    assert result.exit_code == 2
    assert message in result.output
