"""One pass over batches, which all processes take in step however uneven their shares are."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import keystr

from jaxhooks import exact_json
from jaxhooks.cluster.peers import Peers
from jaxhooks.data.rows import as_arrays, devices_per_share, padded
from jaxhooks.errors import PeerError
from jaxhooks.exact_json import Json
from jaxhooks.trees import PyTree, TreeDef

RowCount = Callable[[PyTree], int | None]

_END: Any = object()


def shares(
    own: Iterator[PyTree], count: RowCount, mesh: Mesh, peers: Peers, *, repeats_last: bool = False
) -> Iterator[tuple[PyTree, Sequence[int] | None]]:
    """The batches that have rows anywhere, padded until every device has equally many.

    If any process has padded one, it comes with the real rows of each. `count` gives a batch's
    rows, or None if it has only scalars. A process whose batches have ended still lends its
    devices: with its last batch if it `repeats_last`, and otherwise with a stand-in.
    """
    devices = devices_per_share(mesh)
    if peers.count == 1:  # the same, at the speed that tiny batches need
        for batch in own:
            if (real := count(batch)) and real % devices:
                yield padded(batch, real + -real % devices), [real]
            elif real != 0:
                yield batch, None
        return
    for batch, rows in _in_step(own, count, peers, repeats_last):
        length = None if None in rows else max(rows) + -max(rows) % devices
        yield (padded(batch, length), rows) if length and min(rows) < length else (batch, None)


def _in_step(
    own: Iterator[PyTree], count: RowCount, peers: Peers, repeats_last: bool
) -> Iterator[tuple[PyTree, list[Any]]]:
    """A batch, and every process's rows, for as long as any process has batches."""
    latest = _END
    while True:
        try:
            is_new = (batch := next(own, _END)) is not _END
            latest = batch if is_new else latest
            batch, real = latest if repeats_last else batch, count(batch) if is_new else 0
            report = None if batch is _END else {"new": is_new, "rows": real, "form": _form(batch)}
        except Exception as error:
            peers.exchange({"error": f"{type(error).__name__}: {error}"})
            raise
        reports = peers.exchange(report)
        for process, report in enumerate(reports):
            if report and "error" in report:
                raise PeerError(f"Process {process} failed with {report['error']}")
        if not any(report and report["new"] for report in reports):
            return
        rows = [report["rows"] if report else 0 for report in reports]
        if set(rows) != {0}:
            _check_alike(reports)
            yield batch if all(reports) else _with_stand_ins(batch, latest, reports, peers), rows


def _form(batch: PyTree) -> str:
    def describe(leaf: Any) -> str:
        shape = ",".join(["rows", *map(str, leaf.shape[1:])]) if leaf.ndim else ""
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return f"{dtype}[{shape}]"

    entries = jax.tree.leaves_with_path(as_arrays(batch))
    return ", ".join(f"batch{keystr(path)}: {describe(leaf)}" for path, leaf in entries)


def _check_alike(reports: list[Json]) -> None:
    forms = {report["form"]: process for process, report in enumerate(reports) if report}
    if len(forms) > 1:
        found = " and ".join(f"process {process} has ({form})" for form, process in forms.items())
        raise ValueError(
            f"The processes' batches may differ only in their rows, but {found}. "
            "Pad the examples of all processes to the same shapes."
        )


def _with_stand_ins(batch: PyTree, latest: PyTree, reports: list[Json], peers: Peers) -> PyTree:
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


def _outline(structure: TreeDef) -> list[Json] | None:
    with contextlib.suppress(TypeError):
        outline = exact_json.encode(structure.unflatten([0] * structure.num_leaves))
        if jax.tree.structure(exact_json.decode(outline)) == structure:
            return [outline]
    return None
