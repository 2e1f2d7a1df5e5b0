"""Headless Chromium, for the tests of the two pages. It is kept off the network."""

import contextlib
import os
import shutil

import pytest

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def browser_page(color_scheme="light"):
    """A page of a laptop's size. Its `errors` and `requests` are noted."""
    sync_api = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, _NAMES)), None)
    if path is None:
        pytest.skip("needs Chromium")
    with sync_api.sync_playwright() as playwright:
        env = os.environ | {"TMPDIR": "/tmp"}  # it makes a socket there, whose path must be short
        browser = playwright.chromium.launch(executable_path=path, args=_OFFLINE, env=env)
        page = browser.new_page(viewport={"width": 1280, "height": 800}, color_scheme=color_scheme)
        page.set_default_timeout(120_000)
        page.errors = []
        page.requests = []
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("request", lambda request: page.requests.append(request.url))
        yield page
        browser.close()
