"""Writes saved weights as a diffusers pipeline, as a LoRA, or under the names of Wan's own code."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import primus.backends.diffusion.patches  # noqa: F401

import diffusers
import torch
from safetensors.torch import save_file
from torch import Tensor

from primus.backends.diffusion.model import is_kept_in_float32, lora_config, on_meta
from primus.backends.diffusion.pipelines import encoders_folder
from primus.config.schema import RunConfig
from primus.io.files import write_json
from primus.training.tensors import is_adapter, write_weights
from primus.weights.export_options import ExportOptions
from primus.weights.pipeline import ENCODER_PARTS, original_name, pipeline_options, scheduler_config
from primus.weights.shards import DIFFUSERS

_EXPERTS = {"transformer": "high_noise", "transformer_2": "low_noise"}


def export(config: RunConfig, weights: Mapping[str, Tensor], to: Path, options: ExportOptions) -> None:
    names, dtype = config.model.video.transformers, getattr(torch, options.dtype or "float32")
    if config.lora.rank and not options.merge:
        for name in names:
            file = f"{_EXPERTS[name]}.safetensors" if len(names) > 1 else "pytorch_lora_weights.safetensors"
            keys = [key for key in weights if key.startswith(f"{name}.") and is_adapter(key)]
            _write_lora(config, {key.partition(".")[2]: weights[key].to(dtype) for key in keys}, to / file, options)
        return
    for name in names:
        whole = (
            (key, (tensor if is_kept_in_float32(key) else tensor.to(dtype)).contiguous())
            for key, tensor in _merged(config, weights, name)
        )
        if options.original_keys:
            (folder := to / f"{_EXPERTS[name]}_model" if len(names) > 1 else to).mkdir(exist_ok=True)
            write_weights(((original_name(key), tensor) for key, tensor in whole), folder, DIFFUSERS)
        else:
            on_meta(config).save_config(to / name)
            write_weights(whole, to / name, DIFFUSERS)
    if not options.original_keys:
        _write_rest_of_pipeline(config, to)


def _merged(config: RunConfig, weights: Mapping[str, Tensor], name: str) -> Iterator[tuple[str, Tensor]]:
    keys = dict.fromkeys(key for key in weights if key.startswith(f"{name}."))
    for key in (key for key in keys if not is_adapter(key)):
        tensor, (down, up) = weights[key], (f"{key.removesuffix('.weight')}.lora_{side}.weight" for side in "AB")
        if down in keys:
            tensor = torch.addmm(tensor, weights[up], weights[down], alpha=config.lora.scale)
        yield key.partition(".")[2], tensor


def _write_lora(config: RunConfig, tensors: dict[str, Tensor], file: Path, options: ExportOptions) -> None:
    if options.original_keys:  # this format has no metadata, so the scale goes into the weights
        scaled = {key: tensor * config.lora.scale if ".lora_B" in key else tensor for key, tensor in tensors.items()}
        save_file({f"diffusion_model.{original_name(key)}": each for key, each in scaled.items()}, file)
        return
    metadata = lora_config(config.lora).to_dict()  # without it, alpha is lost in silence
    diffusers.WanPipeline.save_lora_weights(
        file.parent, tensors, weight_name=file.name, transformer_lora_adapter_metadata=metadata
    )


def _write_rest_of_pipeline(config: RunConfig, to: Path) -> None:
    source = encoders_folder(config)
    theirs = json.loads((source / "model_index.json").read_bytes())
    for part in ENCODER_PARTS:
        shutil.copytree(source / part, to / part, copy_function=shutil.copyfile)
    diffusers.UniPCMultistepScheduler(**scheduler_config(config)).save_config(to / "scheduler")
    index = {
        "_class_name": "WanPipeline",
        "_diffusers_version": diffusers.__version__,
        "scheduler": ["diffusers", "UniPCMultistepScheduler"],
        "transformer_2": [None, None],
        **{name: ["diffusers", "WanTransformer3DModel"] for name in config.model.video.transformers},
        **{part: theirs[part] for part in ENCODER_PARTS},
    }
    write_json(to / "model_index.json", index | pipeline_options(config.model))
