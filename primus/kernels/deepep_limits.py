"""The runs that Primus-Turbo's DeepEP can serve, by the checks in its source. Imports no torch."""

from primus.config.schema import RunConfig
from primus.errors import one_of
from primus.weights.routed_experts import has_plain_swiglu_experts

NODE_RANKS = 8
"""DeepEP takes each 8 ranks in a row for the GPUs of one node."""
NATIVE_OPTION = "parallelism.expert_parallel_comm_backend"
"""TorchTitan's own choice, whose `deepep` is DeepSeek's package `deep_ep`."""
_BACKENDS = ("torchtitan", "transformers")
_DEGREES = (2, 4, 8, 16, 24, 32, 64, 128, 144, 160)
_MOST_CHOICES, _MOST_NODES_FOR_A_TOKEN, _MOST_EXPERTS = 32, 8, 511


def compute_units(ranks: int) -> int:
    """Returns the compute units that DeepEP's kernels get, as AMD's recipes advise."""
    return 64 if ranks <= NODE_RANKS else 32


def pass_tokens(config: RunConfig) -> int:
    """Returns the most tokens that a rank has in one training pass."""
    layout, train = config.parallelism, config.train
    in_pipeline = config.backend.overrides.get("parallelism.pipeline_parallel_microbatch_size", 1)
    return (in_pipeline if layout.pp > 1 else train.local_batch_size) * train.seq_len // layout.cp


def chooses_dispatch(config: RunConfig) -> bool:
    """Returns whether the run's tokens travel between ranks in a way that `kernels.dispatch` decides."""
    is_native = config.backend.overrides.get(NATIVE_OPTION) == "deepep"
    return config.backend.name in _BACKENDS and config.parallelism.ep > 1 and not is_native


def dispatch_obstacles(config: RunConfig, name: str) -> dict[str, bool]:
    """Returns whether each reason against `kernels.dispatch=NAME` holds."""
    layout, moe, overrides = config.parallelism, config.model.moe, config.backend.overrides
    conflicts = overrides.get(NATIVE_OPTION) == "deepep" or (name == "deepep" and NATIVE_OPTION in overrides)
    obstacles = {
        "needs backend=torchtitan or transformers": config.backend.name not in _BACKENDS,
        "needs experts that are spread over ranks, by parallelism.ep": layout.ep == 1,
        f"would ignore backend.overrides.{NATIVE_OPTION}": conflicts,
    }
    if name != "deepep":
        return obstacles
    schedule, in_node = overrides.get("parallelism.pipeline_parallel_schedule", ""), min(layout.ep, NODE_RANKS)
    fits_nodes = config.gpus_per_node % in_node == 0 if layout.ep == in_node else config.gpus_per_node == NODE_RANKS
    return obstacles | {
        "needs kernels.grouped_mm=turbo or turbo_fp8, which leave the experts' counts on the device": (
            config.kernels.grouped_mm not in ("auto", "turbo", "turbo_fp8")
        ),
        f"computes only SwiGLU experts without biases or clamps, which {config.model.name}'s are not known to be": (
            not has_plain_swiglu_experts(config)
        ),
        "does not serve a LoRA, whose adapters' sums would pass over all its spare rows": bool(config.lora.rank),
        "cannot go with parallelism.tp": layout.tp > 1,
        "cannot go with DualPipeV, which overlaps the all-to-all": layout.pp > 1 and schedule.lower() == "dualpipev",
        f"needs a parallelism.ep of {one_of(_DEGREES)}": layout.ep not in _DEGREES,
        f"needs the ranks of parallelism.ep within one node, or on whole nodes of {NODE_RANKS} GPUs": not fits_nodes,
        f"needs 2 to {_MOST_EXPERTS} experts on each rank": not 2 <= moe.n_experts // layout.ep <= _MOST_EXPERTS,
        f"takes at most {_MOST_CHOICES} experts for a token": moe.top_k > _MOST_CHOICES,
        f"sends a token to at most {_MOST_NODES_FOR_A_TOKEN} nodes": (
            min(moe.top_k, layout.ep // NODE_RANKS) > _MOST_NODES_FOR_A_TOKEN
        ),
        "needs a model.dim that is a multiple of 8": config.model.dim % 8 != 0,
    }
