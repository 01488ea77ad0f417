"""What only a video model has: its objective, LoRA, and sampling."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from primus.config.schema.ranges import Fraction, Natural, NonNegative, Positive, Real, Text


@dataclass(frozen=True)
class Flow:
    shift: Positive = 5.0
    """Moves noise levels towards pure noise, in training and in sampling."""
    sampling: Literal["uniform", "logit_normal"] = "uniform"
    """How a sample's noise level is drawn, before the shift."""
    logit_mean: Real = 0.0
    """Of `logit_normal`."""
    logit_std: Positive = 1.0
    """Of `logit_normal`."""
    caption_dropout: Fraction = 0.1
    """Share of the samples that get an empty caption, which is what guidance contrasts with."""
    image_share: Fraction = 0.5
    """Share of the clips whose first frame is given, for a model that takes images."""


@dataclass(frozen=True)
class Lora:
    rank: Annotated[int, Field(strict=True, ge=0, le=4096)] = 0
    """Trains adapters of this rank and nothing else; 0 trains the whole model."""
    alpha: Positive | None = None
    """The adapters are scaled by `alpha / rank`; by default 1."""
    targets: Literal["attention", "all"] = "all"
    """Which linear layers of each block get an adapter."""


@dataclass(frozen=True)
class Generate:
    prompt: Text | tuple[Text, ...] | None = None
    """A prompt, or a list of them. During training, by default the first captions of the data."""
    prompts: Text | None = None
    """A text file with a prompt on each line."""
    image: Text | None = None
    """The first frame, for a model that takes images."""
    negative_prompt: str = ""
    """What guidance steers away from."""
    steps: Annotated[int, Field(strict=True, ge=1, le=1000)] = 50
    """Denoising steps."""
    guidance: NonNegative = 5.0
    """Classifier-free guidance; 1 for none."""
    every: Natural = 0
    """Training steps between sample videos; 0 for none."""
