"""Encodes documents, and puts the tokenizer's markers between them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from primus.data.readers.documents import Piece
from primus.data.readers.token_ids import Tokens
from primus.data.tokenizer import Tokenizer

BATCH_CHARS = 2**20
BATCH_PIECES = 4096


@dataclass
class Ends:
    """How a run of documents begins and ends, which decides how its tokens join those before and after it."""

    opens_with_eos: bool | None = None
    """Whether the first document's text starts with the end token. It is None until there is a document."""
    adds_eos: bool = False
    """Whether an end token was added after the last document."""


def encode_documents(tokenizer: Tokenizer, pieces: Iterable[Piece], ends: Ends | None = None) -> Iterator[Tokens]:
    """Yields the tokens of the documents, each as `[bos] tokens eos`, a batch of pieces at a time.

    A marker that the text already has is not added again. `ends` is filled in on the way.
    """
    opening, eos = np.array(tokenizer.opening, np.uint32), np.array([tokenizer.eos_id], np.uint32)
    needs_eos, ends = False, ends or Ends()
    for batch in _batches(piece for piece in pieces if piece.text):
        parts: list[Tokens] = []
        encoded = tokenizer.encode([piece.context + piece.text for piece in batch])
        for piece, tokens in zip(batch, encoded, strict=True):
            if piece.context:
                parts.append(_without_context(tokenizer, piece, tokens))
            else:
                first = tokens[0] if tokenizer.eos_text and len(tokens) else None
                if ends.opens_with_eos is None:
                    ends.opens_with_eos = bool(first == tokenizer.eos_id)
                if needs_eos and first != tokenizer.eos_id:
                    parts.append(eos)
                parts += [tokens] if first in tokenizer.opening[:1] else [opening, tokens]
            needs_eos = not _ends_with_eos(tokenizer, piece, tokens)
        yield np.concatenate(parts)
    if needs_eos:
        ends.adds_eos = True
        yield eos


def _ends_with_eos(tokenizer: Tokenizer, piece: Piece, tokens: Tokens) -> bool:
    """Returns whether a piece ends with the end token.

    White space may follow, since chat templates put a line break there.
    """
    ending = tokenizer.eos_text
    return bool(ending and (piece.context + piece.text).rstrip().endswith(ending) and tokenizer.eos_id in tokens)


def _without_context(tokenizer: Tokenizer, piece: Piece, tokens: Tokens) -> Tokens:
    """Removes the context's tokens from the start of a piece's.

    A piece is encoded behind its context because some tokenizers put a space before any text.
    """
    (context,) = tokenizer.encode([piece.context])
    if np.array_equal(tokens[: len(context)], context):
        return tokens[len(context) :]
    # A token spans the cut, so dropping the context's tokens would lose text.
    return tokenizer.encode([piece.text])[0]


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    chars = 0
    for piece in pieces:
        batch.append(piece)
        chars += len(piece.text)
        if chars >= BATCH_CHARS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch
