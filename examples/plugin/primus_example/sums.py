"""A data source: lines such as `27+15=42`, one token for each byte."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from primus import api


class Sums(api.DataSource):
    name = "sums"

    @dataclass(frozen=True)
    class Settings:
        """The keys `plugins.sums.*`."""

        digits: int

    def check(self, config: api.RunConfig, *, offline: bool) -> None:
        digits = api.plugin_settings(config, self.name, self.Settings).digits
        if not 1 <= digits <= 18:
            raise api.Refusal(f"plugins.sums.digits={digits} is out of range. Use 1 to 18.")
        if config.model.vocab_size < 256:
            raise api.Refusal("data=sums has a token for each byte. Use a model.vocab_size of 256 or more.")

    def sample(self, config: api.RunConfig, index: int, *, held_out: bool) -> NDArray[np.uint8]:
        """Returns lines of sums that depend on the seed and the index alone, so a run resumes under any layout."""
        digits, length = api.plugin_settings(config, self.name, self.Settings).digits, config.train.seq_len + 1
        chance = np.random.default_rng([config.seed, int(held_out), index])
        pairs = chance.integers(10**digits, size=(length // len("0+0=0\n") + 1, 2))
        text = "".join(f"{a}+{b}={a + b}\n" for a, b in pairs.tolist())
        return np.frombuffer(text.encode(), np.uint8)[:length]
