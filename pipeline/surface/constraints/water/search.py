"""Updating a store's water from its active surveys, block by block, and from its polygons.

Water that touches the edge of a block is searched again in a window that grows until it contains the whole
body. A body and its level therefore depend only on the returns in and around it, and an update searches only
near its survey.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pipeline.errors import emit_notice, format_count
from pipeline.runtime.batches import split_rows
from pipeline.runtime.engine import SMALL_ITEMS_PER_TASK, Engine
from pipeline.runtime.local_engines import InlineEngine
from pipeline.spatial.boxes import Box
from pipeline.spatial.morphology import open_square
from pipeline.spatial.tiling import TileGrid, TilePosition
from pipeline.store.constraint import Constraint, Water
from pipeline.store.files import Files
from pipeline.store.manifest import Manifest
from pipeline.store.points import PointSet
from pipeline.store.regions import Regions, read_constraint
from pipeline.surface.constraints.water.bodies import find_bodies
from pipeline.surface.constraints.water.graph import MARGIN
from pipeline.surface.constraints.water.overlay import WaterOverlay, intersects_water, load_mask
from pipeline.surface.constraints.water.parameters import OPEN_WATER
from pipeline.surface.constraints.water.rims import Body, find_pads
from pipeline.surface.constraints.water.windows import (
    ReturnReader,
    SearchWindow,
    can_contain_water,
    write_derived_array,
)
from pipeline.surface.interface import Term
lazy from pipeline.surface.constraints.water.polygons import compute_polygon_water

BLOCK, HALO = 512, 24  # in cells. Ponds under 30 cells wide then lie wholly within some block's window.


class _Detection(NamedTuple):
    window: SearchWindow  # The window of the body's mask.
    body: Body
    interior_xy: np.ndarray  # The map coordinates of a cell that has the mask's greatest value.

    @classmethod
    def from_body(cls, window: SearchWindow, body: Body) -> _Detection:
        """Return the detection of a `body` that was found in `window`."""
        rows, columns = np.nonzero(body.mask == body.mask.max())
        row, window = rows[len(rows) // 2], window.crop(body.box)
        column = np.quantile(columns[rows == row], 0.5, method="lower")
        return cls(window, body, window.compute_centres(np.array([row, column])))

    def contains(self, other: _Detection) -> bool:
        """Return whether the body's mask covers the interior of `other`, and both are water or both dry."""
        if bool(self.body.area) != bool(other.body.area):
            return False
        column, row = np.floor(self.window.to_cell_units(other.interior_xy)).astype(int)
        rows, columns = self.body.mask.shape
        return bool(0 <= row < rows and 0 <= column < columns and self.body.mask[row, column] > 0)


def compute_affected_box(returns: ReturnReader, box: Box) -> Box:
    """Return the box within which the points in `box` can affect water."""
    return box.buffer(HALO * returns.min_cell_size)


def search_water(
    engine: Engine, returns: ReturnReader, output_files: Files, boxes: Sequence[Box]
) -> list[Water]:
    """Return the water that intersects `boxes`, and write its arrays to `output_files`."""
    windows = _make_block_windows(returns, boxes)
    detections, seen = _search_windows(engine, returns, windows), set(windows)
    while True:
        detections = _deduplicate(detections)
        complete, fragments = (
            [detection for detection in detections if detection.body.is_complete],
            [detection for detection in detections if not detection.body.is_complete],
        )
        windows = sorted({_expand_window(fragment, seen, returns) for fragment in fragments} - seen)
        if not windows:
            return [_write_detection(returns, output_files, detection) for detection in complete]
        seen.update(windows)
        wider = [
            detection
            for detection in _search_windows(engine, returns, windows)
            if any(detection.contains(other) for other in fragments)
        ]
        # A narrow river can vanish in the larger cells of a very long window. Its fragments are then kept.
        coarse = np.array([window.box for window in windows if window.side > returns.min_cell_size]).reshape(
            -1, 4
        )
        unresolved = [
            fragment._replace(body=fragment.body._replace(is_complete=True))
            for fragment in fragments
            if np.ptp(fragment.body.levels)
            and fragment.window.box.intersects(coarse).any()
            and not any(detection.contains(fragment) for detection in wider)
        ]
        detections = complete + unresolved + wider


def _search_windows(engine: Engine, returns: ReturnReader, windows: list[SearchWindow]) -> list[_Detection]:
    return [
        detection
        for batch in engine.map("find water", _search_window, windows, returns)
        for detection in batch
    ]


def _make_clipped_window(box: Box, returns: ReturnReader) -> SearchWindow:
    """Return a window over `box`, clipped to the surveys' extent plus the margin that a body needs."""
    extent = Box(*returns.manifest.extent)
    side, _, origin = returns.make_window(box.intersection(extent))
    return SearchWindow.from_box(box.intersection(extent.buffer(2 * (MARGIN + 1) * side)), side, origin)


def _search_window(window: SearchWindow, returns: ReturnReader) -> list[_Detection]:
    cells = returns.read_cells(window)
    if (is_empty := cells.find_voids() & np.isnan(cells.water)).any():
        cells = cells.add_cover(returns.read_cover(window, is_empty))
    evaluate = partial(returns.evaluate_surface, window)
    bodies = [
        *find_pads(cells, evaluate),
        *(find_bodies(cells, evaluate) if returns.manifest.finds_water else ()),
    ]
    return [_Detection.from_body(window, body) for body in bodies]


def _make_block_windows(returns: ReturnReader, boxes: Sequence[Box]) -> list[SearchWindow]:
    """Return windows over the blocks of `boxes` that contain points which might lie beside water."""
    surveys = list(filter(can_contain_water, returns.manifest.surveys))
    grid = TileGrid(size := BLOCK * returns.min_cell_size, HALO * returns.min_cell_size)
    extents, windows = np.array([survey.extent for survey in surveys]).reshape(-1, 4), []
    limit = compute_affected_box(returns, Box(*returns.manifest.extent))
    for box in _merge_boxes([box.intersection(limit) for box in boxes if box.intersects(extents).any()]):
        if box.longer_side <= size:
            windows.append(returns.make_window(box))
            continue
        points = PointSet.from_fitted(
            returns.files, [surveys[n] for n in np.flatnonzero(box.intersects(extents))]
        )
        blocks: set[TilePosition] = set()
        for part, extent in zip(
            points.find_parts(box), points.extents[box.intersects(points.extents)], strict=True
        ):
            # The buckets' corners suffice, since a bucket that is wider than a block is nearly empty.
            bounds = (
                extent[None]
                if Box(*extent).longer_side <= size
                else part.buckets[box.intersects(part.buckets)]
            )
            x, y = bounds[:, [0, 0, 2, 2]].ravel(), bounds[:, [1, 3, 1, 3]].ravel()
            blocks.update(block for block, _ in grid.group_points(x, y))
        for block in sorted(blocks):
            if box.intersects(np.array([grid.get_box(block)]))[0]:
                windows.append(returns.make_window(grid.get_halo_box(block).intersection(box)))
    return windows


def _expand_window(fragment: _Detection, windows: set[SearchWindow], returns: ReturnReader) -> SearchWindow:
    """Return a window over `fragment`, extended by its length or more where `windows` truncate it."""
    box = fragment.window.box
    step = max(box.longer_side, BLOCK / 4 * fragment.window.side)
    edges = np.array([window.box for window in windows])
    is_cut = np.isclose(edges, box, rtol=0, atol=fragment.window.side / 2).any(axis=0)
    margins = np.array([-1, -1, 1, 1]) * np.where(is_cut, step, HALO * fragment.window.side)
    return _make_clipped_window(Box(*(box + margins).tolist()), returns)


def _merge_boxes(boxes: Sequence[Box]) -> list[Box]:
    """Replace boxes that overlap by their extent, until none do."""
    merged = np.empty((0, 4))
    for box in boxes:
        while (is_overlapping := box.intersects(merged)).any():
            box, merged = Box.union(np.vstack([merged[is_overlapping], box])), merged[~is_overlapping]
        merged = np.vstack([merged, box])
    return [Box(*box) for box in merged.tolist()]


def _deduplicate(detections: list[_Detection]) -> list[_Detection]:
    """Keep one detection of each body, preferring a complete one, then smaller cells, then a larger area."""
    detections = sorted(
        detections,
        key=lambda detection: (
            not detection.body.is_complete,
            detection.window.side,
            -detection.body.area,
            detection.window,
        ),
    )
    boxes, is_kept = (
        np.array([detection.window.box for detection in detections]),
        np.zeros(len(detections), bool),
    )
    for index, detection in enumerate(detections):
        near = np.flatnonzero(detection.window.box.intersects(boxes) & is_kept)
        is_kept[index] = not any(detections[other].contains(detection) for other in near)
    return [detections[index] for index in np.flatnonzero(is_kept)]


def _write_detection(returns: ReturnReader, output_files: Files, detection: _Detection) -> Water:
    window, body, interior_xy = detection
    levels = body.levels[body.mask > 0]
    high, low, profile = float(levels.max()), float(levels.min()), None
    if high > low:
        fractions = np.clip((high - body.levels) / (high - low), 0, 1)
        profile = write_derived_array(
            output_files, np.rint(fractions * np.iinfo(np.uint16).max).astype(np.uint16)
        )
    return Water(
        extent=window.box,
        inside=interior_xy.tolist(),
        area=body.area * window.side**2,
        levels=(high / returns.height_scale, low / returns.height_scale),
        deviation=body.deviation / abs(returns.height_scale),
        mask=write_derived_array(output_files, body.mask),
        profile=profile,
        is_dry=not body.area,
    )


def update_water(
    get_engine: Callable[[], Engine],
    files: Files,
    output_files: Files,
    manifest: Manifest,
    terms: Sequence[Term],
    changed_box: Box,
) -> Manifest:
    """Return `manifest` with its water recomputed near `changed_box`, and write the arrays to `output_files`.

    The points are read from `files`, and `terms` are their fit. `get_engine` starts Dask, which a small box
    does not need.
    """
    returns = ReturnReader.from_manifest(files, manifest, terms)
    affected_box = compute_affected_box(returns, changed_box)
    runner = InlineEngine() if affected_box.longer_side <= BLOCK * returns.min_cell_size else get_engine()
    unaffected, stale = list[Water](), list[Water]()
    for water in manifest.water:
        (stale if intersects_water(output_files, water, affected_box) else unaffected).append(water)
    from_polygons = [water for water in unaffected if water.polygon] + _compute_polygon_levels(
        runner, returns, output_files, affected_box
    )
    detected = [water for water in unaffected if water.mask]
    if manifest.finds_water or any(survey.nonground for survey in manifest.surveys):
        boxes = [compute_affected_box(returns, Box(*water.extent)) for water in stale if water.mask]
        found = search_water(runner, returns, output_files, [affected_box, *boxes])
        polygons = WaterOverlay(files, output_files, manifest.replace(water=from_polygons))
        detected += [_subtract_polygons(water, polygons) for water in found]
    # The search may have detected an unaffected body again.
    detected = list({(water.inside, water.is_dry): water for water in detected}.values())
    # Polygons come last, so that they override detected water.
    order = {constraint.name: index for index, constraint in enumerate(manifest.constraints)}
    from_polygons.sort(key=lambda water: (order[water.polygon[0]], water.polygon[1]) if water.polygon else ())
    return manifest.replace(
        water=[*sorted(detected, key=lambda water: (-water.area, water.inside)), *from_polygons]
    )


def _subtract_polygons(water: Water, polygons: WaterOverlay) -> Water:
    """Return the detected `water` with only the area that is outside `polygons` and any --keep polygon.

    Its mask stays whole, so that a polygon changes nothing outside itself.
    """
    keep_regions = Regions.from_manifest(polygons.files, polygons.manifest, "keep")
    if not (water.area and (polygons.manifest.water or keep_regions)):
        return water
    mask, side = load_mask(polygons.fit_files, water)
    is_open, is_outside = mask == OPEN_WATER, np.zeros(mask.shape, bool)
    x, y = ((np.argwhere(is_open)[:, ::-1] + 0.5) * side + water.extent[:2]).T
    is_outside[is_open] = ~polygons.contains(x, y) & ~keep_regions.contains(x, y)
    if is_outside[is_open].all():
        return water
    # An outline that is drawn a little too tightly leaves a narrow strip, which is no body of its own.
    return water.replace(area=float(open_square(is_outside).sum() * side**2))


def _compute_polygon_levels(
    engine: Engine, returns: ReturnReader, output_files: Files, affected_box: Box
) -> list[Water]:
    shapes = [
        (constraint, int(shape_index))
        for constraint in returns.manifest.constraints
        if constraint.kind == "water"
        for shape_index in np.flatnonzero(
            affected_box.intersects(read_constraint(returns.files, constraint).boxes)
        )
    ]
    batches = [shapes[start:stop] for start, stop in split_rows(len(shapes), SMALL_ITEMS_PER_TASK)]
    levelled = [
        water
        for batch in engine.map("level water", _compute_batch_levels, batches, returns, output_files)
        for water in batch
    ]
    surveyed = Box(*returns.manifest.extent)
    unlevelled_names = [
        constraint.name
        for (constraint, shape_index), water in zip(shapes, levelled, strict=True)
        if water is None
        and surveyed.intersects(read_constraint(returns.files, constraint).boxes[[shape_index]])[0]
    ]
    if unlevelled_names:
        emit_notice(
            f"No level was found for {format_count(len(unlevelled_names), 'water polygon')} of "
            f"{unlevelled_names[0]}, from heights or from points along the shore, so it is not flat. Give "
            "its height in a field called `level`."
        )
    return [water for water in levelled if water]


def _compute_batch_levels(
    shapes: list[tuple[Constraint, int]], returns: ReturnReader, output_files: Files
) -> list[Water | None]:
    return [
        compute_polygon_water(constraint, shape_index, returns, output_files)
        for constraint, shape_index in shapes
    ]
