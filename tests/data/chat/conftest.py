import functools

import pytest

from tests.support.chats import published_templates, write_tokenizer_for


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Gives the folder of a tokenizer with one of TRL's templates."""

    @functools.cache
    def folder(name):
        return write_tokenizer_for(tmp_path_factory.mktemp(name), published_templates()[name])

    return folder
