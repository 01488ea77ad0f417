"""The keys that name a run's starting weights, and the files that they stand for."""

from pathlib import Path

from primus.config.keys import tagged
from primus.config.schema import RunConfig
from primus.config.schema.effects import STATE
from primus.weights.snapshots import Files, weight_files

LORA_KEYS = tuple(key for key in tagged(STATE) if key.startswith("lora."))
INIT_FROM, INIT_STEP, REVISION = "checkpoint.init_from", "checkpoint.init_step", "checkpoint.revision"


def pretrained_files(config: RunConfig) -> Files:
    return weight_files(config, INIT_FROM, config.checkpoint.init_from or "", config.checkpoint.revision)


def pretrained_folder(config: RunConfig) -> Path:
    """Returns the folder of the starting weights, and first downloads them if need be."""
    return pretrained_files(config).folder()


def code_files(config: RunConfig) -> Files:
    """Returns the Python files of a named model's repository."""
    source, checkpoint = config.model.hf.source or "", config.checkpoint
    revision = checkpoint.revision if checkpoint.init_from in (source, None) else None
    return Files("model", source, revision, ("config.json", "*.py"))


def code_folder(config: RunConfig) -> Path:
    """Returns the folder of a named model's code, and first downloads it if need be."""
    return code_files(config).folder()
