"""Fills a rank's pieces of the weights: with first values that no layout changes, or from a Hugging Face folder."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import torch

from primus.backends.megatron.names import BIAS, EMBEDDING, OUTPUT
from primus.backends.megatron.pieces import Pieces
from primus.backends.weight_files import open_weights
from primus.config.schema import Model, RunConfig
from primus.errors import RunFailure
from primus.weights.shards import TRANSFORMERS

_STD = 0.02
_SMALLER_WITH_DEPTH = ("o_proj.weight", "up_proj.weight", "down_proj.weight", "mlp.gate.weight")


def initialise(config: RunConfig, weights: Mapping[str, Pieces]) -> None:
    """Each weight is drawn whole, from a seed of its own, and every rank keeps its pieces."""
    for name, pieces in weights.items():
        whole = torch.empty(pieces.shape, device=pieces.device)
        if whole.ndim == 1:
            whole.fill_(0 if name.endswith(BIAS) else 1)
        else:
            generator = torch.Generator(pieces.device).manual_seed(zlib.crc32(f"{config.seed} {name}".encode()))
            whole.normal_(0, _deviation(name, config.model), generator=generator)
        pieces.fill_from(whole)


def _deviation(name: str, model: Model) -> float:
    """As the TorchTitan backend has them, so that a model's learning rate suits both."""
    if name in (EMBEDDING, OUTPUT):
        return model.dim**-0.5 if name == OUTPUT or model.tie_embeddings else 1.0
    depth = int(name.split(".")[2]) + 1
    return _STD / (2 * depth) ** 0.5 if name.endswith(_SMALLER_WITH_DEPTH) else _STD


def load_pretrained(folder: Path, weights: Mapping[str, Pieces]) -> None:
    files = open_weights(folder, TRANSFORMERS)
    for name, pieces in weights.items():
        if name.endswith(BIAS) and name not in files:
            continue  # the published model routes without a bias, which is a bias of zero
        if name not in files or files[name].get_slice(name).get_shape() != list(pieces.shape):
            raise RunFailure(f"{folder} has no {name} of shape {list(pieces.shape)}, which the model needs.")
        pieces.fill_from(files[name].get_slice(name))
