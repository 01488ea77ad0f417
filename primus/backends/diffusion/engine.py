"""The engine that trains a diffusion family's transformers."""

from pathlib import Path

import torch
from torch import Tensor

from primus.backends.diffusion.adapter import Adapter
from primus.backends.diffusion.model import blocks_of, build_transformer, named_weights
from primus.backends.diffusion.pipeline_weights import PipelineWeights
from primus.backends.diffusion.sampling import generate_files
from primus.data.rank_group import RankGroup
from primus.data.video.batch import DiffusionBatch
from primus.errors import RunFailure
from primus.training.engine import Samples
from primus.training.fp8 import count_fp8_layers
from primus.training.fsdp import FsdpEngine
from primus.training.optim.build import build_optimizers, kinds_of
from primus.training.tensors import copy_slice, is_adapter, unwrapped


class DiffusionEngine(FsdpEngine):
    """The engine of a diffusion model. It is also the `DiffusionModel` that the objective gets.

    Each expert has optimizers of its own. An expert that a step does not use has no gradients, and is not updated.
    """

    def __init__(self, adapter: Adapter, device: torch.device) -> None:
        super().__init__(config := adapter.config, device)
        self._adapter = adapter
        names = adapter.family.weight_folders(config.model)
        self._transformers = {name: build_transformer(adapter, name, self._meshes, device) for name in names}
        self._parts = list(self._transformers.values())
        self._weights = {
            f"{name}.{key}": weight
            for name, transformer in self._transformers.items()
            for key, weight in named_weights(transformer).items()
        }
        self._trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        self._optimizers = []
        for transformer in self._parts:
            trained = {name: weight for name, weight in named_weights(transformer).items() if weight.requires_grad}
            kinds = kinds_of([transformer], blocks_of(adapter, transformer))
            self._optimizers += build_optimizers(config, device, trained, kinds)
        self.facts, self.notes = self._describe_lora()
        if config.precision.scaling:
            facts, note = count_fp8_layers(config, *self._parts)
            self.facts, self.notes = self.facts | facts, [*self.notes, note]

    def predict(self, batch: DiffusionBatch, latents: Tensor, sigmas: Tensor) -> Tensor:
        conditioning = {name: self.tensor(array) for name, array in batch.conditioning.items()}
        return self._adapter.predict(self._parts[batch.expert], latents, sigmas, conditioning)

    def generate_samples(self, folder: Path, ranks: RankGroup) -> Samples:
        with self._inference():
            files = generate_files(self._adapter, self._transformers, self._device, self.data_rank, folder, ranks)
        return Samples(files=files)

    def weights(self) -> dict[str, Tensor]:
        return {name: unwrapped(weight) for name, weight in self._weights.items()}

    def load_pretrained(self, folder: Path) -> None:
        stored = PipelineWeights(self._config, folder)
        for name, target in self._weights.items():
            if is_adapter(name):
                continue
            whole = stored.get(name)
            if whole is None or whole.shape != target.shape:
                raise RunFailure(f"{folder} has no {name} of shape {list(target.shape)}, which the model needs.")
            copy_slice(target, whole)

    def _local_sum(self, values: list[Tensor]) -> Tensor:
        """Adds the values one after another. Another order would change the last bit of a resumed run's losses."""
        return sum(values, values[0].new_zeros(()))
