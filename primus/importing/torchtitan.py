"""Translates TorchTitan 0.2.2's options. Its defaults are written out, since Primus has other defaults."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from primus.backends.checks import check_kind
from primus.backends.torchtitan.native_keys import SAME
from primus.backends.torchtitan.overrides import check_overrides, known_options
from primus.data.tokenizer import has_tokenizer
from primus.errors import Refusal
from primus.importing.translation import OWN_RECORDS, Translation

_FLOAT8, _SELECTIVE = "quantize.linear.float8", "activation_checkpoint.selective_ac_option"
_KEPT_IN_BF16 = {"output", "router.gate"}


@functools.cache
def defaults() -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_name("torchtitan_defaults.yaml").read_bytes())


def translate(stated: Mapping[str, Any], other_defaults: Mapping[str, Any] = {}) -> Translation:
    for name in stated.keys() & known_options().keys() - {_SELECTIVE}:
        check_kind(name, stated[name], known_options()[name])
    source = Translation(stated, defaults() | dict(other_defaults))
    source.choices["backend"] = "torchtitan"
    own = _model(source)
    for name, key in SAME.items():
        value = source.take(name)
        is_idle = key.startswith("parallelism.") and value == own.get(key, defaults()[name])
        if not (is_idle or value is False or (key, value) == ("train.global_batch_size", -1)):
            source.carry(name, key)
    _precision(source, has_experts=bool(own.get("model.moe.n_experts")))
    _computation(source)
    _data(source, own.get("data.tokenizer", ""))
    _records(source)
    _native_options(source)
    return source


def _model(source: Translation) -> dict[str, Any]:
    """Chooses the `model` option, and returns the keys that it sets."""
    name, flavor = source.take("model.name"), source.take("model.flavor")
    option = f"{name}_{'tiny' if flavor == 'debugmodel' else flavor.lower().replace('-', '_')}"
    own = source.choose_model("model.flavor", option, f"{name} {flavor}")
    if own and flavor == "debugmodel":
        source.leave("model.flavor", f"{option} stands in, and has other sizes")
    return own


def _precision(source: Translation, *, has_experts: bool) -> None:
    converters = [str(each) for each in source.take("model.converters")]
    is_fp8, is_mx = (not {short, f"quantize.linear.{short}"}.isdisjoint(converters) for short in ("float8", "mx"))
    source.choices["precision"] = "fp32" if source.take("training.mixed_precision_param") == "float32" else "bf16"
    if is_mx:
        source.choices["precision"] = "mxfp8"
        if not (recipe := source.take("quantize.linear.mx.recipe_name")).startswith("mxfp8"):
            source.leave("quantize.linear.mx.recipe_name", f"Primus has no {recipe}, so precision=mxfp8 stands in")
    elif is_fp8:
        recipe = source.take(f"{_FLOAT8}.recipe_name") or "tensorwise"
        source.choices["precision"] = "fp8" if recipe == "tensorwise" else "fp8_rowwise"
        source.carry(f"{_FLOAT8}.enable_fsdp_float8_all_gather", "precision.all_gather")
        source.drop(f"{_FLOAT8}.precompute", f"{_FLOAT8}.emulate")  # they follow the all-gather and the hardware
        if set(map(str, source.stated.get(f"{_FLOAT8}.filter_fqns", ()))) <= _KEPT_IN_BF16:
            source.drop(f"{_FLOAT8}.filter_fqns")
        if recipe not in ("tensorwise", "rowwise"):
            source.values[f"backend.overrides.{_FLOAT8}.recipe_name"] = recipe
    if (is_fp8 or is_mx) and has_experts:
        of_amd = "primus_turbo" in converters and source.take("primus_turbo.use_moe_fp8")
        source.values["precision.experts"] = bool(of_amd) or any("grouped_mm" in each for each in converters)
    elif any("grouped_mm" in each for each in converters):
        source.leave("model.converters", "Primus has no FP8 for the experts alone; precision=fp8 has it for all layers")
    idle = [f"quantize.linear.{name}" for name, is_used in (("float8", is_fp8), ("mx", is_mx)) if not is_used]
    source.drop("quantize.grouped_mm", *idle)
    if unknown := [
        each for each in converters if not re.fullmatch(r"(quantize\.\w+\.)?(float8|mx)|primus_turbo", each)
    ]:
        source.leave("model.converters", f"Primus has no {unknown[0]}")


def _computation(source: Translation) -> None:
    """Translates compilation and checkpointing. The loss stays Primus's fused one, which gives the same numbers."""
    source.values["train.compile"] = source.take("compile.enable") and "model" in source.take("compile.components")
    source.take("compile.components")
    option = str(source.take(_SELECTIVE))
    if source.take("activation_checkpoint.mode") == "selective" and option != "op":
        source.values[f"backend.overrides.{_SELECTIVE}"] = option
    if source.take("parallelism.pipeline_parallel_degree") == 1:
        source.drop("parallelism.pipeline_parallel")


def _data(source: Translation, own_tokenizer: str) -> None:
    dataset, path = source.take("training.dataset"), source.take("training.dataset_path")
    option = "mock" if source.take("training.mock_data") else "text" if path else "hub" if dataset == "c4" else "mock"
    source.choose_data("debug.moe_force_load_balance", option)
    if option == "text":
        source.carry("training.dataset_path", "data.path")
    if option == "mock" and not source.take("training.mock_data"):
        source.leave("training.dataset", f"{dataset} is TorchTitan's own, so data=mock stands in. Give data.path")
    name = "model.tokenizer_path" if source.stated.get("model.tokenizer_path") else "model.hf_assets_path"
    assets = Path(str(source.take(name)))
    if option == "mock" or name not in source.stated or assets.name.lower() == Path(own_tokenizer).name.lower():
        return
    if len(assets.parts) == 2 and not source.stated[name].startswith((".", "/")):
        source.carry(name, "data.tokenizer")
    elif has_tokenizer(assets):
        source.carry(name, "data.tokenizer", str(assets.absolute()))
    else:
        source.leave(name, "there is no tokenizer there, so the model's own tokenizer is used")


def _records(source: Translation) -> None:
    if source.take("checkpoint.enable"):
        source.carry("checkpoint.interval", "checkpoint.every")
        source.carry("checkpoint.keep_latest_k", "checkpoint.keep")
        if source.take("checkpoint.initial_load_in_hf"):
            weights = "checkpoint.initial_load_path" if source.stated.get("checkpoint.initial_load_path") else None
            source.carry(weights or "model.hf_assets_path", "checkpoint.init_from")
        source.drop("checkpoint.initial_load_path", reason="checkpoint.init_from takes Hugging Face weights, or a run")
        source.drop("checkpoint.", reason="Primus saves in its own way, and `export` writes the weights")
    elif source.choices["data"] != "mock":
        source.values["checkpoint.every"] = 0
    if source.take("validation.enable"):
        source.carry("validation.freq", "eval.every")
        source.drop("validation.", reason="see eval.samples and data.eval_path")
    if source.take("profiling.enable_profiling"):
        source.leave("profiling.enable_profiling", "profile.steps names the steps to trace")
    if source.take("metrics.enable_wandb"):
        source.values["wandb.mode"] = "online"
    source.drop("checkpoint.", "validation.", "profiling.")
    source.drop("job.", "metrics.", reason=OWN_RECORDS)
    source.drop("comm.", reason="see train.timeout_seconds")


def _native_options(source: Translation) -> None:
    for name in source.open_names():
        if name in known_options() and not source.is_default(name):
            try:
                check_overrides({name: source.stated[name]})
            except Refusal as refusal:
                source.leave(name, str(refusal).removeprefix(f"backend.overrides.{name} ").rstrip("."))
            else:
                source.carry(name, f"backend.overrides.{name}")
