"""A slip gets a suggestion. A feature that Primus lacks is called absent, and gets none."""

import re
import typing

import pytest

from primus import api
from primus.config import keys
from primus.config.absent import ABSENT, absent_feature
from primus.config.groups import GROUPS, Catalog
from primus.config.unknown_keys import OTHER_NAMES
from primus.errors import Refusal, did_you_mean

MEANT = {
    "trian.stpes": "train.steps",
    "Train_Steps": "train.steps",
    "train.seqlen": "train.seq_len",
    "train.seq_length": "train.seq_len",
    "optim.lr": "optimizer.lr",
    "optimizer.learning_rate": "optimizer.lr",
    "optimizer.betas": "optimizer.beta1 or optimizer.beta2",
    "model.n_experts": "model.moe.n_experts",
    "train.weight_decay": "optimizer.weight_decay",
    "train.seed": "seed",
    "slurm.partition": "launcher.partition",
    "generat.batch_size": "generate.batch_size",
    "batch_size": "train.local_batch_size or train.global_batch_size",
    "evn.NCCL_DEBUG": "env.NCCL_DEBUG",
    "hw=mi30x": "mi300x",
    "task=evaluate": "eval",
    "objective=dop": "dpo",
}
NOT_A_SLIP = {
    "mlflow.uri": "Primus has no MLflow tracker",
    "grpo.beta": "Primus has no reinforcement learning",
    "checkpoint.remote": "does not copy checkpoints to object storage",
    "precision.autocast": "precision.autocast was removed",
    "train.ema": "no moving average",
    "generate.top_k": "no top-k",
    "precision.dtype=float16": "Use precision=bf16",
    "task=export": "`export RUN --to FOLDER`",
    "critic.lr": "Primus has no such setting. `--cfg job` prints the keys.",
    "aim.project": "Primus has no such setting",
    "parallelism.sp": "Under parallelism, use dp_shard, dp_replicate, tp, pp, cp or ep.",
    "parallelism=fsdp_cp": "The options are",
    "model=qwen3_4b": "ORG/NAME",
    "hw=mi250x": "The options are",
    "hw=a100": "The options are",
    "objective=cpo": "The options are",
}


def refusal_of(typed):
    with pytest.raises(Refusal) as refusal:
        api.compose(["hw=cpu", typed if "=" in typed else f"{typed}=1"])
    return str(refusal.value)


@pytest.mark.parametrize("typed", MEANT)
def test_a_slip_or_a_right_name_in_the_wrong_section_gets_a_suggestion(typed):
    assert f"Did you mean {MEANT[typed]}?" in refusal_of(typed)


@pytest.mark.parametrize("typed", NOT_A_SLIP)
def test_what_primus_lacks_is_not_taken_for_a_slip(typed):
    message = refusal_of(typed)
    assert NOT_A_SLIP[typed] in message
    assert "Did you mean" not in message


def test_every_key_is_found_from_a_slip_in_its_last_letters():
    known = list(keys.key_types())
    slips = {key[:-2] + key[-1] + key[-2]: key for key in known} | {key + key[-1]: key for key in known}
    assert [typed for typed, key in slips.items() if key not in did_you_mean(typed, known)] == []


def all_that_exists():
    values = [
        f"{key}={value}"
        for key, annotation in keys.key_types().items()
        for kind in keys.alternatives(annotation)
        if typing.get_origin(kind) is typing.Literal
        for value in typing.get_args(kind)
    ]
    options = [f"{group}={option}" for group in GROUPS for option in Catalog().options(group)]
    return [*keys.key_types(), *GROUPS, *values, *options]


def test_nothing_that_exists_is_called_absent():
    assert [name for name in all_that_exists() if absent_feature(name)] == []


def test_the_keys_that_are_offered_instead_exist():
    offered = [key for ours in OTHER_NAMES.values() for key in ours]
    offered += re.findall(r"\b[a-z]+(?:\.\w+)+(?<!jsonl)\b(?<!_ti2v_5b)|\b[a-z]+(?==)", " ".join(ABSENT.values()))
    assert len(offered) > len(OTHER_NAMES)
    assert [key for key in offered if not keys.is_key(key)] == []
