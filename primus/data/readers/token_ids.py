"""Arrays of token ids, and the bit that marks where a document starts."""

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.integer]
"""An array of token ids. A sample has `seq_len + 1` of them, since its inputs and labels are one token apart."""
DOCUMENT_START = 2**31
"""The bit that is set in the id of a document's first token, where documents are isolated."""


def with_starts_after(eos_id: int, tokens: Tokens) -> Tokens:
    """Returns a copy of the tokens with `DOCUMENT_START` set on each token that follows an end token."""
    marked = tokens.astype(np.uint32)
    marked[1:][marked[:-1] % DOCUMENT_START == eos_id] |= DOCUMENT_START
    return marked
