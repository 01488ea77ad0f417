"""Translates Megatron-LM's arguments, as AMD's Primus states them."""

from collections.abc import Mapping
from typing import Any

from primus.backends.megatron.native_keys import SAME
from primus.backends.megatron.overrides import check_overrides
from primus.errors import Refusal
from primus.importing.translation import OWN_RECORDS, Translation

_DECAYS = {"cosine": "cosine", "linear": "linear", "wsd": "wsd", "constant": "linear"}
_AS_PRIMUS_HAS_THEM = {"overlap_grad_reduce": True, "overlap_param_gather": True, "gradient_accumulation_fusion": False}
_OF_FP8 = ("fp8_recipe", "fp8_amax_history_len", "fp8_amax_compute_algo")


def translate(stated: Mapping[str, Any], defaults: Mapping[str, Any]) -> Translation:
    source = Translation(stated, defaults)
    source.choices["backend"] = "megatron"
    for name, key in SAME.items():
        if key == "model.norm_eps":
            source.drop(name, reason=f"the model keeps its published one; {key} sets another")
        elif key == "parallelism.ep" or not (key.startswith("parallelism.") and source.take(name) == 1):
            source.carry(name, key)
    source.values.setdefault(
        "train.activation_checkpoint", "selective" if source.take("recompute_activations") else "none"
    )
    if source.stated.get("recompute_method") == "block" and source.stated.get("recompute_num_layers") == 0:
        source.values["train.activation_checkpoint"] = "none"
    source.drop("init_method_std", reason="Primus initialises the weights in its own way")
    _schedule(source)
    _layout_and_precision(source)
    _data_and_records(source)
    for name in (name for name in source.open_names() if not source.is_default(name)):
        try:
            check_overrides({name: source.stated[name]})
        except Refusal as refusal:
            if "is not an option" not in (said := str(refusal)):
                source.leave(name, said.removeprefix(f"backend.overrides.{name} ").rstrip("."))
        else:
            is_usual = _AS_PRIMUS_HAS_THEM.get(name) == source.take(name)
            source.values |= {} if is_usual else {f"backend.overrides.{name}": source.take(name)}
    return source


def _schedule(source: Translation) -> None:
    style = str(source.take("lr_decay_style")).lower()
    peak, least = source.values.get("optimizer.lr"), source.take("min_lr")
    source.carry("lr_decay_style", "optimizer.decay", _DECAYS.get(style, style))
    if style == "constant":
        source.values["optimizer.min_lr_factor"] = 1.0
    elif peak and isinstance(least, int | float):
        source.carry("min_lr", "optimizer.min_lr_factor", float(f"{least / peak:.6g}"))
    else:
        source.leave("min_lr", "it is carried as a share of lr, and one of the two is no number")
    if source.stated.get("lr_decay_iters") == source.take("train_iters"):
        source.drop("lr_decay_iters")


def _layout_and_precision(source: Translation) -> None:
    is_sharded, shards_optimizer = source.take("use_torch_fsdp2"), source.take("use_distributed_optimizer")
    source.choices["parallelism"] = "fsdp" if is_sharded or shards_optimizer else "ddp"
    source.values |= {} if is_sharded else {"backend.overrides.use_torch_fsdp2": False}
    if source.values["train.activation_checkpoint"] == "none":
        source.drop("recompute_")
    elif source.take("recompute_method") != "block":  # every layer is recomputed
        source.drop("recompute_num_layers")
    if source.take("sequence_parallel") is not True and source.values.get("parallelism.tp", 1) > 1:
        source.leave("sequence_parallel", "it is always on under tensor parallelism")
    source.drop("cross_entropy_")  # Primus's fused loss gives the same numbers
    plain = "fp32" if source.take("bf16") is False and not source.stated.get("fp16") else "bf16"
    source.choices["precision"] = "fp8" if source.stated.get("fp8") else plain
    if not source.stated.get("fp8"):
        source.drop("fp8")
    elif source.take("fp8_recipe") == "mxfp8":
        source.choices["precision"] = "mxfp8"
        source.take("fp8")
    else:
        if source.stated["fp8"] == "hybrid":
            source.take("fp8")
        for name in _OF_FP8 if source.take("fp8_recipe") == "delayed" else _OF_FP8[:1]:
            source.carry(name, f"backend.overrides.{name}")


def _data_and_records(source: Translation) -> None:
    name = "train_data_path" if source.stated.get("train_data_path") else "data_path"
    paths = source.take(name) or []
    words = [str(each) for each in (paths if isinstance(paths, list) else str(paths).split())]
    source.choose_data(
        "moe_router_force_load_balancing", "tokens" if words and not source.take("mock_data") else "mock"
    )
    if source.take("mock_data") is False and not words:
        source.leave("mock_data", "the file names no data, so data=mock stands in. Give data=tokens and data.path")
    if source.choices["data"] == "tokens":
        is_weighted = len(words) % 2 == 0 and all(each.replace(".", "", 1).isdecimal() for each in words[::2])
        source.carry(name, "data.path", words[1::2] if is_weighted else words)
        if is_weighted:
            source.carry(name, "data.weights", [float(each) for each in words[::2]])
        source.carry("tokenizer_model", "data.tokenizer")
    else:
        source.drop("tokenizer_", "eod_mask_loss", "valid_data_path", "test_data_path", "num_workers")
    if source.stated.get("save"):
        source.carry("save_interval", "checkpoint.every")
    else:
        source.drop("save_", "no_save_", "disable_last_saving", "ckpt_format")
    if not source.stated.get("load"):
        source.drop("no_load_", "finetune", "auto_continue_train")
    if source.take("eval_iters"):
        source.carry("eval_interval", "eval.every")
    if source.take("disable_wandb") is False:
        source.values["wandb.mode"] = "online"
        source.carry("wandb_project", "wandb.project")
    source.drop("max_position_embeddings", "eval_interval", "wandb_")
    source.drop("load", reason="checkpoint.init_from takes Hugging Face weights, or a run")
    source.drop("save", "log_", "tensorboard_", "disable_tensorboard", reason=OWN_RECORDS)
