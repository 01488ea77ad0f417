"""Maps Megatron's parameters to pieces of the weights of `transformers`, in which they are initialised and saved."""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from primus.backends.megatron.pieces import Blocks, Pieces
from primus.config.schema import RunConfig
from primus.config.schema.model import Model
from primus.errors import RunFailure
from primus.training.lora.files import open_pretrained
from primus.training.optim.build import MATRICES
from primus.weights.hf_config import EXPERT_BIAS

EMBEDDING, OUTPUT, BIAS = "model.embed_tokens.weight", "lm_head.weight", EXPERT_BIAS
_ROWS, _COLUMNS = 0, 1
# Each weight's name in `transformers`, and the dimension that TP splits. Transformer Engine keeps a norm's
# weight inside the linear layer that follows it.
_ATTENTION_AND_NORMS: dict[str, tuple[str, int | None]] = {
    "input_layernorm.weight": ("input_layernorm", None),
    "self_attention.linear_qkv.layer_norm_weight": ("input_layernorm", None),
    "pre_mlp_layernorm.weight": ("post_attention_layernorm", None),
    "mlp.linear_fc1.layer_norm_weight": ("post_attention_layernorm", None),
    "self_attention.linear_proj.weight": ("self_attn.o_proj", _COLUMNS),
    "self_attention.q_layernorm.weight": ("self_attn.q_norm", None),
    "self_attention.k_layernorm.weight": ("self_attn.k_norm", None),
    "mlp.router.weight": ("mlp.gate", None),
}
_LATENT_ATTENTION: dict[str, tuple[str, int | None]] = {
    "self_attention.linear_q_proj.weight": ("self_attn.q_proj", _ROWS),
    "self_attention.linear_q_down_proj.weight": ("self_attn.q_a_proj", None),
    "self_attention.q_layernorm.weight": ("self_attn.q_a_layernorm", None),
    "self_attention.linear_q_up_proj.layer_norm_weight": ("self_attn.q_a_layernorm", None),
    "self_attention.linear_q_up_proj.weight": ("self_attn.q_b_proj", _ROWS),
    "self_attention.linear_kv_down_proj.weight": ("self_attn.kv_a_proj_with_mqa", None),
    "self_attention.kv_layernorm.weight": ("self_attn.kv_a_layernorm", None),
    "self_attention.linear_kv_up_proj.layer_norm_weight": ("self_attn.kv_a_layernorm", None),
    "self_attention.linear_kv_up_proj.weight": ("self_attn.kv_b_proj", _ROWS),
}
# Experts are modules of their own in a loop, and numbered weights of one module in a grouped GEMM.
_FEED_FORWARD = re.compile(
    r"mlp\.(?P<shared>shared_experts\.)?(?:experts\.)?(?:local_experts\.(?P<looped>\d+)\.)?"
    r"linear_fc(?P<matrix>[12])\.weight(?P<grouped>\d*)"
)
_STD = 0.02
_SMALLER_WITH_DEPTH = ("o_proj.weight", "up_proj.weight", "down_proj.weight", "mlp.gate.weight")


def rectangles(start: int, stop: int, columns: int) -> Iterator[tuple[int, int, int, int]]:
    """Splits a flat range of a matrix's elements into rectangles, each as (row, column, rows, columns).

    There are at most three: the end of a row, some whole rows, and the start of a row.
    """
    while start < stop:
        row, column = divmod(start, columns)
        whole_rows = 0 if column else (stop - start) // columns
        height, width = (whole_rows, columns) if whole_rows else (1, min(columns - column, stop - start))
        yield row, column, height, width
        start += height * width


class Place(NamedTuple):
    """The part of the model that a rank has."""

    tp_rank: int = 0
    tp: int = 1
    splits_experts: bool = False
    """Whether tensor parallelism splits each routed expert."""
    first_layer: int = 0
    first_expert: int = 0


class Band(NamedTuple):
    """Some consecutive rows of a rank's parameter, as a block of a whole weight."""

    name: str
    shape: tuple[int, ...]
    start: tuple[int, ...]
    rows: int
    is_split: bool
    """Whether no other tensor-parallel rank has the same block."""


class Held(NamedTuple):
    """The flat range that a rank keeps of a parameter, or of its optimizer state."""

    bands: Sequence[Band]
    columns: int
    start: int
    values: Tensor
    is_copy: bool = False


def bands_of(name: str, shape: Sequence[int], model: Model, place: Place) -> list[Band]:
    """Returns the bands that make up a rank's parameter, from its first row to its last."""
    if name in ("embedding.word_embeddings.weight", "output_layer.weight"):
        untied = name.startswith("output") and not model.tie_embeddings
        return [_band(OUTPUT if untied else EMBEDDING, shape, _ROWS, place)]
    if name == "decoder.final_layernorm.weight":
        return [_band("model.norm.weight", shape, None, place)]
    in_layer = re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name)
    if not in_layer or not (bands := _in_layer(in_layer[2], shape, model, place)):
        raise RunFailure(
            f"Megatron built {name}, which {model.name} does not have and Primus cannot save. "
            "Leave out the backend.overrides option that adds it."
        )
    prefix = f"model.layers.{place.first_layer + int(in_layer[1])}"
    return [band._replace(name=f"{prefix}.{band.name}") for band in bands]


def kinds_of(band: Band) -> set[str]:
    """Returns a weight's kinds, as `optim.build.kinds_of` names them. These models have no biases that are trained."""
    if len(band.shape) == 1:
        return {"norms"}
    if band.name == EMBEDDING:
        return {"embeddings"}
    return set() if band.name == OUTPUT or band.name.endswith("mlp.gate.weight") else {MATRICES}


def as_pieces(held: Iterable[Held], suffix: str = "") -> dict[str, Pieces]:
    """Regroups a rank's flat ranges into the weights of `transformers`, by name with `suffix` appended."""
    found: dict[tuple[str, tuple[int, ...], bool], Blocks] = {}
    for bands, columns, first, values, is_copy in held:
        top = 0
        for band in bands:
            start, stop = max(first, top), min(first + len(values), top + band.rows * columns)
            for row, column, height, width in rectangles(start - top, stop - top, columns):
                at = top + row * columns + column - first
                block = values[at : at + height * width].view((height, width)[: len(band.shape)])
                corner = tuple(map(sum, zip(band.start, (row, column), strict=False)))
                found.setdefault((band.name, band.shape, is_copy), {})[corner] = block
            top += band.rows * columns
    return {name + suffix: Pieces(shape, blocks, is_copy) for (name, shape, is_copy), blocks in found.items()}


def _in_layer(name: str, shape: Sequence[int], model: Model, place: Place) -> list[Band]:
    plain = _ATTENTION_AND_NORMS | (_LATENT_ATTENTION if model.has_latent_attention else {})
    if name in plain:
        return [_band(f"{plain[name][0]}.weight", shape, plain[name][1], place)]
    if name == "mlp.router.expert_bias":
        return [_band(f"mlp.gate.{BIAS}", shape, None, place)]
    if name == "self_attention.linear_qkv.weight":
        return _queries_keys_values(model, place)
    found = _FEED_FORWARD.fullmatch(name)
    return _feed_forward(found, shape, place) if found else []


def _queries_keys_values(model: Model, place: Place) -> list[Band]:
    """Returns the bands of the fused projection, which has each key-value head next to the queries that share it."""
    groups, size = model.kv_heads // place.tp, model.head_size
    rows = {"q": model.n_heads // model.kv_heads * size, "k": size, "v": size}
    return [
        Band(f"self_attn.{kind}_proj.weight", (model.kv_heads * count, model.dim), (group * count, 0), count, True)
        for group in range(place.tp_rank * groups, (place.tp_rank + 1) * groups)
        for kind, count in rows.items()
    ]


def _feed_forward(found: re.Match[str], shape: Sequence[int], place: Place) -> list[Band]:
    prefix = f"mlp.{found['shared'] or ''}"
    if expert := found["looped"] or found["grouped"]:
        prefix = f"mlp.experts.{place.first_expert + int(expert)}."
        place = place if place.splits_experts else Place()
    if found["matrix"] == "2":
        return [_band(f"{prefix}down_proj.weight", shape, _COLUMNS, place)]
    return [_band(f"{prefix}{half}_proj.weight", (shape[0] // 2, shape[1]), _ROWS, place) for half in ("gate", "up")]


def _band(name: str, shape: Sequence[int], split: int | None, place: Place) -> Band:
    whole = tuple(size * place.tp if dim == split else size for dim, size in enumerate(shape))
    start = tuple(size * place.tp_rank if dim == split else 0 for dim, size in enumerate(shape))
    return Band(name, whole, start, shape[0], split is not None)


def initialise(config: RunConfig, weights: Mapping[str, Pieces]) -> None:
    """Draws each weight whole, from a seed of its own, and keeps this rank's pieces of it."""
    for name, pieces in weights.items():
        whole = torch.empty(pieces.shape, device=pieces.device)
        if whole.ndim == 1:
            whole.fill_(0 if name.endswith(BIAS) else 1)
        else:
            generator = torch.Generator(pieces.device).manual_seed(zlib.crc32(f"{config.seed} {name}".encode()))
            whole.normal_(0, _deviation(name, config.model), generator=generator)
        pieces.fill_from(whole)


def _deviation(name: str, model: Model) -> float:
    """Returns a weight's initial standard deviation. It is TorchTitan's, so one learning rate suits both backends."""
    if name in (EMBEDDING, OUTPUT):
        return model.dim**-0.5 if name == OUTPUT or model.tie_embeddings else 1.0
    depth = int(name.split(".")[2]) + 1
    return _STD / (2 * depth) ** 0.5 if name.endswith(_SMALLER_WITH_DEPTH) else _STD


def load_pretrained(folder: Path, weights: Mapping[str, Pieces]) -> None:
    files = open_pretrained(folder)
    for name, pieces in weights.items():
        if name.endswith(BIAS) and name not in files:
            continue  # the published model routes without a bias, which is a bias of zero
        if name not in files or files[name].get_slice(name).get_shape() != list(pieces.shape):
            raise RunFailure(f"{folder} has no {name} of shape {list(pieces.shape)}, which the model needs.")
        pieces.fill_from(files[name].get_slice(name))
