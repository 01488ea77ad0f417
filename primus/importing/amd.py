"""Translates an experiment of AMD's Primus. Its presets are not read, but taken as AMD-AGI/Primus@fd1eeab has them."""

import os
import re
from pathlib import Path
from typing import Any

from primus.config import keys
from primus.config.grammar import parse_value
from primus.config.groups import Catalog
from primus.config.override_files import read_yaml
from primus.config.schema.model import Model
from primus.config.secrets import is_secret
from primus.errors import Refusal
from primus.importing import megatron, torchtitan
from primus.importing.translation import OWN_RECORDS, Translation

MAX_FILES = 20
"""The most files that an experiment may extend."""
_TORCHTITAN_DEFAULTS = {
    "training.mock_data": True,
    "training.dataset": "c4",
    "activation_checkpoint.mode": "none",
    "compile.enable": True,
    "primus_turbo.use_moe_fp8": True,
    "primus_turbo.use_classic_attention": False,
    "primus_turbo.enable_attention_float8": False,
}
"""The options in which AMD's `pre_trainer.yaml` differs from TorchTitan's defaults, or adds to them."""
_MEGATRON_DEFAULTS = {
    **{"train_iters": 1000, "global_batch_size": 16, "micro_batch_size": 2, "seq_length": 1024},
    **{"lr": 2e-5, "min_lr": 0.0, "lr_warmup_iters": 40, "lr_decay_style": "cosine", "weight_decay": 0.0},
    **{"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_eps": 1e-8, "clip_grad": 1.0},
    **{"use_distributed_optimizer": True, "save_interval": 1000, "eval_interval": 1000},
    **{"fp8_recipe": "delayed", "fp8_amax_history_len": 1024, "fp8_amax_compute_algo": "max"},
}
_OTHER_NAMES = {"deepseek_v3": "deepseek_v3_671b", "deepseek_v2_lite": "deepseek_v3_16b"}
_VARIABLE = re.compile(r"\$\{([^:{}]+)(?::([^}]*))?\}")


def translate(path: Path) -> Translation:
    flat = _read(path, [])
    modules = {key.split(".")[1] for key in flat if re.fullmatch(r"modules\.[^.]+\.framework", key)}
    if not modules:
        raise Refusal(f"{path} has no modules.pre_trainer.framework, so it is no experiment of AMD's Primus.")
    module = f"modules.{'pre_trainer' if 'pre_trainer' in modules else min(modules)}."
    framework, preset = flat.pop(f"{module}framework"), str(flat.pop(f"{module}model", ""))
    if framework not in ("torchtitan", "megatron") or module != "modules.pre_trainer.":
        kind = f"{module.split('.')[1]} of {framework}"
        raise Refusal(f"{path} is a {kind}. Only a pre_trainer of torchtitan or megatron can be imported.")
    stated = {key.removeprefix(f"{module}overrides."): value for key, value in flat.items()}
    unset = [name for name, value in stated.items() if _VARIABLE.search(str(value))]
    known = {name: value for name, value in stated.items() if name not in unset}
    source = _torchtitan(known, preset) if framework == "torchtitan" else _megatron(known, preset)
    for name in unset:
        source.leave(name, "its variable is not set, or is a secret")
    if source.take(f"{module}config") not in (None, "pre_trainer.yaml"):
        source.leave(f"{module}config", "it is not read, so the defaults are those of pre_trainer.yaml")
    if (hw := path.absolute().parent.name.lower()) in Catalog().options("hw"):
        source.choices["hw"] = hw
    source.carry("exp_name", "run.name", str(stated["exp_name"]) if "exp_name" in source.stated else None)
    source.drop("work_group", "user_name", "workspace", "sink_level", "file_sink_", "stderr_sink_", reason=OWN_RECORDS)
    source.drop("primus_turbo.use_classic_attention", reason="it replaces latent attention, which makes another model")
    source.drop("primus_turbo.", "enable_primus_turbo", "use_turbo_", "turbo_", reason="kernels.* chooses the kernels")
    return source


def _model_name(preset: str) -> str:
    """Converts a preset's file name, such as `llama3.1_8B-fp8.yaml`, to a model's, such as `llama3_8b`."""
    name = Path(preset).name.lower().removesuffix(".yaml").removesuffix("-fp8").removesuffix("_v0.1")
    return _OTHER_NAMES.get(name, re.sub(r"^llama3\.[13]_", "llama3_", name))


def _torchtitan(stated: keys.Tree, preset: str) -> Translation:
    family, flavor = re.split(r"_(?=\d[^_]*(?:_a\d+b)?$)|$", _model_name(preset), maxsplit=1)
    converters = ["primus_turbo", *(["quantize.linear.float8"] if "-fp8" in preset.lower() else [])]
    of_preset = {"model.name": family, "model.flavor": flavor, "model.converters": converters}
    return torchtitan.translate(stated, _TORCHTITAN_DEFAULTS | of_preset)


def _megatron(stated: keys.Tree, preset: str) -> Translation:
    option, catalog = _model_name(preset), Catalog()
    own = catalog.compose({"model": option}) if option in catalog.options("model") else {}
    source = megatron.translate(
        stated, _MEGATRON_DEFAULTS | {"norm_epsilon": own.get("model.norm_eps", Model.norm_eps)}
    )
    source.choose_model("model", option, Path(preset).stem)
    if own and preset.lower().startswith(("deepseek_v2", "llama3_")):
        source.leave("model", f"{option} stands in: it has the same sizes, but another rotary scaling or router")
    if own and option.startswith("gpt_oss"):
        source.leave("model", f"{option} is the published model; AMD's adds a shared expert and has another vocabulary")
    return source


def _read(path: Path, opened: list[Path]) -> keys.Tree:
    """Returns the file's settings by dotted key, on top of those of the files that it extends."""
    opened.append(path)
    if len(opened) > MAX_FILES:
        raise Refusal(f"{opened[0]} extends itself, or over {MAX_FILES} files. Cut its `extends`.")
    tree = read_yaml(path)
    bases = tree.pop("extends", None) or []
    earlier = [_read(path.parent / str(name), opened) for name in ([bases] if isinstance(bases, str) else bases)]
    own = {key: _typed(value) for key, value in keys.flatten(tree).items()}
    return {key: value for each in (*earlier, own) for key, value in each.items()}


def _typed(value: Any) -> Any:
    """Fills in AMD's `${NAME:default}` variables as its launcher would, and parses the result."""

    def variable(found: re.Match[str]) -> str:
        text = os.environ.get(found[1], found[2])
        return found[0] if text is None or is_secret(found[1], text) else text

    if not isinstance(value, str):
        return list(map(_typed, value)) if isinstance(value, list) else value
    text = _VARIABLE.sub(variable, value)
    parsed = None if text in ("", "~") else parse_value(text)
    return text if isinstance(parsed, str | list | dict) else parsed
