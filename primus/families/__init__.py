"""The base class of model families. A family checks a model's shape, counts its parameters and FLOPs, says how its
weights are stored, and shrinks it for a rehearsal."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from primus.config.schema import Config, RunConfig
from primus.config.schema.machine import Parallelism
from primus.config.schema.model import Model
from primus.errors import Refusal
from primus.plugins import family_named, family_of
from primus.runs.folder import RunFolder

if TYPE_CHECKING:
    from primus.weights.snapshots import Files


class Family(ABC):
    """What every transformer shares. Subclass `Decoder` for a language model, and `DiffusionFamily` for a denoiser.

    Shared code never tests which kind a family is. It reads the attribute, or calls the method, that is named for
    what it needs to know.
    """

    name: str
    architecture: str
    """The name of what a backend builds for the family."""
    modality: str
    """The kind of sample that it takes: `language`, or `video`, of which a picture is a single frame. A run is
    refused unless its data source and its objective state the same."""
    noun = "model"
    """What messages call one of its models, such as "language model"."""
    objective: str
    """The objective that trains it by default."""
    unit: str
    """What speed is counted in: `tokens` or `samples`."""
    foreign_keys: tuple[str, ...]
    """The prefixes of the keys that belong to other kinds of model. They are refused when given, and never shown."""
    encoder_key: str
    """The key that names what encodes the model's inputs: its tokenizer, or its VAE and text encoder. The weights of
    `checkpoint.init_from` decide its value."""
    shape_file: str
    """The file of a Hugging Face folder that states the model's shape."""
    weight_files: tuple[str, ...]
    """Globs for the files of a Hugging Face folder that hold the model's weights."""
    lora_defaults: Mapping[str, Any] = {}
    """Settings that suit a LoRA. They override the model's and the recipe's, and give way to the user's."""
    is_causal = False
    """Whether a token attends only to earlier ones. Context parallelism then splits attention by tokens, and
    otherwise by heads."""
    reads_tokens = False
    """Whether the model embeds the token ids of `data.tokenizer`, and so can take a chat template."""
    reads_latents = False
    """Whether the model works on latents, which the ranks encode and cache before the first step."""
    generates_text = False
    """Whether the model generates answers, token by token. Otherwise it generates media files."""
    exports_like_base = False
    """Whether an export takes over the small files, tensor types and untrained tensors of the starting model."""
    has_original_keys = False
    """Whether `export --original-keys` can name the weights as the model's first release did."""

    def unused_keys(self, model: Model) -> tuple[str, ...]:
        """Returns the prefixes of the keys that have no effect on this model."""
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

    def has_same_size_keys(self, other: Family) -> bool:
        """Returns whether the same keys describe both families' models, so that their sizes can be compared."""
        return self.modality == other.modality

    def other_differences(self, before: Model, now: Model) -> list[str]:
        """Describes how two models of this family differ, though all their sizes are the same."""
        return []

    def check_degrees(self, config: Config) -> None:
        """Refuses degrees of parallelism that do not divide the model."""

    def check_sample_splits(self, config: Config) -> None:
        """Refuses degrees of parallelism that do not divide a sample."""

    @abstractmethod
    def parameters(self, model: Model) -> int: ...

    def expert_layers(self, model: Model) -> int:
        """Returns how many layers have routed experts, in a model whose `model.moe.n_experts` is not 0."""
        return max(0, model.n_layers - model.moe.n_dense_layers)

    def trained_linears(self, config: Config) -> list[tuple[int, int]]:
        """Returns the shape of each linear layer in the blocks that the run trains, or gives a LoRA adapter.

        The planner estimates Muon's costs from them. Routed experts are left out.
        """
        return []

    @abstractmethod
    def tokens_per_sample(self, config: Config) -> int: ...

    @abstractmethod
    def flops(self, config: Config) -> dict[str, int]:
        """Returns `flops_per_token`, and also `flops_per_sample` if speed is counted in samples.

        Both count the forward and the backward pass.
        """

    def check_batches(self, config: RunConfig, batches: Sequence[Any]) -> None:
        """Fails the run on samples that the model cannot take."""

    def step_metrics(self, config: RunConfig, batches: Sequence[Any]) -> dict[str, float]:
        """Returns what a line of `metrics.jsonl` says about the step's samples."""
        return {}

    @abstractmethod
    def describe_sample(self, config: Config) -> str:
        """Returns the size of one sample in words, such as "2048 tokens"."""

    @abstractmethod
    def describe_training(self, config: Config, activation_checkpoint: str) -> list[str]:
        """Returns the family's settings as phrases for a run's header, with `activation_checkpoint` among them."""

    def describe_sampling(self, config: Config) -> str:
        """Returns the settings of generation in words, for the header of `task=generate`."""
        return self.describe_sample(config)

    def sampling_keys(self, trained: Config) -> dict[str, Any]:
        """Returns the keys that `task=generate` takes over from the run that trained its weights."""
        return {}

    @abstractmethod
    def miniature(self, config: RunConfig, layout: Parallelism) -> dict[str, Any]:
        """Returns the keys that shrink the model and its samples for a rehearsal with that layout."""

    @abstractmethod
    def small_layout(self, layout: Parallelism) -> Parallelism:
        """Returns a layout of the same kind that is small enough to rehearse on the CPU."""

    def resolve_inputs(self, config: RunConfig) -> RunConfig:
        """Checks what the run reads besides its data and weights, and makes those paths absolute."""
        return config

    def unchecked(self, config: RunConfig) -> list[str]:
        """Returns the settings that `resolve_inputs` could not check in a dry run, which asks no network."""
        return []

    def encoder_files(self, config: Config) -> Files | None:
        """Returns the files of the pretrained networks that encode the model's inputs, if the config names any."""
        return None

    def weight_folders(self, model: Model) -> tuple[str, ...]:
        """Returns the subfolders of a Hugging Face folder that hold the weights. "." is the folder itself."""
        return (".",)

    @abstractmethod
    def check_weights(self, config: RunConfig, source: str, given: frozenset[str]) -> dict[str, Any]:
        """Refuses Hugging Face weights that are those of another model, and returns the keys that they decide."""

    def check_downloaded_weights(self, config: RunConfig, source: str, folder: Path) -> None:
        """Makes the checks that `check_weights` left out because the weights were not downloaded yet."""

    def checkpoint_files(self, config: RunConfig, folder: RunFolder) -> dict[str, bytes]:
        """Returns the files that a checkpoint must carry, besides its config, to be exported by itself."""
        return {}

    def write_export_settings(
        self, config: RunConfig, folder: RunFolder, step: int, to: Path, dtype: str | None, warn: Callable[[str], None]
    ) -> None:
        """Writes the files of an export that need no torch."""


def parameters(model: Model) -> int:
    return family_named(model.family).parameters(model)


def tokens_per_sample(config: Config) -> int:
    return family_of(config).tokens_per_sample(config)


def require_even(source: str, rotary_dim: int) -> None:
    if rotary_dim % 2:
        raise Refusal(f"{source} is {rotary_dim}, and the rotary embedding turns pairs of values. Make it even.")
