"""What a block of `transformers` keeps, recomputes and needs as scratch. This module imports no torch.

Every figure is in bytes for each token of a rank. Those of compiled blocks were checked on the software GPU.
"""

from typing import NamedTuple

from primus.config.schema import RunConfig
from primus.costs import deepep
from primus.costs.terms import EAGER_CAST_SCRATCH_BYTES, casts_eagerly, item_bytes
from primus.kernels.head_shares import head_shares
from primus.weights.layers import Attention, Experts, Layer, Mlp, Recurrence

_SCAN_TOKENS = 512
"""The tokens of each sample that the plain scan works on at once. It keeps a state for each such piece."""


class Footprint(NamedTuple):
    """The activations of a block under its checkpointing policy."""

    kept: float
    """What it holds from its forward pass until its backward pass."""
    peak: float
    """The most that it holds in either pass, with what is recomputed and the temporary gradients."""


class _Part(NamedTuple):
    """The activations of one part of a block, apart from its input."""

    whole: float
    """What the backward pass reads, if nothing is recomputed."""
    scratch: float
    gemms: float = 0
    """The outputs of its GEMMs, but for the last, and of any exchange after them."""
    attended: float = 0
    """The output of attention's kernel."""


def footprint(config: RunConfig, layer: Layer, policy: str) -> Footprint:
    kept, peak = _without_indexer(config, layer, policy)
    return Footprint(kept, max(peak, _indexer(config, layer.mixer)) if isinstance(layer.mixer, Attention) else peak)


def _indexer(config: RunConfig, mixer: Attention) -> float:
    """Returns the float32 scores that an indexer makes of all pairs of tokens, before the block keeps anything.

    In a batch of several samples, transformers 5.27 also copies the keys for every query.
    """
    train = config.train
    values = mixer.index_heads * (1 if train.compile else 2) + mixer.index_size * (train.local_batch_size > 1)
    return 4 * values * train.seq_len * config.parallelism.cp


def _without_indexer(config: RunConfig, layer: Layer, policy: str) -> Footprint:
    item, dim, compiled = item_bytes(config), config.model.dim, config.train.compile
    stream, has_input = item * dim, [bool(layer.mixer), bool(layer.mlps or layer.experts)]
    norms, inputs = layer.norms * _norm(config, dim, has_bias=layer.norm_size > dim), stream * sum(has_input)
    mixer = _mixer(config, layer.mixer) if layer.mixer else _Part(0, 0)
    mlps = [_mlp(config, each) for each in layer.mlps]
    experts = _experts(config, layer.experts, policy) if layer.experts else _Part(0, 0)
    parts = [mixer, *mlps, experts]
    whole, scratch = norms + inputs + sum(each.whole for each in parts), stream + max(each.scratch for each in parts)
    if policy in ("none", "full"):
        return Footprint(whole if policy == "none" else stream, whole + scratch)

    projects = policy == "gemms" or (policy == "projections" and layer.attention_linears)
    of_mixer = mixer.attended + (mixer.gemms + stream * (not compiled or not layer.experts)) * bool(
        projects and layer.mixer
    )
    of_mlps = (sum(each.gemms for each in mlps) + stream * len(mlps) * (not compiled)) * (policy == "gemms")
    if not layer.experts:
        return Footprint(min(whole, stream + of_mixer + of_mlps), whole + scratch)
    # Beside routed experts, each part has its own checkpoint, and keeps its input. The experts keep all or nothing.
    of_experts = experts.whole if policy == "gemms" else _routing(config, layer.experts)
    kept = stream * layer.norms + inputs + of_mixer + of_mlps + of_experts
    again = [mixer.whole - of_mixer + mixer.scratch, experts.whole - of_experts + experts.scratch]
    return Footprint(kept, kept + stream + max(*again, *(each.whole + each.scratch for each in mlps), 0))


def exchanged(config: RunConfig, mixer: Attention | Recurrence) -> tuple[int, int]:
    """Returns how many values of a token go into attention or a scan, and come out. Ulysses sends as many."""
    if isinstance(mixer, Recurrence):
        return (mixer.channels + 2 * mixer.heads, mixer.heads * mixer.value) if mixer.heads else (0, 0)
    cp = config.parallelism.cp
    shares = head_shares(mixer.heads, mixer.kv_heads, cp)
    return cp * (
        shares.heads * mixer.key + shares.kv_heads * (mixer.key + mixer.value)
    ), cp * shares.heads * mixer.value


def _norm(config: RunConfig, width: int, *, has_bias: bool = False) -> float:
    """Returns what a norm keeps. Uncompiled, that is its input in float32, and the values that it normalised."""
    item = item_bytes(config)
    return width * (item if config.train.compile or has_bias else 4 + item * (not config.lora.rank))


def _mixer(config: RunConfig, mixer: Attention | Recurrence) -> _Part:
    part = _attention(config, mixer) if isinstance(mixer, Attention) else _recurrence(config, mixer)
    if (cp := config.parallelism.cp) == 1:
        return part
    if isinstance(mixer, Attention) and mixer.selects:  # every rank runs such a layer on the whole sample
        return _Part(*(cp * each for each in part))
    sent, received = (item_bytes(config) * each for each in exchanged(config, mixer))
    # Unless the compiler can compute a projection's output from what was exchanged, a policy keeps both.
    keeps_both = not config.train.compile or isinstance(mixer, Recurrence) or mixer.normed
    gemms = part.gemms + received + sent * bool(keeps_both)
    return _Part(part.whole + received, part.scratch + sent, gemms, part.attended)


def _attention(config: RunConfig, mixer: Attention) -> _Part:
    item, length = item_bytes(config), config.train.seq_len
    inputs, attended = (item * each for each in exchanged(config, mixer))
    gemms = item * sum(each.rows for each in mixer.linears[:-1] if each.takes_adapter)
    whole, scratch = _norm(config, mixer.normed) + inputs + attended + 4 * mixer.heads, 2 * inputs
    if mixer.shares_keys:
        whole -= item * mixer.kv_heads * (mixer.key + mixer.value)
    if mixer.is_gated:  # the gate, and its product with the output
        whole += (2 if config.train.compile else 3) * attended
    if mixer.is_latent:  # the normed latents, and the unrotated keys that the values are a view beside
        whole += item * (mixer.normed + mixer.linears[-2].rows) - attended
    if mixer.selects:  # a mask over all pairs of tokens
        whole += item * length
    return _Part(whole, scratch, gemms, attended + 4 * mixer.heads)


def _recurrence(config: RunConfig, mixer: Recurrence) -> _Part:
    item, compiled = item_bytes(config), config.train.compile
    gemms = item * sum(each.rows for each in mixer.linears[:-1])
    if mixer.kind == "convolution":  # its two gates' products, and the convolution's output
        return _Part(gemms + item * mixer.channels * (1 if compiled else 3), gemms, gemms)
    inner, state = mixer.heads * mixer.value, mixer.heads * mixer.key * mixer.value
    # The convolution's output before and after its activation, and the scan's before and after its norm.
    whole = gemms + 2 * item * (mixer.channels + inner) + 4 * state / _SCAN_TOKENS
    if mixer.kind == "delta_rule":  # the normalised queries and keys
        whole += item * (mixer.channels - inner)
    if not compiled:  # the gated norm's steps in float32
        whole += 4 * 4 * inner
    of_a_piece = 4 * mixer.heads * (640 + 8 * (mixer.key + mixer.value)) + state / 8
    of_a_piece *= min(1, _SCAN_TOKENS / config.train.seq_len) / (1 if mixer.kind == "delta_rule" else 2)
    return _Part(whole, of_a_piece + item * (mixer.channels + 2 * inner), gemms)


def _hidden_tensors(config: RunConfig, *, is_gated: bool) -> int:
    """Returns how many tensors of its hidden size an MLP keeps. The compiler recomputes the activation."""
    return 2 + is_gated if config.train.compile else 4 if is_gated else 5


def _mlp(config: RunConfig, mlp: Mlp) -> _Part:
    hidden = item_bytes(config) * mlp.hidden
    casts = EAGER_CAST_SCRATCH_BYTES * mlp.hidden * casts_eagerly(config)
    gemms = item_bytes(config) * sum(each.rows for each in mlp.linears[:-1])
    gated_output = item_bytes(config) * config.model.dim * (mlp.linears[0].rows == 1)  # as of Qwen's shared expert
    return _Part(hidden * _hidden_tensors(config, is_gated=mlp.is_gated) + gated_output, 2 * hidden + casts, gemms)


def _routing(config: RunConfig, experts: Experts) -> float:
    """Returns what every policy but `full` keeps: the router's tensors, lists of indices, and any norms' inputs."""
    router = 4 * (experts.count + config.model.dim * (experts.routes_in_float32 and item_bytes(config) < 4))
    return router + 3 * 8 * experts.top_k + experts.norms * _norm(config, config.model.dim)


def _experts(config: RunConfig, experts: Experts, policy: str) -> _Part:
    item = item_bytes(config)
    if deepep.uses_deepep(config):
        kept, scratch = deepep.routed_bytes(config)
        return _Part(kept + _routing(config, experts), scratch)
    rows, is_gated = item * experts.top_k * experts.width, experts.matrices[0].rows > experts.hidden
    hidden = item * experts.top_k * experts.hidden
    whole = _routing(config, experts) + 2 * rows + hidden * _hidden_tensors(config, is_gated=is_gated)
    whole += item * experts.width * len(experts.linears)
    if experts.matrices[0].has_bias and not config.train.compile:  # GPT-OSS's activation has three more steps
        whole += 3 * hidden
    # The rows' gradient has a second copy under `ep`. A recomputation and an adapter each hold one more.
    copies = 1 + (config.parallelism.ep > 1) + (policy not in ("none", "gemms")) + bool(config.lora.rank)
    return _Part(whole, max(rows * copies, 2 * hidden))
