"""Writes `report.html` for some runs: how they ended, their curves, their speed and their memory."""

import collections
from collections.abc import Sequence
from html import escape
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from primus.errors import counted
from primus.io.files import records
from primus.reports.comparison import ComparedRun, comparison_table, footnotes, readable_speed, scaling_series
from primus.reports.curves import curves_section, style_of
from primus.reports.page import MAX_RUNS, html_table, legend_beside, svg, write_page
from primus.runs.events import values_over_time
from primus.runs.folder import RunFolder

_PROMPTS_SHOWN, _NOTES_SHOWN, _ROWS_BEFORE_CURVES = 20, 8, 15
_COLUMNS, _LONGEST_BAR_PERCENT = 5, 65


def write_report(root: Path, title: str, runs: Sequence[ComparedRun], first: str = "", more: str = "") -> Path:
    """Writes the page and returns its path. `first` and `more` are HTML to go before the table and after the charts."""
    ran = [run for run in runs if run.metrics]
    cut = f"<p>The charts show the first {MAX_RUNS} runs that took a step.</p>" if ran[MAX_RUNS:] else ""
    curves = cut + curves_section(ran[:MAX_RUNS]) if ran else ""
    bars = _throughput(ran[:MAX_RUNS]) + _memory(ran[:MAX_RUNS]) if ran else ""
    if series := scaling_series(runs):
        bars += f"<h2>Scaling efficiency</h2>{svg(3.2, lambda axes: _scaling(axes, series))}"
    rows = html_table(*comparison_table(runs, as_columns=len(runs[0].chosen) <= _COLUMNS and not runs[0].usual))
    table = f'<h2>Runs</h2><div class="runs">{rows}</div>{_notes(runs)}'
    middle = curves + table if runs[_ROWS_BEFORE_CURVES:] else table + curves
    head = f"<p>{escape(_shared(runs))}</p>{_outcome(runs)}{first}"
    return write_page(root, title, f"{head}{middle}{bars}{_answers(runs)}{more}")


def _shared(runs: Sequence[ComparedRun]) -> str:
    """Returns a line with the runs' statuses, and the model, backend, hardware and precision that they share."""
    histories = [
        {values_over_time(run.result.changes, key, getattr(run.config, key).name) for run in runs if run.has_config}
        for key in ("model", "backend", "hw", "precision")
    ]
    alike = [values.pop() for values in histories if len(values) == 1]
    if all(run.config.task == "preflight" for run in runs):  # it has no model
        alike = [name for name in alike if name == runs[0].config.hw.name]
    statuses = collections.Counter(run.result.marked_status for run in runs)
    endings = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    return " · ".join([f"{counted(len(runs), 'run')}: {endings}", *alike])


def _outcome(runs: Sequence[ComparedRun]) -> str:
    """Returns HTML that names the completed runs with the lowest loss and the highest speed, if the runs compare."""
    done = [run for run in runs if run.result.status == "completed" and run.metrics and not run.result.rehearsal]
    lines = {}
    if done[1:] and len({(run.config.unit, run.config.data.kind, run.config.data.path) for run in done}) == 1:
        by_eval = all(run.result.eval_loss is not None for run in done)
        loss, at = min(
            ((run.result.eval_loss if by_eval else run.result.final_loss) or 0, n) for n, run in enumerate(done)
        )
        lines[f"lowest {'held-out' if by_eval else 'final'} loss"] = f"{loss:.4f}, in run {done[at].title}"
    if done[1:] and len({run.config.unit for run in done}) == 1:
        best = max(done, key=lambda run: run.result.speed or 0)
        lines["fastest"] = (
            f"{readable_speed(best.result.speed or 0)} {best.config.unit}/s per device, in run {best.title}"
        )
    return f"<dl>{''.join(f'<dt>{name}</dt><dd>{escape(text)}</dd>' for name, text in lines.items())}</dl>"


def _notes(runs: Sequence[ComparedRun]) -> str:
    notes = footnotes(runs)
    items = f"<ul>{''.join(f'<li>{escape(note)}</li>' for note in notes)}</ul>" if notes else ""
    return f"<details><summary>{len(notes)} notes</summary>{items}</details>" if notes[_NOTES_SHOWN:] else items


def _answers(runs: Sequence[ComparedRun]) -> str:
    """Returns HTML with each run's first prompts, and its answers at the first, a middle and the last step with any."""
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
            title = f"Answers of {run.title}" if len(runs) > 1 else "Answers"
            sections.append(f'<h2>{escape(title)}</h2><div class="answers">{table}</div>')
    return "".join(sections)


def _bars(runs: Sequence[ComparedRun], bars: dict[int, tuple[float, str]], caption: str) -> str:
    """Returns a bar chart as HTML. `bars` has each bar's length and text, by its run's place in `runs`."""
    longest = max(length for length, _ in bars.values()) or 1
    rows = (
        f'<div data-run="{number}"><span>{escape(runs[number].title)}</span><span><i style="width: '
        f'{_LONGEST_BAR_PERCENT * length / longest:.1f}%; background: {style_of(number)[0]}"></i>{text}</span></div>'
        for number, (length, text) in bars.items()
    )
    return f'<p>{escape(caption)}</p><div class="bars">{"".join(rows)}</div>'


def _throughput(runs: Sequence[ComparedRun]) -> str:
    by_unit: dict[str, dict[int, tuple[float, str]]] = {}
    for number, run in enumerate(runs):
        if (speed := run.result.speed) and (spread := run.result.speed_spread):
            text = "{} ({} to {})".format(*map(readable_speed, (speed, spread["p25"], spread["p75"])))
            by_unit.setdefault(run.config.unit, {})[number] = speed, text
    caption = "per second per device: the median after warm-up, and its quartiles"
    charts = "".join(_bars(runs, bars, f"{unit.capitalize()} {caption}") for unit, bars in by_unit.items())
    return charts and f"<h2>Throughput</h2>{charts}"


def _memory(runs: Sequence[ComparedRun]) -> str:
    bars = {}
    for number, run in enumerate(runs):
        peak, capacity = run.result.peak_memory_gib or 0, run.config.hw.memory_gib
        bars[number] = peak, f"{peak:.2f}" + (f" of {capacity:.0f}" if capacity else "")
    return f"<h2>Peak memory</h2>{_bars(runs, bars, 'GiB on the rank with the highest peak')}"


def _scaling(axes: Axes, series: dict[str, list[ComparedRun]]) -> None:
    curves = []
    for runs in series.values():
        curves += axes.plot([run.config.nodes for run in runs], [run.scaling_efficiency or 0 for run in runs], "o-")
    nodes = sorted({run.config.nodes for runs in series.values() for run in runs})
    axes.axhline(1, color="grey", linestyle=":")
    axes.set_xscale("log", base=2)
    axes.set_xticks(nodes, list(map(str, nodes)))
    axes.set(xlabel="nodes", ylabel="speed per device, against fewest nodes", ylim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid()
    if any(series):
        legend_beside(axes, curves, list(series))
