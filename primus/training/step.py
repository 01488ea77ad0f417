"""The training step and evaluation, for the engines that train a PyTorch model with a PyTorch optimizer."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from primus.config.schema import RunConfig
from primus.plugins import objective_of, task_of
from primus.training.engine import StepResult
from primus.training.expert_load import ExpertLoad
from primus.training.optim.schedule import learning_rate
from primus.training.tensors import clip_shards, free_gathered, state_of


class TorchEngine(ABC):
    """A subclass builds the model and its optimizer, and knows how they are sharded."""

    accepts: Callable[[float, float], bool] | None = None
    arrived_at = 0.0
    _parts: list[Any]
    """This rank's modules: its pipeline stages, or Wan's experts."""
    _trained: dict[str, nn.Parameter]
    _optimizers: list[torch.optim.Optimizer]
    _expert_load: ExpertLoad | None = None
    _loss_context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Encloses the forward and the backward pass."""
    _averaged_over = 1
    """The number of ranks over which the data-parallel wrapper averages gradients, where the step needs a sum."""

    def __init__(self, config: RunConfig, device: torch.device) -> None:
        self._config, self._device, self._objective = config, device, objective_of(config)
        self._max_norm = config.optimizer.max_grad_norm
        self._steps_done = 0

    def step(self, batches: Sequence[Any]) -> StepResult:
        lr = self._learning_rate()  # first, since an optimizer may step during the backward pass
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.zero_grad()

        count = self._own_count(batches)
        self.arrived_at = time.perf_counter()
        count = self._global_count(count).float()
        if self._expert_load:
            self._expert_load.begin_step(batches)
        shares = []
        for index, batch in enumerate(batches):
            self._before_pass(is_last=index == len(batches) - 1)
            shares.append(self._accumulate(batch, count))
        norm = self._finish_gradients()
        if self._expert_load:
            self._expert_load.reduce()

        if not self.accepts:  # before anything is read, since that waits for the device
            self._update(norm)
        means = {name: self._global_sum([share[name] for share in shares]) for name in shares[0]}
        loss, grad_norm = means.pop("loss"), norm.item()
        if self._expert_load:
            loss += self._expert_load.weighted_aux_loss()
        if self.accepts:
            loss, grad_norm = as_on_rank_zero(self._device, loss, grad_norm)
            if self.accepts(loss, grad_norm):
                self._update(norm)
        return StepResult(loss, grad_norm, lr, means | (self._expert_load.metrics() if self._expert_load else {}))

    def evaluate(self, batches: Sequence[Any]) -> float:
        return self.evaluate_terms(batches)["loss"]

    def evaluate_terms(self, batches: Sequence[Any]) -> dict[str, float]:
        """The global mean of each of the objective's terms."""
        with self._inference():
            sums = [self._losses(batch) for batch in batches]
        count = self._global_count(self._own_count(batches)).item()
        return {name: self._global_sum([each[name].double() for each in sums]) / count for name in sums[0]}

    def optimizer_state(self) -> dict[str, Tensor]:
        owners = {weight: own for own in self._optimizers for group in own.param_groups for weight in group["params"]}
        states = {name: state_of(owners[weight], weight) for name, weight in self._trained.items()}
        return {f"{name}.{key}": tensor for name, state in states.items() for key, tensor in state.items()}

    def resume_at(self, steps_done: int) -> None:
        self._steps_done = steps_done

    def tensor(self, array: Any) -> Tensor:
        return to_device(array, self._device)

    @contextlib.contextmanager
    def _inference(self) -> Iterator[None]:
        """For forward passes that leave no trace."""
        with torch.no_grad(), self._loss_context():
            yield
        free_gathered(*self._parts)

    def _describe_lora(self) -> tuple[dict[str, Any], list[str]]:
        """As facts for `result.json`, and as notes."""
        trained = sum(weight.numel() for weight in self._trained.values())
        trains = self._config.lora.rank and task_of(self._config).trains
        return {"trained_parameters": trained}, [f"LoRA trains {trained:,} parameters."] if trains else []

    def _before_pass(self, *, is_last: bool) -> None:
        """Leaves the weights gathered and the gradients unreduced, as far as the run has room, until the last pass."""
        train = self._config.train
        for part in self._parts if train.grad_accum > 1 else ():
            if isinstance(part, FSDPModule):
                part.set_reshard_after_backward(is_last or not train.keep_gathered)
                part.set_requires_gradient_sync(is_last or train.defer_reduction != "all")
                part.set_requires_all_reduce(is_last or train.defer_reduction == "none")
            elif self._config.parallelism.dp_replicate > 1:  # DDP
                part.set_requires_gradient_sync(is_last or train.defer_reduction == "none")

    def _update(self, norm: Tensor) -> None:
        """All that a step changes, other than gradients. A rejected step leaves it out."""
        self._clip(norm)
        for optimizer in self._optimizers:
            optimizer.step()
        if self._expert_load:
            self._expert_load.move_biases()
        self._steps_done += 1

    def _clip(self, norm: Tensor) -> None:
        """Fused Adam divides the gradients by `grad_scale` as it reads them, which saves a pass over them."""
        for optimizer in self._optimizers:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            if optimizer.defaults.get("fused"):
                scale = ((norm.float() + 1e-6) / self._max_norm).clamp(min=1.0)
                vars(optimizer)["grad_scale"] = scale.to(weights[0].device)  # they may be offloaded
            else:
                clip_shards(weights, self._max_norm, norm)

    def _accumulate(self, batch: Any, count: Tensor) -> dict[str, Tensor]:
        """Adds the batch's gradients, and returns its share of each global mean."""
        with self._loss_context():
            sums = self._losses(batch)
            (sums["loss"] * self._averaged_over / count).backward()
        return {name: each.detach() / count for name, each in sums.items()}

    def _own_count(self, batches: Sequence[Any]) -> Tensor:
        """Filled in on the device, since a copy to it would wait for the work queued before."""
        return torch.full((), sum(map(self._objective.count, batches)), dtype=torch.float64, device=self._device)

    def _global_count(self, own: Tensor) -> Tensor:
        """Model-parallel ranks count the same batches."""
        dist.all_reduce(own)
        return own / (self._config.world_size // self._config.parallelism.dp)

    def _learning_rate(self) -> float:
        return learning_rate(self._config, self._steps_done)

    @abstractmethod
    def _losses(self, batch: Any) -> dict[str, Tensor]:
        """The forward pass: the objective's sums over this rank's batch."""

    @abstractmethod
    def _finish_gradients(self) -> Tensor:
        """Completes any reduction that the backward pass left out, and returns the global gradient norm."""

    @abstractmethod
    def _global_sum(self, values: list[Tensor]) -> float:
        """Of one scalar for each of this rank's batches, over all ranks, counting each batch once."""


def to_device(array: Any, device: torch.device) -> Tensor:
    """Copies it from pinned memory, so that the host does not wait for the work queued before it."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def as_on_rank_zero(device: torch.device, *values: float) -> list[float]:
    """Replicas reduce in groups of their own, and so may differ in the last bit. They must still decide alike."""
    dist.broadcast(shared := torch.tensor(values, dtype=torch.float64, device=device), 0)
    return shared.tolist()


def world_timeout() -> timedelta:
    world: Any = dist.distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))
    return world.options._timeout


def use_world_timeout(groups: Iterable[dist.ProcessGroup]) -> None:
    """A mesh's groups time out after ten minutes, but it is the watchdog that should report a hang."""
    for group in groups:
        dist.distributed_c10d._set_pg_timeout(world_timeout(), group)
