"""The engine for TorchTitan's models, assembled from its parallelism, converters, loss and optimizers."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchtitan.components.loss import build_cross_entropy_loss
from torchtitan.components.lr_scheduler import build_lr_schedulers
from torchtitan.components.optimizer import build_optimizers as native_optimizers
from torchtitan.distributed.context_parallel import cp_shard, prepare_context_parallel_input
from torchtitan.distributed.utils import get_train_context, set_determinism
from torchtitan.protocols.model_converter import build_model_converters
from torchtitan.tools.utils import set_default_dtype

from primus.backends.torchtitan import models, parallelism
from primus.backends.torchtitan.activations import fused_kernels
from primus.backends.torchtitan.balancing import IS_TOKEN, watch_routers
from primus.backends.torchtitan.checks import has_native_optimizer
from primus.backends.torchtitan.export import load_pretrained
from primus.backends.torchtitan.fp8 import count_converted, expert_options, forget_scales
from primus.backends.torchtitan.layers import KeyValueCache
from primus.backends.torchtitan.models import job_config, model_args
from primus.backends.torchtitan.projections import fuse_projections, separated, shared_name
from primus.backends.torchtitan.replacements import use_masked_attention
from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.data.batches import Batch
from primus.kernels.attention_band import announce
from primus.kernels.context_parallel import uses_ring
from primus.kernels.fused_loss import RowChanges, label_log_probabilities, output_logits
from primus.kernels.ulysses import Ulysses
from primus.training.expert_load import without_padding
from primus.training.fp8.history import History
from primus.training.fp8.linear import use_fused_operators
from primus.training.generation import NextLogits, positions_of
from primus.training.language import ForwardPass, LanguageEngine
from primus.training.lora.fp8_checks import describe_quantised
from primus.training.lora.unlearnt_tokens import add_token_rows
from primus.training.optim.build import build_optimizers, kinds_of
from primus.training.slices import own_tokens, positions_in
from primus.training.tensors import gathered, plain_name, total_norm, trained_weights, unwrapped


class TitanEngine(LanguageEngine):
    """One rank's part of a TorchTitan model, under any layout but a pipeline."""

    def __init__(self, config: RunConfig, device: torch.device) -> None:
        super().__init__(config, device)
        options, self.notes = expert_options(config, device)
        self._job = job = job_config(config, options)
        self._dims = dims = parallelism.parallel_dims(job, config)
        self.data_rank = dims.get_mesh("batch").get_local_rank() if dims.dp_enabled else 0
        self._context = Ulysses(dims.get_mesh("cp")) if dims.cp_enabled else None
        set_determinism(dims, device, job.debug, distinct_seed_mesh_dims=["pp"])

        self._logits_loss = build_cross_entropy_loss(job)
        self._loss_context = get_train_context(dims.tp_enabled and not job.parallelism.disable_loss_parallel)
        self._averaged_over = dims.dp_replicate if dims.uses_ddp else 1
        self._max_norm = job.training.max_norm

        args = model_args(config)
        args.update_from_config(job)
        with torch.device("meta"), set_default_dtype(getattr(torch, job.training.dtype)):
            model = models.build_model(config, args)
        self._fused = fuse_projections(model, config) if config.train.fuse_projections else {}
        models.adapt(model, config)
        models.freeze(model, config)
        self.notes += add_token_rows(config, device, model.tok_embeddings, model.output)
        self._converters = build_model_converters(job, dims)
        self._converters.convert(model)
        if kernels := fused_kernels(config):
            use_fused_operators(model, config, kernels)
        self._fp8_history = History(model, device, shared_name) if config.precision.delayed else None
        self._parts = self._parallelize(model, args)
        if self._fp8_history:
            self._fp8_history.attach(self._parts)
        for part in self._parts:
            models.initialise(config, part, args, self._fused, device, offload=job.training.enable_cpu_offload)
        self._trained = {plain_name(name): each for part in self._parts for name, each in trained_weights(part).items()}

        self._optimizers = self._build_optimizers()
        if config.model.n_moe_layers:
            self._expert_load = watch_routers(config, self._parts, dims, device)
        schedulers = build_lr_schedulers(self._optimizers[:1], job.lr_scheduler, job.training.steps).schedulers
        self._lr_factor = schedulers[0].lr_lambdas[0]

        self.facts, notes = self._describe_lora() if config.lora.rank else ({}, [])
        self.notes += notes
        if config.lora.rank and config.precision.scaling:
            facts, notes = describe_quantised(config, model)
            self.facts, self.notes = self.facts | facts, [*notes, *self.notes]
        if job.model.converters:
            layers = count_converted(config, self._parts, dims)
            self.facts = {"fp8_layers": layers.total(), "fp8_layer_names": dict(layers), "fp8_emulated": config.on_cpu}
            kind = "emulated " * config.on_cpu + ("MXFP4" if config.precision.bits == 4 else "FP8")
            self.notes.insert(0, f"{layers.total()} layers compute in {kind}: {', '.join(layers)}.")

    def weights(self) -> dict[str, Tensor]:
        tensors = {plain_name(name): each for part in self._parts for name, each in part.state_dict().items()}
        if self._config.model.tie_embeddings:
            del tensors["output.weight"]
        return {name: unwrapped(tensor) for name, tensor in separated(tensors, self._fused).items()}

    def optimizer_state(self) -> dict[str, Tensor]:
        return separated(super().optimizer_state(), self._fused)

    def load_pretrained(self, folder: Path) -> None:
        load_pretrained(self._config, folder, self.weights())

    def resume_at(self, steps_done: int) -> None:
        """Resumes, and gives FP8 the scales of an uninterrupted run: those from its last update, if it has made any."""
        super().resume_at(steps_done)
        forget_scales(self._trained.values())
        if steps_done:
            self._converters.post_optimizer_hook(self._parts)

    def _build_optimizers(self) -> list[torch.optim.Optimizer]:
        if has_native_optimizer(self._config):
            return list(native_optimizers(self._parts, self._job.optimizer, self._dims))
        names = ("lr", "beta1", "beta2", "eps", "weight_decay")  # backend.overrides may have changed them
        config = updated(self._config, {f"optimizer.{name}": getattr(self._job.optimizer, name) for name in names})
        kinds = kinds_of(self._parts, (block for part in self._parts for block in part.layers.values()))
        return build_optimizers(
            config, self._device, self._trained, kinds, lambda name, weight: separated({name: weight}, self._fused)
        )

    def _update(self, norm: Tensor) -> None:
        super()._update(norm)
        self._converters.post_optimizer_hook(self._parts)

    def _decoding(self) -> contextlib.AbstractContextManager[Any]:
        return use_masked_attention(self._parts[0], self._config)

    def _start_decoding(self) -> NextLogits:
        cache = KeyValueCache()

        def of_last_token(hidden: Tensor, weight: Tensor, changes: RowChanges | None = None) -> Tensor:
            return output_logits(hidden[:, -1], weight, changes=changes)

        def next_logits(tokens: Tensor, is_token: Tensor) -> Tensor:
            new = slice(cache.length, None)
            cache.extend(is_token)
            inputs = {"attention_masks": cache, "positions": positions_of(is_token)[:, new].contiguous()}
            return self._parts[0](tokens[:, new], **inputs, readout=of_last_token)

        return next_logits

    def _parallelize(self, model: Any, args: Any) -> list[Any]:
        return [parallelism.parallelize(self._config, model, self._dims, self._job)]

    def _clip(self, norm: Tensor) -> None:
        # An optimizer that steps in the backward pass has stepped already, and would clip the next step by this norm.
        if not self._job.optimizer.early_step_in_backward:
            super()._clip(norm)

    def _learning_rate(self) -> float:
        return self._job.optimizer.lr * self._lr_factor(self._steps_done)

    def _forward(self, batch: Batch) -> ForwardPass:
        tokens, labels, extra = self._inputs(batch)
        output = self._parts[0](tokens, **extra)
        logits = None if self._config.train.loss == "fused" else functools.partial(gathered, output)
        return ForwardPass(lambda: self._of_whole_samples(self._cross_entropy(output, labels)), logits)

    def _log_probabilities(self, batch: Batch) -> Tensor:
        tokens, labels, extra = self._inputs(batch)
        mine = self._parts[0](tokens, **extra, readout=functools.partial(label_log_probabilities, labels=labels))
        if self._context and uses_ring(self._config):  # a ring's ranks hold the tokens out of order
            return self._context.total(mine.new_zeros(batch.labels.shape).scatter(1, extra["positions"].long(), mine))
        return self._context.join(mine, batch.labels.shape[1]) if self._context else mine

    def _inputs(self, batch: Batch) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Returns this rank's tokens and labels, and the keyword arguments that every pipeline stage gets."""
        is_ring = uses_ring(self._config)
        ulysses = None if is_ring else self._context

        def own(whole: Any) -> Tensor:
            return self.tensor(own_tokens(whole, ulysses))

        tokens, labels, extra = own(batch.inputs), own(batch.labels), dict[str, Any]()
        is_token = own(without_padding(batch)) if self._expert_load else None
        if is_ring:
            mesh, balancer = self._dims.get_mesh("cp"), self._job.parallelism.context_parallel_load_balancer
            tokens, labels, extra = prepare_context_parallel_input(tokens, labels, extra, mesh, self._device, balancer)
            if is_token is not None:
                (is_token,), _ = cp_shard(mesh, (is_token,), None, balancer)
        if is_token is not None:
            extra[IS_TOKEN] = is_token
        if batch.positions is not None:
            extra["attention_masks"] = self.tensor(batch.positions)
            announce(extra["attention_masks"], batch.positions)
            # Without CP, TP's plans take no positions. They can go without: a rotary embedding sees only distances.
            if not self._dims.tp_enabled:
                extra["positions"] = extra["attention_masks"]
        if ulysses:
            extra["positions"] = own(positions_in(batch))
        if self._config.train.loss == "fused":
            extra["labels"] = labels
        return tokens, labels, extra

    def _of_whole_samples(self, mine: Tensor) -> Tensor:
        """Completes a sum over this rank's tokens with the sums of the ranks that share its samples."""
        return self._context.total(mine) if self._context else mine

    def _cross_entropy(self, output: Tensor, labels: Tensor) -> Tensor:
        if self._config.train.loss == "fused":  # the output holds each tensor-parallel rank's part of the loss
            return gathered(output).sum()
        return gathered(self._logits_loss(output, labels))

    def _finish_gradients(self) -> Tensor:
        gradients: list[Any] = [each.grad for each in self._trained.values() if each.grad is not None]
        if self._dims.ep_enabled:  # the experts are on a mesh of their own
            experts = [each for each in gradients if "ep" in each.device_mesh.mesh_dim_names]
            others = [each for each in gradients if "ep" not in each.device_mesh.mesh_dim_names]
            return (total_norm(experts) ** 2 + total_norm(others) ** 2) ** 0.5
        return total_norm(gradients)

    def _global_sum(self, values: list[Tensor]) -> float:
        total = torch.stack(values).sum()
        for name in ("loss", "pp"):  # the loss mesh is that of data and context parallelism
            if (mesh := self._dims.get_optional_mesh(name)) is not None:
                dist.all_reduce(total, group=mesh.get_group())
        return total.item() / self._config.parallelism.cp  # each of those ranks has the sum over whole samples
