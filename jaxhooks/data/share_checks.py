"""Checks, on the first batches, that the processes give the rows that the mesh needs of each."""

import zlib
from collections.abc import Callable, Sequence

import numpy as np

from jaxhooks.data.rows import DataShard
from jaxhooks.exact_json import Json

FEWEST_ROWS_IN_COMMON = 2
_MOST_ROUNDS = 16
_SHARE = "jh.data_shard(mesh, batch_sharding)"

Identify = Callable[[], int | None]


class ShareCheck:
    """Checks the shares: each process makes a `report` of the same batches, and all `judge` them.

    Args:
        whole: where every process reads all rows, gives a number that stands for what it reads.
        evidence: how many different rows two shares must have in common to count as the same.
            With None, they may be the same.
    """

    def __init__(self, whole: Identify, evidence: int | None = None) -> None:
        self._whole = whole
        self._evidence = evidence
        self._rounds = 0
        self._checksum = 0
        self._different_rows: set[int] = set()

    @property
    def is_over(self) -> bool:
        return self._rounds >= _MOST_ROUNDS

    def report(self, share: DataShard, batches: Sequence[np.ndarray]) -> Json:
        """Sums up the next batches. `batches` has the digests of this process's rows of each."""
        for rows in batches:
            self._checksum = zlib.crc32(rows.tobytes(), self._checksum)
            different = np.unique(rows)
            is_all_alike = len(different) == 1 < len(rows)  # as in a benchmark
            if not is_all_alike:
                self._different_rows.update(different[: self._evidence or 0].tolist())
        return {
            "share": share.index,
            "checksum": self._checksum if any(map(len, batches)) else None,
            "different_rows": len(self._different_rows),
            "whole": self._whole(),
        }

    def judge(self, reports: Sequence[Json]) -> None:
        """Raises if the shares do not fit. A process that has no batch reports None."""
        given = {process: report for process, report in enumerate(reports) if report}
        wholes = {report["whole"]: process for process, report in given.items()}
        if len(wholes) > 1:
            first, second = sorted(wholes.values())[:2]
            raise ValueError(
                f"Processes {first} and {second} have other data, but jh.epochs and "
                "jh.global_batches need the same rows in the same order on every process, and "
                "pick each one's share themselves. Give all processes all rows and one seed. A "
                "PyTorch loader needs the same torch.manual_seed on each."
            )
        is_in_doubt = None in wholes and self._compare_shares(given)
        self._rounds = self._rounds + 1 if is_in_doubt else _MOST_ROUNDS

    def _compare_shares(self, reports: dict[int, Json]) -> bool:
        """Returns whether two shares are the same so far, but in too few rows to tell."""
        by_share: dict[int, int] = {}
        by_checksum: dict[int, int] = {}
        is_in_doubt = False
        for process, report in reports.items():
            if report["checksum"] is None:
                continue
            partner = by_share.setdefault(report["share"], process)
            if reports[partner]["checksum"] != report["checksum"]:
                raise ValueError(
                    f"The devices of processes {partner} and {process} hold the same rows of a "
                    "batch, but the two give different ones, so some would be lost. Have each "
                    f"process read the share that {_SHARE} names, with one seed for each share."
                )
            twin = by_checksum.setdefault(report["checksum"], process)
            if reports[twin]["share"] == report["share"] or self._evidence is None:
                continue
            if report["different_rows"] >= self._evidence:
                raise ValueError(
                    f"Processes {twin} and {process} give the same batches, but each must give its "
                    "own share of the rows, so every row would count more than once. Have each "
                    f"read the share that {_SHARE} names. Or, where all read whole batches, pass "
                    "jh.global_batches(batches), which gives each its rows. If the data itself "
                    "repeats its rows, as after np.repeat, shuffle it with one seed on all "
                    "processes before each takes its share."
                )
            is_in_doubt = True
        return is_in_doubt
