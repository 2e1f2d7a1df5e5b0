"""Joins the other processes of a cluster."""

import glob
import importlib.util
import math
import os
import socket
import time
from pathlib import Path
from typing import Any

import jax

from jaxhooks.cluster import alarms, coordinator
from jaxhooks.cluster.environments import (
    ALONE,
    Cluster,
    find_cluster,
    known_size,
    loopback_address,
    tpu_hosts,
)
from jaxhooks.cluster.peers import drop_source_locations, note_joining

_TIMEOUTS: dict[str, Any] = {
    "initialization_timeout": 900,  # the hosts of a large slice start minutes apart
    # The chief may export or upload long after the others are done. Failures do not wait for this.
    "shutdown_timeout_seconds": 600,
}
# A heartbeat waits behind the store's other calls, and is fatal if it takes half of JAX's limit.
# So a large cluster gets a long limit, and our own heartbeats, which forgive a delay.
_SMALL_CLUSTER = 32
_SHORT_HEARTBEAT_SECS = 30
_LONG_HEARTBEAT_SECS = 300
_NAMESPACE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
# The labels that count a JobSet's Jobs: all of them, and before it had that, those of one kind.
_JOBS = ("jobset.sigs.k8s.io/global-replicas", "jobset.sigs.k8s.io/replicatedjob-replicas")
_POD_TRIES = 60
_POD_WAIT_SECS = 2.0


class _PodNotListed(Exception):
    """Kubernetes answers, but does not know this pod by its address."""


def initialize() -> None:
    """Joins the other processes: on Cloud TPU, Kubernetes, XPK, Slurm, Open MPI or our `launch`.

    Call it before anything else uses JAX. It does nothing on a lone machine. Elsewhere, set
    `JAX_COORDINATOR_ADDRESS`, `JAX_NUM_PROCESSES` and `JAX_PROCESS_ID`. Afterwards an uncaught
    exception or the death of any process ends all of them within a minute.

    It waits 15 minutes for all hosts to start, and 10 for the last to finish. A silent host counts
    as dead after 30 s, or 50 s beyond 32 processes. It turns off JAX's preemption service, which
    would swallow SIGTERM. After your own `jax.distributed.initialize`, call it too, or the watch
    for failures begins only with the first job.

    It reads `TPU_PROCESS_ADDRESSES_PATH`, `TPU_PROCESS_ADDRESSES` or `TPU_WORKER_HOSTNAMES` on GKE,
    and under XPK `NNODES` and `NODE_RANK`, or `JAX_PROCESS_COUNT` and the pod's indices. Without
    `srun`, or in the shell of `srun --pty`, a script trains alone. If an Indexed Job's pods are
    separate experiments, set `JAX_NUM_PROCESSES=1`. A loopback address keeps the cluster on
    loopback, unless `JAX_COORDINATOR_BIND_ADDRESS` names another. Under Slurm and Open MPI a task
    gets the GPUs that are bound to it, or an equal share, unless `JAX_LOCAL_DEVICE_IDS` names
    others.
    """
    is_small = False
    if not jax.distributed.is_initialized():
        cluster = find_cluster(os.environ, has_tpu=_has_tpu())
        if cluster is None or not (cluster["cluster_detection_method"] or _has_fellow_pods()):
            return
        is_small = (known_size(os.environ, cluster) or math.inf) <= _SMALL_CLUSTER
        secs = _SHORT_HEARTBEAT_SECS if is_small else _LONG_HEARTBEAT_SECS
        # That service swallows SIGTERM, even outside a job. Jobs agree on signals themselves.
        jax.config.update("jax_enable_preemption_service", False)
        if cluster["cluster_detection_method"] == "gketpu":
            _tell_jax_of_tpu_hosts()
        cluster |= _stay_on_loopback(cluster)
        jax.distributed.initialize(**cluster, **_TIMEOUTS, heartbeat_timeout_seconds=secs)
    if coordinator.membership()[1] > 1:
        note_joining()
        alarms.monitor(heartbeats=not is_small)
        if jax.config.values["jax_platforms"] == "cpu":  # asking the backend would start it
            drop_source_locations()


def _tell_jax_of_tpu_hosts() -> None:
    """Passes on the hosts in the file TPU_PROCESS_ADDRESSES_PATH, which JAX 0.10 does not read."""
    if os.environ.get("TPU_PROCESS_ADDRESSES_PATH"):
        os.environ.setdefault("TPU_PROCESS_ADDRESSES", tpu_hosts(os.environ) or "")


def _stay_on_loopback(cluster: Cluster) -> Cluster:
    """Keeps a cluster on loopback from listening on the network. Gives JAX's arguments for that."""
    address = loopback_address(os.environ, cluster)
    if address is None:
        return {}
    coordinator.bind_cpu_collectives(address.rpartition(":")[0].strip("[]"))
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return {"coordinator_bind_address": address}


def _has_fellow_pods() -> bool:
    """Raises unless JAX can find them all. It looks only within this pod's own Job."""
    by_hand = f"Or set JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID. {ALONE}"
    lead = "This is a pod of an Indexed Job, so it may be one of several processes"
    try:
        kubernetes: Any = importlib.import_module("kubernetes")
        kubernetes.config.load_incluster_config()
        namespace = Path(_NAMESPACE).read_text().strip()
        labels = _own_pod(kubernetes.client.CoreV1Api(), namespace).metadata.labels
        job = kubernetes.client.BatchV1Api().read_namespaced_job(labels["job-name"], namespace)
    except _PodNotListed as error:
        raise RuntimeError(
            f"{lead}, but for {_POD_TRIES * _POD_WAIT_SECS:g} s it could not find itself: {error}. "
            f"Its host name must resolve to the pod's address. {by_hand}"
        ) from None
    except Exception as error:
        raise RuntimeError(
            f"{lead}, but it cannot ask Kubernetes ({type(error).__name__}: {error}). That needs "
            "the package `kubernetes`, and a service account that may list pods and get jobs. "
            f"{by_hand}"
        ) from error
    jobs = max(int(labels.get(label, 1)) for label in _JOBS)
    if jobs > 1:
        raise RuntimeError(
            f"{lead}. Its JobSet has {jobs} Jobs, and JAX would make each a "
            f"cluster of its own. Give it one Job with all the pods. {by_hand}"
        )
    return bool(job.spec.parallelism > 1)


def _own_pod(api: Any, namespace: str) -> Any:
    """Waits for it, since a new pod's address can take a while to reach DNS and the API server."""
    name = socket.gethostname()
    for _ in range(_POD_TRIES):
        try:
            address = socket.gethostbyname(name)
        except socket.gaierror:
            problem = f"its name {name!r} has no address"
        else:
            pods = api.list_namespaced_pod(
                namespace, field_selector=f"status.podIP={address}"
            ).items
            if pods:
                return pods[0]
            problem = f"Kubernetes lists no pod with its address, {address}"
        time.sleep(_POD_WAIT_SECS)
    raise _PodNotListed(problem)


def _has_tpu() -> bool:
    chips = glob.glob("/dev/accel[0-9]*") + glob.glob("/dev/vfio/[0-9]*")
    runtime = "TPU_LIBRARY_PATH" in os.environ or importlib.util.find_spec("libtpu") is not None
    return bool(chips) and runtime
