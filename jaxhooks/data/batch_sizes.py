"""The `batch_size` of `jh.epochs`: one number, or a schedule of them."""

from collections.abc import Mapping

from jaxhooks import checks


class BatchSizes:
    """The batch size after each number of steps.

    Attributes:
        by_step: the size from each step on, in order. No two neighbours are the same.
    """

    def __init__(self, batch_size: int | Mapping[int, int]) -> None:
        self.by_step: dict[int, int] = {}
        last = None
        for step, size in sorted(_checked(batch_size).items()):
            if size != last:
                self.by_step[step] = size
            last = size

    @property
    def option(self) -> int | str:
        """How a checkpoint and a notice show it."""
        return self.by_step[0] if len(self.by_step) == 1 else str(self.by_step)

    def at(self, step: int) -> int:
        """The size of the batch that follows that many steps."""
        return self.by_step[max(key for key in self.by_step if key <= step)]

    def since(self, step: int) -> dict[int, int]:
        """The part of `by_step` that a job has still to follow after that many steps."""
        begin = max(key for key in self.by_step if key <= step)
        return {key: size for key, size in self.by_step.items() if key >= begin}

    def name(self, key: int) -> str:
        """How an error names the size that has this key."""
        return "batch_size" if len(self.by_step) == 1 else f"batch_size[{key}]"


def _checked(batch_size: int | Mapping[int, int]) -> dict[int, int]:
    if not isinstance(batch_size, Mapping):
        return {0: checks.whole_number("batch_size", batch_size)}
    sizes = {}
    for key, size in batch_size.items():
        step = checks.whole_number("Each key of batch_size is a number of steps. It", key, 0)
        sizes[step] = checks.whole_number(f"batch_size[{step}]", size)
    if 0 not in sizes:
        raise ValueError(
            f"batch_size is {sizes}, which has no size for the first step. Its keys count the "
            "steps that are done, so begin with 0, as in {0: 32, 1000: 64}."
        )
    return sizes
