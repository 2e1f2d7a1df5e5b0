"""A job's program for devices that are not there. Nothing is placed, run or written."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from jaxhooks import checks
from jaxhooks.data.layout import Layouts
from jaxhooks.data.sources import Position, Source
from jaxhooks.devices.assignment import Device, arrange, choose_devices, describe_devices
from jaxhooks.devices.mesh import make_mesh
from jaxhooks.programs.program import Program
from jaxhooks.programs.state import Constants, InitialState
from jaxhooks.programs.tracing import StepSignature
from jaxhooks.training import settings_from, train
from jaxhooks.trees import spec_of


class DryRun:
    """Traces what `train(**job)` would run on `devices`, for the first batch."""

    def __init__(self, job: Mapping[str, Any], devices: tuple[Device, ...]) -> None:
        arguments = inspect.signature(train).bind(**job)
        arguments.apply_defaults()
        keywords = arguments.arguments
        state, batches = keywords.pop("state"), keywords.pop("batches")
        self._settings = settings = settings_from(**keywords)
        self.mesh = mesh = _mesh_on(devices, settings.mesh)
        initial = InitialState(state, settings.sharding, mesh)
        constants = Constants(settings.constants, mesh)
        self.step = StepSignature(
            settings.step_fn, initial.skeleton, initial.specs, constants, settings.seed, mesh
        )
        _, layout = Layouts(mesh, settings.fixed_run).inspect(_first_batch(batches, mesh))
        fed = {name: v for hook in settings.hooks for name, v in (hook.feed(1) or {}).items()}
        fed_specs = jax.tree.map(lambda leaf: spec_of(leaf, self.step.replicated), fed)
        self.program = Program(self.step, layout, fed_specs)

    def compile(self) -> jax.stages.Compiled:
        self.program.compile(halt_on=self._watched("halt_on"), skip_on=self._watched("skip_on"))
        return self.program.compiled

    def _watched(self, attribute: str) -> list[str]:
        hooks = self._settings.hooks
        names = {name for h in hooks for name in checks.names(attribute, getattr(h, attribute))}
        return sorted(names & self.program.metrics.keys())


def _mesh_on(devices: tuple[Device, ...], given: Mesh | None) -> Mesh:
    """A mesh that the job has made of this machine's devices gives only its axes."""
    if given is None:
        return make_mesh(devices=devices)
    if given.devices.flat[0] in devices:
        return given
    if given.size != len(devices):
        raise ValueError(
            f"The job's mesh is {dict(given.shape)}, which does not fit the "
            f"{describe_devices(devices)}. Make it with jh.make_mesh, and let one axis be -1."
        )
    grid = arrange(choose_devices(devices), given.axis_sizes)
    return Mesh(grid, given.axis_names, axis_types=given.axis_types)


def _first_batch(batches: Any, mesh: Mesh) -> Any:
    with contextlib.closing(Source(batches, mesh).open(Position())) as reader:
        for batch in reader.iterator:
            return batch
    raise ValueError("batches is empty, but one batch is needed to know their shapes.")
