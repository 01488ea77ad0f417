"""Explains a key that does not exist. It suggests another only if the user plausibly meant that key."""

from collections.abc import Collection

from primus.config.absent import absent_feature
from primus.config.retired import current_key
from primus.errors import mistyped_names, one_of, shortened_names, suggestion
from primus.plugins import native_key_hint

_BATCH_SIZES = ("train.local_batch_size", "train.global_batch_size")
OTHER_NAMES = {
    "learning_rate": ("optimizer.lr",),
    "lr_scheduler_type": ("optimizer.decay",),
    "warmup": ("optimizer.warmup_steps",),
    "warmup_ratio": ("optimizer.warmup_steps",),
    "batch_size": _BATCH_SIZES,
    "per_device_train_batch_size": ("train.local_batch_size",),
    "gradient_accumulation_steps": ("train.grad_accum",),
    "gradient_checkpointing": ("train.activation_checkpoint",),
    "max_steps": ("train.steps",),
    "num_epochs": ("train.epochs",),
    "num_train_epochs": ("train.epochs",),
    "max_length": ("train.seq_len",),
    "max_seq_length": ("train.seq_len",),
    "max_new_tokens": ("generate.max_tokens",),
    "save_steps": ("checkpoint.every",),
    "save_total_limit": ("checkpoint.keep",),
    "eval_steps": ("eval.every",),
    "output_dir": ("run.dir",),
    "model_name_or_path": ("model",),
    "model_path": ("model", "checkpoint.init_from"),
    "checkpoint_path": ("checkpoint.init_from", "run.dir"),
    "lora_r": ("lora.rank",),
    "num_workers": ("data.workers",),
    "target_modules": ("lora.targets",),
    "nproc_per_node": ("gpus_per_node",),
    "ranks": ("gpus_per_node", "nodes"),
    "gpus": ("gpus_per_node",),
    "num_gpus": ("gpus_per_node",),
    "report_to": ("wandb.mode", "tensorboard", "callbacks"),
}
"""Primus's keys for what other trainers, such as Hugging Face's, call by these names."""
OTHER_SECTIONS = {"slurm": "launcher", "docker": "container", "scheduler": "optimizer", "peft": "lora"}


def explain_unknown(key: str, known: Collection[str], open_maps: Collection[str]) -> str:
    """Returns the message that refuses `key`. `known` holds the schema's keys, and `open_maps` those like `env`."""
    if (now := current_key(key)) != key:
        return f"{key} was renamed. Use {now}." if now else f"{key} was removed from Primus. Leave it out."
    advice = _advice(key, known) or suggestion(_in_mistyped_map(key, open_maps))
    return f"{key} is not a key.{advice or _where_keys_are_listed(key, known)}"


def _advice(key: str, known: Collection[str]) -> str:
    section, _, last = key.rpartition(".")
    names = list(dict.fromkeys([*known, *(each.partition(".")[0] for each in known)]))
    has_this_last_part = [each for each in known if each.endswith(f".{last}")]
    # A bare `lr` is an argument of Megatron's too, but whoever types it most likely left out the section.
    if (section or len(has_this_last_part) != 1) and (native := native_key_hint(key)):
        return f" {native}"
    if ours := OTHER_NAMES.get(key.replace(".", "_")):
        return suggestion(ours)
    slips = mistyped_names(key, names)
    if last in OTHER_NAMES and not slips:
        return suggestion(OTHER_NAMES[last])
    return absent_feature(key) or suggestion(slips or shortened_names(key, names) or _in_other_section(key, names))


def _in_other_section(key: str, names: Collection[str]) -> list[str]:
    """Returns the key that has this key's last part under another section, if that is likely to be the one meant."""
    section, last = key.partition(".")[0], key.rpartition(".")[2]
    if section in OTHER_SECTIONS:
        return mistyped_names(f"{OTHER_SECTIONS[section]}.{last}", names)
    if section not in names and "_" not in last:  # `critic.lr` belongs to something that Primus does not have
        return []
    whole = [each for each in names if each.replace(".", "_") == last]  # as in `train.seed` or `model.lora_rank`
    found = whole or [each for each in names if each.endswith(f".{last}")]
    return found if len(found) == 1 else []


def _in_mistyped_map(key: str, open_maps: Collection[str]) -> list[str]:
    """Returns `env.NAME` for `evn.NAME`."""
    parts = key.split(".")
    splits = ((".".join(parts[:at]), ".".join(parts[at:])) for at in range(1, len(parts)))
    return [f"{name}.{rest}" for start, rest in splits for name in mistyped_names(start, open_maps)]


def _where_keys_are_listed(key: str, known: Collection[str]) -> str:
    section = key.rpartition(".")[0]
    inside = [each.removeprefix(f"{section}.").partition(".")[0] for each in known if each.startswith(f"{section}.")]
    inside = [name for name in inside if name != "name" or section == "run"]  # a group's name is set by GROUP=OPTION
    listed = f"Under {section}, use {one_of(dict.fromkeys(inside))}." if inside else "`--cfg job` prints the keys."
    return f" Primus has no such setting. {listed} docs/reference/config.md explains each."
