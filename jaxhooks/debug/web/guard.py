"""Who may use the page: a browser on this machine, with the token, from the page's origin."""

import hmac
import secrets
from urllib.parse import urlsplit

from werkzeug.wrappers import Request, Response

from jaxhooks.cluster.environments import is_loopback

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'self'"


def new_token() -> str:
    return secrets.token_hex(16)


def refusal_of(request: Request, token: str) -> str | None:
    """Why the request is turned away, if it is."""
    # Another site can have its own name lead to 127.0.0.1, so the name must be loopback's too.
    host = urlsplit(f"//{request.host}").hostname or ""
    peer = (request.remote_addr or "").removeprefix("::ffff:")
    if not (is_loopback(peer) and is_loopback(host)):
        return "The debugger answers only on 127.0.0.1. From another machine, use an SSH tunnel."
    if request.origin not in (None, f"http://{request.host}"):
        return "The debugger answers only its own page, and this request is from another origin."
    if not hmac.compare_digest(request.args.get("token", "").encode(), token.encode()):
        return "The token is missing or wrong. Open the whole URL that jaxhooks has printed."
    return None


def guarded(response: Response, *allowed: str) -> Response:
    """With headers that keep the token and the page to themselves. `allowed` widens the policy."""
    response.headers["Content-Security-Policy"] = "; ".join([_POLICY, *allowed])
    response.headers["Referrer-Policy"] = "same-origin"
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers["Cache-Control"] = "no-store"
    return response
