"""The engine for Wan's transformers, and the backend's other entry points."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from primus.backends.diffusion.model import build_transformer, named_weights
from primus.backends.diffusion.pipelines import WanEncoders, encoders_folder, generate_videos
from primus.config.schema import RunConfig
from primus.data.batches import VideoBatch
from primus.data.rank_group import RankGroup
from primus.data.video.cache import LISTING, Cache, fill_cache, require_clips
from primus.data.video.shapes import PATCH
from primus.errors import RunFailure
from primus.io.files import write_json
from primus.training.fp8 import count_fp8_layers
from primus.training.optim.build import build_optimizers, kinds_of
from primus.training.step import TorchEngine, use_world_timeout
from primus.training.tensors import copy_slice, free_gathered, is_adapter, open_weights, total_norm, unwrapped
from primus.weights.shards import DIFFUSERS

TIMESTEPS = 1000


class WanEngine(TorchEngine):
    """Also the objective's `VideoModel`. An expert that a step does not use has no gradients, and is not updated."""

    def __init__(self, config: RunConfig, device: torch.device) -> None:
        super().__init__(config, device)
        layout = config.parallelism
        degrees = {"dp_replicate": layout.dp_replicate, "dp_shard": layout.dp_shard, "cp": layout.cp}
        mesh = init_device_mesh(device.type, tuple(degrees.values()), mesh_dim_names=tuple(degrees))
        sharding = mesh["dp_shard", "cp"]._flatten("fsdp")
        use_world_timeout([sharding.get_group(), *mesh.get_all_groups()])
        self.data_rank = dist.get_rank() // layout.cp
        self._transformers = {
            name: build_transformer(config, name, mesh, device) for name in config.model.video.transformers
        }
        self._parts = list(self._transformers.values())
        self._weights = {
            f"{name}.{key}": weight
            for name, transformer in self._transformers.items()
            for key, weight in named_weights(transformer).items()
        }
        self._trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        self._sharded = [each for each in self._trained.values() if isinstance(each, DTensor)]
        self._replicated = [each for each in self._trained.values() if not isinstance(each, DTensor)]
        self._optimizers = []
        for transformer in self._parts:
            trained = {name: weight for name, weight in named_weights(transformer).items() if weight.requires_grad}
            self._optimizers += build_optimizers(config, device, trained, kinds_of([transformer], transformer.blocks))
        self.facts, self.notes = self._describe()

    def predict(self, batch: VideoBatch, latents: Tensor, sigmas: Tensor) -> Tensor:
        timestep, text = TIMESTEPS * sigmas, self.tensor(batch.text)
        if timestep.ndim == 2:  # diffusers takes one for each token
            timestep = timestep.repeat_interleave(latents.shape[3] * latents.shape[4] // PATCH**2, 1)
        transformer = self._parts[batch.expert]
        return transformer(hidden_states=latents, timestep=timestep, encoder_hidden_states=text, return_dict=False)[0]

    def generate(self, folder: Path, share: RankGroup) -> dict[Path, str]:
        videos = generate_videos(self._config, self._transformers, self._device, self.data_rank, folder, share)
        free_gathered(*self._parts)
        return videos

    def weights(self) -> dict[str, Tensor]:
        return {name: unwrapped(weight) for name, weight in self._weights.items()}

    def load_pretrained(self, folder: Path) -> None:
        parts = {name: open_weights(folder / name, DIFFUSERS) for name in self._transformers}
        files = {f"{name}.{key}": file for name, part in parts.items() for key, file in part.items()}
        for name, target in self._weights.items():
            if is_adapter(name):
                continue
            whole = files[name].get_tensor(name.partition(".")[2]) if name in files else None
            if whole is None or whole.shape != target.shape:
                raise RunFailure(f"{folder} has no {name} of shape {list(target.shape)}, which the model needs.")
            copy_slice(target, whole)

    def _losses(self, batch: VideoBatch) -> dict[str, Tensor]:
        return self._objective.losses(self._config, self, batch)

    def _finish_gradients(self) -> Tensor:
        """All-reduces the gradients of the weights that FSDP does not manage."""
        sharded, whole = (
            [each.grad for each in own if each.grad is not None] for own in (self._sharded, self._replicated)
        )
        if whole and dist.get_world_size() > 1:
            dist.all_reduce(summed := torch.cat([each.flatten() for each in whole]))
            for gradient, part in zip(whole, summed.split([each.numel() for each in whole]), strict=True):
                gradient.copy_(part.view_as(gradient))
        return torch.stack([total_norm(gradients) for gradients in (sharded, whole) if gradients]).norm()

    def _global_sum(self, values: list[Tensor]) -> float:
        """Every rank of a Ulysses group computes the loss of the whole clip."""
        dist.all_reduce(total := sum(values, values[0].new_zeros(())))
        return total.item() / self._config.parallelism.cp

    def _describe(self) -> tuple[dict[str, Any], list[str]]:
        facts, notes = self._describe_lora()
        if self._config.precision.scaling:
            fp8, note = count_fp8_layers(self._config, *self._parts)
            facts, notes = facts | fp8, [*notes, note]
        return facts, notes


build = WanEngine


def encode(config: RunConfig, device: torch.device, share: RankGroup) -> None:
    if not config.needs_encoders:
        return
    folder = encoders_folder(config)
    encoders = WanEncoders(folder, device)
    listing = fill_cache(Cache.of(config, folder), encoders, share)
    encoders.unload()
    if listing is not None:
        if share.rank == 0:
            write_json(config.folder / LISTING, listing)
        share.gather(None)
        require_clips(config, listing)
