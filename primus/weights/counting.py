"""Counts a model's parameters from the headers of its safetensors files, here or on the Hub."""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any

from primus.config.places import user_cache
from primus.errors import Refusal
from primus.io.files import read_json, write_json
from primus.io.hub import ask_the_hub
from primus.weights.architectures import Settings, sizes_of
from primus.weights.quantised_tensors import dequantised
from primus.weights.shards import stored_tensors
from primus.weights.snapshots import Files

_NOT_PARAMETERS = re.compile(
    r"(inv_freq|act_fn\.(beta|eps)|\.(attn|attention)\.(masked_)?bias|causal_mask|e_score_correction_bias|expert_bias)$"
    r"|(^|\.)(mtp|visual|connector|\w*(vision|audio|projector)\w*)\."
)
"""Buffers that checkpoints carry, and what a run does not build: layers of multi-token prediction, and towers."""
_LAYER = re.compile(r"^model\.layers\.(\d+)\.")


def stored_parameters(source: str, commit: str | None, settings: Settings) -> int | None:
    """Returns the number of parameters in a model's files, or None if they are missing or out of reach."""
    try:
        folder = Files("model", source, commit, (), (".",)).cached()
        shapes = (
            _shapes(source, settings, stored_tensors(folder)) if folder else _on_the_hub(source, commit or "", settings)
        )
    except Refusal:
        return None
    sizes, total = sizes_of(settings), 0
    for name, shape in shapes.items():
        is_extra = (layer := _LAYER.match(name)) and int(layer[1]) >= sizes["n_layers"]
        is_tied = sizes["tie_embeddings"] and name == "lm_head.weight" and list(shapes.values()).count(shape) > 1
        total += 0 if is_extra or is_tied or _NOT_PARAMETERS.search(name) else math.prod(shape)
    return total or None


def _shapes(source: str, settings: Settings, headers: Mapping[str, Any]) -> dict[str, list[int]]:
    """Returns each weight's shape. A quantised weight has that of its dequantised twin, and its scales do not count."""
    return {name: each.shape for name, each in dequantised(source, settings, headers).items()}


def _on_the_hub(source: str, commit: str, settings: Settings) -> dict[str, list[int]]:
    """Returns each tensor's shape. The Hub takes a request for each file, so the answer is cached."""
    kept = user_cache() / "shapes" / f"{source.replace('/', '--')}-{commit}.json"
    if shapes := read_json(kept):
        return shapes
    from huggingface_hub import get_safetensors_metadata

    stated = ask_the_hub("model", source, lambda: get_safetensors_metadata(source, revision=commit))
    files = stated.files_metadata.values()
    shapes = _shapes(source, settings, {name: tensor for file in files for name, tensor in file.tensors.items()})
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_json(kept, shapes)
    return shapes
