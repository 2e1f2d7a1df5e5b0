import contextlib
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from hypothesis import given, settings, strategies as st
from matplotlib import pyplot

import jaxhooks as jh
from jaxhooks.summaries import memory
from jaxhooks.summaries.fan_out import Summaries
from jaxhooks.summaries.json_lines import last_metrics
from tests import probe

FIXTURES = Path(__file__).parents[1] / "fixtures"


def points(series):
    return dict(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def evaluation(every_steps):
    def eval_fn(state, _):
        return {"loss": -state["count"]}

    return jh.EvalHook(eval_fn, probe.batches(1), every_steps=every_steps)


def spoiled_at_7(state, batch):
    state, metrics = probe.step(state, batch)
    return state, {"loss": jnp.where(metrics["loss"] == 7, jnp.nan, metrics["loss"])}


def test_a_history_has_each_step_once_through_resumes_and_rollbacks(tmp_path):
    for steps in (5, 10):
        hooks = [
            jh.SummarySaverHook(every_steps=1),
            jh.NanTensorHook(action="rollback"),
            jh.CheckpointSaverHook(every_steps=5),
            evaluation(3),
        ]
        result = probe.train(step_fn=spoiled_at_7, steps=steps, workdir=tmp_path / "a", hooks=hooks)
    history = jh.history(tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    assert history == result.history and [*history][:2] == ["loss", "eval/loss"]
    assert points(history["loss"]) == {step: step + 2 * (step > 5) for step in range(1, 11)}
    assert points(history["eval/loss"]) == {3: -3, 6: -6, 9: -9}


def test_without_a_workdir_it_has_what_the_logs_would_have(tmp_path):
    with_logs, without = (
        probe.train(steps=250, hooks=[evaluation(120)], config={"a": 1}, workdir=workdir).history
        for workdir in (tmp_path, None)
    )
    assert points(without["loss"]) == {100: 100, 200: 200, 250: 250}
    assert all(without[name] == with_logs[name] for name in ("loss", "eval/loss"))
    assert without.config == with_logs.config == {"a": 1}


def test_without_a_workdir_it_forgets_what_was_undone_and_is_thinned(monkeypatch):
    monkeypatch.setattr(memory, "MOST_POINTS", 100)
    hooks = [jh.SummarySaverHook(every_steps=1), jh.NanTensorHook(action="stop")]
    settings = {"hooks": hooks, "writers": [jh.Writer()]}
    stopped = probe.train(step_fn=spoiled_at_7, steps=20, **settings)
    assert stopped.history["loss"].steps.tolist() == [1, 2, 3, 4, 5, 6]
    loss = probe.train(steps=1003, **settings).history["loss"]
    assert loss.steps.tolist() == loss.values.tolist() == [*range(1, 1003, 16), 1003]


def test_a_job_with_nowhere_to_write_does_not_fail_on_what_it_writes(caplog):
    def write(ctx):
        ctx.writer.images(ctx.step, {"image": "none"})
        ctx.writer.scalars(ctx.step, {"many": [1, 2]})

    assert probe.train(steps=2, hooks=[jh.CallbackHook(write, every_steps=1)]).step == 2
    assert caplog.text.count("left out of the job's history") == 1


WRITES = st.tuples(
    st.sampled_from(["train", "eval/a"]), st.dictionaries(st.sampled_from("xy["), st.floats())
)


@settings(max_examples=40)
@given(st.lists(st.integers(-3, 3) | WRITES, max_size=40))
def test_it_equals_a_plain_account_of_writes_and_rewinds(tmp_path_factory, events):
    workdir, step, expected = tmp_path_factory.mktemp("logs"), 0, {("first", 0): 1.0}
    with contextlib.closing(Summaries(epath.Path(workdir), ())) as summaries:
        summaries.writer("train").scalars(0, {"first": 1})
        for event in events:
            if isinstance(event, tuple):
                log, values = event
                summaries.writer(log).scalars(step, values)
                prefix = "" if log == "train" else f"{log}/"
                expected |= {(prefix + name, step): value for name, value in values.items()}
            elif (step := max(0, step + event)) >= 0 > event:
                summaries.rewind(step)
                expected = {key: value for key, value in expected.items() if key[1] <= step}
    history = jh.history(workdir)
    found = {(name, at): x for name in history for at, x in points(history[name]).items()}
    np.testing.assert_equal(found, expected)


def write_log(workdir, lines, **options):
    (workdir / "logs/train").mkdir(parents=True)
    (workdir / "logs/train/metrics.jsonl").write_text("\n".join(lines), **options)


def line(step):
    return json.dumps({"format": 1, "step": step, "time": 0, "metrics": {"loss": step / 2}})


@pytest.mark.parametrize(
    "options", [{}, {"newline": "\r\n"}, {"newline": "\r"}, {"encoding": "utf-8-sig"}]
)
def test_a_log_that_an_editor_has_saved_reads_the_same(options, tmp_path, caplog):
    write_log(tmp_path, [line(1), "", "  ", line(2), line(3)[:20]], **options)
    assert points(jh.history(tmp_path)["loss"]) == {1: 0.5, 2: 1} and not caplog.text


@pytest.mark.parametrize(
    ("bad", "why"),
    [
        (line(9)[:30], "not JSON"),
        (f"{line(8)},{line(9)}", "not JSON"),
        ('{"format": 1, "step": 9}', "lacks 'metrics'"),
        ('{"format": 1, "step": 9, "metrics": {"a": 1, "loss": null}}', "NoneType"),
        (line(2**70), "there is no step"),
        ("[" * 200_000, "nested too deeply"),
        ("x" * (33 << 20), "longer than the limit"),
    ],
    ids=range(7),
)
def test_a_damaged_line_costs_only_itself_and_is_named(bad, why, tmp_path, caplog):
    write_log(tmp_path, [*map(line, range(600)), bad, *map(line, range(600, 1200)), ""])
    history = jh.history(tmp_path)
    assert [*history] == ["loss"] and points(history["loss"]) == {n: n / 2 for n in range(1200)}
    assert "Skipped 1 line" in caplog.text and why in caplog.text


NUMBERS = ["-0", "-0.0", "5e-324", "2.4703282292062328e-324", "1e-999", "0.1", "9007199254740993"]
NUMBERS += [str(2**64 + 2049), "9" * 300, '"NaN"', '"Infinity"', '"-Infinity"']


@pytest.mark.parametrize("edited", [[], ["1e999", "NaN", '"1.5"', "true"]])
def test_each_number_has_the_bits_that_json_gives_it(edited, tmp_path, caplog):
    numbers = [*NUMBERS, *edited]
    form = '{"format": 1, "step": %d, "time": 0.5, "metrics": {"x": %s}}'
    write_log(tmp_path, [*(form % each for each in enumerate(numbers)), ""])
    expected = np.array([float(json.loads(number)) for number in numbers])
    assert jh.history(tmp_path)["x"].values.tobytes() == expected.tobytes() and not caplog.text


def test_what_is_no_history_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="No job has run in"):
        jh.history(tmp_path)
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        jh.history(tmp_path / "typo")
    write_log(tmp_path, [line(1), line(2).replace('"format": 1', '"format": 2'), ""])
    with pytest.raises(ValueError, match="Upgrade jaxhooks"):
        jh.history(tmp_path)
    with pytest.raises(KeyError, match=r"no curve 'los'. The curves are: 'loss'"):
        probe.train(steps=1).history["los"]


def test_released_workdirs_have_a_history():
    for workdir in (FIXTURES / "metrics-1", FIXTURES / "workdir-1"):
        history, last = jh.history(workdir), last_metrics(epath.Path(workdir))
        assert history.config == {} and last
        for name, point in last.items():
            np.testing.assert_equal((history[name].steps[-1], history[name].values[-1]), point)


@pytest.fixture(scope="module")
def history():
    def step(state, batch):
        state, metrics = probe.step(state, batch)
        return state, metrics | {"<b>$\\x$": jnp.inf}

    return probe.train(step_fn=step, steps=300, hooks=[evaluation(150)], config={"<i>": 1}).history


def test_it_becomes_a_data_frame(history):
    frame = history.to_pandas()
    assert frame.index.name == "step" and frame.index.is_monotonic_increasing
    assert frame["eval/loss"].dropna().to_dict() == {150: -150, 300: -300}


def test_it_plots_training_beside_evaluation(history, tmp_path):
    figure = history.plot()
    figure.savefig(tmp_path / "a.png")
    assert [axes.get_title() for axes in figure.axes] == ["loss", "<b>$\\x$"]
    drawn = {each.get_label(): each.get_xdata().tolist() for each in figure.axes[0].lines}
    assert drawn == {"loss": [100, 200, 300], "eval/loss": [150, 300]}
    assert len(history.plot("eval/loss").axes) == 1
    pyplot.close("all")


def test_many_curves_on_one_axes_look_different_and_their_legend_hides_none():
    values = {"loss": 1} | {f"a long name of a held-out set, {n}/loss": n for n in range(24)}
    hooks = [jh.CallbackHook(lambda ctx: ctx.writer.scalars(1, values), every_steps=1)]
    figure = probe.train(steps=1, hooks=hooks).history.plot()
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert len({(line.get_color(), line.get_linestyle()) for line in axes.lines}) == 25
    legend = axes.get_legend().get_window_extent()
    assert not legend.overlaps(axes.bbox) and all(
        figure.bbox.contains(*p) for p in legend.corners()
    )


def test_a_list_of_names_to_plot_is_refused(history):
    with pytest.raises(TypeError, match=r"Write plot\(\*names\)"):
        history.plot(["loss"])


def test_a_long_curve_is_drawn_with_its_spikes():
    values = np.zeros(100_001)
    values[[777, 54_321]] = 9, -9
    figure = jh.History({"loss": jh.Series(np.arange(len(values)), values)}, {}).plot()
    shown = figure.axes[0].lines[0].get_xdata().tolist()
    pyplot.close(figure)
    assert len(shown) < 5000 and {0, 777, 54_321, 100_000} <= set(shown)


def test_a_notebook_shows_the_curves_and_takes_names_as_text(history):
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(history._repr_html_())
    assert tags.count("polyline") == len(history) and not {"b", "i"} & set(tags)
    assert {"<b>$\\x$", "<i>=1", "eval/loss"} <= set(texts)
    assert repr(history).startswith("<History up to step 300: 'loss', 'eval/loss'")


def test_the_history_hook_holds_scores_wherever_it_is_listed():
    both, alone = jh.HistoryHook(["loss", "eval/loss"], every_steps=2), jh.HistoryHook("eval/loss")
    probe.train(steps=7, hooks=[both, evaluation(3), alone])
    assert (alone.steps, alone.metrics) == ([3, 6], {"eval/loss": [-3, -6]})
    assert both.steps == both.metrics["loss"] == [2, 3, 4, 6]
    np.testing.assert_equal(both.metrics["eval/loss"], [np.nan, -3, np.nan, -6])


def test_the_history_hook_tells_of_a_score_that_never_came(caplog):
    probe.train(steps=3, hooks=[jh.HistoryHook("eval/los"), evaluation(3)])
    assert "no value of ['eval/los']" in caplog.text
    with pytest.raises(ValueError, match="asks for the metric 'eval/loss'"):
        probe.train(steps=3, hooks=[jh.HistoryHook("eval/loss")])
