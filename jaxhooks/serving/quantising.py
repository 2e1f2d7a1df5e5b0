"""Rounds the weights of products to int8 with Qwix, and can do the products in it too.

A weight is rounded if a product or a convolution takes it whole, sliced, transposed, reshaped or
joined to others, and gets a scale for each output channel. These stay in floats: biases, tables
that are only looked up, the weights of outer products, those that are computed with first, as in `w
* mask`, and those of a `ragged_dot`, in a `shard_map`, or in a `while_loop` with a mapped
condition.

Calibration takes up to 1,000 batches, and interprets other platforms' Pallas kernels. A product
stays in floats if calibration reaches it never or only with zeros, if its input is integers or a
weight, if it sums over 131,071 terms or across joined weights, or if its weight is in a mapped
`cond`. So do convolutions on CUDA. The layers of a `scan` share one range.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix

from jaxhooks.jaxprs.structure import Place
from jaxhooks.serving import products
from jaxhooks.serving.products import Product, Weight

_MOST_TERMS = 2**31 // 128**2 - 1  # whose sum is sure to fit in an int32


class Int8Weights:
    """An export's weights, of which those that enter a product are rounded.

    Each has a scale for every slice along the axes that no product sums over.

    Attributes:
        stored: each weight or its integers, and then the scales.
        rounded: the numbers of those that have one.
        last_axes: for those whose last axis is summed over, one that a CPU prefers to have last.
    """

    def __init__(
        self, weights: Sequence[np.ndarray], names: Sequence[str], jaxprs: Iterable[Any]
    ) -> None:
        found = (product for jaxpr in jaxprs for product in _products_in(jaxpr, len(weights)))
        summed = {axis for product in found for axis in product.summed_stored_axes()}
        if not summed:
            raise ValueError(
                "quantize='int8' finds nothing to quantise: no matrix product or convolution takes "
                "a floating-point weight of the state or the constants as it is. Pass the weights "
                "there and not by closure, and do any arithmetic on them, such as w * mask, before "
                "the export. Or leave quantize out."
            )
        self.rounded = sorted({number for number, _ in summed})
        self.stored = list(weights)
        self._channels = {
            n: frozenset((n, axis) for axis in range(weights[n].ndim)) - summed
            for n in self.rounded
        }
        self.last_axes = {
            n: max(axis for _, axis in channels)
            for n, channels in self._channels.items()
            if channels and (n, weights[n].ndim - 1) in summed
        }
        self._dtypes = [weight.dtype for weight in weights]
        for number in self.rounded:
            if not np.isfinite(weights[number]).all():
                raise ValueError(
                    f"The weight {names[number]!r} holds NaN or infinity, which int8 cannot. "
                    "Export a checkpoint that is finite."
                )
            channels = [axis for _, axis in self._channels[number]]
            wide = jnp.asarray(weights[number], jnp.float32)
            rounded = qwix.quantize(wide, jnp.int8, channelwise_axes=channels)
            self.stored[number] = np.asarray(rounded.qvalue)
            self.stored.append(np.asarray(rounded.scale))

    def run(
        self,
        jaxpr: Any,
        ranges: Sequence[float] | None,
        weights: list[Any],
        inputs: list[Any],
        done: set[Place],
        *,
        for_cpu: bool = False,
    ) -> list[jax.Array]:
        """Runs `jaxpr` on `weights`, which stand for `stored`.

        With `ranges`, products are in int8, and join `done`.
        """
        count = len(self._dtypes)
        scales = weights[count:]
        weights = weights[:count]
        for number, scale in zip(self.rounded, scales, strict=True):
            ints = weights[number]
            channels = self._channels[number]
            value = qwix.dequantize(qwix.QArray(ints, scale)).astype(self._dtypes[number])
            weights[number] = Weight.of(value, number, ints=ints, scale=scale, channels=channels)
        if ranges is None:
            return products.run(jaxpr, [*weights, *inputs], Product.in_floats)
        places = [product.place for product in _products_in(jaxpr, count)]
        limits = dict(zip(places, ranges, strict=True))
        in_int8 = functools.partial(_in_int8, limits, done, for_cpu=for_cpu)
        return products.run(jaxpr, [*weights, *inputs], in_int8)

    def run_on_cpu(
        self, jaxpr: Any, ranges: Sequence[float], weights: list[Any], inputs: list[Any]
    ) -> list[jax.Array]:
        """As `run`, on weights that have their `last_axes` last."""
        weights = list(weights)
        for number, axis in self.last_axes.items():
            weights[number] = jnp.moveaxis(weights[number], -1, axis)  # the product absorbs this
        return self.run(jaxpr, ranges, weights, inputs, set(), for_cpu=True)


def input_ranges(jaxpr: Any, weights: list[Any], inputs: list[Any]) -> list[jax.Array]:
    """The greatest magnitude that each product's other operand has on this batch."""
    places = [product.place for product in _products_in(jaxpr, len(weights))]
    # A ref can be written from within any loop or branch.
    ranges = {place: jax.new_ref(jnp.zeros((), jnp.float32)) for place in places}

    def measure(product: Product) -> jax.Array:
        side = product.input_side
        if side is not None:
            greatest = jnp.max(abs(product.operands[side]), initial=0).astype(jnp.float32)
            known = ranges[product.place]
            known[...] = jnp.maximum(known[...], greatest)  # which keeps a NaN
        return product.in_floats()

    products.run(jaxpr, [*_followed(weights), *inputs], measure)
    return [known[...] for known in ranges.values()]


def _followed(weights: Sequence[Any]) -> list[Any]:
    return [
        Weight.of(x, number) if x.ndim and x.size and jnp.issubdtype(x.dtype, jnp.floating) else x
        for number, x in enumerate(weights)
    ]


def _products_in(closed: Any, weights: int) -> list[Product]:
    """The products with weights, in the program's order. Its first inputs are the weights."""
    found: dict[Place, Product] = {}

    def note(product: Product) -> jax.Array:
        found.setdefault(product.place, product)
        return product.in_floats()

    def run(inputs: list[Any]) -> list[jax.Array]:
        return products.run(closed, [*_followed(inputs[:weights]), *inputs[weights:]], note)

    avals = [var.aval for var in closed.jaxpr.invars]
    jax.eval_shape(
        run, [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    )
    return list(found.values())


def _in_int8(
    ranges: Mapping[Place, float], done: set[Place], product: Product, *, for_cpu: bool
) -> Any:
    """Computes a product in int8, unless calibration has never reached it, or only with zeros."""
    side = product.input_side
    eqn = product.eqn
    limit = ranges[product.place]
    is_dot = eqn.primitive.name == "dot_general"
    if side is None or not limit or (side and not is_dot):
        return product.in_floats()
    given = product.operands[side]
    weight = product.operands[1 - side]
    may_overflow = isinstance(product.terms, int) and product.terms > _MOST_TERMS
    sums_over_scales = any(weight.scale.shape[a] != 1 for a in product.summed_axes(1 - side))
    if may_overflow or sums_over_scales or not jnp.issubdtype(given.dtype, jnp.floating):
        return product.in_floats()
    done.add(product.place)
    result: Any = eqn.outvars[0].aval
    dimensions = eqn.params["dimension_numbers"]
    given = given.astype(weight.scale.dtype)
    ints = qwix.QArray(weight.ints, weight.scale)
    rounded = functools.partial(
        qwix.quantize, qtype=jnp.int8, calibration_method=f"fixed,{limit!r}"
    )
    if is_dot and for_cpu:
        dot = functools.partial(_dot_for_cpu, rounded=rounded, dimensions=dimensions, side=side)
        # Under Explicit axes, JAX lowers arithmetic on free sizes to what no call can resolve.
        if jax.sharding.get_abstract_mesh().explicit_axes:
            dot = jax.sharding.auto_axes(dot, out_sharding=result.sharding.spec)
        return dot(given, ints).astype(result.dtype)
    operands = [ints, rounded(given)] if side else [rounded(given), ints]
    if is_dot:
        return qwix.dot_general(*operands, dimensions).astype(result.dtype)
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"
    options = {n: eqn.params[n] for n in (*names, "feature_group_count", "batch_group_count")}
    return jax.lax.platform_dependent(
        cuda=product.in_floats,  # cuDNN does only a few kinds of convolution in integers
        default=lambda: qwix.conv_general_dilated(*operands, **options).astype(result.dtype),
    )


def _dot_for_cpu(
    given: jax.Array,
    weight: qwix.QArray,
    rounded: Callable[[jax.Array], qwix.QArray],
    dimensions: Any,
    side: int,
) -> Any:
    """The product of `rounded(given)`, which is on that `side`, and `weight`.

    XLA's quick kernel takes only plain matrices, with the weight on the right and at least two rows
    on the left. Any other product widens the whole weight to int32 at each call.
    """
    summed, shared = (axes[side] for axes in dimensions)
    free = [axis for axis in range(given.ndim) if axis not in (*summed, *shared)]
    left = _as_matrices(given, shared, free, summed)
    free_sizes = [given.shape[axis] for axis in free]

    summed, shared = (axes[1 - side] for axes in dimensions)
    free = [axis for axis in range(weight.ndim) if axis not in (*summed, *shared)]
    scale_shape = [1 if axis in summed else size for axis, size in enumerate(weight.shape)]
    parts = weight.qvalue, jnp.broadcast_to(weight.scale, scale_shape)
    right = qwix.QArray(*(_as_matrices(part, shared, summed, free) for part in parts))
    channel_sizes = [weight.shape[axis] for axis in free]

    *stack_sizes, rows, _ = left.shape
    stack = tuple(range(len(stack_sizes)))
    padding = [(0, 0)] * len(stack) + [(0, jax.core.max_dim(0, 2 - rows)), (0, 0)]
    sums = (left.ndim - 1,), (left.ndim - 2,)
    padded = qwix.dot_general(rounded(jnp.pad(left, padding)), right, (sums, (stack, stack)))
    result = jax.lax.slice_in_dim(padded, 0, rows, axis=-2)
    if side:
        return result.mT.reshape((*stack_sizes, *channel_sizes, *free_sizes))
    return result.reshape((*stack_sizes, *free_sizes, *channel_sizes))


def _as_matrices(
    array: jax.Array, stack: Sequence[int], rows: Sequence[int], columns: Sequence[int]
) -> jax.Array:
    """Puts the axes of `stack` first, and merges those of `rows` and those of `columns`."""
    merged = [math.prod(array.shape[axis] for axis in axes) for axes in (rows, columns)]
    shape = *(array.shape[axis] for axis in stack), *merged
    return array.transpose((*stack, *rows, *columns)).reshape(shape)
