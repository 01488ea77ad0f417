"""Starts one planned run and sees it to its end. It prints nothing: an `Observer` hears how it goes."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from primus.config.schema import Config, RunConfig
from primus.jobs.claim import Undo, claim_folder, folder_for
from primus.jobs.status import QueuedJob, observe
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
    """This one is silent, and leaves signals alone. The command line's shows it all."""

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
        """With the id, for a run that went into a queue."""

    def waits_for(self, config: RunConfig) -> bool:
        """Whether a queued run is followed to its end."""
        return config.launcher.wait

    def follow(self, job: Job, config: RunConfig) -> Result:
        while not (result := job.poll()):
            time.sleep(POLL_SECONDS)
        return result

    def ended(self, config: RunConfig, folder: RunFolder, result: Result) -> None:
        pass

    def sweep_recorded(self, folders: Sequence[RunFolder]) -> None:
        """Every point has its folder, and those for a queue are in it."""


def makes_no_folder(config: Config) -> bool:
    """Whether the command only answers, or works here, without a run's folder of its own."""
    return config.dry_run or config.rehearse or task_of(config).answers_here(config)


class _Watched:
    def __init__(self, job: Job, watch: Callable[[], None]) -> None:
        self.folder, self.outlives_launcher, self._job, self._watch = job.folder, job.outlives_launcher, job, watch

    def poll(self) -> Result | None:
        self._watch()
        return self._job.poll()


def run(plan: Plan, observer: Observer, *, watch: Callable[[], None] | None = None) -> Result:
    """`watch` is called again and again while the run is followed."""
    return _rehearse(plan, observer) if plan.config.rehearse else _run(plan, observer, watch)


def prepare_here(config: RunConfig, observer: Observer) -> None:
    """Broken data, or other data than a checkpoint was trained on, is refused before the folder is touched."""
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
    """Half of the steps, a save, and the other half in new processes from that save."""
    saved = _run(plan.changed({"train.steps": SAVE_AT}), observer)
    if saved.status != "completed":
        return saved
    observer.say(f"\nThe rehearsal now starts again, from its checkpoint of step {SAVE_AT}.\n", "bold")
    result = _run(dataclasses.replace(plan.changed({"run.dir": saved.run_dir}), notes=()), observer)
    if result.status == "completed":
        verdict = "The rehearsal trained, saved and resumed. Leave out rehearse=true for the real run."
        observer.say(f"\n{verdict}", "bold green")
    return result
