"""The learning rate of a step, for the engines that bring no schedule. It equals TorchTitan's."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from primus.config.schema import RunConfig


def learning_rate(config: RunConfig, steps_done: int) -> float:
    """Of the step that comes next."""
    optimizer, steps = config.optimizer, config.train.steps
    warmup = min(optimizer.warmup_steps or 0, steps)
    if steps_done < warmup:
        return optimizer.lr * (steps_done + 1) / warmup
    decay = steps - warmup
    if optimizer.decay_ratio is not None:
        decay = min(decay, round(steps * optimizer.decay_ratio))
    if steps_done <= steps - decay:
        return optimizer.lr
    progress = (steps_done - (steps - decay)) / decay
    left = {"linear": 1 - progress, "sqrt": 1 - math.sqrt(progress), "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return optimizer.lr * (optimizer.min_lr_factor + (1 - optimizer.min_lr_factor) * left[optimizer.decay])


def wait_as_long_as_the_world(groups: Iterable[dist.ProcessGroup]) -> None:
    """A mesh's groups give up after ten minutes, and it is for the watchdog to call a run hung."""
    world: Any = dist.distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))
    for group in groups:
        dist.distributed_c10d._set_pg_timeout(world.options._timeout, group)
