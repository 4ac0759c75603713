"""Cross-validate a surface: refit it without some of its points, and measure the errors at those points.

A hold-out fit covers a window of the lattice. The store's shards, breaklines and water are then rebuilt over
it, also without the held-out points, so that the scored surface is the one that a raster shows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import override
from uuid import uuid4

import numpy as np

from pipeline.products.uncertainty.deviations import get_calibration
from pipeline.products.uncertainty.holdout_fits import (
    HoldOutFit,
    HoldOutPattern,
    HoldOutPlanner,
    HoldOutWindow,
)
from pipeline.products.validation.residuals import Scores
from pipeline.runtime.engine import Engine
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY, X, Y, Z
from pipeline.store.lattice_units import evaluate_trend
from pipeline.store.regions import Regions
from pipeline.surface.constraints.breaklines.overlay import BreaklineOverlay
from pipeline.surface.holdout_fits import HoldoutShards
from pipeline.surface.interface import Term
from pipeline.surface.model import Model

# For each zone and hold-out pattern. A heuristic trade-off between RMSE stability and run time.
WINDOW_COUNT = 48


def cross_validate(engine: Engine, model: Model, hold_out: HoldOutPattern) -> Scores:
    """Return the errors of `model` at the points that the pattern `hold_out` selects in sample windows."""
    windows = [
        (planner, window)
        for planner in HoldOutPlanner.create_for_zones(model)
        for window in planner.select_windows(WINDOW_COUNT)
    ]
    return Scores.concatenate(engine.map("cross-validate", _score_window, windows, hold_out))


def _score_window(zone_and_window: tuple[HoldOutPlanner, HoldOutWindow], hold_out: HoldOutPattern) -> Scores:
    planner, window = zone_and_window
    model, calibration, scores = planner.model, get_calibration(planner), []
    for hold_out_fit in planner.fit_folds(window, hold_out):
        surface = _HoldOutSurface(planner, hold_out_fit)
        x, y, z = surface.to_map_coordinates(hold_out_fit.scored_points).T.copy()
        heights = surface.evaluate(x - model.frame.origin[0], y - model.frame.origin[1])
        deviations = (
            calibration.predict_held_out_deviations(hold_out_fit) if calibration else np.full(len(z), np.nan)
        )
        for overlay in model.overlays:
            if isinstance(overlay, BreaklineOverlay):
                overlay = _HoldOutBreaklines(overlay.constraints, [surface], overlay.water, surface=surface)
            overlay.update_heights(x, y, heights)
            overlay.update_deviations(x, y, deviations)
        scores.append(Scores(z, heights - z, deviations, hold_out_fit.weights, x, y))
    return Scores.concatenate(scores)


@dataclass(frozen=True)
class _HoldOutSurface(Term):
    """The lattice of a hold-out fit, plus the store's shards refitted without the held-out points."""

    planner: HoldOutPlanner
    hold_out_fit: HoldOutFit

    def to_map_coordinates(self, points: np.ndarray) -> np.ndarray:
        """Convert detrended `points`, in lattice units, to (x, y, z) in the store's CRS."""
        xy, frame = points[:, XY] * self.planner.unit, self.planner.frame
        return np.column_stack([xy + frame.origin, points[:, Z] + evaluate_trend(frame, *xy.T)])

    @cached_property
    def box(self) -> Box:
        """The extent of the hold-out fit's points, in map units from the origin."""
        return Box.from_points(self.hold_out_fit.points).scale(self.planner.unit)

    @override
    def evaluate(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        heights: np.ndarray = self._evaluate_lattice(x, y) + self._shards.evaluate(x, y)
        return heights

    def _evaluate_lattice(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the trend at (`x`, `y`), plus the lattice's height at the nearest location in `box`."""
        (west, south, east, north), unit = self.box, self.planner.unit
        u, v = np.clip(x, west, east) / unit, np.clip(y, south, north) / unit
        heights: np.ndarray = self.hold_out_fit.evaluate_heights(u, v) + evaluate_trend(
            self.planner.frame, x, y
        )
        return heights

    @cached_property
    def _shards(self) -> HoldoutShards:
        xy = self.hold_out_fit.points[:, XY] * self.planner.unit
        return HoldoutShards(self.planner.model, xy, self.hold_out_fit.is_held_out, self._evaluate_lattice)


@dataclass(frozen=True)
class _HoldOutBreaklines(BreaklineOverlay):
    """Breaklines that are triangulated without the held-out points."""

    surface: _HoldOutSurface = field(kw_only=True)

    @cached_property
    def _cache_key(self) -> str:
        return uuid4().hex  # A unique cache key, so that no other overlay shares its triangulation.

    @override
    def _read_points(self, box: Box) -> Iterator[np.ndarray]:
        hold_out_fit = self.surface.hold_out_fit
        points = box.select(self.surface.to_map_coordinates(hold_out_fit.points[~hold_out_fit.is_held_out]))
        yield points[
            ~Regions.from_manifest(self.water.files, self.water.manifest, "water").contains(
                points[:, X], points[:, Y]
            )
        ]
