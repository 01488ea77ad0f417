"""The quick checks of conversations and their chat template that a launch makes."""

from dataclasses import replace
from functools import partial

from primus.config.schema import RunConfig
from primus.config.schema.data import Data
from primus.data.chat.pinning import required_template, unchecked_names
from primus.data.chat.sources import chat_sources, first_examples
from primus.data.hub.dataset import require_access
from primus.data.readers.discovery import Source
from primus.data.text.checks import check_files, check_text_keys, check_tokenizer, sampled_files
from primus.errors import Refusal


def check_chats(config: RunConfig, train_on: str, *, offline: bool) -> None:
    """Refuses conversations that cannot be found, read or rendered, judging by the first records of a few files."""
    data, sources = config.data, chat_sources(config.data)
    local, remote = [each for each in sources if each.files], [each for each in sources if not each.files]
    if not remote and (data.subset or data.split != Data.split):
        raise Refusal("data.subset and data.split are for a dataset on the Hub, and data.path is files. Drop them.")
    check_text_keys(config)
    check_files(config, local, partial(_check_first_records, train_on=train_on))
    for source in () if offline else remote:
        if not _is_cached(config, source, train_on):
            require_access(replace(data, path=source.path))
    check_tokenizer(config, offline)
    if not (offline and unchecked_names(config)):
        _check_rendering(config, local, train_on)


def _check_first_records(source: Source, data: Data, train_on: str) -> None:
    for file in sampled_files(source):
        first_examples(data, replace(source, files=(file,)), train_on)


def _check_rendering(config: RunConfig, sources: list[Source], train_on: str) -> None:
    from primus.data.chat.encoding import Encoder  # with numpy and Jinja

    encoder = Encoder(config.data, required_template(config), train_on)
    for example in (example for source in sources for example in first_examples(config.data, source, train_on)):
        encoder.render(example)


def _is_cached(config: RunConfig, source: Source, train_on: str) -> bool:
    from primus.data.chat.cache import cache_folder  # with numpy and Jinja

    return cache_folder(config.data, source, required_template(config), train_on).is_dir()
