"""Cropping of sources, so that only the region that a raster's bounds need is read."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pipeline.crs.projections import compute_ground_scale
from pipeline.crs.systems import EARTH_RADIUS, get_horizontal_crs, get_transformer, is_same_horizontal_crs
from pipeline.errors import TerrafitError, emit_notice
from pipeline.formats.source import Batch, InputChunk, ReadWindow, Source
from pipeline.settings import Settings
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.columns import X, Y
from pipeline.spatial.footprint import MAX_HOLE_WIDTH

# Every point within this many cells of the bounds, or within --max-gap, is read. A point's influence on the
# surface decays within a few cells.
MIN_HALO_CELLS = 8
# Gaps of up to MAX_HOLE_WIDTH or 30 point spacings are filled, so their far sides are read too. The spacings
# allow for ground that is a quarter of the returns. An octree is read at full depth throughout: the fit takes
# its settings from all the points, so a margin of coarse nodes alone would coarsen the lattice.
GAP_HALO_SPACINGS = 60


@dataclass(frozen=True)
class CroppedChunk:
    """The points of `chunk` inside `box`.

    An octree's coarse nodes extend far outside the box, and are sparse there.
    """

    chunk: InputChunk
    box: Box

    def read(self) -> Iterator[Batch]:
        """Yield the points inside the box, omitting empty batches."""
        for batch in self.chunk.read():
            if len(rows := self.box.find_points(batch.points[:, X], batch.points[:, Y])):
                yield batch.take(rows)


def crop_sources(sources: Sequence[Source], settings: Settings, *, is_stored: bool) -> list[Source]:
    """Return `sources`, cropped to `settings.bounds` and a halo where that saves reading.

    Remote inputs are cropped. So are local octrees, unless `is_stored`: the points are to be kept in a store.
    """
    crop_mask = [
        source.select_chunks is not None
        and (not isinstance(source.path, Path) or (source.is_octree and not is_stored))
        for source in sources
    ]
    if not (settings.bounds and any(crop_mask)) or settings.like or settings.max_gap == math.inf:
        return list(sources)
    systems = [settings.crs or source.reference.crs for source in sources]
    first_crs = next(filter(None, systems), None)
    if not settings.to_crs and first_crs and get_horizontal_crs(first_crs).is_geographic:
        return list(sources)  # The bounds are then in a projection that is chosen from all the points.
    results = [
        _crop_source(
            source, _compute_window(source, settings, settings.to_crs or first_crs, system or first_crs)
        )
        if is_croppable
        else source
        for source, system, is_croppable in zip(sources, systems, crop_mask, strict=True)
    ]
    if not (nonempty := [source for source in results if source.chunks]):
        west, south, east, north = _get_extent(sources[0])
        raise TerrafitError(
            f"The bounds miss the points: {sources[0].name} covers {west:.10g} {south:.10g} {east:.10g} "
            f"{north:.10g} in its own coordinates. Correct --bounds, which are in the output's."
        )
    windows = [source.window for source in results if source.window]
    if windows and not any(source.window for source in nonempty):
        # The survey must still record that it is cropped.
        nonempty[0] = replace(nonempty[0], window=windows[0])
    if windows and is_stored:
        emit_notice(
            "Only the points near --bounds were fetched, so the store holds a cropped survey. Leave out "
            "--bounds to keep all of it."
        )
    # The first input sets the survey's coordinate system, even if it gives no points.
    needs_first_source = not results[0].chunks and results[0].reference != nonempty[0].reference
    return [results[0], *nonempty] if needs_first_source else nonempty


def _crop_source(source: Source, window: ReadWindow | None) -> Source:
    extent = _get_extent(source)
    if not (window and source.select_chunks) or (intersection := window.box.intersection(extent)) == extent:
        return source
    return replace(
        source,
        chunks=[
            CroppedChunk(chunk, window.box)
            for chunk in (source.select_chunks(window) if _compute_area(intersection) else [])
        ],
        row_count=round(source.row_count * _compute_area(intersection) / _compute_area(extent)),
        extent=source.extent and intersection,
        window=window,
    )


def _compute_window(
    source: Source, settings: Settings, bounds_crs: str | None, crs: str | None
) -> ReadWindow | None:
    """Return the window that the bounds need, in the source's `crs`, or None if it cannot be determined."""
    extent, bounds = _get_extent(source), Box(*settings.bounds or UNBOUNDED_BOX)
    boxes = [bounds, bounds.buffer(max(MIN_HALO_CELLS * (settings.resolution or 0), settings.max_gap or 0))]
    metres_per_unit = 1.0  # The ground distance of one of the source's units.
    if crs and bounds_crs:
        if not is_same_horizontal_crs(bounds_crs, crs):
            boxes = [Box(*get_transformer(bounds_crs, crs).transform_bounds(*box)) for box in boxes]
        horizontal_crs, centre = get_horizontal_crs(crs), np.mean(np.reshape(boxes[0], (2, 2)), axis=0)
        metres_per_unit = horizontal_crs.axis_info[0].unit_conversion_factor * math.sqrt(
            compute_ground_scale(crs, *centre).area
        )
        if horizontal_crs.is_geographic:
            if extent.east > 180 or extent.west < -180:
                return None
            metres_per_unit *= EARTH_RADIUS * np.cos(metres_per_unit * np.abs(boxes[1][1::2]).max())
    bounds, min_box = boxes
    if not (
        0 < _compute_area(min_box) < math.inf and 0 < _compute_area(extent) < math.inf and metres_per_unit > 0
    ):
        return None
    point_count = source.row_count or (source.grid.rows * source.grid.columns if source.grid else 1)
    spacing = math.sqrt(_compute_area(extent) / point_count)
    halo = float(max(MAX_HOLE_WIDTH / metres_per_unit, GAP_HALO_SPACINGS * spacing))
    return ReadWindow(Box.union(np.array([min_box, bounds.buffer(halo)])))


def _get_extent(source: Source) -> Box:
    if grid := source.grid:
        south, east = grid.north - grid.rows * grid.height, grid.west + grid.columns * grid.width
        return Box(grid.west, south, east, grid.north)
    return Box(*source.extent or UNBOUNDED_BOX)


def _compute_area(box: Box) -> float:
    return max(box.east - box.west, 0) * max(box.north - box.south, 0)
