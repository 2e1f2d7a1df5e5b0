"""`jaxhooks bench`: how fast a user's own step runs, and where the time goes."""

import os

import click


@click.command("bench")
@click.argument("target", metavar="MODULE:FUNCTION")
@click.option(
    "--steps-per-run",
    "lengths",
    type=click.IntRange(min=1),
    multiple=True,
    default=(1, 8, 64, 512),
    show_default=True,
    metavar="N",
    help="A run length to try beside auto. Repeat it for several.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, min_open=True),
    default=3.0,
    show_default=True,
    metavar="SECS",
    help="How long to time each row.",
)
def command(target: str, lengths: tuple[int, ...], seconds: float) -> None:
    """Time your own step, and see where the time goes.

    FUNCTION takes no arguments and returns the keyword arguments of jh.train. It is called anew
    for each row. Its workdir and writers are not touched.
    """
    from jaxhooks.cli.bench.sweep import report
    from jaxhooks.cli.target import load_job

    os.environ.pop("JAXHOOKS_WORKDIR", None)
    for line in report(lambda: load_job(target), lengths, seconds):
        click.echo(line)
