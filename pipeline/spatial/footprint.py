"""Which cells some points cover: those that contain a point, and the gaps that a disc cannot enter.

`Footprint.from_points` computes this for points in memory. `compute_closing` and `find_narrow_holes` compute
one window of a raster of any size, from the cells around that window.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipeline.spatial.boxes import Box
from pipeline.spatial.cell_index import EDGE_SHIFT
from pipeline.spatial.columns import X, Y
from pipeline.spatial.labelling import make_boundary_mask, select_components
from pipeline.spatial.morphology import close_gaps, dilate, make_disc
from pipeline.spatial.tiling import Window
from terrafit_support.jit import exact_kernel

# A disc whose radius is more cells than this is applied on coarser cells, which bounds a window's halo and
# moves an edge by at most 1/128 of the disc's diameter.
MAX_RADIUS = 64
# A hole that extends more than this many of the disc's diameters beyond a window is considered open.
MAX_HOLE_LENGTH = 16
# In metres. An enclosed hole is filled up to this width, which covers where a large building was removed.
MAX_HOLE_WIDTH = 50.0

# Given a window of cells that are `factor` times as wide as the raster's, and that factor, returns its mask.
type Rasterizer = Callable[[Window, int], np.ndarray]


class Footprint(NamedTuple):
    """A set of square cells. Cell (column, row) starts at (column, row) times `cell_size`."""

    window: Window
    cell_size: float
    mask: np.ndarray  # of the shape of `window`

    @classmethod
    def from_points(
        cls, points: np.ndarray, cell_size: float, *, buffer_width: float = 0.0, gap_radius: float = 0.0
    ) -> Footprint:
        """Return the cells within `buffer_width` of `points`, and the gaps narrower than 2 `gap_radius`.

        `points` has shape (n, 2 or more), and lengths are in the unit of its x and y. The cells are those of
        a `CellIndex`, so they do not depend on the extent of the points.
        """
        if not len(points):
            return cls(Window(0, 0, 0, 0), cell_size, np.zeros((0, 0), bool))
        window = Window.from_box(edge / cell_size + EDGE_SHIFT for edge in Box.from_points(points))
        window = window.buffer(int((buffer_width + gap_radius) / cell_size) + 2)
        mask = np.zeros(window.shape, bool)
        mask.ravel()[_locate_points(points, float(cell_size), *window)] = True
        return cls(window, cell_size, mask).buffer(buffer_width).close(gap_radius)

    def buffer(self, width: float) -> Footprint:
        """Add the cells of `window` whose centres are within `width` of the centre of a cell in the set."""
        if width < self.cell_size:
            return self
        return self._replace(mask=dilate(self.mask, make_disc(width / self.cell_size)))

    def close(self, radius: float, stretch: float = 1.0) -> Footprint:
        """Add the gaps too narrow for a disc of `radius` along y and `stretch * radius` along x."""
        if not (radius and self.mask.any()):
            return self
        return self._replace(mask=close_gaps(self.mask, radius / self.cell_size, stretch))

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Return a mask (n,) of the `points` (n, 2 or more) that lie in the set."""
        is_inside: np.ndarray = np.append(self.mask, False)[
            _locate_points(points, float(self.cell_size), *self.window)
        ]
        return is_inside

    def resample(self, window: Window, factor: int = 1) -> np.ndarray:
        """Return the mask at the centres of a `window` of cells of size `factor`, which this one covers."""
        if factor == self.cell_size:
            return self.mask[window.get_slices(self.window)].copy()
        rows, columns = (
            (np.arange(inner.start, inner.stop) * factor + factor // 2) // int(self.cell_size) - outer.start
            for inner, outer in zip(window.ranges, self.window.ranges, strict=True)
        )
        return self.mask.take(rows, 0).take(columns, 1)


def compute_closing(
    get_occupied: Rasterizer,
    window: Window,
    factor: int,
    radii: tuple[float, float],
    max_radius: int = MAX_RADIUS,
) -> np.ndarray:
    """Return a mask of the cells of `window` that no disc covers without covering an occupied cell.

    The cells of `window` are `factor` times as wide as the raster's. `radii` are the disc's, in the raster's
    columns and rows. The closing uses coarser cells if either exceeds `max_radius` cells.
    """
    column_radius, row_radius = radii
    coarse_factor = max(math.ceil(max(radii) / max_radius), factor)
    column_halo, row_halo = (2 * int(radius / coarse_factor) + 1 for radius in radii)
    outer = _cover_window(window, factor, coarse_factor, column_halo, row_halo)
    occupied = Footprint(outer, coarse_factor, get_occupied(outer, coarse_factor))
    return occupied.close(row_radius, column_radius / (row_radius or 1)).resample(window, factor)


def find_narrow_holes(
    get_covered: Rasterizer, get_excluded: Rasterizer, window: Window, radii: tuple[float, float]
) -> np.ndarray:
    """Return a mask of the holes in `window` that have no room for a disc and contain no excluded cell.

    A hole is a component of the uncovered cells that covered cells enclose. `radii` are the disc's, in
    columns and rows.
    """
    factor = math.ceil(max(radii) / MAX_RADIUS)
    half_widths, length = make_disc(radii[1] / factor, radii[0] / radii[1]), 1
    while True:
        column_halo, row_halo = 2 * length * int(half_widths[0] + 1), 2 * length * len(half_widths)
        outer = _cover_window(window, 1, factor, column_halo, row_halo)
        covered, boundary = get_covered(outer, factor), make_boundary_mask(outer.shape)
        disc_centres = ~dilate(covered | boundary, half_widths)
        narrow = ~covered & ~select_components(~covered, disc_centres | get_excluded(outer, factor))
        undecided = select_components(narrow, boundary)
        if length >= MAX_HOLE_LENGTH or not Footprint(outer, factor, undecided).resample(window).any():
            # On coarser cells a hole's edge counts as covered, so the hole is extended over it.
            holes = Footprint(outer, factor, narrow & ~undecided)
            return holes.buffer(2 * factor * (factor > 1)).resample(window)
        length *= 4


def fill_convex_hull(mask: np.ndarray) -> np.ndarray:
    """Return a mask of the cells within the convex hull of `mask`, which may be empty."""
    rows, width = np.flatnonzero(mask.any(axis=1)), mask.shape[1]
    if not len(rows):
        return mask
    west = _compute_lower_envelope(rows, mask[rows].argmax(axis=1), len(mask))
    east = width - 1 - _compute_lower_envelope(rows, mask[rows, ::-1].argmax(axis=1), len(mask))
    hull: np.ndarray = (np.arange(width) >= west[:, None]) & (np.arange(width) <= east[:, None])
    return hull


def _compute_lower_envelope(rows: np.ndarray, columns: np.ndarray, row_count: int) -> np.ndarray:
    """Return the greatest convex function below `columns`, at every row. It is infinite beyond `rows`."""
    corners: list[complex] = []
    for corner in (rows + 1j * columns).tolist():
        while len(corners) > 1 and ((corner - corners[-1]) / (corners[-1] - corners[-2])).imag <= 0:
            corners.pop()
        corners.append(corner)
    envelope: np.ndarray = np.interp(np.arange(row_count), np.real(corners), np.imag(corners), np.inf, np.inf)
    return envelope


def _cover_window(window: Window, factor: int, new_factor: int, column_halo: int, row_halo: int) -> Window:
    """Return the cells of size `new_factor` that cover a `window` of cells of size `factor`, and a halo."""
    return Window(
        window.column_start * factor // new_factor - column_halo,
        window.row_start * factor // new_factor - row_halo,
        (window.column_stop * factor - 1) // new_factor + 1 + column_halo,
        (window.row_stop * factor - 1) // new_factor + 1 + row_halo,
    )


@exact_kernel
def _locate_points(
    points: np.ndarray, cell_size: float, column_start: int, row_start: int, column_stop: int, row_stop: int
) -> np.ndarray:
    """Return each point's index in the flattened window, or the window's cell count if it lies outside."""
    row_count, column_count = row_stop - row_start, column_stop - column_start
    indices = np.full(len(points), row_count * column_count)
    for p in range(len(points)):
        row = np.floor(points[p, Y] / cell_size + EDGE_SHIFT) - row_start
        column = np.floor(points[p, X] / cell_size + EDGE_SHIFT) - column_start
        if 0 <= row < row_count and 0 <= column < column_count:
            indices[p] = int(row) * column_count + int(column)
    return indices
