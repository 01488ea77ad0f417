"""Which of FSDP's all-gathers and reductions a run can use. Imports no torch."""

from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.families.block_weights import block_weights
from primus.hardware.environment import SYMMETRIC_MEMORY
from primus.plugins import backend_of, task_of

KEYS = ("all_gather", "reduce_scatter")
_NARROWEST_MODEL = 1024
"""A narrower model's weights are so small that more collectives would cost more than the copies that they save."""


def all_gather_names(config: RunConfig) -> list[str]:
    """Returns the all-gathers that `auto` tries. The copy engines need a variable that changes all of RCCL."""
    gathers_only_adapters = config.lora.rank and config.train.keep_gathered
    if config.on_cpu or config.model.dim < _NARROWEST_MODEL or gathers_only_adapters:
        return ["fsdp"]
    has_symmetric_memory = (config.hw.env | config.env).get(SYMMETRIC_MEMORY.name) == SYMMETRIC_MEMORY.value
    return ["direct", "fsdp", *["copy_engines"] * has_symmetric_memory]


def reduce_scatter_names(config: RunConfig) -> list[str]:
    """Returns the reductions that `auto` tries. Between nodes, the direct one saves a copy only if it need not cast."""
    saves_a_copy = shards_in_one_node(config) or config.precision.reduce_dtype == config.precision.dtype
    is_worth_it = saves_a_copy and config.model.dim >= _NARROWEST_MODEL and not config.has_frozen_weights
    return ["direct", "fsdp"] if is_worth_it and not config.on_cpu else ["fsdp"]


def all_gather_obstacles(config: RunConfig, name: str) -> dict[str, bool]:
    if name != "copy_engines":
        return _obstacles(config, name)
    return _obstacles(config, name) | {
        "needs weights that are sharded over several GPUs": _shards(config) == 1,
        "works within a node, as under parallelism=hsdp": not shards_in_one_node(config),
    }


def reduce_scatter_obstacles(config: RunConfig, name: str) -> dict[str, bool]:
    steps_early = config.backend.overrides.get("optimizer.early_step_in_backward", False)
    return _obstacles(config, name) | {
        "is for large gradients, and a LoRA has none": name == "direct" and bool(config.lora.rank),
        "cannot go with backend.overrides.optimizer.early_step_in_backward": name == "direct" and steps_early,
    }


def check_collectives(config: RunConfig) -> None:
    """Refuses a choice of FSDP's collectives on a backend that has none, and a reduction in BF16 that cannot be."""
    for key in () if backend_of(config).chooses_kernels else KEYS:
        if (name := getattr(config.kernels, key)) != "auto":
            raise Refusal(f"backend={config.backend.name} has no kernels.{key}={name}. Use kernels.{key}=auto.")
    if config.precision.reduce_dtype == "float32" or not task_of(config).builds_model:
        return
    problems = {
        "needs gradients in BF16. Add precision.dtype=bfloat16, or leave": config.precision.dtype != "bfloat16",
        "would save a LoRA nothing, since its gradients are so few. Leave": config.lora.rank,
    }
    if problem := next(filter(problems.get, problems), None):
        raise Refusal(f"precision.reduce_dtype=bfloat16 {problem} it out.")


def gathers_in_fp8(config: RunConfig) -> bool:
    """Returns whether FSDP gathers torchao's weights in FP8. TorchTitan does that only if `dp_shard` is above 1."""
    return _asks_for_fp8_gathers(config) and not _uneven_fp8_rows(config)


def fp8_gather_notes(config: RunConfig) -> list[str]:
    """Returns a note if `precision.all_gather` cannot take effect, since torchao does not pad uneven shards."""
    if not (_asks_for_fp8_gathers(config) and (rows := _uneven_fp8_rows(config))):
        return []
    return [
        f"Weights are gathered in {config.precision.dtype} and not in FP8, since a layer's {rows:,} rows do not divide "
        f"among {_shards(config)} ranks. A parallelism.dp_shard that divides them would send less."
    ]


def keeps_fp8_shards(config: RunConfig) -> bool:
    """Returns whether a step gathers each weight several times, so that a shard is worth keeping once it is cast."""
    return config.train.grad_accum > 1 if config.parallelism.pp > 1 else not config.train.keep_gathered


def shards_in_one_node(config: RunConfig) -> bool:
    """Returns whether the ranks that share a weight's shards are always in the same node."""
    return config.gpus_per_node % (_shards(config) * config.parallelism.tp) == 0


def _shards(config: RunConfig) -> int:
    return config.parallelism.dp_shard * config.parallelism.cp


def _asks_for_fp8_gathers(config: RunConfig) -> bool:
    precision, has_torchaos_weights = config.precision, backend_of(config).chooses_fp8_kernel and not config.lora.rank
    is_asked = precision.scaling == "tensorwise" and precision.all_gather
    return is_asked and has_torchaos_weights and config.parallelism.dp_shard > 1


def _uneven_fp8_rows(config: RunConfig) -> int | None:
    """Returns the rows of the first FP8 weight that the ranks would have different numbers of."""
    model = config.model
    for moe in sorted({model.n_moe_layers > 0, model.n_moe_layers == model.n_layers}):
        wholes, parts = (block_weights(model, tp, moe=moe) for tp in (1, config.parallelism.tp))
        for whole, part in zip(wholes, parts, strict=True):
            if whole.role == "linear" and whole.rows % 16 == whole.columns % 16 == 0 and part.rows % _shards(config):
                return part.rows
    return None


def _obstacles(config: RunConfig, name: str) -> dict[str, bool]:
    casts = config.precision.dtype != "float32" and not (config.has_frozen_weights and config.unit == "tokens")
    offloads = config.backend.overrides.get("training.enable_cpu_offload", False)
    return {
        "needs backend=torchtitan, transformers or diffusion": name != "fsdp" and not backend_of(config).shares_step,
        "needs weights that FSDP shards or casts": name != "fsdp" and _shards(config) == 1 and not casts,
        "cannot go with parallelism.pp, whose schedule drives FSDP": name == "direct" and config.parallelism.pp > 1,
        "cannot go with backend.overrides.training.enable_cpu_offload": name == "direct" and offloads,
    }
