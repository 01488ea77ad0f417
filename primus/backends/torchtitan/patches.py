"""Every patch to TorchTitan 0.2.2, and to torch on its behalf, each with its reason.

Some must be in place before TorchTitan loads, so this module imports it only inside functions.
"""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from primus.config.schema import RunConfig
from primus.kernels.attention import attention_kernel, on_this_build, sdpa_backends
from primus.kernels.catalog import candidates, is_sdpa
from primus.kernels.grouped_mm import PADDING_ROWS, grouped_mm_kernel
from primus.kernels.packed_attention import packed_kernel
from primus.plugins import source_of
from primus.training.lora.token_rows import changes_of
from primus.training.patching import replace, replaced

_KERNELS = "torchtitan.models.moe.kernels"
_histc = torch.histc


def chosen(config: RunConfig, kind: str) -> str:
    return candidates(config, kind)[0]


# Loading TorchTitan, and running it on a CPU


def apply(config: RunConfig) -> None:
    # Primus brings its own data. TorchTitan's loaders would import `datasets`, at a second and 100 MB a rank.
    loaders = ModuleType("torchtitan.hf_datasets.text_datasets")
    vars(loaders).update(build_text_dataloader=None, build_text_validation_dataloader=None)
    sys.modules.setdefault(loaders.__name__, loaders)
    if config.on_cpu:
        import_torchtitan()


def import_torchtitan() -> None:
    """For a CPU. Must come before any other import of TorchTitan."""
    if "torchtitan" in sys.modules:
        return
    _load_kernels_without_triton()
    # With no accelerator TorchTitan assumes CUDA, and its modules copy that choice as they load.
    with replaced("torch._utils", _get_available_device_type=lambda: "cpu"):
        importlib.import_module("torchtitan")
    replace(torch, "histc", _histc_of_integers)
    # FP8 is emulated here, so the converters' checks for a capable GPU do not apply.
    for converter in ("float8", "mx"):
        replace(f"torchtitan.components.quantization.{converter}", "has_cuda_capability", lambda *_: True)


def _load_kernels_without_triton() -> None:
    """One file imports Triton, for the expert permutation, and has a CPU version of its kernel.

    The stub is removed at once, since Inductor breaks if it finds a Triton that is not real.
    """
    package = importlib.util.find_spec("torchtitan")
    assert package and package.origin, "torchtitan is not installed"
    spec = importlib.util.spec_from_file_location(_KERNELS, Path(package.origin).parent / "models/moe/kernels.py")
    assert spec and spec.loader
    kernels = importlib.util.module_from_spec(spec)
    stub: Any = SimpleNamespace(jit=lambda kernel: kernel, language=SimpleNamespace(constexpr=int))
    stubs = {"triton": stub, "triton.language": stub.language}
    real = {name: sys.modules[name] for name in stubs if name in sys.modules}
    sys.modules.update(stubs)
    try:
        spec.loader.exec_module(kernels)
    finally:
        for name in stubs:
            del sys.modules[name]
        sys.modules.update(real)
    replace(kernels, "fill_indices_wrapper", kernels.fill_indices_cpu)
    sys.modules[_KERNELS] = kernels


def _histc_of_integers(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The router counts its int64 choices with `histc`, whose CPU kernel takes only floats."""
    if input.is_floating_point():
        return _histc(input, bins, min, max)
    chosen = ((input.flatten() - min) * bins // (max - min)).clamp(max=bins - 1)
    return input.new_zeros(bins).scatter_add(0, chosen, torch.ones_like(chosen))


def adapt_model(model: nn.Module) -> None:
    """For a CPU. Called on each part of the model, once it is parallelised."""
    for name, module in model.named_modules():
        if name.endswith("inner_attention"):
            module.register_forward_pre_hook(_local_heads)
        if type(module).__name__ == "Float8Linear":
            _emulate(module)


def _local_heads(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Qwen3 passes DTensors to attention under TP, and the CPU kernel has no rule for them."""
    return tuple(each.to_local() if isinstance(each, DTensor) else each for each in inputs)


def _emulate(linear: Any) -> None:
    """TorchTitan drops its `emulate` option when a recipe such as rowwise is named."""
    linear.config = dataclasses.replace(linear.config, emulate=True)
    gemms = linear.linear_mm_config
    linear.linear_mm_config = type(gemms)(*(gemm._replace(emulate=True) for gemm in gemms))


# Layers and kernels


def use_own_layers(model: Any, config: RunConfig) -> None:
    """TorchTitan has no option for another MoE, attention kernel, rotary embedding or grouped GEMM."""
    from torchtitan.distributed.expert_parallel import ExpertParallel
    from torchtitan.models.attention import ScaledDotProductAttentionWrapper
    from torchtitan.models.moe import MoE
    from torchtitan.models.moe.moe import GroupedExperts
    from torchtitan.models.moe.utils import set_token_group_alignment_size_m

    from primus.backends.torchtitan import layers, moe

    attention, grouped_mm = chosen(config, "attention"), chosen(config, "grouped_mm")
    for module in model.modules():
        if type(module) is MoE:
            module.__class__, module.exchanges_tokens = moe.LeanMoE, config.parallelism.ep > 1
        if type(module) is GroupedExperts:
            module.__class__, module.multiply = moe.LeanExperts, grouped_mm_kernel(grouped_mm, config.precision.scaling)
            module.use_grouped_mm = grouped_mm != "loop"  # the trial has decided, and not the GPU's generation
        if isinstance(module, ScaledDotProductAttentionWrapper):
            replace(module, "sdpa_backends", sdpa_backends(attention))
            if not is_sdpa(attention) and not config.isolates_documents:
                replace(module, "forward", layers.attention_forward(attention_kernel(attention)))
            elif config.model.has_latent_attention:
                replace(module, "forward", on_this_build(module.forward))
    if config.isolates_documents:
        use_masked_attention(model, config)
    replace("torchtitan.models.llama3.model.model", "apply_rotary_emb", layers.llama_rotary)
    replace("torchtitan.models.deepseek_v3.model.model", "apply_rotary_emb", layers.deepseek_rotary)
    replace(ExpertParallel, "_token_dispatch", moe.send_to_experts)
    replace(ExpertParallel, "_token_combine", moe.send_back)
    if config.model.n_moe_layers and grouped_mm == "turbo_fp8":
        set_token_group_alignment_size_m(PADDING_ROWS)


def use_masked_attention(model: nn.Module, config: RunConfig) -> contextlib.ExitStack:
    """The model's `attention_masks` then takes positions, or a key-value cache. Closing the result undoes it."""
    from primus.backends.torchtitan.layers import masked_attention_forward

    undo, forward = contextlib.ExitStack(), masked_attention_forward(packed_kernel(chosen(config, "attention")))
    replace(f"torchtitan.models.{config.model.architecture}.model.model", "BlockMask", object)  # it asserts the type
    for module in model.modules():
        if hasattr(module, "inner_attention") and "attn_type" in vars(module):
            for owner, name, new in ((module, "attn_type", "flex"), (module.inner_attention, "forward", forward)):
                undo.callback(replace, owner, name, replace(owner, name, new))
    return undo


def fuse_output(model: Any, config: RunConfig) -> None:
    """What is computed from the output layer becomes its forward pass, since FSDP gathers its weight only for that.

    The model then takes `labels=` for the fused loss, which a pipeline's earlier stages drop; or `readout=`, any
    function of the layer's input, its weight and any `changes=` that a LoRA makes to its rows.
    """
    from primus.backends.torchtitan.layers import fused_loss

    pending: dict[str, Any] = {}
    options = {"compiled": config.train.compile, "sparse": source_of(config).packs}

    def take(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        pending.update(labels=kwargs.get("labels"), readout=kwargs.get("readout"))
        return args, {name: value for name, value in kwargs.items() if name not in pending}

    def forward(hidden: Tensor) -> Tensor:
        labels, changed = pending["labels"], {"changes": changes} if (changes := changes_of(output)) else {}
        if pending["readout"]:
            return pending["readout"](hidden, output.weight, **changed)
        return stock(hidden) if labels is None else fused_loss(hidden, output.weight, labels, **changed, **options)

    model.register_forward_pre_hook(take, with_kwargs=True)
    if (output := model.output) is not None:
        stock = replace(output, "forward", forward)


def tie_embeddings(model: Any) -> None:
    """TorchTitan's Llama has no such option, and its Qwen3 is tied only once it is parallelised."""
    model.output.weight = model.tok_embeddings.weight


# Parallelism and compilation


def parallelize(stock: Callable[..., Any], config: RunConfig, part: Any, dims: Any, job: Any) -> Any:
    """Calls a family's `parallelize_fn`, with Primus's checkpointing and compilation, and tied embeddings."""
    from primus.backends.torchtitan import blocks

    family = sys.modules[stock.__module__]
    steps: dict[str, Callable[..., None]] = {
        "apply_ac": lambda model, _, **options: blocks.checkpoint_blocks(model, config, job, **options),
        "apply_compile": lambda model, *_: blocks.compile_blocks(model, config, job),
    }
    for block in part.layers.values():
        blocks.split_in_halves(block, config)
    if config.model.tie_embeddings:
        steps["apply_fsdp"] = functools.partial(_apply_fsdp_tied, family.apply_fsdp)
    with replaced(family, **steps):
        part = stock(part, dims, job)
    if config.model.tie_embeddings:
        tie_embeddings(part)  # TP gives each of the two layers a weight of its own
    return part


def _apply_fsdp_tied(apply_fsdp: Callable[..., None], model: Any, mesh: DeviceMesh, **options: Any) -> None:
    """A shared weight must lie in one FSDP unit, and TorchTitan would make two."""
    tie_embeddings(model)
    ends = {name: getattr(model, name) for name in ("tok_embeddings", "norm", "output")}
    fully_shard(
        list(ends.values()),
        mesh=mesh,
        mp_policy=MixedPrecisionPolicy(options["param_dtype"], options["reduce_dtype"]),
        offload_policy=CPUOffloadPolicy() if options["cpu_offload"] else OffloadPolicy(),
        reshard_after_forward=False,
    )
    model.output.set_gradient_divide_factor(1.0)
    with replaced(model, **dict.fromkeys(ends)):
        apply_fsdp(model, mesh, **options)
