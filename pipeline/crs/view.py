"""Conversion between a store's spatial reference and that of an output or a query."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
lazy import shapely

from pipeline.crs.conversion import Conversion
from pipeline.crs.operations import ProjOperation
from pipeline.crs.systems import (
    combine_crs,
    complete_reference,
    get_height_unit,
    get_horizontal_crs,
    get_horizontal_unit,
    has_same_horizontal_datum,
    is_dynamic,
    is_same_horizontal_crs,
    split_epoch,
)
from pipeline.errors import TerrafitError
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.columns import X, Y, Z
from pipeline.store.reference import Reference, find_z_unit
lazy from pipeline.crs.bilinear import interpolate_function

IDENTITY = Conversion()
# The minimum length of a degree of longitude relative to one of latitude, reached at 89.4°. At a pole it
# would be 0.
MIN_DEGREE_ASPECT_RATIO = 0.01
# A line or an outline is divided into this many segments, since reprojection bends and stretches it unevenly.
REPROJECTION_SEGMENT_COUNT = 1000
# A raster's positions are interpolated in squares of this many cells, if the error is below this fraction of
# a square. That is a thousandth of a cell, where gdalwarp allows an eighth.
SQUARE_CELLS, SQUARE_TOLERANCE = 16, 1 / 16_000


@dataclass(frozen=True)
class View:
    """The conversions that present a store's surface in another spatial reference."""

    reference: Reference  # The output's reference.
    xy_conversion: Conversion = IDENTITY  # Converts x and y from the store's CRS to the output's.
    z_conversion: Conversion = IDENTITY  # Converts heights at positions in the store's CRS.
    central_longitude: float | None = None  # In degrees. A geographic output's x is within 180 of it.
    # A raster's cell size in the store's map units and in the output's. Without it, every position is exact.
    cell_sizes: tuple[float, float] | None = None

    @classmethod
    def from_reference(
        cls, stored: Reference, crs: str | None, central_longitude: float = 0.0, extent: Box | None = None
    ) -> View:
        """Return the view of the `stored` reference in `crs`, or the identity if `crs` is None.

        A vertical part of `crs` sets the datum, unit and sign of heights. A datum transformation is selected
        at the centre of `extent`, in store coordinates. `central_longitude`, in degrees, applies if `crs` is
        geographic.
        """
        if crs is None:
            return cls(stored)
        requested = complete_reference(Reference(crs=crs))
        if stored.crs is None or requested.crs is None:
            raise TerrafitError(
                f"The points have no coordinate system to take to {get_horizontal_crs(crs).name}. Give --crs."
            )
        if requested.datum and not stored.datum:
            raise TerrafitError(
                f"The heights are on no stated datum, so they cannot move to the datum {requested.datum}. "
                "Give --to-crs without it, or state the inputs' datum with --crs: EPSG:4979 or "
                "EPSG:32610+4979 for GNSS heights, say."
            )
        stored_unit, heights = get_height_unit(stored) or 1.0, requested if requested.datum else stored
        # The height unit defaults to the horizontal unit, so it must be explicit if that changes.
        z_unit = heights.z_unit or (
            find_z_unit(stored_unit) if get_horizontal_unit(crs) != stored_unit else None
        )
        # Coordinates that are transformed into a plate-fixed frame no longer have the store's epoch.
        keeps_epoch = is_dynamic(requested.crs) or has_same_horizontal_datum(stored.crs, requested.crs)
        heights = heights.replace(
            z_unit=z_unit, epoch=requested.epoch or (stored.epoch if keeps_epoch else None)
        )
        reference = heights.replace(crs=combine_crs(requested.crs, heights))
        conversion = Conversion.from_references(stored.replace(positive=stored.positive or "up"), reference)

        def get_centre() -> tuple[float, float]:
            if extent is None:
                raise TerrafitError(
                    f"This output cannot change its datum to that of {get_horizontal_crs(crs).name}."
                )
            return (extent.west + extent.east) / 2, (extent.south + extent.north) / 2

        z_conversion = replace(conversion, crs_pair_2d=None).select_operation(get_centre)
        xy_conversion = Conversion(conversion.crs_pair_2d, epoch=conversion.epoch)
        # A datum shift that moves heights too is one transformation, and x and y must take the same.
        is_joint = z_conversion.operation and z_conversion.operation.shifts_datum
        xy_conversion = (
            replace(xy_conversion, operation=z_conversion.operation)
            if is_joint
            else xy_conversion.select_operation(get_centre)
        )
        return cls(
            reference,
            xy_conversion,
            z_conversion,
            central_longitude if get_horizontal_crs(crs).is_geographic else None,
        )

    @classmethod
    def from_query_crs(cls, stored: Reference, crs: str | None, extent: Box) -> View:
        """Return the view of `stored`, over `extent`, in the `crs` of a user's query points.

        Heights are converted only if both have a vertical datum.
        """
        if not (crs and stored.crs):
            return cls(stored)
        if not stored.datum:
            epoch = split_epoch(crs)[1]
            crs = get_horizontal_crs(crs).to_wkt() + (f"@{epoch}" if epoch else "")
        return cls.from_reference(stored, crs, extent=extent)

    @property
    def crs_pair_2d(self) -> tuple[str, str] | None:
        """The store's CRS and the output's, or None if they are horizontally the same."""
        return self.xy_conversion.crs_pair_2d

    @property
    def z_scale(self) -> float:
        """The factor that converts a height difference. For absolute heights, use `convert_heights`."""
        return self.z_conversion.scale

    @property
    def operations(self) -> list[ProjOperation]:
        """The distinct PROJ operations that the view applies."""
        return list(
            dict.fromkeys(
                part.operation for part in (self.xy_conversion, self.z_conversion) if part.operation
            )
        )

    def check_accuracy(self, cell_size: float | None, tolerance: float | None) -> None:
        """Raise TerrafitError if a datum transformation is too inaccurate.

        `cell_size` is in store units, and `tolerance` (--transform-accuracy) is in metres.
        """
        if crs_pair := self.z_conversion.crs_pair_3d or self.crs_pair_2d:
            for operation in self.operations:
                operation.check_accuracy(
                    "the output",
                    cell_size and cell_size * (get_horizontal_unit(crs_pair[0]) or 1.0),
                    tolerance,
                )

    def convert_heights(self, z: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Convert stored heights `z` (n,), at store coordinates `x` and `y`, to the output's reference."""
        if not self.z_conversion.operation:
            scaled: np.ndarray = z * self.z_scale
            return scaled
        return self.z_conversion(np.column_stack([x, y, z]))[:, Z]

    def to_store(
        self,
        x: np.ndarray,
        y: np.ndarray,
        surface: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the store coordinates of the output coordinates `x` and `y`.

        The verticals of two datums diverge by some centimetres in a kilometre of height. If `surface` gives
        the stored height at store coordinates, a 3-D transformation accounts for that.
        """
        if (operation := self.xy_conversion.operation) is None:
            return x, y
        invert = partial(operation, direction="INVERSE")
        if self.cell_sizes:
            store_x, store_y = _interpolate_positions(invert, np.column_stack([x, y]), self.cell_sizes[1])
            needs_exact = np.flatnonzero(np.isnan(store_x))
            store_x[needs_exact], store_y[needs_exact] = invert(x[needs_exact], y[needs_exact])
        else:
            store_x, store_y = invert(x, y)
        if surface is None or operation != self.z_conversion.operation:
            return store_x, store_y
        unit = self.reference.up_sign * (get_height_unit(self.reference) or 1.0)
        metres = np.nan_to_num(self.convert_heights(surface(store_x, store_y), store_x, store_y) * unit)
        store_x, store_y, _ = invert(x, y, metres)
        return store_x, store_y

    def from_store(self, points: np.ndarray) -> np.ndarray:
        """Convert the stored `points` (n, 2 or more) to the output's reference."""
        return self.convert_xy(self.z_conversion(points))

    def convert_xy(self, points: np.ndarray) -> np.ndarray:
        """Convert only the x and y of the stored `points` (n, 2 or more) to the output's CRS."""
        if not (self.cell_sizes and (operation := self.xy_conversion.operation)):
            return self._wrap_longitudes(self.xy_conversion(points))
        result = points.astype(float)
        result[:, X], result[:, Y] = _interpolate_positions(operation, points, self.cell_sizes[0])
        needs_exact = np.flatnonzero(np.isnan(result[:, X]))
        result[needs_exact] = self.xy_conversion(points[needs_exact])
        return self._wrap_longitudes(result)

    def convert_polygons(self, shapes: Any, crs: str | None) -> Any:
        """Reproject the Shapely polygons `shapes` from `crs` to the output's CRS.

        Longitudes are wrapped to within 180° of `central_longitude`.
        """
        if not is_same_horizontal_crs(crs, self.reference.crs):
            # Long edges bend when they are reprojected.
            convert = Conversion((str(crs), str(self.reference.crs)))
            shapes = shapely.transform(shapes.segmentize(shapes.length / 1000), convert)
            if self.central_longitude is not None:
                return shapely.transform(shapes, self._wrap_longitudes)
        if self.central_longitude is None:
            return shapes
        shifted = shapely.union_all(
            [shapely.transform(shapes, partial(np.add, (shift, 0))) for shift in (-360, 0, 360)]
        )
        return shifted & shapely.box(self.central_longitude - 180, -90, self.central_longitude + 180, 90)

    def _wrap_longitudes(self, points: np.ndarray) -> np.ndarray:
        if self.central_longitude is not None:
            points[:, X] -= 360 * np.round((points[:, X] - self.central_longitude) / 360)
        return points

    def convert_box_to_store(self, box: Box) -> Box:
        """Return the bounds in store coordinates of `box`, which is in output coordinates."""
        if not self.crs_pair_2d:
            return box
        boundary = np.column_stack(self.to_store(*_sample_boundary(box).T))
        return (
            Box.from_points(boundary[np.isfinite(boundary).all(axis=1)])
            if np.isfinite(boundary).any()
            else UNBOUNDED_BOX
        )

    def convert_box_from_store(self, box: Box) -> Box:
        """Return the bounds in output coordinates of `box`, which is in store coordinates."""
        if not self.crs_pair_2d:
            return box
        boundary = self.xy_conversion(_sample_boundary(box))
        if not len(boundary := boundary[np.isfinite(boundary).all(axis=1)]):
            raise TerrafitError(
                f"The points lie outside {get_horizontal_crs(self.crs_pair_2d[1]).name}. "
                "Give another --to-crs."
            )
        if self.central_longitude is None:
            return Box.from_points(boundary)
        boundary[:, X] = np.unwrap(boundary[:, X], period=360)
        west, south, east, north = Box.from_points(boundary)
        if abs(boundary[-1, X] - boundary[0, X]) > 180:  # The boundary encloses a pole.
            south, north = (south, 90) if north > 0 else (-90, north)
            return Box(self.central_longitude - 180, south, self.central_longitude + 180, north)
        shift = 360 * round(((west + east) / 2 - self.central_longitude) / 360)
        return Box(west - shift, south, east - shift, north)

    def compute_unit_lengths(self, extent: Box) -> tuple[float, float]:
        """Return the lengths in store units of the output's x and y units, at the centre of `extent`."""
        if not self.crs_pair_2d:
            return 1.0, 1.0
        centre = self.from_store(np.array([[extent.west + extent.east, extent.south + extent.north]]) / 2)
        step = 1.0 if self.central_longitude is None else 1e-5
        inward = -1 if centre[0, Y] > 0 else 1  # Step towards the equator, so as not to cross a pole.
        xy = np.column_stack(self.to_store(*(centre + step * np.array([[0, 0], [1, 0], [0, inward]])).T))
        x_length, y_length = np.hypot(*(xy[1:] - xy[0]).T) / step
        return float(max(x_length, MIN_DEGREE_ASPECT_RATIO * y_length)), float(y_length)


def _interpolate_positions(
    transform: Callable[..., tuple[np.ndarray, ...]], points: np.ndarray, cell_size: float
) -> list[np.ndarray]:
    """Return `transform(x, y)` at `points` (n, 2 or more) within a thousandth of `cell_size`, or else NaN.

    PROJ takes up to a microsecond for a position, which is many times the cost of its height.
    """
    side = SQUARE_CELLS * cell_size
    return interpolate_function(transform, points, side, relative_tolerance=SQUARE_TOLERANCE)


def _sample_boundary(box: Box) -> np.ndarray:
    """Return a closed ring of points (n, 2) along the boundary of `box`."""
    corners = np.array(box)[[[0, 1], [2, 1], [2, 3], [0, 3], [0, 1]]]
    distances = np.linspace(0, 4, REPROJECTION_SEGMENT_COUNT + 1)
    return np.column_stack([np.interp(distances, range(5), axis) for axis in corners.T])
