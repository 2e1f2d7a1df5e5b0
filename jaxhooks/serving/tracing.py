"""Turns a function of a state and a batch into a portable program of the weights that it uses."""

import contextlib
from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AbstractMesh

from jaxhooks.data.rows import count_rows
from jaxhooks.devices.mesh import mesh_of
from jaxhooks.serving.plain import plain
from jaxhooks.trees import Skeleton, as_numbers, is_key, slash_name, spec_of

PLATFORMS = ("cpu", "cuda", "tpu")


def portable_program(
    fn: Callable[[Any, Any], Any], state: Any, batch: Any
) -> tuple[jax.export.Exported, list[tuple[str, Any]]]:
    """The program `(weights, plain batch) -> plain outputs`, and its weights with their names."""
    count_rows(batch)
    skeleton, leaves = Skeleton.split(state)
    inputs, structure = jax.tree.flatten(batch)
    # A plain batch may order the leaves differently.
    order, plain_structure = jax.tree.flatten(
        plain(jax.tree.unflatten(structure, range(len(inputs))))
    )

    def flat_fn(leaves: list[Any], inputs: list[Any]) -> Any:
        by_position = dict(zip(order, inputs, strict=True))
        batch = jax.tree.unflatten(structure, [by_position[i] for i in range(len(order))])
        return plain(fn(skeleton.fill(leaves), batch))

    state_specs = [spec_of(leaf) for leaf in leaves]
    batch_specs = [spec_of(inputs[i]) for i in order]
    (rows,) = jax.export.symbolic_shape("batch")
    free_specs = [
        jax.ShapeDtypeStruct((rows, *spec.shape[1:]) if spec.ndim else (), spec.dtype)
        for spec in batch_specs
    ]
    with _on_one_device(leaves):
        try:
            traced, outputs = jax.make_jaxpr(flat_fn, return_shape=True)(state_specs, free_specs)
        except Exception as error:
            jax.eval_shape(flat_fn, state_specs, batch_specs)  # raises if the size is not why
            raise ValueError(
                "fn works on the example batch, but not on a batch of any size: "
                f"{str(error).splitlines()[0]} Write x.shape[0] for len(x), and do not branch on "
                "the number of rows or assume one."
            ) from error
    _check_plain_numbers(free_specs, outputs)
    keep = [False] * len(leaves) + [True] * len(inputs)
    pruned, used = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=keep)
    kept = list(compress(leaves, used))

    def serve(weights: list[Any], batch: Any) -> Any:
        arguments = [*map(_from_numbers, weights, kept), *jax.tree.leaves(batch)]
        results = jax.core.eval_jaxpr(pruned, traced.consts, *arguments)
        return jax.tree.unflatten(jax.tree.structure(outputs), results)

    # Lowered under an Explicit mesh, a free dimension could never be fixed at the call.
    with jax.set_mesh(None):
        weight_specs = [jax.eval_shape(as_numbers, spec) for spec in compress(state_specs, used)]
        program = jax.export.export(jax.jit(serve), platforms=PLATFORMS)(
            weight_specs, jax.tree.unflatten(plain_structure, free_specs)
        )
    if program.nr_devices > 1:
        raise ValueError(
            f"fn is tied to a mesh of {program.nr_devices} devices, but an export runs on one. "
            "Give with_sharding_constraint a bare PartitionSpec, and shard_map no mesh."
        )
    names = map(slash_name, compress(skeleton.traced_paths, used))
    return program, list(zip(names, map(as_numbers, kept), strict=True))


@contextlib.contextmanager
def _on_one_device(leaves: list[Any]) -> Iterator[None]:
    """Shrinks the mesh to one device but keeps its axes, which the model may name."""
    mesh = mesh_of(leaves) or jax.sharding.get_abstract_mesh()
    shrunk = AbstractMesh((1,) * len(mesh.axis_names), mesh.axis_names, mesh.axis_types)
    with jax.set_mesh(None), jax.sharding.use_abstract_mesh(shrunk):
        yield


def _check_plain_numbers(inputs: Any, outputs: Any) -> None:
    if not jax.tree.leaves(outputs):
        raise ValueError(f"fn returns {outputs!r}, so there is nothing to export.")
    if any(map(is_key, jax.tree.leaves((inputs, outputs)))):
        raise TypeError(
            "An export takes and returns plain numbers, but the batch or fn's result holds a "
            "random key. Pass an integer, and call jax.random.key on it in fn."
        )


def _from_numbers(numbers: Any, like: Any) -> Any:
    if is_key(like):
        return jax.random.wrap_key_data(numbers, impl=jax.random.key_impl(like))
    return numbers
