import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import jax
import pytest

import jaxhooks as jh
from jaxhooks.cluster.environments import find_cluster, known_size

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
            job = {"spec": {"parallelism": given["pods"], "template": {}}}
            body = json.dumps(
                job if self.path.endswith("/namespaces/lab/jobs/j") else pods
            ).encode()
            self.send_response(given["status"])
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def initialize(pods, status=200, **labels):
        given.update(pods=pods, status=status, labels=labels)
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
