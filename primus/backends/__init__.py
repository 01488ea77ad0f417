"""The engines. Each is a package with a torch-free `description` and an `engine`; see `protocol`."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, cast

from primus.config.schema import RunConfig
from primus.errors import Refusal

if TYPE_CHECKING:
    from primus.backends.protocol import Description, EngineModule, VideoEngineModule


def describe_backend(config: RunConfig) -> "Description":
    package = f"{__name__}.{config.backend.name}"
    if not config.backend.name.isidentifier() or importlib.util.find_spec(package) is None:
        raise Refusal(f"backend={config.backend.name} has a config file but no code. Use another backend.")
    return cast("Description", importlib.import_module(f"{package}.description"))


def load_backend(config: RunConfig) -> "EngineModule":
    """Imports torch and the engine's library, which takes seconds."""
    return cast("EngineModule", importlib.import_module(f"{__name__}.{config.backend.name}.engine"))


def load_video_backend(config: RunConfig) -> "VideoEngineModule":
    return cast("VideoEngineModule", load_backend(config))
