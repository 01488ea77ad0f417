"""Maps a `model_type` that only a repository's own code knows to the architecture of transformers that it is."""

from primus.weights.architectures import Settings, text_section

_SAME_AS = {"kimi_k2": "deepseek_v3"}
"""Moonshot's deployment guide says that Kimi K2 is DeepSeek V3 under another type, for servers to tell them apart."""


def under_library_type(settings: Settings) -> Settings:
    """Returns the config under the type by which transformers knows its architecture, or its language model's."""
    if (inner := text_section(settings)) is not settings:
        return settings | {"text_config": under_library_type(inner)}
    kind = settings.get("model_type")
    return settings | {"model_type": _SAME_AS[kind]} if isinstance(kind, str) and kind in _SAME_AS else settings


def with_type_of(base: Settings, settings: Settings) -> Settings:
    """Returns an export's config under the types that its base was published with."""
    if under_library_type(base) == base:
        return settings
    if (inner := text_section(base)) is not base:
        return settings | {"text_config": with_type_of(inner, text_section(settings))}
    return settings | {"model_type": base["model_type"]}
