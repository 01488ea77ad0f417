"""The base class of backends: what one can run, what that costs, and how a rank builds its engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from primus.config.schema import Config, RunConfig
from primus.costs.terms import Collective, Tensors, Work

if TYPE_CHECKING:
    from collections.abc import Iterator

    import torch

    from primus.data.rank_group import RankGroup
    from primus.kernels.attention_benchmark import Shapes
    from primus.kernels.checks import FastPath
    from primus.training.engine import Engine
    from primus.training.export.base import Exporter


class Backend(ABC):
    """A library that builds and trains models. One stateless instance serves every run.

    A subclass sets `name`, and implements `tensors`, `collectives` and `work` for the planner and `build` for the
    ranks. The launcher loads it to check and plan a run, so only `load`, `exporter` and the methods that take a
    device may import torch.
    """

    name: str
    """The value of `backend.name` that chooses this backend."""
    packages: tuple[str, ...] = ()
    """The distributions whose versions a result records."""
    emulates_fp8 = False
    """Whether the backend can round to FP8 on a CPU. If it cannot, a rehearsal leaves FP8 out."""
    delays_scales = False
    """Whether the engine takes FP8's scales from earlier steps, and saves their history, for `precision.delayed`."""
    chooses_kernels = False
    """Whether kernel selection picks Primus's kernels for the layers. Otherwise `check` must judge `kernels.*`."""
    chooses_fp8_kernel = False
    """Whether `kernels.fp8_linear` can choose the kernel of the FP8 linear layers. Otherwise torchao computes them."""
    builds_own_models = False
    """Whether language models come from the library's own code, so that a `config.json` alone cannot be built."""
    shares_step = False
    """Whether the engine is a `TorchEngine` whose blocks take every activation checkpointing policy."""
    fine_tunes = False
    """Whether the engine keeps packed documents apart, trains a language model's LoRA, and generates text."""
    takes_any_length = False
    """Whether the engine takes batches that are shorter than `train.seq_len`, as `data.group_by_length` makes them."""
    builds_optimizers = False
    """Whether the engine honours `optimizer.algorithm`, `.no_decay` and `.state_dtype`. Otherwise they are refused."""
    computes_own_loss = False
    """Whether the library computes the cross-entropy itself, so that it can run no other objective."""
    uses_transformer_engine = False
    """Whether the layers on a GPU are Transformer Engine's, which fuse their own FP8 casts."""
    uses_model_classes = False
    """Whether language models are the classes of `transformers`, and so read a model's files as those do."""
    full_size_options: tuple[str, ...] = ()
    """The prefixes of the native options that need a GPU or the real shape, which a rehearsal leaves out."""
    unplanned_options: tuple[str, ...] = ()
    """The prefixes of the native options that change memory in ways that `tensors` does not follow."""

    def check(self, config: RunConfig) -> list[str]:
        """Refuses what the backend cannot run, and returns notes for the user."""
        return []

    def native_options(self, config: RunConfig) -> dict[str, Any]:
        """Returns the run in the backend's own terms, by dotted name."""
        return dict(config.backend.overrides)

    def native_key_hint(self, key: str) -> str | None:
        """Returns a sentence on what to type in place of a key that is the library's own, or None for any other."""
        return None

    def batch_unit(self, config: Config) -> int:
        """Returns the smallest local batch that the layout can run. Its multiples can run too."""
        return 1

    def why_not_fused(self, config: RunConfig) -> str | None:
        """Returns the reason that the run cannot take `train.fuse_projections`, or None if it can."""
        return f"backend={self.name} has no such key"

    def why_not_kept_apart(self, config: Config) -> str | None:
        """Returns the reason that this model's packed documents might see each other, or None if they cannot."""
        return None

    @abstractmethod
    def tensors(self, config: RunConfig) -> Tensors:
        """Returns a rank's peak memory. Like `collectives` and `work`, it gets a config that passed `check`."""

    @abstractmethod
    def collectives(self, config: RunConfig) -> list[Collective]:
        """Returns the collectives of one step, without the all-reduces of scalars."""

    @abstractmethod
    def work(self, config: RunConfig) -> Work:
        """Returns the arithmetic and the memory traffic of one step."""

    def load(self, config: RunConfig) -> None:
        """Imports the library and applies Primus's patches to it, which takes seconds.

        A rank calls it before any method that takes a device, and may call it again.
        """

    @abstractmethod
    def build(self, config: RunConfig, device: torch.device) -> Engine:
        """Returns this rank's part of the model and its optimizer. All ranks call it together."""

    def exporter(self, config: RunConfig) -> Exporter:
        """Returns the run's exporter. The default suits a language model whose weights have Hugging Face's names."""
        from primus.training.export.language import LanguageExporter

        return LanguageExporter(config)

    def encode(self, config: RunConfig, device: torch.device, ranks: RankGroup) -> None:
        """Fills the cache of latents, if the model works on them. All ranks call it together."""

    def attention_shapes(self, config: RunConfig, device: torch.device) -> Shapes:
        """Counts the layers of each shape of attention, if the keys of `model` do not state them all.

        The attention kernels are checked at each shape. Like the two methods below, it sends nothing to other ranks.
        """
        return {}

    def fp8_layers(self, config: RunConfig, device: torch.device) -> Iterator[FastPath]:
        """Yields an FP8 layer of each shape, to be checked against eager code before `build`."""
        yield from ()

    def compiled_blocks(self, config: RunConfig, device: torch.device) -> Iterator[FastPath]:
        """Yields a compiled block of each kind, to be checked against eager code before `build`."""
        yield from ()
