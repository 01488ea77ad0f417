"""Works out a run's real status. A job that is killed outright cannot record that in `result.json`."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from primus.errors import Refusal, RunFailure
from primus.launchers import JobState, SchedulerError, Ticket, read_ticket
from primus.plugins import find
from primus.runs.events import recorded_errors
from primus.runs.folder import FollowedFolder, RunFolder, StopRequest
from primus.runs.metrics import steps_from_end
from primus.runs.result import Result, Status, conclude, read_result

ASK_SECONDS = 3
"""The pause between two queries to the scheduler, which load it for every user of the cluster."""


@dataclass(frozen=True)
class Observation:
    folder: RunFolder
    result: Result
    is_live: bool
    """True if something may still write in the folder."""
    is_waiting: bool = False


class QueuedJob:
    """A submitted run, followed through its waits and requeues."""

    outlives_launcher = True

    def __init__(self, folder: RunFolder) -> None:
        self.folder: RunFolder = FollowedFolder(folder.path)
        self._next_query = 0.0

    def poll(self) -> Result | None:
        if time.monotonic() < self._next_query:
            return None
        self._next_query = time.monotonic() + ASK_SECONDS
        (seen,) = observe([self.folder])
        if seen.is_live:
            return None
        stored = read_result(self.folder)
        return stored if stored.is_final else conclude(self.folder, seen.result.status, seen.result.reason)


def observe(folders: Sequence[RunFolder]) -> list[Observation]:
    """Returns the real status of each run. It changes nothing, and asks each scheduler at most once."""
    results = list(map(_result_among_others if folders[1:] else read_result, folders))
    tickets = [
        None if result.status == "unreadable" else read_ticket(folder)
        for folder, result in zip(folders, results, strict=True)
    ]
    queued = [ticket if result.status != "completed" else None for ticket, result in zip(tickets, results, strict=True)]
    states: dict[str, dict[str, JobState] | SchedulerError] = {}
    for name, job_ids in _by_launcher(queued).items():
        try:
            states[name] = find("launchers", name).observe(job_ids)
        except SchedulerError as error:
            states[name] = error
    return [
        _queued(folder, result, ticket, states[ticket.launcher]) if ticket else _local(folder, result)
        for folder, result, ticket in zip(folders, results, queued, strict=True)
    ]


def cancel(folders: Sequence[RunFolder], *, at_once: bool) -> list[Observation]:
    """Asks the live runs to save and stop, and returns them. A job that has not started leaves the queue."""
    live = [seen for seen in observe(folders) if seen.is_live]
    for seen in live:
        seen.folder.request_stop(StopRequest("cancelled", at_once))
    # scancel gives the ranks only seconds, so a running job is left to end by itself.
    ended = {seen.folder: read_ticket(seen.folder) for seen in live if at_once or seen.is_waiting}
    for name, job_ids in _by_launcher(ended.values()).items():
        try:
            (launcher := find("launchers", name)).cancel(job_ids)
        except SchedulerError as error:
            raise RunFailure(f"{launcher.title} did not cancel the job: {error}") from None
    for seen in live:
        if seen.is_waiting and ended[seen.folder]:
            conclude(seen.folder, "stopped", "cancelled while it waited")
    return live


def _by_launcher(tickets: Iterable[Ticket | None]) -> dict[str, list[str]]:
    job_ids: dict[str, list[str]] = {}
    for ticket in filter(None, tickets):
        job_ids.setdefault(ticket.launcher, []).append(ticket.job_id)
    return job_ids


def _result_among_others(folder: RunFolder) -> Result:
    """Reads a result, or marks it as unreadable, so that one bad folder does not hide the others."""
    try:
        return read_result(folder)
    except Refusal as refusal:
        return Result(status="unreadable", reason=str(refusal), run_dir=str(folder.path))


def _local(folder: RunFolder, result: Result) -> Observation:
    """Observes a run that is not in a scheduler's queue, by its folder's lock."""
    if original := folder.copied_from():
        result = replace(result, job_id=None)
    if result.is_final:
        return Observation(folder, result, is_live=False)
    if folder.is_locked():
        return _seen(folder, result, result.status, result.reason)
    if original:
        return _seen(folder, result, "stopped", f"it is a copy, made while {original} was under way")
    if result.status == "submitted":
        if RunFolder(folder.path.parent).is_locked():  # its turn in a sweep is still to come
            return _seen(folder, result, "submitted", None)
        return _seen(folder, result, "stopped", "it was never started")
    if (again := read_result(folder)).is_final:  # it ended between the two looks
        return Observation(folder, again, is_live=False)
    return _seen(folder, result, "failed", _first_error(folder, result) or "its launcher was killed")


def _queued(
    folder: RunFolder, result: Result, ticket: Ticket, states: dict[str, JobState] | SchedulerError
) -> Observation:
    """Observes a run that was submitted to a scheduler, by what the scheduler says of its job."""
    result = replace(result, job_id=ticket.job_id)
    if isinstance(states, SchedulerError):
        unsure = f"as last recorded, since {find('launchers', ticket.launcher).title} does not answer ({states})"
        return Observation(folder, result, False) if result.is_final else _seen(folder, result, result.status, unsure)
    job = states.get(ticket.job_id)
    if job and not job.script.startswith(ticket.submission):
        job = None
    if job and not job.has_ended:
        if job.is_waiting:
            waits = [result.reason if result.status == "submitted" else "requeued", f"waiting ({job.reason})"]
            return _seen(folder, result, "submitted", "; ".join(filter(None, waits)))
        status = "running" if job.state == "RUNNING" and result.status == "submitted" else result.status
        return replace(_seen(folder, result, status, result.reason), is_live=True, is_waiting=False)
    if (result := replace(read_result(folder), job_id=ticket.job_id)).is_final:
        return Observation(folder, result, is_live=False)
    if folder.stop_request() or (job and job.state == "CANCELLED"):
        return _seen(folder, result, "stopped", "cancelled, without saving")
    ending = f"ended as {job.state}" if job else "is gone"
    lost = "" if Path(ticket.submission).exists() else ", which was moved or removed after the job was submitted"
    silent = f"job {ticket.job_id} {ending} and left no result; see {ticket.submission}{lost}"
    return _seen(folder, result, "failed", _first_error(folder, result) or silent)


def _seen(folder: RunFolder, result: Result, status: Status, reason: str | None) -> Observation:
    """Returns an observation with that status, and with the run's latest step and loss."""
    result = replace(result, status=status, reason=reason)
    if line := next(steps_from_end(folder), None):
        result = replace(result, steps_done=line["step"], final_loss=line["loss"])
    return Observation(folder, result, is_live=not result.is_final, is_waiting=status == "submitted")


def _first_error(folder: RunFolder, result: Result) -> str | None:
    errors = recorded_errors(folder, result.attempt) if result.attempt else []
    return str(errors[0]) if errors else None
