"""The memory of the fused loss with its GEMMs in FP8. Imports no torch."""

from primus.config.schema import RunConfig


def fp8_loss_peak(config: RunConfig, tokens: int, rows: int, vocab: int, item: int) -> float:
    """Returns the most bytes that the loss has allocated, if it takes `tokens` in chunks of `rows`."""
    dim, chunk = config.model.dim, min(tokens, rows) * vocab
    weight, gradient = vocab * dim, 0 if config.lora.rank else vocab * dim
    value, table = (4, 4) if config.on_cpu else (1, 2)  # a GPU has the weight in both layouts, and a CPU in float32
    summed = 4 * gradient * (tokens > rows)
    eager = 0 if config.train.compile else 8  # two float32 temporaries, in a cast or in the softmax
    in_chunk = summed + chunk * value + max(chunk * (item + eager), gradient * item)
    return weight * table + tokens * dim * item + max(in_chunk, weight * eager)
