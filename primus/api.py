"""Primus as a library. This is its one public module, and it imports no torch. See docs/guides/python.md."""

import math
import os
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import primus.jobs.export
import primus.jobs.run
import primus.jobs.status
import primus.jobs.sweep
from primus.backends.base import Backend
from primus.callbacks import Callback, RunContext, StepContext, Tracker
from primus.config.convert import plugin_settings
from primus.config.experiments import with_sweeper_params
from primus.config.groups import Catalog
from primus.config.overrides import expand
from primus.config.places import absolute
from primus.config.schema import Config, Request, RunConfig
from primus.config.sweeps import sweep_name, sweep_points
from primus.config.urls import local_path
from primus.data.base import DataSource
from primus.data.batches import IGNORED, Batch
from primus.data.loaders.base import Loader
from primus.errors import Refusal, RunFailure
from primus.families import Family
from primus.families.decoder import Decoder
from primus.families.diffusion import DiffusionFamily
from primus.jobs.run import POLL_SECONDS, Observer
from primus.jobs.search.compose import check_search, find_search
from primus.jobs.search.trials import run_search
from primus.jobs.status import ASK_SECONDS, observe
from primus.jobs.sweep import check_sweep
from primus.launchers import JobState, Launcher, Ticket
from primus.launchers.single_rank import run_rank
from primus.objectives import LanguageModel, Objective
from primus.objectives.context import BatchContext, PrepareContext
from primus.objectives.sampling import Completion
from primus.plan.branch import branch_request
from primus.plan.estimate import Plan
from primus.plan.requests import requests_for
from primus.plan.resolve import resolve
from primus.plugins import task_of
from primus.runs.folder import RunFolder
from primus.runs.metrics import steps_of
from primus.runs.result import Result
from primus.runs.steps import Wanted, step_meant
from primus.runs.sweep import runs_in
from primus.tasks import Task
from primus.training.engine import Samples
from primus.weights import ExportDtype
from primus.weights.export_options import ExportOptions
from primus.worker.rank import Rank

__all__ = [
    "IGNORED", "Backend", "Batch", "BatchContext", "Callback", "Completion", "Config", "DataSource", "Decoder",
    "DiffusionFamily", "Family", "JobState", "LanguageModel", "Launcher", "Loader", "Objective", "Observer", "Plan",
    "PrepareContext", "Rank", "Refusal", "Request", "Result", "Run", "RunConfig", "RunContext", "RunFailure", "Samples",
    "StepContext", "Task", "Ticket", "Tracker", "check", "check_sweep", "compose", "compose_branch", "compose_sweep",
    "execute", "execute_sweep", "launch", "open_run", "plan", "plugin_settings", "run_rank", "sweep"
]  # fmt: skip

Folders = Sequence[str | os.PathLike[str]]

check = resolve
execute = primus.jobs.run.run
execute_sweep = primus.jobs.sweep.run_sweep


def plan(overrides: Sequence[str] = (), *, config_dirs: Folders = (), config_name: str | None = None) -> Plan:
    """Returns what the run would cost, as `task=plan` does. It needs no GPU, and accepts a run that does not fit."""
    return check(compose([*_words(overrides), "task=plan"], config_dirs=config_dirs, config_name=config_name))


def launch(overrides: Sequence[str] = (), *, config_dirs: Folders = (), config_name: str | None = None) -> "Run":
    """Starts or queues a run, and returns without waiting for it. A run on this machine ends with this process."""
    return _start(check(compose(overrides, config_dirs=config_dirs, config_name=config_name)))


def _start(checked: Plan) -> "Run":
    if checked.config.dry_run or task_of(checked.config).answers_here(checked.config):
        raise Refusal("api.launch starts a run, and these overrides start none. Use api.plan, or api.check.")
    (run,) = _Background(partial(execute, checked)).runs()
    return run


def sweep(overrides: Sequence[str], *, config_dirs: Folders = (), config_name: str | None = None) -> list["Run"]:
    """Starts a sweep, as `-m` does, and returns its runs once each has its folder. Runs on this machine take turns.

    A search knows its runs only at its end, so this returns only then.
    """
    if search := find_search(_words(overrides), Catalog.with_dirs(config_dirs, config_name, multirun=True)):
        if search.config.dry_run:
            raise Refusal("api.sweep starts runs. Leave out dry_run=true.")
        check_search(search)
        return [Run(folder.path) for folder in runs_in(run_search(search, Observer())[0])]
    checked = check_sweep(
        compose_sweep(overrides, config_dirs=config_dirs, config_name=config_name), sweep_name(overrides)
    )
    if checked.makes_no_folder:
        raise Refusal("api.sweep starts runs. For plans, call api.plan for each point.")
    return _Background(partial(execute_sweep, checked)).runs()


def open_run(folder: str | os.PathLike[str]) -> "Run":
    if not RunFolder(path := _absolute(folder)).holds_run():
        raise Refusal(f"{folder} is not a run's folder. For a sweep, open one of its numbered folders.")
    return Run(path)


def compose(overrides: Sequence[str] = (), *, config_dirs: Folders = (), config_name: str | None = None) -> Request:
    """Merges the config groups, the site's file and the overrides into a request. It derives nothing yet."""
    if (name := sweep_name(_words(overrides))) is not None:
        raise Refusal(f"sweep={name} is several runs. Add -m.")
    catalog = Catalog.with_dirs(config_dirs, config_name)
    (request,) = requests_for(expand(overrides, catalog, multirun=False), catalog)
    if request.config.searches:
        raise Refusal(f"search={request.config.search.name} is several runs. Add -m, or search=none for one.")
    return request


def compose_branch(
    parent: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    step: Wanted = None,
    to: str | os.PathLike[str] | None = None,
) -> Request:
    """Returns the request for a branch: the parent's settings at that step, with the overrides."""
    folder, place = RunFolder(_absolute(parent)), _absolute(to) if to else None
    return branch_request(folder, step, place, _words(overrides))


def compose_sweep(
    overrides: Sequence[str], *, config_dirs: Folders = (), config_name: str | None = None
) -> list[Request]:
    catalog = Catalog.with_dirs(config_dirs, config_name, multirun=True)
    return requests_for(sweep_points(with_sweeper_params(_words(overrides), catalog), catalog), catalog)


@dataclass(frozen=True)
class Run:
    """A live or ended run. Everything about it is read from its folder."""

    path: Path
    _work: Future[Any] | None = field(default=None, repr=False, compare=False)

    @property
    def config(self) -> Config:
        return RunFolder(self.path).read_config()

    def result(self) -> Result:
        """Returns `result.json`, with the status that `status` shows, since a killed run cannot write its own."""
        return observe([RunFolder(self.path)])[0].result

    def metrics(self) -> list[dict[str, Any]]:
        """Returns the lines of `metrics.jsonl` so far."""
        return list(steps_of(RunFolder(self.path)))

    def wait(self, timeout_seconds: float | None = None) -> Self:
        """Waits until the run has ended, in whatever way. A `TimeoutError` or a Ctrl-C ends only the waiting."""
        deadline = time.monotonic() + (math.inf if timeout_seconds is None else timeout_seconds)
        folder = RunFolder(self.path)
        while (self._work and not self._work.done()) or observe([folder])[0].is_live:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"{self.path} has not ended after {timeout_seconds} seconds.")
            time.sleep(min(left, ASK_SECONDS if folder.ticket_file.exists() else POLL_SECONDS))
        if self._work:
            self._work.result()
        return self

    def cancel(self, *, now: bool = False) -> Self:
        """Asks the run to save and stop at the end of its step. With `now`, it stops at once and saves nothing."""
        primus.jobs.status.cancel([RunFolder(self.path)], at_once=now)
        return self

    def branch(
        self, overrides: Sequence[str] = (), *, step: Wanted = None, to: str | os.PathLike[str] | None = None
    ) -> "Run":
        """Starts a new run from one of this run's checkpoints, as the `branch` verb does, and returns the new run."""
        return _start(check(compose_branch(self.path, overrides, step=step, to=to)))

    def export(
        self,
        to: str | os.PathLike[str],
        *,
        step: Wanted = None,
        dtype: ExportDtype | None = None,
        allow_inexact: bool = False,
        merge: bool = False,
        original_keys: bool = False,
        warn: Callable[[str], None] = warnings.warn,
    ) -> int:
        """Writes the weights in Hugging Face's format, as the `export` verb does, and returns the step written."""
        options, path = ExportOptions(dtype, merge, original_keys), _absolute(to)
        meant = step_meant(folder := RunFolder(self.path), step, "--step ")
        number = None if step is None else meant  # the newest may be damaged, or have made way for a newer one
        return primus.jobs.export.export(folder, path, step=number, options=options, inexact=allow_inexact, warn=warn)


class _Background(Observer):
    """An observer that starts ranks and follows them in one thread, since Linux ends them when that thread ends."""

    def __init__(self, work: Callable[[Observer], object]) -> None:
        self._runs: Future[list[Run]] = Future()
        self._work: Future[object] = Future()
        threading.Thread(target=self._carry_out, args=[work], name="primus").start()

    def runs(self) -> list[Run]:
        return self._runs.result()

    def warn(self, text: str) -> None:
        warnings.warn(text, stacklevel=1)

    def starting(self, plan: Plan) -> None:
        for note in plan.notes:
            self.warn(note)

    def started(self, folder: RunFolder, job_id: str | None) -> None:
        if not self._runs.done():
            self._runs.set_result([Run(folder.path, self._work)])

    def ended(self, config: RunConfig, folder: RunFolder, result: Result) -> None:
        self.started(folder, None)  # a run that was complete already

    def sweep_recorded(self, folders: Sequence[RunFolder]) -> None:
        self._runs.set_result([Run(folder.path) for folder in folders])

    def _carry_out(self, work: Callable[[Observer], object]) -> None:
        try:
            self._work.set_result(work(self))
        except BaseException as error:
            (self._work if self._runs.done() else self._runs).set_exception(error)


def _words(overrides: Sequence[str]) -> Sequence[str]:
    if isinstance(overrides, str):
        raise Refusal('Give the overrides as a list, such as ["model=llama3_8b", "train.steps=3"].')
    return overrides


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(absolute(str(local_path(path))))
