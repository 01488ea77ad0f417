"""Accounts for every tensor of a model's files: a run loads it, carries it over untouched, or refuses the files."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from primus.config.schema import Config
from primus.config.schema.model import Model
from primus.errors import Refusal, counted
from primus.io.files import read_json
from primus.plugins import backend_of
from primus.weights import architectures
from primus.weights.architectures import HUGGING_FACE, Settings, text_section
from primus.weights.hf_config import EXPERT_BIAS, has_expert_bias
from primus.weights.quantised_tensors import Quantised, plain_tensors
from primus.weights.shards import Stored

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
"""The names of the embedding and the output layer in the files of a Llama, a Qwen3 or a DeepSeek."""
ANY_EMBEDDING = re.compile(r"(\D*\.)?(embed_tokens|embed_in|wte|(word_|tok_)?embeddings?)\.weight")
ANY_HEAD = re.compile(r"(\D*\.)?(lm_head|embed_out|output)\.weight")
ROUTING_BIASES = (EXPERT_BIAS, "expert_bias")
PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
"""The fields by which a config counts its layers of multi-token prediction, which transformers does not build."""
_RECOMPUTED = re.compile(r"(inv_freq|position_ids|causal_mask|(^|\.)(attn|attention)\.(masked_)?bias|_extra_state)$")
"""Tables and masks that older files hold, and that a model computes for itself."""
_IN_A_LIST = re.compile(r"(?P<list>.*?\.)(?P<number>\d+)\.")
_BIASES = {"qkv": r"\.[qkv]_proj\.bias$", "out": r"\.o_proj\.bias$", "mlp": r"mlp\.(gate|up|down)_proj\.bias$"}
_VALUES_AT_ONCE = 2**20


class Reading(NamedTuple):
    """What a backend makes of the tensors in a model's files."""

    loaded: Mapping[str, str]
    """The model's weight for each tensor that is loaded. Tied tensors name the same weight."""
    ignored: Collection[str] = ()
    """The tensors that the model's class says it has no use for."""


def own_reading(model: Model, names: Collection[str]) -> Reading:
    """Returns what TorchTitan and Megatron load of the tensors with those names."""
    weights = {name: name for name in _expected_names(model)} | ({HEAD: EMBEDDING} if model.tie_embeddings else {})
    return Reading({name: weight for name, weight in weights.items() if name in names})


def _expected_names(model: Model) -> Iterator[str]:
    """Yields the name of every tensor that TorchTitan and Megatron load for the model."""
    attention = ["q_proj", "k_proj", "v_proj", *(("q_norm", "k_norm") if model.architecture == "qwen3" else ())]
    if model.has_latent_attention:
        queries = ["q_a_proj", "q_a_layernorm", "q_b_proj"] if model.mla.q_rank else ["q_proj"]
        attention = [*queries, "kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj"]
    shared = ["input_layernorm", "post_attention_layernorm", *(f"self_attn.{each}" for each in (*attention, "o_proj"))]
    experts = [f"mlp.experts.{number}" for number in range(model.moe.n_experts)]
    experts += ["mlp.shared_experts"] if model.moe.n_shared else []
    yield from (EMBEDDING, HEAD, "model.norm.weight")
    for layer in range(model.n_layers):
        is_sparse = layer >= model.n_layers - model.n_moe_layers
        mlps = [f"{mlp}.{each}_proj" for mlp in (experts if is_sparse else ["mlp"]) for each in ("gate", "up", "down")]
        yield from (f"model.layers.{layer}.{name}.weight" for name in (*shared, *mlps, *["mlp.gate"] * is_sparse))
        if is_sparse and has_expert_bias(model):
            yield f"model.layers.{layer}.mlp.gate.{EXPERT_BIAS}"


def check_tensors(config: Config, source: str, folder: Path) -> None:
    """Refuses, without torch, the files that are certain to be refused by the ranks."""
    model, stored, settings = config.model, plain_tensors(folder, source), read_json(folder / "config.json") or {}
    if model.tie_embeddings and _has_untied_head(stored):
        raise _not_tied(source)
    if model.family != HUGGING_FACE:
        optional = (EXPERT_BIAS, *[HEAD] * model.tie_embeddings)
        reading = own_reading(model, stored)
        missing = next(
            (name for name in _expected_names(model) if name not in stored and not name.endswith(optional)), None
        )
        if not missing:
            refuse_strays(source, stored, reading, settings)
        elif reading.loaded and not backend_of(config).uses_model_classes:
            raise Refusal(
                f"checkpoint.init_from={source} has no {missing}, which {model.name} needs. If transformers loads it "
                "whole from tensors of other names, use backend=transformers."
            )
    elif architectures.has_plain_layers(settings):
        absent = [pattern for kind, pattern in _BIASES.items() if kind not in architectures.biases_of(settings)]
        built = (name for name in stored if _place_in_list(name)[1] < model.n_layers)
        loaded = {name: name for name in built if not any(re.search(pattern, name) for pattern in absent)}
        refuse_strays(source, stored, Reading(loaded), settings)


def refuse_strays(source: str, names: Collection[str], reading: Reading, settings: Settings) -> None:
    """Refuses a tensor that is not loaded, unless it is in a separate part of the model, such as a vision tower.

    Within a layer that is trained, such a tensor shows that the files are of another model than their config describes.
    """
    layers = {name.rpartition(".")[0] for name in reading.loaded}
    depths = dict(sorted(map(_place_in_list, reading.loaded)))
    more = max(text_section(settings).get(field) or settings.get(field) or 0 for field in PREDICTION_LAYERS)

    def is_stray(name: str) -> bool:
        if name in reading.loaded or name in reading.ignored or _RECOMPUTED.search(name):
            return False
        within, number = _place_in_list(name)
        if within and within in depths:
            return not depths[within] < number <= depths[within] + more
        return not layers.isdisjoint(itertools.accumulate(name.split("."), "{}.{}".format))

    if strays := list(filter(is_stray, names)):
        others = f" and {counted(len(strays) - 1, 'other tensor')}" if strays[1:] else ""
        raise Refusal(
            f"checkpoint.init_from={source} holds {strays[0]}{others}, which the model that its config.json describes "
            "has no place for. Correct that config, or remove what does not belong from a copy of the files."
        )


def refuse_unequal_ties(source: str, stored: Mapping[str, Stored | Quantised], reading: Reading) -> None:
    """Refuses files that hold different values for two tensors which the model ties."""
    first: dict[str, str] = {}
    for name in (name for name in reading.loaded if name in stored):
        other = first.setdefault(reading.loaded[name], name)
        if other != name and not _are_equal(stored[name], stored[other]):
            raise _not_tied(source, f"{name} and {other}")


def _not_tied(source: str, which: str = "its output layer and its embedding") -> Refusal:
    return Refusal(
        f"checkpoint.init_from={source} holds different values for {which}, which this run would tie. "
        "Give model.tie_embeddings=false."
    )


def _place_in_list(name: str) -> tuple[str, int]:
    """Returns the list of layers that a tensor is in, and its layer's number. They are empty and 0 outside any."""
    return (found["list"], int(found["number"])) if (found := _IN_A_LIST.match(name)) else ("", 0)


def describe_parts(names: Collection[str]) -> str:
    """Returns the parts of a model that those tensors make up, such as `model.visual (21 tensors)`."""

    def part(name: str) -> str:
        words, (within, number) = name.split("."), _place_in_list(name)
        return f"{within}{number}" if within.endswith("model.layers.") else ".".join(words[: 1 + (words[0] == "model")])

    parts = Counter(part(name) for name in names if not _RECOMPUTED.search(name))
    return ", ".join(f"{name} ({counted(count, 'tensor')})" for name, count in parts.items())


def untied_if_stored_so(settings: Settings, folder: Path) -> Settings:
    """Returns the settings with the embeddings untied, if the files hold a different output layer.

    transformers keeps both tensors in that case too.
    """
    with contextlib.suppress(Refusal):  # the files are checked later, or are not downloaded yet
        is_tied = settings.get("tie_word_embeddings") or architectures.stated_sizes(settings).get("tie_embeddings")
        if is_tied and _has_untied_head(plain_tensors(folder)):
            untied = {"tie_word_embeddings": False}
            text = {"text_config": settings["text_config"] | untied} if text_section(settings) is not settings else {}
            return settings | untied | text
    return settings


def _has_untied_head(stored: Mapping[str, Stored | Quantised]) -> bool:
    """Returns whether the files hold an output layer whose values differ from the embedding's."""
    heads, tables = ([stored[name] for name in stored if kind.fullmatch(name)] for kind in (ANY_HEAD, ANY_EMBEDDING))
    pairs = [(head, table) for head in heads for table in tables if head.shape == table.shape]
    return bool(pairs) and not any(_are_equal(*pair) for pair in pairs)


def _are_equal(one: Stored | Quantised, other: Stored | Quantised) -> bool:
    """Compares two tensors a chunk at a time. Tensors that differ are as a rule told apart by their first values."""
    if one.shape != other.shape:
        return False
    if isinstance(one, Quantised) or isinstance(other, Quantised):
        return type(one) is type(other) and one.sha256() == other.sha256()
    if one.dtype == other.dtype or not {one.dtype, other.dtype} <= {"F32", "F16", "BF16"}:
        return all(left == right for left, right in itertools.zip_longest(one.chunks(), other.chunks()))
    return all((left == right).all() for left, right in zip(_values(one), _values(other), strict=True))


def _values(tensor: Stored) -> Iterator[Any]:
    import numpy as np

    kind = np.dtype({"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[tensor.dtype])
    for values in (np.frombuffer(chunk, kind) for chunk in tensor.chunks(_VALUES_AT_ONCE * kind.itemsize)):
        yield (values.astype("<u4") << 16).view("<f4") if tensor.dtype == "BF16" else values
