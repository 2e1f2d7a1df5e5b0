"""`jaxhooks costs`: says which lines of a step take its time and its memory."""

import click

from jaxhooks.cli.option_types import WholeNumber
from jaxhooks.cli.target import load_job, plain_refusals


@click.command("costs")
@click.argument("target", metavar="MODULE:FUNCTION")
@click.option("--rows", type=WholeNumber(min=1), default=12, help="How many lines of each table.")
def command(target: str, rows: int) -> None:
    """Say which lines of a step take its time and its memory.

    FUNCTION takes no arguments and returns the keyword arguments of jh.train. Compiles the step,
    traces a few steps on the first batch, and writes nothing.

    \b
    jaxhooks costs train.py:job
    """
    from jaxhooks.debug.questions import costs_of_job

    with plain_refusals(target):
        costs = costs_of_job(load_job(target))
    click.echo(f"{costs.time.text(rows)}\n\n\n{costs.memory.text(rows)}")
