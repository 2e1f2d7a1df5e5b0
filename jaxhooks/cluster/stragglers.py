"""Finds a process that keeps the others waiting."""

import socket
import time
from collections import defaultdict
from typing import NamedTuple

from jaxhooks.cluster.peers import Peers
from jaxhooks.notices import notice

WINDOW_SECS = 10.0
_LEAST_LATENESS_SECS = 0.005  # below that, it is the network's jitter
_LEAST_SECS = 1.0
_LEAST_SHARE = 0.25


class Straggler(NamedTuple):
    process: int
    share: float  # of the time, that the others spent waiting for it


class Stragglers:
    """Charges the wait at each exchange to the process that came last."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._waits = defaultdict[int, float](float)
        self._since: float | None = None  # before the first look, starting takes its time
        peers.post("hosts", socket.gethostname())

    def charge(self, process: int, secs: float) -> None:
        if secs >= _LEAST_LATENESS_SECS:
            self._waits[process] += secs

    def find(self, *, is_last_look: bool = False) -> Straggler | None:
        """Looks for a process that keeps the others waiting: on the chief, and once a window.

        Each process is named only once.
        """
        now = time.monotonic()
        since = self._since
        if not self._peers.is_chief or (since and now - since < WINDOW_SECS and not is_last_look):
            return None
        waits = self._waits
        self._waits = defaultdict(float)
        self._since = now
        process = max(waits, key=waits.__getitem__, default=0)
        if not since or waits[process] < max(_LEAST_SECS, _LEAST_SHARE * (now - since)):
            return None
        host = self._peers.posts("hosts")[process]
        notice(
            "slow-process",
            f"Process {process} on {host} kept the others waiting for {waits[process]:.1f} s of "
            f"the last {now - since:.1f} s. Look at its batches, its hooks and its machine.",
            once=True,
            about=str(process),
        )
        return Straggler(process, min(1.0, waits[process] / (now - since)))
