"""Reads the scan of a model's recurrent layers from its config, and says which kernels can run it. Imports no torch."""

from typing import Literal, NamedTuple

from primus.config.schema import RunConfig
from primus.weights.architectures import HUGGING_FACE, Settings, language_fields, resized_settings

PLAIN = "plain"
_FLA_MAX_KEY_SIZE = 256


class Scan(NamedTuple):
    """A recurrent layer's scan. Each head has a state of `[key_size, value_size]`."""

    rule: Literal["delta", "delta_by_channel", "mamba2"]
    """The gated delta rule, with one decay for each head or, as in Kimi Linear, each key channel; or Mamba 2's scan."""
    heads: int
    groups: int
    """The number of heads of queries and keys, which Mamba calls C and B."""
    key_size: int
    value_size: int

    @property
    def library(self) -> str:
        return "mamba" if self.rule == "mamba2" else "fla"


def scan_of(config: RunConfig) -> Scan | None:
    """Returns the model's scan, or None if its config describes none."""
    if config.model.family != HUGGING_FACE:
        return None
    fields = language_fields(resized_settings(config.model))
    return _delta_rule(fields) or _mamba_2(fields, config.model.dim)


def recurrent_names(config: RunConfig) -> list[str]:
    return [PLAIN, scan.library] if (scan := scan_of(config)) else [PLAIN]


def recurrent_obstacles(config: RunConfig, name: str) -> dict[str, bool]:
    if (scan := scan_of(config)) is None:
        return {"is for models with gated delta rule or Mamba 2 layers": True}
    return {
        f"does not compute this model's recurrent layers, which {scan.library} does": name not in (PLAIN, scan.library),
        f"takes keys of at most {_FLA_MAX_KEY_SIZE} channels": name == "fla" and scan.key_size > _FLA_MAX_KEY_SIZE,
    }


def _delta_rule(fields: Settings) -> Scan | None:
    names = ("linear_num_value_heads", "linear_num_key_heads", "linear_key_head_dim", "linear_value_head_dim")
    if all(fields.get(name) for name in names):
        return Scan("delta", *(fields[name] for name in names))
    nested = fields.get("linear_attn_config") or {}
    heads, size = (nested.get(name) or fields.get(f"linear_{name}") for name in ("num_heads", "head_dim"))
    return Scan("delta_by_channel", heads, heads, size, size) if heads and size else None


def _mamba_2(fields: Settings, dim: int) -> Scan | None:
    def first(*names: str) -> int:
        return next((fields[name] for name in names if isinstance(fields.get(name), int)), 0)

    if fields.get("model_type") == "mamba2":
        heads, size = first("num_heads"), first("head_dim")
    else:
        heads = first("mamba_n_heads", "mamba_num_heads", "n_mamba_heads")
        size = first("mamba_d_head", "mamba_head_dim", "mamba_headdim")
    state = first("mamba_d_state", "ssm_state_size", "state_size")
    if not (heads and state) or fields.get("model_type") == "zamba":  # Zamba has heads, and Mamba 1's scan
        return None
    width = first("mamba_d_ssm") or dim * (first("mamba_expand", "expand") or 2)
    return Scan(
        "mamba2", heads, first("mamba_n_groups", "mamba_ngroups", "n_groups") or 1, state, size or width // heads
    )
