"""`best`, `plot` and `compare` over seeds."""

import json
import math

import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib import pyplot

import jaxhooks as jh
from jaxhooks.cli import main
from tests.members import one_device

# By kind and seed, the loss of the last step. It falls by 1 at each of the four steps.
LOSSES = {
    "lucky": [0, 7, 8, 9],
    "steady": [5, 2, 4, 3],
    "fragile": [1, 1, 1, 1],  # two of them fail at step 3
    "pruned": [4, 5, 6, 7],  # the last two stop after step 2
}


def step(count, _, member):
    loss = jnp.array([*LOSSES.values()], float)[member["kind"], member["seed"]] + 3 - count
    fails = (member["kind"] == 2) & (member["seed"] >= 2) & (count == 2)
    loss = jnp.where(fails, jnp.nan, loss)
    return count + 1, {"loss": loss, "reward": -loss}


def prune(ctx):
    if ctx.step == 2:
        ctx.request_stop("pruned", member=14)
        ctx.request_stop("pruned", member=15)


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return tmp_path_factory.mktemp("groups")


@pytest.fixture(scope="module")
def result(workdir):
    hooks = [
        jh.SummarySaverHook(every_steps=1),
        jh.NanTensorHook(time_limit=0),
        jh.CallbackHook(prune, every_steps=2),
    ]
    members = jh.grid(kind=range(4), seed=range(4), depth=[2])
    given = {"workdir": workdir, "hooks": hooks, "default_hooks": False, "mesh": one_device()}
    return jh.train(step, 0, None, members=members, steps=4, **given)


@pytest.fixture(autouse=True)
def closing_figures():
    yield
    pyplot.close("all")


def compare(*arguments):
    return CliRunner().invoke(main, ["compare", *map(str, arguments)], catch_exceptions=False)


def legend_of(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def history_of(members, curves):
    """`curves` has each member's losses by step."""
    series = {
        f"loss/member_{index}": jh.Series(np.array([*each]), np.array([*each.values()], float))
        for index, each in enumerate(curves)
    }
    return jh.History(series, {}, members)


def test_the_best_over_seeds_is_neither_the_lucky_seed_nor_a_survivor(result):
    assert result.best("loss").config == {"kind": 0, "seed": 0, "depth": 2}
    for metric in ("loss", "reward"):  # of the two middle members, it is the worse
        assert result.best(metric, over="seed").config == {"kind": 1, "seed": 2, "depth": 2}
    assert result.best("loss", "max", over="seed").metrics["loss"] == 7


def test_over_takes_several_settings(result):
    assert result.best("loss", over=["seed", "kind"]).metrics["loss"] == 5
    assert result.best("loss", over=("kind", "depth")).config["seed"] == 0


def test_with_no_median_there_is_no_best():
    def step(count, _, member):
        return count + 1, {"loss": jnp.log(member["seed"] - 1.5)}

    given = {"steps": 1, "hooks": [jh.NanTensorHook(time_limit=0)], "mesh": one_device()}
    result = jh.train(step, 0, None, members=jh.grid(seed=range(3)), **given)
    with pytest.raises(ValueError, match=r"No group has a median of 'loss'.*Leave over= out"):
        result.best("loss", over="seed")


def test_a_name_that_is_no_setting_is_refused(result, workdir):
    words = "over names 'sead', but the settings are: 'kind', 'seed', 'depth'"
    with pytest.raises(ValueError, match=words):
        result.best("loss", over="sead")
    with pytest.raises(ValueError, match=words):
        result.history.plot("loss", over=["seed", "sead"])
    assert f"--{words}" in compare(workdir, "--over", "sead").output
    with pytest.raises(ValueError, match="no members to group"):
        result.members[0].history.plot("loss", over="seed")


def test_a_plot_has_each_groups_median_and_quartiles(result):
    (axes,) = result.history.plot("loss", over="seed").axes
    assert legend_of(axes) == ["kind=0", "kind=1", "kind=2 (2 of 4 failed)", "kind=3"]
    assert [line.get_ydata().tolist() for line in axes.lines] == [
        [10.5, 9.5, 8.5, 7.5],
        [6.5, 5.5, 4.5, 3.5],
        [4, 3],  # it ends where half have failed
        [8.5, 7.5, 7, 6.5],  # and this keeps the two that have stopped
    ]
    outline = axes.collections[1].get_paths()[0].vertices
    assert {y for x, y in outline if x == 4} == {2.75, 4.25}
    assert [each.get_title() for each in result.history.plot(over="seed").axes] == [
        "loss",
        "reward",
    ]


def test_a_band_bridges_gaps_and_a_diverging_member_does_not_set_the_scale():
    curves = [{1: 3, 2: math.nan, 3: 1}, {1: 4, 3: 2}, {1: 5, 2: 1e30, 3: math.inf}]
    (axes,) = history_of(jh.grid(seed=range(3)), curves).plot(over="seed").axes
    assert axes.lines[0].get_ydata().tolist() == [4, 3, 2]
    assert legend_of(axes) == ["all members (1 of 3 failed)"] and axes.get_ylim()[1] < 5


def test_settings_are_grouped_by_value_and_shown_as_text():
    labels = ["$\\x$", "$\\x$", math.nan, float("nan"), 1, 1.0, True]
    members = [{"$\\y$": seed, "_a": label} for seed, label in enumerate(labels)]
    figure = history_of(members, [{1: 1}] * 6).plot("loss", over="$\\y$")
    figure.draw_without_rendering()
    assert legend_of(figure.axes[0]) == [
        *("_a='$\\\\x$'", "_a=nan", "_a=1"),
        "_a=True (1 of 1 without a score)",
    ]


def test_compare_has_a_row_for_each_group_of_a_population(result, workdir, monkeypatch):
    monkeypatch.chdir(workdir)
    assert compare(".", "--over", "seed").output.splitlines() == [
        "workdir  kind  count  median last loss  25%   75%   step    median best (min)  ended",
        ".        1     4      3.5               2.75  4.25  4       3.5",
        ".        3     4      6.5               4.75  8.25  2 to 4  6.5",
        ".        0     4      7.5               5.25  8.25  4       7.5",
        ".        2     4      -                 1     -     4       -                  "
        "2 of 4 failed",
    ]
    shown = compare(".", "--over", "seed", "--metric", "reward", "--json").stdout
    first, *_, last = json.loads(shown, parse_constant=pytest.fail)["groups"]
    assert first["metrics"]["reward"]["last_quartiles"] == [-4.25, -2.75]
    assert [job["failed_at"] for job in last["jobs"]] == [None, None, 3, 3]


def test_compare_groups_separate_jobs_unless_they_repeat_a_seed(tmp_path, monkeypatch):
    def step(loss, _):
        return loss, {"loss": loss}

    def train(name, loss, **config):
        hooks = [jh.SummarySaverHook(every_steps=1)]
        given = {"hooks": hooks, "default_hooks": False, "mesh": one_device(), "config": config}
        with pytest.warns(UserWarning, match="unchanged"):
            jh.train(step, np.float32(loss), None, steps=1, workdir=name, **given)

    monkeypatch.chdir(tmp_path)
    train("a0", 0, data={"seed": 0}, model="a", widths=[1, 2])
    train("a1", 6, data={"seed": 1}, model="a", widths=[1, 2])
    train("b0", 2, data={"seed": 0}, model="b", widths=[1, 2])
    train("copy", 1, data={"seed": 0}, model="b", widths=[1, 2])

    shown = compare("a0", "a1", "b0", "--over", "data/seed", "--plot", "chart.png")
    assert [line.split() for line in shown.output.splitlines()[1:]] == [
        ["b0", "b", "1", "2", "2", "2", "1", "2"],
        ["a0", "and", "1", "more", "a", "2", "3", "1.5", "4.5", "1", "3"],
    ]
    assert legend_of(pyplot.gca()) == ["model='a'", "model='b'"]

    shown = compare("b0", "copy", "--over", "data/seed", "--plot", "chart.png")
    assert [line.split()[0] for line in shown.stdout.splitlines()[1:]] == ["copy", "b0"]
    assert "'b0', 'copy' repeat the same settings" in shown.stderr
    assert legend_of(pyplot.gca()) == ["b0", "copy"]


def test_settings_are_not_credited_with_the_scores_of_copies(tmp_path):
    def adding(total, _, member):
        return total + member["rate"] + member["seed"], {"loss": -total}

    job = {"members": jh.grid(rate=[1.0, 5.0], seed=range(2)), "steps": 4, "workdir": tmp_path}
    hooks = [jh.EvolutionHook("loss", every_steps=2)]
    result = jh.train(adding, 0.0, None, hooks=hooks, mesh=one_device(), **job)
    complaint = "given rate=1.0 has become a copy with rate=5.0"
    with pytest.raises(ValueError, match=complaint):
        result.best("loss", over="seed")
    with pytest.raises(ValueError, match=complaint):
        result.history.plot("loss", over="seed")
    assert complaint in compare(tmp_path, "--over", "seed").output

    assert result.best("loss", over=["seed", "rate"]).config["rate"] == 5
    assert compare(tmp_path, "--over", "seed", "--over", "rate").exit_code == 0
