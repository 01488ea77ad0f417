"""Which file holds a clip's latents."""

import numpy as np

from primus.config.convert import updated
from primus.data.video.cache import LATENTS, Cache, store
from tests.support.configs import resolved


def test_only_a_stored_run_of_version_2_takes_the_latents_that_version_1_cached(tmp_path):
    config = resolved(f"model=wan2.1_tiny data.cache_dir={tmp_path}")
    (clip := tmp_path / "a.jpg").touch()

    def file_of(version):
        return Cache(updated(config, {"data.reader_version": version}), tmp_path, "encoders").clip_files(clip)[LATENTS]

    own = file_of(2)
    store(file_of(1), np.zeros((8, 1, 2, 2), np.float32))
    assert (file_of(2), file_of(3)) == (file_of(1), own)
    assert own != file_of(1)
