"""The environment that a run's ranks get."""

from collections.abc import Mapping

from primus.config.schema import RunConfig


def rank_variables(config: RunConfig, shell: Mapping[str, str]) -> dict[str, str]:
    """The variables that Primus has a say in. `env` beats the shell, which beats the hardware."""
    defaults = dict(config.hw.env)
    if config.nodes == 1:
        # Gloo would use whatever the host's name resolves to, which need not be reachable.
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    return {name: shell.get(name, value) for name, value in defaults.items()} | config.env
