"""The settings that an optimizer keeps in the state, as `optax.inject_hyperparams` does.

A job records the values that its program starts them with. Whenever it loads a state that was
recorded with another initial value, the hyperparameter takes the program's. One whose initial value
is the same keeps what the job has made of it.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxhooks import exact_json
from jaxhooks.checkpointing.loading import leaf_name
from jaxhooks.checkpointing.manifest import addresses, outline_of
from jaxhooks.checkpointing.optax_states import OptaxStates
from jaxhooks.devices.transfers import fetched, to_devices
from jaxhooks.exact_json import Json
from jaxhooks.jaxprs.fingerprints import is_number
from jaxhooks.notices import notice
from jaxhooks.population.parentage import Parentage
from jaxhooks.programs.digests import on_its_way_to_host
from jaxhooks.programs.state import InitialState
from jaxhooks.programs.tracing import StepSignature
from jaxhooks.trees import Leaves, spec_of

_ROUNDING = 4e-7  # another device may compute the same value a few bits differently

Values = dict[str, np.ndarray]  # by the name of a leaf


class ChangedValue(NamedTuple):
    """A hyperparameter whose initial value is not the recorded one."""

    name: str
    old: np.ndarray
    new: np.ndarray


class Hyperparameters:
    """Every process makes the same calls. A `record` is that of the leaves given with it.

    Attributes:
        changed: what this start has found.
        fixed, scheduled: the indices of the leaves that hold one, and of those that schedules set.
    """

    def __init__(self, signature: StepSignature) -> None:
        """`signature` has the state as a checkpoint does."""
        like = signature.skeleton.fill(signature.specs)
        places = addresses(outline_of(like))
        specs = {address: signature.specs[index] for address, index in places.items()}
        optimizers = OptaxStates.of(like, specs)
        found = optimizers.hyperparameters
        names = signature.leaf_names if found or optimizers.scheduled else []
        self._indices = {leaf_name(address): places[address] for address in found}
        self.changed: list[ChangedValue] = []
        self.fixed = {places[address] for address in found}
        self.scheduled = {places[address] for address in optimizers.scheduled}
        self._counts = {leaf_name(address): places[count] for address, count in found.items()}
        self._specs, self._leaf_names = signature.specs, names
        self._names_of_all = {names[places[at]] for at in (*found, *optimizers.scheduled)}
        self._initial: Values = {}
        self._handed_back: Values = {}  # the last that came in a state that a job had trained

    def start_afresh(self, leaves: Callable[[], Leaves]) -> None:
        if self._indices:
            self._initial = self._on_host(self._indices, leaves())

    def take_over(
        self,
        initial: InitialState,
        leaves: Leaves,
        record: Mapping[str, Json],
        *,
        takes_steps: bool,
    ) -> Leaves:
        """`leaves`, with the hyperparameters of `initial`.

        A start that takes no step leaves them as they are, and only notes what has `changed`.
        """
        recorded, handed_back = self._recorded_in(record)
        self._initial, self._handed_back = dict(recorded), handed_back
        wanted = {*self._indices.values(), *self._counts.values()}
        if not (wanted and initial.has_values(wanted)):
            return leaves
        built = initial.build_only(wanted)
        given, counts = self._on_host(self._indices, built), self._on_host(self._counts, built)
        for name, value in self._on_host(self._indices, leaves).items():
            old, new = recorded.get(name), given[name]
            if counts[name].any():  # not a program's state, but one that a job has returned
                is_edited = _differs(new, value) and _differs(new, handed_back.get(name))
                self._handed_back[name] = new
                if not is_edited:
                    continue
            if old is not None and _differs(new, old):
                self.changed.append(ChangedValue(self._long_name(name), old.astype(new.dtype), new))
            elif old is None and _differs(new, value) and takes_steps:
                _warn_of_unknown_origin(name, new, value)
            if takes_steps:
                self._initial[name] = new
        return self.applied_to(leaves, record)

    def applied_to(self, leaves: Leaves, record: Mapping[str, Json]) -> Leaves:
        """`leaves`, with each hyperparameter whose initial value is not the recorded one."""
        recorded, leaves = self._recorded_in(record)[0], list(leaves)
        for name, index in self._indices.items():
            new = self._initial.get(name)
            if new is not None and name in recorded and _differs(new, recorded[name]):
                (value,) = self._on_host({name: index}, leaves).values()
                value = np.where(_where_differing(new, recorded[name]), new, value)
                spec = spec_of(leaves[index], leaves[index].sharding)
                leaves[index] = to_devices(value, spec)
        return leaves

    def has(self, name: str) -> bool:
        """Whether that leaf, or that part of the state, is one that follows the program."""
        is_changed = any(each.name.startswith(name) for each in self.changed)
        return is_changed or name in self._names_of_all

    def get_state(self) -> Json:
        """Part of the checkpoint format."""
        return _encoded(self._initial, self._handed_back)

    def _recorded_in(self, record: Mapping[str, Json]) -> tuple[Values, Values]:
        """The initial values, and those handed back."""
        if record["hyperparameters"] is not None:
            return _decoded(record["hyperparameters"])
        # An older record has those that were plain numbers in its description of the job.
        numbers = ((record["job"] or {}).get("initial") or {}).get("settings", {})
        texts = {name: numbers.get(self._long_name(name), "#") for name in self._indices}
        return {name: np.array(float(x)) for name, x in texts.items() if is_number(x)}, {}

    def _long_name(self, name: str) -> str:
        return self._leaf_names[self._indices[name]]

    def _on_host(self, indices: Mapping[str, int], leaves: Any) -> Values:
        with jax.set_mesh(None), jax.transfer_guard("allow"):
            moving = {
                name: on_its_way_to_host(fetched([leaves[index]])[0], self._specs[index])
                for name, index in indices.items()
            }
            return {name: np.array(leaf) for name, leaf in moving.items()}


def _encoded(initial: Values, handed_back: Values) -> Json:
    return exact_json.encode({"initial": initial, "handed_back": handed_back})


def for_members(saved: Json, parentage: Parentage) -> Json:
    """What a parent has recorded, for the members of its fork."""
    parts = [{name: parentage.rows_of(x) for name, x in part.items()} for part in _decoded(saved)]
    return saved and _encoded(*parts)


def _warn_of_unknown_origin(name: str, new: np.ndarray, saved: np.ndarray) -> None:
    notice(
        "unknown-hyperparameter",
        f"{name!r} starts as {new}, and is {saved} in the checkpoint, which does not record what "
        "it started as. Training may have changed it, so the checkpoint's value is used. For the "
        f"new one, fork the job with reset={name!r}.",
    )


def _decoded(saved: Json) -> tuple[Values, Values]:
    parts = exact_json.decode(saved or _encoded({}, {}))
    return parts["initial"], parts["handed_back"]


def _differs(new: np.ndarray, old: np.ndarray | None) -> bool:
    return old is None or bool(_where_differing(new, old).any())


def _where_differing(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    if np.shape(new) != np.shape(old):
        return np.ones(np.shape(new), bool)
    if new.dtype.kind in "biu":
        return np.asarray(new != old)
    old = np.asarray(old, new.dtype).astype(np.float64)
    return np.asarray(~np.isclose(new.astype(np.float64), old, _ROUNDING, 0, equal_nan=True))
