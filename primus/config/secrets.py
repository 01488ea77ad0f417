"""Recognises secrets. A config is saved, printed and sent to trackers, so it must hold none."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from primus.errors import Refusal

_PASSWORD = r"(PASSWORD|PASSWD|PASSPHRASE)(_|$)|(^|_|SSH|DB)PASS$|_PWD?$"
_SECRET_NAME = re.compile(
    rf"{_PASSWORD}|(TOKEN|SECRETS?|CREDENTIALS?|(API|ACCESS|PRIVATE)_?KEY)(_|$)|_KEY$|(^|_)(PAT|AUTH|COOKIE|JWT)$"
    r"|AUTHORIZATION|ACCOUNT_?KEY|SHARED_?ACCESS_?SIGNATURE|WEBHOOK",
    re.IGNORECASE,
)
_SECRET_OPTION = re.compile(
    r"(?i)[._](password|secret|(api|access|secret)_?key|(access|auth|api|hf|hub)_?token)$|\.token$"
)
"""Matches the name of an option that holds a secret. It is narrower than `_SECRET_NAME`, since an option such as
`eos_token` or `text_key` holds none."""
_NAMES_A_FILE = re.compile(r"_(PATH|FILE|DIR)$", re.IGNORECASE)
_SWITCHES = ("0", "1", "true", "false", "yes", "no", "on", "off")
# How the tokens of Hugging Face, GitHub, GitLab, OpenAI and Anthropic, W&B, Docker, Slack and AWS begin.
_SECRET_VALUE = re.compile(
    r"\b(hf_[A-Za-z0-9]{30}|gh[pousr]_\w{20}|github_pat_\w{20}|glpat-[\w-]{20}|sk-[\w-]{32}|wandb_v1_\w{20}"
    r"|dckr_pat_[\w-]{20}|xox[abprs]-[\w-]{20}|(AKIA|ASIA)[A-Z0-9]{16}\b|eyJ[\w-]{10,200}\.eyJ)"
    r"[\w.-]*|BEGIN [A-Z ]{0,20}PRIVATE KEY"
)
_URL = re.compile(r"""(?P<scheme>[A-Za-z][\w+.-]{0,30})://(?P<rest>[^\s"'<>]+)""")
_WITH_ACCOUNTS = re.compile(r"(\w+\+)?(ssh|sftp)|abfss?|wasbs?")
"""Matches the URL schemes in which a single word before an @ names an account or a container, and is no token."""
_PLAIN_USER = re.compile(r"[A-Za-z][a-z._-]{0,14}")
_PARAMETER = re.compile(r"[?&#;]([\w.\[\]-]+)=([^?&#;]+)")
_SECRET_PARAMETER = re.compile(r"(?i)sig|sas|sid|session(_?id)?|ticket|(auth\w*|access_?)code|.*(key|signature|hmac)")
_PLAIN_CODE = re.compile(r"[A-Za-z_-]{1,11}|.{1,5}")
"""Matches a harmless value of a `code` parameter, such as a language or a country. Any other is taken for OAuth's."""
_UNESCAPED_LOGIN = re.compile(r"[\w.%-]+:(?!\d*[/?#]|[$`])[^@]+@(?!sha256:)[\w-]")
"""Matches a login whose password may hold a / or a #. A number in the password's place is a port."""
# The URLs of Slack, Discord, Teams, Telegram and conda have the secret in their path.
_SECRET_PATH = re.compile(
    r"hooks\.slack\.com/\w+/\w|/api/webhooks/\d|\.office\.com/webhook|/bot\d+:\w|^[^/]+/t/[\w-]{12}"
)
_LOGIN = re.compile(r"(?<![^\s=,\"'])(?!mailto:)[\w.%-]+:[^\s@/:$`]+@(?!sha256:)[\w-]")
"""Matches a login without a scheme, as a proxy's is often written."""
_FIELD = re.compile(r"""(?<![\w-])([\w-]+)(?:=|["']\s*:\s*|:\s+)(?=["']?([^$`"'\s,;]{1,16}))""")
"""Matches an assignment, a JSON field or an HTTP header, unless the shell fetches its value, as in $(cat file)."""
_HIDDEN = "***"
_LITERAL = r"""["']?[^-$`"'\s;&|<>#]"""
"""Matches the start of a word that is neither a flag nor fetched by the shell."""
_SECRET_ARGUMENT = re.compile(
    rf"wandb\s+login(\s+(--host\s+\S+|-(?!-host\s)\S+)){{0,5}}\s+{_LITERAL}"
    rf"|--(token|password|api[-_]key|secret|creds)[\s=]+{_LITERAL}|\blogin\b[^;&|]{{0,200}}\s-p\s*{_LITERAL}"
    rf"|\bcurl\b[^;&|]{{0,200}}\s(-u|--user)\s*[^\s:]+:{_LITERAL}|(?i:authorization:\s*\w+)\s+{_LITERAL}"
    rf"|\bBearer\s+[\w.~+/-]{{16}}|\becho\s+{_LITERAL}[^|]{{0,200}}\|[^|]{{0,200}}--password-stdin"
    rf"|aws_secret_access_key\s+{_LITERAL}"
)
_OPEN_MAPS = ("plugins.", "backend.overrides.", "data.template_kwargs.")
_WAYS_OUT = {
    "launcher": "A launcher setting seems to hold a secret, and the batch script is saved in the run's folder. "
    "Export it in your shell instead: the job inherits it.",
    "container": "A container setting seems to hold a secret, and the config is saved in the run's folder. "
    "Export it in your shell, and give its name in container.pass_env.",
}


def is_secret(name: str, value: str) -> bool:
    """Returns whether an environment variable holds a secret, going by its name or by its value."""
    return _has_secret_name(name, value) or holds_secret(value)


def holds_secret(text: str) -> bool:
    """Returns whether a shell line, an option or a variable's value contains a secret."""
    has_field = any(_has_secret_name(*each) for each in _FIELD.findall(text))
    return bool(has_field or _shows_secret(text) or _SECRET_ARGUMENT.search(text) or _LOGIN.search(text))


def with_secrets_hidden(text: str) -> str:
    """Returns a message without the secrets that it quotes, such as a library's error with a signed URL."""

    def of_url(found: re.Match[str]) -> str:
        rest = found["rest"].partition("@")[2] if _UNESCAPED_LOGIN.match(found["rest"]) else found["rest"]
        host = re.split(r"[/?#]", rest)[0].rpartition("@")[2].partition(";")[0]
        return f"{found['scheme']}://{host}/{_HIDDEN}" if _is_secret_url(found) else found[0]

    for name, value in os.environ.items():
        if len(value) >= 8 and not value.startswith("/") and _has_secret_name(name, value):
            text = text.replace(value, _HIDDEN)
    return _SECRET_VALUE.sub(_HIDDEN, _URL.sub(of_url, text))


def _has_secret_name(name: str, value: str) -> bool:
    name = name.replace("-", "_")
    is_count = len(value) < 8 and value.isdecimal() and not re.search(_PASSWORD, name, re.IGNORECASE)
    is_harmless = _NAMES_A_FILE.search(name) or value.lower() in _SWITCHES or is_count
    return bool(_SECRET_NAME.search(name) and not is_harmless)


def _shows_secret(text: str) -> bool:
    """Returns whether the text has a known token or a URL with a secret, neither of which occurs in ordinary prose."""
    return bool(_SECRET_VALUE.search(text)) or any(map(_is_secret_url, _URL.finditer(text)))


def _is_secret_url(url: re.Match[str]) -> bool:
    """Returns whether the URL holds a secret, or has another URL that does as a parameter, encoded or not."""
    addresses = {each for rest in (url["rest"], unquote(url["rest"])) for each in rest.split("://")}
    return any(_has_login(url["scheme"], each) or _is_signed(each) or _SECRET_PATH.search(each) for each in addresses)


def _has_login(scheme: str, address: str) -> bool:
    if _UNESCAPED_LOGIN.match(address):
        return True
    login, _, host = re.split(r"[/?#]", address, maxsplit=1)[0].rpartition("@")
    user, _, password = login.partition(":")
    if not login or host.startswith("sha256:") or _is_fetched(password or user):
        return False
    return bool(password) or not (_PLAIN_USER.fullmatch(user) or _WITH_ACCOUNTS.fullmatch(scheme))


def _is_signed(address: str) -> bool:
    given = [(name, value) for name, value in _PARAMETER.findall(address) if not _is_fetched(value)]
    return any(_is_secret_parameter(name, value) for name, value in given)


def _is_secret_parameter(name: str, value: str) -> bool:
    if name.lower() == "code":
        return not _PLAIN_CODE.fullmatch(value)
    return _has_secret_name(name, value) or bool(_SECRET_PARAMETER.fullmatch(name) and value[5:])


def _is_fetched(word: str) -> bool:
    """Returns whether the shell replaces the word, as it does `$TOKEN`."""
    return word.startswith(("$", "`"))


def refuse_secrets(flat: Mapping[str, Any]) -> None:
    """Refuses settings that hold a secret. It is for what a user gives: a stored run opens whatever it holds."""
    if key := next((key for key, value in flat.items() if _is_secret_setting(key, value)), None):
        if name := _variable(key):
            raise Refusal(
                f"env.{name} looks like a secret, and the config is saved in the run's folder. "
                f"Export {name} in your shell instead: the ranks inherit it."
            )
        anywhere = f"{key} seems to hold a secret, and the config is saved in the run's folder. Leave it out."
        raise Refusal(_WAYS_OUT.get(key.partition(".")[0], anywhere))


def without_secrets(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that hold no secret, for a further copy of a stored run's config."""
    return {key: value for key, value in flat.items() if not _is_secret_setting(key, value)}


def _variable(key: str) -> str | None:
    return key.partition("env.")[2] if key.startswith(("env.", "hw.env.")) else None


def _is_secret_setting(key: str, value: Any) -> bool:
    texts = [str(each) for each in (value if isinstance(value, list | tuple) else [value]) if each is not None]
    if name := _variable(key):
        return any(is_secret(name, text) for text in texts)
    if key.partition(".")[0] in _WAYS_OUT:
        return any(map(holds_secret, texts))
    has_secret_name = key.startswith(_OPEN_MAPS) and _SECRET_OPTION.search(key) and isinstance(value, str) and value
    return bool(has_secret_name) or any(map(_shows_secret, texts))
