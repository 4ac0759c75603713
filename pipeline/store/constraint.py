"""The manifest's records of input lines and polygons, and of flattened water."""

from typing import Literal

from pipeline.store.record import Extent, Record

ConstraintKind = Literal["water", "breaklines", "coastline", "exclude", "keep"]
# The columns of a constraint's vertices. A shape is one line, or one polygon with its outer ring first.
X, Y, Z, RING, SHAPE = range(5)


class Constraint(Record):
    """The lines or the polygons of one file, in the store's coordinates. Unknown heights are NaN."""

    name: str
    kind: ConstraintKind
    source: str
    digest: str  # A hash of the vertices.
    shapes: int
    extent: Extent
    point_spacing: float  # The spacing of the points along it when it was added, in map units.
    # The id of the survey that it was added with. States before that survey omit the constraint.
    since: str | None = None

    @property
    def array_path(self) -> str:
        """The path in the store of the array of vertices."""
        return f"constraints/{self.digest}"


class Water(Record):
    """One flattened area. Lengths and heights are in the store's units and sign."""

    extent: Extent
    inside: tuple[float, float]  # the xy of a point on the water
    area: float  # It is 0, and the record is not listed, if it `is_dry` or if polygons replace it.
    levels: tuple[float, float]  # upstream and downstream, which are equal on a lake
    deviation: float  # The standard deviation of the level.
    mask: str | None = None  # the array of cells over the extent, if it was found from the points
    polygon: tuple[str, int] | None = None  # otherwise a constraint's name, and the index of its shape
    gauges: str | None = None  # the array of (x, y, level) along a river's banks
    # Otherwise the array of a river's level at the cells of `mask`, from 0 upstream to 65,535 downstream.
    profile: str | None = None
    # Whether it is a building's pad, or a basin in which the surface is only clamped to the level.
    is_dry: bool = False

    @property
    def array_paths(self) -> list[str]:
        """The paths in the store of the arrays that this record refers to."""
        return [name for name in (self.mask, self.gauges, self.profile) if name]
