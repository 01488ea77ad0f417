"""Arrays of token ids, and the bit that marks where a document starts."""

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.integer]
"""A run of token ids. A sample is `seq_len + 1` of them: inputs and labels, one token apart."""
DOCUMENT_START = 2**31
"""A bit in the id of a document's first token, where documents are isolated."""


def with_starts_after(eos_id: int, tokens: Tokens) -> Tokens:
    marked = tokens.astype(np.uint32)
    marked[1:][marked[:-1] % DOCUMENT_START == eos_id] |= DOCUMENT_START
    return marked
