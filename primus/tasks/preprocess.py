"""`task=preprocess`: fills the cache of tokens or latents, and trains nothing."""

import dataclasses
import time
from typing import Any

from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

from primus.config.schema import Config, RunConfig
from primus.errors import Refusal
from primus.plan.estimate import Plan
from primus.plugins import source_of, task_of
from primus.runs.events import announce
from primus.runs.folder import RunFolder
from primus.tasks import Task, prepare_data_on_rank
from primus.terminal import LINE_SECONDS, Output
from primus.weights.source import download
from primus.worker.rank import Rank


class Preprocessing(Task):
    name, only_prepares = "preprocess", True

    def needs_ranks(self, config: Config) -> bool:
        return source_of(config).preprocesses_on == "ranks"

    def resolve_inputs(self, config: RunConfig, given: frozenset[str]) -> tuple[RunConfig, list[str]]:
        if not source_of(config).preprocesses_on:
            raise Refusal(
                f"data={config.data.name} has nothing to preprocess. Use data=text or data=video, with data.path."
            )
        return super().resolve_inputs(config, given)

    def prepare(self, config: RunConfig, folder: RunFolder, rank: int) -> None:
        if tokens := prepare_data_on_rank(config, folder, rank):
            announce(folder, f"The cache holds {tokens:,} tokens.")
        download(config, with_weights=False)

    def run(self, rank: Rank) -> None:
        rank.encode()

    def answers_here(self, config: Config) -> bool:
        return not config.needs_ranks and config.uses_this_python and not config.dry_run

    def answer(self, plan: Plan, output: Output) -> Any:
        return tokenise(plan.config, output)


def tokenise(config: RunConfig, output: Output) -> dict[str, Any] | None:
    """Fills the token cache here, so that broken text is refused before a folder or a GPU is taken."""
    columns = (TextColumn("tokenising"), BarColumn(), DownloadColumn())
    with Progress(*columns, console=output.console, transient=True, disable=not output.console.is_terminal) as bar:
        task, last_line = bar.add_task("", visible=False), time.monotonic()

        def on_progress(done: int, total: int) -> None:
            nonlocal last_line
            bar.update(task, completed=done, total=total, visible=True)
            if bar.disable and time.monotonic() - last_line > LINE_SECONDS:
                last_line = time.monotonic()
                output.say(f"tokenised {done / max(total, 1):.0%} of {total / 1e6:,.0f} MB")

        summary = source_of(config).prepare(config, on_progress)
    if summary is None:
        return None
    epochs = config.train.steps * config.global_batch_size / summary.samples
    counts = f"{summary.tokens:,} tokens in {summary.documents:,} documents; the run is {epochs:.3g} epochs"
    output.rows([("text", counts), *(("cache", each) for each in summary.cache_dirs if not task_of(config).trains)])
    for note in summary.notes:
        output.say(note)
    return dataclasses.asdict(summary)
