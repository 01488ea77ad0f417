"""The workloads that Primus and the stock programs are compared on, as Primus's overrides."""

from dataclasses import dataclass, field
from typing import Any

STOCK_PROGRAMS = {"torchtitan": "stock", "diffusion": "stock_wan", "transformers": "stock_trainer"}
"""The module of `benchmarks` that runs the stock program for each backend."""
_CHECKPOINT = "train.activation_checkpoint"


@dataclass(frozen=True)
class Shape:
    """One workload, and the ways in which each side runs it."""

    settings: dict[str, Any]
    primus: dict[str, Any] = field(default_factory=dict)
    """The settings that only Primus gets."""
    stock: dict[str, dict[str, Any]] = field(default_factory=lambda: {"stock": {}})
    """The extra settings of each way to run the stock program, by its label."""
    siblings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The extra settings of each other way to run Primus, by its label."""
    is_capped: bool = False
    """Whether Primus gets the memory halfway between what the stock program's first two ways take."""
    least_memory_gib: float = 0
    """The memory that a GPU must have for the workload."""
    published_tokens_per_second: float | None = None
    """A published speed for each GPU, to compare with where no stock program does the job."""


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
    """Returns the settings of a Wan with 2.1's own proportions, latents and text encoder."""
    shape = {"dim": dim, "n_layers": layers, "n_heads": dim // 128, "ffn_dim": dim * 35 // 6}
    clip = {"data.frames": frames, "data.height": height, "data.width": width, "train.local_batch_size": 1}
    rest = {_CHECKPOINT: "none", "recipe": "none", "gpus_per_node": 1}
    return {"model": "wan2.1_t2v_1.3b", **{f"model.{key}": size for key, size in shape.items()}, **clip, **rest}


def _as_rank_0(model: str, ranks: int, batch: int) -> dict[str, Any]:
    """Returns the settings that run rank 0 of a job with the other ranks mirrored."""
    job = {"model": model, "recipe": "none", "gpus_per_node": ranks, "train.local_batch_size": batch}
    return job | {"task": "measure", _CHECKPOINT: "none", "train.steps": 6}


def _on_transformers(settings: dict[str, Any]) -> Shape:
    siblings = {"TorchTitan backend": {"backend": "torchtitan"}}
    return Shape(settings | {"backend": "transformers"}, stock={"Trainer": {}}, siblings=siblings)


_WIDE_VOCAB = _llama(256, 4, 8, 2, 896, 128256) | {"train.steps": 6}
_DEEP = _llama(512, 8, 8, 2, 1792, 4096) | {"train.steps": 7}
_MID_SIZED = {"dim": 1024, "n_heads": 4, "n_layers": 4, "ffn_dim": 1024, "vocab_size": 2048}
_MID_SIZED |= {"moe.n_experts": 16, "moe.ffn_dim": 704}
_MOE = {"dim": 512, "n_layers": 4, "n_heads": 8, "n_kv_heads": 2, "head_dim": 64, "vocab_size": 8192}
_MOE |= {"moe.n_experts": 64, "moe.top_k": 8, "moe.ffn_dim": 192}
_UNCOMPILED, _ONE_BY_ONE = {"train.compile": "false"}, {"kernels.grouped_mm": "loop"}
_BUDGET = {"+backend.overrides.activation_checkpoint.mode": "memory_budget", _CHECKPOINT: "selective"}
ON_A_CPU = {
    "wide-vocab": Shape(_WIDE_VOCAB),
    "deep": Shape(_DEEP),
    "deep-capped": Shape(
        _DEEP,
        primus={_CHECKPOINT: "auto"},
        stock={
            "none": {},
            "selective": {_CHECKPOINT: "selective"},
            "memory_budget": _BUDGET | {"+backend.overrides.activation_checkpoint.memory_budget": 0.7},
        },
        is_capped=True,
    ),
    "deep-fsdp": Shape(_llama(512, 8, 8, 2, 1792, 4096, batch=2, ranks=2) | {"train.steps": 7}),
    "deepseek": Shape({"model": "deepseek_v3_tiny", "gpus_per_node": 1, "train.steps": 60}),
    "deepseek-ep": Shape(
        _as_rank_0("deepseek_v3_16b", 4, 4)
        | {f"model.{key}": size for key, size in _MID_SIZED.items()}
        | {"train.seq_len": 512, "train.even_routing": "true"}
    ),
    "wide-vocab-transformers": _on_transformers(_WIDE_VOCAB),
    "deep-transformers": _on_transformers(_DEEP),
    # Qwen3 30B-A3B at a quarter of its width. Which of the Trainer's ways is fastest depends on the CPU.
    "moe-transformers": Shape(
        {"model": "qwen3_30b_a3b", "backend": "transformers", "recipe": "none", "gpus_per_node": 1, _CHECKPOINT: "none"}
        | {f"model.{key}": size for key, size in _MOE.items()}
        | {"train.seq_len": 512, "train.local_batch_size": 4, "train.steps": 6},
        stock={"Trainer": {}, "uncompiled Trainer": _UNCOMPILED, "looping Trainer": _UNCOMPILED | _ONE_BY_ONE},
    ),
    "wan": Shape(_wan(384, 4, 17, 256, 256) | {"train.steps": 8}),
}
_LLAMA_70B = {"model": "llama3_70b", "precision": "fp8", "gpus_per_node": 8, "task": "measure", "train.steps": 5}
ON_A_GPU = {
    "llama-8b": Shape(_as_rank_0("llama3_8b", 8, 1)),
    "llama-8b-fp8": Shape(_as_rank_0("llama3_8b", 8, 1) | {"precision": "fp8"}),
    "llama-8b-delayed-output": Shape(
        _as_rank_0("llama3_8b", 8, 1) | {"precision": "fp8"},
        primus={"precision": "fp8_delayed", "precision.output": "true"},
    ),
    "llama-70b-fp8": Shape(_LLAMA_70B, primus={"tune": "true"}, least_memory_gib=180),
    # AMD's figure is for Llama 2 70B on MI355X (AMD-AGI/Primus, pull request 877).
    "llama-70b-lora": Shape(
        _LLAMA_70B | {"lora.rank": 16, "train.seq_len": 8192, "train.local_batch_size": 1, "train.grad_accum": 1},
        primus={"tune": "true"},
        stock={},
        least_memory_gib=180,
        published_tokens_per_second=5715,
    ),
    "deepseek-16b": Shape(_as_rank_0("deepseek_v3_16b", 8, 2) | {"train.even_routing": "true"}),
    "wan-1.3b": Shape(
        _wan(1536, 30, 81, 480, 832) | {"train.steps": 6},
        primus={_CHECKPOINT: "auto"},
        stock={"stock": {_CHECKPOINT: "full"}},
    ),
}
SHAPES = ON_A_CPU | ON_A_GPU
