"""A stored lattice as a term of a surface: the trend plane, and the tiles of each zone."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import override

import numpy as np

from pipeline.paths.locations import Location
from pipeline.spatial.boxes import Box
from pipeline.spatial.tiling import TileGrid
from pipeline.store.arrays import read_array
from pipeline.store.files import Files
from pipeline.store.fit_record import FitParameters, FitRecord, Zone
from pipeline.store.lattice_units import evaluate_trend, points_to_map_units
from pipeline.store.manifest import Manifest
from pipeline.surface.interface import Term
from pipeline.surface.lattice.kernels.quadtree import Region
from pipeline.surface.lattice.kernels.tiling import (
    LEVEL_RATIO,
    BlendedField,
    make_tile_grid,
)
from pipeline.surface.lattice.stored_tiles import StoredTiles, read_blunders


def get_tile_grid(frame: FitParameters) -> TileGrid:
    """Return the grid of tiles of `frame`, in lattice units."""
    return make_tile_grid(frame.tile_size, frame.halo)


def get_zones(frame: FitParameters, fit: FitRecord) -> list[Zone]:
    """Return the zones of `fit`, from coarse to fine.

    A fit of a uniform cloud lists no zones. It has one implicit zone, with the parameters `frame`.
    """
    return fit.zones or [Zone(frame=frame, level=0, top_level=fit.top_level, pages=fit.pages)]


def make_zone_manifest(zone: Zone, manifest: Manifest) -> Manifest:
    """Return `manifest` with the lattice units and the weights of `zone`."""
    return manifest.replace(frame=zone.frame, unit_accuracy=zone.unit_accuracy or manifest.unit_accuracy)


@dataclass(frozen=True)
class Lattice(Term):
    """The surface of a stored lattice fit."""

    files: Files
    frame: FitParameters
    fit: FitRecord

    @cached_property
    def zones(self) -> list[Zone]:
        """The zones, from coarse to fine."""
        return get_zones(self.frame, self.fit)

    def get_field(self, zone: Zone) -> BlendedField:
        """Return the blended tiles of `zone`."""
        return BlendedField(get_tile_grid(zone.frame), zone.top_level, StoredTiles(self.files, zone.pages))

    @override
    def evaluate(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        heights: np.ndarray = self.evaluate_detrended(
            x / self.frame.spacing, y / self.frame.spacing
        ) + evaluate_trend(self.frame, x, y)
        return heights

    def evaluate_detrended(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Return the heights above the trend plane at `u` and `v`, of shape (n,), in lattice units."""
        coarsest, *finer = self.zones
        ratio = self.frame.spacing / coarsest.frame.spacing
        heights = self._convert_trend_plane(
            self.get_field(coarsest).evaluate_points(u * ratio, v * ratio), u, v
        )
        for zone in finer:
            if zone.extent:
                rows, ratio = Box(*zone.extent).find_points(u, v), self.frame.spacing / zone.frame.spacing
                heights[rows] += self.get_field(zone).evaluate_points(u[rows] * ratio, v[rows] * ratio)
        return heights

    def evaluate_detrended_grid(self, u: np.ndarray, v: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return `evaluate_detrended` at sorted `v[row]` and `u[column]`, valid only within `mask`."""
        coarsest, *finer = self.zones
        ratio = self.frame.spacing / coarsest.frame.spacing
        heights = self._convert_trend_plane(
            self.get_field(coarsest).evaluate_grid(u * ratio, v * ratio, mask), u, v[:, None]
        )
        for zone in finer:
            west, south, east, north = zone.extent or (np.inf,) * 4
            columns, rows = (
                np.flatnonzero((u >= west) & (u <= east)),
                np.flatnonzero((v >= south) & (v <= north)),
            )
            if len(columns) and len(rows):
                cells, ratio = np.ix_(rows, columns), self.frame.spacing / zone.frame.spacing
                heights[cells] += self.get_field(zone).evaluate_grid(
                    u[columns] * ratio, v[rows] * ratio, mask[cells]
                )
        return heights

    @override
    def evaluate_grid(self, x: np.ndarray, y: np.ndarray, mask: np.ndarray) -> np.ndarray:
        heights = self.evaluate_detrended_grid(x / self.frame.spacing, y / self.frame.spacing, mask)
        heights += evaluate_trend(self.frame, x, y[:, None])
        return heights

    def evaluate_coarsely(self, x: np.ndarray, y: np.ndarray, cell_size: float) -> np.ndarray:
        """Return the heights at `x` and `y` from the coarsest zone's level with spacing nearest `cell_size`.

        `x` and `y` have shape (n,), and are in map units from the origin.
        """
        zone = self.zones[0]
        level = int(np.clip(round(math.log(cell_size / zone.frame.spacing, LEVEL_RATIO)), 0, zone.top_level))
        step = zone.frame.spacing * LEVEL_RATIO**level
        heights: np.ndarray = self.get_field(zone).evaluate_points(
            x / step, y / step, level
        ) + evaluate_trend(zone.frame, x, y)
        return heights

    @override
    def read_blunders(self) -> np.ndarray:
        zone_blunders = [
            points_to_map_units(zone.frame, read_blunders(self.files, tile))
            for zone in self.zones
            if zone.level is not None
            for tile in StoredTiles(self.files, zone.pages)
        ]
        return np.concatenate([np.empty((0, 3)), *zone_blunders])

    def find_zone_indices(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the index of the finest zone at each (`x`, `y`), in map units from the origin."""
        indices = np.zeros(len(x), int)
        for index, zone in enumerate(self.zones):
            if zone.cells:
                indices[_read_region(self.files.root, zone.cells).find_cells(x, y) >= 0] = index
        return indices

    def _convert_trend_plane(self, heights: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Convert `heights` above the coarsest zone's trend plane to heights above the store's, in place."""
        if (zone_frame := self.zones[0].frame).plane != self.frame.plane:
            x, y = u * self.frame.spacing, v * self.frame.spacing
            heights += evaluate_trend(zone_frame, x, y) - evaluate_trend(self.frame, x, y)
        return heights


@lru_cache(maxsize=32)
def _read_region(root: Location, name: str) -> Region:
    return Region.from_rows(read_array(Files(root), f"summaries/{name}"))
