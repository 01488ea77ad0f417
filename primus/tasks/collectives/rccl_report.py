"""Gives an rccl-tests log the benchmark's own rows and verdict. Older logs do not say which operation they timed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from primus.config.convert import from_flat
from primus.config.files import site_overrides
from primus.config.groups import Catalog
from primus.config.schema.launch import Collectives
from primus.config.schema.machine import Hardware
from primus.errors import Refusal, one_of
from primus.tasks.collectives.bandwidth import Timing, assess, bus_factor
from primus.tasks.collectives.messages import PROGRAMS, SHARDED, op_named
from primus.tasks.collectives.rccl_log import ITEM_BYTES, Line, Section, read_sections

_DTYPES = {"float": "float32", "half": "float16", "double": "float64"}
_OPS = {program.removesuffix("_perf"): op for op, program in PROGRAMS.items()}
_UNREAD_PROGRAMS = ("reduce", "gather", "scatter", "hypercube", "alltoallv", "all_reduce_bias")
_MAX_GUESSED_RANKS = 64


@dataclass(frozen=True)
class Hints:
    """What the user adds, for a log that leaves it open."""

    file_name: str = ""
    hw: str | None = None
    op: str | None = None
    ranks: int | None = None


def assess_log(text: str, hints: Hints) -> tuple[dict[str, Any], Hardware | None]:
    if hints.ranks is not None and not 1 <= hints.ranks <= 2**24:
        raise Refusal(f"--ranks {hints.ranks} is not a number of ranks. Give how many took part in each operation.")
    sections = read_sections(text)
    readable = [each for each in sections if each.lines and each.program not in _UNREAD_PROGRAMS]
    if not readable:
        raise Refusal(_why_nothing(sections, hints.file_name or "The log"))
    hw = _hardware(hints.hw, {each.product for each in readable if each.product})
    timings = [timing for each in readable for timing in _timings(each, hints, hw)]
    document = assess(timings, hw, Collectives().slow_share) | {"notes": _notes(sections), "hw": hw and hw.name}
    if document["verdict"] != "wrong" and any(each.out_of_bounds for each in sections):
        document |= {"verdict": "wrong", "explanation": "the log ends with values that were out of bounds."}
    elif document["verdict"] != "wrong" and (failed := [each.failure for each in sections if each.failure]):
        document |= {"verdict": "fail", "explanation": f"the test failed; see line {failed[0]} of the log."}
    return document, hw


def _why_nothing(sections: Sequence[Section], name: str) -> str:
    if other := [each.program for each in sections if each.lines]:
        return f"{name} is from {other[0]}_perf, and report reads {one_of(PROGRAMS.values())}."
    if failed := [each.failure for each in sections if each.failure]:
        return f"{name} has no results: the test failed at line {failed[0]}. Run it again with NCCL_DEBUG=WARN."
    if broken := [number for each in sections for number in each.unreadable]:
        return (
            f"Line {broken[0]} of {name} starts as a result, but lacks its figures. Save the output as it is printed."
        )
    return f"{name} has no rows of rccl-tests or nccl-tests. Give their saved output, or a run's folder."


def _notes(sections: Sequence[Section]) -> list[str]:
    notes = []
    for each in sections:
        if each.lines and each.program in _UNREAD_PROGRAMS:
            notes.append(f"The rows of {each.program}_perf are left out.")
        elif each.lines and each.out_of_bounds is None:
            notes.append(f"The test whose rows start at line {each.lines[0].number} has no closing line.")
        if each.unreadable:
            notes.append(f"{len(each.unreadable)} incomplete rows are left out, from line {each.unreadable[0]}.")
    return notes


def _timings(section: Section, hints: Hints, hw: Hardware | None) -> list[Timing]:
    first_group = next(iter(section.members.values()), (None, ""))[0]
    hosts = [host for group, host in section.members.values() if group == first_group]
    op, ranks = _identify(section, hints, len(hosts), max(section.members, default=-1) + 1)
    # Without the list of ranks, nodes are taken to be full.
    nodes = len(set(hosts)) if len(hosts) == ranks else -(-ranks // hw.gpus) if hw else None
    timings = []
    for line in section.lines:
        checks = [count for count in line.checks if count is not None]
        dtype, wrong = _DTYPES.get(line.dtype, line.dtype), sum(checks) if checks else None
        timings.append(Timing(op, dtype, ITEM_BYTES[line.dtype], line.bytes, ranks, nodes, line.seconds, wrong))
    return timings


def _identify(section: Section, hints: Hints, listed_ranks: int, ranks_to_last: int) -> tuple[str, int]:
    """The one operation and number of ranks that explain the log's own figures."""
    line = max(section.lines, key=lambda each: (each.algbw, each.bytes))
    named = _OPS.get(section.program or "") or (hints.op and op_named(hints.op, "--op"))
    ops = [named] if named else [op for op in PROGRAMS if _could_print(op, line)]
    shards = line.bytes // max(line.elements * ITEM_BYTES[line.dtype], 1)
    # A pasted log may have lost some of its list of ranks.
    guesses = [[listed_ranks], [ranks_to_last], [shards] if shards > 1 else range(2, _MAX_GUESSED_RANKS + 1)]
    for counts in [[hints.ranks]] if hints.ranks else guesses:
        if found := [(op, ranks) for op in ops for ranks in counts if ranks and _explains(op, ranks, line, shards)]:
            break
    spelled = re.sub("[^a-z]", "", hints.file_name.lower())
    found = [each for each in found if each[0].replace("_", "") in spelled] or found
    where = f"The rows from line {section.lines[0].number} of the log"
    if not found:
        raise Refusal(
            f"{where} do not fit {one_of(ops or PROGRAMS)} on {hints.ranks or listed_ranks or 'any usual number of'} "
            f"ranks: line {line.number} has algbw {line.algbw} and busbw {line.busbw}. Check --op and --ranks."
        )
    if len(possible := dict.fromkeys(op for op, _ in found)) > 1:
        raise Refusal(f"{where} could be {one_of(possible)}. Say which with --op.")
    if len(found) > 1:
        raise Refusal(f"{where} do not show how many ranks took part. Say so with --ranks.")
    return found[0]


def _could_print(op: str, line: Line) -> bool:
    reduces, has_root = line.reduction not in (None, "none"), line.root not in (None, -1)
    # These two have no in-place form, so only their first result is checked.
    was_checked = len(line.checks) == 2 and line.checks[0] is not None
    if was_checked and (line.checks[1] is None) != (op in ("all_to_all", "send_recv")):
        return False
    if op == "send_recv":  # it prints `sum`, though it adds nothing
        return not has_root
    return reduces == ("reduce" in op) and has_root == (op == "broadcast")


def _explains(op: str, ranks: int, line: Line, shards: int) -> bool:
    if shards != (ranks if op in SHARDED else 1):
        return False
    factor = bus_factor(op, ranks)
    return abs(line.algbw * factor - line.busbw) <= 0.51 * line.last_place * (1 + factor)  # both are rounded


def _hardware(chosen: str | None, products: set[str]) -> Hardware | None:
    catalog = Catalog()
    options = catalog.options("hw")
    if chosen is not None and chosen not in options:
        raise Refusal(f"--hw {chosen} is not an option of hw. Use {one_of(options)}.")
    for name, file in options.items() if chosen is None and products else ():
        pattern = yaml.safe_load(file.read_bytes()).get("hw", {}).get("product")
        if pattern and all(re.search(pattern, product) for product in products):
            chosen = name
    site = {each.key: each.value for each in site_overrides(catalog) if each.key.startswith("hw.")}
    return from_flat(catalog.compose({"hw": chosen}) | site).hw if chosen else None
