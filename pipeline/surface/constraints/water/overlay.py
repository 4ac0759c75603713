"""Flattening a store's water on any kind of surface."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import override

import numpy as np
lazy from scipy.interpolate import LinearNDInterpolator, NearestNDInterpolator

from pipeline.crs.systems import get_height_unit
from pipeline.paths.locations import Location
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY, Z
from pipeline.spatial.lookup import group_points_by_box, interpolate_bilinear
from pipeline.store.arrays import read_array
from pipeline.store.constraint import Water
from pipeline.store.files import Files
from pipeline.store.manifest import Manifest
from pipeline.store.regions import Regions, read_constraint
from pipeline.surface.constraints.water import parameters
from pipeline.surface.constraints.water.parameters import OPEN_WATER, SHORE
from pipeline.surface.interface import Overlay


@dataclass(frozen=True)
class WaterOverlay(Overlay):
    """An overlay that flattens the water of a manifest."""

    files: Files  # These contain the polygons.
    fit_files: Files  # These contain the masks.
    manifest: Manifest

    @cached_property
    def boxes(self) -> np.ndarray:
        """The extent of each body, as rows of (west, south, east, north)."""
        return np.array([water.extent for water in self.manifest.water]).reshape(-1, 4)

    def select(self, predicate: Callable[[Water], object]) -> WaterOverlay:
        """Return the overlay of the records for which `predicate` is true."""
        return replace(
            self, manifest=self.manifest.replace(water=list(filter(predicate, self.manifest.water)))
        )

    @override
    def update_heights(self, x: np.ndarray, y: np.ndarray, heights: np.ndarray) -> None:
        """Flatten `heights` at `x` and `y` in place.

        They become the level on open water, and at least the level on the shore.
        """
        thresholds = parameters.WATER_PARAMETERS
        up_sign, max_ripple = (
            self.manifest.reference.up_sign,
            thresholds.max_ripple_height / (get_height_unit(self.manifest.reference) or 1.0),
        )
        for water, rows, mask_values in self._sample_masks(x, y):
            levels = self.evaluate_levels(water, x[rows], y[rows])
            offsets = up_sign * (heights[rows] - levels)
            shore_offsets = offsets * np.clip(
                offsets / min(thresholds.ripple_deviations * water.deviation, max_ripple) - 1, 0, 1
            )
            offsets += np.minimum(mask_values, SHORE) * (shore_offsets - offsets)
            heights[rows] = levels + up_sign * offsets * np.minimum(OPEN_WATER - mask_values, 1)

    def contains(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return a mask of the locations (`x`, `y`) that are on water or its shore."""
        is_inside = np.zeros(len(x), bool)
        for water, rows, mask_values in self._sample_masks(x, y):
            is_inside[rows] |= (mask_values >= SHORE) & (not water.is_dry)
        return is_inside

    @override
    def update_deviations(self, x: np.ndarray, y: np.ndarray, deviations: np.ndarray) -> None:
        """Blend `deviations` at `x` and `y` in place into the deviation of the level, on open water."""
        for water, rows, mask_values in self._sample_masks(x, y):
            if not water.is_dry:
                deviations[rows] += np.maximum(mask_values - SHORE, 0) * (water.deviation - deviations[rows])

    def evaluate_levels(self, water: Water, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the level of `water`, in stored height units, at map `x` and `y` of shape (n,)."""
        if water.profile:
            fractions = (
                _interpolate_cells(self.fit_files, water, water.profile, x, y) / np.iinfo(np.uint16).max
            )
            return np.asarray(water.levels[0] + (water.levels[1] - water.levels[0]) * fractions)
        if water.gauges is None:
            return np.full(len(x), water.levels[0])
        return _load_river_interpolator(self.fit_files.root, water.gauges)(np.column_stack([x, y]))

    def _sample_masks(self, x: np.ndarray, y: np.ndarray) -> Iterator[tuple[Water, np.ndarray, np.ndarray]]:
        """Yield each body, the indices of the locations that it affects, and its mask's values there."""
        keep_regions, constraints = (
            Regions.from_manifest(self.files, self.manifest, "keep"),
            self.manifest.constraints,
        )
        for index, rows in group_points_by_box(x, y, self.boxes):
            water = self.manifest.water[index]
            if water.polygon:
                name, shape = water.polygon
                shapes = read_constraint(
                    self.files, next(constraint for constraint in constraints if constraint.name == name)
                )
                mask_values = shapes.contains(shape, x[rows], y[rows]) * float(OPEN_WATER)
            else:
                mask_values = _interpolate_cells(self.fit_files, water, water.mask, x[rows], y[rows])
            if keep_regions:
                mask_values[keep_regions.contains(x[rows], y[rows])] = 0
            if mask_values.any():
                yield water, rows[mask_values > 0], mask_values[mask_values > 0]


def intersects_water(files: Files, water: Water, box: Box) -> bool:
    """Return whether `box` intersects `water`: its extent if it is a polygon, or else its mask in `files`."""
    overlap = box.intersection(Box(*water.extent))
    if overlap.west > overlap.east or overlap.south > overlap.north:
        return False
    if water.polygon:
        return True
    mask, side = load_mask(files, water)
    west, south, east, north = (np.subtract(overlap, water.extent[:2] * 2) / side).astype(int)
    return bool(mask[south : north + 1, west : east + 1].any())


def load_mask(files: Files, water: Water) -> tuple[np.ndarray, float]:
    """Return the mask in `files` of the detected `water`, southern row first, and its cell size."""
    mask = _read_cells(files.root, water.mask)
    return mask, (water.extent[2] - water.extent[0]) / mask.shape[1]


def _interpolate_cells(
    files: Files, water: Water, name: str | None, x: np.ndarray, y: np.ndarray
) -> np.ndarray:
    """Interpolate the array `name`, which covers the extent of `water`, between the centres of its cells."""
    values, side = _read_cells(files.root, name), load_mask(files, water)[1]
    return interpolate_bilinear(
        values, (x - water.extent[0]) / side - 0.5, (y - water.extent[1]) / side - 0.5
    )


@lru_cache(maxsize=256)
def _read_cells(root: Location, name: str) -> np.ndarray:
    return read_array(Files(root), name)


@lru_cache(maxsize=16)
def _load_river_interpolator(root: Location, name: str) -> Callable[[np.ndarray], np.ndarray]:
    """Return a river's level as a function of rows of (x, y): linear between banks, and constant beyond."""
    samples = read_array(Files(root), name)
    origin = samples[0, XY]
    linear, nearest = (
        interpolator(samples[:, XY] - origin, samples[:, Z])
        for interpolator in (LinearNDInterpolator, NearestNDInterpolator)
    )
    linear(0, 0)  # The interpolator prepares its triangles on first use, which is not thread-safe.

    def interpolate_levels(xy: np.ndarray) -> np.ndarray:
        heights = linear(xy - origin)
        heights[np.isnan(heights)] = nearest(xy[np.isnan(heights)] - origin)
        return np.asarray(heights)

    return interpolate_levels
