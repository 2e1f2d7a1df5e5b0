"""The `jaxhooks` command. Subcommands import JAX only when they run, so `--help` is instant."""

import click

from jaxhooks.cli import (
    bench,
    check,
    compare,
    costs,
    debug,
    demo,
    diff,
    doctor,
    launch,
    lint,
    profile,
    report,
    status,
    steer,
    tensorboard,
)

_MODULES = (
    *(demo, status, compare, report, tensorboard, profile, debug, diff),
    *(lint, costs, bench, launch, check, doctor),
)


@click.group(
    commands=[*(module.command for module in _MODULES), *steer.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="jaxhooks")
def main() -> None:
    """Train, watch and debug JAX jobs. Start with `jaxhooks demo`."""
