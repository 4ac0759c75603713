"""Points and lines in any vector layer that OGR opens, with heights in the geometry or in a field."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyogrio
import shapely
lazy import pandas as pd

from pipeline.errors import TerrafitError
from pipeline.formats.column_mapping import ColumnMapping, infer_role, map_columns
from pipeline.formats.gdal import find_linked_files, find_sidecars, guard_vector_read
from pipeline.formats.local_copies import open_via_local_copy
from pipeline.formats.source import INSPECTED_ROW_COUNT, Batch, Source, UnreadableFileError
from pipeline.formats.tables import AttributeColumns, list_fields, to_text_column
from pipeline.paths.locations import Location, read_range
from pipeline.runtime.batches import split_rows
from pipeline.settings import InputSettings
from pipeline.store.reference import Reference

# How many features become Shapely objects at a time, at about 200 bytes each.
BATCH_FEATURES = 100_000
# The chunk limit for formats without random access, which are parsed from the start for each chunk.
MAX_SEQUENTIAL_CHUNKS = 4
# The points on a line per mean distance between lines, so that a long straight segment constrains the surface
# as a curved one does, and the limit on points per vertex. Both are heuristics.
POINTS_BETWEEN_LINES, MAX_POINTS_PER_VERTEX = 8, 1000


@dataclass(frozen=True)
class LayerChunk:
    """Features `start` to `stop` of a vector layer."""

    path: Path
    layer: str
    start: int
    stop: int
    fields: tuple[str | int, ...]  # For each slot, a field name or an axis index of the geometry.
    columns: ColumnMapping
    max_spacing: float | None  # The maximum distance between points along a line.

    def read(self) -> Iterator[Batch]:
        """Yield the features' vertices, with lines densified to `max_spacing`."""
        return (batch for batch, _ in self._read_batches([]))

    def read_with_attributes(self, axes: str) -> Iterator[tuple[Batch, AttributeColumns]]:
        """Yield each batch with its fields other than `axes`, as text."""
        roles = dict(zip(self.columns.positions, self.fields, strict=True))
        with guard_vector_read(self.path):
            names = pyogrio.read_info(self.path, self.layer)["fields"]
        return self._read_batches([name for name in names if name not in map(roles.get, axes)])

    def _read_batches(self, attribute_names: list[str]) -> Iterator[tuple[Batch, AttributeColumns]]:
        names = [field for field in self.fields if isinstance(field, str)]
        metadata, geometries, arrays = _read_feature_range(
            self.path, self.layer, self.start, self.stop, [*{*names, *attribute_names}]
        )
        arrays_by_name = dict(zip(metadata["fields"], arrays, strict=True))
        values, text = (
            {name: _to_floats(arrays_by_name[name]) for name in names},
            {n: to_text_column(arrays_by_name[n]) for n in attribute_names},
        )
        if geometries is None:
            yield self.columns.build_batch([values[name] for name in names]), text
            return
        for start, stop in split_rows(len(geometries), BATCH_FEATURES):
            points, feature_indices = self._extract_vertices(
                shapely.from_wkb(geometries[start:stop], on_invalid="ignore")
            )
            columns = [
                points[:, f] if isinstance(f, int) else values[f][start + feature_indices]
                for f in self.fields
            ]
            yield (
                self.columns.build_batch(columns),
                {name: column.take(start + feature_indices) for name, column in text.items()},
            )

    def _extract_vertices(self, shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return points (N, 3) and each one's feature. A feature with no geometry gives one row of NaN."""
        dimensions = shapely.get_dimensions(shapes)
        if (dimensions == 2).any():
            raise _make_polygon_error(self.path)
        if self.max_spacing:
            is_long = shapely.length(shapes) > self.max_spacing
            shapes[is_long] = shapely.segmentize(shapes[is_long], self.max_spacing)
        points, feature_indices = shapely.get_coordinates(shapes, include_z=True, return_index=True)
        if len(empty := np.flatnonzero(np.bincount(feature_indices, minlength=len(shapes)) == 0)):
            points, feature_indices = (
                np.vstack([points, np.full((len(empty), 3), np.nan)]),
                np.append(feature_indices, empty),
            )
        return points, feature_indices


def open_layer(path: Location, settings: InputSettings, *, needs_heights: bool = True) -> Source:
    """Open the layer of points or lines at `path`, as `settings` specify.

    Unless `needs_heights`, z is optional and lines are not densified.
    """
    reader = partial(_open_local, settings=settings, needs_heights=needs_heights)
    return open_via_local_copy(path, [*find_sidecars(path), *find_linked_files(path)], reader)


def _open_local(path: Path, settings: InputSettings, *, needs_heights: bool) -> Source:
    with guard_vector_read(path):
        _check_shapefile_length(path)
        layer = _select_layer(path, dict(pyogrio.list_layers(path).tolist()), settings.input_layer)
        info = pyogrio.read_info(path, layer, force_feature_count=True)
    feature_count, sample = info["features"], _read_feature_range(path, layer, 0, INSPECTED_ROW_COUNT, [])[1]
    shapes = shapely.from_wkb([] if sample is None else sample, on_invalid="ignore")
    x, y, z = shapely.get_coordinates(shapes, include_z=True).T
    # Exporters often write a z of 0 throughout, and keep the heights in a field.
    has_field = any(infer_role(name) in ("z", "depth") for name in info["fields"])
    has_z = np.isfinite(z).any() and (np.nan_to_num(z).any() or not has_field)
    axis_count = 0 if sample is None else 2 + int(has_z)
    # A layer's other numbers are identifiers and lengths, so none is taken for the height unless named.
    numeric = {
        name: np.dtype(dtype).kind in "iuf" and bool(not axis_count or settings.columns or infer_role(name))
        for name, dtype in zip(info["fields"], info["dtypes"], strict=True)
    }
    fields, header, is_numeric = list_fields(numeric, axis_count, settings)
    # GeoJSON is in degrees by its standard, but is often saved in map units.
    is_mislabelled = info["crs"] in ("EPSG:4326", "EPSG:4979") and (np.abs([x, y]) > 360).any()
    stated = Reference(crs=None if is_mislabelled else info["crs"])
    columns = map_columns(path.name, header, is_numeric, settings, needs_heights=needs_heights, stated=stated)
    max_spacing, point_count = None, feature_count
    if needs_heights and ((shapely.get_dimensions(shapes) > 0).any() or info["geometry_type"] == "Unknown"):
        max_spacing, point_count = _measure_lines(path, layer, feature_count)
    features_per_chunk = max(settings.chunk_size * feature_count // max(point_count, 1), 1)
    if not info["capabilities"]["fast_set_next_by_index"] and info["driver"] != "GPKG":
        features_per_chunk = max(features_per_chunk, -(-feature_count // MAX_SEQUENTIAL_CHUNKS))
    used_fields = tuple(fields[position] for position in columns.positions.values())
    chunks = [
        LayerChunk(path, layer, *span, used_fields, columns, max_spacing)
        for span in split_rows(feature_count, features_per_chunk)
    ]
    return Source(
        path.name,
        chunks,
        columns.reference,
        weight_role=columns.weight_role,
        row_count=point_count,
        has_classes=columns.has_classes,
        has_line_ids=columns.has_line_ids,
    )


def _check_shapefile_length(path: Path) -> None:
    """Raise TerrafitError if `path` is a truncated shapefile.

    OGR would read its lost features as empty. The header gives the length in 2-byte words.
    """
    if path.suffix.lower() == ".shp" and path.stat().st_size < 2 * int.from_bytes(read_range(path, 24, 4)):
        raise TerrafitError(
            f"{path} is truncated: it is shorter than its header says. Copy or export it again."
        )


def _select_layer(path: Path, layers: dict[str, str | None], requested: str | None) -> str:
    """Return the `requested` layer, the only one of points or lines, or else the only non-spatial table."""
    if not layers:
        raise UnreadableFileError(f"{path} holds no vector layer. Export it again.")
    if requested in layers:
        return str(requested)
    candidates = [
        name for name, geometry_type in layers.items() if geometry_type and "Polygon" not in geometry_type
    ]
    candidates = candidates or ([] if any(layers.values()) else list(layers))
    if len(layers) > 1 and (requested or len(candidates) > 1):
        listing = ", ".join(map(repr, list(layers)[:20]))
        raise TerrafitError(f"{path} has the layers {listing}. Name one of them with --input-layer.")
    if not candidates:
        raise _make_polygon_error(path)
    return candidates[0]


def _measure_lines(path: Path, layer: str, feature_count: int) -> tuple[float | None, int]:
    """Return the distance between points along a layer's lines, and about how many points that makes."""
    length, vertex_count, boxes = 0.0, 0, []
    for start, stop in split_rows(
        feature_count, max(BATCH_FEATURES, -(-feature_count // MAX_SEQUENTIAL_CHUNKS))
    ):
        shapes = shapely.from_wkb(_read_feature_range(path, layer, start, stop, [])[1], on_invalid="ignore")
        length += np.nansum(shapely.length(shapes))
        vertex_count += int(shapely.get_num_coordinates(shapes).sum())
        boxes.append(shapely.bounds(shapes))
    if not 0 < length < np.inf:
        return None, vertex_count
    corners = np.concatenate(boxes)
    area = np.prod(np.nanmax(corners[:, 2:], axis=0) - np.nanmin(corners[:, :2], axis=0))
    # Rounded, so that the order of the features cannot change it.
    spacing = float(
        f"{max(area / length / POINTS_BETWEEN_LINES, length / vertex_count / MAX_POINTS_PER_VERTEX):.3g}"
    )
    return spacing, vertex_count + int(length / spacing)


def _read_feature_range(
    path: Path, layer: str, start: int, stop: int, fields: list[str]
) -> tuple[dict[str, Any], Any, list[np.ndarray]]:
    """Return a layer's description, and some features' WKB (None in a plain table) and fields."""
    with guard_vector_read(path):
        metadata, _, geometries, arrays = pyogrio.raw.read(
            path, layer, columns=fields, skip_features=start, max_features=stop - start
        )
    return metadata, geometries, arrays


def _to_floats(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "iuf":
        return values.astype(float, copy=False)
    floats: np.ndarray = pd.to_numeric(pd.Series(values, dtype=object), errors="coerce").to_numpy(float)
    return floats


def _make_polygon_error(path: Path) -> TerrafitError:
    return TerrafitError(
        f"{path} holds polygons, and an input is points or lines. Export those alone. Polygons go in --clip."
    )
