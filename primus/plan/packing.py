"""Decides whether conversations are packed or each gets a sample of its own, and refuses packing that cannot work."""

from typing import Any

from primus.config.schema import Config, RunConfig
from primus.errors import Refusal
from primus.plugins import backend_of, objective_of, source_of

_TAKE_ANY_LENGTH = ("next_token", "dpo")
"""The objectives that are known to take batches shorter than `train.seq_len`. A plug-in's may count on that length."""


def packing_defaults(config: Config) -> dict[str, Any]:
    """Returns the values of `data.pack` and `data.group_by_length` for a run that does not give them."""
    if not source_of(config).packs:
        return {}
    data, backend = config.data, backend_of(config)
    can_pack = data.isolate_documents is False or not backend.why_not_kept_apart(config)
    packs = can_pack if data.pack is None else data.pack
    groups = not packs and backend.takes_any_length and objective_of(config).name in _TAKE_ANY_LENGTH
    return {"data.pack": packs, "data.group_by_length": groups}


def check_packing(config: RunConfig, has_trained_packed: bool) -> list[str]:
    """Refuses packing that the model cannot take, and returns a note if the model is why chats are not packed.

    A run that `has_trained_packed` has passed the self-check on its ranks, and goes on as it began.
    """
    data, source, backend, name = config.data, source_of(config), backend_of(config), config.model.name
    why = backend.why_not_kept_apart(config)
    if why and config.isolates_documents and not has_trained_packed:
        if not source.packs:
            raise Refusal(f"{name} cannot keep packed documents apart: {why}. Leave out data.isolate_documents.")
        raise Refusal(
            f"{name} cannot keep packed conversations apart: {why}. Use data.pack=false, its default, which gives "
            "each conversation a sample of its own."
        )
    if not source.packs:
        return []
    if data.group_by_length and data.pack:
        raise Refusal("data.group_by_length=true is for unpacked conversations. Add data.pack=false, or leave it out.")
    if data.group_by_length and not backend.takes_any_length:
        raise Refusal(
            f"backend={backend.name} pads every batch to train.seq_len, so it has no data.group_by_length. "
            "Use backend=transformers, or leave it out."
        )
    if source.objective and not data.pack and config.train.seq_len % (unit := 2 * config.parallelism.cp):
        raise Refusal(
            f"Unpacked, each answer of a pair gets half of train.seq_len={config.train.seq_len}, so that must be a "
            f"multiple of {unit}. Use train.seq_len={config.train.seq_len // unit * unit or unit}."
        )
    if data.pack or not why:
        return []
    batched = ", batched by length" if data.group_by_length else ""
    return [f"{name} is not packed, since {why}. Each conversation gets a sample of its own{batched}."]
