"""Read a tile's points a second time, only where its patches indicate outliers or clusters."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from pipeline.spatial.boxes import Box, find_true_spans
from pipeline.spatial.cell_index import CellIndex
from pipeline.spatial.columns import WEIGHT, XYZ, X, Y, Z
from pipeline.spatial.morphology import dilate_square
from pipeline.spatial.point_arrays import MIN_BATCH_ROWS
from pipeline.surface.outliers import suspects
from pipeline.surface.outliers.noise import estimate_outlier_noise
from pipeline.surface.outliers.patches import (
    Patches,
    PatchGrid,
    compute_patch_indices,
    flag_matching_points,
    thin_points,
)
from pipeline.surface.outliers.reweighting import Suspects, compute_rejections
from pipeline.surface.outliers.suspects import CoarseStart, flag_deviating_points
from terrafit_support.jit import exact_kernel

BoxReader = Callable[[Box], Iterable[np.ndarray]]
READ_WINDOW_PATCHES = 96  # The side, in patches, of a square that is read at one time.

# Subtracting the trend plane and adding it back changes a height by less than this fraction of the plane.
RELATIVE_ROUNDING_ERROR = 1e-12
_NO_POINTS = np.empty((0, 4))


class ClusterParameters(NamedTuple):
    """The heuristics of the down-weighting of dense clusters."""

    # A cluster is a patch with this multiple of the median point count of the adjacent patches.
    min_cluster_ratio: int = 16
    # Its total weight is reduced to this multiple of that median.
    cluster_weight_ratio: int = 4
    # The lower limit of that median.
    min_typical_count: int = 4


CLUSTER_PARAMETERS = ClusterParameters()


class CriteriaSource(Protocol):
    """The fit parameters that determine the outlier criteria."""

    plane: tuple[float, float, float]
    noise: float
    requested: dict[str, Any]


class OutlierCriteria(NamedTuple):
    """The data-dependent inputs of the outlier tests. Heights are relative to the trend plane."""

    noise: float  # The default where there are too few points for a local estimate.
    plane: tuple[float, float, float] | None = None  # In the points' units. None skips the test for zeros.
    is_disabled: bool = False  # If True, no point is an outlier.
    unit: float = 0.0  # Of x and y, in map units. With zero, only the noise limits a feature's height.

    @classmethod
    def from_fit_parameters(cls, frame: CriteriaSource, unit: float) -> OutlierCriteria:
        """Return the criteria for coordinates from the origin of `frame`, in steps of `unit` map units."""
        height, slope_x, slope_y = frame.plane
        plane, is_disabled = (height, slope_x * unit, slope_y * unit), frame.requested["outliers"] == "keep"
        return cls(frame.noise, plane, is_disabled, unit)

    def flag_zeros(self, rows: np.ndarray) -> np.ndarray:
        """Return a mask of the (n, 4) `rows` whose height is zero when the trend plane is added back."""
        return _flag_zeros(rows, self.plane) if self.plane else np.zeros(len(rows), bool)


class OutlierResult(NamedTuple):
    """The outliers of a tile, and its blocks' planes."""

    outliers: np.ndarray  # Rows of (x, y, z, weight), which lose all their weight.
    planes: np.ndarray  # Fitted without the outliers.
    lost_weights: np.ndarray = _NO_POINTS  # Rows of (x, y, z, lost weight), which include the outliers.


def find_outliers(patches: Patches, read: BoxReader, criteria: OutlierCriteria) -> OutlierResult:
    """Reweight the points of `patches` by `criteria`. `read` yields the (n, 4) points in a box."""
    grid, planes, outliers, poor_points = patches.grid, patches.fit_planes(), _NO_POINTS, _NO_POINTS
    if criteria.is_disabled:
        return OutlierResult(outliers, planes)
    start = CoarseStart.from_patches(patches, planes, estimate_outlier_noise(grid, planes, criteria.noise))
    extremes = patches.get_extreme_points()
    is_searched = _mark_patches(grid, extremes[_flag_suspects(extremes, start, criteria)])
    is_first_pass = True
    while is_searched.any():
        index, points = _read_neighbourhoods(patches, read, is_searched, outliers, start, criteria)
        rejections, untested = _reweight_points(points, index, start, criteria)
        outliers = np.concatenate([outliers, found := points[rejections == 1]])
        patches.refit_planes(planes, outliers, is_searched := dilate_square(_mark_patches(grid, found)))
        # Outliers mask smaller ones in their block, and a feature masks the spikes on it. Later passes find
        # those by the blocks' planes alone.
        if is_first_pass:
            poor_points = _scale_weights(points[rejections > 0], rejections[rejections > 0])
            start, is_first_pass = start._replace(slots=np.full_like(start.slots, -1)), False
            is_searched |= _mark_patches(grid, untested[_flag_suspects(untested, start, criteria)])
    poor_points = poor_points[~flag_matching_points(grid, poor_points, outliers)]
    return OutlierResult(outliers, planes, np.concatenate([outliers, poor_points]))


def flag_outliers(points: np.ndarray, point_spacing: float, criteria: OutlierCriteria) -> np.ndarray:
    """Return a mask of the outliers by `criteria` in (n, 4) `points`, about `point_spacing` apart."""
    if criteria.is_disabled or not len(points):
        return np.zeros(len(points), bool)
    patches = Patches.empty(PatchGrid.from_extent(Box.from_points(points), point_spacing))
    patches.add_points(points)
    return flag_matching_points(
        patches.grid, points, find_outliers(patches, lambda box: [box.select(points)], criteria).outliers
    )


def compute_excess_weights(
    patches: Patches, read: BoxReader, lost_weights: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield (n, 4) points whose last column is the weight to subtract.

    That is the outliers' `lost_weights`, and most of the weight of a cluster in `patches`. `read` yields the
    points in a box.
    """
    grid, excess = patches.grid, _compute_cluster_excess(patches.counts)
    for batch in _read_patches(grid, excess > 0, read):
        yield _scale_weights(batch, excess.take(compute_patch_indices(grid, batch)))
    yield _scale_weights(lost_weights, 1 - excess.take(compute_patch_indices(grid, lost_weights)))


@exact_kernel
def _flag_zeros(rows: np.ndarray, plane: tuple[float, float, float]) -> np.ndarray:
    mask = np.empty(len(rows), np.bool_)
    for p in range(len(rows)):
        a, b, c = plane[0], plane[1] * rows[p, X], plane[2] * rows[p, Y]
        mask[p] = abs(rows[p, Z] + (a + b + c)) <= RELATIVE_ROUNDING_ERROR * (abs(a) + abs(b) + abs(c))
    return mask


def _flag_suspects(rows: np.ndarray, start: CoarseStart, criteria: OutlierCriteria) -> np.ndarray:
    """Return a mask of the `rows` that deviate from `start`, or are zeros where it has coarse planes."""
    mask = flag_deviating_points(rows, start, suspects.ROBUST_FIT_PARAMETERS)
    zeros = np.flatnonzero(criteria.flag_zeros(rows))
    mask[zeros] |= start.slots.take(compute_patch_indices(start.grid, rows[zeros])) >= 0
    return mask


def _mark_patches(grid: PatchGrid, points: np.ndarray) -> np.ndarray:
    mask = np.zeros((grid.rows, grid.columns), bool)
    mask.flat[compute_patch_indices(grid, points)] = True
    return mask


def _read_neighbourhoods(
    patches: Patches,
    read: BoxReader,
    mask: np.ndarray,
    excluded: np.ndarray,
    start: CoarseStart,
    criteria: OutlierCriteria,
) -> tuple[CellIndex, np.ndarray]:
    """Index the thinned points near the patches in `mask`, without the `excluded` ones.

    Also return the indexed points in their input order, followed by the suspects that thinning removed.
    """
    radius, thinned, surplus = suspects.ROBUST_FIT_PARAMETERS.search_radius, [_NO_POINTS], [_NO_POINTS]
    is_near = dilate_square(mask, 2) | dilate_square(mask & start.is_sparse, radius)
    for batch in _read_patches(patches.grid, is_near, read):
        rows = batch[~flag_matching_points(patches.grid, batch, excluded)] if len(excluded) else batch
        kept, removed = thin_points(patches, rows)
        thinned.append(kept)
        surplus.append(removed[_flag_suspects(removed, start, criteria)] if len(removed) else removed)
    # The first of coincident points stands for them all, so their order must not be the input's.
    points = np.concatenate(thinned)
    points = points.take(points[:, Z].argsort(), axis=0)
    return CellIndex.from_points(points, patches.grid.side), np.concatenate([points, *surplus])


def _reweight_points(
    points: np.ndarray, index: CellIndex, start: CoarseStart, criteria: OutlierCriteria
) -> tuple[np.ndarray, np.ndarray]:
    """Return `compute_rejections` for the suspects among `points`, whose neighbours are in `index`."""
    parameters = suspects.ROBUST_FIT_PARAMETERS
    indices = np.flatnonzero(_flag_suspects(points, start, criteria))
    queries, count, batches = points[indices], parameters.neighbour_count, []
    for batch in np.array_split(queries, len(queries) * count // MIN_BATCH_ROWS + 1):
        distances, rows = index.find_nearest(batch, count + 1, parameters.search_radius * index.cell_size)
        rows = np.where(distances < np.inf, rows, -1).astype(np.int32)
        batches.append(np.where(distances[:, :1] > 0, rows[:, :-1], rows[:, 1:]))
    noise = start.noise.take(compute_patch_indices(start.grid, queries))
    candidates = Suspects(indices, np.concatenate(batches), noise, criteria.flag_zeros(queries))
    return compute_rejections(points, candidates, start.grid.side, criteria.noise, criteria.unit, parameters)


def _read_patches(grid: PatchGrid, mask: np.ndarray, read: BoxReader) -> Iterator[np.ndarray]:
    """Yield the points of the patches in `mask`."""
    for row in range(0, grid.rows, READ_WINDOW_PATCHES):
        strip = mask[row : row + READ_WINDOW_PATCHES]
        squares = np.logical_or.reduceat(strip.any(axis=0), np.arange(0, grid.columns, READ_WINDOW_PATCHES))
        rows = np.flatnonzero(strip.any(axis=1)) + row
        for first, last in find_true_spans(squares):
            columns = (
                np.flatnonzero(strip[:, first * READ_WINDOW_PATCHES : last * READ_WINDOW_PATCHES].any(axis=0))
                + first * READ_WINDOW_PATCHES
            )
            for batch in read(grid.get_box(columns[0], rows[0], columns[-1] + 1, rows[-1] + 1)):
                yield batch.compress(mask.take(compute_patch_indices(grid, batch)), axis=0)


def _scale_weights(points: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return np.column_stack([points[:, XYZ], points[:, WEIGHT] * factors])


def _compute_cluster_excess(counts: np.ndarray) -> np.ndarray:
    """Return the fraction of its weight that each patch loses, given its point `counts`.

    A dense cluster would otherwise tilt the surface around it.
    """
    excess = np.zeros(counts.shape)
    rows, columns = np.nonzero(
        counts > CLUSTER_PARAMETERS.min_cluster_ratio * CLUSTER_PARAMETERS.min_typical_count
    )
    ring = [counts[rows + dy, columns + dx] for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx]
    typical_ratio = (
        np.maximum(np.median(ring, axis=0), CLUSTER_PARAMETERS.min_typical_count) / counts[rows, columns]
    )
    excess[rows, columns] = np.where(
        CLUSTER_PARAMETERS.min_cluster_ratio * typical_ratio < 1,
        1 - CLUSTER_PARAMETERS.cluster_weight_ratio * typical_ratio,
        0,
    )
    return excess
