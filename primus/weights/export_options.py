"""How an export is to be written."""

from dataclasses import dataclass

from primus.weights import ExportDtype


@dataclass(frozen=True)
class ExportOptions:
    dtype: ExportDtype | None = "float32"
    """None is each tensor's type in the base, unless the run computed more exactly than that."""
    merge: bool = False
    """Whether a LoRA is added into the weights, which makes a whole model of it."""
    original_keys: bool = False
    """Whether weights take the names of the model's first release, in place of Hugging Face's."""
    keep_routing_bias: bool = False
    """Set by a conversion between backends, which needs every router's bias and none of the base's untrained parts."""
