"""Finds the shapes of a model's attention by running it, since each architecture states them differently."""

from collections import Counter
from typing import Any

import torch
import transformers
from torch import Tensor

from primus.backends.transformers.masks import ATTENTION, masks_within_documents
from primus.backends.transformers.probe import model_to_probe, probe
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.kernels.attention_band import Band
from primus.kernels.attention_benchmark import AttentionShape, Shapes
from primus.kernels.checks import CannotSetUp
from primus.kernels.comparison import first_line
from primus.kernels.head_shares import head_shares


@torch.no_grad()
def attention_shapes(config: RunConfig, device: torch.device) -> Shapes:
    """Counts the layers of each shape of attention. It finds none in a model that cannot take Primus's attention."""
    shapes, tokens = Counter[AttentionShape](), config.train.seq_len

    def note(_: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
        (batch, heads, length, key_size), value_size = query.shape, value.shape[-1]
        own = head_shares(heads, key.shape[1], config.parallelism.cp)
        band = attention_mask.within(tokens) if isinstance(attention_mask, Band) else Band()
        kind = band.window, band.chunk, options.get("s_aux") is not None, options.get("softcap") or 0.0
        shapes[AttentionShape(own.heads, own.kv_heads, key_size, value_size, tokens, tokens, *kind)] += 1
        return query.new_zeros(batch, length, heads, value_size), None

    try:
        model = model_to_probe(config)
        if model.config.get_text_config()._attn_implementation == ATTENTION:
            transformers.AttentionInterface.register(ATTENTION, note)  # `empty_model` registers the real one again
            with masks_within_documents(model, None):
                probe(model, config, device)
    except RunFailure:
        raise
    except Exception as error:  # the model may not take Primus's attention, which is for the self-check to find
        raise CannotSetUp(first_line(error)) from None
    return shapes
