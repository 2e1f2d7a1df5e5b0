"""The scalar leaves of a state, which `ctx.set` finds by the ends of their names."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxhooks.escaping import some_of
from jaxhooks.jaxprs.structure import used_inputs
from jaxhooks.population.members import plain_setting
from jaxhooks.programs.runner import Runner
from jaxhooks.programs.tracing import TracedStep
from jaxhooks.trees import describe, is_key, slash_name


class Scalars:
    """In a population, a leaf counts if it has one number for each member.

    Attributes:
        names: by the index of each such leaf, its whole name, such as `state/opt_state/count`.
    """

    def __init__(self, runner: Runner, scheduled: Collection[int], *, has_members: bool) -> None:
        """`scheduled` are the leaves that an optimizer's schedule writes at each step."""
        self._runner = runner
        self._scheduled = scheduled
        self._is_read: list[bool] | None = None
        signature = runner.saved_signature
        self._all_names = [_whole_name(path) for path in signature.skeleton.traced_paths]
        self.names = {
            index: self._all_names[index]
            for index, spec in enumerate(signature.specs)
            if spec.ndim == has_members and not is_key(spec)
        }

    @property
    def traced(self) -> TracedStep | None:
        """The step, once it is compiled."""
        return next((each.traced for each in self._runner.programs.ready.values()), None)

    def find(self, name: str, settings: Iterable[str] = ()) -> int:
        """The one leaf whose name ends so. `settings` are the other names that could be meant."""
        found = [index for index, whole in self.names.items() if _ends_in(whole, name)]
        exact = [index for index in found if self.names[index] == name]
        if len(exact or found) == 1:
            return (exact or found)[0]
        if found:
            raise ValueError(
                f"{name!r} is the end of {len(found)} names in the state: "
                f"{some_of(self.names[index] for index in found)}. Write more of the one you mean."
            )
        raise self._unknown(name, [*settings])

    def checked(self, index: int, name: str, value: object) -> np.ndarray:
        """`value` as that leaf would hold it, if the step will use it."""
        if self._is_read is None and self.traced:
            self._is_read = used_inputs(self.traced.jaxpr)
        if index in self._scheduled or (self._is_read and not self._is_read[index]):
            raise ValueError(
                f"The step writes {self.names[index]} anew without reading it, as a schedule does, "
                f"so to set {name!r} would change nothing. Scale the schedule by a number in the "
                "state, and set that: optax.chain(optax.adam(schedule), "
                "optax.inject_hyperparams(optax.scale)(1.0)) has 'step_size'."
            )
        return in_dtype(name, value, self._runner.signature.specs[index].dtype)

    def to_set(self, values: Mapping[str, object]) -> dict[str, np.ndarray]:
        """For a lone job, those values under the names that the leaves have in a `Halt`."""
        names = self._runner.signature.leaf_names
        indices = {name: self.find(name) for name in values}
        return {names[i]: self.checked(i, name, values[name]) for name, i in indices.items()}

    def _unknown(self, name: str, settings: list[str]) -> ValueError:
        specs = self._runner.saved_signature.specs
        for index, whole in enumerate(self._all_names):
            if _ends_in(whole, name):
                return ValueError(
                    f"{name!r} names {whole}, which is a {describe(specs[index])}. Only a single "
                    "number can be set. A hook can change the rest with ctx.replace_state."
                )
        ends = [*dict.fromkeys([*settings, *(x.rpartition("/")[2] for x in self.names.values())])]
        close = difflib.get_close_matches(name, ends, n=1)
        fix = (
            f"Did you mean {close[0]!r}?"
            if close
            else "Keep the number in the state, as optax.inject_hyperparams does for an optimizer."
        )
        return ValueError(
            f"The job has nothing called {name!r} to set. It has: {some_of(ends, 20)}. {fix}"
        )


def in_dtype(name: str, value: object, dtype: Any) -> np.ndarray:
    """`value` as a scalar of that dtype. Raises if it is of another kind, or would be lost."""
    number = plain_setting(value)
    problem = f"{name!r} cannot be set to {value!r:.80}, since it holds"
    if dtype == np.bool_:
        if not isinstance(number, bool):
            raise TypeError(f"{problem} true or false.")
        return np.array(number)
    if number is None or isinstance(number, bool | str):
        raise TypeError(f"{problem} a number.")
    if jnp.issubdtype(dtype, jnp.integer):
        if isinstance(number, float) and not number.is_integer():
            raise TypeError(f"{problem} a whole number. For fractions, start it as a float.")
        limits = jnp.iinfo(dtype)  # type: ignore[no-untyped-call]
        if not limits.min <= number <= limits.max:
            raise ValueError(f"{problem} a value that fits {dtype}.")
        return np.array(int(number), dtype)
    if not abs(number) <= float(jnp.finfo(dtype).max):  # type: ignore[no-untyped-call]
        raise ValueError(f"{problem} a finite value that fits {dtype}.")
    array = np.array(float(number), dtype)
    if number and not array:
        raise ValueError(f"{problem} a {dtype}, which would round that to 0.")
    return array


def as_number(array: np.ndarray) -> bool | int | float:
    """A float comes with the fewest digits that tell it, so that 0.1 stays 0.1."""
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array.item()  # type: ignore[no-any-return]
    return float(str(array[()]))


def _whole_name(path: Any) -> str:
    return f"state/{slash_name(path)}" if path else "state"


def _ends_in(whole: str, name: str) -> bool:
    """NNX keeps each number under a last key of `value`, which may be left out."""
    return any(f"/{each}".endswith(f"/{name}") for each in (whole, whole.removesuffix("/value")))
