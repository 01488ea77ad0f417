"""Reads the output of rccl-tests or nccl-tests, and judges it as the benchmark would."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

import yaml

from primus.config.convert import from_flat
from primus.config.groups import Catalog
from primus.config.override_files import site_overrides
from primus.config.schema.launch import Collectives
from primus.config.schema.machine import Hardware
from primus.data.readers.text_files import encoding_of
from primus.errors import Refusal, one_of
from primus.tasks.collectives.bandwidth import Timing, assess, bus_factor
from primus.tasks.collectives.messages import PROGRAMS, SHARDED, op_named

ITEM_BYTES = {
    **dict.fromkeys(("int8", "uint8", "fp8_e4m3", "fp8_e5m2", "f8e4m3", "f8e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "float"), 4),
    **dict.fromkeys(("int64", "uint64", "double"), 8),
}
_LONGEST_LINE = 4000
_COLOURS = re.compile(r"\x1b\[[0-9;]{0,20}[A-Za-z]")
# With NCCL_DEBUG set, such a line can land in the middle of a row.
_DEBUG = re.compile(r"[A-Za-z][\w.-]{0,252}:\d{1,9}:\d{1,9} \[-?\d{1,4}\] [NR]CCL INFO")
# Searched for, since mpirun, srun and log collectors put their own words before a line.
_START = re.compile(rf"(?<![\w.-])(\d{{1,15}}) (\d{{1,15}}) ({'|'.join(ITEM_BYTES)})\b", re.ASCII)
_WRONG = r"N/A|\d{1,15}|\d(?:\.\d{1,9})?e[+-]\d\d"
# To keep a column's width, a large figure loses its decimals and then takes an exponent.
_FIGURE = r"\d{1,12}(?:\.\d{1,6})?(?:e[+-]\d\d)?"
_TIMED = rf" ({_FIGURE}) ({_FIGURE}) ({_FIGURE}) ({_WRONG})( ?\*)?(?= |$)"
_REST = re.compile(rf"(?: ([a-z]+))?(?: (-?\d{{1,6}}))?{_TIMED}(?:{_TIMED})?", re.ASCII)
_RANK = re.compile(r"# ?Rank (\d{1,7})(?: Group (-?\d{1,10}))? Pid \d+ on (\S+) device \d+ \[[^]]*\] ?(.*)", re.ASCII)
_PROGRAM = re.compile(r"(?<![a-z_])([a-z_]{1,30})_perf")
_BANNER = re.compile(r"# ?nThread \d+ nGpus")
_HEADINGS = re.compile(r"# ?size count type")
_CLOSING = re.compile(r"Out of bounds values ?: ?(\d{1,15})", re.ASCII)
_FAILURE = re.compile(r"Test (?:[A-Z]+ )?failure")
_DTYPES = {"float": "float32", "half": "float16", "double": "float64"}
_OPS = {program.removesuffix("_perf"): op for op, program in PROGRAMS.items()}
_UNREAD_PROGRAMS = ("reduce", "gather", "scatter", "hypercube", "alltoallv", "all_reduce_bias")
_MAX_GUESSED_RANKS = 64


class Line(NamedTuple):
    """One row of results in a log."""

    number: int
    bytes: int
    elements: int
    """The number of elements, which is that of one rank's shard if the operation has shards."""
    dtype: str
    reduction: str | None
    root: int | None
    seconds: float
    algbw: float
    busbw: float
    checks: tuple[int | None, ...]
    """The number of wrong values out of place, and then in place. It is None where they were not checked."""
    last_place: float = 0.01
    """The value of the last digit of `algbw` or `busbw`, whichever is printed more coarsely."""


@dataclass
class Section:
    """One run of one program."""

    program: str | None = None
    members: dict[int, tuple[str | None, str]] = field(default_factory=dict)
    """Each rank's group and host."""
    product: str = ""
    lines: list[Line] = field(default_factory=list)
    unreadable: list[int] = field(default_factory=list)
    gives_deltas: bool = False
    """Old builds print the largest rounding error, with an asterisk if it is too large, in place of a count."""
    out_of_bounds: int | None = None
    """The count on the closing line, or None if that line is missing."""
    failure: int | None = None
    """The number of the line that says that the program failed."""


def decode(content: bytes) -> str:
    """Decodes a log, which PowerShell saves as UTF-16."""
    return content.decode(encoding_of(content), "replace")


def read_sections(text: str) -> list[Section]:
    sections, held = [Section()], ""
    for number, raw in enumerate(re.split(r"\r*\n|\r", text), 1):
        line = held + _COLOURS.sub("", raw[:_LONGEST_LINE])
        if "CCL INFO" in line and (debug := _DEBUG.search(line)):
            held = line[: debug.start()][:_LONGEST_LINE]
            continue
        line, held = " ".join(line.split()), ""
        if _opens_another(line, sections[-1]):
            sections.append(Section())
        _read_line(sections[-1], number, line)
    return sections


def _opens_another(line: str, section: Section) -> bool:
    if not (section.lines or section.unreadable or section.failure):
        return False
    if section.failure and not section.lines and _FAILURE.search(line):
        return False
    rank = _RANK.search(line)
    return bool(_BANNER.search(line) or _HEADINGS.search(line) or _program(line) or (rank and int(rank[1]) == 0))


def _program(line: str) -> str | None:
    named = "_perf" in line and "concluded" not in line and _PROGRAM.search(line)
    return named[1] if named else None


def _read_line(section: Section, number: int, line: str) -> None:
    if (start := _START.search(line)) and "#" not in line[: start.start()]:
        if rest := _REST.match(line, start.end()):
            _add_row(section, number, start, rest)
        else:
            section.unreadable.append(number)
    elif rank := _RANK.search(line):
        section.members[int(rank[1])], section.product = (rank[2], rank[3]), rank[4]
    elif _HEADINGS.search(line):
        section.gives_deltas = " error" in line
    elif closing := _CLOSING.search(line):
        section.out_of_bounds = int(closing[1])
    elif _FAILURE.search(line):
        section.failure = section.failure or number
    elif program := _program(line):
        section.program = program


def _add_row(section: Section, number: int, start: re.Match[str], rest: re.Match[str]) -> None:
    size, microseconds, algbw, busbw = int(start[1]), float(rest[3]), float(rest[4]), float(rest[5])
    if size == 0:  # too small to give each rank an element, so nothing was sent
        return
    if not microseconds or abs(size / microseconds / 1e3 - algbw) > 0.02 * algbw + 0.01:
        raise Refusal(
            f"Line {number} of the log gives {algbw} GB/s, which is not {size:,} bytes in {rest[3]} us. "
            "Save the output as it is printed, and run the test without -C, which reports CPU time."
        )

    def wrong(text: str, asterisk: str | None) -> int | None:
        if text == "N/A":
            return None
        return max(bool(asterisk) * 1, 0 if section.gives_deltas else int(float(text)))

    checks = tuple(wrong(rest[at], rest[at + 1]) for at in (6, 11) if rest[at])
    root = None if rest[2] is None else int(rest[2])
    place = max(10.0 ** int(Decimal(rest[at]).as_tuple().exponent) for at in (4, 5))
    section.lines.append(
        Line(number, size, int(start[2]), start[3], rest[1], root, microseconds / 1e6, algbw, busbw, checks, place)
    )


@dataclass(frozen=True)
class Hints:
    """What the user says about a log that does not say it itself."""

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
    """Returns the one operation and number of ranks that explain the log's own figures."""
    line = max(section.lines, key=lambda each: (each.algbw, each.bytes))
    named = _OPS.get(section.program or "") or (hints.op and op_named(hints.op, "--op"))
    ops = [named] if named else [op for op in PROGRAMS if _could_print(op, line)]
    shards = line.bytes // max(line.elements * ITEM_BYTES[line.dtype], 1)
    # A pasted log may have lost some of its list of ranks.
    guesses = [[listed_ranks], [ranks_to_last], [shards] if shards > 1 else range(2, _MAX_GUESSED_RANKS + 1)]
    for counts in [[hints.ranks]] if hints.ranks else guesses:
        if found := [(op, ranks) for op in ops for ranks in counts if ranks and _explains(op, ranks, line, shards)]:
            break
    name_letters = re.sub("[^a-z]", "", hints.file_name.lower())
    found = [each for each in found if each[0].replace("_", "") in name_letters] or found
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
