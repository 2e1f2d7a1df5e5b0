"""`jaxhooks debug`: watch and hold jobs from a terminal, live or replayed."""

import click

from jaxhooks.cli.option_types import WholeNumber
from jaxhooks.cli.target import load_job, plain_refusals


@click.group("debug")
def command() -> None:
    """Look inside running jobs, and past steps."""


@command.command()
@click.option("--port", metavar="N", default=6064, help="0 takes a free one.")
@click.option(
    "--host",
    metavar="ADDRESS",
    default="127.0.0.1",
    help="The address to listen on. Any but loopback needs a token.",
)
@click.option(
    "--token", envvar="JAXHOOKS_DEBUG_TOKEN", show_envvar=True, help="A secret that jobs must give."
)
@click.option("--hold", is_flag=True, help="Hold each job as soon as it connects.")
@click.option("--max-bytes", metavar="N", default=2**30, help="The largest value to accept.")
def serve(port: int, host: str, token: str | None, hold: bool, max_bytes: int) -> None:
    """Open a debugger for jobs that have a GrpcDebugHook."""
    try:
        from jaxhooks.debug.remote.console import Console

        console = Console(host=host, port=port, token=token, hold=hold, max_bytes=max_bytes)
        console.server.start()
    except (ImportError, OSError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    try:
        address = console.server.address
        console.say(
            f"Listening on {address}. Give a job hooks=[jh.debug.GrpcDebugHook({address!r})]."
        )
        console.run()
    finally:
        console.server.stop()


@command.command()
@click.argument("target", metavar="MODULE:FUNCTION")
@click.argument("workdir")
@click.option(
    "--at", metavar="N", type=WholeNumber(min=1), required=True, help="The step to look at."
)
def replay(target: str, workdir: str, at: int) -> None:
    """Open the debugger at a past step of the job in WORKDIR.

    FUNCTION returns the keyword arguments of jh.train. The job is replayed from its nearest
    checkpoint, and held before step N. WORKDIR is only read, so the job may be running.
    """
    try:
        from jaxhooks.debug.past.console_replay import open_console
    except ImportError as error:
        raise click.ClickException(str(error)) from error
    job = load_job(target)
    with plain_refusals(target):
        open_console(job | {"workdir": workdir}, at)
