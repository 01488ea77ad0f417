"""Tracks each setting of a config as it is translated, so that none is dropped silently."""

from collections.abc import Mapping
from typing import Any

from primus.config.compose import MISSING
from primus.config.convert import format_value, from_flat
from primus.config.groups import Catalog
from primus.config.secrets import refuse_secrets
from primus.errors import Refusal

NO_COUNTERPART = "Primus has nothing for it"
OWN_RECORDS = "Primus keeps its own logs, metrics and folders"


class Translation:
    def __init__(self, stated: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.stated, self._defaults = dict(stated), defaults
        self.choices: dict[str, str] = {}
        self.values: dict[str, Any] = {}
        self.model_keys: dict[str, Any] = {}
        self.left: dict[str, str] = {}
        """The reason that each of the source's settings is left out."""
        self._taken: set[str] = set()
        self._carried_from: dict[str, str] = {}

    def take(self, name: str) -> Any:
        """Marks a setting as carried over, and returns its value, or else the source trainer's default."""
        self._taken.add(name)
        return self.stated.get(name, self._defaults.get(name))

    def carry(self, name: str, key: str, value: Any = None) -> None:
        """Sets Primus's `key` to the setting's value, or to `value` if one is given. Null keeps Primus's default."""
        taken = self.take(name)
        if (value := taken if value is None else value) is None:
            return
        try:
            refuse_secrets({key: value})
            from_flat({key: value})
        except Refusal as refusal:
            self.leave(name, str(refusal).partition("\n")[0].rstrip("."))
        else:
            self.values[key], self._carried_from[key] = value, name

    def take_back(self, key: str, reason: str) -> None:
        """Unsets Primus's `key`, and records the reason if the file states the setting that it came from."""
        name = self._carried_from.get(key, key.removeprefix("backend.overrides."))
        if self.values.pop(key, None) is not None and name in self.stated:
            self.leave(name, reason)

    def leave(self, name: str, reason: str) -> None:
        """Records that a setting is not carried over, and why."""
        self.left[name] = reason

    def drop(self, *prefixes: str, reason: str | None = None) -> None:
        """Closes the remaining settings with these prefixes.

        Without a reason they are not reported, as having no effect.
        """
        for name in (name for name in self.open_names() if name.startswith(prefixes)):
            self._taken.add(name)
            self.left |= {name: reason} if reason and not self.is_default(name) else {}

    def choose_model(self, name: str, option: str, called: object) -> dict[str, Any]:
        """Chooses the `model` option if Primus ships it, and returns the keys that it sets."""
        catalog = Catalog()
        if option in catalog.options("model"):
            self.choices["model"], self.model_keys = option, catalog.compose({"model": option})
        else:
            self.choices["model"] = MISSING
            self.leave(
                name,
                f"Primus ships no {format_value(called)}. Give model=, which takes any language model's "
                "Hugging Face name",
            )
        return self.model_keys

    def is_default(self, name: str) -> bool:
        return self.stated[name] == self._defaults.get(name)

    def open_names(self) -> list[str]:
        """Returns the settings that have been neither carried over nor left out yet."""
        return [name for name in self.stated if name not in self._taken and name not in self.left]

    def finish(self) -> None:
        self.drop("", reason=NO_COUNTERPART)

    def left_by_reason(self) -> dict[str, list[str]]:
        reasons = dict.fromkeys(self.left.values())
        return {reason: [name for name in self.left if self.left[name] == reason] for reason in reasons}

    def choose_data(self, name: str, option: str) -> None:
        self.choices["data"] = option
        if option != "mock" and self.values.pop("train.even_routing", False):
            self.leave(name, "routing is forced only on data=mock, since the model would learn nothing")
