"""Redaction of credentials from text that is stored or displayed."""

import re
from typing import Any

# A URL may have passed through `Path`, which collapses its two slashes into one. A password may contain a
# slash, as AWS keys do. Its non-digit characters distinguish it from a port.
USERINFO_PATTERN = re.compile(
    r"(\b[a-z][a-z0-9+.-]+:/+)([^/?#\s]*|[^/?#:\s]+:(?!\d+/)[^@\s]*)@", re.IGNORECASE
)
# Any query string of an HTTP URL may be a signature. In other URLs, a ? with no = after it is a glob
# wildcard.
QUERY_PATTERN = re.compile(
    r"((?:https?:/|/vsi\w+)[^?#]*)[?#].*|(\b[a-z][a-z0-9+.-]+:/[^?]*)\?.*=.*", re.IGNORECASE | re.DOTALL
)
PASSWORD_PATTERN = re.compile(
    r"\b(password|pwd|token|secret|api_?key)=('[^']*'|\"[^\"]*\"|[^\s;,]*)", re.IGNORECASE
)
# Matches a word without its trailing punctuation.
WORD_PATTERN = re.compile(r"""\S*[^\s.,:;'")]""")


def redact_secrets(value: Any) -> Any:
    """Return `value`, a string or JSON data, without the user names, passwords and queries of its URLs."""
    if isinstance(value, dict):
        return {name: redact_secrets(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_secrets(item) for item in value]
    if not isinstance(value, str):
        return value
    # A file name need not be valid Unicode.
    text = USERINFO_PATTERN.sub(r"\1", value.encode(errors="replace").decode())
    return PASSWORD_PATTERN.sub(r"\1=...", QUERY_PATTERN.sub(r"\1\2", text))


def redact_message(message: str) -> str:
    """Return `message` with each word redacted separately, which preserves the text after a URL."""
    return WORD_PATTERN.sub(lambda word: redact_secrets(word[0]), message)
