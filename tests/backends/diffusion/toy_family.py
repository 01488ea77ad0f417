"""A diffusion family for pictures that shares nothing with Wan, as a plug-in would add it.

It has two lists of blocks, conditioning of its own from the caption and from the picture, and a shift that grows with
the picture's size.
"""

import numpy as np
import torch
from PIL import Image
from torch import nn

from primus.backends.diffusion.adapter import Adapter, BlockCall
from primus.data.video.shapes import LatentSpace
from primus.families.diffusion import BlockPass, DiffusionFamily, ParameterCounts

MODEL_FILE = """\
# @package _global_
defaults:
  - override /backend: diffusion
model: {family: sketcher, dim: 16, n_layers: 3, n_heads: 1, ffn_dim: 16}
data: {frames: 1, height: 12, width: 12}
train: {steps: 2, local_batch_size: 2}
"""
STRIDE, TEXT_ROWS, WIDTH = 4, 6, 5


class Sketcher(DiffusionFamily):
    name = architecture = "sketcher"
    noun, adapter, text_tokens = "picture model", f"{__name__}:SketcherAdapter", TEXT_ROWS

    def latent_space(self, model):
        return LatentSpace(channels=3, stride=STRIDE, frame_stride=1, patch=1)

    def caption_conditioning(self, model):
        return {"text": (TEXT_ROWS, WIDTH), "pooled": (WIDTH,)}

    def clip_conditioning(self, model, latent):
        return {"mean_colour": (3,)}

    def flow_shift(self, config, latent):
        return latent[-1] * 1000.0

    def parameter_counts(self, model):
        return ParameterCounts(block=model.dim**2, outer=(3 + 3 + 2 * WIDTH + 1 + 3) * model.dim)

    def block_linears(self, config):
        return [(config.model.dim, config.model.dim)]

    def forward_flops(self, model, tokens):
        return 2 * tokens * self.parameters(model), 0

    def block_pass(self, config, tokens, policy):
        return BlockPass(4 * tokens * config.model.dim, policy != "none")

    def cast_values(self, model):
        return 2 * model.dim

    def transformer_config(self, model):
        return {"dim": model.dim, "early": 1, "late": model.n_layers - 1}

    def encoder_parts(self, model):
        return ("vae",)


class Network(nn.Module):
    def __init__(self, dim, early, late):
        super().__init__()
        sizes = {"latents": 3, "mean_colour": 3, "text": WIDTH, "pooled": WIDTH, "sigmas": 1}
        self.embed = nn.ModuleDict({name: nn.Linear(size, dim, bias=False) for name, size in sizes.items()})
        self.early, self.late = (
            nn.ModuleList(nn.Linear(dim, dim, bias=False) for _ in range(n)) for n in (early, late)
        )
        self.out = nn.Linear(dim, 3, bias=False)

    def forward(self, latents, **of_sample):
        told = sum(self.embed[name](each) for name, each in of_sample.items())
        hidden = self.embed["latents"](latents.movedim(1, -1)) + told[:, None, None, None]
        for block in (*self.early, *self.late):
            hidden = hidden + block(hidden.tanh())
        return self.out(hidden).movedim(-1, 1)


class Encoders:
    def caption(self, caption):
        text = np.full((max(1, len(caption.split())), WIDTH), len(caption), np.float32)
        return {"text": text, "pooled": -text[0]}

    def clip(self, frames):
        latents = np.float32(frames[:, ::STRIDE, ::STRIDE] / 255).transpose(3, 0, 1, 2)
        return {"latents": latents, "mean_colour": latents.mean((1, 2, 3))}


class OneStepSampler:
    suffix = ".png"

    def __init__(self, adapter, transformer):
        self._adapter, self._transformer = adapter, transformer

    def sample(self, prompt, negative, seed, on_step, to):
        noise, grey = torch.randn(1, 3, 1, 3, 3), {"mean_colour": torch.full((1, 3), 0.5)}
        clean = noise - self._adapter.predict(self._transformer, noise, torch.ones(1), prompt | grey)
        Image.fromarray((255 * clean[0, :, 0].permute(1, 2, 0).clamp(0, 1)).byte().numpy()).save(to)


class SketcherAdapter(Adapter):
    block_lists, cast_inputs = ("early", "late"), ("latents", "mean_colour", "text", "pooled", "sigmas")

    def transformer(self, depth=None):
        depths = {} if depth is None else dict.fromkeys(self.block_lists, depth)
        return Network(**self.family.transformer_config(self.config.model) | depths)

    def block(self, block_list):
        return nn.Linear(self.config.model.dim, self.config.model.dim, bias=False)

    def use_attention(self, transformer, attend, ulysses):
        pass

    def lora_targets(self):
        return []

    def predict(self, transformer, latents, sigmas, conditioning):
        told = conditioning | {"text": conditioning["text"].mean(1), "sigmas": sigmas[:, None]}
        return transformer(latents=latents, **told)

    def block_call(self, block_list, tokens, device):
        return BlockCall([torch.randn(1, tokens, self.config.model.dim)], lambda block, hidden: block(hidden))

    def encoders(self, folder, device):
        return Encoders()

    def write_tiny_encoders(self, folder):
        (folder / "vae").mkdir()

    def sampler(self, transformers, encoders, device):
        return OneStepSampler(self, transformers["transformer"])
