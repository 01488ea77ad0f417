"""A comparison's figures as people read them, for the terminal and the report alike."""

from collections.abc import Sequence

from primus.runs.changes import describe_changes
from primus.runs.comparison import Run

_COLUMNS = {
    "steps_done": ("steps", "{:,}"),
    "final_loss": ("loss", "{:.4f}"),
    "eval_loss": ("held out", "{:.4f}"),
    "tokens_per_second_per_device": ("tokens/s/device", "{:,.0f}"),
    "samples_per_second_per_device": ("samples/s/device", "{:.4g}"),
    "tflops_per_device": ("TFLOP/s", "{:.4g}"),
    "mfu": ("MFU", "{:.1%}"),
    "peak_memory_gib": ("peak GiB", "{:.2f}"),
    "scaling_efficiency": ("scaling", "{:.0%}"),
    "verdict": ("verdict", "{}"),
    "peak_busbw_gb_s": ("peak busbw GB/s", "{:.4g}"),
    "communication_seconds": ("communication s/step", "{:.3g}"),
}


def readable_speed(speed: float) -> str:
    """Tokens come by the thousand each second, and a clip may take a minute."""
    return f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"


def readable_rows(runs: Sequence[Run]) -> list[list[str]]:
    """The headings, then a row for each run. A figure that no run has is left out."""
    figures = [run.row for run in runs]
    shown = {name: column for name, column in _COLUMNS.items() if any(row.get(name) is not None for row in figures)}
    rows = [["run", *runs[0].settings, "status", *(heading for heading, _ in shown.values())]]
    for run, row in zip(runs, figures, strict=True):
        cells = ["" if row.get(name) is None else form.format(row[name]) for name, (_, form) in shown.items()]
        rows.append([run.name, *run.settings.values(), run.result.marked_status, *cells])
    return rows


def footnotes(runs: Sequence[Run]) -> list[str]:
    notes = []
    for run in runs:
        remarks = [run.result.reason] if run.result.reason else []
        remarks += [*run.result.notes, *describe_changes(run.result.changes)]
        remarks += ["its expert routing was forced to be even"] * run.result.even_routing
        remarks += ["its FP8 was emulated on a CPU"] * bool(run.result.engine.get("fp8_emulated"))
        notes += [f"{run.name}: {remark}" for remark in remarks]
    return notes
