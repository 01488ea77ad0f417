"""Turns a checkpoint into safetensors files. It builds no model, and holds one file's worth at a time."""

import os
import tempfile
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.config.schema.model import Model
from primus.errors import RunFailure
from primus.io.files import read_json
from primus.plugins import backend_of, family_of
from primus.runs.checkpoints import checkpoint_dir
from primus.runs.folder import RunFolder
from primus.training.lora.files import open_pretrained, weight_changes, write_adapter
from primus.training.lora.token_rows import is_of_token_rows, saved_changes
from primus.training.saved_weights import SavedWeights
from primus.training.tensors import FILE_BYTES, open_weights, write_weights
from primus.weights.adapter import OWN_BASE, ROWS, TOKENS, adapter_of
from primus.weights.architectures import stored_settings
from primus.weights.base import base_of
from primus.weights.base_copy import DTYPES, MODEL_SETTINGS, BaseCopy
from primus.weights.description import base_copy, config_to_export, trained_dtype
from primus.weights.export_options import ExportOptions
from primus.weights.hf_config import EXPERT_BIAS, has_expert_bias
from primus.weights.shards import DIFFUSERS, TRANSFORMERS
from primus.weights.tensor_names import EMBEDDING, HEAD, ROUTING_BIASES
from primus.worker.checkpoint.base_tensors import reading_of

Named = Iterable[tuple[str, Tensor]]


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
    """If `to` has a folder for an adapter's own base, that gets the frozen weights."""
    config = config_to_export(folder, step)
    if family_of(config).modality != "language":
        _write_video(config, checkpoint_dir(folder, step), to, options)
    elif config.lora.rank:
        _write_lora(config, folder, step, to, options)
    else:
        _write_checkpoint(folder, step, to, options, file_bytes)
    os.umask(umask := os.umask(0))
    for file in to.rglob("*.safetensors"):  # the library makes them readable by their owner alone
        file.chmod(0o666 & ~umask)


def _backend(config: RunConfig) -> Any:
    return backend_of(config).exporter(updated(config, {"hw.device": "cpu"}))


def _write_video(config: RunConfig, checkpoint: Path, to: Path, options: ExportOptions) -> None:
    weights: Any = SavedWeights(checkpoint)
    frozen: Any = SavedWeights(checkpoint, adapter=False)
    if (options.merge or (to / OWN_BASE).is_dir()) and (base := base_of(checkpoint)):
        place = base.folder(config)
        frozen = SavedWeights(place, adapter=False) if base.step else _PipelineWeights(config, place)
    _backend(config).export(config, ChainMap(frozen, weights) if options.merge else weights, to, options)
    if (to / OWN_BASE).is_dir():
        _backend(config).export(config, frozen, to / OWN_BASE, replace(options, merge=True))


def _write_checkpoint(
    folder: RunFolder, step: int, to: Path, options: ExportOptions, file_bytes: int = FILE_BYTES
) -> None:
    """Writes all but any adapter."""
    config, weights = config_to_export(folder, step), SavedWeights(checkpoint_dir(folder, step), adapter=False)
    backend, base = _backend(config), base_copy(config, folder)
    if base.tensors and hasattr(backend, "as_published"):
        named = backend.as_published(config, weights, base.tensors)
    elif hasattr(backend, "export"):
        backend.export(config, weights, to, options)
        return
    else:
        named = backend.to_hugging_face(config, weights) if backend else weights.items()
        named = _with_tied_head(config.model, _with_biases(config.model, named, base, options), base.tensors)

    def untrained() -> Mapping[str, Any]:
        return open_weights(base.find_untrained(config, [folder.path]), TRANSFORMERS)

    write_weights(_like_the_base(config, named, base, untrained, options), to, TRANSFORMERS, file_bytes)


def _with_biases(model: Model, named: Named, base: BaseCopy, options: ExportOptions) -> Named:
    """A router's bias is written where transformers has one. One of zero need not be, if the base has none."""
    biases: dict[str, Tensor] = {}
    for name, tensor in named:
        if name.endswith(EXPERT_BIAS):
            biases[name] = tensor
            continue
        if name.endswith("mlp.gate.weight"):  # an earlier release saved no bias if its rate was 0
            biases.setdefault(name.removesuffix("weight") + EXPERT_BIAS, torch.zeros(len(tensor)))
        yield name, tensor
    for name, bias in biases.items() if has_expert_bias(model) or options.keep_routing_bias else ():
        if name in base.tensors or not base.tensors or bias.any():
            yield name, bias


def _with_tied_head(model: Model, named: Named, names: Mapping[str, Any]) -> Named:
    """Some files repeat a tied embedding as the output layer."""
    repeats = model.tie_embeddings and HEAD in names
    for name, tensor in named:
        if not (repeats and name == HEAD):
            yield from ((each, tensor) for each in ([name, HEAD] if repeats and name == EMBEDDING else [name]))


def _like_the_base(
    config: RunConfig, named: Named, base: BaseCopy, untrained: Callable[[], Mapping[str, Any]], options: ExportOptions
) -> Named:
    """Yields the trained tensors in their types, and then those of the base that the run never loaded."""
    left, wanted, usual = dict(base.tensors), trained_dtype(config, base, options.dtype), base.dtype

    def in_its_type(name: str, tensor: Tensor, wanted: str | None) -> Tensor:
        own = DTYPES.get(base.tensors[name][0]) if name in base.tensors else usual
        if not (own and tensor.is_floating_point()):
            return tensor.clone(memory_format=torch.contiguous_format)
        is_kept_exact = own == "float32" and usual != "float32"
        dtype = getattr(torch, own if is_kept_exact else wanted or own)
        cast = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
        if name.endswith(ROUTING_BIASES) and (wanted or not torch.equal(cast.to(tensor.dtype), tensor)):
            return tensor.to(torch.float32, copy=True)  # routing turns on small differences
        if dtype == torch.float16 and (cast.isinf() & tensor.isfinite()).any():
            raise RunFailure(f"{name} has grown beyond what the base's float16 can hold. Give --dtype bfloat16.")
        return cast

    for name, tensor in named:
        left.pop(name, None)
        yield name, in_its_type(name, tensor, wanted)
    carried = [name for name in left if base.untrained is None or name in base.untrained]
    if carried and not options.keep_routing_bias:
        files = untrained()
        yield from ((name, in_its_type(name, files[name].get_tensor(name), options.dtype)) for name in carried)


def _write_lora(config: RunConfig, folder: RunFolder, step: int, to: Path, options: ExportOptions) -> None:
    checkpoint, backend, own_base = checkpoint_dir(folder, step), _backend(config), to / OWN_BASE
    rename = getattr(backend, "adapter_to_hugging_face", lambda _, weights: weights.items())
    adapter, files = dict(rename(config, SavedWeights(checkpoint, adapter=True))), dict[str, Any]()
    with tempfile.TemporaryDirectory(dir=to) as scratch:
        whole = to if options.merge else own_base if own_base.is_dir() else None
        if whole or saved_changes(adapter):
            files = open_pretrained(_frozen_files(config, folder, step, whole or to, Path(scratch)))
        if whole:
            _write_merged(config, base_copy(config, folder), files, adapter if options.merge else {}, whole, options)
        if options.merge:
            return
        adapter = _with_whole_rows(config, adapter, files)
    dtype = getattr(torch, options.dtype or "float32")
    adapter = {name: each.to(dtype) if each.is_floating_point() else each for name, each in adapter.items()}
    settings, kind = read_json(own_base / MODEL_SETTINGS) or stored_settings(config.model), None
    if hasattr(backend, "adapter_for_class") and settings.get("architectures"):
        adapter, kind = backend.adapter_for_class(config, adapter, settings["architectures"][0])
    (to / MODEL_SETTINGS).unlink(missing_ok=True)  # with one, transformers would look for the base in this folder
    write_adapter(config, adapter, base_of(checkpoint), to, kind)


def _frozen_files(config: RunConfig, folder: RunFolder, step: int, beside: Path, scratch: Path) -> Path:
    """Returns a folder with the weights below a LoRA. Those in a checkpoint are first exported beside their config."""
    if (base := base_of(checkpoint_dir(folder, step))) and not base.step:
        return base.folder(config)
    if base and base.step:
        base.folder(config)
        folder, step = RunFolder(Path(base.source)), base.step
    _write_checkpoint(folder, step, beside, ExportOptions())
    for file in beside.glob("model*.safetensors*"):
        file.rename(scratch / file.name)
    return scratch


def _write_merged(
    config: RunConfig,
    base: BaseCopy,
    files: Mapping[str, Any],
    adapter: Mapping[str, Tensor],
    to: Path,
    options: ExportOptions,
) -> None:
    changes, backend = weight_changes(adapter, adapter_of(config)), _backend(config)
    if not base.tensors:  # the frozen weights were first trained by Primus, and the files are their export
        base = replace(base, tensors=dict.fromkeys(files, ("F32", [])), untrained=None)

    def change(name: str, weight: Tensor) -> Tensor:
        return changes.pop(name)(weight) if name in changes else weight

    if hasattr(backend, "changed"):
        named = backend.changed(config, files, change)
    else:
        named = ((name, change(name, files[name].get_tensor(name))) for name in reading_of(config, files).loaded)
        named = _with_tied_head(config.model, named, files)
    write_weights(_like_the_base(config, named, base, lambda: files, options), to, TRANSFORMERS)
    if changes:
        raise RunFailure(f"the adapter is for {min(changes)}, which its base does not have.")


def _with_whole_rows(config: RunConfig, adapter: dict[str, Tensor], files: Mapping[str, Any]) -> dict[str, Tensor]:
    """A checkpoint holds what is added to a token's row, and peft the row itself."""
    whole = {name: each for name, each in adapter.items() if not is_of_token_rows(name)}
    for layer, rows in saved_changes(adapter).items():
        name = next(name for name, weight in reading_of(config, files).loaded.items() if weight == f"{layer}.weight")
        whole[f"{layer}.{ROWS}.0"] = files[name].get_tensor(name)[rows.tokens].float() + rows.values
        whole[f"{layer}.{TOKENS}.0"] = rows.tokens
    return whole
