"""What Megatron Core 0.16 needs on every device, each patch with its reason."""

import functools
import importlib
import os
from typing import Any

import torch

from primus.backends.megatron import cpu
from primus.backends.megatron.transformer_engine import attention_variables
from primus.config.schema import RunConfig


def import_megatron(config: RunConfig) -> None:
    """Must come before any other import of Megatron."""
    # It names torch.jit.script as it loads and then takes torch.compile instead. torch 2.16 has no such name.
    stands_in = not hasattr(torch.jit, "script")
    if stands_in:
        torch.jit.script = torch.compile  # type: ignore[assignment]
    if config.on_cpu:
        cpu.import_megatron()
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
