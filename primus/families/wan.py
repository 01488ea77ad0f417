"""Wan 2.1 and 2.2: diffusion transformers for video, and the sizes of their parts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from primus.config.convert import updated
from primus.config.places import absolute, is_writable, latents_cache, name_or_absolute
from primus.config.schema import Config, RunConfig
from primus.config.schema.machine import Parallelism
from primus.config.schema.model import Model
from primus.config.schema.training import Lora
from primus.data.video import prompts_of
from primus.data.video.shapes import FRAME_STRIDE, PATCH, TEXT_TOKENS, clip_shape, latent_shape, tokens_in
from primus.errors import Refusal
from primus.families import Family
from primus.weights.pipeline import check_encoders, check_pipeline, commit_of
from primus.weights.snapshots import Files
from primus.weights.source import INIT_FROM, REVISION, encoder_files

MAX_POSITIONS = 1024
"""Along each axis: the length of the transformer's rotary tables."""


class Wan(Family):
    name = architecture = "wan"
    modality, noun, objective, unit = "video", "video model", "flow_matching", "samples"
    reads_latents = has_original_keys = True
    encoder_key, shape_file, weight_files = "model.video.encoders", "transformer/config.json", ("transformer*/*",)
    foreign_keys = (
        *("model.n_kv_heads", "model.head_dim", "model.vocab_size", "model.tie_embeddings"),
        *("model.rope_", "model.moe.", "model.mla.", "model.hf.", "model.trust_remote_code"),
        *(f"data.{name}" for name in ("tokenizer", "weights", "subset", "split", "eval_split")),
        *(f"data.{name}" for name in ("chat_template", "template_date", "train_on", "pack", "isolate_documents")),
        *(f"data.{name}" for name in ("template_kwargs", "reasoning", "metadata")),
        *(f"generate.{name}" for name in ("system", "max_tokens", "temperature", "batch_size")),
        *("dpo.", "train.epochs", "train.tokens", "data.workers"),
        *("train.seq_len", "train.loss", "train.even_routing", "precision.experts", "kernels.grouped_mm"),
    )

    def unused_keys(self, model: Model) -> tuple[str, ...]:
        return (*self.foreign_keys, *(() if model.video.takes_images else ("flow.image_share", "generate.image")))

    def check(self, config: Config) -> None:
        model, data = config.model, config.data
        for key, frames in (("frames", data.frames), ("min_frames", data.min_frames or 1)):
            if extra := (frames - 1) % FRAME_STRIDE:
                raise Refusal(
                    f"data.{key}={frames} is not one more than a multiple of {FRAME_STRIDE}, as the VAE needs. "
                    f"Use {frames - extra} or {frames - extra + FRAME_STRIDE}."
                )
        unit = model.video.vae_stride * PATCH
        for key, pixels in (("height", data.height), ("width", data.width)):
            if pixels % unit:
                raise Refusal(
                    f"data.{key}={pixels} is not a multiple of {model.name}'s {unit} pixels to a token. "
                    f"Use {max(1, round(pixels / unit)) * unit}."
                )
        frames, height, width = latent_shape(model, clip_shape(config))
        if max(frames, height // PATCH, width // PATCH) > MAX_POSITIONS:
            raise Refusal(f"{clip_shape(config)} is past Wan's {MAX_POSITIONS} positions along an axis. Use less.")
        super().check(config)

    def parameters(self, model: Model) -> int:
        return len(model.video.transformers) * (model.n_layers * block_parameters(model) + outer_parameters(model))

    def trained_linears(self, config: Config) -> list[tuple[int, int]]:
        model, only_attention = config.model, config.lora.rank and config.lora.targets == "attention"
        block = [(model.dim, model.dim)] * 8 + ([] if only_attention else [(model.dim, model.ffn_dim)] * 2)
        return block * model.n_layers

    def weight_folders(self, model: Model) -> tuple[str, ...]:
        return model.video.transformers

    def encoder_files(self, config: Config) -> Files | None:
        return encoder_files(config)

    def tokens_per_sample(self, config: Config) -> int:
        return tokens_in(latent_shape(config.model, clip_shape(config)))

    def flops(self, config: Config) -> dict[str, int]:
        flops = video_flops(config, latent_shape(config.model, clip_shape(config)))
        return {"flops_per_token": flops // self.tokens_per_sample(config), "flops_per_sample": flops}

    def step_metrics(self, config: RunConfig, batches: Sequence[Any]) -> dict[str, float]:
        return {"flops_per_sample": video_flops(config, batches[0].latents.shape)}

    def describe_sample(self, config: Config) -> str:
        return str(clip_shape(config))

    def describe_training(self, config: Config, activation_checkpoint: str) -> list[str]:
        adapter = [f"LoRA of rank {config.lora.rank}"] if config.lora.rank else []
        return [*adapter, f"flow shift {config.flow.shift:g}", activation_checkpoint]

    def small_layout(self, layout: Parallelism) -> Parallelism:
        return updated(layout, {name: min(getattr(layout, name), 2) for name in ("dp_replicate", "dp_shard", "cp")})

    def miniature(self, config: RunConfig, layout: Parallelism) -> dict[str, Any]:
        side = 2 * PATCH * config.model.video.vae_stride
        shape = {"dim": 64, "n_layers": 2, "n_heads": 4, "ffn_dim": 128}
        shape |= {"video.latent_channels": 8, "video.text_dim": 32, "video.freq_dim": 32}
        return {
            "model": updated(config.model, {**shape, "video.encoders": None, "video.revision": None}),
            "data.frames": min(config.data.frames, 5),
            "data.height": side,
            "data.width": side,
            "generate.steps": min(config.generate.steps, 4),
        }

    def resolve_inputs(self, config: RunConfig) -> RunConfig:
        generate, encoders = config.generate, config.model.video.encoders
        paths = {
            "model.video.encoders": encoders and name_or_absolute(encoders),
            "generate.prompts": generate.prompts and absolute(generate.prompts),
            "generate.image": generate.image and absolute(generate.image),
        }
        config = updated(config, paths)
        prompts_of(config)
        if config.generate.image:
            _check_image(Path(config.generate.image))
        if config.needs_encoders:
            config = self._with_encoders_commit(config)
            check_encoders(config, offline=config.dry_run)
            if config.runs_here and not is_writable(latents_cache(config)):
                raise Refusal(
                    f"The latents cannot be cached in {latents_cache(config)}. Set data.cache_dir to a writable folder."
                )
        return config

    def check_weights(self, config: RunConfig, source: str, given: frozenset[str]) -> dict[str, Any]:
        check_pipeline(config, INIT_FROM, source, config.dry_run)
        lacks_encoders = Path(source).is_absolute() and not (Path(source) / "vae").is_dir()
        commit = {REVISION: commit_of(INIT_FROM, source, config.dry_run, config.checkpoint.revision)}
        return commit if lacks_encoders else commit | {self.companion: source}

    def _with_encoders_commit(self, config: RunConfig) -> RunConfig:
        video, start = config.model.video, config.checkpoint
        wanted = video.revision or (start.revision if video.encoders == start.init_from else None)
        if video.revision and Path(video.encoders or "/").is_absolute():
            raise Refusal(f"model.video.revision is for a name on the Hub, and {self.companion} is none. Leave it out.")
        commit = video.encoders and commit_of(self.companion, video.encoders, config.dry_run, wanted)
        return updated(config, {"model.video.revision": commit})


def block_linears(model: Model) -> int:
    """Self-attention's four matrices, cross-attention's four, and the feed-forward network's two."""
    return 8 * model.dim**2 + 2 * model.dim * model.ffn_dim


def block_parameters(model: Model) -> int:
    biases, norms, modulation = 9 * model.dim + model.ffn_dim, 6 * model.dim, 6 * model.dim
    return block_linears(model) + biases + norms + modulation


def block_adapters(model: Model, lora: Lora) -> int:
    return lora.rank * (16 * model.dim + (2 * (model.dim + model.ffn_dim) if lora.targets == "all" else 0))


def outer_parameters(model: Model) -> int:
    """The embeddings of patches, time and text, and the output layer."""
    dim, video = model.dim, model.video
    patch = video.latent_channels * PATCH**2
    layers = [(patch, dim), (video.freq_dim, dim), (dim, dim), (dim, 6 * dim), (video.text_dim, dim), (dim, dim)]
    return sum((inputs + 1) * outputs for inputs, outputs in [*layers, (dim, patch)]) + 2 * dim


def forward_flops(model: Model, tokens: int) -> tuple[int, int]:
    """Of one sample's linear layers, and of its attention."""
    dim, video = model.dim, model.video
    per_token = model.n_layers * (block_linears(model) - 2 * dim**2) + 2 * dim * video.latent_channels * PATCH**2
    per_text_token = model.n_layers * 2 * dim**2 + dim * (video.text_dim + dim)
    matmul = tokens * per_token + TEXT_TOKENS * per_text_token + dim * (video.freq_dim + 7 * dim)
    return 2 * matmul, 4 * model.n_layers * tokens * (tokens + TEXT_TOKENS) * dim


def video_flops(config: Config, latent: tuple[int, ...]) -> int:
    """Of one sample, forward and backward, by TorchTitan's convention. LoRA takes no gradients of frozen weights."""
    matmul, attention = forward_flops(config.model, tokens_in(latent))
    return (2 if config.lora.rank else 3) * matmul + 3 * attention


def _check_image(path: Path) -> None:
    from PIL import Image

    try:
        Image.open(path).close()
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise Refusal(
            f"generate.image={path} cannot be read: {getattr(error, 'strerror', None) or 'not an image'}."
        ) from None
