"""The adapter for Wan 2.1 and 2.2, on diffusers' `WanTransformer3DModel`."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import primus.backends.diffusion.patches  # noqa: F401

import torch
from diffusers import UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn

from primus.backends.diffusion.adapter import Adapter, BlockCall, Conditioning
from primus.backends.diffusion.wan.attention import Processor, split_tokens
from primus.backends.diffusion.wan.pipelines import WanEncoders, WanSampler
from primus.backends.diffusion.wan.tiny import random_vae, save_encoders
from primus.data.video.batch import TEXT
from primus.families.wan import PATCH, TEXT_TOKENS, has_token_timesteps
from primus.kernels.attention import Attend
from primus.kernels.attention_benchmark import Shapes, stated_shape
from primus.kernels.ulysses import Ulysses

TIMESTEPS = 1000
_TRIMMED_ROWS = 32
"""A run's prompts are trimmed to its longest caption, so the block of a start-up check gets a trimmed prompt too."""
_ORIGINAL_NAMES = {
    r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"^proj_out": "head.head",
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_out\.0": "o",
    r"to_([qkv])": r"\1",
    r"ffn\.net\.0\.proj": "ffn.0",
    r"ffn\.net\.2": "ffn.2",
    r"norm2": "norm3",
}
"""The substitutions, in order, that turn diffusers' names into those of Wan's own code and of ComfyUI."""


class WanAdapter(Adapter):
    block_lists = ("blocks",)
    # These are the time embedder, the modulation tables and the layer norms, as in Wan's own code.
    float32_modules = tuple(WanTransformer3DModel._keep_in_fp32_modules)
    time_embedder = "condition_embedder.time_embedder"
    pipeline_class, scheduler_class, optional_parts = WanPipeline, UniPCMultistepScheduler, ("transformer_2",)

    def transformer(self, depth: int | None = None) -> Any:
        layers = {} if depth is None else {"num_layers": depth}
        return WanTransformer3DModel(**self.family.transformer_config(self.config.model) | layers)

    def block(self, block_list: str) -> nn.Module:
        model = self.config.model
        return WanTransformerBlock(model.dim, model.ffn_dim, model.n_heads, cross_attn_norm=True, eps=model.norm_eps)

    def use_attention(self, transformer: Any, attend: Attend, ulysses: Ulysses | None) -> None:
        transformer.set_attn_processor(Processor(attend, ulysses))
        if ulysses:
            split_tokens(transformer, ulysses, self.family.latent_space(self.config.model))

    def lora_targets(self) -> list[str]:
        feed_forward = ["ffn.net.0.proj", "ffn.net.2"] if self.config.lora.targets == "all" else []
        return ["to_q", "to_k", "to_v", "to_out.0", *feed_forward]

    def predict(self, transformer: Any, latents: Tensor, sigmas: Tensor, conditioning: Conditioning) -> Tensor:
        timestep, text = TIMESTEPS * sigmas, conditioning[TEXT]
        if timestep.ndim == 2:  # diffusers takes a timestep for each token
            timestep = timestep.repeat_interleave(latents.shape[3] * latents.shape[4] // PATCH**2, 1)
        return transformer(hidden_states=latents, timestep=timestep, encoder_hidden_states=text, return_dict=False)[0]

    def attention_shapes(self) -> Shapes:
        """Counts each block's attention to the video, and its attention to the prompt.

        Ulysses splits the first by heads. In the second, a rank has all the heads of its own tokens.
        """
        to_video, model = stated_shape(self.config), self.config.model
        own_tokens = -(-to_video.queries // self.config.parallelism.cp)
        to_prompt = to_video._replace(heads=model.n_heads, kv_heads=model.n_heads, queries=own_tokens, keys=TEXT_TOKENS)
        return Counter([to_video, to_prompt] * model.n_layers)

    def block_call(self, block_list: str, tokens: int, device: torch.device) -> BlockCall:
        config, dim, batch = self.config, self.config.model.dim, self.config.train.local_batch_size
        draw = functools.partial(torch.randn, dtype=getattr(torch, config.precision.dtype), device=device)
        hidden, text = draw(batch, tokens, dim), draw(batch, _TRIMMED_ROWS, dim)
        modulation = 0.1 * (draw(batch, tokens, 6, dim) if has_token_timesteps(config) else draw(batch, 6, dim))
        angles = torch.randn(1, tokens, 1, config.model.head_size // 2, device=device).repeat_interleave(2, -1)

        def run(block: Any, *inputs: Tensor) -> Tensor:
            return block(*inputs, (angles.cos(), angles.sin()))

        return BlockCall([hidden, text, modulation], run)

    def encoders(self, folder: Path, device: torch.device) -> WanEncoders:
        return WanEncoders(folder, device)

    def write_tiny_encoders(self, folder: Path) -> None:
        save_encoders(folder, self.config.model.video, random_vae(self.config.model.video))

    def tiny_encoders_key(self) -> tuple[object, ...]:
        """Leaves the family's name out, since stored runs find their latents under a hash of the sizes alone."""
        return super().tiny_encoders_key()[1:]

    def sampler(self, transformers: Mapping[str, Any], encoders: Path, device: torch.device) -> WanSampler:
        return WanSampler(self, transformers, encoders, device)

    def with_original_names(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            for pattern, replacement in _ORIGINAL_NAMES.items():
                name = re.sub(pattern, replacement, name)
            yield name, tensor
