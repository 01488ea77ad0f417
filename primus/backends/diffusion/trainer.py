"""Flow matching on Wan's transformers, one step at a time for Primus's loop."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from primus.backends import StepResult
from primus.backends.diffusion.model import build_transformer, named_weights
from primus.backends.step import learning_rate, wait_as_long_as_the_world
from primus.backends.tensors import adam_state, clip_shards, copy_slice, free_gathered, unwrapped
from primus.backends.weight_files import open_weights
from primus.config.schema import RunConfig
from primus.data import Share, VideoBatch
from primus.data.video.shapes import PATCH
from primus.errors import RunFailure
from primus.weights.shards import DIFFUSERS

TIMESTEPS = 1000


class WanEngine:
    def __init__(self, config: RunConfig, device: torch.device) -> None:
        self._config, self._device, self._steps_done = config, device, 0
        layout = config.parallelism
        degrees = {"dp_replicate": layout.dp_replicate, "dp_shard": layout.dp_shard, "cp": layout.cp}
        mesh = init_device_mesh(device.type, tuple(degrees.values()), mesh_dim_names=tuple(degrees))
        sharding = mesh["dp_shard", "cp"]._flatten("fsdp")
        wait_as_long_as_the_world([sharding.get_group(), *mesh.get_all_groups()])
        self.data_rank = dist.get_rank() // layout.cp
        self._transformers = {
            name: build_transformer(config, name, mesh, device) for name in config.model.video.transformers
        }
        self._weights = {
            f"{name}.{key}": weight
            for name, transformer in self._transformers.items()
            for key, weight in named_weights(transformer).items()
        }
        self._trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        self._sharded = [each for each in self._trained.values() if isinstance(each, DTensor)]
        self._replicated = [each for each in self._trained.values() if not isinstance(each, DTensor)]
        options = config.optimizer
        self._optimizer = torch.optim.AdamW(
            [{"params": group} for group in (self._sharded, self._replicated) if group],
            options.lr,
            (options.beta1, options.beta2),
            options.eps,
            options.weight_decay,
            fused=True,
        )
        self.facts, self.notes = self._describe()

    def step(self, batches: Sequence[VideoBatch]) -> StepResult:
        """The expert whose turn it is not gets no gradients, so AdamW leaves it as it is."""
        config, total = self._config, torch.zeros((), device=self._device)
        self._optimizer.zero_grad()
        for batch in batches:
            loss = self._losses(batch).sum() / config.global_batch_size
            loss.backward()
            total += loss.detach()
        norm = self._finish_gradients()
        clip_shards(self._trained.values(), config.optimizer.max_grad_norm, norm)
        lr = learning_rate(config, self._steps_done)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._steps_done += 1
        dist.all_reduce(total)
        return StepResult(total.item() / config.parallelism.cp, norm.item(), lr)

    @torch.no_grad()
    def evaluate(self, batches: Sequence[VideoBatch]) -> float:
        sums = torch.zeros(2, dtype=torch.float64, device=self._device)
        for batch in batches:
            counts = self._on_device(batch.counts)
            sums += torch.stack([(self._losses(batch) * counts).sum(), counts.sum()])
        self._free_gathered()
        dist.all_reduce(sums)
        return (sums[0] / sums[1]).item()

    def generate(self, folder: Path, share: Share) -> dict[Path, str]:
        from primus.backends.diffusion.sampling import generate_videos

        videos = generate_videos(self._config, self._transformers, self._device, self.data_rank, folder, share)
        self._free_gathered()
        return videos

    def weights(self) -> dict[str, Tensor]:
        return {name: unwrapped(weight) for name, weight in self._weights.items()}

    def optimizer_state(self) -> dict[str, Tensor]:
        states = {name: adam_state(self._optimizer, weight) for name, weight in self._trained.items()}
        return {f"{name}.{key}": tensor for name, state in states.items() for key, tensor in state.items()}

    def load_pretrained(self, folder: Path) -> None:
        parts = {name: open_weights(folder / name, DIFFUSERS) for name in self._transformers}
        files = {f"{name}.{key}": file for name, part in parts.items() for key, file in part.items()}
        for name, target in self._weights.items():
            if ".lora_" in name:
                continue
            whole = files[name].get_tensor(name.partition(".")[2]) if name in files else None
            if whole is None or whole.shape != target.shape:
                raise RunFailure(f"{folder} has no {name} of shape {list(target.shape)}, which the model needs.")
            copy_slice(target, whole)

    def resume_at(self, steps_done: int) -> None:
        self._steps_done = steps_done

    def _finish_gradients(self) -> Tensor:
        """Sums those that FSDP leaves alone over the ranks, and returns the norm of them all."""
        sharded, whole = (
            [each.grad for each in own if each.grad is not None] for own in (self._sharded, self._replicated)
        )
        if whole and dist.get_world_size() > 1:
            dist.all_reduce(summed := torch.cat([each.flatten() for each in whole]))
            for gradient, part in zip(whole, summed.split([each.numel() for each in whole]), strict=True):
                gradient.copy_(part.view_as(gradient))
        norms = [torch.nn.utils.get_total_norm(gradients) for gradients in (sharded, whole) if gradients]
        return torch.stack([each.full_tensor() if isinstance(each, DTensor) else each for each in norms]).norm()

    def _losses(self, batch: VideoBatch) -> Tensor:
        """Each sample's mean squared error. A frame that is given stays clean, and is left out."""
        clean, noise, sigmas, text = map(self._on_device, (batch.latents, batch.noise, batch.sigmas, batch.text))
        noisy_frames = torch.ones(len(clean), clean.shape[2], device=self._device)
        timestep = TIMESTEPS * sigmas
        if batch.starts_from_image.any():
            noisy_frames[:, 0] = ~self._on_device(batch.starts_from_image)
            timestep = (timestep[:, None] * noisy_frames).repeat_interleave(
                clean.shape[3] * clean.shape[4] // PATCH**2, 1
            )
        noisy = torch.lerp(clean, noise, (sigmas[:, None] * noisy_frames)[:, None, :, None, None])
        transformer = self._transformers[self._config.model.video.transformers[batch.expert]]
        (velocity,) = transformer(hidden_states=noisy, timestep=timestep, encoder_hidden_states=text, return_dict=False)
        by_frame = (velocity.float() - (noise - clean)).square().mean((1, 3, 4))
        return (by_frame * noisy_frames).sum(1) / noisy_frames.sum(1)

    def _on_device(self, array: Any) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _free_gathered(self) -> None:
        for transformer in self._transformers.values():
            free_gathered(transformer)

    def _describe(self) -> tuple[dict[str, Any], list[str]]:
        trained = sum(weight.numel() for weight in self._trained.values())
        facts: dict[str, Any] = {"trained_parameters": trained}
        notes = (
            [f"LoRA trains {trained:,} parameters."] if self._config.lora.rank and self._config.task == "train" else []
        )
        if self._config.precision.scaling:
            modules = (module for transformer in self._transformers.values() for module in transformer.modules())
            layers = sum(type(module).__name__ == "Float8Linear" for module in modules)
            facts |= {"fp8_layers": layers, "fp8_emulated": self._config.on_cpu}
            notes.append(f"The blocks' {layers} linear layers compute in {'emulated ' * self._config.on_cpu}FP8.")
        return facts, notes
