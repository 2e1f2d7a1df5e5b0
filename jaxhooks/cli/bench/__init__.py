"""`jaxhooks bench`: how fast a user's own step runs, and where the time goes."""

import os

import click

from jaxhooks.cli.option_types import Seconds, WholeNumber


@click.command("bench")
@click.argument("target", metavar="MODULE:FUNCTION")
@click.option(
    "--steps-per-run",
    "lengths",
    type=WholeNumber(min=1),
    multiple=True,
    default=(1, 8, 64, 512),
    help="A run length to try beside auto. Repeat it for several.",
)
@click.option("--seconds", type=Seconds(), default=3.0, help="How long to time each row.")
def command(target: str, lengths: tuple[int, ...], seconds: float) -> None:
    """Time your own step, and see where the time goes.

    FUNCTION takes no arguments and returns the keyword arguments of jh.train. It is called anew
    for each row. Its workdir and writers are not touched.

    \b
    jaxhooks bench train.py:job
    """
    from jaxhooks.cli.bench.sweep import report
    from jaxhooks.cli.target import load_job, plain_refusals

    os.environ.pop("JAXHOOKS_WORKDIR", None)
    with plain_refusals(target):
        for line in report(lambda: load_job(target), lengths, seconds):
            click.echo(line)
