import socket

import jax
import pytest

import jaxhooks as jh
from jaxhooks.cluster.joining import find_cluster

SLURM = {"SLURM_STEP_NODELIST": "node[1-2]", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2"}
BY_HAND = {"JAX_COORDINATOR_ADDRESS": "a:1", "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "1"}


def test_initialize_does_nothing_on_a_lone_machine(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: pytest.fail("It looked up a host."))
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("It opened a socket."))
    jh.initialize()
    assert not jax.distributed.is_initialized()


@pytest.mark.parametrize(
    ("env", "has_tpu", "method"),
    [
        ({}, False, None),
        ({"KUBERNETES_SERVICE_HOST": "a", "TPU_WORKER_HOSTNAMES": "a,b"}, False, None),
        ({"SLURM_NTASKS": "4"}, False, None),  # sbatch without srun starts one process
        (SLURM | {"SLURM_NTASKS": "1"}, False, None),
        (SLURM, False, "slurm"),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_MCA_orte_hnp_uri": "x"}, False, "ompi"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, False, "mpi4py"),
        ({}, True, "gcetpu"),
        ({"JAX_PLATFORMS": "cpu"}, True, None),
        ({"TPU_SKIP_MDS_QUERY": "1"}, True, None),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, True, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": "1"}, True, "gketpu"),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True, "gketpu"),
        (BY_HAND | SLURM, True, "deactivate"),
        (BY_HAND | {"JAX_NUM_PROCESSES": "1", "JAX_PROCESS_ID": "0"}, True, None),
    ],
)
def test_the_kind_of_cluster_follows_from_the_environment(env, has_tpu, method):
    cluster = find_cluster(env, has_tpu=has_tpu)
    assert (cluster and cluster["cluster_detection_method"]) == method


def test_a_slurm_task_alone_on_its_node_keeps_all_its_gpus():
    env = SLURM | {"CUDA_VISIBLE_DEVICES": "4,5,6"}
    assert find_cluster(env, has_tpu=False)["local_device_ids"] == [0, 1, 2]
    assert "local_device_ids" not in find_cluster(env | {"SLURM_NTASKS": "6"}, has_tpu=False)


def test_a_slurm_task_that_is_shown_one_gpu_takes_that_one():
    env = SLURM | {"SLURM_NTASKS": "6", "SLURM_LOCALID": "2", "CUDA_VISIBLE_DEVICES": "2"}
    assert find_cluster(env, has_tpu=False)["local_device_ids"] == [0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"JAX_COORDINATOR_ADDRESS": ""}, "lacks JAX_COORDINATOR_ADDRESS"),
        ({"JAX_COORDINATOR_ADDRESS": "host"}, "HOST:PORT, but is 'host'"),
        ({"JAX_PROCESS_ID": "2"}, "JAX_PROCESS_ID is 2, but JAX_NUM_PROCESSES is 2"),
        ({"JAX_NUM_PROCESSES": "two"}, "JAX_NUM_PROCESSES must be a whole number, but is 'two'"),
    ],
)
def test_a_cluster_described_wrongly_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        find_cluster(BY_HAND | change, has_tpu=False)
