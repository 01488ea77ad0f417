"""`task=preprocess`: fills the cache of tokens or latents, downloads the weights, and trains nothing."""

import dataclasses
from typing import Any

from primus.config.schema import Config, RunConfig
from primus.errors import Refusal
from primus.plan.estimate import Plan
from primus.plugins import source_of, task_of
from primus.runs.events import announce
from primus.runs.folder import RunFolder
from primus.tasks import Task, prepare_data_on_rank
from primus.terminal import Output, tokenising
from primus.weights.downloads import Downloads, needed_from_the_hub
from primus.worker.rank import Rank
from primus.worker.startup.downloads import download_together

_SHOWN_CHARS = 200


class Preprocessing(Task):
    name, only_prepares = "preprocess", True

    def needs_ranks(self, config: Config) -> bool:
        return source_of(config).preprocesses_on == "ranks"

    def takes_all_cores(self, config: Config) -> bool:
        return source_of(config).tokenises_by_file and not config.runs_here

    def processes(self, config: RunConfig) -> tuple[int, int]:
        return (config.nodes, 1) if self.takes_all_cores(config) else super().processes(config)

    def resolve_inputs(self, config: RunConfig, given: frozenset[str]) -> tuple[RunConfig, list[str]]:
        config, notes = super().resolve_inputs(config, given)
        if not (source_of(config).preprocesses_on or needed_from_the_hub(config)):
            raise Refusal(
                f"data={config.data.name} has nothing to preprocess, and no weights on the Hub are named. "
                "Use data=text, tokens, chat or video."
            )
        return config, notes

    def prepare(self, config: RunConfig, folder: RunFolder, rank: int) -> None:
        if (tokens := prepare_data_on_rank(config, folder, rank)) and rank == 0:
            announce(folder, f"The cache holds {tokens:,} tokens.")
        download_together(config, folder, rank)

    def run(self, rank: Rank) -> None:
        rank.encode()

    def answers_here(self, config: Config) -> bool:
        return not config.needs_ranks and config.uses_this_python and not config.dry_run

    def answer(self, plan: Plan, output: Output) -> Any:
        from primus.data.cache.store import keep_for_a_run  # with numpy

        summary = tokenise(plan.config, output)
        keep_for_a_run(summary["cache_dirs"] if summary else ())
        Downloads(output.say, output.warn).fetch(plan.config)
        output.rows(("cached", str(files)) for files in needed_from_the_hub(plan.config))
        return summary


def tokenise(config: RunConfig, output: Output) -> dict[str, Any] | None:
    """Fills the token cache in this process, shows what it holds, and returns that summary.

    Broken text is therefore refused before a folder or a GPU is taken.
    """
    with tokenising(output) as on_progress:
        summary = source_of(config).prepare(config, on_progress)
    if summary is None:
        return None
    task, samples = task_of(config), (config.train.steps - config.branch.step) * config.global_batch_size
    if summary.trained_tokens is None:
        rows = {"text": f"{summary.tokens:,} tokens in {summary.documents:,} documents"}
    else:
        kind = "pairs" if source_of(config).objective else "chats"
        rows = {
            kind: f"{summary.documents:,}, of {summary.tokens:,} tokens; {summary.trained_tokens:,} count in the loss",
            "samples": f"{summary.samples:,} of {'up to ' * config.data.group_by_length}{config.train.seq_len} tokens, "
            f"{summary.padding:.1%} padding",
        }
        rows[kind] += f"; {summary.held_out_documents:,} held out" if summary.held_out_documents else ""
    if task.trains or (task.only_prepares and config.train.epochs is None):
        epochs = samples / summary.samples if summary.samples else 0
        rows[[*rows][-1]] += f"; the {'branch' if config.branch.parent else 'run'} is {epochs:.3g} epochs"
    output.rows([*rows.items(), *(("cache", each) for each in summary.cache_dirs if task.only_prepares)])
    for note in summary.notes:
        output.say(note)
    if task.only_prepares and summary.examples:
        output.say("\nThe first conversations, with what is trained on in [[brackets]]:", "bold")
        for runs in summary.examples:
            output.say()
            output.highlighted((_shortened(text), is_trained) for text, is_trained in runs)
    return dataclasses.asdict(summary)


def _shortened(text: str) -> str:
    return text if len(text) <= 3 * _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]} ... {text[-_SHOWN_CHARS:]}"
