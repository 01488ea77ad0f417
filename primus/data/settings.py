"""Checks the `data.*` keys against the source that they are for, and makes their paths absolute."""

from primus.config.convert import updated
from primus.config.places import absolute, absolute_pattern, name_or_absolute
from primus.config.schema import Config, ResolvedData, RunConfig
from primus.config.schema.launch import listed
from primus.errors import Refusal
from primus.plugins import find, source_of

CHAT_TEMPLATES = ("chatml", "plain", "raw")
"""The names of the built-in chat templates."""
_BUILT_IN = ("text", "tokens", "hub", "chat", "video")

OWN_KEYS = (
    *("path", "field", "eval_path", "weights", "min_frames", "buckets", "subset", "split", "eval_split"),
    *("train_on", "pack", "group_by_length", "isolate_documents", "reasoning", "max_left_out"),
)
"""The keys of `data` that only some sources read."""


def absolute_paths(config: Config) -> Config:
    """Returns the config with its data's paths made absolute. Names on the Hugging Face Hub stay as they are."""
    data, template = config.data, config.data.chat_template
    paths = tuple(map(source_of(config).locate, listed(data.path or ())))
    locate_held_out = source_of(config).locate if source_of(config).tokenises_by_file else absolute_pattern
    changes = {
        "data.path": paths[0] if isinstance(data.path, str) else paths or None,
        "data.eval_path": data.eval_path and locate_held_out(data.eval_path),
        "data.cache_dir": data.cache_dir and absolute(data.cache_dir),
        "data.tokenizer": data.tokenizer if data.tokenizer == "bytes" else name_or_absolute(data.tokenizer),
        "data.chat_template": template if template in (None, *CHAT_TEMPLATES) else name_or_absolute(template or ""),
    }
    return updated(config, changes)


def check_data(config: RunConfig, *, offline: bool) -> None:
    """Refuses a key of `data` that the run's source does not read, and then runs the source's own check."""
    check_data_keys(config)
    source_of(config).check(config, offline=offline)


def check_data_keys(config: RunConfig) -> None:
    """Refuses a key of `data` that the run's source does not read."""
    source = source_of(config)
    for key in OWN_KEYS:
        if key not in source.keys and getattr(config.data, key) not in (None, getattr(ResolvedData, key)):
            options = " or ".join(f"data={name}" for name in _BUILT_IN if key in find("data", name).keys)
            raise Refusal(f"data.{key} has no effect with data={source.name}. Use {options}, or leave it out.")
