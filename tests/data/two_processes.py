"""What each of two processes, with two devices each, does in `test_processes`."""

import logging

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxhooks as jh
from tests.cluster.processes import note
from tests.data import graphs, test_member_orders
from tests.data.graphs import GRAPHS, graph
from tests.data.test_resuming import IDS, Seen, train

GRID = np.arange(16 * 4, dtype=np.float32).reshape(16, 4)
TABLE = np.float32([1, 2, 3, 4])


def outcome(call):
    try:
        return np.asarray(call()).tolist()
    except (ValueError, jh.PeerError) as error:
        return str(error)


def seen_in_training(data, mesh, batch_sharding):
    def echo(count, batch):
        return count + 1, {"loss": 0.0, "id": batch}

    seen = Seen()
    jh.train(echo, 0, data, mesh=mesh, batch_sharding=batch_sharding, hooks=[seen])
    return seen.batches


def main(folder):
    jh.initialize()
    logging.getLogger("jaxhooks").setLevel(logging.WARNING)
    me, mesh, seen = jax.process_index(), jh.make_mesh(), Seen()
    for size, steps in [(8, 4), (16, None), (4, None)]:
        train(jh.epochs(IDS, size, epochs=2), folder / "a", [seen], steps=steps, mesh=mesh)
    note(rows=seen.rows)

    scheduled = Seen()
    train(jh.epochs(IDS, {0: 8, 4: 16}, epochs=2), None, [scheduled], mesh=mesh)
    population = test_member_orders.train(steps=12, mesh=mesh)
    note(scheduled=scheduled.batches, members=test_member_orders.hashes(population))

    grid, columns = jh.epochs(GRID, 8, epochs=1, shuffle=False), P(None, "data")
    across = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)).T, ("data", "model"))
    note(
        whole=seen_in_training(grid, mesh, P()),
        columns=seen_in_training(grid, mesh, columns),
        two_axes=seen_in_training(grid, jh.make_mesh(model=2), P(("data", "model"))),
        across=seen_in_training(grid, across, P(("data", "model"))),
        interleaved=seen_in_training(grid, jh.make_mesh(model=2), P(("model", "data"))),
    )

    def trained(batches):
        return jh.train(graphs.step, 0.0, batches, batch_sharding=P()).state

    def evaluated(batches, spec=P()):  # noqa: B008
        return jh.evaluate(graphs.scores, None, batches, weight="nodes", batch_sharding=spec)[
            "inflow"
        ]

    def predicted(batches, spec=P()):  # noqa: B008
        return list(jh.predict(graphs.inflow, None, batches, batch_sharding=spec))

    unlike = [GRAPHS[0] | {"nodes": GRAPHS[0]["nodes"] + me}]
    uses = trained, evaluated, predicted
    note(
        graphs=[outcome(lambda use=use: use(GRAPHS)) for use in uses],
        unlike=[outcome(lambda use=use: use(unlike)) for use in uses],
        fewer=outcome(lambda: evaluated(GRAPHS[: 1 + me])),
        unsplittable=outcome(lambda: evaluated([graph(5, 7)], None)),
        whose=outcome(lambda: predicted([graph(4, 6)], None)),
    )

    def dot(state, batch):
        return batch["table"] @ batch["x"]

    parts = [GRID[:3], GRID[3:5]] if me == 0 else [GRID[5:]]
    batches = [{"table": TABLE, "x": part.T} for part in parts]
    job = {"batch_sharding": {"table": P(), "x": columns}}
    note(
        dots=outcome(lambda: list(jh.predict(dot, None, batches, **job))),
        mean=jh.evaluate(lambda s, b: {"y": dot(s, b).mean()}, None, batches, **job)["y"],
    )
