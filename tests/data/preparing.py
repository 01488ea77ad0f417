"""Fills a config's token cache, as a launch does."""

from primus.plugins import source_of


def prepare_data(config, on_progress):
    return source_of(config).prepare(config, on_progress)
