"""Describes a loader's data in its position, so that a resume on other data is refused."""

from collections.abc import Sequence
from typing import Any, TypedDict

from primus.config.convert import format_value
from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.plugins import source_of

START_ANEW = "go on in a new run with the branch verb"
"""The way out with which a message about changed data ends."""
WITH_CONTENTS = "+"
"""The separator, in a fingerprint, between a quick description of the files and a hash of all that they hold."""


class Identity(TypedDict):
    """What decides a loader's samples and their order."""

    settings: dict[str, Any]
    """The values of the config keys that matter, by key."""
    fingerprint: str
    """A hash of the data itself."""


class Position(TypedDict):
    """What the position of every built-in loader has."""

    identity: Identity


def identify(config: RunConfig, fingerprint: str, settings: dict[str, Any]) -> Identity:
    """Returns a loader's identity: its `settings` and `fingerprint`, with the keys that matter to every loader."""
    shared = {"data.kind": source_of(config).name, "seed": config.seed}
    shared |= {"train.seq_len": config.train.seq_len} if config.unit == "tokens" else {}
    return {"settings": shared | settings, "fingerprint": fingerprint}


def require_same_data(saved: Identity, current: Identity, but: Sequence[str] = ()) -> None:
    """Refuses to go on if a checkpoint's identity differs from the loader's. The keys in `but` may differ."""
    for key, now in current["settings"].items():
        then = saved["settings"].get(key, now)
        if then != now and key not in but:
            raise Refusal(
                f"The checkpoint was saved with {key}={format_value(then)} and this run has {format_value(now)}, "
                f"so it would not go on with the same samples. Use {key}={format_value(then)}, or {START_ANEW}."
            )
    if not is_same_fingerprint(saved["fingerprint"], current["fingerprint"]):
        raise changed_data() if "train.seq_len" in current["settings"] else changed_clips()


def is_same_fingerprint(saved: str, current: str) -> bool:
    """Returns whether a checkpoint's fingerprint matches the data's.

    A checkpoint of an earlier release lacks the hash of the whole content, so only the rest is compared.
    """
    return saved in (current, current.partition(WITH_CONTENTS)[0])


def changed_data() -> Refusal:
    return Refusal(
        "The tokens are not those that the checkpoint was trained on: the files, data.field, the chat template or "
        f"data.tokenizer has changed. Put it back as it was, or {START_ANEW}."
    )


def changed_clips() -> Refusal:
    return Refusal(
        "The clips are not those that the checkpoint was trained on: some were added, removed, changed or "
        f"captioned anew, or model.video.encoders has changed. Put them back as they were, or {START_ANEW}."
    )
