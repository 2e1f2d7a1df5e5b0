"""A hooked loop against bare loops of the same sharded step, on two processes over loopback."""

import functools
import itertools
import logging
import subprocess
import sys
import tempfile
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxhooks as jh
from benchmarks.contenders import Contender, Train
from benchmarks.timing import Spread, interleave, ratio
from benchmarks.workloads import MLP, Workload

WORKLOADS = [
    Workload("Tiny MLP", MLP((32,)), (32, 64), 192),
    Workload("MLP", MLP((256, 256)), (128, 784), 64),
]
ROUNDS = 21


class Bare(Contender):
    """The jitted step and nothing else, on batches from the host or already on the devices."""

    def __init__(self, work: Workload, mesh: Mesh, shares: list[Any], *, resident: bool) -> None:
        def put(tree: Any, *axes: str) -> Any:
            sharding = NamedSharding(mesh, PartitionSpec(*axes))
            return jax.make_array_from_process_local_data(sharding, tree)

        self.state = put(work.state)
        self._step = jax.jit(work.step, donate_argnums=0)
        self._batches = [put(share, "data") for share in shares] if resident else shares
        self._put = (lambda batch: batch) if resident else (lambda share: put(share, "data"))

    def train(self, passes: int) -> None:
        for batch in self._batches * passes:
            self.state, metrics = self._step(self.state, self._put(batch))
        jax.block_until_ready(metrics)


def compare(work: Workload, workdir: str) -> str:
    mesh = jh.make_mesh()
    index, count = jh.data_shard(mesh)
    shares = [jax.tree.map(lambda rows: rows[index::count], batch) for batch in work.batches]
    contenders = {
        "fed": Bare(work, mesh, shares, resident=False),
        "resident": Bare(work, mesh, shares, resident=True),
        "hooked": Train(work, mesh, lambda _: itertools.cycle(shares), workdir=workdir),
    }
    contenders["hooked"].train(1)  # its thread must not start up amid the others' collectives
    rounds = {name: functools.partial(each.seconds, 1) for name, each in contenders.items()}
    times = interleave(rounds, ROUNDS)
    contenders["hooked"].finish()
    millis = Spread.of([1000 * secs / work.count for secs in times["hooked"]])
    ratios = (ratio(times["hooked"], times[bare]) for bare in ("fed", "resident"))
    return f"| {work.name} | {millis} | {' | '.join(map(str, ratios))} |"


def work_in(folder: str) -> None:
    logging.getLogger("jaxhooks").setLevel(logging.WARNING)
    jh.initialize()
    rows = [compare(work, f"{folder}/{work.name}") for work in WORKLOADS]
    if jax.process_index() == 0:
        print("| Model | jh.train, ms a step | Over a bare loop | Over one on resident data |")
        print("|---|---|---|---|", *rows, sep="\n")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        worker = [sys.executable, "-m", "benchmarks.processes", folder]
        subprocess.run([sys.executable, "-m", "jaxhooks", "launch", "--", *worker], check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        work_in(sys.argv[1])
    else:
        main()
