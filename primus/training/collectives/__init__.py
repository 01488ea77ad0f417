"""How the weights and gradients of a model under FSDP travel, by `kernels.all_gather` and `kernels.reduce_scatter`.

FSDP stays in charge of when a unit is gathered and freed. Everything here attaches to it through its public methods
and extension points, or through autograd's hooks.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from primus.config.schema import RunConfig
from primus.kernels.catalog import chosen_kernel
from primus.training.collectives.copy_engines import gather_on_copy_engines
from primus.training.collectives.fp8_shards import Fp8Shards
from primus.training.collectives.gathering import gather_directly
from primus.training.collectives.reduction import DirectReduction
from primus.training.collectives.units import units_of


class Collectives:
    """The all-gathers and reductions of a rank's modules. All ranks make it together, before any forward pass."""

    def __init__(self, parts: Sequence[nn.Module], config: RunConfig, device: torch.device) -> None:
        gather, reduce = chosen_kernel(config, "all_gather"), chosen_kernel(config, "reduce_scatter")
        by_part = [units_of(part) for part in parts]
        units = [unit for of_part in by_part for unit in of_part]
        self._fp8_shards = Fp8Shards(units, config, compiles=config.train.compile and gather != "fsdp")
        if gather == "direct":
            for of_part in by_part:
                gather_directly(of_part, device)
        elif gather == "copy_engines":
            gather_on_copy_engines(units, config, device)
        self._reduction = DirectReduction(units, config, device) if reduce == "direct" else None

    def unchanged_weights(self) -> contextlib.AbstractContextManager[None]:
        """Encloses passes between which no weight changes, so that each is cast to FP8 only once."""
        return self._fp8_shards.kept()

    @contextlib.contextmanager
    def training_pass(self, *, is_last: bool) -> Iterator[None]:
        """Encloses one forward and backward pass of a step. After the last, the weights have their gradients."""
        if self._reduction:
            self._reduction.begin_pass(is_last=is_last)
        yield
        if self._reduction:
            self._reduction.end_pass()


def defer_until_last(model: FSDPModule, config: RunConfig, *, is_last: bool) -> None:
    """Leaves the weights gathered and the gradients unreduced, as far as the run has room, until the last pass."""
    train = config.train
    model.set_reshard_after_backward(is_last or not train.keep_gathered)
    model.set_requires_gradient_sync(is_last or train.defer_reduction != "all")
    model.set_requires_all_reduce(is_last or train.defer_reduction == "none")
