"""A run as TorchTitan's two configs: the job's options and the model's arguments."""

import functools
import importlib
from collections.abc import Mapping
from typing import Any

from torchtitan.config import JobConfig
from torchtitan.models.deepseek_v3 import DeepSeekV3ModelArgs
from torchtitan.models.llama3.model.args import RoPEScalingArgs, TransformerModelArgs
from torchtitan.models.moe import MoEArgs
from torchtitan.models.qwen3 import Qwen3ModelArgs

from primus.backends.torchtitan import quantization
from primus.backends.torchtitan.description import native_options
from primus.backends.torchtitan.patches import chosen
from primus.config.schema import RunConfig
from primus.config.schema.model import Model


def job_config(config: RunConfig, extra: Mapping[str, Any] | None = None) -> JobConfig:
    """The user's own overrides beat `extra`."""
    quantization.register_converter()
    job = JobConfig()
    job.job.dump_folder = str(config.folder)
    for name, value in {**native_options(config), **(extra or {}), **config.backend.overrides}.items():
        *path, last = name.split(".")
        section = functools.reduce(getattr, path, job)
        getattr(section, last)  # an unknown option must not become a new attribute
        setattr(section, last, list(value) if isinstance(value, list) else value)
    if job.experimental.custom_import:  # it may register a converter or a compiler backend
        importlib.import_module(job.experimental.custom_import)
    return job


def model_args(config: RunConfig) -> Any:
    model = config.model
    shared = {
        "dim": model.dim,
        "n_layers": model.n_layers,
        "n_heads": model.n_heads,
        "vocab_size": model.vocab_size,
        "norm_eps": model.norm_eps,
        "rope_theta": model.rope_theta,
        "max_seq_len": config.train.seq_len,
    }
    if model.architecture == "llama3":
        return TransformerModelArgs(**shared, **_llama(model))
    shared |= {"moe_inter_dim": model.moe.ffn_dim, "moe_args": _experts(config)}
    if model.architecture == "qwen3":
        return Qwen3ModelArgs(**shared, **_qwen(model))
    return DeepSeekV3ModelArgs(**shared, **_deepseek(model, config.uses_yarn))


def _llama(model: Model) -> dict[str, Any]:
    # TorchTitan takes the feed-forward size as int(multiplier * int(8 * dim / 3)).
    multiplier = (model.ffn_dim + 0.5) / int(8 * model.dim / 3)
    scaling = RoPEScalingArgs(model.rope_scaling, original_max_position_embeddings=model.rope_original_len)
    return {
        "n_kv_heads": model.kv_heads,
        "ffn_dim_multiplier": multiplier,
        "multiple_of": 1,
        "rope_scaling_args": scaling,
    }


def _qwen(model: Model) -> dict[str, Any]:
    return {
        "n_kv_heads": model.kv_heads,
        "head_dim": model.head_size,
        "hidden_dim": model.ffn_dim,
        "moe_enabled": model.n_moe_layers > 0,
    }


def _deepseek(model: Model, with_yarn: bool) -> dict[str, Any]:
    return {
        "inter_dim": model.ffn_dim,
        "n_dense_layers": model.n_layers - model.n_moe_layers,
        "q_lora_rank": model.mla.q_rank,
        "kv_lora_rank": model.mla.kv_rank,
        "qk_nope_head_dim": model.mla.nope_head_dim,
        "qk_rope_head_dim": model.mla.rope_head_dim,
        "v_head_dim": model.mla.v_head_dim,
        "mscale": model.mla.yarn_mscale,
        "rope_factor": model.rope_scaling if with_yarn else 1.0,
        "original_seq_len": model.rope_original_len,
    }


def _experts(config: RunConfig) -> MoEArgs:
    moe = config.model.moe
    return MoEArgs(
        num_experts=moe.n_experts or 1,
        num_shared_experts=moe.n_shared,
        top_k=moe.top_k,
        score_func=moe.score,
        route_norm=moe.normalize,
        route_scale=moe.scale,
        score_before_experts=False,
        num_expert_groups=moe.n_groups if moe.n_groups > 1 else None,
        num_limited_groups=moe.top_groups if moe.n_groups > 1 else None,
        use_grouped_mm=chosen(config, "grouped_mm") != "loop",
        load_balance_coeff=moe.bias_rate or None,
    )
