"""Tile summaries: which tiles exist at each level, and the cell means that the next level is fitted to."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np

from pipeline.change.active_points import ActivePoints
from pipeline.runtime.batches import split_rows
from pipeline.runtime.engine import SMALL_ITEMS_PER_TASK, Engine
from pipeline.spatial.boxes import Box
from pipeline.spatial.cells import add_to_cell_sums, compute_cell_means
from pipeline.spatial.columns import WEIGHT, XY
from pipeline.spatial.sampling import compute_content_digest
from pipeline.spatial.tiling import TileGrid, Window
from pipeline.store.arrays import read_array, write_array
from pipeline.store.files import Files
from pipeline.store.fit_record import FitParameters
from pipeline.store.keys import SOLVER_VERSION, compute_key
from pipeline.store.points import Part
from pipeline.surface.lattice.kernels.tiling import (
    LEVEL_RATIO,
    TileIndex,
    find_level_tiles,
    find_tile_nodes,
)
from pipeline.surface.lattice.term import get_tile_grid

# The side of the cells whose means the level above is fitted to: half of that level's spacing.
MEAN_CELL_SIZE = LEVEL_RATIO // 2
# A tile's means are half a megabyte, so those of a larger level stay in the store.
MAX_TILES_IN_CLIENT = 64


class TileSummary(NamedTuple):
    """A tile's window, point count, weight, digest and cell means."""

    tile: TileIndex
    window: Window
    point_count: int  # The number of points in the core and the halo.
    weight_in_core: float
    digest: int
    means: np.ndarray  # rows of (x, y, z, weight) for the core's cells, in the next level's units


def write_summary(files: Files, key: str, summary: TileSummary) -> None:
    """Store `summary` under `key`: a row for the window, a row for the counts, and then the means."""
    counts = (summary.point_count, summary.weight_in_core, *divmod(summary.digest, 2**32))
    draft = files.get_draft_path(f"summaries/{key}")
    write_array(files, draft, np.vstack([summary.window, counts, summary.means]))
    files.publish(draft, f"summaries/{key}")


def find_summary(files: Files, key: str, tile: TileIndex) -> TileSummary | None:
    """Return the summary of `tile` that is stored under `key`, or None."""
    if not files.exists(f"summaries/{key}/zarr.json"):
        return None
    rows = read_array(files, f"summaries/{key}")
    point_count, weight, high, low = rows[1].tolist()
    return TileSummary(
        tile, Window(*map(int, rows[0])), int(point_count), weight, int(high) << 32 | int(low), rows[2:]
    )


class TilePoints(Protocol):
    """A source of the points that a tile is fitted to."""

    def read_batches(self, box: Box, /) -> Iterator[np.ndarray]:
        """Yield the rows of (x, y, z, weight) in `box`, in lattice units. The caller may modify them."""

    def split(self, count: int) -> Sequence[TilePoints]:
        """Return up to `count` partitions of the points."""


class InMemoryPoints(NamedTuple):
    """Points that have already been read."""

    rows: np.ndarray

    def read_batches(self, box: Box) -> Iterator[np.ndarray]:
        """Yield the rows in `box`, if any."""
        if len(rows := box.select(self.rows)):
            yield rows

    def split(self, count: int) -> list[InMemoryPoints]:  # noqa: ARG002
        """Return the points as one partition, whatever `count` is."""
        return [self]


class StoredMeans(NamedTuple):
    """A reference to the cell means of a stored summary."""

    files: Files
    key: str
    tile: TileIndex

    def read(self) -> np.ndarray:
        """Return the means as rows of (x, y, z, weight)."""
        if (summary := find_summary(*self)) is None:
            raise self.files.make_damage_error(f"summaries/{self.key} is missing")
        return summary.means


@dataclass(frozen=True)
class ChildMeans:
    """The points of a coarse tile, which are the cell means of its child tiles."""

    means: tuple[np.ndarray | StoredMeans, ...]

    def read_batches(self, box: Box) -> Iterator[np.ndarray]:
        """Yield the means in `box` as one batch."""
        yield box.select(
            np.concatenate(
                [child.read() if isinstance(child, StoredMeans) else child for child in self.means]
            )
        )

    def split(self, count: int) -> list[ChildMeans]:  # noqa: ARG002
        """Return the means as one partition, whatever `count` is."""
        return [self]


class SummarisedTile(NamedTuple):
    """A tile's summary and the source of its points."""

    summary: TileSummary
    source: TilePoints
    key: str | None  # The key of the stored summary.
    stored: StoredMeans | None = None  # If set, `summary.means` holds only the corners of the means' extent.


def summarise_levels(
    engine: Engine, finest: list[SummarisedTile], tiling: TileGrid, max_coarse_levels: int | None = None
) -> list[list[SummarisedTile]]:
    """Return the summarised tiles of each level of `tiling`, starting with `finest`.

    The last level is the first whose central tile contains all points, or level `max_coarse_levels` if that
    is lower.
    """
    levels = [finest]
    while max_coarse_levels is None or len(levels) <= max_coarse_levels:
        root, children = TileIndex(len(levels), 0, 0), defaultdict(list)
        child_tiles = [entry for entry in levels[-1] if len(entry.summary.means)]
        if not child_tiles and max_coarse_levels is not None:
            break  # A zone may have lost all its points.
        for entry in child_tiles:
            for tile in find_level_tiles(
                tiling, root.level, Box.from_points(entry.summary.means).buffer(tiling.halo)
            ):
                children[tile].append(entry.stored or entry.summary.means)
        is_top = all(
            tiling.get_box(root.position).contains(entry.summary.means).all() for entry in child_tiles
        )
        sources = {tile: ChildMeans(tuple(children[tile])) for tile in ([root] if is_top else children)}
        levels.append(summarise_tiles(engine, sources, tiling))
        if is_top:
            break
    return levels


def summarise_finest(
    engine: Engine,
    files: Files,
    frame: FitParameters,
    active_points: Mapping[TileIndex, ActivePoints],
    selected: Mapping[TileIndex, TilePoints] | None = None,
    selection_key: str = "",
) -> list[SummarisedTile]:
    """Summarise the finest tiles of `active_points`, reading only those whose summary is not stored.

    If the tiles use a subset of their points, `selected` yields it, and `selection_key` identifies the rule.
    """
    keys = {
        tile: compute_key(
            SOLVER_VERSION, frame.model_dump(), tile, [member[:3] for member in source.members], selection_key
        )
        for tile, source in active_points.items()
    }
    return summarise_tiles(engine, selected or active_points, get_tile_grid(frame), files, keys)


def summarise_tiles(
    engine: Engine,
    sources: Mapping[TileIndex, TilePoints],
    tiling: TileGrid,
    files: Files | None = None,
    keys: Mapping[TileIndex, str] | None = None,
) -> list[SummarisedTile]:
    """Return the summaries of the tiles of `sources` that have points, cached in `files` under `keys`."""
    tiles, keys = sorted(sources), keys or {}
    is_large = len(keys) > MAX_TILES_IN_CLIENT
    stored = {tile: StoredMeans(files, key, tile) for tile, key in keys.items()} if files and is_large else {}
    task = _load_summary_extent if stored else _load_or_compute_summary
    items = [(tile, sources[tile], keys.get(tile)) for tile in tiles]
    results = (
        engine.map(f"summarise {tiles[0].level}", task, items, tiling, files, name="summarise")
        if tiles
        else []
    )
    return [
        SummarisedTile(summary, sources[summary.tile], keys.get(summary.tile), stored.get(summary.tile))
        for summary in results
        if summary
    ]


def find_tiles_near_part(part: Part, frame: FitParameters, margin: float = 0.0) -> set[TileIndex]:
    """Return the finest tiles whose halo, buffered by `margin` nodes, may contain points of `part`."""
    tiling = get_tile_grid(frame)
    boxes = (part.buckets[:, :4] - frame.origin * 2) / frame.spacing
    # A bucket wider than a tile may be nearly empty, so its points are tested individually.
    is_wide = (boxes[:, 2:] - boxes[:, :2]).max(axis=1) > tiling.size
    if is_wide.any():
        xy = (part.read_buckets(is_wide)[0][:, XY] - frame.origin) / frame.spacing
        boxes = np.concatenate([boxes[~is_wide], np.tile(xy, 2)])
    return find_tiles_near_boxes(boxes, tiling, margin)


def find_tiles_near_boxes(boxes: np.ndarray, tiling: TileGrid, margin: float = 0.0) -> set[TileIndex]:
    """Return the finest tiles whose halo, buffered by `margin`, intersects any row of `boxes`."""
    return {TileIndex(0, *tile) for tile in tiling.find_tiles_near(boxes, tiling.halo + margin + 0.01)}


def _find_tiles_near_parts(
    parts: Sequence[Part], frame: FitParameters, margin: float
) -> list[set[TileIndex]]:
    return [find_tiles_near_part(part, frame, margin) for part in parts]


def group_sources_by_tile(engine: Engine, active_points: ActivePoints) -> dict[TileIndex, ActivePoints]:
    """Return the finest tiles that may contain `active_points`, each with only the parts near it."""
    parts = [
        (member_index, part)
        for member_index, member in enumerate(active_points.members)
        for part in member.parts
    ]
    batches = [
        [part for _, part in parts[start:stop]]
        for start, stop in split_rows(len(parts), SMALL_ITEMS_PER_TASK)
    ]
    tile_sets = chain.from_iterable(
        engine.map("locate", _find_tiles_near_parts, batches, active_points.frame, active_points.margin)
    )
    parts_by_tile: dict[TileIndex, dict[int, list[Part]]] = defaultdict(lambda: defaultdict(list))
    for (member_index, part), tiles in zip(parts, tile_sets, strict=True):
        for tile in tiles:
            parts_by_tile[tile][member_index].append(part)
    return {
        tile: replace(
            active_points,
            members=tuple(
                active_points.members[index]._replace(parts=tuple(member_parts))
                for index, member_parts in groups.items()
            ),
        )
        for tile, groups in parts_by_tile.items()
    }


def _load_or_compute_summary(
    item: tuple[TileIndex, TilePoints, str | None], tiling: TileGrid, files: Files | None
) -> TileSummary | None:
    tile, source, key = item
    if not (files and key):
        return _compute_summary(tile, source, tiling)
    if (summary := find_summary(files, key, tile)) is None and (
        summary := _compute_summary(tile, source, tiling)
    ):
        write_summary(files, key, summary)
    return summary


def _load_summary_extent(*arguments: Any) -> TileSummary | None:
    summary = _load_or_compute_summary(*arguments)
    if summary and len(summary.means):
        return summary._replace(means=np.reshape(Box.from_points(summary.means), (2, 2)))
    return summary


def _compute_summary(tile: TileIndex, source: TilePoints, tiling: TileGrid) -> TileSummary | None:
    core, cells_per_side = tiling.get_box(tile.position), int(tiling.size) // MEAN_CELL_SIZE
    sums, extents, point_count, digest = np.zeros((cells_per_side, cells_per_side, 4)), [], 0, 0
    for rows in source.read_batches(tiling.get_halo_box(tile.position)):
        add_to_cell_sums(rows, core.west, core.south, float(MEAN_CELL_SIZE), sums)
        extents.append(Box.from_points(rows))
        point_count, digest = point_count + len(rows), (digest + compute_content_digest(rows)) % 2**64
    if not point_count:
        return None
    window = find_tile_nodes(tiling, tile, Box.union(np.array(extents)))
    return TileSummary(
        tile,
        window,
        point_count,
        float(sums[..., WEIGHT].sum()),
        digest,
        compute_cell_means(sums) / (LEVEL_RATIO, LEVEL_RATIO, 1, 1),
    )
