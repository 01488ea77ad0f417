"""Runs one rank: it starts, does its task, and records either a final status or the error that ended it."""

import contextlib
import faulthandler
import gc
import io
import json
import os
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, cast

from primus.config.convert import resolved
from primus.config.secrets import with_secrets_hidden
from primus.data.tokenizer.resolve import pin_tokenizer
from primus.errors import Refusal, RunFailure, Stopped
from primus.hardware.host import raise_soft_limits, usable_cores
from primus.hardware.out_of_memory import exhausted_by
from primus.io.files import patiently
from primus.plan.libraries import library_problem
from primus.plugins import task_of, use_copies
from primus.runs.checkpoints import remove_drafts
from primus.runs.events import RankError, out_of_memory, record_error
from primus.runs.folder import FollowedFolder, RunFolder
from primus.runs.result import Status, conclude, read_result
from primus.runs.tuning import TIMED_STATUS
from primus.weights.export_options import ExportOptions
from primus.worker.rank import Rank
from primus.worker.signals import Signals
from primus.worker.startup.environment import prepare_environment
from primus.worker.watchdog import Watchdog


def main(arguments: Sequence[str]) -> NoReturn:
    """Runs a rank, or one of the jobs that need a process of their own: tokenising, converting or exporting."""
    verb, path, *rest = arguments
    if verb == "tokenise":
        from primus.data.text.workers import serve

        serve(int(path))
        _exit(0)
    if verb == "convert-tokenizer":
        from primus.worker.startup.convert_tokenizer import convert_tokenizer

        if not (trusts_code := json.loads(rest[1])):
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # importing it would take most of the time
        convert_tokenizer(Path(path), Path(rest[0]), trusts_code=trusts_code)
        _exit(0)
    use_copies(RunFolder(Path(path)).plugins)
    if verb == "run":
        run_rank(FollowedFolder(Path(path)))
    if verb == "export":
        from primus.worker.checkpoint.export import export_weights

        export_weights(RunFolder(Path(path)), int(rest[0]), Path(rest[1]), ExportOptions(**json.loads(rest[2])))
        _exit(0)
    sys.exit(f"{verb} is not something that a worker does.")


def run_rank(folder: RunFolder) -> NoReturn:
    """Does this rank's part of the run's task. It records any error in the folder, with secrets hidden."""
    signals = Signals()
    faulthandler.enable()
    raise_soft_limits()
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")  # a file's name may be in any encoding
    attempt, rank = os.environ["PRIMUS_ATTEMPT"], int(os.environ["RANK"])
    try:
        _run(folder, attempt, rank, signals)
    except Exception as error:
        report = _report(rank, error)
        report = replace(
            report, message=with_secrets_hidden(report.message), traceback=with_secrets_hidden(report.traceback)
        )
        with contextlib.suppress(OSError):
            if isinstance(error, OSError | RunFailure):
                remove_drafts(folder)  # on a full disk, this makes room for the error's file
            record_error(folder, attempt, report)
            sys.stderr.write(with_secrets_hidden(traceback.format_exc()))
        _exit(1)
    _exit(0)


def _run(folder: RunFolder, attempt: str, number: int, signals: Signals) -> None:
    config = prepare_environment(resolved(folder.read_config()), folder, number)
    os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores(config.gpus_per_node)))  # numpy reads it as it loads
    task = task_of(config)
    if problem := library_problem(config):
        raise RunFailure(problem)
    pin_tokenizer(config)
    try:
        task.prepare(config, folder, number)
    except Stopped as where:
        _end_without_world(folder, number, "stopped", f"{folder.stop_cause()} {where}")
        return
    if not config.needs_ranks:
        _end_without_world(folder, number, "completed")
        return
    gc.disable()  # importing torch makes a million objects, and collecting among them is a fifth of its time
    watchdog = Watchdog(folder, attempt, number, config.train.timeout_seconds)
    from primus.worker.startup.kernel_cache import key_compiler_caches
    from primus.worker.startup.torch_api import require_private_api
    from primus.worker.world import join_world

    if task.builds_model:
        require_private_api(config)
        key_compiler_caches()
    rank = Rank(config, folder, join_world(config, folder, attempt), signals, watchdog)
    if not task.trains:  # the training loop collects at steps of its own choosing
        gc.freeze()
        gc.enable()
    try:
        task.run(rank)
    except Stopped as where:
        rank.recorder.stop(str(where))
    if rank.has_timed:
        _exit(TIMED_STATUS)
    if not rank.recorder.has_ended:
        rank.recorder.end("completed")


def _end_without_world(folder: RunFolder, rank: int, status: Status, reason: str | None = None) -> None:
    """Ends a run whose ranks never formed a process group.

    Every rank waits until rank 0 has written the status, since a rank that exits before that counts as a failure.
    """
    if rank == 0:
        conclude(folder, status, reason)
    for _ in patiently(lambda: read_result(folder).is_final):
        continue


def _report(rank: int, error: Exception) -> RankError:
    """Turns an exception into what the user is shown. Only an unexpected error comes with its traceback."""
    memory = exhausted_by(error)
    if isinstance(error, Refusal | RunFailure):
        return RankError(rank, str(error), exhausted=memory[0] if memory else None)
    if memory:
        return out_of_memory(rank, *memory)
    first_line = str(error).strip().partition("\n")[0]
    return RankError(rank, f"{type(error).__name__}: {first_line}", traceback.format_exc())


def _exit(status: int) -> NoReturn:
    """Exits without Python's clean-up, in which a process group whose peer is gone can wait for ever."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
