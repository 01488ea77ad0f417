"""The `report` verb: it compares runs, with or without a baseline, or reads an rccl-tests log."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import asdict
from html import escape
from pathlib import Path

from primus.cli.arguments import find_runs
from primus.cli.comparison import show_comparison
from primus.cli.verdict import conclusion, show_verdicts, verdict_section
from primus.config.places import short_path
from primus.errors import Refusal, counted
from primus.io.files import write_csv
from primus.jobs.status import observe
from primus.plan.published import nearest_published
from primus.reports.baseline import Verdict, judge
from primus.reports.comparison import ComparedRun, compare, write_summary
from primus.reports.findings import Tolerance
from primus.reports.page import html_table, write_page
from primus.reports.report import write_report
from primus.runs.folder import RunFolder, create_new, default_dir
from primus.runs.result import REBUILT, mend_result
from primus.tasks.diagnosis import page, show_diagnosis, write_files
from primus.tasks.summary import published_rows
from primus.terminal import DONE, FAILED, Output

MAX_LOG_BYTES = 2**28


def report(flags: argparse.Namespace) -> int:
    paths, output = [_absolute(each) for each in flags.dirs], Output(as_json=flags.json)
    is_log = paths[0].exists() and not paths[0].is_dir()
    if not flags.baseline and (flags.tolerance is not None or flags.loss_tolerance is not None):
        raise Refusal("A tolerance applies only to a comparison with a baseline. Add --baseline DIR.")
    if is_log and (paths[1:] or flags.baseline):
        raise Refusal(f"{flags.dirs[0]} is a file, and is read alone as an rccl-tests log. To compare, give folders.")
    if is_log:
        report_log(paths[0], flags, output)
        return DONE
    if given := [name for name in ("hw", "op", "ranks") if getattr(flags, name) is not None]:
        raise Refusal(f"--{given[0]} is for an rccl-tests log, and {flags.dirs[0]} is a folder. Leave it out.")
    return report_runs(list(dict.fromkeys(paths)), flags, output)


def report_runs(paths: Sequence[Path], flags: argparse.Namespace, output: Output) -> int:
    root, folders = Path(os.path.commonpath(paths)), [*{run: None for each in paths for run in find_runs(each)}]
    earlier = find_runs(_absolute(flags.baseline)) if flags.baseline else []
    # The baseline may lie inside a given folder, or the reverse. A run is its own baseline only as a last resort.
    named, in_baseline = set(paths), set(earlier)
    folders = [each for each in folders if each not in in_baseline or each.path in named] or folders
    today = set(folders)
    earlier = [each for each in earlier if each not in today] or earlier
    runs = _read(root, folders)
    stated = {"speed": flags.tolerance, "loss": flags.loss_tolerance}
    tolerance = Tolerance(**{name: share for name, share in stated.items() if share is not None})
    expects_all = not named <= {each.path for each in folders}  # if runs were named one by one, none is missing
    verdicts = _verdicts(runs, earlier, tolerance, flags.baseline, expects_all=expects_all) if earlier else []
    to = _destination(flags.to, "report", paths[0]) if flags.to or paths[1:] else root

    show_comparison(runs, output)
    published = _published(runs)
    for name, lines in published.items():
        output.lines(output.wrapped(f"{name}, against the nearest published run:", ""))
        output.lines(part for line in lines for part in output.wrapped(line))
    diagnosed = [run for run in runs if run.result.diagnostics]
    if len(runs) == 1 and diagnosed:
        show_diagnosis(diagnosed[0].result.diagnostics, output)
    written = [write_summary(to, runs)]
    timed = [
        {"run": run.name, **run.settings, **row} for run in diagnosed for row in run.result.diagnostics.get("rows", [])
    ]
    if timed and folders[0].path != to:
        written.append(write_csv(to / "collectives.csv", timed))
    more = page.sections({run.title: run.result.diagnostics for run in diagnosed}, [run.config.hw for run in diagnosed])
    first = verdict_section(verdicts, tolerance) if verdicts else ""
    title = ", ".join(each.name if each == root else os.path.relpath(each, root) for each in paths[:3]) + " …" * (
        len(paths) > 3
    )
    written.append(write_report(to, title, runs, first, _published_section(published) + more))
    output.lines(output.wrapped(f"Wrote {', '.join(each.name for each in written)} in {short_path(to)}", ""))
    if not verdicts:
        output.document([run.row for run in runs])
        return DONE
    judged = {verdict.baseline for verdict in verdicts}
    if alone := [each for each in earlier if str(each.path) not in judged]:
        output.say(f"The baseline also has {counted(len(alone), 'run')} that no run here corresponds to.", "dim")
    show_verdicts(verdicts, tolerance, output)
    rows = [*(run.row for run in runs), *({"run": each.run, "status": "missing"} for each in verdicts[len(runs) :])]
    output.document([row | {"baseline": asdict(each)} for row, each in zip(rows, verdicts, strict=True)])
    return DONE if conclusion(verdicts, tolerance)[0] == "pass" else FAILED


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path.expanduser()))  # noqa: PTH100 (it removes `..`, and does not follow links)


def _read(root: Path, folders: Sequence[RunFolder], *, mends: bool = True) -> list[ComparedRun]:
    observed = observe(folders)
    runs = compare(root, [(seen.folder, seen.result) for seen in observed])
    for seen in observed:
        if mends and REBUILT in seen.result.notes and not seen.is_live:
            mend_result(seen.folder)
    return runs


def _verdicts(
    runs: Sequence[ComparedRun], earlier: Sequence[RunFolder], tolerance: Tolerance, path: Path, *, expects_all: bool
) -> list[Verdict]:
    """Judges the runs against the baseline's, and writes nothing in the baseline's folders."""
    verdicts = judge(runs, _read(_absolute(path), earlier, mends=False), tolerance, expects_all=expects_all)
    if not any(each.is_compared for verdict in verdicts for each in verdict.findings):
        raise Refusal(
            f"No run can be compared with the baseline {path}. "
            f"For {verdicts[0].run}, {verdicts[0].findings[0].detail}. "
            "To see other runs side by side, give their folders without --baseline."
        )
    return verdicts


def _published(runs: Sequence[ComparedRun]) -> dict[str, list[str]]:
    timed = [run for run in runs if run.result.speed and run.has_config and not run.result.rehearsal]
    found = {run.name: published_rows(nearest_published(run.config), run.result) for run in timed}
    return {name: [f"{label}: {text}" for label, text in rows] for name, rows in found.items() if rows}


def _published_section(published: dict[str, list[str]]) -> str:
    rows = [[name, "\n".join(lines)] for name, lines in published.items()]
    table = html_table([["run", "the nearest published run"], *rows], [""] * len(rows), range(0))
    return f'<h2>Against published figures</h2><div class="prose">{table}</div>' if rows else ""


def _destination(chosen: Path | None, name: str, reported: Path | None = None) -> Path:
    to = _absolute(chosen) if chosen else create_new(default_dir(name))
    if to != reported and RunFolder(to).holds_run():
        raise Refusal(f"{chosen} holds a run, whose results would be replaced. Choose another --to.")
    to.mkdir(parents=True, exist_ok=True)
    return to


def report_log(path: Path, flags: argparse.Namespace, output: Output) -> None:
    from primus.tasks.collectives.rccl_log import Hints, assess_log, decode  # imported here, as it needs Hydra

    try:
        with path.open("rb") as file:
            content = file.read(MAX_LOG_BYTES + 1)
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_LOG_BYTES:
        raise Refusal(f"{path} is too large for an rccl-tests log. Take out its lines with `NCCL INFO`.")
    document, hw = assess_log(decode(content), Hints(path.name, flags.hw, flags.op, flags.ranks))

    to = _destination(flags.to, path.stem)
    source = f"Read from the output of rccl-tests or nccl-tests{f', as hw={hw.name}' if hw else ''}."
    body = f"<p>{escape(source)}</p>{page.sections({'Results': document}, [hw] if hw else [])}"
    written = [*write_files(to, document), write_page(to, path.name, body)]
    output.say(source)
    show_diagnosis(document, output)
    output.say(f"Wrote {', '.join(each.name for each in written)} in {short_path(to)}")
    output.document(document)
