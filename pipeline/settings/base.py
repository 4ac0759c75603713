"""What the groups of settings share: their base class, common types, and the wording of validation errors."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

# By the start of Pydantic's type of error. Names in braces come from the error's context.
REASONS = {
    "value_error": "{error}",
    "float": "it takes a number",
    "finite_number": "it takes a finite number",
    "int": "it takes a whole number",
    "bool": "it takes true or false",
    "literal": "it takes {expected}",
    "greater_than_equal": "it must be at least {ge:g}",
    "greater_than": "it must be more than {gt:g}",
    "less_than_equal": "it must be at most {le:g}",
    "multiple_of": "it must be a multiple of {multiple_of}",
    "byte_size": "it takes a size such as 4GB",
    "datetime": "it takes a date such as 2024-05-31",
    "path": "it takes the name of a file",
    "string_too_short": "it is empty",
    "too_short": "it has too few values",
    "missing": "it has too few values",
    "too_long": "it has too many values",
    "tuple": "it takes a list",
    "string_type": "it takes text",
}


def parse_list(value: Any) -> Any:
    """Return `value` as a list if it is text such as "2,9" or a single integer, and otherwise unchanged."""
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if isinstance(value, int) else value


def accept_booleans(true_word: str, false_word: str) -> BeforeValidator:
    """Return a validator that reads True as `true_word` and False as `false_word`, also from NumPy."""

    def convert_boolean(value: Any) -> Any:
        return (true_word if value else false_word) if type(value).__name__ == "bool" else value

    return BeforeValidator(convert_boolean)


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Finite = Annotated[float, Field(allow_inf_nan=False)]


class SettingsGroup(BaseModel):
    """An immutable group of settings, which refuses unknown names."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
    _explicit_names: frozenset[str] = frozenset()

    def mark_explicit(self, names: Iterable[str]) -> Self:
        """Return a copy in which `names` count as given to this call, and not inherited as defaults."""
        marked = self.model_copy()
        marked._explicit_names = frozenset(names)
        return marked

    def is_explicit(self, name: str) -> bool:
        """Return whether the setting `name` was marked by `mark_explicit`, and has a value."""
        return name in self._explicit_names and getattr(self, name) is not None


def describe_error(error: Any, fields: dict[str, Any]) -> str:
    """Return a sentence for one of a ValidationError's errors. `fields` are the model's."""
    name = str(error["loc"][0])
    if error["type"] == "extra_forbidden":
        return _describe_unknown_name(name, fields)
    reason = next((text for prefix, text in REASONS.items() if error["type"].startswith(prefix)), None)
    prefix = f"Cannot use {error['input']!r} for {name} (--{name.replace('_', '-')})"
    if reason is None:
        return f"{prefix}. {fields[name].description}"
    return f"{prefix}: {reason.format(**error.get('ctx', {}))}."


def _describe_unknown_name(name: str, names: Collection[str]) -> str:
    close_matches = get_close_matches(name, names, 1)
    remedy = f"Did you mean {close_matches[0]}?" if close_matches else f"The settings are {', '.join(names)}."
    return f"There is no setting called {name!r}. {remedy}"
