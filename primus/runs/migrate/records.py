"""Upgrades the files of a run's or a sweep's folder."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from primus.config.keys import Tree, key_types
from primus.config.schema import Config
from primus.errors import Refusal
from primus.io.files import Record
from primus.runs.migrate.keys import (
    upgrade_changes,
    upgrade_command_line,
    upgrade_keys,
    upgrade_overrides,
    upgrade_settings,
)

FORMAT_VERSION = 3
"""The version that this release writes. The first two releases both wrote the number 1."""
CONFIG_HEADER = f"# format_version: {FORMAT_VERSION}\n"
"""The first line of a stored `config.yaml`. It is a comment, so that the file still serves as an experiment."""
_DEFAULTS_BEFORE_3 = {"data.reader_version": 1, "train.fuse_projections": False, "train.defer_reduction": "none"}
"""How runs trained before these keys existed."""


def require_known_version(version: object, place: Path) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise Refusal(f"{place} has format version {version}, from a newer Primus. Upgrade to open it.")


def config_version(content: bytes) -> int:
    """Returns the format version in the header of a `config.yaml`. Versions 1 and 2 had none, and count as 1."""
    header = re.match(rb"# format_version: (\d{1,9})\n", content)
    return int(header[1]) if header else 1


def upgrade_config(stored: Tree, version: int, events: Iterable[Record]) -> Tree:
    """Returns a stored config with current keys. A key that it predates gets the value that its run trained with.

    `events` are the run's, and are read only if the config lacks something that they tell.
    """
    if version < 3:
        stored = _DEFAULTS_BEFORE_3 | stored
        if stored.get("model.moe.n_experts") and "model.moe.aux_scope" not in stored:
            stored |= _balancing_before_3(stored)
        if stored.get("checkpoint.init_from") and not stored.get("checkpoint.init_step"):
            stored["checkpoint.init_step"] = _announced_starting_step(events)
    if "data.group_by_length" not in stored and stored.get("model.family") == "hugging_face":
        stored = stored | _sizes_as_built(json.loads(stored.get("model.hf.config") or "{}"))
    if "precision.bits" not in stored and "hw.precisions" in stored:
        stored = stored | {"hw.precisions": _with_later_precisions(stored)}
    stored = {"data.group_by_length": False} | stored  # before that key, unpacked conversations were only shuffled
    if stored.get("lora.rank") and stored.get("model.moe.n_experts") and "lora.routed_experts" not in stored:
        stored = stored | _lora_without_experts(stored)
    if stored.get("parallelism.cp", 1) > 1 and stored.get("backend.name") == "torchtitan":
        stored = {"kernels.context": "ring"} | stored  # there was no other way before this key
    if stored.get("model.family") == "qwen3" and "kernels.context" not in stored:
        stored = stored | {"model.rope_scaling": 1.0}  # a Qwen3 had no YaRN, and backend=transformers ignored the key
    stored = {"tune": False} | stored  # the first release had no such key
    if stored["tune"] and not any(key.startswith("plan.untuned.") for key in stored):
        stored |= _open_to_tuning(stored)
    return upgrade_settings(stored)


def _lora_without_experts(stored: Tree) -> Tree:
    """Returns the keys of a LoRA from before routed experts could be adapted, or held in FP8."""
    unquantised = {"precision.experts": False} if stored.get("precision.scaling") else {}
    return unquantised | {"lora.routed_experts": stored.get("lora.targets") == "attention"}


def _sizes_as_built(settings: Tree) -> Tree:
    """Returns the sizes that earlier releases recorded wrongly, and that had no effect on the model that they built."""
    text = settings.get("text_config") or {}
    if text.get("model_type") in ("qwen3_5_text", "qwen3_5_moe_text") and "tie_word_embeddings" not in text:
        return {"model.tie_embeddings": bool(settings.get("tie_word_embeddings"))}
    layers = settings.get("layers_block_type") or settings.get("hybrid_override_pattern")
    return {"model.n_layers": len(layers)} if settings.get("model_type") == "nemotron_h" and layers else {}


def _with_later_precisions(stored: Tree) -> list[str]:
    """Returns the precisions that a run's GPU supports, with those that had no name when the run began."""
    later = {"fp8": ["fp8_delayed"], "mxfp8": [] if stored.get("hw.vendor") == "nvidia" else ["mxfp4"]}
    return list(dict.fromkeys(each for name in stored["hw.precisions"] for each in (name, *later.get(name, ()))))


def _open_to_tuning(stored: Tree) -> Tree:
    """Returns `plan.untuned` for a run that was tuned before that key existed. Only the tuned values are known."""
    names = ["local_batch_size", "grad_accum", "keep_gathered", "defer_reduction"]
    names += ["activation_checkpoint", "lighter_layers"] if stored.get("plan.auto_checkpoint") else []
    return {f"plan.untuned.{name}": value for name in names if (value := stored.get(f"train.{name}")) is not None}


def _announced_starting_step(events: Iterable[Record]) -> int | None:
    """Returns the step of another run that this run started from. Version 2 has it only in a message."""
    messages = (str(event.get("message")) for event in events)
    found = [re.fullmatch(r"Starting from the weights of .* at step (\d+)\.", message) for message in messages]
    return next((int(each[1]) for each in reversed(found) if each), None)


def _balancing_before_3(stored: Tree) -> Tree:
    """Returns how experts were balanced: only `backend=transformers` had an auxiliary loss, and it moved no bias."""
    balancing: Tree = {"model.moe.aux_scope": "model", "model.moe.aux_loss": 0.0}
    if stored.get("backend.name") != "transformers":
        return balancing
    settings, family = json.loads(stored.get("model.hf.config") or "{}"), stored.get("model.family")
    is_stated = family == "qwen3" or settings.get("model_type") == "gpt_oss"
    weight = settings.get("router_aux_loss_coef") if is_stated else 0.0 if family == "deepseek_v3" else None
    return balancing | {"model.moe.bias_rate": 0.0, "model.moe.aux_loss": weight}


def upgrade_result(stored: Record, read_config: Callable[[], Config | None]) -> Record:
    """Returns the content of a `result.json` as this release would have written it."""
    result = stored | {
        "format_version": FORMAT_VERSION,
        "given": upgrade_keys(stored.get("given", ())),
        "changes": upgrade_changes(stored.get("changes", ())),
    }
    if stored["format_version"] < 3 and stored.get("plan"):
        result["plan"] = _upgrade_plan(stored["plan"])
    if stored["format_version"] < 3 and stored.get("kernels") and _has_torchao_layers(read_config()):
        result["kernels"] = {"fp8_linear": {"chosen": "torchao", "trials": {}}} | stored["kernels"]
    return result


def _upgrade_plan(stored: Record) -> Record:
    """Replaces `published`, which named a published run only if its settings were the same, by `nearest_published`."""
    plan = {name: value for name, value in stored.items() if name != "published"}
    same: Record = {"differences": {}, "unstated": [], "note": None, "is_inferred": False}
    published = {name: value for name, value in (stored.get("published") or {}).items() if name != "loss"}
    return {"nearest_published": published | same if published else None} | plan


def _has_torchao_layers(config: Config | None) -> bool:
    """Returns whether a run had FP8 layers. Version 1 recorded no kernel for them, since it had only torchao's."""
    if not config:
        return False
    return config.backend.name == "torchtitan" and config.precision.scaling in ("tensorwise", "rowwise")


def upgrade_evaluations(lines: Sequence[Record], current_set: str) -> list[Record]:
    """Returns evaluated lines of `metrics.jsonl` that each name their held-out set.

    Versions 1 and 2 named none. Their set is taken to be the next that the run named, or else `current_set`.
    """
    first_named = next((line["eval_set"] for line in lines if "eval_set" in line), current_set)
    return [{"eval_set": first_named} | line for line in lines]


def upgrade_search(stored: Record) -> Record:
    """Returns the content of a `search.json` with current keys. `upgrade_held_files` upgrades its config files."""

    def upgrade_draw(draw: Record) -> Record:
        return draw | {"overrides": upgrade_overrides(draw["overrides"]), "params": upgrade_settings(draw["params"])}

    command, best = stored["command"], stored.get("best")
    return stored | {
        "command": command | {"arguments": upgrade_overrides(command["arguments"])},
        "space": upgrade_overrides(stored["space"]),
        "trials": list(map(upgrade_draw, stored["trials"])),
        "refused": list(map(upgrade_draw, stored["refused"])),
        "best": best and best | {"command": upgrade_command_line(best["command"])},
    }


def upgrade_measured_settings(stored: dict[str, str], current: dict[str, str]) -> dict[str, str]:
    """Returns a cached measurement's settings with current keys. A key that it predates counts as unchanged."""
    newer = {key: value for key, value in current.items() if key in key_types()}
    return newer | upgrade_settings(stored)
