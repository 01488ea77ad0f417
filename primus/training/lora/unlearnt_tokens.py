"""Chooses the tokens whose rows a LoRA trains: the added tokens of its conversations that its base never learnt."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from primus.config.schema import RunConfig
from primus.data.chat import Chat
from primus.data.chat.pinning import pinned_template
from primus.data.tokenizer import engine_and_settings
from primus.plugins import source_of, task_of
from primus.runs.checkpoints import checkpoint_dir, find_damage
from primus.runs.folder import RunFolder
from primus.training.lora.files import open_pretrained
from primus.training.lora.token_rows import add_rows, saved_groups
from primus.training.saved_weights import SavedWeights, indexed_checkpoints
from primus.weights.adapter import has_token_rows
from primus.weights.base import base_of_run
from primus.weights.description import learnt_templates, starting_step
from primus.weights.source import pretrained_folder
from primus.weights.tensor_names import ANY_EMBEDDING, ANY_HEAD

_CROWDED, _EMPTY = 0.1, 0.25
"""An untrained row lies within `_CROWDED` of another row, or within `_EMPTY` of zero or the mean row.

Both distances are fractions of a usual row's length.
In SmolLM2-135M, `<|im_end|>` lies 0.02 from the nearest row. In its Instruct model it lies 0.20, and words over 0.39.
"""
_ROWS_AT_ONCE, _NAMED = 8192, 12


def add_token_rows(config: RunConfig, device: torch.device, embedding: Any, head: Any) -> list[str]:
    """Adds trainable rows for any unlearnt tokens, and returns notes for the user. All ranks call it together.

    The model must have its adapters, and no values yet.
    """
    if not config.lora.rank or task_of(config).mirrors:
        return []
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, _choose(config, device) if dist.get_rank() == 0 else None)
    add_rows(embedding, head, groups := by_rank[0], device)
    if not (groups and task_of(config).trains):
        return []
    tokenizer, tokens = engine_and_settings(config.data)[0], [each for group in groups for each in group]
    named = ", ".join(str(tokenizer.id_to_token(each)) for each in tokens[:_NAMED])
    more = f" and {len(tokens) - _NAMED:,} more" if tokens[_NAMED:] else ""
    return [f"The base never saw {named}{more} in training, so the LoRA also trains their embedding and output rows."]


def _choose(config: RunConfig, device: torch.device) -> list[list[int]]:
    """Returns the groups of tokens to train. A run that has a checkpoint keeps the groups it began with, even none."""
    if (groups := _saved_groups(config.run.dir)) is not None:
        return groups
    groups, source = _saved_groups(config.checkpoint.init_from) or [], source_of(config)
    if not (isinstance(source, Chat) and task_of(config).trains and config.checkpoint.init_from):
        return groups
    has_row = {each for group in groups for each in group}
    used = source.added_tokens(config)
    if not (used := {each: used[each] for each in used if each < config.model.vocab_size and each not in has_row}):
        return groups
    unlearnt = _new_to_the_base(config, used)
    for table in _tables(config):
        unlearnt |= untrained_rows(table, sorted(used), device)
    return [*groups, sorted(unlearnt)] if unlearnt else groups


def _saved_groups(run: str | None) -> list[list[int]] | None:
    """Returns the groups of tokens in a run's checkpoints, which all have the same, or None if none can be read."""
    for checkpoint in indexed_checkpoints(run):
        if not has_token_rows(checkpoint):
            return []
        if not find_damage(checkpoint):
            return saved_groups(SavedWeights(checkpoint, adapter=True))
    return None


def _new_to_the_base(config: RunConfig, used: dict[int, str]) -> set[int]:
    """Returns the tokens that the run's chat template writes and the base's template does not.

    BOS and EOS never count, since the base saw them around any text.
    """
    ours, theirs = pinned_template(config) or "", learnt_templates(config)
    settings = engine_and_settings(config.data)[1]
    marks = {settings.get("bos_token"), settings.get("eos_token")}
    return {token for token, text in used.items() if text in ours and text not in theirs and text not in marks}


def _tables(config: RunConfig) -> Iterator[Tensor]:
    """Yields the frozen embedding and output layer, from a model's files or from a run's checkpoint."""
    source, base = config.checkpoint.init_from or "", base_of_run(config.checkpoint.init_from)
    if base:
        folder, is_saved = base.folder(config), bool(base.step)
    elif is_saved := (run := RunFolder(Path(source))).holds_run():
        folder = checkpoint_dir(run, starting_step(config, run))
    else:
        folder = pretrained_folder(config)
    tensors: Any = SavedWeights(folder) if is_saved else open_pretrained(folder)
    for name in (name for name in tensors if ANY_EMBEDDING.fullmatch(name) or ANY_HEAD.fullmatch(name)):
        table = tensors[name] if is_saved else tensors[name].get_tensor(name)
        if table.ndim == 2 and len(table) >= config.model.vocab_size:
            yield table


def untrained_rows(table: Tensor, tokens: list[int], device: torch.device) -> set[int]:
    """Returns the tokens whose rows in the table look untrained.

    Tokens that never occur all get the same gradients, and so end up together; or they stay as they were added, near
    zero or near the mean.
    """

    def pieces() -> Iterator[Tensor]:
        return (each.to(device).float() for each in table.split(_ROWS_AT_ONCE))

    mean = torch.stack([each.sum(0) for each in pieces()]).sum(0) / len(table)
    numbers, rows = torch.tensor(tokens, device=device), table[tokens].to(device).float() - mean
    lengths, nearest = [], torch.full((len(tokens),), torch.inf, device=device)
    for number, piece in enumerate(pieces()):
        is_itself = numbers[:, None] == torch.arange(len(piece), device=device) + number * _ROWS_AT_ONCE
        nearest = nearest.minimum(torch.cdist(rows, piece - mean).masked_fill(is_itself, torch.inf).amin(1))
        lengths.append((piece - mean).norm(dim=1))
    usual, emptiness = torch.cat(lengths).median(), rows.norm(dim=1).minimum((rows + mean).norm(dim=1))
    return set(numbers[(nearest <= _CROWDED * usual) | (emptiness <= _EMPTY * usual)].tolist())
