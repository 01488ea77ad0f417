"""A model's shape."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import StrictBool

from primus.config.schema.effects import CALIBRATION, HELD, KERNELS, LABEL, LOSS, OUTPUT, SAMPLES, SHAPE, TOKENS
from primus.config.schema.ranges import BelowOne, Count, Degree, Natural, NonNegative, Positive, Size, Text
from primus.plugins import family_named


@dataclass(frozen=True)
class Experts:
    n_experts: Annotated[Natural, SHAPE] = 0
    """The number of routed experts in each mixture-of-experts layer. 0 makes the model dense."""
    top_k: Annotated[Size, SHAPE] = 1
    """The number of experts that each token is routed to."""
    n_shared: Annotated[Natural, SHAPE] = 0
    """The number of shared experts, which every token passes through."""
    ffn_dim: Annotated[Size, SHAPE] = 128
    """The hidden size of one expert."""
    n_dense_layers: Annotated[Natural, SHAPE] = 0
    """The number of leading layers that have a dense feed-forward network in place of experts."""
    score: Annotated[Literal["softmax", "sigmoid"], SHAPE] = "softmax"
    """The function that turns the router's logits into scores."""
    normalize: Annotated[StrictBool, SHAPE] = False
    """Whether the scores of a token's chosen experts are normalised to sum to 1."""
    scale: Annotated[Positive, SHAPE] = 1.0
    """The factor that the routing scores are multiplied by."""
    n_groups: Annotated[Size, SHAPE] = 1
    """The number of groups that the experts are divided into, for group-limited routing."""
    top_groups: Annotated[Size, SHAPE] = 1
    """The number of expert groups that one token may be routed to."""
    group_score: Annotated[Literal["best_two", "best"], SHAPE | HELD] = "best_two"
    """How expert groups are ranked for a token: by the sum of their two best scores (`best_two`, as in DeepSeek V3),
    or by their best score (`best`, as in V2)."""
    bias_rate: Annotated[NonNegative | None, LOSS | KERNELS | CALIBRATION | HELD] = None
    """The step size of the routing bias that balances the experts' load. With 0, the model's bias stays as it is. By
    default it is 0.001 for a model that was published with such a bias."""
    aux_loss: Annotated[NonNegative | None, LOSS | KERNELS | HELD] = None
    """The weight of the auxiliary loss that balances the experts' load, or 0 for none. By default it is the weight
    that the model was published with."""
    aux_scope: Annotated[Literal["model", "layer", "sample"] | None, LOSS | HELD] = None
    """What the auxiliary loss balances the load over: all layers together (`model`, as in transformers), each layer
    (`layer`), or each layer within each sample (`sample`). By default it is as the model was published."""


@dataclass(frozen=True)
class LatentAttention:
    q_rank: Annotated[Natural, SHAPE] = 0
    """The rank of the low-rank query projection in multi-head latent attention, or 0 for a full projection."""
    kv_rank: Annotated[Size, SHAPE] = 512
    """The rank of the low-rank key-value projection in multi-head latent attention."""
    nope_head_dim: Annotated[Size, SHAPE] = 128
    """The size of the part of a query or key head that has no rotary embedding."""
    rope_head_dim: Annotated[Size, SHAPE] = 64
    """The size of the part of a query or key head that has the rotary embedding."""
    v_head_dim: Annotated[Size, SHAPE] = 128
    """The size of a value head."""
    yarn: Annotated[StrictBool | None, SAMPLES | HELD] = None
    """Whether the context is extended by YaRN, with the factor `model.rope_scaling`. By default it follows the
    weights of `checkpoint.init_from`. From scratch, it is on if `train.seq_len` exceeds `model.rope_original_len`."""
    yarn_mscale: Annotated[Positive, SAMPLES | HELD] = 1.0
    """YaRN's `mscale`, which adjusts the attention's softmax scale."""


@dataclass(frozen=True)
class Video:
    encoders: Annotated[Text | None, TOKENS] = None
    """The diffusers pipeline, as a Hugging Face name or a folder, whose VAE and text encoder are used. By default it
    is `checkpoint.init_from`. Without that, they are tiny and random."""
    revision: Annotated[Text | None, TOKENS | HELD] = None
    """The branch, tag or commit of `model.video.encoders` on the Hugging Face Hub. A run records the commit, and
    keeps using it."""
    latent_channels: Annotated[Size, SHAPE] = 16
    """The number of channels in the VAE's latents."""
    vae_stride: Annotated[Literal[8, 16], SHAPE] = 8
    """The number of pixels to one latent, along the height and the width: 8 for Wan 2.1's VAE and 16 for Wan 2.2's."""
    text_dim: Annotated[Size, SHAPE] = 4096
    """The size of the text encoder's embeddings."""
    freq_dim: Annotated[Size, SHAPE] = 256
    """The size of the timestep's sinusoidal embedding."""
    boundary: Annotated[BelowOne, SHAPE] = 0.0
    """The noise level below which a second transformer takes over, as in Wan 2.2 A14B. 0 means a single transformer."""
    takes_images: Annotated[StrictBool, SHAPE] = False
    """Whether the model can start a clip from a given image, as Wan 2.2 TI2V can."""


@dataclass(frozen=True)
class HuggingFace:
    source: Annotated[Text | None, LABEL] = None
    """The Hugging Face name or folder that the model was read from. `model=ORG/NAME` sets it."""
    config: Annotated[Text | None, KERNELS | CALIBRATION | LABEL] = None
    """The text of a Hugging Face model's `config.json`. `model=ORG/NAME` sets it."""
    parameters: Annotated[Count | None, LABEL] = None
    """The number of parameters in a Hugging Face model's weight files. `model=ORG/NAME` sets it if Primus cannot
    count them from `config.json`."""


@dataclass(frozen=True)
class Model:
    name: Annotated[Text, LABEL] = "llama3_tiny"
    family: Annotated[Text, SHAPE] = "llama3"
    """The architecture: `llama3`, `qwen3`, `deepseek_v3`, `wan`, a plug-in's family, or `hugging_face` for a model
    that only its `config.json` describes."""
    dim: Annotated[Size, SHAPE] = 128
    """The hidden size, which is the width of the residual stream."""
    n_layers: Annotated[Degree, SHAPE] = 4
    """The number of transformer blocks."""
    n_heads: Annotated[Size, SHAPE] = 4
    """The number of attention heads."""
    n_kv_heads: Annotated[Size | None, SHAPE] = None
    """The number of key-value heads, for grouped-query attention. By default there is one for each attention head."""
    head_dim: Annotated[Size | None, SHAPE] = None
    """The size of an attention head, which Qwen3 sets apart from the hidden size. By default it is `dim / n_heads`."""
    ffn_dim: Annotated[Size, SHAPE] = 384
    """The hidden size of a dense feed-forward network."""
    vocab_size: Annotated[Size, SHAPE] = 512
    """The number of rows in the embedding. It must be at least the tokenizer's size."""
    tie_embeddings: Annotated[StrictBool, SHAPE] = False
    """Whether the output layer shares the embedding's weights."""
    norm_eps: Annotated[Positive, SHAPE] = 1e-5
    """The epsilon of RMSNorm."""
    rope_theta: Annotated[Positive, SAMPLES] = 10000.0
    """The base of the rotary embedding (RoPE)."""
    rope_scaling: Annotated[Positive, SAMPLES] = 1.0
    """The factor by which the context is extended: by Llama 3.1's RoPE scaling for a Llama, and by YaRN for a Qwen
    or a DeepSeek. 1 means no scaling, or for a model that only its `config.json` describes, the scaling that it has."""
    rope_original_len: Annotated[Size, SAMPLES] = 8192
    """The context length that `model.rope_scaling` extends. If only that factor is given, for a Qwen or for a
    Hugging Face Llama, this is the length that the weights were trained at."""
    context_len: Annotated[Size | None, OUTPUT | HELD] = None
    """The most tokens that a document may have, where that is more than the context of the starting weights. It
    changes no rotary embedding, and the export states it as the model's context."""
    trust_remote_code: Annotated[StrictBool, LOSS | KERNELS | CALIBRATION] = False
    """Whether the Python files in a Hugging Face model's repository are run, in place of the classes in
    transformers."""
    hf: HuggingFace = HuggingFace()
    moe: Experts = Experts()
    mla: LatentAttention = LatentAttention()
    video: Video = Video()

    @property
    def architecture(self) -> str:
        """Returns the family as the backends know it. A plug-in's family may be a variation on a built-in one."""
        return family_named(self.family).architecture

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.n_heads

    @property
    def head_sizes(self) -> tuple[int, int]:
        """Returns the size of a query or key head, and the size of a value head."""
        if self.has_latent_attention:
            return self.mla.nope_head_dim + self.mla.rope_head_dim, self.mla.v_head_dim
        return self.head_size, self.head_size

    @property
    def has_latent_attention(self) -> bool:
        return self.architecture == "deepseek_v3"

    @property
    def has_routing_bias(self) -> bool:
        """Returns whether the routers hold a bias. DeepSeek V3's always do, and others only if the bias is trained."""
        return bool(self.moe.bias_rate) or (self.has_latent_attention and self.moe.score == "sigmoid")

    @property
    def n_moe_layers(self) -> int:
        return family_named(self.family).expert_layers(self) if self.moe.n_experts else 0
