"""Asks the Hugging Face Hub for something once, and explains a refusal. `key` is the setting that names it."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from primus.errors import Refusal

TIMEOUT_SECONDS = 10


class Unreachable(Refusal):
    """The Hub gave no answer about what was asked for."""


@contextmanager
def explaining_the_hub(key: str, name: str, page: str) -> Iterator[None]:
    """Turns the failure of a request for `key=name`, shown at `page` on the Hub, into a refusal.

    The library's own message is never passed on: some of them quote the token.
    """
    from huggingface_hub import constants, errors, get_token

    try:
        yield
    except errors.HFValidationError:
        raise Refusal(f"{key}={name} is neither a folder nor a Hugging Face name like owner/name.") from None
    except Refusal:
        raise
    except Exception as error:  # Network errors have no common base across the library's releases.
        status = http_status(error)
        if get_token():
            token = "Check that HF_TOKEN is valid, and belongs to an account that has access"
        else:
            token = "HF_TOKEN is not set: export it in the shell, from an account that has access"
        if isinstance(error, errors.GatedRepoError):
            message = f"{key}={name} is gated. Accept its terms at {constants.ENDPOINT}/{page}. {token}."
        elif isinstance(error, errors.RevisionNotFoundError):
            message = f"{key}={name} has no such branch, tag or commit. Check checkpoint.revision."
        elif status in (401, 403, 404):
            message = (
                f"{key}={name} is not a folder, and the Hugging Face Hub has no such name or keeps it "
                f"private. Check the spelling. If it is private or gated: {token}."
            )
        else:
            offline = isinstance(error, errors.OfflineModeIsEnabled)
            cause = "HF_HUB_OFFLINE is set" if offline else status or type(error).__name__
            raise Unreachable(
                f"{key}={name} needs the Hugging Face Hub, and {constants.ENDPOINT} cannot be reached "
                f"({cause}). Check the network, or download it elsewhere and give {key}=FOLDER."
            ) from None
        raise Refusal(message) from None


def http_status(error: BaseException | None) -> int | None:
    """Looks at the causes too: the library wraps a mirror's plain 404 in an error about the network."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or http_status(error.__cause__)


def local_copy(key: str, source: str, patterns: list[str], revision: str | None = None) -> Path:
    if Path(source).is_absolute():
        return Path(source)
    from huggingface_hub import snapshot_download

    with explaining_the_hub(key, source, source):
        return Path(snapshot_download(source, allow_patterns=patterns, revision=revision))


def hub_file(key: str, source: str, name: str, offline: bool, revision: str | None = None) -> Path | None:
    """None if only the network could give it, and `offline` forbids that."""
    if Path(source).is_absolute():
        return Path(source, name)
    from huggingface_hub import try_to_load_from_cache

    with explaining_the_hub(key, source, source):
        if isinstance(cached := try_to_load_from_cache(source, name, revision=revision), str):
            return Path(cached)
        return None if offline else _download(source, name, revision)


def _download(source: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    # A download retries for half a minute where there is no network; this asks once.
    get_hf_file_metadata(hf_hub_url(source, name, revision=revision), timeout=TIMEOUT_SECONDS)
    return Path(hf_hub_download(source, name, revision=revision))


@functools.cache
def refresh(key: str, source: str, name: str, revision: str | None) -> None:
    """Brings the cache up to date with a branch or tag, if the Hub can be reached."""
    if re.fullmatch(r"[0-9a-f]{40}", revision or ""):
        return
    with suppress(Unreachable), explaining_the_hub(key, source, source):
        _download(source, name, revision)


def hub_has(key: str, source: str, names: Sequence[str], revision: str | None) -> bool:
    """Whether it has any of those files, here or there. None is downloaded."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    with explaining_the_hub(key, source, source):
        if any(isinstance(try_to_load_from_cache(source, name, revision=revision), str) for name in names):
            return True
        for name in names:
            try:
                get_hf_file_metadata(hf_hub_url(source, name, revision=revision), timeout=TIMEOUT_SECONDS)
                return True
            except Exception as error:
                if http_status(error) != 404:
                    raise
    return False
