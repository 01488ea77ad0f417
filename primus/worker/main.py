"""One rank's life: start, do the task, and leave either a final status or the reason why not."""

import contextlib
import faulthandler
import gc
import io
import json
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, cast

from primus.backends import ExportOptions
from primus.config.schema import RunConfig
from primus.errors import Refusal, RunFailure, Stopped
from primus.launchers.slurm import batch_job
from primus.runs.checkpoints import remove_drafts, saved_steps
from primus.runs.events import RankError, announce, record_error
from primus.runs.files import write_atomically
from primus.runs.folder import FollowedFolder, RunFolder
from primus.runs.result import conclude
from primus.weights.source import download
from primus.worker.environment import prepare_environment
from primus.worker.watchdog import Signals, Watchdog


def main(arguments: Sequence[str]) -> NoReturn:
    verb, path, *rest = arguments
    match verb:
        case "run":
            run_rank(FollowedFolder(Path(path)))
        case "export":
            from primus.worker.export import export_weights

            export_weights(RunFolder(Path(path)), int(rest[0]), Path(rest[1]), ExportOptions(**json.loads(rest[2])))
            _exit(0)
        case "slurm-task":
            _exit(batch_job.run_task(Path(path)))
        case "slurm-finish":
            _exit(batch_job.finish(Path(path), int(rest[0])))
    sys.exit(f"{verb} is not something that a worker does.")


def run_rank(folder: RunFolder) -> NoReturn:
    signals = Signals()
    faulthandler.enable()
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")  # a file's name may be in any encoding
    attempt, rank = os.environ["PRIMUS_ATTEMPT"], int(os.environ["RANK"])
    try:
        _run(folder, attempt, rank, signals)
    except Exception as error:
        report = _report(rank, error)
        with contextlib.suppress(OSError):
            if isinstance(error, OSError | RunFailure):
                remove_drafts(folder)  # on a full disk, this makes room to say so
            record_error(folder, attempt, report)
            traceback.print_exc()
        _exit(1)
    _exit(0)


def _run(folder: RunFolder, attempt: str, rank: int, signals: Signals) -> None:
    config = prepare_environment(folder.read_config(), folder, rank)
    os.environ.setdefault("OMP_NUM_THREADS", str(_threads(config.gpus_per_node or 1)))
    if not config.is_diagnostic:
        _fetch_inputs(config, folder, rank)  # before the watchdog: a large corpus or model takes as long as it takes
    if config.task == "preprocess" and not config.needs_ranks:
        conclude(folder, "completed")
        return

    gc.disable()  # importing torch makes a million objects, and collecting among them is a fifth of its time
    watchdog = Watchdog(folder, attempt, rank, config.train.timeout_seconds)
    from primus.worker.kernel_cache import key_compiler_caches
    from primus.worker.recorder import Recorder
    from primus.worker.torch_api import require_private_api
    from primus.worker.world import join_world

    if not config.is_diagnostic:
        require_private_api(config)
        key_compiler_caches()
    world = join_world(config, folder, attempt)
    if config.is_diagnostic:
        from primus.worker.diagnose import diagnose as task
    elif config.task == "train":
        from primus.worker.loop import train as task
    else:
        from primus.worker.video import run_task as task
    if config.task != "train":  # the training loop collects at steps of its own choosing
        gc.freeze()
        gc.enable()
    try:
        task(config, folder, world, signals, watchdog)
    except Stopped as where:
        Recorder(config, folder, world).stop(str(where))


def _fetch_inputs(config: RunConfig, folder: RunFolder, rank: int) -> None:
    from primus.data.prepare import prepare_data  # numpy reads OMP_NUM_THREADS as it loads

    summary = prepare_data(config, lambda done, total: None)
    if summary and rank == 0:
        if summary.left_out:
            write_atomically(folder.logs / "left-out.txt", "".join(f"{file}\n" for file in summary.left_out))
        for note in () if config.uses_this_python else summary.notes:  # or the launcher has shown them
            announce(folder, note)
    if summary and config.task == "preprocess":
        announce(folder, f"The cache holds {summary.tokens:,} tokens.")
    download(config, with_weights=config.task != "preprocess" and not saved_steps(folder))


def _threads(ranks_here: int) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", 0))) or max(1, cores // ranks_here)


def _report(rank: int, error: Exception) -> RankError:
    if isinstance(error, Refusal | RunFailure):
        return RankError(rank, str(error))
    text = str(error).strip()
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return RankError(
            rank,
            f"out of memory ({text.splitlines()[0] if text else 'MemoryError'}). Lower train.local_batch_size, "
            "use train.activation_checkpoint=full, or shard over more ranks.",
        )
    first_line = text.partition("\n")[0]
    return RankError(rank, f"{type(error).__name__}: {first_line}", traceback.format_exc())


def _exit(status: int) -> NoReturn:
    """Without Python's clean-up, in which a process group whose peer is gone can wait for ever."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
