"""diffusers' Wan transformer, with Primus's attention kernels, Ulysses sequence parallelism, FP8, LoRA and FSDP."""

from collections.abc import Callable
from typing import Any

import primus.backends.diffusion.patches  # noqa: F401

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from primus.config.schema import RunConfig
from primus.config.schema.training import Lora
from primus.data.video.shapes import TEXT_TOKENS, tokens_in
from primus.kernels.attention import Attend, attention_kernel
from primus.training.activation_checkpointing import checkpoint_and_compile
from primus.training.checkpointing_policies import layer_policies
from primus.training.fp8 import convert_to_fp8
from primus.training.fsdp import shard
from primus.training.lora import layers as adapters
from primus.training.tensors import copy_slice, plain_name, seeded_for
from primus.weights.pipeline import transformer_config


def on_meta(config: RunConfig) -> Any:
    with torch.device("meta"):
        return WanTransformer3DModel(**transformer_config(config.model))


def build_transformer(config: RunConfig, name: str, mesh: DeviceMesh, device: torch.device) -> Any:
    transformer = on_meta(config)
    ulysses = Ulysses(mesh["cp"]) if config.parallelism.cp > 1 else None
    transformer.set_attn_processor(Processor(attention_kernel(config.kernels.attention), ulysses))
    if ulysses:
        ulysses.attach(transformer)
    if config.precision.scaling:
        convert_to_fp8(transformer.blocks, config)
    if config.lora.rank:
        with torch.device("meta"):
            transformer.add_adapter(lora_config(config.lora))
    for index, block in enumerate(transformer.blocks):
        transformer.blocks[index] = wrap_block(block, config, layer_policies(config)[index])
    if config.world_size > 1 or config.precision.dtype != "float32":
        _shard(transformer, config, mesh)
    transformer.to_empty(device=device)
    _initialise(transformer, config, name, device)
    return transformer


def lora_config(lora: Lora) -> Any:
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    if lora.targets == "all":
        targets += ["ffn.net.0.proj", "ffn.net.2"]
    return adapters.lora_config(lora, targets)


def named_weights(transformer: nn.Module) -> dict[str, nn.Parameter]:
    """Under diffusers' names, which an adapter leaves as they are."""
    return {plain_name(name): weight for name, weight in transformer.named_parameters()}


def is_kept_in_float32(name: str) -> bool:
    """The time embedder, the modulation tables and the layer norms, as in diffusers and in Wan's own code."""
    return not set(name.split(".")).isdisjoint(WanTransformer3DModel._keep_in_fp32_modules)


def float32_weights(module: nn.Module) -> set[nn.Parameter]:
    return {weight for name, weight in module.named_parameters() if is_kept_in_float32(name)}


def wrap_block(block: Any, config: RunConfig, rung: str) -> nn.Module:
    dim, narrowest = config.model.dim, min(config.model.dim, config.model.ffn_dim)
    gemms: dict[str, Callable[[torch.Size], bool]] = {
        "selective": lambda _: False,  # attention is most of a block's work, and its output small
        "attention": lambda _: False,
        "projections": lambda weight: weight == (dim, dim),
        "gemms": lambda weight: min(weight) >= narrowest,  # an adapter's are cheap to repeat
    }
    return checkpoint_and_compile(block, config, rung, gemms, compiles=config.train.compile)


def _shard(transformer: Any, config: RunConfig, mesh: DeviceMesh) -> None:
    dtype = getattr(torch, config.precision.dtype)
    shards = mesh["dp_replicate", "fsdp"] if config.parallelism.dp_replicate > 1 else mesh["fsdp"]
    units = dict.fromkeys([*transformer.blocks, transformer], dtype)
    replicated: set[nn.Parameter] = set()
    if dtype != torch.float32:
        # FSDP casts a whole unit to one type. The tables and norms are small, so every rank keeps them whole.
        time_embedder = transformer.condition_embedder.time_embedder
        units = {time_embedder: torch.float32} | units
        replicated = float32_weights(transformer) - set(time_embedder.parameters())
    for unit, own_dtype in units.items():
        reshards = unit in transformer.blocks and not config.train.keep_gathered
        shard(unit, shards, own_dtype, reshard_after_forward=reshards, ignored_params=replicated)

    def cast_inputs(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {key: kwargs[key].to(dtype) for key in ("hidden_states", "encoder_hidden_states")}

    transformer.register_forward_pre_hook(cast_inputs, with_kwargs=True)


def _initialise(transformer: Any, config: RunConfig, name: str, device: torch.device) -> None:
    """Each part is initialised unsharded by diffusers' own code, and the rank keeps its slice."""
    model, weights = config.model, named_weights(transformer)
    with device:
        with seeded_for(name, config.seed, device):
            outer = WanTransformer3DModel(**transformer_config(model) | {"num_layers": 0})
        transformer.rope = outer.rope  # its tables are in no checkpoint, and the meta device left them unset
        for key, whole in outer.named_parameters():
            copy_slice(weights[key], whole)
        for index in range(model.n_layers):
            with seeded_for(f"{name}.{index}", config.seed, device):
                block = WanTransformerBlock(
                    model.dim, model.ffn_dim, model.n_heads, cross_attn_norm=True, eps=model.norm_eps
                )
            for key, whole in block.named_parameters(f"blocks.{index}"):
                copy_slice(weights[key], whole)
    adapters.initialise_adapters(weights, config.seed, device, f"{name}.")


class Ulysses:
    """A rank has a part of the tokens, except in self-attention, where it has all the tokens of a part of the heads.

    A sequence that does not divide is padded, and attention never sees the padding. Every weight's gradient on a rank
    is that of its own tokens, so the ranks' gradients must be summed.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh, self._group, self._size, self._rank = mesh, mesh.get_group(), mesh.size(), mesh.get_local_rank()
        self._tokens = 0

    def attach(self, transformer: Any) -> None:
        transformer.register_forward_pre_hook(self._split_timesteps, with_kwargs=True)
        transformer.patch_embedding.register_forward_hook(self._split_patches)
        transformer.proj_out.register_forward_hook(self._join)

    def to_heads(self, mine: Tensor, tokens: int) -> Tensor:
        """`[batch, tokens / size, heads, dim]` to `[batch, tokens, heads / size, dim]`."""
        received = self._exchange(mine.unflatten(2, (self._size, -1)).movedim(2, 0))
        return received.movedim(0, 1).flatten(1, 2)[:, :tokens]

    def to_tokens(self, mine: Tensor) -> Tensor:
        received = self._exchange(self._padded(mine).unflatten(1, (self._size, -1)).movedim(1, 0))
        return received.movedim(0, 2).flatten(2, 3)

    def _exchange(self, parts: Tensor) -> Tensor:
        return all_to_all_single_autograd(parts.contiguous(), None, None, self._group)

    def _padded(self, tensor: Tensor) -> Tensor:
        missing = -tensor.shape[1] % self._size
        return torch.cat([tensor, tensor.new_zeros(len(tensor), missing, *tensor.shape[2:])], 1) if missing else tensor

    def _own(self, tensor: Tensor) -> Tensor:
        return self._padded(tensor).chunk(self._size, 1)[self._rank]

    def _split_timesteps(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._tokens, timestep = tokens_in(kwargs["hidden_states"].shape), kwargs["timestep"]
        return args, kwargs | {"timestep": self._own(timestep) if timestep.ndim == 2 else timestep}

    def _split_patches(self, _: nn.Module, __: Any, patches: Tensor) -> Tensor:
        return self._own(patches.flatten(2).transpose(1, 2)).transpose(1, 2)

    def _join(self, _: nn.Module, __: Any, mine: Tensor) -> Tensor:
        return DTensor.from_local(mine, self._mesh, [Shard(1)], run_check=False).full_tensor()[:, : self._tokens]


class Processor:
    """Replaces diffusers' `WanAttnProcessor`, and computes the same."""

    def __init__(self, attend: Attend, ulysses: Ulysses | None) -> None:
        self._attend, self._ulysses = attend, ulysses

    def __call__(
        self, layer: Any, hidden: Tensor, text: Tensor | None, _mask: None, rotary: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        source = hidden if text is None else text
        projected = layer.norm_q(layer.to_q(hidden)), layer.norm_k(layer.to_k(source)), layer.to_v(source)
        q, k, v = (each.unflatten(2, (layer.heads, -1)) for each in projected)
        if rotary is None:
            out = self._attend(q, _untrimmed(k), _untrimmed(v), causal=False)
        else:
            if self._ulysses:
                q, k, v = (self._ulysses.to_heads(each, rotary[0].shape[1]) for each in (q, k, v))
            out = self._attend(_rotate(q, *rotary), _rotate(k, *rotary), v, causal=False)
            if self._ulysses:
                out = self._ulysses.to_tokens(out)
        return layer.to_out[0](out.flatten(2))


def _untrimmed(heads: Tensor) -> Tensor:
    """Repeats the last row of a trimmed prompt's keys or values, which stands for the padding that was left out.

    A bias on that row's score would save the repeats. But AOTriton scales a bias in BF16, which changes the
    padding's weight by up to 3%, and the fastest kernels take no bias at all.
    """
    if not (missing := TEXT_TOKENS - heads.shape[1]):
        return heads
    return torch.cat([heads, heads[:, -1:].expand(-1, missing, -1, -1)], 1)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[..., ::2], sin[..., ::2]
    return torch.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(-2).type_as(heads)
