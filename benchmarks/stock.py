"""Stock TorchTitan on one of the benchmark's shapes: its own trainer, model, loss and metrics.

It gets only what it needs to run on a CPU, and random tokens that cost it no time to load.
"""

import dataclasses
import itertools
import json
import resource
import sys
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from primus.backends.torchtitan import cpu


def main(shape: dict[str, Any]) -> None:
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        cpu.import_torchtitan()
        answers: dict[str, Any] = {  # to TorchTitan's memory monitor, which asks what only a GPU knows
            "get_device_name": "CPU",
            "get_device_properties": SimpleNamespace(total_memory=1),
            "memory_stats": {},
            "reset_peak_memory_stats": None,
            "empty_cache": None,
        }
        for name, answer in answers.items():
            setattr(torch.cpu, name, lambda *_, answer=answer: answer)
    from torchtitan.config import JobConfig
    from torchtitan.models.llama3 import TransformerModelArgs
    from torchtitan.protocols.train_spec import get_train_spec, register_train_spec
    from torchtitan.train import Trainer

    args = TransformerModelArgs(
        **{name: shape[f"model.{name}"] for name in ("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size")},
        multiple_of=shape["model.ffn_dim"],
        rope_theta=500000,
    )
    spec = dataclasses.replace(
        get_train_spec("llama3"),
        model_args={"shape": args},
        build_dataloader_fn=None,
        build_tokenizer_fn=None,
    )
    register_train_spec("stock", spec)
    job = JobConfig()
    job.model.name, job.model.flavor, job.job.dump_folder = "stock", "shape", shape["run.dir"]
    job.training.seq_len, job.training.local_batch_size = (
        shape["train.seq_len"],
        shape["train.local_batch_size"],
    )
    job.training.steps, job.lr_scheduler.warmup_steps = shape["train.steps"], 0
    job.training.mixed_precision_param = "bfloat16" if on_gpu else "float32"
    job.activation_checkpoint.mode, job.compile.enable = "none", True

    trainer = Trainer(job)
    batches, seconds = trainer.batch_generator(_random_batches(shape)), []
    for trainer.step in range(1, job.training.steps + 1):
        started = time.perf_counter()
        trainer.gc_handler.run(trainer.step)
        trainer.train_step(batches)
        torch.get_device_module(trainer.device).synchronize()
        seconds.append(time.perf_counter() - started)
    peak = torch.cuda.max_memory_reserved() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    parameters = sum(weight.numel() for weight in trainer.model_parts[0].parameters())
    print(json.dumps({"step_seconds": seconds, "peak_memory_gib": peak / 2**30, "parameters": parameters}))


def _random_batches(shape: dict[str, Any]) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
    for _ in itertools.count():
        tokens = torch.randint(shape["model.vocab_size"], (shape["train.local_batch_size"], shape["train.seq_len"] + 1))
        yield {"input": tokens[:, :-1].contiguous()}, tokens[:, 1:].contiguous()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
