"""The engine for the models of `transformers`."""

import contextlib
import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method

from primus.backends.transformers import adapters, expert_layouts, weights
from primus.backends.transformers.blocks import blocks_of, convert_layers, prepare_blocks
from primus.backends.transformers.causal_lm import CausalLM, Outputs
from primus.backends.transformers.documents import Documents
from primus.backends.transformers.model import empty_model
from primus.backends.transformers.routers import Routers
from primus.backends.transformers.self_check import SETUPS, Miniature, SelfCheck, Setup
from primus.backends.transformers.split_check import checked_context, split_notes
from primus.config.schema import RunConfig
from primus.data.batches import Batch
from primus.errors import RunFailure
from primus.plugins import source_of, task_of
from primus.training.batch_lengths import compile_for_each_length
from primus.training.expert_load import ExpertLoad, Routing, Sharing, without_padding
from primus.training.fp8 import count_fp8_layers
from primus.training.fp8.history import History
from primus.training.fsdp import FsdpEngine, shard_model
from primus.training.generation import NextLogits
from primus.training.language import ForwardPass, LanguageEngine
from primus.training.lora.fp8_checks import base_parameters, describe_quantised
from primus.training.lora.frozen import held_whole
from primus.training.lora.layers import initialise_adapters
from primus.training.lora.unlearnt_tokens import add_token_rows
from primus.training.optim.build import build_optimizers, kinds_of
from primus.training.tensors import plain_name, trained_weights


class TransformersEngine(LanguageEngine, FsdpEngine):
    def __init__(self, config: RunConfig, device: torch.device) -> None:
        super().__init__(config, device)
        compile_for_each_length(config)
        setup, check = _checked_setup(config, device)
        config = setup.settings(config)
        mesh = self._meshes.context if config.parallelism.cp > 1 else None
        self._context = context = None if mesh is None else checked_context(config, device, setup, mesh)

        adapted, lora_notes = adapters.choose_layers(config, device, unmodified=setup.unmodified)
        self._model = model = empty_model(config, unmodified=setup.unmodified, attention=setup.attention)
        if context:
            context.attach(model)
        adapters.adapt(model, config, adapted)
        lora_notes += add_token_rows(config, device, model.get_input_embeddings(), model.get_output_embeddings())
        convert_layers(blocks_of(model), config)
        blocks = prepare_blocks(model, config)
        self._root = CausalLM(model, config, unmodified=setup.unmodified, in_one_row=setup.in_one_row, context=context)
        experts = expert_layouts.spread_experts(model, config, self._meshes.experts if config.world_size > 1 else None)
        if config.world_size > 1 or (config.precision.dtype != "float32" and not config.has_frozen_weights):
            shard_model(self._root, blocks, config, self._meshes, replicated=held_whole(model, config), experts=experts)
            register_fsdp_forward_method(self._root, "next_logits")
        weights.allocate(model, device)
        if not config.checkpoint.init_from or task_of(config).mirrors:  # `task=measure` loads no weights
            weights.initialise(config, self.weights(), device)
        initialise_adapters(self.weights(), config.seed, device)

        self._parts = [self._root]
        if config.precision.delayed:
            self._fp8_history = History(model, device)
            self._fp8_history.attach([model])
        self._trained = {plain_name(name): each for name, each in trained_weights(model).items()}
        separate = partial(expert_layouts.separate, expert_layouts.gates_and_ups(model))
        self._optimizers = build_optimizers(config, device, self._trained, kinds_of([model], blocks), separate)
        self._routers = routers = Routers(blocks if config.model.n_moe_layers else nn.ModuleList(), config)
        if routers.layers:
            sharing = Sharing(
                batch=dist.group.WORLD if config.world_size > 1 else None,
                sample=None if mesh is None else mesh.get_group(),
            )
            options: dict[str, Any] = {"routers": len(routers.layers), "aux_weight": routers.aux_weight(model)}
            self._expert_load = ExpertLoad(config, device, sharing, routers.biases(), **options)
        self.facts, self.notes = self._describe(check, setup)
        self.notes += lora_notes

    def weights(self) -> dict[str, Tensor]:
        return weights.named_weights(self._model)

    def load_pretrained(self, folder: Path) -> None:
        weights.load_pretrained(self._config, self.weights(), folder)

    def _forward(self, batch: Batch) -> ForwardPass:
        cross_entropy, logits = self._run(batch)
        return ForwardPass(lambda: cross_entropy, None if logits is None else lambda: logits)

    def _log_probabilities(self, batch: Batch) -> Tensor:
        return -self._run(batch, by_label=True).cross_entropy

    def _start_decoding(self) -> NextLogits:
        return partial(self._root.next_logits, state={})

    def _decoding(self) -> contextlib.AbstractContextManager[Any]:
        return self._context.detached() if self._context else contextlib.nullcontext()

    def _run(self, batch: Batch, *, by_label: bool = False) -> Outputs:
        """Takes the forward pass. During training it also counts the routers' choices, and attaches their loss."""
        inputs = self.tensor(batch.inputs), self.tensor(batch.labels), Documents.of(batch, self._device), by_label
        if not (self._expert_load and torch.is_grad_enabled()):
            return self._root(*inputs)
        with self._routers.watching() as seen:
            outputs = self._root(*inputs)
        is_token = self.tensor(without_padding(batch))
        routing = Routing(self._expert_load, self._context.own_targets(is_token, False) if self._context else is_token)
        if self._objective.needs_logits:  # the auxiliary loss goes with what the objective is sure to use
            return outputs._replace(logits=self._routers.record(seen, routing, outputs.logits))
        return outputs._replace(cross_entropy=self._routers.record(seen, routing, outputs.cross_entropy))

    def _describe(self, check: SelfCheck, setup: Setup) -> tuple[dict[str, Any], list[str]]:
        """Returns the facts for `result.json` and the notes for the user. It fails an FP8 run that has no FP8 layer."""
        config, model, name = self._config, self._model, type(self._model).__name__
        facts = {
            "model_class": name,
            "parameters": base_parameters(model),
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
        notes += expert_layouts.describe_own_experts(model, config)
        if self._context:
            facts, notes = facts | {"context_split": self._context.split}, notes + split_notes(self._context, name)
        if config.lora.rank:
            lora_facts, lora_notes = self._describe_lora()
            facts, notes = facts | lora_facts, [*notes, *lora_notes]
        if config.precision.scaling and config.lora.rank:
            fp8, fp8_notes = describe_quantised(config, model)
            facts, notes = facts | fp8, [*notes, *fp8_notes]
        elif config.precision.scaling:
            fp8, note = count_fp8_layers(config, model)
            if not fp8["fp8_layers"]:
                raise RunFailure(
                    f"{name} has no nn.Linear whose sizes are multiples of 16, as FP8 needs. Use precision=bf16."
                )
            facts, notes = facts | fp8, [*notes, note, *expert_layouts.describe_fp8_experts(model, config)]
        return facts, notes


def _checked_setup(config: RunConfig, device: torch.device) -> tuple[Setup, SelfCheck]:
    """Returns the fastest way to run the model that passes on every rank, and the check to report for it."""
    miniature, failures = Miniature(config, device), list[SelfCheck]()
    for setup in (each for each in SETUPS if each.suits(config)):
        checks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(checks, miniature.check(setup))
        if (check := min(checks, key=lambda each: each.passed)).passed:
            return setup, failures[0] if setup.unmodified else check
        failures.append(check)
    source, name, problem = source_of(config), config.model.name, failures[-1].problem
    if config.isolates_documents:
        kept_apart, way_out = "documents", "Leave out data.isolate_documents"
        if source.packs:
            kept_apart, way_out = "packed conversations", "Use data.pack=false"
        raise RunFailure(f"{name} cannot keep {kept_apart} apart: {problem}. {way_out}.")
    if source.packs and failures[-1].error is not None:
        raise RunFailure(
            f"padding changes what {name} computes: {problem}. Use a train.seq_len within its original context, "
            "or another model."
        )
    return SETUPS[-1], failures[0]  # no documents need keeping apart, so the model's own forward pass is right
