"""The variogram of a field that is known by its means over blocks, and the variance of its mean over an area.

The covariance at distance h is Σ sill exp(-h² / 2 range²), over ranges that double. A second such sum scales
with the intensity, which is a block's independent variance times its area, since rough or sparsely measured
ground also has larger correlated errors. A block is treated as a Gaussian weight of the same effective area,
so the covariance of any two blocks has a closed form.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import nnls

from pipeline.spatial.cell_index import CellIndex

MAX_SAMPLED_BLOCKS = 1000  # at each size, which gives its semivariance to about 3%
# Differences are clipped to this many standard deviations, and an excess needs as many standard errors.
MAX_DEVIATIONS = 3.0
ITERATION_COUNT = 12  # Each reweighting can raise a variance by MAX_DEVIATIONS², so this spans any ratio.


class Blocks(NamedTuple):
    """The means of a field over n disjoint areas. Lengths are in map units."""

    xy: np.ndarray  # (n, 2), the centroids
    areas: np.ndarray
    means: np.ndarray
    variances: np.ndarray  # of the part of each mean's error that no other block shares

    @classmethod
    def concatenate(cls, parts: Sequence[Blocks]) -> Blocks:
        """Return the blocks of all `parts`, in order."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, rows: np.ndarray | slice) -> Blocks:
        """Return the blocks that `rows`, a mask or an index, selects."""
        return Blocks(*(column[rows] for column in self))

    def merge(self, side: float) -> Blocks:
        """Return one block for each square of `side` that contains centroids."""
        squares = CellIndex.from_points(self.xy, side).find_cells(*self.xy.T)
        areas = np.bincount(squares, self.areas)
        weights = self.areas / areas[squares]
        x, y, means, variances = (
            np.bincount(squares, weights * values)
            for values in (*self.xy.T, self.means, weights * self.variances)
        )
        return Blocks(np.column_stack([x, y]), areas, means, variances)

    def find_pairs(self) -> tuple[Blocks, Blocks]:
        """Return both sides of distinct pairs: a bounded sample of blocks, and the four nearest to each."""
        queries = np.arange(0, len(self.xy), len(self.xy) // MAX_SAMPLED_BLOCKS + 1)
        _, nearest = CellIndex.from_points(self.xy).find_nearest(self.xy[queries], min(5, len(self.xy)))
        pairs = np.stack(np.broadcast_arrays(queries[:, None], nearest[:, 1:]), axis=-1).reshape(-1, 2)
        first, second = np.unique(np.sort(pairs), axis=0).T
        return self.select(first), self.select(second)


class Variogram(NamedTuple):
    """The correlated part of a field. The default has none."""

    ranges: np.ndarray = np.empty(0)  # (k,), in map units
    sills: np.ndarray = np.empty((2, 0))  # (2, k): the variance at each range, and that per unit of intensity
    # The largest ratio of the observed variance to the blocks' own, at any size of block.
    max_ratio: float = 1.0

    @classmethod
    def fit(cls, cells: Blocks, cell_size: float) -> Variogram:
        """Fit what the `variances` of `cells` leave unexplained of the differences between their `means`.

        The cells are merged into squares that double from `cell_size`, and neighbours are compared at each
        size. Averaging shows a weak, wide correlation that the noise of single cells would hide. A size adds
        a range only if its differences are significantly larger than `variances` predict.
        """
        ranges, pairs, mean_ratios = [], [], []
        while len((cells := cells.merge(2 * cell_size)).xy) > 1:
            pairs.append(cells.find_pairs())
            first, second = pairs[-1]
            ratios = (first.means - second.means) ** 2 / (first.variances + second.variances)
            mean_ratios.append(np.minimum(ratios, MAX_DEVIATIONS**2).mean())
            # About half the pairs are independent, and each ratio has a variance of 2.
            if mean_ratios[-1] > 1 + 2 * MAX_DEVIATIONS / np.sqrt(len(ratios)):
                ranges.append(cell_size)
            cell_size *= 2
        if not ranges:
            return cls(max_ratio=max(mean_ratios, default=1.0))
        first, second = map(Blocks.concatenate, zip(*pairs, strict=True))
        covary = partial(_compute_covariances, np.array(ranges))
        design = covary(first, first) + covary(second, second) - 2 * covary(first, second)
        design = design.reshape(len(design), -1)
        squares = (first.means - second.means) ** 2
        expected = independent = first.variances + second.variances
        for _ in range(ITERATION_COUNT):
            excess = np.minimum(squares, MAX_DEVIATIONS**2 * expected) - independent
            weighted = design / expected[:, None]
            norms = np.linalg.norm(weighted, axis=0)
            sills = nnls(weighted / norms, excess / expected)[0] / norms
            expected = independent + design @ sills
        return cls(np.array(ranges), sills.reshape(2, -1), max(mean_ratios))

    def integrate(self, xy: np.ndarray, areas: np.ndarray) -> np.ndarray:
        """Return the variance of the mean over blocks with centroids `xy` (n, 2) and `areas` (n,).

        The result has a constant part, and a part to multiply by the mean intensity.
        """
        weights = areas / areas.sum()
        squared_distances = ((xy[:, None] - xy) ** 2).sum(axis=2)
        correlations = compute_correlations(self.ranges, squared_distances, areas[:, None] + areas)
        return np.asarray(self.sills @ np.einsum("i,j,ijk->k", weights, weights, correlations))


def _compute_covariances(ranges: np.ndarray, first: Blocks, second: Blocks) -> np.ndarray:
    """Return the covariance of each pair of blocks per unit of each sill, of shape (n, 2, k)."""
    squared_distances = ((first.xy - second.xy) ** 2).sum(axis=1)
    correlations = compute_correlations(ranges, squared_distances, first.areas + second.areas)
    intensities = np.sqrt(first.variances * first.areas * second.variances * second.areas)
    return np.stack([correlations, intensities[:, None] * correlations], axis=1)


def compute_correlations(
    ranges: np.ndarray, squared_distances: np.ndarray, area_sums: np.ndarray
) -> np.ndarray:
    """Return the covariance of the means of pairs of blocks, per unit sill, with a last axis of `ranges`.

    A pair has the `squared_distances` between its centroids and the `area_sums` of its blocks, in one unit.
    """
    widths = ranges**2 + area_sums[..., None] / (4 * np.pi)
    return np.asarray(ranges**2 / widths * np.exp(-squared_distances[..., None] / (2 * widths)))
