"""Finds the diffusion family of a run, which decides the shapes of its latents and conditioning."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from primus.config.schema import Config
from primus.plugins import family_of

if TYPE_CHECKING:
    from primus.families.diffusion import DiffusionFamily


def diffusion_family(config: Config) -> DiffusionFamily:
    """Returns the run's family. The planner has refused any other kind of family before this is called."""
    return cast("DiffusionFamily", family_of(config))
