"""A rank's batches of latents, with their noise. All of it follows from the seed and the step, not the layout.

A step draws on one bucket and one expert, so that every rank does the same work. Buckets take turns in proportion
to their size, and a small one repeats its clips within a step, so that none is dropped.
"""

import math
from collections.abc import Sequence
from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from primus.config.schema import RunConfig
from primus.config.schema.training import Flow
from primus.data.batches import VideoBatch
from primus.data.loaders import identify, own_samples, require_same_data
from primus.data.order import mixed, shares_of_the_rest, shuffled
from primus.data.video.cache import Clips, Encoded, Floats
from primus.data.video.shapes import TEXT_TOKENS, clip_shape, latent_shape

_SAMPLE, _EXPERT, _HELD_OUT = range(3)
_EDGE = 1e-9
KINDS = 8
TEXT_ROWS = 30


class _Sample(NamedTuple):
    latents: Floats
    noise: Floats
    sigma: float
    text: Floats
    starts_from_image: bool = False
    counts: bool = True


class VideoLoader:
    def __init__(self, config: RunConfig, dp_rank: int, clips: Clips) -> None:
        self._config, self._dp_rank, self._clips = config, dp_rank, clips
        by_shape: dict[tuple[int, ...], list[Encoded]] = {}
        for clip in clips.training:
            by_shape.setdefault(clip.shape, []).append(clip)
        self._buckets = list(by_shape.values())
        self._shares = shares_of_the_rest([len(bucket) for bucket in self._buckets])
        shape = {f"data.{key}": getattr(config.data, key) for key in ("frames", "height", "width", "fps")}
        self._identity = identify(config, clips.fingerprint, shape)
        self._steps_done = 0

    def next_step(self) -> list[VideoBatch]:
        config, step = self._config, self._steps_done
        self._steps_done += 1
        number, earlier_steps = mixed(step, self._shares)
        expert = expert_at(config, np.random.default_rng([config.seed, _EXPERT, step]).random())
        samples = [
            self._training_sample(
                self._clip(number, earlier_steps * config.global_batch_size + place), expert, step, place
            )
            for place in own_samples(config, self._dp_rank)
        ]
        return self._batches(samples, expert)

    def held_out(self) -> list[VideoBatch]:
        """The clips in turn, at evenly spread noise levels, with noise that no seed changes."""
        config, clips = self._config, self._clips.held_out
        groups: dict[tuple[tuple[int, ...], int], list[int]] = {}
        for index in range(config.eval.samples):
            key = clips[index % len(clips)].shape, expert_at(config, self._held_out_quantile(index))
            groups.setdefault(key, []).append(index)
        dp, local = config.parallelism.dp, config.train.local_batch_size
        batches = []
        for (_, expert), indexes in groups.items():
            samples = [self._held_out_sample(index) for index in indexes[self._dp_rank :: dp]]
            filler = self._held_out_sample(indexes[0])._replace(counts=False)
            rows = -(-len(indexes) // (dp * local)) * local
            batches += self._batches(samples + [filler] * (rows - len(samples)), expert)
        return batches

    def position(self) -> dict[str, Any]:
        return {"identity": self._identity, "steps_done": self._steps_done}

    def seek(self, position: dict[str, Any]) -> None:
        require_same_data(position["identity"], self._identity)
        self._steps_done = position["steps_done"]

    def _clip(self, number: int, index: int) -> Encoded:
        bucket = self._buckets[number]
        epoch, place = divmod(index, len(bucket))
        if self._config.data.shuffle:
            place = shuffled(place, len(bucket), (self._config.seed, number, epoch))
        return bucket[place]

    def _training_sample(self, clip: Encoded, expert: int, step: int, place: int) -> _Sample:
        config, flow = self._config, self._config.flow
        draw = np.random.default_rng([config.seed, _SAMPLE, step, place])
        low, high = expert_quantiles(config)[expert]
        level, caption, image = draw.random(3)
        return _Sample(
            clip.latents(),
            draw.standard_normal(clip.shape, np.float32),
            sigma_at(flow, low + level * (high - low)),
            self._clips.no_caption if caption < flow.caption_dropout else clip.text(),
            config.model.video.takes_images and clip.shape[1] > 1 and image < flow.image_share,
        )

    def _held_out_quantile(self, index: int) -> float:
        return (index + 0.5) / self._config.eval.samples

    def _held_out_sample(self, index: int) -> _Sample:
        clip = self._clips.held_out[index % len(self._clips.held_out)]
        noise = np.random.default_rng([0, _HELD_OUT, index]).standard_normal(clip.shape, np.float32)
        return _Sample(clip.latents(), noise, sigma_at(self._config.flow, self._held_out_quantile(index)), clip.text())

    def _batches(self, samples: Sequence[_Sample], expert: int) -> list[VideoBatch]:
        size = self._config.train.local_batch_size
        return [self._batch(samples[start : start + size], expert) for start in range(0, len(samples), size)]

    def _batch(self, samples: Sequence[_Sample], expert: int) -> VideoBatch:
        latents, noise, sigmas, texts, from_image, counts = zip(*samples, strict=True)
        rows = min(TEXT_TOKENS, ((self._clips.longest_text + 1) // 16 + 1) * 16)  # FP8 multiplies rows by the 16
        text = np.zeros((len(samples), rows, self._config.model.video.text_dim), np.float32)
        for padded, each in zip(text, texts, strict=True):
            padded[: len(each)] = each
        sigmas32 = np.array(sigmas, np.float32)
        return VideoBatch(
            np.stack(latents), np.stack(noise), sigmas32, text, np.array(from_image), np.array(counts), expert
        )


def sigma_at(flow: Flow, quantile: float) -> float:
    level = min(max(quantile, _EDGE), 1 - _EDGE)
    if flow.sampling == "logit_normal":
        level = (1 + math.tanh(NormalDist(flow.logit_mean, flow.logit_std).inv_cdf(level) / 2)) / 2
    return flow.shift * level / (1 + (flow.shift - 1) * level)


def expert_quantiles(config: RunConfig) -> list[tuple[float, float]]:
    """Each expert's range. The boundary is a noise level after the shift, as the pipeline reads it."""
    flow, boundary = config.flow, config.model.video.boundary
    if not boundary:
        return [(0.0, 1.0)]
    split = boundary / (flow.shift - (flow.shift - 1) * boundary)
    if flow.sampling == "logit_normal":
        split = NormalDist(flow.logit_mean, flow.logit_std).cdf(math.log(split / (1 - split)))
    return [(split, 1.0), (0.0, split)]


def expert_at(config: RunConfig, quantile: float) -> int:
    return int(quantile < expert_quantiles(config)[0][0])


def mock_clips(config: RunConfig) -> Clips:
    shape = (config.model.video.latent_channels, *latent_shape(config.model, clip_shape(config)))
    clips = [Encoded(shape, partial(_wave, shape, kind), partial(_text, config, kind)) for kind in range(KINDS)]
    return Clips(clips, clips, _text(config, KINDS)[:1], TEXT_ROWS, "mock-1")


def _wave(shape: tuple[int, ...], kind: int) -> Floats:
    rates = np.random.default_rng([0, kind]).random(len(shape)) * (3, 0.5, 0.5, 0.5)
    phases = np.ix_(*((rate * np.arange(size)).astype(np.float32) for rate, size in zip(rates, shape, strict=True)))
    return np.float32(2**0.5) * np.sin(sum(phases, np.float32(kind)))


def _text(config: RunConfig, kind: int) -> Floats:
    return np.random.default_rng([1, kind]).standard_normal((TEXT_ROWS, config.model.video.text_dim), np.float32)
