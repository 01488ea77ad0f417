"""Turns a checkpoint into safetensors files. It builds no model, and holds one file's worth at a time."""

import os
import shutil
import tempfile
import warnings
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from primus.backends import ExportOptions, load_backend
from primus.backends.adapter_files import open_pretrained, with_adapter, write_adapter
from primus.backends.tensors import FILE_BYTES, is_adapter, open_weights, write_weights
from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.config.schema.model import Model
from primus.plugins import family_of
from primus.runs.checkpoints import checkpoint_dir
from primus.runs.folder import RunFolder
from primus.weights.adapter import adapter_of
from primus.weights.base import Base, base_of
from primus.weights.description import config_to_export
from primus.weights.hf_config import EXPERT_BIAS, has_expert_bias
from primus.weights.shards import DIFFUSERS, TRANSFORMERS
from primus.weights.source import code_folder


class SavedWeights(Mapping[str, Tensor]):
    """A checkpoint's weights, each read whole when it is asked for, whatever layout saved it."""

    def __init__(self, checkpoint: Path, *, adapter: bool | None = None) -> None:
        """With `adapter`, only the weights that are a LoRA's, or only those that are not."""
        self._reader = dcp.FileSystemReader(checkpoint)
        metadata = self._reader.read_metadata()
        self._reader.read_metadata = lambda *_, **__: metadata  # type: ignore[method-assign]
        saved: dict[str, Any] = metadata.state_dict_metadata
        names = [name for name in sorted(saved) if name.startswith("model.") and adapter in (None, is_adapter(name))]
        self._saved = {name.removeprefix("model."): saved[name] for name in names}

    def __getitem__(self, name: str) -> Tensor:
        tensor = torch.empty(self._saved[name].size, dtype=self._saved[name].properties.dtype)
        with warnings.catch_warnings(action="ignore"):  # that there is no process group
            dcp.load({f"model.{name}": tensor}, storage_reader=self._reader, no_dist=True)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._saved)

    def __len__(self) -> int:
        return len(self._saved)


class _PipelineWeights(Mapping[str, Tensor]):
    """Those of a diffusers folder, under a checkpoint's names."""

    def __init__(self, config: RunConfig, folder: Path) -> None:
        parts = {name: open_weights(folder / name, DIFFUSERS) for name in config.model.video.transformers}
        self._files = {f"{name}.{key}": file for name, part in parts.items() for key, file in part.items()}

    def __getitem__(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name.partition(".")[2]).float()

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def export_weights(
    folder: RunFolder, step: int, to: Path, options: ExportOptions, file_bytes: int = FILE_BYTES
) -> None:
    config, checkpoint = config_to_export(folder, step), checkpoint_dir(folder, step)
    if config.lora.rank and family_of(config).modality == "language":
        _write_lora(config, checkpoint, to, options)
    elif options.merge and (base := base_of(checkpoint)):
        place = base.folder(config)
        frozen: Any = SavedWeights(place, adapter=False) if base.step else _PipelineWeights(config, place)
        _write_model(config, ChainMap(frozen, cast(Any, SavedWeights(checkpoint))), to, options)
    else:
        _write_model(config, SavedWeights(checkpoint), to, options, file_bytes)
    os.umask(umask := os.umask(0))
    for file in to.rglob("*.safetensors"):  # the library makes them readable by their owner alone
        file.chmod(0o666 & ~umask)


def _backend(config: RunConfig) -> Any:
    return load_backend(updated(config, {"hw.device": "cpu"}), "export")


def _write_model(
    config: RunConfig, weights: Mapping[str, Tensor], to: Path, options: ExportOptions, file_bytes: int = FILE_BYTES
) -> None:
    if hasattr(backend := _backend(config), "export"):
        backend.export(config, weights, to, options)
    else:
        named = backend.to_hugging_face(config, weights) if backend else weights.items()
        dtype = getattr(torch, options.dtype)
        write_weights(_as_transformers_wants(named, config.model, dtype), to, TRANSFORMERS, file_bytes)


def _write_lora(config: RunConfig, checkpoint: Path, to: Path, options: ExportOptions) -> None:
    saved, base, dtype = SavedWeights(checkpoint, adapter=True), base_of(checkpoint), getattr(torch, options.dtype)
    rename = getattr(_backend(config), "adapter_to_hugging_face", lambda _, weights: weights.items())
    adapter = dict(rename(config, saved))
    if not options.merge:
        (to / "config.json").unlink(missing_ok=True)  # with one, transformers would look for the base in this folder
        write_adapter(config, {name: each.to(dtype) for name, each in adapter.items()}, base, to)
        return
    with tempfile.TemporaryDirectory(dir=to) as scratch:
        files = open_pretrained(_base_as_files(config, checkpoint, base, to, Path(scratch)))
        files = with_adapter(files, adapter, adapter_of(config))
        merged = ((name, file.get_tensor(name)) for name, file in sorted(files.items()))
        write_weights(((name, _in(dtype, name, tensor)) for name, tensor in merged), to, TRANSFORMERS)


def _base_as_files(config: RunConfig, checkpoint: Path, base: Base | None, to: Path, scratch: Path) -> Path:
    """A folder of `transformers`. Weights that are only in a checkpoint are first exported, beside their settings."""
    if base and not base.step:
        for file in code_folder(config).glob("*.py") if config.model.trust_remote_code else ():
            shutil.copyfile(file, to / file.name)
        return base.folder(config)
    if base and base.step:
        checkpoint, config = base.folder(config), config_to_export(RunFolder(Path(base.source)), base.step)
    _write_model(config, SavedWeights(checkpoint, adapter=False), to, ExportOptions())
    for file in to.glob("model*.safetensors*"):
        file.rename(scratch / file.name)
    return scratch


def _in(dtype: torch.dtype, name: str, tensor: Tensor) -> Tensor:
    return (tensor.to(dtype) if tensor.is_floating_point() and not name.endswith(EXPERT_BIAS) else tensor).contiguous()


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
