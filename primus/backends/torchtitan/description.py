"""The former home of these names, until their caller has moved."""

from primus.backends.torchtitan.overrides import check_overrides, known_options

__all__ = ["check_overrides", "known_options"]
