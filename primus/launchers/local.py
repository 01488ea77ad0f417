"""Runs a job's ranks on this machine, and sees to it that they end together.

`torchrun` does the same job, but it imports torch before any rank starts, and kills the ranks
30 seconds after a Ctrl-C, which is too soon to save a large model.
"""

import subprocess
import time
import uuid
from typing import IO

from primus.config.schema import RunConfig
from primus.errors import Refusal, RunFailure
from primus.launchers.ranks import kill, record_silent_exit, start_rank
from primus.runs.events import recorded_errors
from primus.runs.folder import FollowedFolder, RunFolder
from primus.runs.result import Result, conclude, read_result, update_result

_EXIT_GRACE_SECONDS = 60
"""How long ranks may take to exit once the run has its final status."""


class LocalJob:
    outlives_launcher = False

    def __init__(self, config: RunConfig, folder: RunFolder, lock: IO[bytes]) -> None:
        self._followed, self._lock = FollowedFolder(folder.path), lock
        self.folder: RunFolder = self._followed
        self._attempt = uuid.uuid4().hex[:8]
        self._exit_deadline: float | None = None
        update_result(folder, status="running", attempt=self._attempt)
        ranks = config.world_size if config.needs_ranks else 1
        self._ranks: list[subprocess.Popen[bytes]] = []
        try:
            for rank in range(ranks):
                self._ranks.append(start_rank(config, folder, rank, self._attempt))
        except (Refusal, OSError) as error:
            for process in self._ranks:
                kill(process)
            with lock:
                conclude(folder, "failed", f"its ranks could not start: {error}")
            raise RunFailure(f"The ranks could not start: {error}") from None

    def poll(self) -> Result | None:
        if self._followed.is_gone:
            for process in self._ranks:
                kill(process)
            self._lock.close()
            raise RunFailure(
                f"{self.folder.path} was removed, or moved to another file system, while the run wrote in it. "
                "If it was moved, resume it where it is now."
            )
        ended = {rank: code for rank, process in enumerate(self._ranks) if (code := process.poll()) is not None}
        request = self.folder.stop_request()
        if not ended and not (request and request.at_once):
            return None
        result = read_result(self.folder)
        if result.is_final and ended and len(ended) < len(self._ranks):
            self._exit_deadline = self._exit_deadline or time.monotonic() + _EXIT_GRACE_SECONDS
            if time.monotonic() < self._exit_deadline:
                return None
        for process in self._ranks:
            kill(process)
        with self._lock:
            if result.is_final:
                return result
            if request and not ended:
                return conclude(self.folder, "stopped", f"{request.cause}, without saving")
            explained = {error.rank for error in recorded_errors(self.folder, self._attempt)}
            for rank in sorted(ended.keys() - explained):
                record_silent_exit(self.folder, self._attempt, rank, self._ranks[rank])
            return conclude(self.folder, "failed", str(recorded_errors(self.folder, self._attempt)[0]))
