"""A model's forward pass with its losses: the fused cross-entropy, and the experts' load balancing."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from primus.backends.decoding import positions_of
from primus.backends.patching import replaced
from primus.backends.transformers.description import AUX_WEIGHT
from primus.config.schema import RunConfig
from primus.kernels.fused_loss import label_log_probabilities, linear_cross_entropy
from primus.plugins import source_of

_SCALES = {"logit_scale": 1, "lm_head_multiplier": 1, "logits_scaling": -1}
"""The fields by whose power a model multiplies its logits. A run's self-check finds a model that does more."""
_SOFTCAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


class Outputs(NamedTuple):
    cross_entropy: Tensor
    """Summed over the labels, unless it was asked for by label."""
    logits: Tensor | None
    aux_loss: Tensor | None
    """A mean over the tokens, before its weight."""


class CausalLM(nn.Module):
    """The loss is computed within its forward pass, while FSDP has the output layer gathered."""

    def __init__(self, model: Any, config: RunConfig, *, as_it_comes: bool = False, alone: bool = False) -> None:
        """`as_it_comes` leaves both losses to the model's own outputs. `alone`, it sends nothing to other ranks."""
        super().__init__()
        self.model, self._train, self._as_it_comes = model, config.train, as_it_comes
        self._fields, self._top_k = model.config.get_text_config(), config.model.moe.top_k
        self._shares_counts, self._has_sparse_labels = config.world_size > 1 and not alone, source_of(config).packs
        has_aux_loss = config.model.n_moe_layers and hasattr(self._fields, "output_router_logits")
        self.aux_weight = getattr(self._fields, AUX_WEIGHT, getattr(self._fields, "aux_loss_coef", 0)) * bool(
            has_aux_loss
        )

    def forward(
        self, tokens: Tensor, labels: Tensor, packing: Mapping[str, Any] = {}, by_label: bool = False
    ) -> Outputs:
        """`by_label`, the cross-entropy is that of each label."""
        balances = bool(self.aux_weight) and torch.is_grad_enabled()
        options = {**packing, **({"output_router_logits": balances} if self.aux_weight else {})}
        model = self.model if packing else self._on_unpacked_samples
        run = functools.partial(model, input_ids=tokens, use_cache=False, return_dict=True, **options)
        if self._train.loss == "fused" and not self._as_it_comes:
            (outputs, summed), logits = self._with_fused_loss(run, labels, by_label), None
        else:
            logits = (outputs := run()).logits
            summed = (_of_each_label if by_label else _loss_kernel(self._train.loss == "compiled"))(logits, labels)
        if not balances:
            return Outputs(summed, logits, None)
        aux_loss = outputs.get("aux_loss")
        if torch.is_tensor(aux_loss) and not self._as_it_comes:
            aux_loss = self._load_balancing(outputs.router_logits, labels)
        return Outputs(summed, logits, aux_loss if torch.is_tensor(aux_loss) else None)

    def next_logits(self, tokens: Tensor, is_token: Tensor, state: dict[str, Any]) -> Tensor:
        """`state` carries the key-value cache. A model that returns none reads all the tokens each time."""
        new, takes = slice(state.get("length", 0), None), inspect.signature(self.model.forward).parameters
        optional = {"position_ids": positions_of(is_token)[:, new], "logits_to_keep": 1}
        optional |= {"past_key_values": state.get("cache"), "use_cache": "past_key_values" in takes}
        options = {name: value for name, value in optional.items() if name in takes}
        outputs = self.model(input_ids=tokens[:, new], attention_mask=is_token.long(), return_dict=True, **options)
        if (cache := outputs.get("past_key_values")) is not None:
            state.update(cache=cache, length=tokens.shape[1])
        return outputs.logits[:, -1]

    def _on_unpacked_samples(self, **inputs: Any) -> Any:
        """The library would look for documents in its own positions, and so wait for the device in every pass."""
        with replaced("transformers.masking_utils", find_packed_sequence_indices=lambda _: None):
            return self.model(**inputs)

    def _with_fused_loss(self, run: Callable[[], Any], labels: Tensor, by_label: bool) -> tuple[Any, Tensor]:
        """The output layer hands over its input, and gives the model a single column to go on with."""
        head, inputs = self.model.get_output_embeddings(), list[Tensor]()

        def take_input(hidden: Tensor) -> Tensor:
            inputs.append(hidden)
            return hidden[..., :1].detach().clone()

        with replaced(head, forward=take_input):
            outputs = run()
        (hidden,), bias = inputs, head.bias
        for name, power in _SCALES.items():
            if (scale := getattr(self._fields, name, None) or 1) != 1:
                hidden, bias = hidden * scale**power, None if bias is None else bias * scale**power
        softcap = next(filter(None, (getattr(self._fields, name, None) for name in _SOFTCAPS)), None)
        operands = hidden.to(head.weight.dtype), head.weight, labels
        if by_label:
            return outputs, -label_log_probabilities(*operands, bias=bias, softcap=softcap)
        options: dict[str, Any] = {"compiled": self._train.compile, "sparse": self._has_sparse_labels}
        return outputs, linear_cross_entropy(*operands, bias=bias, softcap=softcap, **options)

    def _load_balancing(self, router_logits: tuple[Tensor, ...], labels: Tensor) -> Tensor:
        """The Switch Transformer's loss over all layers, as transformers has it, with the load counted over all ranks.

        No gradient flows through the load, so the ranks' mean is the loss of one rank with all their tokens.
        What follows a sample's last label is padding, and does not count.
        """
        scores = torch.cat([each.flatten(0, -2) for each in router_logits]).float().softmax(-1)
        chosen = scores.detach().topk(self._top_k).indices
        counts = ((labels >= 0).flip(1).cumsum(1).flip(1) > 0).flatten().repeat(len(router_logits))[:, None]
        load = (torch.zeros_like(scores).scatter_(1, chosen, 1) * counts).sum(0)
        if self._shares_counts:
            dist.all_reduce(load)
        mean_scores = (scores * counts).sum(0) / counts.sum().clamp(min=1)
        return len(load) * self._top_k * (load / load.sum().clamp(min=1) * mean_scores).sum()


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="sum")


def _of_each_label(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.float().transpose(1, 2), labels, reduction="none")


@functools.cache
def _loss_kernel(compiled: bool) -> Callable[[Tensor, Tensor], Tensor]:
    return torch.compile(summed_cross_entropy) if compiled else summed_cross_entropy
