"""Tokenises local text before a run starts, and shows how far that is."""

import dataclasses
import time
from typing import Any

from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

from primus.cli.follow import LINE_SECONDS
from primus.config.schema import RunConfig
from primus.terminal import Output


def tokenise(config: RunConfig, output: Output) -> dict[str, Any] | None:
    """Fills the token cache here, so that broken text is refused before a folder or a GPU is taken."""
    if config.data.kind in ("mock", "video") or config.is_diagnostic:
        return None
    from primus.data.prepare import prepare_data

    columns = (TextColumn("tokenising"), BarColumn(), DownloadColumn())
    with Progress(*columns, console=output.console, transient=True, disable=not output.console.is_terminal) as bar:
        task, last_line = bar.add_task("", visible=False), time.monotonic()

        def on_progress(done: int, total: int) -> None:
            nonlocal last_line
            bar.update(task, completed=done, total=total, visible=True)
            if bar.disable and time.monotonic() - last_line > LINE_SECONDS:
                last_line = time.monotonic()
                output.say(f"tokenised {done / max(total, 1):.0%} of {total / 1e6:,.0f} MB")

        summary = prepare_data(config, on_progress)
    if summary is None:
        return None
    epochs = config.train.steps * config.global_batch_size / summary.samples
    counts = f"{summary.tokens:,} tokens in {summary.documents:,} documents; the run is {epochs:.3g} epochs"
    output.rows([("text", counts), *(("cache", each) for each in summary.cache_dirs if config.task != "train")])
    for note in summary.notes:
        output.say(note)
    return dataclasses.asdict(summary)
