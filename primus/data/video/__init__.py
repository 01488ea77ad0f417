"""Video clips and still images with their captions, listed in a manifest or found in a folder."""

import contextlib
import os
from collections import Counter

from primus.config.schema import RunConfig
from primus.config.schema.training import Data
from primus.data import DataSource, Loader
from primus.data.video.manifest import eval_clips, folders_of, training_clips
from primus.errors import Refusal
from primus.runs.files import read_json

_NEW_CLIPS_TRIED = 3


class VideoClips(DataSource):
    name, modality, holds_out, preprocesses_on = "video", "video", True, "ranks"
    keys = ("path", "field", "eval_path", "min_frames", "buckets")

    def check(self, config: RunConfig, *, offline: bool) -> None:
        data = config.data
        training, evaluation = training_clips(data), eval_clips(data)
        if shared := {clip.path for clip in training} & {clip.path for clip in evaluation}:
            raise Refusal(f"{min(shared)} is in both data.path and data.eval_path. Take it out of one.")
        if config.eval.every and not (data.holdout or evaluation):
            raise Refusal("eval.every is set, but data.holdout=0 leaves nothing to evaluate on. Set data.holdout=0.01.")

    def inputs(self, config: RunConfig) -> list[str | None]:
        return [*super().inputs(config), *map(str, folders_of(config.data))]

    def check_unchanged(self, config: RunConfig, trained: Data, fingerprint: str) -> None:
        from primus.data.loaders import changed_clips

        if _clips_differ(config, fingerprint):
            raise changed_clips()

    def loader(self, config: RunConfig, dp_rank: int) -> Loader:
        from primus.data.video.cache import cached_clips
        from primus.data.video.loader import VideoLoader

        return VideoLoader(config, dp_rank, cached_clips(config))


def _clips_differ(config: RunConfig, fingerprint: str) -> bool:
    from primus.data.video import cache as latents
    from primus.data.video.frames import Unusable, read_frames

    used = (read_json(config.folder / latents.LISTING) or {}).get("clips")
    if not used or latents.fingerprint_of(used) != fingerprint:
        return False
    unmatched, new = Counter((each["bytes"], each["caption"]) for each in used), []
    for clip in (each for each in training_clips(config.data) if each.caption and os.path.isfile(each.path)):  # noqa: PTH113
        key = clip.path.stat().st_size, clip.caption
        if unmatched[key]:
            unmatched[key] -= 1
        else:
            new.append(clip.path)
    if unmatched.total():
        return True
    for path in sorted(new, key=os.path.getctime)[-_NEW_CLIPS_TRIED:]:  # most were left out before, as unusable
        with contextlib.suppress(Unusable):
            read_frames(config, path)
            return True
    return False
