"""Data frames, and the geometry and attribute columns that the readers of tables share.

Attributes are a table's other columns, such as names and codes, which are copied to an output as text.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pandas as pd
lazy import shapely
lazy from dask.base import is_dask_collection
lazy from dask.delayed import delayed

from pipeline.errors import TerrafitError
from pipeline.formats.column_mapping import ColumnMapping, infer_role, map_columns
from pipeline.formats.source import Batch, Source, read_batches
from pipeline.runtime.batches import split_rows
from pipeline.settings import InputSettings
from pipeline.settings.inputs import MIN_CHUNK_SIZE
from pipeline.spatial.columns import XY
from pipeline.store.reference import Reference

AttributeColumns = dict[str, pa.Array]  # Text columns, by name.


def read_with_attributes(chunks: Iterable[Any], axes: str) -> Iterator[tuple[Batch, AttributeColumns]]:
    """Yield each batch of `chunks` with its columns other than `axes`, which is "xy" or "xyz".

    The chunks are read in the calling thread.
    """
    for chunk in chunks:
        if hasattr(chunk, "read_with_attributes"):
            yield from chunk.read_with_attributes(axes)
        else:
            yield from (
                (batch, {}) for batch in read_batches(chunk.compute() if hasattr(chunk, "compute") else chunk)
            )


def to_text_column(values: Any) -> pa.Array:
    """Return `values`, a column of any type, as strings. A missing value becomes an empty string."""
    try:
        column = values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True)
        text = column.cast(pa.string()).fill_null("")
    except pa.ArrowException, UnicodeError:
        # Lists, bytes and columns of mixed types have no cast.
        items = values.to_pylist() if isinstance(values, pa.Array) else values
        return pa.array(["" if v is None else str(v).encode(errors="replace") for v in items], pa.string())
    return text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text


def make_unique_name(name: str, existing_names: Collection[str]) -> str:
    """Return `name`, with a numeric suffix if it is in `existing_names`. Case is ignored, as in a GIS."""
    folded, candidate, suffix = {other.lower() for other in existing_names}, name, 1
    while candidate.lower() in folded:
        candidate = f"{name}_{(suffix := suffix + 1)}"
    return candidate


def append_attributes(columns: Mapping[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return an output's `columns` followed by `attributes`. One whose name conflicts becomes input_NAME."""
    table = dict(columns)
    for name, values in attributes.items():
        is_unique = make_unique_name(name, columns) == name
        table[name if is_unique else make_unique_name(f"input_{name}", [*table, *attributes])] = values
    return table


def has_track_order(batch: Batch) -> bool:
    """Return whether the table that starts with `batch` has no line IDs, and its rows follow tracks.

    On a track, most steps continue in the direction of the step before. In random order, a quarter do.
    """
    with np.errstate(all="ignore"):
        steps = np.diff(batch.points[:MIN_CHUNK_SIZE, XY], axis=0)
        is_continued = np.vecdot(steps[1:], steps[:-1]) > 0
    return batch.line_ids is None and bool(is_continued.sum() > MIN_CHUNK_SIZE / 2)


def open_data_frame(frame: Any, settings: InputSettings) -> Source:
    """Open `frame`, a pandas, GeoPandas or Dask data frame or series, as a source."""
    is_lazy, name = is_dask_collection(frame), "table"
    frame = frame.to_frame() if frame.ndim == 1 else frame
    columns, fields = _map_frame_columns(frame, settings)
    if is_lazy:
        delayed_columns = delayed(columns, traverse=False)
        chunks = [
            delayed(_convert_frame)(partition, fields, delayed_columns) for partition in frame.to_delayed()
        ]
    else:
        chunks = [
            _convert_frame(frame.iloc[start:stop], fields, columns)
            for start, stop in split_rows(len(frame), settings.chunk_size)
        ]
    return Source(
        name,
        chunks,
        columns.reference,
        weight_role=columns.weight_role,
        row_count=0 if is_lazy else len(frame),
        has_classes=columns.has_classes,
        has_line_ids=columns.has_line_ids,
        has_track_order=not is_lazy and any(map(has_track_order, chunks[:1])),
    )


def extract_attributes(frame: Any, settings: InputSettings) -> AttributeColumns:
    """Return the columns of a pandas `frame` other than x, y and z as text, with any named index."""
    frame = frame.to_frame() if frame.ndim == 1 else frame
    columns, fields = _map_frame_columns(frame, settings)
    coordinate_fields = [
        field for role, field in zip(columns.positions, fields, strict=True) if role in ("x", "y", "z")
    ]
    is_named = frame.index.name or frame.index.dtype.kind == "O"
    index = {str(frame.index.name or "name"): to_text_column(frame.index)} if is_named else {}
    labels = (
        label
        for label, dtype in frame.dtypes.items()
        if dtype.name != "geometry" and str(label) not in coordinate_fields
    )
    return index | {str(label): to_text_column(frame[label]) for label in labels}


def _map_frame_columns(frame: Any, settings: InputSettings) -> tuple[ColumnMapping, list[str | int]]:
    """Return the column mapping of `frame`, and the field for each role."""
    axis_count, crs = 0, getattr(frame, "attrs", {}).get("crs")
    if any(dtype.name == "geometry" for dtype in frame.dtypes):
        axis_count, crs = 2 + int(frame.head(1000).geometry.has_z.any()), frame.crs
    numeric = {
        str(label): dtype.kind in "iuf" for label, dtype in frame.dtypes.items() if dtype.name != "geometry"
    }
    if len(set(map(str, frame.columns))) < len(frame.columns):
        raise TerrafitError(f"The table repeats a column's name: {list(frame.columns)}. Rename or drop one.")
    fields, header, is_numeric = list_fields(numeric, axis_count, settings)
    is_unnamed = list(frame.columns) == list(range(len(header)))
    stated = Reference(crs=crs and str(crs))
    columns = map_columns(
        "the table", None if is_unnamed else header, is_numeric, settings, stated=stated, reads_text=True
    )
    return columns, [fields[position] for position in columns.positions.values()]


def list_fields(
    numeric: Mapping[str, bool], axis_count: int, settings: InputSettings
) -> tuple[list[str | int], list[str], list[bool]]:
    """Return a table's fields, their names and whether each is numeric, including the geometry's axes.

    `numeric` tells whether each column is numeric, by name. `axis_count` is 2 or 3, or 0 without a geometry.
    A field is a column name or an axis index. Columns that duplicate the geometry are omitted, since they may
    predate a reprojection.
    """
    duplicate_roles = (
        ("x", "y", "lon", "lat", *(["z"] if axis_count == 3 and not settings.columns else []))
        if axis_count
        else ()
    )
    names = [name for name in numeric if infer_role(name) not in duplicate_roles]
    geometry_axes = [axis for axis in range(axis_count) if "xyz"[axis] not in names]
    return (
        [*names, *geometry_axes],
        [*names, *("xyz"[axis] for axis in geometry_axes)],
        [*(numeric[n] for n in names), *[True] * len(geometry_axes)],
    )


def extract_point_coordinates(name: str, geometries: np.ndarray) -> list[np.ndarray]:
    """Return x, y and z of N Shapely point `geometries`, each of shape (N,), with NaN where missing.

    `name` identifies the table in the error for any other geometry type.
    """
    if (is_not_point := shapely.get_type_id(geometries) > 0).any():
        raise TerrafitError(f"{name} holds a {geometries[is_not_point][0].geom_type}. Give one Point a row.")
    coordinates = np.full((len(geometries), 3), np.nan)
    values, rows = shapely.get_coordinates(geometries, include_z=True, return_index=True)
    coordinates[rows] = values
    return list(coordinates.T)


def _convert_frame(frame: Any, fields: Sequence[str | int], columns: ColumnMapping) -> Batch:
    labels, axes = {str(label): label for label in frame.columns}, []
    if any(isinstance(field, int) for field in fields):
        axes = extract_point_coordinates("The table", np.asarray(frame.geometry))
    return columns.build_batch(
        [
            axes[field]
            if isinstance(field, int)
            else pd.to_numeric(frame[labels[field]], errors="coerce").to_numpy(float, na_value=np.nan)
            for field in fields
        ],
        read_text=lambda position: to_text_column(frame[labels[columns.names[position]]]),
    )
