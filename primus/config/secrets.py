"""What looks like a secret. A config is saved, printed and sent to W&B, so none may be in it."""

import re
from collections.abc import Mapping
from typing import Any

from primus.errors import Refusal

_PASSWORD = r"(PASSWORD|PASSWD|PASSPHRASE)(_|$)|(^|_|SSH|DB)PASS$|_PWD?$"
_SECRET_NAME = re.compile(
    rf"{_PASSWORD}|(TOKEN|SECRETS?|CREDENTIALS?|(API|ACCESS|PRIVATE)_?KEY)(_|$)|_KEY$|(^|_)(PAT|AUTH|COOKIE)$",
    re.IGNORECASE,
)
_NAMES_A_FILE = re.compile(r"_(PATH|FILE|DIR)$", re.IGNORECASE)
_SWITCHES = ("0", "1", "true", "false", "yes", "no", "on", "off")
# How the tokens of Hugging Face, GitHub, GitLab, OpenAI and Anthropic, W&B, Docker, Slack and AWS begin.
_SECRET_VALUE = re.compile(
    r"\b(hf_[A-Za-z0-9]{30}|gh[pousr]_\w{20}|github_pat_\w{20}|glpat-[\w-]{20}|sk-[\w-]{32}|wandb_v1_\w{20}"
    r"|dckr_pat_[\w-]{20}|xox[abprs]-[\w-]{20}|(AKIA|ASIA)[A-Z0-9]{16}\b|eyJ[\w-]{10,200}\.eyJ)"
    r"|://[^/\s:@]+:[^/\s@$`]+@|hooks\.slack\.com/services/\w|BEGIN [A-Z ]{0,20}PRIVATE KEY"
)
_LITERAL = r"""["']?[^-$`"'\s;&|<>#]"""
"""How a word starts if it is no flag, and the shell does not fetch it."""
_SECRET_ARGUMENT = re.compile(
    rf"wandb\s+login(\s+(--host\s+\S+|-(?!-host\s)\S+)){{0,5}}\s+{_LITERAL}"
    rf"|--(token|password|api[-_]key|secret|creds)[\s=]+{_LITERAL}|\blogin\b[^;&|]{{0,200}}\s-p\s*{_LITERAL}"
    rf"|\bcurl\b[^;&|]{{0,200}}\s(-u|--user)\s*[^\s:]+:{_LITERAL}|(?i:authorization:\s*\w+)\s+{_LITERAL}"
    rf"|\becho\s+{_LITERAL}[^|]{{0,200}}\|[^|]{{0,200}}--password-stdin|aws_secret_access_key\s+{_LITERAL}"
)
_WAYS_OUT = {
    "launcher": "A launcher setting seems to hold a secret, and the batch script is saved in the run's folder. "
    "Export it in your shell instead: the job inherits it.",
    "container": "A container setting seems to hold a secret, and the config is saved in the run's folder. "
    "Export it in your shell, and give its name in container.pass_env.",
}


def is_secret(name: str, value: str) -> bool:
    is_count = len(value) < 8 and value.isdecimal() and not re.search(_PASSWORD, name, re.IGNORECASE)
    named_so = _SECRET_NAME.search(name) and not (_NAMES_A_FILE.search(name) or value.lower() in _SWITCHES or is_count)
    return bool(named_so or _SECRET_VALUE.search(value))


def holds_secret(text: str) -> bool:
    """Of a shell line or an option. A value that the shell fetches, as in HF_TOKEN=$(cat file), is not in the text."""
    assigned = re.findall(r"""\b(\w+)=(?=["']?([^$`"'\s,]+))""", text)
    return bool(_SECRET_ARGUMENT.search(text)) or any(is_secret(*each) for each in (("", text), *assigned))


def refuse_secrets(flat: Mapping[str, Any]) -> None:
    """Of settings as a user gives them. A stored run opens whatever it holds."""
    for key in (key for key, value in flat.items() if _is_secret_setting(key, value)):
        if name := _variable(key):
            raise Refusal(
                f"env.{name} looks like a secret, and the config is saved in the run's folder. "
                f"Export {name} in your shell instead: the ranks inherit it."
            )
        anywhere = f"{key} seems to hold a secret, and the config is saved in the run's folder. Leave it out."
        raise Refusal(_WAYS_OUT.get(key.partition(".")[0], anywhere))


def without_secrets(flat: Mapping[str, Any]) -> dict[str, Any]:
    """For a further copy of a stored run's settings."""
    return {key: value for key, value in flat.items() if not _is_secret_setting(key, value)}


def _variable(key: str) -> str | None:
    return key.partition("env.")[2] if key.startswith(("env.", "hw.env.")) else None


def _is_secret_setting(key: str, value: Any) -> bool:
    texts = [str(each) for each in (value if isinstance(value, list | tuple) else [value]) if each is not None]
    if name := _variable(key):
        return any(is_secret(name, text) or _SECRET_ARGUMENT.search(text) for text in texts)
    if key.partition(".")[0] in _WAYS_OUT:
        return any(map(holds_secret, texts))
    return any(is_secret("", text) for text in texts)
