"""`data=video`: clips and still images with their captions, which the ranks encode into a cache of latents.

`manifests` and `clips` find the files, and `frames` decodes them into the buckets of `shapes`. `encoding` fills the
`cache`, and writes the run's `listing`. The `loader` draws batches from that.
"""

import os
from typing import Any

from primus.config.schema import Config, RunConfig
from primus.config.schema.data import Data
from primus.data.base import DataSource
from primus.data.loaders.base import Loader
from primus.data.video.clips import eval_clips, folders_of, require_most_clips, training_clips
from primus.errors import Refusal


class VideoClips(DataSource):
    name, modality, holds_out, preprocesses_on = "video", "video", True, "ranks"
    keys = ("path", "field", "eval_path", "min_frames", "buckets", "max_left_out")

    def check(self, config: RunConfig, *, offline: bool) -> None:
        data = config.data
        training, evaluation = training_clips(data), eval_clips(data)
        if shared := {clip.path for clip in training} & {clip.path for clip in evaluation}:
            raise Refusal(f"{min(shared)} is in both data.path and data.eval_path. Take it out of one.")
        if config.eval.every and not (data.holdout or evaluation):
            raise Refusal("eval.every is set, but data.holdout=0 leaves nothing to evaluate on. Set data.holdout=0.01.")
        lost = {clip.path: "without a caption" for clip in training if not clip.caption}
        lost |= {clip.path: "missing" for clip in training if not os.path.isfile(clip.path)}  # noqa: PTH113
        require_most_clips(data, lost, len(training))

    def inputs(self, config: RunConfig) -> list[str | None]:
        return [*super().inputs(config), *map(str, folders_of(config.data))]

    def look_up(self, config: Config) -> None:
        training_clips(config.data)
        eval_clips(config.data)

    def would_hold_out_seen(self, config: RunConfig, parent: RunConfig, position: dict[str, Any]) -> bool:
        """Compares the two lists of clips. Clips are held out by their place, so any other list holds out others."""
        from primus.data.video.listing import clips_differ  # with numpy

        own = [clip.path for clip in training_clips(config.data)]
        try:
            theirs = [clip.path for clip in training_clips(parent.data)]
        except Refusal:  # they are gone, or have moved
            return False
        if set(own).isdisjoint(theirs):
            return False
        return own != theirs or clips_differ(parent, position["identity"]["fingerprint"])

    def check_unchanged(self, config: RunConfig, trained: Data, fingerprint: str) -> None:
        from primus.data.loaders.identity import changed_clips
        from primus.data.video.listing import clips_differ

        if clips_differ(config, fingerprint):
            raise changed_clips()

    def loader(self, config: RunConfig, dp_rank: int) -> Loader:
        from primus.data.video.listing import cached_clips
        from primus.data.video.loader import VideoLoader

        return VideoLoader(config, dp_rank, cached_clips(config))
