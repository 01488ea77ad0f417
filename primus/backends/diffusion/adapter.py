"""The base class of diffusion adapters: all that the ranks need to know of one family's networks.

The engine, the encoding, the sampling loop and the export name no family, and reach each through its adapter. What the
launcher needs, without torch, is in the family's `DiffusionFamily`. `primus.backends.diffusion.wan` is the example.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from primus.config.schema import RunConfig
from primus.data.video.encoding import Encoders
from primus.data.video.family import diffusion_family
from primus.errors import RunFailure
from primus.kernels.attention import Attend
from primus.kernels.attention_benchmark import Shapes, stated_shape
from primus.kernels.ulysses import Ulysses

Conditioning = Mapping[str, Tensor]
"""Tensors by the names that the family declares. The first dimension of each is the batch."""


class BlockCall(NamedTuple):
    """A call of one block, with which its compiled code is checked against eager code."""

    inputs: list[Tensor]
    """Random inputs at the rank's shapes. Their gradients are compared too."""
    run: Callable[..., Tensor]
    """Takes the block and those inputs, and returns the block's output as one tensor."""


class Sampler(Protocol):
    """A family's pipeline, around the transformers that are being trained."""

    suffix: str
    """The ending of the files that it writes, such as `.mp4`."""

    def sample(
        self, prompt: Conditioning, negative: Conditioning, seed: int, on_step: Callable[[], None], to: Path | None
    ) -> None:
        """Generates one sample, and writes it to `to`. Without a file, it only takes part in the forward passes."""


class Adapter(ABC):
    """Builds and calls one family's networks for one run. It holds no weights itself."""

    block_lists: tuple[str, ...]
    """The transformer's attributes that are lists of blocks, in the order of the forward pass. Together they have
    `model.n_layers` blocks. Each block is checkpointed, compiled and sharded as a whole."""
    float32_modules: tuple[str, ...] = ()
    """A weight stays in float32 under BF16 if any part of its dotted name is one of these."""
    time_embedder: str | None = None
    """The path of a float32 module that is large enough to shard. Other float32 weights are whole on every rank."""
    cast_inputs: tuple[str, ...] = ("hidden_states", "encoder_hidden_states")
    """The transformer's keyword arguments that are cast to the run's type. Timesteps must stay in float32."""
    pipeline_class: Any
    """The diffusers pipeline that loads the family's exports."""
    scheduler_class: Any
    """The diffusers scheduler that takes the family's `scheduler_config`."""
    optional_parts: tuple[str, ...] = ()
    """The pipeline's parts that an export's index lists as empty, if the model lacks them."""

    def __init__(self, config: RunConfig) -> None:
        self.config, self.family = config, diffusion_family(config)

    # Training

    @abstractmethod
    def transformer(self, depth: int | None = None) -> Any:
        """Returns a new transformer on the current device. With `depth`, each list has only that many blocks."""

    @abstractmethod
    def block(self, block_list: str) -> nn.Module:
        """Returns a new block of that list on the current device, initialised as its library does it."""

    @abstractmethod
    def use_attention(self, transformer: Any, attend: Attend, ulysses: Ulysses | None) -> None:
        """Has the transformer attend through that kernel. `ulysses` is given only if the family `has_ulysses`."""

    @abstractmethod
    def lora_targets(self) -> list[str]:
        """Returns the endings of the names of the layers that get a LoRA under the run's `lora.targets`."""

    @abstractmethod
    def predict(self, transformer: Any, latents: Tensor, sigmas: Tensor, conditioning: Conditioning) -> Tensor:
        """Returns the velocity that the transformer predicts, in the shape of `latents`.

        `sigmas` has a noise level for each sample. If the family gives `clean_frames`, it may have one for each frame.
        """

    def is_kept_in_float32(self, name: str) -> bool:
        return not set(name.split(".")).isdisjoint(self.float32_modules)

    # Start-up checks

    def attention_shapes(self) -> Shapes:
        """Counts the layers of each shape of attention. By default, each block has one over the sample's tokens."""
        return Counter({stated_shape(self.config): self.config.model.n_layers})

    @abstractmethod
    def block_call(self, block_list: str, tokens: int, device: torch.device) -> BlockCall:
        """Returns a call of a block of that list, for a local batch of which this rank has that many tokens each."""

    # Encoding and sampling

    @abstractmethod
    def encoders(self, folder: Path, device: torch.device) -> Encoders:
        """Returns the encoders of the pipeline in that folder. They must load no weights until they are called."""

    @abstractmethod
    def write_tiny_encoders(self, folder: Path) -> None:
        """Writes a pipeline with tiny random encoders, for a model that names none. Every rank must write the same."""

    def tiny_encoders_key(self) -> tuple[object, ...]:
        """Returns all that decides what `write_tiny_encoders` writes. The cache names their folder by its hash."""
        video = self.config.model.video
        return self.family.architecture, video.latent_channels, video.vae_stride, video.text_dim

    @abstractmethod
    def sampler(self, transformers: Mapping[str, Any], encoders: Path, device: torch.device) -> Sampler:
        """Returns what generates samples with those transformers, and with the VAE of the pipeline in `encoders`."""

    # Export

    def with_original_names(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yields a transformer's or a LoRA's tensors as the model's first release named them.

        A family that sets `has_original_keys` overrides it.
        """
        raise RunFailure(f"{self.config.model.name} has no other names for its weights. Leave --original-keys out.")


def adapter_for(config: RunConfig) -> Adapter:
    return pkgutil.resolve_name(diffusion_family(config).adapter)(config)
