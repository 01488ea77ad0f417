"""Lists the keys that the schema once had. To rename or drop a key, or a whole section, add one line here.

`primus.runs.migrate` applies the list to everything that is stored.
"""

RETIRED_KEYS: dict[str, str | None] = {
    "precision.autocast": None,
}
"""The new name of each retired key, or None if the key was dropped.

The lines apply in order, so a key can be renamed twice. They apply to files of any version, so a retired name must
never be given to another key.
"""


def current_key(key: str) -> str | None:
    """Returns the name that a key has now, or None if it was dropped."""
    for old, new in RETIRED_KEYS.items():
        if key == old or key.startswith(f"{old}."):
            if new is None:
                return None
            key = new + key.removeprefix(old)
    return key
