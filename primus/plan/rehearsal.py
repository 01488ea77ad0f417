"""Shrinks a settled run until this machine's CPU can train it, keeping every kind of thing that it does."""

import dataclasses
import math
from typing import Any

from primus.backends import describe_backend
from primus.config.compose import Request
from primus.config.convert import from_flat
from primus.config.groups import Catalog
from primus.config.schema import Run, RunConfig
from primus.config.schema.launch import Container, LauncherSettings
from primus.config.schema.machine import Kernels, Parallelism, Precision, Profile
from primus.config.schema.model import Model
from primus.data.video.shapes import PATCH
from primus.plan.arrange import changed
from primus.plan.counts import parameters
from primus.plan.describe import describe_sample
from primus.plan.layout import describe_layout

STEPS, SAVE_AT = 4, 2
MAX_RANKS = 8
_SEQ_LEN, _VOCAB_SIZE = 64, 512


def miniature(config: RunConfig, given: frozenset[str]) -> tuple[Request, list[str]]:
    """The request for the rehearsal, and notes on what it shrank and what it cannot try."""
    layout = _small_layout(config)
    full_size = describe_backend(config).FULL_SIZE_OPTIONS
    left_out = [name for name in config.backend.overrides if name.startswith(full_size)]
    # Compiling for a CPU takes longer than all the rest and makes other kernels, so it has to be asked for.
    compiles = bool(config.train.compile) and "train.compile" in given
    changes: dict[str, Any] = {
        "nodes": 1,
        "gpus_per_node": layout.dp * layout.tp * layout.pp * layout.cp,
        "hw": from_flat(Catalog().compose({"hw": "cpu"})).hw,
        "launcher": LauncherSettings(),
        "run": Run(name=f"{(config.run.name or '').removesuffix('-rehearsal')}-rehearsal"),
        "container": Container(),
        "kernels": Kernels(),
        "profile": Profile(),
        "parallelism": layout,
        "backend.overrides": {key: value for key, value in config.backend.overrides.items() if key not in left_out},
        "train.steps": STEPS,
        "train.local_batch_size": 2 * layout.pp,
        "train.grad_accum": min(config.train.grad_accum, 2),
        "train.global_batch_size": None,
        "train.compile": compiles,
        "optimizer.warmup_steps": min(config.optimizer.warmup_steps or 0, 1),
        "eval.every": SAVE_AT if config.eval.every else 0,
        "eval.samples": min(config.eval.samples, 8),
        "checkpoint.every": SAVE_AT,
        "checkpoint.init_from": None,
        "wandb.mode": "disabled" if config.wandb.mode == "disabled" else "offline",
    }
    if config.precision.scaling and not describe_backend(config).EMULATES_FP8:
        changes["precision"] = Precision("bf16", config.precision.dtype)
    language = {"model": _small_model(config, layout), "train.seq_len": _SEQ_LEN}
    small = changed(config, changes | (_small_video(config) if config.model.is_video else language))
    return Request(small), [_shrunk(config, small), _untried(config, small, left_out)]


def _small_layout(config: RunConfig) -> Parallelism:
    """Two of each degree. A language model's context parallelism needs GPUs, and only its sharding is kept."""
    layout = config.parallelism
    if config.model.is_video:
        return changed(layout, {name: min(getattr(layout, name), 2) for name in ("dp_replicate", "dp_shard", "cp")})
    degrees = {name: min(getattr(layout, name), 2) for name in ("dp_replicate", "tp", "pp")}
    degrees["dp_shard"] = min(layout.dp_shard * layout.cp, 2)
    if math.prod(degrees.values()) > MAX_RANKS:
        degrees["dp_replicate"] = 1
    shards_experts = 1 < layout.ep < layout.dp_shard * layout.cp and layout.tp == 1
    if shards_experts and 2 * math.prod(degrees.values()) <= MAX_RANKS:
        degrees["dp_shard"] = 4  # so that each expert is still sharded
    return dataclasses.replace(layout, **degrees, cp=1, ep=min(layout.ep, 2))  # type: ignore[arg-type]


def _small_model(config: RunConfig, layout: Parallelism) -> Model:
    """Every width is a multiple of 32 on each of two ranks, as FP8's blocks need."""
    model, moe = config.model, config.model.moe
    any_tokens = config.data.kind == "mock" or config.data.tokenizer == "bytes"
    changes: dict[str, Any] = {
        "dim": 128,
        "n_layers": 2 * layout.pp,
        "n_heads": 4,
        "n_kv_heads": model.n_kv_heads and (4 if model.kv_heads == model.n_heads else 2),
        "head_dim": model.head_dim and 32,
        "ffn_dim": 256,
        "vocab_size": _VOCAB_SIZE if any_tokens else model.vocab_size,
    }
    if model.has_latent_attention:
        sizes = {"q_rank": model.mla.q_rank and 64, "kv_rank": 64, "nope_head_dim": 32, "rope_head_dim": 32}
        changes |= {f"mla.{name}": size for name, size in sizes.items()} | {"mla.v_head_dim": 32}
    if model.n_moe_layers:
        sizes = {"n_experts": 8, "ffn_dim": 64, "top_groups": 1, "n_groups": min(moe.n_groups, 2)}
        sizes |= {"top_k": min(moe.top_k, 2), "n_shared": min(moe.n_shared, 1)}
        changes |= {f"moe.{name}": size for name, size in sizes.items()}
    return changed(model, changes | {"moe.n_dense_layers": min(moe.n_dense_layers, 1) if model.n_moe_layers else 0})


def _small_video(config: RunConfig) -> dict[str, Any]:
    side = 2 * PATCH * config.model.video.vae_stride
    shape = {"dim": 64, "n_layers": 2, "n_heads": 4, "ffn_dim": 128}
    shape |= {"video.latent_channels": 8, "video.text_dim": 32, "video.freq_dim": 32}
    return {
        "model": changed(config.model, {**shape, "video.encoders": None}),
        "data.frames": min(config.data.frames, 5),
        "data.height": side,
        "data.width": side,
        "generate.steps": min(config.generate.steps, 4),
        "generate.every": SAVE_AT if config.generate.every else 0,
    }


def _shrunk(full: RunConfig, small: RunConfig) -> str:
    changes = {
        "parameters": [f"{parameters(each.model):,}" for each in (full, small)],
        "layout": [describe_layout(each.parallelism) for each in (full, small)],
        "local batch": [f"{each.train.local_batch_size} x {describe_sample(each)}" for each in (full, small)],
        "steps": [f"{each.train.steps:,}" for each in (full, small)],
    }
    listed = "; ".join(f"{name} {before} -> {now}" for name, (before, now) in changes.items() if before != now)
    return f"This is a rehearsal on the CPU, and its figures say nothing of the real run's. Shrunk: {listed}."


def _untried(full: RunConfig, small: RunConfig, left_out: list[str]) -> str:
    untried = {
        "memory and speed at full size (task=plan estimates them)": True,
        f"the kernels and the communication library of hw={full.hw.name}": not full.on_cpu,
        "torch.compile (train.compile=true tries it)": full.train.compile and not small.train.compile,
        f"precision={full.precision.name}": full.precision != small.precision,
        "context parallelism": full.parallelism.cp > 1 == small.parallelism.cp,
        "the real VAE and text encoder": full.model.video.encoders,
        f"container={full.container.name}": full.container.name != "none",
        "the settings of kernels": full.kernels != small.kernels,
        "replicas beside the other degrees": full.parallelism.dp_replicate > 1 == small.parallelism.dp_replicate,
        "the network between nodes": full.nodes > 1,
        f"launcher={full.launcher.name}": full.launcher.name != "local",
        f"loading {full.checkpoint.init_from}": full.checkpoint.init_from,
        f"run.dir={full.run.dir}, in place of which it has a new folder": full.run.dir,
        "logging to W&B online": full.wandb.mode == "online",
        **{f"backend.overrides.{name}": True for name in left_out},
    }
    return f"Not tried: {'; '.join(name for name, applies in untried.items() if applies)}."
