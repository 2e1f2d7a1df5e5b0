"""`jaxhooks report`, and a result in a notebook."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from matplotlib import pyplot

import jaxhooks as jh
from jaxhooks.reports.drawing import COLORS, NARROW, Line, draw_curves
from tests import probe
from tests.browser import browser_page
from tests.reports.pages import Page, report_of, run_report

FIXTURES = Path(__file__).parents[1] / "fixtures"
HOSTILE = "</style></svg></pre><script>alert(1)</script><img src=x>${{ 1 }}$"


def noisy_step(state, batch):
    noise = jax.random.uniform(jax.random.key(0)) / 1000
    size = jnp.sqrt(batch["x"]) * state["gain"]  # <b>bold</b>
    new = {"count": state["count"] + 1, "drift": state["drift"] + noise}
    return state | new, {"loss": size.mean(), HOSTILE: size[0]}


@pytest.fixture(scope="module")
def eventful(tmp_path_factory, mesh_of):
    """It spikes at 70, resumes at 100, is changed at 120, rolls back to 120, and fails at 160."""
    workdir = tmp_path_factory.mktemp("eventful")
    x = np.ones(8 * 200, np.float32)
    x[557] = 1e8
    x[[8 * 129, 8 * 169 + 3]] = -1

    def train(steps):
        hooks = [
            jh.SpikeHook(),
            jh.NanTensorHook(action="rollback", max_rollbacks=1),
            jh.CheckpointSaverHook(every_steps=40),
            jh.CallbackHook(lambda ctx: ctx.step == 120 and ctx.set({"gain": 0.5}), every_steps=60),
            jh.EvalHook(lambda s, _: {"loss": abs(s["count"] - 40.0)}, [x[:1]], every_steps=20),
            jh.ProfilerHook(every_steps=90, num_steps=1),
        ]
        batches = jh.epochs({"x": x}, 8, shuffle=False)
        config = {HOSTILE: HOSTILE, "hf_token": "hunter2", "width": 32}
        job = {"steps": steps, "hooks": hooks, "config": config, "mesh": mesh_of(1)}
        return jh.train(
            noisy_step, {"gain": 1.0, "count": 0, "drift": 0.0}, batches, workdir=workdir, **job
        )

    train(100)
    with pytest.raises(jh.NanLossDuringTrainingError):
        train(190)
    return workdir


def test_it_tells_a_jobs_story_in_order(eventful, tmp_path):
    page = report_of(eventful, folder=tmp_path)
    marked = {"spike": 70, "restart": 100, "change": 120, "rollback": 120, "nan": 160, "best": 40}
    assert {kind: page.steps_of(kind) for kind in marked} == {k: [x] for k, x in marked.items()}
    in_order = [
        *("failed", "a metric was not finite", "best 0 at step 40", "lowest to highest step"),
        *(
            "In the dataset, that is row 557",
            'size = jnp.sqrt(batch["x"])',
            "Rolled back to step 120",
        ),
        *("sqrt(-1) gave NaN", "Findings of lint", "constant-key", "Time by line"),
        *("Memory by line", "state['gain']", "Goodput", "Config", "width 32"),
    ]
    assert [part for part in in_order if part not in page.text] == []
    places = [page.text.index(part) for part in in_order]
    assert places == sorted(places)
    assert "loss nan at step 160" in page.text  # which no summary has


def test_users_text_stays_text_and_secrets_stay_out(eventful, tmp_path):
    copy = shutil.copytree(eventful, tmp_path / "<i>a")
    for page in (report_of(copy, folder=tmp_path), report_of(copy, eventful, folder=tmp_path)):
        assert not {"script", "img", "iframe", "a"} & {tag for tag, _ in page.tags}
        assert all(part in page.text for part in (HOSTILE, "<i>a", "# <b>bold</b>"))
        assert "hunter2" not in page.markup


@pytest.mark.slow
def test_a_browser_shows_it_light_and_dark_with_no_request(eventful, tmp_path):
    report_of(eventful, folder=tmp_path)
    with browser_page() as page:
        page.goto((tmp_path / "page.html").as_uri())
        inks = []
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            style = "x => getComputedStyle(x)"
            inks.append(page.locator("svg text").first.evaluate(f"{style}.fill"))
            assert inks[-1] == page.locator("h1").evaluate(f"{style}.color")
        assert inks[0] != inks[1]
        chart = page.locator("svg").first.bounding_box()
        assert chart["y"] + chart["height"] < 800 and chart["width"] > 1000
        assert page.evaluate("document.documentElement.scrollWidth") <= 1280
        assert page.get_by_text("sqrt(-1) gave NaN").is_visible()
        assert (page.errors, page.requests) == ([], [page.url])


def test_a_spike_that_a_nan_has_cut_off_is_still_marked(tmp_path, mesh_of):
    data = np.ones((90, 8), np.float32)
    data[69] = 100
    data[72] = np.nan
    with pytest.raises(jh.NanLossDuringTrainingError):
        job = {"hooks": [jh.SpikeHook()], "workdir": tmp_path, "mesh": mesh_of(1)}
        jh.train(lambda n, batch: (n + 1, {"loss": batch.mean()}), 0, list(data), **job)
    page = report_of(tmp_path, folder=tmp_path)
    assert (page.steps_of("spike"), page.steps_of("nan")) == ([70], [73])


def test_a_running_job_is_shown_where_it_is(tmp_path):
    pages = []

    def look(ctx):
        ctx.writer.flush()
        pages.append(report_of(tmp_path / "job", folder=tmp_path))

    probe.train(steps=250, workdir=tmp_path / "job", hooks=[jh.CallbackHook(look, every_steps=150)])
    assert "running Running, from step 0" in pages[0].text and "100 at step 100" in pages[0].text


@pytest.mark.parametrize(
    ("fixture", "text"),
    [
        ("workdir-1", "it reached its last step"),
        ("metrics-1", "No start is on record"),
        ("population-1", "Members"),
        ("steered-1", "member 0 copied member 1"),
        ("reported-1", "Time by line"),
        ("reported-1", "loss nan at step 11"),
        ("reported-1", "The job was rolled back to here"),
    ],
)
def test_stored_workdirs_have_one(fixture, text, tmp_path):
    assert text in report_of(FIXTURES / fixture, folder=tmp_path).text


def descend(x, batch, member):
    return x - member["rate"] * x, {"loss": x**2}


def test_a_population_has_medians_over_seeds_with_the_failed_last(tmp_path):
    members = jh.grid(seed=[1, 2, 3], rate=[1e9, 0.01, 0.02])
    hooks = [jh.NanTensorHook(time_limit=0)]
    jh.train(
        descend,
        lambda seed: 1.0 * seed,
        None,
        steps=9,
        members=members,
        workdir=tmp_path,
        hooks=hooks,
    )
    text = report_of(tmp_path, folder=tmp_path).text
    assert "rate=0.02 rate=0.01 rate=1000000000.0 (3 of 3 failed) median and quartiles" in text
    row = text[text.index("Over seed") :].split(" 0.02 3 ")[1].split()[:3]
    expected = np.quantile((np.array([1, 2, 3]) * 0.98**8) ** 2, [0.5, 0.25, 0.75])
    assert [*map(float, row)] == pytest.approx(expected, rel=1e-4)


def test_an_evolved_population_has_its_lineages(tmp_path):
    def copy(ctx):
        ctx.copy_member(1, 0)
        ctx.set({"rate": 0.5}, member=0)

    job = {"members": jh.grid(seed=[1, 2], rate=[0.01, 0.02]), "workdir": tmp_path}
    hooks = [jh.CallbackHook(lambda ctx: ctx.step == 5 and copy(ctx), every_steps=5)]
    jh.train(descend, lambda seed: 1.0 * seed, None, steps=9, hooks=hooks, **job)
    page = report_of(tmp_path, folder=tmp_path)
    assert page.steps_of("change") == [5] and "Copies replaced member 0" in page.text
    assert "member 0 (seed=1, rate=0.5) step 5 member 0 copied member 1" in page.text


def write_job(workdir, lines, **identity):
    (workdir / "logs/train").mkdir(parents=True)
    fields = ({"format": 1, "step": step, "time": 0.0, "metrics": x} for step, x in lines)
    (workdir / "logs/train/metrics.jsonl").write_text("\n".join(map(json.dumps, fields)))
    job = {"format": 1, "id": workdir.name, "config": {}} | identity
    (workdir / "job.json").write_text(json.dumps(job))
    return workdir


def test_several_workdirs_are_ranked_by_their_scores(tmp_path):
    jobs = [
        write_job(tmp_path / name, [(1, {"eval/accuracy": x})], config={"rate": x, "same": 1})
        for name, x in (("b", 0.5), ("c", "NaN"), ("a", 0.75))
    ]
    text = report_of(*jobs, folder=tmp_path).text.replace(f"{tmp_path}/", "")
    table = text[text.index("workdir rate last eval/accuracy") : text.index("Each job")]
    assert table.index(" a 0.75") < table.index(" b 0.5") < table.index(" c NaN")
    assert table.endswith("failed at 1 ")


def test_a_score_with_no_known_direction_is_shown_and_not_ranked(tmp_path):
    jobs = [write_job(tmp_path / name, [(1, {"moves": 3})]) for name in "ab"]
    for text in (report_of(*each, folder=tmp_path).text for each in (jobs, jobs[:1])):
        assert "moves" in text and "best" not in text


@pytest.mark.slow
@pytest.mark.parametrize("members", [0, 1000])
def test_a_million_points_give_a_small_page_and_load_no_jax(members, tmp_path):
    values = np.random.default_rng(0).lognormal(size=(10**6 // (members or 1), members or 1))
    values[777, -1] = 15_597e3
    names = [f"loss/member_{member}" for member in range(members)] or ["loss"]
    lines = ((step, dict(zip(names, row, strict=True))) for step, row in enumerate(values.tolist()))
    write_job(tmp_path / "job", lines, members=[{"rate": each} for each in range(members)])
    code = (
        "import sys; from jaxhooks.cli import main; main(['report', 'job'], standalone_mode=False);"
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert (tmp_path / "report.html").stat().st_size < 2e6
    assert members or "M" in Page((tmp_path / "report.html").read_text()).text.split("scale")[1]


@settings(max_examples=15)
@given(st.lists(st.floats(), min_size=1, max_size=6), st.integers(0, 2**40))
def test_any_numbers_can_be_drawn(values, first):
    curve = jh.Series(first + np.arange(len(values)), np.array(values))
    drawing = draw_curves([Line("", curve, COLORS[0], "steps")], NARROW)
    assert "nan" not in drawing.markup
    assert 0 < drawing.x_of(first) <= drawing.x_of(curve.steps[-1]) < drawing.width


def test_it_replaces_its_own_page_and_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert run_report(FIXTURES / "metrics-1").stdout == f"{tmp_path / 'report.html'}\n"
    Path("report.html").write_text("mine")
    assert "--output" in run_report(FIXTURES / "metrics-1").stderr
    assert Path("report.html").read_text() == "mine"
    Path("train.py").write_text("mine")
    assert "is no report" in run_report(FIXTURES / "metrics-1", "-o", "train.py").stderr
    assert Path("train.py").read_text() == "mine"
    os.mkfifo("pipe")
    assert "a pipe or a device" in run_report(FIXTURES / "metrics-1", "-o", "pipe").stderr
    assert Path("pipe").is_fifo()
    Path("empty").touch()
    assert run_report(FIXTURES / "metrics-1", "-o", "empty").exit_code == 0


def test_the_commonest_mistakes_are_one_line(tmp_path):
    assert "There is no folder" in run_report(tmp_path / "typo").stderr
    assert "No job has run in" in run_report(tmp_path).stderr
    probe.train(steps=1, workdir=tmp_path / "a")
    assert f"such as {tmp_path / 'a'}." in run_report(tmp_path).stderr
    assert "is a folder" in run_report(FIXTURES / "metrics-1", "--output", tmp_path).stderr


@pytest.mark.parametrize("workdir", [None, "kept", "gone"])
def test_a_notebook_shows_a_result_once(workdir, tmp_path):
    from IPython.core.formatters import DisplayFormatter

    hooks = [jh.CallbackHook(lambda ctx: ctx.set({"count": 7}), every_steps=200)]
    result = probe.train(steps=250, hooks=hooks, workdir=workdir and tmp_path / workdir)
    shutil.rmtree(tmp_path / "gone", ignore_errors=True)
    figures = pyplot.get_fignums()
    shown, _ = DisplayFormatter().format(result)
    page = Page(shown["text/html"])
    assert shown.keys() == {"text/html", "text/plain"} and pyplot.get_fignums() == figures
    assert "it reached its last step" in page.text and page.steps_of("change") == [200]
    assert ("Goodput" in page.text) == (workdir == "kept")
    assert "html" not in dict(page.tags) and "body {" not in page.markup


def test_a_loss_by_another_name_comes_first(tmp_path):
    job = write_job(tmp_path / "job", [(1, {"accuracy": 0.5, "train_loss": 2})])
    assert "steps 1 train_loss 2 at step 1 train_loss" in report_of(job, folder=tmp_path).text
