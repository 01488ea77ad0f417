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

from primus.backends.transformers import adapters, experts, weights
from primus.backends.transformers.causal_lm import CausalLM, Outputs
from primus.backends.transformers.documents import Documents
from primus.backends.transformers.model import empty_model, prepare_blocks
from primus.backends.transformers.routers import Routers
from primus.backends.transformers.self_check import SETUPS, Miniature, SelfCheck, Setup
from primus.config.schema import RunConfig
from primus.data.batches import Batch
from primus.data.chat.prompts import Answer
from primus.data.rank_group import RankGroup
from primus.errors import RunFailure
from primus.kernels.checks import trained_weights
from primus.plugins import source_of, task_of
from primus.training.expert_load import ExpertLoad, Routing, Sharing, without_padding
from primus.training.fp8 import count_fp8_layers
from primus.training.fsdp import shard
from primus.training.generation import answer_prompts
from primus.training.lora.layers import initialise_adapters
from primus.training.lora.unlearnt_tokens import add_token_rows
from primus.training.optim.build import build_optimizers, kinds_of
from primus.training.step import TorchEngine, use_world_timeout
from primus.training.tensors import is_adapter, plain_name, total_norm


class TransformersEngine(TorchEngine):
    def __init__(self, config: RunConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self.data_rank, (setup, check) = dist.get_rank(), _checked_setup(config, device)
        config = setup.settings(config)

        adapted, of_adapters = adapters.choose_layers(config, device, as_it_comes=setup.as_it_comes)
        self._model = model = empty_model(config, as_it_comes=setup.as_it_comes, attention=setup.attention)
        adapters.adapt(model, config, adapted)
        of_adapters += add_token_rows(config, device, model.get_input_embeddings(), model.get_output_embeddings())
        blocks = prepare_blocks(model, config)
        self._root = CausalLM(model, config, as_it_comes=setup.as_it_comes, in_one_row=setup.in_one_row)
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
        self._routers = routers = Routers(blocks if config.model.n_moe_layers else nn.ModuleList(), config)
        if routers.layers:
            sharing = Sharing(batch=dist.group.WORLD if config.world_size > 1 else None)
            own: dict[str, Any] = {"routers": len(routers.layers), "aux_weight": routers.aux_weight(model)}
            self._expert_load = ExpertLoad(config, device, sharing, routers.biases(), **own)
        self.facts, self.notes = self._describe(check, setup)
        self.notes += of_adapters

    def weights(self) -> dict[str, Tensor]:
        return weights.named_weights(self._model)

    def load_pretrained(self, folder: Path) -> None:
        weights.load_pretrained(self._config, self.weights(), folder)

    def answer(self, share: RankGroup) -> list[Answer]:
        with self._inference():
            return answer_prompts(self._config, lambda: partial(self._root.next_logits, state={}), self._device, share)

    def infer(self, compute: Callable[[Any, Any], Tensor], batch: Batch) -> Tensor:
        with self._inference():
            return compute(_LanguageModel(self), batch)

    def _losses(self, batch: Batch) -> dict[str, Tensor]:
        return self._objective.losses(self._config, _LanguageModel(self), batch)

    def _finish_gradients(self) -> Tensor:
        return total_norm([each.grad for each in self._trained.values() if each.grad is not None])

    def _global_sum(self, values: list[Tensor]) -> float:
        dist.all_reduce(total := torch.stack(values).sum())
        return total.item()

    def _describe(self, check: SelfCheck, setup: Setup) -> tuple[dict[str, Any], list[str]]:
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
        elif setup != Setup():
            notes.append(f"{name} needs a mask over all pairs of tokens, which takes more memory than planned.")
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
        self._engine, self.tensor = engine, engine.tensor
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
        engine = self._engine
        inputs = self.tensor(batch.inputs), self.tensor(batch.labels), Documents.of(batch, engine._device), by_label
        if not (engine._expert_load and torch.is_grad_enabled()):
            return engine._root(*inputs)
        with engine._routers.watching() as seen:
            outputs = engine._root(*inputs)
        routing = Routing(engine._expert_load, self.tensor(without_padding(batch)))
        if engine._objective.needs_logits:  # the auxiliary loss goes with what the objective is sure to use
            return outputs._replace(logits=engine._routers.show(seen, routing, outputs.logits))
        return outputs._replace(cross_entropy=engine._routers.show(seen, routing, outputs.cross_entropy))


def _checked_setup(config: RunConfig, device: torch.device) -> tuple[Setup, SelfCheck]:
    """Returns the fastest way to run the model that passes on every rank, and the check to report for it."""
    miniature, failures = Miniature(config, device), list[SelfCheck]()
    for setup in (each for each in SETUPS if each.suits(config)):
        checks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(checks, miniature.check(setup))
        if (check := min(checks, key=lambda each: each.passed)).passed:
            return setup, failures[0] if setup.as_it_comes else check
        failures.append(check)
    source, name, problem = source_of(config), config.model.name, failures[-1].problem
    if config.isolates_documents:
        kept_apart, way_out = "documents", "Leave out data.isolate_documents"
        if source.packs:
            kept_apart = "packed conversations"
            way_out = "DPO needs that, so use another model" if source.objective else "Use data.pack=false"
        raise RunFailure(f"{name} cannot keep {kept_apart} apart: {problem}. {way_out}.")
    if source.packs and failures[-1].error is not None:
        raise RunFailure(
            f"padding changes what {name} computes: {problem}. Use a train.seq_len within its original context, "
            "or another model."
        )
    return SETUPS[-1], failures[0]  # the model's own formula, on samples that it takes as they are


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
