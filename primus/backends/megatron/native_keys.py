"""The keys of Primus that stand for Megatron-LM's arguments. Imports no torch."""

from primus.backends.megatron.overrides import known_options, set_elsewhere

SAME = {
    "train_iters": "train.steps",
    "seq_length": "train.seq_len",
    "micro_batch_size": "train.local_batch_size",
    "global_batch_size": "train.global_batch_size",
    "seed": "seed",
    "lr": "optimizer.lr",
    "lr_warmup_iters": "optimizer.warmup_steps",
    "weight_decay": "optimizer.weight_decay",
    "clip_grad": "optimizer.max_grad_norm",
    **{f"adam_{name}": f"optimizer.{name}" for name in ("beta1", "beta2", "eps")},
    "tensor_model_parallel_size": "parallelism.tp",
    "pipeline_model_parallel_size": "parallelism.pp",
    "context_parallel_size": "parallelism.cp",
    "expert_model_parallel_size": "parallelism.ep",
    "recompute_granularity": "train.activation_checkpoint",
    "moe_router_force_load_balancing": "train.even_routing",
    "num_layers": "model.n_layers",
    "hidden_size": "model.dim",
    "ffn_hidden_size": "model.ffn_dim",
    "num_attention_heads": "model.n_heads",
    "num_query_groups": "model.n_kv_heads",
    "norm_epsilon": "model.norm_eps",
}
"""The arguments whose key in Primus takes the same values."""
_NEAREST = {
    "min_lr": "optimizer.min_lr_factor",
    "lr_decay_style": "optimizer.decay",
    "save_interval": "checkpoint.every",
    "eval_interval": "eval.every",
    "mock_data": "data=mock",
    "data_path": "data=tokens and data.path",
    "tokenizer_model": "data.tokenizer",
    "fp8": "precision=fp8",
}


def hint(key: str) -> str | None:
    """Returns a sentence on what to type in place of one of Megatron's arguments, or None for any other key."""
    name = key.replace("-", "_")
    is_open = name in known_options()["open"] and f"backend=megatron +backend.overrides.{name}"
    ours = SAME.get(name) or _NEAREST.get(name) or set_elsewhere(name) or is_open
    return f"It is Megatron's name. Use {ours}." if ours else None
