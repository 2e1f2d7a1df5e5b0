"""Against the real TPU compiler and its topologies. Nothing runs on a TPU."""

import json
import re

import numpy as np
import pytest

from tests.cli import compilers

pytestmark = pytest.mark.alone

JOBS = "tests.cli.tpu_jobs"

# Devices, hosts and peak TFLOP/s.
TPUS = {
    "v4-32": (16, 4, 275),
    "v5e-8": (8, 1, 197),
    "v5e-16": (16, 4, 197),
    "v5e-64": (64, 16, 197),
    "v5p-128": (64, 16, 459),
    "v6e-16": (16, 4, 918),
    "tpu7x-16": (16, 2, 1153.5),
    "v5e-16*2": (32, 8, 197),
}


def python(*arguments):
    return compilers.python("tpu", *arguments)


def check(target, *options):
    return python("-m", "jaxhooks", "check", target, "--tpu", *(options or ["v5e-16"]))


@pytest.fixture(scope="module")
def tpus():
    done = python("-m", "tests.cli.topologies", *TPUS)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", TPUS)
def test_every_replica_is_a_box_of_neighbouring_chips(tpus, name):
    devices, _, teraflops = TPUS[name]
    assert tpus[name]["peak"] == teraflops * 1e12
    for cores, mesh in tpus[name]["meshes"].items():
        places = np.array(mesh["places"])
        assert len(np.unique(places.reshape(devices, -1), axis=0)) == devices
        assert ((np.ptp(places, axis=1) + 1).prod(axis=1) == int(cores)).all()


def test_only_the_data_axis_crosses_between_slices(tpus):
    for cores in ("2", "4", "8", "16"):
        slices = np.array(tpus["v5e-16*2"]["meshes"][cores]["places"])[..., 0]
        first, second = np.split(slices, 2)
        assert (first == 0).all() and (second == 1).all()


@pytest.mark.parametrize("name", TPUS)
def test_data_shards_are_the_rows_that_each_host_holds(tpus, name):
    devices, hosts, _ = TPUS[name]
    for mesh in tpus[name]["meshes"].values():
        assert len(mesh["shards"]) == hosts
        assert mesh["rows"] == mesh["rows_by_jax"]
        shares = {(*shard, *rows) for shard, rows in zip(mesh["shards"], mesh["rows"], strict=True)}
        count = len(shares)
        assert sorted(share[:2] for share in shares) == [(i, count) for i in range(count)]
        assert sorted(row for share in shares for row in share[2:]) == list(range(2 * devices))


def test_hosts_own_scattered_rows_or_share_them(tpus):
    meshes = tpus["v5e-16"]["meshes"]
    assert max(np.diff(meshes["1"]["rows"][0])) > 1
    assert meshes["4"]["shards"] == [[0, 2], [0, 2], [1, 2], [1, 2]]


@pytest.mark.parametrize(
    "tpu", [["v4-8"], ["v5e-16"], ["v5p-16"], ["v6e-4"], ["v5e-16", "--slices", "2"]], ids=" ".join
)
def test_the_demo_compiles_and_fits(tpu):
    done = check("jaxhooks.cli.demo.job:job", *tpu)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Memory +[\d.]+ MiB of [\d.]+ GiB a device", done.stdout)
    assert "The job compiles and fits." in done.stdout


def test_a_state_that_does_not_fit_fails_until_it_is_split():
    whole, split = check(f"{JOBS}:too_large"), check(f"{JOBS}:too_large_but_split")
    assert (whole.returncode, split.returncode) == (1, 0)
    assert "State   20.0 GiB a device" in whole.stdout
    assert "does not fit in 15.7 GiB a device. Split the state" in whole.stderr
    assert "Memory  1.3 GiB of 15.7 GiB a device (8%)" in split.stdout


def test_the_report_has_the_mesh_the_global_batch_the_flops_and_host_callbacks():
    done = check(f"{JOBS}:tensor_parallel")
    assert done.returncode == 0, done.stderr
    assert "data=4, model=4" in done.stdout
    assert "float32[512,1024]" in done.stdout
    flops = float(re.search(r"FLOPs +(\S+) a step", done.stdout)[1])
    assert flops == pytest.approx(2 * 512 * 1024 * 1024, rel=0.05)
    assert re.search(r"back to the host.*\n.*tpu_jobs.py:\d+\n +jax.debug.print", done.stdout)


@pytest.mark.parametrize(("job", "line"), [("eigenvalues", "eigvals"), ("double_fft", "fft.fft")])
def test_an_operation_that_cannot_run_is_shown_with_its_line(job, line):
    done = check(f"{JOBS}:{job}")
    assert done.returncode == 1
    assert re.search(rf"Cannot run on a TPU:\n.*tpu_jobs.py:\d+\n.*{line}.*\n\n", done.stdout)
    assert "The job does not compile." in done.stderr


def test_a_job_that_places_arrays_itself_is_told_what_to_do():
    done = check(f"{JOBS}:placed_already")
    assert done.returncode == 1
    assert "Give the state as a function that builds it" in done.stderr
