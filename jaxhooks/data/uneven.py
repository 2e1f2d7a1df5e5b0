"""One pass over batches, which all processes take in step however uneven their shares are."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxhooks import exact_json
from jaxhooks.cluster.peers import Peers
from jaxhooks.data.rows import devices_per_share, local_rows, rows_of, ways
from jaxhooks.data.share_checks import ShareCheck
from jaxhooks.data.splitting import WHOLE, Split, Splitting, require_same_values
from jaxhooks.devices.mesh import data_axis
from jaxhooks.errors import PeerError
from jaxhooks.exact_json import Json
from jaxhooks.trees import PyTree, TreeDef

_END: Any = object()


@functools.partial(jax.tree_util.register_dataclass, data_fields=["padded"], meta_fields=["rows"])
@dataclass(frozen=True)
class Ragged:
    """A padded batch. Its real rows are part of its structure, and so of its layout.

    Attributes:
        padded: the batch, with each process's share padded to one length.
        rows: for each process, its number and how many rows of its share are real.
    """

    padded: PyTree
    rows: tuple[tuple[int, int], ...]

    def real_rows(self, splitting: Splitting) -> PyTree:
        """While tracing, the batch without its padding."""
        mesh, length = splitting.mesh, splitting.rows(self.padded) or 0
        axes = splitting.share_axes(self.padded)
        shares = [local_rows(mesh, length, axes, process=each)[:rows] for each, rows in self.rows]
        real = np.unique(np.concatenate(shares))

        def cut(leaf: jax.Array, dim: int) -> Any:
            index, spec = (*[slice(None)] * dim, real), PartitionSpec(*[None] * dim, axes or None)
            if set(axes) & set(mesh.explicit_axes):
                whole = jax.sharding.reshard(leaf, PartitionSpec())[index]
                even = len(real) % ways(mesh, axes) == 0
                return jax.sharding.reshard(whole, spec) if even else whole
            # Inside a program the compiler can share out any number of rows.
            return jax.lax.with_sharding_constraint(leaf[index], spec)

        entries = splitting.of(self.padded)
        leaves = [leaf if split.dim is None else cut(leaf, split.dim) for leaf, split in entries]
        return jax.tree.unflatten(jax.tree.structure(self.padded), leaves)


def shares(
    own: Iterator[PyTree],
    splitting: Splitting,
    peers: Peers,
    check: ShareCheck,
    *,
    repeats_last: bool = False,
) -> Iterator[tuple[PyTree, Sequence[int] | None]]:
    """The batches that have rows anywhere, padded until every device has equally many.

    If any process has padded one, it comes with the real rows of each. One whose split arrays have
    no common number of rows, such as a graph, is never padded. A process whose batches have ended
    still lends its devices: with its last batch if it `repeats_last`, or else with a stand-in.
    """
    if peers.count == 1:  # the same, at the speed that tiny batches need
        devices = devices_per_share(splitting.mesh, (data_axis(splitting.mesh),))
        for batch in own:
            if splitting.is_default and (first := rows_of(batch)) and not first % devices:
                yield batch, None
            elif (real := splitting.rows(batch)) and real % devices:
                yield splitting.padded(batch, real + -real % devices), [real]
            elif real != 0:
                yield batch, None
        return
    for batch, rows in _in_step(own, splitting, peers, check, repeats_last):
        devices = devices_per_share(splitting.mesh, splitting.share_axes(batch))
        length = None if None in rows else max(rows) + -max(rows) % devices
        if length and min(rows) < length:
            yield splitting.padded(batch, length), rows
        else:
            yield batch, None


def _in_step(
    own: Iterator[PyTree], splitting: Splitting, peers: Peers, check: ShareCheck, repeats_last: bool
) -> Iterator[tuple[PyTree, list[Any]]]:
    """A batch, and every process's rows, for as long as any process has batches."""
    latest = _END
    while True:
        try:
            is_new = (batch := next(own, _END)) is not _END
            latest = batch if is_new else latest
            batch = latest if repeats_last else batch
            report = None if batch is _END else _report(batch, splitting, is_new=is_new)
            if report and is_new and not check.is_over:
                share = splitting.share_in(batch)
                report["share"] = check.report(share, [splitting.row_digests(batch)])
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
            if not check.is_over:
                check.judge([report and report.get("share") for report in reports])
            if not all(reports):
                batch = _with_stand_ins(batch, latest, reports, splitting, peers)
            yield batch, rows


def _report(batch: PyTree, splitting: Splitting, *, is_new: bool) -> Json:
    rows, entries = splitting.rows(batch), splitting.of(batch)

    def describe(leaf: Any, split: Split) -> str:
        leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        free = None if rows is None else split.dim
        shape = ",".join("rows" if dim == free else str(n) for dim, n in enumerate(leaf.shape))
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return f"{split.name}: {dtype}[{shape}]"

    return {
        "new": is_new,
        "rows": rows if is_new else 0,
        "form": ", ".join(describe(*entry) for entry in entries),
        "is_rigid": rows is None and any(np.ndim(leaf) for leaf, _ in entries),
        "checksums": splitting.checksums(batch) if is_new else {},
    }


def _check_alike(reports: list[Json]) -> None:
    given = {process: report for process, report in enumerate(reports) if report}
    new = [report for report in given.values() if report["new"]]
    rigid = next((report for report in new if report["is_rigid"]), None)
    if rigid and len(new) < len(reports):
        raise ValueError(
            f"Some process has no more batches, but another has ({rigid['form']}), which cannot "
            "be padded since it is not split by rows. Give every process equally many of those."
        )
    if len(forms := {report["form"]: process for process, report in given.items()}) > 1:
        found = " and ".join(f"process {process} has ({form})" for form, process in forms.items())
        fix = "Pad the examples of all processes to the same shapes."
        if rigid:
            fix = f"Those cannot be padded. {WHOLE}, if every process gives the same."
        raise ValueError(
            f"The processes' batches may differ only in their rows, but {found}. {fix}"
        )
    require_same_values([report["checksums"] for report in new])


def _with_stand_ins(
    batch: PyTree, latest: PyTree, reports: list[Json], splitting: Splitting, peers: Peers
) -> PyTree:
    """`batch`, or where the batches have ended one of no rows: the others need its devices."""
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
