import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import jax
import numpy as np
import pytest

import jaxhooks as jh
from jaxhooks.cluster.environments import find_cluster, known_size, loopback_address
from tests import probe
from tests.cluster import listening
from tests.cluster.processes import run_cluster

SLURM = {"SLURM_STEP_NODELIST": "node[1-2]", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2"}
POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_COMPLETION_INDEX": "1"}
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
        (SLURM | {"SLURM_PTY_PORT": "1", "SLURM_PROCID": "0"}, False, None),  # srun --pty bash
        (SLURM | {"SLURM_PTY_PORT": "1", "SLURM_PROCID": "1"}, False, "slurm"),
        (SLURM | {"SLURM_STEP_NUM_TASKS": "1"}, False, None),
        (POD | {"JAX_NUM_PROCESSES": "1"}, False, None),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_MCA_orte_hnp_uri": "x"}, False, "ompi"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, False, "mpi4py"),
        (SLURM | {"OMPI_COMM_WORLD_SIZE": "8", "OMPI_MCA_orte_hnp_uri": "x"}, False, "ompi"),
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


@pytest.mark.parametrize("before_version_5", [{}, {"OMPI_MCA_orte_hnp_uri": "x"}])
def test_open_mpis_size_is_known_before_the_processes_meet(before_version_5):
    env = {"OMPI_COMM_WORLD_SIZE": "3"} | before_version_5
    assert known_size(env, find_cluster(env, has_tpu=False)) == 3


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


def gpus(env, count):
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}
    return find_cluster(env | visible, has_tpu=False)["local_device_ids"]


def test_tasks_that_share_a_node_get_all_of_their_gpus(caplog):
    task = SLURM | {
        "SLURM_NTASKS": "7",
        "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
        "SLURM_LOCALID": "1",
    }
    assert gpus(task | {"SLURM_GPUS_ON_NODE": "8"}, 8) == [4, 5, 6, 7]
    assert gpus(task | {"SLURM_GPUS_ON_NODE": "8"}, 4) == [0, 1, 2, 3]  # bound to its own
    assert gpus(task | {"SLURM_GPUS_PER_TASK": "2"}, 2) == [0, 1]
    assert gpus(task | {"SLURM_NODEID": "3", "SLURM_LOCALID": "0"}, 3) == [0, 1, 2]
    assert gpus(task | {"SLURM_LOCALID": "0"}, 3) == [0]
    assert "cannot share its 3 GPUs equally" in caplog.text

    rank = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}
    assert gpus(rank | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, 4) == [0, 1, 2, 3]
    assert gpus(rank | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 4) == [0, 1]


def test_an_srun_from_an_interactive_shell_is_a_cluster():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as task:
        env = SLURM | {"SLURM_PTY_PORT": "1", "SLURM_PROCID": "0", "SLURM_TASK_PID": str(task.pid)}
        assert find_cluster(env, has_tpu=False)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"JAX_COORDINATOR_PORT": "6002", "NNODES": "4", "NODE_RANK": "3"}, ("a.b:6002", 4, 3)),
        ({"JAX_PROCESS_COUNT": "6", "PROCESSES_IN_JOB": "2", "JOB_INDEX": "2"}, ("a.b:1234", 6, 5)),
    ],
)
def test_xpks_variables_give_the_cluster(env, expected):
    found = find_cluster(POD | env | {"JAX_COORDINATOR_ADDRESS": "a.b"}, has_tpu=False)
    assert (found["coordinator_address"], found["num_processes"], found["process_id"]) == expected


@pytest.mark.parametrize(
    ("env", "missing"),
    [({}, "JAX_NUM_PROCESSES and JAX_PROCESS_ID"), ({"NNODES": "2"}, "NODE_RANK")],
)
def test_an_address_alone_is_refused_with_what_is_missing(env, missing):
    with pytest.raises(ValueError, match=f"lacks {missing}"):
        find_cluster(env | {"JAX_COORDINATOR_ADDRESS": "a:1"}, has_tpu=False)


@pytest.fixture
def pod(monkeypatch, tmp_path):
    """Runs `jh.initialize` with the real client against an API server's answers."""
    import kubernetes

    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            pods = {"items": [{"metadata": {"labels": {"job-name": "j", **given["labels"]}}}]}
            if "/pods" in self.path and given["lag"]:
                given["lag"] -= 1
                pods = {"items": []}
            job = {"spec": {"parallelism": given["pods"], "template": {}}}
            body = json.dumps(
                job if self.path.endswith("/namespaces/lab/jobs/j") else pods
            ).encode()
            self.send_response(given["status"])
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def initialize(pods, status=200, lag=0, **labels):
        given.update(pods=pods, status=status, lag=lag, labels=labels)
        jh.initialize()
        return joined

    def load_config():
        address = f"http://127.0.0.1:{server.server_port}"
        kubernetes.client.Configuration.set_default(kubernetes.client.Configuration(address))

    given, joined, server = {}, [], HTTPServer(("127.0.0.1", 0), Api)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for name, value in POD.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "namespace").write_text("lab\n")
    monkeypatch.setattr("jaxhooks.cluster.joining._NAMESPACE", tmp_path / "namespace")
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    monkeypatch.setattr(kubernetes.config, "load_incluster_config", load_config)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **settings: joined.append(settings))
    yield initialize
    server.shutdown()
    jax.config.update("jax_enable_preemption_service", True)


@pytest.mark.slow
def test_a_pod_of_an_indexed_job_has_jax_find_the_others_if_there_are_any(pod):
    assert pod(pods=1) == []
    (settings,) = pod(pods=4)
    assert settings["cluster_detection_method"] is None


def test_a_pod_that_cannot_find_all_the_others_says_what_is_missing(pod, monkeypatch):
    for label in ("replicatedjob-replicas", "global-replicas"):
        with pytest.raises(RuntimeError, match="Its JobSet has 3 Jobs"):
            pod(pods=1, **{f"jobset.sigs.k8s.io/{label}": "3"})
    with pytest.raises(RuntimeError, match=r"(?s)403.*may list pods and get jobs"):
        pod(pods=2, status=403)
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    with pytest.raises(RuntimeError, match=r"needs the package `kubernetes`.*JAX_NUM_PROCESSES=1"):
        pod(pods=2)


def test_a_pod_waits_for_kubernetes_to_list_its_address(pod, monkeypatch):
    monkeypatch.setattr("jaxhooks.cluster.joining._POD_WAIT_SECS", 0)
    assert len(pod(pods=2, lag=3)) == 1
    with pytest.raises(RuntimeError, match="lists no pod with its address") as refusal:
        pod(pods=2, lag=1000)
    assert "service account" not in str(refusal.value)


def test_a_tpus_hosts_may_be_listed_in_a_file(tmp_path, monkeypatch):
    from jax._src.clusters import GkeTpuCluster

    hosts = tmp_path / "hosts"
    env = {"TPU_PROCESS_ADDRESSES_PATH": str(hosts), "TPU_WORKER_HOSTNAMES": "localhost"}
    with pytest.raises(ValueError, match="that file is missing or empty"):
        find_cluster(env, has_tpu=True)
    hosts.write_text("a:8471\n")
    assert find_cluster(env, has_tpu=True) is None

    hosts.write_text("a:8471,b:8471\n")
    joined = []
    monkeypatch.setattr(os, "environ", env)
    monkeypatch.setattr("jaxhooks.cluster.joining._has_tpu", lambda: True)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **settings: joined.append(settings))
    jh.initialize()
    assert joined[0]["cluster_detection_method"] == "gketpu"
    assert GkeTpuCluster._get_worker_list_in_slice() == ["a:8471", "b:8471"]


@pytest.mark.parametrize(
    ("address", "bound", "expected"),
    [
        ("localhost:1", None, "localhost:1"),
        ("[::1]:1", None, "[::1]:1"),
        ("node1:1", None, None),
        ("localhost:1", "[::]:1", None),
    ],
)
def test_only_a_loopback_address_keeps_a_cluster_on_loopback(address, bound, expected):
    env = BY_HAND | {"JAX_COORDINATOR_ADDRESS": address}
    env |= {"JAX_COORDINATOR_BIND_ADDRESS": bound} if bound else {}
    assert loopback_address(env, find_cluster(env, has_tpu=False)) == expected


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_cluster_on_loopback_listens_there_alone_and_its_children_may_work_alone(tmp_path):
    chief, other = run_cluster(listening.train_and_look, tmp_path)
    assert (chief.status, other.status) == (0, 0)
    assert chief.notes == {"hosts": [listening.HOST] * 2, "child": 0}
    assert other.notes == {"hosts": [listening.HOST]}


def scores(state, batch):
    return {"id": batch["id"]}


STARTS = {
    "train": lambda folder: probe.train(steps=1, workdir=folder / "new"),
    "Loop": lambda folder: jh.Loop(probe.step, probe.state(), workdir=folder / "new").__enter__(),
    "evaluate": lambda _: jh.evaluate(scores, probe.state(), probe.batches(1)),
    "predict": lambda _: list(jh.predict(scores, probe.state(), probe.batches(1))),
    "evaluate_checkpoints": lambda folder: list(
        jh.evaluate_checkpoints(scores, probe.state(), probe.batches(1), folder, time_limit=1)
    ),
}


@pytest.mark.parametrize("start", STARTS)
def test_one_of_several_processes_that_has_not_joined_is_refused(start, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_PROCESSES", "2")
    with pytest.raises(ValueError, match=r"JAX_NUM_PROCESSES is 2, .* jh\.initialize\(\)"):
        STARTS[start](tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_xpks_variables_ask_for_joining_too(monkeypatch):
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", "a")
    monkeypatch.setenv("NNODES", "4")
    with pytest.raises(ValueError, match="NNODES is 4, but this process has not joined"):
        probe.train(steps=1)


def test_independent_jobs_under_srun_mpirun_or_kubernetes_train_without_joining(monkeypatch):
    for name, value in (SLURM | POD | {"OMPI_COMM_WORLD_SIZE": "2", "NNODES": "2"}).items():
        monkeypatch.setenv(name, value)
    assert np.asarray(probe.train(steps=2).state["count"]) == 2
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", "a")
    monkeypatch.setenv("JAX_NUM_PROCESSES", "1")
    assert probe.train(steps=2).step == 2
