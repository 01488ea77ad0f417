"""Runs each tracker's hooks in a thread of its own, so that an outage cannot stall or fail a run."""

import importlib
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from primus.callbacks import RunContext, Tracker, callbacks_of
from primus.config.convert import resolved
from primus.errors import Refusal
from primus.io.files import append_line
from primus.runs.folder import RunFolder
from primus.runs.result import Result, readable_config

FINISH_SECONDS = 45
"""How long all trackers together may take to catch up at the end. The launcher ends a rank 60 s after the result."""
MAX_BACKLOG = 100_000
"""The most steps that wait for one tracker, which bounds the memory that a hung one takes."""


class TrackerThread:
    """A queue of calls to one tracker, and the thread that makes them."""

    def __init__(self, tracker: Tracker, warn: Callable[[str], None]) -> None:
        self._tracker, self._warn, self._warned = tracker, warn, set[str]()
        self._queue: queue.SimpleQueue[tuple[str, tuple[Any, ...]] | None] = queue.SimpleQueue()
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
            self._queue.put((hook, arguments))

    def finish(self, deadline: float) -> None:
        """Waits for the queued calls, at the latest until that `time.monotonic()`."""
        self._queue.put(None)
        if self._thread.is_alive():
            self._thread.join(max(0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._warn_once("late", f"{self._tracker.title} did not finish in time")

    def _serve(self) -> None:
        for hook, arguments in iter(self._queue.get, None):
            try:
                getattr(self._tracker, hook)(*arguments)
            except (Exception, SystemExit) as error:
                # The error's own text is never shown, since it can quote a key or a secret URL.
                kind, outcome = type(error).__name__, "stopped" if hook == "on_start" else "failed"
                if hook not in self._warned:
                    print(*traceback.format_tb(error.__traceback__), kind, sep="", file=sys.stderr)
                self._warn_once(hook, f"Logging to {self._tracker.title} {outcome} ({kind} in {hook})")
                if hook == "on_start":
                    return

    def _warn_once(self, topic: str, problem: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._warn(f"{problem}; metrics.jsonl has every step.")


def finish_all(threads: Sequence[TrackerThread]) -> None:
    """Waits up to `FINISH_SECONDS` for the trackers to make their queued calls."""
    deadline = time.monotonic() + FINISH_SECONDS
    for each in threads:
        each.finish(deadline)


def report_exit(folder: RunFolder, result: Result) -> None:
    """Calls `on_exit` of the run's trackers. A launcher calls it once the ranks are gone and the result is written."""

    def warn(message: str) -> None:  # `announce` would print it too, and the launcher's stdout may be a JSON document
        append_line(folder.events_file, {"time": time.time(), "level": "warning", "message": message})

    if not (stored := readable_config(folder)):
        return
    config, threads = resolved(stored), list[TrackerThread]()
    try:
        callbacks = callbacks_of(config)
    except Refusal as error:
        warn(f"No tracker was told how the run ended. {error}")
        return
    for each in callbacks:
        if isinstance(each, Tracker) and type(each).on_exit is not Tracker.on_exit:
            threads.append(thread := TrackerThread(type(each)(), warn))
            thread.start()
            thread.call("on_exit", RunContext(config, folder.path, result.run_id, result.steps_done, 0, warn), result)
    finish_all(threads)
