"""Choosing the lattice spacing, smoothing and tension by held-out points and by the variogram.

Lengths are in units of the cell size or the point spacing, whichever is larger. Errors in small
windows are noisy, so each search starts at a default and moves only for a significant gain.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.spatial.cell_index import CellIndex, compute_centroids
from pipeline.spatial.columns import XY, XYZ, Z
from pipeline.spatial.planes import fit_trend_plane
from pipeline.spatial.variogram import compute_correlations
from pipeline.surface.lattice.kernels.assembly import Block
from pipeline.surface.lattice.kernels.basis import evaluate_basis
from pipeline.surface.lattice.kernels.penalty import Penalty
from pipeline.surface.lattice.kernels.reducer import solve_block
from pipeline.surface.lattice.kernels.regularization import (
    CoarseEstimates,
    Regularization,
    fit_coarse_estimates,
)
from pipeline.surface.lattice.kernels.stencil import INNER
from pipeline.surface.outliers.search import OutlierCriteria, flag_outliers


class TuningParameters(NamedTuple):
    """The thresholds of cross-validation. They are heuristics, checked on the files of docs/accuracy.md."""

    # The candidate values.
    spacings: tuple[float, ...] = (0.5, 0.7, 1.0, 2.0)
    smoothings: tuple[float, ...] = (0.0006, 0.002, 0.006, 0.02, 0.06, 0.2, 0.6, 2.0, 6.0, 20.0)
    tensions: tuple[float, ...] = (0.00001, 0.0001, 0.001, 0.01, 0.1, 1.0)
    # The minimum tension towards the trend. Relief that the trend lacks decays in 1 / √this = 7 spacings.
    min_tension: float = 0.02
    # Survey lines disagree where they cross, and a stiff plate would extrapolate those steps into the gaps.
    line_smoothing: float = 0.06
    line_tension: float = 1.0
    line_gap_tension: float = 0.1
    # The maximum number of windows in a mosaic.
    max_windows: int = 9
    # The fraction of the points that are held out singly.
    hold_out_fraction: float = 0.2
    # The held-out discs cover 30% of a window.
    disc_radius: float = 5.5
    disc_pitch: float = 18.0
    # Windows lie this far apart on one lattice. They affect each other's edges, which are not scored.
    window_gap: float = 5.0
    edge_width: float = 1.5
    # The minimum point counts of a mosaic and of a window.
    min_points: int = 100
    min_window_points: int = 30
    # The variogram is fitted to the means of this many cells a side, which are as wide as the gaps, and to as
    # many cells that are `variogram_cell_ratio` times smaller.
    variogram_cells: int = 7
    variogram_cell_ratio: int = 4
    # The minimum gains in log RMS error, beyond their standard error, that justify a step.
    min_point_gain: float = 0.002
    min_disc_gain: float = 0.05
    # The tolerance of the solves, as a fraction of the noise. It is below the fit's, since the trials'
    # errors differ by less than a percent.
    relative_tolerance: float = 0.02


TUNING_PARAMETERS = TuningParameters()


class Hyperparameters(NamedTuple):
    """A lattice spacing, a smoothing and a tension.

    The smoothing and the tension refer to a lattice of spacing 1, so their meaning is independent of
    `spacing`.
    """

    spacing: float = 1.0
    smoothing: float = 0.006
    tension: float = 0.001

    def to_penalty(self) -> Penalty:
        """Return the penalty on a lattice of this spacing."""
        return Penalty(self.smoothing, self.tension).coarsen(self.spacing)


class Mosaic(NamedTuple):
    """Windows of points, laid side by side, since one solve is much quicker than many small ones."""

    points: np.ndarray  # rows of (x, y, z, weight)
    hashes: np.ndarray
    window: np.ndarray  # The index of each point's window.
    inner: np.ndarray  # whether a point is clear of its window's edges
    disc: np.ndarray  # the index of the held-out disc that a point is in, or -1

    @classmethod
    def from_windows(cls, windows: Sequence[np.ndarray], side: float) -> Mosaic | None:
        """Arrange `windows` in a grid, or return None if they have too few points.

        Each window has rows of (x, y, z, hash), with x and y from 0 to `side`.
        """
        windows = [window for window in windows if len(window) >= TUNING_PARAMETERS.min_window_points]
        if sum(map(len, windows)) < TUNING_PARAMETERS.min_points:
            return None
        # If there are few windows they are repeated, and each copy holds out different points and discs.
        copy_count = min(
            max(TUNING_PARAMETERS.max_windows // len(windows), 1),
            round(1 / TUNING_PARAMETERS.hold_out_fraction),
        )
        phases = np.repeat(np.arange(copy_count) / copy_count, sum(map(len, windows)))
        windows = list(windows) * copy_count
        rows, column_count = np.concatenate(windows), math.isqrt(len(windows))
        window_indices = np.repeat(np.arange(len(windows)), [len(window) for window in windows])
        x, y, z, hashes = rows.T
        a, b, c = np.array([fit_trend_plane(window) for window in windows])[window_indices].T
        north, east = np.multiply(divmod(window_indices, column_count), side + TUNING_PARAMETERS.window_gap)
        squares, offsets = np.divmod(
            rows[:, XY] - side / 2 + (2 + phases[:, None] * (1, 2) % 1) * TUNING_PARAMETERS.disc_pitch,
            TUNING_PARAMETERS.disc_pitch,
        )
        discs = (25 * window_indices + squares @ (1, 5)).astype(int)
        return cls(
            np.column_stack([x + east, y + north, z - a - b * x - c * y, np.ones(len(rows))]),
            (hashes + phases) % 1,
            window_indices,
            np.maximum(np.abs(x - side / 2), np.abs(y - side / 2)) < side / 2 - TUNING_PARAMETERS.edge_width,
            np.where(
                np.hypot(*(offsets - TUNING_PARAMETERS.disc_pitch / 2).T) < TUNING_PARAMETERS.disc_radius,
                discs,
                -1,
            ),
        )

    def remove_outliers(self, point_spacing: float, noise: float) -> Mosaic:
        """Return the mosaic without the outliers for this `point_spacing` and `noise`."""
        is_inlier = ~flag_outliers(self.points, point_spacing, OutlierCriteria(noise))
        return Mosaic(*(column[is_inlier] for column in self))


class HeldOutFits:
    """Fits of a mosaic without some of its points, and their errors at those points."""

    def __init__(self, mosaic: Mosaic, groups: np.ndarray, noise: float) -> None:
        """`groups` is -1 for a fitted point. Held-out points are scored in groups of equal weight."""
        is_held_out = groups >= 0
        self.fitted, self.held = mosaic.points[~is_held_out], mosaic.points[is_held_out & mosaic.inner]
        self.groups, self.noise = groups[is_held_out & mosaic.inner], noise
        self.extent = mosaic.points[:, XY].max(axis=0)
        self._lattices: dict[float, tuple[Block, CoarseEstimates]] = {}
        self._errors: dict[Hyperparameters, np.ndarray] = {}

    def compute_gain(self, old: Hyperparameters, new: Hyperparameters) -> tuple[float, float]:
        """Return the mean decrease in log RMS error from `old` to `new`, and its standard error."""
        if not len(self.fitted) or not len(self.held):
            return 0.0, math.inf
        self._errors |= {
            choice: self._compute_log_errors(choice) for choice in (old, new) if choice not in self._errors
        }
        gains = self._errors[old] - self._errors[new]
        # Rounded, so that rounding errors break no ties.
        return round(gains.mean(), 6), round(gains.std() / math.sqrt(max(len(gains) - 1, 1)), 6)

    def _compute_log_errors(self, choice: Hyperparameters) -> np.ndarray:
        penalty, tolerance = choice.to_penalty(), TUNING_PARAMETERS.relative_tolerance * self.noise
        if choice.spacing not in self._lattices:
            columns, rows = (self.extent / choice.spacing).astype(int) + 4
            block = Block.zeros(rows, columns)
            block.add_points(self.fitted / (choice.spacing, choice.spacing, 1, 1))
            self._lattices[choice.spacing] = (
                block,
                fit_coarse_estimates(block, penalty, Regularization(self.noise, tolerance)),
            )
        block, estimates = self._lattices[choice.spacing]
        solution = solve_block(
            Block.from_sum([block]), penalty, tolerance, estimates.anisotropy, start=estimates.start
        )
        estimates.start[INNER] = solution.coefficients  # The next trial's settings are one step away.
        x, y, z, _ = self.held.T
        errors = evaluate_basis(solution.coefficients, x / choice.spacing, y / choice.spacing) - z
        counts = np.bincount(self.groups)
        squares = np.bincount(self.groups, errors**2)[counts > 0] / counts[counts > 0]
        return np.log(squares + tolerance**2) / 2


def tune_on_points(
    mosaic: Mosaic,
    start: Hyperparameters,
    noise: float,
    spacings: Sequence[float],
    min_refinement_gain: float,
) -> Hyperparameters:
    """Select the smoothing and then one of `spacings`, from `start`, on single held-out points of `mosaic`.

    `noise` is in height units. `min_refinement_gain` is the gain that twice as many centres must bring.
    """
    fits = _hold_out_points(mosaic, noise)
    choice = _search_values(
        start,
        "smoothing",
        TUNING_PARAMETERS.smoothings,
        _make_gain_test(fits, TUNING_PARAMETERS.min_point_gain),
    )

    def is_worth_cost(old: Hyperparameters, new: Hyperparameters) -> bool:
        gain, standard_error = fits.compute_gain(old, new)
        return standard_error < math.inf and gain > min_refinement_gain * 2 * math.log2(
            old.spacing / new.spacing
        )

    return _search_values(choice, "spacing", spacings, is_worth_cost)


def tune_on_lines(
    mosaic: Mosaic,
    start: Hyperparameters,
    noise: float,
    spacings: Sequence[float],
    min_refinement_gain: float,
) -> Hyperparameters:
    """Tune as `tune_on_points` does, but on discs first, since single points on a line do not test the gaps.

    Single points do show detail along the lines, so they may then change the smoothing and the spacing.
    """
    disc_fits, point_fits = HeldOutFits(mosaic, mosaic.disc, noise), _hold_out_points(mosaic, noise)
    is_better = _make_gain_test(disc_fits, 2 * TUNING_PARAMETERS.min_disc_gain)
    tensions = [
        tension for tension in TUNING_PARAMETERS.tensions if tension >= TUNING_PARAMETERS.min_tension / 2
    ]
    choice = _search_values(
        _search_values(start, "tension", tensions, is_better),
        "smoothing",
        TUNING_PARAMETERS.smoothings,
        is_better,
    )
    improves_detail = _make_gain_test(point_fits, 2 * min_refinement_gain)
    choice = _search_values(choice, "smoothing", TUNING_PARAMETERS.smoothings, improves_detail)
    return _search_values(
        choice, "spacing", [spacing for spacing in spacings if spacing <= start.spacing], improves_detail
    )


def estimate_gap_tension(
    windows: Sequence[np.ndarray], cell_size: float, noise: float, default: float
) -> float:
    """Return the tension whose variogram best explains the relief of `windows` at the scale of `cell_size`.

    Each window has rows of (x, y, z, hash), with x and y from 0 to `variogram_cells` times `cell_size`. Those
    that are planar within `noise`, in height units, are ignored. A log-likelihood per cell is a log RMS error
    of prediction. The `default` changes only for a significant gain in it, which the large cells share.
    """
    ratio = TUNING_PARAMETERS.variogram_cell_ratio
    lowest, *_, highest = np.log10(TUNING_PARAMETERS.tensions)
    # Two values for each factor of ten. The highest was no better in gaps, and smooths the points more.
    tensions = np.append(default, 10 ** np.arange(lowest, highest, 0.5))
    small_size, side = cell_size / ratio, TUNING_PARAMETERS.variogram_cells * cell_size
    gain_sums, cell_counts = np.zeros((2, len(tensions))), np.zeros(2)
    for window in windows:
        means = _compute_interquartile_means(window, small_size)
        central_means = means[(np.abs(means[:, XY] - side / 2) < side / ratio / 2).all(axis=1)]
        scales = (central_means, small_size), (compute_centroids(means, cell_size)[0], cell_size)
        for scale, (cells, size) in enumerate(scales):
            if (
                len(cells) > TUNING_PARAMETERS.variogram_cells
                and np.std(cells[:, Z] - cells[:, XY] @ fit_trend_plane(cells)[1:]) > noise
            ):
                likelihoods = _compute_log_likelihoods(cells / (size, size, 1), tensions * size**2)
                gain_sums[scale] += len(cells) * (likelihoods - likelihoods[0])
                cell_counts[scale] += len(cells)
    if not cell_counts.any():
        return default
    best = gain_sums.sum(axis=0).round(4).argmax()  # Rounding errors then break no ties.
    min_gain = TUNING_PARAMETERS.min_disc_gain / 2 + 1 / math.sqrt(2 * cell_counts.sum())
    gains = gain_sums[:, best]
    is_significant = gains.sum() > min_gain * cell_counts.sum() and gains[1] >= min_gain * cell_counts[1]
    return float(tensions[best]) if is_significant else default


def _compute_interquartile_means(window: np.ndarray, cell_size: float) -> np.ndarray:
    """Return the mean (x, y, z) of the middle half by height of each cell of `window`, to omit outliers."""
    # The hashes break ties in height, and the index keeps that order within each cell.
    index = CellIndex.from_points(window[np.lexsort((window[:, -1], window[:, Z])), XYZ], cell_size)
    counts = np.repeat(index.counts, index.counts)
    ranks = np.arange(len(window)) - np.repeat(index.starts[:-1], index.counts)
    is_central = np.minimum(ranks, counts - 1 - ranks) >= (counts + 1) // 4
    return compute_centroids(index.points[is_central], cell_size)[0]


def _compute_log_likelihoods(means: np.ndarray, tensions: np.ndarray) -> np.ndarray:
    """Return the log-likelihood per cell of `means` (n, 3) of unit cells, for each of `tensions`.

    The penalty with tension t is the prior of a field with the spectrum 1 / (k⁴ + t k²). That is a sum of
    Gaussian covariances, whose sill at range r is (1 - exp(-t r² / 2)) / t. The plane and the variance
    are free.
    """
    xy, ranges = means[:, XY] - means[:, XY].mean(axis=0), 2.0 ** np.arange(-2, 6)
    correlations = compute_correlations(ranges, ((xy[:, None] - xy) ** 2).sum(axis=2), np.array(2.0))
    sills = -np.expm1(-np.outer(tensions, ranges**2 / 2)) / tensions[:, None]
    contrasts = np.linalg.qr(np.column_stack([np.ones(len(xy)), xy]), "complete")[0][:, 3:]
    covariances = contrasts.T @ np.tensordot(sills, correlations, (1, 2)) @ contrasts
    differences = contrasts.T @ means[:, Z]
    roots = np.linalg.cholesky(covariances)
    # Forward substitution, for all tensions at once.
    innovations = np.zeros(roots.shape[:2])
    for row, difference in enumerate(differences):
        innovations[:, row] = (difference - np.vecdot(roots[:, row], innovations)) / roots[:, row, row]
    squares = np.vecdot(innovations, innovations)
    return np.asarray(-np.log(squares) / 2 - np.log(roots.diagonal(0, 1, 2)).mean(axis=1))


def _hold_out_points(mosaic: Mosaic, noise: float) -> HeldOutFits:
    return HeldOutFits(
        mosaic, np.where(mosaic.hashes < TUNING_PARAMETERS.hold_out_fraction, mosaic.window, -1), noise
    )


def _make_gain_test(fits: HeldOutFits, min_gain: float) -> Callable[[Hyperparameters, Hyperparameters], bool]:
    def is_significant(old: Hyperparameters, new: Hyperparameters) -> bool:
        gain, standard_error = fits.compute_gain(old, new)
        return gain > min_gain + standard_error

    return is_significant


def _search_values(
    start: Hyperparameters,
    name: str,
    values: Sequence[float],
    is_better: Callable[[Hyperparameters, Hyperparameters], bool],
) -> Hyperparameters:
    """Step the field `name` of `start` up through `values` while `is_better` holds, or else down."""
    start_index = values.index(getattr(start, name))
    for candidates in (values[start_index + 1 :], values[:start_index][::-1]):
        choice = start
        for value in candidates:
            if not is_better(choice, step := choice._replace(**{name: value})):
                break
            choice = step
        if choice != start:
            return choice
    return start
