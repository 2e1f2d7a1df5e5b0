"""Traces a function for batches of any size, and lowers it for some platforms."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import jax
from jax.export import Exported
from jax.sharding import AbstractMesh, Mesh
from jax.tree_util import keystr

from jaxhooks import checks
from jaxhooks.devices.mesh import ambient_mesh, mesh_of
from jaxhooks.jaxprs.kernels import interpreted, with_kernels
from jaxhooks.jaxprs.rewriting import without_read_only_refs
from jaxhooks.jaxprs.structure import constants_in, pruned, used_inputs
from jaxhooks.narrowing import narrowed, overflows_in, refuse_those_read
from jaxhooks.serving.export_files import plain
from jaxhooks.serving.platforms import LoweringError, lowered_for
from jaxhooks.serving.shapes import FreeShapes, fixed_shapes
from jaxhooks.trees import PyTree, Skeleton, TreeDef, describe, is_key, spec_of

FlatFunction = Callable[[list[Any], list[Any]], Any]  # of the weights and a batch's arrays


class Function:
    """The user's `fn(state, batch, **constants)`, as a function of flat lists of arrays.

    Attributes:
        name: what errors call it.
        used: for each traced leaf of `held`, which is (state, constants), whether it is needed.
        unread: the positions of the leaves of a plain batch that it ignores.
    """

    def __init__(
        self, name: str, fn: Callable[..., Any], held: PyTree, batch: PyTree, shapes: FreeShapes
    ) -> None:
        checks.function(name, fn)
        self.name = name
        self._fn = fn
        self._skeleton, leaves = Skeleton.split(held)
        self._leaves = list(map(narrowed, leaves))
        self._mesh = mesh_of(self._leaves) or ambient_mesh() or jax.sharding.get_abstract_mesh()
        overflows = overflows_in(jax.tree.leaves_with_path(plain(batch)), "example_batch")
        batch = jax.tree.map(narrowed, batch)
        self._structure = jax.tree.structure(batch)
        # A plain batch may order the leaves differently.
        places = jax.tree.unflatten(self._structure, range(len(jax.tree.leaves(batch))))
        self._order, self._plain_structure = jax.tree.flatten(plain(places))
        self._specs = shapes.specs_of(plain(batch))
        self._example = jax.tree.map(spec_of, plain(batch))
        try:
            self._traced, self._outputs = self._trace(self._specs)
        except Exception as error:
            self._trace(jax.tree.leaves(self._example))  # raises if size is not why
            raise ValueError(
                f"{name} works on the example batch, but not on a batch of any size: "
                f"{str(error).splitlines()[0].rstrip('.')}. It was traced on {self._free_batch()}; "
                "shapes sets those sizes, and arrays that share one need the same name for it. "
                "Write x.shape[0] for len(x), and do not branch on a free size or assume one. If "
                "one has a bound, such as a table's rows, give constraints=['NAME <= BOUND']. "
                f"For a kernel that needs fixed sizes, {self._how_to_fix_sizes()}"
            ) from error
        _check_plain_numbers(name, self._specs, self._outputs)
        self.used = self._pruned([False] * len(self._leaves))[1][: len(self._leaves)]
        with jax.set_mesh(None):
            is_read = used_inputs(self._traced)[len(self._leaves) :]
        refuse_those_read(overflows, is_read)
        self.unread = [index for index, read in enumerate(is_read) if not read]

    def jaxpr(self, kept: Sequence[bool]) -> Any:
        """The function's jaxpr, whose inputs are the `kept` leaves and a plain batch's arrays."""
        return SimpleNamespace(jaxpr=self._pruned(kept)[0], consts=self._traced.consts)

    def jaxpr_for(self, inputs: Sequence[Any], kept: Sequence[bool]) -> Any:
        """As `jaxpr`, but traced again at the fixed sizes of `inputs`, as `jax.jit` would."""
        traced, outputs = self._trace(list(map(spec_of, inputs)))
        jaxpr, remaining = pruned(traced, [*kept, *[True] * len(inputs)])
        structure: TreeDef = jax.tree.structure(outputs)
        if structure != jax.tree.structure(self._outputs) or remaining[: len(kept)] != list(kept):
            raise ValueError(
                f"On a batch of {', '.join(map(describe, inputs))}, {self.name} reads other "
                "weights or returns other arrays than on one of any size. Do not branch on a free "
                "size, as `if x.shape[0] == 1` does."
            )
        return SimpleNamespace(jaxpr=jaxpr, consts=traced.consts)

    def exported(
        self, run: FlatFunction, weights: Sequence[Any], platforms: Sequence[str]
    ) -> list[Exported]:
        """The program `(weights, plain batch) -> plain outputs`. `run` is its flat form.

        It is one for all platforms where JAX can make that, and otherwise one for each.
        """
        # Lowered under an Explicit mesh, a free dimension could never be fixed at the call.
        with jax.set_mesh(None):
            serve = _of_a_batch(self.with_outputs(run))
            jitted = jax.jit(serve)
            arguments = self._arguments(weights)
            jitted.trace(*arguments)  # an error here is no platform's
            try:
                programs = [jax.export.export(jitted, platforms=platforms)(*arguments)]
            except Exception:
                programs = []
            programs = programs or self._one_for_each(platforms, serve, arguments)
        if programs[0].nr_devices > 1:
            raise ValueError(
                f"{self.name} is tied to a mesh of {programs[0].nr_devices} devices, but an export "
                "runs on one. Give with_sharding_constraint a bare PartitionSpec, and shard_map no "
                "mesh."
            )
        return programs

    def with_outputs(self, run: FlatFunction) -> FlatFunction:
        """Wraps `run`, so that its results have the form of the function's plain outputs."""
        structure = jax.tree.structure(self._outputs)
        return lambda weights, inputs: jax.tree.unflatten(structure, run(weights, inputs))

    def stand_in(self, run: FlatFunction, weights: Sequence[Any], platform: str) -> Exported:
        """A program to measure with, on a platform that the export may not be for.

        Where its Pallas kernels cannot be lowered, they are interpreted. Raises LoweringError.
        """
        with jax.set_mesh(None):
            arguments = self._arguments(weights)
            with contextlib.suppress(LoweringError):
                return lowered_for(platform, _of_a_batch(run), arguments)
            return lowered_for(platform, with_kernels(interpreted, _of_a_batch(run)), arguments)

    def _arguments(self, weights: Sequence[Any]) -> tuple[list[Any], PyTree]:
        return list(weights), jax.tree.unflatten(self._plain_structure, self._specs)

    def _one_for_each(
        self, platforms: Sequence[str], serve: Callable[..., Any], arguments: Sequence[Any]
    ) -> list[Exported]:
        programs = []
        failures = {}
        for platform in platforms:
            try:
                programs.append(lowered_for(platform, serve, arguments))
            except LoweringError as error:
                failures[platform] = error
        if not failures:
            return programs
        lines = [f"{self.name} cannot be lowered:"]
        lines += [f"  for {platform}, because of {error}" for platform, error in failures.items()]
        lines += self._ways_out([name for name in platforms if name not in failures], [*failures])
        raise ValueError("\n".join(lines)) from next(iter(failures.values()))

    def _ways_out(self, working: list[str], failing: list[str]) -> list[str]:
        ways = []
        if working:
            ways.append(f"To export it for the others, write platforms={working}.")
        fixed = [platform for platform in failing if self._lowers_at_fixed_sizes(platform)]
        if fixed:
            ways.append(
                f"At fixed sizes it lowers for {' and '.join(fixed)}. Write "
                f"platforms={sorted(working + fixed)}, and {self._how_to_fix_sizes()}"
            )
        if fixed != failing:
            ways.append(
                "To give a platform other code in its place, use jax.lax.platform_dependent."
            )
        return ways

    def _lowers_at_fixed_sizes(self, platform: str) -> bool:
        try:
            inputs = jax.tree.leaves(self._example)
            traced, _ = self._trace(inputs)
            run = functools.partial(jax.core.eval_jaxpr, traced.jaxpr, traced.consts)
            lowered_for(platform, run, [*map(spec_of, self._leaves), *inputs])
        except Exception:
            return False
        return True

    def _free_batch(self) -> str:
        paths = [path for path, _ in jax.tree.leaves_with_path(self._example)]
        arrays = zip(paths, self._specs, strict=True)
        return ", ".join(f"batch{keystr(path)} as {describe(spec)}" for path, spec in arrays)

    def _how_to_fix_sizes(self) -> str:
        return (
            f"give shapes={fixed_shapes(self._example)!r}, or call it on one row at a time with "
            "jax.lax.map."
        )

    def closed_over(self) -> list[Any]:
        """The arrays that would be compiled into the program."""
        return list({id(array): array for array in constants_in(self._traced)}.values())

    def _trace(self, specs: list[jax.ShapeDtypeStruct]) -> tuple[Any, PyTree]:
        def flat_fn(leaves: list[Any], inputs: list[Any]) -> Any:
            by_position = dict(zip(self._order, inputs, strict=True))
            batch = jax.tree.unflatten(self._structure, map(by_position.get, range(len(inputs))))
            state, constants = self._skeleton.fill(leaves)
            return plain(self._fn(state, batch, **checks.taken_by(self._fn, constants)))

        with _on_one_device(self._mesh):
            trace = jax.make_jaxpr(flat_fn, return_shape=True)
            traced, outputs = trace(list(map(spec_of, self._leaves)), specs)
            return without_read_only_refs(traced), outputs  # a ref would hide a weight

    def _pruned(self, kept: Sequence[bool]) -> tuple[Any, list[bool]]:
        with jax.set_mesh(None):  # or a shard_map on one device would clash with the user's mesh
            return pruned(self._traced, [*kept, *[True] * len(self._specs)])


def _of_a_batch(run: FlatFunction) -> Callable[[list[Any], PyTree], Any]:
    def serve(weights: list[Any], batch: PyTree) -> Any:
        return run(weights, jax.tree.leaves(batch))

    return serve


@contextlib.contextmanager
def _on_one_device(mesh: Mesh | AbstractMesh) -> Iterator[None]:
    """Shrinks the mesh to one device but keeps its axes, which the model may name."""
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
