"""Refuses a job that the processes have set up differently, which would hang or diverge."""

import time
import uuid
from collections.abc import Mapping

from etils import epath

from jaxhooks.cluster.peers import Peers

VISIBLE_SECS = 30.0  # a network file system may take a while to show a new folder


def require_alike(peers: Peers, settings: Mapping[str, object]) -> None:
    """Raises on every process unless each of `settings` reads the same on all."""
    if peers.count == 1:
        return
    chiefs, *others = peers.exchange({name: str(value) for name, value in settings.items()})
    for process, theirs in enumerate(others, 1):
        for name, value in chiefs.items():
            if theirs.get(name) != value:
                raise ValueError(
                    f"Process 0 has {name}={value}, but process {process} has "
                    f"{name}={theirs.get(name)}. All must have the same settings and hooks. "
                    "A hook that should act on one host only can test ctx.is_chief."
                )


def require_shared(peers: Peers, workdir: epath.Path | None) -> None:
    """Raises on every process unless all see the files that process 0 puts in `workdir`."""
    if peers.count == 1 or workdir is None:
        return
    marker = workdir / f".shared-{uuid.uuid4().hex}"
    try:
        if peers.index == 0:
            workdir.mkdir(parents=True, exist_ok=True)
            marker.write_text("")
        seen = peers.exchange(_appears(workdir / peers.exchange(marker.name)[0]))
    finally:
        if peers.index == 0:
            marker.unlink(missing_ok=True)
    if not all(seen):
        raise ValueError(
            f"Process {seen.index(False)} does not see the files that process 0 writes in the "
            f"workdir {workdir}. Each host saves a part of every checkpoint, so use a folder that "
            "all of them share, such as gs://BUCKET/runs/a or one on a network file system."
        )


def _appears(path: epath.Path) -> bool:
    deadline = time.monotonic() + VISIBLE_SECS
    while not path.exists():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.2)
    return True
