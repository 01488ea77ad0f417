"""Model families: whether a shape is valid, its parameters and FLOPs, its stored weights and its miniature."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from primus.config.schema import Config, RunConfig
from primus.config.schema.machine import Parallelism
from primus.config.schema.model import Model
from primus.errors import Refusal
from primus.plugins import family_named, family_of
from primus.runs.folder import RunFolder


class Family(ABC):
    """What every transformer shares. `Decoder` adds what language models do."""

    name: str
    architecture: str
    """What a backend builds."""
    modality: str
    """`language` or `video`. A data source must have the same."""
    objective: str
    unit: str
    """What speed is counted in."""
    foreign_keys: tuple[str, ...]
    """Beginnings of the keys of other modalities, which are refused when given and never shown."""
    companion: str
    """The key of what the weights were trained with, which `checkpoint.init_from` decides."""
    shape_file: str
    weight_files: tuple[str, ...]
    """Of a Hugging Face folder, as globs."""
    lora_defaults: Mapping[str, Any] = {}
    """Keys that suit a LoRA. They beat the model's and the recipe's, and give way to the user's."""

    def unused_keys(self, model: Model) -> tuple[str, ...]:
        return self.foreign_keys

    def check(self, config: Config) -> None:
        """Refuses sizes that do not go together."""
        self.check_attention(config.model)

    def check_attention(self, model: Model) -> None:
        if not model.head_dim and model.dim % model.n_heads:
            raise Refusal(f"model.n_heads={model.n_heads} does not divide model.dim={model.dim}. Change one.")
        if model.n_heads % model.kv_heads:
            raise Refusal(
                f"model.n_kv_heads={model.kv_heads} does not divide model.n_heads={model.n_heads}. Change one."
            )
        require_even("model.head_dim" if model.head_dim else "model.dim / model.n_heads", model.head_size)

    def other_differences(self, before: Model, now: Model) -> list[str]:
        """Between two of its models whose sizes are the same."""
        return []

    def check_degrees(self, config: Config) -> None:
        """Refuses degrees of parallelism that do not divide the model."""

    def check_sample_splits(self, config: Config) -> None:
        """Refuses those that do not divide a sample."""

    @abstractmethod
    def parameters(self, model: Model) -> int: ...

    @abstractmethod
    def tokens_per_sample(self, config: Config) -> int: ...

    @abstractmethod
    def flops(self, config: Config) -> dict[str, int]:
        """Forward and backward: `flops_per_token`, and `flops_per_sample` if speed is counted in samples."""

    def check_batches(self, config: RunConfig, batches: Sequence[Any]) -> None:
        """Fails the run on samples that the model cannot take."""

    def step_metrics(self, config: RunConfig, batches: Sequence[Any]) -> dict[str, float]:
        """What a line of `metrics.jsonl` says about the step's samples."""
        return {}

    @abstractmethod
    def describe_sample(self, config: Config) -> str: ...

    @abstractmethod
    def describe_training(self, config: Config, activation_checkpoint: str) -> list[str]:
        """Its own settings for a run's header, with that phrase among them."""

    @abstractmethod
    def miniature(self, config: RunConfig, layout: Parallelism) -> dict[str, Any]:
        """The keys that shrink the model and its samples for a rehearsal with that layout."""

    @abstractmethod
    def small_layout(self, layout: Parallelism) -> Parallelism:
        """For a rehearsal, on the CPU."""

    def resolve_inputs(self, config: RunConfig) -> RunConfig:
        """Checks what it reads beside data and weights, and makes those paths absolute."""
        return config

    @abstractmethod
    def check_weights(self, config: RunConfig, source: str, given: frozenset[str]) -> dict[str, Any]:
        """Refuses a Hugging Face model that is another. Returns the keys that its weights decide."""

    def checkpoint_files(self, config: RunConfig, folder: RunFolder) -> dict[str, bytes]:
        """What a checkpoint must carry, beside its config, to be exported by itself."""
        return {}

    def write_export_settings(
        self, config: RunConfig, folder: RunFolder, step: int, to: Path, dtype: str | None, warn: Callable[[str], None]
    ) -> None:
        """The files of an export that need no torch."""


def parameters(model: Model) -> int:
    return family_named(model.family).parameters(model)


def tokens_per_sample(config: Config) -> int:
    return family_of(config).tokens_per_sample(config)


def require_even(source: str, rotary_dim: int) -> None:
    if rotary_dim % 2:
        raise Refusal(f"{source} is {rotary_dim}, and the rotary embedding turns pairs of values. Make it even.")


def for_video_models(choice: str, config: Config) -> Refusal:
    return Refusal(f"{choice} is for video models, and {config.model.name} is a language model. Try model=wan2.1_tiny.")
