"""The state that a step from `make_step` trains."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from jaxhooks.steps.parameters import Frozen, Roles


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """A pytree of `params`, in the form that `make_state` was given them, and `opt_state`."""

    params: Any
    opt_state: Any
    _roles: Roles = dataclasses.field(metadata={"static": True}, repr=False)

    @property
    def model(self) -> Any:
        """`params`, by the name that suits an NNX or Equinox model."""
        return self.params

    def replace(self, **fields: Any) -> Self:
        """A copy with other `params` or another `opt_state`, of the same structure."""
        return dataclasses.replace(self, **fields)


def make_state(
    params: Any, optimizer: optax.GradientTransformation, *, frozen: Frozen = ()
) -> TrainState:
    """The state for `make_step(loss_fn, optimizer)`. It may be made in a state builder.

    Args:
        params: What `loss_fn` gets: a pytree of arrays, Linen variables, or an NNX or Equinox
            model. Floating-point leaves are trained. Of a dict with the key "params" only that
            entry is, and of an NNX model only its `nnx.Param`s.
        optimizer: Any Optax optimizer.
        frozen: Parameters that get no gradient, optimizer state or weight decay: one or more
            regular expressions, searched for in names such as `encoder/Dense_0/kernel`, or a
            function from a name to a bool.
    """
    check_optimizer(optimizer)
    roles = Roles.of(params, frozen)
    trained = roles.trained_part(params)
    return TrainState(params, _shard_as(trained, optimizer.init(trained)), roles)


def check_optimizer(optimizer: Any) -> None:
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        given = getattr(optimizer, "__name__", type(optimizer).__name__)
        raise TypeError(
            f"optimizer must be an Optax optimizer, such as optax.adam(1e-3), but is {given}."
        )


def _shard_as(params: Any, opt_state: Any) -> Any:
    """Under jit, zeros made like a parameter do not inherit its sharding: tie them to it."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1 or not mesh.are_all_axes_auto:
        return opt_state
    by_path = dict(jax.tree.leaves_with_path(params))

    def tie(path: tuple[Any, ...], leaf: Any) -> Any:
        for start in range(len(path) + 1):
            param = by_path.get(path[start:])
            if isinstance(param, jax.core.Tracer) and param.shape == getattr(leaf, "shape", None):
                # The compiler spreads shardings along this select, and then removes it.
                return jnp.where(False, param.astype(leaf.dtype), leaf)
        return leaf

    return jax.tree.map_with_path(tie, opt_state)
