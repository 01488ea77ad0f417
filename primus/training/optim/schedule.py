"""The learning rate of each step, by the same warmup-stable-decay schedule as TorchTitan's. It imports no torch."""

import math

from primus.config.schema import RunConfig


def decay_steps(config: RunConfig) -> int:
    """Returns the number of steps, at the end of the run, over which the rate decays."""
    optimizer, steps = config.optimizer, config.train.steps
    after_warmup = max(0, steps - optimizer.warmup_steps)
    return after_warmup if optimizer.decay_ratio is None else min(after_warmup, round(steps * optimizer.decay_ratio))


def learning_rate(config: RunConfig, steps_done: int) -> float:
    """Returns the rate of the step that follows `steps_done` steps."""
    optimizer, steps, decay = config.optimizer, config.train.steps, decay_steps(config)
    if steps_done < (warmup := min(optimizer.warmup_steps, steps)):
        return optimizer.lr * (steps_done + 1) / warmup
    if steps_done <= steps - decay:
        return optimizer.lr
    progress = (steps_done - (steps - decay)) / decay
    left = {"linear": 1 - progress, "sqrt": 1 - math.sqrt(progress), "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return optimizer.lr * (optimizer.min_lr_factor + (1 - optimizer.min_lr_factor) * left[optimizer.decay_shape])
