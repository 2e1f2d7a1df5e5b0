"""Has all processes learn how a save went, and try a failed one again together."""

from collections.abc import Iterator

from jaxhooks.engine.assembly import Parts
from jaxhooks.engine.checkpointer import SaveOutcome


class Retrying:
    def __init__(self, parts: Parts) -> None:
        self._checkpointer, self._doing = parts.checkpointer, parts.stopwatch
        self._control, self._agreement = parts.control, parts.agreement

    def learn_of_save(self) -> None:
        """Waits for the save in flight. Afterwards all processes know how it went."""
        checkpointer = self._checkpointer
        with self._doing("saving", "waiting for a checkpoint to be committed"):
            outcome = checkpointer.wait()
        span = self._agreement.reach(outcome, bool(checkpointer.unsaved))
        (_, all_hold, *_), (worst, *_) = span
        with self._control.failing_on_error(may_save=False):
            checkpointer.conclude(worst, all_hold=bool(all_hold))
        if worst == SaveOutcome.HOPELESS:
            self._agreement.reach()

    def settle_earlier_save(self, *, is_stopping: bool) -> None:
        """A checkpoint that has failed goes before the next, since a rollback may need it."""
        self.learn_of_save()
        while self._checkpointer.unsaved:
            self.save_unsaved()
            self.learn_of_save()
            if not (is_stopping and self._checkpointer.unsaved) or self._wait_for_storage():
                return

    def tries(self) -> Iterator[bool]:
        """Waits for each try, and yields whether it is the last. Ends with the outage."""
        self.learn_of_save()
        while self._checkpointer.outage:
            yield self._wait_for_storage()
            self.learn_of_save()

    def is_due(self) -> bool:
        """Whether a job that trains on should try again now."""
        checkpointer = self._checkpointer
        if checkpointer.outage is None:
            return False
        has_news = self._agreement.is_so_anywhere(checkpointer.needs_attention)
        return has_news and not checkpointer.is_saving

    def is_last_try(self) -> bool:
        outage = self._checkpointer.outage
        return self._agreement.is_so_anywhere(outage is not None and outage.is_over)

    def save_unsaved(self) -> None:
        with self._doing("saving", "saving again"), self._control.failing_on_error(may_save=False):
            self._checkpointer.save_again()
        self._agreement.reach()

    def _wait_for_storage(self) -> bool:
        """Until it is time for the next try. Returns whether that is the last."""
        assert self._checkpointer.outage is not None
        with self._doing("saving", "waiting for storage to work again"):
            self._checkpointer.outage.sleep_until_due()
        return self.is_last_try()
