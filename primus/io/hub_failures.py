"""Explains a failed request to the Hugging Face Hub: what caused it, and how long the Hub asks callers to wait."""

import errno
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from primus.config.secrets import with_secrets_hidden
from primus.errors import Refusal

_REVISION_KEYS = {"data.tokenizer": "data.tokenizer_revision", "data.path": "data.revision"}
_DISK_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EIO}
# hf_xet, which downloads large files, is written in Rust and tells its causes only in words.
_XET_STATUS = re.compile(r"HTTP status (?:client|server) error \((\d{3})")
_XET_ERRNO = re.compile(r"\(os error (\d+)\)")


class Unreachable(Refusal):
    """The Hub gave no answer about what was asked for."""


class Busy(Refusal):
    """The Hub answered that it is overloaded or failing, for longer than Primus waits."""


class Unwritable(Refusal):
    """The Hub's files could not be stored on this machine."""


def explain(error: Exception, key: str, name: str, page: str) -> Refusal:
    """Returns the refusal for a failed request for `key=name`, which is shown at `page` on the Hub.

    The library's own message is never passed on, since some of them quote the token.
    """
    from huggingface_hub import constants, errors, get_token

    if isinstance(error, errors.HFValidationError):
        return Refusal(f"{key}={name} is neither a folder nor a Hugging Face name like owner/name.")
    if unwritable := write_failure(error, f"{key}={name}"):
        return unwritable
    endpoint = with_secrets_hidden(constants.ENDPOINT)
    if get_token():
        token = "Check that HF_TOKEN is valid, and belongs to an account that has access"
    else:
        token = "HF_TOKEN is not set: export it in the shell, from an account that has access"
    if isinstance(error, errors.GatedRepoError):
        return Refusal(f"{key}={name} is gated. Accept its terms at {endpoint}/{page}. {token}.")
    if isinstance(error, errors.RevisionNotFoundError):
        revision = _REVISION_KEYS.get(key, "checkpoint.revision")
        return Refusal(f"{key}={name} has no such branch, tag or commit. Check {revision}.")
    if (status := http_status(error)) in (401, 403, 404):
        return Refusal(
            f"{key}={name} is not a folder, and the Hugging Face Hub has no such name or keeps it "
            f"private. Check the spelling. If it is private or gated: {token}."
        )
    if constants.HF_HUB_OFFLINE:
        cause, way_out = "HF_HUB_OFFLINE is set", "Unset it"
    else:
        cause, way_out = str(status or type(error).__name__), "Check the network"
    return Unreachable(
        f"{key}={name} needs the Hugging Face Hub, and {endpoint} cannot be reached "
        f"({cause}). {way_out}, or download it elsewhere and give its folder."
    )


def write_failure(error: Exception, subject: str) -> Unwritable | None:
    """Returns the refusal for an error of this machine's disk, or None for any other error."""
    from huggingface_hub import constants

    found = _XET_ERRNO.search(str(error))
    number = getattr(error, "errno", None) or (int(found[1]) if found else None)
    path = getattr(error, "filename", None)
    # A firewall also denies permission, but to a socket, which has no path.
    is_denied = number in (errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST) and (path or found)
    if not number or not (number in _DISK_ERRORS or is_denied):
        return None
    variable = "HF_HUB_CACHE" if "HF_HUB_CACHE" in os.environ else "HF_HOME"
    mend = "Free some space there" if number in (errno.ENOSPC, errno.EDQUOT) else "Make that folder writable"
    return Unwritable(
        f"{subject} cannot be stored in Hugging Face's cache, at {path or constants.HF_HUB_CACHE}: "
        f"{os.strerror(number)}. {mend}, or export {variable} as another folder."
    )


def http_status(error: BaseException | None) -> int | None:
    """Returns the HTTP status of an error or of one of its causes.

    The causes count because the library wraps a mirror's plain 404 in an error about the network.
    """
    if error is None:
        return None
    return _direct_status(error) or http_status(error.__cause__)


def busy_answer(error: BaseException) -> tuple[int, float | None] | None:
    """Returns the status and any requested pause in seconds, if the error is an answer that is worth waiting out."""
    for each in _with_causes(error):
        if (status := _direct_status(each)) and (status in (408, 429) or 500 <= status < 600):
            return status, _seconds_asked(status, getattr(getattr(each, "response", None), "headers", {}))
    return None


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error and all its causes.

    It follows suppressed causes too, since `datasets` reports some failed requests as missing files.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _direct_status(error: BaseException) -> int | None:
    found = _XET_STATUS.search(str(error))
    return getattr(getattr(error, "response", None), "status_code", None) or (int(found[1]) if found else None)


def _seconds_asked(status: int, headers: Any) -> float | None:
    """Returns the pause that the headers ask for, or None.

    Retry-After holds seconds or a date. The Hub's RateLimit header reads `"api";r=0;t=55`, with the seconds as `t`.
    """
    if (after := headers.get("Retry-After", "").strip()).isdecimal():
        return float(after)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
    spent = re.search(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)", headers.get("RateLimit", ""))
    return float(spent[1]) if spent and status == 429 else None
