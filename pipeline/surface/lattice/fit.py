"""The fit of the lattice to all of a store's surveys, zone by zone, including those held in shards."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from conditioning.scaling import scale_symmetric
from pipeline.change.active_points import ActivePoints
from pipeline.runtime.engine import Engine
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY
from pipeline.spatial.sampling import compute_content_digest
from pipeline.store.arrays import write_array
from pipeline.store.files import Files
from pipeline.store.fit_record import Condition, FitRecord, Zone
from pipeline.store.keys import compute_key
from pipeline.store.lattice_units import box_to_lattice_units
from pipeline.store.manifest import Manifest
from pipeline.store.points import read_sample
from pipeline.surface.constraints.shapes import ShapeConstraints
from pipeline.surface.lattice.kernels.assembly import Block
from pipeline.surface.lattice.kernels.multigrid import stencil_to_dense
from pipeline.surface.lattice.kernels.penalty import Penalty
from pipeline.surface.lattice.kernels.quadtree import Region
from pipeline.surface.lattice.kernels.reducer import constrain_boundary
from pipeline.surface.lattice.kernels.tiling import (
    LEVEL_RATIO,
    TileIndex,
    find_level_tiles,
)
from pipeline.surface.lattice.levels import solve_level, solve_levels
from pipeline.surface.lattice.overlay import ZoneOverlay, ZonePoints
from pipeline.surface.lattice.stored_tiles import StoredTiles
from pipeline.surface.lattice.summaries import (
    find_tiles_near_boxes,
    group_sources_by_tile,
    summarise_finest,
    summarise_levels,
)
from pipeline.surface.lattice.term import Lattice, get_tile_grid, get_zones, make_zone_manifest
from pipeline.surface.lattice.zones import PlannedZone, plan_zones

CONDITION_WINDOW_SIDE = 16  # In centres. It is small enough for a dense eigenvalue solve.
MACHINE_EPSILON = float(np.finfo(float).eps)


def fit_lattice(
    engine: Engine, files: Files, manifest: Manifest, within: Box | None, into: Files
) -> FitRecord:
    """Fit the surveys of `manifest`, whose points are in `files`, and write the tiles to `into`.

    If `within`, a box in map units, is given, the finest tiles outside it are omitted. See `Basis.fit`.
    """
    return _fit_zones(engine, files, manifest, plan_zones(engine, files, manifest), within, into)


def refit_tiles(engine: Engine, files: Files, manifest: Manifest, indexes: Iterable[TileIndex]) -> FitRecord:
    """Solve the finest tiles `indexes` again with all surveys of `manifest`, keeping the coarse levels.

    Zones overlap, so a store with several zones is refitted completely, which leaves it with no shards.
    """
    frame, fit = manifest.lattice
    planned_zones = plan_zones(engine, files, manifest)
    if len(planned_zones) > 1 or len(zones := get_zones(frame, fit)) > 1:
        return _fit_zones(engine, files, manifest, planned_zones, None, files)
    sources = {
        index: ActivePoints.from_manifest(files, manifest, get_tile_grid(frame).get_halo_box(index.position))
        for index in indexes
    }
    shapes = ShapeConstraints.from_manifest(files, manifest)
    level = summarise_finest(engine, files, frame, sources)
    tiles = solve_level(
        engine, frame, level, StoredTiles(files, fit.pages), fit.top_level, zones[0], shapes=shapes
    )
    zone = zones[0].replace(pages=tiles.write_pages())
    return fit.replace(pages=zone.pages, **_summarise_fit(files, [zone]))


def _fit_zones(
    engine: Engine,
    files: Files,
    manifest: Manifest,
    planned_zones: Sequence[PlannedZone],
    requested_region: Box | None,
    output_files: Files,
) -> FitRecord:
    frame, previous_fit = manifest.frame, manifest.fit
    assert frame is not None
    # Only the coarsest zone's tiles store total heights, so only they stay valid when other zones change.
    previous_zone = get_zones(frame, previous_fit)[0] if previous_fit and output_files is files else None
    fit = FitRecord(
        surveys=[survey.id for survey in manifest.sort_surveys_by_date()],
        top_level=0,
        pages={},
        **_summarise_fit(output_files, []),
    )
    for zone_index, (zone, region) in enumerate(planned_zones):
        finer_regions = tuple(entry.region for entry in planned_zones[zone_index + 1 :] if entry.region)
        overlay = ZoneOverlay(
            zone.frame, region, finer_regions, Lattice(output_files, frame, fit) if zone_index else None
        )
        reusable_zone = (
            previous_zone if previous_zone and previous_zone.frame == zone.frame and not zone_index else None
        )
        fit = fit.replace(
            zones=[
                *fit.zones,
                _fit_zone(
                    engine, files, manifest, zone, overlay, reusable_zone, requested_region, output_files
                ),
            ]
        )
    (main_zone,) = [zone for zone in fit.zones if zone.level == 0]
    return fit.replace(
        top_level=main_zone.top_level,
        pages=main_zone.pages,
        zones=fit.zones if len(planned_zones) > 1 else [],
        condition=estimate_lattice_condition(files, manifest),
        **_summarise_fit(output_files, fit.zones),
    )


def _fit_zone(
    engine: Engine,
    files: Files,
    manifest: Manifest,
    zone: Zone,
    overlay: ZoneOverlay,
    previous_zone: Zone | None,
    requested_region: Box | None,
    output_files: Files,
) -> Zone:
    """Return `zone` with its tiles solved and written to `output_files`."""
    frame, tiling, zone_manifest = zone.frame, get_tile_grid(zone.frame), make_zone_manifest(zone, manifest)
    if overlay.region:
        indexes = find_tiles_near_boxes(overlay.region.boxes / frame.spacing, tiling)
        active_points = {
            index: ActivePoints.from_manifest(files, zone_manifest, tiling.get_halo_box(index.position))
            for index in indexes
        }
    else:
        active_points = group_sources_by_tile(engine, ActivePoints.from_manifest(files, zone_manifest))
    requested_box = requested_region and box_to_lattice_units(frame, requested_region).buffer(frame.halo)
    if requested_box and output_files is not files:
        # A fit for one box reads only the points near it.
        nearby_tiles = set(
            find_level_tiles(
                tiling, 0, requested_box.intersection(box_to_lattice_units(frame, Box(*manifest.extent)))
            )
        )
        active_points = {
            index: points for index, points in active_points.items() if index in nearby_tiles
        } or active_points
    if is_only_zone := not (overlay.below or overlay.finer):
        finest = summarise_finest(engine, output_files, frame, active_points)
    else:
        sources = {
            index: ZonePoints(active_points[index], overlay.clip(tiling.get_halo_box(index.position)))
            for index in active_points
        }
        finest = summarise_finest(engine, output_files, frame, active_points, sources, overlay.key)
    levels = summarise_levels(engine, finest, tiling, overlay.coarse_levels if overlay.below else None)
    if requested_box:
        levels[0] = [
            entry for entry in levels[0] if requested_box.intersects(np.array([entry.summary.window]))[0]
        ]
    tiles, top_level = solve_levels(
        engine,
        output_files,
        frame,
        levels,
        previous_zone,
        None if is_only_zone else overlay,
        ShapeConstraints.from_manifest(files, manifest),
    )
    zone = zone.replace(top_level=top_level, pages=tiles.write_pages())
    if overlay.region is None or overlay.below is None:
        return zone
    # A node's basis function has a support radius of two nodes.
    boxes = [
        Box(*tile.window).buffer(2).scale(LEVEL_RATIO**tile_index.level)
        for tile_index, tile in tiles.newer.items()
        if tile_index.level < top_level
    ]
    extent = Box.union(np.array(boxes)).scale(frame.spacing / overlay.below.frame.spacing) if boxes else None
    return zone.replace(extent=extent, cells=_write_region(output_files, overlay.region))


def _write_region(files: Files, region: Region) -> str:
    rows = region.to_rows()
    key = compute_key("region", compute_content_digest(rows))
    draft = files.get_draft_path(f"summaries/{key}")
    write_array(files, draft, rows)
    files.publish(draft, f"summaries/{key}")
    return key


def _summarise_fit(files: Files, zones: Sequence[Zone]) -> dict[str, Any]:
    """Return the fields of a `FitRecord` that aggregate the tiles of `zones`."""
    tiles = [tile for zone in zones for tile in StoredTiles(files, zone.pages)]
    finest = [tile for tile in tiles if tile.index.level == 0]
    squared_residual_sum = sum(tile.mean_square_residual * tile.points for tile in finest)
    return {
        "tiles": len(finest),
        "centres": sum(len(tile.window.rows) * len(tile.window.columns) for tile in finest),
        "blunders": sum(tile.blunders for tile in finest),
        "iterations": max((tile.iterations for tile in tiles), default=0),
        "residual": float(
            f"{np.sqrt(squared_residual_sum / max(sum(tile.points for tile in finest), 1)):.3g}"
        ),
    }


def estimate_lattice_condition(files: Files, manifest: Manifest) -> Condition:
    """Estimate the condition number in a central window of the store `files`, constrained like a tile."""
    frame = manifest.frame
    assert frame is not None
    largest_survey = max(manifest.surveys, key=lambda survey: survey.points)
    sample = read_sample(files, largest_survey)[:, XY]
    x, y = sample[np.argmin(np.hypot(*(sample - np.median(sample, axis=0)).T))]
    west, south = np.floor(box_to_lattice_units(frame, Box(x, y, x, y))[:2]) - CONDITION_WINDOW_SIDE // 2
    box, block = (
        Box(west, south, west + CONDITION_WINDOW_SIDE - 3, south + CONDITION_WINDOW_SIDE - 3),
        Block.zeros(CONDITION_WINDOW_SIDE, CONDITION_WINDOW_SIDE, np.float64),
    )
    for rows in ActivePoints.from_manifest(files, manifest, box).read_batches(box):
        block.add_points(rows, int(west), int(south))
    penalty = Penalty(frame.smoothing, frame.tension)
    constrain_boundary(block, penalty, np.zeros((CONDITION_WINDOW_SIDE, CONDITION_WINDOW_SIDE)))
    penalty.add_to(block.band)
    matrix = stencil_to_dense(block.band)
    spectra = map(np.linalg.eigvalsh, (matrix, scale_symmetric(matrix)[0]))
    unscaled_condition, scaled_condition = (
        eigenvalues[-1] / max(eigenvalues[0], MACHINE_EPSILON * eigenvalues[-1]) for eigenvalues in spectra
    )
    return Condition.from_estimates(
        unscaled_condition,
        scaled_condition,
        f"a central window of {CONDITION_WINDOW_SIDE} x {CONDITION_WINDOW_SIDE} centres",
    )
