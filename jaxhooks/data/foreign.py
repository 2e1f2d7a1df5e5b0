"""Takes PyTorch's and Hugging Face's data as they come, without importing either."""

import functools
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxhooks.extras import loaded
from jaxhooks.trees import KeyPath, PyTree

_BUFFER = "BufferShuffledExamplesIterable"
_INTERLEAVED = "InterleavedShardsExamplesIterable"
_TRIED_ROWS = 64
_READINGS = 16  # a transform may toss one coin for all the rows that it is given


def is_dataset(thing: object) -> bool:
    """Whether it is a Hugging Face table, whose rows can be read by number."""
    return isinstance(thing, loaded("datasets", "Dataset"))


def is_loader(thing: object) -> bool:
    return isinstance(thing, loaded("torch.utils.data", "DataLoader"))


def is_stateful_loader(thing: object) -> bool:
    return isinstance(thing, loaded("torchdata.stateful_dataloader", "StatefulDataLoader"))


def plain(batch: PyTree, root: str = "batch") -> PyTree:
    """Converts PyTorch's tensors to NumPy, and a tokenizer's output to a dict of arrays."""

    def convert(path: KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, Mapping):  # and yet no pytree
            return _columns(leaf, root + keystr(path))
        return _from_torch(leaf) if isinstance(leaf, loaded("torch", "Tensor")) else leaf

    return jax.tree.map_with_path(convert, batch) if _is_foreign(batch) else batch


def plain_batches(iterator: Iterator[Any], source: object) -> Iterator[PyTree]:
    """The first batch tells whether they need converting, so that plain ones cost nothing."""
    if _yields_columns(source, iterator):
        return (_columns(batch, "batch") for batch in iterator)

    def parts() -> Iterator[Any]:
        for first in iterator:
            yield [plain(first)]
            yield map(plain, iterator) if _is_foreign(first) else iterator
            return

    return itertools.chain.from_iterable(parts())


def plain_arrays(arrays: Any) -> PyTree:
    """What `jh.epochs` takes of a tokenizer's output, or of a whole dataset."""
    if is_dataset(arrays):
        if arrays.format["type"] is None:  # Python's lists are slow to make
            arrays = arrays.with_format("numpy", arrays.format["columns"])
        return _columns(arrays[:], "arrays")
    if isinstance(arrays, loaded("torch.utils.data", "TensorDataset")):
        arrays = arrays.tensors
    return plain(arrays, "arrays")


def has_random_transform(dataset: Any) -> bool:
    """Whether it is a Hugging Face table whose first rows differ from one reading to the next."""
    if not is_dataset(dataset) or dataset.format["type"] != "custom":
        return False

    def read() -> list[bytes]:
        leaves = map(np.asarray, jax.tree.leaves(_columns(dataset[:_TRIED_ROWS], "arrays")))
        return [leaf.tobytes() for leaf in leaves if not leaf.dtype.hasobject]

    first = read()
    return any(read() != first for _ in range(_READINGS))


def why_inexact(loader: Any) -> str | None:
    """Why no state takes a loader back to where it was, if that is known, and the way out."""
    has_workers = is_loader(loader) and loader.num_workers > 1
    if has_workers and not getattr(loader, "in_order", True):
        return (
            "with in_order=False its batches come as its workers finish them, so it is unknown "
            "which rows are done. Leave in_order out"
        )
    stages = _stages_of(loader.dataset if is_loader(loader) else loader)
    if any(name == _BUFFER and stage.buffer_size > 1 for name, stage in stages):
        return (
            "a shuffled IterableDataset does not save its buffer, so a resume would lose the rows "
            "in it. These shuffles resume exactly: dataset.shuffle(seed=0).to_iterable_dataset() "
            "for a Dataset; shuffle(seed=0, buffer_size=1) for a stream, which mixes only its "
            "shards; and Grain's"
        )
    if has_workers and is_stateful_loader(loader) and _INTERLEAVED in dict(stages):
        return (
            "workers cannot load the state of an IterableDataset that interleaves its shards. "
            "Give its shuffle max_buffer_input_shards=1, or use at most one worker"
        )
    return None


def forgetting_start(batches: Iterator[Any], loader: Any) -> Iterator[Any]:
    """Clears a streamed dataset's loaded state, at which every later pass would begin too."""
    dataset = getattr(loader, "dataset", loader)
    if not isinstance(dataset, loaded("datasets", "IterableDataset")):
        return batches

    def parts() -> Iterator[Any]:
        first = [*itertools.islice(batches, 1)]  # only now does it read that state
        dataset.load_state_dict({})
        yield from (first, batches)

    return itertools.chain.from_iterable(parts())


def tell_epoch(loader: Any, epoch: int) -> None:
    """Samplers and streamed datasets shuffle alike in every epoch, unless they are told this."""
    holders = [loader]
    if is_loader(loader):
        holders += [*samplers_of(loader), loader.dataset]
    for holder in holders:
        if hasattr(holder, "set_epoch"):
            holder.set_epoch(epoch)


def samplers_of(loader: Any) -> list[Any]:
    """A DataLoader's, from the one that it iterates to the one that picks the rows."""
    samplers = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while hasattr(samplers[-1], "sampler"):
        samplers.append(samplers[-1].sampler)
    return samplers


def _is_foreign(batch: PyTree) -> bool:
    return any(map(_is_foreign_type, map(type, jax.tree.leaves(batch))))


@functools.lru_cache(maxsize=64)  # `Loop` may ask at every step
def _is_foreign_type(kind: type) -> bool:
    return issubclass(kind, (Mapping, *loaded("torch", "Tensor")))


def _yields_columns(source: object, iterator: Iterator[Any]) -> bool:
    """Whether its lists are arrays. In any other batch a list is a node of the pytree."""
    frame = getattr(iterator, "gi_frame", None)  # `Dataset.iter` gives a bare generator
    module = frame.f_globals.get("__name__", "") if frame else ""
    return is_dataset(source) or module.startswith("datasets.")


def _columns(batch: Any, name: str) -> Any:
    if isinstance(batch, Mapping):
        return {key: _columns(value, f"{name}[{key!r}]") for key, value in batch.items()}
    is_nested = isinstance(batch, np.ndarray) and batch.dtype == object
    if not (is_nested or isinstance(batch, list)):
        return plain(batch, name)
    try:
        return np.array(batch.tolist() if is_nested else batch)
    except ValueError:
        raise ValueError(
            f"{name} has rows of different lengths, so it is no array. Pad them to one length, "
            "as a tokenizer does with padding='max_length' and truncation=True."
        ) from None


def _from_torch(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:  # which NumPy knows only through JAX
        return _from_torch(tensor.detach().view(torch.int16)).view(jnp.bfloat16)
    return tensor.numpy(force=True)


def _stages_of(dataset: object) -> list[tuple[str, Any]]:
    """A streamed dataset's, with their classes' names. Nothing public tells how it shuffles."""
    if not isinstance(dataset, loaded("datasets", "IterableDataset")):
        return []
    stages = [getattr(dataset, "_ex_iterable", None)]
    for stage in stages:  # which grows by each stage's inputs
        stages += getattr(stage, "ex_iterables", ())
        stages += filter(None, [getattr(stage, "ex_iterable", None)])
    return [(type(stage).__name__, stage) for stage in stages]
