"""Single-pass kernels that summarize and split a batch of input rows."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import X, Y, Z
from terrafit_support.jit import exact_kernel

CLASS_COUNT = np.iinfo(np.uint8).max + 1


class CoordinateRanges(NamedTuple):
    """The ranges of the coordinates of some points, ignoring NaN."""

    extent: Box
    min_z: float
    max_z: float
    has_nan: bool

    @classmethod
    def from_points(cls, points: np.ndarray) -> CoordinateRanges:
        """Compute the ranges of `points`, of shape (n, 3 or more)."""
        west, south, east, north, min_z, max_z, has_nan = _compute_ranges(points)
        return cls(Box(west, south, east, north), min_z, max_z, has_nan)


@exact_kernel
def _compute_ranges(points: np.ndarray) -> tuple[float, float, float, float, float, float, bool]:
    west = south = min_z = np.inf
    east = north = max_z = -np.inf
    has_nan = False
    for p in range(len(points)):
        x, y, z = points[p, X], points[p, Y], points[p, Z]
        west, south, min_z = x if x < west else west, y if y < south else south, z if z < min_z else min_z
        east, north = x if x > east else east, y if y > north else north
        max_z = z if z > max_z else max_z
        has_nan |= np.isnan(x + y + z)
    return west, south, east, north, min_z, max_z, has_nan


class RowGroup(NamedTuple):
    """Some `rows` (n, columns), and their `line_ids`, which have shape (n,) or are empty."""

    rows: np.ndarray
    line_ids: np.ndarray

    def select(self, mask: np.ndarray) -> RowGroup:
        """Return the rows in `mask` (n,)."""
        return RowGroup(self.rows.compress(mask, axis=0), self.line_ids[mask[: len(self.line_ids)]])


def split_by_class(group: RowGroup, classes: np.ndarray, mask: np.ndarray) -> dict[int, RowGroup]:
    """Divide the rows of `group` that `mask` selects by their `classes`, in order. Omit empty groups."""
    if len(mask) and mask.all() and (classes == classes[0]).all():
        return {int(classes[0]): group}
    indices, stops = np.flatnonzero(mask), np.zeros(CLASS_COUNT, np.int64)
    rows, line_ids = (np.empty_like(values[: len(indices)]) for values in group)
    _sort_by_class(group.rows, group.line_ids, classes, indices, stops, rows, line_ids)
    return {
        point_class: RowGroup(rows[start:stop], line_ids[start:stop])
        for point_class, (start, stop) in enumerate(pairwise([0, *stops.tolist()]))
        if start < stop
    }


@exact_kernel
def _sort_by_class(
    rows: np.ndarray,
    line_ids: np.ndarray,
    classes: np.ndarray,
    indices: np.ndarray,
    stops: np.ndarray,
    out: np.ndarray,
    out_ids: np.ndarray,
) -> None:
    for p in indices:
        stops[classes[np.uint64(p)]] += 1
    start = 0
    for point_class in range(len(stops)):
        stops[point_class], start = start, start + stops[point_class]
    for p in indices:
        out_index = np.uint64(stops[classes[np.uint64(p)]])
        stops[classes[np.uint64(p)]] += 1
        for column in range(rows.shape[1]):
            out[out_index, column] = rows[np.uint64(p), column]
        if len(line_ids):
            out_ids[out_index] = line_ids[np.uint64(p)]
