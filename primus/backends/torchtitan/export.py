"""Converts TorchTitan's weights to and from the names of `transformers`."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchtitan.protocols.train_spec import get_train_spec

from primus.backends.torchtitan.models import model_args
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.training.export.base import NamedTensors
from primus.training.export.language import LanguageExporter
from primus.training.loading import load_experts, load_shard, read_whole
from primus.training.lora.expert_files import is_of_experts
from primus.training.lora.files import open_pretrained
from primus.training.lora.merging import DOWN, UP
from primus.training.lora.token_rows import is_of_token_rows
from primus.training.tensors import copy_slice, is_adapter
from primus.weights.hf_config import EXPERT_BIAS
from primus.weights.tensor_names import EMBEDDING, HEAD


class TitanExporter(LanguageExporter):
    def to_hugging_face(self, weights: Mapping[str, Tensor]) -> NamedTensors:
        converter = _name_converter(self.config)
        for name in weights:
            yield from converter.to_hf({name: weights[name]}).items()

    def adapter_to_hugging_face(self, adapter: Mapping[str, Tensor]) -> NamedTensors:
        # The two libraries order some layers' rows differently. Converting a weight of row numbers shows how.
        converter = _name_converter(self.config)
        for layer in (name.removesuffix(DOWN) for name in adapter if name.endswith(DOWN)):
            down, up = adapter[layer + DOWN], adapter[layer + UP]
            rows = torch.arange(len(up), dtype=torch.int32)[:, None].repeat(1, down.shape[1])
            ((hf_name, reordered),) = converter.to_hf({f"{layer}.weight": rows}).items()
            yield hf_name.replace(".weight", DOWN), down
            yield hf_name.replace(".weight", UP), up[reordered[:, 0]]
        for name in sorted(filter(is_of_experts, adapter), reverse=True):  # gate_up_proj comes before down_proj
            yield f"model.{name}".replace(".moe.", ".mlp."), adapter[name]
        for name in filter(is_of_token_rows, adapter):
            layer, _, rest = name.partition(".")
            yield (HEAD if layer == "output" else EMBEDDING).replace("weight", rest), adapter[name]


def load_pretrained(config: RunConfig, folder: Path, weights: Mapping[str, Tensor]) -> None:
    """Fills this rank's shards of `weights` from a Hugging Face folder, one weight at a time."""
    converter, files = _name_converter(config), open_pretrained(folder)
    for name, target in ((name, each) for name, each in weights.items() if not is_adapter(name)):
        wanted = converter.to_hf({name: (as_held := torch.empty(target.shape, device="meta"))})
        if name.endswith("expert_bias") and not wanted.keys() & files.keys():
            continue  # the published model routes without a bias, which is a bias of zero
        for hf_name, expected in wanted.items():
            if hf_name not in files or files[hf_name].get_slice(hf_name).get_shape() != list(expected.shape):
                raise RunFailure(f"{folder} has no {hf_name} of shape {list(expected.shape)}, which the model needs.")
        names = list(wanted)
        if target.ndim == 3:  # the files have a tensor for each expert, and the names are in their order
            load_experts(target, functools.partial(_read_expert, files, names, target.device))
        elif wanted[names[0]] is as_held:
            load_shard(target, files[names[0]], names[0])
        else:  # its rows are in another order
            found = {each: read_whole(files[each], each, target.device) for each in names}
            copy_slice(target, converter.from_hf(found)[name])


def _read_expert(files: Mapping[str, Any], names: list[str], device: torch.device, number: int) -> Tensor:
    return read_whole(files[names[number]], names[number], device)


def _name_converter(config: RunConfig) -> Any:
    """Returns TorchTitan's state-dict adapter for the model, with the routing bias that Qwen3's lacks."""
    converter = get_train_spec(config.model.architecture).state_dict_adapter(model_args(config), None)
    converter.from_hf_map[f"model.layers.{{}}.mlp.gate.{EXPERT_BIAS}"] = "layers.{}.moe.expert_bias"
    return converter
