"""A run as the two things that TorchTitan's trainer is built from: a job config and a train spec."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torchtitan.components.optimizer import build_optimizers, build_optimizers_with_moe_load_balancing
from torchtitan.config import JobConfig
from torchtitan.distributed.pipeline_parallel import pipeline_llm
from torchtitan.protocols.train_spec import TrainSpec, get_train_spec, register_train_spec

from primus.backends.torchtitan import layers, patches, quantization, weights
from primus.backends.torchtitan.description import native_options
from primus.backends.torchtitan.models import build_model, model_args, tie_embeddings
from primus.backends.torchtitan.parallel import Dims, parallelize
from primus.config.schema import RunConfig

_numbers = itertools.count()


def job_config(config: RunConfig, extra: Mapping[str, Any] | None = None) -> JobConfig:
    """The user's own overrides beat `extra`."""
    quantization.register_converter()
    job = JobConfig()
    job.job.dump_folder = config.run.dir or "."
    for name, value in {**native_options(config), **(extra or {}), **config.backend.overrides}.items():
        *path, last = name.split(".")
        section = functools.reduce(getattr, path, job)
        getattr(section, last)  # an unknown option must not become a new attribute
        setattr(section, last, list(value) if isinstance(value, list) else value)
    return job


def train_spec(config: RunConfig, device: torch.device, metrics: Callable[..., Any]) -> TrainSpec:
    """The family's own spec, with Primus's shape, corrections and loss, and without its data."""
    stock, args = get_train_spec(config.model.family), model_args(config)
    fused = config.train.loss == "fused"

    def prepare(part: nn.Module, dims: Dims, job: JobConfig) -> nn.Module:
        part = parallelize(config, part, dims, job)
        if fused:
            layers.fuse_loss(part, compiled=bool(config.train.compile))
        if config.on_cpu:
            patches.adapt_model(part)
        vars(part)["init_weights"] = lambda buffer_device: initialise(part)
        return part

    def initialise(part: nn.Module) -> None:
        if config.model.tie_embeddings:
            tie_embeddings(part)  # leaving the meta device unties them
        with torch.device("meta"):
            whole = build_model(config, args)
        weights.initialise(part, whole, config.seed, device)

    return dataclasses.replace(
        stock,
        model_cls=functools.partial(build_model, config),
        model_args={config.model.name: args},
        parallelize_fn=prepare,
        # Qwen3's own spec has no pipeline, and never updates the experts' bias.
        pipelining_fn=pipeline_llm,
        build_optimizers_fn=(
            build_optimizers_with_moe_load_balancing if config.model.n_moe_layers else build_optimizers
        ),
        build_loss_fn=(lambda *_, **__: layers.total) if fused else stock.build_loss_fn,
        build_dataloader_fn=None,
        build_tokenizer_fn=None,
        build_metrics_processor_fn=metrics,
        state_dict_adapter=None,
    )


def register(job: JobConfig, spec: TrainSpec) -> None:
    """The trainer finds its spec by name, and a name can be registered once."""
    job.model.name, (job.model.flavor,) = f"primus-{next(_numbers)}", spec.model_args
    register_train_spec(job.model.name, spec)
