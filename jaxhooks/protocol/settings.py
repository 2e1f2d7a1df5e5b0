"""The arguments of a job, checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
from etils import epath
from jax.sharding import Mesh

from jaxhooks import checks
from jaxhooks.protocol.hook import Hook
from jaxhooks.summaries.writer import Writer

StepFunction = Callable[..., tuple[Any, Mapping[str, Any]]]
StepsPerRun = int | Literal["auto"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    step_fn: StepFunction
    steps: int | None
    workdir: epath.Path | None
    hooks: Sequence[Hook]
    mesh: Mesh | None
    sharding: Any
    steps_per_run: StepsPerRun
    seed: int | None
    constants: Mapping[str, Any] | None
    writers: Sequence[Writer]
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        checks.function("step_fn", self.step_fn)
        checks.function("clock", self.clock)
        if self.steps is not None:
            checks.whole_number("steps", self.steps)
        if self.seed is not None:
            checks.whole_number("seed", self.seed, minimum=0)
            if self.seed >= 2**63:
                raise ValueError(f"seed must be below 2**63, but is {self.seed}.")
        if jax.config.values["jax_disable_jit"]:
            raise RuntimeError(
                "Training always compiles the step, so it cannot run with jit disabled. "
                "To debug the step eagerly, call step_fn(state, batch) yourself."
            )
        if isinstance(self.steps_per_run, str) and self.steps_per_run != "auto":
            raise ValueError(
                f"steps_per_run must be 'auto' or a whole number, but is {self.steps_per_run!r}."
            )
        if self.steps_per_run != "auto":
            checks.whole_number("steps_per_run", self.steps_per_run)
        if self.mesh is not None and not isinstance(self.mesh, Mesh):
            raise TypeError(
                f"mesh must be a jax.sharding.Mesh, such as jh.make_mesh() gives, but is "
                f"{self.mesh!r}."
            )
        if self.constants is not None and not (
            isinstance(self.constants, Mapping) and all(isinstance(k, str) for k in self.constants)
        ):
            raise TypeError(
                "constants must be a dict from the step's keywords to pytrees, such as "
                f"{{'base': params}}, but is of type {type(self.constants).__name__}."
            )

    @property
    def fixed_run(self) -> int | None:
        return None if self.steps_per_run == "auto" else int(self.steps_per_run)

    @property
    def shared(self) -> dict[str, object]:
        """What must be the same on every process."""
        return {
            "steps": self.steps,
            "steps_per_run": self.steps_per_run,
            "seed": self.seed,
            "workdir": self.workdir,
            "mesh": None if self.mesh is None else dict(self.mesh.shape),
            "hooks": [(type(hook).__name__, hook.schedule) for hook in self.hooks],
        }
