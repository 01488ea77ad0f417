"""The former name of `attention_benchmark`, until its callers have moved."""

from primus.kernels.attention_benchmark import AttentionShape, Shapes, stated_shape

__all__ = ["AttentionShape", "Shapes", "stated_shape"]
