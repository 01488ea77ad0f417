"""A language model's adapter in files: peft's, which are written or added into their base, and a run's own."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader

from primus.backends.lora import lora_config
from primus.backends.tensors import open_weights
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.runs import checkpoints
from primus.runs.folder import RunFolder
from primus.weights.adapter import ADAPTER_WEIGHTS, Adapter, adapter_of, read_adapter
from primus.weights.architectures import stored_settings
from primus.weights.base import Base
from primus.weights.shards import TRANSFORMERS

_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"


def write_adapter(config: RunConfig, weights: Mapping[str, Tensor], base: Base | None, to: Path) -> None:
    """`weights` have the names of the layers of `transformers`."""
    layers = [name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)]
    settings = stored_settings(config.model)
    # Short names are what servers expect, but would also match routed experts and a vision tower.
    if not config.model.n_moe_layers and "text_config" not in settings:
        layers = sorted({name.rpartition(".")[2] for name in layers})
    origin = {"base_model_name_or_path": base.source, "revision": base.revision} if base else {}
    own = {"task_type": "CAUSAL_LM", "inference_mode": True, "fan_in_fan_out": adapter_of(config).is_transposed}
    lora_config(config.lora, layers, **own, **origin).save_pretrained(to)
    tensors = {_PREFIX + name: tensor.contiguous() for name, tensor in weights.items()}
    save_file(tensors, to / ADAPTER_WEIGHTS, metadata={"format": "pt"})


def saved_adapter_layers(config: RunConfig) -> list[str]:
    """Returns the layers that have an adapter in the checkpoint that this run goes on from, if there is one."""
    for run in (RunFolder(Path(each)) for each in (config.run.dir, config.checkpoint.init_from) if each):
        for step in reversed(run.saved_steps()):
            if checkpoints.is_intact(checkpoint := checkpoints.checkpoint_dir(run, step), ".metadata"):
                names = FileSystemReader(checkpoint).read_metadata().state_dict_metadata
                return sorted(name.removeprefix("model.").removesuffix(_DOWN) for name in names if name.endswith(_DOWN))
    return []


def open_pretrained(folder: Path) -> dict[str, Any]:
    """`open_weights` for a language model's folder, or for an adapter's."""
    if not (adapter := read_adapter(folder)):
        return open_weights(folder, TRANSFORMERS)
    return with_adapter(open_pretrained(adapter.base_folder()), load_file(folder / ADAPTER_WEIGHTS), adapter)


def with_adapter(files: dict[str, Any], weights: Mapping[str, Tensor], adapter: Adapter) -> dict[str, Any]:
    if other := next((name for name in weights if not name.endswith((_DOWN, _UP))), None):
        raise RunFailure(f"the adapter has {other}, which is no LoRA of a layer. Merge it with peft, and give that.")
    merged = dict(files)
    for layer in (name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)):
        name = _name_in_files(layer.removeprefix(_PREFIX) + ".weight", files)
        merged[name] = _Merged(files[name], weights[layer + _DOWN], weights[layer + _UP], adapter)
    return merged


def _name_in_files(name: str, files: Collection[str]) -> str:
    """Published files may put a model's layers under other prefixes than its class does."""
    if name in files:
        return name
    within_model = re.sub(r"^.*?(?=\.\d+\.)", "", name)
    if not (alike := [each for each in files if each.endswith(within_model)]):
        raise RunFailure(f"the adapter is for {name}, which its base does not have.")
    return max(alike, key=lambda each: len({*each.split(".")} & {*name.split(".")}))


@dataclass(frozen=True)
class _Merged:
    """Stands in for an open file."""

    file: Any
    down: Tensor
    up: Tensor
    adapter: Adapter

    def get_tensor(self, name: str) -> Tensor:
        weight, change = self.file.get_tensor(name).float(), self.up.float() @ self.down.float()
        change = change.T if self.adapter.is_transposed else change
        if change.shape != weight.shape:
            raise RunFailure(f"the adapter does not fit its base's {name}, which is {list(weight.shape)}.")
        return weight + change * self.adapter.scale
