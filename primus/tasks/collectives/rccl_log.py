"""Reads the saved output of rccl-tests or nccl-tests: one test, or several after each other."""

import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from primus.data.decoding import encoding_of
from primus.errors import Refusal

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


class Line(NamedTuple):
    number: int
    bytes: int
    elements: int
    """Of one rank's shard, for an operation that has shards."""
    dtype: str
    reduction: str | None
    root: int | None
    seconds: float
    algbw: float
    busbw: float
    checks: tuple[int | None, ...]
    """Wrong values out of place, and then in place. None where they were not checked."""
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
    """None if the closing line is missing."""
    failure: int | None = None
    """The line that says that the program failed."""


def decode(content: bytes) -> str:
    """PowerShell saves what it is piped as UTF-16."""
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
