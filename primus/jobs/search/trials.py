"""Starts a search's trials, stops the hopeless ones and judges the rest. All its state is in its folder."""

import contextlib
import shlex
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from primus.config.places import short_path
from primus.errors import Refusal, RunFailure, counted
from primus.jobs.holds import hold_starting_step
from primus.jobs.pins import Pins
from primus.jobs.run import Observer, run
from primus.jobs.search.compose import Search, next_runnable, record_for, root_of, why_refused
from primus.jobs.search.study import Progress, Study, is_minimised
from primus.jobs.status import ASK_SECONDS, observe
from primus.jobs.undo import Undo
from primus.launchers import read_ticket, write_ticket
from primus.plan.estimate import Plan
from primus.plugins import launcher_of
from primus.runs.folder import FollowedFolder, RunFolder, StopRequest, create_new
from primus.runs.result import Result, read_result
from primus.runs.search import (
    PRUNED,
    Best,
    SearchRecord,
    search_file,
    write_search,
)
from primus.runs.sweep import points_file, runs_in, write_point, write_points

MAX_FALSE_STARTS = 10
"""The number of trials in a row that may fail to start. After that, the data or the cluster is taken to be at fault."""


def run_search(search: Search, observer: Observer) -> tuple[Path, SearchRecord]:
    """Runs the search until it has all its trials or is interrupted. Returns its folder and its record."""
    root, undo = root_of(search), Undo()
    undo.note_new_folders(root if search.config.run.dir else root.parent)
    if not search.config.run.dir:
        undo.note_made(root := create_new(root))
    root.mkdir(parents=True, exist_ok=True)
    with undo.lock(folder := FollowedFolder(root)):
        folder.stop_file.unlink(missing_ok=True)
        driver = _Driver(search, folder, observer)
        undo.remember(search_file(root), points_file(root))
        try:
            driver.run()
        except KeyboardInterrupt:
            place = shlex.quote(short_path(folder.path))
            observer.say(f"\nInterrupted. Trials in a queue go on; `cancel {place}` stops them.")
        except Refusal:
            with contextlib.nullcontext() if driver.record.trials else undo:
                raise
    return folder.path, driver.record


class _Driver:
    """The loop of a search.

    A trial is recorded before its folder is made, and judged from its folder, so a kill at any time loses no trial.
    """

    def __init__(self, search: Search, root: RunFolder, observer: Observer) -> None:
        self._search, self._root, self._observer = search, root, observer
        self.record = record_for(search, root.path)
        self._study = Study(search.space, search.config, len(self.record.trials) + len(self.record.refused))
        self._pins = Pins(runs_in(root.path))
        self._progress: dict[int, Progress] = {}
        self._is_interrupted = False
        self._false_starts: list[Refusal] = []

    def run(self) -> None:
        trials, settings = self.record.trials, self._search.config.search
        self._observer.say(f"Search in {short_path(self._root.path)}: {counted(settings.trials, 'trial')}", "bold")
        self._save()
        for number in self._recall():
            if not self._is_ending:
                self._start_again(number)
        while not self._is_ending:
            has_room = len(self._open) < self._search.config.launcher.parallel
            if has_room and len(trials) < settings.trials and not self.record.is_spent:
                self._start_another()
            elif self._open:
                time.sleep(ASK_SECONDS)
                self._look_at(self._open)
            else:
                return

    @property
    def _open(self) -> list[int]:
        """Returns the numbers of the trials that have no outcome yet."""
        return [number for number, trial in enumerate(self.record.trials) if not trial.outcome]

    @property
    def _is_ending(self) -> bool:
        return self._is_interrupted or self._root.stop_request() is not None

    def _folder(self, number: int) -> RunFolder:
        return RunFolder(self._root.path / str(number))

    def _recall(self) -> list[int]:
        """Tells the study of the earlier draws. Returns the trials that were interrupted."""
        for draw in self.record.refused:
            self._study.recall(draw)
            self._study.tell(draw)
        for number, trial in enumerate(self.record.trials):
            self._study.recall(trial)
            self._report(number)
            if trial.outcome:
                self._study.tell(trial)
        interrupted = [number for number in self._open if not self._needs_no_start(self._folder(number))]
        self._look_at([number for number in self._open if number not in interrupted])
        return interrupted

    def _needs_no_start(self, folder: RunFolder) -> bool:
        """Returns whether a trial is still queued or running, or has ended by itself."""
        if not folder.holds_run():
            return False
        if not read_ticket(folder) and (ticket := launcher_of(self._search.config).lost_ticket(folder)):
            write_ticket(folder, ticket)
        if (read_ticket(folder) or folder.is_locked()) and observe([folder])[0].is_live:
            return True
        status, request = read_result(folder).status, folder.stop_request()
        return status == "completed" or (request.cause == PRUNED if request else status == "failed")

    def _start_another(self) -> None:
        trials, refused = self.record.trials, self.record.refused
        before = len(refused)
        found = next_runnable(self._search, self._study, self._folder(len(trials)), refused, self._pins)
        if new := refused[before:]:
            points = counted(len(new), "point")
            self._observer.say(f"No trial is spent on {points} that cannot run, such as {why_refused(new[0])}", "dim")
        if found:
            trials.append(found[0])
        elif self._false_starts and not trials:
            raise self._false_starts[0]
        else:
            self.record.is_spent = True
            self._observer.warn(f"No other point can run, so the search ends with {counted(len(trials), 'trial')}.")
        self._save()
        if found:
            self._start(len(trials) - 1, found[1])

    def _start_again(self, number: int) -> None:
        try:
            plan = self._search.plan(self.record.trials[number], self._folder(number), self._pins)
        except Refusal as refusal:
            self._withdraw(number, refusal)
        else:
            self._start(number, plan)

    def _start(self, number: int, plan: Plan) -> None:
        try:
            self._launch(number, plan)
        except Refusal as refusal:  # by its data, or by the scheduler
            self._withdraw(number, refusal)
        else:
            self._false_starts = []

    def _withdraw(self, number: int, refusal: Refusal) -> None:
        """Takes back a trial that never began. Its point is not recorded as refused, since the cause may pass."""
        folder = self._folder(number)
        if folder.holds_run() or number != len(self.record.trials) - 1:
            raise refusal
        self._study.tell(draw := self.record.trials.pop())
        self._save()
        folder.point_file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            folder.logs.rmdir()
            folder.path.rmdir()
        self._false_starts.append(refusal)
        if len(self._false_starts) == MAX_FALSE_STARTS:
            raise refusal
        self._observer.warn(f"No trial is spent on {' '.join(draw.overrides)}: {refusal}")

    def _launch(self, number: int, plan: Plan) -> None:
        """Submits a trial to its queue, or runs it here and judges it when it has ended."""
        observer, trial = self._observer, self.record.trials[number]
        self._folder(number).logs.mkdir(parents=True, exist_ok=True)
        write_point(self._folder(number), [*self._search.shared, *trial.overrides])
        hold_starting_step(plan.config, self._root.path, lambda _: None)  # for the trials to come
        if launcher_of(plan.config).queues(plan.config):
            if not (number or self._false_starts):
                observer.starting(plan)
            observer.say(f"[{number}] {' '.join(trial.overrides)}: job {run(plan, Observer()).job_id}")
            return
        observer.say(f"\n[{number}] ", "bold")
        self._judge(number, run(plan, observer, watch=partial(self._prune_if_hopeless, number)))

    def _look_at(self, numbers: Sequence[int]) -> None:
        folders = list(map(self._folder, numbers))
        if gone := [each for each in folders if not each.holds_run()]:
            raise RunFailure(f"{gone[0].path} was moved or removed. `resume {self._root.path}` runs it again.")
        for number, seen in zip(numbers, observe(folders), strict=True):
            if seen.is_live:
                self._prune_if_hopeless(number)
            else:
                self._judge(number, seen.result)

    def _report(self, number: int) -> bool:
        """Reports a trial's progress to the study. Returns whether there is anything new to judge it by."""
        folder, trial = self._folder(number), self.record.trials[number]
        if number not in self._progress and folder.metrics_file.exists():
            with contextlib.suppress(Refusal):
                self._progress[number] = Progress(folder, max(read_result(folder).steps, 1), self.record.metric)
        parts = list(self._progress[number].new_parts()) if number in self._progress else []
        for part, value in parts:
            self._study.report(trial, part, value)
        return bool(parts) or (number in self._progress and self._progress[number].has_diverged)

    def _prune_if_hopeless(self, number: int) -> None:
        is_due = self._report(number) and self._search.config.search.prune and not self._folder(number).stop_request()
        if is_due and (self._progress[number].has_diverged or self._study.is_hopeless(self.record.trials[number])):
            self._folder(number).request_stop(StopRequest(PRUNED))

    def _judge(self, number: int, result: Result) -> None:
        """Records the outcome of a trial that has ended. A trial that was stopped with the whole search stays open."""
        trial, request = self.record.trials[number], self._folder(number).stop_request()
        is_pruned = request is not None and request.cause == PRUNED
        self._is_interrupted |= request is not None and not is_pruned and request.cause != "cancelled"
        if result.status == "completed" and result.diverged:
            trial.outcome = "diverged"
        elif result.status == "completed":
            trial.outcome, trial.value = "completed", getattr(result, self.record.metric)
        elif self._is_ending and not is_pruned:
            return
        else:
            trial.outcome = "pruned" if is_pruned else "stopped" if result.status == "stopped" else "failed"
            trial.reason = result.reason
        self._report(number)
        self._study.tell(trial)
        self._save()
        ending = trial.reason or trial.outcome if trial.value is None else f"{self.record.metric} {trial.value:.6g}"
        self._observer.say(f"[{number}] {' '.join(trial.overrides)}: {ending}", "bold")

    def _save(self) -> None:
        record, root = self.record, self._root.path
        if values := {number: each.value for number, each in enumerate(record.trials) if each.value is not None}:
            pick: Callable[..., int] = min if is_minimised(record.metric) else max
            best = pick(values, key=values.get)
            record.best = Best(best, values[best], self._search.command_of(record.trials[best]))
        write_search(root, record)
        write_points(root, [[*self._search.shared, *each.overrides] for each in record.trials])
