"""Gets conversations ready: tokenises what is not yet cached, and summarises the result."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from primus.config.schema import Config
from primus.data.base import DataSummary, OnProgress
from primus.data.cache.store import intact_index
from primus.data.chat import cache
from primus.data.chat.cache import TokenisedChats
from primus.data.chat.encoding import Entry, named
from primus.data.chat.packing import Examples
from primus.data.chat.pinning import required_template
from primus.data.chat.tokenizer import ChatTokenizer
from primus.data.readers.discovery import Source
from primus.data.text.sources import eval_source
from primus.errors import Refusal

_SHOWN = 3
"""How many conversations a summary shows."""


def prepare_examples(config: Config, sources: Sequence[Source], train_on: str, on_progress: OnProgress) -> Examples:
    """Returns the examples of the sources and of `data.eval_path`, after tokenising what the cache lacks."""
    data, template, n_sides = config.data, required_template(config), 2 if train_on == "completion" else 1
    everything = [*sources, *filter(None, [eval_source(data)])]
    folders = [cache.cache_folder(data, source, template, train_on) for source in everything]
    indexes = list(map(intact_index, folders))
    unread = [() if index else source.files for source, index in zip(everything, indexes, strict=True)]
    sizes = [sum(file.stat().st_size for file in files) for files in unread]

    def report(before: int, bytes_read: int) -> None:
        on_progress(min(before + bytes_read, sum(sizes)), sum(sizes))

    chats, starts = [], itertools.accumulate(sizes, initial=0)
    for source, folder, found, before in zip(everything, folders, indexes, starts, strict=False):
        build = partial(cache.build, data, source, template, train_on, on_bytes_read=partial(report, before))
        tokenised = TokenisedChats(source, folder, found or build(0))
        # Conversations of many turns were only estimated. If some may fit, the source is built again with those
        # rendered. The limit is the largest such estimate, so that nearby values of `train.seq_len` share a cache.
        least = tokenised.counts[Entry._fields.index("unrendered")].reshape(-1, n_sides).sum(1)
        if render_limit := int(least[least <= config.train.seq_len].max(initial=0)):
            larger_folder = cache.cache_folder(data, source, template, train_on, render_limit)
            tokenised = TokenisedChats(source, larger_folder, intact_index(larger_folder) or build(render_limit))
        chats.append(tokenised)
    training, evaluation = chats[: len(sources)], chats[-1] if data.eval_path else None
    if evaluation and any(each.index.sha256 == evaluation.index.sha256 for each in training):
        raise Refusal(
            f"{evaluation.source} has the same conversations as data.path. Give some that are not trained on."
        )
    return Examples(config, training, evaluation, n_sides)


def summarise(examples: Examples) -> DataSummary:
    config, sources, (training, held_out) = examples.config, examples.sources, examples.split
    counted, rows = [*training, *(() if config.data.eval_path else held_out)], examples.training_rows
    tokenizer = ChatTokenizer(config.data, required_template(config))
    places = examples.too_long()
    notes = [note for each in sources for note in (*each.source.notes(), *each.index.notes)]
    if places:
        what = "pairs, whose two conversations together are" if examples.n_sides == 2 else "conversations, which are"
        notes.append(
            f"Left out {len(places):,} of {len(examples.record_sizes):,} {what} too long for train.seq_len="
            f"{config.train.seq_len}: {named(places)}. The longest takes {examples.record_sizes.max():,}."
        )
    left_out = [str(item) for each in sources for item in (*each.source.left_out, *each.places("left_out"))]
    shown = [tokens for number in training[:_SHOWN] for tokens in examples.conversations(number)]
    return DataSummary(
        files=sum(len(each.source.files) for each in examples.training_sources),
        documents=len(np.unique(examples.records[counted])),
        tokens=int(examples.sizes[counted].sum()),
        samples=len(rows),
        held_out_samples=len(examples.rows(held_out)),
        cache_dirs=tuple(str(each.folder) for each in sources),
        notes=(*notes, *_stop_notes(tokenizer)),
        left_out=(*left_out, *places),
        trained_tokens=int(examples.trained[counted].sum()),
        held_out_documents=0 if config.data.eval_path else len(np.unique(examples.records[held_out])),
        padding=examples.padding(),
        examples=tuple(map(tokenizer.runs_of_text, shown[: _SHOWN + examples.n_sides - 1])),
    )


def _stop_notes(tokenizer: ChatTokenizer) -> list[str]:
    """Warns if answers end with a text that is not a single token."""
    stop, way_out = tokenizer.stop, f"data.chat_template=plain ends them with {tokenizer.eos}."
    if tokenizer.engine.token_to_id(stop) is None:
        return [f"Answers end with {stop}, which is no single token here, so other programs may not stop. {way_out}"]
    return []
