"""What a TorchTitan block keeps, recomputes and needs as scratch, in bytes for each token. Imports no torch."""

from typing import NamedTuple

from primus.backends.torchtitan.native_options import needs_turbo
from primus.config.schema import RunConfig
from primus.costs import deepep
from primus.costs.terms import EAGER_CAST_SCRATCH_BYTES, casts_eagerly, item_bytes
from primus.families.block_weights import attention_weights
from primus.kernels.catalog import chosen_kernel, wants_fused_block
from primus.kernels.context_parallel import exchanged_values, uses_ulysses

_EAGER_SWIGLU_BYTES = 42


class Footprint(NamedTuple):
    """A layer's activation memory, in bytes for each token."""

    kept: float
    """What the layer holds from its forward pass until its backward pass."""
    whole: float
    """All that the backward pass reads, whether it was kept or is recomputed."""
    scratch: float
    """The peak of the temporary gradients."""


def fused_kernels(config: RunConfig) -> str | None:
    """Returns the kernels of the fused operators, or None if the run's blocks do not use those operators."""
    if config.precision.scaling and chosen_kernel(config, "fused") == "triton":
        return "triton"
    return "inductor" if config.precision.delayed else None


def block_footprint(config: RunConfig, policy: str, *, moe: bool) -> Footprint:
    dim, item, residual = config.model.dim, item_bytes(config), residual_bytes(config)
    if moe:
        feed_forward, scratch = _experts(config, policy)
    else:
        hidden = config.model.ffn_dim / config.parallelism.tp
        feed_forward, scratch = _input(config, dim) + _gated(config, hidden), 2 * hidden * item
        scratch = max(scratch, _fused_scratch(config))
        scratch += hidden * item * needs_turbo(config)  # its cast reads a gradient that is written out first
        if _is_fused(config):  # compiled or not, it keeps only gate and up
            feed_forward = dim + 2 * hidden * item
    norm = norm_bytes(config, dim / config.parallelism.tp)
    first, second = norm + _attention(config), norm + feed_forward
    if moe and compiles_fp8(config) and wants_fused_block(config):
        # A layer outside the fused block keeps its input uncast, since the compiler cannot repeat a Triton kernel.
        latent = config.model.mla.q_rank + config.model.mla.kv_rank
        first += (dim + latent) * (item - 1) * config.model.has_latent_attention
        second += _shared_width(config) * item
    kept = whole = first + second
    if policy in ("full", "selective"):
        kept = residual + (_selected(config, moe) if policy == "selective" else 0)
    elif policy == "none" and not moe and (compiles_fp8(config) or _is_fused(config)):  # the casts are repeated
        kept = sum(_kept_of_halves(config, "gemms", moe=False))
        if needs_turbo(config):  # the compiler cannot repeat Primus-Turbo's casts
            kept += (2 * dim + config.model.n_heads * config.model.head_sizes[1] + hidden) * mx_bytes(config)
    elif policy != "none":  # the halves are recomputed one after the other
        of_first, of_second = _kept_of_halves(config, policy, moe=moe)
        if moe and policy == "gemms":
            of_second = second
        kept, whole = of_first + of_second, of_first + second
    # Under TP the output's gradient is gathered whole, and recomputing makes the output twice to scatter it.
    gathered = dim * item * (config.parallelism.tp > 1)
    scratch = gathered + max(scratch, 2 * gathered * (policy == "full"))
    scratch = max(scratch, first + norm + _attention_scratch(config) - whole)
    return Footprint(kept, max(whole, kept), residual + scratch + cast_scratch(config, moe=moe))


def _is_fused(config: RunConfig) -> bool:
    """Returns whether the run's dense blocks are sure to be fused blocks."""
    return bool(fused_kernels(config) and config.train.fuse_projections)


def _fused_scratch(config: RunConfig) -> float:
    """Returns the scratch of the fused block's SwiGLU in its backward pass, if kernel selection may choose that block.

    Triton's kernel reads the product's gradient, and writes the product in FP8 and the gradient of gate and up in two
    layouts. Inductor also writes out that gradient's magnitudes, and eager code makes several tensors in float32.
    """
    if not (config.precision.scaling and wants_fused_block(config)):
        return 0
    item = item_bytes(config)
    of_twins = 3 * item + 4 if config.train.compile else _EAGER_SWIGLU_BYTES
    return config.model.dim + config.model.ffn_dim * (of_twins if fused_kernels(config) == "inductor" else item + 5)


def _kept_of_halves(config: RunConfig, policy: str, *, moe: bool) -> tuple[float, float]:
    """Returns what attention's half and the feed-forward half keep, when each has its own checkpoint.

    Each half keeps its input. In eager code it also keeps its last GEMM's output, since only the compiler sees that
    nothing reads that again.
    """
    model, tp, item = config.model, config.parallelism.tp, item_bytes(config)
    has_no_checkpoint = _is_fused(config) and policy == "gemms" and model.architecture == "llama3"
    unread = 0 if config.train.compile or has_no_checkpoint else model.dim
    first = second = unread / tp * (tp > 1)  # TP's scattered sums
    if not _is_quadratic(config):
        first += model.n_heads / tp * (model.head_sizes[1] + 4 / item)
    if policy != "attention":
        first += sum(_projections(config)[:-1]) + unread + _kept_of_exchanges(config)
    if policy == "gemms":
        second += 2 * model.ffn_dim / tp + unread
    return residual_bytes(config) + first * item, residual_bytes(config) + (0 if moe else second * item)


def _kept_of_exchanges(config: RunConfig) -> float:
    """Returns the values that a policy which keeps attention's GEMMs keeps besides under Ulysses.

    The compiler sees that a Llama's backward pass reads only the heads that arrived, and not the GEMMs' outputs.
    """
    if not uses_ulysses(config):
        return 0
    is_unread = config.model.architecture == "llama3" and (config.train.compile or _is_fused(config))
    return sum(exchanged_values(config)) - is_unread * sum(_projections(config)[:-1])


def _projections(config: RunConfig) -> list[float]:
    """Returns the output widths of attention's GEMMs."""
    return [each.rows for each in attention_weights(config.model, config.parallelism.tp) if each.role == "linear"]


def cast_scratch(config: RunConfig, *, moe: bool) -> float:
    """Returns the scratch of an eager cast to FP8. The compiler fuses a cast into one kernel, which needs none."""
    if not casts_eagerly(config) or (_is_fused(config) and not moe):
        return 0
    hidden = _shared_width(config) if moe else config.model.ffn_dim / config.parallelism.tp
    return EAGER_CAST_SCRATCH_BYTES * max(hidden, config.model.dim)


def mx_bytes(config: RunConfig) -> float:
    """Returns the size of a value in MXFP8 or MXFP4, with its share of its block's scale."""
    return config.precision.bits / 8 + 1 / 32


def residual_bytes(config: RunConfig) -> float:
    """Returns the size of the residual stream between blocks, where TP shards the sequence."""
    return config.model.dim / config.parallelism.tp * item_bytes(config)


def norm_bytes(config: RunConfig, width: float) -> float:
    """Returns what an RMSNorm keeps: its input if it is fused, and two float32 tensors in eager code on a CPU."""
    if config.on_cpu and not config.train.compile:
        return (4 if config.lora.rank else 8) * width  # only the weight's gradient reads the second
    return width * item_bytes(config)


def routed_copies(config: RunConfig) -> float:
    """Returns how many routed rows a rank has for each token, if routing is even.

    Under EP, each TP rank routes only its own part of the tokens.
    """
    layout = config.parallelism
    return config.model.moe.top_k / (layout.tp if layout.ep > 1 else 1)


def _expert_width(config: RunConfig) -> float:
    return config.model.moe.top_k * config.model.moe.ffn_dim / config.parallelism.tp


def _shared_width(config: RunConfig) -> float:
    return config.model.moe.n_shared * config.model.moe.ffn_dim / config.parallelism.tp


def compiles_fp8(config: RunConfig) -> bool:
    """Returns whether the compiler keeps FP8 copies of activations. A LoRA's adapters need them uncast."""
    return bool(config.precision.scaling and config.train.compile and not config.lora.rank)


def _input(config: RunConfig, width: float) -> float:
    """Returns what linear layers keep of an input that they share. Compiled FP8 keeps only the cast copy."""
    return width if compiles_fp8(config) else width * item_bytes(config)


def _gated(config: RunConfig, hidden: float, *, convertible: bool = True) -> float:
    """Returns what a SwiGLU network keeps of its hidden layer. FP8 applies only if its layers are `convertible`.

    Eager code keeps the gate and up projections, the SiLU and the product. The compiler recomputes the SiLU, and with
    FP8 the product too.
    """
    tensors = 2 if convertible and compiles_fp8(config) else 3 if config.train.compile else 4
    return tensors * hidden * item_bytes(config)


def _attention(config: RunConfig) -> float:
    """Returns what attention and its projections keep without checkpointing."""
    model, tp, item = config.model, config.parallelism.tp, item_bytes(config)
    heads, exchanged = model.n_heads / tp, None
    if uses_ulysses(config):  # the output is held both by heads and by tokens
        exchanged = (sum(exchanged_values(config)) + heads * model.head_sizes[1]) * item
    if not model.has_latent_attention:
        rotated = (heads + model.kv_heads / tp) * model.head_size
        norms = norm_bytes(config, rotated) if model.architecture == "qwen3" else 0
        return _input(config, model.dim) + norms + (exchanged or 2 * rotated * item) + 4 * heads

    mla = model.mla
    key, latent = mla.nope_head_dim + mla.rope_head_dim, mla.q_rank + mla.kv_rank
    projections = _input(config, model.dim) + norm_bytes(config, latent) + _input(config, latent)
    if _is_quadratic(config):
        return projections + heads * (4 * (2 * key + mla.v_head_dim + config.train.seq_len) + mla.v_head_dim * item)
    # The values are a view, which keeps the unrotated keys alive beside them.
    return projections + (exchanged or heads * (2 * key + mla.nope_head_dim + 2 * mla.v_head_dim) * item) + 4 * heads


def _is_quadratic(config: RunConfig) -> bool:
    """Returns whether attention writes out all its scores, in float32.

    It does so on a CPU if keys and values differ in width, which the CPU's flash attention cannot take.
    """
    mla = config.model.mla
    unequal = config.model.has_latent_attention and mla.nope_head_dim + mla.rope_head_dim != mla.v_head_dim
    return config.on_cpu and unequal


def _attention_scratch(config: RunConfig) -> float:
    model, layout = config.model, config.parallelism
    if _is_quadratic(config):
        return 2 * 4 * config.train.seq_len * model.n_heads / layout.tp
    if uses_ulysses(config):  # the gradients, and the buffers that they are sent from and to
        return 3 * exchanged_values(config)[0] * item_bytes(config)
    # In a ring, a rank sees the keys and values of the whole sequence.
    return sum(config.model.head_sizes) * (model.n_heads + model.kv_heads * layout.cp) / layout.tp * item_bytes(config)


def _experts(config: RunConfig, policy: str) -> tuple[float, float]:
    """Returns what `LeanMoE` keeps, and its scratch."""
    model, item = config.model, item_bytes(config)
    routed = routed_copies(config) * model.dim * item
    router = 4 * model.moe.n_experts + 3 * 8 * model.moe.top_k  # the scores, and three lists of indices
    inputs = model.dim * item
    if deepep.uses_deepep(config):
        of_routed, scratch = deepep.routed_bytes(config)
        return inputs + router + _gated(config, _shared_width(config)) + of_routed, scratch
    hidden = _gated(config, _expert_width(config), convertible=False) + _gated(config, _shared_width(config))
    scratch = routed
    if policy not in ("none", "gemms"):
        # Under EP the outputs pass through a second copy on their way back. Uncompiled, their sum is in float32.
        scratch += routed * (config.parallelism.ep > 1) + 4 * model.dim * (not config.train.compile)
    return inputs + router + 2 * routed + hidden, scratch


def _selected(config: RunConfig, moe: bool) -> float:
    """Returns what selective checkpointing keeps: the outputs of every second GEMM, of attention and of collectives."""
    model, layout = config.model, config.parallelism
    gemms = _projections(config)
    hidden = _shared_width(config) if moe else model.ffn_dim / layout.tp
    gemms += [hidden, hidden, model.dim] if hidden else []
    # The compiler sees that nothing reads the last GEMM's output again.
    kept = sum(gemms[: -1 if config.train.compile and hidden else None : 2])
    if not config.on_cpu:  # the CPU's attention is not on TorchTitan's list
        kept += model.n_heads / layout.tp * config.model.head_sizes[1]
    if layout.tp > 1:
        kept += 2 * model.dim / layout.tp
    sends_rows = moe and layout.ep > 1 and not deepep.uses_deepep(config)
    if sends_rows and model.has_latent_attention:  # only DeepSeek's list has the all_to_all
        kept += 2 * routed_copies(config) * model.dim
    return kept * item_bytes(config)
