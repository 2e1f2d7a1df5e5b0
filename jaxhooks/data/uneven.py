"""One pass over evaluation batches, which all processes take in step whatever their shares."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import keystr

from jaxhooks import exact_json
from jaxhooks.cluster.peers import Peers
from jaxhooks.data.shards import devices_per_share
from jaxhooks.data.sources import Source
from jaxhooks.errors import PeerError
from jaxhooks.evaluation.ragged import as_arrays, pad, rows_of

_END: Any = object()


@dataclass(frozen=True)
class Shares:
    """Yields this process's share of each batch, as `Ragged` where the devices cannot share it.

    `peers` is None if the mesh is all in this process.
    """

    source: Source
    steps: int | None
    mesh: Mesh
    peers: Peers | None

    def __iter__(self) -> Generator[Any]:
        with contextlib.closing(self._own()) as own:
            batches = self._alone(own) if self.peers is None else self._together(own, self.peers)
            first = next(batches, _END)
            if first is _END:
                raise ValueError(
                    "`batches` is empty, so there is nothing to evaluate. If it is an iterator or "
                    "a generator, or reads from one, it may be used up: pass a list, a dataset, or "
                    "a function that makes a new one, such as lambda done: make_batches()."
                )
            yield first
            yield from batches

    def _own(self) -> Generator[Any]:
        with contextlib.closing(self.source.open_all()) as reader:
            yield from itertools.islice(reader.iterator, self.steps)

    def _alone(self, own: Iterator[Any]) -> Iterator[Any]:
        devices = devices_per_share(self.mesh)
        for batch in own:
            rows = rows_of(batch)
            if rows and rows % devices:
                yield pad(batch, {jax.process_index(): rows}, self.mesh)
            elif rows != 0:
                yield batch

    def _together(self, own: Iterator[Any], peers: Peers) -> Iterator[Any]:
        devices, latest = devices_per_share(self.mesh), _END
        while True:
            batch, reports = _next_everywhere(own, peers)
            if not any(reports):
                return
            latest = latest if batch is _END else batch
            rows = {process: r["rows"] if r else 0 for process, r in enumerate(reports)}
            if set(rows.values()) == {0}:
                continue
            _check_alike(reports)
            if not all(reports):
                batch = _with_stand_ins(batch, latest, reports, peers)
            if None in rows.values() or (len(set(rows.values())) == 1 and not rows[0] % devices):
                yield batch
            else:
                yield pad(batch, rows, self.mesh)


def _next_everywhere(own: Iterator[Any], peers: Peers) -> tuple[Any, list[Any]]:
    """This process's next batch, and a report of each one's: None where the batches have ended."""
    try:
        batch = next(own, _END)
        report = None if batch is _END else {"rows": rows_of(batch), "form": _form(batch)}
    except Exception as error:
        peers.exchange({"error": f"{type(error).__name__}: {error}"})
        raise
    reports = peers.exchange(report)
    for process, report in enumerate(reports):
        if report and "error" in report:
            raise PeerError(f"Process {process} failed with {report['error']}")
    return batch, reports


def _form(batch: Any) -> str:
    def describe(leaf: Any) -> str:
        shape = ",".join(["rows", *map(str, leaf.shape[1:])]) if leaf.ndim else ""
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return f"{dtype}[{shape}]"

    entries = jax.tree.leaves_with_path(as_arrays(batch))
    return ", ".join(f"batch{keystr(path)}: {describe(leaf)}" for path, leaf in entries)


def _check_alike(reports: list[Any]) -> None:
    forms = {report["form"]: process for process, report in enumerate(reports) if report}
    if len(forms) > 1:
        found = " and ".join(f"process {process} has ({form})" for form, process in forms.items())
        raise ValueError(
            f"The processes' batches may differ only in their rows, but {found}. "
            "Pad the examples of all processes to the same shapes."
        )


def _with_stand_ins(batch: Any, latest: Any, reports: list[Any], peers: Peers) -> Any:
    """`batch`, or where the batches have ended one of no rows: the others need its devices."""
    sender = next(process for process, report in enumerate(reports) if report)
    message: dict[str, Any] = {"knows_structure": latest is not _END}
    if peers.index == sender:
        leaves, structure = jax.tree.flatten(batch)
        empty = [np.asarray(leaf)[:0] if np.ndim(leaf) else np.asarray(leaf) for leaf in leaves]
        message |= {"leaves": exact_json.encode(empty), "outline": _outline(structure)}
    messages = peers.exchange(message)
    leaves, outline = messages[sender]["leaves"], messages[sender]["outline"]
    if outline is None and not all(message["knows_structure"] for message in messages):
        raise ValueError(
            "A process has no batches, and cannot be told the form of one that is not made of "
            "dicts, lists and tuples. Have it yield one batch whose arrays have no rows."
        )
    if batch is not _END:
        return batch
    like = latest if outline is None else exact_json.decode(outline[0])
    return jax.tree.unflatten(jax.tree.structure(like), exact_json.decode(leaves))


def _outline(structure: Any) -> list[Any] | None:
    with contextlib.suppress(TypeError):
        outline = exact_json.encode(structure.unflatten([0] * structure.num_leaves))
        if jax.tree.structure(exact_json.decode(outline)) == structure:
            return [outline]
    return None
