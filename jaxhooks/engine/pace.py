"""Tunes the length of a run from how long steps take. Pure, and it changes no number."""

_RUN_SECS = 0.2  # long enough to hide a dispatch, short enough to answer a signal at once
_MOST_RUN_SECS = 1.0
_SECS_A_CPU_BUFFER = 100 * 3.5e-6  # a hundred times what it adds to a dispatch
_GROWTH = 4
_LONGEST = 16_384


class Pace:
    """How long a run should be.

    On CPU a dispatch takes its time from the steps, so runs are longer if the state has many
    `cpu_buffers`: one for each leaf and device.

    Attributes:
        run_secs: the time that a run should take.
        length: how many steps the next run should have.
        step_secs: the recent time a step, or infinity until a run has finished.
    """

    def __init__(self, cpu_buffers: int) -> None:
        self.run_secs = min(max(_RUN_SECS, cpu_buffers * _SECS_A_CPU_BUFFER), _MOST_RUN_SECS)
        self.length = 1
        self.step_secs = float("inf")
        self._steps = self._secs = self._last_finished = 0.0

    def observe(self, steps: int, dispatched: float, finished: float) -> None:
        # A run that is read late seems quick, and the one before it slow: so average over both.
        began = max(dispatched, self._last_finished) if self._steps else dispatched
        self._steps = self._steps / 2 + steps
        self._secs = self._secs / 2 + finished - began
        self._last_finished = finished
        self.step_secs = self._secs / self._steps
        fitting = self.run_secs / self.step_secs if self.step_secs > 0 else _LONGEST
        self.length = max(1, int(min(fitting, self.length * _GROWTH, _LONGEST)))
