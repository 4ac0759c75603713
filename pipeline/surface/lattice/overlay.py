"""The overlap of zones: which points each zone is fitted to, and the coarser surface that it corrects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pipeline.change.active_points import ActivePoints
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import WEIGHT, XY, X, Y, Z
from pipeline.spatial.sampling import compute_content_digest, hash_positions
from pipeline.spatial.tiling import Window
from pipeline.store.fit_record import FitParameters
from pipeline.store.keys import compute_key
from pipeline.surface.lattice.kernels.basis import evaluate_basis, heights_to_coefficients
from pipeline.surface.lattice.kernels.quadtree import Region
from pipeline.surface.lattice.kernels.tiling import (
    LEVEL_RATIO,
    find_support_nodes,
    to_basis_coordinates,
)
from pipeline.surface.lattice.term import Lattice

# Under a finer zone, points are thinned to this multiple of the lattice's typical density. More would only
# make it oscillate about detail that it cannot represent.
THINNED_DENSITY = 4.0
MAX_THINNED_WEIGHT = 4.0  # The maximum weight of a thinned point, for the same reason.
# A cell with this few points may contain none of the finer zone's, so it is not thinned.
MAX_UNTHINNED_COUNT = 2
# The maximum ratio of two zones' spacings at which `remove_ripple` applies. It is a heuristic.
MAX_RIPPLE_RATIO = 6.0
# All tiles hash positions from one corner, so that adjacent tiles keep the same points.
_HASH_BOX = Box(0, 0, 1e3, 1e3)


@dataclass(frozen=True)
class ZoneOverlay:
    """A zone's relation to the other zones. Rows and boxes are in the lattice units of `frame`."""

    frame: FitParameters
    region: Region | None = None  # The cells that the zone covers, or None for the whole plane.
    finer: tuple[Region, ...] = ()  # The regions of the finer zones, from coarse to fine.
    below: Lattice | None = None  # The surface of the coarser zones, if there are any.

    @cached_property
    def key(self) -> str:
        """A hash of the inputs of the zone's tiles, other than their fit parameters and points."""
        regions = [
            compute_content_digest(region.to_rows()) for region in (self.region, *self.finer) if region
        ]
        return compute_key(regions, self.below and [zone.model_dump() for zone in self.below.zones])

    @property
    def coarse_levels(self) -> int:
        """The number of coarse levels that fit within half the spacing of the coarsest zone's lattice."""
        assert self.below is not None
        ratio = self.below.zones[0].frame.spacing / self.frame.spacing
        return max(int(np.log(ratio / 2) / np.log(LEVEL_RATIO)), 0)

    def clip(self, box: Box) -> ZoneOverlay:
        """Return the overlay within `box`. Gaps too small for the coarser zone to resolve join the region."""
        box, region = box.scale(self.frame.spacing), None
        if self.region and self.below:
            buffered_box = box.buffer(self.region.side)  # `contains_interior` tests one cell beyond the box.
            region = self.region.close_gaps(buffered_box, 2 * self.below.zones[-1].frame.spacing)
        return replace(self, region=region, finer=tuple(finer.clip(box) for finer in self.finer))

    def covers(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return a mask of the positions (`x`, `y`) in the zone's region."""
        return self._find_cells(self.region, x, y) >= 0 if self.region else np.ones(len(x), bool)

    def contains_interior(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return a mask of the positions (`x`, `y`) in the region, excluding its margin of one cell."""
        step = self.region.side / self.frame.spacing if self.region else 0.0
        return np.all([self.covers(x + dx, y + dy) for dx in (-step, step) for dy in (-step, step)], axis=0)

    def select_uncovered(self, rows: np.ndarray) -> np.ndarray:
        """Return the `rows` that no finer zone covers."""
        for region in self.finer:
            rows = rows[self._find_cells(region, rows[:, X], rows[:, Y]) < 0]
        return rows

    def select_fitted(self, rows: np.ndarray) -> np.ndarray:
        """Return the `rows` in the zone's region, thinned under finer zones."""
        rows = rows.compress(self.covers(rows[:, X], rows[:, Y]), axis=0)
        fractions = np.ones(len(rows))
        for region in self.finer:
            cell_indices = self._find_cells(region, rows[:, X], rows[:, Y])
            counts = region.counts[cell_indices[cell_indices >= 0]]
            target_count = THINNED_DENSITY * (region.side / self.frame.point_spacing) ** 2
            rows[cell_indices >= 0, WEIGHT] = np.minimum(rows[cell_indices >= 0, WEIGHT], MAX_THINNED_WEIGHT)
            fractions[cell_indices >= 0] = np.where(
                counts > MAX_UNTHINNED_COUNT, target_count / np.maximum(counts, 1), 1
            )
        return rows.compress(hash_positions(rows, _HASH_BOX) < fractions, axis=0) if self.finer else rows

    def evaluate_coarser_zones(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the coarser zones' heights above the trend plane at (`x`, `y`)."""
        assert self.below is not None
        return self.below.evaluate_detrended(
            *(axis * self.frame.spacing / self.below.frame.spacing for axis in (x, y))
        )

    def compute_coarser_coefficients(self, window: Window) -> np.ndarray:
        """Return the coarser zones' surface as coefficients of this zone's finest lattice in `window`."""
        assert self.below is not None
        ratio = self.frame.spacing / self.below.frame.spacing
        v, u = (np.arange(nodes.start, nodes.stop) for nodes in window.buffer(1).ranges)
        return heights_to_coefficients(
            self.below.evaluate_detrended_grid(u * ratio, v * ratio, np.ones((len(v), len(u)), bool))
        )

    def remove_ripple(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` less the part of the coarser surface that this zone's lattice cannot represent.

        The final surface includes that part, so a fit to unadjusted heights would have it as a residual.
        """
        assert self.below is not None
        # The ripple falls with the square of the spacing, and soon does not justify a pass over the points.
        if not len(rows) or self.below.zones[-1].frame.spacing > MAX_RIPPLE_RATIO * self.frame.spacing:
            return rows
        window, (x, y), rows = find_support_nodes(Box.from_points(rows)), rows[:, XY].T.copy(), rows.copy()
        rows[:, Z] -= self.evaluate_coarser_zones(x, y) - evaluate_basis(
            self.compute_coarser_coefficients(window), *to_basis_coordinates(window, x, y)
        )
        return rows

    def _find_cells(self, region: Region, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return region.find_cells(x * self.frame.spacing, y * self.frame.spacing)


@dataclass(frozen=True)
class ZonePoints:
    """The points that one of a zone's finest tiles is fitted to."""

    active_points: ActivePoints
    overlay: ZoneOverlay

    def read_batches(self, box: Box) -> Iterator[np.ndarray]:
        """Yield the selected rows of (x, y, z, weight) in `box`."""
        return (
            rows
            for rows in map(self.overlay.select_fitted, self.active_points.read_batches(box))
            if len(rows)
        )

    def split(self, count: int) -> Sequence[ZonePoints]:
        """Return up to `count` partitions of the points."""
        return [replace(self, active_points=partition) for partition in self.active_points.split(count)]
