"""Fills a tree of the user's with stored arrays, by name, wherever they are stored."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from jaxhooks import checks
from jaxhooks.checkpointing.checksums import finish_checksums, start_checksums
from jaxhooks.checkpointing.loading import HOW_TO_WIDEN, leaf_name, misfit
from jaxhooks.checkpointing.manifest import Address, addresses, outline_of
from jaxhooks.devices.mesh import ambient_mesh
from jaxhooks.escaping import some_lines, some_of
from jaxhooks.log import logger
from jaxhooks.narrowing import is_narrowed, refuse_overflows
from jaxhooks.trees import (
    PyTree,
    Skeleton,
    describe,
    is_key,
    is_traced,
    leaf_names,
    spec_of,
    with_weak_type,
)

Rename = Callable[[str], str | None]
Transform = Callable[[str, np.ndarray], Any]
Request = Mapping[Address, Sharding | None]


class ArrayForm(NamedTuple):
    """The spec of an array that another library has stored. JAX may narrow its dtype."""

    shape: tuple[int, ...]
    dtype: Any


@dataclass(frozen=True)
class Stored:
    """The arrays of a checkpoint or of a file.

    Attributes:
        name, kind: in words, such as "the checkpoint of step 5" and "checkpoint".
        read: gives a few arrays at a time, on the host or already placed as it was asked.
        holds_keys: whether every random key is stored as one. If not, its bits will do.
    """

    name: str
    kind: str
    specs: Mapping[Address, Any]
    read: Callable[[Request], Iterator[tuple[Address, Any]]]
    holds_keys: bool


@dataclass(frozen=True)
class Options:
    """The options of `restore`."""

    rename: Rename | None = None
    transform: Transform | None = None
    missing: str = "error"

    def __post_init__(self) -> None:
        for name in ("rename", "transform"):
            if getattr(self, name) is not None:
                checks.function(name, getattr(self, name))
        checks.one_of("missing", self.missing, ("error", "keep"))

    def transformed(self, name: str, array: Any) -> Any:
        if self.transform is None or is_key(array):
            return array
        try:
            result = self.transform(name, np.asarray(array))
        except Exception as error:
            error.add_note(f"transform raised this for {name!r}.")
            raise
        if not is_traced(result):
            raise TypeError(
                f"transform gives {result!r:.60} for {name!r}. Have it return an array for each."
            )
        return np.asarray(result)


def renamed(rename: Rename | None, name: str) -> str | None:
    try:
        new = name if rename is None else rename(name)
    except Exception as error:
        error.add_note(f"rename raised this for {name!r}.")
        raise
    if not isinstance(new, str | None):
        raise TypeError(f"rename gives {new!r} for {name!r}, but must give a name, or None.")
    return new


def filled(like: PyTree, stored: Stored, options: Options, below: Address = ()) -> dict[int, Any]:
    """The arrays for the traced leaves of `like`, by position, but for those that are kept.

    `like` stands for what is stored at the address `below`.
    """
    models = Skeleton.split(like)[1]
    own = {index: address for address, index in addresses(outline_of(like)).items()}
    sources = sources_of(like, stored, options.rename, below)
    names = {index: next(iter(places)) for index, places in sources.items()}
    found = {index: sources[index][name] for index, name in names.items()}
    lacking = [index for index in own if index not in found]

    def problem(index: int, there: Any) -> str | None:
        name = leaf_name(below + own[index])
        if options.rename:
            name += f" (as {renamed(options.rename, name)!r})"
        model = models[index]
        is_stored_as_key = there is not None and str(there.dtype).startswith("key<")
        if is_key(model) and not stored.holds_keys and not is_stored_as_key:
            model = jax.eval_shape(jax.random.key_data, model)
        return misfit(name, there, model, stored.kind)

    problems = {i: problem(i, None) for i in lacking if options.missing == "error" or not found}
    if options.transform is None:  # else only the arrays tell
        problems |= {index: problem(index, stored.specs[at]) for index, at in found.items()}
    _refuse(problems, stored, found)
    fix = "Untie them, or have rename= give None for the one to leave out."
    require_equal_ties(sources.values(), stored, options, fix)

    takers = defaultdict(list)
    leaves = {}
    for index, address in found.items():
        takers[address].append(index)
    is_direct = options.transform is None
    request = {at: _sharding_of(models[i]) if is_direct else None for at, (i, *_) in takers.items()}
    for address, array in stored.read(request):
        for index in takers[address]:
            # `transform` may work in place, and others are still to get the array.
            is_shared = not is_direct and index != takers[address][-1]
            new = options.transformed(names[index], array.copy() if is_shared else array)
            problems[index] = None if is_direct else problem(index, new)
            if not problems[index]:
                leaves[index] = placed(leaf_name(address), new, models[index])
    _refuse(problems, stored, found)
    if lacking:
        kept = some_of(leaf_name(own[index]) for index in lacking)
        logger.info("These are not in %s, and keep their values: %s.", stored.name, kept)
    return leaves


def sources_of(
    like: PyTree, stored: Stored, rename: Rename | None = None, below: Address = ()
) -> dict[int, dict[str, Address]]:
    """Finds where each traced leaf of `like` is stored, if it is, under each of its names.

    Only a tied leaf has several names.
    """
    by_name = {"/".join(address): address for address in stored.specs}
    aliases = defaultdict(list)
    for name, first in leaf_names(like).items():
        aliases[first].append(name)
    sources = {}
    for address, index in addresses(outline_of(like)).items():
        own = "/".join(address)
        places = {}
        for name in aliases[own]:
            there = renamed(rename, "/".join([*below, name]))
            if there in by_name:
                places[name] = by_name[there]
        if rename is None and below + address in stored.specs:
            places[own] = below + address  # by name, "a/b" could also be "b" within "a"
        if places:
            sources[index] = places
    return sources


def require_equal_ties(
    sources: Iterable[Mapping[str, Address]], stored: Stored, options: Options, fix: str
) -> None:
    """Raises if the names of a tied leaf lead to different arrays. `fix` is the way out.

    They are equal if they are so as they are stored, or after `transform`.
    """
    for places in sources:
        (first, kept), *others = places.items()
        for name, address in others:
            if address == kept:
                continue
            arrays = dict(stored.read(dict.fromkeys([kept, address])))
            if _have_the_same_bits(arrays[kept], arrays[address]):
                continue
            transformed = options.transformed(first, arrays[kept])
            if _have_the_same_bits(transformed, options.transformed(name, arrays[address])):
                continue
            raise ValueError(
                f"The state ties {first!r} to {name!r}, but {stored.name} has different values in "
                f"{leaf_name(kept)!r} and {leaf_name(address)!r}. {fix}"
            )


def _have_the_same_bits(array: Any, other: Any) -> bool:
    if describe(array) != describe(other):
        return False
    first, second = finish_checksums(start_checksums([jnp.asarray(array), jnp.asarray(other)]))
    return first == second


def _refuse(
    problems: Mapping[int, str | None], stored: Stored, found: Mapping[int, Address]
) -> None:
    wrong = {index: line for index, line in sorted(problems.items()) if line}
    if not wrong:
        return
    fix = "Give `like` the saved names, shapes and dtypes; without `like` you get them all."
    if wrong.keys() - found.keys():
        fix += " rename= maps a name to the stored one, and missing='keep' passes over new leaves."
        used = set(found.values())
        others = [leaf_name(address) for address in stored.specs if address not in used]
        if others and not stored.holds_keys:
            fix += f" The {stored.kind} also has {some_of(others)}."
    misfits = [stored.specs[found[index]] for index in wrong if index in found]
    if misfits:
        fix += " transform= can transpose or cast an array."
        if stored.holds_keys and any(is_narrowed(spec.dtype) for spec in misfits):
            fix += HOW_TO_WIDEN
    raise ValueError(
        f"The state does not match {stored.name}:\n{some_lines([*wrong.values()])}\n{fix}"
    )


def placed(name: str, array: Any, model: Any) -> Any:
    """An array that was read, in the form and on the devices of the leaf `model`."""
    if type(model) in (int, float):
        return array.item()
    sharding = _sharding_of(model)
    if not isinstance(array, jax.Array):
        refuse_overflows(name, array)
        host = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        if sharding is None:
            array = jax.device_put(host)
        else:
            array = jax.make_array_from_callback(host.shape, sharding, host.__getitem__)
        array.block_until_ready()  # so that the host's copy goes before the next is read
    elif sharding is not None and not array.sharding.is_equivalent_to(sharding, array.ndim):
        array = jax.device_put(array, sharding)  # it was read for another leaf
    if is_key(model) and not is_key(array):
        array = jax.random.wrap_key_data(array, dtype=model.dtype)
    return with_weak_type(array, spec_of(model).weak_type)


def _sharding_of(leaf: Any) -> Sharding | None:
    if isinstance(leaf, jax.Array) and not leaf.committed:
        return None
    sharding: Sharding | None = getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        mesh = ambient_mesh()  # `eval_shape` gives shardings on a mesh without devices
        return None if mesh is None else NamedSharding(mesh, sharding.spec)
    return sharding
