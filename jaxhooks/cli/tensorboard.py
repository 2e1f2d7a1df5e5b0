"""`jaxhooks tensorboard`: serves a workdir's curves and traces."""

import contextlib
import errno
import importlib.util
import json
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from typing import IO, TextIO
from urllib.parse import parse_qsl, urlencode
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import click

from jaxhooks.cli.option_types import WholeNumber

# A job's and a population's. TensorBoard leaves out a card that it does not have.
_PINNED = [{"plugin": "scalars", "tag": tag} for tag in ("loss", "loss/member_median")]


@click.command("tensorboard")
@click.argument("workdir")
@click.option(
    "--host",
    metavar="ADDRESS",
    default="127.0.0.1",
    help="The address to listen on. TensorBoard lets in anyone who can reach it.",
)
@click.option("--port", type=WholeNumber(0, 65535), default=6006, help="0 takes a free one.")
def command(workdir: str, host: str, port: int) -> None:
    """Show a job's curves and traces in TensorBoard.

    WORKDIR is a job's workdir, or a folder of them. Prints the URL, and serves until Ctrl-C. The
    token in the URL opens the debugger's tab.
    """
    from jaxhooks.workdir import files
    from jaxhooks.workdir.paths import resolve_path

    if not all(map(importlib.util.find_spec, ("tensorboard", "xprof"))):
        raise click.ClickException(
            "This needs TensorBoard and XProf. "
            'In the jaxhooks folder, run: pip install ".[tensorboard]"'
        )
    try:
        folder = resolve_path(workdir, "WORKDIR")
        if not files.exists(folder):
            raise click.ClickException(f"{folder} does not exist. Name a job's workdir.")
        logs = folder / "logs" if files.exists(folder / "logs") else folder
    except (ValueError, OSError, ImportError) as error:
        raise click.ClickException(str(error)) from error
    host = host.removeprefix("[").removesuffix("]")
    _check_address(host, port)
    with (
        tempfile.NamedTemporaryFile(prefix="tensorboard-", suffix=".log", delete=False) as log,
        _output_moved_to(log) as terminal,
        contextlib.suppress(KeyboardInterrupt),
    ):
        url = _launch(str(logs), host, port)
        click.echo(f"TensorBoard is at {url} (Ctrl-C stops it)\nIts log is {log.name}", terminal)
        threading.Event().wait()


@contextlib.contextmanager
def _output_moved_to(log: IO[bytes]) -> Iterator[TextIO]:
    """Gives the former standard output. XProf prints a line a request, and more from C++."""
    with open(os.dup(1), "w") as out, open(os.dup(2), "w") as err:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        try:
            yield out
        finally:
            sys.stdout.flush()
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)


def _check_address(host: str, port: int) -> None:
    """Fails at once and in one line, where TensorBoard would first load for seconds."""
    if not host:  # sockets take it for every address
        raise click.ClickException("--host is empty. Give an address, or leave --host out.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise click.ClickException(_port_is_taken(port)) from error
        raise click.ClickException(
            f"Cannot listen on port {port} of {host!r}: {error}. Give another --host or --port."
        ) from error


def _launch(logs: str, host: str, port: int) -> str:
    from tensorboard import default, program

    from jaxhooks.debug.web.tensorboard_tab import DebuggerTab

    tab = DebuggerTab()
    serve = program.create_port_scanning_werkzeug_server
    board = program.TensorBoard(
        plugins=[*default.get_plugins(), tab],
        server_class=lambda app, flags: serve(_loss_first(app), flags),
    )
    board.configure(logdir=logs, host=host, port=port)
    try:
        return f"{board.launch()}?token={tab.token}"
    except program.TensorBoardPortInUseError as error:  # it minds other addresses' ports too
        raise click.ClickException(_port_is_taken(port)) from error


def _loss_first(app: WSGIApplication) -> WSGIApplication:
    """TensorBoard sorts its cards by name, below those that the URL pins."""

    def redirecting(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        query = dict(parse_qsl(environ["QUERY_STRING"], keep_blank_values=True))
        if environ["PATH_INFO"] != "/" or query.keys() - {"token"}:
            return app(environ, start)
        pinned = urlencode({**query, "pinnedCards": json.dumps(_PINNED)})
        start("302 Found", [("Location", f"?{pinned}")])
        return []

    return redirecting


def _port_is_taken(port: int) -> str:
    return f"Port {port} is taken. Give another --port, or --port 0 for a free one."
