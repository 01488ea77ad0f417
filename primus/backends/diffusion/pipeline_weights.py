"""Reads the weights of a diffusers pipeline's transformers, under the names that a checkpoint gives them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

from primus.config.schema import RunConfig
from primus.plugins import family_of
from primus.training.tensors import open_weights
from primus.weights.shards import DIFFUSERS


class PipelineWeights(Mapping[str, Tensor]):
    """Each tensor is read when it is asked for, and comes in float32."""

    def __init__(self, config: RunConfig, folder: Path) -> None:
        names = family_of(config).weight_folders(config.model)
        parts = {name: open_weights(folder / name, DIFFUSERS) for name in names}
        self._files = {f"{name}.{key}": file for name, part in parts.items() for key, file in part.items()}

    def __getitem__(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name.partition(".")[2]).float()

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
