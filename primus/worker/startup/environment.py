"""Sets the variables that a rank can only work out on its own node, before torch is imported."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
from pathlib import Path

from filelock import FileLock

from primus.config.convert import updated
from primus.config.places import user_cache
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.hardware.detect import local_gpus
from primus.hardware.environment import rank_variables, required_notes
from primus.hardware.match import as_found, gpus_for
from primus.io.files import atomic_file
from primus.plugins import task_of
from primus.runs.events import announce
from primus.runs.folder import RunFolder


def prepare_environment(config: RunConfig, folder: RunFolder, rank: int) -> RunConfig:
    """Sets the variables for this node's GPUs, and returns the config with `hw=generic` filled in from them.

    A cluster's login node cannot do that, since it does not see the GPUs.
    """
    if config.on_cpu or not config.needs_ranks:
        return config
    if config.hw.arch is None and (gpus := gpus_for(config.hw, local_gpus())):
        config = updated(config, {"hw": as_found(config.hw, gpus[0])})
        for note in required_notes(config, os.environ) if rank == 0 else ():
            announce(folder, note)
        os.environ.update(rank_variables(config, os.environ))
    if config.hw.vendor == "amd" and task_of(config).builds_model:
        provide_aiter_cache(config.hw.arch or "")
    return config


def provide_aiter_cache(arch: str) -> None:
    """Points AITER at a writable folder for the kernels that it compiles.

    By default AITER compiles into its own package, and turns its kernels off if it cannot write there. Given a
    folder, it looks nowhere else, so the folder starts with the kernels that the package came with.
    """
    package = importlib.util.find_spec("aiter")
    if os.environ.get("AITER_JIT_DIR") or not package or not package.origin:
        return
    source = Path(package.origin)
    built = sorted(source.parent.glob("jit/*.so"))
    files = [(str(file), file.stat().st_size, file.stat().st_mtime) for file in (source, *built)]
    build = repr([arch, importlib.metadata.version("torch"), files])
    cache = user_cache() / "aiter" / hashlib.sha256(build.encode()).hexdigest()[:16]
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "seed.lock"):
            for file in built:
                if not (cache / file.name).exists():
                    with atomic_file(cache / file.name) as draft:
                        shutil.copyfile(file, draft)
    except OSError as error:
        if os.access(source.parent / "jit", os.W_OK):
            return
        raise RunFailure(
            f"AITER needs a folder for its kernels, and {cache} cannot be written: {error.strerror}. "
            "Export another XDG_CACHE_HOME or AITER_JIT_DIR."
        ) from None
    os.environ["AITER_JIT_DIR"] = str(cache)
