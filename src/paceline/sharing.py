"""Masking secrets and local paths in what is made for sharing: reports, trackers and policy files."""

import re
from collections.abc import Mapping
from typing import Any

MASK = "***"

# These match a name whose words are joined by underscores.
_PASSWORD = re.compile(r"password|passwd|passphrase|passcode")
_SECRET = re.compile(
    r"(^|_)(secrets?|credentials?|creds|auth|authorization|bearer|cookies?|dsn|jwt|webhook|pwd|token)(_|$)"
    r"|(token|secret|(^|_)(sig|signature|license|licence|pw|pass|pin))$"
    r"|(api|access|private|secret|licen[cs]e|auth|client|session|subscription|app|account|signing|encryption"
    r"|ssh|service|master)_?keys?(_|$)"
)
_SMALLEST_SECRET_NUMBER = 1000  # A smaller one counts or chooses something, as in pad_token=0.
# Under a name such as `key` or `openai_key`, long text with a digit is a secret, and not a dict's key.
_RANDOM_TEXT = re.compile(r"(?=\S*\d)\S{12,}")
_USER_IN_URL = re.compile(
    r"(?<=://)(?:[^\s/]+|[\w.-]+:(?!\d+/)\S+)(?=@)|(?<![^\s=])[\w.-]+:[^\s:/@]+(?=@[\w.-]+[:/(])"
)
_BEARER = re.compile(r"(?<=\bBearer )\S+|(?<=\bBasic )[\w+/=]{16,}")
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]+)["']?(?:\s*[=:]\s*|(?<=\w) +(?=[^\s=:]))"""
    r"""(?=(?P<value>"[^"]*"|'[^']*'|[^\s&;,"']+))"""
)
_WHOLE_PATH = re.compile(r"(godot/)?(?:/[^/\n]+/|[A-Za-z]:[/\\]|\\\\|~[/\\])(?:.*[/\\])?(?=[^/\\]+[/\\]?$)")
_FOLDERS_IN_TEXT = re.compile(r"""(?<![^\s'"(=,])(?:/[^\s/'"]+/|[A-Za-z]:[/\\])(?:[^\s'"]*[/\\])?""")
_FOLDERS_IN_URL = re.compile(r"""(?<=:///)[^\s'"?]*/""")
_SCRIPT = re.compile(r"[^/\\]*\.py:\w+$")


def masked(value: Any, name: str = "", keep_paths: bool = False) -> Any:
    """Return plain data with `MASK` in place of secrets, and of the folders of absolute paths.

    A secret is found by its `name`, such as `api_key`, or by its place in a text, as in a URL.
    """
    if isinstance(value, Mapping):
        outer = name if _is_secret(name, "") else ""
        return {key: masked(item, outer or str(key), keep_paths) for key, item in value.items()}
    if isinstance(value, list | tuple):
        flags = [item if str(item).startswith("-") else name for item in (name, *value)]
        return [masked(item, flag, keep_paths) for flag, item in zip(flags, value, strict=False)]
    if _is_secret(name, value):
        return MASK
    if not isinstance(value, str):
        return value
    text = _without_secrets(value)
    return text if keep_paths else _without_folders(text)


def _is_secret(name: str, value: Any) -> bool:
    words = re.sub(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")
    if isinstance(value, bool) or value is None:
        return False
    if _PASSWORD.search(words):
        return True
    if isinstance(value, str):
        return bool(_SECRET.search(words) or (words.endswith("key") and _RANDOM_TEXT.fullmatch(value)))
    return bool(_SECRET.search(words)) and isinstance(value, int) and value >= _SMALLEST_SECRET_NUMBER


def _without_secrets(text: str) -> str:
    text = _BEARER.sub(MASK, _USER_IN_URL.sub(MASK, text))
    for match in reversed(list(_ASSIGNMENT.finditer(text))):
        is_given = match["name"].startswith("-") or match[0].rstrip().endswith(("=", ":"))
        is_in_query = match["name"] == "key" and text[: match.start()].endswith(("?", "&"))
        if is_given and (is_in_query or _is_secret(match["name"], match["value"])):
            text = text[: match.start("value")] + MASK + text[match.end("value") :]
    return text


def _without_folders(text: str) -> str:
    """Mask the folders of absolute paths. A script keeps its bare name, so it can still be found."""
    text = _FOLDERS_IN_URL.sub(f"{MASK}/", text)
    whole = _WHOLE_PATH.match(text)
    if whole is None:
        return _FOLDERS_IN_TEXT.sub(f"{MASK}/", text)
    rest = text[whole.end() :]
    return rest if _SCRIPT.match(rest) else f"{whole[1] or ''}{MASK}/{rest}"
