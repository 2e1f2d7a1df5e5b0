"""What a step's random draws are, and what is done with their numbers."""

import functools
import math

from jaxhooks.debug.linting.subject import Subject
from jaxhooks.jaxprs.graph import Node, Value, descendants, users_of
from jaxhooks.jaxprs.primitives import COMPARISONS

_PUBLIC_NAMES = {"shuffle": "permutation", "gumbel": "categorical or gumbel", "random_bits": "bits"}
_DISCRETE = ("bernoulli", "randint", "shuffle", "gumbel")


class Draw:
    """One call of a function of `jax.random`."""

    def __init__(self, step: Subject, node: Node) -> None:
        self.node = node
        self.key = next(value for value in node.inputs if value.is_key)
        self.result = node.outputs[0]
        self.size = math.prod(self.result.shape)
        self.function: str = node.params.get("name", node.site.eqn.primitive.name).lstrip("_")
        self.is_constant = not step.sources(self.key) & step.varying_bits
        self._step = step

    def __str__(self) -> str:
        return f"jax.random.{_PUBLIC_NAMES.get(self.function, self.function)}"

    @property
    def is_mask(self) -> bool:
        is_compared = any(user.name in COMPARISONS for user in self.result.users)
        return self.function == "bernoulli" or (self.function == "uniform" and is_compared)

    @property
    def is_discrete(self) -> bool:
        return self.function in _DISCRETE or self.is_mask

    @functools.cached_property
    def noise(self) -> set[Value]:
        """Its numbers, and all that is made of them with nothing but scalars and literals."""
        found = {self.result}

        def adds_nothing(node: Node) -> bool:
            others = [value for value in node.inputs if value not in found]
            if node.is_backward or any(x.shape and self._step.sources(x) for x in others):
                return False
            found.update(node.outputs)
            return True

        return descendants([self.result], adds_nothing)

    @functools.cached_property
    def uses(self) -> list[Node]:
        """The operations that first apply its numbers to something."""
        users = users_of(self.noise)
        return [u for u in users if not u.is_backward and not self.noise.issuperset(u.outputs)]

    @property
    def targets(self) -> list[Value]:
        """What those operations apply them to."""
        return [value for node in self.uses for value in node.inputs if value not in self.noise]


def draws_in(step: Subject) -> list[Draw]:
    """Those that have a part in training. A backward pass only repeats its forward pass's."""
    nodes = [node for node in step.graph.named("draw") if not node.is_backward]
    repeated = {node.site.expression() for node in step.graph.named("draw") if node.is_backward}
    return [
        Draw(step, node)
        for node in nodes
        if not step.for_training.isdisjoint(node.outputs)
        or (repeated and node.site.expression() in repeated)
    ]
