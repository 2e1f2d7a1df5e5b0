"""`jaxhooks debug`: watch and hold running jobs from a terminal."""

import click


@click.group("debug")
def command() -> None:
    """Look inside running jobs."""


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
        console.run()
    finally:
        console.server.stop()
