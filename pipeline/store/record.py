"""The base class of the records that a store saves as JSON."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict

Extent = tuple[float, float, float, float]


class Record(BaseModel):
    """An immutable model. Its field names are stored keys, so renaming one changes the store format."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`, whose keys must be fields. Pydantic would ignore any other key."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown))}.")
        return self.model_copy(update=changes)
