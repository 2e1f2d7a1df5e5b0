"""`jaxhooks check`: compiles a job for a TPU, on a machine that has none."""

from __future__ import annotations

import linecache
import logging
import os
import re
from typing import TYPE_CHECKING, Any

import click

from jaxhooks.cli.option_types import WholeNumber
from jaxhooks.cli.target import load_job, plain_refusals

if TYPE_CHECKING:
    import jax

    from jaxhooks.debug.sites import Site
    from jaxhooks.devices.assignment import Device
    from jaxhooks.programs.program import StepProgram

_SHRINK = (
    "Split the state with sharding='fsdp', use a smaller batch or jax.checkpoint, "
    "or take a larger slice."
)


@click.command("check")
@click.argument("target", metavar="MODULE:FUNCTION")
@click.option(
    "--tpu",
    metavar="TYPE",
    required=True,
    help="A type such as v5e-16, or a shape such as v5p:4x4x12.",
)
@click.option("--slices", type=WholeNumber(min=1), default=1, help="How many such slices.")
def command(target: str, tpu: str, slices: int) -> None:
    """Compile a job for a TPU, without one.

    FUNCTION takes no arguments and returns the keyword arguments of jh.train. Within it,
    jh.make_mesh and jh.data_shard answer as on the slice's first host. Reports the memory and
    FLOPs, and exits with status 1 if the job does not compile or fit. Needs "jax[tpu]".

    \b
    jaxhooks check train.py:job --tpu v5e-16
    """
    os.environ["JAX_PLATFORMS"] = "cpu"  # a real TPU may be busy, or of another kind
    import jax

    from jaxhooks.cli import dry_run
    from jaxhooks.devices.assignment import describe_devices, imagined_devices
    from jaxhooks.log import logger
    from jaxhooks.trees import bytes_a_device

    logger.setLevel(logging.WARNING)
    devices = _devices(tpu, slices)
    jax.config.update("jax_num_cpu_devices", len(devices))  # so that jax.device_count() is right
    imagined_devices.set(devices)
    with plain_refusals(target):
        program = dry_run.first_program(_load(target), devices)

    signature = program.traced.signature
    limit = devices[0].device_memory_bytes_limit
    _line("TPU", f"{tpu}{f' x {slices}' * (slices > 1)}: {describe_devices(devices)}")
    _line("Mesh", ", ".join(f"{name}={size}" for name, size in signature.mesh.shape.items()))
    _line("Batch", f"{program.layout.name or 'none'}, over all hosts")
    _line("State", f"{_bytes(bytes_a_device(signature.specs))} a device")
    sites = list(dry_run.operations(program.traced.jaxpr.jaxpr))
    _list("Calls back to the host, which makes the TPU wait", dry_run.host_callbacks(sites))
    try:
        compiled = program.lower().compile()
    except Exception as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise click.ClickException(
                f"The job does not fit in {_bytes(limit)} a device. {_SHRINK}\n\n{_brief(error)}"
            ) from None
        _list("Cannot run on a TPU", dry_run.unsupported(sites, devices[0]))
        raise click.ClickException(f"The job does not compile.\n\n{_brief(error)}") from None

    used = _peak_bytes(compiled)
    _line("Memory", f"{_bytes(used)} of {_bytes(limit)} a device ({used / limit:.0%})")
    _line("FLOPs", _work(program, compiled))
    if used > limit:
        raise click.ClickException(f"The job does not fit. {_SHRINK}")
    click.echo("\nThe job compiles and fits.")


def _devices(tpu: str, slices: int) -> tuple[Device, ...]:
    from jaxhooks.devices.topology import Topology

    try:
        topology = Topology.parse(tpu)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--tpu") from None
    try:
        return topology.devices(slices)
    except RuntimeError as error:
        raise click.ClickException(f"Cannot describe a {topology} slice. {error}") from None


def _load(target: str) -> dict[str, Any]:
    try:
        return load_job(target)
    except (AttributeError, RuntimeError) as error:
        if re.search("compile-only|Executable' object", str(error)):
            error.add_note(
                f"\n{target} puts arrays on the TPU's mesh, but there is no TPU to hold them. Give "
                "the state as a function that builds it, and leave the placing to sharding=."
            )
        raise


def _peak_bytes(compiled: jax.stages.Compiled) -> int:
    memory = compiled.memory_analysis()
    assert memory is not None
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes  # the state is donated
    own = memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    return int(memory.argument_size_in_bytes + results + own)


def _work(program: StepProgram, compiled: jax.stages.Compiled) -> str:
    from jaxhooks.devices.chips import peak_flops

    mesh = program.traced.signature.mesh
    flops = (compiled.cost_analysis() or {}).get("flops", 0.0)
    text = f"{flops * mesh.size:.3g} a step, {flops:.3g} a device"
    if program.traced.primitives & {"scan", "while"}:
        return f"at least {text}: a loop in the step is counted once"
    peak = peak_flops(mesh.devices.flat[0])
    return f"{text}: {flops / peak * 1000:.2g} ms at the peak bfloat16 rate" if peak else text


def _line(label: str, text: str) -> None:
    click.echo(f"{label:<8}{text}")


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


def _bytes(count: float) -> str:
    unit, name = next((u for u in ((30, "GiB"), (20, "MiB")) if count >= 1 << u[0]), (10, "KiB"))
    return f"{count / (1 << unit):.1f} {name}"
