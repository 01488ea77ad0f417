"""The `cache` verb."""

import argparse
import shlex
from collections.abc import Sequence

from primus.config.places import short_path, user_cache
from primus.errors import Refusal, counted
from primus.jobs.caches import Entry, entries, prune, users_of
from primus.reports.comparison import readable_bytes
from primus.runs.folder import OUTPUTS
from primus.runs.registry import known_runs
from primus.terminal import DONE, PROGRAM, Output


def cache(flags: argparse.Namespace) -> int:
    output, places = Output(as_json=flags.json), [each.expanduser().absolute() for each in flags.dirs]
    cache_dir = flags.cache_dir and flags.cache_dir.expanduser().absolute()
    if missing := next((each for each in (*places, cache_dir) if each and not each.is_dir()), None):
        raise Refusal(f"{missing} is not a folder. Nothing was removed.")
    users = users_of(known_runs([OUTPUTS.absolute(), *places]))
    found = entries(users, cache_dir, takes_prepared=flags.prepared)
    removed = [each for each in found if flags.prune and each.unused and prune(each)]

    total, unused = (sum(getattr(each, size) for each in found) for size in ("bytes", "unused_bytes"))
    output.say(f"{cache_dir or user_cache()}: {readable_bytes(total)}; {counted(len(users), 'run')} found", "bold")
    if found:
        rows = _rows(found)
        output.table([["cache", "size", "unused", "runs", "source"], *rows], [""] * len(rows), range(1, 4))
    if flags.prune:
        output.say(f"Removed {readable_bytes(sum(each.unused_bytes for each in removed))}.", "bold")
    elif unused:
        flag = ["--cache-dir", short_path(cache_dir)] if cache_dir else []
        command = shlex.join(["cache", *map(short_path, places), *flag, *["--prepared"] * flags.prepared, "--prune"])
        output.say(f"`{PROGRAM} {command}` removes the unused {readable_bytes(unused)}.")
        output.say(
            "Add the folders of any runs that were moved, or started by an earlier release, to keep their data.", "dim"
        )
    if awaited := sum(each.bytes for each in found if each.is_awaited):
        output.say(
            f"{readable_bytes(awaited)} of prepared tokens have not been read by a run yet, and are kept. "
            "With --prepared they count as unused."
        )
    for other in sorted({each.config.data.cache_dir or "" for each in users} - {"", str(cache_dir)}):
        output.say(f"Some runs use another cache folder. To see it, add --cache-dir {shlex.quote(other)}", "dim")
    output.document([_record(each, is_removed=each in removed) for each in found])
    return DONE


def _rows(found: Sequence[Entry]) -> list[list[str]]:
    """Returns the table's rows. All the cached parts of one source share a row."""
    groups: dict[tuple[str, str], list[Entry]] = {}
    for each in sorted(found, key=lambda each: -each.bytes):
        groups.setdefault((each.kind, each.what), []).append(each)
    return [
        [
            kind,
            readable_bytes(sum(each.bytes for each in group)),
            readable_bytes(unused) if (unused := sum(each.unused_bytes for each in group)) else "",
            str(len({run for each in group for run in each.used_by}) or ""),
            what,
        ]
        for (kind, what), group in groups.items()
    ]


def _record(entry: Entry, *, is_removed: bool) -> dict[str, object]:
    sizes = {"bytes": entry.bytes, "unused_bytes": entry.unused_bytes, "pruned": is_removed}
    sizes |= {"awaits_a_run": entry.is_awaited}
    return {
        "kind": entry.kind,
        "of": entry.what,
        "path": str(entry.path),
        **sizes,
        "runs": list(map(str, entry.used_by)),
    }
