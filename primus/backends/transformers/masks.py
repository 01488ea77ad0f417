"""The masks that a model of transformers makes: a `Band` where that is provably the same, and otherwise a tensor.

The library describes each mask by a function that it composes from a few pieces. Only a function that consists of
known pieces becomes a band, so a mask that is new to Primus is slow and right.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import transformers.masking_utils as library
from torch import Tensor

from primus.kernels.attention_band import Band
from primus.training.patching import replaced

ATTENTION = "primus"
"""The name under which the library knows Primus's attention."""
MASKED_ATTENTION = "primus_masked"
"""The name of Primus's attention with every mask written out, which models that compute with their mask need."""

MaskFunction = Callable[..., Any]
_without_groups: set[str] = set()
"""The types of model that were seen to put no text token into a group of tokens that see each other."""


def register_masks() -> None:
    library.AttentionMaskInterface.register(ATTENTION, library.sdpa_mask)
    library.AttentionMaskInterface.register(MASKED_ATTENTION, library.eager_mask)


@contextlib.contextmanager
def masks_within_documents(model: Any, positions: Tensor | None) -> Iterator[None]:
    """Encloses a forward pass on text, whose masks become bands, and are confined to any documents in `positions`."""
    name, makers = model.config.get_text_config()._attn_implementation, library.ALL_MASK_ATTENTION_FUNCTIONS
    with contextlib.ExitStack() as undo:
        # The library's own search for documents waits for the device, and not every model lets it run.
        undo.enter_context(replaced(library, find_packed_sequence_indices=lambda _: None))
        if name == ATTENTION or (positions is not None and name in makers):
            maker = _band_or_tensor if name == ATTENTION else partial(_confined, makers[name])
            undo.callback(library.AttentionMaskInterface.register, name, makers[name])
            library.AttentionMaskInterface.register(name, partial(maker, positions))
        yield


def kind_of_mask(mask: object) -> object:
    """Returns a value that is equal for masks under which a compiled block has the same graph."""
    return (mask.window, mask.chunk) if isinstance(mask, Band) else type(mask)


def _band_or_tensor(positions: Tensor | None, **options: Any) -> Band | Tensor | None:
    """Returns the mask for Primus's attention. As for the library's SDPA, None is plainly causal."""
    if (band := _band(positions, **options)) is not None:
        return None if positions is None and not (band.window or band.chunk) else band
    return library.sdpa_mask(**options) if positions is None else _confined(library.sdpa_mask, positions, **options)


def _band(
    positions: Tensor | None, *, mask_function: MaskFunction = library.causal_mask_function, **options: Any
) -> Band | None:
    """Returns the band that equals the mask which the library asks for, or None if there may be none."""
    has_cache = options["q_length"] != options["kv_length"] or any(
        isinstance(offset := options.get(name, 0), Tensor) or offset for name in ("q_offset", "kv_offset")
    )
    if has_cache or options.get("attention_mask") is not None:
        return None
    match _held_by(mask_function, library.or_masks()).get("mask_functions"):
        case (causal, groups) if _has_no_groups(groups, options["config"]):
            mask_function = causal
        case _ if not options.get("allow_is_causal_skip"):  # the model is going to compute with its mask
            return None
    if mask_function is library.causal_mask_function:
        return Band(positions)
    match _held_by(mask_function, library.and_masks()).get("mask_functions"):
        case (limit, library.causal_mask_function):
            window = _held_by(limit, library.sliding_window_overlay(1)).get("sliding_window", 0)
            chunk = _held_by(limit, library.chunked_overlay(1, Tensor())).get("chunk_size", 0)
            return Band(positions, window, chunk) if max(window, chunk) > 0 else None
    return None


def _held_by(function: MaskFunction, example: MaskFunction) -> dict[str, Any]:
    """Returns the values that a function was made from, if the same piece of the library made it and the example."""
    is_alike = getattr(function, "__code__", None) is example.__code__
    return dict(inspect.getclosurevars(function).nonlocals) if is_alike else {}


def _has_no_groups(function: MaskFunction, config: Any) -> bool:
    """Returns whether the function lets the tokens of each image see each other, and there are no images.

    Gemma 4 adds it to text too in transformers 5.10. Reading it waits for a GPU, and Primus gives a model only text, so
    there it is read once.
    """
    groups = _held_by(function, library.blockwise_overlay(Tensor())).get("block_sequence_ids")
    if groups is None or not ((groups.is_cuda and config.model_type in _without_groups) or (groups < 0).all()):
        return False
    _without_groups.add(config.model_type)
    return True


def _confined(
    stock: MaskFunction,
    positions: Tensor,
    *,
    mask_function: MaskFunction = library.causal_mask_function,
    **options: Any,
) -> Any:
    """Returns the library's mask confined to each document, and counted from the document's first token."""
    numbers = (positions == 0).cumsum(1)

    def sees(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_own = numbers[sample, query] == numbers[sample, key]
        return is_own & mask_function(sample, head, positions[sample, query], positions[sample, key])

    skips = {name: False for name in options if name.endswith("_skip")}
    return stock(mask_function=sees, **options | skips)
