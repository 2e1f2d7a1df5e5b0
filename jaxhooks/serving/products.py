"""Follows weights through a jaxpr, to the matrix products and convolutions that they enter."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxhooks.jaxprs.control_flow import Results, has_lanes, with_bodies
from jaxhooks.jaxprs.interpreting import bind, interpret
from jaxhooks.jaxprs.primitives import CALLS, SAME_VALUES
from jaxhooks.jaxprs.structure import Place, bodies_of, scan_inputs, while_inputs

StoredAxis = tuple[int, int]  # a stored weight's number, and one of its axes
Axes = tuple[frozenset[StoredAxis], ...]

_SAME_AXES = {*SAME_VALUES, "slice", "dynamic_slice", "split", "rev", "tile"}
_SEAM = frozenset([(-1, -1)])  # an axis that runs from one weight to another, and so do the scales


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weight:
    """A weight, or elements of weights in another arrangement.

    Attributes:
        axes: for each axis here, the stored ones that it runs along.
        ints, scale: if it is quantised, what gives `value` when multiplied. `scale` has size 1 but
            where it runs along one of `channels`.
    """

    value: jax.Array
    axes: Axes = field(metadata={"static": True})
    ints: Any = None
    scale: Any = None
    channels: frozenset[StoredAxis] = field(default=frozenset(), metadata={"static": True})

    @classmethod
    def of(cls, value: jax.Array, number: int, **quantised: Any) -> "Weight":
        return cls(value, tuple(frozenset([(number, a)]) for a in range(value.ndim)), **quantised)


@dataclass(frozen=True)
class Product:
    """A matrix product or a convolution with a `Weight` among its operands."""

    place: Place
    eqn: JaxprEqn
    operands: Sequence[Any]

    def summed_axes(self, side: int) -> Sequence[int]:
        numbers = self.eqn.params["dimension_numbers"]
        if self.eqn.primitive.name == "dot_general":
            return tuple(numbers[0][side])
        return tuple((numbers.lhs_spec, numbers.rhs_spec)[side][1:])

    def summed_stored_axes(self) -> set[StoredAxis]:
        weights = [(side, x) for side, x in enumerate(self.operands) if isinstance(x, Weight)]
        axes = [x.axes[axis] for side, x in weights for axis in self.summed_axes(side)]
        return set().union(*axes) - _SEAM

    @property
    def terms(self) -> Any:
        """How many are summed for each element of the result. It may be a free size."""
        shape = _value_of(self.operands[1]).shape
        return math.prod(shape[axis] for axis in self.summed_axes(1))

    @property
    def input_side(self) -> int | None:
        """The position of the operand that is no weight, if there is one."""
        return next((i for i, x in enumerate(self.operands) if not isinstance(x, Weight)), None)

    def in_floats(self) -> jax.Array:
        arrays = list(map(_value_of, self.operands))
        result: jax.Array = bind(self.eqn.primitive, self.eqn.params, arrays)[0]
        return result


def run(
    jaxpr: Any, inputs: Sequence[Any], compute: Callable[[Product], jax.Array]
) -> list[jax.Array]:
    """The outputs of `jaxpr`, some of whose inputs are `Weight`s. `compute` does their products."""
    return list(map(_value_of, _follow(compute, (), jaxpr, *inputs)))


def _follow(compute: Callable[[Product], Any], place: Place, jaxpr: Any, *inputs: Any) -> list[Any]:
    def equation(index: int, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        here = (*place, index)
        bodies = [
            functools.partial(_follow, compute, (*here, number), body)
            for number, body in enumerate(bodies_of(eqn))
        ]
        with eqn.ctx.manager:
            if any(isinstance(each, Weight) for each in inputs):
                if name in ("dot_general", "conv_general_dilated"):
                    product = Product(here, eqn, inputs)
                    # One that sums nothing only scales, as with the frequencies of positions.
                    return [product.in_floats() if product.terms == 1 else compute(product)]
                if name in CALLS:
                    return bodies[0](*inputs)
                if _can_enter(eqn):
                    return _through_bodies(eqn, bodies, inputs)
                axes = _axes_after(eqn, inputs)
                if axes:
                    return _rearranged(eqn, inputs, axes)
            return bind(eqn.primitive, eqn.params, _values(inputs))

    return interpret(jaxpr, inputs, equation, lambda array, _: array)


def _value_of(x: Any) -> Any:
    return x.value if isinstance(x, Weight) else x


def _values(xs: Sequence[Any]) -> list[Any]:
    return list(map(_value_of, xs))


def _axes_after(eqn: JaxprEqn, inputs: list[Any]) -> Axes | None:
    """The axes of a result that only picks, moves, joins or casts weights' elements, or None."""
    name = eqn.primitive.name
    params = eqn.params
    new: Any = eqn.outvars[0].aval if eqn.outvars else None
    if not hasattr(new, "dtype") or not jnp.issubdtype(new.dtype, jnp.floating):
        return None
    if name in ("concatenate", "stack", "select_n"):
        return _joined(eqn, inputs[1:] if name == "select_n" else inputs)
    if not isinstance(inputs[0], Weight) or (name in SAME_VALUES and inputs[1:]):
        return None
    axes = inputs[0].axes
    old = inputs[0].value
    if name in _SAME_AXES:
        return axes
    if name == "unstack":
        return axes[: params["axis"]] + axes[params["axis"] + 1 :]
    if name == "gather":
        return _gathered(eqn, axes, new.ndim)
    if name == "transpose":
        return tuple(axes[axis] for axis in params["permutation"])
    if name == "squeeze":
        return tuple(each for axis, each in enumerate(axes) if axis not in params["dimensions"])
    if name == "broadcast_in_dim":
        sources = dict(zip(params["broadcast_dimensions"], axes, strict=True))
        return tuple(sources.get(axis, frozenset()) for axis in range(new.ndim))
    is_fixed = all(type(size) is int and size for size in (*old.shape, *new.shape))
    if name == "reshape" and is_fixed and params["dimensions"] is None:
        return _reshaped(axes, old.shape, new.shape)
    return None


def _joined(eqn: JaxprEqn, parts: list[Any]) -> Axes | None:
    if not all(isinstance(part, Weight) for part in parts):
        return None
    axes = [frozenset().union(*each) for each in zip(*(part.axes for part in parts), strict=True)]
    if eqn.primitive.name == "stack":
        axes.insert(eqn.params["axis"], frozenset())
    seam = eqn.params.get("dimension", eqn.params.get("axis"))  # a selection has one anywhere
    return tuple(each | _SEAM if seam in (axis, None) else each for axis, each in enumerate(axes))


def _gathered(eqn: JaxprEqn, axes: Axes, ndim: int) -> Axes | None:
    """The axes after a gather of matrices, such as experts.

    The rows that a table gives are a product's input instead.
    """
    numbers = eqn.params["dimension_numbers"]
    if len(numbers.offset_dims) < 2 or eqn.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        return None
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    indexed = frozenset().union(*(axes[axis] for axis in (*gone, *numbers.start_index_map)))
    kept = (each for axis, each in enumerate(axes) if axis not in gone)
    return tuple(next(kept) if axis in numbers.offset_dims else indexed for axis in range(ndim))


def _reshaped(axes: Axes, old: Sequence[int], new: Sequence[int]) -> Axes:
    """Axes mix within each stretch that holds the same elements in both shapes."""
    ends = [list(itertools.accumulate(shape, operator.mul)) for shape in (old, new)]
    common = sorted({1, *ends[0]} & {1, *ends[1]})
    old_stretches, new_stretches = (
        [min(c for c in common if c >= e) for e in each] for each in ends
    )
    return tuple(
        frozenset().union(*(a for a, at in zip(axes, old_stretches, strict=True) if at == own))
        for own in new_stretches
    )


def _rearranged(eqn: JaxprEqn, inputs: list[Any], axes: Axes) -> list[Weight]:
    def apply(part: Callable[[Weight], Any]) -> list[Any]:
        arrays = [part(each) if isinstance(each, Weight) else each for each in inputs]
        return bind(eqn.primitive, eqn.params, arrays)

    weights = [each for each in inputs if isinstance(each, Weight)]
    moved = [replace(weights[0], value=value, axes=axes) for value in apply(_value_of)]
    if weights[0].ints is None or eqn.primitive.name in SAME_VALUES:
        return moved
    # The compiler sees through the broadcast and the slice.
    scales = apply(lambda weight: jnp.broadcast_to(weight.scale, weight.ints.shape))
    channels = _SEAM.union(*(weight.channels for weight in weights))
    firsts = tuple(slice(None) if each & channels else slice(1) for each in axes)
    return [
        replace(each, ints=ints, scale=scale[firsts], channels=channels)
        for each, ints, scale in zip(moved, apply(lambda weight: weight.ints), scales, strict=True)
    ]


def _through_bodies(
    eqn: JaxprEqn, bodies: Sequence[Callable[..., list[Any]]], inputs: list[Any]
) -> list[Any]:
    """The results of a loop or a cond. What it carries or returns is no weight any more."""
    if eqn.primitive.name == "scan":
        consts, carry, xs = scan_inputs(eqn, inputs)
        inputs = [*consts, *_values(carry), *(_as_rows(x, eqn.params["length"]) for x in xs)]
    elif eqn.primitive.name == "while":
        test_consts, body_consts, carry = while_inputs(eqn, inputs)
        inputs = [*test_consts, *body_consts, *_values(carry)]

    def run_body(body: Callable[..., list[Any]], *args: Any) -> Results:
        return _values(body(*args)), {}

    return with_bodies(eqn, [functools.partial(run_body, body) for body in bodies], inputs)[0]


def _can_enter(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name == "while":
        return not has_lanes(eqn)
    if name == "cond":  # a platform's branch may be lowered only for that platform
        return not eqn.params.get("branches_platforms")
    return name == "scan"


def _as_rows(x: Any, length: Any) -> Any:
    """An operand in the form in which a scan can slice it."""
    if not isinstance(x, Weight):
        return x
    scale = None if x.scale is None else jnp.broadcast_to(x.scale, (length, *x.scale.shape[1:]))
    return replace(x, axes=x.axes[1:], scale=scale)
