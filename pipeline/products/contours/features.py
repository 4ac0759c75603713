"""Converting traced lines to features: 3-D geometries in map coordinates, with their fields."""

import struct
from collections.abc import Generator, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
lazy from geopandas import GeoDataFrame

from pipeline.products.contours.contourer import Contourer
from pipeline.products.contours.joining import COLUMN, ROW, compute_offsets
from pipeline.products.contours.seams import trace_complete_lines
from pipeline.runtime.engine import Engine
from pipeline.spatial.columns import X, Y, Z

# A shapefile's field names have at most 10 characters.
FIELD_TYPES: dict[str, type] = {"elevation": float, "is_index": bool, "depression": bool}
# The WKB of a 3-D line string starts with its byte order, its type and its vertex count.
WKB_PREFIX = struct.pack("<BI", 1, 1002)


class ContourFeatures(NamedTuple):
    """A batch of contours."""

    fields: dict[str, np.ndarray]  # An array of shape (lines,) for each of `FIELD_TYPES`.
    points: np.ndarray  # (n, 3): the vertices' map coordinates, and their line's elevation.
    offsets: np.ndarray  # (lines + 1,): line i is points[offsets[i] : offsets[i + 1]]

    def build_geometries(self) -> np.ndarray:
        """Return the lines as Shapely line strings, with shape (lines,)."""
        return np.asarray(
            shapely.from_ragged_array(shapely.GeometryType.LINESTRING, self.points, (self.offsets,))
        )

    def split_points(self) -> Iterator[np.ndarray]:
        """Yield the vertices of each line, with shape (n, 3)."""
        return (self.points[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def encode_wkb(self) -> list[bytes]:
        """Return each line as WKB. Going through Shapely's geometries would take longer than tracing them."""
        return [
            b"".join([WKB_PREFIX, struct.pack("<I", len(points)), points.astype("<f8", copy=False).data])
            for points in self.split_points()
        ]

    def iterate_polylines(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each line's CAD layer, which marks index contours and depressions, and vertices (n, 3)."""
        for points, is_index, is_depression in zip(
            self.split_points(), self.fields["is_index"], self.fields["depression"], strict=True
        ):
            yield "CONTOUR" + "_INDEX" * bool(is_index) + "_DEPRESSION" * bool(is_depression), points


def generate_contour_features(
    engine: Engine, contourer: Contourer, directory: Path | None
) -> Generator[ContourFeatures]:
    """Yield all the contours of `contourer`, in batches of bounded size. Scratch files go in `directory`."""
    outline, levels, raster = shapely.from_wkb(contourer.outline), contourer.levels, contourer.raster
    shapely.prepare(outline)
    for traced_lines in trace_complete_lines(engine, contourer, directory):
        lines, is_depression = contourer.finish_lines(traced_lines)
        if not len(elevations := levels.compute_heights(lines.level_indices)):
            continue
        points = np.empty((len(lines.vertices), 3))
        points[:, X] = raster.west + (lines.vertices[:, COLUMN] + 0.5) * raster.resolution
        points[:, Y] = raster.north - (lines.vertices[:, ROW] + 0.5) * raster.cell_height
        points[:, Z] = elevations.repeat(np.diff(lines.offsets))
        columns = elevations, levels.is_index(lines.level_indices), is_depression
        features = ContourFeatures(dict(zip(FIELD_TYPES, columns, strict=True)), points, lines.offsets)
        yield features if outline is None else _clip_features(features, outline)


def to_geodataframe(
    batches: Iterable[ContourFeatures], crs: str | None, tags: dict[str, Any]
) -> GeoDataFrame:
    """Return a GeoDataFrame in `crs` with a row for each contour in `batches`, and `tags` as its `attrs`."""
    tables = [batch.fields | {"geometry": batch.build_geometries()} for batch in batches]
    columns = {
        name: np.concatenate([np.empty(0, dtype), *(table[name] for table in tables)])
        for name, dtype in (FIELD_TYPES | {"geometry": object}).items()
    }
    frame = GeoDataFrame(columns, geometry="geometry", crs=crs)
    frame.attrs = tags
    return frame


def _clip_features(features: ContourFeatures, outline: Any) -> ContourFeatures:
    """Return the parts of `features` in the prepared polygon `outline`."""
    lines = features.build_geometries()
    is_crossing = ~shapely.covers(outline, lines)
    # Merging joins the two parts of a loop that meet at its first vertex, and drops single points.
    lines[is_crossing] = shapely.line_merge(shapely.intersection(lines[is_crossing], outline), directed=True)
    parts, line_indices = shapely.get_parts(lines, return_index=True)
    fields = {name: values[line_indices] for name, values in features.fields.items()}
    sizes = shapely.get_num_coordinates(parts)
    points = np.column_stack([shapely.get_coordinates(parts), fields["elevation"].repeat(sizes)])
    return ContourFeatures(fields, points, compute_offsets(sizes))
