# type: ignore
# ruff: noqa
"""TEMPORARY, until every backend returns an Exporter."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from primus.config.schema import RunConfig
from primus.plugins import backend_of
from primus.runs.checkpoints import checkpoint_dir
from primus.training.export.base import Exporter
from primus.training.saved_weights import SavedWeights
from primus.training.tensors import FILE_BYTES, open_weights
from primus.weights.adapter import OWN_BASE
from primus.weights.base import base_of
from primus.weights.shards import DIFFUSERS


def exporter(config):
    found = backend_of(config).exporter(config)
    if isinstance(found, Exporter):
        return found
    return found.TEMPORARY(config) if hasattr(found, "TEMPORARY") else DiffusionExporter(config)


def export(config, *args):
    backend_of(config).exporter(config).export(config, *args)


class DiffusionExporter(Exporter):
    def write_model(self, folder, step, to, options, file_bytes=FILE_BYTES):
        export(self.config, SavedWeights(checkpoint_dir(folder, step), adapter=False), to, replace(options, merge=True))

    def write_lora(self, folder, step, to, options):
        config, checkpoint = self.config, checkpoint_dir(folder, step)
        weights, frozen = SavedWeights(checkpoint), SavedWeights(checkpoint, adapter=False)
        if (options.merge or (to / OWN_BASE).is_dir()) and (base := base_of(checkpoint)):
            place = base.folder(config)
            frozen = SavedWeights(place, adapter=False) if base.step else _PipelineWeights(config, place)
        export(config, ChainMap(frozen, weights) if options.merge else weights, to, options)
        if (to / OWN_BASE).is_dir():
            export(config, frozen, to / OWN_BASE, replace(options, merge=True))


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
