"""Chooses the small copies of a model that the self-check may run."""

import json
from collections.abc import Iterator

from primus.backends.transformers.model import library_config
from primus.backends.transformers.thresholds import lowered
from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.config.schema.model import Model
from primus.families import parameters
from primus.families.hugging_face import narrowed, shortened
from primus.plugins import family_of
from primus.weights.architectures import HUGGING_FACE, language_fields, resized_settings, text_section

_VOCAB_SIZE, _MAX_PARAMETERS = 512, 10**9


def miniatures(config: RunConfig, threshold: int) -> Iterator[Model]:
    """Yields miniatures to try in turn, with their windows and other thresholds lowered to `threshold` tokens."""
    vocab_size = min(_VOCAB_SIZE, config.model.vocab_size)
    if config.model.family != HUGGING_FACE:
        yield updated(family_of(config).miniature(config, config.parallelism)["model"], {"vocab_size": vocab_size})
        return
    defaults = library_config(config).get_text_config().to_dict()  # a config.json may leave a threshold out
    tried = []
    for model in _shapes(config.model, vocab_size):
        for only_known in (False, True):
            fields = text_section(settings := resized_settings(model))
            fields |= lowered(defaults | fields, config.train.seq_len, threshold, only_known=only_known)
            if settings not in tried:
                tried.append(settings)
                yield updated(model, {"hf.config": json.dumps(settings)})


def _shapes(whole: Model, vocab_size: int) -> Iterator[Model]:
    """Yields small shapes of the model, each changed less than the one before.

    The later ones are for an architecture whose sizes depend on each other in ways that Primus does not know.
    """
    short = shortened(whole, vocab_size)
    yield _with_few_experts(narrow := narrowed(short))
    yield narrow
    deep = _with_few_experts(narrowed(updated(whole, {"vocab_size": vocab_size, "hf.parameters": None})))
    yield from (each for each in (deep, short, whole) if parameters(each) <= _MAX_PARAMETERS)


def _with_few_experts(model: Model) -> Model:
    """Returns the model with so few experts that a token is sent to half of them, or of those in its chosen groups.

    The library's eager code takes time in the square of their number, since each makes a gradient for them all.
    """
    fields = language_fields(resized_settings(model))
    groups, chosen_groups = (fields.get(name) or 1 for name in ("n_group", "topk_group"))
    in_a_group = max(2, -(-2 * model.moe.top_k // min(groups, chosen_groups)))
    return updated(model, {"moe.n_experts": min(model.moe.n_experts, groups * in_a_group)})
