"""Refit a window of a lattice surface and its shards, for uncertainty and cross-validation."""

from collections.abc import Callable, Iterator

import numpy as np

from pipeline.change.active_points import ActivePoints
from pipeline.spatial.boxes import Box
from pipeline.spatial.cell_index import CellIndex
from pipeline.spatial.columns import XY, X, Z
from pipeline.spatial.tiling import TilePosition
from pipeline.store.files import Files
from pipeline.store.fit_record import FitParameters, Zone
from pipeline.store.keys import SOLVER_VERSION
from pipeline.surface.interface import Term
from pipeline.surface.lattice.kernels.tiling import (
    BlendedField,
    TileIndex,
    find_level_tiles,
    find_tile_nodes,
)
from pipeline.surface.lattice.stored_tiles import StoredTiles, read_blunders
from pipeline.surface.lattice.summaries import InMemoryPoints
from pipeline.surface.lattice.term import Lattice, get_tile_grid, make_zone_manifest
from pipeline.surface.lattice.tile import TileJob, assemble_tile, solve_tile
from pipeline.surface.model import Model
lazy from pipeline.surface.shards import learning, shard_grid
lazy from pipeline.surface.shards.stored_packs import ShardTerm, get_shard_spacing, parse_pack_name

# In nodes. One tile covers a window of the finest lattice that the fit parameters allow.
TILE_SIZE, TILE_HALO = 2048, 8

type HeightFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


def read_inliers(model: Model, zone: Zone, box: Box) -> Iterator[np.ndarray]:
    """Yield (n, 4) batches of the active points of `model` in `box`, without the outliers of `zone`.

    `box` and the points are in the zone's lattice units, with heights relative to its trend plane.
    """
    active_points = ActivePoints.from_manifest(
        model.points.files, make_zone_manifest(zone, model.manifest), box
    )
    if not active_points.members:
        return
    tiles = map(StoredTiles(model.files, zone.pages).get, find_level_tiles(get_tile_grid(zone.frame), 0, box))
    outliers = [read_blunders(model.files, tile) for tile in tiles if tile and tile.blunders]
    outlier_xy = box.select(np.concatenate([np.empty((0, 4)), *outliers]))[:, XY] @ (1, 1j)
    for points in active_points.read_batches(box):
        if len(outlier_xy):
            # Real numbers are matched much more quickly, and leave few to match in full.
            candidates = np.flatnonzero(np.isin(points[:, X], outlier_xy.real))
            is_outlier = np.isin(points[candidates, XY] @ (1, 1j), outlier_xy)
            points = np.delete(points, candidates[is_outlier], axis=0)
        yield points


def fit_window(
    files: Files, frame: FitParameters, points: np.ndarray, box: Box, scale: float
) -> HeightFunction:
    """Fit (n, 4) weighted `points` in `box` as one tile with a free edge, and return its heights at (x, y).

    Coordinates times `scale` are in the lattice units of `frame`. Heights are over its trend plane. Nothing
    is written to the store `files`.
    """
    frame, index = frame.replace(tile_size=TILE_SIZE, halo=TILE_HALO), TileIndex(0, 0, 0)
    # An even number of nodes, so that the coarser fits align with those of the stored surface.
    x0, y0 = 2 * np.round(np.add(box[:2], box[2:]) * scale / 4)
    rows, tiling = points * (scale, scale, 1, 1) - (x0, y0, 0, 0), get_tile_grid(frame)
    window = find_tile_nodes(tiling, index, Box.from_points(rows))
    job = TileJob(files, frame, index, window, "", len(rows), len(rows), 0, {}, SOLVER_VERSION)
    field = BlendedField(tiling, 0, solve_tile(job, assemble_tile(job, InMemoryPoints(rows))))
    return lambda x, y: field.evaluate_points(x * scale - x0, y * scale - y0)


class HoldoutShards(Term):
    """The shards of `model` around `xy`, refitted over `holdout_lattice` without the held-out points.

    `xy` has shape (n, 2), in map units from the frame's origin, and `is_held_out` has shape (n,).
    """

    def __init__(
        self, model: Model, xy: np.ndarray, is_held_out: np.ndarray, holdout_lattice: HeightFunction
    ) -> None:
        self.packs: list[tuple[float, TilePosition, np.ndarray]] = []
        lattice = Lattice(model.files, model.frame, model.fit)
        for name, key in model.manifest.packs.items():
            scale, pack_index = parse_pack_name(name)
            unit = get_shard_spacing(model.frame, scale) * model.frame.spacing
            box = Box.from_points(xy).scale(1 / unit)
            if not box.intersects(np.array([shard_grid.PACKS.get_box(pack_index)]))[0]:
                continue
            stored = ShardTerm(model.files, model.manifest).read_samples(scale, pack_index, key)
            samples = box.select(stored[:, shard_grid.SAMPLE_X : shard_grid.ALPHA].copy())
            samples = samples[np.unique(samples[:, XY] @ (1, 1j), return_index=True)[1]]
            _, nearest = CellIndex.from_points(xy).find_nearest(samples[:, XY] * unit)
            samples = samples[~is_held_out[nearest[:, 0]]]
            # Anchors have a target of zero, and keep it.
            if len(nonzero := np.flatnonzero(samples[:, Z])):
                x, y = (samples[nonzero, XY] * unit).T.copy()
                samples[nonzero, Z] += lattice.evaluate(x, y) - holdout_lattice(x, y)
            stiffness = model.fit.stiffness[scale]
            pack = learning.update_pack(shard_grid.Pack.empty(), pack_index, samples, box, stiffness)
            self.packs.append((unit, pack_index, pack.samples))

    def evaluate(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the correction to the hold-out lattice at `x` and `y`, of shape (n,)."""
        heights = np.zeros(len(x))
        for unit, pack_index, samples in self.packs:
            heights += shard_grid.evaluate_correction(samples, pack_index, x / unit, y / unit)
        return heights
