"""Launchers: where a run's ranks start."""

from typing import Protocol

from primus.runs.folder import RunFolder
from primus.runs.result import Result


class Job(Protocol):
    folder: RunFolder
    outlives_launcher: bool
    """If so, a signal to the launcher ends the following and not the run."""

    def poll(self) -> Result | None:
        """The final result, once nothing of the run is left running."""
