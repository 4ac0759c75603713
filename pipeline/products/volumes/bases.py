"""Bases that are not surveys: a level, a design raster or TIN, and the toe of a polygon.

Each is called with x and y, of shape (n,), in the store's CRS, and returns heights in its unit and sign.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import product
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from pipeline.crs.conversion import Conversion, build_conversions
from pipeline.crs.systems import (
    complete_reference,
    get_height_unit,
    get_horizontal_crs,
    get_horizontal_unit,
    is_same_horizontal_crs,
)
from pipeline.errors import TerrafitError, emit_notice
from pipeline.ingest.statistics import GOLDEN_RATIO_CONJUGATE
from pipeline.paths.locations import Location
from pipeline.products.volumes.comparison import Comparison, Heights
from pipeline.products.volumes.polygons import END_Z, START_Z, interpolate_from_boundary
from pipeline.products.volumes.sides import NO_MODEL
from pipeline.settings import InputSettings
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XYZ, X, Y, Z
from pipeline.spatial.local_statistics import compute_residuals
from pipeline.spatial.tiling import BLOCK_SIDE
from pipeline.store.files import Files
from pipeline.store.manifest import Manifest
from pipeline.store.reference import Reference, find_z_unit
lazy from pipeline.formats.designs import read_design, require_faces
lazy from pipeline.formats.labelled_arrays import write_base_raster
lazy from pipeline.formats.rasters import RasterChunk, open_raster, open_raster_dataset, sample_raster
lazy from pipeline.spatial.tin import interpolate_faces

# The edge is sampled about once per cell, but at most this many times besides its corners. Each sample costs
# about 5 ns per interior cell.
MAX_TOE_SAMPLES = 1024
# A heuristic: enough to distinguish undulations from a plane, and long enough to average noise.
TOE_SEGMENT_COUNT = 8
CELL_SAMPLE_COUNT = (
    233  # A Fibonacci number, which measures a cell's covered fraction to 0.002 along an axis.
)
TOE_TOLERANCE = 0.05  # in cells: corners that move the edge less than this are dropped


@dataclass(frozen=True)
class Level:
    """A horizontal base at `height`."""

    height: float

    def __call__(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:  # noqa: ARG002
        return np.full(len(x), self.height)


class BaseConversions(NamedTuple):
    """The conversions between a store and a base in a file."""

    from_store: Conversion  # Converts xy.
    into_store: Conversion  # Converts rows of (x, y, z).

    @classmethod
    def plan(
        cls, path: Location, stated: Reference, manifest: Manifest, cell_size: float, accuracy: float | None
    ) -> BaseConversions:
        """Plan for the `stated` reference of `path`. The other arguments are those of `DesignRaster.open`."""
        reference, stored = complete_reference(stated), manifest.reference
        if reference.crs and not stored.crs and get_horizontal_crs(reference.crs).is_geographic:
            raise TerrafitError(
                f"{path} is in degrees, and the store has no coordinate system. Reproject it."
            )
        is_same_map = is_same_horizontal_crs(stored.crs, reference.crs)
        if is_same_map and not reference.z_unit:
            reference = reference.replace(z_unit=stored.z_unit)
        centre = np.reshape(manifest.extent, (2, 2)).mean(axis=0, keepdims=True)
        from_store = Conversion(None if is_same_map else (str(stored.crs), str(reference.crs)))
        from_store = from_store.select_operation(lambda: tuple(centre[0]))
        into_store = build_conversions([(path.name, reference)], stored, None)[0].select_operation(
            lambda: tuple(from_store(centre)[0])
        )
        if into_store.operation:
            into_store.operation.check_accuracy(
                path.name, cell_size * (get_horizontal_unit(stored.crs) or 1.0), accuracy
            )
        return cls(from_store, into_store)

    def evaluate(self, base: Heights, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return `base`, which works in the file's reference, at the store's `x` and `y` and in its unit."""
        xy = self.from_store(np.column_stack([x, y]))
        is_valid = np.isfinite(heights := base(xy[:, X], xy[:, Y]))
        heights[is_valid] = self.into_store(np.column_stack([xy, heights])[is_valid])[:, Z]
        return heights


@dataclass(frozen=True)
class DesignRaster:
    """A band of a design raster, callable as a base surface."""

    path: Location
    band: int  # Zero-based.
    conversions: BaseConversions
    scratch: Files | None = None  # The temporary directory of `path`, which is deleted with this object.

    @classmethod
    def from_array(
        cls, data: Any, manifest: Manifest, cell_size: float, accuracy: float | None
    ) -> DesignRaster:
        """Copy the xarray grid `data` to a temporary raster. The other arguments are those of `open`."""
        path = (scratch := Files.create_temporary()).get_path("minus")
        conversions = BaseConversions.plan(
            Path("minus"), write_base_raster(data, path), manifest, cell_size, accuracy
        )
        return cls(path, 0, conversions, scratch)

    @classmethod
    def open(
        cls, path: Location, manifest: Manifest, cell_size: float, accuracy: float | None
    ) -> DesignRaster:
        """Open the raster at `path`, taking any reference that it does not state from `manifest`.

        A transformation must be accurate to `cell_size`, in map units, or else to `accuracy`, in metres.
        """
        source = open_raster(path, InputSettings.model_validate({}))
        if not isinstance(chunk := source.chunks[0], RasterChunk):
            raise TerrafitError(
                f"Cannot read the cells of {path} in place. Copy it to a disk, or to a GeoTIFF."
            )
        conversions = BaseConversions.plan(path, source.reference, manifest, cell_size, accuracy)
        return cls(chunk.path, chunk.band_index, conversions)

    def __call__(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Interpolate between cell centres at `x` and `y`. The result is NaN in empty cells and outside."""
        with open_raster_dataset(self.path) as raster:
            return self.conversions.evaluate(partial(sample_raster, raster, self.band), x, y)


@dataclass(frozen=True)
class DesignTin:
    """A surface in a LandXML or DXF file, callable as a base surface. Each process reads the file once."""

    path: Location
    name: str | None
    scale: float  # The factor from the file's unit to that of its map.
    conversions: BaseConversions

    @classmethod
    def open(
        cls, path: Location, name: str | None, manifest: Manifest, cell_size: float, accuracy: float | None
    ) -> DesignTin:
        """Open the surface `name` in `path`. The other arguments are those of `DesignRaster.open`."""
        design = require_faces(read_design(path, name), path)
        map_unit = get_horizontal_unit(design.crs or manifest.crs) or get_height_unit(manifest.reference)
        reference = Reference(crs=design.crs, z_unit=find_z_unit(map_unit or 0), positive="up")
        conversions = BaseConversions.plan(path, reference, manifest, cell_size, accuracy)
        corners = shapely.get_coordinates(shapely.box(*manifest.extent))
        surveyed, scale = Box.from_points(conversions.from_store(corners)), design.get_scale(map_unit)
        # The unit in a DXF's header is often the default of a template.
        if path.suffix.lower() == ".dxf" and (
            _compute_overlap(design.extent, surveyed) > _compute_overlap(design.extent.scale(scale), surveyed)
        ):
            emit_notice(
                f"The header of {path.name} gives a unit of {design.unit:g} m, which was ignored: its faces "
                "lie on the surveys in the store's own unit."
            )
            scale = 1.0
        if not _compute_overlap(extent := design.extent.scale(scale), surveyed):
            is_swapped = _compute_overlap(Box(*np.take(extent, [1, 0, 3, 2])), surveyed)
            remedy = "Its northings and eastings are swapped" if is_swapped else "Check its unit and its CRS"
            raise TerrafitError(
                f"The design {path} ({extent.format_ranges()}) misses the surveys "
                f"({surveyed.format_ranges()}). {remedy}. Export it again."
            )
        return cls(path, name, scale, conversions)

    def __call__(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Interpolate on the faces at `x` and `y`. The result is NaN outside them."""
        faces, scale = read_design(self.path, self.name).faces, self.scale
        return self.conversions.evaluate(
            lambda u, v: scale * interpolate_faces(faces, u / scale, v / scale), x, y
        )


@dataclass(frozen=True)
class DesignCells:
    """A design as the base of the cells of a volume, some of which its outline crosses."""

    design: DesignTin
    cell_size: float

    def __call__(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the heights (n,) of the cells centred on `x` and `y`."""
        return self.measure_cells(x, y)[0]

    def measure_cells(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the height (n,) of the cells centred on `x` and `y`, and the fraction of each on the faces.

        A cell that the outline crosses has the mean height of that fraction.
        """
        heights, half = self.design(x, y), self.cell_size / 2
        fractions = np.isfinite(heights).astype(float)
        corners = (self.design(x + dx, y + dy) for dx, dy in product((-half, half), repeat=2))
        crossed = np.flatnonzero(reduce(or_, (np.isfinite(z) != fractions for z in corners)))
        # A lattice in which no two samples share an x or a y, so that an edge along an axis is resolved too.
        indices = np.arange(CELL_SAMPLE_COUNT) + 0.5
        u, v = (
            self.cell_size * (offsets % 1 - 0.5)
            for offsets in (indices / CELL_SAMPLE_COUNT, indices * GOLDEN_RATIO_CONJUGATE)
        )
        for batch in np.array_split(crossed, len(crossed) // BLOCK_SIDE + 1):
            samples = self.design((x[batch, None] + u).ravel(), (y[batch, None] + v).ravel()).reshape(
                -1, len(u)
            )
            counts = np.isfinite(samples).sum(axis=1)
            fractions[batch] = counts / len(u)
            heights[batch] = np.nansum(samples, axis=1) / np.where(counts, counts, np.nan)
        return heights, fractions


def _compute_overlap(first: Box, second: Box) -> float:
    """Return the area that two boxes share, as a fraction of the larger one."""
    boxes = shapely.box(*first), shapely.box(*second)
    return float(shapely.intersection(*boxes).area / shapely.area(boxes).max())


@dataclass(frozen=True)
class Toe:
    """The surface that spans one polygon from the later surface's heights along its edge."""

    # Shape (m, 6), for `interpolate_from_boundary`. It is empty if no part of the edge was measured.
    edges: np.ndarray
    measured_fraction: float  # The fraction of the edge that was measured.

    @classmethod
    def from_polygon(cls, polygon: Any, comparison: Comparison) -> Toe:
        """Sample the later surface of `comparison` along the edge of `polygon`.

        Unmeasured parts of the edge are interpolated.
        """
        cell_size = comparison.raster.resolution
        outline = shapely.simplify(polygon, TOE_TOLERANCE * cell_size)
        edges, measured_masks = [np.empty((0, 6))], []
        for ring in extract_oriented_rings(
            outline.segmentize(max(cell_size, polygon.length / MAX_TOE_SAMPLES))
        ):
            heights = _sample_measured_heights(comparison, ring[:, X].copy(), ring[:, Y].copy())
            chainage = np.append(0, np.cumsum(np.hypot(*np.diff(ring, axis=0).T)))
            measured_masks.append(is_measured := np.isfinite(heights))
            if is_measured.any():
                heights = np.interp(
                    chainage, chainage[is_measured], heights[is_measured], period=chainage[-1]
                )
                corners = np.column_stack([ring, heights])
                edges.append(np.hstack([corners[:-1], corners[1:]]))
        return cls(np.concatenate(edges), float(np.concatenate(measured_masks).mean()))

    def flatten(self, up_sign: int) -> Toe:
        """Return a level base at the lowest height of the edge. `up_sign` is -1 for depths."""
        edges = self.edges.copy()
        edges[:, [START_Z, END_Z]] = up_sign * np.min(up_sign * edges[:, START_Z], initial=np.inf)
        return replace(self, edges=edges)

    @property
    def deviation(self) -> float:
        """The standard deviation of the base's mean height, taken as that of the edge from a plane.

        The edge is first averaged over a few segments, which keeps only undulations as wide as the polygon.
        """
        segments = np.array_split(self.edges[:, XYZ], min(TOE_SEGMENT_COUNT, len(self.edges)))
        means = np.array([segment.mean(axis=0) for segment in segments])
        residuals, _ = compute_residuals(means)
        return float(np.sqrt(residuals @ residuals / max(len(means) - 3, 1)))

    def __call__(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return interpolate_from_boundary(self.edges, x, y) if len(self.edges) else np.full(len(x), np.nan)


class Site(NamedTuple):
    """A named area in which one volume is computed."""

    name: str
    polygon: Any  # In the store's CRS. None means the whole compared area.
    toe: Toe | None = None  # A base that is subtracted from the comparison's difference.


@dataclass(frozen=True)
class ToeSet:
    """The toes of several polygons, as one base. Where polygons overlap, the last takes precedence."""

    polygons: tuple[bytes, ...]  # WKB, since threads cannot share a prepared geometry
    toes: tuple[Toe, ...]
    margin: float  # The buffer around each polygon, in map units, so that a cell on its edge has a slope.

    @classmethod
    def from_sites(cls, sites: Sequence[Site], margin: float) -> ToeSet:
        """Combine the toes of `sites`, each extended by `margin` map units."""
        return cls(tuple(s.polygon.wkb for s in sites), tuple(s.toe for s in sites if s.toe), margin)

    def __call__(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        heights, polygons = np.full(len(x), np.nan), shapely.from_wkb(self.polygons)
        for areas in (shapely.buffer(polygons, self.margin), polygons):
            for area, toe in zip(areas, self.toes, strict=True):
                shapely.prepare(area)
                candidate_indices = Box(*area.bounds).find_points(x, y)
                inside_indices = candidate_indices[
                    shapely.intersects_xy(area, x[candidate_indices], y[candidate_indices])
                ]
                heights[inside_indices] = toe(x[inside_indices], y[inside_indices])
        return heights


def extract_oriented_rings(area: Any) -> list[np.ndarray]:
    """Return the closed rings of the polygons in `area`. Holes are oriented opposite to outer rings."""
    polygons = [part for part in shapely.get_parts(area) if part.area > 0]
    return [shapely.get_coordinates(ring) for ring in shapely.get_rings(shapely.normalize(polygons))]


def _sample_measured_heights(comparison: Comparison, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    heights = np.full(len(x), np.nan)
    for indices, window, cell_indices in comparison.raster.group_points(x, y, BLOCK_SIDE):
        indices = indices[
            comparison.later.select_models(comparison.layout, *window.ranges)[cell_indices] != NO_MODEL
        ]
        heights[indices] = comparison.later.models[0].evaluate(x[indices], y[indices])
    return heights
