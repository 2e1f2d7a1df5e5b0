"""`restore`: a state, or part of one, from a workdir or from another library's files."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxhooks import checks
from jaxhooks.checkpointing import safetensors_files, safetensors_shards
from jaxhooks.checkpointing.adopting import stored_by_others
from jaxhooks.checkpointing.filling import (
    ArrayForm,
    Options,
    Rename,
    Request,
    Stored,
    Transform,
    filled,
)
from jaxhooks.checkpointing.foreign_folders import ForeignCheckpoint, foreign_checkpoint
from jaxhooks.checkpointing.loading import in_groups, leaf_name, load_checked
from jaxhooks.checkpointing.manifest import (
    Address,
    Manifest,
    addresses,
    fill,
    outline_of,
    record_in,
)
from jaxhooks.checkpointing.parts import fullest_places, rivals_among, spelled_like
from jaxhooks.checkpointing.reading import ELEMENTS_AT_ONCE, read_newest
from jaxhooks.checkpointing.thinned import is_thinned, read_member
from jaxhooks.devices.mesh import ambient_mesh
from jaxhooks.escaping import some_of
from jaxhooks.log import logger
from jaxhooks.narrowing import is_narrowed
from jaxhooks.population.members import checked_member, label, population_in
from jaxhooks.refs import RefPlaces, values_of
from jaxhooks.trees import PyTree, Skeleton, is_builder, is_key, spec_of
from jaxhooks.workdir.paths import PathLike, resolve_file


def restore(
    workdir: PathLike,
    like: PyTree = None,
    step: int | None = None,
    *,
    wait_secs: float | None = None,
    rename: Rename | None = None,
    transform: Transform | None = None,
    missing: str = "error",
    member: int | None = None,
) -> Any:
    """The state saved in `workdir` at `step`, or else the newest good one, checksums verified.

    A leaf's name is its path joined with slashes, such as `params/Dense_0/kernel`.

    Without `like`, weakly typed scalars come back as Python numbers, and of the static leaves only
    strings, bytes and bools: the others become None. A bare part, as in `like=params`, takes the
    match nearest the root. Two equally near are an error. So is another outside the optimizer's
    state, unless the nearest is called `params`, `model` or `weights`. Processes that restore one
    sharded state beside a running job must give the same `step`. A job's own `checkpoints/12` is
    refused: give its workdir and the step.

    In another program's checkpoint each item lies below its name, which for `v1.save` is `state`,
    and a manager's only, unnamed item has none. Only arrays and numbers are read, and without
    `like` containers come back as dicts. An NNX model, its `nnx.State` and its pure dict match, and
    a key's bits fit a typed key.

    Safetensors go straight to the shardings of `like`, and a file in a bucket is downloaded first.
    They have no checksums, and 8-bit floats cannot be read. Refused are two saves of one name in a
    folder, only some of the shards that `like` needs, and different tensors for two names that it
    ties, of which `rename` may then give None for one.

    Args:
        workdir: a job's, or a `.safetensors` file, or a folder of such shards with their index. Or
            a checkpoint of Orbax's, a file of `flax.serialization`, or a folder of steps of either.
        like: gives the result its classes, static leaves and shardings. It is a state, any part of
            one (such as `{"params": params}`), the same with `jax.ShapeDtypeStruct` leaves, or a
            function that builds one, which is only traced. Without it the result is nested dicts
            and lists.
        rename: a function from the name of a leaf of `like` to the stored name.
        transform: `transform(name, array)` is applied to each NumPy array that is read, as for a
            transpose or a cast. `name` is that in the result, and for a tied weight the one of its
            names that was found.
        missing: "keep" leaves what is not stored as `like` has it.
        member: of a population, gives only that member's state. `like` is then one member's. A
            thinned checkpoint has only the members whose best step it is.

    Raises FileNotFoundError if there is no such checkpoint within `wait_secs`.

    Examples:
        >>> def step(state, batch):
        ...     return {"count": state["count"] + 1}, {"loss": 0.0}
        >>> result = jh.train(step, {"count": 0}, None, steps=5, workdir="run")
        >>> int(jh.restore("run")["count"])
        5
    """
    options = Options(rename, transform, missing)
    step = None if step is None else checks.whole_number("step", step, minimum=0)
    if wait_secs not in (None, 0, math.inf):
        checks.seconds("wait_secs", wait_secs)
    if like is None and (rename or missing != "error"):
        raise ValueError("rename and missing speak of the leaves of `like`. Give that too.")
    form, refs = _trace(like) if is_builder(like) else (values_of(like), RefPlaces.of(like))
    asks_for_step = step is not None or bool(wait_secs) or member is not None
    if asks_for_step and str(workdir).endswith(safetensors_shards.SUFFIX):
        raise ValueError(
            f"{workdir} is no workdir, so step, wait_secs and member mean nothing there."
        )
    if not asks_for_step and (weights := safetensors_shards.weights_at(workdir)):
        takes_what_there_is = like is None or missing == "keep"
        with safetensors_files.opened(weights, whole=takes_what_there_is) as stored:
            if like is None:
                return _nested(stored, options)
            _check_form(form, None)
            leaves = filled(form, stored, options)
    elif found := foreign_checkpoint(resolve_file(workdir, "workdir"), step):
        _check_foreign_options(found, step, wait_secs, member)
        stored = stored_by_others(found.path)
        if like is None:
            return _nested(stored, options)
        _check_form(form, None)
        if rename is None:
            stored = spelled_like(stored, form)
        leaves = filled(form, stored, options, _locate(stored, form, options))
    elif like is None:
        load_all = functools.partial(_load_all, options, member)
        return read_newest(workdir, step, load_all, wait_secs, member)
    else:
        load = functools.partial(_load_like, form, options, member)
        leaves = read_newest(workdir, step, load, wait_secs, member)
    return refs.with_refs(_completed(form, leaves, like))


def stored_in(folder: epath.Path, manifest: Manifest, at_once: int | None = None) -> Stored:
    """A checkpoint's arrays. `at_once` limits how many elements are read together."""
    numbers = addresses(manifest.outline)

    def read(request: Request) -> Iterator[tuple[Address, jax.Array]]:
        wanted = {numbers[address]: address for address in request}
        for group in in_groups(manifest, wanted, at_once) if at_once else [[*wanted]]:
            leaves = load_checked(folder, manifest, {n: request[wanted[n]] for n in group})
            yield from ((wanted[number], leaves.pop(number)) for number in group)

    specs = {address: manifest.leaves[number] for address, number in numbers.items()}
    name = f"the checkpoint of step {manifest.step}"
    return Stored(name, "checkpoint", specs, read, holds_keys=True)


def _check_foreign_options(
    found: ForeignCheckpoint, step: int | None, wait_secs: float | None, member: int | None
) -> None:
    if wait_secs or member is not None:
        raise ValueError(
            f"{found.path} is not a checkpoint of jaxhooks, so wait_secs and member mean nothing "
            "there. Leave them out."
        )
    if not found.is_one_of_many and step not in (None, found.step):
        raise ValueError(
            f"step is {step}, but {found.path} is a single checkpoint. Leave step out, or give the "
            "folder that holds the steps."
        )


def _stored(options: Options, member: int | None, folder: epath.Path, manifest: Manifest) -> Stored:
    if member is None:
        return stored_in(folder, manifest, options.transform and ELEMENTS_AT_ONCE)
    if is_thinned(folder):
        return _stored_in_thinned(folder, manifest, int(member))
    whole = stored_in(folder, manifest, ELEMENTS_AT_ONCE)
    population = population_in(record_in(folder, manifest))
    row = checked_member(member, len(population or ()), whole.name)
    if population and row in population.failed_at:
        raise ValueError(
            f"There is no state of {label(row, population.configs[row])} in {whole.name}, as it "
            f"failed at step {population.failed_at[row]}. Give an earlier step, or another member."
        )

    def read(request: Request) -> Iterator[tuple[Address, Any]]:
        for address, leaf in whole.read(dict.fromkeys(request)):
            yield address, leaf[row] if is_key(leaf) else np.array(np.asarray(leaf)[row])

    specs = {at: replace(spec, shape=spec.shape[1:]) for at, spec in whole.specs.items()}
    return replace(whole, specs=specs, read=read)


def _stored_in_thinned(folder: epath.Path, manifest: Manifest, member: int) -> Stored:
    content = read_member(folder, manifest, member)
    arrays = []
    offset = 0
    for leaf in manifest.leaves:
        if leaf.key_impl:
            key = jax.ShapeDtypeStruct(leaf.shape, jax.random.key_dtype(leaf.key_impl))
            form = jax.eval_shape(jax.random.key_data, key)
        else:
            form = ArrayForm(leaf.shape, jnp.dtype(leaf.dtype))
        array = np.frombuffer(content, form.dtype, math.prod(form.shape), offset)
        arrays.append(array.reshape(form.shape))
        offset += array.nbytes
    numbers = addresses(manifest.outline)

    def read(request: Request) -> Iterator[tuple[Address, Any]]:
        for address in request:
            array = arrays[numbers[address]].copy()
            impl = manifest.leaves[numbers[address]].key_impl
            yield (
                address,
                jax.random.wrap_key_data(jax.device_put(array), impl=impl) if impl else array,
            )

    specs = {address: manifest.leaves[number] for address, number in numbers.items()}
    name = f"the checkpoint of step {manifest.step}"
    return Stored(name, "checkpoint", specs, read, holds_keys=True)


def _load_all(options: Options, member: int | None, folder: epath.Path, manifest: Manifest) -> Any:
    stored = _stored(options, member, folder, manifest)
    numbers = addresses(manifest.outline)
    leaves = {}
    for address, array in _all_of(stored, options):
        saved = stored.specs[address]
        leaves[numbers[address]] = array.item() if saved.weak_type and not array.shape else array
    return fill(manifest.outline, [leaves[number] for number in range(len(leaves))])


def _nested(stored: Stored, options: Options) -> Any:
    if stored.specs.keys() == {()}:
        return dict(_all_of(stored, options))[()]
    parents = {address[:depth] for address in stored.specs for depth in range(1, len(address))}
    is_tree = parents.isdisjoint(stored.specs)  # which it is not with both "a" and "a/b"
    tree: dict[str, Any] = {}
    for address, array in _all_of(stored, options):
        *path, last = address if is_tree else ["/".join(address)]
        functools.reduce(lambda node, key: node.setdefault(key, {}), path, tree)[last] = array
    return tree


def _all_of(stored: Stored, options: Options) -> Iterator[tuple[Address, jax.Array]]:
    for address, array in stored.read(dict.fromkeys(stored.specs)):
        array = options.transformed("/".join(address), array)
        if not isinstance(array, jax.Array):
            with jax.enable_x64(True) if is_narrowed(array.dtype) else contextlib.nullcontext():
                array = jax.block_until_ready(jax.device_put(array))
        yield address, array


def _load_like(
    like: PyTree, options: Options, member: int | None, folder: epath.Path, manifest: Manifest
) -> dict[int, Any]:
    _check_form(like, manifest)
    stored = _stored(options, member, folder, manifest)
    below = _locate(stored, like, options)
    try:
        return filled(like, stored, options, below)
    except ValueError as error:
        if member is None and (population := population_in(record_in(folder, manifest))):
            error.add_note(f"It holds {len(population)} members. For one of them, give member=.")
        raise


def _check_form(like: PyTree, manifest: Manifest | None) -> None:
    if manifest and type(like) is int and type(manifest.outline) is not int:
        raise TypeError(f"`like` must be a state, but is {like}. For that step, write step={like}.")
    if (manifest is None or manifest.leaves) and not Skeleton.split(like)[1]:
        raise ValueError(
            f"`like` is {like!r:.200}, which holds no array, so nothing would be restored. Give "
            "arrays or jax.ShapeDtypeStructs, or leave `like` out to get the whole state."
        )


def _completed(form: PyTree, leaves: dict[int, Any], like: PyTree) -> Any:
    """Fills `form` with `leaves`, and where one is lacking with what `like` has or builds."""
    skeleton, models = Skeleton.split(form)
    kept = {index: model for index, model in enumerate(models) if index not in leaves}
    empty = [index for index, model in kept.items() if isinstance(model, jax.ShapeDtypeStruct)]
    if empty and not is_builder(like):
        names = skeleton.names("like")
        raise ValueError(
            f"{some_of(names[index] for index in empty)} have shapes but no values to keep. Give "
            "`like` arrays there, or give the function that builds it."
        )
    if empty:  # the compiler leaves out the making of the others

        def build_empty() -> list[Any]:
            built = Skeleton.split(values_of(like()))[1]
            return [built[index] for index in empty]

        build = jax.jit(build_empty, out_shardings=[models[index].sharding for index in empty])
        kept |= zip(empty, build(), strict=True)
    return skeleton.fill(leaf for _, leaf in sorted((kept | leaves).items()))


def _locate(stored: Stored, like: PyTree, options: Options) -> Address:
    """The address of the part of `stored` that `like` stands for."""
    if options.rename:
        return ()
    wanted = addresses(outline_of(like))
    places, count = fullest_places(stored.specs, wanted)
    fits = [places[0], *rivals_among(places)]
    if count == len(wanted) or options.missing == "keep":  # else `filled` names what is not there
        if len(fits) > 1:
            raise ValueError(
                f"`like` fits several parts of the checkpoint: {', '.join(map(leaf_name, fits))}. "
                f"Wrap it in the names that lead to one, such as {{{fits[0][-1]!r}: ...}}."
            )
        if fits[0]:
            logger.info("Restoring %s from %s.", leaf_name(fits[0]), stored.name)
    return fits[0]


def _trace(build: Callable[[], Any]) -> tuple[PyTree, RefPlaces]:
    """What `build` would return, with shapes for arrays and refs, and where the refs are.

    Under an ambient mesh the shapes are sharded.
    """
    built: list[Any] = []

    def arrays() -> list[Any]:
        state = build()
        built.extend([*Skeleton.split(values_of(state)), RefPlaces.of(state)])
        return list(built[1])

    mesh = ambient_mesh()
    with jax.set_mesh(mesh):
        traced = jax.jit(arrays).trace()
        skeleton, leaves, refs = built
        shardings = traced.lower().compile().output_shardings if mesh else [None] * len(leaves)
    form = skeleton.fill(
        leaf if type(leaf) in (int, float) else spec_of(info, sharding)
        for leaf, info, sharding in zip(leaves, traced.out_info, shardings, strict=True)
    )
    return form, refs
