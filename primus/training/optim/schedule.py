"""The learning rate of each step, by the same warmup-stable-decay schedule as TorchTitan's. Imports no torch."""

import math

from primus.config.schema import RunConfig


def decay_steps(config: RunConfig) -> int:
    """How many of the last steps decay."""
    optimizer, steps = config.optimizer, config.train.steps
    after_warmup = max(0, steps - optimizer.warmup_steps)
    return after_warmup if optimizer.decay_ratio is None else min(after_warmup, round(steps * optimizer.decay_ratio))


def learning_rate(config: RunConfig, steps_done: int) -> float:
    """The next step's."""
    optimizer, steps, decay = config.optimizer, config.train.steps, decay_steps(config)
    if steps_done < (warmup := min(optimizer.warmup_steps, steps)):
        return optimizer.lr * (steps_done + 1) / warmup
    if steps_done <= steps - decay:
        return optimizer.lr
    progress = (steps_done - (steps - decay)) / decay
    left = {"linear": 1 - progress, "sqrt": 1 - math.sqrt(progress), "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return optimizer.lr * (optimizer.min_lr_factor + (1 - optimizer.min_lr_factor) * left[optimizer.decay_shape])
