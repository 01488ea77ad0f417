"""What a rank adds to its own environment before it imports torch: what only its node or image can tell."""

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
from primus.plugins import task_of
from primus.runs.events import announce
from primus.runs.folder import RunFolder


def prepare_environment(config: RunConfig, folder: RunFolder, rank: int) -> RunConfig:
    """Returns the config with `hw=generic` filled in, which a cluster's login node cannot do."""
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
    """AITER compiles kernels into its own package, and turns them off if it cannot write there.

    Given a folder, it looks nowhere else. So the folder starts with the kernels that the package came with.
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
                    shutil.copyfile(file, cache / "seed.partial").replace(cache / file.name)
    except OSError as error:
        if os.access(source.parent / "jit", os.W_OK):
            return
        raise RunFailure(
            f"AITER needs a folder for its kernels, and {cache} cannot be written: {error.strerror}. "
            "Export another XDG_CACHE_HOME or AITER_JIT_DIR."
        ) from None
    os.environ["AITER_JIT_DIR"] = str(cache)
