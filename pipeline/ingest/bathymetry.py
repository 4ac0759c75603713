"""Detection of bathymetric surveys, and of water returns that lie above a measured seabed."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.ndimage import distance_transform_edt

from pipeline.formats.classes import BATHYMETRIC, SEABED, SUBMERGED, VEGETATION_AND_BUILDINGS, WATER
from pipeline.formats.source import Source, read_batches
from pipeline.ingest.reading import map_chunks
from pipeline.ingest.spills import Spill, SpilledSurvey, SpillWriter, delete_spills, read_points_in_box
from pipeline.ingest.stacking import has_land_cover
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.columns import XY
from pipeline.store.files import PENDING, Files
from pipeline.store.keys import compute_key

# The topo-bathy profile's class for the water surface above a seabed.
SEA_SURFACE = 41
MAX_CELLS_PER_SIDE = 2048  # This limits the seabed mask to 4 MB.


class BathymetryParameters(NamedTuple):
    """The thresholds for detecting soundings and the sea surface."""

    # A survey may be bathymetric if more than this fraction of its points have a negative z.
    min_negative_fraction: float = 0.5
    # Water counts as sea even if land is up to this many cells nearer than the seabed, so that no water
    # returns remain beside a quay.
    seabed_bias: float = 2.0


BATHYMETRY_PARAMETERS = BathymetryParameters()


def is_bathymetric(
    engine: Engine, sources: Sequence[Source], survey: SpilledSurvey, settings: Settings
) -> bool:
    """Return whether `survey`, read from `sources`, is of a seabed, lake bed or river bed.

    Such soundings are neither classified nor flattened, and the result never changes the sign of z. A survey
    is bathymetric if it is positive down, has bathymetric classes or is run with --shoal-safe. So is one that
    lies mostly below zero, unless classes, vegetation, buildings or multiple returns show that it is land.
    """
    if settings.soundings != "auto":
        return settings.soundings == "yes"
    spills = survey.usable_spills
    if (
        survey.reference.up_sign < 0
        or settings.shoal_safe
        or any(spill.point_class in BATHYMETRIC for spill in spills)
    ):
        return True
    negative_count = sum(spill.negative_count for spill in spills)
    point_count = sum(spill.size for spill in spills)
    if negative_count <= BATHYMETRY_PARAMETERS.min_negative_fraction * point_count:
        return False
    if any(spill.point_class in VEGETATION_AND_BUILDINGS for spill in spills):
        return False
    return not (has_land_cover(engine, survey, spills) or _has_multiple_returns(engine, sources))


def _has_multiple_returns(engine: Engine, sources: Sequence[Source]) -> bool:
    """Test the first chunk of each source, since a multi-return scanner is one throughout."""
    first_chunks = [replace(source, chunks=source.chunks[:1]) for source in sources if source.has_classes]
    return any(
        map_chunks(engine, "check returns", _has_multiple_returns_in_chunk, first_chunks, lambda *_: ())
    )


def _has_multiple_returns_in_chunk(chunk: Any) -> bool:
    return any(batch.returns is not None and (batch.returns[:, 1] > 1).any() for batch in read_batches(chunk))


class _SeabedGrid(NamedTuple):
    extent: Box
    cell_size: float

    def compute_cell_indices(self, points: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the column and row indices of `points`."""
        return tuple(((points[:, XY] - self.extent[:2]) / self.cell_size).astype(np.intp).T)


def reclassify_sea_surface(
    engine: Engine, files: Files, spills: Sequence[Spill], classes: Collection[int], column_count: int
) -> list[Spill]:
    """Return `spills` with class 9 changed to `SEA_SURFACE` where the nearest fitted ground is seabed.

    `classes` are the fitted classes. Inland water keeps its class, since its banks are nearer. Water that is
    deeper than the laser's range is reclassified. The points' tags keep the original class.
    """
    fitted = [spill for spill in spills if spill.point_class in classes]
    water = [spill for spill in fitted if spill.point_class == WATER]
    seabed = [spill for spill in fitted if spill.point_class in (SEABED, SUBMERGED)]
    if not (water and seabed):
        return list(spills)
    extent = Box.union(np.array([spill.extent for spill in fitted]))
    spacing = extent.longer_side / math.sqrt(sum(spill.size for spill in fitted))
    grid = _SeabedGrid(extent, max(spacing, extent.longer_side / MAX_CELLS_PER_SIDE) or 1.0)

    def compute_distances(class_spills: list[Spill]) -> np.ndarray:
        is_empty = np.ones(np.add(grid.compute_cell_indices(np.array([extent[2:]])), 1).ravel(), bool)
        futures = (
            engine.submit("find seabed", _find_occupied_cells, s.name, files, column_count, grid)
            for s in class_spills
        )
        for _, occupied in engine.stream("find seabed", futures, len(class_spills)):
            is_empty[tuple(occupied)] = False
        return distance_transform_edt(is_empty) if class_spills else np.full(is_empty.shape, np.inf)

    land = [spill for spill in fitted if spill.point_class not in (WATER, SEABED, SUBMERGED)]
    is_sea = compute_distances(seabed) <= compute_distances(land) + BATHYMETRY_PARAMETERS.seabed_bias
    split_spills = engine.map("find seabed", _split_water_spill, water, files, column_count, grid, is_sea)
    if not water[0].name.startswith(PENDING):  # A resumed job needs pending spills.
        delete_spills(engine, files, water)
    return [spill for spill in spills if spill.point_class != WATER] + [
        s for pair in split_spills for s in pair
    ]


def _find_occupied_cells(name: str, files: Files, column_count: int, grid: _SeabedGrid) -> np.ndarray:
    """Return the column and row indices of the cells that the spill `name` occupies."""
    columns, rows = grid.compute_cell_indices(read_points_in_box(files, [name], UNBOUNDED_BOX, column_count))
    stride = rows.max() + 1
    return np.array(np.divmod(np.unique(columns * stride + rows), stride))


def _split_water_spill(
    spill: Spill, files: Files, column_count: int, grid: _SeabedGrid, is_sea: np.ndarray
) -> list[Spill]:
    key = compute_key(spill.name, grid) if spill.name.startswith(PENDING) else None
    writer = SpillWriter(files, len(spill.sample), key)
    if completed := writer.load_checkpoint():
        return completed[0]
    points = read_points_in_box(files, [spill.name], UNBOUNDED_BOX, column_count)
    is_over_seabed = is_sea[grid.compute_cell_indices(points)]
    groups = {WATER: points[~is_over_seabed], SEA_SURFACE: points[is_over_seabed]}
    split_spills = [
        writer.write_spill(point_class, rows) for point_class, rows in groups.items() if len(rows)
    ]
    writer.save_checkpoint(split_spills)
    return split_spills
