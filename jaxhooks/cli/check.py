"""`jaxhooks check`: compiles a job for a TPU or a GPU, on a machine that has none."""

from __future__ import annotations

import linecache
import logging
import os
import re
from typing import TYPE_CHECKING, Any

import click

from jaxhooks.cli.option_types import WholeNumber
from jaxhooks.cli.target import load_job, plain_refusals
from jaxhooks.escaping import bytes_in_words

if TYPE_CHECKING:
    import jax

    from jaxhooks.cli.dry_run import CheckedJob
    from jaxhooks.devices.assignment import Device
    from jaxhooks.jaxprs.sites import Site
    from jaxhooks.programs.program import StepProgram

_SHRINK = (
    "Split the state with sharding='fsdp', use a smaller batch or jax.checkpoint, "
    "or take more devices."
)
_GPU_SHARE = 0.75  # of a GPU's memory, which JAX takes unless it is told otherwise


@click.command("check")
@click.argument("target", metavar="MODULE:FUNCTION")
@click.option("--tpu", metavar="TYPE", help="A type such as v5e-16, or a shape such as v5p:4x4x12.")
@click.option("--slices", type=WholeNumber(min=1), default=1, help="How many such slices.")
@click.option("--gpu", metavar="TYPE", help="A type of GPU: h100.")
@click.option("--devices", "count", type=WholeNumber(min=1), default=1, help="How many such GPUs.")
def command(target: str, tpu: str | None, slices: int, gpu: str | None, count: int) -> None:
    """Compile a job for a TPU or a GPU, without one.

    FUNCTION takes no arguments and returns the keyword arguments of jh.train. Within it,
    jh.make_mesh and jh.data_shard answer as on the first host. Reports the strategy, the memory
    and the FLOPs, and exits with status 1 if the job does not compile or fit. Needs "jax[tpu]" or
    "jax[cuda12]".

    \b
    jaxhooks check train.py:job --tpu v5e-16
    jaxhooks check train.py:job --gpu h100 --devices 8
    """
    if (tpu is None) == (gpu is None) or (slices if tpu is None else count) > 1:
        raise click.UsageError("Give either --tpu TYPE [--slices N] or --gpu TYPE [--devices N].")
    os.environ["JAX_PLATFORMS"] = "cpu"  # a real accelerator may be busy, or of another kind
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0":  # with which one asks for all of XLA's logs
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"  # it logs at length what it then raises
    import jax

    from jaxhooks.cli.dry_run import CheckedJob
    from jaxhooks.cli.memory import peak_parts
    from jaxhooks.debug.costing.memories import memory_table
    from jaxhooks.devices.assignment import describe_devices, imagined_devices
    from jaxhooks.log import logger

    logger.setLevel(logging.WARNING)
    devices, limit = _gpus(gpu or "", count) if tpu is None else _tpus(tpu, slices)
    jax.config.update("jax_num_cpu_devices", len(devices))  # so that jax.device_count() is right
    imagined_devices.set(devices)
    with plain_refusals(target):
        job = CheckedJob(_load(target), devices, limit)

    machine = f"{tpu or gpu}{f' x {slices}' * (slices > 1)}"
    _line(devices[0].platform.upper(), f"{machine}: {describe_devices(devices)}")
    _describe(job)
    programs = {"job": job.step, **job.evaluations}
    dumped = {program: _compile(name, program, limit) for name, program in programs.items()}
    compiled = {program: each for program, (each, _) in dumped.items()}
    parts = peak_parts(job, compiled)
    used = sum(parts.values())
    _line(
        "Memory", f"{bytes_in_words(used)} of {bytes_in_words(limit)} a device ({used / limit:.0%})"
    )
    for purpose, size in parts.items():
        _line("", f"{bytes_in_words(size):>10}  {purpose}")
    _line("FLOPs", _work(job.step, compiled[job.step]))
    click.echo(f"\nThe step holds {memory_table(job.step, *dumped[job.step])}")
    if used > limit:
        cures = "\n".join(job.cures()) or _SHRINK
        raise click.ClickException(f"The job does not fit. {cures}")
    click.echo("\nThe job compiles and fits.")
    if gpu and used > _GPU_SHARE * limit:
        click.echo(
            f"JAX takes only {_GPU_SHARE:.0%} of a GPU's memory by default, so set "
            f"XLA_PYTHON_CLIENT_MEM_FRACTION to more than {used / limit:.2f}."
        )


def _tpus(name: str, slices: int) -> tuple[tuple[Device, ...], int]:
    """The devices, and the memory of each."""
    from jaxhooks.devices.topology import Topology

    try:
        topology = Topology.parse(name)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--tpu") from None
    try:
        devices = topology.devices(slices)
    except RuntimeError as error:
        raise click.ClickException(f"Cannot describe a {topology} slice. {error}") from None
    return devices, devices[0].device_memory_bytes_limit


def _gpus(name: str, count: int) -> tuple[tuple[Device, ...], int]:
    from jaxhooks.devices.gpus import GPUS

    gpu = GPUS.get(name.lower())
    if gpu is None:
        message = f"{name!r} is not a GPU that can be compiled for. Use one of: {', '.join(GPUS)}."
        raise click.BadParameter(message, param_hint="--gpu")
    try:
        return gpu.devices(count), gpu.memory_bytes
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--devices") from None
    except RuntimeError as error:
        raise click.ClickException(f"Cannot describe an {name}. {error}") from None


def _describe(job: CheckedJob) -> None:
    from jaxhooks.trees import bytes_a_device

    signature = job.blueprint.signature
    _line("Mesh", ", ".join(f"{name}={size}" for name, size in signature.mesh.shape.items()))
    _line("Batch", f"{job.step.layout.name or 'none'}, over all hosts")
    _line("State", f"{bytes_in_words(bytes_a_device(signature.specs))} a device")
    strategies = [f"{name}: {_strategy(program)}" for name, program in job.evaluations.items()]
    _line("Strategy", "; for the ".join([_strategy(job.step), *strategies]))


def _strategy(program: StepProgram) -> str:
    fused = f", fused up to {program.most_steps} steps a dispatch" * program.strategy.is_fused
    return program.strategy.name + fused


def _compile(
    name: str, program: StepProgram, limit: int
) -> tuple[jax.stages.Compiled, bytes | None]:
    from jaxhooks.cli import dry_run

    device = program.traced.signature.mesh.devices.flat[0]
    kind = device.platform.upper()
    sites = dry_run.operations(program.traced.jaxpr.jaxpr)
    callbacks = dry_run.host_callbacks(sites)
    _list(f"Calls back to the host, which makes the {kind} wait", callbacks)
    if callbacks and kind == "GPU":
        raise click.ClickException(
            "JAX needs a real GPU to compile those. Leave them out to check the rest of the job."
        )
    try:
        return dry_run.compile_and_dump(program)
    except Exception as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise click.ClickException(
                f"The {name} does not fit in {bytes_in_words(limit)} a device. {_SHRINK}\n\n"
                f"{_brief(error)}"
            ) from None
        if dry_run.needs_device(error):
            raise click.ClickException(
                f"The {name} cannot be checked with this version of JAX, whose compiler needs a "
                "real GPU to choose one of its kernels. That says nothing against the job. If you "
                "have asked for deterministic kernels, leave that out to check the rest."
            ) from None
        _list(f"Cannot run on a {kind}", dry_run.unsupported(sites, device))
        raise click.ClickException(f"The {name} does not compile.\n\n{_brief(error)}") from None


def _load(target: str) -> dict[str, Any]:
    try:
        return load_job(target)
    except (AttributeError, RuntimeError) as error:
        if re.search("compile-only|Executable' object", str(error)):
            error.add_note(
                f"\n{target} puts arrays on the mesh, but its devices are not there. Give "
                "the state as a function that builds it, and leave the placing to sharding=."
            )
        raise


def _work(program: StepProgram, compiled: jax.stages.Compiled) -> str:
    from jaxhooks.devices.chips import peak_flops
    from jaxhooks.jaxprs.cost import step_flops

    mesh = program.traced.signature.mesh
    try:
        flops = step_flops(program.traced.jaxpr.jaxpr, compiled, mesh.size) / mesh.size
    except ValueError as error:
        return f"unknown, because {error}"
    text = f"{flops * mesh.size:.3g} a step, {flops:.3g} a device"
    peak = peak_flops(mesh.devices.flat[0])
    return f"{text}: {flops / peak * 1000:.2g} ms at the peak bfloat16 rate" if peak else text


def _line(label: str, text: str) -> None:
    click.echo(f"{label:<7} {text}")


def _list(title: str, sites: list[Site]) -> None:
    places = dict.fromkeys(map(_place, sites))
    if places:
        click.echo(f"\n{title}:\n" + "\n".join(places) + "\n")


def _place(site: Site) -> str:
    name = site.eqn.primitive.name
    for frame in site.frames():
        source = linecache.getline(frame.file_name, frame.line_num).strip()
        return f"  {name} at {frame.file_name}:{frame.line_num}\n    {source}"
    return f"  {name}"


def _brief(error: Exception) -> str:
    """The start of the compiler's message, which may list every buffer."""
    lines = re.sub(r"\n\s*\n", "\n", str(error)).splitlines()
    return "\n".join(line[:300] for line in lines[:16])
