"""One rank's life: start, do the task, and leave either a final status or the reason why not."""

import contextlib
import faulthandler
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from primus.errors import Refusal, RunFailure
from primus.runs.checkpoints import remove_drafts
from primus.runs.events import RankError, record_error
from primus.runs.folder import RunFolder
from primus.worker.signals import StopRequest


def main(arguments: Sequence[str]) -> NoReturn:
    verb, folder = arguments[0], RunFolder(Path(arguments[1]))
    if verb == "export":
        from primus.worker.export import export_weights

        export_weights(folder, int(arguments[2]), Path(arguments[3]), arguments[4])
        _exit(0)
    run_rank(folder)


def run_rank(folder: RunFolder) -> NoReturn:
    stop = StopRequest()  # before the slow imports, so that an early signal is not fatal
    faulthandler.enable()
    attempt, rank = os.environ["PRIMUS_ATTEMPT"], int(os.environ["RANK"])
    try:
        _run(folder, attempt, stop)
    except Exception as error:
        report = _report(rank, error)
        with contextlib.suppress(OSError):
            if isinstance(error, OSError | RunFailure):
                remove_drafts(folder)  # on a full disk, this makes room to say so
            record_error(folder, attempt, report)
            traceback.print_exc()
        _exit(1)
    _exit(0)


def _run(folder: RunFolder, attempt: str, stop: StopRequest) -> None:
    config = folder.read_config()
    os.environ.setdefault("OMP_NUM_THREADS", str(_threads(config.gpus_per_node or 1)))
    from primus.worker.loop import train
    from primus.worker.world import join_world

    train(config, folder, join_world(config, folder, attempt), stop)


def _threads(ranks_here: int) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, cores // ranks_here)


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
