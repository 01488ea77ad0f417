"""Tells which files beside a model's tensors are part of the model: its configs, processor, tokenizer and code."""

from fnmatch import fnmatchcase
from pathlib import Path

TEMPLATE_FILES = ("*.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json", "vocab.json", "vocab.txt"),
    *("merges.txt", "*.model", "*.model.v*", "*.tiktoken", *TEMPLATE_FILES),
)
_CODE = ("*.py",)
_OTHERS = ("config.json", "generation_config.json", "*processor*.json", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*")
_MAX_BYTES = 128 * 2**20


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """Returns whether a path within a model's folder fits one of the globs, in which `*` does not cross folders."""
    return any(fnmatchcase(name, each) and name.count("/") == each.count("/") for each in patterns)


def is_model_file(name: str) -> bool:
    """Returns whether a path is of a kind that belongs to a model.

    The kinds are listed, since a model's folder may also hold its owner's data, notes and training state.
    """
    return matches(name, (*_OTHERS, *TOKENIZER_FILES, *_CODE)) and not name.startswith(".")


def read_model_files(folder: Path) -> dict[str, bytes]:
    """Returns the content of each model file, by path. Python files count only if a config names custom code."""
    found = {str(file.relative_to(folder)): file for pattern in ("*", "*/*.jinja") for file in folder.glob(pattern)}
    files = {
        name: file.read_bytes()
        for name, file in sorted(found.items())
        if is_model_file(name) and file.is_file() and file.stat().st_size <= _MAX_BYTES
    }
    has_code = any(b'"auto_map"' in content for name, content in files.items() if name.endswith("config.json"))
    return {name: content for name, content in files.items() if has_code or not matches(name, _CODE)}
