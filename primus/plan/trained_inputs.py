"""Refuses a resume on other data than its checkpoint was trained on, before the run's folder is touched.

Only what is certain is refused here. The ranks compare all of it, and put the earlier config back if they refuse.
"""

import contextlib
import dataclasses
import itertools
import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from primus.config.schema import RunConfig
from primus.config.schema.training import Data
from primus.data.check import PIECES_SAMPLED
from primus.data.documents import Piece, open_reading, read_pieces
from primus.data.encoding import encode_documents
from primus.data.files import training_sources
from primus.data.loaders import Tokens, changed_clips, changed_data
from primus.data.text import cache
from primus.data.text.corpus import fingerprint_of
from primus.data.tokenizer import needs_network, tokenizer_of
from primus.data.video import cache as latents
from primus.data.video.manifest import training_clips
from primus.errors import Refusal
from primus.runs.checkpoints import POSITION, checkpoint_config, checkpoint_dir, is_intact
from primus.runs.files import read_json
from primus.runs.folder import RunFolder
from primus.weights.description import trained_tokenizer

_IN_PLACE_OF_A_STREAM = [Piece("The 3 ships that left at dawn were back by evening, and nobody asked where from.")]
_NEW_CLIPS_TRIED = 3


def require_trained_inputs(config: RunConfig) -> None:
    if config.task != "train" or config.data.kind == "mock" or not config.run.dir:
        return
    folder = RunFolder(Path(config.run.dir))
    step = next((each for each in folder.saved_steps()[::-1] if is_intact(checkpoint_dir(folder, each), POSITION)), 0)
    if not step:
        return
    position: dict[str, Any] = read_json(checkpoint_dir(folder, step) / POSITION) or {}
    fingerprint = position["identity"]["fingerprint"]
    if config.data.kind == "video":
        if _clips_differ(config, folder, fingerprint):
            raise changed_clips()
    elif _tokens_differ(config, folder, step, fingerprint):
        raise changed_data()


def _tokens_differ(config: RunConfig, folder: RunFolder, step: int, fingerprint: str) -> bool:
    data = config.data
    if config.dry_run and needs_network(data.tokenizer):
        return False
    if data.kind == "text":
        indexes = [cache.read_index(cache.cache_folder(data, source)) for source in training_sources(data)]
        if all(indexes):
            return fingerprint_of(list(filter(None, indexes))) != fingerprint
    # Tokenising it all may be a job for the cluster, so its start stands for it.
    trained = dataclasses.replace(checkpoint_config(folder, step).data, tokenizer=trained_tokenizer(folder, step))
    now = _first_tokens(data)
    with contextlib.suppress(Refusal):  # what it was trained with may have moved
        for then_head, now_head in zip(_first_tokens(trained), now, strict=False):
            shared = min(len(then_head), len(now_head)) - 1  # a sample of a file may end within a document
            if not np.array_equal(then_head[: max(shared, 0)], now_head[: max(shared, 0)]):
                return True
    return False


def _first_tokens(data: Data) -> list[Tokens]:
    heads = [] if data.kind == "text" else [_IN_PLACE_OF_A_STREAM]
    for source in training_sources(data) if data.kind == "text" else ():
        with open_reading(source.files[0], data.field) as reading:
            heads.append(list(itertools.islice(read_pieces(reading), PIECES_SAMPLED)))
    tokenizer = tokenizer_of(data)
    return [np.concatenate([np.empty(0, np.uint32), *encode_documents(tokenizer, pieces)]) for pieces in heads]


def _clips_differ(config: RunConfig, folder: RunFolder, fingerprint: str) -> bool:
    from primus.data.video.frames import Unusable, read_frames

    used = (read_json(folder.path / latents.LISTING) or {}).get("clips")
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
