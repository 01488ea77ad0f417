"""The settings of an adapter's folder, as peft or `export` writes it."""

import os
from dataclasses import dataclass
from pathlib import Path

from primus.config.schema import Config
from primus.errors import Refusal
from primus.runs.files import read_json
from primus.runs.folder import RunFolder
from primus.weights.architectures import stored_settings
from primus.weights.snapshots import Files

ADAPTER_SETTINGS, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MODEL_FILES = ("config.json", "generation_config.json", "model*.safetensors*")
_BEYOND_PLAIN_LORA = (
    *("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias", "target_parameters"),
    *("layer_replication", "trainable_token_indices", "alora_invocation_tokens"),
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class Adapter:
    base: str
    revision: str | None
    scale: float
    is_transposed: bool

    def base_files(self) -> Files:
        return Files("the adapter's base_model_name_or_path", self.base, self.revision, MODEL_FILES, (".",))

    def base_folder(self) -> Path:
        return self.base_files().folder()


def adapter_of(config: Config) -> Adapter:
    """A run's own. Its base is named by its checkpoints."""
    return Adapter("", None, config.lora.scale, stored_settings(config.model).get("model_type") == "gpt2")


def read_adapter(folder: str | Path) -> Adapter | None:
    """None for anything but a folder that holds an adapter and no model."""
    file = Path(folder, ADAPTER_SETTINGS)
    if not (file.is_absolute() and os.path.isfile(file)) or any(file.parent.glob("model*.safetensors")):  # noqa: PTH113
        return None
    settings = read_json(file) or {}
    rank, alpha, base = (settings.get(name) for name in ("r", "lora_alpha", "base_model_name_or_path"))
    if settings.get("peft_type") != "LORA" or not (rank and isinstance(rank, int) and isinstance(alpha, int | float)):
        raise Refusal(f"{file} does not describe a LoRA. Merge the adapter with peft, and give that model.")
    beyond = [name for name in _BEYOND_PLAIN_LORA if settings.get(name)]
    if str(settings.get("init_lora_weights")).startswith(_CHANGE_THE_BASE):
        beyond.append("init_lora_weights")
    if beyond:
        raise Refusal(f"{file} sets {beyond[0]}, which Primus does not apply. Merge it with peft, and give that model.")
    if not file.with_name(ADAPTER_WEIGHTS).is_file():
        raise Refusal(f"{folder} has no {ADAPTER_WEIGHTS}. Copy it, or save the adapter again with peft.")
    if not isinstance(base, str) or not base or RunFolder(Path(base)).holds_run():
        raise Refusal(f"{file} names no model of transformers as its base. Give the run that trained it instead.")
    base = str(Path(base).absolute()) if os.path.isdir(base) else base  # noqa: PTH112
    if base == str(folder) or (Path(base).is_absolute() and not os.path.isdir(base)):  # noqa: PTH112
        raise Refusal(f"{file} names {base} as its base, and no model is there. Correct base_model_name_or_path.")
    scale = alpha / (rank**0.5 if settings.get("use_rslora") else rank)
    return Adapter(base, settings.get("revision"), scale, bool(settings.get("fan_in_fan_out")))


def underlying_model(source: str) -> tuple[str, str | None] | None:
    """The name or folder, and the revision, of the model below an adapter; None for anything else."""
    if not (adapter := read_adapter(source)):
        return None
    return underlying_model(adapter.base) or (adapter.base, adapter.revision)
