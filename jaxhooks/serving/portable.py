"""Traces a function for batches of any size, and lowers it for every platform."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import jax
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AbstractMesh

from jaxhooks import checks
from jaxhooks.devices.mesh import mesh_of
from jaxhooks.serving.export_files import plain
from jaxhooks.serving.shapes import FreeShapes
from jaxhooks.trees import PyTree, Skeleton, is_key, spec_of

PLATFORMS = ("cpu", "cuda", "tpu")


class Function:
    """`fn(state, batch, **constants)` as a function of flat lists of arrays.

    Attributes:
        name: what errors call it.
        used: for each traced leaf of `held`, which is (state, constants), whether it is needed.
    """

    def __init__(
        self, name: str, fn: Callable[..., Any], held: PyTree, batch: PyTree, shapes: FreeShapes
    ) -> None:
        checks.function(name, fn)
        self.name, self._fn = name, fn
        self._skeleton, self._leaves = Skeleton.split(held)
        self._structure = jax.tree.structure(batch)
        # A plain batch may order the leaves differently.
        places = jax.tree.unflatten(self._structure, range(len(jax.tree.leaves(batch))))
        self._order, self._plain_structure = jax.tree.flatten(plain(places))
        self._specs = shapes.specs_of(plain(batch))
        try:
            self._traced, self._outputs = self._trace(self._specs)
        except Exception as error:
            self._trace(
                list(map(spec_of, jax.tree.leaves(plain(batch))))
            )  # raises if size is not why
            raise ValueError(
                f"{name} works on the example batch, but not on a batch of any size: "
                f"{str(error).splitlines()[0]} Write x.shape[0] for len(x), and do not branch on a "
                "free size or assume one. If it has a bound, give constraints=['length <= 1024']."
            ) from error
        _check_plain_numbers(name, self._specs, self._outputs)
        self.used = self._pruned([False] * len(self._leaves))[1][: len(self._leaves)]

    def jaxpr(self, kept: Sequence[bool]) -> Any:
        """Of the `kept` leaves and the arrays of a plain batch."""
        return SimpleNamespace(jaxpr=self._pruned(kept)[0], consts=self._traced.consts)

    def exported(
        self, run: Callable[[list[Any], list[Any]], Sequence[Any]], weights: Sequence[Any]
    ) -> jax.export.Exported:
        """The program `(weights, plain batch) -> plain outputs`. `run` is its flat form."""

        def serve(weights: list[Any], batch: PyTree) -> Any:
            results = run(weights, jax.tree.leaves(batch))
            return jax.tree.unflatten(jax.tree.structure(self._outputs), results)

        return self.lowered(serve, weights)

    def lowered(
        self, serve: Callable[[list[Any], PyTree], Any], weights: Sequence[Any]
    ) -> jax.export.Exported:
        """The program of any function of the weights and a plain batch."""
        # Lowered under an Explicit mesh, a free dimension could never be fixed at the call.
        with jax.set_mesh(None):
            program = jax.export.export(jax.jit(serve), platforms=PLATFORMS)(
                list(weights), jax.tree.unflatten(self._plain_structure, self._specs)
            )
        if program.nr_devices > 1:
            raise ValueError(
                f"{self.name} is tied to a mesh of {program.nr_devices} devices, but an export "
                "runs on one. Give with_sharding_constraint a bare PartitionSpec, and shard_map no "
                "mesh."
            )
        return program

    def closed_over(self) -> list[Any]:
        """The arrays that would be compiled into the program."""
        return list({id(array): array for array in _constants_in(self._traced)}.values())

    def _trace(self, specs: list[jax.ShapeDtypeStruct]) -> tuple[Any, PyTree]:
        def flat_fn(leaves: list[Any], inputs: list[Any]) -> Any:
            by_position = dict(zip(self._order, inputs, strict=True))
            batch = jax.tree.unflatten(self._structure, map(by_position.get, range(len(inputs))))
            state, constants = self._skeleton.fill(leaves)
            return plain(self._fn(state, batch, **checks.taken_by(self._fn, constants)))

        with _on_one_device(self._leaves):
            trace = jax.make_jaxpr(flat_fn, return_shape=True)
            return trace(list(map(spec_of, self._leaves)), specs)

    def _pruned(self, kept: Sequence[bool]) -> tuple[Any, list[bool]]:
        traced, keep = self._traced, [*kept, *[True] * len(self._specs)]
        return dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=keep)


def _constants_in(closed: Any) -> Iterator[Any]:
    yield from getattr(closed, "consts", ())
    for eqn in getattr(closed, "jaxpr", closed).eqns:
        yield from (atom.val for atom in eqn.invars if isinstance(atom, Literal))
        for inner in jax.tree.leaves([*eqn.params.values()]):
            yield from _constants_in(inner) if hasattr(inner, "eqns") else ()


@contextlib.contextmanager
def _on_one_device(leaves: list[Any]) -> Iterator[None]:
    """Shrinks the mesh to one device but keeps its axes, which the model may name."""
    mesh = mesh_of(leaves) or jax.sharding.get_abstract_mesh()
    shrunk = AbstractMesh((1,) * len(mesh.axis_names), mesh.axis_names, mesh.axis_types)
    with jax.set_mesh(None), jax.sharding.use_abstract_mesh(shrunk):
        yield


def _check_plain_numbers(name: str, inputs: Any, outputs: Any) -> None:
    if not jax.tree.leaves(outputs):
        raise ValueError(f"{name} returns {outputs!r}, so there is nothing to export.")
    if any(map(is_key, jax.tree.leaves((inputs, outputs)))):
        raise TypeError(
            f"An export takes and returns plain numbers, but the batch or {name}'s result holds a "
            f"random key. Pass an integer, and call jax.random.key on it in {name}."
        )
