"""The layers that Primus puts in place of TorchTitan's: MoE, experts, attention, rotary, loss, and MXFP8 linears."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.functional import silu
from torchtitan.components.quantization.utils import module_filter_fn
from torchtitan.config import JobConfig
from torchtitan.models.deepseek_v3.model.model import apply_rotary_emb as _stock_deepseek_rotary
from torchtitan.models.llama3.model.model import apply_rotary_emb as _stock_llama_rotary
from torchtitan.models.moe import MoE
from torchtitan.models.moe.moe import GroupedExperts
from torchtitan.protocols.model_converter import register_model_converter

from primus.backends.tensors import plain_name
from primus.backends.torchtitan.description import TURBO_MXFP8
from primus.backends.torchtitan.patches import chosen
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.kernels.attention import Attend
from primus.kernels.catalog import is_installed
from primus.kernels.fused_loss import VocabShard, linear_cross_entropy
from primus.kernels.grouped_mm import expert_inputs, grouped_mm_kernel
from primus.kernels.trials import run_trials
from primus.kernels.turbo import fp8_linear

_EXPERT_OPTIONS = {
    "model.converters": ["quantize.linear.float8", "quantize.grouped_mm.float8"],
    "quantize.grouped_mm.float8.fqns": ["moe.experts"],
}
_MX_BLOCK = 32


class LeanMoE(MoE):
    """TorchTitan's router, experts and weights, with a combine step that takes less memory.

    TorchTitan weighs the experts' outputs in float32, and so keeps a float32 copy of each for the
    backward pass. Here they stay in their own dtype; the GEMM still accumulates in float32.
    """

    tp_mesh: DeviceMesh | None = None
    splits_tokens: bool = False
    """With TP and EP together, each TP rank routes its own share of the tokens."""

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.view(-1, x.shape[-1])
        routed, counts, scores, order = self.route(tokens)
        return self.combine(tokens, self.experts(routed, counts), scores, order).view(x.shape)

    def route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The tokens sorted by expert, how many each expert has, and their scores and places."""
        scores, chosen, counts = self.router(tokens, self.expert_bias)
        with torch.no_grad():
            self.tokens_per_expert.add_(counts)
        _, order, counts = self.reorderer(scores, chosen)

        # Under TP a rank computes a part of the output, so its gradients here are parts too.
        # TorchTitan takes them for the whole, and the router learns from one rank's part.
        scores = _sum_gradient(scores, self.tp_mesh)
        routed = _sum_gradient(tokens, self.tp_mesh if self.splits_tokens else None)[order // self.router.top_k]
        return routed, counts, scores, order

    def combine(self, tokens: Tensor, routed: Tensor, scores: Tensor, order: Tensor) -> Tensor:
        shared, top_k = self.shared_experts(tokens) if self.shared_experts is not None else None, self.router.top_k
        by_token = routed.new_zeros(len(tokens) * top_k, tokens.shape[1]).index_put_((order,), routed)
        out = torch.bmm(scores.to(routed.dtype).unsqueeze(1), by_token.view(len(tokens), top_k, -1)).squeeze(1)
        return out if shared is None else out + shared


def _sum_gradient(tensor: Tensor, mesh: DeviceMesh | None) -> Tensor:
    if mesh is None:
        return tensor
    return DTensor.from_local(tensor, mesh, [Replicate()], run_check=False).to_local(grad_placements=[Partial()])


def forget_routing(model: nn.Module) -> None:
    """Clears the counts that balance the experts, after a pass that was not training."""
    for module in model.modules():
        if isinstance(module, MoE):
            module.tokens_per_expert.zero_()


def run_experts(config: RunConfig, name: str) -> Callable[..., Tensor]:
    multiply = grouped_mm_kernel(name, config.precision.scaling)

    def run(w1: Tensor, w2: Tensor, w3: Tensor, x: Tensor, counts: Tensor) -> Tensor:
        if name == "loop":
            return multiply(silu(multiply(x, w1, counts)) * multiply(x, w3, counts), w2, counts)
        rows, w1, w2, w3 = (each.bfloat16() for each in (x, w1, w2, w3))  # autocast does not know these kernels
        return multiply(silu(multiply(rows, w1, counts)) * multiply(rows, w3, counts), w2, counts).type_as(x)

    return run


def attention_forward(attend: Attend) -> Callable[..., Tensor]:
    def forward(*qkv: Tensor, scale: float | None = None, is_causal: bool = True, **_: Any) -> Tensor:
        q, k, v = ((each.to_local() if isinstance(each, DTensor) else each).transpose(1, 2) for each in qkv)
        # Autocast leaves normalised queries and keys in float32, and does not know these kernels.
        return attend(q.type_as(v), k.type_as(v), v, causal=is_causal, scale=scale).transpose(1, 2)

    return forward


def llama_rotary(q: Tensor, k: Tensor, freqs_cis: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if positions is not None or not torch.compiler.is_compiling():
        return _stock_llama_rotary(q, k, freqs_cis, positions)
    return _rotate(q, freqs_cis), _rotate(k, freqs_cis)


def deepseek_rotary(x: Tensor, freqs_cis: Tensor, positions: Tensor | None = None) -> Tensor:
    if positions is not None or not torch.compiler.is_compiling():
        return _stock_deepseek_rotary(x, freqs_cis, positions)
    return _rotate(x, freqs_cis)


def _rotate(heads: Tensor, freqs_cis: Tensor) -> Tensor:
    """In real arithmetic: Inductor has no complex numbers, and could not fuse TorchTitan's with the casts around it."""
    cos, sin = torch.view_as_real(freqs_cis)[None, : heads.shape[1], None].unbind(-1)
    first, second = heads.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(-2).type_as(heads)


def fused_loss(hidden: Tensor, weight: Tensor, labels: Tensor, compiled: bool) -> Tensor:
    """One element for each tensor-parallel rank. They add up to the summed cross-entropy."""
    if not isinstance(weight, DTensor):
        return linear_cross_entropy(hidden, weight, labels, compiled=compiled).unsqueeze(0).clone()
    assert isinstance(hidden, DTensor)
    mesh = weight.device_mesh
    shard = VocabShard(-(-weight.shape[0] // mesh.size()) * mesh.get_local_rank(), mesh.get_group())
    local = hidden.to_local(grad_placements=[Partial()])
    share = linear_cross_entropy(local, weight.to_local(), labels, shard=shard, compiled=compiled)
    # Sharded on its last dimension like the logits it replaces, as the layer's TP hook expects.
    return DTensor.from_local(share.unsqueeze(0), mesh, [Shard(0)], run_check=False)


class TurboMXLinear(nn.Linear):
    """torchao's MX layer lays out its scales for NVIDIA's GPUs, and ROCm reads them otherwise."""

    def forward(self, input: Tensor) -> Tensor:
        out = fp8_linear(input.flatten(0, -2).bfloat16(), self.weight.bfloat16(), "mx")
        out = out.unflatten(0, input.shape[:-1])
        return out if torch.is_autocast_enabled(input.device.type) else out.type_as(input)


class _TurboMXConverter:
    def __init__(self, job: JobConfig, _dims: Any) -> None:
        if not is_installed("turbo"):
            raise RunFailure("MXFP8 on an AMD GPU needs Primus-Turbo, as in AMD's image. Use that, or precision=fp8.")
        self._never = job.quantize.linear.mx.filter_fqns

    def convert(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            if module_filter_fn(module, name, self._never) and not any(
                size % _MX_BLOCK for size in module.weight.shape
            ):
                module.__class__ = TurboMXLinear

    def post_optimizer_hook(self, model: Any) -> None:
        """Its scales come from each tensor as it is used."""


@functools.cache
def register_converter() -> None:
    register_model_converter(_TurboMXConverter, TURBO_MXFP8)


def expert_options(config: RunConfig, device: torch.device) -> tuple[dict[str, Any], list[str]]:
    """TorchTitan's options for FP8 experts, and notes. All ranks call it together."""
    if not (config.precision.scaling and config.model.n_moe_layers) or chosen(config, "grouped_mm") == "turbo_fp8":
        return {}, []
    obstacles: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(obstacles, _why_not_torchaos_experts(config, device))
    if obstacle := next(filter(None, obstacles), None):
        return {}, [f"The routed experts stay in {config.precision.dtype}: {obstacle}."]
    return _EXPERT_OPTIONS, []


def converted_layers(model: nn.Module, grouped_mm: str = "loop") -> list[str]:
    return [name for name, module in model.named_modules() if _is_converted(module, grouped_mm)]


def count_converted(config: RunConfig, parts: list[nn.Module], dims: Any) -> Counter[str]:
    """The FP8 layers of all pipeline stages, by their names within a block. All ranks call it together."""
    mine = [plain_name(name) for part in parts for name in converted_layers(part, chosen(config, "grouped_mm"))]
    stages = [mine] * dims.pp
    if dims.pp_enabled:
        dist.all_gather_object(stages, mine, group=dims.get_mesh("pp").get_group())
    if not any(stages):
        raise RunFailure("No layer could be converted to FP8: their sizes must be multiples of 16.")
    return Counter(name.split(".", 2)[-1] for stage in stages for name in stage)


def _why_not_torchaos_experts(config: RunConfig, device: torch.device) -> str | None:
    obstacles = {
        "precision.experts is false": not config.precision.experts,
        "there is no FP8 kernel for them on a CPU": config.on_cpu,
        "TorchTitan has MXFP8 experts only on NVIDIA Blackwell": config.precision.scaling == "mx",
        "on gfx942 they need kernels.grouped_mm=turbo_fp8": config.hw.arch == "gfx942",
        "torchao's kernel needs kernels.grouped_mm=torch": chosen(config, "grouped_mm") != "torch",
        "torchao's kernel excludes PP and CP": config.parallelism.pp * config.parallelism.cp > 1,
        "their size is not a multiple of 16": config.model.moe.ffn_dim % (16 * config.parallelism.tp) != 0,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None) or _try_kernel(config, device)


def _try_kernel(config: RunConfig, device: torch.device) -> str | None:
    """Whether a PyTorch build has the kernel depends on its flags, so the only way to know is to call it."""
    rows, weights, counts = expert_inputs(config, device)

    def multiply(rows: Tensor, weights: Tensor) -> Tensor:
        from torchao.prototype.moe_training.scaled_grouped_mm import _quantize_then_scaled_grouped_mm

        return _quantize_then_scaled_grouped_mm(rows, weights.transpose(-2, -1), counts.cumsum(0, dtype=torch.int32))

    def reference(rows: Tensor, weights: Tensor) -> Tensor:
        return grouped_mm_kernel("loop")(rows, weights, counts)

    problem = run_trials(["torchao"], lambda _: multiply, reference, [rows, weights])["torchao"].problem
    return problem and f"torchao's kernel failed its trial, since {problem}"


def _is_converted(module: Any, grouped_mm: str) -> bool:
    if isinstance(module, GroupedExperts):
        weight = module.w1.detach()
        wrapped = type(weight.to_local() if isinstance(weight, DTensor) else weight) is not torch.Tensor
        return wrapped or grouped_mm == "turbo_fp8"
    return type(module).__name__ in ("Float8Linear", "MXLinear", "TurboMXLinear")
