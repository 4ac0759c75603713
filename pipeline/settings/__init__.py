"""Every setting, defined once for flags, TOML files and keywords."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pipeline.errors import TerrafitError
from pipeline.settings.base import SettingsGroup, describe_error
from pipeline.settings.constraints import ConstraintSettings
from pipeline.settings.fit import FitSettings
from pipeline.settings.inputs import InputSettings, SurveySettings
from pipeline.settings.outputs import (
    AlignSettings,
    ChangeSettings,
    ContourSettings,
    GridSettings,
    Layer,
    MeshSettings,
)
from pipeline.settings.run import RunSettings

__all__ = [
    "AlignSettings",
    "ChangeSettings",
    "ConstraintSettings",
    "FitSettings",
    "GridSettings",
    "InputSettings",
    "Layer",
    "RunSettings",
    "Settings",
    "SurveySettings",
]


class Settings(
    RunSettings,
    MeshSettings,
    ContourSettings,
    AlignSettings,
    ChangeSettings,
    GridSettings,
    ConstraintSettings,
    FitSettings,
    SurveySettings,
    InputSettings,
):
    """All the settings. Each stage reads the group that concerns it."""

    @classmethod
    def load(cls, config: str | Path | None = None, **values: Any) -> Settings:
        """Return the settings in a TOML file, overridden by those keywords that are not None."""
        return cls.merge({}, values | {"config": config})

    @classmethod
    def merge(cls, defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> Settings:
        """Return `defaults`, overridden by the file `overrides["config"]` and then by the other values."""
        values = {name: value for name, value in overrides.items() if value is not None}
        file_values = read_toml(Path(values.pop("config"))) if "config" in values else {}
        values = {name: value for name, value in defaults.items() if value is not None} | file_values | values
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            # A setting that may have either of two types fails twice, and the first says enough.
            raise TerrafitError(
                " ".join(
                    {
                        entry["loc"][0]: describe_error(entry, cls.model_fields)
                        for entry in error.errors()[::-1]
                    }.values()
                )
            ) from None

    def replace(self, **changes: Any) -> Settings:
        """Return a copy that is overridden by those `changes` that are not None."""
        return self.merge(self.model_dump(exclude_unset=True), changes)

    def dump_group(self, group: type[SettingsGroup]) -> dict[str, Any]:
        """Return the values of the settings in `group`, as JSON types."""
        return self.model_dump(mode="json", include=set(group.model_fields))


def read_toml(path: Path) -> dict[str, Any]:
    """Return the table in the TOML file `path`, or raise TerrafitError."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise TerrafitError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    except RecursionError:
        raise TerrafitError(
            f"{path} nests arrays or tables too deeply to be parsed. Check it for unclosed brackets."
        ) from None
    return normalize_keys(table)


def normalize_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Return `table` with underscores for hyphens, so that a key may be spelt as its flag is."""
    return {name.replace("-", "_"): value for name, value in table.items()}
