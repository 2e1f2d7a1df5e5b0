"""Takes a few steps on a copy of the state, with probes at the operations that checks watch."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxhooks.debug.linting.subject import Subject
from jaxhooks.jaxprs.control_flow import Collected, Results
from jaxhooks.jaxprs.graph import Node
from jaxhooks.jaxprs.probing import run_probed
from jaxhooks.trees import Leaves, as_numbers

STEPS = 8
Measures = dict[str, Any]


class Material(NamedTuple):
    """What the steps are taken with: the first state, and for each step all other inputs."""

    state: Leaves
    inputs: Sequence[Callable[[], Leaves]]


class Watch(abc.ABC):
    """Measures one operation.

    A watch that measures a `wrong` count can alter the wrong values. If the step's results stay
    the same then, the step masks them, and they do no harm.

    Attributes:
        seen: each step's measures, with leading axes for the scans and shard_maps around them.
        matters: whether altering the wrong values has changed a result.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self.seen: list[dict[str, np.ndarray]] = []
        self.matters = False

    @abc.abstractmethod
    def measure(self, eqn: JaxprEqn, inputs: list[Any], alters: Any) -> tuple[list[Any], Measures]:
        """The operation's results, and what is to be seen of it."""

    def all_of(self, name: str) -> np.ndarray:
        """That measure, of every call in every step."""
        return np.concatenate([np.ravel(each[name]) for each in self.seen])


def run_trial(step: Subject, watches: Sequence[Watch], material: Material) -> None:
    """Fills in what each watch has seen. It stops at a step that gives a NaN."""
    signature = step.traced.signature
    count = len(signature.specs)

    def probed(state: Leaves, others: Leaves, altered: jax.Array) -> tuple[Leaves, Leaves, Any]:
        probes = {
            watch.node.place: functools.partial(_probe, watch, number, altered == number)
            for number, watch in enumerate(watches)
        }
        outputs, collected = run_probed(step.traced.jaxpr, probes, *state, *others)
        return outputs[:count], outputs[count:], collected

    everywhere = signature.replicated
    shardings = [spec.sharding for spec in signature.specs], everywhere, everywhere
    run = jax.jit(probed, out_shardings=shardings)
    differences = jax.jit(_differences, out_shardings=everywhere)
    state = material.state
    with jax.set_mesh(signature.mesh), jax.transfer_guard("allow"):
        for number, make_inputs in enumerate(material.inputs, 1):
            take = functools.partial(run, state, make_inputs())
            *results, collected = take(np.int32(-1))
            metrics, collected = jax.device_get((results[1], collected))
            suspects = _hand_out(watches, collected)
            if suspects:  # a GPU's sums may vary by themselves
                varying = np.asarray(differences(results, take(np.int32(-1))[:2]))
                for suspect in suspects:
                    differing = np.asarray(differences(results, take(np.int32(suspect))[:2]))
                    watches[suspect].matters = bool((differing & ~varying).any())
            if _has_nan(step, metrics):
                step.passed_over.append(f"The steps after step {number}: its loss is not finite.")
                break
            state = results[0]


def _probe(watch: Watch, number: int, alters: Any, eqn: JaxprEqn, inputs: list[Any]) -> Results:
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.auto_axes and jax.typeof(alters).sharding.mesh.explicit_axes:  # as within `auto_axes`
        alters = jax.sharding.reshard(alters, jax.NamedSharding(mesh, jax.P()))
    outputs, measures = watch.measure(eqn, inputs, alters)
    return outputs, {f"{number}/{name}": Collected(x, None) for name, x in measures.items()}


def _hand_out(watches: Sequence[Watch], collected: dict[str, Collected]) -> list[int]:
    """Gives each watch its measures. Returns those whose wrong values are yet to be tried."""
    seen: dict[int, dict[str, np.ndarray]] = {}
    for key, (value, reached) in collected.items():
        number, _, name = key.partition("/")
        if reached is None or reached.any():
            own = value if reached is None else value[reached]
            seen.setdefault(int(number), {})[name] = np.asarray(own)
    for index, measures in seen.items():
        watches[index].seen.append(measures)
    wrong = [index for index, measures in seen.items() if np.any(measures.get("wrong", 0))]
    return sorted(index for index in wrong if not watches[index].matters)


def _differences(one: Any, other: Any) -> jax.Array:
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    equal = [jnp.array_equal(as_numbers(a), as_numbers(b), equal_nan=True) for a, b in pairs]
    return ~jnp.array(equal, bool)


def _has_nan(step: Subject, metrics: list[np.ndarray]) -> bool:
    loss = dict(zip(step.metrics, metrics, strict=True)).get("loss")
    return loss is not None and not np.isfinite(np.asarray(loss, np.float64)).any()
