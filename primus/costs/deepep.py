"""The memory of routed experts under DeepEP, whose buffers have room for every rank's tokens."""

from primus.config.schema import RunConfig
from primus.kernels.catalog import fp8_expert_kernels
from primus.kernels.deepep_limits import NODE_RANKS, compute_units

_QUEUE_ROWS, _ROW_EXTRA_BYTES = 288, 2048
"""About how many rows each of DeepEP's queues holds, and the room that a row has for its choices and scales."""


def uses_deepep(config: RunConfig) -> bool:
    return config.kernels.dispatch == "deepep" and config.parallelism.ep > 1


def worst_case_rows(config: RunConfig) -> int:
    """Returns the rows that a rank's experts have room for, for each of the rank's own tokens."""
    moe, ep = config.model.moe, config.parallelism.ep
    return ep * min(moe.top_k, moe.n_experts // ep)


def routed_bytes(config: RunConfig) -> tuple[float, float]:
    """Returns what the routed experts keep for the backward pass, and their scratch, in bytes for each token."""
    dim, moe, ep, rows = config.model.dim, config.model.moe, config.parallelism.ep, worst_case_rows(config)
    in_fp8 = "turbo_fp8" in (config.kernels.grouped_mm, *fp8_expert_kernels(config))
    item, local = 1 if in_fp8 else 2, moe.n_experts // ep
    indices = 12 * rows + 4 * ep * (2 * local + 1)
    kept = rows * ((dim + moe.ffn_dim) * item + 4 * moe.ffn_dim) + indices
    # The backward pass peaks at its second GEMM or at its SwiGLU, by when the SwiGLU's output is freed.
    of_gemm, of_swiglu = 2 * (dim + moe.ffn_dim) + dim * in_fp8, (6 - item) * moe.ffn_dim
    return kept, max(rows * max(of_gemm, of_swiglu), 2 * dim * (rows + ep))


def queue_bytes(config: RunConfig) -> float:
    """Returns about what DeepEP allocates for its queues: one for each rank of the node, and one for each node."""
    ep = config.parallelism.ep
    queues = compute_units(ep) // 2 * (min(ep, NODE_RANKS) + ep // NODE_RANKS * (ep > NODE_RANKS))
    return queues * _QUEUE_ROWS * (2 * config.model.dim + _ROW_EXTRA_BYTES)
