"""One pass over batches, which all processes take in step however uneven their shares are."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxhooks import exact_json
from jaxhooks.cluster.peers import Peers
from jaxhooks.data.ragged import Ragged
from jaxhooks.data.rows import rows_of, ways
from jaxhooks.data.share_checks import ShareCheck
from jaxhooks.data.splitting import WHOLE, Split, Splitting, require_same_values
from jaxhooks.devices.mesh import data_axis
from jaxhooks.errors import PeerError
from jaxhooks.exact_json import Json
from jaxhooks.trees import PyTree, TreeDef

_END: Any = object()


def shares(
    own: Iterator[PyTree], splitting: Splitting, peers: Peers, check: ShareCheck
) -> Iterator[PyTree]:
    """The batches that have rows anywhere, each as `Ragged` if the devices cannot share it equally.

    One whose split arrays have no common number of rows, such as a graph, is never padded. A
    process whose batches have ended still lends its devices, with a stand-in.
    """
    if peers.count == 1:  # the same, at the speed that tiny batches need
        devices = ways(splitting.mesh, (data_axis(splitting.mesh),))
        for batch in own:
            if splitting.is_default and (first := rows_of(batch)) and not first % devices:
                yield batch
                continue
            real = splitting.rows(batch)
            lacking = -(real or 0) % splitting.row_parts(batch)
            if real and lacking:
                padded = splitting.padded(batch, real + lacking)
                yield Ragged(padded, ((jax.process_index(), real),))
            elif real != 0:
                yield batch
        return
    for batch, rows in _in_step(own, splitting, peers, check):
        devices = splitting.row_parts(batch) // splitting.share_in(batch).count
        length = None if None in rows else max(rows) + -max(rows) % devices
        if length and min(rows) < length:
            yield Ragged(splitting.padded(batch, length), tuple(enumerate(rows)))
        else:
            yield batch


def _in_step(
    own: Iterator[PyTree], splitting: Splitting, peers: Peers, check: ShareCheck
) -> Iterator[tuple[PyTree, list[Any]]]:
    """A batch, and every process's rows, for as long as any process has batches."""
    latest = _END
    while True:
        try:
            batch = next(own, _END)
            report = None
            if batch is not _END:
                latest = batch
                report = _report(batch, splitting)
            if report and not check.is_over:
                share = splitting.share_in(batch)
                report["share"] = check.report(share, [splitting.row_digests(batch)])
        except Exception as error:
            peers.exchange({"error": f"{type(error).__name__}: {error}"})
            raise
        reports = peers.exchange(report)
        for process, report in enumerate(reports):
            if report and "error" in report:
                raise PeerError(f"Process {process} failed with {report['error']}")
        if not any(reports):
            return
        rows = [report["rows"] if report else 0 for report in reports]
        if set(rows) != {0}:
            _check_alike(reports)
            if not check.is_over:
                check.judge([report and report.get("share") for report in reports])
            if not all(reports):
                batch = _with_stand_ins(batch, latest, reports, splitting, peers)
            yield batch, rows


def _report(batch: PyTree, splitting: Splitting) -> Json:
    rows = splitting.rows(batch)
    entries = splitting.of(batch)

    def describe(leaf: Any, split: Split) -> str:
        leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        free = None if rows is None else split.dim
        shape = ",".join("rows" if dim == free else str(n) for dim, n in enumerate(leaf.shape))
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return f"{split.name}: {dtype}[{shape}]"

    return {
        "rows": rows,
        "form": ", ".join(describe(*entry) for entry in entries),
        "is_rigid": rows is None and any(np.ndim(leaf) for leaf, _ in entries),
        "checksums": splitting.checksums(batch),
    }


def _check_alike(reports: list[Json]) -> None:
    given = {process: report for process, report in enumerate(reports) if report}
    rigid = next((report for report in given.values() if report["is_rigid"]), None)
    if rigid and len(given) < len(reports):
        raise ValueError(
            f"Some process has no more batches, but another has ({rigid['form']}), which cannot "
            "be padded since it is not split by rows. Give every process equally many of those."
        )
    forms = {report["form"]: process for process, report in given.items()}
    if len(forms) > 1:
        found = " and ".join(f"process {process} has ({form})" for form, process in forms.items())
        fix = "Pad the examples of all processes to the same shapes."
        if rigid:
            fix = f"Those cannot be padded. {WHOLE}, if every process gives the same."
        raise ValueError(
            f"The processes' batches may differ only in their rows, but {found}. {fix}"
        )
    require_same_values([report["checksums"] for report in given.values()])


def _with_stand_ins(
    batch: PyTree, latest: PyTree, reports: list[Json], splitting: Splitting, peers: Peers
) -> PyTree:
    """Returns `batch`, or one of no rows if the batches have ended: the others need its devices."""
    sender = next(process for process, report in enumerate(reports) if report)
    message: dict[str, Any] = {"knows_structure": latest is not _END}
    if peers.index == sender:
        empty = [
            np.asarray(leaf) if split.dim is None else np.asarray(leaf).take([], split.dim)
            for leaf, split in splitting.of(batch)
        ]
        outline = _outline(jax.tree.structure(batch))
        message |= {"leaves": exact_json.encode(empty), "outline": outline}
    messages = peers.exchange(message)
    leaves = messages[sender]["leaves"]
    outline = messages[sender]["outline"]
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
