"""Upgrades the records in a checkpoint, and says what the tensors of an earlier release may lack."""

import hashlib
import os
import re
from pathlib import Path

from primus.config.schema import Config
from primus.io.files import Record
from primus.runs.migrate.keys import upgrade_settings

_SAMPLES, _SAMPLE_BYTES = 256, 4096


def upgrade_position(stored: Record) -> Record:
    """Returns the content of a `position.json` with current keys and names.

    What needs the data itself, such as a text position of format version 1, is left to the loader.
    """
    identity = stored.get("identity")
    if not (isinstance(identity, dict) and "settings" in identity):  # a plug-in's loader may store anything
        return stored
    kind = identity["settings"].get("data.kind")
    if kind == "hub":
        stored = {re.sub(r"^lane(?=s$|_\d+$)", "stream_shard", name): value for name, value in stored.items()}
    elif kind in ("chat", "preference"):
        stored = {"seen": {}} | stored
    return stored | {"identity": identity | {"settings": upgrade_settings(identity["settings"])}}


def upgrade_health(stored: Record, oldest_step: int) -> Record:
    """Returns a checkpoint's recent losses for a run that resumes from it.

    Versions 1 and 2 named no healthy checkpoint. The run's oldest is the safest to keep in its place.
    """
    return {"healthy_step": oldest_step} | stored


def upgrade_base(stored: Record) -> Record:
    """Returns the content of a `base.json`. Version 2 has no digests, only `sampled_fingerprint`."""
    return {"digests": {}} | stored


def sampled_fingerprint(model: Path) -> str:
    """Hashes samples of a model's weight files, which is how version 2 recognised a LoRA's base."""
    digest = hashlib.sha256()
    patterns = ("model*.safetensors", "adapter_model.safetensors", "transformer*/*.safetensors")
    for path in sorted(path for pattern in patterns for path in model.glob(pattern)):
        with path.open("rb") as file:
            size = path.stat().st_size
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()


def upgrade_base_tensors(stored: Record | None, config: Config) -> Record:
    """Returns the content of `base/tensors.json`, which versions 1 and 2 did not write.

    Their checkpoints are read as those of a run whose base was out of reach, so the base is looked for again.
    """
    return stored or {"source": config.checkpoint.init_from, "revision": config.checkpoint.revision}


def may_lack_routing_biases(trained: Config) -> bool:
    """Returns whether a checkpoint may lack its routers' biases. Version 2 saved them only if its run trained them."""
    return not trained.model.moe.bias_rate
