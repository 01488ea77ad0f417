"""Stock TorchTitan on one of the benchmark's shapes: its own trainer, model, loss and metrics.

It gets only what it needs to run on a CPU, and random tokens that cost it no time to load.
"""

import dataclasses
import itertools
import json
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.timing import time_steps
from primus.backends.torchtitan import patches


def main(config: dict[str, Any]) -> None:
    on_cpu, model, train = config["hw"]["device"] == "cpu", config["model"], config["train"]
    if on_cpu:
        _import_for_a_cpu()
    from torchtitan.config import JobConfig
    from torchtitan.protocols.train_spec import get_train_spec, register_train_spec
    from torchtitan.train import Trainer

    replaced = {"model_args": {"shape": _model_args(model)}, "build_dataloader_fn": None, "build_tokenizer_fn": None}
    register_train_spec("stock", dataclasses.replace(get_train_spec(model["family"]), **replaced))
    job = JobConfig()
    job.model.name, job.model.flavor, job.job.dump_folder = "stock", "shape", config["run"]["dir"]
    job.training.seq_len, job.training.local_batch_size = train["seq_len"], train["local_batch_size"]
    job.training.steps, job.lr_scheduler.warmup_steps = train["steps"], 0
    job.training.mixed_precision_param = config["precision"]["dtype"]
    job.activation_checkpoint.mode, job.compile.enable = "none", True

    trainer = Trainer(job)
    if on_cpu:
        patches.adapt_model(trainer.model_parts[0])
    batches = trainer.batch_generator(_random_batches(model["vocab_size"], train))

    def take_step(step: int) -> None:
        trainer.step = step
        trainer.gc_handler.run(step)
        trainer.train_step(batches)

    time_steps(take_step, train["steps"], trainer.model_parts[0])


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


def _model_args(model: dict[str, Any]) -> Any:
    from torchtitan.models.deepseek_v3 import DeepSeekV3ModelArgs
    from torchtitan.models.llama3 import TransformerModelArgs
    from torchtitan.models.moe import MoEArgs

    shared = {name: model[name] for name in ("dim", "n_layers", "n_heads", "vocab_size", "rope_theta")}
    if model["family"] == "llama3":
        return TransformerModelArgs(**shared, n_kv_heads=model["n_kv_heads"], multiple_of=model["ffn_dim"])
    moe, mla = model["moe"], model["mla"]
    routing = {"score_func": moe["score"], "route_norm": moe["normalize"], "score_before_experts": False}
    return DeepSeekV3ModelArgs(
        **shared,
        inter_dim=model["ffn_dim"],
        moe_inter_dim=moe["ffn_dim"],
        n_dense_layers=moe["n_dense_layers"],
        moe_args=MoEArgs(moe["n_experts"], moe["n_shared"], top_k=moe["top_k"], **routing),
        kv_lora_rank=mla["kv_rank"],
        qk_nope_head_dim=mla["nope_head_dim"],
        qk_rope_head_dim=mla["rope_head_dim"],
        v_head_dim=mla["v_head_dim"],
    )


def _random_batches(vocab_size: int, train: dict[str, Any]) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
    for _ in itertools.count():
        tokens = torch.randint(vocab_size, (train["local_batch_size"], train["seq_len"] + 1))
        yield {"input": tokens[:, :-1].contiguous()}, tokens[:, 1:].contiguous()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
