"""Writes a checkpoint's weights under the names, and in the shapes, that the model's published files have."""

import itertools
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from primus.backends import ExportOptions
from primus.backends.tensors import write_weights
from primus.backends.transformers.model import skeleton
from primus.backends.transformers.weights import CONVERTS_WEIGHTS
from primus.config.schema import RunConfig
from primus.runs.files import read_json, write_json
from primus.weights.shards import TRANSFORMERS
from primus.weights.source import code_folder


def export(config: RunConfig, weights: Mapping[str, Tensor], to: Path, options: ExportOptions) -> None:
    model = skeleton(config)
    write_weights(_as_published(model, weights, getattr(torch, options.dtype)), to, TRANSFORMERS)
    settings = read_json(to / "config.json") or {}
    if "text_config" in settings and not hasattr(model.config, "text_config"):  # only its language model was built
        described = {"architectures": [type(model).__name__], "torch_dtype": options.dtype}
        write_json(to / "config.json", settings["text_config"] | described)
    for file in code_folder(config).glob("*.py") if config.model.trust_remote_code else ():
        shutil.copyfile(file, to / file.name)


def _as_published(model: Any, weights: Mapping[str, Tensor], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """A block at a time, since one tensor of the files may be made of several. Buffers keep their type."""
    trained = dict(model.named_parameters())
    for _, names in itertools.groupby(sorted(weights), lambda name: re.findall(r"^.*?\.\d+\.", name)):
        tensors = {name: weights[name].to(dtype) if name in trained else weights[name] for name in names}
        if CONVERTS_WEIGHTS:
            from transformers.core_model_loading import revert_weight_conversion

            tensors = revert_weight_conversion(model, tensors)
        for name, tensor in tensors.items():
            yield name, tensor.clone(memory_format=torch.contiguous_format)
