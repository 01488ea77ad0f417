"""MXFP4 in TorchTitan's models: the converters of its linear layers, and the inputs of their start-up check."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torchtitan.components.quantization.utils import module_filter_fn
from torchtitan.config import JobConfig
from torchtitan.protocols.model_converter import register_model_converter

from primus.backends.torchtitan.fp8 import TurboLinear
from primus.backends.torchtitan.native_options import EMULATED_MXFP4, TURBO_MXFP4
from primus.errors import RunFailure
from primus.kernels import mxfp4
from primus.kernels.catalog import is_installed
from primus.kernels.checks import FastPath
from primus.kernels.turbo_ops import MX_BLOCK


class _Converter:
    """The TorchTitan model converter that puts linear layers in MXFP4, if their sizes are whole blocks."""

    def __init__(self, job: JobConfig, _dims: Any) -> None:
        self._emulated, self._never = EMULATED_MXFP4 in job.model.converters, job.quantize.linear.mx.filter_fqns
        if not self._emulated and not is_installed("turbo"):
            raise RunFailure("MXFP4 needs Primus-Turbo, as in AMD's image. Use that, or precision=fp8.")

    def convert(self, model: nn.Module) -> None:
        multiply = mxfp4.linear(emulated=self._emulated).multiply
        for name, module in model.named_modules():
            if module_filter_fn(module, name, self._never) and not any(size % MX_BLOCK for size in module.weight.shape):
                module.__class__, module.multiply = TurboLinear, multiply

    def post_optimizer_hook(self, model: Any) -> None:
        """Does nothing: each block's scale comes from the block as it is cast."""


@functools.cache
def register_converters() -> None:
    for name in (TURBO_MXFP4, EMULATED_MXFP4):
        register_model_converter(_Converter, name)


def on_exact_operands(layers: Iterable[FastPath]) -> Iterator[FastPath]:
    """Gives the layers' start-up checks operands that MXFP4 holds exactly. It would round FP8's by a tenth."""
    for path in layers:
        weight = path.weights["weight"]
        rows, weight.data, gradient = mxfp4.exact_operands(len(path.inputs[0]), weight)
        compute, reference = (mxfp4.with_gradient(gradient, each) for each in (path.compute, path.reference))
        yield dataclasses.replace(path, compute=compute, reference=reference, inputs=[rows])
