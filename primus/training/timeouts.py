"""Gives every process group the timeout of the job's default group."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def world_timeout() -> timedelta:
    world: Any = dist.distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))
    return world.options._timeout


def use_world_timeout(groups: Iterable[dist.ProcessGroup]) -> None:
    """Gives the groups the world's timeout. A mesh's ten minutes would end a hang before the watchdog reports it."""
    for group in groups:
        dist.distributed_c10d._set_pg_timeout(world_timeout(), group)
