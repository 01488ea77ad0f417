"""The manual's table of models, and the program that runs its cells. It needs no pytest, so AMD's image can run it.

python -m tests.backends.transformers.table [--rows ROW,...] [--columns COLUMN,...] [--write]
"""

import argparse
import itertools
import json
import re
import sys
import tempfile
from pathlib import Path

from tests.backends.transformers.table_cells import run_cell
from tests.support.families import FAMILIES, OTHERS
from tests.support.ranks import ROOT, on_own_forks, on_ranks

PAGE, TOLERANCE = ROOT / "docs/reference/models.md", 1e-4
COLUMNS = {"text": "Text", "packed": "Packed chats", "lora": "LoRA", "dpo": "DPO"}
COLUMNS |= {"ep": "Expert parallel", "cp": "Context parallel", "export": "Export"}
ROWS = {name: (family.title, name, "transformers") for name, family in (FAMILIES | OTHERS).items()}
ROWS |= {
    f"{name}-torchtitan": (f"{FAMILIES[name].title}, on TorchTitan", name, "torchtitan")
    for name in ("llama", "qwen3_moe", "deepseek_v3")
}
"""Each row's title, its family in the catalogue, and its backend."""
_ON_TWO_RANKS, _AFTER_PACKED = ("ep", "cp"), ("ep", "cp", "export")
_HEADER = f"| Model | {' | '.join(COLUMNS.values())} |\n|{'---|' * (len(COLUMNS) + 1)}\n"


def run_cells(cells, scratch, on_ranks=on_ranks):
    """Runs cells, given as pairs of a row and a column, and returns each one's outcome under "ROW COLUMN"."""
    wanted = {*cells, *((row, "packed") for row, column in cells if column in _AFTER_PACKED)}
    ordered, outcomes = [(row, column) for row in ROWS for column in COLUMNS if (row, column) in wanted], {}
    for ranks in (1, 2):
        cases = {
            f"{row} {column}": [column, str(Path(scratch, row)), *ROWS[row][1:]]
            for row, column in ordered
            if ranks == 1 + (column in _ON_TWO_RANKS)
        }
        backends = " ".join(sorted({case[-1] for case in cases.values()}))
        found = cases and on_ranks(ranks, run_cell, cases, timeout=1800, preload=f"{backends} peft")
        outcomes |= {name: found.get(name, {"failure": found.log[-3000:]}) for name in cases}
    return outcomes


def verdict(outcome):
    """Returns what a cell says. A cell that failed or is off gives a text that the manual never has."""
    if "refusal" in outcome:
        return "no experts" if "has no experts" in outcome["refusal"] else "refused"
    if "failure" in outcome:
        return f"FAILED: {outcome['failure']}"
    errors = outcome["errors"]
    if off := {name: each for name, each in errors.items() if not each <= TOLERANCE * ("exact" not in name)}:
        return f"OFF: {off}"
    return "unpacked" if "unpacked" in errors else "yes"


def documented():
    """Returns the manual's cells, under "ROW COLUMN"."""
    lines = itertools.takewhile(bool, PAGE.read_text().partition(_HEADER)[2].splitlines())
    by_title = {title: cells for title, *cells in (line.strip("| ").split(" | ") for line in lines)}
    rows = {title: row for row, (title, *_) in ROWS.items()}
    return {
        f"{rows[title]} {column}": cell
        for title, cells in by_title.items()
        for column, cell in zip(COLUMNS, cells, strict=True)
    }


def write(cells):
    lines = [[title, *(cells[f"{row} {column}"] for column in COLUMNS)] for row, (title, *_) in ROWS.items()]
    table = _HEADER + "".join(f"| {' | '.join(line)} |\n" for line in sorted(lines))
    PAGE.write_text(re.sub(re.escape(_HEADER) + r"(\|.*\n)*", lambda _: table, PAGE.read_text()))


def main():
    parser = argparse.ArgumentParser(
        description="Runs cells of the table of models, and compares them with the manual."
    )
    parser.add_argument("--rows", default=",".join(ROWS))
    parser.add_argument("--columns", default=",".join(COLUMNS))
    parser.add_argument("--write", action="store_true", help="put the cells in the manual, unless one failed")
    given = parser.parse_args()
    cells = [(row, column) for row in given.rows.split(",") for column in given.columns.split(",")]
    if unknown := [cell for cell in cells if cell[0] not in ROWS or cell[1] not in COLUMNS]:
        parser.error(f"there is no cell {' '.join(unknown[0])}")
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = run_cells(cells, scratch, on_own_forks)
    verdicts = {name: verdict(each) for name, each in outcomes.items()}
    for name, outcome in outcomes.items():
        print(f"{name}: {verdicts[name]}", "" if "failure" in outcome else json.dumps(outcome))
    if given.write and not any(each.startswith(("FAILED", "OFF")) for each in verdicts.values()):
        write(documented() | verdicts)
    differing = dict(verdicts.items() - documented().items())
    return f"The manual says otherwise of: {', '.join(sorted(differing))}." if differing else 0


if __name__ == "__main__":
    sys.exit(main())
