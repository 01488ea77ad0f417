"""Made-up tokens that need no file or network, and that a model can learn.

A sample counts upwards, and at random places jumps to a random token, mostly a low one. The skew is
learnt within a few steps and the counting after that. The jumps cannot be, so the loss never nears 0.
"""

from functools import partial

import numpy as np

from primus.config.schema import RunConfig
from primus.data.loaders import Corpus, Tokens, identify

JUMP_CHANCE = 0.25
TRAINING, HELD_OUT = range(2)


def mock_corpus(config: RunConfig) -> Corpus:
    return Corpus(
        training_sample=partial(_sample, config, TRAINING),
        held_out_sample=partial(_sample, config, HELD_OUT),
        n_held_out=config.eval.samples,
        identity=identify(config, "mock-1", {"model.vocab_size": config.model.vocab_size}),
    )


def _sample(config: RunConfig, stream: int, index: int) -> Tokens:
    vocab_size = config.model.vocab_size
    places = np.arange(config.train.seq_len + 1)
    coin, height = np.random.default_rng([config.seed, stream, index]).random((2, len(places)))
    targets = (vocab_size ** (height**2)).astype(np.int64) - 1
    last_jump = np.maximum.accumulate(np.where(coin < JUMP_CHANCE, places, 0))
    return (targets[last_jump] + places - last_jump) % vocab_size
