"""Which environment variables a config may hold. It is saved and printed, so no secret may be in it."""

import re
from collections.abc import Mapping

from primus.errors import Refusal

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|CREDENTIALS?|(API|ACCESS|PRIVATE)_?KEY)(_|$)|_KEY$", re.IGNORECASE
)
_NAMES_A_FILE = re.compile(r"_(PATH|FILE|DIR)$", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"\bhf_[A-Za-z0-9]{30,}|://[^/\s:@]+:[^/\s@]+@")
_SET_PER_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


def is_secret(name: str, value: str) -> bool:
    named_so = _SECRET_NAME.search(name) and not _NAMES_A_FILE.search(name)
    return bool(named_so or _SECRET_VALUE.search(value))


def holds_secret(text: str) -> bool:
    """Of a shell line or an option. A value that the shell fetches, as in HF_TOKEN=$(cat file), is not in the text."""
    assigned = re.findall(r"""(\w+)=(?=["']?([^$`"'\s,]+))""", text)
    return is_secret("", text) or any(is_secret(name, value) for name, value in assigned)


def is_variable_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) is not None


def check_variables(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        if not is_variable_name(name):
            raise Refusal(f"env.{name} is not a variable's name. Use letters, digits and underscores.")
        if is_secret(name, value):
            raise Refusal(
                f"env.{name} looks like a secret, and the config is saved in the run's folder. "
                f"Export {name} in your shell instead: the ranks inherit it."
            )
        if name in _SET_PER_RANK:
            raise Refusal(f"env.{name} is set for each rank by Primus. Use nodes and gpus_per_node instead.")
