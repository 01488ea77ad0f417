"""Well-known features that Primus does not have, and what it has instead.

The table is asked only about a key, option or value that has been found not to exist, so a plug-in may add any of them.
"""

from fnmatch import fnmatchcase

_TRACKERS = (
    "Every run writes metrics.jsonl. It can also log to W&B (wandb.mode=online), to TensorBoard (tensorboard=true), "
    "or through a callback that you write (callbacks=NAME)."
)
_TO_SAVE_MEMORY = "To save memory, use lora.rank=16, train.activation_checkpoint=full or more GPUs."

ABSENT = {
    "mlflow* *=mlflow": f"Primus has no MLflow tracker. {_TRACKERS}",
    "comet* *=comet*": f"Primus has no Comet tracker. {_TRACKERS}",
    "neptune* *=neptune": f"Primus has no Neptune tracker. {_TRACKERS}",
    "clearml* *=clearml": f"Primus has no ClearML tracker. {_TRACKERS}",
    "*deepspeed* zero zero[._]* *.zero *.zero_* parallelism=zero*": (
        "Primus does not use DeepSpeed. parallelism=fsdp shards weights, gradients and optimizer state, as ZeRO-3 does."
    ),
    "*qlora* *load_in_[48]bit *quantiz* *bitsandbytes* bnb* precision=int[48] precision=nf4": (
        f"Primus has no QLoRA, but precision=fp8 holds a LoRA's frozen weights in 8 bits. {_TO_SAVE_MEMORY}"
    ),
    "dora *[._]dora *rslora *lora[._]dropout": (
        "Primus has plain LoRA only, without dropout. Its keys are lora.rank, lora.alpha and lora.targets."
    ),
    "freeze* *.freeze* lora.train *modules_to_save": (
        "Primus cannot freeze or unfreeze chosen weights. It trains all of them, or only adapters with lora.rank=16."
    ),
    "optimizer.lr_scale*": "Primus has one learning rate for all weights: optimizer.lr.",
    "ema ema[._]* *[._]ema *.ema[._]*": "Primus keeps no moving average of the weights.",
    "*new_tokens *special_tokens*": (
        "Primus does not add tokens to a model. Add them to the tokenizer and the model with transformers, "
        "and give that folder as model=FOLDER."
    ),
    "reward* grpo* ppo ppo[._]* rl rl[._]* objective=grpo objective=ppo task=rl task=grpo data=prompts": (
        "Primus has no reinforcement learning. It can learn from preference pairs by DPO (data=preference), "
        "and a plug-in can add an objective."
    ),
    "sampler sampler.* *vllm*": "Primus has no vLLM or other inference server. task=generate samples from a model.",
    "objective=kto objective=orpo objective=simpo objective=ipo": (
        "DPO is the only preference objective that Primus has (data=preference). A plug-in can add another."
    ),
    "distill* teacher* objective=distill*": "Primus has no distillation. A plug-in can add an objective.",
    "*early_stop*": (
        "Primus has no early stopping. With eval.every=N it keeps the best checkpoint, for `export RUN --step best`."
    ),
    "fp16 *.fp16 precision=fp16 precision=float16 precision.dtype=float16": (
        "Primus does not train in FP16. Use precision=bf16."
    ),
    "*top_p generate.top_k": "Primus has no top-k or top-p sampling. It samples by generate.temperature alone.",
    "resume* *.resume*": (
        "Primus needs no key to resume. Use the verb `resume RUN`, or repeat the command with the same run.dir."
    ),
    "task=sft task=fine*tun* objective=sft": (
        "Primus has no separate mode for fine-tuning. Train with model=ORG/NAME and data=chat."
    ),
    "checkpoint.remote* checkpoint.s3* s3*": (
        "Primus does not copy checkpoints to object storage. They stay in run.dir, for another tool to copy."
    ),
    "launcher.after launcher.depend*": (
        "Primus cannot wait for another run. To have Slurm wait for a job, "
        "add +launcher.sbatch.dependency=afterok:JOB_ID."
    ),
    "launcher=kubernetes launcher=k8s launcher=ray": (
        "Primus starts runs on this machine or on Slurm. A plug-in can add a launcher."
    ),
    "task=export *push_to_hub": (
        "Primus uploads no model, and exports by a verb: `export RUN --to FOLDER` writes a folder that you can upload."
    ),
    "model=flux* data=images": (
        "Wan is the only diffusion model that Primus has. It trains on clips and still images, with data=video."
    ),
    "model=wan*_i2v*": "Primus has no Wan I2V model. model=wan2.2_ti2v_5b can start a clip from an image.",
}
"""What to tell the user, by glob patterns for a `key` or a `key=value`. Spaces separate an entry's patterns."""


def absent_feature(typed: str) -> str:
    """Returns what the table says about an unknown `key` or `key=value`, with a leading space, or nothing."""
    for patterns, explanation in ABSENT.items():
        if any(fnmatchcase(typed.lower(), pattern) for pattern in patterns.split()):
            return f" {explanation}"
    return ""
