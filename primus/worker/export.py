"""Turns a checkpoint into safetensors files. It builds no model, and holds one file's worth at a time."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from primus.backends import ExportOptions, load_backend
from primus.backends.tensors import FILE_BYTES, write_weights
from primus.config.convert import updated
from primus.config.schema.model import Model
from primus.runs.checkpoints import checkpoint_dir
from primus.runs.folder import RunFolder
from primus.weights.description import config_to_export
from primus.weights.hf_config import EXPERT_BIAS, has_expert_bias
from primus.weights.shards import TRANSFORMERS


class SavedWeights(Mapping[str, Tensor]):
    """A checkpoint's weights, each read whole when it is asked for, whatever layout saved it."""

    def __init__(self, checkpoint: Path) -> None:
        self._reader = dcp.FileSystemReader(checkpoint)
        metadata = self._reader.read_metadata()
        self._reader.read_metadata = lambda *_, **__: metadata  # type: ignore[method-assign]
        saved: dict[str, Any] = metadata.state_dict_metadata
        self._saved = {name.removeprefix("model."): saved[name] for name in sorted(saved) if name.startswith("model.")}

    def __getitem__(self, name: str) -> Tensor:
        tensor = torch.empty(self._saved[name].size, dtype=self._saved[name].properties.dtype)
        with warnings.catch_warnings(action="ignore"):  # that there is no process group
            dcp.load({f"model.{name}": tensor}, storage_reader=self._reader, no_dist=True)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._saved)

    def __len__(self) -> int:
        return len(self._saved)


def export_weights(
    folder: RunFolder, step: int, to: Path, options: ExportOptions, file_bytes: int = FILE_BYTES
) -> None:
    config, weights = config_to_export(folder, step), SavedWeights(checkpoint_dir(folder, step))
    backend = load_backend(updated(config, {"hw.device": "cpu"}), "export")
    if hasattr(backend, "export"):
        backend.export(config, weights, to, options)
    else:
        named = backend.to_hugging_face(config, weights) if backend else weights.items()
        dtype = getattr(torch, options.dtype)
        write_weights(_as_transformers_wants(named, config.model, dtype), to, TRANSFORMERS, file_bytes)
    os.umask(umask := os.umask(0))
    for file in to.rglob("*.safetensors"):  # the library makes them readable by their owner alone
        file.chmod(0o666 & ~umask)


def _as_transformers_wants(
    named: Iterable[tuple[str, Tensor]], model: Model, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in named:
        if not name.endswith(EXPERT_BIAS):
            yield name, tensor.to(dtype, copy=True).contiguous()
        elif has_expert_bias(model):
            yield name, tensor  # routing turns on small differences, so the bias stays in float32
        if name.endswith("mlp.gate.weight") and has_expert_bias(model) and not model.moe.bias_rate:
            yield name.removesuffix("weight") + EXPERT_BIAS, torch.zeros(len(tensor))
