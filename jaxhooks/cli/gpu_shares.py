"""Divides this machine's NVIDIA GPUs among the processes of `jaxhooks launch --gpus`.

The number of processes must divide that of the GPUs, or be a multiple. Those that share one divide
75% of its memory, or `XLA_CLIENT_MEM_FRACTION`.
"""

import subprocess

import click

from jaxhooks.cluster.environments import Env, visible_gpus

_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_OLD_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX refuses to start if both have a value
_JAX_FRACTION = 0.75  # what a lone process takes


def gpu_shares(processes: int, env: Env) -> list[dict[str, str]]:
    """For each process, the variables that give it its own GPUs, or its share of one."""
    gpus = _usable_gpus(env)
    if len(gpus) % processes and processes % len(gpus):
        raise click.ClickException(
            f"{processes} processes cannot share {len(gpus)} GPUs equally. Give -n a divisor or a "
            f"multiple of {len(gpus)}, or choose other GPUs with CUDA_VISIBLE_DEVICES."
        )
    gpus_each = max(len(gpus) // processes, 1)
    shares = []
    for index in range(processes):
        first = index * len(gpus) // processes
        share = {
            "JAX_PLATFORMS": "cuda,cpu",  # host callbacks need the CPU
            "CUDA_VISIBLE_DEVICES": ",".join(gpus[first : first + gpus_each]),
            "JAX_LOCAL_DEVICE_IDS": ",".join(map(str, range(gpus_each))),  # among the visible
            "NCCL_SOCKET_IFNAME": "lo",  # or NCCL listens on the network
        }
        if processes > len(gpus):
            share |= _part_of_a_gpu(index, processes // len(gpus), env)
        shares.append(share)
    return shares


def _part_of_a_gpu(index: int, sharers: int, env: Env) -> dict[str, str]:
    whole = env.get(_FRACTION) or env.get(_OLD_FRACTION) or _JAX_FRACTION
    try:
        fraction = float(whole) / sharers
    except ValueError:
        name = _FRACTION if env.get(_FRACTION) else _OLD_FRACTION
        raise click.ClickException(
            f"{name} must be a number such as 0.75, but is {whole!r}."
        ) from None
    return {
        _FRACTION: f"{fraction:g}",
        _OLD_FRACTION: "",
        # NCCL refuses two ranks that have the same GPU and the same host. As separate hosts they
        # talk through sockets. NCCL_MULTI_RANK_GPU_ENABLE would need NCCL 2.30.
        "NCCL_HOSTID": f"jaxhooks-launch-{index}",
        "NCCL_NET": "Socket",
    }


def _usable_gpus(env: Env) -> list[str]:
    """Asks nvidia-smi, which unlike JAX takes none of the GPUs' memory."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    except OSError:
        listing = ""
    installed = sum(line.startswith("GPU ") for line in listing.splitlines())
    if not installed:
        raise click.ClickException(
            "--gpus needs an NVIDIA GPU, and `nvidia-smi -L` lists none or is not installed. "
            "Leave out --gpus to rehearse on CPU devices."
        )
    gpus = visible_gpus(env, installed)
    if not gpus:
        raise click.ClickException(
            f"--gpus needs a GPU, but CUDA_VISIBLE_DEVICES={env['CUDA_VISIBLE_DEVICES']!r} hides "
            "them all. Unset it, or leave out --gpus to rehearse on CPU devices."
        )
    return gpus
