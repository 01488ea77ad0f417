"""Starts one run by whichever launcher it names."""

import contextlib
import shutil
from collections.abc import Iterator

from primus.config.schema import RunConfig
from primus.dispatch.job import Job
from primus.dispatch.local import LocalJob
from primus.dispatch.record import claim_folder, folder_for
from primus.dispatch.slurm.script import uses_allocation
from primus.dispatch.slurm.submit import AllocationJob, QueuedJob, submit
from primus.errors import Refusal
from primus.plan.engines import provide_image, require_image_files
from primus.plan.settle import Plan
from primus.runs.folder import RunFolder


def is_queued(config: RunConfig) -> bool:
    return config.launcher.name == "slurm" and not uses_allocation(config)


def start(plan: Plan) -> Job:
    config = plan.config
    if uses_allocation(config):
        require_image_files(config.container)
        return AllocationJob(config, *claim_folder(plan))
    if not is_queued(config):
        provide_image(config.container)
        return LocalJob(config, *claim_folder(plan))
    with _undone_if_refused(folder_for(config)) as claimed:
        folder, lock = claim_folder(plan)
        claimed.append(folder)
        with lock:
            submit(config, folder.path, [folder])
    return QueuedJob(folder)


@contextlib.contextmanager
def _undone_if_refused(wanted: RunFolder) -> Iterator[list[RunFolder]]:
    """sbatch needs the folder to exist, and a job that it refuses should leave things as they were."""
    missing = [path for path in (wanted.path, *wanted.path.parents) if not path.exists()]
    records = (wanted.config_file, wanted.result_file, wanted.ticket_file)
    before = {path: path.read_bytes() if path.exists() else None for path in records}
    claimed: list[RunFolder] = []
    try:
        yield claimed
    except Refusal:
        for folder in claimed:
            if missing or folder != wanted:
                shutil.rmtree(folder.path)
                with contextlib.suppress(OSError):
                    for parent in missing[1:]:
                        parent.rmdir()
                continue
            for path, content in before.items():
                path.unlink(missing_ok=True) if content is None else path.write_bytes(content)
        raise
