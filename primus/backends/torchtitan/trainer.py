"""TorchTitan's trainer, driven one step at a time by Primus's loop."""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torchtitan.distributed.utils import dist_sum
from torchtitan.tools.utils import NoColor
from torchtitan.train import Trainer

from primus.backends import StepResult
from primus.backends.step import wait_as_long_as_the_world
from primus.backends.tensors import adam_state, clip_shards, free_gathered, plain_name, unwrapped
from primus.backends.torchtitan import quantization, spec
from primus.backends.torchtitan.layers import chosen, forget_routing
from primus.backends.torchtitan.parallel import Dims
from primus.backends.torchtitan.weights import load_pretrained
from primus.config.schema import RunConfig
from primus.data import IGNORED, Batch
from primus.errors import RunFailure


class _LastStep:
    """Stands in for TorchTitan's metrics processor, and keeps what each step reports to it."""

    color = NoColor()
    # Read once, for two lines of TorchTitan's log. Primus takes the peak speed from `hw`.
    device_memory_monitor = SimpleNamespace(
        device_name="", get_peak_stats=lambda: SimpleNamespace(max_reserved_gib=0, max_reserved_pct=0)
    )
    result: StepResult

    def should_log(self, step: int) -> bool:
        return True

    def log(self, step: int, loss: float, _: float, grad_norm: float, extra_metrics: dict[str, Any]) -> None:
        self.result = StepResult(loss, grad_norm, extra_metrics["lr"])


class _Trainer(Trainer):
    def __init__(self, config: RunConfig, device: torch.device, options: dict[str, Any]) -> None:
        self._config, self._device, self._gradient_scale = config, device, 1.0
        job = spec.job_config(config, options)
        own = spec.train_spec(config, device, lambda *_: _LastStep())
        spec.register(job, dataclasses.replace(own, build_loss_fn=self._scaling(own.build_loss_fn)))
        super().__init__(job)
        if config.precision.dtype == "float32" == job.training.mixed_precision_param:
            self.maybe_enable_amp = torch.autocast(device.type, enabled=False)

    def init_distributed(self) -> Dims:
        self.device = self._device
        mixed = self.job_config.training.mixed_precision_param != "float32"
        dims = Dims(**vars(super().init_distributed()), mixed_precision=mixed)
        wait_as_long_as_the_world(mesh.get_group() for mesh in dims.get_all_one_dimensional_meshes().values())
        return dims

    def _scaling(self, build_loss: Callable[..., Any]) -> Callable[..., Any]:
        """Scales the loss's gradient, and not its value."""

        def build(*args: Any, **kwargs: Any) -> Callable[[Tensor, Tensor], Tensor]:
            loss_fn = build_loss(*args, **kwargs)

            def scaled(output: Tensor, labels: Tensor) -> Tensor:
                loss = loss_fn(output, labels)
                loss = loss.full_tensor() if isinstance(loss, DTensor) else loss
                if loss.requires_grad:
                    loss.register_hook(lambda gradient: gradient * self._gradient_scale)
                return loss

            return scaled

        return build

    def forward_backward_step(self, *, input_dict: Any, labels: Tensor, global_valid_tokens: Any) -> Tensor:
        dims = self.parallel_dims
        if dims.pp_enabled:  # TorchTitan divides the loss that it reports, but not the gradients
            self._gradient_scale = 1 / float(global_valid_tokens)
        elif dims.uses_ddp:  # DDP averages gradients that are already shares of the global mean
            self._gradient_scale = dims.dp_replicate
        return super().forward_backward_step(
            input_dict=input_dict, labels=labels, global_valid_tokens=global_valid_tokens
        )

    def post_dataloading_process(self, input_dict: Any, labels: Tensor) -> tuple[Tensor, Tensor, Any, Any]:
        inputs, labels, extra_inputs, for_every_stage = super().post_dataloading_process(input_dict, labels)
        if self._config.train.loss == "fused":
            for_every_stage["labels"] = labels
        return inputs, labels, extra_inputs, for_every_stage


class TitanEngine:
    def __init__(self, config: RunConfig, device: torch.device) -> None:
        self._config, self._device = config, device
        options, self.notes = quantization.expert_options(config, device)
        self._trainer = _Trainer(config, device, options)
        self._dims: Dims = self._trainer.parallel_dims
        self._parts: list[Any] = self._trainer.model_parts
        self.data_rank = self._dims.get_mesh("batch").get_local_rank() if self._dims.dp_enabled else 0
        self.facts = self._quantization_facts()
        self._untouched_stages: set[Any] = set()
        for stage in self._stages():
            self._watch_first_microbatch(stage)

    def step(self, batches: Sequence[Batch]) -> StepResult:
        self._untouched_stages = set(self._stages())
        self._trainer.step += 1
        with mock.patch.object(torch.nn.utils, "clip_grads_with_norm_", clip_shards):
            self._trainer.train_step(iter(map(self._tensors, batches)))
        result = self._trainer.metrics_processor.result
        return dataclasses.replace(result, loss=self._from_last_stage(result.loss))

    @torch.no_grad()
    def evaluate(self, batches: Sequence[Batch]) -> float:
        summed = sum((self._summed_loss(batch) for batch in batches), torch.zeros((), device=self._device))
        count = torch.tensor(sum(int((batch.labels != IGNORED).sum()) for batch in batches), device=self._device)
        for part in self._parts:
            forget_routing(part)
            free_gathered(part)
        loss = dist_sum(summed, self._dims.get_optional_mesh("loss"))
        return self._from_last_stage(loss / dist_sum(count, self._dims.get_optional_mesh("batch")))

    def weights(self) -> dict[str, Tensor]:
        tensors = {plain_name(name): each for part in self._parts for name, each in part.state_dict().items()}
        if self._config.model.tie_embeddings:
            del tensors["output.weight"]
        return {name: unwrapped(tensor) for name, tensor in tensors.items()}

    def optimizer_state(self) -> dict[str, Tensor]:
        states = {weight: optimizer for optimizer in self._trainer.optimizers for weight in _weights_of(optimizer)}
        tensors: dict[str, Tensor] = {}
        for name, weight in (each for part in self._parts for each in part.named_parameters()):
            tensors |= {f"{plain_name(name)}.{key}": each for key, each in adam_state(states[weight], weight).items()}
        return tensors

    def load_pretrained(self, folder: Path) -> None:
        load_pretrained(self._config, folder, self.weights())

    def resume_at(self, steps_done: int) -> None:
        self._trainer.step = steps_done
        for scheduler in self._trainer.lr_schedulers:
            scheduler.last_epoch = steps_done - 1
            with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped yet
                scheduler.step()

    def _tensors(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        return {"input": torch.from_numpy(batch.inputs)}, torch.from_numpy(batch.labels)

    def _summed_loss(self, batch: Batch) -> Tensor:
        trainer, (inputs, labels) = self._trainer, self._tensors(batch)
        tokens, labels, _, extra = trainer.post_dataloading_process(
            {"input": inputs["input"].to(self._device)}, labels.to(self._device)
        )
        with trainer.train_context(), trainer.maybe_enable_amp:
            if not self._dims.pp_enabled:
                return trainer.loss_fn(self._parts[0](tokens, **extra), labels)
            losses: list[Tensor] = []
            if trainer.pp_has_last_stage:
                extra |= {"target": labels, "losses": losses}
            trainer.pp_schedule.eval(*[tokens] * trainer.pp_has_first_stage, return_outputs=False, **extra)
        return sum(losses, torch.zeros((), device=self._device))

    def _from_last_stage(self, value: float) -> float:
        if not self._dims.pp_enabled:
            return value
        mine = torch.tensor(value if self._trainer.pp_has_last_stage else 0, dtype=torch.float64)
        return dist_sum(mine.to(self._device), self._dims.get_mesh("pp"))

    def _stages(self) -> list[Any]:
        if not self._dims.pp_enabled:
            return []
        schedule = self._trainer.pp_schedule
        return getattr(schedule, "_stages", None) or [schedule._stage]

    def _watch_first_microbatch(self, stage: Any) -> None:
        """A pipeline learns its shapes from a trial pass, whose routing must not move the experts' bias."""
        forward = stage.forward_one_chunk

        def forward_one_chunk(*args: Any, **kwargs: Any) -> Any:
            if stage in self._untouched_stages:
                self._untouched_stages.remove(stage)
                forget_routing(stage.submod)
            return forward(*args, **kwargs)

        stage.forward_one_chunk = forward_one_chunk

    def _quantization_facts(self) -> dict[str, Any]:
        if not self._trainer.job_config.model.converters:
            return {}
        converted = (quantization.converted_layers(part, chosen(self._config, "grouped_mm")) for part in self._parts)
        names = [[plain_name(name) for own in converted for name in own]]
        if self._dims.pp_enabled:
            mine, names = names[0], names * self._dims.pp
            dist.all_gather_object(names, mine, group=self._dims.get_mesh("pp").get_group())
        layers = Counter(name.split(".", 2)[-1] for stage in names for name in stage)
        if not layers:
            raise RunFailure("No layer could be converted to FP8: their sizes must be multiples of 16.")
        kind = "emulated FP8" if self._config.on_cpu else "FP8"
        self.notes.insert(0, f"{layers.total()} layers compute in {kind}: {', '.join(layers)}.")
        return {
            "fp8_layers": layers.total(),
            "fp8_layer_names": dict(layers),
            "fp8_emulated": self._config.on_cpu,
        }


def _weights_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
