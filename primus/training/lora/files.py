"""Writes a language model's LoRA in peft's files, and reads such files as a model with the LoRA merged in."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.io.files import read_json
from primus.kernels.fused_loss import RowChanges
from primus.training.dequantise import open_model
from primus.training.expert_weights import EXPERT_DOWN
from primus.training.lora.expert_files import (
    as_peft_saves,
    changes_to_files,
    saved_factors,
    take_from_peft,
    without_experts,
)
from primus.training.lora.layers import lora_config
from primus.training.lora.merging import DOWN, PEFT_PREFIX, WHOLE_ROWS, Change, weight_changes
from primus.training.lora.token_rows import is_of_token_rows, saved_changes
from primus.training.saved_weights import SavedWeights, indexed_checkpoints
from primus.weights.adapter import ADAPTER_WEIGHTS, adapter_of, read_adapter
from primus.weights.architectures import stated_sizes, stored_settings
from primus.weights.base import Base
from primus.weights.tensor_names import ANY_EMBEDDING, ANY_HEAD


def write_adapter(
    config: RunConfig, weights: Mapping[str, Tensor], base: Base | None, to: Path, base_class: Any = None
) -> None:
    """Writes a LoRA's config and weights into `to`, as peft saves them.

    `weights` have the names of the layers of `transformers`, and any token rows in them are whole rows. `base_class`
    is given if the base is of another class than `AutoModelForCausalLM` builds for it.
    """
    layers = [name.removesuffix(DOWN) for name in weights if name.endswith(DOWN)]
    # Short names are what servers expect, but would also match routed experts and a vision tower.
    if not config.model.n_moe_layers and {"text_config", "vision_config"}.isdisjoint(stored_settings(config.model)):
        layers = sorted({name.rpartition(".")[2] for name in layers})
    options: dict[str, Any] = {"inference_mode": True, "fan_in_fan_out": adapter_of(config).is_transposed}
    options |= {"base_model_name_or_path": base.source, "revision": base.revision} if base else {}
    tensors = {name: each for name, each in without_experts(weights).items() if not is_of_token_rows(name)}
    if factors := saved_factors(weights):
        options["target_parameters"] = list(factors)
        tensors |= as_peft_saves(factors)
    if rows := _listed_apart(saved_changes(weights)):
        options["trainable_token_indices"] = {layer: each.tokens.tolist() for layer, each in rows.items()}
        tensors |= {layer + WHOLE_ROWS: each.values for layer, each in rows.items()}
    # `AutoPeftModel` builds the class that the task implies, and that of the mapping only if there is no task.
    named = base_class and {"base_model_class": base_class.__name__, "parent_library": base_class.__module__}
    settings = lora_config(config.lora, layers, task_type=None if named else "CAUSAL_LM", **options)
    settings.save_pretrained(to, auto_mapping_dict=named)
    tensors = {PEFT_PREFIX + name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, to / ADAPTER_WEIGHTS, metadata={"format": "pt"})


def _listed_apart(rows: dict[str, RowChanges]) -> dict[str, RowChanges]:
    """Returns the rows with the second layer's tokens listed backwards, or a single token listed twice.

    peft ties two layers with equal lists of tokens if the base's config says so, even where its files do not.
    """
    for layer, (tokens, values) in list(rows.items())[1:]:
        order = list(reversed(range(len(tokens)))) if len(tokens) > 1 else [0, 0]
        rows[layer] = RowChanges(tokens[order], values[order])
    return rows


def saved_adapter_layers(config: RunConfig) -> list[str]:
    """Returns the layers and modules of experts that have an adapter in any checkpoint that this run goes on from."""
    for run in (config.run.dir, config.checkpoint.init_from):
        for checkpoint in indexed_checkpoints(run):
            names = (name for name in SavedWeights(checkpoint) if name.endswith(DOWN) or f".{EXPERT_DOWN}" in name)
            return list(dict.fromkeys(name.rpartition(".lora_A")[0] for name in names))
    return []


def open_pretrained(folder: Path) -> dict[str, Any]:
    """Opens a language model's files like `open_model`. An adapter's folder opens as its base, with it merged in."""
    if not (adapter := read_adapter(folder)):
        return open_model(folder)
    files = open_pretrained(below := adapter.base_folder())
    tensors, name_in_files = load_file(folder / ADAPTER_WEIGHTS), _finder(files)
    of_experts = take_from_peft(tensors, adapter.expert_weights, adapter.rank) if adapter.expert_weights else {}
    changes = {name_in_files(name): change for name, change in weight_changes(tensors, adapter).items()}
    changes |= changes_to_files(of_experts, adapter.scale, files)
    if adapter.tokens and stated_sizes(read_json(below / "config.json") or {}).get("tie_embeddings"):
        for name in list(filter(ANY_EMBEDDING.fullmatch, changes)):  # the files may repeat a tied table
            changes = dict.fromkeys(filter(ANY_HEAD.fullmatch, files), changes[name]) | changes
    return files | {name: _Merged(files[name], change) for name, change in changes.items()}


def _finder(files: Collection[str]) -> Callable[[str], str]:
    """Returns a function that finds a weight's name in the files, whose prefixes may differ from its class's."""

    def within_model(name: str) -> str:
        found = re.search(r"\.\d+\..*", name)
        return found[0] if found else ".".join(name.split(".")[-2:])

    alike = defaultdict(list)
    for each in files:
        alike[within_model(each)].append(each)

    def find(name: str) -> str:
        if name in files:
            return name
        if not (candidates := alike[within_model(name)]):
            raise RunFailure(f"the adapter is for {name}, which its base does not have.")
        return max(candidates, key=lambda each: len({*each.split(".")} & {*name.split(".")}))

    return find


@dataclass(frozen=True)
class _Merged:
    """A stand-in for an open safetensors file, which adds an adapter into the tensor that it reads."""

    file: Any
    change: Change

    def get_tensor(self, name: str) -> Tensor:
        return self.change(self.file.get_tensor(name))

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self, name)


@dataclass(frozen=True)
class _Slice:
    merged: _Merged
    name: str

    def get_shape(self) -> list[int]:
        return self.merged.file.get_slice(self.name).get_shape()

    def __getitem__(self, region: Any) -> Tensor:
        return self._tensor[region]

    @cached_property
    def _tensor(self) -> Tensor:
        return self.merged.get_tensor(self.name)
