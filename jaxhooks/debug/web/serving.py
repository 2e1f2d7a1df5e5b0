"""Serves the debugger's page on loopback, for `jaxhooks debug serve` and `replay`."""

import contextlib
import socket
from typing import Any

from werkzeug.serving import WSGIRequestHandler, make_server

from jaxhooks.debug.web.app import DebuggerApp
from jaxhooks.debug.web.guard import new_token
from jaxhooks.debug.web.workbench import Workbench

_HOST = "127.0.0.1"


class _Unlogged(WSGIRequestHandler):
    def log(self, *arguments: Any) -> None:
        """Each request has the token in its URL."""


class BrowserFront(Workbench):
    """The page is on loopback, wherever the server listens for jobs."""

    def __init__(self, web_port: int, **settings: Any) -> None:
        super().__init__(**settings)
        try:
            self._socket = socket.create_server((_HOST, web_port))
        except OSError as error:
            raise ValueError(
                f"Cannot serve the page on port {web_port} ({error.strerror}). Give another "
                "--web-port, or leave that out for a free one."
            ) from error

    def run(self) -> None:
        token = new_token()
        port = self._socket.getsockname()[1]
        app = DebuggerApp(token, self)
        with self._socket, contextlib.suppress(KeyboardInterrupt):
            server = make_server(
                _HOST, port, app, threaded=True, request_handler=_Unlogged, fd=self._socket.fileno()
            )
            url = f"http://{_HOST}:{port}/?token={token}"
            print(f"The debugger is at {url} (Ctrl-C stops it)", flush=True)
            server.serve_forever()
