"""Compares a config with that of an earlier run."""

from collections.abc import Collection, Iterable

from primus.config import keys
from primus.config.convert import format_value, to_flat, updated
from primus.config.schema import Config
from primus.config.schema.effects import STATE
from primus.plugins import family_of


def differences(before: Config, now: Config, names: Iterable[str]) -> list[str]:
    """Returns a phrase such as `seed was 0, now 1` for each of the named keys that differs."""
    old, new = to_flat(before), to_flat(now)
    return [
        f"{key} was {format_value(old.get(key))}, now {format_value(new.get(key))}"
        for key in names
        if old.get(key) != new.get(key)
    ]


def model_differences(before: Config, now: Config) -> list[str]:
    """Returns the differences between two configs that would keep one model from loading the other's tensors."""
    if not family_of(now).has_same_size_keys(family_of(before)):
        return differences(before, now, ["model.family"])
    shape = [key for key in keys.tagged(STATE) if key.startswith("model.")]
    has_own_routers = now.model.n_moe_layers and now.model.family != "hugging_face"
    if has_own_routers and before.model.has_routing_bias != now.model.has_routing_bias:
        shape.append("model.moe.bias_rate")
    return differences(before, now, shape) or family_of(now).other_differences(before.model, now.model)


def with_pins_of(earlier: Config, config: Config, given: Collection[str]) -> Config:
    """Returns the config with the step and the commits that an earlier run took of the same weights and data."""
    before, now = to_flat(earlier), to_flat(config)
    shared = [pin for pin, source in keys.PINS.items() if pin not in given and before[source] == now[source]]
    return updated(config, {pin: before[pin] for pin in shared if before[pin]})
