"""Writes saved weights as a diffusers pipeline, as a LoRA, or under the names of the model's first release."""

import json
import shutil
from collections import ChainMap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import primus.backends.diffusion.patches  # noqa: F401

import diffusers
import torch
from safetensors.torch import save_file
from torch import Tensor

from primus.backends.diffusion.adapter import Adapter
from primus.backends.diffusion.encoding import encoders_folder
from primus.backends.diffusion.model import on_meta
from primus.backends.diffusion.pipeline_weights import PipelineWeights
from primus.config.schema import RunConfig
from primus.io.files import write_json
from primus.runs.checkpoints import checkpoint_dir
from primus.runs.folder import RunFolder
from primus.training.export.base import Exporter
from primus.training.lora.layers import lora_config
from primus.training.lora.merging import merged_weight
from primus.training.saved_weights import SavedWeights
from primus.training.tensors import FILE_BYTES, is_adapter, write_weights
from primus.weights.adapter import OWN_BASE
from primus.weights.base import base_of
from primus.weights.export_options import ExportOptions
from primus.weights.pipeline import INDEX
from primus.weights.shards import DIFFUSERS

_EXPERTS = {"transformer": "high_noise", "transformer_2": "low_noise"}


class DiffusionExporter(Exporter):
    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter.config)
        self._adapter = adapter

    def write_model(
        self, folder: RunFolder, step: int, to: Path, options: ExportOptions, file_bytes: int = FILE_BYTES
    ) -> None:
        _write_whole(self._adapter, SavedWeights(checkpoint_dir(folder, step), adapter=False), to, options, file_bytes)

    def write_lora(self, folder: RunFolder, step: int, to: Path, options: ExportOptions) -> None:
        checkpoint = checkpoint_dir(folder, step)
        lora = SavedWeights(checkpoint, adapter=True)
        if options.merge:
            weights: list[Any] = [self._frozen_weights(checkpoint), lora]
            _write_whole(self._adapter, ChainMap(*weights), to, options)
        else:
            _write_loras(self._adapter, lora, to, options)
        if (to / OWN_BASE).is_dir():
            _write_whole(self._adapter, self._frozen_weights(checkpoint), to / OWN_BASE, options)

    def _frozen_weights(self, checkpoint: Path) -> Mapping[str, Tensor]:
        """Returns the weights below a LoRA. They are in a pipeline, in another run, or in the checkpoint itself."""
        if not (base := base_of(checkpoint)):
            return SavedWeights(checkpoint, adapter=False)
        place = base.folder(self.config)
        return SavedWeights(place, adapter=False) if base.step else PipelineWeights(self.config, place)


def _write_whole(
    adapter: Adapter, weights: Mapping[str, Tensor], to: Path, options: ExportOptions, file_bytes: int = FILE_BYTES
) -> None:
    """Writes every transformer, with any LoRA that `weights` has added in."""
    names, dtype = adapter.family.weight_folders(adapter.config.model), getattr(torch, options.dtype or "float32")
    for name in names:
        whole = (
            (key, (tensor if adapter.is_kept_in_float32(key) else tensor.to(dtype)).contiguous())
            for key, tensor in _merged(adapter.config, weights, name)
        )
        if options.original_keys:
            (folder := to / f"{_EXPERTS[name]}_model" if len(names) > 1 else to).mkdir(exist_ok=True)
            write_weights(adapter.with_original_names(whole), folder, DIFFUSERS, file_bytes)
        else:
            on_meta(adapter).save_config(to / name)
            write_weights(whole, to / name, DIFFUSERS, file_bytes)
    if not options.original_keys:
        _write_rest_of_pipeline(adapter, to)


def _merged(config: RunConfig, weights: Mapping[str, Tensor], name: str) -> Iterator[tuple[str, Tensor]]:
    for key in weights:
        if key.startswith(f"{name}.") and not is_adapter(key):
            tensor = merged_weight(weights, key, config.lora.scale) if config.lora.rank else weights[key]
            yield key.partition(".")[2], tensor


def _write_loras(adapter: Adapter, weights: Mapping[str, Tensor], to: Path, options: ExportOptions) -> None:
    """Writes each transformer's LoRA as a file of its own."""
    names, dtype = adapter.family.weight_folders(adapter.config.model), getattr(torch, options.dtype or "float32")
    for name in names:
        file = f"{_EXPERTS[name]}.safetensors" if len(names) > 1 else "pytorch_lora_weights.safetensors"
        tensors = {key.partition(".")[2]: weights[key].to(dtype) for key in weights if key.startswith(f"{name}.")}
        _write_lora(adapter, tensors, to / file, options)


def _write_lora(adapter: Adapter, tensors: dict[str, Tensor], file: Path, options: ExportOptions) -> None:
    lora = adapter.config.lora
    if options.original_keys:  # this format has no metadata, so the scale goes into the weights
        scaled = ((key, tensor * lora.scale if ".lora_B" in key else tensor) for key, tensor in tensors.items())
        save_file({f"diffusion_model.{key}": each for key, each in adapter.with_original_names(scaled)}, file)
        return
    metadata = lora_config(lora, adapter.lora_targets()).to_dict()  # without it, alpha is lost in silence
    adapter.pipeline_class.save_lora_weights(
        file.parent, tensors, weight_name=file.name, transformer_lora_adapter_metadata=metadata
    )


def _write_rest_of_pipeline(adapter: Adapter, to: Path) -> None:
    """Writes the encoders, the scheduler and the index beside the transformers."""
    config, family, source = adapter.config, adapter.family, encoders_folder(adapter)
    theirs, parts = json.loads((source / INDEX).read_bytes()), family.encoder_parts(config.model)
    for part in parts:
        shutil.copytree(source / part, to / part, copy_function=shutil.copyfile)
    adapter.scheduler_class(**family.scheduler_config(config)).save_config(to / "scheduler")
    transformer_class = type(on_meta(adapter, depth=0))
    index = {
        "_class_name": adapter.pipeline_class.__name__,
        "_diffusers_version": diffusers.__version__,
        "scheduler": ["diffusers", adapter.scheduler_class.__name__],
        **{part: [None, None] for part in adapter.optional_parts},
        **{name: ["diffusers", transformer_class.__name__] for name in family.weight_folders(config.model)},
        **{part: theirs[part] for part in parts},
    }
    write_json(to / INDEX, index | family.pipeline_options(config.model))
