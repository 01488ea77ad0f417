"""How an export is to be written."""

from dataclasses import dataclass

from primus.weights import ExportDtype


@dataclass(frozen=True)
class ExportOptions:
    dtype: ExportDtype | None = "float32"
    """The type of the tensors. With None, each keeps its type in the base, unless the run computed more exactly."""
    merge: bool = False
    """Whether a LoRA is added into the weights, which makes a whole model of it."""
    original_keys: bool = False
    """Whether weights take the names of the model's first release, in place of Hugging Face's."""
    keep_routing_bias: bool = False
    """Whether to write every router's bias, and none of the base's untrained parts, to convert between backends."""
