import threading

import jax
import pytest

import jaxhooks as jh
from tests import probe
from tests.cluster.processes import note, run_cluster
from tests.debug import model

pytestmark = pytest.mark.slow


def watch_two_processes(folder):
    jh.initialize()

    def debug():
        job = server.wait_for_job(timeout=model.LONG)
        job.wait_until_held(model.LONG)
        job.watch("hidden", every_steps=4)
        job.break_at(6)
        job.resume()
        note(held=job.wait_until_held(model.LONG), read=job.read("batch")["batch/id"].tolist())
        job.resume()

    def batch(number):
        return {"id": probe.batch(number, rows=2)["id"] + 100 * jax.process_index()}

    # Each process has a server and a folder of its own, to show that only the chief's are used.
    with jh.debug.DebugServer(hold=True) as server:
        if jax.process_index() == 0:
            threading.Thread(target=debug, daemon=True).start()
        model.train(
            jh.debug.GrpcDebugHook(server.address),
            jh.debug.DumpHook(
                folder / f"dumps{jax.process_index()}", watch="hidden", every_steps=5
            ),
            data=[batch(number) for number in range(1, 11)],
            steps=10,
            mesh=jh.make_mesh(data=-1),
        )
    note(
        latest=[(job.latest["hidden"][0], job.latest["hidden"][1].tolist()) for job in server.jobs]
    )


def test_the_chief_alone_streams_and_dumps_the_values_of_all_processes(tmp_path):
    chief, other = run_cluster(watch_two_processes, tmp_path)
    assert (chief.status, other.status) == (0, 0)
    assert chief.notes == {"held": 6, "read": [6, 6, 106, 106], "latest": [[8, [8, 16, 324]]]}
    assert other.notes == {"latest": []}
    assert jh.debug.DumpReader(tmp_path / "dumps0").read("hidden", 10).tolist() == [10, 20, 330]
    assert not (tmp_path / "dumps1").exists()
