"""Gets a job's data ready, before torch is loaded. Rank 0 looks at the files, and all ranks tokenise what is missing.

They have no process group yet, so they talk through files in the attempt's folder.
"""

import contextlib
import heapq
import math
import os
import pickle
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from primus.config.schema import RunConfig
from primus.data.readers import lookups
from primus.errors import Stopped, counted
from primus.hardware.host import usable_cores
from primus.io.files import patiently, read_json, wait_for_file, write_atomically, write_json
from primus.plugins import source_of, task_of
from primus.runs.events import announce, report_progress
from primus.runs.folder import RunFolder
from primus.worker.signals import Signals

if TYPE_CHECKING:
    from primus.data.base import DataSummary
    from primus.data.text.parts import Part

_REPORT_SECONDS = 1
_DOING = "tokenising, in MB"


def prepare_together(config: RunConfig, folder: RunFolder, rank: int) -> "DataSummary | None":
    """Fills the data's cache, and returns what it holds. Every rank calls it.

    If any rank is told to stop while there is work left, all ranks raise `Stopped`.
    """
    if (source := source_of(config)).preprocesses_on is None and not source.opens_on_rank_0:
        return source.prepare(config, lambda done, total: None)
    preparer = _Preparer(config, folder, rank)
    return preparer.follow() if rank else preparer.lead()


class _Preparer:
    """One rank's part in the work. Rank 0 calls `lead`, and the others call `follow`."""

    def __init__(self, config: RunConfig, folder: RunFolder, rank: int) -> None:
        self._config, self._folder, self._rank, self._source = config, folder, rank, source_of(config)
        self._nodes, self._ranks_here = task_of(config).processes(config)
        self._size, self._reported = self._nodes * self._ranks_here, -math.inf

    def lead(self) -> "DataSummary | None":
        self._file("reports/0").parent.mkdir(parents=True, exist_ok=True)
        try:
            parts_by_rank = _divide(self._source.missing_parts(self._config), self._size)
            self._publish("work", parts_by_rank)
            if any(parts_by_rank):
                self._tokenise_together(parts_by_rank)
            with lookups.recording() as answers:
                summary = self._source.prepare(self._config, self._show)
                self._source.look_up(self._config)
        except Stopped:
            self._publish("outcome", None)
            raise
        if self._source.preprocesses_on:
            write_json(self._folder.caches_file, {"folders": list(summary.cache_dirs if summary else ())})
        if summary:
            self._mark(summary.cache_dirs)
        self._publish("outcome", (summary, answers))
        lookups.rely_on(answers)
        return summary

    def follow(self) -> "DataSummary | None":
        if parts := self._receive("work")[self._rank]:
            with contextlib.suppress(Stopped):
                self._tokenise(parts, self._report)
            write_json(self._file(f"reports/{self._rank}"), {"stopped" if Signals.received else "finished": True})
        if (outcome := self._receive("outcome")) is None:
            raise Stopped
        summary, answers = outcome
        if all(
            Path(each).is_dir() for each in (summary.cache_dirs if summary else ())
        ):  # otherwise nodes share no cache
            lookups.rely_on(answers)
        return self._source.prepare(self._config, lambda done, total: None)

    def _mark(self, folders: Sequence[str]) -> None:
        """Marks the caches as in use, so that they are not cleaned away."""
        from primus.data.cache.store import keep_for_a_run, mark_used  # with numpy

        if task_of(self._config).only_prepares:
            keep_for_a_run(folders)
            return
        for folder in folders:
            mark_used(Path(folder))

    def _tokenise_together(self, parts_by_rank: Sequence[Sequence["Part"]]) -> None:
        sizes = [sum(part.bytes for part in parts) for parts in parts_by_rank]
        files = sum(len(part.source.files) for parts in parts_by_rank for part in parts)
        doing = "Checking" if all(part.source.is_indexed for parts in parts_by_rank for part in parts) else "Tokenising"
        announce(self._folder, f"{doing} {counted(files, 'file')} on {counted(self._nodes, 'node')}.")
        done, working = [0] * self._size, {rank for rank, parts in enumerate(parts_by_rank) if rank and parts}

        def hear(done_here: int) -> None:
            done[0] = done_here
            for rank in list(working) if self._is_due else ():
                report = read_json(self._file(f"reports/{rank}")) or {}
                done[rank] = sizes[rank] if report.get("finished") else report.get("done", done[rank])
                if report.get("stopped"):
                    raise _stopped_at(sum(done), sum(sizes))
                if report.get("finished"):
                    working.remove(rank)
            self._show(sum(done), sum(sizes))

        self._tokenise(parts_by_rank[0], hear)
        for _ in patiently(lambda: not working):
            hear(sizes[0])
        report_progress(self._folder, _DOING, *[_megabytes(sum(sizes))] * 2)

    def _tokenise(self, parts: Sequence["Part"], on_bytes_read: Callable[[int], None]) -> None:
        from primus.data.text.workers import build_parts  # with numpy

        data = self._config.data
        cores = max(1, data.workers // self._ranks_here) if data.workers else usable_cores(self._ranks_here)
        build_parts(data, parts, cores, on_bytes_read)

    def _show(self, done: int, total: int) -> None:
        if Signals.received or (self._is_due and self._folder.stop_file.exists()):
            raise _stopped_at(done, total)
        if self._is_due:
            self._reported = time.monotonic()
            report_progress(self._folder, _DOING, done // 10**6, _megabytes(total))

    def _report(self, done: int) -> None:
        if Signals.received or (self._is_due and self._file("outcome").exists()):
            raise Stopped
        if self._is_due:
            self._reported = time.monotonic()
            write_json(self._file(f"reports/{self._rank}"), {"done": done})

    @property
    def _is_due(self) -> bool:
        return time.monotonic() - self._reported > _REPORT_SECONDS

    def _file(self, name: str) -> Path:
        return self._folder.attempt_dir(os.environ["PRIMUS_ATTEMPT"]) / "data" / name

    def _publish(self, name: str, value: object) -> None:
        if self._size > 1:
            write_atomically(self._file(name), pickle.dumps(value))

    def _receive(self, name: str) -> Any:
        wait_for_file(self._file(name))
        return pickle.loads(self._file(name).read_bytes())


def _divide(parts: Sequence["Part"], ranks: int) -> list[list["Part"]]:
    """Divides the parts among the ranks: from the largest down, each goes to the rank with the fewest bytes."""
    parts_by_rank: list[list[Part]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for part in sorted(parts, key=lambda each: -each.bytes):
        load, rank = loads[0]
        parts_by_rank[rank].append(part)
        heapq.heapreplace(loads, (load + part.bytes, rank))
    return parts_by_rank


def _stopped_at(done: int, total: int) -> Stopped:
    return Stopped(f"while tokenising, at {done // 10**6:,} of {_megabytes(total):,} MB; finished files are kept")


def _megabytes(size: int) -> int:
    return -(-size // 10**6)
