"""Optimizer moments that are kept in BF16, for weights and arithmetic in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from primus.costs.optimizer import CHUNK_ELEMENTS
from primus.training.tensors import local_gradient, local_shard

_GOLDEN = 40503
"""2**16 over the golden ratio. Its multiples fill the range of 16 bits evenly, over any stretch of steps."""


def dithered(value: Tensor, step: Tensor) -> Tensor:
    """Rounds float32 values up or down to values that BF16 can hold, by a threshold that moves with the step.

    Rounding to nearest would lose any change under 0.2% to 0.4%, so a second moment at beta2=0.999 could never fall.
    A random threshold is as unbiased, but replicas would draw different thresholds and drift apart.
    """
    threshold = (step.long() * _GOLDEN & 0xFFFF).int()
    return (value.view(torch.int32) + threshold).bitwise_and_(-0x10000).view(torch.float32)


class Bf16AdamW(torch.optim.Optimizer):
    """AdamW with BF16 moments, which uses torchao's update on chunks of each weight.

    torchao's own optimizers do not serve: they keep moments in the weights' type, and compile once for each shape.
    """

    def __init__(self, groups: list[dict[str, Any]], *, compiled: bool, **defaults: Any) -> None:
        from torchao.optim.adam import single_param_adam

        super().__init__(groups, defaults)
        self._adam, self._compiled = single_param_adam, compiled
        self._update: Callable[..., None] = torch.compile(self._chunk, fullgraph=True) if compiled else self._chunk

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [each for each in group["params"] if each.grad is not None]
            # These are tensors, since the compiler would make a kernel for each value of a float.
            device = group["params"][0].device
            lr, decay = (torch.full((), group[name], device=device) for name in ("lr", "weight_decay"))
            for weight in weights:
                state = self.state[weight]
                state["step"] += 1
                shards = [local_shard(weight), local_gradient(weight)]
                shards += [local_shard(state[name]) for name in ("exp_avg", "exp_avg_sq")]
                for views in zip(*(each.view(-1).split(CHUNK_ELEMENTS) for each in shards), strict=True):
                    chunk = [each.detach() for each in views]  # or the compiler would guard on each view's base
                    for each in chunk if self._compiled else ():
                        torch._dynamo.maybe_mark_dynamic(each, 0)
                    self._update(*chunk, state["step"], lr, decay)

    def _chunk(
        self, weight: Tensor, gradient: Tensor, first: Tensor, second: Tensor, step: Tensor, lr: Tensor, decay: Tensor
    ) -> None:
        moments, (beta1, beta2), eps = (first.float(), second.float()), self.defaults["betas"], self.defaults["eps"]
        options = {"IS_ADAMW": True, "BF16_STOCHASTIC_ROUND": False}  # that rounding is for weights in BF16
        self._adam(weight, gradient, step, *moments, None, lr, beta1, beta2, decay, eps, **options)
        first.copy_(dithered(moments[0], step))
        second.copy_(dithered(moments[1], step))
