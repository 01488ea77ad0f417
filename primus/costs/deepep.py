"""The memory and traffic of routed experts under DeepEP, whose buffers have room for every rank's tokens."""

from primus.config.schema import RunConfig
from primus.kernels.catalog import fp8_expert_kernels
from primus.kernels.deepep_limits import NODE_RANKS, compute_units, pass_tokens

_QUEUE_ROWS, _ROW_EXTRA_BYTES = 288, 2048
"""About how many rows each of DeepEP's queues holds, and the room that a row has for its choices and scales."""


def uses_deepep(config: RunConfig) -> bool:
    return config.kernels.dispatch == "deepep" and config.parallelism.ep > 1


def worst_case_rows(config: RunConfig) -> int:
    """Returns the rows that a rank's experts have room for, for each of the rank's own tokens."""
    moe, ep = config.model.moe, config.parallelism.ep
    return ep * min(moe.top_k, moe.n_experts // ep)


def _is_in_fp8(config: RunConfig) -> bool:
    return "turbo_fp8" in (config.kernels.grouped_mm, *fp8_expert_kernels(config))


def routed_bytes(config: RunConfig) -> tuple[float, float]:
    """Returns what the routed experts keep for the backward pass, and their scratch, in bytes for each token."""
    dim, moe, ep, rows = config.model.dim, config.model.moe, config.parallelism.ep, worst_case_rows(config)
    in_fp8 = _is_in_fp8(config)
    item, local = 1 if in_fp8 else 2, moe.n_experts // ep
    indices = 12 * rows + 4 * ep * (2 * local + 1)
    kept = rows * ((dim + moe.ffn_dim) * item + 4 * moe.ffn_dim) + indices
    # The backward pass peaks at its second GEMM or at its SwiGLU, by when the SwiGLU's output is freed.
    of_gemm, of_swiglu = 2 * (dim + moe.ffn_dim) + dim * in_fp8, (6 - item) * moe.ffn_dim
    scratch = max(rows * max(of_gemm, of_swiglu), 2 * dim * (rows + ep))
    joined = 4 * local * moe.ffn_dim * dim / pass_tokens(config)  # gate and up as one weight, and then its gradient
    return kept + joined * (not in_fp8), scratch + joined


def spare_row_bytes(config: RunConfig, *, recomputes: bool) -> float:
    """Returns the bytes that a layer moves for the rows that hold no token, for each of the rank's tokens.

    Only FP8 touches them: they are cleared in each GEMM's input and output, and cast with the others.
    """
    if not (uses_deepep(config) and _is_in_fp8(config)):
        return 0
    dim, width, forwards = config.model.dim, config.model.moe.ffn_dim, 1 + recomputes
    outputs = forwards * (2 * width + dim) + width + dim
    inputs = forwards * (dim + width) + dim + 2 * width
    return (worst_case_rows(config) - config.model.moe.top_k) * (2 * outputs + 7 * inputs)


def queue_bytes(config: RunConfig) -> float:
    """Returns about what DeepEP allocates for its queues: one for each rank of the node, and one for each node."""
    if not uses_deepep(config):
        return 0
    ep = config.parallelism.ep
    queues = compute_units(ep) // 2 * (min(ep, NODE_RANKS) + ep // NODE_RANKS * (ep > NODE_RANKS))
    return queues * _QUEUE_ROWS * (2 * config.model.dim + _ROW_EXTRA_BYTES)
