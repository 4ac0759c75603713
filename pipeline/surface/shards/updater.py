"""Add one survey to a fitted surface, or remove it, changing only the area near it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.change.active_points import (
    ActivePoints,
    compute_influence_radius,
    compute_survey_statistics,
    get_sounding_radius,
)
from pipeline.ingest.spacing import get_spacing
from pipeline.runtime.engine import Engine
from pipeline.runtime.local_engines import InlineEngine
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.columns import XY
from pipeline.spatial.tiling import TilePosition
from pipeline.store.files import Files
from pipeline.store.fit_record import BufferedSurvey
from pipeline.store.lattice_units import box_to_lattice_units
from pipeline.store.manifest import Manifest
from pipeline.store.points import PointSet
from pipeline.store.survey import Survey
from pipeline.surface.interface import UpdateMethod
from pipeline.surface.lattice.fit import refit_tiles
from pipeline.surface.lattice.kernels.tiling import (
    TileIndex,
)
from pipeline.surface.lattice.stored_tiles import StoredTiles
from pipeline.surface.lattice.summaries import find_tiles_near_part
from pipeline.surface.lattice.term import get_tile_grid
from pipeline.surface.shards import shard_grid
from pipeline.surface.shards.stored_packs import get_shard_spacing, parse_pack_name
from pipeline.surface.shards.sync import (
    HALO_CELLS,
    INFLUENCE_RADIUS,
    PACKS_PER_TASK,
    SyncRequest,
    find_contributing_tiles,
    get_sample_cell_size,
    select_stiffness,
    sync_shards,
)


class UpdateParameters(NamedTuple):
    """The heuristics that select the update method and the scale of the shards."""

    # A survey over 64 times more closely spaced than the fitted points is refitted.
    min_scale: int = -6
    # The maximum steps along a survey line per shard spacing. A line then adds about 50 samples to a shard.
    max_line_steps: int = 4
    # The time per shard sample, relative to a tile's time per centre.
    shard_sample_cost: int = 60
    # The time per point in a tile, in the same unit.
    tile_point_cost: float = 0.25


UPDATE_PARAMETERS = UpdateParameters()


@dataclass
class SurfaceUpdater:
    """An updater of the fit in `manifest`, which the caller then commits.

    `get_engine` starts Dask, and small jobs never call it.
    """

    files: Files
    manifest: Manifest
    get_engine: Callable[[], Engine]

    def add_survey(self, survey: Survey, method: UpdateMethod) -> None:
        """Add `survey`, which the manifest already lists, to the fit by `method`."""
        frame, fit = self.manifest.lattice
        self._update_fit(surveys=[*fit.surveys, survey.id], folded=False)
        parts, margin = (
            PointSet.from_fitted(self.files, [survey]).find_parts(UNBOUNDED_BOX),
            self._compute_influence(survey)[1] + self._compute_influence_radius(survey),
        )
        tiles = set().union(*(find_tiles_near_part(part, frame, margin) for part in parts))
        if method == "auto":
            method = (
                "shards"
                if self._estimate_sample_count(survey) * UPDATE_PARAMETERS.shard_sample_cost
                < self._estimate_refit_cost(tiles)
                else "refit"
            )
        # Shards cannot remove water returns, which may lie far from the soundings that exclude them.
        if get_sounding_radius(self.files, survey, [other for other in self.manifest.surveys if other.water]):
            method = "refit"
        if method == "refit" or (scale := self._select_scale(survey)) is None:
            self._refit_tiles(tiles)
            return
        if all(state.scale != scale for state in fit.buffered.values()):
            self._update_fit(
                stiffness=fit.stiffness | {scale: select_stiffness(self.files, self.manifest, survey, scale)}
            )
        self._update_fit(buffered=fit.buffered | {survey.id: BufferedSurvey(scale=scale)})
        request = self._create_request(survey, scale)._replace(new_survey_id=survey.id)
        self._refit_tiles(self._sync_shards(request))

    def is_only_in_shards(self, survey: Survey) -> bool:
        """Return whether `survey` is in the shards and in no tile."""
        buffered = self.manifest.lattice[1].buffered.get(survey.id)
        return buffered is not None and not buffered.folded_tiles

    def remove_survey(self, survey: Survey) -> None:
        """Remove `survey`, which is only in shards and which the manifest no longer lists."""
        _, fit = self.manifest.lattice
        buffered = dict(fit.buffered)
        request = self._create_request(survey, buffered.pop(survey.id).scale)
        self._update_fit(surveys=[other for other in fit.surveys if other != survey.id], buffered=buffered)
        self._refit_tiles(self._sync_shards(request))

    def _update_fit(self, **fields: object) -> None:
        self.manifest = self.manifest.replace(fit=self.manifest.lattice[1].replace(**fields))

    def _estimate_refit_cost(self, tile_indices: set[TileIndex]) -> float:
        _, fit = self.manifest.lattice
        tiles = filter(None, map(StoredTiles(self.files, fit.pages).get, tile_indices))
        return sum(
            math.prod(tile.window.shape) + UPDATE_PARAMETERS.tile_point_cost * tile.points for tile in tiles
        )

    def _select_scale(self, survey: Survey) -> int | None:
        """Return the shard scale for `survey`, or None if none is suitable.

        Overlapping shards must have the same scale.
        """
        frame, fit = self.manifest.lattice
        statistics = compute_survey_statistics(self.files, frame, survey)
        spacing = min(
            math.sqrt(statistics.along * statistics.across),
            UPDATE_PARAMETERS.max_line_steps * statistics.along,
        )
        preferred_scale = round(math.log2(spacing / get_shard_spacing(frame, 0)))
        if preferred_scale < UPDATE_PARAMETERS.min_scale or get_spacing(self.files, survey).mixed:
            return None
        margin = 2 * INFLUENCE_RADIUS * frame.spacing * get_shard_spacing(frame, 0)
        others = [other for other in self.manifest.surveys if other.id in fit.buffered]
        is_nearby = (
            Box(*survey.extent)
            .buffer(margin)
            .intersects(np.array([other.extent for other in others]).reshape(-1, 4))
        )
        active_scales = {parse_pack_name(name)[0] for name in fit.packs}
        scales = {
            fit.buffered[other.id].scale for other, is_near in zip(others, is_nearby, strict=True) if is_near
        } & active_scales
        if not scales:
            return min(preferred_scale, 0)
        return scales.pop() if len(scales) == 1 and preferred_scale >= min(scales) - 1 else None

    def _compute_influence(self, survey: Survey) -> tuple[Box, float]:
        """Return the box in which `survey` may change the active points, and a margin.

        The margin is the maximum distance of a change from the survey's points. Both are in lattice units.
        The survey affects other surveys' points inside its footprint. Later surveys were compared with the
        points that remained, so their overlap decisions may change too, over their whole extent.
        """
        frame, _ = self.manifest.lattice
        statistics, box = (
            compute_survey_statistics(self.files, frame, survey),
            box_to_lattice_units(frame, Box(*survey.extent)),
        )
        box, ordered = box.buffer(statistics.boundary_width), self.manifest.sort_surveys_by_date()
        if ordered[-1].id == survey.id:
            return box, statistics.gap_radius
        active_points = ActivePoints.from_manifest(self.files, self.manifest, box)
        return active_points.compute_halo_box(box), statistics.gap_radius + active_points.margin

    def _compute_influence_radius(self, survey: Survey) -> float:
        """Return the distance, in lattice units, within which `survey` affects grids and water returns."""
        return (
            compute_influence_radius(self.files, self.manifest, [survey]) / self.manifest.lattice[0].spacing
        )

    def _estimate_sample_count(self, survey: Survey) -> float:
        """Estimate the shard samples for `survey`: one per point, or one per cell that it shifts."""
        frame, _ = self.manifest.lattice
        statistics = compute_survey_statistics(self.files, frame, survey)
        return survey.points * max(
            statistics.along * statistics.across / get_sample_cell_size(frame) ** 2, 1.0
        )

    def _create_request(self, survey: Survey, scale: int) -> SyncRequest:
        """Return a request for the packs at `scale` that `survey` affects."""
        frame, _ = self.manifest.lattice
        unit, (box, margin) = get_shard_spacing(frame, scale), self._compute_influence(survey)
        influence = INFLUENCE_RADIUS * unit + HALO_CELLS * get_sample_cell_size(frame)
        dirty_box, margin = box.buffer(influence), margin + influence
        positions: set[TilePosition] = set()
        for batch in PointSet.from_fitted(self.files, [survey]).read(UNBOUNDED_BOX):
            positions |= shard_grid.find_packs_near(
                (batch[:, XY] - frame.origin) / (frame.spacing * unit), margin / unit
            )
        return SyncRequest(
            scale,
            [
                position
                for position in positions
                if shard_grid.PACKS.get_box(position).scale(unit).intersects(np.array([dirty_box]))[0]
            ],
            dirty_box,
        )

    def _sync_shards(self, request: SyncRequest) -> set[TileIndex]:
        """Run `request`, and return the tiles that must be refitted because shards are unsuitable there."""
        engine = InlineEngine() if len(request.positions) <= PACKS_PER_TASK else self.get_engine()
        fit, refit_boxes = sync_shards(engine, self.files, self.manifest, request)
        self.manifest = self.manifest.replace(fit=fit)
        return {
            tile for box in refit_boxes for tile in find_contributing_tiles(self.manifest.lattice[0], box)
        }

    def _refit_tiles(self, tiles: set[TileIndex]) -> None:
        """Refit `tiles` with every survey, then update the shards that overlap them."""
        while tiles:
            frame, fit = self.manifest.lattice
            tiling, buffered = get_tile_grid(frame), dict(fit.buffered)
            halo_boxes = np.array([tiling.get_halo_box(tile.position) for tile in sorted(tiles)])
            for survey in (survey for survey in self.manifest.surveys if survey.id in buffered):
                box = box_to_lattice_units(frame, Box(*survey.extent))
                box = box.buffer(get_sample_cell_size(frame) + self._compute_influence_radius(survey))
                if intersecting := {
                    tile.position
                    for tile, is_intersecting in zip(sorted(tiles), box.intersects(halo_boxes), strict=True)
                    if is_intersecting
                }:
                    state = buffered[survey.id]
                    buffered[survey.id] = state.replace(
                        folded_tiles=sorted(intersecting.union(state.folded_tiles))
                    )
            self._update_fit(buffered=buffered)
            self.manifest = self.manifest.replace(
                fit=refit_tiles(self.get_engine(), self.files, self.manifest, tiles)
            )
            tiles = set().union(*map(self._sync_shards, list(self._create_tile_requests(tiles))))

    def _create_tile_requests(self, tiles: set[TileIndex]) -> Iterator[SyncRequest]:
        """Yield a request per scale for the packs that overlap `tiles`, or contain a survey that does."""
        frame, fit = self.manifest.lattice
        halo_boxes = np.array([get_tile_grid(frame).get_halo_box(tile.position) for tile in tiles])
        packs = list(map(parse_pack_name, fit.packs))
        for scale in sorted({state.scale for state in fit.buffered.values()}):
            unit, positions = (
                get_shard_spacing(frame, scale),
                {position for pack_scale, position in packs if pack_scale == scale},
            )
            for survey in self.manifest.surveys:
                if (state := fit.buffered.get(survey.id)) and state.scale == scale and state.folded_tiles:
                    positions.update(self._create_request(survey, scale).positions)
            nearby_positions = [
                position
                for position in positions
                if shard_grid.PACKS.get_box(position)
                .buffer(INFLUENCE_RADIUS)
                .scale(unit)
                .intersects(halo_boxes)
                .any()
            ]
            yield SyncRequest(scale, nearby_positions, Box.union(halo_boxes))
