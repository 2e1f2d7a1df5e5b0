"""The form in which a CPU runs an int8 export.

XLA fuses the expansion of an int8 weight into the product that takes it only for accelerators. A
CPU writes out all the floats at each call, which for a few rows is several times the work of the
products. It does the same for an integer product whose weight is summed along its last axis. So
there the weights are converted once, at loading, for programs that take them that way.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from jax.export import Exported


@dataclass(frozen=True)
class CpuForm:
    """An export's programs for a CPU, and how their weights differ from the stored ones.

    Attributes:
        programs: by the name of each signature.
        expanded: the weights that they take in floats, each with the number of its scales. They do
            not take those scales, which are stored after all the weights.
        last_axes: the weights of which they take another axis as the last, each with that axis.
    """

    programs: Mapping[str, Exported]
    expanded: Mapping[int, int] = field(default_factory=dict)
    last_axes: Mapping[int, int] = field(default_factory=dict)

    def weights(self, stored: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """Converts the weights one at a time."""
        specs = next(iter(self.programs.values())).in_avals
        for number, weight in enumerate(stored[: len(stored) - len(self.expanded)]):
            if number in self.expanded:
                scales = stored[self.expanded[number]]
                yield (weight * scales).astype(specs[number].dtype, copy=False)
            elif number in self.last_axes:
                yield np.moveaxis(weight, self.last_axes[number], -1)
            else:
                yield weight
