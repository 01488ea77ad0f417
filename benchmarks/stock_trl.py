"""TRL's `SFTTrainer` for one epoch of a folder's chats. It trains on the assistant's turns, in Primus's precision."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from benchmarks.timing import print_timings


class Timed(trl.SFTTrainer):
    trained_tokens = 0

    def training_step(self, model: Any, inputs: Any, *others: Any) -> Any:
        self.trained_tokens += int((inputs["labels"][:, 1:] != -100).sum())
        return super().training_step(model, inputs, *others)


def main() -> None:
    folder, rank, options = Path(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3])
    on_gpu, timed = torch.cuda.is_available(), list[dict[str, float]]()

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started, trainer.trained_tokens = time.perf_counter(), 0

        def on_step_end(self, *_: Any, **__: Any) -> None:
            torch.get_device_module(trainer.model.device).synchronize()
            timed.append({"step_seconds": time.perf_counter() - self.started, "trained_tokens": trainer.trained_tokens})

    loading = {"dtype": "bfloat16" if on_gpu and rank else "float32", "device_map": "cuda" if on_gpu else None}
    shared = {"num_train_epochs": 1, "assistant_only_loss": True, "save_strategy": "no", "report_to": []}
    with tempfile.TemporaryDirectory() as scratch:
        trainer = Timed(
            str(folder / "model"),
            trl.SFTConfig(scratch, bf16=on_gpu, use_cpu=not on_gpu, model_init_kwargs=loading, **shared, **options),
            train_dataset=datasets.Dataset.from_list(list(map(json.loads, (folder / "chats.jsonl").open()))),
            peft_config=peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear") if rank else None,
            callbacks=[Clock()],
        )
        trainer.train()
    print_timings(timed, trainer.model)


if __name__ == "__main__":
    main()
