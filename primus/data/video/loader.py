"""A rank's batches of latents, with their noise. All of it follows from the seed and the step, not the layout.

A step draws on one bucket and one expert, so that every rank does the same work. Buckets take turns in proportion
to their size, and a small one repeats its clips within a step, so that none is dropped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from primus.config.schema import RunConfig
from primus.data.loaders.base import Loader
from primus.data.loaders.batching import own_samples
from primus.data.loaders.identity import Position, identify, require_same_data
from primus.data.order import mixed, shares_of_the_rest, shuffled
from primus.data.video.batch import TEXT, DiffusionBatch
from primus.data.video.cache import Arrays, Floats
from primus.data.video.family import diffusion_family
from primus.data.video.noise import NoiseLevels

_SAMPLE, _EXPERT, _HELD_OUT = range(3)
"""Each kind of draw has its own stream of random numbers."""


@dataclass(frozen=True)
class Encoded:
    """One clip and its caption, whose arrays are read only when a step needs them."""

    shape: tuple[int, ...]
    """The shape of the latents. Clips of one shape make a bucket."""
    latents: Callable[[], Floats]
    conditioning: Callable[[], Arrays]
    """Reads all the other arrays, by name. `text` comes without its padding."""


@dataclass(frozen=True)
class Clips:
    """All the encoded clips of a run."""

    training: Sequence[Encoded]
    held_out: Sequence[Encoded]
    no_caption: Arrays
    """The conditioning of an empty caption, which replaces that of a dropped caption."""
    longest_text: int
    """The most rows that any caption's embedding has."""
    fingerprint: str


class _Sample(NamedTuple):
    latents: Floats
    noise: Floats
    sigma: float
    conditioning: Arrays
    clean_frames: int = 0
    counts: bool = True


class VideoPosition(Position):
    steps_done: int


class VideoLoader(Loader[VideoPosition]):
    def __init__(self, config: RunConfig, dp_rank: int, clips: Clips) -> None:
        self._config, self._dp_rank, self._clips = config, dp_rank, clips
        self._family = diffusion_family(config)
        by_shape: dict[tuple[int, ...], list[Encoded]] = {}
        for clip in clips.training:
            by_shape.setdefault(clip.shape, []).append(clip)
        self._buckets = list(by_shape.values())
        self._shares = shares_of_the_rest([len(bucket) for bucket in self._buckets])
        shape = {f"data.{key}": getattr(config.data, key) for key in ("frames", "height", "width", "fps")}
        self._identity = identify(config, clips.fingerprint, shape)
        self._steps_done = 0

    def next_step(self) -> list[DiffusionBatch]:
        config, step = self._config, self._steps_done
        self._steps_done += 1
        bucket, earlier_steps = mixed(step, self._shares)
        levels = NoiseLevels.of(config, self._buckets[bucket][0].shape)
        expert = levels.expert_at(np.random.default_rng([config.seed, _EXPERT, step]).random())
        samples = []
        for place in own_samples(config, self._dp_rank):
            clip = self._clip(bucket, earlier_steps * config.global_batch_size + place)
            draw = np.random.default_rng([config.seed, _SAMPLE, step, place])
            samples.append(self._training_sample(clip, levels, expert, draw))
        return self._batches(samples, expert)

    def held_out(self) -> list[DiffusionBatch]:
        """Returns the held-out clips in turn, at evenly spread noise levels, with noise that no seed changes."""
        config, clips = self._config, self._clips.held_out
        groups: dict[tuple[tuple[int, ...], int], list[int]] = {}
        for index in range(config.eval.samples):
            shape = clips[index % len(clips)].shape
            expert = NoiseLevels.of(config, shape).expert_at(self._held_out_quantile(index))
            groups.setdefault((shape, expert), []).append(index)
        dp, local = config.parallelism.dp, config.train.local_batch_size
        batches = []
        for (_, expert), indexes in groups.items():
            samples = [self._held_out_sample(index) for index in indexes[self._dp_rank :: dp]]
            filler = self._held_out_sample(indexes[0])._replace(counts=False)
            rows = -(-len(indexes) // (dp * local)) * local
            batches += self._batches(samples + [filler] * (rows - len(samples)), expert)
        return batches

    def position(self) -> VideoPosition:
        return {"identity": self._identity, "steps_done": self._steps_done}

    def seek(self, position: VideoPosition) -> None:
        require_same_data(position["identity"], self._identity)
        self._steps_done = position["steps_done"]

    def _clip(self, number: int, index: int) -> Encoded:
        """Returns the clip at that index in the endless sequence of a bucket's epochs."""
        bucket = self._buckets[number]
        epoch, place = divmod(index, len(bucket))
        if self._config.data.shuffle:
            place = shuffled(place, len(bucket), (self._config.seed, number, epoch))
        return bucket[place]

    def _training_sample(self, clip: Encoded, levels: NoiseLevels, expert: int, draw: np.random.Generator) -> _Sample:
        low, high = levels.expert_ranges()[expert]
        for_level, for_caption, for_frames = draw.random(3)
        drops_caption = for_caption < self._config.flow.caption_dropout
        return _Sample(
            clip.latents(),
            draw.standard_normal(clip.shape, np.float32),
            levels.sigma_at(low + for_level * (high - low)),
            clip.conditioning() | (self._clips.no_caption if drops_caption else {}),
            self._family.clean_frames(self._config, clip.shape, for_frames),
        )

    def _held_out_quantile(self, index: int) -> float:
        return (index + 0.5) / self._config.eval.samples

    def _held_out_sample(self, index: int) -> _Sample:
        clip = self._clips.held_out[index % len(self._clips.held_out)]
        noise = np.random.default_rng([0, _HELD_OUT, index]).standard_normal(clip.shape, np.float32)
        sigma = NoiseLevels.of(self._config, clip.shape).sigma_at(self._held_out_quantile(index))
        return _Sample(clip.latents(), noise, sigma, clip.conditioning())

    def _batches(self, samples: Sequence[_Sample], expert: int) -> list[DiffusionBatch]:
        size = self._config.train.local_batch_size
        return [self._batch(samples[start : start + size], expert) for start in range(0, len(samples), size)]

    def _batch(self, samples: Sequence[_Sample], expert: int) -> DiffusionBatch:
        latents, noise, sigmas, conditioning, clean_frames, counts = zip(*samples, strict=True)
        by_name = {name: [each[name] for each in conditioning] for name in conditioning[0]}
        text = padded_texts(by_name.pop(TEXT), self._family.text_rows(self._clips.longest_text))
        return DiffusionBatch(
            latents=np.stack(latents),
            noise=np.stack(noise),
            sigmas=np.array(sigmas, np.float32),
            is_noisy=np.arange(latents[0].shape[1]) >= np.array(clean_frames)[:, None],
            conditioning={TEXT: text} | {name: np.stack(arrays) for name, arrays in by_name.items()},
            counts=np.array(counts),
            expert=expert,
        )


def padded_texts(texts: Sequence[Floats], rows: int) -> Floats:
    """Stacks the captions' embeddings, each padded with zeros to that many rows."""
    stacked = np.zeros((len(texts), rows, texts[0].shape[1]), np.float32)
    for padded, text in zip(stacked, texts, strict=True):
        padded[: len(text)] = text
    return stacked
