"""Tells from the environment which cluster a process belongs to, and which GPUs are its own."""

import contextlib
import glob
import ipaddress
import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxhooks.notices import notice

Env = Mapping[str, str]
Cluster = dict[str, Any]  # arguments of `jax.distributed.initialize`

_ADDRESS = "JAX_COORDINATOR_ADDRESS"
_BY_HAND = (_ADDRESS, "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_XPK_PORT = "1234"  # for its CPU jobs, to which it gives none
ALONE = "If this process is to train alone, set JAX_NUM_PROCESSES=1."


def find_cluster(env: Env, *, has_tpu: bool) -> Cluster | None:
    """The cluster that the environment describes, or None for a lone process.

    It asks no server. If the result names no method, JAX is to ask Kubernetes.
    """
    if "JAX_NUM_PROCESSES" in env or "JAX_PROCESS_ID" in env:
        return _by_hand(env)
    # Before Slurm: mpirun starts its daemons with srun, and their ranks inherit its variables.
    if _number(env, "OMPI_COMM_WORLD_SIZE") > 1:
        method = "ompi" if "OMPI_MCA_orte_hnp_uri" in env else "mpi4py"
        place = (env.get(f"OMPI_COMM_WORLD_LOCAL_{what}") for what in ("RANK", "SIZE"))
        return {"cluster_detection_method": method, **_share_of_gpus(env, *place)}
    tasks = _number(
        env, "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"
    )
    if "SLURM_STEP_NODELIST" in env and tasks > 1 and not _is_slurms_shell(env):
        return {"cluster_detection_method": "slurm", **_slurm_gpus(env, tasks)}
    if has_tpu and "tpu" in (env.get("JAX_PLATFORMS") or "tpu"):
        return _on_tpu(env)
    if env.get(_ADDRESS):
        return _from_xpk(env)
    if "KUBERNETES_SERVICE_HOST" in env and "JOB_COMPLETION_INDEX" in env:  # an Indexed Job's pod
        return {"cluster_detection_method": None}
    if _number(env, "SLURM_NTASKS") > 1 and ("SLURM_STEP_NODELIST" not in env or tasks > 1):
        notice(
            "idle-devices",
            f"Slurm has given this job {env['SLURM_NTASKS']} tasks, but this process was not "
            "started as one of them, so it trains alone. To use all, start it with srun, and "
            "without --pty.",
            on_every_process=True,
        )
    return None


def known_size(env: Env, cluster: Cluster) -> int | None:
    """How many processes there are, if that can be told before they meet."""
    sizes = {"slurm": "SLURM_NTASKS"} | dict.fromkeys(("ompi", "mpi4py"), "OMPI_COMM_WORLD_SIZE")
    name = sizes.get(cluster["cluster_detection_method"], "")
    return _number(env, name) if name in env else cluster.get("num_processes")


def declared_size(env: Env) -> tuple[str, int]:
    """The variable that says how many JAX processes belong together, and that number.

    Slurm's, Open MPI's and an Indexed Job's do not say so: their tasks may be independent jobs.
    """
    name = "JAX_NUM_PROCESSES"
    if name not in env and env.get(_ADDRESS):
        name = "NNODES" if "NNODES" in env else "JAX_PROCESS_COUNT"
    return name, _number(env, name)


def loopback_address(env: Env, cluster: Cluster) -> str | None:
    """The coordinator's HOST:PORT, if the user has put the whole cluster on loopback."""
    address: str = cluster.get("coordinator_address") or env.get(_ADDRESS, "")
    bound = env.get("JAX_COORDINATOR_BIND_ADDRESS", address)
    hosts = (each.rpartition(":")[0] for each in (address, bound))
    return bound if all(map(is_loopback, hosts)) else None


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def tpu_hosts(env: Env) -> str | None:
    """The addresses of a TPU slice's hosts, with commas, if the environment gives them."""
    path = env.get("TPU_PROCESS_ADDRESSES_PATH")
    if not path:
        return env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES")
    hosts = Path(path).read_text().strip() if os.path.isfile(path) else ""
    if not hosts:
        raise ValueError(
            f"TPU_PROCESS_ADDRESSES_PATH is {path!r}, and that file is missing or empty. "
            "List the hosts' addresses there, or unset the variable."
        )
    return hosts


def _by_hand(env: Env) -> Cluster | None:
    if env.get("JAX_NUM_PROCESSES") == "1" and env.get("JAX_PROCESS_ID", "0") == "0":
        return None
    _require(env, *_BY_HAND, fix=f"Set all of {', '.join(_BY_HAND)}, or none.")
    count = _number(env, "JAX_NUM_PROCESSES")
    index = _number(env, "JAX_PROCESS_ID")
    if index >= count:
        raise ValueError(
            f"JAX_PROCESS_ID is {index}, but JAX_NUM_PROCESSES is {count}. Number them from 0."
        )
    return _at(env, env.get("JAX_COORDINATOR_PORT"), count, index)


def _from_xpk(env: Env) -> Cluster | None:
    """Reads XPK's variables, which give a job on GPUs by nodes, and on CPUs by a JobSet's Jobs."""
    fix = f"Or set JAX_NUM_PROCESSES and JAX_PROCESS_ID. {ALONE}"
    if "NNODES" in env or "NODE_RANK" in env:
        _require(env, "NNODES", "NODE_RANK", fix=fix)
        count = _number(env, "NNODES")
        index = _number(env, "NODE_RANK")
    elif "JAX_PROCESS_COUNT" in env:
        names = ("JOB_INDEX", "PROCESSES_IN_JOB", "JOB_COMPLETION_INDEX")
        _require(env, *names, fix=fix)
        job, size, pod = (_number(env, name) for name in names)
        count = _number(env, "JAX_PROCESS_COUNT")
        index = job * size + pod
    elif "KUBERNETES_SERVICE_HOST" in env and "JOB_COMPLETION_INDEX" in env:
        return {"cluster_detection_method": None}
    else:
        return _by_hand(env)
    return _at(env, env.get("JAX_COORDINATOR_PORT", _XPK_PORT), count, index)


def _at(env: Env, port: str | None, count: int, index: int) -> Cluster | None:
    address = env[_ADDRESS]
    if not re.search(r":\d+$", address):
        if not port:
            raise ValueError(f"{_ADDRESS} must be process 0's HOST:PORT, but is {address!r}.")
        address += f":{port}"
    if count == 1:
        return None
    return {
        "coordinator_address": address,
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",  # or JAX looks for a cluster all the same
    }


def _on_tpu(env: Env) -> Cluster | None:
    hosts = tpu_hosts(env)
    if hosts:
        several = "," in hosts or _number(env, "MEGASCALE_NUM_SLICES") > 1
        return {"cluster_detection_method": "gketpu"} if several else None
    # Only a TPU VM's metadata server knows whether the VM is part of a larger slice.
    return None if "TPU_SKIP_MDS_QUERY" in env else {"cluster_detection_method": "gcetpu"}


def _is_slurms_shell(env: Env) -> bool:
    """Whether this process runs in the one shell of `srun --pty bash`.

    An srun from that shell has its variable too, but no terminal.
    """
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID", "0") != "0":
        return False
    stdin = os.path.realpath(f"/proc/{env.get('SLURM_TASK_PID', 'unknown')}/fd/0")
    return stdin.startswith("/dev/pts/") or not os.path.lexists(
        f"/proc/{env.get('SLURM_TASK_PID')}"
    )


def _slurm_gpus(env: Env, tasks: int) -> Cluster:
    """Chooses a task's GPUs. Slurm shows it its own, or all that the step has on the node."""
    seen = _gpu_count(env)
    is_own = seen < _number(env, "SLURM_GPUS_ON_NODE") or env.get("SLURM_GPUS_PER_TASK") == str(
        seen
    )
    if seen == 1 or is_own:
        return _share_of_gpus(env, "0", "1")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [count for count, repeats in runs for _ in range(int(repeats or 1))]
    evenly = str(max(1, tasks // _number(env, "SLURM_STEP_NUM_NODES")))
    here = by_node[int(env.get("SLURM_NODEID", 0))] if by_node else evenly
    return _share_of_gpus(env, env.get("SLURM_LOCALID"), here)


def _share_of_gpus(env: Env, rank: str | None, ranks: str | None) -> Cluster:
    """Shares a node's GPUs among its processes. JAX would give each only one."""
    seen = _gpu_count(env)
    if seen == 1 or ranks == "1":
        rank = "0"
        ranks = "1"
    if "JAX_LOCAL_DEVICE_IDS" in env or not (rank and ranks and seen >= int(ranks)):
        return {}
    each, left_over = divmod(seen, int(ranks))
    if left_over and rank == "0":
        notice(
            "idle-devices",
            f"The {ranks} processes of this node cannot share its {seen} GPUs equally, so "
            f"{left_over} stay idle.",
            on_every_process=True,
        )
    return {"local_device_ids": list(range(int(rank) * each, (int(rank) + 1) * each))}


def visible_gpus(env: Env, installed: int) -> list[str]:
    """The indices or UUIDs of the GPUs that CUDA shows, on a machine that has `installed`."""
    if "CUDA_VISIBLE_DEVICES" not in env:
        return [str(index) for index in range(installed)]
    names = [name.strip() for name in env["CUDA_VISIBLE_DEVICES"].split(",")]
    # CUDA stops at the first entry that names no GPU, such as -1.
    return list(itertools.takewhile(re.compile(r"\d|GPU-|MIG-").match, names))


def _gpu_count(env: Env) -> int:
    return len(visible_gpus(env, len(glob.glob("/dev/nvidia[0-9]*"))))


def _require(env: Env, *names: str, fix: str) -> None:
    missing = [name for name in names if not env.get(name)]
    if missing:
        raise ValueError(
            f"The environment describes a cluster, but lacks {' and '.join(missing)}. {fix}"
        )


def _number(env: Env, name: str) -> int:
    text = env.get(name) or "1"
    if not text.strip().isdecimal():
        raise ValueError(f"{name} must be a whole number, but is {text!r}.")
    return int(text)
