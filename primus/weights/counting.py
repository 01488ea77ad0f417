"""Counts a model's parameters from the headers of its safetensors files, here or on the Hub."""

import contextlib
import math
import re
from pathlib import Path

from primus.config.places import user_cache
from primus.errors import Refusal
from primus.io.files import read_json, write_json
from primus.io.hub import ask_the_hub
from primus.weights.architectures import Settings, sizes_of
from primus.weights.shards import TRANSFORMERS, tensor_files
from primus.weights.snapshots import Files

_NOT_PARAMETERS = re.compile(
    r"(inv_freq|act_fn\.(beta|eps)|\.(attn|attention)\.(masked_)?bias|causal_mask|e_score_correction_bias|expert_bias)$"
    r"|(^|\.)mtp\."
)
"""Buffers that checkpoints carry, and the layers of multi-token prediction, which transformers does not build."""
_LAYER = re.compile(r"^model\.layers\.(\d+)\.")


def stored_parameters(source: str, commit: str | None, settings: Settings) -> int | None:
    """Returns the number of parameters in a model's files.

    It returns None if the weights are missing, out of reach, or quantised, since quantised values are packed.
    """
    if "quantization_config" in settings:
        return None
    try:
        folder = Files("model", source, commit, (), (".",)).cached()
        shapes = _in_folder(folder) if folder else _on_the_hub(source, commit or "")
    except Refusal:
        return None
    sizes, total = sizes_of(settings), 0
    for name, shape in shapes.items():
        is_extra = (layer := _LAYER.match(name)) and int(layer[1]) >= sizes["n_layers"]
        is_tied = sizes["tie_embeddings"] and name == "lm_head.weight" and list(shapes.values()).count(shape) > 1
        total += 0 if is_extra or is_tied or _NOT_PARAMETERS.search(name) else math.prod(shape)
    return total or None


def _in_folder(folder: Path) -> dict[str, list[int]]:
    from safetensors import safe_open

    files = tensor_files(folder, TRANSFORMERS)
    opened = {file: safe_open(file, "numpy") for file in set(files.values())}
    return {name: opened[file].get_slice(name).get_shape() for name, file in files.items()}


def _on_the_hub(source: str, commit: str) -> dict[str, list[int]]:
    """Returns each tensor's shape. The Hub takes a request for each file, so the answer is cached."""
    kept = user_cache() / "shapes" / f"{source.replace('/', '--')}-{commit}.json"
    if shapes := read_json(kept):
        return shapes
    from huggingface_hub import get_safetensors_metadata

    stated = ask_the_hub("model", source, lambda: get_safetensors_metadata(source, revision=commit))
    files = stated.files_metadata.values()
    shapes = {name: tensor.shape for file in files for name, tensor in file.tensors.items()}
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_json(kept, shapes)
    return shapes
