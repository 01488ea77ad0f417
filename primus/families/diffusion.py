"""The base class of diffusion families: all that the launcher, the planner and the data need to know of one.

A new family is a subclass, an `Adapter` (see `primus.backends.diffusion.adapter`) and a YAML file in `conf/model`.
`primus.families.wan` is the example to follow.
"""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from primus.config.applicability import applicable
from primus.config.convert import to_flat, updated
from primus.config.places import absolute, is_writable, latents_cache, name_or_absolute
from primus.config.schema import Config, RunConfig
from primus.config.schema.machine import Parallelism
from primus.config.schema.model import Model
from primus.data.video.batch import TEXT
from primus.data.video.prompts import prompts_of
from primus.data.video.shapes import LatentSpace, clip_shape
from primus.errors import Refusal
from primus.families import Family
from primus.io.hub import hub_file
from primus.weights import pipeline
from primus.weights.architectures import Settings
from primus.weights.snapshots import Files
from primus.weights.source import INIT_FROM, REVISION

ArrayShapes = dict[str, tuple[int, ...]]
_SAMPLING_KEYS = (
    *("model.", "lora.", "flow.shift", "data.frames", "data.height", "data.width", "data.fps"),
    *("generate.steps", "generate.guidance"),
)


class ParameterCounts(NamedTuple):
    """The parameters of one transformer. A model with several kinds of block gives the mean over its blocks."""

    block: int
    """The number of parameters in one block."""
    outer: int
    """The number of parameters outside the blocks."""
    block_float32: int = 0
    """A block's parameters that stay in float32 under BF16, and so are whole on every rank."""
    outer_float32: int = 0
    """The parameters outside the blocks that stay in float32 under BF16, and so are whole on every rank."""
    time_embedder: int = 0
    """The parameters outside the blocks that FSDP gathers in float32 under BF16, as a unit of their own."""
    block_one_row: int = 0
    """A block's parameters in tensors of one row. FSDP pads such a tensor to a row for each rank."""
    outer_one_row: int = 0
    """The parameters outside the blocks that are in tensors of one row."""


class BlockPass(NamedTuple):
    """What one block costs under an activation checkpointing policy."""

    kept_bytes: float
    """The activations that it keeps for the backward pass."""
    recomputed_gemms: float
    """The fraction of its GEMMs that the backward pass computes again."""


class DiffusionFamily(Family):
    """A transformer that predicts the velocity of noisy latents, stored as a diffusers pipeline."""

    modality, noun, objective, unit = "video", "video model", "flow_matching", "samples"
    reads_latents = True
    encoder_key, shape_file, weight_files = pipeline.ENCODERS, pipeline.TRANSFORMER_CONFIG, ("transformer*/*",)
    foreign_keys: tuple[str, ...] = (
        *("model.n_kv_heads", "model.head_dim", "model.vocab_size", "model.tie_embeddings"),
        *("model.rope_", "model.context_len", "model.moe.", "model.mla.", "model.hf.", "model.trust_remote_code"),
        *(f"data.{name}" for name in ("tokenizer", "weights", "subset", "split", "eval_split")),
        *(f"data.{name}" for name in ("chat_template", "template_date", "train_on", "pack", "isolate_documents")),
        *(f"data.{name}" for name in ("template_kwargs", "reasoning", "metadata")),
        *(f"generate.{name}" for name in ("system", "max_tokens", "temperature", "batch_size")),
        *("dpo.", "train.epochs", "train.tokens", "data.workers"),
        *("train.seq_len", "train.loss", "train.even_routing", "precision.experts"),
        *("kernels.grouped_mm", "kernels.fused", "kernels.dispatch"),
    )
    adapter: str
    """The family's `Adapter`, as `MODULE:CLASS`. Only the ranks import it."""
    text_tokens: int
    """The number of rows to which the family's pipeline pads a prompt's embedding."""
    has_ulysses = False
    """Whether its adapter can split a sample's tokens over the ranks of `parallelism.cp`."""

    # Latents and conditioning

    @abstractmethod
    def latent_space(self, model: Model) -> LatentSpace: ...

    def caption_conditioning(self, model: Model) -> ArrayShapes:
        """Returns the name and shape of each array that the encoders make of a caption.

        Each is cached, and reaches the model in `DiffusionBatch.conditioning`. `text` must be among them, and only
        `text` may have fewer rows than are stated here.
        """
        return {TEXT: (self.text_tokens, model.video.text_dim)}

    def clip_conditioning(self, model: Model, latent: tuple[int, ...]) -> ArrayShapes:
        """Returns the name and shape of each array that the encoders make of a clip, besides its latents."""
        return {}

    def text_rows(self, longest: int) -> int:
        """Returns the rows to which a batch's `text` is padded, in a run whose longest caption has that many."""
        return self.text_tokens

    def clean_frames(self, config: RunConfig, latent: tuple[int, ...], draw: float) -> int:
        """Returns how many leading frames of a training sample get no noise. `draw` is uniform between 0 and 1."""
        return 0

    def flow_shift(self, config: RunConfig, latent: tuple[int, ...]) -> float:
        """Returns the shift towards high noise levels for training on latents of that shape."""
        return config.flow.shift

    def expert_boundary(self, model: Model) -> float:
        """Returns the noise level below which a second transformer takes over, or 0 if there is only one."""
        return 0.0

    # Costs

    @abstractmethod
    def parameter_counts(self, model: Model) -> ParameterCounts: ...

    @abstractmethod
    def block_linears(self, config: Config) -> list[tuple[int, int]]:
        """Returns the shapes of one block's linear layers. For a LoRA, it returns only those that get an adapter."""

    @abstractmethod
    def forward_flops(self, model: Model, tokens: int) -> tuple[int, int]:
        """Returns the FLOPs of one sample's forward pass: those of its linear layers, and those of its attention."""

    @abstractmethod
    def block_pass(self, config: RunConfig, tokens: int, policy: str) -> BlockPass:
        """Returns the cost of one block under a checkpointing policy, on a rank that has that many tokens."""

    @abstractmethod
    def cast_values(self, model: Model) -> int:
        """Returns the values for each token that go into and come out of a block's linear layers, which FP8 casts."""

    def outer_streams(self, config: RunConfig) -> int:
        """Returns how many tensors the size of the residual stream are alive outside the blocks during a pass."""
        return 2

    # The diffusers pipeline

    @abstractmethod
    def transformer_config(self, model: Model) -> Settings:
        """Returns the arguments of the transformer's class, as its `config.json` names them."""

    def scheduler_config(self, config: RunConfig) -> Settings:
        """Returns the arguments of the scheduler with which the pipeline samples."""
        return {}

    def pipeline_options(self, model: Model) -> Settings:
        """Returns the pipeline's arguments other than its parts, as `model_index.json` names them."""
        return {}

    def encoder_parts(self, model: Model) -> tuple[str, ...]:
        """Returns the pipeline's subfolders that encode clips and captions."""
        return ("tokenizer", "text_encoder", "vae")

    def encoder_sizes(self, vae: Settings, text_encoder: Settings) -> dict[str, Any]:
        """Returns the sizes that those two configs state, by the names that they have in `model.video`."""
        return {}

    def pipeline_keys(self, index: Settings, transformer: Settings) -> dict[str, Any] | None:
        """Returns the `model.*` keys that a pipeline's configs state, or None for a pipeline of another family."""
        return None

    def compared_settings(self, model: Model, index: Settings, transformer: Settings) -> tuple[Settings, Settings]:
        """Returns the settings that a pipeline must have to be this model, and the settings that it has."""
        return self.transformer_config(model) | self.pipeline_options(model), transformer | index

    # What follows from all of those

    def weight_folders(self, model: Model) -> tuple[str, ...]:
        """Returns the pipeline's names for the transformers. The first is for high noise."""
        return ("transformer", "transformer_2") if self.expert_boundary(model) else ("transformer",)

    def latent_shape(self, config: Config) -> tuple[int, ...]:
        """Returns the channels, frames, height and width of the latents of a clip that has the configured size."""
        return self.latent_space(config.model).latent_shape(clip_shape(config))

    def check(self, config: Config) -> None:
        model, data, space = config.model, config.data, self.latent_space(config.model)
        if config.lora.targets == "experts":
            raise Refusal(f"{model.name} has no routed experts for lora.targets=experts. Use lora.targets=all.")
        for key, frames in (("frames", data.frames), ("min_frames", data.min_frames or 1)):
            if extra := (frames - 1) % space.frame_stride:
                raise Refusal(
                    f"data.{key}={frames} is not one more than a multiple of {space.frame_stride}, as the VAE needs. "
                    f"Use {frames - extra} or {frames - extra + space.frame_stride}."
                )
        for key, pixels in (("height", data.height), ("width", data.width)):
            if pixels % (side := space.token_pixels):
                raise Refusal(
                    f"data.{key}={pixels} is not a multiple of {model.name}'s {side} pixels to a token. "
                    f"Use {max(1, round(pixels / side)) * side}."
                )
        super().check(config)

    def parameters(self, model: Model) -> int:
        counts = self.parameter_counts(model)
        return len(self.weight_folders(model)) * (model.n_layers * counts.block + counts.outer)

    def trained_linears(self, config: Config) -> list[tuple[int, int]]:
        return self.block_linears(config) * config.model.n_layers

    def tokens_per_sample(self, config: Config) -> int:
        return self.latent_space(config.model).tokens_in(self.latent_shape(config))

    def sample_flops(self, config: Config, latent: tuple[int, ...]) -> int:
        """Returns one sample's FLOPs, forward and backward, by TorchTitan's convention.

        A LoRA costs less, since frozen weights take no gradients.
        """
        matmul, attention = self.forward_flops(config.model, self.latent_space(config.model).tokens_in(latent))
        return (2 if config.lora.rank else 3) * matmul + 3 * attention

    def flops(self, config: Config) -> dict[str, int]:
        flops = self.sample_flops(config, self.latent_shape(config))
        return {"flops_per_token": flops // self.tokens_per_sample(config), "flops_per_sample": flops}

    def step_metrics(self, config: RunConfig, batches: Sequence[Any]) -> dict[str, float]:
        return {"flops_per_sample": self.sample_flops(config, batches[0].latents.shape)}

    def describe_sample(self, config: Config) -> str:
        return str(clip_shape(config))

    def describe_training(self, config: Config, activation_checkpoint: str) -> list[str]:
        lora = [f"LoRA of rank {config.lora.rank}"] if config.lora.rank else []
        return [*lora, f"flow shift {config.flow.shift:g}", activation_checkpoint]

    def describe_sampling(self, config: Config) -> str:
        return f"{self.describe_sample(config)}, {config.generate.steps} steps, guidance {config.generate.guidance:g}"

    def sampling_keys(self, trained: Config) -> dict[str, Any]:
        flat = applicable(trained, to_flat(trained))
        return {key: flat[key] for key in flat if key.startswith(_SAMPLING_KEYS) and key != "model.name"}

    def small_layout(self, layout: Parallelism) -> Parallelism:
        return updated(layout, {name: min(getattr(layout, name), 2) for name in ("dp_replicate", "dp_shard", "cp")})

    def miniature(self, config: RunConfig, layout: Parallelism) -> dict[str, Any]:
        space = self.latent_space(config.model)
        shape = {"dim": 64, "n_layers": 2, "n_heads": 4, "ffn_dim": 128}
        shape |= {"video.latent_channels": 8, "video.text_dim": 32, "video.freq_dim": 32}
        return {
            "model": updated(config.model, {**shape, "video.encoders": None, "video.revision": None}),
            "data.frames": min(config.data.frames, space.frame_stride + 1),
            "data.height": 2 * space.token_pixels,
            "data.width": 2 * space.token_pixels,
            "generate.steps": min(config.generate.steps, 4),
        }

    def encoder_files(self, config: Config) -> Files | None:
        video, parts = config.model.video, self.encoder_parts(config.model)
        wanted = (pipeline.INDEX, *(f"{part}/*" for part in parts))
        return Files(self.encoder_key, video.encoders, video.revision, wanted, parts) if video.encoders else None

    def resolve_inputs(self, config: RunConfig) -> RunConfig:
        generate, encoders = config.generate, config.model.video.encoders
        paths = {
            self.encoder_key: encoders and name_or_absolute(encoders),
            "generate.prompts": generate.prompts and absolute(generate.prompts),
            "generate.image": generate.image and absolute(generate.image),
        }
        config = updated(config, paths)
        prompts_of(config)  # it refuses a run that has nothing to generate from
        if config.generate.image:
            _check_image(Path(config.generate.image))
        if config.needs_encoders:
            config = pipeline.with_encoders_commit(config)
            pipeline.check_encoders(config)
            if config.runs_here and not is_writable(latents_cache(config)):
                raise Refusal(
                    f"The latents cannot be cached in {latents_cache(config)}. Set data.cache_dir to a writable folder."
                )
        return config

    def unchecked(self, config: RunConfig) -> list[str]:
        files = self.encoder_files(config) if config.needs_encoders else None
        is_unseen = files and not hub_file(files.key, files.source, pipeline.VAE_CONFIG, True, files.revision)
        return [str(files)] if is_unseen else []

    def check_weights(self, config: RunConfig, source: str, given: frozenset[str]) -> dict[str, Any]:
        pipeline.check_transformers(config, INIT_FROM, source)
        lacks_encoders = Path(source).is_absolute() and not (Path(source) / "vae").is_dir()
        commit = {REVISION: pipeline.commit_of(INIT_FROM, source, config.dry_run, config.checkpoint.revision)}
        return commit if lacks_encoders else commit | {self.encoder_key: source}


def _check_image(path: Path) -> None:
    from PIL import Image

    try:
        Image.open(path).close()
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise Refusal(
            f"generate.image={path} cannot be read: {getattr(error, 'strerror', None) or 'not an image'}."
        ) from None
