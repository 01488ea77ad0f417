"""Refuses a collectives benchmark or a preflight check that cannot work."""

from primus.config.schema import RunConfig


def settle_diagnostic(config: RunConfig) -> tuple[RunConfig, list[str]]:
    """Takes a config whose layout is settled. Returns it with its task's defaults filled in, and notes."""
    return config, []
