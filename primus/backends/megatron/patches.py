"""Every patch that Megatron Core 0.16 needs, each with its reason."""

import contextlib
import functools
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from primus.backends.megatron.transformer_engine import attention_variables
from primus.config.schema import RunConfig
from primus.kernels.routing import within_best_groups
from primus.training.patching import replace, replaced

_GPU_ONLY_PACKAGES = ("transformer_engine", "apex", "amp_C")
_USED = ("distributed", "models.gpt.gpt_layer_specs", "models.gpt.gpt_model", "optimizer", "pipeline_parallel")
_FSDP = "megatron.core.distributed.torch_fully_sharded_data_parallel"
_FACTORIES = ("arange", "empty", "full", "ones", "tensor", "zeros")
_tensor_type = Tensor.type


def apply(config: RunConfig) -> None:
    """Applies every patch that the run needs. It must come before any other import of Megatron."""
    # Megatron names torch.jit.script as it loads, and then uses torch.compile instead. torch 2.16 has no such name.
    stands_in = not hasattr(torch.jit, "script")
    if stands_in:
        torch.jit.script = torch.compile  # type: ignore[assignment]
    if config.on_cpu:
        _import_on_cpu()
    _honour_attention_variables()
    _complete_local_layers()
    _complete_routing(config.model.moe.group_score)
    _reduce_over_replicas()
    _leave_out_empty_shards()
    if stands_in:
        del torch.jit.script


@functools.cache
def _honour_attention_variables() -> None:
    """Lets the environment turn attention kernels off, as AMD's image does. Megatron asserts that all are allowed."""
    module = importlib.import_module("megatron.core.models.common.language_module.language_module")

    def set_attention_backend(model: Any) -> None:
        os.environ.update(attention_variables(model.config.attention_backend.name, os.environ))

    replace(module.LanguageModule, "_set_attention_backend", set_attention_backend)


@functools.cache
def _complete_local_layers() -> None:
    """Makes Megatron's router and latent attention run without Transformer Engine."""
    from megatron.core.extensions.transformer_engine import HAVE_TE
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)  # the router reads it even where it was not imported
    replace(multi_latent_attention, "HAVE_TE", HAVE_TE)  # it takes Megatron's placeholders for Transformer Engine
    replace(multi_latent_attention, "Linear", ReplicatedLinear)  # it accepts only the classes that it names


class ReplicatedLinear(nn.Linear):
    """A down projection of latent attention, whole on each tensor-parallel rank as it is with Transformer Engine.

    Megatron's local spec splits these layers, and then never sums the gradient of the rotary key that all heads share.
    """

    def __init__(self, inputs: int, outputs: int, *, config: Any, **_: Any) -> None:
        super().__init__(inputs, outputs, bias=False)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return super().forward(hidden), None


def _complete_routing(group_score: str) -> None:
    """Adds the routing that Megatron lacks: a bias on softmax scores, and groups chosen by their best score."""
    from megatron.core.transformer.moe import moe_utils, router

    replace(router, "topk_routing_with_score_function", functools.partial(_route, moe_utils, group_score))


def _route(moe_utils: Any, group_score: str, logits: Tensor, topk: int, **how: Any) -> tuple[Tensor, Tensor]:
    is_softmax, bias = how["score_function"] == "softmax", how["expert_bias"]
    by_best = how["group_topk"] and group_score == "best"
    if not (by_best or (is_softmax and bias is not None)):
        return moe_utils.topk_routing_with_score_function(logits, topk, **how)
    scores = logits.softmax(-1, dtype=torch.float32) if is_softmax else logits.float().sigmoid()
    biased = scores.detach() if bias is None else scores.detach() + bias
    if by_best:
        chosen = within_best_groups(biased, how["num_groups"], how["group_topk"]).topk(topk).indices
    elif how["group_topk"]:
        _, chosen = moe_utils.group_limited_topk(biased, topk, *biased.shape, how["num_groups"], how["group_topk"])
    else:
        chosen = biased.topk(topk).indices
    routing_map = torch.zeros_like(scores, dtype=torch.bool).scatter(1, chosen, True)
    weights = scores * routing_map
    if not how["use_pre_softmax"]:
        weights = weights / weights.sum(-1, keepdim=True)
    return (weights * (how["scaling_factor"] or 1)).type_as(logits), routing_map


@functools.cache
def _reduce_over_replicas() -> None:
    """Makes Megatron's FSDP2 wrapper all-reduce gradients over replicas, since it has no HSDP.

    The replacement also takes the argument that Megatron passes, which the wrapper's own `finish_grad_sync` does not.
    """
    from megatron.core import parallel_state

    def finish_grad_sync(model: Any, force_all_reduce: bool = False) -> None:
        if (replicas := model.ddp_config.num_distributed_optimizer_instances) > 1:
            group = parallel_state.get_inter_distributed_optimizer_instance_group()
            gradients = [each.grad.to_local().div_(replicas) for each in model.parameters()]
            sent = gradients if model.ddp_config.grad_reduce_in_fp32 else [each.bfloat16() for each in gradients]
            for pending in [dist.all_reduce(each, group=group, async_op=True) for each in sent]:
                pending.wait()
            for gradient, summed in zip(gradients, sent, strict=True):
                gradient.copy_(summed)  # which does nothing if they are the same tensor

    replace(importlib.import_module(_FSDP).TorchFullyShardedDataParallel, "finish_grad_sync", finish_grad_sync)


@functools.cache
def _leave_out_empty_shards() -> None:
    """Keeps empty shards away from the multi-tensor kernels. FSDP leaves a rank one of a weight with few rows.

    The launch loop of Transformer Engine before 2.18, which comes from Apex, launches only from within a tensor's
    chunks. An empty tensor has none, so the work before it is dropped, or the kernel's arguments are overrun. The norm,
    clipping and the copies of master weights all pass through the two appliers that are patched here.
    """
    for name in ("clip_grads", "optimizer"):
        module = importlib.import_module(f"megatron.core.optimizer.{name}")
        replace(module, "multi_tensor_applier", functools.partial(_apply_to_filled, module.multi_tensor_applier))


def _apply_to_filled(
    apply: Callable[..., Any], kernel: Any, flag: Tensor, lists: list[list[Tensor]], *args: Any
) -> Any:
    """Applies a kernel to the tensors that are not empty.

    The kernels refuse an empty list too, so a rank that has no elements at all gives them a single zero.
    """
    filled = [[each for each in tensors if each.numel()] for tensors in lists]
    return apply(kernel, flag, [each or [flag.new_zeros(1, dtype=torch.float32)] for each in filled], *args)


def sharding_with(fully_shard: Callable[..., None]) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the FSDP2 wrapper shards with the given function.

    The wrapper has no option for mixed precision, and would shard again what is already sharded.
    """
    return replaced(_FSDP, fully_shard=fully_shard)


def torch_optimizer() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which Megatron builds PyTorch's Adam, which takes no memory until it steps.

    Megatron would otherwise prefer Transformer Engine's Adam, or Apex's.
    """
    return replaced("megatron.core.optimizer", USING_PYTORCH_OPTIMIZER=True)


def leave_update_out(optimizer: Any) -> None:
    """Stops the Adam inside Megatron's optimizer from stepping.

    The distributed optimizer takes only Adam. It goes on keeping the master weights, and Primus's optimizers update
    them.
    """
    replace(optimizer.optimizer, "step", _nothing)


@functools.cache
def _import_on_cpu() -> None:
    """Imports Megatron without its GPU-only packages, and patches it to run on a CPU."""
    # Megatron uses these packages' optimizers and kernels if they can be imported, as in a rehearsal in AMD's image.
    sys.modules.update(dict.fromkeys(_GPU_ONLY_PACKAGES))  # type: ignore[arg-type]
    with warnings.catch_warnings(action="ignore"):  # it warns that they are missing
        for name in _USED:
            importlib.import_module(f"megatron.core.{name}")
    _redirect_cuda()
    _share_the_cpu_generator()
    _count_tokens_in_numpy()
    replace(Tensor, "type", _type_as_megatron_expects)
    replace(Tensor, "cuda", lambda self, *_, **__: self)  # a tied embedding is moved with it


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: Any, **names: Any) -> None:
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _redirect_cuda() -> None:
    """Gives Megatron's modules, and no others, a `torch` whose "cuda" device and streams stand for the CPU."""
    stream = SimpleNamespace(wait_stream=_nothing, record_event=lambda: SimpleNamespace(synchronize=_nothing))
    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        synchronize=_nothing,
        Stream=lambda *_, **__: stream,
        current_stream=lambda: stream,
        stream=lambda _: contextlib.nullcontext(),
        manual_seed=torch.manual_seed,
        get_rng_state=torch.get_rng_state,
    )
    on_cpu = _Overlay(torch, cuda=cuda, **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES})
    for name, module in list(sys.modules.items()):
        # The fused functions name no device, and torch.compile has to recognise their torch.
        if name.startswith("megatron.") and ".fusions." not in name and getattr(module, "torch", None) is torch:
            replace(module, "torch", on_cpu)


def _nothing(*_: Any) -> None:
    pass


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def make(*args: Any, **kwargs: Any) -> Tensor:
        return factory(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))

    return make


def _share_the_cpu_generator() -> None:
    """Makes recomputation and the random-number tracker save and restore the CPU's generator, and not a GPU's."""
    random = "megatron.core.tensor_parallel.random"
    replace(random, "_get_cuda_rng_state", lambda *_, **__: torch.get_rng_state())
    replace(random, "_set_cuda_rng_state", lambda state, *_, **__: torch.set_rng_state(state))
    logging.getLogger(random).setLevel(logging.ERROR)  # it warns whenever the CPU's generator moves


def _count_tokens_in_numpy() -> None:
    """Converts the split sizes of the experts' all-to-all to an array. Megatron converts only a GPU's tensors."""

    def on_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        return tensor.numpy() if as_numpy and isinstance(tensor, Tensor) else tensor

    replace("megatron.core.transformer.moe.token_dispatcher", "maybe_move_tensor_to_cpu", on_host)


def _type_as_megatron_expects(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `Tensor.type`, and gives Megatron's modules the names of CUDA types.

    Its optimizers and clipping tell float32 from BF16 by names such as `torch.cuda.FloatTensor`.
    """
    found = _tensor_type(tensor, *args, **kwargs)
    asked_by_megatron = sys._getframe(1).f_globals.get("__name__", "").startswith("megatron.")
    return found.replace("torch.", "torch.cuda.") if asked_by_megatron and isinstance(found, str) else found
