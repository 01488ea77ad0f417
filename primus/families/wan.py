"""Wan 2.1 and 2.2, diffusion transformers for video: their latents, their costs, and their diffusers configs."""

from typing import Any

from primus.config.schema import Config, RunConfig
from primus.config.schema.model import Model
from primus.data.video.shapes import LatentSpace, clip_shape
from primus.errors import Refusal
from primus.families.diffusion import BlockPass, DiffusionFamily, ParameterCounts
from primus.weights.architectures import Settings

FRAME_STRIDE, PATCH = 4, 2
TEXT_TOKENS = 512
"""The pipeline pads every prompt to this length with zeros, and the model attends to the padding too."""
MAX_POSITIONS = 1024
"""The length of the transformer's rotary tables, which limits each axis of a clip's tokens."""
_KEPT_STREAMS = {"full": 1, "selective": 3, "attention": 3, "projections": 9, "gemms": 10}
"""How many tensors the size of the residual stream a block keeps under each checkpointing policy. They are its input,
then both attentions' outputs, then the six GEMMs around those that see every token, then the feed-forward's output."""


class Wan(DiffusionFamily):
    name = architecture = "wan"
    adapter = "primus.backends.diffusion.wan:WanAdapter"
    text_tokens = TEXT_TOKENS
    has_ulysses = has_original_keys = True

    def unused_keys(self, model: Model) -> tuple[str, ...]:
        return (*self.foreign_keys, *(() if model.video.takes_images else ("flow.image_share", "generate.image")))

    def check(self, config: Config) -> None:
        super().check(config)
        _, frames, height, width = self.latent_shape(config)
        if max(frames, height // PATCH, width // PATCH) > MAX_POSITIONS:
            raise Refusal(f"{clip_shape(config)} is past Wan's {MAX_POSITIONS} positions along an axis. Use less.")

    def latent_space(self, model: Model) -> LatentSpace:
        return LatentSpace(model.video.latent_channels, model.video.vae_stride, FRAME_STRIDE, PATCH)

    def text_rows(self, longest: int) -> int:
        """Trims the padding, which the adapter's attention puts back. At least two rows of it stay."""
        return min(TEXT_TOKENS, ((longest + 1) // 16 + 1) * 16)  # FP8 needs a multiple of 16 rows

    def clean_frames(self, config: RunConfig, latent: tuple[int, ...], draw: float) -> int:
        """Gives TI2V the first frame of some of its clips, as the image to start from."""
        return int(config.model.video.takes_images and latent[1] > 1 and draw < config.flow.image_share)

    def expert_boundary(self, model: Model) -> float:
        return model.video.boundary

    def parameter_counts(self, model: Model) -> ParameterCounts:
        dim, video = model.dim, model.video
        biases, norms, modulation = 9 * dim + model.ffn_dim, 6 * dim, 6 * dim
        patch, output_modulation = video.latent_channels * PATCH**2, 2 * dim
        time, text = [(video.freq_dim, dim), (dim, dim)], [(video.text_dim, dim), (dim, dim)]
        return ParameterCounts(
            block=_block_matrices(model) + biases + norms + modulation,
            outer=_with_biases([(patch, dim), *time, (dim, 6 * dim), *text, (dim, patch)]) + output_modulation,
            block_float32=modulation + 2 * dim,  # and the one layer norm that has weights
            outer_float32=output_modulation,
            time_embedder=_with_biases(time),
            block_one_row=modulation,
            outer_one_row=output_modulation,
        )

    def block_linears(self, config: Config) -> list[tuple[int, int]]:
        model, only_attention = config.model, config.lora.rank and config.lora.targets == "attention"
        return [(model.dim, model.dim)] * 8 + ([] if only_attention else [(model.dim, model.ffn_dim)] * 2)

    def forward_flops(self, model: Model, tokens: int) -> tuple[int, int]:
        dim, video = model.dim, model.video
        per_token = model.n_layers * (_block_matrices(model) - 2 * dim**2) + 2 * dim * video.latent_channels * PATCH**2
        per_text_token = model.n_layers * 2 * dim**2 + dim * (video.text_dim + dim)
        matmul = tokens * per_token + TEXT_TOKENS * per_text_token + dim * (video.freq_dim + 7 * dim)
        return 2 * matmul, 4 * model.n_layers * tokens * (tokens + TEXT_TOKENS) * dim

    def block_pass(self, config: RunConfig, tokens: int, policy: str) -> BlockPass:
        model, item = config.model, 4 if config.precision.dtype == "float32" else 2
        if policy == "none":
            return BlockPass(tokens * _saved_for_each_token(config, item), 0)
        streams = _KEPT_STREAMS[policy]
        text = 2 * config.train.local_batch_size * TEXT_TOKENS * model.dim * (streams > 3)  # its keys and values
        kept = item * (tokens * (streams * model.dim + model.ffn_dim * (policy == "gemms")) + text)
        # The last GEMM of the feed-forward is recomputed too, since the gates' gradients read its output.
        feed_forward = model.ffn_dim / (model.ffn_dim + 3 * model.dim)
        return BlockPass(kept, {"gemms": 0, "projections": feed_forward}.get(policy, 1))

    def cast_values(self, model: Model) -> int:
        """Counts the six layers of `dim` by `dim` that see every token, and the two of the feed-forward."""
        return 14 * model.dim + 2 * model.ffn_dim

    def outer_streams(self, config: RunConfig) -> int:
        """Counts the timesteps' embeddings and their gradients, if each token has a timestep of its own."""
        return 22 if has_token_timesteps(config) else 2

    def transformer_config(self, model: Model) -> Settings:
        return {
            "patch_size": [1, PATCH, PATCH],
            "num_attention_heads": model.n_heads,
            "attention_head_dim": model.head_size,
            "in_channels": model.video.latent_channels,
            "out_channels": model.video.latent_channels,
            "text_dim": model.video.text_dim,
            "freq_dim": model.video.freq_dim,
            "ffn_dim": model.ffn_dim,
            "num_layers": model.n_layers,
            "eps": model.norm_eps,
        }

    def scheduler_config(self, config: RunConfig) -> Settings:
        """Returns the arguments of UniPC, as Wan's pipelines ship it."""
        return {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": config.flow.shift}

    def pipeline_options(self, model: Model) -> Settings:
        return {"boundary_ratio": model.video.boundary or None, "expand_timesteps": model.video.takes_images}

    def encoder_sizes(self, vae: Settings, text_encoder: Settings) -> dict[str, Any]:
        return {
            "latent_channels": vae.get("z_dim"),
            "vae_stride": vae.get("scale_factor_spatial") or 8,
            "text_dim": text_encoder.get("d_model"),
        }

    def pipeline_keys(self, index: Settings, transformer: Settings) -> dict[str, Any] | None:
        try:
            return {
                "model.dim": transformer["num_attention_heads"] * transformer["attention_head_dim"],
                "model.n_heads": transformer["num_attention_heads"],
                "model.n_layers": transformer["num_layers"],
                "model.ffn_dim": transformer["ffn_dim"],
                "model.norm_eps": transformer["eps"],
                "model.video.latent_channels": transformer["out_channels"],
                "model.video.text_dim": transformer["text_dim"],
                "model.video.freq_dim": transformer["freq_dim"],
                "model.video.boundary": index.get("boundary_ratio") or 0.0,
                "model.video.takes_images": bool(index.get("expand_timesteps")),
            }
        except (KeyError, TypeError):
            return None

    def compared_settings(self, model: Model, index: Settings, transformer: Settings) -> tuple[Settings, Settings]:
        """Adds `image_dim`, to refuse a pipeline with an image encoder. An older index has no `expand_timesteps`."""
        ours, theirs = super().compared_settings(model, index, transformer)
        return ours | {"image_dim": None}, theirs | {"expand_timesteps": bool(index.get("expand_timesteps"))}


def has_token_timesteps(config: Config) -> bool:
    """Returns whether some samples start from an image, which takes a timestep for each token."""
    return config.model.video.takes_images and config.flow.image_share > 0


def _block_matrices(model: Model) -> int:
    """Returns the size of self-attention's four matrices, cross-attention's four, and the feed-forward's two."""
    return 8 * model.dim**2 + 2 * model.dim * model.ffn_dim


def _with_biases(layers: list[tuple[int, int]]) -> int:
    """Returns the parameters of linear layers that have those numbers of inputs and outputs."""
    return sum((inputs + 1) * outputs for inputs, outputs in layers)


def _saved_for_each_token(config: RunConfig, item_bytes: int) -> float:
    """Returns the bytes that a block saves for its backward pass when it recomputes nothing."""
    model, trains_all = config.model, not config.lora.rank
    if config.train.compile:  # the norms, the modulation and the activation are recomputed from what is kept
        return item_bytes * (17 * model.dim + model.ffn_dim * (1 + trains_all))
    in_float32 = 12.5 + (7 if has_token_timesteps(config) else 0) - (0 if trains_all else 7.5)
    has_ffn_inputs = trains_all or config.lora.targets == "all"
    return model.dim * (4 * in_float32 + item_bytes * 10) + item_bytes * model.ffn_dim * (1 + has_ffn_inputs)
