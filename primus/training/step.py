"""The training step and evaluation, for the engines that train a PyTorch model with a PyTorch optimizer."""

import contextlib
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from primus.config.schema import RunConfig
from primus.plugins import objective_of, task_of
from primus.training.collectives import Collectives, defer_until_last
from primus.training.engine import Engine, StepResult
from primus.training.expert_load import ExpertLoad
from primus.training.optim.schedule import learning_rate
from primus.training.tensors import clip_shards, free_gathered, state_of


class TorchEngine(Engine):
    """The step of a PyTorch model. A subclass builds the model and its optimizers, and knows how they are sharded."""

    _parts: list[Any]
    """This rank's modules: the model, its pipeline stages, or a diffusion model's denoisers."""
    _trained: dict[str, nn.Parameter]
    """The parameters that get gradients, by name."""
    _optimizers: list[torch.optim.Optimizer]
    _expert_load: ExpertLoad | None = None
    _loss_context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Makes the context that encloses the forward and the backward pass."""
    _averaged_over = 1
    """The number of ranks over which the data-parallel wrapper averages gradients, where the step needs a sum."""

    def __init__(self, config: RunConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self._objective, self._max_norm = objective_of(config), config.optimizer.max_grad_norm

    def step(self, batches: Sequence[Any]) -> StepResult:
        lr = self._learning_rate()  # first, since an optimizer may step during the backward pass
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.zero_grad()

        count = self._own_count(batches)
        self.arrived_at = time.perf_counter()
        count = self._global_count(count).float()
        self._before_first_pass(count)
        if self._expert_load:
            self._expert_load.begin_step(batches)
        parts = []
        with self._collectives.unchanged_weights():
            for index, batch in enumerate(batches):
                self._before_pass(is_last=(is_last := index == len(batches) - 1))
                with self._collectives.training_pass(is_last=is_last):
                    parts.append(self._accumulate(batch, count))
        norm = self._finish_gradients()
        if self._expert_load:
            self._expert_load.reduce()

        if not self.accepts:  # before anything is read, since that waits for the device
            self._update(norm)
        means = {name: self._global_sum([part[name] for part in parts]) for name in parts[0]}
        loss, grad_norm = means.pop("loss"), norm.item()
        if self._expert_load:
            loss += self._expert_load.weighted_aux_loss()
        if self.accepts:
            loss, grad_norm = as_on_rank_zero(self._device, loss, grad_norm)
            if self.accepts(loss, grad_norm):
                self._update(norm)
        return StepResult(loss, grad_norm, lr, means | (self._expert_load.metrics() if self._expert_load else {}))

    def evaluate_terms(self, batches: Sequence[Any]) -> dict[str, float]:
        with self._inference():
            sums = [self._losses(batch) for batch in batches]
        count = self._global_count(self._own_count(batches)).item()
        return {name: self._global_sum([each[name].double() for each in sums]) / count for name in sums[0]}

    def optimizer_state(self) -> dict[str, Tensor]:
        owners = {weight: opt for opt in self._optimizers for group in opt.param_groups for weight in group["params"]}
        states = {name: state_of(owners[weight], weight) for name, weight in self._trained.items()}
        return {f"{name}.{key}": tensor for name, state in states.items() for key, tensor in state.items()}

    def trained_parameters(self) -> dict[str, Tensor]:
        return dict(self._trained)

    def infer(self, compute: Callable[[Any, Any], Tensor], batch: Any) -> Tensor:
        with self._inference():
            return compute(self._model_handle(), batch)

    def tensor(self, array: Any) -> Tensor:
        """Returns a NumPy array as a tensor on this rank's device."""
        return to_device(array, self._device)

    @cached_property
    def _collectives(self) -> Collectives:
        """Attaches to FSDP on first use, which must be before the model's first forward pass."""
        return Collectives(self._parts, self._config, self._device)

    @contextlib.contextmanager
    def _inference(self) -> Iterator[None]:
        """Encloses forward passes that leave no gradients and no gathered weights behind."""
        with self._collectives.unchanged_weights(), torch.no_grad(), self._loss_context():
            yield
        free_gathered(*self._parts)

    def _describe_lora(self) -> tuple[dict[str, Any], list[str]]:
        """Returns the number of trained parameters as a fact for `result.json`, and for a LoRA as a note too."""
        trained = sum(weight.numel() for weight in self._trained.values())
        trains = self._config.lora.rank and task_of(self._config).trains
        return {"trained_parameters": trained}, [f"LoRA trains {trained:,} parameters."] if trains else []

    def _before_first_pass(self, count: Tensor) -> None:
        """Prepares a step's passes, whose summed losses will be divided by `count`. By default it does nothing."""

    def _before_pass(self, *, is_last: bool) -> None:
        """Leaves the weights gathered and the gradients unreduced, as far as the run has room, until the last pass."""
        train = self._config.train
        for part in self._parts if train.grad_accum > 1 else ():
            if isinstance(part, FSDPModule):
                defer_until_last(part, self._config, is_last=is_last)
            elif self._config.parallelism.dp_replicate > 1:  # DDP
                part.set_requires_gradient_sync(is_last or train.defer_reduction == "none")

    def _update(self, norm: Tensor) -> None:
        """Makes every change of a step other than its gradients. A rejected step does not call it."""
        self._clip(norm)
        for optimizer in self._optimizers:
            optimizer.step()
        if self._expert_load:
            self._expert_load.move_biases()
        self._steps_done += 1

    def _clip(self, norm: Tensor) -> None:
        """Clips the gradients. Fused Adam divides them by `grad_scale` as it reads them, which saves a pass."""
        for optimizer in self._optimizers:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            if optimizer.defaults.get("fused"):
                scale = ((norm.float() + 1e-6) / self._max_norm).clamp(min=1.0)
                vars(optimizer)["grad_scale"] = scale.to(weights[0].device)  # the weights may be offloaded
            else:
                clip_shards(weights, self._max_norm, norm)

    def _accumulate(self, batch: Any, count: Tensor) -> dict[str, Tensor]:
        """Adds the batch's gradients, and returns its contribution to each global mean."""
        with self._loss_context():
            sums = self._losses(batch)
            (sums["loss"] * self._averaged_over / count).backward()
        return {name: each.detach() / count for name, each in sums.items()}

    def _own_count(self, batches: Sequence[Any]) -> Tensor:
        """Counts this rank's units of loss. The tensor is filled on the device, since a copy would wait for it."""
        return torch.full((), sum(map(self._objective.count, batches)), dtype=torch.float64, device=self._device)

    def _global_count(self, own: Tensor) -> Tensor:
        """Sums the ranks' counts. Model-parallel ranks hold the same batches, which are counted once."""
        dist.all_reduce(own)
        return own / (self._config.world_size // self._config.parallelism.dp)

    def _learning_rate(self) -> float:
        return learning_rate(self._config, self._steps_done)

    def _losses(self, batch: Any) -> dict[str, Tensor]:
        """Takes the forward pass, and returns the objective's sums over this rank's batch."""
        return self._objective.losses(self._config, self._model_handle(), batch)

    def _model_handle(self) -> Any:
        """Returns the model as an objective sees it. By default the engine has those methods itself."""
        return self

    @abstractmethod
    def _finish_gradients(self) -> Tensor:
        """Completes any reduction that the backward pass left out, and returns the global gradient norm."""

    @abstractmethod
    def _global_sum(self, values: list[Tensor]) -> float:
        """Takes a scalar for each of this rank's batches, and returns the sum over all ranks' distinct batches."""


def to_device(array: Any, device: torch.device) -> Tensor:
    """Copies a NumPy array to the device from pinned memory, so that the host does not wait for queued work."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def as_on_rank_zero(device: torch.device, *values: float) -> list[float]:
    """Returns rank 0's values on every rank.

    Replicas reduce in separate groups, so their values may differ in the last bit, yet they must decide alike.
    """
    dist.broadcast(shared := torch.tensor(values, dtype=torch.float64, device=device), 0)
    return shared.tolist()
