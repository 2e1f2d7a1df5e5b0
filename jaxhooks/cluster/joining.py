"""Finds the other processes of a cluster and joins them."""

import glob
import importlib.util
import os
from collections.abc import Mapping
from typing import Any

import jax

from jaxhooks.cluster import alarms, coordinator
from jaxhooks.cluster.peers import drop_source_locations

_BY_HAND = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_TIMEOUTS: dict[str, Any] = {
    "initialization_timeout": 900,  # the hosts of a large slice start minutes apart
    "heartbeat_timeout_seconds": 30,  # after which a dead process ends the others
    # The chief may export or upload long after the others are done. Failures do not wait for this.
    "shutdown_timeout_seconds": 600,
}


def initialize() -> None:
    """Joins the other processes on Cloud TPU, GKE, Slurm, Open MPI or under `jaxhooks launch`.

    Call it before anything else uses JAX. It does nothing on a lone machine. Elsewhere, set
    `JAX_COORDINATOR_ADDRESS`, `JAX_NUM_PROCESSES` and `JAX_PROCESS_ID`. Afterwards an uncaught
    exception or the death of any process ends all of them within a minute.
    """
    joined_already = jax.distributed.is_initialized()
    if not joined_already:
        cluster = find_cluster(os.environ, has_tpu=_has_tpu())
        if cluster is None:
            return
        # That service swallows SIGTERM, even outside a job. Jobs agree on signals themselves.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(**cluster, **_TIMEOUTS)
    if coordinator.membership()[1] > 1:
        alarms.monitor(heartbeats=joined_already)
        if jax.config.values["jax_platforms"] == "cpu":  # asking the backend would start it
            drop_source_locations()


def find_cluster(env: Mapping[str, str], *, has_tpu: bool) -> dict[str, Any] | None:
    """The arguments of `jax.distributed.initialize`, or None when alone. It asks no server."""
    if "JAX_NUM_PROCESSES" in env or "JAX_PROCESS_ID" in env:
        return _by_hand(env)
    if "SLURM_STEP_NODELIST" in env and _number(env, "SLURM_NTASKS") > 1:
        cluster: dict[str, Any] = {"cluster_detection_method": "slurm"}
        # JAX gives a node's nth task the nth GPU that it sees. That leaves the rest of a task's own
        # node idle, and does not exist where Slurm shows each task only its own.
        gpus = env.get("CUDA_VISIBLE_DEVICES")
        if gpus and ("," not in gpus or env["SLURM_NTASKS"] == env.get("SLURM_STEP_NUM_NODES")):
            cluster["local_device_ids"] = list(range(len(gpus.split(","))))
        return cluster
    if _number(env, "OMPI_COMM_WORLD_SIZE") > 1:
        return {"cluster_detection_method": "ompi" if "OMPI_MCA_orte_hnp_uri" in env else "mpi4py"}
    if not has_tpu or "tpu" not in (env.get("JAX_PLATFORMS") or "tpu"):
        return None
    hosts = env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES")
    if hosts:
        several = "," in hosts or _number(env, "MEGASCALE_NUM_SLICES") > 1
        return {"cluster_detection_method": "gketpu"} if several else None
    # Only a TPU VM's metadata server knows whether the VM is part of a larger slice.
    return None if "TPU_SKIP_MDS_QUERY" in env else {"cluster_detection_method": "gcetpu"}


def _by_hand(env: Mapping[str, str]) -> dict[str, Any] | None:
    if missing := [name for name in _BY_HAND if not env.get(name)]:
        raise ValueError(
            f"The environment describes a cluster, but lacks {' and '.join(missing)}. "
            f"Set all of {', '.join(_BY_HAND)}, or none."
        )
    address = env["JAX_COORDINATOR_ADDRESS"]
    count, index = _number(env, "JAX_NUM_PROCESSES"), _number(env, "JAX_PROCESS_ID")
    if not address.rpartition(":")[2].isdecimal() or ":" not in address:
        raise ValueError(
            f"JAX_COORDINATOR_ADDRESS must be process 0's HOST:PORT, but is {address!r}."
        )
    if index >= count:
        raise ValueError(
            f"JAX_PROCESS_ID is {index}, but JAX_NUM_PROCESSES is {count}. Number them from 0."
        )
    if count == 1:
        return None
    return {
        "coordinator_address": address,
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",  # or JAX looks for a cluster all the same
    }


def _number(env: Mapping[str, str], name: str) -> int:
    text = env.get(name) or "1"
    if not text.strip().isdecimal():
        raise ValueError(f"{name} must be a whole number, but is {text!r}.")
    return int(text)


def _has_tpu() -> bool:
    chips = glob.glob("/dev/accel[0-9]*") + glob.glob("/dev/vfio/[0-9]*")
    runtime = "TPU_LIBRARY_PATH" in os.environ or importlib.util.find_spec("libtpu") is not None
    return bool(chips) and runtime
