"""Compares Primus's way of running a model with the model's own forward pass, on a miniature of it.

The miniature's windows and other thresholds are lowered until its samples pass them. The reference is the model's
eager attention on each document alone, and must itself be causal.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from primus.backends.transformers.adapters import add_adapters, targeted_layers
from primus.backends.transformers.attention import ATTENTION, MASKED_ATTENTION
from primus.backends.transformers.blocks import prepare_blocks
from primus.backends.transformers.causal_lm import CausalLM, summed_cross_entropy
from primus.backends.transformers.context import Context
from primus.backends.transformers.documents import Documents, forget_lengths, varying_embeddings
from primus.backends.transformers.expert_layouts import needs_routed_experts
from primus.backends.transformers.mamba import scan_in_one_chunk
from primus.backends.transformers.miniatures import miniatures
from primus.backends.transformers.model import attention_of, build_model, empty_model
from primus.backends.transformers.weights import allocate
from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.config.schema.model import Model
from primus.data.batches import IGNORED, Batch
from primus.errors import RunFailure
from primus.kernels.comparison import TOLERANCES, first_line, relative_error
from primus.plugins import source_of
from primus.training.patching import replaced
from primus.training.tensors import is_adapter, plain_name, seeded_for

TOLERANCE = 10 * TOLERANCES[torch.float32]
"""The relative error that passes. It is more than a single kernel's, since several layers magnify rounding."""
_FEWEST_TOKENS, _TOKENS = 8, 64
_LOGIT_SPREAD = 4
"""The factor that spreads the logits as in a trained model. A new model's are too small for a soft cap to show."""


class Setup(NamedTuple):
    """A way to run a model."""

    unmodified: bool = False
    """Whether it has the library's kernels and the model's own logits, with any checkpointing around whole blocks."""
    attention: str | None = None
    """The library's name for an attention to use in place of the default."""
    in_one_row: bool = False
    """Whether packed samples are laid end to end, with their offsets. Some models find documents in no other way."""
    own_experts: bool = False
    """Whether an `unmodified` model's experts keep their code even in a run that would spread them or adapt them."""

    def suits(self, config: RunConfig) -> bool:
        """Returns whether this setup is worth trying for the run."""
        if self.own_experts:
            return needs_routed_experts(config) and not config.train.even_routing
        if self.attention == MASKED_ATTENTION:
            return attention_of(config) == ATTENTION
        if self.attention == "sdpa":  # it has no cap on its scores, so a model that has one must not get it
            return attention_of(config) == ATTENTION and attention_of(config, unmodified=True) is None
        return config.isolates_documents or not self.in_one_row

    def settings(self, config: RunConfig) -> RunConfig:
        """Returns the config by which the model is built under this setup."""
        if self.own_experts and not config.train.even_routing:
            config = updated(config, {"parallelism.ep": 1, "lora.routed_experts": False})
        if self.unmodified and config.train.activation_checkpoint != "none":  # a selective policy may be what failed
            return updated(config, {"train.activation_checkpoint": "full", "train.lighter_layers": 0})
        return config


SETUPS = (
    *(Setup(), Setup(attention=MASKED_ATTENTION), Setup(in_one_row=True), Setup(attention="sdpa")),
    *(Setup(unmodified=True), Setup(unmodified=True, attention="eager")),
    *(Setup(unmodified=True, own_experts=True), Setup(unmodified=True, attention="eager", own_experts=True)),
)
"""The setups to try in turn, from the fastest to the model's own eager code."""


@dataclass(frozen=True)
class SelfCheck:
    passed: bool
    error: float | None = None
    """The relative error of the loss or of the whole gradient, whichever is larger."""
    problem: str | None = None


class Miniature:
    """A small copy of the model, in float32 and uncompiled. The start-up checks cover FP8, compiling and BF16."""

    problem: str | None = None
    """Why transformers could run no miniature of the model, if so."""

    def __init__(self, config: RunConfig, device: torch.device) -> None:
        plain = {
            "precision.scaling": None,
            "precision.output": False,
            "train.compile": False,
            "train.even_routing": False,
            "train.loss": config.train.loss.replace("compiled", "plain"),
            "train.lighter_layers": min(config.train.lighter_layers, 1),
            "kernels.attention": "sdpa",
            "kernels.grouped_mm": "loop",
            "kernels.recurrent": "plain",
        }
        self._device, tokens = device, max(_FEWEST_TOKENS, min(_TOKENS, config.train.seq_len))
        for model in miniatures(config, tokens // 4):
            self._config, self._batches = updated(config, plain | {"model": model}), _batches(config, model, tokens)
            try:
                with seeded_for("self-check", 0, device), _ties_by_order():
                    self.reference = _reference(self._config, device)
                    sees_ahead = _sees_ahead(self.reference, model.vocab_size, tokens)
                    self._expected = [_alone(self.reference, batch) for batch in self._batches]
            except Exception as error:
                self.problem = f"transformers could not run a miniature of it ({first_line(error)})"
                continue
            if sees_ahead:
                raise RunFailure(
                    f"{config.model.name} is not causal: its logits depend on later tokens, so it would train while "
                    "seeing its labels. If it is a causal language model, use a newer transformers."
                )
            self.problem = None
            return

    def check(self, setup: Setup, context: Context | None = None) -> SelfCheck:
        """Compares a setup with the reference. With a `context`, the ranks that it spans call this together."""
        if self.problem:
            return SelfCheck(False, problem=self.problem)
        try:
            with seeded_for("self-check", 0, self._device), _ties_by_order():
                ours = _ours(setup.settings(self._config), self.reference, self._device, setup, context)
                found = [_together(ours, batch, self._device) for batch in self._batches]
        except Exception as error:
            return SelfCheck(False, problem=f"Primus's path raised {first_line(error)}")
        errors = [list(map(relative_error, *pair)) for pair in zip(found, self._expected, strict=True)]
        if (off := torch.tensor(errors).nan_to_num(1, 1).max().item()) <= TOLERANCE:
            return SelfCheck(True, off)
        return SelfCheck(False, off, f"on a miniature, Primus's loss or gradient is off by {off:.2%}")


def _batches(config: RunConfig, model: Model, tokens: int) -> list[Batch]:
    """Returns batches that are packed or padded like the run's, with documents below and above the thresholds."""
    short = tokens // 4 - 1
    if config.isolates_documents:  # a batch takes other kernels once one of its documents is long
        layouts = [[[short, short // 2 + 1, short], [short]], [[short // 2 + 2, tokens - 2 * short], [tokens - 2]]]
    else:
        layouts = [[[short], [tokens - 2]] if source_of(config).packs else [[tokens], [tokens]]]
    batches, random = [], np.random.default_rng(0)
    for samples in layouts:
        inputs, labels = random.integers(model.vocab_size, size=(2, len(samples), tokens))
        labels[np.arange(tokens) >= [[sum(each)] for each in samples]] = IGNORED
        positions = np.array([[at for size in (*each, tokens - sum(each)) for at in range(size)] for each in samples])
        batches.append(Batch(inputs, labels, positions=positions if config.isolates_documents else None))
    return batches


@contextlib.contextmanager
def _ties_by_order() -> Iterator[None]:
    """Makes `topk` break ties by position, within the block.

    It otherwise breaks them differently in rows of different lengths, and attention that selects tokens has many ties.
    """

    def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        ordered = input.sort(dim=dim, descending=largest, stable=True)
        values, indices = (each.narrow(dim, 0, k).contiguous() for each in ordered)
        return torch.return_types.topk((values, indices))

    with replaced(torch.Tensor, topk=topk), replaced(torch, topk=topk):
        yield


@torch.no_grad()
def _reference(config: RunConfig, device: torch.device) -> nn.Module:
    """Builds the model as a user of the library would, with random weights under which every branch matters."""
    model = build_model(config, attention="eager", experts="eager").to(device)
    scan_in_one_chunk(model, _TOKENS)
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight), alpha=weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1)
    if head := model.get_output_embeddings():
        head.weight.mul_(_LOGIT_SPREAD)
    return model


def _logits(model: Any, tokens: Tensor) -> Tensor:
    for module in varying_embeddings(model):
        forget_lengths(module)
    return model(input_ids=tokens, use_cache=False, return_dict=True).logits


@torch.no_grad()
def _sees_ahead(model: Any, vocab_size: int, length: int) -> bool:
    """Returns whether the logits of the first tokens change with later tokens."""
    tokens, half = torch.randint(vocab_size, (2, length), device=model.device), length // 2 - 1
    tokens[1, :half] = tokens[0, :half]
    logits = []
    for sample in tokens:
        with seeded_for("causality", 0, model.device):  # the model may draw random numbers
            logits.append(_logits(model, sample[None])[:, :half])
    return relative_error(*logits) > TOLERANCE


def _alone(model: Any, batch: Batch) -> list[Tensor]:
    """Returns the loss and the gradient, from each document by itself and without padding."""
    is_token = batch.labels != IGNORED
    is_first = np.arange(is_token.shape[1]) == 0 if batch.positions is None else batch.positions == 0
    starts = np.flatnonzero(np.broadcast_to(is_first, is_token.shape)[is_token])[1:].tolist()
    inputs, labels = (
        torch.from_numpy(each[is_token]).to(model.device).tensor_split(starts) for each in (batch.inputs, batch.labels)
    )
    losses = [
        summed_cross_entropy(_logits(model, own[None]), theirs) for own, theirs in zip(inputs, labels, strict=True)
    ]
    return _with_gradient(model, torch.stack(losses).sum())


def _together(model: CausalLM, batch: Batch, device: torch.device) -> list[Tensor]:
    """Returns the loss and the gradient, from the whole batch in one pass."""
    batch = model.context.padded(batch) if model.context else batch
    inputs, labels = (torch.from_numpy(each).to(device) for each in (batch.inputs, batch.labels))
    loss, gradient = _with_gradient(model, model(inputs, labels, Documents.of(batch, device)).cross_entropy)
    return [loss, model.context.ulysses.total(gradient) if model.context else gradient]


def _ours(
    config: RunConfig, reference: nn.Module, device: torch.device, setup: Setup, context: Context | None
) -> CausalLM:
    """Builds the model as a run would, with the reference's weights.

    It has the run's adapters, since those can change which kernels run. They start at zero, and so change no result.
    """
    model = empty_model(config, unmodified=setup.unmodified, attention=setup.attention)
    if context:
        context.attach(model)
    allocate(model, device)
    model.load_state_dict(reference.state_dict())
    add_adapters(model, config, targeted_layers(model, config))
    for name, weight in model.named_parameters():
        if not is_adapter(name):  # peft has frozen them, and it is their gradients that are compared
            weight.requires_grad_(reference.get_parameter(plain_name(name)).requires_grad)
    prepare_blocks(model, config)
    return CausalLM(model, config, unmodified=setup.unmodified, in_one_row=setup.in_one_row, context=context)


def _with_gradient(model: nn.Module, loss: Tensor) -> list[Tensor]:
    model.zero_grad()
    loss.backward()
    weights = sorted((plain_name(name), weight) for name, weight in model.named_parameters() if not is_adapter(name))
    gradient = torch.cat(
        [(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for _, each in weights]
    )
    return [loss.detach(), gradient]
