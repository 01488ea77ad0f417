"""Finds the fastest way to split a model's samples that gives a miniature's true gradient on the real ranks."""

from typing import Any, get_args

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from primus.backends.transformers.context import Context, Split, possible_mixers
from primus.backends.transformers.model import skeleton
from primus.backends.transformers.self_check import Miniature, Setup
from primus.config.schema import RunConfig
from primus.kernels.ulysses import Ulysses


def checked_context(config: RunConfig, device: torch.device, setup: Setup, mesh: DeviceMesh) -> Context:
    """Returns the context in which to run the model. All ranks call it together.

    The miniature proves nothing about a kind of layer that it lacks.
    """
    miniature, ulysses, (*splits, slowest) = Miniature(config, device), Ulysses(mesh), get_args(Split)
    if miniature.problem or not _mixers_of(skeleton(config)) <= _mixers_of(miniature.reference):
        return Context(ulysses, slowest)
    # A measurement's mirrored ranks send meaningless values. It takes the first way that runs and skips no mixer.
    is_mirrored = dist.get_backend() == "mirror"
    fastest = "all_gathered" if setup.in_one_row else "some_gathered" if is_mirrored else "heads"
    for split in splits[splits.index(fastest) :]:
        check = miniature.check(setup, Context(ulysses, split))
        passed: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(passed, check.error is not None if is_mirrored else check.passed)
        if all(passed):
            return Context(ulysses, split)
    return Context(ulysses, slowest)


def split_notes(context: Context, name: str) -> list[str]:
    if context.split == "loss_only":
        return [
            f"Primus cannot split {name}'s samples, so every rank of parallelism.cp computes them whole. That saves no "
            "time, and needs the activations' memory of parallelism.cp=1. Use parallelism.cp=1."
        ]
    if not context.gathered:
        return []
    return [
        f"Primus cannot split {' or '.join(context.gathered)} by heads, so every rank of parallelism.cp runs those "
        "layers on whole samples. They take the time and the memory that they take with parallelism.cp=1."
    ]


def _mixers_of(model: Any) -> set[str]:
    return {type(each).__name__ for each in possible_mixers(model)}
