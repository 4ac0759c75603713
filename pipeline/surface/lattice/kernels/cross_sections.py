"""Interpolation of channels and ridges between survey lines.

A thin plate loses a narrow feature within about its width of a line, so a channel fills in between
cross-sections. Here the relief that a much stiffer plate omits is interpolated linearly across each gap. The
surface is constrained to it, with a weight that grows with the correlation of the two lines. Arrays are by
node.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.ndimage import distance_transform_edt, map_coordinates

from pipeline.surface.lattice.kernels.anisotropy import gaussian_blur
from terrafit_support.jit import exact_kernel


class CrossSectionParameters(NamedTuple):
    """The thresholds of the interpolation between survey lines."""

    # The standard deviation, in nodes, of the window in which a line's direction is measured. Lines less than
    # about three times this far apart blur into one, and need no interpolation.
    direction_sigma: float = 2.0
    # A line's variance across itself is under this fraction of that along it: 0.05 if straight, 0.15 at its
    # end.
    max_variance_ratio: float = 0.25
    # A node is on a line if the points' weight there is this fraction of the mean in its window.
    min_line_weight: float = 0.5
    # A crossing is abandoned if it turns by more than this many radians.
    max_turn: float = 1.0
    # The maximum length of a crossing, in median gaps.
    max_length: float = 3.0
    # The step along a crossing, in nodes. Beyond two nodes from the points it grows with that distance, so
    # the time for a node grows only with the logarithm of its gap's width.
    step: float = 0.5
    # Constraints grow from zero to full weight between these correlations. Unrelated lines give up to about
    # 0.5.
    correlation_range: tuple[float, ...] = (0.6, 0.85)


CROSS_SECTION_PARAMETERS = CrossSectionParameters()


class Crossings(NamedTuple):
    """For each node between two lines, the points where the path across its gap intersects them."""

    # (rows, columns, 2 sides, 3): row, column and distance, which is infinite if the path meets no line.
    ends: np.ndarray
    gap: float  # The median length of a path, in nodes.

    @classmethod
    def from_node_weights(cls, weights: np.ndarray) -> Crossings | None:
        """Return the crossings for the points' `weights` at each node, or None if there are none."""
        y, x = np.indices(weights.shape, float)
        terms = (weights * term for term in (1, x, y, x * x, x * y, y * y))
        total, *sums = (
            gaussian_blur(np.pad(term, 1), CROSS_SECTION_PARAMETERS.direction_sigma)[1:-1, 1:-1].copy()
            for term in terms
        )
        mx, my, xx, xy, yy = sums / np.maximum(total, 1e-12)
        xx, xy, yy = xx - mx * mx, xy - mx * my, yy - my * my
        # The doubled angle of the normal, whose size is the difference between the two variances.
        doubled_angle = np.stack([yy - xx, -2 * xy])
        occupied = weights > CROSS_SECTION_PARAMETERS.min_line_weight * np.maximum(
            total, 1e-3 * weights.max()
        )
        on_line = occupied & (
            np.hypot(*doubled_angle)
            > (1 - CROSS_SECTION_PARAMETERS.max_variance_ratio)
            / (1 + CROSS_SECTION_PARAMETERS.max_variance_ratio)
            * (xx + yy)
        )
        if not on_line.any():
            return None
        nearest = tuple(distance_transform_edt(~on_line, return_distances=False, return_indices=True))
        along_lines = (
            gaussian_blur(component * weights * on_line, 2 * CROSS_SECTION_PARAMETERS.direction_sigma)[
                nearest
            ]
            for component in doubled_angle
        )
        cosine, sine = (
            gaussian_blur(component, CROSS_SECTION_PARAMETERS.direction_sigma) for component in along_lines
        )
        angle, ends = np.arctan2(sine, cosine) / 2, np.empty((*weights.shape, 2, 3))
        _trace_crossings(
            np.stack([np.sin(angle), np.cos(angle)], axis=2),
            weights,
            occupied,
            on_line,
            CROSS_SECTION_PARAMETERS.max_turn,
            CROSS_SECTION_PARAMETERS.step * np.maximum(distance_transform_edt(~occupied) / 2, 1),
            ends,
        )
        lengths = ends[..., 2].sum(axis=2)
        if not (is_crossed := np.isfinite(lengths)).any():
            return None
        gap = float(np.median(lengths[is_crossed]))
        ends[lengths > CROSS_SECTION_PARAMETERS.max_length * gap] = 0, 0, np.inf
        return cls(ends, gap)

    def interpolate_relief(self, relief: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `relief` as interpolated from the lines, and the confidence in it, from 0 to 1."""
        is_crossed = np.isfinite(self.ends[..., 2]).all(axis=2)
        rows, columns, distances = self.ends[is_crossed].T
        first_relief, second_relief = map_coordinates(relief, [rows, columns], mode="nearest")
        interpolated, products, squares = np.zeros((3, *relief.shape))
        interpolated[is_crossed] = (
            first_relief * distances[1] + second_relief * distances[0]
        ) / distances.sum(axis=0)
        products[is_crossed], squares[is_crossed] = (
            2 * first_relief * second_relief,
            first_relief**2 + second_relief**2,
        )
        correlation = gaussian_blur(products, self.gap / 2) / np.maximum(
            gaussian_blur(squares, self.gap / 2), 1e-300
        )
        confidence = np.interp(correlation, CROSS_SECTION_PARAMETERS.correlation_range, (0, 1))
        return interpolated, confidence * is_crossed


@exact_kernel
def _trace_crossings(
    normals: np.ndarray,
    weights: np.ndarray,
    occupied: np.ndarray,
    on_line: np.ndarray,
    max_turn: float,
    steps: np.ndarray,
    ends: np.ndarray,
) -> None:
    """Follow the normals both ways from each empty node, to the middle of the first line on each side."""
    rows, columns = weights.shape
    for node in range(rows * columns):
        row, column = node // columns, node % columns
        ends[row, column, :, :2], ends[row, column, :, 2] = 0.0, np.inf
        for side in range(0 if occupied[row, column] else 2):
            first_y, first_x = (
                (2 * side - 1) * normals[row, column, 0],
                (2 * side - 1) * normals[row, column, 1],
            )
            y, x, dy, dx, distance, max_weight = float(row), float(column), first_y, first_x, 0.0, 0.0
            i, j = row, column
            while dy * first_y + dx * first_x > np.cos(max_turn) and distance < rows + columns:
                step = steps[i, j]
                y, x, distance = y + step * dy, x + step * dx, distance + step
                i, j = int(np.floor(y + 0.5)), int(np.floor(x + 0.5))
                if not (0 <= i < rows and 0 <= j < columns) or weights[i, j] < max_weight:
                    break
                if occupied[i, j]:
                    if not on_line[i, j]:
                        break
                    max_weight = weights[i, j]
                    ends[row, column, side, 0], ends[row, column, side, 1] = y, x
                    ends[row, column, side, 2] = distance
                sign = 1.0 if normals[i, j, 0] * dy + normals[i, j, 1] * dx > 0 else -1.0
                dy, dx = sign * normals[i, j, 0], sign * normals[i, j, 1]
            if max_weight == 0:
                break
