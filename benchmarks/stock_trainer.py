"""The `Trainer` of transformers, compiled, on tokens that cost it nothing to load."""

import json
import sys
import tempfile
import time
from typing import Any

import torch
import transformers

from benchmarks.timing import print_timings
from primus.backends.transformers.model import library_config
from primus.config import keys
from primus.config.convert import from_flat, resolved


def main() -> None:
    config = resolved(from_flat(keys.flatten(json.loads(sys.argv[1]))))
    train, timed = config.train, list[dict[str, float]]()
    experts = {"experts_implementation": "eager"} if config.kernels.grouped_mm == "loop" else {}
    model = transformers.AutoModelForCausalLM.from_config(library_config(config), **experts)
    model.config.use_cache = False
    tokens = torch.randint(config.model.vocab_size, (train.steps * config.global_batch_size, train.seq_len))

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            torch.get_device_module(model.device).synchronize()
            timed.append({"step_seconds": time.perf_counter() - self.started, "time": time.time()})

    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            max_steps=train.steps,
            per_device_train_batch_size=train.local_batch_size,
            gradient_accumulation_steps=train.grad_accum,
            gradient_checkpointing=train.activation_checkpoint != "none",
            bf16=config.precision.dtype == "bfloat16",
            use_cpu=config.on_cpu,
            torch_compile=train.compile,
            optim="adamw_torch_fused",
            save_strategy="no",
            report_to=[],
        )
        samples = [{"input_ids": each, "labels": each} for each in tokens]
        transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[Clock()]).train()
    print_timings(timed, model)


if __name__ == "__main__":
    main()
