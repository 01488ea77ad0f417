"""`changes.jsonl`: the settings that resumes changed, each with the first step that it applied to."""

import itertools
from collections.abc import Sequence

from primus.config.convert import spell, to_flat
from primus.config.schema import Config
from primus.config.secrets import without_secrets
from primus.runs.files import Record, append_line, cut_after, read_lines
from primus.runs.folder import RunFolder

_NO_EFFECT_ON_FIGURES = (
    *("run.", "wandb.", "launcher.", "plan.", "profile.", "checkpoint.", "generate.", "format", "recipe"),
    *("data.cache_dir", "train.timeout_seconds", "train.keep_gathered"),
)


def read_changes(folder: RunFolder) -> list[Record]:
    return read_lines(folder.changes_file)


def record_changes(folder: RunFolder, steps_done: int, before: Config, now: Config) -> list[Record]:
    """Returns the new ones. Those of steps that are about to be taken again are dropped."""
    if folder.changes_file.exists():
        cut_after(folder.changes_file, lambda change: change["step"] <= steps_done)
    old, new = (without_secrets(to_flat(each)) for each in (before, now))
    changes = [
        {"step": steps_done + 1, "key": key, "old": old.get(key), "new": new.get(key)}
        for key in new | old
        if old.get(key) != new.get(key) and not key.startswith(_NO_EFFECT_ON_FIGURES)
    ]
    for change in changes:
        append_line(folder.changes_file, change)
    return changes


def describe_changes(changes: Sequence[Record]) -> list[str]:
    """A line for each step. Another precision or GPU is one change, and not one for each of its keys."""
    lines = []
    for step, group in itertools.groupby(changes, lambda change: change["step"]):
        by_key = {change["key"].removesuffix(".name"): change for change in group}
        shown = {key: each for key, each in by_key.items() if "." not in key or key.partition(".")[0] not in by_key}
        listed = ", ".join(f"{key} {spell(each['old'])} -> {spell(each['new'])}" for key, each in shown.items())
        lines.append(f"from step {step}: {listed}")
    return lines


def values_over_time(changes: Sequence[Record], key: str, now: object) -> str:
    """`0.003 -> 0.001`, or the one value that a key or group has had."""
    own = [change for change in changes if change["key"].removesuffix(".name") == key]
    return " -> ".join(map(spell, [own[0]["old"], *(change["new"] for change in own)] if own else [now]))
