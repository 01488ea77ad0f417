"""A plain diffusers training loop, with compiled blocks and fused AdamW, on the latents that Primus trains on."""

import primus.backends.diffusion.patches  # noqa: F401

import torch
from diffusers import WanTransformer3DModel

from benchmarks.timing import Program, time_steps
from primus.config.schema import RunConfig
from primus.data.video.mock import mock_clips
from primus.families.wan import TEXT_TOKENS, Wan
from primus.training.fp8 import convert_to_fp8


def build(config: RunConfig) -> Program:
    device = torch.device("cpu" if config.on_cpu else "cuda")
    model = WanTransformer3DModel(**Wan().transformer_config(config.model)).to(device)
    if config.precision.scaling:
        convert_to_fp8(model.blocks, config)
    if config.train.activation_checkpoint != "none":
        model.enable_gradient_checkpointing()
    if config.train.compile:
        model.compile_repeated_blocks()
    optimizer = torch.optim.AdamW(model.parameters(), config.optimizer.lr, fused=True)
    arrays = [(clip.latents(), clip.conditioning()["text"]) for clip in mock_clips(config).training]
    cached = [[torch.from_numpy(array)[None].to(device) for array in pair] for pair in arrays]

    def take_step(step: int) -> None:
        latents, text = cached[step % len(cached)]
        padded = torch.nn.functional.pad(text, (0, 0, 0, TEXT_TOKENS - text.shape[1]))
        noise, sigma = torch.randn_like(latents), torch.rand(1, device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=config.precision.dtype == "bfloat16"):
            velocity = model(torch.lerp(latents, noise, sigma), 1000 * sigma, padded).sample
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(velocity.float(), noise - latents).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return take_step, model


if __name__ == "__main__":
    time_steps(build)
