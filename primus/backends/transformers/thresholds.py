"""Finds the lengths in a config past which a model computes differently, and lowers them so a short sample passes."""

import re
from typing import Any

from primus.weights.architectures import Settings

_LENGTHS = re.compile(
    r"(?<!max_)window(?!_pattern)|chunk_size|floor|index_topk|budget|block_size|compress|local_(attention|tokens)"
    r"|original_max_position"
)
"""The names of fields that are known to be a number of tokens."""
_OTHERS = re.compile(
    r"(^|_)(ids?|idx|index|offset|dims?|size|width|channels?|heads?|layers?|experts?|rank|groups?|state|theta|base|seed"
    r"|embd|inner|model|d?ff|kernel|multiple|pattern|period|interval|factor|scalar|beta|softcapping|limit|top_?k)(_|$)"
)
"""The names of widths, counts and factors. Any other whole number may be a length."""
_FEW_BLOCKS = 2
_LOW_CAP = 1.0
"""A cap on attention's scores that those of a miniature reach."""
_SMALLEST_SCAN = 16
"""The chunk size below which the kernels of Mamba's scan do not compile."""


def lowered(fields: Settings, seq_len: int, to: int, *, only_known: bool) -> Settings:
    """Returns the fields that hold a threshold which samples of `seq_len` tokens can pass, with `to` in its place.

    With `only_known` it leaves the fields that are not known by name, since lowering one may break the model.
    """

    def lower(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            owner = f"{name}_" if _LENGTHS.search(name) else ""
            return {key: lower(f"{owner}{key}", each) for key, each in value.items()}
        if name == "attn_logit_softcapping" and value:
            return min(value, _LOW_CAP)
        is_known = bool(_LENGTHS.search(name))
        if isinstance(value, list) and is_known:
            return [lower(name, each) for each in value]
        if type(value) is not int or not (is_known or not (only_known or _OTHERS.search(name))):
            return value
        if is_known and name.endswith("_blocks"):  # the threshold is their number times their size
            return min(value, _FEW_BLOCKS)
        least = max(to, _SMALLEST_SCAN) if "chunk" in name and "attention" not in name else to
        return least if least < value < seq_len else value

    return {name: low for name, value in fields.items() if (low := lower(name, value)) != value}
