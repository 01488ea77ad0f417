"""The files that hold a diagnosis, and the same as tables and lines for people."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from primus.runs.comparison import readable_bytes
from primus.runs.files import write_csv, write_json

if TYPE_CHECKING:
    from primus.terminal import Output

Document = dict[str, Any]
FAILURES = ("wrong", "fail")
"""The verdicts that fail a run."""


class Table(NamedTuple):
    rows: list[list[str]]
    """The first holds the headings."""
    statuses: list[str]
    figures: range
    """The columns that are set to the right."""


def write_files(folder: Path, document: Document) -> list[Path]:
    name = document["task"]
    write_json(folder / f"{name}.json", document)
    return [write_csv(folder / f"{name}.csv", records(document)), folder / f"{name}.json"]


def records(document: Document) -> list[Document]:
    if document["task"] == "collectives":
        return document["rows"]
    return [check | {"nodes": ",".join(check["nodes"])} for check in document["checks"]]


def table(document: Document) -> Table:
    if document["task"] == "preflight":
        checks = document["checks"]
        rows = [["check", "result", "detail"], *([each["name"], each["status"], each["detail"]] for each in checks)]
        return Table(rows, [each["status"] for each in checks], range(0))
    timed = "mean" if document["rows"][0]["p95_seconds"] is None else "median"
    cells = [_cells(row, timed) for row in document["rows"]]
    marks = [{"wrong": "fail", "slow": "warn"}.get(row["verdict"], "") for row in document["rows"]]
    return table_of(cells, marks)


def table_of(cells: Sequence[dict[str, str]], statuses: list[str]) -> Table:
    """Without the columns that are empty. Figures start at `ranks`."""
    names = [name for name in cells[0] if any(row[name] for row in cells)]
    rows = [names, *([row[name] for name in names] for row in cells)]
    return Table(rows, statuses, range(names.index("ranks"), len(names)))


def message_cells(row: Document) -> dict[str, str]:
    """What is known of a collective before it is timed."""
    return {
        "operation": row["op"],
        "carries": row["carries"],
        "type": row["dtype"],
        "ranks": f"{row['group']} {row['ranks']}".strip(),
        "input/rank": f"{row['input_shape']} {readable_bytes(row['input_bytes']):>9}",
        "output/rank": f"{row['output_shape']} {readable_bytes(row['output_bytes']):>9}",
        "per step": f"{row['calls']:,}" if row["calls"] else "",
    }


def findings(document: Document) -> list[tuple[str, str]]:
    """Labelled lines, to go under the table."""
    if document["task"] == "preflight":
        fixes = [("fix", f"{each['name']}: {each['fix']}") for each in document["checks"] if each["fix"]]
        return [*fixes, ("verdict", f"{document['verdict'] or 'none'}: {document['explanation']}")]
    peak = max(document["rows"], key=lambda row: row["busbw_gb_s"])
    lines = [("peak", f"{peak['busbw_gb_s']:.4g} GB/s busbw, in the {peak['op']} of {readable_bytes(peak['bytes'])}")]
    if slowest := document["slowest"]:
        often = f"in {slowest['messages']} of {len(document['rows'])} messages"
        lines.append(("slowest", f"rank {slowest['rank']} on {slowest['host']}, {often}"))
    if total := document["communication_seconds"]:
        blocking = document["blocking_seconds"]
        part = f"{readable_seconds(total - blocking)} of it" if blocking else "all of it"
        hidden = f"; {part} can overlap with computation" if blocking < total else ", none of it overlapped"
        lines.append(("a step", f"would spend {readable_seconds(total)} communicating{hidden}"))
    lines += [("note", note) for note in document["notes"]]
    return [*lines, ("verdict", f"{document['verdict'] or 'none'}: {document['explanation']}")]


def show_diagnosis(document: Document, output: "Output") -> None:
    output.say()
    output.table(*table(document))
    output.say()
    output.rows(findings(document))


def readable_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"


def _cells(row: Document, timed: str) -> dict[str, str]:
    def gb_s(value: float) -> str:
        return f"{value:.2f}" if value >= 1 else f"{value:.4f}"

    share = f"{row['busbw_gb_s'] / row['reference_gb_s']:.0%}" if row["reference_gb_s"] else ""
    return message_cells(row) | {
        timed: readable_seconds(row["seconds"]),
        "p95": "" if row["p95_seconds"] is None else readable_seconds(row["p95_seconds"]),
        "algbw GB/s": gb_s(row["algbw_gb_s"]),
        "busbw GB/s": gb_s(row["busbw_gb_s"]),
        "values": "unchecked" if row["wrong"] is None else f"{row['wrong']:,} wrong" if row["wrong"] else "right",
        "of reference": f"slow {share}" if row["verdict"] == "slow" else share,
    }
