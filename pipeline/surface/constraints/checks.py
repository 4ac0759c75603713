"""Validating a vector layer against the points, before anything is fitted."""

import numpy as np

from pipeline.crs.systems import get_height_unit, get_horizontal_unit
from pipeline.errors import TerrafitError
from pipeline.ingest.spacing import compute_median_spacing
from pipeline.ingest.statistics import MIN_POINT_COUNT, find_stored_neighbours
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY, XYZ
from pipeline.spatial.local_statistics import LocalStatistics
from pipeline.store.constraint import RING, Z
from pipeline.store.files import Files
from pipeline.store.manifest import Manifest
from pipeline.store.points import SAMPLE_SIZE, PointSet, read_pooled_sample
from pipeline.store.regions import Regions

MAX_DISTANCE_SPACINGS = 5.0  # A sample further than this from every point is not compared.
# A sample may lie outside the height range of its 16 nearest points by that range plus an excess, in metres.
# Sparse points can miss a whole bank, but a wrong unit, sign or datum, or a vertex left at zero, exceeds
# these limits.
MAX_MEDIAN_EXCESS, MAX_SINGLE_EXCESS = 5.0, 25.0


def check_overlaps_surveys(
    source: str, vertices: np.ndarray, manifest: Manifest, margin: float = 0.0
) -> None:
    """Raise TerrafitError if the extent of `vertices` is not within `margin` of a survey of `manifest`.

    `source` names their file in the message, and `margin` is in map units.
    """
    extent = Box.from_points(vertices)
    if not extent.buffer(margin).intersects(np.array([survey.extent for survey in manifest.surveys])).any():
        raise TerrafitError(
            f"{source} lies at {extent.format_ranges()}, and misses the points at "
            f"{Box(*manifest.extent).format_ranges()}. Check the file, and the coordinate system that it "
            "states."
        )


def check_points_remain(files: Files, manifest: Manifest) -> None:
    """Raise TerrafitError if the --exclude polygons of `manifest` cover almost all of the points."""
    if excluded := Regions.from_manifest(files, manifest, "exclude"):
        x, y = read_pooled_sample(files, manifest.surveys, SAMPLE_SIZE)[:, XY].T
        if (~excluded.contains(x, y)).sum() < MIN_POINT_COUNT:
            raise TerrafitError(
                f"The polygons of {excluded.constraints[-1].source} leave almost no points. --exclude takes "
                "the areas to omit; --clip takes the areas to show."
            )


def check_coastline_sides(files: Files, manifest: Manifest) -> None:
    """Raise TerrafitError if most points of `manifest` are high at sea, or far below zero on its land."""
    if land := Regions.from_manifest(files, manifest, "coastline"):
        x, y, z = read_pooled_sample(files, manifest.surveys, SAMPLE_SIZE)[:, XYZ].T
        heights = z * manifest.reference.up_sign * (get_height_unit(manifest.reference) or 1.0)
        if np.median(np.where(land.contains(x, y), -heights, heights)) > MAX_MEDIAN_EXCESS:
            raise TerrafitError(
                f"Most points are over {MAX_MEDIAN_EXCESS:g} m above zero outside the polygons of "
                f"{land.constraints[-1].source}, or as far below zero inside them. --coastline takes the "
                "land, and not the sea. If the points have depths, say so with --columns depth=NAME."
            )


def compare_with_points(source: str, vertices: np.ndarray, files: Files, manifest: Manifest) -> float:
    """Return the point spacing along the shapes of the file `source`, in map units.

    Raise TerrafitError if the heights of `vertices`, rows of (x, y, z, ring, shape), are far from those of
    the points.
    """
    median_spacing, samples = (
        compute_median_spacing(files, manifest.surveys),
        _sample_shapes(vertices, Box(*manifest.extent)),
    )
    if not len(samples):
        return median_spacing
    local = LocalStatistics.from_neighbours(
        find_stored_neighbours(samples, PointSet.from_fitted(files, manifest.surveys))
    )
    spacings, heights = local.estimate_spacings(), local.neighbours[..., Z]
    is_near = local.distances[:, 0] <= np.minimum(MAX_DISTANCE_SPACINGS * median_spacing, spacings * 2)
    low, high = heights.min(axis=1), heights.max(axis=1)
    offsets = samples[:, Z] - np.clip(samples[:, Z], low, high)
    # The ground may also rise at 45 degrees between the nearest point and the sample.
    excess = (np.abs(offsets) - (high - low)) * (get_height_unit(manifest.reference) or 1.0)
    excess -= local.distances[:, 0] * (get_horizontal_unit(manifest.crs) or 1.0)
    excess = excess[is_near & ~np.isnan(offsets)]
    if len(excess) and (np.median(excess) > MAX_MEDIAN_EXCESS or excess.max() > MAX_SINGLE_EXCESS):
        worst_index = np.flatnonzero(is_near & ~np.isnan(offsets))[excess.argmax()]
        x, y, z = samples[worst_index]
        raise TerrafitError(
            f"The heights in {source} contradict the points at {(excess > MAX_MEDIAN_EXCESS).sum()} of "
            f"{len(excess)} sampled locations. At ({x:.10g}, {y:.10g}) it has {z:.6g}, and the points have "
            f"{low[worst_index]:.6g} to {high[worst_index]:.6g}. Check its unit, sign and vertical datum, "
            "and look for heights left at zero."
        )
    # A local spacing close to the median is replaced by it, so that sampling noise has no effect.
    local_spacing = float(np.median(spacings[is_near])) if is_near.any() else median_spacing
    return (
        local_spacing
        if max(local_spacing / median_spacing, median_spacing / local_spacing) > 1.5
        else median_spacing
    )


def _sample_shapes(vertices: np.ndarray, extent: Box) -> np.ndarray:
    """Return rows of (x, y, z) within `extent`, at even steps along the shapes and at their extremes."""
    lengths = np.hypot(*np.diff(vertices[:, XY], axis=0).T) * (np.diff(vertices[:, RING]) == 0)
    chainage = np.append(0, np.cumsum(lengths))
    # Oversample, since the shapes may extend far beyond the points.
    sample_chainage = (np.arange(64 * SAMPLE_SIZE) + 0.5) * chainage[-1] / (64 * SAMPLE_SIZE)
    samples = extent.select(
        np.column_stack([np.interp(sample_chainage, chainage, column) for column in vertices[:, XYZ].T])
    )
    vertices_3d = extent.select(np.ascontiguousarray(vertices[~np.isnan(vertices[:, Z]), XYZ]))
    extremes = (
        vertices_3d[[vertices_3d[:, Z].argmin(), vertices_3d[:, Z].argmax()]]
        if len(vertices_3d)
        else vertices_3d
    )
    return np.concatenate([samples[:: len(samples) // SAMPLE_SIZE + 1], extremes])
