"""A fitted state of a store, which tasks evaluate in map units."""

from dataclasses import dataclass
from functools import cached_property, reduce
from operator import iadd

import numpy as np

from pipeline.errors import TerrafitError
from pipeline.spatial.columns import X, Y, Z
from pipeline.spatial.raster import select_grid_xy
from pipeline.store.files import Files
from pipeline.store.fit_record import FitParameters, FitRecord, Zone
from pipeline.store.manifest import Manifest
from pipeline.store.points import PointSet
from pipeline.store.regions import Regions, select_fitted_points
from pipeline.store.store import Store
from pipeline.surface.bases import get_basis
from pipeline.surface.constraints.shapes import CoastlineOverlay, DesignOverlay
from pipeline.surface.constraints.water.overlay import WaterOverlay
from pipeline.surface.interface import Basis, Overlay, Term
lazy from pipeline.surface.constraints.breaklines.overlay import BreaklineOverlay
lazy from pipeline.surface.lattice.term import Lattice, get_zones

# Beyond this many nodes from the origin, float64 cannot distinguish adjacent nodes.
MAX_NODE_OFFSET = 2.0**50


@dataclass(frozen=True)
class Model:
    """A surface: the sum of its basis's terms, with breaklines, water and a coastline applied in turn."""

    files: Files  # The location of the fit.
    frame: FitParameters
    fit: FitRecord
    points: PointSet  # The surveys, in date order.
    nonground: PointSet
    manifest: Manifest

    @classmethod
    def from_store(cls, store: Store) -> Model:
        """Return the current surface of `store`. Raise TerrafitError if it has unfitted points."""
        if not store.manifest.is_fitted:
            root = store.files.root
            raise TerrafitError(
                f"The store {root} has points that are not fitted yet. Run `terrafit fit {root}`."
            )
        return cls.from_manifest(store.files, store.manifest, store.files)

    @classmethod
    def from_manifest(cls, point_files: Files, manifest: Manifest, fit_files: Files) -> Model:
        """Return the surface of `manifest`, with its points in `point_files` and its fit in `fit_files`."""
        surveys = manifest.sort_surveys_by_date()
        return cls(
            fit_files,
            *manifest.lattice,
            select_fitted_points(point_files, manifest, surveys),
            PointSet.from_nonground(point_files, surveys),
            manifest,
        )

    @cached_property
    def basis(self) -> Basis:
        """The basis that the surface was fitted on."""
        return get_basis(self.manifest)

    @cached_property
    def terms(self) -> list[Term]:
        """The terms whose sum is the surface, before any overlay."""
        return self.basis.load_terms(self.files, self.manifest)

    @cached_property
    def zones(self) -> list[Zone]:
        """The zones of local point spacing, from coarse to fine. There is at least one."""
        return get_zones(self.frame, self.fit)

    def find_zone_indices(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the index of the finest zone at `x` and `y`: (n,), in map units from the origin."""
        return Lattice(self.files, self.frame, self.fit).find_zone_indices(x, y)

    @cached_property
    def water(self) -> WaterOverlay:
        """The overlay that flattens water bodies. A hole in a design is not one."""
        manifest = self.manifest.replace(water=[]) if self.design else self.manifest
        return WaterOverlay(self.points.files, self.files, manifest)

    @cached_property
    def overlays(self) -> list[Overlay]:
        """The overlays that modify the sum of the terms, in the order of application."""
        # Breaklines override pads, basins and the water that polygons replace, but no other water.
        first, last = self.water.select(lambda w: not w.area), self.water.select(lambda w: w.area)
        overlays: list[Overlay] = [first] if first.manifest.water else []
        files, manifest = self.points.files, self.manifest
        if lines := [
            constraint
            for kind in ("breaklines", "water", "keep")
            for constraint in Regions.from_manifest(files, manifest, kind).constraints
        ]:
            overlays.append(BreaklineOverlay(lines, self.terms, self.water))
        if last.manifest.water:
            overlays.append(last)
        if Regions.from_manifest(files, manifest, "coastline"):
            overlays.append(CoastlineOverlay(files, manifest))
        return [self.design] if self.design else overlays

    @cached_property
    def design(self) -> DesignOverlay | None:
        """The faces that are the exact surface, if a design is the only survey and has no constraints."""
        (survey, *others), constraints = self.manifest.surveys, self.manifest.constraints
        if others or not survey.face_count or any(c.since in (None, survey.id) for c in constraints):
            return None
        return DesignOverlay(self.points.files, survey)

    def evaluate(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the heights at `x` and `y`, of shape (n,) in map units. Non-finite coordinates give NaN."""
        east, north = x - self.frame.origin[0], y - self.frame.origin[1]
        limit = MAX_NODE_OFFSET * self.frame.spacing
        if not (is_valid := (np.abs(east) < limit) & (np.abs(north) < limit)).all():
            heights = np.full(len(x), np.nan)
            heights[is_valid] = self.evaluate(x[is_valid], y[is_valid])
            return heights
        heights = reduce(iadd, (term.evaluate(east, north) for term in self.terms))
        for overlay in self.overlays:
            overlay.update_heights(x, y, heights)
        return heights

    def evaluate_grid(self, x: np.ndarray, y: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return heights[row, column] at the sorted coordinates `y[row]` and `x[column]`, in map units.

        `mask` has the shape of the result. Cells where it is False are NaN.
        """
        east, north = x - self.frame.origin[0], y - self.frame.origin[1]
        heights = reduce(iadd, (term.evaluate_grid(east, north, mask) for term in self.terms))
        heights[~mask] = np.nan
        for overlay in self.overlays:
            if (overlay_mask := overlay.mask_affected_cells(x, y) & mask).any():
                overlay_heights = heights[overlay_mask]
                overlay.update_heights(*select_grid_xy(x, y, overlay_mask), overlay_heights)
                heights[overlay_mask] = overlay_heights
        return heights

    def constrain_deviations(self, x: np.ndarray, y: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """Return the terms' standard `deviations` at `x` and `y`, with the overlays applied.

        All three have shape (n,).
        """
        deviations = deviations.copy()
        for overlay in self.overlays:
            overlay.update_deviations(x, y, deviations)
        return deviations

    def is_water(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return a mask of the locations that are flattened as water.

        `x` and `y` are in map units and are broadcast, so pass `x, y[:, None]` for a grid.
        """
        x, y = np.broadcast_arrays(x, y)
        return self.water.contains(x.ravel(), y.ravel()).reshape(x.shape)

    @cached_property
    def zero_blunders(self) -> np.ndarray:
        """The (n, 3) blunders whose height is zero within tolerance.

        A sounder logs zero when it has no echo.
        """
        blunders = self.read_blunders()
        return blunders[np.abs(blunders[:, Z]) < self.frame.tolerance]

    def read_blunders(self) -> np.ndarray:
        """Return the (n, 3) points that the fit excluded as outliers."""
        blunders = np.concatenate([term.read_blunders() for term in self.terms])
        keep_regions = Regions.from_manifest(self.points.files, self.manifest, "keep")
        return blunders.compress(~keep_regions.contains(blunders[:, X], blunders[:, Y]), axis=0)
