"""`jaxhooks debug`: watch and hold jobs from a terminal or a browser, live or replayed."""

import functools
from collections.abc import Callable
from typing import Any

import click

from jaxhooks import extras
from jaxhooks.cli.option_types import WholeNumber
from jaxhooks.cli.target import load_job, plain_refusals


def _web_options(function: Callable[..., None]) -> Callable[..., None]:
    web = click.option("--web", is_flag=True, help="Use a browser in place of the prompt.")
    port = click.option(
        "--web-port",
        metavar="N",
        type=WholeNumber(0, 65535),
        help="The page's port, as for an SSH tunnel.  [default: a free one]",
    )
    return web(port(function))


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
@click.option("--dump", metavar="FOLDER", help="Write all values that arrive, for a DumpReader.")
@_web_options
def serve(web: bool, web_port: int | None, **settings: Any) -> None:
    """Open a debugger for jobs that have a GrpcDebugHook."""
    try:
        front = _front(web, web_port)(**settings)
        front.server.start()
    except (ImportError, OSError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    try:
        address = front.server.address
        front.say(
            f"Listening on {address}. Give a job hooks=[jh.debug.GrpcDebugHook({address!r})]."
        )
        front.run()
    finally:
        front.server.stop()


@command.command()
@click.argument("target", metavar="MODULE:FUNCTION")
@click.argument("workdir")
@click.option(
    "--at", metavar="N", type=WholeNumber(min=1), required=True, help="The step to look at."
)
@_web_options
def replay(target: str, workdir: str, at: int, web: bool, web_port: int | None) -> None:
    """Open the debugger at a past step of the job in WORKDIR.

    FUNCTION returns the keyword arguments of jh.train. The job is replayed from its nearest
    checkpoint, and held before step N. WORKDIR is only read, so the job may be running.
    """
    try:
        from jaxhooks.debug.past.held_replay import open_debugger

        make_front = _front(web, web_port)
    except ImportError as error:
        raise click.ClickException(str(error)) from error
    job = load_job(target)
    with plain_refusals(target):
        open_debugger(job | {"workdir": workdir}, at, make_front)


def _front(web: bool, web_port: int | None) -> Callable[..., Any]:
    """Makes the console, or the page's server, of a `DebugServer`'s settings."""
    if web or web_port is not None:
        extras.require("werkzeug", "debug", "--web")
        from jaxhooks.debug.web.serving import BrowserFront

        return functools.partial(BrowserFront, web_port or 0)
    from jaxhooks.debug.remote.console import Console

    return Console
