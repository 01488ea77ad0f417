"""The engine for the models of `transformers`."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import register_fsdp_forward_method

from primus.backends.decoding import answer_prompts
from primus.backends.float8 import count_fp8_layers
from primus.backends.fsdp import shard
from primus.backends.lora import initialise_adapters
from primus.backends.optimizer import build_optimizers, kinds_of
from primus.backends.step import TorchEngine, use_world_timeout
from primus.backends.tensors import is_adapter, plain_name, total_norm
from primus.backends.transformers import adapters, experts, weights
from primus.backends.transformers.causal_lm import CausalLM, Outputs
from primus.backends.transformers.model import empty_model, packing_options, prepare_blocks
from primus.backends.transformers.self_check import SelfCheck, check_model, isolation_problem
from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.data import IGNORED, Batch, Share
from primus.data.prompts import Answer
from primus.errors import RunFailure
from primus.kernels.trials import trained_weights
from primus.plugins import source_of, task_of


class TransformersEngine(TorchEngine):
    def __init__(self, config: RunConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self.data_rank, check = dist.get_rank(), _checked_on_every_rank(config, device)
        if not check.passed and config.train.activation_checkpoint != "none":  # a policy may be what it cannot take
            config = updated(config, {"train.activation_checkpoint": "full", "train.lighter_layers": 0})

        adapted, of_adapters = adapters.choose_layers(config, device, as_it_comes=not check.passed)
        self._model = model = empty_model(config, as_it_comes=not check.passed)
        adapters.adapt(model, config, adapted)
        blocks = prepare_blocks(model, config)
        self._root = CausalLM(model, config, as_it_comes=not check.passed)
        if config.world_size > 1 or (config.precision.dtype != "float32" and not config.has_frozen_weights):
            _shard(self._root, blocks, config, device)
            register_fsdp_forward_method(self._root, "next_logits")
        weights.allocate(model, device)
        if not config.checkpoint.init_from or task_of(config).mirrors:  # a measurement loads none
            weights.initialise(config, self.weights(), device)
        initialise_adapters(self.weights(), config.seed, device)

        self._parts = [self._root]
        self._trained = {plain_name(name): each for name, each in trained_weights(model).items()}
        separate = partial(experts.separate, experts.gates_and_ups(model))
        self._optimizers = build_optimizers(config, device, self._trained, kinds_of([model], blocks), separate)
        if config.model.n_moe_layers:
            self._expert_load = experts.count_tokens(blocks, config.model.moe.n_experts, device)
        self.facts, self.notes = self._describe(check)
        self.notes += of_adapters

    def weights(self) -> dict[str, Tensor]:
        return weights.named_weights(self._model)

    def load_pretrained(self, folder: Path) -> None:
        weights.load_pretrained(self._config, self.weights(), folder)

    def answer(self, share: Share) -> list[Answer]:
        with self._inference():
            return answer_prompts(self._config, lambda: partial(self._root.next_logits, state={}), self._device, share)

    def infer(self, compute: Callable[[Any, Any], Tensor], batch: Batch) -> Tensor:
        with self._inference():
            return compute(_LanguageModel(self), batch)

    def _losses(self, batch: Batch) -> dict[str, Tensor]:
        model = _LanguageModel(self)
        sums = self._objective.losses(self._config, model, batch)
        if model.outputs and model.outputs.aux_loss is not None:
            summed = model.outputs.aux_loss * self._objective.count(batch)
            return sums | {"loss": sums["loss"] + self._root.aux_weight * summed, "aux_loss": summed}
        return sums

    def _finish_gradients(self) -> Tensor:
        return total_norm([each.grad for each in self._trained.values() if each.grad is not None])

    def _global_sum(self, values: list[Tensor]) -> float:
        dist.all_reduce(total := torch.stack(values).sum())
        return total.item()

    def _describe(self, check: SelfCheck) -> tuple[dict[str, Any], list[str]]:
        config, model, name = self._config, self._model, type(self._model).__name__
        facts = {
            "model_class": name,
            "parameters": sum(each.numel() for name, each in model.named_parameters() if not is_adapter(name)),
            "attention": model.config.get_text_config()._attn_implementation,
            "self_check": dataclasses.asdict(check),
        }
        notes = [f"On a miniature, the loss and gradients match those of {name}'s own forward pass."]
        if not check.passed:
            notes = [
                f"The self-check failed: {check.problem}. The run falls back to {name}'s own attention and loss, and "
                "any activation checkpointing is full. That is slower, and needs more memory than planned."
            ]
        if config.model.n_moe_layers and not self._root.aux_weight:
            notes.append(f"{name} has no auxiliary loss, so nothing balances its experts' load.")
        if config.lora.rank:
            of_lora, more = self._describe_lora()
            facts, notes = facts | of_lora, [*notes, *more]
        if config.precision.scaling:
            fp8, note = count_fp8_layers(config, model)
            if not fp8["fp8_layers"]:
                raise RunFailure(
                    f"{name} has no nn.Linear whose sizes are multiples of 16, as FP8 needs. Use precision=bf16."
                )
            facts, notes = facts | fp8, [*notes, note]
        return facts, notes


build = TransformersEngine


class _LanguageModel:
    """The objective's handle. It is dropped before the backward pass, which frees any logits."""

    def __init__(self, engine: TransformersEngine) -> None:
        self._root, self._model, self.tensor = engine._root, engine._model, engine.tensor
        self._batch: Batch | None = None
        self.outputs: Outputs | None = None

    def cross_entropy(self, batch: Batch) -> Tensor:
        return self._forward(batch).cross_entropy

    def log_probabilities(self, batch: Batch) -> Tensor:
        self._batch, self.outputs = None, self._run(batch, by_label=True)
        return -self.outputs.cross_entropy

    def logits(self, batch: Batch) -> Tensor:
        if (logits := self._forward(batch).logits) is None:
            raise RunFailure("train.loss=fused computes no logits. Set needs_logits = True in the objective's class.")
        return logits

    def _forward(self, batch: Batch) -> Outputs:
        if self.outputs is None or batch is not self._batch:
            self._batch, self.outputs = batch, self._run(batch)
        return self.outputs

    def _run(self, batch: Batch, *, by_label: bool = False) -> Outputs:
        packing = {}
        if batch.positions is not None:  # what follows a sample's last label is padding, however long
            longest = int(batch.positions[batch.labels != IGNORED].max(initial=0)) + 1
            packing = packing_options(self._model, self.tensor(batch.positions), longest)
        return self._root(self.tensor(batch.inputs), self.tensor(batch.labels), packing, by_label)


def _checked_on_every_rank(config: RunConfig, device: torch.device) -> SelfCheck:
    checks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(checks, check_model(config, device))
    check = min(checks, key=lambda each: each.passed)
    if config.isolates_documents and not check.passed and (problem := isolation_problem(config, device)):
        source, kept_apart, way_out = source_of(config), "documents", "Leave out data.isolate_documents"
        if source.packs:
            kept_apart = "packed conversations"
            way_out = "DPO needs that, so use another model" if source.objective else "Use data.pack=false"
        raise RunFailure(f"{config.model.name} cannot keep {kept_apart} apart: {problem}. {way_out}.")
    return check


def _shard(root: nn.Module, blocks: nn.ModuleList, config: RunConfig, device: torch.device) -> None:
    """The embeddings and the output layer are the root's, so a tie between them stays within one unit."""
    layout, dtype = config.parallelism, getattr(torch, config.precision.dtype)
    mesh = init_device_mesh(device.type, (layout.dp_replicate, layout.dp_shard), mesh_dim_names=("replicas", "shards"))
    use_world_timeout(mesh.get_all_groups())
    mesh = mesh if layout.dp_replicate > 1 else mesh["shards"]
    uses = Counter(weight for _, weight in root.named_parameters(remove_duplicate=False))
    for block in blocks:
        if all(uses[weight] == 1 for weight in block.parameters()):  # as do weights that blocks share
            shard(block, mesh, dtype, reshard_after_forward=not config.train.keep_gathered)
    shard(root, mesh, dtype, reshard_after_forward=False)
