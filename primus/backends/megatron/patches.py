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
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from primus.backends.megatron.transformer_engine import attention_variables
from primus.config.schema import RunConfig

_GPU_ONLY_PACKAGES = ("transformer_engine", "apex", "amp_C")
_USED = ("distributed", "models.gpt.gpt_layer_specs", "models.gpt.gpt_model", "optimizer", "pipeline_parallel")
_FACTORIES = ("arange", "empty", "full", "ones", "tensor", "zeros")
_tensor_type = Tensor.type


def import_megatron(config: RunConfig) -> None:
    """Must come before any other import of Megatron."""
    # It names torch.jit.script as it loads and then takes torch.compile instead. torch 2.16 has no such name.
    stands_in = not hasattr(torch.jit, "script")
    if stands_in:
        torch.jit.script = torch.compile  # type: ignore[assignment]
    if config.on_cpu:
        _import_on_cpu()
    _honour_attention_variables()
    if stands_in:
        del torch.jit.script


@functools.cache
def _honour_attention_variables() -> None:
    """Megatron asserts that the environment allows every attention kernel, and AMD's image turns one off."""
    module = importlib.import_module("megatron.core.models.common.language_module.language_module")
    assert hasattr(module.LanguageModule, "_set_attention_backend"), "this Megatron Core chooses attention otherwise"

    def set_attention_backend(model: Any) -> None:
        os.environ.update(attention_variables(model.config.attention_backend.name, os.environ))

    module.LanguageModule._set_attention_backend = set_attention_backend


@functools.cache
def _import_on_cpu() -> None:
    """Must come before any other import of Megatron."""
    # Megatron takes their optimizers and kernels wherever they import, as they do in a rehearsal in AMD's image.
    sys.modules.update(dict.fromkeys(_GPU_ONLY_PACKAGES))  # type: ignore[arg-type]
    with warnings.catch_warnings(action="ignore"):  # that they are missing
        for name in _USED:
            importlib.import_module(f"megatron.core.{name}")
    _redirect_cuda()
    _share_the_cpu_generator()
    _count_tokens_in_numpy()
    Tensor.type = _type_as_megatron_expects  # type: ignore[method-assign, assignment]
    Tensor.cuda = lambda self, *_, **__: self  # type: ignore[method-assign]  # a tied embedding is moved with it


def adapt_model(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _redirect_cuda() -> None:
    """Megatron names the device "cuda" and waits on its streams. Only Megatron's modules see this torch."""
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
            vars(module)["torch"] = on_cpu


def _nothing(*_: Any) -> None:
    pass


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def make(*args: Any, **kwargs: Any) -> Tensor:
        return factory(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))

    return make


def _share_the_cpu_generator() -> None:
    """Recomputation and the random-number tracker save and restore the GPU's generator. Here it is the CPU's."""
    random = sys.modules["megatron.core.tensor_parallel.random"]
    vars(random)["_get_cuda_rng_state"] = lambda *_, **__: torch.get_rng_state()
    vars(random)["_set_cuda_rng_state"] = lambda state, *_, **__: torch.set_rng_state(state)
    logging.getLogger(random.__name__).setLevel(logging.ERROR)  # it warns whenever the CPU's generator moves


def _count_tokens_in_numpy() -> None:
    """The experts' all-to-all needs its split sizes as an array, and Megatron converts only a GPU's tensors."""

    def on_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        return tensor.numpy() if as_numpy and isinstance(tensor, Tensor) else tensor

    vars(sys.modules["megatron.core.transformer.moe.token_dispatcher"])["maybe_move_tensor_to_cpu"] = on_host


def _type_as_megatron_expects(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The optimizers and clipping tell float32 from BF16 by names such as `torch.cuda.FloatTensor`."""
    found = _tensor_type(tensor, *args, **kwargs)
    asked_by_megatron = sys._getframe(1).f_globals.get("__name__", "").startswith("megatron.")
    return found.replace("torch.", "torch.cuda.") if asked_by_megatron and isinstance(found, str) else found
