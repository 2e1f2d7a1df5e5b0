"""What the debugger's page answers, and to whom."""

import socket

import numpy as np
import pytest
import treescope
from click.testing import CliRunner
from werkzeug.test import Client

from jaxhooks.cli import main
from jaxhooks.debug.web import tensors
from jaxhooks.debug.web.app import DebuggerApp
from jaxhooks.debug.web.workbench import Workbench
from tests.debug.web import jobs
from tests.reports.pages import Page


@pytest.fixture(scope="module")
def ask():
    """Asks the page of a job that is held before its first step."""
    workbench = Workbench(hold=True)
    client = Client(DebuggerApp("secret", workbench))

    def ask(path, headers=None, peer="127.0.0.1", data=None, **query):
        return client.open(
            f"/{path}",
            method="POST" if data else "GET",
            data=data,
            query_string={"token": "secret"} | query,
            headers={"Host": "127.0.0.1:6065"} | (headers or {}),
            environ_base={"REMOTE_ADDR": peer},
        )

    with workbench.server as server, jobs.training(server, jobs.HOSTILE):
        yield ask


@pytest.mark.parametrize(
    "stranger",
    [
        {"token": ""},
        {"token": "sécret"},
        {"headers": {"Origin": "http://127.0.0.1:8888"}},
        {"headers": {"Origin": "null"}},
        {"headers": {"Host": "rebound.example:6065"}},
        {"peer": "192.0.2.1"},
    ],
)
def test_it_refuses_strangers(ask, stranger):
    for path in ("", "state", "tree", "value", "heat-map"):
        assert ask(path, name="grid", **stranger).status_code == 403
    assert ask("do", data={"action": "continue"}, **stranger).status_code == 403
    assert "held before step 1" in ask("state", {"Origin": "http://127.0.0.1:6065"}).text


def test_operations_are_listed_by_module_and_found_by_line(ask):
    assert "Block" in Page(ask("tree", folder="ops").text).text
    assert "mul float32[2,3,4]" in Page(ask("tree", folder="ops/Block").text).text
    line = jobs.step.__code__.co_firstlineno + 3
    assert Page(ask("tree", search=f"jobs.py:{line}").text).text == "grid float32[2,3,4]"


def test_a_slice_shows_its_numbers_under_their_places_in_the_whole(ask):
    text = Page(ask("value", name="ops/Block/mul", index=":, 1:, 2:").text).text
    assert "2 3 0, 1 6 7 0, 2 10 11 1, 1 18 19 1, 2 22 23" in text
    assert "grid = jnp.arange(24.0)" in text


@pytest.mark.parametrize("view", ["numbers", "histogram", "heat map"])
@pytest.mark.parametrize(
    ("name", "index"),
    [("grid", ""), ("grid", "0, 0, 0"), ("grid", "0:0"), ("batch/id", ""), (jobs.HOSTILE, "")],
)
def test_any_value_has_each_view(ask, view, name, index):
    answer = ask("value", name=name, index=index, view=view)
    assert answer.status_code == 200 and 'role="alert"' not in answer.text
    if view == "heat map" and index != "0:0":
        assert "<treescope-container" in ask("heat-map", name=name, index=index).text


def test_names_and_source_stay_text(ask):
    assert ask("do", data={"action": "break", "name": jobs.HOSTILE}).status_code == 200
    pages = [Page(ask(path, name=jobs.HOSTILE).text) for path in ("state", "tree", "value")]
    assert all(jobs.HOSTILE in page.text and "img" not in dict(page.tags) for page in pages)
    assert "# <b>the grid</b>" in pages[-1].text
    assert ask("tree", folder="x", search="<b>").mimetype == "text/html"
    assert ask("value", name="<b>").mimetype == "text/plain"


def test_a_mistake_gets_a_sentence(ask):
    assert "so [9] fails" in ask("value", name="grid", index="9").text
    assert "is no slice" in ask("value", name="grid", index="a").text
    assert "Nothing is called 'gird'" in ask("do", data={"action": "watch", "pattern": "gird"}).text
    assert "not a whole number" in ask("do", data={"action": "step", "count": "0"}).text


def test_a_taken_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = CliRunner().invoke(main, ["debug", "serve", "--port", "0", "--web-port", port])
    assert result.exit_code == 1 and "Give another --web-port" in result.stderr


def test_a_large_heat_map_keeps_each_nan_and_each_peak(monkeypatch):
    drawn = []
    render = treescope.render_array
    monkeypatch.setattr(treescope, "render_array", lambda x, **y: drawn.append(x) or render(x, **y))
    array = np.ones((513, 512))
    array[250, 250] = np.nan
    array[512, 7] = -9
    tensors.heat_map_of(tensors.Part.of(array, array.shape, ""))
    assert drawn[0].size < 100_000 and np.isnan(drawn[0]).sum() == (drawn[0] == -9).sum() == 1
