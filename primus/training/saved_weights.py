"""Reads a checkpoint's weights in one process, without building its model."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from primus.runs import checkpoints
from primus.runs.folder import RunFolder
from primus.training.tensors import is_adapter


class SavedWeights(Mapping[str, Tensor]):
    """A checkpoint's weights, each read whole when it is asked for, whatever layout saved it."""

    def __init__(self, checkpoint: Path, *, adapter: bool | None = None) -> None:
        """Takes only a LoRA's weights if `adapter` is True, only the others if it is False, and otherwise all."""
        self._reader = dcp.FileSystemReader(checkpoint)
        metadata = self._reader.read_metadata()
        self._reader.read_metadata = lambda *_, **__: metadata  # type: ignore[method-assign]
        saved: dict[str, Any] = metadata.state_dict_metadata
        names = [name for name in sorted(saved) if name.startswith("model.") and adapter in (None, is_adapter(name))]
        self._saved = {name.removeprefix("model."): saved[name] for name in names}

    def __getitem__(self, name: str) -> Tensor:
        tensor = torch.empty(self._saved[name].size, dtype=self._saved[name].properties.dtype)
        with warnings.catch_warnings(action="ignore"):  # it warns that there is no process group
            dcp.load({f"model.{name}": tensor}, storage_reader=self._reader, no_dist=True)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._saved

    def __iter__(self) -> Iterator[str]:
        return iter(self._saved)

    def __len__(self) -> int:
        return len(self._saved)


def indexed_checkpoints(folder: str | None) -> Iterator[Path]:
    """Yields a run's checkpoints that have an intact index, newest first. Each is safe from pruning while in use."""
    run = RunFolder(Path(folder or ""))
    for step in reversed(run.saved_steps() if folder else []):
        with checkpoints.in_use(checkpoint := checkpoints.checkpoint_dir(run, step)):
            if checkpoints.is_intact(checkpoint, ".metadata"):
                yield checkpoint
