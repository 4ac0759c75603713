"""Lines and polygons with their fields, from vector files, WKT, GeoPandas or Shapely."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely
lazy import pyogrio

from pipeline.crs.conversion import Conversion
from pipeline.crs.systems import is_same_horizontal_crs
from pipeline.crs.view import REPROJECTION_SEGMENT_COUNT
from pipeline.errors import TerrafitError, emit_notice, format_count
from pipeline.formats.gdal import find_linked_files, guard_vector_read
from pipeline.paths.presence import exists, split_layer

WKT_PATTERN = re.compile(r"\s*(MULTI)?(POLYGON|LINESTRING)\s*Z?\s*\(", re.IGNORECASE)
LINE_TYPES = (shapely.GeometryType.LINESTRING, shapely.GeometryType.LINEARRING)
POLYGON = shapely.GeometryType.POLYGON
# The fields that name a polygon, in order of preference. After them comes any other field of text.
NAME_FIELDS = ("name", "label", "title", "id")


@dataclass(frozen=True)
class FeatureSet:
    """The features of a vector input. A geometry that is missing or cannot be parsed is None."""

    source: str  # The input's name, for messages.
    geometries: np.ndarray  # Shapely geometries, with any heights.
    fields: list[dict[str, Any]]  # Each feature's non-null fields, by lower-case name.
    crs: str | None
    unreadable_indices: tuple[int, ...] = ()  # The features whose geometry cannot be parsed.

    def segmentize(self) -> FeatureSet:
        """Return the features with long edges subdivided, so that those can bend when reprojected."""
        length = np.nansum(shapely.length(self.geometries)) or 1.0
        # Adding a segment for each vertex at most doubles a large file.
        segment_count = shapely.get_num_coordinates(self.geometries).sum() + REPROJECTION_SEGMENT_COUNT
        return replace(self, geometries=shapely.segmentize(self.geometries, length / segment_count))

    def to_crs(self, crs: str | None) -> FeatureSet:
        """Return the features reprojected to `crs`, or unchanged if either CRS is unknown.

        Heights never change.
        """
        if is_same_horizontal_crs(self.crs, crs):
            return self
        segmented = self.segmentize().geometries
        convert = Conversion((str(self.crs), str(crs)))
        return replace(self, geometries=shapely.transform(segmented, convert, include_z=None), crs=crs)

    def extract_lines(self) -> tuple[np.ndarray, np.ndarray]:
        """Return every line and polygon ring, and the feature index of each."""
        parts, feature_indices = _explode_geometries(self.geometries)
        type_ids = shapely.get_type_id(parts)
        rings, polygon_indices = shapely.get_rings(parts[type_ids == POLYGON], return_index=True)
        is_line = np.isin(type_ids, LINE_TYPES)
        return np.append(parts[is_line], rings), np.append(
            feature_indices[is_line], feature_indices[type_ids == POLYGON][polygon_indices]
        )

    def extract_polygons(self) -> tuple[np.ndarray, np.ndarray]:
        """Return every single polygon, valid or not, and the feature index of each.

        If there is no polygon, closed lines are converted, since that is how CAD files store polygons.
        """
        parts, feature_indices = _explode_geometries(self.geometries)
        type_ids = shapely.get_type_id(parts)
        if (type_ids == POLYGON).any():
            return parts[type_ids == POLYGON], feature_indices[type_ids == POLYGON]
        is_closed = (
            np.isin(type_ids, LINE_TYPES)
            & shapely.is_closed(parts)
            & (shapely.get_num_coordinates(parts) > 3)
        )
        polygons = [shapely.Polygon(line.coords) for line in parts[is_closed]]
        return np.array(polygons, object), feature_indices[is_closed]


def read_features(path_or_wkt: str | Path, flag: str) -> FeatureSet:
    """Read `path_or_wkt`: all the layers of a file, one layer as in `site.gpkg:lakes`, or WKT.

    `flag` is the option to name in messages. All layers are reprojected to the first one's CRS.
    """
    if WKT_PATTERN.match(str(path_or_wkt)):
        geometry = shapely.from_wkt(path_or_wkt, on_invalid="ignore")
        return FeatureSet(str(path_or_wkt)[:80], np.array([geometry]), [{}], None, (0,) * (geometry is None))
    path, layer_name = split_layer(str(path_or_wkt))
    if not exists(path):
        raise TerrafitError(f"There is no file {path}. Correct {flag}.")
    find_linked_files(path)
    with guard_vector_read(path):
        names = [name for name, kind in pyogrio.list_layers(path) if kind]
        if layer_name is not None and layer_name not in names:
            raise TerrafitError(
                f"{path} has no layer {layer_name!r}, only {', '.join(names)}. Correct {flag}."
            )
        layers = [_read_layer(path, name) for name in names if layer_name in (None, name)]
    crs = next((layer.crs for layer in layers if layer.crs), None)
    geometries = np.concatenate([np.empty(0, object), *(layer.to_crs(crs).geometries for layer in layers)])
    offsets = np.cumsum([0, *(len(layer.fields) for layer in layers)]).tolist()
    unreadable = tuple(
        offset + index
        for offset, layer in zip(offsets, layers, strict=False)
        for index in layer.unreadable_indices
    )
    return FeatureSet(
        str(path_or_wkt), geometries, [fields for layer in layers for fields in layer.fields], crs, unreadable
    )


def _read_layer(path: Path, name: str) -> FeatureSet:
    metadata, _, wkb, columns = pyogrio.raw.read(path, layer=name, datetime_as_string=True)
    if path.suffix.lower() in (".geojson", ".json"):
        _check_geojson_features(path, wkb)
    geometries = np.atleast_1d(shapely.from_wkb(wkb, on_invalid="ignore"))
    names = [str(field).lower() for field in metadata["fields"]]
    rows = zip(*(column.tolist() for column in columns), strict=True) if names else [()] * len(geometries)
    # A missing number is read as NaN, which is not equal to itself.
    fields = [{k: v for k, v in zip(names, row, strict=True) if v is not None and v == v} for row in rows]
    # GeoJSON is in degrees by its standard, but is often saved in map units.
    max_coordinate = np.abs(shapely.get_coordinates(geometries)).max(initial=0)
    is_mislabelled = metadata["crs"] in ("EPSG:4326", "EPSG:4979") and max_coordinate > 360
    unreadable = np.flatnonzero(shapely.is_missing(geometries) & wkb.astype(bool)).tolist()
    return FeatureSet(
        str(path), geometries, fields, None if is_mislabelled else metadata["crs"], tuple(unreadable)
    )


def _check_geojson_features(path: Path, wkb: np.ndarray) -> None:
    """Raise for a GeoJSON feature with a misspelt key or type, which GDAL silently drops or empties."""
    try:
        geojson_features = list(map(dict, json.loads(path.read_bytes())["features"]))
    except ValueError, LookupError, TypeError, RecursionError:
        return  # It is not a feature collection, or has syntax errors that GDAL tolerated.
    for index, feature in enumerate(geojson_features):
        is_dropped = len(geojson_features) > len(wkb) and feature.get("type") != "Feature"
        if is_dropped or (index < len(wkb) and wkb[index] is None and feature.get("geometry", "missing")):
            raise TerrafitError(
                f'Feature {index + 1} of {path} cannot be read. Check the spelling of "Feature", '
                '"geometry", its type and "coordinates".'
            )


def _explode_geometries(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split multi-part `geometries` and nested collections. Return the parts and their feature indices."""
    parts, feature_indices = shapely.get_parts(geometries, return_index=True)
    while (shapely.get_type_id(parts) > POLYGON).any():
        parts, parent_indices = shapely.get_parts(parts, return_index=True)
        feature_indices = feature_indices[parent_indices]
    return parts[~shapely.is_empty(parts)], feature_indices[~shapely.is_empty(parts)]


def load_features(value: Any, flag: str) -> FeatureSet:
    """Return the features of `value`: a path, WKT, a GeoPandas object or Shapely geometries.

    `flag` is the option to name in messages.
    """
    if isinstance(value, str | os.PathLike):
        return read_features(os.fspath(value), flag)
    if hasattr(value, "geometry") and hasattr(value, "crs"):
        geometries = np.array(value.geometry, object)
        columns = {str(key).lower(): value[key].tolist() for key in getattr(value, "columns", ())}
        fields = [
            {key: column[row] for key, column in columns.items() if _is_field_value(column[row])}
            for row in range(len(value))
        ]
        return FeatureSet(flag, geometries, fields, value.crs and value.crs.to_wkt())
    items = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    if not all(isinstance(item, shapely.Geometry) for item in items):
        raise TerrafitError(
            f"Cannot use {value!r:.80} for {flag}. Give a vector file, WKT, GeoPandas or Shapely."
        )
    return FeatureSet(flag, np.array(items, object), [{} for _ in items], None)


def _is_field_value(value: Any) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and not np.isnan(value))


def read_polygon_union(
    path_or_wkt: str | Path, flag: str = "--clip", crs: str | None = None
) -> tuple[Any, str | None]:
    """Return the union of the repaired polygons in `path_or_wkt`, and their CRS if they state one.

    `flag` is the option to name in messages. If `crs` is given, the polygons are converted to it.
    """
    features = read_features(path_or_wkt, flag)
    features = features.to_crs(crs) if crs else features
    parts = shapely.get_parts(shapely.make_valid(shapely.force_2d(features.extract_polygons()[0])))
    union = shapely.union_all(parts[shapely.area(parts) > 0])
    if union.is_empty:
        raise TerrafitError(f"{features.source} holds no valid polygon. Correct {flag}.")
    return union, features.crs


def load_named_polygons(
    source: Any, flag: str, crs: str | None, unstated_crs: str | None = None, name_fields: Sequence[str] = ()
) -> list[tuple[str, Any]]:
    """Return the name and the repaired area in `crs` of each polygon feature of `source`, in order.

    `flag` is the option to name in messages. `unstated_crs` is assumed if `source` states no CRS. The
    `name_fields` take precedence over NAME_FIELDS.
    """
    shapes = load_features(source, flag)
    shapes = replace(shapes, crs=shapes.crs or unstated_crs).to_crs(crs)
    if invalid_indices := shapes.unreadable_indices:
        emit_notice(
            f"Left out {format_count(len(invalid_indices), 'feature')} of {shapes.source} with too "
            f"few points or a ring that is not closed. The first is feature {invalid_indices[0] + 1}."
        )
    parts = defaultdict(list)
    for polygon, feature in zip(*shapes.extract_polygons(), strict=True):
        if not np.isfinite(polygon.bounds).all():
            raise TerrafitError(f"{shapes.source} lies outside the store's map. Check its coordinate system.")
        components = shapely.get_parts(shapely.get_parts(shapely.make_valid(shapely.force_2d(polygon))))
        parts[int(feature)].extend(components[shapely.area(components) > 0])
    # CAD polygons have no fields, so the only text entity inside one becomes its field `text`.
    label_indices = [index for index, fields in enumerate(shapes.fields) if fields.get("text")]
    labels, named_polygons = shapely.STRtree(shapes.geometries[label_indices]), []
    for feature, polygons in parts.items():
        if polygons:
            indices = labels.query(area := shapely.union_all(polygons), "contains")
            fields = dict(shapes.fields[feature])
            if len(indices) == 1:
                fields.setdefault("text", shapes.fields[label_indices[indices[0]]]["text"])
            named_polygons.append((_select_name(fields, feature, name_fields), area))
    if not named_polygons:
        raise TerrafitError(f"{shapes.source} contains no valid polygon. Correct {flag}.")
    return named_polygons


def _select_name(fields: dict[str, Any], feature: int, name_fields: Sequence[str]) -> str:
    candidates = [fields.get(field) for field in (*name_fields, *NAME_FIELDS)]
    candidates += [value for value in fields.values() if isinstance(value, str)]
    name = next((value for value in candidates if value not in (None, "")), feature + 1)
    # A column of whole numbers is read as floats if any of them is missing.
    return str(int(name) if isinstance(name, float) and name.is_integer() else name)
