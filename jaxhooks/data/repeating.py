"""`repeat`: goes through any loader again and again."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from jaxhooks import checks
from jaxhooks.data.epochs import Epochs
from jaxhooks.data.foreign import tell_epoch
from jaxhooks.data.global_batches import GlobalBatches, is_function


class Repeated:
    """What `repeat` returns. Iterating it gives the loader's batches, from the first epoch."""

    def __init__(self, loader: Any, epochs: int | None) -> None:
        if isinstance(loader, Iterator):
            raise TypeError(
                f"jh.repeat was given an iterator ({type(loader).__name__}), which one epoch uses "
                "up. Give what it iterates, or a function that makes a new one from the number of "
                "batches done in that epoch."
            )
        is_loader = callable(loader) or any(hasattr(loader, m) for m in ("__iter__", "__getitem__"))
        if isinstance(loader, str | bytes | Mapping) or not is_loader:
            raise TypeError(
                f"jh.repeat was given a {type(loader).__name__}, but needs what yields one epoch's "
                "batches, such as a list or a DataLoader. For arrays, use jh.epochs."
            )
        self.loader = loader
        self.epochs = None if epochs is None else checks.whole_number("epochs", epochs)

    @property
    def steps_per_epoch(self) -> int | None:
        """The loader's length, if it has one."""
        return epoch_length(self.loader)

    def epochs_from(self, first: int) -> Iterator[int]:
        """Tells the loader of each as it begins."""
        for epoch in itertools.count(first) if self.epochs is None else range(first, self.epochs):
            tell_epoch(self.loader, epoch)
            yield epoch

    def __iter__(self) -> Iterator[Any]:
        loader = self.loader
        for epoch in self.epochs_from(0):
            is_empty = True
            for batch in loader(0) if is_function(loader) else loader:
                is_empty = False
                yield batch
            if is_empty:
                raise empty_epoch(epoch)


def repeat(loader: Any, epochs: int | None = None) -> Repeated | Epochs | GlobalBatches:
    """The batches of `loader`, `epochs` times over, or for ever.

    A resumed job goes on in the same epoch, as exactly as the loader itself can. Before each
    epoch, `set_epoch` is called on the loader, its sampler and its dataset, where they have one.

    With or without `repeat`, a PyTorch loader draws from its own copies of the global generators of
    PyTorch, NumPy and `random`, and of its `generator=`. They are taken when `train` is called, and
    checkpoints hold them. They also hold a sampler's generators, and those of its numbers, arrays,
    lists, dicts, sets and deques that change as it is read. Not saved are a generator that a
    dataset keeps for itself, the draws of a loader inside a generator or a function, and those of a
    Hugging Face dataset outside a loader. A job with a workdir refuses `in_order=False`.

    The loader waits while hooks run, so they may draw too. A hook waits at most 10 s for the batch
    that is being made. Lists in a Hugging Face batch become arrays, and in any other are nodes of
    the pytree.

    Examples:
        >>> loader = [np.ones(8), np.ones(8)]
        >>> jh.train(lambda count, batch: (count + 1, {"loss": 0.0}), 0, jh.repeat(loader, 3)).step
        6
    """
    if isinstance(loader, GlobalBatches):
        return GlobalBatches(repeat(loader.batches, epochs))
    repeated = Repeated(loader, epochs)
    if not isinstance(loader, Epochs | Repeated):
        return repeated
    longer = copy.copy(loader)  # begun anew each time, it would shuffle alike each time
    longer.epochs = loader.epochs and repeated.epochs and loader.epochs * repeated.epochs
    if isinstance(longer, Epochs):
        longer.check_transform()
    return longer


def epoch_length(batches: Any) -> int | None:
    """The number of batches in one epoch, if that is known."""
    if isinstance(batches, GlobalBatches):
        return epoch_length(batches.batches)
    if isinstance(batches, Epochs | Repeated):
        return batches.steps_per_epoch
    with contextlib.suppress(TypeError, NotImplementedError):  # a loader may not know
        length = len(batches)
        return length if length < 1 << 40 else None  # as Grain says "endless"
    return None


def empty_epoch(epoch: int) -> ValueError:
    return ValueError(
        f"The loader in jh.repeat gave no batch in epoch {epoch + 1}, so it would never give one. "
        "If it reads from an iterator, have it make a new one each time it is iterated."
    )
