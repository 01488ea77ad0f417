"""Starts one run by whichever launcher it names."""

from primus.config.schema import RunConfig
from primus.jobs.claim import claim_folder
from primus.launchers import Job
from primus.launchers.containers.engines import provide_image, require_image_files
from primus.launchers.local import LocalJob
from primus.launchers.slurm.script import uses_allocation
from primus.launchers.slurm.submit import AllocationJob, QueuedJob, submit
from primus.plan.resolve import Plan
from primus.runs.undo import Undo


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
    with Undo() as undo:  # sbatch needs the folder to exist, and may still refuse the job
        folder, lock = claim_folder(plan, undo=undo)
        undo.release_last(lock)
        submit(config, folder.path, [folder])
    return QueuedJob(folder)
