"""The base class of the tasks that examine the machines. They build no model, and publish their findings as they go."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from primus.config.places import short_path
from primus.config.schema import RunConfig
from primus.data.rank_group import RankGroup
from primus.io.files import write_csv, write_json
from primus.plan.estimate import Plan
from primus.reports.comparison import readable_bytes
from primus.runs.folder import RunFolder
from primus.runs.result import Result
from primus.tasks import Task
from primus.tasks.summary import show_traceback
from primus.terminal import PROGRAM, Output, Table
from primus.worker.rank import Rank

Document = dict[str, Any]
FAILURES = ("wrong", "fail")
"""The verdicts that fail a run."""


class Diagnosis(Task):
    builds_model = reads_data = False

    def prepare(self, config: RunConfig, folder: RunFolder, rank: int) -> None:
        pass

    def diagnose(self, rank: Rank, examine: Callable[[RankGroup], Iterator[Document]]) -> None:
        """Runs `examine`, which yields its findings after each stage, and writes them to the run's folder each time."""

        def publish(document: Document) -> None:
            if world.rank == 0:
                write_files(rank.folder.path, document)
            rank.update_result(diagnostics=document)

        world = rank.world
        rank.recorder.begin(0)
        if world.rank == 0:  # an earlier start's results are not this one's
            for suffix in ("csv", "json"):
                (rank.folder.path / f"{self.name}.{suffix}").unlink(missing_ok=True)
        # A hang is one of the things that it looks for, so no stage gets the long wait of slow work.
        for document in examine(rank.group(slow=False)):
            publish(_unfinished(document))
        publish(document)
        if document["verdict"] in FAILURES:
            rank.recorder.end("failed", document["explanation"])

    def rows(self, plan: Plan) -> dict[str, str]:
        config = plan.config
        library = "gloo" if config.on_cpu else {"amd": "RCCL", "nvidia": "NCCL", None: "RCCL or NCCL"}[config.hw.vendor]
        rows = {"hardware": f"{config.nodes} x {config.gpus_per_node} {config.hw.name}, over {library}"}
        if config.container.name != "none":
            rows["container"] = f"{config.container.name}, {config.container.image}"
        return rows

    def dry_run_details(self, config: RunConfig) -> tuple[dict[str, str], dict[str, Any]]:
        return {}, {}

    def summary(self, config: RunConfig, folder: RunFolder, result: Result, output: Output) -> None:
        if result.diagnostics:
            show_diagnosis(result.diagnostics, output)
        output.rows([("folder", place := short_path(folder.path))])
        if result.status == "completed" and "rows" in result.diagnostics:
            output.rows([("to plot it", f"{PROGRAM} report {shlex.quote(place)}")])
        reason = f": {result.reason}" if result.reason else ""
        if result.status != "failed":
            output.say(f"{result.status.capitalize()}, task={self.name}{reason}", "bold" if reason else "bold green")
            return
        show_traceback(folder, result, output)
        is_the_verdict = result.reason == result.diagnostics.get("explanation")
        output.error(f"Failed, task={self.name}{'' if is_the_verdict else reason}")


def _unfinished(document: dict[str, Any]) -> dict[str, Any]:
    """Withholds a good verdict from partial findings. A fault that has been found stands even if the run ends here."""
    if document["verdict"] in (*FAILURES, "slow"):
        return document
    return document | {"verdict": None, "explanation": "it has not finished."}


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
    """Builds a table without the columns that are empty. The columns from `ranks` on are aligned as figures."""
    names = [name for name in cells[0] if any(row[name] for row in cells)]
    rows = [names, *([row[name] for name in names] for row in cells)]
    return Table(rows, statuses, range(names.index("ranks"), len(names)))


def message_cells(row: Document) -> dict[str, str]:
    """Returns the table's cells for what is known of a collective before it is timed."""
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
    """Returns the labelled lines that go under the table."""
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


def show_diagnosis(document: Document, output: Output) -> None:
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
