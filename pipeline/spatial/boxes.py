"""Axis-aligned boxes, and selecting the points inside them."""

from typing import NamedTuple

import numpy as np

from pipeline.spatial.columns import WEIGHT, X, Y, Z
from terrafit_support.jit import exact_kernel


class Box(NamedTuple):
    """A rectangle in plan. Methods take points as an (n, 2 or more) array whose first columns are x and y."""

    west: float
    south: float
    east: float
    north: float

    @classmethod
    def from_points(cls, points: np.ndarray) -> Box:
        """Return the bounding box of `points`. With no points, it is an empty box that intersects nothing."""
        return cls(*compute_extent(points))

    @classmethod
    def union(cls, boxes: np.ndarray) -> Box:
        """Return the bounding box of `boxes`, which has rows of (west, south, east, north, ...)."""
        return cls(*boxes[:, :2].min(axis=0).tolist(), *boxes[:, 2:4].max(axis=0).tolist())

    @property
    def longer_side(self) -> float:
        """The greater of the width and the height."""
        return max(self.east - self.west, self.north - self.south)

    def format_ranges(self) -> str:
        """Return the ranges of x and y as text for a message."""
        return f"x {self.west:.10g} to {self.east:.10g}, y {self.south:.10g} to {self.north:.10g}"

    def buffer(self, margin: float) -> Box:
        """Return the box enlarged by `margin` on each side."""
        return Box(self.west - margin, self.south - margin, self.east + margin, self.north + margin)

    def scale(self, factor: float) -> Box:
        """Return the box with each coordinate multiplied by `factor`."""
        return Box(*(edge * factor for edge in self))

    def intersection(self, other: Box) -> Box:
        """Return the overlap with `other`. Its edges are inverted if the boxes are disjoint."""
        return Box(*map(max, self[:2], other[:2], strict=True), *map(min, self[2:], other[2:], strict=True))

    def bisect(self) -> tuple[Box, Box]:
        """Return the two boxes made by cutting the longer side in half."""
        if self.east - self.west > self.north - self.south:
            middle = (self.west + self.east) / 2
            return self._replace(east=middle), self._replace(west=middle)
        middle = (self.south + self.north) / 2
        return self._replace(north=middle), self._replace(south=middle)

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Return a mask of shape (n,) of the `points` in the box or on its edge."""
        return self.intersects(points[:, [X, Y, X, Y]])

    def find_points(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the indices of the points in the box or on its edge. `x` and `y` have shape (n,)."""
        return np.flatnonzero((x >= self.west) & (x <= self.east) & (y >= self.south) & (y <= self.north))

    def intersects(self, boxes: np.ndarray) -> np.ndarray:
        """Return a mask of the `boxes`, rows of (west, south, east, north, ...), that overlap or touch it."""
        west, south, east, north = boxes[:, :4].T
        mask: np.ndarray = (
            (west <= self.east) & (east >= self.west) & (south <= self.north) & (north >= self.south)
        )
        return mask

    def select(self, points: np.ndarray) -> np.ndarray:
        """Return the `points` in the box, less its east and north edges, so adjacent boxes share none."""
        selected = np.empty_like(points)
        return selected[: self.select_into(points, selected)]

    def select_into(self, points: np.ndarray, out: np.ndarray) -> int:
        """Copy `select(points)` to the start of `out`, which may be `points`, and return its length."""
        return _copy_points_in_box(points, out, *map(float, self))


UNBOUNDED_BOX = Box(-np.inf, -np.inf, np.inf, np.inf)


def find_true_spans(mask: np.ndarray) -> list[list[int]]:
    """Return the [start, stop] of each run of true values in the 1-D `mask`."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


@exact_kernel
def compute_extent(points: np.ndarray) -> tuple[float, float, float, float]:
    """Return the (west, south, east, north) of `points` (n, 2 or more)."""
    west = south = np.inf
    east = north = -np.inf
    for p in range(len(points)):
        # Each of these is one instruction, which `min` and `max` are not, because of their rules for NaN.
        x, y = points[p, X], points[p, Y]
        west, east = x if x < west else west, x if x > east else east
        south, north = y if y < south else south, y if y > north else north
    return west, south, east, north


@exact_kernel
def _copy_points_in_box(
    points: np.ndarray, out: np.ndarray, west: float, south: float, east: float, north: float
) -> int:
    count, column_count = np.uint64(0), points.shape[1]
    for p in range(len(points)):
        out[count, X], out[count, Y] = x, y = points[p, X], points[p, Y]
        # LLVM would vectorise a loop over all the columns, whose set-up costs more than the copy.
        for column in (Z, WEIGHT):
            if column < column_count:
                out[count, np.uint64(column)] = points[p, np.uint64(column)]
        for column in range(WEIGHT + 1, column_count):
            out[count, column] = points[p, column]
        count += np.uint64((x >= west) & (x < east) & (y >= south) & (y < north))
    return np.int64(count)  # type: ignore[return-value]
