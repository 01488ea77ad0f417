"""Finds the files of a Hugging Face tokenizer: in a folder, in the download cache or on the Hub."""

from pathlib import Path

from primus.data.hub_access import TIMEOUT_SECONDS, Unreachable, explaining_the_hub, http_status
from primus.errors import Refusal

BYTES = "bytes"
"""The built-in tokenizer, which has no files."""
DEFINITION = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
NAMES = (DEFINITION, SPECIAL_TOKENS, CHAT_TEMPLATE, SETTINGS)  # SETTINGS is last: it marks a whole download.


def find_files(name: str) -> dict[str, Path]:
    """What is cached is not checked against the Hub, so a tokenizer cannot change under a run."""
    if Path(name).is_absolute() or Path(name).exists():
        files = _in_folder(name)
    else:
        files, whole = _in_cache(name)
        if not whole:
            try:
                files = _download(name)
            except Unreachable:
                if DEFINITION not in files:
                    raise
    if DEFINITION not in files:
        raise Refusal(
            f"data.tokenizer={name} has no {DEFINITION}. Name a model or folder that has one; "
            "transformers writes it with AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
        )
    return files


def needs_network(name: str) -> bool:
    return not (name == BYTES or Path(name).is_absolute() or Path(name).exists() or _in_cache(name)[1])


def _in_folder(name: str) -> dict[str, Path]:
    path = Path(name)
    if not path.exists():
        raise Refusal(f"data.tokenizer={name} does not exist. Give bytes, a folder or a Hugging Face name.")
    folder = path if path.is_dir() else path.parent
    files = {file: folder / file for file in NAMES if (folder / file).is_file()}
    return files if path.is_dir() else files | {DEFINITION: path}


def _in_cache(name: str) -> tuple[dict[str, Path], bool]:
    from huggingface_hub import try_to_load_from_cache

    with explaining_the_hub("data.tokenizer", name, name):
        # Each is a path, or a mark that the Hub has no such file, or None if it was never asked for.
        known = {file: try_to_load_from_cache(name, file) for file in NAMES}
    files = {file: Path(path) for file, path in known.items() if isinstance(path, str)}
    return files, DEFINITION in files and known[SETTINGS] is not None


def _download(name: str) -> dict[str, Path]:
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    files = {}
    with explaining_the_hub("data.tokenizer", name, name):
        try:
            # A download retries for half a minute where there is no network; this asks once.
            get_hf_file_metadata(hf_hub_url(name, DEFINITION), timeout=TIMEOUT_SECONDS)
        except errors.EntryNotFoundError:
            return {}
        for file in NAMES:
            try:
                files[file] = Path(hf_hub_download(name, file))
            except errors.EntryNotFoundError as error:
                if http_status(error) != 404:
                    raise
    return files
