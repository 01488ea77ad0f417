"""The keys of Primus that stand for TorchTitan's options. Imports no torch."""

from primus.backends.torchtitan.overrides import RENAMED, known_options, set_elsewhere

SAME = {
    **RENAMED,
    "training.gc_freq": "train.gc_every",
    "training.max_norm": "optimizer.max_grad_norm",
    **{f"optimizer.{name}": f"optimizer.{name}" for name in ("lr", "beta1", "beta2", "eps", "weight_decay")},
    **{f"lr_scheduler.{name}": f"optimizer.{name}" for name in ("warmup_steps", "decay_ratio", "min_lr_factor")},
    "lr_scheduler.decay_type": "optimizer.decay",
    "activation_checkpoint.mode": "train.activation_checkpoint",
    "metrics.enable_tensorboard": "tensorboard",
}
"""The options whose key in Primus takes the same values."""
_NEAREST = {
    "compile.enable": "train.compile",
    "compile.components": "train.compile and train.loss",
    "model.converters": "precision=fp8",
    "quantize.linear.float8.enable_fsdp_float8_all_gather": "precision.all_gather",
    "quantize.linear.float8.recipe_name": "precision=fp8 or precision=fp8_rowwise",
    "training.mixed_precision_param": "precision=bf16 or precision=fp32",
    "training.mixed_precision_reduce": "precision.reduce_dtype",
    "training.dataset_path": "data.path",
    "optimizer.name": "optimizer.algorithm",
    "parallelism.fsdp_reshard_after_forward": "train.keep_gathered",
    "checkpoint.enable": "checkpoint.every",
    "checkpoint.interval": "checkpoint.every",
    "checkpoint.keep_latest_k": "checkpoint.keep",
    "checkpoint.initial_load_path": "checkpoint.init_from",
    "job.dump_folder": "run.dir",
    "job.config_file": "the import verb",
    "metrics.enable_wandb": "wandb.mode",
}


def hint(key: str) -> str | None:
    """Returns a sentence on what to type in place of one of TorchTitan's options, or None for any other key."""
    if key not in known_options():
        return None
    ours = SAME.get(key) or _NEAREST.get(key) or set_elsewhere(key) or f"+backend.overrides.{key}"
    return f"It is TorchTitan's name. Use {ours}."
