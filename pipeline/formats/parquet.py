"""Points in Parquet and GeoParquet files."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet
lazy import shapely

from pipeline.formats.column_mapping import ColumnMapping, map_columns
from pipeline.formats.source import Batch, ReadWindow, Source, translate_read_errors
from pipeline.formats.tables import AttributeColumns, extract_point_coordinates, list_fields, to_text_column
from pipeline.paths.locations import Location, to_arrow_source
from pipeline.runtime.batches import group_by_size
from pipeline.settings import InputSettings
from pipeline.spatial.boxes import Box
from pipeline.store.reference import Reference


@dataclass(frozen=True)
class ParquetChunk:
    """Some row groups of a Parquet file."""

    path: Location
    row_groups: list[int]
    fields: tuple[str | int, ...]  # For each slot, a column name or an axis index of the geometry.
    geometry: str | None
    columns: ColumnMapping
    chunk_size: int
    attributes: tuple[str, ...]  # The names of all the columns except the geometry.

    def read(self) -> Iterator[Batch]:
        """Yield the rows in batches of at most `chunk_size`."""
        return (batch for batch, _ in self._read_batches([]))

    def read_with_attributes(self, axes: str) -> Iterator[tuple[Batch, AttributeColumns]]:
        """Yield each batch with its columns other than `axes`, as text."""
        axis_fields = [
            field for axis, field in zip(self.columns.positions, self.fields, strict=True) if axis in [*axes]
        ]
        return self._read_batches([name for name in self.attributes if name not in axis_fields])

    def _read_batches(self, attribute_names: list[str]) -> Iterator[tuple[Batch, AttributeColumns]]:
        names = {self.geometry if isinstance(field, int) else field for field in self.fields} | {
            *attribute_names
        }
        if (position := self.columns.line_name_position) is not None:
            names.add(self.columns.names[position])
        with (
            translate_read_errors(self.path, "Parquet", pa.ArrowException, OSError),
            parquet.ParquetFile(to_arrow_source(self.path)) as file,
        ):
            for rows in file.iter_batches(self.chunk_size, self.row_groups, list(names), use_threads=False):
                axes = _decode_geometry(self.path.name, rows[self.geometry]) if self.geometry in names else []
                values = [axes[f] if isinstance(f, int) else _to_floats(rows[f]) for f in self.fields]
                yield (
                    self.columns.build_batch(values, read_text=partial(self._read_text, rows)),
                    {name: to_text_column(rows[name]) for name in attribute_names},
                )

    def _read_text(self, rows: pa.RecordBatch, position: int) -> pa.Array:
        return to_text_column(rows[self.columns.names[position]])


def open_parquet(path: Location, settings: InputSettings, *, needs_heights: bool = True) -> Source:
    """Open the Parquet or GeoParquet file at `path`. z is optional unless `needs_heights`."""
    with (
        translate_read_errors(
            path, "Parquet", pa.ArrowException, OSError, ValueError, LookupError, TypeError
        ),
        parquet.ParquetFile(to_arrow_source(path)) as file,
    ):
        schema, geometry, stated, axis_count = file.schema_arrow, None, Reference(), 0
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        metadata = file.metadata
        if geo := json.loads((schema.metadata or {}).get(b"geo", b"{}")):
            geometry = geo["primary_column"]
            # GeoParquet without the key is in longitude and latitude, and null means unknown.
            crs = geo["columns"][geometry].get("crs", "OGC:CRS84")
            stated = Reference(crs=json.dumps(crs) if isinstance(crs, dict) else crs)
            first = next(file.iter_batches(1000, columns=[geometry]), None)
            axis_count = (
                2 if first is None else 2 + int(np.isfinite(_decode_geometry(path.name, first[0])[2]).any())
            )
    type_checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    numeric = {
        f.name: any(has_type(f.type) for has_type in type_checks)
        for f in schema
        if f.name != geometry and f.name[:2] != "__"
    }
    fields, header, is_numeric = list_fields(numeric, axis_count, settings)
    columns = map_columns(
        path.name, header, is_numeric, settings, needs_heights=needs_heights, stated=stated, reads_text=True
    )
    used_fields = tuple(fields[position] for position in columns.positions.values())
    boxes = None if isinstance(path, Path) else _read_row_group_boxes(metadata, columns, fields)

    def select_chunks(window: ReadWindow | None = None) -> list[ParquetChunk]:
        group_indices = (
            np.flatnonzero(window.box.intersects(boxes)).tolist()
            if window and boxes is not None
            else list(range(len(sizes)))
        )
        partitions = (
            group_by_size([sizes[group] for group in group_indices], settings.chunk_size)
            if group_indices
            else []
        )
        return [
            ParquetChunk(
                path,
                group_indices[partition.start : partition.stop],
                used_fields,
                geometry,
                columns,
                settings.chunk_size,
                (*numeric,),
            )
            for partition in partitions
        ]

    return Source(
        path.name,
        select_chunks(),
        columns.reference,
        path,
        weight_role=columns.weight_role,
        row_count=sum(sizes),
        has_classes=columns.has_classes,
        has_line_ids=columns.has_line_ids,
        extent=None if boxes is None else Box.union(boxes),
        select_chunks=None if boxes is None else select_chunks,
    )


def _read_row_group_boxes(
    metadata: Any, columns: ColumnMapping, fields: list[str | int]
) -> np.ndarray | None:
    """Return each row group's west, south, east and north, if the file has statistics of x and y."""
    names = [metadata.schema.column(n).path for n in range(metadata.num_columns)]
    axes = [fields[columns.positions[axis]] for axis in "xy"]
    if not (metadata.num_row_groups and all(axis in names for axis in axes)):
        return None
    boxes = []
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        x, y = (group.column(names.index(axis)).statistics for axis in axes)
        if not all(s is not None and s.has_min_max and isinstance(s.min, int | float) for s in (x, y)):
            return None
        boxes.append((x.min, y.min, x.max, y.max))
    return np.array(boxes, float)


def _to_floats(column: pa.Array) -> np.ndarray:
    return np.asarray(column if column.type == pa.float64() else column.cast(pa.float64(), safe=False))


def _decode_geometry(name: str, column: pa.Array) -> list[np.ndarray]:
    column = getattr(column, "storage", column)
    if pa.types.is_struct(column.type):
        axes = dict(zip(column.type.names, map(_to_floats, column.flatten()), strict=True))
        return [axes.get(axis, np.full(len(column), np.nan)) for axis in "xyz"]
    return extract_point_coordinates(
        name, shapely.from_wkb(column.cast(pa.binary()).to_numpy(zero_copy_only=False))
    )
