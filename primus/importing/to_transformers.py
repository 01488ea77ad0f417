"""Moves a translation to `backend=transformers`, for a model that Primus builds on no other backend."""

from primus.importing.translation import Translation

_OVERRIDES = "backend.overrides."
_BY_LAYER = f"{_OVERRIDES}recompute_num_layers"


def move_to_transformers(source: Translation) -> None:
    """Takes back what only the file's own backend has, and records why."""
    own, values = source.choices["backend"], source.values
    source.choices |= {"backend": "transformers", "parallelism": "fsdp"}
    if _BY_LAYER in values:
        values["train.activation_checkpoint"] = "auto"
        source.take_back(_BY_LAYER, "train.activation_checkpoint=auto recomputes as few layers as fit")
    for key in ("parallelism.tp", "parallelism.pp"):
        source.take_back(key, "this model runs on backend=transformers, where FSDP shards the layers instead")
    for key in [key for key in values if key.startswith(_OVERRIDES)]:
        source.take_back(key, f"this model runs on backend=transformers, which has no options of backend={own}")
    if source.choices["precision"] == "mxfp8":
        source.choices["precision"] = "fp8"
        source.leave("precision", "backend=transformers has no MXFP8, so precision=fp8 stands in")
