"""A model's forward pass with its cross-entropy, fused or from its logits."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from primus.backends.transformers.context import Context
from primus.backends.transformers.description import has_attention, model_settings
from primus.backends.transformers.documents import (
    Documents,
    changes_table_after,
    kept_apart,
    rotary_tables_by_length,
    varying_embeddings,
)
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.kernels.fp8_output import output_types
from primus.kernels.fused_loss import label_log_probabilities, linear_cross_entropy
from primus.plugins import source_of
from primus.training.generation import positions_of
from primus.training.lora.token_rows import changes_of
from primus.training.patching import replaced

_SCALES = {"logit_scale": 1, "lm_head_multiplier": 1, "logits_scaling": -1}
"""The fields by whose power a model multiplies its logits. A run's self-check finds a model that does more."""
_SOFTCAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


class Outputs(NamedTuple):
    cross_entropy: Tensor
    """The sum over the labels, or each label's value if `by_label` was set."""
    logits: Tensor | None
    """Under context parallelism they are only those of this rank's tokens."""


class CausalLM(nn.Module):
    """A model with its loss, which is computed within the forward pass while FSDP has the output layer gathered."""

    def __init__(
        self,
        model: Any,
        config: RunConfig,
        *,
        unmodified: bool = False,
        in_one_row: bool = False,
        context: Context | None = None,
    ) -> None:
        """Wraps the model. `unmodified` takes the loss from its logits, and `in_one_row` lays samples end to end.

        With a `context` that is attached to the model, this rank computes a slice of each sample.
        """
        super().__init__()
        self.context = context
        self.model, self._train, self._unmodified = model, config.train, unmodified
        self._fields, self._rotary = model.config.get_text_config(), varying_embeddings(model)
        self._has_sparse_labels, self._in_one_row = source_of(config).packs, in_one_row
        self._uses_a_cache = has_attention(model_settings(config))  # Mamba would misread a mask of its cached tokens
        self._fp8 = output_types(config)
        if self._fp8 and unmodified:
            raise RunFailure(
                f"precision.output=true needs the fused loss, which does not give {config.model.name}'s own. "
                "Leave it out."
            )
        if getattr(self._fields, "output_router_logits", False):  # it would compute an auxiliary loss that is not used
            self._fields.output_router_logits = False

    def forward(self, tokens: Tensor, labels: Tensor, documents: Documents, by_label: bool = False) -> Outputs:
        """Returns the cross-entropy, summed or `by_label`, and the logits unless the loss is fused."""
        context = self.context
        own, labels = (context.own_inputs(tokens), context.own_targets(labels)) if context else (tokens, labels)
        inputs, logits = {"input_ids": own}, None
        if self._in_one_row and documents.offsets is not None:
            inputs = {"input_ids": own.view(1, -1), "cu_seq_lens_q": documents.offsets}
            inputs["cu_seq_lens_k"], documents = documents.offsets, documents.in_one_row()
        with (
            kept_apart(self.model, self._rotary, documents) as options,
            context.on_a_slice(self.model, self._rotary, tokens, options) if context else contextlib.nullcontext(),
        ):
            run = functools.partial(self.model, use_cache=False, return_dict=True, **inputs, **options)
            if self._train.loss == "fused" and not self._unmodified:
                loss = self._with_fused_loss(run, labels, by_label)
            else:
                logits = run().logits.reshape(*labels.shape, -1)
                loss = (_of_each_label if by_label else _loss_kernel(self._train.loss == "compiled"))(logits, labels)
        return Outputs(context.whole_loss(loss) if context else loss, logits)

    def next_logits(self, tokens: Tensor, is_token: Tensor, state: dict[str, Any]) -> Tensor:
        """Returns the logits of each sample's next token. `state` carries the key-value cache between calls."""
        lengths = is_token.sum(1, keepdim=True).cpu().numpy()
        if not changes_table_after(self._rotary).isdisjoint(lengths.flatten() - 1):
            state.clear()
        with rotary_tables_by_length(self._rotary, lengths):
            if self._uses_a_cache and (logits := self._with_a_cache(tokens, is_token, state)) is not None:
                return logits
            self._uses_a_cache = False
            return self._without_a_cache(tokens, is_token)

    def _with_a_cache(self, tokens: Tensor, is_token: Tensor, state: dict[str, Any]) -> Tensor | None:
        """Reads the tokens that are not in the cache yet. Returns None if the model turns out to keep no cache."""
        new, takes = slice(state.get("length", 0), None), inspect.signature(self.model.forward).parameters
        cache_name = "cache" if "cache" in takes else "past_key_values"  # the library has renamed it
        optional = {"position_ids": positions_of(is_token)[:, new], "logits_to_keep": 1}
        optional |= {cache_name: state.get("cache"), "use_cache": cache_name in takes}
        options = {name: value for name, value in optional.items() if name in takes}
        outputs = self.model(input_ids=tokens[:, new], attention_mask=is_token.long(), return_dict=True, **options)
        if (cache := outputs.get(cache_name)) is None:
            return None
        state.update(cache=cache, length=tokens.shape[1])
        return outputs.logits[:, -1]

    def _without_a_cache(self, tokens: Tensor, is_token: Tensor) -> Tensor:
        """Reads all the tokens again. The padding is moved after them, since RWKV and others ignore a mask."""
        tokens = tokens.gather(1, is_token.int().argsort(dim=1, descending=True, stable=True))
        logits = self.model(input_ids=tokens, use_cache=False, return_dict=True).logits
        return logits[torch.arange(len(tokens), device=tokens.device), is_token.sum(1) - 1]

    def _with_fused_loss(self, run: Callable[[], Any], labels: Tensor, by_label: bool) -> Tensor:
        """Runs the model, and computes the loss from the output layer's input without making the logits.

        The output layer is replaced by a function that keeps its input, and returns a single column in place of logits.
        """
        head, inputs = self.model.get_output_embeddings(), list[Tensor]()

        def take_input(hidden: Tensor) -> Tensor:
            inputs.append(hidden)
            return hidden[..., :1].detach().clone()

        with replaced(head, forward=take_input):
            run()
        hidden, bias = inputs.pop().reshape(*labels.shape, -1), head.bias
        for name, power in _SCALES.items():
            if (scale := getattr(self._fields, name, None) or 1) != 1:
                hidden, bias = hidden * scale**power, None if bias is None else bias * scale**power
        softcap = next(filter(None, (getattr(self._fields, name, None) for name in _SOFTCAPS)), None)
        operands = hidden.to(head.weight.dtype), head.weight, labels
        if by_label:
            return -label_log_probabilities(*operands, bias=bias, softcap=softcap, changes=changes_of(head))
        options: dict[str, Any] = {"compiled": self._train.compile, "sparse": self._has_sparse_labels, "fp8": self._fp8}
        return linear_cross_entropy(*operands, bias=bias, softcap=softcap, changes=changes_of(head), **options)


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="sum")


def _of_each_label(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.float().transpose(1, 2), labels, reduction="none")


@functools.cache
def _loss_kernel(compiled: bool) -> Callable[[Tensor, Tensor], Tensor]:
    return torch.compile(summed_cross_entropy) if compiled else summed_cross_entropy
