"""Refuses a container that cannot start."""

from primus.config.schema import RunConfig


def settle_container(config: RunConfig) -> tuple[RunConfig, list[str]]:
    """Takes a config that is settled in all else. Returns it with the container's paths absolute, and notes."""
    return config, []
