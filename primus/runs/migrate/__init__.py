"""The one door for what earlier releases stored. It upgrades their files in memory, as they are read.

Whatever reads a stored file passes its content through here, so that no other code knows an earlier format.
Nothing here writes: a folder keeps its old files until its run is started again.

To rename or drop a config key, add one line to `RETIRED_KEYS` in `primus/config/retired.py`.
"""

from primus.runs.migrate.checkpoints import (
    may_lack_routing_biases,
    sampled_fingerprint,
    upgrade_base,
    upgrade_base_tensors,
    upgrade_health,
    upgrade_position,
)
from primus.runs.migrate.config_files import upgrade_held_files
from primus.runs.migrate.keys import upgrade_changes, upgrade_overrides
from primus.runs.migrate.records import (
    CONFIG_HEADER,
    FORMAT_VERSION,
    config_version,
    require_known_version,
    upgrade_config,
    upgrade_evaluations,
    upgrade_measured_settings,
    upgrade_result,
    upgrade_search,
)

__all__ = [
    "CONFIG_HEADER",
    "FORMAT_VERSION",
    "config_version",
    "may_lack_routing_biases",
    "require_known_version",
    "sampled_fingerprint",
    "upgrade_base",
    "upgrade_base_tensors",
    "upgrade_changes",
    "upgrade_config",
    "upgrade_evaluations",
    "upgrade_health",
    "upgrade_held_files",
    "upgrade_measured_settings",
    "upgrade_overrides",
    "upgrade_position",
    "upgrade_result",
    "upgrade_search",
]
