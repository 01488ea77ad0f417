"""Cuts tokenised sources into numbered samples."""

import bisect
import itertools
from collections.abc import Sequence

from primus.config.schema import Config
from primus.data.readers.token_ids import Tokens
from primus.data.text.prepare import TokenisedText, count_samples
from primus.data.tokenizer import tokenizer_of
from primus.plugins import source_of


def document_end(config: Config) -> int | None:
    """Returns the id that ends a document, if documents are isolated and the tokenizer is known."""
    is_known = config.isolates_documents and source_of(config).knows_tokenizer(config.data)
    return tokenizer_of(config.data).eos_id if is_known else None


class TextDataset:
    """The training or held-out samples of some texts, numbered through.

    A sample's last token is the next one's first.
    """

    def __init__(
        self, config: Config, texts: Sequence[TokenisedText], eos_id: int | None, *, held_out: bool = False
    ) -> None:
        self.texts, self._config, self._eos_id = texts, config, eos_id
        self._ranges = [text.held_out if held_out else text.training for text in texts]
        self.counts = [count_samples(each, config.train.seq_len) for each in self._ranges]
        self._starts = [0, *itertools.accumulate(self.counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Tokens:
        (text, number), seq_len = self.locate(index), self._config.train.seq_len
        start, isolated = self._ranges[text][number * seq_len], self._config.isolates_documents
        return self.texts[text].sample(start, start + seq_len + 1, isolated=isolated, eos_id=self._eos_id)

    def locate(self, index: int) -> tuple[int, int]:
        """Returns which text has a sample, and the sample's number within that text."""
        text = bisect.bisect_right(self._starts, index) - 1
        return text, index - self._starts[text]

    def spread(self, most: int) -> list[Tokens]:
        """Returns up to `most` samples, evenly spaced so that they represent the whole."""
        count = min(most, len(self))
        return [self[number * len(self) // count] for number in range(count)]
