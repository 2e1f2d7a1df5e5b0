"""An export's programs, and the one list of weights that all of them take."""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.export import Exported

from jaxhooks import checks
from jaxhooks.escaping import some_of
from jaxhooks.jaxprs.structure import Place
from jaxhooks.log import logger
from jaxhooks.narrowing import refuse_overflows
from jaxhooks.notices import notice
from jaxhooks.serving.calibration import movement
from jaxhooks.serving.cpu_form import CpuForm
from jaxhooks.serving.export_files import ONLY_SIGNATURE, plain
from jaxhooks.serving.loading import Signature
from jaxhooks.serving.platforms import LoweringError, local_platform, lowered_for, unstable_calls
from jaxhooks.serving.portable import FlatFunction, Function
from jaxhooks.serving.shapes import FreeShapes
from jaxhooks.trees import PyTree, Skeleton, as_numbers, describe, is_key, slash_name, spec_of

_LARGE_BYTES = 1 << 20  # of all the arrays that a function closes over


class ExportBuilder:
    """Builds an export's programs and weights. All processes must, as that gathers the weights.

    Attributes:
        programs: by the name of each signature, one for all platforms or one for each.
        weights, names: what they take, on the host, and what those are called.
        unread: by signature, the positions of the batch's leaves that it ignores.
        cpu_form: what a CPU runs instead, if the export is in int8.
        labels: by signature, what errors call its function.
        examples: by signature, the arrays of its example batch, in the order of its program.
        constraints: what the programs assume of free sizes.
    """

    def __init__(
        self,
        functions: Mapping[str, Callable[..., Any]],
        state: PyTree,
        constants: dict[str, PyTree],
        batches: Mapping[str, PyTree],
        shapes: FreeShapes,
        platforms: Sequence[str],
    ) -> None:
        self._platforms = platforms
        labels = {name: "fn" if name == ONLY_SIGNATURE else f"fn[{name!r}]" for name in functions}
        self.labels = labels
        self.examples = {name: jax.tree.leaves(plain(batch)) for name, batch in batches.items()}
        for name, fn in functions.items():
            checks.function(labels[name], fn)
        _require_takers(constants, functions)
        self._functions = {
            name: Function(labels[name], fn, (state, constants), batches[name], shapes)
            for name, fn in functions.items()
        }
        self.unread = {name: function.unread for name, function in self._functions.items()}
        self._kept = list(map(any, zip(*(f.used for f in self._functions.values()), strict=True)))
        skeleton, leaves = Skeleton.split((state, constants))
        self.names = list(map(_name_of, compress(skeleton.traced_paths, self._kept)))
        self._leaves = list(compress(leaves, self._kept))
        for name, leaf in zip(self.names, self._leaves, strict=True):
            refuse_overflows(f"The state's {name!r}" if name else "state", leaf)
        with jax.set_mesh(None):
            self._specs = [jax.eval_shape(as_numbers, spec_of(leaf)) for leaf in self._leaves]
        self.weights = list(map(_on_host, self._leaves, self._specs))
        self._jaxprs = {name: each.jaxpr(self._kept) for name, each in self._functions.items()}
        self.programs = {
            name: each.exported(functools.partial(self._in_floats, name), self._specs, platforms)
            for name, each in self._functions.items()
        }
        self.cpu_form: CpuForm | None = None
        self._in_int8: dict[str, FlatFunction] = {}
        self.constraints = shapes.constraints
        if jax.process_index() == 0:
            for name, function in self._functions.items():
                _tell_of_closure(function)
                _tell_of_unstable_calls(function, self.programs[name])

    def quantise(self, calibration: Mapping[str, Sequence[PyTree]] | None) -> None:
        from jaxhooks.serving.quantising import Int8Weights  # which needs the extra

        promotion = jax.numpy_dtype_promotion("standard")  # which Qwix relies on
        with jax.set_mesh(None), jax.transfer_guard("allow"), promotion:
            int8 = Int8Weights(self.weights, self.names, self._jaxprs.values())
            _tell_of_rounding(self.names, self.weights, int8)
            specs = [*self._specs, *map(spec_of, int8.stored[len(self._specs) :])]
            for number in int8.rounded:
                specs[number] = spec_of(int8.stored[number])
            ranges = {name: self._ranges(name, each) for name, each in (calibration or {}).items()}
            if "cpu" in self._platforms:
                self.cpu_form = self._cpu_form(int8, specs, ranges)
            for name in self._functions:
                batches = calibration and calibration[name]
                self._quantise(name, int8, specs, ranges.get(name), batches)
        self.names += [f"{self.names[number]}#scale" for number in int8.rounded]
        self.weights = int8.stored

    def run_in_jax(self, name: str, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """The arrays that a signature should give for a batch's, on the CPU if JAX may use it.

        They come from the user's function, traced at those sizes, or else from its form in int8.
        """
        with (
            jax.default_device(_cpu_if_any()),
            jax.set_mesh(None),
            jax.transfer_guard("allow"),
            jax.debug_nans(False),
        ):
            function = self._functions[name]
            specs = list(map(spec_of, self.weights))
            with jax.numpy_dtype_promotion("standard"):  # which Qwix relies on
                if name in self._in_int8:
                    program = function.stand_in(self._in_int8[name], specs, local_platform())
                else:
                    run = functools.partial(self._evaluate, function.jaxpr_for(inputs, self._kept))
                    arguments = [specs, list(map(spec_of, inputs))]
                    program = lowered_for(local_platform(), run, arguments)
            given, _ = jax.tree.unflatten(program.in_tree, [*self.weights, *inputs])
            return list(map(np.asarray, jax.jit(program.call)(*given)))

    def _cpu_form(self, int8: Any, specs: list[Any], ranges: Mapping[str, list[float]]) -> CpuForm:
        """Call it while `programs` are those in floats, which will do if there are no `ranges`."""
        if not ranges:
            in_floats = {
                name: next(program for program in each if "cpu" in program.platforms)
                for name, each in self.programs.items()
            }
            scales = range(len(self._specs), len(specs))
            return CpuForm(in_floats, expanded=dict(zip(int8.rounded, scales, strict=True)))

        def run(name: str, weights: list[Any], inputs: list[Any]) -> Any:
            weights = self._with_keys(weights)
            return int8.run_on_cpu(self._jaxprs[name], ranges[name], weights, inputs)

        specs = list(specs)
        for number, axis in int8.last_axes.items():
            specs[number] = spec_of(np.moveaxis(int8.stored[number], axis, -1))
        programs = {
            name: function.exported(functools.partial(run, name), specs, ["cpu"])[0]
            for name, function in self._functions.items()
        }
        return CpuForm(programs, last_axes=int8.last_axes)

    def _quantise(
        self, name: str, int8: Any, specs: list[Any], ranges: list[float] | None, batches: Any
    ) -> None:
        function = self._functions[name]
        done: set[Place] = set()

        def run(stored: list[Any], inputs: list[Any]) -> Any:
            return int8.run(self._jaxprs[name], ranges, self._with_keys(stored), inputs, done)

        self.programs[name] = function.exported(run, specs, self._platforms)
        self._in_int8[name] = run
        if batches:
            in_floats = function.with_outputs(functools.partial(self._in_floats, name))
            before = self._runnable(function, in_floats, self._specs, self.weights)
            after = self._runnable(function, function.with_outputs(run), specs, int8.stored)
            moved = movement(before, after, batches)
            logger.info(
                "With %d of %d weight products in int8 in %s, on the calibration data %s.",
                *(len(done), len(ranges or ()), function.name, moved),
            )

    def _ranges(self, name: str, batches: Sequence[PyTree]) -> list[float]:
        """Measures ranges on the exported jaxpr: one of fixed sizes may have other products."""
        from jaxhooks.serving.quantising import input_ranges

        def ranges_on(weights: list[Any], inputs: list[Any]) -> list[jax.Array]:
            return input_ranges(self._jaxprs[name], self._with_keys(weights), inputs)

        function = self._functions[name]
        measure = self._runnable(function, ranges_on, self._specs, self.weights)
        try:
            found = list(map(measure, batches))
        except (TypeError, ValueError) as error:
            raise type(error)(f"calibration does not fit {function.name}: {error}") from None
        ranges = np.max(found, axis=0)
        if not np.isfinite(ranges).all():
            raise ValueError(
                f"On the calibration data, a product in {function.name} gets NaN or infinity, so "
                "its range is unknown. Leave out the batches that cause that."
            )
        return list(map(float, ranges))

    def _runnable(
        self, function: Function, run: FlatFunction, specs: list[Any], weights: list[Any]
    ) -> Signature:
        """Makes `run` callable on this machine, whichever platforms the export is for."""
        platform = local_platform()
        try:
            program = function.stand_in(run, specs, platform)
        except LoweringError as error:
            raise ValueError(
                f"calibration runs {function.name} on this machine, but it cannot be lowered for "
                f"{platform}, because of {error}. Export on a machine with "
                f"{' or '.join(self._platforms)}, or leave calibration out."
            ) from error
        x64 = jax.enable_x64.value
        placed = jax.device_put(weights)
        return Signature(program, placed, x64, self.constraints, unread=function.unread)

    def _in_floats(self, name: str, weights: list[Any], inputs: list[Any]) -> list[Any]:
        return self._evaluate(self._jaxprs[name], weights, inputs)

    def _evaluate(self, closed: Any, weights: list[Any], inputs: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *self._with_keys(weights), *inputs)

    def _with_keys(self, stored: Sequence[Any]) -> list[Any]:
        """A random key is stored as its bits."""
        weights = list(stored)
        for number, leaf in enumerate(self._leaves):
            if is_key(leaf):
                impl = jax.random.key_impl(leaf)
                weights[number] = jax.random.wrap_key_data(weights[number], impl=impl)
        return weights


def _require_takers(constants: Mapping[str, PyTree], functions: Mapping[str, Any]) -> None:
    taken = {name for fn in functions.values() for name in checks.taken_by(fn, constants)}
    idle = sorted(constants.keys() - taken)
    if idle:
        raise TypeError(
            f"constants has {idle[0]!r}, but no function takes that keyword. Write "
            f"fn(state, batch, {idle[0]}), or leave it out."
        )


def _cpu_if_any() -> Any:
    """This process's CPU, or the default device where `JAX_PLATFORMS` leaves out the CPU."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def _name_of(path: Any) -> str:
    return ("constants/" if path[0].idx else "") + slash_name(path[1:])


def _on_host(leaf: Any, spec: jax.ShapeDtypeStruct) -> np.ndarray:
    weight = as_numbers(leaf)
    if isinstance(weight, jax.Array) and not weight.is_fully_addressable:
        weight = multihost_utils.process_allgather(weight, tiled=True)
    return np.asarray(weight, spec.dtype)


def _tell_of_rounding(names: list[str], weights: list[np.ndarray], int8: Any) -> None:
    after, before = (sum(x.nbytes for x in each) for each in (int8.stored, weights))
    largest_first = sorted(zip(names, int8.stored, strict=False), key=lambda pair: -pair[1].nbytes)
    left = [
        name for name, x in largest_first if x.ndim > 1 and jnp.issubdtype(x.dtype, jnp.floating)
    ]
    logger.info(
        "Rounded %d of %d weights to int8. All take %s bytes, which is %.2f of their size.%s",
        *(len(int8.rounded), len(weights), f"{after:,}", after / before),
        f" Matrices that no product takes as they are stay in floats: {some_of(left, 5)}."
        * bool(left),
    )


def _tell_of_unstable_calls(function: Function, programs: Sequence[Exported]) -> None:
    for program in programs:
        if unstable_calls(program):
            notice(
                "unstable-export",
                f"On {program.platforms[0]}, {function.name} calls "
                f"{some_of(unstable_calls(program))}, which JAX does not keep stable. There the "
                f"export loads only under JAX {jax.__version__}.",
                on_every_process=True,
            )


def _tell_of_closure(function: Function) -> None:
    large = sorted(filter(np.ndim, function.closed_over()), key=lambda x: -x.nbytes)
    if sum(x.nbytes for x in large) >= _LARGE_BYTES:
        arrays = f"a {describe(large[0])}"
        if len(large) > 1:
            arrays += f" and {len(large) - 1} more"
        notice(
            "large-closure",
            f"{function.name} closes over {arrays}, which is compiled into its program. It is then "
            "slow to load, and is neither shared nor quantised. Pass it in constants= or in the "
            "state.",
            on_every_process=True,
        )
