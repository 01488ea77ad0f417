"""The workloads that Primus and the stock programs are compared on, as Primus's overrides."""

from typing import Any


def _llama(*sizes: int, tokens: int = 512, batch: int = 4, ranks: int = 1) -> dict[str, Any]:
    keys = ("dim", "n_layers", "n_heads", "n_kv_heads", "ffn_dim", "vocab_size")
    shape = {f"model.{key}": size for key, size in zip(keys, sizes, strict=True)}
    return {
        "model": "llama3_tiny",
        **shape,
        "train.seq_len": tokens,
        "train.local_batch_size": batch,
        "gpus_per_node": ranks,
    }


def _wan(dim: int, layers: int, frames: int, height: int, width: int) -> dict[str, Any]:
    """Wan 2.1's own proportions, latents and text encoder."""
    shape = {"dim": dim, "n_layers": layers, "n_heads": dim // 128, "ffn_dim": dim * 35 // 6}
    clip = {"data.frames": frames, "data.height": height, "data.width": width, "train.local_batch_size": 1}
    rest = {"train.activation_checkpoint": "none", "recipe": "none", "gpus_per_node": 1}
    return {"model": "wan2.1_t2v_1.3b", **{f"model.{key}": size for key, size in shape.items()}, **clip, **rest}


ON_A_CPU = {
    "wide-vocab": _llama(256, 4, 8, 2, 896, 128256) | {"train.steps": 6},
    "deep": _llama(512, 8, 8, 2, 1792, 4096) | {"train.steps": 7},
    "deep-fsdp": _llama(512, 8, 8, 2, 1792, 4096, batch=2, ranks=2) | {"train.steps": 7},
    "deepseek": {"model": "deepseek_v3_tiny", "gpus_per_node": 1, "train.steps": 60},
    "wan": _wan(384, 4, 17, 256, 256) | {"train.steps": 8},
}
ON_A_GPU = {
    "llama-1b": _llama(2048, 8, 32, 8, 8192, 128256, tokens=4096, batch=2) | {"train.steps": 20},
    "wan-1.3b": _wan(1536, 4, 81, 480, 832) | {"train.steps": 8},
}
SHAPES = ON_A_CPU | ON_A_GPU
