"""Holds a run against the machine that it would start on."""

import dataclasses
import importlib.util
import os
import shutil
from pathlib import Path

from primus.config.schema import RunConfig
from primus.config.schema.machine import Hardware
from primus.errors import Refusal, one_of
from primus.hardware.detect import Gpu, local_gpus, mask_conflict
from primus.hardware.match import as_found, describe, gpus_for

AMD_DRIVER = Path("/dev/kfd")


def resolve_hardware(config: RunConfig) -> RunConfig:
    """Fills in the number of GPUs, and what `hw` leaves open or overstates, from the GPUs that are here."""
    hw, gpus = config.hw, _matching_gpus(config)
    if gpus and (hw.arch is None or config.task != "preflight"):  # a preflight reports a partition as a fault
        hw = as_found(hw, min(gpus, key=lambda gpu: gpu.memory_gib))
    if config.precision.name not in hw.precisions:
        raise Refusal(
            f"hw={hw.name}{f' ({hw.arch})' if hw.arch else ''} cannot run precision={config.precision.name}. "
            f"Use {one_of(hw.precisions)}."
        )
    return dataclasses.replace(config, hw=hw, gpus_per_node=config.gpus_per_node or len(gpus) or hw.gpus)


def hardware_notes(asked: Hardware, config: RunConfig) -> list[str]:
    """`asked` is the hardware before it was settled."""
    if asked.arch is None or asked == config.hw:
        return []
    return [
        f"hw={asked.name} has {asked.memory_gib or 0:.0f} GiB for each GPU, and this machine has "
        f"{describe(_matching_gpus(config))}. The plan and MFU are for what it has."
    ]


def why_not_here(config: RunConfig) -> str | None:
    """What keeps the run from starting on this machine, if anything does."""
    if config.launcher.name == "slurm":
        return _why_not_slurm(config)
    if not config.on_cpu and (conflict := mask_conflict()):
        return conflict
    gpus = _matching_gpus(config)
    if lacks_its_gpu(config):
        instead = "leave hw out to use them" if local_gpus() else "try model=llama3_tiny hw=cpu"
        return (
            f"hw={config.hw.name} is not what this machine has: found {describe(local_gpus())}. "
            f"Add dry_run=true to see what would run, task=plan to see if it fits, or rehearse=true to try it in "
            f"miniature on the CPU; submit it with launcher=slurm, or {instead}."
        )
    if config.nodes > 1:
        return f"nodes={config.nodes} needs a cluster, and launcher=local runs on this machine. Add launcher=slurm."
    if gpus and config.world_size > len(gpus):
        return (
            f"gpus_per_node={config.gpus_per_node} is more than this machine has: found {describe(gpus)}. "
            f"Use {len(gpus)} or fewer."
        )
    if config.container.name == "none" and not has_torch():
        return "This Python has no torch, so it can only launch. Add container=docker, or install requirements.txt."
    return None


def lacks_its_gpu(config: RunConfig) -> bool:
    """Whether the run would start on this machine, and is for a GPU that is not here."""
    if config.on_cpu or config.launcher.name != "local" or _matching_gpus(config):
        return False
    # A host with AMD's driver and no ROCm cannot say what it has. The image can, and its ranks check.
    in_image = config.container.name != "none" and config.hw.vendor == "amd"
    return not (in_image and not local_gpus() and AMD_DRIVER.exists())


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _why_not_slurm(config: RunConfig) -> str | None:
    if not shutil.which("sbatch"):
        return "launcher=slurm needs sbatch, and it is not on the PATH. Run this on the cluster's login node."
    allocated = int(os.environ.get("SLURM_JOB_NUM_NODES", config.nodes))
    if config.launcher.use_allocation and "SLURM_JOB_ID" in os.environ and config.nodes > allocated:
        return (
            f"nodes={config.nodes} is more than the {allocated} of the allocation that this shell is in. "
            "Use fewer, or launcher.use_allocation=false to submit a job of its own."
        )
    return None


def _matching_gpus(config: RunConfig) -> list[Gpu]:
    if config.on_cpu or config.launcher.name != "local":
        return []
    return gpus_for(config.hw, local_gpus())
