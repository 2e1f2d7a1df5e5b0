"""Reads PyTorch's loaders so that a resume gets the same rows, and the same random transforms.

A loader's state has four parts: this process's random states, a seed for each worker, the
`SamplerMemory`, and torchdata's own state. A loader that lacks the last reads its epoch again, with
the same draws and from the same state of its dataset.
"""

import copy
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from jaxhooks import exact_json
from jaxhooks.data.draws import LoaderRandomStates
from jaxhooks.data.foreign import (
    forgetting_start,
    is_loader,
    is_stateful_loader,
    samplers_of,
    tell_epoch,
    why_inexact,
)
from jaxhooks.data.positions import Bookmark
from jaxhooks.data.samplers import SamplerMemory, samplers_without_state
from jaxhooks.exact_json import Json
from jaxhooks.extras import loaded

_DRAWS = "jaxhooks/draws"  # no loader's own state has that key
_SAMPLERS = "jaxhooks/samplers"


class TorchLoader:
    """A `DataLoader` or `StatefulDataLoader`, as one job reads it.

    Attributes:
        loader: the one that is iterated: the `given` one, or a copy whose workers tell their seeds.
        seeds: by worker, the seed from which it makes its next batch.
        has_run: `loader` has been iterated since `start_anew`.
    """

    def __init__(self, loader: Any) -> None:
        self.given = loader
        generators = _generators_of(loader)
        self.draws = LoaderRandomStates(generators)
        self.memory = SamplerMemory(loader, [*generators.values()])
        self.seeds: dict[int, int] = {}
        self.loader = loader
        self.has_run = False

    @staticmethod
    def can_read(loader: object) -> bool:
        """A loader of another library, with a state of its own, is left to that."""
        return is_stateful_loader(loader) or (is_loader(loader) and not _has_state(loader))

    def __len__(self) -> int:
        return len(self.given)

    def __iter__(self) -> "TorchPass":
        return TorchPass(self, None)

    def set_epoch(self, epoch: int) -> None:
        tell_epoch(self.given, epoch)
        if self.loader is not self.given and hasattr(self.loader, "set_epoch"):
            self.loader.set_epoch(epoch)

    def start_anew(self) -> None:
        """Has the next pass start workers of its own, which no other reader of the loader gets."""
        self.has_run = False
        self.seeds = {}
        self.loader = self.given
        if self.tracks_workers:
            self.loader = _without_iterator(self.given)
            self.loader.collate_fn = _CollateAndReseed(self.given.collate_fn)

    def close(self) -> None:
        """Ends its workers now. If the collector ended them, it would wait 5 s for each."""
        self.loader = self.given
        self.draws.give_back()

    @property
    def tracks_workers(self) -> bool:
        """Whether workers may have to start in the middle of their random numbers."""
        loader = self.given
        kinds = loaded("torch.utils.data", "DataLoader")
        kinds += loaded("torchdata.stateful_dataloader", "StatefulDataLoader")
        passes_batches_on = any(type(loader).__iter__ is kind.__iter__ for kind in kinds)
        may_go_on = is_stateful_loader(loader) or loader.persistent_workers
        return bool(loader.num_workers and may_go_on and passes_batches_on)

    @property
    def is_shared_by_turns(self) -> bool:
        """Whether its sampler gives the same global batches to any number of processes."""
        return isinstance(samplers_of(self.given)[-1], _distributed_samplers())


class TorchPass:
    """One epoch of a loader, from its beginning or from a bookmark with a state of `get_state`.

    Attributes:
        done: how many batches of the epoch lie before the next.
        jumps: whether its states lead straight to their batch, and not to the epoch's beginning.
    """

    def __init__(self, owner: TorchLoader, bookmark: Bookmark | None) -> None:
        self._owner = owner
        self._tracks_workers = owner.tracks_workers
        loader = owner.loader
        draws = owner.draws
        state = bookmark.state if bookmark else {}
        if isinstance(state, dict) and _SAMPLERS in state:
            state = dict(state)
            owner.memory.restore(state.pop(_SAMPLERS))
        self._attributes = owner.memory.read()
        self._note_samplers(self._attributes)
        saved = exact_json.decode(state)
        if bookmark and not (isinstance(saved, dict) and _DRAWS in saved):
            # Another source's state, or the loader's own alone, as older checkpoints have it.
            saved = {"loader": saved, "batches": bookmark.batches}
        if _DRAWS in saved:
            draws.set_states(saved[_DRAWS])
            owner.seeds = dict(saved["seeds"])
        elif not loader.persistent_workers:
            owner.seeds = {}
        self._at_start = {_DRAWS: draws.get_states(), "seeds": dict(owner.seeds)}
        self._is_first = not owner.has_run
        if loader.persistent_workers:
            self._at_start["has_workers"] = saved.get("has_workers", owner.has_run)
        self._mark = exact_json.encode(self._at_start)

        place = saved.get("loader")
        if place is not None and not _leads_to_its_batch(place, loader):
            place = place if _dataset_states(place, loader) else None  # nothing else holds those
        if place is not None and "now" in saved:
            owner.seeds = dict(saved["now"]["seeds"])
        self._iterator: Any = draws.call(self._begin, place, saved.get("datasets", {}))
        self._batches: Iterator[Any] = self._iterator
        self.done = 0
        if place is not None:
            self._batches = forgetting_start(self._iterator, loader)
            self.done = saved["batches"]
            self._mark = exact_json.encode(self._at_start | saved)
            if "now" in saved:
                draws.set_states(saved["now"]["draws"])
        self.jumps = False
        if is_stateful_loader(loader):
            now = self._iterator.state_dict()
            self.jumps = _leads_to_its_batch(now, loader)
            if place is None and not self.jumps and (datasets := _dataset_states(now, loader)):
                self._mark = encoded_state(self._at_start | {"datasets": datasets})
        self._interval = loader.snapshot_every_n_steps if self.jumps and loader.num_workers else 1
        self._move_mark()
        if self._is_first:
            self._note_samplers(owner.memory.read())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        batch = self._owner.draws.call(next, self._batches)
        if self._tracks_workers:
            batch, worker, seed = batch
            self._owner.seeds[worker] = seed
        self.done += 1
        if self._is_first and self.done == 1:  # a sampler that is a generator begins only here
            self._note_samplers(self._owner.memory.read())
        if self._interval > 1:  # only now and then does the loader know its workers' states
            self._move_mark()
        return batch

    def get_state(self) -> Json:
        """A state at or before the next batch. It says after how many batches it was taken."""
        self._move_mark()
        return self._mark | self._samplers

    def close(self) -> None:
        self._iterator = None
        self._batches = iter(())

    def _note_samplers(self, now: dict[str, Json]) -> None:
        """Has its states hold what the samplers began the epoch with, if `now` shows it to vary."""
        self._owner.memory.note_changes(now)
        state = self._owner.memory.state_of(self._attributes)
        self._samplers = {_SAMPLERS: state} if state else {}

    def _move_mark(self) -> None:
        if self.jumps and self._iterator is not None and self.done % self._interval == 0:
            now = {"draws": self._owner.draws.get_states(), "seeds": self._owner.seeds}
            place = {"batches": self.done, "loader": self._iterator.state_dict(), "now": now}
            self._mark = encoded_state(self._at_start | place)

    def _begin(self, place: Any, datasets: dict[int, Any]) -> Any:
        owner = self._owner
        loader = self._owner.loader
        if self._tracks_workers:
            start = owner.given.worker_init_fn
            loader.worker_init_fn = _StartWorker(start, dict(owner.seeds), datasets)
        elif datasets and not loader.num_workers:
            loader.dataset.load_state_dict(datasets[0])
        if place is not None:
            loader.load_state_dict(place)
        if loader.persistent_workers and owner.has_run:
            # A start of workers draws their seed. A resume starts them in any epoch, so all draw.
            _draw_seed(loader.generator)
        had_workers = self._at_start.get("has_workers") and not owner.has_run
        owner.has_run = True
        if had_workers and self._tracks_workers and place is None:
            return _start_as_if_running(loader)
        return iter(loader)


def _start_as_if_running(loader: Any) -> Any:
    """A loader that starts its workers iterates its sampler twice, and one that has them, once."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = getattr(loader, name)
    if not samplers_without_state(loader):
        return iter(loader)
    vars(loader)[name] = _EmptyAtFirst(sampler)
    try:
        return iter(loader)
    finally:
        vars(loader)[name] = sampler


class _EmptyAtFirst:
    """Stands for a sampler, but leaves it alone the first time that it is iterated."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._is_first = True

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        sampler = () if self._is_first else self._sampler
        self._is_first = False
        return iter(sampler)


def encoded_state(state: Any) -> Json:
    try:
        return exact_json.encode(state)
    except TypeError as error:
        raise TypeError(f"The state of the batches' iterator cannot be saved. {error}") from None


def _has_state(holder: object) -> bool:
    return hasattr(holder, "state_dict") or hasattr(holder, "get_state")


def _leads_to_its_batch(state: Any, loader: Any) -> bool:
    """Whether loading that state of torchdata's takes the loader to the batch that came next."""
    if not is_stateful_loader(loader) or why_inexact(loader):
        return False
    snapshot = state.get("_snapshot")  # which a loader has if it has workers
    if snapshot and not loader.snapshot_every_n_steps:
        return False
    if snapshot and _is_stream(loader):
        worker = snapshot["_worker_snapshots"]["worker_0"]
        states = worker["dataset_state"], worker["fetcher_state"]["dataset_iter_state"]
        return any(each is not None for each in states)
    if _is_stream(loader):
        return True
    main = snapshot["_main_snapshot"] if snapshot else state
    states = main["_index_sampler_state"], main["_sampler_iter_state"]
    if loader.batch_size is not None:  # torchdata batches the rows, and holds the sampler's states
        states = states[1].get("sampler_state"), states[1].get("sampler_iter_state")
    if any(each is not None for each in states):
        return True
    if samplers_without_state(loader):
        return False
    # The loader iterates such a sampler anew. PyTorch's own draw their order as the first time,
    # provided that they do so while the state is loaded.
    known = ["SequentialSampler", "DistributedSampler"]
    if snapshot or loader.batch_size is not None:
        known += ["RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"]
    return type(samplers_of(loader)[-1]) in loaded("torch.utils.data", *known)


def _dataset_states(state: Any, loader: Any) -> dict[int, Any]:
    """What that state of torchdata's holds, by worker, of a dataset that is read by index."""
    if not is_stateful_loader(loader) or _is_stream(loader):
        return {}
    parts = state["_snapshot"]["_worker_snapshots"] if "_snapshot" in state else {"worker_0": state}
    states = {int(name.removeprefix("worker_")): parts[name].get("dataset_state") for name in parts}
    return {worker: each for worker, each in states.items() if each is not None}


def _is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, loaded("torch.utils.data", "IterableDataset"))


def _distributed_samplers() -> tuple[type[Any], ...]:
    return loaded("torch.utils.data", "DistributedSampler")


def _generators_of(loader: Any) -> dict[str, Any]:
    """Each of PyTorch's generators that the loader may draw from, once."""
    torch = sys.modules["torch"]
    found = {"torch": torch.default_generator}
    for name, holder in (("sampler", samplers_of(loader)[-1]), ("loader", loader)):
        generator = getattr(holder, "generator", None)
        if isinstance(generator, torch.Generator) and generator not in found.values():
            found[f"{name}'s"] = generator
    return found


def _without_iterator(loader: Any) -> Any:
    """A copy that does not share the loader's workers, if it has persistent ones."""
    own = copy.copy(loader)
    vars(own).update(_iterator=None, _initial_iter_for_state_dict=False)
    return own


def _draw_seed(generator: Any = None) -> int:
    import torch

    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def _reseed(seed: int) -> None:
    import torch

    torch.default_generator.manual_seed(seed)
    np.random.seed(divmod(seed, 1 << 32))
    random.seed(seed)


@dataclass(frozen=True)
class _CollateAndReseed:
    """Runs in a worker. After each batch, one number is all of the worker's random state."""

    collate: Callable[[Any], Any]

    def __call__(self, rows: Any) -> tuple[Any, int, int]:
        import torch

        batch = self.collate(rows)
        worker = torch.utils.data.get_worker_info()
        assert worker is not None
        # From all three, so that a dataset which seeds one of them does not freeze the others.
        seed = _draw_seed() ^ random.getrandbits(63) ^ int(np.random.randint(1 << 31))
        _reseed(seed)
        return batch, worker.id, seed


@dataclass(frozen=True)
class _StartWorker:
    """Runs in a worker, and takes it to where the worker of that number was."""

    start: Callable[[int], None] | None
    seeds: dict[int, int]
    datasets: dict[int, Any]

    def __call__(self, worker: int) -> None:
        import torch

        if self.start is not None:
            self.start(worker)
        if worker in self.datasets:
            torch.utils.data.get_worker_info().dataset.load_state_dict(self.datasets[worker])
        if worker in self.seeds:
            _reseed(self.seeds[worker])


def without_padding(loader: Any) -> Any:
    """Returns `loader` less the repeated row with which a `DistributedSampler` evens out shares."""
    if not is_loader(loader):
        return loader
    samplers = samplers_of(loader)
    sampler = samplers[-1]
    if not isinstance(sampler, _distributed_samplers()):
        return loader
    if len(sampler) <= len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas)):
        return loader
    repeat = [*sampler][-1]  # a share has at most one, and has it last
    kept = []
    for picked in samplers[0]:
        if not np.ndim(picked):
            kept += [] if picked == repeat else [picked]
        elif [*picked] != [repeat]:
            kept.append([row for row in picked if row != repeat])
    own = _without_iterator(loader)
    vars(own)["sampler" if own.batch_sampler is None else "batch_sampler"] = kept
    return own
