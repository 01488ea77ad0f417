"""Context parallelism for the models of `transformers`: a rank runs the model on its own slice of each sample."""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, AttentionMaskInterface

from primus.backends.transformers.blocks import blocks_of, has_eager_experts
from primus.backends.transformers.experts import routed_experts
from primus.backends.transformers.masks import ATTENTION, MASKED_ATTENTION
from primus.data.batches import IGNORED, Batch
from primus.kernels.ulysses import ULYSSES, Ulysses
from primus.training.patching import replaced

Split = Literal["heads", "some_gathered", "all_gathered", "loss_only"]
"""How far a model is split, from the fastest way to the slowest.

With `heads`, attention and the recurrent layers that Primus knows exchange tokens for heads. With `some_gathered`, any
other layer that may mix tokens gets whole samples. With `all_gathered` every such layer does, and so does the code
around the blocks, which makes their masks. With `loss_only`, each rank runs the whole model on whole samples, which is
right for any model.
"""
_BY_TOKEN = re.compile("mlp|feed_?forward|ffn|router|gate$|norm", re.IGNORECASE)
_FEWEST_OWN_TOKENS = 3
_GATHERER = "gathers_by"
"""The attribute under which a module that gathers or slices whole samples finds its `Context`."""


class Context:
    """Splits one model's passes over the ranks that share its samples. Callers give and get whole samples."""

    def __init__(self, ulysses: Ulysses, split: Split) -> None:
        self.ulysses, self.split = ulysses, split
        self.gathered: list[str] = []
        """The names of the classes whose layers get whole samples."""
        self._takes_whole_samples = split in ("all_gathered", "loss_only")
        self._attached: list[tuple[nn.Module, str]] = []
        self._samples_in_a_row = 1

    def attach(self, model: Any) -> None:
        """Gives the model's layers their exchanges. Call it before the blocks are checkpointed or compiled."""
        if self.split == "loss_only":
            return
        blocks, gathered = blocks_of(model), layers_to_gather(model, self.split)
        with_whole_samples = {module for layer in gathered for module in layer.modules()}
        self.gathered = sorted({type(each).__name__ for each in gathered})
        if self.split == "some_gathered" and not gathered:
            self.split = "heads"
        for module in (each for each in blocks.modules() if each not in with_whole_samples):
            self._give(module, ULYSSES, self.ulysses)
        for layer in gathered:
            self._give(layer, _GATHERER, self)
            layer.forward = partial(_on_whole_samples, layer, layer.forward)
        if self.split == "all_gathered":
            for module in (blocks[0], blocks[-1], head := model.get_output_embeddings()):
                self._give(module, _GATHERER, self)
            blocks[0].register_forward_pre_hook(_slice_input, with_kwargs=True)
            blocks[-1].register_forward_hook(_gather_output)
            head.register_forward_pre_hook(_slice_input, with_kwargs=True)

    @contextlib.contextmanager
    def detached(self) -> Iterator[None]:
        """Lets each rank run the model on samples of its own, within the block."""
        with contextlib.ExitStack() as undo:
            for module, name in self._attached:
                undo.enter_context(replaced(module, **{name: None}))
            yield

    def padded(self, batch: Batch) -> Batch:
        """Returns a batch of the self-check with the padding that makes it divide among the ranks, as a run's does."""
        (samples, tokens), ranks = batch.inputs.shape, self.ulysses.size
        missing = max(-tokens % ranks, _FEWEST_OWN_TOKENS * ranks - tokens)

        def extended(array: Any, values: Any) -> Any:
            return np.concatenate([array, np.broadcast_to(values, (samples, missing))], 1)

        positions = None if batch.positions is None else extended(batch.positions, np.arange(missing))
        inputs, labels = extended(batch.inputs, 0), extended(batch.labels, IGNORED)
        return dataclasses.replace(batch, inputs=inputs, labels=labels, positions=positions)

    def own_inputs(self, whole: Tensor) -> Tensor:
        return whole if self._takes_whole_samples else self.ulysses.split(whole).contiguous()

    def own_targets(self, whole: Tensor, ignored: int = IGNORED) -> Tensor:
        """Returns a value for each token that passes this rank's experts and loss. Another rank's is `ignored`."""
        if self.split != "loss_only":
            return self.ulysses.split(whole).contiguous()
        owners = torch.arange(whole.shape[1], device=whole.device) * self.ulysses.size // whole.shape[1]
        return whole.masked_fill(owners != self.ulysses.rank, ignored)

    def whole_loss(self, mine: Tensor) -> Tensor:
        """Returns the cross-entropy of whole samples, from this rank's sum or from its value for each label."""
        if mine.ndim and self.split != "loss_only":
            return self.ulysses.join(mine, mine.shape[1] * self.ulysses.size)
        return self.ulysses.total(mine)

    @contextlib.contextmanager
    def on_a_slice(self, model: Any, rotary: Sequence[Any], tokens: Tensor, options: dict[str, Any]) -> Iterator[None]:
        """Encloses a forward pass within `kept_apart`, and puts the slice's positions among that pass's `options`.

        Masks are made for whole samples, since attention has those. So is a rotary table that depends on the length.
        """
        if self._takes_whole_samples:
            self._samples_in_a_row = len(tokens) // len(options.get("position_ids", tokens))
            yield
            return
        length, name = tokens.shape[1], model.config.get_text_config()._attn_implementation
        positions = options.get("position_ids", torch.arange(length, device=tokens.device).expand_as(tokens))
        if "position_ids" in (*options, *inspect.signature(model.forward).parameters):
            options["position_ids"] = self.own_inputs(positions)
        with contextlib.ExitStack() as undo:
            if name in ALL_MASK_ATTENTION_FUNCTIONS:
                undo.callback(AttentionMaskInterface.register, name, stock := ALL_MASK_ATTENTION_FUNCTIONS[name])
                AttentionMaskInterface.register(name, partial(_mask_of_length, stock, length))
            for module in rotary:
                undo.enter_context(replaced(module, forward=partial(self._own_tables, module.forward, positions)))
            yield

    def sliced(self, whole: Tensor) -> Tensor:
        return self._by_sample(self.ulysses.split, whole).contiguous()

    def joined(self, mine: Tensor) -> Tensor:
        return self._by_sample(self.ulysses.gather, mine)

    def _by_sample(self, move: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        """Moves each sample's tokens, also where the samples are laid end to end in one row."""
        samples = tokens.unflatten(1, (self._samples_in_a_row, -1)).flatten(0, 1)
        return move(samples).unflatten(0, (len(tokens), -1)).flatten(1, 2)

    def _give(self, module: nn.Module, name: str, value: object) -> None:
        setattr(module, name, value)
        self._attached.append((module, name))

    def _own_tables(
        self, stock: Callable[..., Any], positions: Tensor, x: Tensor, position_ids: Tensor, *args: Any, **options: Any
    ) -> Any:
        tables = stock(x, positions.expand(*position_ids.shape[:-1], -1), *args, **options)
        return tree_map_only(Tensor, lambda each: self.ulysses.split(each).clone(), tables)


def possible_mixers(model: nn.Module) -> list[Any]:
    """Returns the blocks' parts that may mix tokens: all but their linear layers, norms and feed-forward networks."""

    def works_by_token(name: str, part: nn.Module) -> bool:
        is_named_so = _BY_TOKEN.search(name) or _BY_TOKEN.search(type(part).__name__)
        is_plain = isinstance(part, nn.Linear) or not list(part.parameters())
        return bool(is_named_so or is_plain or routed_experts(part) or has_eager_experts(part))

    parts = (each for block in blocks_of(model) for each in block.named_children())
    return list(dict.fromkeys(part for name, part in parts if not works_by_token(name, part)))


def layers_to_gather(model: Any, split: Split) -> list[Any]:
    has_our_attention = model.config.get_text_config()._attn_implementation in (ATTENTION, MASKED_ATTENTION)

    def exchanges(module: nn.Module) -> bool:
        return getattr(module, "mixes_by_heads", False) or (has_our_attention and hasattr(module, "is_causal"))

    if split == "some_gathered":
        return [part for part in possible_mixers(model) if not any(map(exchanges, part.modules()))]
    return possible_mixers(model) if split == "all_gathered" else []


def _mask_of_length(stock: Callable[..., Any], length: int, **options: Any) -> Any:
    return stock(**options | {"q_length": length, "kv_length": length})


def _on_whole_samples(layer: nn.Module, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Gathers each argument that has a row for every token, runs the layer, and keeps this rank's part of its output.

    Any further output stays whole, since only the next such layer reads it.
    """
    if (context := getattr(layer, _GATHERER)) is None:
        return forward(*args, **options)
    tokens = next(each for each in (*args, *options.values()) if isinstance(each, Tensor)).shape[1]

    def whole(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(whole, value))
        is_by_token = isinstance(value, Tensor) and value.ndim > 1 and value.shape[1] == tokens
        return context.joined(value) if is_by_token else value

    return _with_first(context.sliced, forward(*whole(args), **{name: whole(each) for name, each in options.items()}))


def _slice_input(module: nn.Module, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if (context := getattr(module, _GATHERER)) is None:
        return args, options
    if args:
        return _with_first(context.sliced, args), options
    return args, options | {"hidden_states": context.sliced(options["hidden_states"])}


def _gather_output(module: nn.Module, _: Any, output: Any) -> Any:
    return output if (context := getattr(module, _GATHERER)) is None else _with_first(context.joined, output)


def _with_first(change: Callable[[Tensor], Tensor], values: Any) -> Any:
    """Changes a tensor, or the one that a tuple of values begins with."""
    return (_with_first(change, values[0]), *values[1:]) if isinstance(values, tuple) else change(values)
