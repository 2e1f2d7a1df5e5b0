"""A job's programs for devices that are not there, and the operations that those cannot do."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxhooks.debug.costing.fitting import Fitting, settled
from jaxhooks.devices.assignment import Device, arrange, choose_devices, describe_devices
from jaxhooks.devices.memory import NO_LIMIT
from jaxhooks.engine.blueprint import Blueprint
from jaxhooks.engine.hook_set import overrides
from jaxhooks.hooks.evaluation import EvalHook, first_evaluation
from jaxhooks.jaxprs.primitives import HOST_CALLS
from jaxhooks.jaxprs.sites import Site, operations_in
from jaxhooks.jaxprs.structure import jaxprs_in
from jaxhooks.programs.cache_keys import apart_from_caller
from jaxhooks.programs.program import StepProgram
from jaxhooks.programs.reuse import CompilerOptions, compile_with
from jaxhooks.training import settings_for, with_all_arguments
from jaxhooks.trees import spec_of, total_bytes


class CheckedJob:
    """What `train(**job)` would compile on `devices` with `limit` bytes each, for first batches.

    Attributes:
        evaluations: by the name of each, in words.
        given: the state's leaves that came as JAX arrays, and so lie on a device.
        may_replay, looks_back: whether the job keeps rewind points, and earlier ones too.
    """

    def __init__(
        self, job: Mapping[str, Any], devices: tuple[Device, ...], limit: int = NO_LIMIT
    ) -> None:
        arguments = with_all_arguments(job, "The job's arguments")
        settings = settings_for(arguments)
        state, batches = arguments["state"], arguments["batches"]
        settings = replace(settings, mesh=_mesh_on(devices, settings.mesh))
        self.blueprint = blueprint = Blueprint.of(settings, state, batches)[0]
        assert blueprint.source is not None
        _, layout = blueprint.layouts.inspect(blueprint.source.first_batch())
        self._fitting = Fitting(blueprint, layout, limit, compile_without_device)
        self.step = settled(self._fitting)
        self.evaluations = {
            f"evaluation {hook.name!r}": first_evaluation(hook, blueprint)
            for hook in settings.hooks
            if isinstance(hook, EvalHook)
        }
        arrays = {id(x): x for x in jax.tree.leaves(state) if isinstance(x, jax.Array)}
        self.given = list(map(spec_of, arrays.values()))
        self.looks_back = any(hook.looks_back for hook in settings.hooks)
        self.may_replay = self.looks_back or any(overrides(h, "on_halt") for h in settings.hooks)

    def cures(self) -> list[str]:
        """The settings with which the whole job would fit. They are tried on the step alone."""
        if self.evaluations:
            return []
        room = self._fitting.limit - total_bytes(self.given)
        return replace(self._fitting, limit=room).cures()


def _mesh_on(devices: tuple[Device, ...], given: Mesh) -> Mesh:
    """A mesh that the job has made of this machine's devices gives only its axes."""
    if given.devices.flat[0] in devices:
        return given
    if given.size != len(devices):
        raise ValueError(
            f"The job's mesh is {dict(given.shape)}, which does not fit the "
            f"{describe_devices(devices)}. Make it with jh.make_mesh, and let one axis be -1."
        )
    grid = arrange(choose_devices(devices), given.axis_sizes)
    return Mesh(grid, given.axis_names, axis_types=given.axis_types)


def compile_and_dump(program: StepProgram) -> tuple[jax.stages.Compiled, bytes | None]:
    """With the compiler's dump of the final program, unless the user has it dump elsewhere."""
    if "xla_dump_to" in f"{program.options} {os.environ.get('XLA_FLAGS')}":
        return compile_without_device(program), None
    with tempfile.TemporaryDirectory(prefix="jaxhooks-dump-") as folder:
        dumping: CompilerOptions = {"xla_dump_to": folder, "xla_dump_hlo_as_proto": True}
        compiled = compile_without_device(program, dumping)
        dumps = sorted(Path(folder).glob("*jit_run_step*after_optimizations.hlo.pb"))
        return compiled, dumps[-1].read_bytes() if dumps else None


def compile_without_device(
    program: StepProgram, more: CompilerOptions | None = None
) -> jax.stages.Compiled:
    options = {**program.options, **(more or {})}
    with apart_from_caller():
        lowered = program.lower()
    try:
        return compile_with(lowered, options)
    except jax.errors.JaxRuntimeError as error:
        if not needs_device(error):
            raise
    # Deterministic kernels rule out Triton's matrix products. XLA finds that out late, and needs a
    # GPU to turn to cuBLAS by then. Told so from the start, it gets there without one.
    return compile_with(lowered, {**options, "xla_gpu_enable_triton_gemm": False})


def needs_device(error: Exception) -> bool:
    return "deviceless mode" in str(error)


def operations(jaxpr: Jaxpr) -> list[Site]:
    """Every operation, however deeply nested. A kernel counts as one."""

    def bodies(eqn: JaxprEqn) -> list[Any]:
        return [] if eqn.primitive.name == "pallas_call" else jaxprs_in(eqn)

    return [site for _, site in operations_in(jaxpr, bodies)]


def host_callbacks(sites: Iterable[Site]) -> list[Site]:
    return [site for site in sites if site.eqn.primitive.name in HOST_CALLS]


def unsupported(sites: list[Site], device: Device) -> list[Site]:
    """The operations that compile for the CPU but not for `device`, each tried alone."""
    kinds: dict[Any, list[Site]] = {}
    for site in sites:
        dtypes = [str(getattr(var.aval, "dtype", None)) for var in site.eqn.invars]
        kind = (site.eqn.primitive, site.eqn.params.get("target_name"), *dtypes)
        kinds.setdefault(kind, []).append(site)
    cpu = jax.devices("cpu")[0]
    return [
        site
        for alike in kinds.values()
        if not _compiles(alike[0].eqn, device) and _compiles(alike[0].eqn, cpu)
        for site in alike
    ]


def _compiles(eqn: JaxprEqn, device: Device) -> bool:
    sharding = NamedSharding(Mesh([device], ("alone",)), PartitionSpec())
    try:
        avals: list[Any] = [var.aval for var in eqn.invars]
        specs = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in avals]
        alone = jax.jit(lambda *args: eqn.primitive.bind(*args, **eqn.params), keep_unused=True)
        alone.lower(*specs).compile()
    except Exception:
        return False
    return True
