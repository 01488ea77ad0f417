"""Stock TorchTitan on one of the benchmark's shapes: its own trainer, model, loss and metrics.

It gets only what it needs to run on a CPU, and random tokens that cost it no time to load.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.timing import Program, time_steps
from primus.backends.torchtitan import patches
from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.kernels.attention import with_padded_values
from primus.training.fsdp import reduce_by_plain_sums
from primus.training.patching import replace


def build(config: RunConfig) -> Program:
    if config.on_cpu:
        _import_for_a_cpu()
    from torchtitan.protocols.train_spec import get_train_spec, register_train_spec
    from torchtitan.train import Trainer

    from primus.backends.torchtitan.models import job_config, model_args

    args = model_args(updated(config, {"kernels.grouped_mm": "torch"}))
    replaced = {"model_args": {"shape": args}, "build_dataloader_fn": None, "build_tokenizer_fn": None}
    job = job_config(updated(config, {"train.loss": "compiled", "train.keep_gathered": False}))
    job.model.name, job.model.flavor = f"stock-{id(args)}", "shape"
    register_train_spec(job.model.name, dataclasses.replace(get_train_spec(config.model.architecture), **replaced))

    if config.on_cpu:
        _compute_as_on_a_gpu(config)
    elif torch.version.hip:
        _fuse_latent_attention()
    trainer = Trainer(job)
    if config.on_cpu:
        reduce_by_plain_sums(trainer.model_parts[0])
        patches.adapt_model(trainer.model_parts[0])
    batches = trainer.batch_generator(_random_batches(config))

    def take_step(step: int) -> None:
        trainer.step = step
        trainer.gc_handler.run(step)
        trainer.train_step(batches)

    return take_step, trainer.model_parts[0]


def _import_for_a_cpu() -> None:
    patches.import_torchtitan()
    answers: dict[str, Any] = {  # to TorchTitan's memory monitor, which asks what only a GPU knows
        "get_device_name": "CPU",
        "get_device_properties": SimpleNamespace(total_memory=1),
        "memory_stats": {},
        "reset_peak_memory_stats": None,
        "empty_cache": None,
    }
    for name, answer in answers.items():
        setattr(torch.cpu, name, lambda *_, answer=answer: answer)


def _compute_as_on_a_gpu(config: RunConfig) -> None:
    """Makes selective checkpointing keep attention's output, and BF16 experts one grouped GEMM, as on a GPU."""
    from torchtitan.models.llama3.infra.parallelize import _op_sac_save_list

    _op_sac_save_list.add(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default)
    is_bf16 = config.precision.dtype == "bfloat16"
    replace("torchtitan.models.deepseek_v3.model.args", "has_cuda_capability", lambda *_: is_bf16)


def _fuse_latent_attention() -> None:
    """Gives stock DeepSeek the attention kernel that Primus uses, so that only the rest is compared.

    Stock's SDPA would hold all of the scores, since the values are narrower than the keys. Its users take FlexAttention
    instead.
    """
    from torchtitan.models.attention import ScaledDotProductAttentionWrapper as Attention

    def forward(self: Any, *qkv: torch.Tensor, **options: Any) -> torch.Tensor:
        return with_padded_values(functools.partial(stock_forward, self))(*qkv, **options)

    stock_forward = replace(Attention, "forward", forward)


def _random_batches(config: RunConfig) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
    for _ in itertools.count():
        tokens = torch.randint(config.model.vocab_size, (config.train.local_batch_size, config.train.seq_len + 1))
        yield {"input": tokens[:, :-1].contiguous()}, tokens[:, 1:].contiguous()


if __name__ == "__main__":
    time_steps(build)
