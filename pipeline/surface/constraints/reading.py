"""Reading and validating vector layers of lines and polygons."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import shapely

from pipeline.crs.conversion import Conversion, build_conversions
from pipeline.crs.systems import (
    complete_reference,
    get_horizontal_crs,
    get_vertical_crs,
    is_same_horizontal_crs,
)
from pipeline.errors import TerrafitError, emit_notice, format_count
from pipeline.formats.shapes import WKT_PATTERN, FeatureSet, read_features
from pipeline.spatial.columns import XY, XYZ
from pipeline.store.constraint import RING, SHAPE, ConstraintKind, Z
from pipeline.store.reference import Reference

VectorLayerKind = ConstraintKind | Literal["contour-lines"]
LINE_KINDS = ("breaklines", "contour-lines")
# The default names of a height field, in order of preference. A lake's depth is not its level, and in some
# CAD files a line's level is the index of its layer.
ELEVATION_FIELDS = ("elevation", "elev", "height", "z", "altitude", "alt")
HEIGHT_FIELDS = {
    "water": ("level", "water_level", *ELEVATION_FIELDS),
    "contour-lines": (*ELEVATION_FIELDS, "contour", "level", "depth"),
}
# Around a river's boundary, the heights rise once and fall once. A total variation above this multiple of
# their range is the noise of a line draped on the shore.
MAX_RIVER_VARIATION = 2.5


# Points along a line for each mean gap between lines. With fewer, the surface cuts their corners, and with
# many more the lattice is needlessly fine.
POINTS_PER_GAP = 6.0
MIN_CONTOUR_POINTS, MAX_CONTOUR_POINTS = 2000, 20_000_000


class VectorLayer(NamedTuple):
    """A file's shapes, validated but not yet converted to a store's coordinates."""

    kind: VectorLayerKind
    name: str
    shapes: FeatureSet  # Single lines or polygons, with NaN for unknown heights.

    def compute_vertices(self, reference: Reference) -> np.ndarray:
        """Return rows of (x, y, z, ring, shape) in the store's `reference`, with NaN for unknown heights."""
        source, crs = self.shapes.source, self.shapes.crs
        if crs and not reference.crs and get_horizontal_crs(crs).is_geographic:
            raise TerrafitError(
                f"{source} is in longitude and latitude, but the points have no coordinate system. "
                "Give theirs with --crs."
            )
        is_reprojected = not is_same_horizontal_crs(crs, reference.crs)
        rings = (self.shapes.segmentize() if is_reprojected else self.shapes).geometries
        shape_indices = np.arange(len(rings))
        if self.kind not in LINE_KINDS:
            rings, shape_indices = shapely.get_rings(rings, return_index=True)
        xyz, ring_indices = shapely.get_coordinates(rings, include_z=True, return_index=True)
        is_unknown = np.isnan(xyz[:, Z])
        xyz[is_unknown, Z] = 0
        if not is_unknown.all() and _defines_heights(crs, is_reprojected=is_reprojected):
            xyz = build_conversions([(source, complete_reference(Reference(crs=crs)))], reference, None)[0](
                xyz
            )
        elif is_reprojected:
            xyz = Conversion((str(crs), str(reference.crs)))(xyz)
        if not np.isfinite(xyz).all():
            raise TerrafitError(
                f"{source} cannot be projected onto the points' map. Correct its coordinate system."
            )
        xyz[is_unknown, Z] = np.nan
        vertices = np.empty((len(xyz), 5))
        vertices[:, :RING], vertices[:, RING], vertices[:, SHAPE] = (
            xyz,
            ring_indices,
            shape_indices[ring_indices],
        )
        return vertices


def _defines_heights(crs: str | None, *, is_reprojected: bool) -> bool:
    """Return whether `crs` defines the file's heights. Otherwise they have the points' unit and datum.

    GeoJSON is always read as if its heights were ellipsoidal, so a geographic `crs` does not define them.
    """
    return crs is not None and (
        get_vertical_crs(crs) is not None or (is_reprojected and not get_horizontal_crs(crs).is_geographic)
    )


def read_vector_layer(kind: VectorLayerKind, source: str, height_field: str | None) -> VectorLayer:
    """Read `source`, the file, layer or WKT that was passed to the option named `kind`.

    `height_field` names the attribute that contains the heights, or is None for the default names.
    """
    shapes = read_features(source, f"--{kind}")
    parts, feature_indices = _extract_valid_parts(shapes, kind)
    if kind == "water":
        parts, feature_indices = _attach_islands(shapes, parts, feature_indices)
    if kind == "coastline":  # An edge that two polygons share is not a shore.
        parts = shapely.get_parts(shapely.union_all(shapely.force_2d(parts)))
    xyz, part_indices = shapely.get_coordinates(parts, include_z=True, return_index=True)
    starts, heights = np.flatnonzero(np.diff(part_indices, prepend=-1)), xyz[:, Z]
    has_heights = np.logical_or.reduceat(np.nan_to_num(heights) != 0, starts) & (
        kind not in ("coastline", "exclude", "keep")
    )
    if len(
        invalid_indices := np.flatnonzero(
            has_heights & ~np.logical_and.reduceat(np.isfinite(heights), starts)
        )
    ):
        raise _make_geometry_error(
            shapes, feature_indices[invalid_indices[0]], "some of its heights are not numbers"
        )
    if kind in HEIGHT_FIELDS and (height_field or not has_heights.all()):
        field_heights = _read_field_heights(
            shapes, height_field, HEIGHT_FIELDS[kind], is_optional=bool(has_heights.all())
        )[feature_indices]
        has_field_height = ~np.isnan(field_heights) & (~has_heights | bool(height_field))
        heights, has_heights = (
            np.where(has_field_height[part_indices], field_heights[part_indices], heights),
            has_heights | has_field_height,
        )
    if kind == "contour-lines":
        # Among contours that have heights, one at zero is the contour of zero.
        has_heights |= has_heights.any() & shapely.has_z(parts)
        if not has_heights.all():
            raise TerrafitError(
                f"Feature {feature_indices[has_heights.argmin()] + 1} of {shapes.source} has no height. "
                "Give 3-D lines, or name its field with --height-field. Its fields are: "
                f"{_format_field_names(shapes)}."
            )
    heights = np.where(has_heights[part_indices], heights, np.nan)
    if kind == "water":
        exterior_sizes = shapely.get_num_points(shapely.get_exterior_ring(parts))
        # The heights of a river that branches rise and fall several times along its boundary.
        exterior_sizes[[_is_tagged(shapes.fields[index], "river") for index in feature_indices]] = 1
        _flatten_draped_polygons(shapes.source, np.split(heights, starts[1:]), exterior_sizes)
    parts = shapely.set_coordinates(shapely.force_3d(parts), np.column_stack([xyz[:, XY], heights]))
    return VectorLayer(
        kind,
        kind if WKT_PATTERN.match(source) else Path(source).stem,
        FeatureSet(shapes.source, parts, [], shapes.crs),
    )


def _extract_valid_parts(shapes: FeatureSet, kind: VectorLayerKind) -> tuple[np.ndarray, np.ndarray]:
    """Return the single lines or polygons of `shapes`, and the feature index of each."""
    if shapes.unreadable_indices:
        raise _make_geometry_error(
            shapes, shapes.unreadable_indices[0], "it has too few points, or a ring is not closed"
        )
    parts, feature_indices = shapes.extract_lines() if kind in LINE_KINDS else shapes.extract_polygons()
    if kind in LINE_KINDS:
        # Lines of zero length are harmless, and common in CAD files.
        parts, feature_indices = (values[shapely.length(parts) != 0] for values in (parts, feature_indices))
    if not len(parts):
        expected = "line" if kind in LINE_KINDS else "polygon"
        raise TerrafitError(f"{shapes.source} contains no {expected}. Correct --{kind}.")
    if len(invalid_indices := np.flatnonzero(~shapely.is_valid(parts))):
        raise _make_geometry_error(
            shapes, feature_indices[invalid_indices[0]], shapely.is_valid_reason(parts[invalid_indices[0]])
        )
    return parts, feature_indices


def _is_tagged(fields: Mapping[str, Any], kind: str) -> bool:
    """Return whether the field `kind` of a feature's `fields`, or else its CAD layer, is `kind`."""
    return str(fields.get("kind", fields.get("layer"))).lower() == kind


def _attach_islands(
    shapes: FeatureSet, parts: np.ndarray, feature_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `parts` and their `feature_indices`, with each island as a hole in the polygon that encloses it.

    A DXF has no holes, so `terrafit water` puts them on a layer of their own.
    """
    is_island = np.array([_is_tagged(shapes.fields[index], "island") for index in feature_indices])
    polygons = parts[~is_island]
    for island in parts[is_island]:
        for index in np.flatnonzero(shapely.contains_properly(polygons, island)):
            polygon = polygons[index]
            polygons[index] = shapely.Polygon(polygon.exterior, [*polygon.interiors, island.exterior])
    return polygons, feature_indices[~is_island]


def _make_geometry_error(shapes: FeatureSet, feature_index: int, reason: str) -> TerrafitError:
    return TerrafitError(
        f"Feature {feature_index + 1} of {shapes.source} is not a valid geometry: {reason}. "
        "Repair it, as with `ogr2ogr -makevalid`."
    )


def _format_field_names(shapes: FeatureSet) -> str:
    return ", ".join(dict.fromkeys(name for fields in shapes.fields for name in fields)) or "none"


def _read_field_heights(
    shapes: FeatureSet, requested: str | None, default_names: tuple[str, ...], *, is_optional: bool
) -> np.ndarray:
    """Return each feature's height from the field `requested`, or else one of `default_names`, or NaN."""
    present = {name for fields in shapes.fields for name in fields}
    if requested and requested.lower() not in present and not is_optional:
        raise TerrafitError(
            f"{shapes.source} has no field {requested!r}. Its fields are: {_format_field_names(shapes)}. "
            "Correct --height-field."
        )
    name = requested.lower() if requested else next((name for name in default_names if name in present), "")
    try:
        return np.array([str(fields.get(name, "")).strip() or "nan" for fields in shapes.fields], float)
    except ValueError as error:
        raise TerrafitError(
            f"The field {name!r} of {shapes.source} does not contain heights ({error}). "
            "Name another with --height-field."
        ) from None


def _flatten_draped_polygons(source: str, polygons: list[np.ndarray], exterior_sizes: np.ndarray) -> None:
    """Set each polygon's heights to their median in place, unless they fall steadily as a river's do."""
    count = 0
    for heights, size in zip(polygons, exterior_sizes, strict=True):
        if np.abs(np.diff(heights[:size])).sum() > MAX_RIVER_VARIATION * np.ptp(heights[:size]):
            heights[:], count = np.median(heights), count + 1
    if count:
        emit_notice(
            f"The heights of {format_count(count, 'polygon')} in {source} are neither level nor falling, "
            "so each has their median."
        )


def sample_contour_lines(vertices: np.ndarray) -> np.ndarray:
    """Return (x, y, z) at even steps along the lines of `vertices`, rows of (x, y, z, ring, shape)."""
    lengths = np.hypot(*np.diff(vertices[:, XY], axis=0).T) * (np.diff(vertices[:, RING]) == 0)
    chainage = np.append(0, np.cumsum(lengths))
    area = shapely.linestrings(vertices[:, XY]).convex_hull.area
    # Lines that are g apart have a length of 1 / g in each unit of area.
    count = np.clip(
        POINTS_PER_GAP * chainage[-1] ** 2 / (area or np.inf), MIN_CONTOUR_POINTS, MAX_CONTOUR_POINTS
    )
    line_starts = np.flatnonzero(np.diff(vertices[:, RING], prepend=-1))
    line_lengths = np.diff(chainage[line_starts], append=chainage[-1])
    # Even the smallest ring on a summit gets three points.
    point_counts = np.where(
        line_lengths > 0, np.maximum(np.rint(count * line_lengths / chainage[-1]), 3), 0
    ).astype(np.int64)
    line_indices = np.repeat(np.arange(len(point_counts)), point_counts)
    fractions = (
        np.arange(len(line_indices)) - (np.cumsum(point_counts) - point_counts)[line_indices] + 0.5
    ) / point_counts[line_indices]
    sample_chainage = chainage[line_starts][line_indices] + fractions * line_lengths[line_indices]
    return np.column_stack([np.interp(sample_chainage, chainage, column) for column in vertices[:, XYZ].T])
