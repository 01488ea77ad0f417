"""Keeps what a first step compiles and tunes, so that a requeued job or a sweep's next point can reuse it.

The compiler's own cache is a folder on each node's local disk, and is not safe to share over NFS. So one rank
packs it into a single file in the user's cache, and every rank of a later run unpacks that.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import torch

from primus.config.convert import to_flat
from primus.config.keys import affects
from primus.config.places import user_cache
from primus.config.schema import RunConfig
from primus.config.schema.effects import KERNELS
from primus.hardware.environment import NO_BUFFER_OPS
from primus.io.files import write_atomically
from primus.runs.folder import RunFolder
from primus.worker.world import World

# Choosing an SDPA backend puts these functions in a graph, which torch then traces anew in every run. Caching the
# graph is safe, since their arguments are in the graph too, and so in its key.
_CHOOSE_SDPA = {f"torch.nn.attention.{name}": "1" for name in ("_backend_from_string", "_sdpa_kernel")}


def key_compiler_caches() -> None:
    """Adds the setting that turns Triton's buffer ops off to the keys of the compiler's caches.

    Inductor's caches know nothing of Triton's variables, and would otherwise hand back a kernel built with buffer ops.
    """
    if os.environ.get(NO_BUFFER_OPS.name) == NO_BUFFER_OPS.value:
        tag = f"{os.environ.get('TORCH_COMPILE_CACHE_KEY_TAG', '')} no buffer ops"
        torch.compiler.config.cache_key_tag = tag


class TuningCache:
    """The compiled kernels and TunableOp results of one pipeline stage.

    The cache only saves time, so a file that cannot be read or written is ignored.
    """

    def __init__(self, config: RunConfig, folder: RunFolder, world: World) -> None:
        stage, place = divmod(world.rank, world.size // config.parallelism.pp)
        settings = {key: value for key, value in to_flat(config).items() if affects(key, KERNELS)}
        name = hashlib.sha256(json.dumps([torch.__version__, stage, settings]).encode()).hexdigest()[:32]
        self._compiled, self._tuned = (user_cache() / "kernels" / f"{name}.{kind}" for kind in ("bin", "csv"))
        self._compiles, self._tunes = config.train.compile, config.kernels.tunable_op
        self._writes = place == 0
        # Under TP, CP or EP, one traced graph may stand for different work on different ranks.
        self._ranks_are_alike = config.parallelism.tp == config.parallelism.cp == config.parallelism.ep == 1
        self._rank_results = folder.attempt_dir(world.attempt) / f"tunableop{world.rank}.csv"

    def load(self) -> None:
        if self._compiles:
            from torch._inductor import config as inductor

            inductor.unsafe_marked_cacheable_functions = _CHOOSE_SDPA if self._ranks_are_alike else {}
            with contextlib.suppress(Exception):
                torch.compiler.load_cache_artifacts(self._compiled.read_bytes())
        if self._tunes:
            torch.cuda.tunable.enable()
            torch.cuda.tunable.tuning_enable()
            torch.cuda.tunable.set_filename(str(self._rank_results))
            if self._tuned.exists():
                torch.cuda.tunable.read_file(str(self._tuned))  # it rejects results from other libraries or GPUs

    def save(self) -> None:
        if self._writes and self._compiles and (packed := torch.compiler.save_cache_artifacts()):
            _write_if_possible(self._compiled, packed[0])
        if self._writes and self._tunes:
            rows: list[Any] = [("Validator", *each) for each in torch.cuda.tunable.get_validators()]
            rows += torch.cuda.tunable.get_results()
            _write_if_possible(self._tuned, "".join(",".join(map(str, row)) + "\n" for row in rows).encode())


def _write_if_possible(file: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, content)
