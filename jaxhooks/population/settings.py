"""Checks what a traced function makes of the members' settings."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr

from jaxhooks.config import are_same
from jaxhooks.escaping import some_of
from jaxhooks.jaxprs.sources import follow, one_each
from jaxhooks.jaxprs.structure import used_inputs
from jaxhooks.jaxprs.whole_numbers import UNKNOWN, Whole, wrong_results
from jaxhooks.population.layout import MEMBER_ARRAYS, MemberLayout
from jaxhooks.population.members import MemberConfig, label
from jaxhooks.programs.tracing import TracedStep

HOW_TO_READ = (
    "Read it from `member` in the step, or name it as a parameter of the state's builder. For "
    "make_step's optimizer, set it in the builder with optax.inject_hyperparams. A schedule "
    "is not in the state, so give it a peak of 1 and scale the updates: "
    "optax.chain(optax.adamw(schedule), optax.inject_hyperparams(optax.scale)(rate))."
)
_HOW_TO_CHOOSE = (
    "A string is only a label. Number the choices and pick with jax.lax.switch, or train a "
    "population for each."
)


def settings_of(traced: TracedStep, keyword: str = MEMBER_ARRAYS) -> list[str | None]:
    """For each input of its jaxpr, the setting that it is. `keyword` has `MemberLayout.arrays`."""
    signature = traced.signature
    first = len(signature.specs) + len(traced.layout.specs)
    names: list[str | None] = [None] * len(traced.jaxpr.in_avals)
    constants = signature.constant_skeleton.fill(range(first, len(names)))
    for name, index in constants[keyword]["settings"].items():
        names[index] = name
    return names


def settings_read(jaxpr: ClosedJaxpr, inputs: Sequence[str | None]) -> set[str]:
    """Those of the settings among `inputs` on which its results depend."""
    pairs = zip(inputs, used_inputs(jaxpr), strict=True)
    return {name for name, is_used in pairs if is_used and name is not None}


def leaves_built_from(builder: ClosedJaxpr, inputs: Sequence[str]) -> dict[str, set[int]]:
    """For each setting that a state's builder reads, the leaves that depend on it."""
    read = settings_read(builder, inputs)
    bits = one_each(len(inputs))
    leaves = follow(builder, bits, lambda equation, sources: None)
    return {
        name: {index for index, sources in enumerate(leaves) if sources & bit}
        for name, bit in zip(inputs, bits, strict=True)
        if name in read
    }


def settings_in_training(traced: TracedStep, built_from: Mapping[str, set[int]]) -> set[str]:
    """The settings that the step reads, itself or in a leaf that it does not just overwrite."""
    is_used = used_inputs(traced.jaxpr)
    in_state = {name for name, leaves in built_from.items() if any(is_used[i] for i in leaves)}
    return in_state | settings_read(traced.jaxpr, settings_of(traced))


def require_exact_settings(
    jaxpr: ClosedJaxpr, inputs: Sequence[str | None], layout: MemberLayout
) -> None:
    """Raises if 32 bits would give a member other numbers than Python gives a job of its own."""
    configs = layout.population.configs
    if layout.too_large:
        for name in sorted(layout.too_large & settings_read(jaxpr, inputs)):
            values = [config[name] for config in configs]
            raise ValueError(
                f"The members' {name!r} goes from {min(values)} to {max(values)}, which does not "
                f"fit {8 * layout.columns[name].itemsize} bits. Use smaller numbers, floats for "
                "whole numbers, or call jax.config.update('jax_enable_x64', True) first."
            )
    whole = {
        name: Whole.given(name, column.tolist())
        for name, column in layout.columns.items()
        if column.dtype.kind in "biu" and name not in layout.too_large
    }
    if not whole:
        return
    wrong = wrong_results(jaxpr, [whole.get(name or "", UNKNOWN) for name in inputs])
    if wrong.is_wrong.any():
        member, name = int(wrong.is_wrong.argmax()), min(wrong.names)
        raise ValueError(
            f"In {label(member, configs[member])}, arithmetic on {some_of(sorted(wrong.names))} "
            "takes a negative power, overflows or divides by 0. A setting that is a whole number "
            f"in every member is JAX's {layout.columns[name].dtype}, which would give a wrong "
            f"result. Compute in floats, as in 10.0 ** member[{name!r}], or give the setting as "
            "floats. For a hash that is meant to wrap round, cast it to uint32 first."
        )


def refuse_twins(configs: Sequence[MemberConfig], read: Collection[str]) -> None:
    """Raises if two members differ, but only in settings that are not `read`."""
    firsts: dict[tuple[Any, ...], int] = {}
    for member, config in enumerate(configs):
        first = firsts.setdefault(tuple(config[name] for name in read), member)
        idle = [name for name in config if not are_same(config[name], configs[first][name])]
        if idle and set(idle).isdisjoint(read):
            are_labels = all(isinstance(config[name], str) for name in idle)
            raise ValueError(
                f"{label(first, configs[first])} and {label(member, config)} would be identical, "
                f"since neither the step nor a leaf that it reads depends on {some_of(idle)}. "
                f"{_HOW_TO_CHOOSE if are_labels else HOW_TO_READ} Or leave it out."
            )
