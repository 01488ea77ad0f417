"""The kernel benchmark of torchao's and Primus-Turbo's FP8 linear layers, which times a block's down projection."""

import dataclasses

import torch
from torch import Tensor, nn

from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.kernels import turbo
from primus.kernels.comparison import Compute, powers_of_two


def sample_inputs(config: RunConfig, device: torch.device) -> list[Tensor]:
    """Returns the outputs of the gate and up projections, and the weight. FP8 holds them and the product exactly."""
    model, layout, train = config.model, config.parallelism, config.train
    tokens = (1 if layout.pp > 1 else train.local_batch_size) * train.seq_len // layout.cp
    width = model.ffn_dim if model.n_moe_layers < model.n_layers and model.ffn_dim % 16 == 0 else model.dim
    generator, shapes = torch.Generator(device), [(tokens, width), (tokens, width), (model.dim, width)]
    return [powers_of_two(torch.empty(shape, dtype=torch.bfloat16, device=device), generator) for shape in shapes]


def down_projection(config: RunConfig, name: str) -> Compute:
    """Returns the down projection on the named kernel, together with the product of gate and up that feeds it.

    It is compiled if the run is, since torchao's casts are fast only when they are fused with what computes their
    inputs.
    """
    if name == "bf16":
        return lambda gate, up, weight: nn.functional.linear(gate * up, weight)
    multiply = _turbo_gemm(config) if name == "turbo" else _torchao_gemm(config)

    def project(gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        return multiply(gate * up, weight)

    return torch.compile(project, dynamic=False) if config.train.compile else project


def _turbo_gemm(config: RunConfig) -> Compute:
    gemm = turbo.linear(config.precision.scaling)
    if gemm.breaks_graph and config.kernels.fp8_linear == "auto":
        raise RunFailure("this version's layer keeps an FP8 copy of every weight, which the plan does not count")
    return gemm.multiply


def _torchao_gemm(config: RunConfig) -> Compute:
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    recipe = dataclasses.replace(Float8LinearConfig.from_recipe_name(config.precision.scaling), emulate=config.on_cpu)
    layer = Float8Linear(16, 16, bias=False, device="meta", config=recipe)
    return lambda rows, weight: torch.func.functional_call(layer, {"weight": weight}, rows)
