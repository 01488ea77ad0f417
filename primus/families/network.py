"""Returns the layers of any language model, whether keys or a `config.json` describe it."""

import functools
from dataclasses import replace
from operator import attrgetter

from primus.config.schema.model import Model
from primus.errors import Refusal
from primus.weights import architectures
from primus.weights.architectures import HUGGING_FACE, resized_settings, stored_settings
from primus.weights.hf_config import KEYS
from primus.weights.layers import Network
from primus.weights.layers.known import ARCHITECTURES
from primus.weights.layers.shapes import Shapes


@functools.lru_cache(maxsize=64)
def network_of(model: Model) -> Network:
    """Returns a language model's layers.

    Those of an unknown architecture are a guess. If its weights files were counted, the layers are made to add up.
    """
    if model.family != HUGGING_FACE:
        fields = {name: attrgetter(key.removeprefix("model."))(model) for name, key in KEYS.items()}
        kind = ARCHITECTURES.get(model.architecture, ARCHITECTURES["llama"])
        return Shapes(model, fields, kind._replace(feed_forward=ARCHITECTURES["deepseek_v3"].feed_forward)).network()
    settings = resized_settings(model)
    try:
        network = Shapes(
            model, architectures.language_fields(settings), architectures.architecture_of(settings)
        ).network()
    except (TypeError, KeyError, AttributeError, ZeroDivisionError) as error:
        raise Refusal(
            f"{model.name}'s config.json has a size that cannot be used ({error}). Mend it in a copy."
        ) from None
    if model.hf.parameters and not architectures.knows_layers(settings) and is_counted_exactly(model):
        return _adding_up_to(model.hf.parameters, network)
    return network


def is_counted_exactly(model: Model) -> bool:
    """Returns whether the architecture is known, or the parameters were counted in its files at these sizes."""
    settings = stored_settings(model)
    return architectures.knows_layers(settings) or bool(model.hf.parameters and resized_settings(model) == settings)


def _adding_up_to(parameters: int, guess: Network) -> Network:
    """Returns the network with the parameters that the guess has missed, or invented, spread over its layers."""
    multiplied = min(guess.multiplied, parameters)
    looked_up = min(guess.looked_up, parameters - multiplied)
    each, rest = divmod(parameters - multiplied - looked_up - guess.in_layers, len(guess.layers))
    layers = {layer: replace(layer, unexplained=each) for layer in guess.kinds}
    return Network(tuple(layers[layer] for layer in guess.layers), looked_up + rest, multiplied)
