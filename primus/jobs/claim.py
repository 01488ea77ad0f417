"""Claims a run's folder and writes its config and its first result, before anything starts."""

import contextlib
import dataclasses
import functools
import time
import uuid
from pathlib import Path
from typing import IO

from primus.config.convert import updated
from primus.config.places import CODE_ROOT
from primus.config.schema import Config, RunConfig
from primus.data.chat.pinning import pinned_template
from primus.errors import Refusal
from primus.families import parameters
from primus.hardware.host import ask
from primus.io.files import write_atomically, write_json
from primus.jobs.branch import inherited, take_from_parent
from primus.jobs.holds import hold_starting_step
from primus.jobs.status import observe
from primus.jobs.undo import Undo
from primus.launchers import read_ticket
from primus.plan.branch import is_new_branch
from primus.plan.estimate import Plan, record
from primus.plan.timing import first_record
from primus.plugins import family_of, find, package_files, task_of
from primus.runs.checkpoints import TEMPLATE, checkpoint_dir
from primus.runs.config_file import find_config_damage
from primus.runs.events import read_changes
from primus.runs.folder import CONFIG, RunFolder, create_new, default_dir
from primus.runs.registry import register
from primus.runs.result import ORIGIN_FIELDS, Result, conclude, read_result, write_result
from primus.runs.sweep import is_sweep
from primus.runs.tuning import tuning_of


def folder_for(config: RunConfig) -> RunFolder:
    """Returns the folder that the run would go in, without creating it."""
    return RunFolder(Path(config.run.dir).expanduser().absolute() if config.run.dir else default_dir(config.run.name))


def claim_folder(plan: Plan, *, ask_scheduler: bool = True, undo: Undo | None = None) -> tuple[RunFolder, IO[bytes]]:
    """Creates or reopens the folder, and records the run as submitted. Returns the folder and its lock."""
    config, folder, undo = plan.config, folder_for(plan.config), undo or Undo()
    _check_usable(folder, config)
    plugins, template = package_files(config), config.data.template_sha256 and pinned_template(config)
    try:
        if config.run.dir is None:
            undo.note_new_folders(folder.path.parent)
            undo.note_made((folder := RunFolder(create_new(folder.path))).path)
        undo.make_folder(folder.logs)
        with contextlib.ExitStack() as until_claimed:
            lock = until_claimed.enter_context(undo.lock(folder))
            if ask_scheduler:
                _check_not_queued(folder)
            undo.remember(*_records(folder))
            branches = is_new_branch(config)
            _write_records(folder, plan, branches=branches)
            if branches:
                take_from_parent(folder, config, undo.note_new_file)
            _replace_plugins(folder, plugins, undo)
            if template:
                undo.remember(folder.path / TEMPLATE)
                write_atomically(folder.path / TEMPLATE, template.encode())
            if hold_starting_step(config, folder.path, undo.note_new_file) and plan.lease:
                plan.lease.release()
            until_claimed.pop_all()
    except OSError as error:
        raise Refusal(f"Cannot write in {folder.path}: {error.strerror}. Choose another run.dir.") from None
    register(folder)
    return folder, lock


def record_skipped(folder: RunFolder, config: Config, reason: str, undo: Undo | None = None) -> None:
    """Records that a point of a sweep cannot run. A folder that already has steps keeps its config and status."""
    undo = undo or Undo()
    undo.remember(*_records(folder))
    if folder.holds_work():
        with contextlib.suppress(Refusal):
            if (result := read_result(folder)).status != "completed":
                conclude(folder, result.status if result.is_final else "stopped", f"not started again: {reason}")
        return
    undo.make_folder(folder.logs)
    name = config.run.name or config.model.name
    write_result(folder, Result(status="skipped", reason=reason, name=name, run_dir=str(folder.path)))
    folder.write_config(config)


def _records(folder: RunFolder) -> list[Path]:
    """Returns the files that are written or removed before a run starts."""
    in_logs = [folder.origin_file, folder.first_config_file, folder.point_file, folder.ticket_file, folder.stop_file]
    return [folder.result_file, folder.config_file, *in_logs]


def _write_records(folder: RunFolder, plan: Plan, *, branches: bool) -> None:
    earlier = read_result(folder) if folder.holds_run() else Result()
    earlier = inherited(earlier, plan.config) if branches else earlier
    if folder.copied_from():
        earlier = dataclasses.replace(earlier, run_id="")
    undescribed = any(not (checkpoint_dir(folder, step) / CONFIG).exists() for step in folder.saved_steps())
    if undescribed and not folder.first_config_file.exists() and not find_config_damage(folder.config_file):
        write_atomically(folder.first_config_file, folder.config_file.read_bytes())
    folder.stop_file.unlink(missing_ok=True)
    folder.ticket_file.unlink(missing_ok=True)
    # The result goes first: a folder that has nothing else can still be claimed after a kill.
    result = write_result(folder, _submitted(earlier, folder, plan))
    origin = {name: getattr(result, name) for name in (*ORIGIN_FIELDS, "run_dir")}
    write_json(folder.origin_file, origin | {"inode": folder.path.stat().st_ino})
    folder.write_config(updated(plan.config, {"run.dir": str(folder.path), "format": "text"}))


def _replace_plugins(folder: RunFolder, files: dict[str, bytes], undo: Undo) -> None:
    for earlier in [each for each in folder.plugins.rglob("*") if each.is_file()]:
        undo.remember(earlier)
        earlier.unlink()
    for name, content in files.items():
        undo.make_folder((file := folder.plugins / name).parent)
        undo.remember(file)
        file.write_bytes(content)


def _check_usable(folder: RunFolder, config: RunConfig) -> None:
    if config.run.dir is None or not folder.holds_run():
        if config.run.dir is not None:
            if is_sweep(folder.path):
                raise Refusal(f"{folder.path} holds a sweep, which a run there would hide. Choose another run.dir.")
            folder.check_free()
        return
    if (earlier := task_of(folder.read_config())) is not task_of(config) and not earlier.only_prepares:
        raise Refusal(f"{folder.path} holds a run of task={earlier.name}. Choose another run.dir.")


def _check_not_queued(folder: RunFolder) -> None:
    if folder.holds_run() and (ticket := read_ticket(folder)) and (seen := observe([folder])[0]).is_live:
        launcher = find("launchers", ticket.launcher)
        raise Refusal(
            f"Another job is running in {folder.path}, or waiting to: {launcher.title} job {seen.result.job_id}. "
            "Wait for it, cancel it, or choose another run.dir."
        )


def _submitted(earlier: Result, folder: RunFolder, plan: Plan) -> Result:
    config, trains = plan.config, task_of(plan.config).trains
    return dataclasses.replace(
        earlier,
        status="submitted",
        reason=None,
        notes=[],
        diverged=False,
        name=config.run.name,
        run_id=earlier.run_id or uuid.uuid4().hex[:12],
        job_id=None,
        run_dir=str(folder.path),
        steps=config.train.steps if trains else 0,
        parameters=parameters(config.model),
        flops_per_token=family_of(config).flops(config)["flops_per_token"] if config.unit == "tokens" else None,
        even_routing=config.train.even_routing,
        rehearsal=config.rehearse,
        changes=read_changes(folder),
        diagnostics={},
        measurement={},
        plan=record(plan) if trains else {},
        tuning=dataclasses.asdict(first_record(plan, tuning_of(earlier))) if trains else {},
        given=earlier.given or sorted(() if earlier.steps_done else plan.given),
        git_commit=_git_commit(),
        started_at=earlier.started_at or time.time(),
        ended_at=None,
    )


@functools.cache
def _git_commit() -> str | None:
    """Returns the commit of Primus's checkout, with `-dirty` if tracked files have changed."""
    if not (CODE_ROOT / ".git").exists():
        return None
    describe = ["describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return ask(["git", "-C", str(CODE_ROOT), *describe], 10).stdout.strip() or None
