"""Puts Primus's layers, kernels and loss into a TorchTitan model, which has no options for them."""

import contextlib
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torchtitan.distributed.expert_parallel import ExpertParallel
from torchtitan.models.attention import ScaledDotProductAttentionWrapper
from torchtitan.models.moe import MoE
from torchtitan.models.moe.moe import GroupedExperts

from primus.backends.torchtitan import layers, moe
from primus.config.schema import RunConfig
from primus.kernels.attention import attention_kernel, on_this_build, sdpa_backends
from primus.kernels.catalog import chosen_kernel, is_sdpa
from primus.kernels.fp8_output import output_types
from primus.kernels.grouped_mm import grouped_mm_kernel
from primus.kernels.packed_attention import packed_kernel
from primus.kernels.ulysses import Ulysses
from primus.plugins import source_of
from primus.training.lora.token_rows import changes_of
from primus.training.patching import replace


def replace_layers(model: Any, config: RunConfig) -> None:
    """Replaces the model's MoE layers, grouped GEMMs, attention kernel and rotary embeddings with Primus's."""
    attention, grouped_mm = chosen_kernel(config, "attention"), chosen_kernel(config, "grouped_mm")
    for module in model.modules():
        if type(module) is MoE:
            module.__class__, module.exchanges_tokens = moe.LeanMoE, config.parallelism.ep > 1
        if type(module) is GroupedExperts:
            module.__class__, module.multiply = moe.LeanExperts, grouped_mm_kernel(grouped_mm, config.precision.scaling)
            module.use_grouped_mm = grouped_mm != "loop"  # kernel selection decides this, and not the GPU's generation
            module.takes_any_size = grouped_mm.startswith("turbo")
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


def use_masked_attention(model: nn.Module, config: RunConfig) -> contextlib.ExitStack:
    """Makes the model's `attention_masks` take positions, or a key-value cache. Closing the result undoes that."""
    undo = contextlib.ExitStack()
    forward = layers.masked_attention_forward(packed_kernel(chosen_kernel(config, "attention")))
    # The model asserts that its mask is a `BlockMask`.
    replace(f"torchtitan.models.{config.model.architecture}.model.model", "BlockMask", object)
    for module in model.modules():
        if hasattr(module, "inner_attention") and "attn_type" in vars(module):
            for owner, name, new in ((module, "attn_type", "flex"), (module.inner_attention, "forward", forward)):
                undo.callback(replace, owner, name, replace(owner, name, new))
    return undo


def use_ulysses(attentions: list[nn.Module], mesh: DeviceMesh, *_: Any) -> None:
    """Puts the exchange of tokens for heads around each attention kernel, in place of TorchTitan's ring attention.

    Decoding replaces these forward passes, so each rank then answers prompts of its own.
    """
    ulysses = Ulysses(mesh)
    for module in attentions:
        replace(module, "forward", layers.across_ranks(module.forward, ulysses))


def fuse_output(model: Any, config: RunConfig) -> None:
    """Lets callers compute from the output layer's input and weight, in place of that layer's forward pass.

    FSDP gathers the weight only for that pass, so the computation has to run inside it. The model then takes two more
    keywords. `labels=` asks for the fused loss, and a pipeline's earlier stages drop it. `readout=` is any function of
    the layer's input, its weight, and the `changes=` that a LoRA may make to its rows.
    """
    pending: dict[str, Any] = {}
    options = {"compiled": config.train.compile, "sparse": source_of(config).packs, "fp8": output_types(config)}

    def take(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        pending.update(labels=kwargs.get("labels"), readout=kwargs.get("readout"))
        return args, {name: value for name, value in kwargs.items() if name not in pending}

    def forward(hidden: Tensor) -> Tensor:
        labels, changed = pending["labels"], {"changes": changes} if (changes := changes_of(output)) else {}
        if pending["readout"]:
            return pending["readout"](hidden, output.weight, **changed)
        if labels is None:
            return stock(hidden)
        return layers.fused_loss(hidden, output.weight, labels, **changed, **options)

    model.register_forward_pre_hook(take, with_kwargs=True)
    if (output := model.output) is not None:
        stock = replace(output, "forward", forward)


def tie_embeddings(model: Any) -> None:
    """Makes the output layer share the embedding's weight.

    TorchTitan's Llama has no such option, and its Qwen3 is tied only once it is parallelised.
    """
    model.output.weight = model.tok_embeddings.weight
