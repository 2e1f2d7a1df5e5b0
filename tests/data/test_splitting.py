"""`batch_sharding`, and batches whose arrays differ in their numbers of rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import jaxhooks as jh
from tests import probe
from tests.data import graphs
from tests.data.graphs import GRAPHS, INFLOWS, graph

X = np.arange(16 * 4, dtype=np.float32).reshape(16, 4)


def notices(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


class Seen(jh.Hook):
    def __init__(self):
        self.examples, self.schedule = 0, jh.Schedule(every_steps=1)

    def before_step(self, ctx, call):
        self.specs = jax.tree.map(lambda leaf: leaf.sharding.spec, call.batch)

    def after_run(self, ctx, run):
        self.examples += run.examples


def add_up(total, batch):
    return total + sum(leaf.sum() for leaf in jax.tree.leaves(batch)), {"loss": total}


@pytest.mark.devices(8)
@pytest.mark.parametrize(
    ("batch_sharding", "x", "y", "rows"),
    [
        ("fsdp", P("data"), P("data"), 8),
        (P(), P(), P(), 8),
        (P(None, "data"), P(None, "data"), P(None, "data"), 4),
        ({"x": P("data", "model")}, P("data", "model"), P("data"), 8),
        ([("^y$", P()), (".", P(("data", "model")))], P(("data", "model")), P(), 8),
    ],
)
def test_each_form_splits_the_batches_of_every_source(batch_sharding, x, y, rows):
    axes = (AxisType.Explicit if rows == 4 else AxisType.Auto,) * 2
    mesh = jax.make_mesh((2, 2), ("data", "model"), axes, devices=jax.devices()[:4])
    data = jh.epochs({"x": X, "y": -2 * X}, 8, epochs=1)
    job = {"mesh": mesh, "batch_sharding": batch_sharding}

    def pushed(hooks):
        with jh.Loop(add_up, 0.0, hooks=hooks, **job) as loop:
            for batch in data:
                loop.advance(batch)
        return loop.result

    for run in (
        lambda hooks: jh.train(add_up, 0.0, data, hooks=hooks, **job),
        lambda hooks: jh.train(add_up, 0.0, list(data), hooks=hooks, **job),
        pushed,
    ):
        assert run([seen := Seen()]).state == -X.sum()
        assert (seen.specs, seen.examples) == ({"x": x, "y": y}, 2 * rows)


@pytest.mark.devices(8)
@pytest.mark.parametrize(
    ("batch_sharding", "message"),
    [
        (P("model"), r"gives P.*'model'.* to batch\['x'\], but the mesh has no axis 'model'"),
        (P("data", "data"), "can split only one dimension"),
        (P(None, None, "data"), "more entries than it has dimensions"),
        (P(None, "data"), r"batch\['x'\] has 4 entries in dimension 1, which the mesh's 8 'data'"),
        ({"z": [P()]}, "batch_sharding has an entry at 'z/0', but the batch has nothing there"),
        ([("z", P())], "batch_sharding rule 'z' matches no leaf of the batch"),
        ("whole", "batch_sharding is 'whole', but must be None"),
    ],
)
def test_a_batch_sharding_that_does_not_fit_is_refused(batch_sharding, message):
    with pytest.raises(ValueError, match=message):
        jh.train(add_up, 0.0, [{"x": X}], batch_sharding=batch_sharding)


def test_training_on_graphs_gets_one_notice_in_place_of_a_guess(caplog):
    assert probe.train(GRAPHS, step_fn=graphs.step, state=0.0).state == INFLOWS.sum()
    [notice] = notices(caplog)
    assert "batch['edges'] has 7 and batch['nodes'] has 5" in notice
    assert "batch_sharding=jax.P()" in notice


def test_the_advice_for_graphs_on_two_devices_works_and_an_eval_hook_follows_it(mesh_of, caplog):
    job = {"step_fn": graphs.step, "state": 0.0, "mesh": mesh_of(2)}
    with pytest.raises(ValueError, match=r"as a graph's do\. batch_sharding=jax\.P\(\)") as caught:
        probe.train(GRAPHS, **job)
    assert "last batch" not in str(caught.value)

    hooks = [seen := Seen(), jh.EvalHook(graphs.scores, GRAPHS, weight="nodes", at_end=True)]
    result = probe.train(GRAPHS, batch_sharding=jax.P(), hooks=hooks, **job)
    assert result.state == INFLOWS.sum()
    assert result.metrics["eval/inflow"] == pytest.approx(INFLOWS.mean())
    assert (seen.examples, notices(caplog)) == (0, [])


def test_a_whole_batch_is_replayed_and_kept_when_its_step_fails(mesh_of, tmp_path):
    batches = [graph(5, 7) for _ in range(4)]
    batches[2]["nodes"][batches[2]["edges"][0, 0]] = np.nan
    job = {"step_fn": graphs.step, "state": 0.0, "mesh": mesh_of(2), "workdir": tmp_path}
    with pytest.raises(jh.NanLossDuringTrainingError) as caught:
        probe.train(iter(batches), batch_sharding=P(), **job)
    assert (caught.value.origin.step, caught.value.origin.leaf) == (3, "batch['nodes']")
    probe.assert_same_bits(jh.debug.load_failed_step(tmp_path).batch, batches[2])


def test_a_mean_over_graphs_needs_a_weight(mesh, caplog):
    def evaluate(**settings):
        return jh.evaluate(graphs.scores, None, GRAPHS, mesh=mesh, **settings)

    assert evaluate(weight="nodes") == pytest.approx({"inflow": INFLOWS.mean(), "nodes": 13})
    assert evaluate(reduce="sum")["nodes"] == 13  # with the graph that has no edges
    assert notices(caplog) == []
    with pytest.raises(ValueError, match=r"have 7 and 5 in one batch, and 0 and 3 .*weight="):
        evaluate()


@pytest.mark.parametrize("batch_sharding", [None, P()])
def test_predict_gives_a_result_for_each_node(mesh_of, batch_sharding, caplog):
    results = jh.predict(
        graphs.inflow, None, GRAPHS, mesh=mesh_of(2), batch_sharding=batch_sharding
    )
    np.testing.assert_array_equal(list(results), INFLOWS)
    assert notices(caplog) == []


def test_a_whole_graph_with_as_many_edges_as_nodes_is_not_padded(mesh_of):
    ring, whole = graph(5, 5), NamedSharding(mesh_of(2), P())
    results = jh.predict(graphs.inflow, None, [ring], mesh=whole.mesh, batch_sharding=whole)
    np.testing.assert_array_equal(list(results), graphs.inflow_by_hand(ring))


@pytest.mark.devices(8)
def test_a_mesh_with_no_data_axis_takes_whole_batches():
    job = {"mesh": jax.make_mesh((2,), ("model",)), "batch_sharding": P()}
    assert jh.train(add_up, 0.0, jh.epochs(X[:15], 5, epochs=1), **job).state == X[:15].sum()
    assert jh.evaluate(lambda _, x: {"x": x.mean()}, None, [X[:3]], **job) == {"x": X[:3].mean()}
    np.testing.assert_array_equal(list(jh.predict(lambda _, x: x, None, [X[:3]], **job)), X[:3])


@pytest.mark.devices(8)
@settings(max_examples=4)
@given(
    st.lists(st.sampled_from([0, 3, 4]), min_size=1, max_size=3).filter(any),
    st.sampled_from([AxisType.Auto, AxisType.Explicit]),
)
def test_rows_may_be_on_another_axis_and_beside_a_whole_table(sizes, axis):
    def fn(state, batch):
        return jnp.einsum("tr,t->r", batch["x"], batch["table"])

    x, table = X[: sum(sizes)], np.float32([1, 2, 3, 4])
    batches = [{"table": table, "x": part.T} for part in np.split(x, np.cumsum(sizes)[:-1])]
    mesh = jax.make_mesh((2,), ("data",), (axis,))
    job = {"mesh": mesh, "batch_sharding": {"table": P(), "x": P(None, "data")}}
    np.testing.assert_array_equal(list(jh.predict(fn, None, batches, **job)), x @ table)
    scores = jh.evaluate(lambda s, b: {"y": fn(s, b).mean()}, None, batches, **job)
    assert scores["y"] == pytest.approx((x @ table).mean())
