"""Starts one planned run and follows it to its end. It prints nothing, and tells an `Observer` how the run goes."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from primus.config.schema import Config, RunConfig
from primus.jobs.claim import claim_folder, folder_for
from primus.jobs.status import QueuedJob, observe
from primus.jobs.undo import Undo
from primus.launchers import Job, Ticket, write_ticket
from primus.plan.continuation import is_done, require_same_as_finished
from primus.plan.estimate import Plan
from primus.plan.inputs import require_trained_inputs
from primus.plan.rehearsal import SAVE_AT
from primus.plugins import launcher_of, source_of, task_of
from primus.runs.folder import RunFolder
from primus.runs.result import Result, mend_result
from primus.weights.downloads import Downloads

POLL_SECONDS = 0.1


class Observer:
    """The listener to a run's start and end.

    This base class is silent and leaves signals alone. The command line's subclass shows everything.
    """

    def say(self, text: str, style: str = "") -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def error(self, text: str) -> None:
        pass

    def starting(self, plan: Plan) -> None:
        pass

    def prepare_data(self, config: RunConfig) -> None:
        source_of(config).prepare(config, lambda done, total: None)

    def started(self, folder: RunFolder, job_id: str | None) -> None:
        """Hears that the run has started, or has gone into a queue as `job_id`."""

    def waits_for(self, config: RunConfig) -> bool:
        """Returns whether a queued run is followed to its end."""
        return config.launcher.wait

    def follow(self, job: Job, config: RunConfig) -> Result:
        while not (result := job.poll()):
            time.sleep(POLL_SECONDS)
        return result

    def ended(self, config: RunConfig, folder: RunFolder, result: Result) -> None:
        pass

    def sweep_recorded(self, folders: Sequence[RunFolder]) -> None:
        """Hears that every point of a sweep has its folder, and that those for a queue are submitted."""


def makes_no_folder(config: Config) -> bool:
    """Returns whether the command only answers or rehearses here, and so leaves no run in `run.dir`."""
    return config.dry_run or config.rehearse or task_of(config).answers_here(config)


class _Watched:
    def __init__(self, job: Job, watch: Callable[[], None]) -> None:
        self.folder, self.outlives_launcher, self._job, self._watch = job.folder, job.outlives_launcher, job, watch

    def poll(self) -> Result | None:
        self._watch()
        return self._job.poll()


def run(plan: Plan, observer: Observer, *, watch: Callable[[], None] | None = None) -> Result:
    """Starts the run and returns its result. `watch` is called repeatedly while the run is followed."""
    return _rehearse(plan, observer) if plan.config.rehearse else _run(plan, observer, watch)


def prepare_here(config: RunConfig, observer: Observer) -> None:
    """Prepares the data in this process if it can be, before the run's folder is touched.

    It refuses data that is broken, or is not what the run's checkpoint was trained on.
    """
    if config.uses_this_python and task_of(config).reads_data:
        observer.prepare_data(config)
        if source_of(config).preprocesses_on == "host":  # with the cache full, the comparison is exact
            require_trained_inputs(config)


def submit(config: RunConfig, root: Path, folders: Sequence[RunFolder]) -> list[Ticket]:
    tickets = launcher_of(config).submit(config, root, folders)
    for folder, ticket in zip(folders, tickets, strict=True):
        write_ticket(folder, dataclasses.replace(ticket, launcher=config.launcher.name))
    return tickets


def _run(plan: Plan, observer: Observer, watch: Callable[[], None] | None = None) -> Result:
    config, launcher = plan.config, launcher_of(plan.config)
    if is_done(config):
        require_same_as_finished(config, plan.given)
        result = mend_result(folder := folder_for(config))
        observer.say("This run is already complete. Raise train.steps to extend it.")
        observer.ended(config, folder, result)
        return result
    observer.starting(plan)
    prepare_here(config, observer)
    Downloads(observer.say, observer.warn).fetch(config)
    if launcher.queues(config):
        with Undo() as undo:  # the scheduler needs the folder to exist, and may still refuse the job
            folder, lock = claim_folder(plan, undo=undo)
            undo.release_last(lock)
            (ticket,) = submit(config, folder.path, [folder])
        job: Job = QueuedJob(folder)
        observer.started(job.folder, ticket.job_id)
        if not observer.waits_for(config):
            return observe([job.folder])[0].result
    else:
        launcher.prepare(config)
        job = launcher.start(config, *claim_folder(plan))
        observer.started(job.folder, None)
    result = observer.follow(_Watched(job, watch) if watch else job, config)
    observer.ended(config, job.folder, result)
    return result


def _rehearse(plan: Plan, observer: Observer) -> Result:
    """Runs half of the steps, saves, and resumes from that save in new processes for the other half."""
    saved = _run(plan.changed({"train.steps": SAVE_AT}), observer)
    if saved.status != "completed":
        return saved
    observer.say(f"\nThe rehearsal now starts again, from its checkpoint of step {SAVE_AT}.\n", "bold")
    result = _run(dataclasses.replace(plan.changed({"run.dir": saved.run_dir}), notes=()), observer)
    if result.status == "completed":
        verdict = "The rehearsal trained, saved and resumed. Leave out rehearse=true for the real run."
        observer.say(f"\n{verdict}", "bold green")
    return result
