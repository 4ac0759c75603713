"""A raster of the separation between two vertical datums, which --z-offset adds to each point."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pipeline.crs.conversion import Conversion, Position, flag_valid_rows
from pipeline.crs.operations import NoTransformationError
from pipeline.crs.systems import get_horizontal_crs, is_same_horizontal_crs
from pipeline.errors import TerrafitError
from pipeline.formats.gdal import find_linked_files
from pipeline.formats.rasters import open_raster_dataset, sample_raster
from pipeline.spatial.columns import XY
from pipeline.store.reference import METRES_PER_Z_UNIT, get_stored_unit


@dataclass(frozen=True)
class SeparationGrid:
    """A raster of vertical offsets, sampled at the points' positions."""

    path: Path
    crs: str | None  # None if it is assumed to be the points' CRS.
    unit: float | None  # In metres, or None if it is assumed to be the store's unit.
    # Converts the points' x and y. `bind_to_points` sets it.
    to_grid: Conversion = field(default_factory=Conversion)
    in_degrees: bool = False

    @classmethod
    def open(cls, path: Path) -> SeparationGrid:
        """Read the CRS and the unit of the raster at `path`."""
        find_linked_files(path)  # Rejects a VRT that refers to the network.
        with open_raster_dataset(path) as raster:
            if not raster.count or raster.transform.is_identity:
                raise TerrafitError(f"{path} is not one georeferenced grid, so --z-offset cannot use it.")
            # A NetCDF grid in longitude and latitude often states no more than that.
            in_degrees = any(value.startswith("degrees_e") for value in raster.tags().values())
            crs = (
                raster.crs.to_wkt(version="WKT2_2019") if raster.crs else "EPSG:4326" if in_degrees else None
            )
            unit = get_stored_unit(raster.units[0])
        return cls(path, crs, METRES_PER_Z_UNIT[unit] if unit else None)

    def bind_to_points(self, crs: str | None, locate: Callable[[], Position]) -> SeparationGrid:
        """Return a copy that accepts points in `crs`, near the location that `locate` returns."""
        grid_crs = self.crs or crs
        try:
            to_grid = Conversion(
                None if is_same_horizontal_crs(crs, grid_crs) else (str(crs), str(grid_crs))
            ).select_operation(locate)
        except NoTransformationError as error:
            raise TerrafitError(
                f"The points cannot be transformed to the --z-offset grid {self.path}. Check that it is a "
                f"grid of their area, and that its coordinate system is right. {error}"
            ) from None
        return replace(
            self, to_grid=to_grid, in_degrees=bool(grid_crs and get_horizontal_crs(grid_crs).is_geographic)
        )

    def compute_offsets(self, points: np.ndarray, z_unit: float | None) -> np.ndarray:
        """Return the separation at `points`, of shape (N, 3), in a unit of `z_unit` metres.

        The result has shape (N,), and is 0 for unusable points. A point without a grid value raises
        `TerrafitError`.
        """
        is_usable, offsets = flag_valid_rows(points), np.zeros(len(points))
        if not is_usable.any():
            return offsets
        xy = points[:, XY] if is_usable.all() else points[is_usable, XY]
        x, y = self.to_grid(xy).T
        with open_raster_dataset(self.path) as raster:
            values = sample_raster(raster, 0, x, y, in_degrees=self.in_degrees)
        if (is_missing := np.isnan(values)).any():
            raise TerrafitError(
                "The point at ({:.10g}, {:.10g}) ".format(*xy[is_missing.argmax()])
                + f"is off the --z-offset grid {self.path}, or in one of its empty cells. Give a grid that "
                "covers all the points, or check the coordinate systems of both."
            )
        offsets[is_usable] = values * (self.unit / z_unit if self.unit and z_unit else 1.0)
        return offsets
