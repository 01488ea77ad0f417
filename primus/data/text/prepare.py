"""Gets local text or tokens ready: tokenises what is not yet cached, and sets the held-out tokens apart."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from primus.config.schema import Config
from primus.data.base import DataSummary, OnProgress
from primus.data.cache.shards import Concatenation
from primus.data.cache.store import CHECKSUMS, IN_PARTS, joined_hash
from primus.data.conversations.hints import lacks_its_prompts
from primus.data.readers.discovery import Source
from primus.data.readers.megatron import indexed_shards
from primus.data.readers.token_ids import DOCUMENT_START, Tokens, with_starts_after
from primus.data.readers.token_records import require_in_vocabulary
from primus.data.text import cache
from primus.data.text.parts import Part
from primus.data.text.sources import eval_source, training_sources
from primus.data.text.workers import build_parts
from primus.errors import Refusal
from primus.hardware.host import usable_cores


@dataclass(frozen=True)
class TokenisedText:
    """A source's tokens, divided into a range to train on and a range to hold out. The two do not overlap."""

    source: Source
    tokens: Concatenation
    documents: int
    fingerprint: str
    training: range
    held_out: range = range(0)
    folder: Path | None = None
    """The text's folder in the token cache, or None if its files are read in place."""
    is_in_parts: bool = False
    notes: Sequence[str] = ()

    def sample(self, start: int, stop: int, *, isolated: bool, eos_id: int | None) -> Tokens:
        """Returns a range of the tokens. Starts of documents are marked only if documents are `isolated`.

        With an `eos_id`, a document also starts after each such token.
        """
        tokens = self.tokens.read(start, stop)
        if not isolated:
            return tokens % DOCUMENT_START
        return tokens if eos_id is None else with_starts_after(eos_id, tokens)


def summarise(config: Config, texts: list[TokenisedText], evaluation: TokenisedText | None) -> DataSummary:
    everything = [*texts, evaluation] if evaluation else texts
    seq_len = config.train.seq_len
    return DataSummary(
        files=sum(len(text.source.files) for text in texts),
        documents=sum(text.documents for text in texts),
        tokens=sum(len(text.tokens) for text in texts),
        samples=sum(count_samples(text.training, seq_len) for text in texts),
        held_out_samples=sum(count_samples(text.held_out, seq_len) for text in everything),
        cache_dirs=tuple(str(text.folder) for text in everything if text.folder),
        notes=tuple(note for text in everything for note in _notes(text, config.data.field)),
        left_out=tuple(str(file) for text in everything for file in text.source.left_out),
    )


def prepare_texts(
    config: Config, sources: Sequence[Source], on_progress: OnProgress = lambda done, total: None
) -> tuple[list[TokenisedText], TokenisedText | None]:
    """Returns the texts of the sources, with their holdouts set apart, and the text of `data.eval_path` if there is
    one.
    """
    evaluation = eval_source(config.data)
    if not evaluation:
        return [_with_holdout(config, text) for text in tokenised(config, sources, on_progress)], None
    *texts, for_evaluation = tokenised(config, [*sources, evaluation], on_progress)
    if any(text.fingerprint == for_evaluation.fingerprint for text in texts):
        raise Refusal(f"{evaluation} has the same text as data.path. Give text that is not trained on.")
    for text in (*texts, for_evaluation):
        _require_samples(config, text, 1)
    return texts, replace(for_evaluation, training=range(0), held_out=for_evaluation.training)


def count_samples(tokens: range, seq_len: int) -> int:
    """Returns how many samples a range of tokens gives. A sample's last token is the next one's first."""
    return max(0, len(tokens) - 1) // seq_len


def missing_parts(config: Config, sources: Sequence[Source]) -> list[Part]:
    return [part for each in sources if not each.is_indexed for part in cache.missing_parts(config.data, each)]


def tokenised(
    config: Config, sources: Sequence[Source], on_progress: OnProgress = lambda *_: None
) -> list[TokenisedText]:
    """Returns each source as tokens, with nothing held out, after tokenising what the cache lacks."""
    parts = missing_parts(config, sources)
    total = sum(part.bytes for part in parts)
    build_parts(config.data, parts, config.data.workers or usable_cores(), lambda done: on_progress(done, total))
    return [_in_place(config, source) if source.is_indexed else _cached(config, source) for source in sources]


def _cached(config: Config, source: Source) -> TokenisedText:
    folder, index = cache.assemble(config.data, source)
    if highest := index.details.get("highest"):
        require_in_vocabulary(config, *highest)
    tokens, in_parts = Concatenation(cache.shards_of(folder, index)), index.format_version == IN_PARTS
    text = TokenisedText(source, tokens, index.documents, index.sha256, range(index.tokens))
    return replace(text, folder=folder, is_in_parts=in_parts, notes=index.notes)


def _in_place(config: Config, source: Source) -> TokenisedText:
    settings = {"vocab_size": config.model.vocab_size, "marks_documents": config.isolates_documents}
    shards = [replace(each, **settings) for each in indexed_shards(source)]  # type: ignore[arg-type]
    fingerprint = joined_hash(each.fingerprint for each in shards)
    tokens = Concatenation(shards)
    return TokenisedText(source, tokens, sum(each.documents for each in shards), fingerprint, range(len(tokens)))


def _with_holdout(config: Config, text: TokenisedText) -> TokenisedText:
    """Holds out the end of a text: the fraction `data.holdout` of it, and at least one sample."""
    _require_samples(config, text, 2 if config.data.holdout else 1)
    if not config.data.holdout:
        return text
    tokens, held_out = text.training, _held_out_tokens(config, text)
    return replace(text, training=tokens[:-held_out], held_out=tokens[-held_out:])


def _held_out_tokens(config: Config, text: TokenisedText) -> int:
    fraction, sample = 0 if config.data.eval_path else config.data.holdout, config.train.seq_len + 1
    return min(max(sample, round(len(text.tokens) * fraction)), len(text.tokens) - sample) if fraction else 0


def would_hold_out_seen(config: Config, parent: Config, position: dict[str, Any]) -> bool:
    """Returns whether the ends that a branch holds out reach into text that its parent trained on, or may have."""
    parent_files = set[Path]()
    with suppress(Refusal):  # the parent's files may be gone, or have moved
        parent_files = {file.resolve() for source in training_sources(parent.data) for file in source.files}
    read = {key.partition("/")[0] for key in position.get("consumed", ())}
    for source in training_sources(config.data):
        is_shared = any(file.resolve() in parent_files for file in source.files)
        if not config.runs_here and missing_parts(config, [source]):  # a login node should not tokenise
            leaks = is_shared
        elif (text := tokenised(config, [source])[0]).fingerprint in read or (is_shared and not read):
            leaks = _held_out_tokens(config, text) > _held_out_tokens(parent, text)
        else:
            leaks = is_shared
        if leaks:
            return True
    return False


def _require_samples(config: Config, text: TokenisedText, count: int) -> None:
    needed = count * (config.train.seq_len + 1)
    if len(text.tokens) < needed:
        what = "one sample" if count == 1 else "one sample to train on and one to hold out"
        longest = len(text.tokens) // count - 1
        raise Refusal(
            f"{text.source} has {len(text.tokens):,} tokens, and it takes {needed:,} to make {what} at "
            f"train.seq_len={config.train.seq_len}. Add text"
            + (f", or use train.seq_len={longest} or less." if longest else ".")
        )


def _notes(text: TokenisedText, field: str | None) -> list[str]:
    notes = [*text.source.notes(), *text.notes]
    if text.folder and lacks_its_prompts(text.source.files[0], field):
        notes.append(
            f"{text.source}: data.field={field} takes the answers without their prompts. data=chat takes both."
        )
    if text.folder and not (text.is_in_parts or (text.folder / CHECKSUMS).exists()):
        notes.append(f"{text.folder} has no checksums and cannot be given any, so damage to it would go unnoticed.")
    return notes
