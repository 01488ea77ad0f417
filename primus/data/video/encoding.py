"""Has the ranks encode a run's clips and captions into the cache, and lists what they made."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from primus.config.schema import RunConfig
from primus.data.rank_group import RankGroup
from primus.data.video.batch import LATENTS, TEXT
from primus.data.video.cache import Arrays, Cache, cached_shape, digest, store
from primus.data.video.clips import eval_clips, training_clips, unused_files
from primus.data.video.family import diffusion_family
from primus.data.video.frames import MISSING, Frames, Unusable, read_frames
from primus.data.video.listing import CONDITIONING, LISTING, Entry
from primus.data.video.manifests import Clip
from primus.data.video.prompts import prompts_of
from primus.data.video.shapes import latent_space
from primus.io.digests import digest_of
from primus.plugins import source_of, task_of

T = TypeVar("T")
R = TypeVar("R")
_UNUSED = {"caption": "", "problem": "left out, as neither a listed clip nor its caption", "detail": ""}
NAMES_SHOWN = 5


class Encoders(Protocol):
    """A family's VAE and text encoders. Each loads its weights when it is first called, so a full cache loads none."""

    def caption(self, caption: str) -> Arrays:
        """Returns the arrays that the family's `caption_conditioning` names. `text` has no padding at its end."""

    def clip(self, frames: Frames) -> Arrays:
        """Returns the normalised `latents`, and the arrays that the family's `clip_conditioning` names."""


def fill_cache(cache: Cache, encoders: Encoders, ranks: RankGroup) -> Entry | None:
    """Encodes whatever the cache lacks. Returns the content of `clips.json`, or None for a run that has no clips."""
    config = cache.config
    has_clips = task_of(config).reads_data and not source_of(config).is_synthetic
    training, held_out = (training_clips(config.data), eval_clips(config.data)) if has_clips else ([], [])
    clips = [*training, *held_out]

    def embed(caption: str) -> int:
        return _stored_shapes(cache.caption_files(caption), partial(encoders.caption, caption))[TEXT][0]

    texts = [*(clip.caption for clip in clips), *prompts_of(config), config.generate.negative_prompt, ""]
    texts = list(dict.fromkeys(texts))
    rows = dict(zip(texts, _divided("encoding captions", texts, embed, ranks), strict=True))
    if not has_clips:
        return None
    entries = _divided("encoding clips", clips, lambda clip: _entry(clip, cache, encoders, rows), ranks)
    unused = [{"file": str(file), **_UNUSED} for file in unused_files(config.data, clips)] if ranks.rank == 0 else []
    listing = {
        "clips": [each for each in entries[: len(training)] if "shape" in each],
        "eval_clips": [each for each in entries[len(training) :] if "shape" in each],
        "left_out": [*(each for each in entries if "shape" not in each), *unused],
        "encoders": ranks.gather(_content_of_encoders(cache) if ranks.rank == 0 else None)[0],
        "no_caption": str(cache.caption_files("")[TEXT]),
        **_other_conditioning(cache.caption_files("")),
    }
    _summarise(config, listing, ranks)
    return listing


def _content_of_encoders(cache: Cache) -> str | None:
    """Returns a hash of the encoders' weights, or None for the tiny random ones, which the model's sizes decide."""
    if not (encoders := diffusion_family(cache.config).encoder_files(cache.config)):
        return None
    files = sorted(file for part in encoders.parts for file in (cache.encoders / part).glob("*.safetensors"))
    return digest(*(digest_of(file).content for file in files))


def _divided(doing: str, items: Sequence[T], work: Callable[[T], R], ranks: RankGroup) -> list[R]:
    """Scatters the items over the ranks, and returns all the results in the items' order."""
    mine = []
    for start in range(0, len(items), ranks.size):
        mine += [work(item) for item in items[start + ranks.rank : start + ranks.rank + 1]]
        ranks.progress(doing, min(start + ranks.size, len(items)), len(items))
    everyone = ranks.gather(mine)
    return [everyone[index % ranks.size][index // ranks.size] for index in range(len(items))]


def _entry(clip: Clip, cache: Cache, encoders: Encoders, text_rows: dict[str, int]) -> Entry:
    """Encodes a clip if need be, and returns its entry in the listing: its files, or why it is left out."""
    entry: Entry = {"file": str(clip.path), "caption": clip.caption}
    try:
        size = clip.path.stat().st_size
    except OSError:
        return entry | {"problem": MISSING, "detail": ""}
    if not clip.caption:
        return entry | {"problem": "without a caption", "detail": ""}
    files = cache.clip_files(clip.path)
    try:
        shapes = _stored_shapes(files, lambda: encoders.clip(read_frames(cache.config, clip.path)))
    except Unusable as unusable:
        return entry | {"problem": unusable.kind, "detail": unusable.detail}
    files |= cache.caption_files(clip.caption)
    return entry | {
        "bytes": size,
        "content": digest_of(clip.path).content,
        "shape": list(shapes[LATENTS]),
        LATENTS: str(files[LATENTS]),
        TEXT: str(files[TEXT]),
        "text_rows": text_rows[clip.caption],
        **_other_conditioning(files),
    }


def _stored_shapes(files: Mapping[str, Path], encode: Callable[[], Arrays]) -> dict[str, tuple[int, ...]]:
    """Returns the shape of the array in each file. If any is not cached, it first encodes and stores them all."""
    cached = {name: shape for name, file in files.items() if (shape := cached_shape(file)) is not None}
    if len(cached) == len(files):
        return cached
    arrays = encode()
    for name, file in files.items():
        store(file, arrays[name])
    return {name: arrays[name].shape for name in files}


def _other_conditioning(files: Mapping[str, Path]) -> Entry:
    others = {name: str(file) for name, file in files.items() if name not in (LATENTS, TEXT)}
    return {CONDITIONING: others} if others else {}


def _summarise(config: RunConfig, listing: Entry, ranks: RankGroup) -> None:
    """Tells the user how many clips each bucket has, and which files were left out and why."""
    space, usable = latent_space(config), [*listing["clips"], *listing["eval_clips"]]
    shapes = Counter(space.clip_shape(each["shape"]) for each in usable)
    buckets = [f"{count:,} x {shape}" for shape, count in shapes.most_common()]
    total = len(usable) + sum(each["problem"] != _UNUSED["problem"] for each in listing["left_out"])
    ranks.say(
        f"{len(usable):,} of {total:,} clips are used, each from its start at {config.data.fps:g} frames a second: "
        f"{', '.join(buckets) or 'none'}."
    )
    for problem, count in Counter(each["problem"] for each in listing["left_out"]).items():
        entries = [each for each in listing["left_out"] if each["problem"] == problem][:NAMES_SHOWN]
        names = ", ".join(each["file"] + (each["detail"] and f" ({each['detail']})") for each in entries)
        more = f", and {count - len(entries):,} more in {LISTING}" if count > len(entries) else ""
        noun = "file" if problem == _UNUSED["problem"] else "clip"
        ranks.say(f"{count:,} {noun}{' is' if count == 1 else 's are'} {problem}: {names}{more}.", warning=True)
