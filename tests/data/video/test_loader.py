"""Which clips, noise levels and experts the steps get."""

from collections import Counter

import numpy as np
import pytest

from primus.data.loaders.identity import is_same_fingerprint
from primus.data.video.listing import fingerprint_of
from primus.data.video.loader import Clips, Encoded, VideoLoader
from tests.support.configs import resolved


def batches(line, steps, shapes=((8, 2, 2, 2),)):
    """Returns the batches of those steps. A clip's latents hold its number, its caption ones, and no caption twos."""
    caption, no_caption = {"text": np.ones((3, 32))}, {"text": np.full((1, 32), 2)}
    clips = [
        Encoded(shape, lambda shape=shape, number=number: np.full(shape, number, np.float32), lambda: caption)
        for number, shape in enumerate(shapes)
    ]
    loader = VideoLoader(resolved(line), 0, Clips(clips, clips, no_caption, 3, ""))
    return [batch for _ in range(steps) for batch in loader.next_step()]


def test_a_bucket_of_one_clip_is_seen_as_often_as_any_other_clip():
    seen = batches("model=wan2.1_tiny train.local_batch_size=3", 100, [(8, 2, 2, 2)] * 9 + [(8, 1, 2, 4)])
    assert Counter(int(each.flat[0]) for batch in seen for each in batch.latents) == dict.fromkeys(range(10), 30)


@pytest.mark.parametrize("sampling", ["uniform", "logit_normal"])
def test_each_expert_gets_its_own_range_and_together_they_get_the_shifted_distribution(sampling):
    seen = batches(f"model=wan2.1_tiny model.video.boundary=0.875 flow.shift=5 flow.sampling={sampling}", 600)
    assert all(((batch.sigmas >= 0.875) == (batch.expert == 0)).all() for batch in seen)
    draw = np.random.default_rng(0)
    levels = draw.random(10**5) if sampling == "uniform" else 1 / (1 + np.exp(-draw.normal(size=10**5)))
    expected, sigmas = 5 * levels / (1 + 4 * levels), np.concatenate([batch.sigmas for batch in seen])
    assert np.quantile(sigmas, [0.1, 0.5, 0.9]) == pytest.approx(np.quantile(expected, [0.1, 0.5, 0.9]), abs=0.03)


def test_a_resume_knows_a_clip_by_its_content_unless_an_earlier_release_saved_it():
    clip = {"bytes": 900, "caption": "a ship", "shape": [8, 2, 2, 2]}
    earlier, saved, changed = (fingerprint_of([clip | each]) for each in ({}, {"content": "a"}, {"content": "b"}))
    assert (is_same_fingerprint(earlier, changed), is_same_fingerprint(saved, changed)) == (True, False)


def test_captions_are_dropped_and_first_frames_given_at_the_stated_rates():
    seen = batches("model=wan2.2_tiny flow.caption_dropout=0.25 flow.image_share=0.6", 200)
    assert np.mean([batch.conditioning["text"][:, 0, 0] == 2 for batch in seen]) == pytest.approx(0.25, abs=0.03)
    assert np.mean([~batch.is_noisy for batch in seen], (0, 1)) == pytest.approx([0.6, 0], abs=0.03)
    assert all(batch.is_noisy.all() for batch in batches("model=wan2.2_tiny", 5, [(8, 1, 2, 2)]))
