"""The process groups that a backend makes for its layout."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist


def wait_as_long_as_the_world(groups: Iterable[dist.ProcessGroup]) -> None:
    """A mesh's groups give up after ten minutes, and it is for the watchdog to call a run hung."""
    world: Any = dist.distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))
    for group in groups:
        dist.distributed_c10d._set_pg_timeout(world.options._timeout, group)
