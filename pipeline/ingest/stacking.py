"""Detection of vegetation and buildings in points without classes, from a sample of a survey."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.ingest.spills import (
    MULTIPLICITY,
    Spill,
    SpilledSurvey,
    find_intersecting_spills,
    read_points_in_box,
    read_spill,
)
from pipeline.runtime.engine import Engine
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY, XYZ, X, Y, Z
from pipeline.spatial.labelling import label_components
from pipeline.spatial.local_statistics import compute_residuals
from pipeline.spatial.morphology import dilate_square, erode_square
from pipeline.spatial.sampling import sample_by_hash
from pipeline.spatial.tiling import BLOCK_SIDE, TileGrid, Window
from pipeline.store.files import Files


class StackingParameters(NamedTuple):
    """The thresholds of the tests for stacked points and for roofs."""

    # After the local slope is removed, a stacked point has a neighbour at least `min_drop` metres below it,
    # at a gradient of at least `min_gradient`. Both are heuristics: taller than boulders and survey noise,
    # and steeper than scree.
    min_drop: float = 2.0
    min_gradient: float = 1.5
    neighbour_count: int = 6
    # The lower point must be level with at least this many of its neighbours.
    min_level_neighbour_count: int = 2
    # Scatter is noise if its two tails differ by less than `max_skew` of their span, and that span exceeds
    # `min_tail_ratio` interquartile ranges. A normal distribution has 0 and 3.0, and a uniform one 0 and 1.9.
    max_skew: float = 0.1
    min_tail_ratio: float = 2.7
    # Noise also requires the 80th percentile of the patches' scatter to be below this multiple of the 20th.
    max_scatter_ratio: float = 2.0
    # The stacked fraction that indicates vegetation. The ground alone of 13 public clouds gave at most 0.031,
    # and the ten of them with woods or towns gave 0.07 to 0.22.
    min_stacked_fraction: float = 0.06
    # The full test runs only if a screening test on a few patches finds at least this fraction.
    min_screening_fraction: float = 0.01
    # The points per patch, and the patches per test. All are heuristics: screening takes milliseconds.
    patch_size: int = 48
    screening_patch_count: int = 24
    full_patch_count: int = 256
    # Fewer roofs than this may be a wreck, a caisson or a mesa, which must stay in the terrain.
    min_roof_count: int = 3


STACKING_PARAMETERS = StackingParameters()


def compute_stacked_fraction(patches: np.ndarray) -> float:
    """Return the fraction of the points in `patches` that lie steeply above a neighbour.

    `patches` has shape (patches, points, 3), in metres. Noise of any size is symmetric about the terrain, and
    gives 0.
    """
    parameters = STACKING_PARAMETERS
    if patches.shape[1] <= 2 * parameters.neighbour_count:
        return 0.0
    centred = patches - patches.mean(axis=1, keepdims=True)
    xy, heights = centred[..., XY], centred[..., Z]
    residuals, _ = compute_residuals(patches)
    if np.ptp(residuals, axis=1).max() < parameters.min_drop:
        return 0.0
    low_tail, lower_quartile, median, upper_quartile, high_tail = np.percentile(
        residuals, [2, 25, 50, 75, 98]
    )
    span = high_tail - low_tail
    if (
        abs(high_tail + low_tail - 2 * median) < parameters.max_skew * span
        and _has_uniform_scatter(residuals)
        and (span > parameters.min_tail_ratio * (upper_quartile - lower_quartile))
    ):
        return 0.0
    distances = np.linalg.norm(xy[:, :, None] - xy[:, None], axis=-1)
    is_near = (
        distances
        <= np.partition(distances, parameters.neighbour_count, axis=-1)[..., parameters.neighbour_count, None]
    )
    min_drops = np.maximum(parameters.min_drop, parameters.min_gradient * distances)
    drops = np.minimum(*(z[:, :, None] - z[:, None] for z in (residuals, heights)))
    # A pit is below all its neighbours, so the lower point must be level with several others.
    is_level = is_near & (np.abs(drops) < parameters.min_drop / 2)
    is_on_surface = is_level.sum(axis=-1) > parameters.min_level_neighbour_count
    return float((is_near & is_on_surface[:, None] & (drops > min_drops)).any(axis=-1).mean())


def _has_uniform_scatter(residuals: np.ndarray) -> bool:
    """Return whether all patches have similar `residuals`, as noise causes and vegetation does not."""
    low_scatter, high_scatter = np.percentile(residuals.std(axis=1), [20, 80])
    return bool(high_scatter < STACKING_PARAMETERS.max_scatter_ratio * low_scatter)


def count_roofs(heights: np.ndarray, wall_height: float) -> int:
    """Return the number of surfaces in the raster `heights` that have a wall below nearly all their boundary.

    A wall is a step of over `wall_height` between adjacent cells. Empty cells are NaN.
    """
    heights = np.pad(np.where(np.isnan(heights), erode_square(heights), heights), 1, constant_values=np.nan)
    is_above, is_below = (
        np.fmax(*(sign * (heights - select(heights, 1, (axis,))) for axis in (0, 1))) > wall_height
        for sign, select in ((1, erode_square), (-1, dilate_square))
    )
    is_boundary = is_above | is_below | np.isnan(heights)
    labels, count = label_components(~is_boundary)
    # A roof is at least five cells wide inside its walls, which a container or a boulder is not.
    is_wide = np.bincount(labels[erode_square(~is_boundary, 2)], minlength=count + 1) > 0
    adjacent_labels = dilate_square(labels.astype(np.float32))[is_boundary].astype(int)
    balances = np.bincount(adjacent_labels, np.where(is_above[is_boundary], 1, -4), count + 1)
    return int(np.count_nonzero(is_wide & (balances > 0)))


def has_land_cover(engine: Engine, survey: SpilledSurvey, spills: Sequence[Spill]) -> bool:
    """Return whether the points in `spills` of `survey` include vegetation or buildings."""
    extent = Box.union(np.array([spill.extent for spill in spills]))
    if sum(spill.size for spill in spills) < STACKING_PARAMETERS.patch_size or not extent.longer_side:
        return False
    return _has_stacked_points(engine, survey, spills, extent) or _has_roofs(engine, survey, spills, extent)


def _has_roofs(engine: Engine, survey: SpilledSurvey, spills: Sequence[Spill], extent: Box) -> bool:
    """Count the roofs in up to four tiles, which are spread evenly over the `extent` of `spills`."""
    parameters, factors = STACKING_PARAMETERS, survey.metre_factors
    area = (extent.east - extent.west) * (extent.north - extent.south) * factors[X] ** 2
    cell_size = max(math.sqrt(2 * area / sum(spill.size for spill in spills)), 1)
    scale = factors / [cell_size, cell_size, 1]
    cells = Window.from_box(extent.scale(scale[X]))
    tiles = TileGrid(BLOCK_SIDE // 4, origin=cells[:2], bounds=cells)
    x, y = np.meshgrid(*(np.quantile(edges, [0.25, 0.75]) for edges in (cells[::2], cells[1::2])))
    tasks = [
        (window, find_intersecting_spills(spills, window.to_box(scale[X])))
        for window in (tiles.get_window(tile) for tile, _ in tiles.group_points(x.ravel(), y.ravel()))
    ]
    wall_height = max(parameters.min_drop, parameters.min_gradient * cell_size)
    column_count = survey.row_format.column_count
    counts = engine.map("sample", _count_tile_roofs, tasks, survey.files, column_count, scale, wall_height)
    return sum(counts) >= parameters.min_roof_count


def _count_tile_roofs(
    task: tuple[Window, list[str]], files: Files, column_count: int, scale: np.ndarray, wall_height: float
) -> int:
    """Apply `count_roofs` to the lowest point in each cell of the window of `task`, from its spills."""
    window, names = task
    heights = np.full(window.buffer(1).shape, np.inf)  # Rounding can move a point over the window's edge.
    for name in names:
        points = read_points_in_box(files, [name], window.to_box(scale[X]), column_count)
        columns, rows = ((points[:, axis] * scale[axis] - (window[axis] - 1)).astype(int) for axis in (X, Y))
        np.minimum.at(heights.ravel(), rows * heights.shape[1] + columns, points[:, Z] * scale[Z])
    return count_roofs(np.where(heights < np.inf, heights, np.nan).astype(np.float32), wall_height)


def _has_stacked_points(engine: Engine, survey: SpilledSurvey, spills: Sequence[Spill], extent: Box) -> bool:
    """Return whether many points in `spills` of `survey` lie above others.

    Bare terrain costs only a few small reads.
    """
    parameters = STACKING_PARAMETERS
    files, column_count = survey.files, survey.row_format.column_count
    sample = np.concatenate([spill.sample for spill in spills])
    point_count = sum(spill.size for spill in spills)
    names, extents = np.array([spill.name for spill in spills]), np.array([spill.extent for spill in spills])

    def measure_stacked_fraction(centres: np.ndarray) -> float:
        starts = np.array([(*xy, _estimate_patch_radius(xy, sample, extent)) for xy in centres[:, XY]])
        partitions = np.array_split(starts, min(len(starts), engine.thread_count))
        patches = engine.map("sample", _read_patches, partitions, files, names, extents, column_count)
        return compute_stacked_fraction(np.concatenate(patches) * survey.metre_factors)

    probabilities = sample[:, MULTIPLICITY] / sample[:, MULTIPLICITY].sum()
    patch_count = min(parameters.screening_patch_count, point_count // parameters.patch_size)
    centres = sample[np.random.default_rng(0).choice(len(sample), patch_count, p=probabilities)]
    if measure_stacked_fraction(centres) < parameters.min_screening_fraction:
        return False
    # The spills' samples depend on the input order, whereas centres that are selected by hash do not.
    candidates = engine.map("sample", _sample_patch_centres, names.tolist(), files, extent)
    centres = sample_by_hash(np.concatenate(candidates), extent, parameters.full_patch_count)
    return measure_stacked_fraction(centres) >= parameters.min_stacked_fraction


def _sample_patch_centres(name: str, files: Files, extent: Box) -> np.ndarray:
    return sample_by_hash(read_spill(files, name), extent, STACKING_PARAMETERS.full_patch_count)


def _estimate_patch_radius(xy: np.ndarray, sample: np.ndarray, extent: Box) -> float:
    """Estimate the radius of the patch at `xy` from `sample`, which has rows of (x, y, multiplicity)."""
    squared_distances = (sample[:, X] - xy[X]) ** 2 + (sample[:, Y] - xy[Y]) ** 2
    nearest = np.where(squared_distances > 0, squared_distances, np.inf).argmin()
    patch_size = STACKING_PARAMETERS.patch_size
    radius = 2 * float(np.sqrt(squared_distances[nearest] * patch_size / sample[nearest, MULTIPLICITY]))
    return max(radius, 1e-9 * extent.longer_side)


def _read_patches(
    starts: np.ndarray, files: Files, names: np.ndarray, extents: np.ndarray, column_count: int
) -> np.ndarray:
    """Return the points nearest to each of `starts`, which has rows of (x, y, initial radius)."""
    patch_size = STACKING_PARAMETERS.patch_size
    patches = np.empty((len(starts), patch_size, 3))

    def read_box(box: Box) -> tuple[Box, np.ndarray]:
        return box, read_points_in_box(files, names[box.intersects(extents)].tolist(), box, column_count)[
            :, XYZ
        ]

    boxes = [Box(x, y, x, y).buffer(radius) for x, y, radius in starts.tolist()]
    # The patches of a small survey overlap, so one read of their bounding box costs less than one each.
    union = Box.union(np.array(boxes))
    is_shared = union.longer_side**2 <= sum(box.longer_side**2 for box in boxes)
    loaded_box, points = read_box(union if is_shared else boxes[0])
    for patch, (x, y, radius) in zip(patches, starts.tolist(), strict=True):
        while True:
            if loaded_box.intersection(box := Box(x, y, x, y).buffer(radius)) != box:
                loaded_box, points = read_box(box)
            distances = np.hypot(points[:, X] - x, points[:, Y] - y)
            if np.count_nonzero(distances < radius) >= patch_size:
                break
            radius *= 2
        is_near = distances <= np.partition(distances, patch_size - 1)[patch_size - 1]
        patch[:] = points[is_near][np.lexsort((*points[is_near].T, distances[is_near]))[:patch_size]]
    return patches
