"""Gets local text ready: tokenises what is not yet cached, and sets the held-out tokens apart."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from primus.config.schema import Config
from primus.data import OnProgress
from primus.data.conversations import lacks_its_prompts
from primus.data.files import Source, eval_source
from primus.data.loaders import Tokens
from primus.data.text import cache
from primus.data.token_store import Blocks, Index, map_tokens, whole_index
from primus.errors import Refusal
from primus.plugins import source_of


@dataclass(frozen=True)
class DataSummary:
    """The counts are those of `data.path`, including what `data.holdout` takes from it."""

    files: int
    documents: int
    tokens: int
    samples: int
    """Training samples in one pass over every source."""
    held_out_samples: int
    """How many there are; an evaluation takes at most `eval.samples`."""
    cache_dirs: tuple[str, ...]
    notes: tuple[str, ...]
    """What the user should be told."""
    left_out: tuple[str, ...] = ()
    """Every file that was found and not used, and every conversation."""
    trained_tokens: int | None = None
    """Of chats, in which only some count in the loss."""
    padding: float | None = None
    """The share of the training samples that no conversation fills."""
    examples: tuple[tuple[tuple[str, bool], ...], ...] = ()
    """A few conversations, as runs of text that are each trained on or not."""


@dataclass(frozen=True)
class Text:
    """A tokenised source. Both runs of tokens are views of its cache, and they share none."""

    source: Source
    folder: Path
    index: Index
    training: Tokens
    held_out: Tokens
    blocks: Blocks


def prepare_data(config: Config, on_progress: OnProgress) -> DataSummary | None:
    """Calls `on_progress(bytes done, bytes in all)` only while it tokenises."""
    return source_of(config).prepare(config, on_progress)


def summarise(config: Config, texts: list[Text], evaluation: Text | None) -> DataSummary:
    everything = [*texts, evaluation] if evaluation else texts
    seq_len = config.train.seq_len
    return DataSummary(
        files=sum(len(text.source.files) for text in texts),
        documents=sum(text.index.documents for text in texts),
        tokens=sum(text.index.tokens for text in texts),
        samples=sum(count_samples(text.training, seq_len) for text in texts),
        held_out_samples=sum(count_samples(text.held_out, seq_len) for text in everything),
        cache_dirs=tuple(str(text.folder) for text in everything),
        notes=tuple(note for text in everything for note in _notes(text, config.data.field)),
        left_out=tuple(str(file) for text in everything for file in text.source.left_out),
    )


def prepare_texts(
    config: Config, sources: Sequence[Source], on_progress: OnProgress = lambda done, total: None
) -> tuple[list[Text], Text | None]:
    """The texts of those sources, and that of `data.eval_path`."""
    evaluation = eval_source(config.data)
    if not evaluation:
        return [_split(config, text) for text in tokenised(config, sources, on_progress)], None
    *texts, whole = tokenised(config, [*sources, evaluation], on_progress)
    if any(text.index.sha256 == whole.index.sha256 for text in texts):
        raise Refusal(f"{evaluation} has the same text as data.path. Give text that is not trained on.")
    for text in (*texts, whole):
        _require_samples(config, text, 1)
    return texts, replace(whole, training=whole.training[:0], held_out=whole.training)


def count_samples(tokens: Tokens, seq_len: int) -> int:
    return max(0, len(tokens) - 1) // seq_len


def tokenised(config: Config, sources: Sequence[Source], on_progress: OnProgress) -> list[Text]:
    folders = [cache.folder_to_use(config.data, source) for source in sources]
    indexes = [whole_index(folder) for folder in folders]
    sizes = [
        0 if index else sum(file.stat().st_size for file in source.files)
        for source, index in zip(sources, indexes, strict=True)
    ]

    def report(number: int, bytes_read: int) -> None:
        on_progress(sum(sizes[:number]) + bytes_read, sum(sizes))

    texts = []
    for number, (source, folder) in enumerate(zip(sources, folders, strict=True)):
        index = indexes[number] or cache.build(config.data, source, folder, partial(report, number))
        tokens = map_tokens(folder, index)
        texts.append(Text(source, folder, index, tokens, tokens[:0], Blocks(folder, tokens)))
    return texts


def _split(config: Config, text: Text) -> Text:
    """Holds out the end of the text: `data.holdout` of it, and at least one sample."""
    _require_samples(config, text, 2 if config.data.holdout else 1)
    if not config.data.holdout:
        return text
    tokens, sample = text.training, config.train.seq_len + 1
    held_out = min(max(sample, round(len(tokens) * config.data.holdout)), len(tokens) - sample)
    return replace(text, training=tokens[:-held_out], held_out=tokens[-held_out:])


def _require_samples(config: Config, text: Text, count: int) -> None:
    needed = count * (config.train.seq_len + 1)
    if text.index.tokens < needed:
        what = "one sample" if count == 1 else "one sample to train on and one to hold out"
        longest = text.index.tokens // count - 1
        raise Refusal(
            f"{text.source} has {text.index.tokens:,} tokens, and it takes {needed:,} to make {what} at "
            f"train.seq_len={config.train.seq_len}. Add text"
            + (f", or use train.seq_len={longest} or less." if longest else ".")
        )


def _notes(text: Text, field: str | None) -> list[str]:
    notes = [*text.source.notes(), *text.index.notes]
    if lacks_its_prompts(text.source.files[0], field):
        notes.append(
            f"{text.source}: data.field={field} takes the answers without their prompts. data=chat takes both."
        )
    if not text.blocks.can_check:
        notes.append(f"{text.folder} has no checksums and cannot be given any, so damage to it would go unnoticed.")
    return notes
