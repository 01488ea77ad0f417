"""Fills the cache over all ranks, and accounts for every clip that cannot be used."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from primus.config.schema import RunConfig
from primus.data import Share
from primus.data.video.cache import LISTING, Cache, Floats, cached_shape, store
from primus.data.video.frames import MISSING, Frames, Unusable, read_frames
from primus.data.video.manifest import Clip, eval_clips, prompts_of, training_clips, unused_files
from primus.data.video.shapes import FRAME_STRIDE, Shape
from primus.errors import RunFailure
from primus.plugins import source_of, task_of

T = TypeVar("T")
R = TypeVar("R")
Entry = dict[str, Any]
_UNUSED = {"caption": "", "problem": "left out, as neither a listed clip nor its caption", "detail": ""}
NAMES_SHOWN = 5


class Encoders(Protocol):
    """Each loads its weights when it is first called, so a full cache loads none."""

    def text(self, caption: str) -> Floats: ...

    def latents(self, frames: Frames) -> Floats: ...


def fill_cache(cache: Cache, encoders: Encoders, share: Share) -> Entry | None:
    """Returns the content of `clips.json`, for a run that has clips."""
    config = cache.config
    has_clips = task_of(config).reads_data and not source_of(config).is_synthetic
    training, held_out = (training_clips(config.data), eval_clips(config.data)) if has_clips else ([], [])
    clips = [*training, *held_out]

    def embed(caption: str) -> int:
        if (shape := cached_shape(cache.text_file(caption))) is None:
            store(cache.text_file(caption), embedding := encoders.text(caption))
            return len(embedding)
        return shape[0]

    texts = [*(clip.caption for clip in clips), *prompts_of(config), config.generate.negative_prompt, ""]
    texts = list(dict.fromkeys(texts))
    rows = dict(zip(texts, _divided("encoding captions", texts, embed, share), strict=True))
    if not has_clips:
        return None
    entries = _divided("encoding clips", clips, lambda clip: _entry(clip, cache, encoders, rows), share)
    unused = [{"file": str(file), **_UNUSED} for file in unused_files(config.data, clips)] if share.rank == 0 else []
    listing = {
        "clips": [each for each in entries[: len(training)] if "shape" in each],
        "eval_clips": [each for each in entries[len(training) :] if "shape" in each],
        "left_out": [*(each for each in entries if "shape" not in each), *unused],
        "no_caption": str(cache.text_file("")),
    }
    _summarise(config, listing, share)
    return listing


def require_clips(config: RunConfig, listing: Entry) -> None:
    for key, name in (("path", "clips"), ("eval_path", "eval_clips")):
        if getattr(config.data, key) and not listing[name]:
            raise RunFailure(f"no clip of data.{key} can be used. {(config.folder / LISTING)} says why.")


def _divided(doing: str, items: Sequence[T], work: Callable[[T], R], share: Share) -> list[R]:
    mine = []
    for start in range(0, len(items), share.size):
        mine += [work(item) for item in items[start + share.rank : start + share.rank + 1]]
        share.progress(doing, min(start + share.size, len(items)), len(items))
    everyone = share.gather(mine)
    return [everyone[index % share.size][index // share.size] for index in range(len(items))]


def _entry(clip: Clip, cache: Cache, encoders: Encoders, text_rows: dict[str, int]) -> Entry:
    entry: Entry = {"file": str(clip.path), "caption": clip.caption}
    try:
        size = clip.path.stat().st_size
    except OSError:
        return entry | {"problem": MISSING, "detail": ""}
    if not clip.caption:
        return entry | {"problem": "without a caption", "detail": ""}
    file = cache.latents_file(clip.path)
    if (shape := cached_shape(file)) is None:
        try:
            latents = encoders.latents(read_frames(cache.config, clip.path))
        except Unusable as unusable:
            return entry | {"problem": unusable.kind, "detail": unusable.detail}
        store(file, latents)
        shape = latents.shape
    text = {"text": str(cache.text_file(clip.caption)), "text_rows": text_rows[clip.caption]}
    return entry | {"bytes": size, "shape": list(shape), "latents": str(file), **text}


def _summarise(config: RunConfig, listing: Entry, share: Share) -> None:
    stride, usable = config.model.video.vae_stride, [*listing["clips"], *listing["eval_clips"]]
    shapes = Counter(tuple(each["shape"][1:]) for each in usable)
    buckets = [
        f"{count:,} x {Shape((frames - 1) * FRAME_STRIDE + 1, height * stride, width * stride)}"
        for (frames, height, width), count in shapes.most_common()
    ]
    total = len(usable) + sum(each["problem"] != _UNUSED["problem"] for each in listing["left_out"])
    share.say(
        f"{len(usable):,} of {total:,} clips are used, each from its start at {config.data.fps:g} frames a second: "
        f"{', '.join(buckets) or 'none'}."
    )
    for problem, count in Counter(each["problem"] for each in listing["left_out"]).items():
        entries = [each for each in listing["left_out"] if each["problem"] == problem][:NAMES_SHOWN]
        names = ", ".join(each["file"] + (each["detail"] and f" ({each['detail']})") for each in entries)
        more = f", and {count - len(entries):,} more in {LISTING}" if count > len(entries) else ""
        noun = "file" if problem == _UNUSED["problem"] else "clip"
        share.say(f"{count:,} {noun}{' is' if count == 1 else 's are'} {problem}: {names}{more}.", warning=True)
