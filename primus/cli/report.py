"""The `report` verb: of runs, or of an rccl-tests log."""

import argparse
from html import escape

from primus.cli.main import find_runs
from primus.cli.status import show_comparison
from primus.config.places import short_path
from primus.errors import Refusal
from primus.jobs.status import observe
from primus.runs.comparison import compare, write_summary
from primus.runs.files import write_csv
from primus.runs.folder import RunFolder, create_new, default_dir
from primus.runs.report import run_label, write_page, write_report
from primus.runs.result import REBUILT, mend_result
from primus.tasks.diagnosis import page, show_diagnosis, write_files
from primus.terminal import DONE, Output

MAX_LOG_BYTES = 2**28


def report(flags: argparse.Namespace) -> int:
    path, output = flags.dir.expanduser(), Output(as_json=flags.json)
    (report_log if path.exists() and not path.is_dir() else report_runs)(flags, output)
    return DONE


def report_runs(flags: argparse.Namespace, output: Output) -> None:
    folders, root = find_runs(flags.dir), flags.dir.expanduser().absolute()
    if given := [name for name in ("to", "hw", "op", "ranks") if getattr(flags, name) is not None]:
        raise Refusal(f"--{given[0]} is for an rccl-tests log, and {flags.dir} is a folder. Leave it out.")
    observed = observe(folders)
    runs = compare(root, [(seen.folder, seen.result) for seen in observed])
    for seen in observed:
        if REBUILT in seen.result.notes and not seen.is_live:
            mend_result(seen.folder)
    show_comparison(runs, output)

    diagnosed = [run for run in runs if run.result.diagnostics]
    labels = [run_label(run) if run.settings or len(runs) == 1 else run.name for run in diagnosed]
    documents = {label: run.result.diagnostics for label, run in zip(labels, diagnosed, strict=True)}
    written = [write_summary(root, runs)]
    if len(runs) == 1 and diagnosed:
        show_diagnosis(diagnosed[0].result.diagnostics, output)
    timed = [
        {"run": run.name, **run.settings, **row} for run in diagnosed for row in run.result.diagnostics.get("rows", [])
    ]
    if timed and folders[0].path != root:
        written.append(write_csv(root / "collectives.csv", timed))
    written.append(write_report(root, runs, page.sections(documents, [run.config.hw for run in diagnosed])))
    output.say(f"Wrote {', '.join(map(short_path, written[:-1]))} and {short_path(written[-1])}")
    output.document([run.row for run in runs])


def report_log(flags: argparse.Namespace, output: Output) -> None:
    from primus.tasks.collectives.rccl_log import Hints, assess_log, decode  # with Hydra, to look the GPU up

    path = flags.dir.expanduser()
    try:
        with path.open("rb") as file:
            content = file.read(MAX_LOG_BYTES + 1)
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_LOG_BYTES:
        raise Refusal(f"{path} is too large for an rccl-tests log. Take out its lines with `NCCL INFO`.")
    document, hw = assess_log(decode(content), Hints(path.name, flags.hw, flags.op, flags.ranks))

    to = flags.to.expanduser().absolute() if flags.to else create_new(default_dir(path.stem))
    if RunFolder(to).holds_run():
        raise Refusal(f"{flags.to} holds a run, whose own results would be replaced. Choose another --to.")
    to.mkdir(parents=True, exist_ok=True)
    source = f"Read from the output of rccl-tests or nccl-tests{f', as hw={hw.name}' if hw else ''}."
    body = f"<p>{escape(source)}</p>{page.sections({'Results': document}, [hw] if hw else [])}"
    written = [*write_files(to, document), write_page(to, path.name, body)]
    output.say(source)
    show_diagnosis(document, output)
    output.say(f"Wrote {', '.join(each.name for each in written)} in {short_path(to)}")
    output.document(document)
