"""Holds Primus's path through a model against the model's own forward pass, on a miniature of it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from primus.backends.tensors import is_adapter, plain_name, seeded_for
from primus.backends.transformers.adapters import add_adapters, targeted_layers
from primus.backends.transformers.causal_lm import CausalLM
from primus.backends.transformers.model import build_model, empty_model, packing_options, prepare_blocks
from primus.backends.transformers.weights import allocate
from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.config.schema.model import Model
from primus.families import parameters
from primus.families.hugging_face import narrowed, shortened
from primus.kernels.trials import TOLERANCES, first_line, relative_error
from primus.plugins import family_of
from primus.weights.architectures import HUGGING_FACE

TOLERANCE = 10 * TOLERANCES[torch.float32]
"""Several layers magnify a kernel's rounding."""
_TOKENS, _VOCAB_SIZE, _MAX_PARAMETERS = 64, 512, 10**9
_PACKED_TOKENS = 16
"""They fit in a miniature's window, so that Primus's kernel is the one that is checked."""
_LOGIT_SPREAD = 4
"""That of a trained model. A new one's logits are too small for a cap to show."""


@dataclass(frozen=True)
class SelfCheck:
    passed: bool
    error: float | None = None
    """The larger of the loss's and the whole gradient's, as a share of the model's own."""
    problem: str | None = None


def isolation_problem(config: RunConfig, device: torch.device) -> str | None:
    """Of the model as it comes, which a run falls back to."""
    return check_model(config, device, as_it_comes=True).problem


def check_model(config: RunConfig, device: torch.device, *, as_it_comes: bool = False) -> SelfCheck:
    """In float32 and uncompiled. FP8, the compiler and BF16 kernels have trials of their own.

    Where documents are isolated, Primus's path takes the model's samples in pairs, end to end.
    """
    plain = {
        "precision.scaling": None,
        "train.compile": False,
        "train.loss": config.train.loss.replace("compiled", "plain"),
        "train.lighter_layers": min(config.train.lighter_layers, 1),
        "kernels.attention": "flex" if config.kernels.attention == "flex" else "sdpa",
        "kernels.grouped_mm": "loop",
    }
    problem, packs = None, config.isolates_documents
    with seeded_for("self-check", 0, device):
        for model in _miniatures(config):
            small = updated(config, plain | {"model": model})
            length = min(_PACKED_TOKENS if packs else _TOKENS, config.train.seq_len)
            tokens, labels = torch.randint(model.vocab_size, (2, 2, length), device=device)
            try:
                own = CausalLM(_reference(small, device), small, as_it_comes=True)
                expected = _loss_and_gradient(own, tokens, labels)
            except Exception as error:
                problem = f"transformers could not run a miniature of it ({first_line(error)})"
                continue
            try:
                ours = _ours(small, own.model, device, as_it_comes)
                found = _loss_and_gradient(ours, *(_packed(ours, tokens, labels) if packs else (tokens, labels)))
            except Exception as error:
                return SelfCheck(False, problem=f"Primus's path raised {first_line(error)}")
            off = torch.tensor(list(map(relative_error, found, expected))).nan_to_num(1, 1).max().item()
            if off <= TOLERANCE:
                return SelfCheck(True, off)
            return SelfCheck(False, off, f"on a miniature, Primus's loss or gradient is off by {off:.2%}")
    return SelfCheck(False, problem=problem)


def _miniatures(config: RunConfig) -> list[Model]:
    """The second is for an architecture whose widths depend on each other in ways that Primus does not know."""
    vocab_size = min(_VOCAB_SIZE, config.model.vocab_size)
    if config.model.family != HUGGING_FACE:
        return [updated(family_of(config).miniature(config, config.parallelism)["model"], {"vocab_size": vocab_size})]
    short = shortened(config.model, vocab_size)
    return [narrowed(short), *([short] if parameters(short) <= _MAX_PARAMETERS else [])]


@torch.no_grad()
def _reference(config: RunConfig, device: torch.device) -> nn.Module:
    """Built as a user of the library would, with weights under which every branch matters."""
    model = build_model(config, attention="eager", experts="eager").to(device)
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight), alpha=weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1)
    if head := model.get_output_embeddings():
        head.weight.mul_(_LOGIT_SPREAD)
    return model


def _ours(config: RunConfig, reference: nn.Module, device: torch.device, as_it_comes: bool) -> CausalLM:
    """Any adapters are on, since they can change which kernels run. They start at zero, and so change no result."""
    model = empty_model(config, as_it_comes=as_it_comes)
    allocate(model, device)
    model.load_state_dict(reference.state_dict())
    add_adapters(model, config, targeted_layers(model, config))
    for name, weight in model.named_parameters():
        if not is_adapter(name):  # peft has frozen them, and it is their gradients that are compared
            weight.requires_grad_(reference.get_parameter(plain_name(name)).requires_grad)
    prepare_blocks(model, config)
    return CausalLM(model, config, as_it_comes=as_it_comes, alone=True)


def _packed(model: CausalLM, tokens: Tensor, labels: Tensor) -> tuple[Any, ...]:
    positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(1, len(tokens))
    return tokens.view(1, -1), labels.view(1, -1), packing_options(model.model, positions, tokens.shape[1])


def _loss_and_gradient(model: CausalLM, tokens: Tensor, labels: Tensor, *packing: Any) -> list[Tensor]:
    """The load-balancing loss too, since its weight is too small for it to show in the sum."""
    summed, _, aux_loss = model(tokens, labels, *packing)
    losses = [summed / labels.numel(), *([] if aux_loss is None else [aux_loss])]
    torch.stack(losses).sum().backward()
    weights = sorted((plain_name(name), weight) for name, weight in model.named_parameters() if not is_adapter(name))
    gradient = torch.cat(
        [(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for _, each in weights]
    )
    return [*(each.detach() for each in losses), gradient]
