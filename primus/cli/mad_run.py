"""`mad run`: provides the image, then runs the recipes in turn and records each in `perf.csv`."""

import argparse
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from primus import api
from primus.cli.execution import outcome
from primus.cli.follow import Terminal
from primus.cli.mad_build import provide, show_commands, warn_of_unused
from primus.config.convert import updated
from primus.config.places import short_path
from primus.config.schema import Config, Request, RunConfig
from primus.errors import Refusal
from primus.hardware.detect import local_gpus
from primus.hardware.match import describe, lacks_its_gpu
from primus.jobs.run import makes_no_folder
from primus.jobs.status import cancel
from primus.launchers import Job
from primus.launchers.containers.engines import EngineUnavailable, image_id
from primus.mad import perf
from primus.mad.context import Context
from primus.mad.image import BuildFailure, Built, Image, Manifest, image_for, write_manifest
from primus.mad.recipes import Entry
from primus.plan.continuation import is_done
from primus.plan.estimate import Plan
from primus.plugins import task_of
from primus.reports.comparison import readable_speed
from primus.runs.folder import RunFolder
from primus.runs.result import Result, conclude, read_result
from primus.terminal import Output

_STYLE_OF = {"SUCCESS": "completed", "FAILURE": "failed", "SKIPPED": "skipped"}


@dataclass(frozen=True)
class Checked:
    """A recipe with its plan, or with the reason that it was refused."""

    entry: Entry
    plan: Plan | None = None
    refusal: str = ""
    is_for_another_gpu: bool = False


def run_all(
    entries: Sequence[Entry], context: Context, manifest: Manifest | None, flags: argparse.Namespace, output: Output
) -> Literal["succeeded", "failed", "interrupted"]:
    first = entries[0].config
    image = _image_to_provide(first, context, manifest, flags.registry)
    if not (image or manifest):
        warn_of_unused(first, context, flags, output)
    checked = [_check(entry, image) for entry in entries]
    if not any(each.plan for each in checked):
        nearest = min(checked, key=lambda each: each.is_for_another_gpu)
        lead = f"None of these {len(checked)} recipes can run. " if checked[1:] else ""
        raise Refusal(f"{lead}{nearest.entry.name}: {nearest.refusal}")
    if first.dry_run or not task_of(first).starts:
        if image and first.dry_run:
            show_commands(image, flags, output, rebuild=flags.clean_docker_cache)
        output.document([_answer(each, output) for each in checked])
        return "succeeded"

    perf.check_appendable(flags.output)
    try:
        built = (
            provide(image, flags, output, rebuild=flags.clean_docker_cache)
            if image
            else _given_image(checked, manifest)
        )
    except BuildFailure:
        for each in checked:
            perf.append(flags.output, _rows_without_a_run(each, Built()))
        raise
    if image and built.build_duration is not None:
        write_manifest(flags.manifest_output, entries, built, image, context)
    rows: list[perf.Row] = []
    for number, each in enumerate(checked, 1):
        output.say(f"\n[{number}/{len(checked)}] {each.entry.name}", "bold")
        new_rows, interrupted = _run_one(each, built, flags, output)
        perf.append(flags.output, new_rows)  # at once, so that a later kill loses no row
        rows += new_rows
        if interrupted:
            break
    _show_rows(rows, output)
    output.rows([("appended to", short_path(flags.output))])
    output.document(rows)
    if interrupted:
        return "interrupted"
    return "failed" if any(row["status"] == "FAILURE" for row in rows) else "succeeded"


def _image_to_provide(
    config: Config, context: Context, manifest: Manifest | None, registry: str | None
) -> Image | None:
    """Returns the image that must be built or shipped before the runs, or None.

    A manifest's image that was built only for this machine must still be brought to a cluster.
    """
    container = config.container
    if manifest and not config.runs_here and not container.archive:
        ours = image_for(updated(config, {"container.image": None}), context.build_arguments, registry)
        return ours if ours and ours.local_name == container.image else None
    return image_for(config, context.build_arguments, registry)


def _check(entry: Entry, image: Image | None) -> Checked:
    config = updated(entry.config, image.settings if image else {})
    if lacks_its_gpu(config) and config.starts_ranks:
        why = (
            f"it is for {config.hw.name.upper()}, and this machine has {describe(local_gpus())}. "
            "Choose another recipe, give the context a `slurm` key, or add --dry-run or rehearse=true."
        )
        return Checked(entry, refusal=why, is_for_another_gpu=True)
    try:
        plan = api.check(Request(config, entry.request.given, notes=entry.request.notes))
    except EngineUnavailable:
        raise
    except Refusal as refusal:
        return Checked(entry, refusal=str(refusal))
    if not makes_no_folder(plan.config) and is_done(plan.config):
        return Checked(
            entry, refusal=f"{plan.config.run.dir} already holds this run, completed. Choose another run.dir."
        )
    return Checked(entry, plan)


def _answer(checked: Checked, output: Output) -> object:
    output.say(f"\n{checked.entry.name}", "bold")
    if checked.plan:
        return {"name": checked.entry.name} | outcome(checked.plan, output)[0]
    output.say(f"refused: {checked.refusal}")
    return {"name": checked.entry.name, "status": "skipped", "reason": checked.refusal}


def _given_image(checked: Sequence[Checked], manifest: Manifest | None) -> Built:
    """Describes the image that the runs' config names, for the case in which none is built."""
    container = next(each.plan.config.container for each in checked if each.plan)
    if container.name == "none":
        return Built()
    if manifest and manifest.built.docker_image == container.image:
        return manifest.built
    sha = container.name != "apptainer" and image_id(container.name, container.image or "")
    return Built(container.image or "", docker_sha=sha or "")


def _run_one(checked: Checked, built: Built, flags: argparse.Namespace, output: Output) -> tuple[list[perf.Row], bool]:
    """Runs a recipe, and returns its rows for `perf.csv` and whether the user interrupted it."""
    if not (plan := checked.plan):
        output.say(f"{'Skipped' if checked.is_for_another_gpu else 'Refused'}: {checked.refusal}")
        return _rows_without_a_run(checked, built), False
    observer = _TimingTerminal(flags, as_json=output.as_json)
    try:
        result = api.execute(plan, observer)
    except Refusal as refusal:  # by sbatch, or for a missing image
        output.error(f"Refused: {refusal}")
        return _rows_without_a_run(checked, built), False
    status: perf.Status = "SUCCESS" if result.status == "completed" else "FAILURE"
    rows = perf.rows_for(checked.entry, plan.config, built, status, result, observer.seconds)
    request = RunFolder(Path(result.run_dir)).stop_request()
    return rows, request is not None and request.cause != "cancelled"


def _rows_without_a_run(checked: Checked, built: Built) -> list[perf.Row]:
    status: perf.Status = "SKIPPED" if checked.is_for_another_gpu else "FAILURE"
    return perf.rows_for(checked.entry, (checked.plan or checked.entry).config, built, status, Result())


def _show_rows(rows: Sequence[perf.Row], output: Output) -> None:
    table = [["recipe", "status", "per device", "metric"]]
    for row in rows:
        name = row["model"] + (" (rehearsal)" if row["tags"].endswith(",rehearsal") else "")
        figure = [readable_speed(row["performance"]), row["metric"]] if row["metric"] else ["", ""]
        table.append([name, row["status"], *figure])
    output.say()
    output.table(table, [_STYLE_OF[row["status"]] for row in rows], range(2, 3))


class _TimingTerminal(Terminal):
    """An observer that waits for every run, queued or not, and records how long it took, as madengine does."""

    def __init__(self, flags: argparse.Namespace, *, as_json: bool) -> None:
        super().__init__(as_json=as_json)
        self._flags, self.seconds = flags, 0.0

    def started(self, folder: RunFolder, job_id: str | None) -> None:
        super().started(folder, None)
        if job_id:
            self.say(f"Submitted as job {job_id}. Waiting for it.")

    def waits_for(self, config: RunConfig) -> bool:
        return True

    def follow(self, job: Job, config: RunConfig) -> Result:
        timed = _TimedJob(job, self._flags.timeout, self if self._flags.live_output else None)
        result = super().follow(timed, config)
        self.seconds += timed.seconds
        return result


class _TimedJob:
    """Wraps a job for `--timeout`, which does not count time in the queue, and `--live-output` of rank 0's log."""

    def __init__(self, job: Job, limit_seconds: int, echo: Output | None) -> None:
        self.folder, self.outlives_launcher = job.folder, job.outlives_launcher
        self._job, self._limit, self._echo = job, limit_seconds, echo
        self._started, self._timed_out, self._offset = 0.0, False, 0

    @property
    def seconds(self) -> float:
        return self._started and time.monotonic() - self._started

    def poll(self) -> Result | None:
        if not self._started and read_result(self.folder).status != "submitted":
            self._started = time.monotonic()
        result = self._job.poll()
        if self._echo and (log := self.folder.log_file(0)).exists():
            with log.open("rb") as file:
                file.seek(self._offset)
                lines = [line for line in file if result or line.endswith(b"\n")]
            self._offset += sum(map(len, lines))
            self._echo.lines((f"  | {line.decode(errors='replace').rstrip()}", "dim") for line in lines)
        if result and self._timed_out and result.status != "completed":
            return conclude(self.folder, "stopped", f"it ran past --timeout {self._limit}")
        if not result and not self._timed_out and 0 < self._limit < self.seconds:
            self._timed_out = True
            cancel([self.folder], at_once=True)
        return result
