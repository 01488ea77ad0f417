"""A model's shape."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import StrictBool

from primus.config.schema.effects import CALIBRATION, HELD, KERNELS, LABEL, LOSS, SAMPLES, SHAPE, TOKENS
from primus.config.schema.ranges import BelowOne, Count, Degree, Natural, NonNegative, Positive, Size, Text
from primus.plugins import family_named


@dataclass(frozen=True)
class Experts:
    n_experts: Annotated[Natural, SHAPE] = 0
    """Routed experts per layer; 0 makes the model dense."""
    top_k: Annotated[Size, SHAPE] = 1
    """Experts that each token is sent to."""
    n_shared: Annotated[Natural, SHAPE] = 0
    """Experts that every token passes through."""
    ffn_dim: Annotated[Size, SHAPE] = 128
    """Hidden size of one expert."""
    n_dense_layers: Annotated[Natural, SHAPE] = 0
    """Leading layers that have an ordinary feed-forward network."""
    score: Annotated[Literal["softmax", "sigmoid"], SHAPE] = "softmax"
    """How the router's outputs become scores."""
    normalize: Annotated[StrictBool, SHAPE] = False
    """Whether the chosen experts' scores are scaled to sum to 1."""
    scale: Annotated[Positive, SHAPE] = 1.0
    """Multiplies the scores."""
    n_groups: Annotated[Size, SHAPE] = 1
    """Groups that the experts are divided into."""
    top_groups: Annotated[Size, SHAPE] = 1
    """Groups that one token may use."""
    group_score: Annotated[Literal["best_two", "best"], SHAPE | HELD] = "best_two"
    """What a group is chosen by: the sum of its two best scores, as in DeepSeek V3, or its best, as in V2."""
    bias_rate: Annotated[NonNegative | None, LOSS | KERNELS | CALIBRATION | HELD] = None
    """Step size of the routing bias that balances the experts' load; with 0 a model's own bias stays as it is. By
    default 0.001 for a model that was published with a bias."""
    aux_loss: Annotated[NonNegative | None, LOSS | KERNELS | HELD] = None
    """Weight of the auxiliary loss that balances the experts' load; 0 for none. By default as the model was
    published."""
    aux_scope: Annotated[Literal["model", "layer", "sample"] | None, LOSS | HELD] = None
    """What that loss evens the load over: all layers together, as in transformers; each layer; or each layer within
    each sample. By default as the model was published."""


@dataclass(frozen=True)
class LatentAttention:
    q_rank: Annotated[Natural, SHAPE] = 0
    """Rank of the query projection; 0 for a full one."""
    kv_rank: Annotated[Size, SHAPE] = 512
    """Rank of the key-value projection."""
    nope_head_dim: Annotated[Size, SHAPE] = 128
    """The part of a query or key head without rotary embedding."""
    rope_head_dim: Annotated[Size, SHAPE] = 64
    """The part with it."""
    v_head_dim: Annotated[Size, SHAPE] = 128
    """Size of a value head."""
    yarn: Annotated[StrictBool | None, SAMPLES | HELD] = None
    """Whether YaRN applies `model.rope_scaling`. By default as the weights of `checkpoint.init_from` have it, and
    from scratch if `train.seq_len` is past `model.rope_original_len`."""
    yarn_mscale: Annotated[Positive, SAMPLES | HELD] = 1.0
    """YaRN's attention scale."""


@dataclass(frozen=True)
class Video:
    encoders: Annotated[Text | None, TOKENS] = None
    """A diffusers pipeline, by name or folder, whose VAE and text encoder are used. By default those of
    `checkpoint.init_from`, or else tiny random ones."""
    revision: Annotated[Text | None, TOKENS | HELD] = None
    """The branch, tag or commit of those encoders on the Hub. A run records the commit, and keeps to it."""
    latent_channels: Annotated[Size, SHAPE] = 16
    """Channels of the VAE's latents."""
    vae_stride: Annotated[Literal[8, 16], SHAPE] = 8
    """Pixels to a latent, along height and width: 8 for Wan 2.1's VAE and 16 for Wan 2.2's."""
    text_dim: Annotated[Size, SHAPE] = 4096
    """Width of the text encoder."""
    freq_dim: Annotated[Size, SHAPE] = 256
    """Width of the timestep's sinusoidal embedding."""
    boundary: Annotated[BelowOne, SHAPE] = 0.0
    """The noise level below which a second expert takes over; 0 for a single transformer."""
    takes_images: Annotated[StrictBool, SHAPE] = False
    """Whether a clip can start from a given image, as in TI2V."""

    @property
    def transformers(self) -> tuple[str, ...]:
        """As a diffusers pipeline names them. The first is for high noise."""
        return ("transformer", "transformer_2") if self.boundary else ("transformer",)


@dataclass(frozen=True)
class HuggingFace:
    source: Annotated[Text | None, LABEL] = None
    """The name or folder that the model was read from. Like the next two, it is set by `model=NAME`."""
    config: Annotated[Text | None, KERNELS | CALIBRATION | LABEL] = None
    """Its `config.json`, as text."""
    parameters: Annotated[Count | None, LABEL] = None
    """As counted in its weights files, if Primus cannot count them from that config."""


@dataclass(frozen=True)
class Model:
    name: Annotated[Text, LABEL] = "llama3_tiny"
    family: Annotated[Text, SHAPE] = "llama3"
    """The architecture: `llama3`, `qwen3`, `deepseek_v3`, `wan`, a plug-in's, or `hugging_face` for one that only its
    `config.json` describes."""
    dim: Annotated[Size, SHAPE] = 128
    """Width of the residual stream."""
    n_layers: Annotated[Degree, SHAPE] = 4
    """Transformer blocks."""
    n_heads: Annotated[Size, SHAPE] = 4
    """Attention heads."""
    n_kv_heads: Annotated[Size | None, SHAPE] = None
    """Key-value heads; by default one per attention head."""
    head_dim: Annotated[Size | None, SHAPE] = None
    """Size of a head, for Qwen3; by default `dim / n_heads`."""
    ffn_dim: Annotated[Size, SHAPE] = 384
    """Hidden size of a dense feed-forward network."""
    vocab_size: Annotated[Size, SHAPE] = 512
    """Rows of the embedding; at least the tokenizer's size."""
    tie_embeddings: Annotated[StrictBool, SHAPE] = False
    """Whether the output layer shares the embedding's weights."""
    norm_eps: Annotated[Positive, SHAPE] = 1e-5
    """RMSNorm's epsilon."""
    rope_theta: Annotated[Positive, SAMPLES] = 10000.0
    """Base of the rotary embedding."""
    rope_scaling: Annotated[Positive, SAMPLES] = 1.0
    """Long-context factor (Llama 3.1's scaling, or DeepSeek's YaRN); 1 for none."""
    rope_original_len: Annotated[Size, SAMPLES] = 8192
    """The context length that `rope_scaling` extends."""
    trust_remote_code: Annotated[StrictBool, LOSS | KERNELS | CALIBRATION] = False
    """Whether the Python files in a named model's own repository are run, in place of the classes of transformers."""
    hf: HuggingFace = HuggingFace()
    moe: Experts = Experts()
    mla: LatentAttention = LatentAttention()
    video: Video = Video()

    @property
    def architecture(self) -> str:
        """The family as backends know it. A plug-in's family may be a variation on one of theirs."""
        return family_named(self.family).architecture

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.n_heads

    @property
    def head_sizes(self) -> tuple[int, int]:
        """Of a query or key head, and of a value head."""
        if self.has_latent_attention:
            return self.mla.nope_head_dim + self.mla.rope_head_dim, self.mla.v_head_dim
        return self.head_size, self.head_size

    @property
    def has_latent_attention(self) -> bool:
        return self.architecture == "deepseek_v3"

    @property
    def has_routing_bias(self) -> bool:
        """Whether the routers hold a bias. DeepSeek V3's always do, and others only while one is trained."""
        return bool(self.moe.bias_rate) or (self.has_latent_attention and self.moe.score == "sigmoid")

    @property
    def n_moe_layers(self) -> int:
        return max(0, self.n_layers - self.moe.n_dense_layers) if self.moe.n_experts else 0
