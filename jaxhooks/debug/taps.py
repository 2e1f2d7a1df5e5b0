"""`tap`: a name on an intermediate value, which costs nothing until it is watched."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxhooks.trees import is_traced, slash_name

Tree = TypeVar("Tree")


def tap(name: str, x: Tree) -> Tree:
    """Returns `x`, and makes it watchable as `name`. The compiled program does not change.

    The leaves of a pytree are named `name/path/to/leaf`. Go on with the result: JAX may drop a tap
    whose result nothing uses.
    """
    if not isinstance(name, str):
        raise TypeError(
            f"A tap's name must be a string, but is of type {type(name).__name__}. "
            "The name comes first: tap('hidden', x)."
        )
    if not name:
        raise ValueError("A tap's name is empty. Give it one, as in tap('hidden', x).")

    def mark(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        if not is_traced(leaf):
            return leaf
        full_name = f"{name}/{slash_name(path)}" if path else name
        marked = tap_p.bind(leaf, name=full_name, mapped_axes=())
        # A constant stays one: it may yet serve as a shape or a condition.
        return marked if isinstance(leaf, jax.core.Tracer) else leaf

    tapped: Tree = jax.tree.map_with_path(mark, x)
    pairs = zip(jax.tree.leaves(tapped), jax.tree.leaves(x), strict=True)
    return x if all(new is old for new, old in pairs) else tapped


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    return tap_p.bind(*primals, **params), tangents[0]


def _batch(
    args: Sequence[Any], axes: Sequence[int], *, name: str, mapped_axes: tuple[int, ...]
) -> tuple[Any, int]:
    # The new axis is only noted, outermost first: moving it would change the program.
    (axis,) = axes
    inner = (other + (other >= axis) for other in mapped_axes)
    return tap_p.bind(*args, name=name, mapped_axes=(axis, *inner)), axis


# Not `checkpoint_name`'s primitive: remat policies act on that one.
tap_p = Primitive("tap")
tap_p.def_impl(lambda x, **_: x)
tap_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(tap_p, lambda ctx, x, **_: [x])
ad.primitive_jvps[tap_p] = _jvp
ad.primitive_transposes[tap_p] = lambda cotangent, x, **_: [cotangent]
batching.primitive_batchers[tap_p] = _batch
