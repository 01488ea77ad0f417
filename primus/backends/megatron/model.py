"""Megatron's GPT model, built from a run's settings, with the layers that its local spec lacks."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer, get_transformer_layer_offset
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from primus.backends.megatron.patches import ReplicatedLinear
from primus.backends.megatron.settings import attention_kernel
from primus.backends.megatron.weights import Place
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.kernels.attention import SDPA_BACKENDS, on_this_build
from primus.kernels.fp8_output import output_types
from primus.kernels.fused_loss import VocabShard, linear_cross_entropy

_NORMS = ("input_layernorm", "pre_mlp_layernorm", "q_layernorm", "k_layernorm", "kv_layernorm")


def configured(kind: Any, settings: dict[str, Any], **fixed: Any) -> Any:
    """Builds one of Megatron's config classes from the settings that it has fields for, and from `fixed`."""
    fields = {field.name for field in dataclasses.fields(kind)}
    try:
        return kind(**{name: value for name, value in settings.items() if name in fields} | fixed)
    except (ValueError, AssertionError, NotImplementedError) as error:
        raise RunFailure(f"Megatron rejects these settings: {error} Check backend.overrides.") from error


def transformer_config(config: RunConfig, settings: dict[str, Any]) -> Any:
    dtype = getattr(torch, settings["params_dtype"])
    return configured(
        MLATransformerConfig if config.model.has_latent_attention else TransformerConfig,
        settings,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        activation_func=nn.functional.silu,
        attention_backend=AttnBackend[settings["attention_backend"]],
    )


def build_model(config: RunConfig, native: Any, when_built: Callable[[nn.Module], None]) -> Any:
    """Builds this rank's stage, with no values yet. `when_built` gets each block before the next block takes memory."""
    model = config.model
    fused = functools.partial(_FusedLossModel, {"compiled": config.train.compile, "fp8": output_types(config)})
    built = (fused if config.train.loss == "fused" else GPTModel)(
        config=native,
        transformer_layer_spec=_blocks(config, native, when_built),
        vocab_size=model.vocab_size,
        max_sequence_length=config.train.seq_len,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=model.tie_embeddings,
        position_embedding_type="rope",
        rotary_base=model.rope_theta,
    )
    if model.rope_scaling != 1 and not model.has_latent_attention:
        rope = built.rotary_pos_emb  # its constructor takes the factor, and always extends 8192 tokens
        rope.inv_freq = rope._apply_scaling(
            rope.inv_freq, model.rope_scaling, original_max_position_embeddings=model.rope_original_len
        )
    return built


def place_of(config: RunConfig, native: Any) -> Place:
    layout = config.parallelism
    return Place(
        tp_rank=parallel_state.get_tensor_model_parallel_rank(),
        tp=layout.tp,
        splits_experts=native.expert_tensor_parallel_size > 1,
        first_layer=get_transformer_layer_offset(native),
        first_expert=parallel_state.get_expert_model_parallel_rank() * config.model.moe.n_experts // layout.ep,
    )


def _blocks(config: RunConfig, native: Any, when_built: Callable[[nn.Module], None]) -> Any:
    class Block(TransformerLayer):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            if config.model.has_routing_bias and hasattr(self.mlp, "router"):
                _add_bias(self.mlp.router, "cpu" if config.on_cpu else "cuda")
            when_built(self)

    class Attention(_Attention):
        kernel = attention_kernel(config)

    local = native.transformer_impl == "local"
    blocks = get_gpt_decoder_block_spec(native, use_transformer_engine=not local, normalization="RMSNorm")
    for spec in blocks.layer_specs:
        spec.module, attention = Block, spec.submodules.self_attention.submodules
        if local or Attention.kernel.startswith("sdpa"):
            attention.core_attention = Attention
        if local:
            _complete_local_spec(spec.submodules, attention)
    if local:
        blocks.layer_norm = _RMSNorm
    return blocks


def _add_bias(router: Any, device: str) -> None:
    """Gives a router the bias that it then chooses experts by.

    Megatron's own bias would count padding, and Megatron refuses it together with softmax scores.
    """
    del router.expert_bias
    router.register_buffer("expert_bias", torch.zeros(len(router.weight), device=device))


def _complete_local_spec(block: Any, attention: Any) -> None:
    for part in (block, attention):
        for name in _NORMS:
            if getattr(getattr(part, name, None), "__name__", "") == "WrappedTorchNorm":
                setattr(part, name, _RMSNorm)
    if hasattr(attention, "linear_kv_down_proj"):
        attention.linear_q_down_proj = attention.linear_kv_down_proj = ReplicatedLinear


class _RMSNorm(nn.RMSNorm):
    """An RMSNorm that works under sequence parallelism, which Megatron's local norm refuses.

    All that it takes is to mark the weight, so that its gradient is summed over the ranks.
    """

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


class _Attention(nn.Module):
    """PyTorch's causal attention. Megatron's local attention keeps every score, and takes heads of one size only."""

    kernel = "sdpa"

    def __init__(self, config: Any, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        self._kernel = SDPA_BACKENDS.get(self.kernel)
        self._scale, self._dropout = softmax_scale, config.attention_dropout

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        """Attends over `[sequence, batch, heads, size]` tensors, and returns `[sequence, batch, heads * size]`."""
        query, key, value = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        with sdpa_kernel(self._kernel) if self._kernel else contextlib.nullcontext():
            out = on_this_build(nn.functional.scaled_dot_product_attention)(
                query,
                key,
                value,
                dropout_p=self._dropout * self.training,
                is_causal=True,
                scale=self._scale,
                enable_gqa=query.shape[1] != key.shape[1],
            )
        return out.permute(2, 0, 1, 3).flatten(2)


class _FusedLossModel(GPTModel):
    """A GPT model that returns this tensor-parallel rank's part of the summed loss, and never makes the full logits.

    The loss runs as the output layer's forward pass, since both data-parallel wrappers gather that layer's weight only
    for that pass.
    """

    def __init__(self, loss_options: dict[str, Any], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._loss_options = loss_options
        if self.post_process:
            self.output_layer.forward = self._loss

    def forward(self, *arguments: Any, labels: Tensor) -> Tensor:
        self._labels = labels.T  # Megatron's activations have the sequence first
        return super().forward(*arguments, labels=labels)

    def compute_language_model_loss(self, labels: Tensor, loss: Tensor) -> Tensor:
        return loss

    def _loss(self, hidden: Tensor, weight: Tensor | None, **_: Any) -> tuple[Tensor, None]:
        weight, group, shard = self.output_layer.weight if weight is None else weight, self.tp_group, None
        if group.size() > 1:
            hidden = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=True, group=group)
            shard = VocabShard(group.rank() * len(weight), group)
        return linear_cross_entropy(hidden, weight, self._labels, shard=shard, **self._loss_options), None
