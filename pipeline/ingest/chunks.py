"""The task that reads one chunk of an input, screens its rows and writes them as spills."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.crs.conversion import Conversion
from pipeline.formats.classes import NOISE
from pipeline.formats.source import Batch, read_batches
from pipeline.ingest.line_ids import LineEncoder, LineNotes
from pipeline.ingest.screening import CoordinateRanges, RowGroup, split_by_class
from pipeline.ingest.spills import EXCLUDED, RowFormat, Spill, SpillWriter
from pipeline.spatial.columns import WEIGHT, X, Y, Z
from pipeline.spatial.point_arrays import join_columns
from pipeline.store.points import pack_tags

# No coordinate on Earth comes near this in any unit, and markers such as 3.4e38 are far beyond it.
MAX_COORDINATE = 1e12
# Heights that always mark "no data".
NO_DATA_HEIGHTS = (-9999.0, -32767.0, -32768.0, -99999.0, -999999.0)
# Heights with these integer parts, such as -9999.99, may be markers or valid, which `no_data.py` decides. 999
# is excluded, because ordinary hills reach it and would incur that extra pass.
AMBIGUOUS_HEIGHTS = (-999, -9999, -99999, -999999, 9999, 99999, 999999)
NO_DATA = "no data"


class ChunkResult(NamedTuple):
    """The spills of one input chunk, and its dropped row counts by reason."""

    spills: list[Spill]
    ambiguous_spills: list[Spill]  # Spills of points whose heights may be no-data markers.
    dropped: Counter[str]
    line_count: int  # The number of lines, for text input.
    first_invalid_line: int | None  # A zero-based index into those lines.
    line_notes: LineNotes


def spill_chunk(
    chunk: Any,
    conversion: Conversion,
    row_format: RowFormat,
    writer: SpillWriter,
    no_data: Sequence[float] = (),
    encoder: LineEncoder | None = None,
) -> ChunkResult:
    """Read `chunk`, apply `conversion`, drop invalid rows, and write a spill for each class with `writer`.

    `no_data` lists additional heights that mark a missing point. `encoder` gives any line IDs.
    """
    if completed := writer.load_checkpoint():
        spills, (unambiguous_count, counts, line_count, first_invalid_line, notes) = completed
        return ChunkResult(
            spills[:unambiguous_count],
            spills[unambiguous_count:],
            Counter(counts),
            line_count,
            first_invalid_line,
            LineNotes(*notes),
        )
    spills, ambiguous, dropped, line_count, first_invalid_line = [], list[Spill](), Counter[str](), 0, None
    notes = LineNotes([], [], [])
    for batch in read_batches(chunk):
        points, ranges, input_ranges = _convert_batch(batch, conversion)
        is_usable = _flag_usable(batch, points, ranges, input_ranges, dropped, no_data)
        rows = _build_rows(batch, points, row_format)
        if encoder:
            rows = rows._replace(line_ids=encoder.encode_batch(batch, points, is_usable, notes))
        if batch.lines:
            if first_invalid_line is None and not is_usable.all():
                first_invalid_line = line_count + batch.lines.get_line_index(int(is_usable.argmin()))
            line_count += batch.lines.line_count
        if not -999 < input_ranges.min_z <= input_ranges.max_z < 9999:
            is_ambiguous = np.isin(np.trunc(batch.points[:, Z]), AMBIGUOUS_HEIGHTS)
            for point_class, group in _group_by_class(
                batch, rows, is_usable & is_ambiguous, row_format, dropped
            ).items():
                (spills if point_class == EXCLUDED else ambiguous).append(
                    writer.write_spill(point_class, *group)
                )
            is_usable &= ~is_ambiguous
        spills += [
            writer.write_spill(point_class, *group)
            for point_class, group in _group_by_class(batch, rows, is_usable, row_format, dropped).items()
        ]
    writer.save_checkpoint(
        spills + ambiguous, (len(spills), +dropped, int(line_count), first_invalid_line, notes)
    )
    return ChunkResult(spills, ambiguous, +dropped, line_count, first_invalid_line, notes)


def read_class_groups(
    chunk: Any, conversion: Conversion, row_format: RowFormat, dropped: Counter[str]
) -> Iterator[tuple[Batch, np.ndarray, dict[int | None, np.ndarray]]]:
    """Yield each batch of `chunk`, the mask of its usable rows, and those rows by class after `conversion`.

    The other rows are counted in `dropped`, by reason.
    """
    for batch in read_batches(chunk):
        points, ranges, input_ranges = _convert_batch(batch, conversion)
        is_usable = _flag_usable(batch, points, ranges, input_ranges, dropped, ())
        groups = _group_by_class(
            batch, _build_rows(batch, points, row_format), is_usable, row_format, dropped
        )
        yield batch, is_usable, {point_class: group.rows for point_class, group in groups.items()}


def _convert_batch(
    batch: Batch, conversion: Conversion
) -> tuple[np.ndarray, CoordinateRanges, CoordinateRanges]:
    """Return the converted points of `batch`, their ranges, and their ranges before `conversion`."""
    points, input_ranges = conversion(batch.points), CoordinateRanges.from_points(batch.points)
    return (
        points,
        input_ranges if points is batch.points else CoordinateRanges.from_points(points),
        input_ranges,
    )


def _group_by_class(
    batch: Batch, rows: RowGroup, is_usable: np.ndarray, row_format: RowFormat, dropped: Counter[str]
) -> dict[int | None, RowGroup]:
    """Return the usable `rows` of each class.

    Noise and withheld returns are counted in `dropped`. If `row_format` has tags, they are also kept in the
    group `EXCLUDED`.
    """
    groups: dict[int | None, RowGroup]
    if (classes := batch.classes) is None:
        groups = {None: rows if is_usable.all() else rows.select(is_usable)}
    else:
        is_withheld = is_usable & (False if batch.withheld is None else batch.withheld)
        dropped["withheld"] += int(np.count_nonzero(is_withheld))
        groups = dict(split_by_class(rows, classes, is_usable & ~is_withheld).items())
        noise = [groups.pop(point_class) for point_class in NOISE if point_class in groups]
        dropped["noise"] += sum(len(group.rows) for group in noise)
        if row_format.has_tags:
            groups[EXCLUDED] = RowGroup(
                *map(np.concatenate, zip(rows.select(is_withheld), *noise, strict=True))
            )
    return {point_class: group for point_class, group in groups.items() if len(group.rows)}


def _build_rows(batch: Batch, points: np.ndarray, row_format: RowFormat) -> RowGroup:
    """Add any weight and tag of `row_format` to `points`. A missing weight is NaN, and a missing tag is 0."""
    column_count, line_ids = row_format.column_count - row_format.has_lines, np.empty(0, np.uint16)
    if column_count == 3:
        return RowGroup(points, line_ids)
    rows = np.empty((len(points), column_count))
    join_columns(points[:, X], points[:, Y], points[:, Z], rows)
    if row_format.has_weights:
        rows[:, WEIGHT] = np.nan if batch.weights is None else batch.weights
    if row_format.has_tags:
        rows[:, -1] = 0 if batch.classes is None else pack_tags(batch.classes, batch.returns, batch.withheld)
    return RowGroup(rows, line_ids)


def _flag_usable(
    batch: Batch,
    points: np.ndarray,
    ranges: CoordinateRanges,
    input_ranges: CoordinateRanges,
    dropped: Counter[str],
    no_data: Sequence[float],
) -> np.ndarray:
    """Return a mask of the usable rows of `batch`, and count the others in `dropped` by reason."""
    is_usable = np.ones(len(points), bool)

    def drop_rows(reason: str, mask: np.ndarray) -> None:
        dropped[reason] += int(np.count_nonzero(mask & is_usable))
        is_usable[mask] = False

    if not len(points):
        return is_usable
    if ranges.has_nan or max(map(abs, (*ranges.extent, ranges.min_z, ranges.max_z))) >= MAX_COORDINATE:
        # No-data markers such as 3.4e38 are treated like NaN.
        drop_rows(
            "unreadable" if batch.lines else "not finite", ~(np.abs(points) < MAX_COORDINATE).all(axis=1)
        )
    if input_ranges.min_z <= max(NO_DATA_HEIGHTS):
        drop_rows(NO_DATA, np.isin(batch.points[:, Z], NO_DATA_HEIGHTS))
    for marker in no_data:
        # The file may have stored the marker as float32 or as a scaled integer.
        drop_rows(NO_DATA, np.isclose(batch.points[:, Z], marker, rtol=2.0**-23, atol=1e-9))
    if batch.weights is not None:
        drop_rows("without weight", ~((batch.weights > 0) & np.isfinite(batch.weights)))
    return is_usable
