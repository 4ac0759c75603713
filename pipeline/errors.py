"""The errors and notices that are shown to users."""

import warnings
from collections.abc import Sequence

MAX_LISTED_ITEMS = 10  # Keeps a message or a summary within one screen.


class TerrafitError(ValueError):
    """Input, settings or a store that cannot be used. The message gives the cause and a remedy."""


class DamagedStoreError(TerrafitError):
    """A file of a store is missing, truncated or modified. The message names it."""


class TerrafitNotice(UserWarning):
    """A warning that an assumption was made, or that data was omitted."""


def emit_notice(message: str) -> None:
    """Issue `message` as a TerrafitNotice warning."""
    warnings.warn(message, TerrafitNotice, stacklevel=2)


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Return text such as "1,200 points". `plural` defaults to `noun` followed by "s"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_name_list(names: Sequence[str]) -> str:
    """Join `names` with commas, replacing those beyond `MAX_LISTED_ITEMS` with their count."""
    omitted_count = len(names) - MAX_LISTED_ITEMS
    return ", ".join(names[:MAX_LISTED_ITEMS]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
