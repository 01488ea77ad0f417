"""TorchTitan's weights to and from the names of `transformers`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchtitan.protocols.train_spec import get_train_spec

from primus.backends.torchtitan.models import model_args
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.training.lora.files import open_pretrained
from primus.training.lora.token_rows import is_of_token_rows
from primus.training.tensors import copy_slice, is_adapter
from primus.weights.hf_config import EXPERT_BIAS
from primus.weights.tensor_names import EMBEDDING, HEAD


def to_hugging_face(config: RunConfig, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    adapter = _adapter(config)
    for name in weights:
        yield from adapter.to_hf({name: weights[name]}).items()


def adapter_to_hugging_face(config: RunConfig, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The two libraries order some layers' rows differently, which shows on a weight of row numbers."""
    for layer in (name.removesuffix(".lora_A.weight") for name in weights if ".lora_A" in name):
        down, up = (weights[f"{layer}.lora_{side}.weight"] for side in "AB")
        rows = torch.arange(len(up), dtype=torch.int32)[:, None].repeat(1, down.shape[1])
        ((theirs, reordered),) = _adapter(config).to_hf({f"{layer}.weight": rows}).items()
        yield theirs.replace(".weight", ".lora_A.weight"), down
        yield theirs.replace(".weight", ".lora_B.weight"), up[reordered[:, 0]]
    for name in filter(is_of_token_rows, weights):
        layer, _, rest = name.partition(".")
        yield (HEAD if layer == "output" else EMBEDDING).replace("weight", rest), weights[name]


def load_pretrained(config: RunConfig, folder: Path, weights: Mapping[str, Tensor]) -> None:
    adapter = _adapter(config)
    files = open_pretrained(folder)
    for name, target in ((name, each) for name, each in weights.items() if not is_adapter(name)):
        wanted = adapter.to_hf({name: torch.empty(target.shape, device="meta")})
        if name.endswith("expert_bias") and not wanted.keys() & files.keys():
            continue  # the published model routes without a bias, which is a bias of zero
        found = {theirs: files[theirs].get_tensor(theirs) for theirs in wanted if theirs in files}
        for theirs, expected in wanted.items():
            if theirs not in found or found[theirs].shape != expected.shape:
                raise RunFailure(f"{folder} has no {theirs} of shape {list(expected.shape)}, which the model needs.")
        copy_slice(target, adapter.from_hf(found)[name])


def _adapter(config: RunConfig) -> Any:
    adapter = get_train_spec(config.model.architecture).state_dict_adapter(model_args(config), None)
    adapter.from_hf_map[f"model.layers.{{}}.mlp.gate.{EXPERT_BIAS}"] = "layers.{}.moe.expert_bias"  # Qwen3's has none
    return adapter
