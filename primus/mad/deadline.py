"""`--timeout`: ends a job that has run for too long."""

import time

from primus.jobs.status import cancel
from primus.launchers import Job
from primus.runs.result import Result, conclude, read_result


class TimedJob:
    """The clock starts when the job does, so a wait in the queue is not counted. 0 is no limit."""

    def __init__(self, job: Job, limit_seconds: int) -> None:
        self.folder, self.outlives_launcher = job.folder, job.outlives_launcher
        self._job, self._limit = job, limit_seconds
        self._started: float | None = None
        self.timed_out = False

    @property
    def seconds(self) -> float | None:
        return None if self._started is None else time.monotonic() - self._started

    def poll(self) -> Result | None:
        cause = f"it ran past --timeout {self._limit}"
        if self._started is None and read_result(self.folder).status != "submitted":
            self._started = time.monotonic()
        if result := self._job.poll():
            return (
                conclude(self.folder, "stopped", cause) if self.timed_out and result.status != "completed" else result
            )
        if self._limit and (self.seconds or 0) > self._limit and not self.timed_out:
            self.timed_out = True
            cancel([self.folder], at_once=True)
        return None
