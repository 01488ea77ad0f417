"""Asks the Hugging Face Hub for what the cache lacks, and waits while the Hub is busy.

Throughout, `key` is the config key that named the model or dataset, which the messages quote.
"""

import functools
import logging
import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from primus.errors import Refusal
from primus.io.hub_failures import Busy, Unreachable, Unwritable, busy_answer, explain, http_status

T = TypeVar("T")
TIMEOUT_SECONDS = 10
PATIENCE_SECONDS = 900
"""How long a busy Hub is waited for: three of the five-minute windows in which it counts requests."""
_LONGEST_PAUSE_SECONDS = 60


class Patience:
    """The time that is left for waiting out a busy Hub, counted from its first busy answer."""

    def __init__(self, subject: str, seconds: float = PATIENCE_SECONDS) -> None:
        self._subject, self._seconds = subject, seconds
        self._since: float | None = None

    def waits_out(self, error: Exception) -> bool:
        """Sleeps and returns True if the request should be made again. Raises `Busy` if that would take too long."""
        if not (answer := busy_answer(error)):
            return False
        status, asked = answer
        self._since = time.monotonic() if self._since is None else self._since
        waited = time.monotonic() - self._since
        pause = max(1.0, min(waited, _LONGEST_PAUSE_SECONDS) if asked is None else asked)
        problem = "is limiting requests" if status == 429 else "is failing"
        said = f"{self._subject} needs the Hugging Face Hub, which {problem} (HTTP {status})"
        if waited + pause > self._seconds:
            when = "later" if asked is None else f"in {asked:,.0f} s"
            token = " The limit is higher with HF_TOKEN set." if status == 429 and not _has_token() else ""
            raise Busy(f"{said} for longer than the {self._seconds:.0f} s that Primus waits. Try again {when}.{token}")
        logging.getLogger(__name__).warning("%s. Asking again in %.0f s.", said, pause)
        time.sleep(pause * random.SystemRandom().uniform(1, 1.1))  # so that the nodes do not all return at once
        return True


def _has_token() -> bool:
    from huggingface_hub import get_token

    return bool(get_token())


@contextmanager
def explaining_the_hub(key: str, name: str, page: str | None = None) -> Iterator[None]:
    """Turns a failure of the library into a refusal. `page` is where the Hub shows `name`, if not under that name."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:  # Network errors have no common base across the library's releases.
        raise explain(error, key, name, page or name) from None


def ask_the_hub(key: str, name: str, request: Callable[[], T], *, page: str | None = None, waits: bool = True) -> T:
    """Makes the request until the Hub is no longer busy, and turns any other failure into a refusal."""
    with explaining_the_hub(key, name, page):
        return waiting_out(Patience(f"{key}={name}", PATIENCE_SECONDS if waits else 0), request)


def waiting_out(patience: Patience, request: Callable[[], T]) -> T:
    """Makes the request until the Hub is no longer busy. Any other failure is raised as it is."""
    while True:
        try:
            return request()
        except Exception as error:
            if isinstance(error, Refusal) or not patience.waits_out(error):
                raise


def cache_folder(source: str) -> Path:
    """Returns where Hugging Face's cache keeps that model, whether or not it has it."""
    from huggingface_hub import constants
    from huggingface_hub.utils import validate_repo_id

    validate_repo_id(source)
    return Path(constants.HF_HUB_CACHE, f"models--{source.replace('/', '--')}")


@contextmanager
def using_cache(folder: Path) -> Iterator[None]:
    """Makes the library use `folder` as its cache, whatever this process's variables say."""
    from huggingface_hub import constants

    previous, constants.HF_HUB_CACHE = constants.HF_HUB_CACHE, str(folder)
    try:
        yield
    finally:
        constants.HF_HUB_CACHE = previous


@contextmanager
def sole_downloader(key: str, source: str) -> Iterator[None]:
    """Makes the other processes that share this cache wait.

    Each should look in the cache again when its turn comes. Then only one rank of a job asks the Hub if the nodes share
    a cache, and one rank of each node if they do not.
    """
    from huggingface_hub import constants
    from huggingface_hub.utils import WeakFileLock

    with ExitStack() as held:
        with explaining_the_hub(key, source):
            if not constants.HF_HUB_OFFLINE:  # nothing will be written then, and the cache may be read-only
                folder = cache_folder(source)
                (locks := folder.parent / ".locks" / folder.name).mkdir(parents=True, exist_ok=True)
                held.enter_context(WeakFileLock(locks / "primus.lock"))
        yield


def probe(source: str, name: str, revision: str | None) -> None:
    """Asks the Hub once about a file, and raises if that fails.

    Without a network, a download would retry or hang for minutes.
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    get_hf_file_metadata(hf_hub_url(source, name, revision=revision), timeout=TIMEOUT_SECONDS)


def hub_file(key: str, source: str, name: str, offline: bool, revision: str | None = None) -> Path | None:
    """Returns the path of a file in a local folder, in the cache, or freshly downloaded from the Hub.

    It returns None if only the network could give the file, and `offline` forbids that.
    """
    if Path(source).is_absolute():
        return Path(source, name)
    from huggingface_hub import try_to_load_from_cache

    with explaining_the_hub(key, source):
        if isinstance(cached := try_to_load_from_cache(source, name, revision=revision), str):
            return Path(cached)
    return None if offline else ask_the_hub(key, source, lambda: _download(source, name, revision))


def _download(source: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    probe(source, name, revision)
    return Path(hf_hub_download(source, name, revision=revision))


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))


@functools.cache
def refresh(key: str, source: str, name: str, revision: str | None) -> None:
    """Brings a cached file up to date with its branch or tag, if that can be done now."""
    if not is_commit(revision):
        with suppress(Unreachable, Busy, Unwritable):
            ask_the_hub(key, source, lambda: _download(source, name, revision), waits=False)


def hub_has(key: str, source: str, names: Sequence[str], revision: str | None) -> bool:
    """Returns whether any of the named files is in the cache or on the Hub, without downloading it."""
    if any(hub_file(key, source, name, offline=True, revision=revision) for name in names):
        return True
    return any(ask_the_hub(key, source, functools.partial(_exists, source, name, revision)) for name in names)


def _exists(source: str, name: str, revision: str | None) -> bool:
    try:
        probe(source, name, revision)
    except Exception as error:
        if http_status(error) != 404:
            raise
        return False
    return True
