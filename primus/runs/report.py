"""`report.html` and its SVG charts: one page that needs no other file and no network."""

import io
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from primus.errors import counted
from primus.runs.comparison import Run, comparison_table, footnotes, readable_speed, scaling_series
from primus.runs.events import values_over_time
from primus.runs.files import records, write_atomically
from primus.runs.folder import RunFolder

_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; max-width: 1000px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin: 2rem 0 .25rem }
.scroll { overflow-x: auto } svg { width: 100%; height: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; text-align: left; border-bottom: 1px solid #d8dee4; white-space: nowrap }
.figure { text-align: right } .failed, .fail { color: #b3261e } .warn { color: #9a6700 }
.skipped, .skip, .stopped, li, p { color: #59636e }
.dense table { font-size: 12px } .dense th, .dense td { padding: .2rem .3rem }
.dense th, .dense td:nth-child(2) { white-space: normal }
.prose td:last-child { white-space: normal }
.answers td { white-space: pre-wrap; overflow-wrap: anywhere; vertical-align: top }
.answers .figure { white-space: pre }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1rem } dt { color: #59636e } dd { margin: 0 }
"""
_PROMPTS_SHOWN = 20
MAX_RUNS = 40
"""A chart shows no more than this many: past it, neither lines nor labels can be told apart."""
_STYLE = {
    "text.parse_math": False,  # a `$` in a run's name is a dollar sign
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
}


def write_report(root: Path, runs: Sequence[Run], more: str = "") -> Path:
    """`more` is HTML, which goes after the charts."""
    notes = "".join(f"<li>{escape(note)}</li>" for note in footnotes(runs))
    trained = sum(bool(run.metrics) for run in runs)
    cut = f"<p>The charts show the first {MAX_RUNS} runs that took a step.</p>" if trained > MAX_RUNS else ""
    sections = "".join(f"<h2>{title}</h2>{svg}" for title, svg in charts(runs).items())
    table = html_table(*comparison_table(runs))
    return write_page(
        root, root.name, f"<p>{escape(_shared(runs))}</p>{table}<ul>{notes}</ul>{cut}{sections}{_answers(runs)}{more}"
    )


def write_page(root: Path, title: str, body: str) -> Path:
    write_atomically(
        root / "report.html",
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_CSS}</style>'
        f"<h1>{escape(title)}</h1>{body}</html>\n",
    )
    return root / "report.html"


def _answers(runs: Sequence[Run]) -> str:
    """Each run's first prompts, with its answers at the first, a middle and the last step that gave any."""
    sections = []
    for run in runs[:MAX_RUNS]:
        lines = list(records(RunFolder(Path(run.result.run_dir)).generations_file))
        steps = list(dict.fromkeys(line.get("step", "") for line in lines))
        prompts = list(dict.fromkeys(line["prompt"] for line in lines))[:_PROMPTS_SHOWN]
        shown = {*steps[:1], *steps[len(steps) // 2 :][:1], *steps[-1:]}
        rows = [
            [prompt, str(line.get("step", "")), line["text"] + (" …" if line["finish_reason"] == "length" else "")]
            for prompt in prompts
            for line in lines
            if line["prompt"] == prompt and line.get("step", "") in shown
        ]
        if rows:
            table = html_table([["prompt", "step", "answer"], *rows], [""] * len(rows), range(1, 2))
            title = f"Answers of {run_label(run)}" if len(runs) > 1 else "Answers"
            sections.append(f'<h2>{escape(title)}</h2><div class="answers">{table}</div>')
    return "".join(sections)


def _shared(runs: Sequence[Run]) -> str:
    histories = [
        {values_over_time(run.result.changes, key, getattr(run.config, key).name) for run in runs if run.has_config}
        for key in ("model", "backend", "hw", "precision")
    ]
    alike = [values.pop() for values in histories if len(values) == 1]
    if all(run.config.task == "preflight" for run in runs):  # it has no model
        alike = [name for name in alike if name == runs[0].config.hw.name]
    return " · ".join([counted(len(runs), "run"), *alike])


def html_table(rows: Sequence[Sequence[str]], statuses: Sequence[str], figures: range) -> str:
    def cells(tag: str, row: Sequence[str]) -> str:
        opening = (f'<{tag} class="figure">' if column in figures else f"<{tag}>" for column in range(len(row)))
        return "".join(f"{start}{escape(cell)}</{tag}>" for start, cell in zip(opening, row, strict=True))

    marked = zip(statuses, rows[1:], strict=True)
    body = "".join(f'<tr class="{escape(status)}">{cells("td", row)}</tr>' for status, row in marked)
    return f'<div class="scroll"><table><tr>{cells("th", rows[0])}</tr>{body}</table></div>'


def charts(runs: Sequence[Run]) -> dict[str, str]:
    """By title. A chart with nothing to show is left out."""
    ran = [run for run in runs if run.metrics][:MAX_RUNS]
    timed = [run for run in ran if run.result.speed]
    drawn = {}
    if ran:
        drawn["Loss"] = svg(max(3.6, 0.24 * len(ran)), lambda axes: _loss(axes, ran))
    if timed:
        drawn["Throughput"] = svg(0.9 + 0.32 * len(timed), lambda axes: _throughput(axes, timed, ran))
    if ran:
        drawn["Peak memory"] = svg(0.9 + 0.32 * len(ran), lambda axes: _memory(axes, ran))
    if series := scaling_series(runs):
        drawn["Scaling efficiency"] = svg(3.2, lambda axes: _scaling(axes, series))
    return drawn


def svg(height_inches: float, draw: Callable[[Axes], None]) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure, text = Figure(figsize=(10, height_inches), layout="constrained"), io.StringIO()
        draw(figure.subplots())
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def run_label(run: Run) -> str:
    label = f"{run.name}: {run.label}" if run.settings else run.label
    label = "".join(each for each in label if each.isprintable()) + (" (rehearsal)" if run.result.rehearsal else "")
    return label if len(label) <= 60 else f"{label[:29]}…{label[-30:]}"


def _loss(axes: Axes, runs: Sequence[Run]) -> None:
    curves, drawn = [], {run.result.run_id for run in runs}
    for number, run in enumerate(runs):
        lines, held_out = [*run.parent_curve[-1:], *run.metrics], run.evaluations
        if run.parent_curve:
            shown = run.parent_curve[-1:] if run.result.parent.get("run_id") in drawn else run.parent_curve
            points = [line["step"] for line in shown], [line["loss"] for line in shown]
            axes.plot(*points, "-D", color="0.6", markevery=[-1], markerfacecolor=f"C{number}", zorder=3)
        style = {"color": f"C{number}", "linestyle": ("-", "--", ":", "-.")[number // 10]}
        curves += axes.plot([line["step"] for line in lines], [line["loss"] for line in lines], **style)  # type: ignore[arg-type]
        for step in _resumed_at(run):
            axes.axvline(step - 0.5, color=f"C{number}", linestyle=":", linewidth=1)
        axes.plot([line["step"] for line in held_out], [line["eval_loss"] for line in held_out], f"C{number % 10}o")
    evaluated = any(run.result.eval_loss is not None for run in runs)
    changed = " (dotted: a resume changed settings)" if any(map(_resumed_at, runs)) else ""
    changed += " (diamond: a branch leaves its parent)" if any(run.parent_curve for run in runs) else ""
    axes.set(xlabel=f"step{changed}", ylabel="loss (dots: held out)" if evaluated else "loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid()
    axes.legend(curves, list(map(run_label, runs)), loc="upper left", bbox_to_anchor=(1, 1))


def _resumed_at(run: Run) -> set[int]:
    """With other settings."""
    return {change["step"] for change in run.result.changes} - {run.config.branch.step + 1}


def _bars(axes: Axes, runs: Sequence[Run], everyone: Sequence[Run], values: Sequence[float], labels: list[str]) -> None:
    bars = axes.barh(range(len(runs)), values, color=[f"C{everyone.index(run)}" for run in runs], height=0.6)
    axes.bar_label(bars, labels, padding=4)
    axes.set_yticks(range(len(runs)), list(map(run_label, runs)))
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.grid(axis="x")


def _throughput(axes: Axes, runs: Sequence[Run], everyone: Sequence[Run]) -> None:
    medians = [run.result.speed or 0 for run in runs]
    spreads = [run.result.speed_spread or {} for run in runs]
    figures = [(mid, each["p25"], each["p75"]) for mid, each in zip(medians, spreads, strict=True)]
    labels = ["{} ({} to {})".format(*map(readable_speed, each)) for each in figures]
    _bars(axes, runs, everyone, medians, labels)
    units = " or ".join(sorted({run.config.unit for run in runs}))
    axes.set_xlabel(f"{units} per second per device: median after warm-up (and quartiles)")
    axes.xaxis.set_major_formatter(lambda speed, _: readable_speed(speed))


def _memory(axes: Axes, runs: Sequence[Run]) -> None:
    peaks = [run.result.peak_memory_gib or 0 for run in runs]
    capacities = [f" of {run.config.hw.memory_gib:.0f}" if run.config.hw.memory_gib else "" for run in runs]
    _bars(axes, runs, runs, peaks, [f"{peak:.2f}{of}" for peak, of in zip(peaks, capacities, strict=True)])
    axes.set_xlabel("GiB on the rank with the highest peak")


def _scaling(axes: Axes, series: dict[str, list[Run]]) -> None:
    for label, runs in series.items():
        axes.plot([run.config.nodes for run in runs], [run.scaling_efficiency or 0 for run in runs], "o-", label=label)
    nodes = sorted({run.config.nodes for runs in series.values() for run in runs})
    axes.axhline(1, color="grey", linestyle=":")
    axes.set_xscale("log", base=2)
    axes.set_xticks(nodes, list(map(str, nodes)))
    axes.set(xlabel="nodes", ylabel="speed per device, against fewest nodes", ylim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid()
    if any(series):
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
