"""The errors that the cells of a difference share, from stable ground, and the significance test on a raster.

Arrays are of cells. `change` is NaN where it was not measured, and `variances` add over an area.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from pipeline.change.kernels import significance
from pipeline.change.kernels.significance import NMAD_FACTOR, WindowScale, estimate_mode, find_change_signs
from pipeline.products.volumes.variances import sum_square_windows
from pipeline.spatial.cell_index import CellIndex
from pipeline.spatial.morphology import dilate_square
from pipeline.spatial.variogram import MAX_DEVIATIONS, Blocks, Variogram

# Half the sides of the squares whose mean change is tested, in cells. Each side is three times the last.
RADII = (1, 4, 13, 40)
# Gaps have too large a variance to show a change. So one that was found spreads by up to this many cells,
# through those that exceed this fraction of its mean nearby.
GROWTH_WIDTH, GROWTH_FRACTION = RADII[-2], 0.25
# In cells. A change fades out at its edge, below what the test can find, so it is extended by this width.
BUFFER_WIDTH = 2
# The distance, in cells, within which change affects a cell's significance.
HALO = sum(RADII) + 2 * GROWTH_WIDTH + BUFFER_WIDTH
# The test scales the cells' variances by this multiple of the largest fraction that the difference shows,
# within this range. Surveys that follow the same sections miss the same relief, which then cancels.
NUGGET_MARGIN, NUGGET_RANGE = 2.0, (0.01, 1.0)


class StableGroundParameters(NamedTuple):
    """The thresholds of the search for stable ground, which is needed only if none is given."""

    # At least this fraction of the ground is assumed to be stable.
    min_fraction: float = 1 / 3
    # Correlated errors have long tails, so a square is change only beyond this many of their deviations.
    max_excess_deviations: float = 6.0
    # In squares so wide that there are fewer than this, change cannot be told from error by its rarity.
    min_square_count: int = 30
    # The variance at such widths, with the bias, is error up to this multiple of that at shorter ranges.
    max_wide_ratio: float = 9.0


STABLE_GROUND_PARAMETERS = StableGroundParameters()


class SharedErrors(NamedTuple):
    """The errors of a difference that do not average out from cell to cell, in the store's height unit."""

    variogram: Variogram = Variogram()
    bias: float = 0.0

    @classmethod
    def from_stable_cells(cls, cells: Blocks, cell_size: float) -> SharedErrors:
        """Measure the differences in `cells`, of `cell_size` map units, which are known to be errors."""
        # A volume sums the differences, so its bias is their mean. Errors from low plants are skewed.
        centre, limit = np.median(cells.means), MAX_DEVIATIONS * cells.means.std()
        return cls(
            Variogram.fit(cells, cell_size), float(cells.means.clip(centre - limit, centre + limit).mean())
        )

    @classmethod
    def from_cells(cls, cells: Blocks, cell_size: float) -> SharedErrors | None:
        """Measure the stable ground among `cells`, of `cell_size` map units, or return None if there is none.

        Stable ground is where the commonest difference is, in cells and then in squares that double in size.
        """
        parameters = STABLE_GROUND_PARAMETERS
        threshold = significance.SIGNIFICANCE_PARAMETERS.single_threshold
        if len(cells.xy) < parameters.min_square_count:
            return cls()
        first, second = cells.find_pairs()
        noise = NMAD_FACTOR * np.median(np.abs(first.means - second.means)) / np.sqrt(2)
        _, spread = estimate_mode(cells.means, parameters.min_fraction)
        if spread > threshold * max(noise, np.sqrt(np.median(cells.variances))):
            return None
        side = cell_size
        while len((squares := cells.merge(side)).xy) >= parameters.min_square_count:
            mode, spread = estimate_mode(squares.means, parameters.min_fraction)
            # Only the ratios of the variances count. Between survey lines they can far exceed the spread.
            ratios = np.maximum(squares.variances / np.median(squares.variances), 1)
            limits = ratios * (parameters.max_excess_deviations * spread) ** 2
            is_stable = (squares.means - mode) ** 2 <= limits
            cells = cells.select(is_stable[CellIndex.from_points(cells.xy, side).find_cells(*cells.xy.T)])
            side *= 2
        variogram, bias = cls.from_stable_cells(cells, cell_size)
        is_wide = 2 * variogram.ranges >= side
        variances = np.array([1, np.median(cells.variances * cells.areas)]) @ variogram.sills
        wide_variance = variances[is_wide].sum() + bias**2
        factor = min(parameters.max_wide_ratio * variances[~is_wide].sum() / (wide_variance or 1.0), 1.0)
        return cls(
            variogram._replace(sills=variogram.sills * np.where(is_wide, factor, 1)), bias * factor**0.5
        )

    @property
    def nugget(self) -> float:
        """The factor of the cells' own variances in a test of significance."""
        return float(np.clip(NUGGET_MARGIN * self.variogram.max_ratio, *NUGGET_RANGE))

    def compute_variance_terms(self, xy: np.ndarray, areas: np.ndarray) -> tuple[float, float]:
        """Return the variance of the mean over blocks at `xy` (n, 2) with `areas` (n,), without the bias.

        It is a constant, plus a factor times the variance of the cells' independent errors.
        """
        constant, relative = self.variogram.integrate(xy, areas)
        return constant, relative * areas.sum()


def compute_change_signs(
    change: np.ndarray, variances: np.ndarray, errors: SharedErrors, cell_size: float
) -> np.ndarray:
    """Return 1 where `change` is significantly positive, -1 where significantly negative, and otherwise 0.

    `variances` has the shape of `change`, whose cells are `cell_size` map units wide and share `errors`.
    """
    is_measured = np.isfinite(change)
    (cell_variance, cell_factor), *window_terms = (
        errors.compute_variance_terms(np.zeros((1, 2)), np.array([((2 * radius + 1) * cell_size) ** 2]))
        for radius in (0, *RADII)
    )
    nugget = errors.nugget
    cell_factor += nugget
    deviations = np.sqrt(np.where(is_measured, cell_factor * variances + cell_variance + errors.bias**2, 0.0))
    scales = [
        WindowScale(partial(_sum_windows, radius), (nugget + factor) / cell_factor, variance + errors.bias**2)
        for radius, (variance, factor) in zip(RADII, window_terms, strict=True)
    ]
    signs = find_change_signs(np.where(is_measured, change, 0.0), deviations, scales)
    for sign in (1, -1):
        if not (is_changed := signs == sign).any():
            continue
        totals, counts = _sum_windows(GROWTH_WIDTH, np.where(is_changed, sign * change, 0.0), is_changed)
        is_candidate = (signs == 0) & (sign * change * counts > GROWTH_FRACTION * totals)
        for _ in range(GROWTH_WIDTH):
            is_changed |= dilate_square(is_changed) & is_candidate
        signs[is_changed] = sign
    neighbours = dilate_square(signs > 0, BUFFER_WIDTH).astype(np.int8) - dilate_square(
        signs < 0, BUFFER_WIDTH
    )
    return np.where(is_measured & (signs == 0), neighbours, signs)


def _sum_windows(radius: int, *arrays: np.ndarray) -> list[np.ndarray]:
    return [sum_square_windows(values, radius) for values in arrays]
