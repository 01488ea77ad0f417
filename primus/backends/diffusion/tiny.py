"""TEMPORARY, until its importers have moved."""

from primus.backends.diffusion.wan.tiny import calibrate, save_encoders, small_vae  # noqa: F401
