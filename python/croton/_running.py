"""A job that is under way."""

import math
import os
import time
from contextlib import closing
from dataclasses import dataclass

from . import _croton, _display
from ._outcome import Outcome, Pass, passes_of

# How soon Ctrl-C is heeded, and how often progress is drawn.
_TICK_SECONDS = 0.1
_SECONDS_TO_STOP = 10

# These keep their sessions open, and are cancelled when Python exits. A standing cluster's are not.
_unfinished: set["RunningJob"] = set()


@dataclass(frozen=True, eq=False)
class Progress:
    """How far a job has come."""

    steps: int
    """The updates so far."""
    fraction: float
    """The share of its batches that are done, from 0 to 1."""
    passes: list[Pass]
    """Those that have ended since it was submitted."""


class RunningJob:
    """A job that `Session.submit` started.

    Until it ends, it owns the variables that it will set: they can be read, and a write raises
    `ConflictError`.
    """

    def __init__(self, handle: _croton.RunningJob, session: object, is_detached: bool) -> None:
        self._running, self._session = handle, session
        _unfinished.difference_update([job for job in list(_unfinished) if job.done])
        if not is_detached:
            _unfinished.add(self)

    @property
    def progress(self) -> Progress:
        """How far it has come."""
        step, fraction, passes = self._running.progress(0)
        return Progress(step, fraction, passes_of(passes))

    @property
    def done(self) -> bool:
        """Whether it has ended, in any way."""
        return self._running.done()

    def _has_ended_within(self, seconds: float) -> bool:
        try:
            return self._running.wait_for(round(seconds * 1000)) is not None
        except Exception:
            return True

    def cancel(self) -> None:
        """Asks it to stop. It then sets no variable, and `wait` raises `CancelledError`."""
        self._running.cancel()

    def _stop(self, patience: float = math.inf) -> None:
        """Cancels it, and waits until its variables are free. A further Ctrl-C ends the wait."""
        self.cancel()
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            if self._has_ended_within(_TICK_SECONDS):
                _unfinished.discard(self)
                return

    def _finish(self, progress: bool | None) -> Outcome:
        """Waits for its end. Ctrl-C cancels it."""
        try:
            return self.wait(progress=progress)
        except BaseException:
            self._stop()
            raise

    def wait(self, timeout: float | None = None, *, progress: bool | None = None) -> Outcome:
        """Waits for its end. After `timeout` seconds it raises `TimeoutError`, and the job goes on.

        `progress` says whether to show how it goes: by default, in a terminal or a notebook.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with closing(_display.chosen(progress)) as display:
            shown = 0
            while True:
                left = max(deadline - time.monotonic(), 0)
                outcome = self._running.wait_for(math.ceil(min(left, _TICK_SECONDS) * 1000))
                step, fraction, passes = self._running.progress(shown)
                display.show(step, fraction, passes_of(passes))
                shown += len(passes)
                if outcome is not None:
                    _unfinished.discard(self)
                    return Outcome(outcome)
                if left == 0:
                    raise TimeoutError(f"the job is still running, at step {step}")

    def __repr__(self) -> str:
        step, fraction, _ = self._running.progress(2**32)
        return f"RunningJob({'ended' if self.done else f'{fraction:.0%}'}, step {step})"


def stop_all(session: object = None) -> None:
    """Stops the jobs of a session, or of all. A job must not call into Python as that exits."""
    for job in list(_unfinished):
        if session in (None, job._session):
            job._stop(_SECONDS_TO_STOP)


os.register_at_fork(after_in_child=_unfinished.clear)
