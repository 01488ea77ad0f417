"""The engine for a TorchTitan model that is split into pipeline stages."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchtitan.distributed.pipeline_parallel import pipeline_llm

from primus.backends.torchtitan import parallelism
from primus.backends.torchtitan.engine import TitanEngine
from primus.data.batches import Batch
from primus.training.engine import StepResult
from primus.training.patching import replace


class PipelineEngine(TitanEngine):
    """An engine whose forward and backward passes are run by torch's pipeline schedule, which calls the loss itself."""

    def step(self, batches: Sequence[Batch]) -> StepResult:
        self._has_begun = False
        return super().step(batches)

    def _parallelize(self, model: Any, args: Any) -> list[Any]:
        parallelize = functools.partial(parallelism.parallelize, self._config)
        self._schedule, parts, self._has_first_stage, self._has_last_stage = pipeline_llm(
            model, self._dims, self._job, self._device, args, parallelize, self._microbatch_loss
        )
        self._has_begun = False
        for stage in getattr(self._schedule, "_stages", None) or [self._schedule._stage]:
            replace(stage, "forward_one_chunk", functools.partial(self._forward_one_chunk, stage.forward_one_chunk))
        return parts

    def _forward_one_chunk(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a microbatch's forward pass, and clears the experts' load before a step's first microbatch.

        A schedule may first infer its shapes from an extra forward pass, whose routing must not count.
        """
        if self._expert_load and not self._has_begun:
            self._expert_load.clear()
        self._has_begun = True
        return stock(*args, **kwargs)

    def _before_pass(self, *, is_last: bool) -> None:
        """Does nothing: the schedule defers reductions and resharding itself, over the microbatches of a batch."""

    def _accumulate(self, batch: Batch, count: Tensor) -> dict[str, Tensor]:
        with self._loss_context():
            return {"loss": self._run(self._schedule.step, batch, count) / count}

    def _losses(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self._run(self._schedule.eval, batch, 1)}

    def _run(self, schedule: Callable[..., None], batch: Batch, count: Tensor | int) -> Tensor:
        """Takes a batch through the schedule. Returns its summed loss on the last stage, and zero on the others."""
        tokens, labels, extra = self._inputs(batch)
        self._count, self._sums, losses = count, list[Tensor](), list[Tensor]()
        inputs = [tokens] if self._has_first_stage else []
        if self._has_last_stage:
            extra |= {"target": labels, "losses": losses}
        schedule(*inputs, return_outputs=False, **extra)
        if not losses:
            return torch.zeros((), device=self._device)
        sums = self._sums[-len(losses) :]  # earlier sums only inferred shapes
        return self._of_whole_samples(torch.stack(sums).sum().to(self._device))

    def _microbatch_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        summed = self._cross_entropy(output, labels)
        self._sums.append(summed.detach())
        return summed / self._count

    def _finish_gradients(self) -> Tensor:
        dist.all_reduce(squared := super()._finish_gradients() ** 2, group=self._dims.get_mesh("pp").get_group())
        return squared**0.5
