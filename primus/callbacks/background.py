"""Runs each tracker's hooks in a thread of its own, so that an outage cannot stall or fail a run."""

import contextlib
import importlib
import queue
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from primus.callbacks import RunContext, Tracker, callbacks_of
from primus.config.convert import resolved
from primus.config.secrets import with_secrets_hidden
from primus.errors import Refusal
from primus.io.files import append_line
from primus.runs.checkpoints import Lease
from primus.runs.folder import RunFolder
from primus.runs.result import Result, readable_config

FINISH_SECONDS = 45
"""How long all trackers together may take to catch up at the end. The launcher ends a rank 60 s after the result."""
MAX_BACKLOG = 100_000
"""The most steps that wait for one tracker, which bounds the memory that a hung one takes."""
_MOST_CAUSES = 5


class TrackerThread:
    """A queue of calls to one tracker, and the thread that makes them."""

    def __init__(self, tracker: Tracker, warn: Callable[[str], None], log: Path) -> None:
        self._log = log
        self._tracker, self._warn, self._warned = tracker, warn, set[str]()
        self._queue: queue.SimpleQueue[Callable[[], bool] | None] = queue.SimpleQueue()
        self._waiting_lease: list[Lease] = []
        """The lease of the checkpoint whose call has not begun. Whichever thread pops it decides that call's fate."""
        self._thread = threading.Thread(target=self._serve, name=tracker.name, daemon=True)
        self._can_start = True

    def load_imports(self) -> None:
        """Imports the tracker's libraries in the calling thread. If that fails, the tracker never starts."""
        try:
            for module in self._tracker.imports:
                importlib.import_module(module)
        except Exception as error:
            self._can_start = False
            self._warn(f"{self._tracker.title} is off, since its library cannot be imported ({error}). Install it.")

    def start(self) -> None:
        if self._can_start:
            self._thread.start()

    def call(self, hook: str, *arguments: Any) -> None:
        """Queues a call of that hook, and returns at once."""
        if hook == "on_metrics" and self._queue.qsize() >= MAX_BACKLOG:
            self._warn_once("backlog", f"{self._tracker.title} is {MAX_BACKLOG:,} steps behind, and now misses steps")
        elif self._thread.is_alive():
            self._queue.put(lambda: self._make_call(hook, *arguments))

    def call_with_checkpoint(self, context: RunContext, path: Path) -> None:
        """Queues `on_checkpoint`, and keeps the checkpoint from being pruned until the hook has returned.

        It replaces an earlier call that has not begun, so that a slow tracker holds two checkpoints at most.
        """
        if type(self._tracker).on_checkpoint is Tracker.on_checkpoint or not self._thread.is_alive():
            return
        with contextlib.suppress(IndexError):
            self._waiting_lease.pop().release()
            self._warn_once(
                "checkpoint", f"{self._tracker.title} is slower than the saves, and misses some checkpoints"
            )
        self._waiting_lease = waiting = [Lease(path)]

        def make_call() -> bool:
            try:
                lease = waiting.pop()
            except IndexError:
                return True
            goes_on = self._make_call("on_checkpoint", context, path)
            lease.release()
            return goes_on

        self._queue.put(make_call)

    def finish(self, deadline: float) -> None:
        """Waits for the queued calls, at the latest until that `time.monotonic()`."""
        self._queue.put(None)
        if self._thread.is_alive():
            self._thread.join(max(0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._warn_once("late", f"{self._tracker.title} did not finish in time")

    def _serve(self) -> None:
        for make_call in iter(self._queue.get, None):
            if not make_call():
                return

    def _make_call(self, hook: str, *arguments: Any) -> bool:
        """Calls a hook, and returns whether the tracker is to get further calls."""
        try:
            getattr(self._tracker, hook)(*arguments)
        except (Exception, SystemExit) as error:
            # The error's own text is never shown, since it can quote a key or a secret URL.
            kind, outcome = type(error).__name__, "stopped" if hook == "on_start" else "failed"
            if hook not in self._warned:
                self._log_stack(hook, error)
            self._warn_once(
                hook, f"Logging to {self._tracker.title} {outcome} ({kind} in {hook}; see logs/{self._log.name})"
            )
            return hook != "on_start"
        return True

    def _log_stack(self, hook: str, error: BaseException) -> None:
        """Adds the error's stack to the log, with its type and those of its causes, and none of their text."""
        kinds, cause = [type(error).__name__], error
        while len(kinds) < _MOST_CAUSES and (earlier := cause.__cause__ or cause.__context__):
            kinds.append(type(cause := earlier).__name__)
        heading = f"Traceback of {self._tracker.title}'s {hook}, without the error's text, which may hold a secret:\n"
        with contextlib.suppress(OSError), self._log.open("a") as log:
            log.write("".join([heading, *traceback.format_tb(error.__traceback__), ", from ".join(kinds), "\n"]))

    def _warn_once(self, topic: str, problem: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._warn(f"{problem}; metrics.jsonl has every step.")


def finish_all(threads: Sequence[TrackerThread], seconds: float | None = None) -> None:
    """Waits for the trackers to make their queued calls, for those seconds at most, or else for `FINISH_SECONDS`."""
    deadline = time.monotonic() + (seconds or FINISH_SECONDS)
    for each in threads:
        each.finish(deadline)


def report_exit(folder: RunFolder, result: Result, seconds: float | None = None) -> None:
    """Calls `on_exit` of the run's trackers. A launcher calls it once the ranks are gone and the result is written.

    It never raises, since the launcher may still have to requeue the job.
    """

    def warn(message: str) -> None:  # `announce` would print it too, and the launcher's stdout may be a JSON document
        event = {"time": time.time(), "level": "warning", "message": with_secrets_hidden(message)}
        with contextlib.suppress(OSError):
            append_line(folder.events_file, event)

    if not (stored := readable_config(folder)):
        return
    try:
        config = resolved(stored)
        kinds = [type(each) for each in callbacks_of(config) if isinstance(each, Tracker)]
        threads = [
            TrackerThread(kind(), warn, folder.log_file(0)) for kind in kinds if kind.on_exit is not Tracker.on_exit
        ]
    except Exception as error:
        warn(f"No tracker was told how the run ended. {error if isinstance(error, Refusal) else type(error).__name__}")
        return
    for thread in threads:
        thread.start()
        thread.call("on_exit", RunContext(config, folder.path, result.run_id, result.steps_done, 0, warn), result)
    finish_all(threads, seconds)
