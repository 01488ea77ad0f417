"""Files of a model that is a folder here or a name on the Hugging Face Hub. `key` is the setting that names it."""

from pathlib import Path

from primus.data.hub_access import TIMEOUT_SECONDS, explaining_the_hub


def local_copy(key: str, source: str, patterns: list[str]) -> Path:
    if Path(source).is_absolute():
        return Path(source)
    from huggingface_hub import snapshot_download

    with explaining_the_hub(key, source, source):
        return Path(snapshot_download(source, allow_patterns=patterns))


def hub_file(key: str, source: str, name: str, offline: bool) -> Path | None:
    """None if only the network could give it, and `offline` forbids that."""
    if Path(source).is_absolute():
        return Path(source, name)
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    with explaining_the_hub(key, source, source):
        if isinstance(cached := try_to_load_from_cache(source, name), str):
            return Path(cached)
        if offline:
            return None
        # A download retries for half a minute where there is no network; this asks once.
        get_hf_file_metadata(hf_hub_url(source, name), timeout=TIMEOUT_SECONDS)
        return Path(hf_hub_download(source, name))
