"""Upgrades the files of a run's or a sweep's folder."""

import json
import re
from pathlib import Path

from primus.config.keys import Tree, key_types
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


def require_known_version(version: object, place: Path) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise Refusal(f"{place} has format version {version}, from a newer Primus. Upgrade to open it.")


def config_version(content: bytes) -> int:
    """Returns the format version in the header of a `config.yaml`. Versions 1 and 2 had none, and count as 1."""
    header = re.match(rb"# format_version: (\d{1,9})\n", content)
    return int(header[1]) if header else 1


def upgrade_config(stored: Tree, version: int) -> Tree:
    """Returns a stored config with current keys. A key that it predates gets the value that its run trained with."""
    if version < 3:
        stored = {"data.reader_version": 1} | stored
        if stored.get("model.moe.n_experts") and "model.moe.aux_scope" not in stored:
            stored |= _balancing_before_3(stored)
    return upgrade_settings(stored)


def _balancing_before_3(stored: Tree) -> Tree:
    """Returns how experts were balanced: only `backend=transformers` had an auxiliary loss, and it moved no bias."""
    balancing: Tree = {"model.moe.aux_scope": "model", "model.moe.aux_loss": 0.0}
    if stored.get("backend.name") != "transformers":
        return balancing
    settings, family = json.loads(stored.get("model.hf.config") or "{}"), stored.get("model.family")
    is_stated = family == "qwen3" or settings.get("model_type") == "gpt_oss"
    weight = settings.get("router_aux_loss_coef") if is_stated else 0.0 if family == "deepseek_v3" else None
    return balancing | {"model.moe.bias_rate": 0.0, "model.moe.aux_loss": weight}


def upgrade_result(stored: Record) -> Record:
    """Returns the content of a `result.json` as this release would have written it."""
    return stored | {
        "format_version": FORMAT_VERSION,
        "given": upgrade_keys(stored.get("given", ())),
        "changes": upgrade_changes(stored.get("changes", ())),
    }


def upgrade_search(stored: Record) -> Record:
    """Returns the content of a `search.json` with current keys. `UpgradedFiles` upgrades its config files."""

    def upgrade_draw(draw: Record) -> Record:
        return draw | {"overrides": upgrade_overrides(draw["overrides"]), "params": upgrade_settings(draw["params"])}

    command, best = stored["command"], stored.get("best")
    return stored | {
        "format_version": FORMAT_VERSION,
        "command": command | {"arguments": upgrade_overrides(command["arguments"])},
        "space": upgrade_overrides(stored["space"]),
        "trials": list(map(upgrade_draw, stored["trials"])),
        "refused": list(map(upgrade_draw, stored["refused"])),
        "best": best and best | {"command": upgrade_command_line(best["command"])},
    }


def upgrade_position(stored: Record) -> Record:
    """Returns the content of a checkpoint's `position.json` with current keys."""
    identity = stored.get("identity")
    if not (isinstance(identity, dict) and "settings" in identity):  # a plug-in's loader may store anything
        return stored
    kind = identity["settings"].get("data.kind")
    if kind == "hub":
        stored = {re.sub(r"^lane(?=s$|_\d+$)", "stream_shard", name): value for name, value in stored.items()}
    elif kind in ("chat", "preference"):
        stored = {"seen": {}} | stored
    return stored | {"identity": identity | {"settings": upgrade_settings(identity["settings"])}}


def upgrade_measured_settings(stored: dict[str, str], current: dict[str, str]) -> dict[str, str]:
    """Returns a cached measurement's settings with current keys. A key that it predates counts as unchanged."""
    newer = {key: value for key, value in current.items() if key in key_types()}
    return newer | upgrade_settings(stored)
