"""Which environment variables a config may hold."""

import re
from collections.abc import Mapping

from primus.errors import Refusal

_SET_PER_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


def is_variable_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) is not None


def check_variables(variables: Mapping[str, str]) -> None:
    for name in variables:
        if not is_variable_name(name):
            raise Refusal(f"env.{name} is not a variable's name. Use letters, digits and underscores.")
        if name in _SET_PER_RANK:
            raise Refusal(f"env.{name} is set for each rank by Primus. Use nodes and gpus_per_node instead.")
