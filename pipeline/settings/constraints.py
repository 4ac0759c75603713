"""Water, breaklines, and polygons that override what is inferred from the points."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from pipeline.settings.base import SettingsGroup, accept_booleans

# The values of `water` that are not files, and whether each searches for water.
FINDS_WATER = {"auto": True, "none": False}


def _to_strings(value: Any) -> tuple[str, ...]:
    """Accept one path, WKT or Shapely geometry, or a list of them. A geometry prints as its WKT."""
    return tuple(map(str, value if isinstance(value, list | tuple) else [value]))


ShapeFiles = Annotated[tuple[str, ...], BeforeValidator(_to_strings)]


class ConstraintSettings(SettingsGroup):
    """The vector layers that constrain the surface."""

    water: Annotated[ShapeFiles | None, accept_booleans("auto", "none")] = Field(
        None,
        description="auto finds lakes and rivers and flattens them, and none does not. A file of polygons "
        "is flattened as well as what is found. Default: auto, or what the store already has.",
    )
    breaklines: ShapeFiles | None = Field(
        None, description="A file of lines. The surface passes through 3-D ones, and may step at 2-D ones."
    )
    coastline: ShapeFiles | None = Field(
        None,
        description="A file of land polygons. The surface is zero on their edge, and never above zero "
        "outside them.",
    )
    contour_lines: ShapeFiles | None = Field(
        None, description="A file of contours, which the surface follows without creases."
    )
    height_field: str | None = Field(
        None,
        description="The field with each contour's or water polygon's height. Default: the shape's own "
        "heights, or else a field such as elevation or level.",
    )
    exclude: ShapeFiles | None = Field(None, description="Leave out the points inside these polygons.")
    keep: ShapeFiles | None = Field(
        None, description="Never classify, drop or flatten the points inside these polygons."
    )
