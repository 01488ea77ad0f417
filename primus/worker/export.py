"""Turns a checkpoint into safetensors files. It builds no model, and holds one file's worth at a time."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor

from primus.backends import load_backend
from primus.config.schema import Model
from primus.runs.checkpoints import checkpoint_dir
from primus.runs.files import write_json
from primus.runs.folder import RunFolder
from primus.weights.hf_config import has_expert_bias

FILE_BYTES = 4 * 2**30
_BIAS = "e_score_correction_bias"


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


def export_weights(folder: RunFolder, step: int, to: Path, dtype: str, file_bytes: int = FILE_BYTES) -> None:
    config = folder.read_config()
    named = load_backend(config).to_hugging_face(config, SavedWeights(checkpoint_dir(folder, step)))
    contents: list[list[str]] = []
    total = 0
    for tensors in _in_files(_as_transformers_wants(named, config.model, getattr(torch, dtype)), file_bytes):
        save_file(tensors, to / str(len(contents)), metadata={"format": "pt"})
        contents.append(list(tensors))
        total += sum(tensor.nbytes for tensor in tensors.values())
    if len(contents) == 1:
        (to / "0").rename(to / "model.safetensors")
        return
    file_of: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = (to / str(number)).rename(to / f"model-{number + 1:05}-of-{len(contents):05}.safetensors")
        file_of |= dict.fromkeys(names, file.name)
    write_json(to / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": file_of})


def _as_transformers_wants(
    named: Iterable[tuple[str, Tensor]], model: Model, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in named:
        if not name.endswith(_BIAS):
            yield name, tensor.to(dtype, copy=True).contiguous()
        elif has_expert_bias(model):
            yield name, tensor  # routing turns on small differences, so the bias stays in float32
        if name.endswith("mlp.gate.weight") and has_expert_bias(model) and not model.moe.bias_rate:
            yield name.removesuffix("weight") + _BIAS, torch.zeros(len(tensor))


def _in_files(named: Iterable[tuple[str, Tensor]], file_bytes: int) -> Iterator[dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    size = 0
    for name, tensor in named:
        if tensors and size + tensor.nbytes > file_bytes:
            yield tensors
            tensors.clear()
            size = 0
        tensors[name] = tensor
        size += tensor.nbytes
    yield tensors
