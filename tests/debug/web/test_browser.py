"""The debugger in Chromium: for a live job, for a replayed step, and as TensorBoard's tab."""

import numpy as np
import pytest

import jaxhooks as jh
from tests.browser import browser_page
from tests.debug.web import jobs

pytestmark = pytest.mark.slow
URL = r" at (http\S+)"


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def wait_for(page, text, within="body"):
    page.locator(within).filter(has_text=text).wait_for()


def test_a_session_with_a_live_job(tmp_path):
    serve = "debug", "serve", "--web", "--hold", "--port", "0", "--dump", tmp_path
    with jobs.running("jaxhooks", *serve) as read, browser_page("dark") as page:
        address = read(r"Listening on (\S+)\. ")
        url = read(URL)
        assert page.goto(url.partition("?")[0]).status == 403
        page.goto(url)
        wait_for(page, "No job has connected yet")
        with jobs.running(jobs.__name__, address):
            wait_for(page, "held before step 1")
            page.locator("[data-folder='ops'] > summary").click()
            page.locator("[data-folder='ops/Block'] > summary").click()
            page.locator("[data-name='ops/Block/mul']").click()
            wait_for(page, "max 23", "#summary")
            wait_for(page, "# <b>the grid</b>", "#source .here")

            page.get_by_label("slice").fill("1, 2")
            page.get_by_label("slice").press("Enter")
            wait_for(page, "float32[4]: min 20", "#summary")
            page.get_by_label("pattern or step").fill("grid")
            page.get_by_role("button", name="Watch", exact=True).last.click()
            page.get_by_label("steps to take").fill("2")
            press(page, "Step")
            wait_for(page, "float32[4]: min 60", "#summary")
            assert page.locator("#numbers td").all_inner_texts() == ["60", "63", "66", "69"]
            wait_for(page, "step 3", "#watches")

            press(page, "Histogram")
            page.get_by_role("img", name="histogram").wait_for()
            press(page, "Heat map")
            page.frame_locator("iframe").locator("canvas").first.wait_for()

            press(page, "unwatch grid")
            page.get_by_label("pattern or step").fill("500")
            press(page, "Break")
            wait_for(page, "before step 500", "#breakpoints")
            press(page, "Continue")
            wait_for(page, "float32[4]: min 1e+04", "#summary")
            assert page.locator("#watches tr, img").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= 1280
            press(page, "Continue")
            press(page, "Hold")
            wait_for(page, "held before step", "#news")
        wait_for(page, "left", "#news")
        origin = url.partition("?")[0]
        assert page.errors == [] and all(x.startswith((origin, "data:")) for x in page.requests)
    dumped = jh.debug.DumpReader(tmp_path).read("ops/Block/mul[1, 2]", 3)
    np.testing.assert_array_equal(dumped, jobs.grid(3)[1, 2])


def test_it_opens_at_a_replayed_step(tmp_path):
    jh.train(**jobs.job(), steps=30, workdir=tmp_path)
    replay = "debug", "replay", f"{jobs.__name__}:job", tmp_path, "--at", "17", "--web"
    with jobs.running("jaxhooks", *replay) as read, browser_page() as page:
        page.goto(read(URL))
        wait_for(page, "held before step 17", "#news")
        wait_for(page, "The replay is not verified", "#news")
        page.get_by_label("find a value").fill("batch id")
        page.locator("[data-name='batch/id']").click()
        wait_for(page, "min 17, max 17", "#summary")
        assert page.errors == []


def test_it_is_a_tab_of_tensorboard_that_needs_the_token(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    board = jobs.running("jaxhooks", "tensorboard", tmp_path, "--port", "0")
    with board as read, browser_page() as page:
        url = read(URL)
        tab = page.frame_locator("iframe[src*='jaxhooks_debugger']")
        page.goto(url.partition("?")[0] + "#jaxhooks_debugger")
        wait_for(tab, "The token is missing")
        page.goto(url)
        page.get_by_role("tab", name="Debugger").click()
        tab.get_by_label("port").fill("0")
        press(tab, "Listen")
        wait_for(tab, "No job has connected yet")
        with jobs.running(jobs.__name__, tab.locator("#news code").inner_text().split('"')[1]):
            press(tab, "Hold")
            wait_for(tab, "held before step", "#news")
            tab.locator("#tree [data-name='grid']").click()
            wait_for(tab, "float32[2,3,4]", "#summary")
