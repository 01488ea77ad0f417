"""Reads the settings of a LoRA adapter's folder, as peft or `export` writes it."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from primus.config.schema import Config
from primus.errors import Refusal
from primus.io.files import read_json
from primus.runs.folder import RunFolder
from primus.weights.architectures import Settings, stored_settings
from primus.weights.snapshots import Files

ADAPTER_SETTINGS, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
OWN_BASE = "base"
"""The subfolder of an adapter's export that holds its base model, if peft could not load that from anywhere else."""
ROWS, TOKENS = "lora_rows", "lora_tokens"
"""The names, in a checkpoint, of what a LoRA adds to some tokens' embedding rows, and of the list of those tokens."""
MODEL_FILES = ("config.json", "generation_config.json", "model*.safetensors*")
_BEYOND_PLAIN_LORA = (
    *("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias"),
    *("layer_replication", "alora_invocation_tokens"),
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class Adapter:
    """What is needed to add a LoRA into its base model."""

    base: str
    """The name or folder of the base model."""
    revision: str | None
    scale: float
    is_transposed: bool
    """Whether the base stores its matrices as inputs by outputs, as GPT-2 does."""
    tokens: dict[str, list[int]] = field(default_factory=dict)
    """The tokens whose rows the adapter replaces, by the ending of the layer's name."""
    expert_weights: tuple[str, ...] = ()
    """The names of the two weights of routed experts that it adapts, in the order of their projections."""
    rank: int = 0

    def tokens_of(self, layer: str) -> list[int]:
        return next((tokens for ending, tokens in self.tokens.items() if layer.endswith(ending)), [])

    def base_files(self) -> Files:
        return Files("the adapter's base_model_name_or_path", self.base, self.revision, MODEL_FILES, (".",))

    def base_folder(self) -> Path:
        return self.base_files().folder()


def adapter_of(config: Config) -> Adapter:
    """Returns the settings of a run's LoRA. `base` is left empty, since the run's checkpoints name it."""
    return Adapter("", None, config.lora.scale, stored_settings(config.model).get("model_type") == "gpt2")


def read_adapter(folder: str | Path) -> Adapter | None:
    """Returns the adapter in a folder, or None unless the folder holds an adapter and no whole model.

    It refuses an adapter that is more than a plain LoRA, or whose base is missing.
    """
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
    if str(base).endswith(f"/{OWN_BASE}") and (file.parent / OWN_BASE).is_dir():  # it moves with the adapter
        base = str(file.parent / OWN_BASE)
    if not isinstance(base, str) or not base or RunFolder(Path(base)).holds_run():
        raise Refusal(f"{file} names no model of transformers as its base. Export its run again.")
    base = str(Path(base).absolute()) if os.path.isdir(base) else base  # noqa: PTH112
    if base == str(folder) or (Path(base).is_absolute() and not os.path.isdir(base)):  # noqa: PTH112
        raise Refusal(f"{file} names {base} as its base, and no model is there. Correct base_model_name_or_path.")
    scale = alpha / (rank**0.5 if settings.get("use_rslora") else rank)
    is_transposed, experts = bool(settings.get("fan_in_fan_out")), _expert_weights(file, settings)
    return Adapter(base, settings.get("revision"), scale, is_transposed, _tokens(file, settings), experts, rank)


def _expert_weights(file: Path, settings: Settings) -> tuple[str, ...]:
    """Returns the weights that peft's `target_parameters` names, which must be both of the routed experts'."""
    named = settings.get("target_parameters") or []
    found = {str(name).rpartition(".")[2] for name in named} if isinstance(named, list) else {str(named)}
    for weights in ((), ("gate_up_proj", "down_proj"), ("up_proj", "down_proj")):
        if found == set(weights):
            return weights
    raise Refusal(
        f"{file} has target_parameters named {', '.join(sorted(found))}, and Primus applies only those of routed "
        "experts, as gate_up_proj or up_proj together with down_proj. Merge it with peft, and give that model."
    )


def _tokens(file: Path, settings: Settings) -> dict[str, list[int]]:
    """Returns peft's `trainable_token_indices` by layer.

    A plain list is for the embedding, which is then the only layer that the adapter has rows for.
    """
    stated = settings.get("trainable_token_indices") or {}
    by_layer = stated if isinstance(stated, dict) else {"": stated}
    if not all(isinstance(ids, list) and all(type(each) is int for each in ids) for ids in by_layer.values()):
        raise Refusal(f"{file} has trainable_token_indices that are no lists of tokens. Save it again with peft.")
    return by_layer


def has_token_rows(checkpoint: Path) -> bool:
    """Returns whether a checkpoint's LoRA trains the rows of some tokens.

    Only torch can parse the checkpoint's index, so its bytes are searched.
    """
    return f".{ROWS}.".encode() in (checkpoint / ".metadata").read_bytes()


def model_below(folder: Path) -> Path:
    """Returns the folder of an adapter's base model, or the folder itself if it holds no adapter."""
    return model_below(adapter.base_folder()) if (adapter := read_adapter(folder)) else folder


def underlying_model(source: str) -> tuple[str, str | None] | None:
    """Returns the name or folder, and the revision, of an adapter's base model, or None if `source` is no adapter."""
    if not (adapter := read_adapter(source)):
        return None
    return underlying_model(adapter.base) or (adapter.base, adapter.revision)
