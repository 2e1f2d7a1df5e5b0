"""When to make recovery saves, which are there only so that a kill costs little."""

import math
from collections.abc import Sequence

import jax
from etils import epath

from jaxhooks.trees import total_bytes
from jaxhooks.workdir import files

KEPT = 2  # one may prove damaged
_LEAST_SECS_ON_DISK = 10.0
_LEAST_SECS_IN_BUCKET = 60.0
_TRAINING_OVER_WAITING = 100

# A guess of how long training waits for a save, until it has waited for one.
_SECS_A_LEAF = 100e-6
_SECS_A_BYTE = 1e-9


class RecoveryTimer:
    """Spaces saves so that training waits for them at most 1% of the time.

    Attributes:
        wait_secs: how long it waited for the last, in this start or an earlier one, or a guess.
    """

    def __init__(
        self, workdir: epath.Path, specs: Sequence[jax.ShapeDtypeStruct], wait_secs: float | None
    ) -> None:
        is_on_disk = files.system_of(workdir).can_rename_folders
        self._least_secs = _LEAST_SECS_ON_DISK if is_on_disk else _LEAST_SECS_IN_BUCKET
        own_bytes = total_bytes(specs) / jax.process_count()
        guess = len(specs) * _SECS_A_LEAF + own_bytes * _SECS_A_BYTE
        self.wait_secs = guess if wait_secs is None else wait_secs
        self._due_at = -math.inf

    def rings(self, now: float) -> bool:
        """Whether it is time for a save. The first call only starts the timer."""
        if now < self._due_at:
            return False
        is_running = self._due_at > -math.inf
        self._restart(now)
        return is_running

    def note_save(self, began: float, ended: float) -> None:
        """Training has waited for a save of any kind between those times."""
        self.wait_secs = ended - began
        self._restart(ended)

    def _restart(self, now: float) -> None:
        self._due_at = now + max(self._least_secs, _TRAINING_OVER_WAITING * self.wait_secs)
