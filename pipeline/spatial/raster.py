"""The geometry of an output raster."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.spatial.boxes import Box
from pipeline.spatial.tiling import TileGrid, Window

# Bounds within this fraction of a cell of a cell's edge are snapped to it, so that rounding error does not
# add a row or a column. The value is a heuristic.
SNAP_TOLERANCE = 1e-6


class Raster(NamedTuple):
    """A grid of cells, in map units. Row 0 is the northern one, and values belong to cell centres."""

    west: float
    north: float
    resolution: float
    rows: int
    columns: int
    aspect: float = 1.0  # a cell's height over its width; 1 unless the grid is copied from another raster

    @classmethod
    def from_bounds(cls, bounds: Box, resolution: float) -> Raster:
        """Return the smallest raster of `resolution` that covers `bounds` from its north-west corner."""
        rows, columns = (bounds.north - bounds.south) / resolution, (bounds.east - bounds.west) / resolution
        return cls(
            bounds.west,
            bounds.north,
            resolution,
            *(max(math.ceil(n - SNAP_TOLERANCE), 1) for n in (rows, columns)),
        )

    @classmethod
    def from_extent(cls, extent: Box, resolution: float) -> Raster:
        """Return the smallest raster that covers `extent` and has edges on multiples of `resolution`."""
        west, south = (math.floor(edge / resolution + SNAP_TOLERANCE) for edge in extent[:2])
        east, north = (math.ceil(edge / resolution - SNAP_TOLERANCE) for edge in extent[2:])
        return cls(
            west * resolution, north * resolution, resolution, max(north - south, 1), max(east - west, 1)
        )

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self.rows, self.columns

    @property
    def window(self) -> Window:
        """The window of all cells."""
        return Window.from_shape(self.shape)

    @property
    def cell_height(self) -> float:
        """The north-south size of a cell, in map units."""
        return self.resolution * self.aspect

    @property
    def bounds(self) -> Box:
        """The outer edges of the cells, in map units."""
        south, east = self.north - self.rows * self.cell_height, self.west + self.columns * self.resolution
        return Box(self.west, south, east, self.north)

    @property
    def transform(self) -> tuple[float, float, float, float, float, float]:
        """The affine map from (column, row) to (x, y), in rasterio's order."""
        return self.resolution, 0.0, self.west, 0.0, -self.cell_height, self.north

    def compute_x(self, columns: range) -> np.ndarray:
        """Return the x of the cell centres in `columns`."""
        return self.west + (np.arange(columns.start, columns.stop) + 0.5) * self.resolution

    def compute_y(self, rows: range) -> np.ndarray:
        """Return the y of the cell centres in `rows`."""
        return self.north - (np.arange(rows.start, rows.stop) + 0.5) * self.cell_height

    def locate_cells(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row at each finite `y` and the column at each finite `x`, clipped to the raster."""
        rows = np.clip((self.north - y) / self.cell_height + SNAP_TOLERANCE, 0, self.rows - 1)
        columns = np.clip((x - self.west) / self.resolution + SNAP_TOLERANCE, 0, self.columns - 1)
        return rows.astype(np.int64), columns.astype(np.int64)

    def crop(self, rows: range, columns: range) -> Raster:
        """Return the raster of the cells in `rows` and `columns`."""
        west, north = self.west + columns.start * self.resolution, self.north - rows.start * self.cell_height
        return self._replace(west=west, north=north, rows=len(rows), columns=len(columns))

    def group_points(
        self, x: np.ndarray, y: np.ndarray, tile_size: int
    ) -> Iterator[tuple[np.ndarray, Window, tuple[np.ndarray, np.ndarray]]]:
        """Group the points inside the raster by tiles of `tile_size` cells. `x` and `y` have shape (n,).

        Yield each group's indices, the smallest window that contains it, and its rows and columns there.
        """
        inside = self.bounds.find_points(x, y)
        all_rows, all_columns = self.locate_cells(x[inside], y[inside])
        for _, group in TileGrid(tile_size).group_points(all_columns, all_rows):
            rows, columns = all_rows[group], all_columns[group]
            window = Window.from_box((columns.min(), rows.min(), columns.max(), rows.max()))
            yield inside[group], window, (rows - window.row_start, columns - window.column_start)


def select_grid_xy(x: np.ndarray, y: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat x and y of the cells in `mask`, whose shape is (len(`y`), len(`x`))."""
    return np.broadcast_to(x, mask.shape)[mask], np.broadcast_to(y[:, None], mask.shape)[mask]


def round_resolution(spacing: float) -> float:
    """Round the point `spacing` to the nearest cell size of the form 1, 2 or 5 x 10^n."""
    decade = math.floor(math.log10(spacing))
    steps = (float(f"{step}e{decade}") for step in (1, 2, 5, 10))
    return min(steps, key=lambda step: abs(math.log(step / spacing)))
