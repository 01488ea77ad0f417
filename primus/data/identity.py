"""What a saved position is a position in, so that a run never resumes on other data unnoticed."""

from typing import Any

from primus.config.convert import spell
from primus.config.schema import RunConfig
from primus.errors import Refusal

START_ANEW = "start a new run from this one's weights with checkpoint.init_from"


def identify(config: RunConfig, fingerprint: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The keys that decide the order of the samples, and a `fingerprint` of the tokens themselves."""
    shared = {"data.kind": config.data.kind, "seed": config.seed}
    shared |= {} if config.model.is_video else {"train.seq_len": config.train.seq_len}
    return {"settings": shared | settings, "fingerprint": fingerprint}


def require_same_data(saved: dict[str, Any], current: dict[str, Any]) -> None:
    for key, now in current["settings"].items():
        then = saved["settings"].get(key, now)
        if then != now:
            raise Refusal(
                f"The checkpoint was saved with {key}={spell(then)} and this run has {spell(now)}, "
                f"so it would not go on with the same samples. Use {key}={spell(then)}, or {START_ANEW}."
            )
    if saved["fingerprint"] != current["fingerprint"]:
        raise changed_data() if "train.seq_len" in current["settings"] else changed_clips()


def changed_data() -> Refusal:
    return Refusal(
        "The tokens are not those that the checkpoint was trained on: the text, data.field or "
        f"data.tokenizer has changed. Put it back as it was, or {START_ANEW}."
    )


def changed_clips() -> Refusal:
    return Refusal(
        "The clips are not those that the checkpoint was trained on: some were added, removed, changed or "
        f"captioned anew. Put them back as they were, or {START_ANEW}."
    )
