"""Points in text files, which PyArrow parses a block of lines at a time."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyarrow import csv
lazy import pyarrow.compute as pc

from pipeline.errors import TerrafitError
from pipeline.formats.column_mapping import COLUMNS_HINT, ColumnMapping, map_columns
from pipeline.formats.kernels import collapse_whitespace
from pipeline.formats.kinds import SIGNATURE_BYTES, TEXT_GRID_PATTERN
from pipeline.formats.source import Batch, InputChunk, LineMap, Source, translate_read_errors
from pipeline.formats.tables import AttributeColumns, has_track_order
from pipeline.formats.text_layout import (
    COMMENT_PATTERN,
    TextLayout,
    detect_layout,
    is_comment_or_blank,
    is_number,
    split_fields,
)
from pipeline.paths.archives import check_expansion
from pipeline.paths.locations import Location, to_arrow_source
from pipeline.runtime.batches import split_rows
from pipeline.settings import InputSettings
from pipeline.settings.inputs import MIN_CHUNK_SIZE

# The longest line accepted, which also limits the search for a line's end. Rows of points are far shorter.
MAX_LINE_BYTES = 100_000
# The leading bytes from which the layout is detected. They can contain two lines of MAX_LINE_BYTES.
SAMPLE_BYTES = 1 << 18
# Converts the chunk size from points to bytes. Few rows are shorter, so a chunk seldom exceeds its size.
BYTES_PER_ROW = 8
BOM = b"\xef\xbb\xbf"


def _decode_text(text: bytes) -> str:
    """Decode `text` as UTF-8, or else as Windows-1252, which spreadsheets on Windows write."""
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text.decode("cp1252", "replace")


def _read_text_columns(
    text: bytes, layout: TextLayout, positions: list[int], lines: LineMap
) -> list[pa.Array]:
    """Return the columns at `positions` verbatim, so that a name such as 007 does not become a number.

    Each has a value for every line of `text` that `lines` does not skip.
    """
    if not positions:
        return []
    line_indices = np.delete(np.arange(lines.line_count), lines.skipped)
    if layout.delimiter != " ":
        with suppress(pa.ArrowInvalid):  # Raised for ragged lines or another encoding.
            if len(table := _read_string_table(text, layout, positions)) == lines.line_count:
                return [column.combine_chunks().take(line_indices) for column in table.columns]
    all_lines = [*text.splitlines(), b""]
    rows = [_split_padded(_decode_text(all_lines[index]), layout) for index in line_indices]
    return [pa.array([row[position] for row in rows], pa.string()) for position in positions]


def _read_string_table(text: bytes, layout: TextLayout, positions: list[int]) -> pa.Table:
    names = [str(position) for position in range(len(layout.numeric))]
    selected = [names[position] for position in positions]
    table = csv.read_csv(
        pa.py_buffer(text),
        csv.ReadOptions(column_names=names, use_threads=False),
        csv.ParseOptions(delimiter=layout.delimiter, ignore_empty_lines=False),
        csv.ConvertOptions(column_types=dict.fromkeys(selected, pa.string()), include_columns=selected),
    )
    return pa.table([pc.utf8_trim_whitespace(column) for column in table.columns], names=selected)


def _split_padded(line: str, layout: TextLayout) -> list[str]:
    """Return a field of `line` for each column. The last includes any surplus, such as a note with spaces."""
    fields, column_count = split_fields(line, layout.delimiter), len(layout.numeric)
    fields += [""] * (column_count - len(fields))
    return [*fields[: column_count - 1], layout.delimiter.join(fields[column_count - 1 :])]


def open_text(path: Location, settings: InputSettings, *, needs_heights: bool = True) -> Source:
    """Open the delimited text file at `path`, which may be gzipped. z is optional unless `needs_heights`."""
    with translate_read_errors(path, "text", OSError), _open_stream(path) as stream:
        sample = stream.read(SAMPLE_BYTES)
    if b"\0" in sample:
        raise TerrafitError(f"{path} is binary, or text in UTF-16. Save it as CSV in UTF-8.")
    if re.search(TEXT_GRID_PATTERN, sample[:SIGNATURE_BYTES]):
        raise TerrafitError(f"{path} is a grid, not a table of points. Unpack it, or name it NAME.asc.")
    newline = b"\r" if b"\r" in sample and b"\n" not in sample else b"\n"
    _check_line_lengths(path, sample, newline)
    lines = sample.splitlines(keepends=True)[: -1 if len(sample) == SAMPLE_BYTES else None]
    layout = detect_layout(path.name, [_decode_text(line.removeprefix(BOM)).rstrip("\r\n") for line in lines])
    if not (layout.header or layout.is_xyz or settings.columns):
        raise TerrafitError(
            f"{path.name} has no header, and its {len(layout.numeric)} columns could be in several orders, "
            f"such as point number, northing, easting, height. {COLUMNS_HINT}"
        )
    columns = map_columns(
        path.name, layout.header, layout.numeric, settings, needs_heights=needs_heights, reads_text=True
    )
    start = sum(map(len, lines[: layout.first_row])) or len(BOM) * sample.startswith(BOM)
    size = path.stat().st_size
    stop = None if path.suffix.lower() == ".gz" else size
    chunks = create_text_chunks(path, layout, columns, newline, start, stop, settings.chunk_size)
    row_count = size * len(lines) // max(len(sample), 1)
    head = b"".join(lines[layout.first_row :][:MIN_CHUNK_SIZE]).removeprefix(BOM)
    parser = TextChunk(path, layout, columns, newline, 0, 0, may_start_mid_line=False, block_size=0)
    return Source(
        path.name,
        chunks,
        columns.reference,
        path,
        weight_role=columns.weight_role,
        first_line=layout.first_row + 1,
        row_count=row_count,
        has_classes=columns.has_classes,
        has_line_ids=columns.has_line_ids,
        has_track_order=bool(head) and has_track_order(parser.parse_block(head)),
    )


def create_text_chunks(
    path: Location,
    layout: TextLayout,
    columns: ColumnMapping,
    newline: bytes,
    start: int,
    stop: int | None,
    chunk_size: int,
) -> list[InputChunk]:
    """Divide the lines of `path` between the byte offsets `start` and `stop` into chunks.

    Each has at most about `chunk_size` rows. If `stop` is None, one chunk reads to the end. `layout`,
    `columns` and `newline` describe the lines.
    """
    block_size = chunk_size * BYTES_PER_ROW
    ranges: list[tuple[int, int | None]] = [(start, None)]
    if stop is not None:
        ranges = [(start + first, start + last) for first, last in split_rows(stop - start, block_size)]
    return [TextChunk(path, layout, columns, newline, *span, span[0] > start, block_size) for span in ranges]


@dataclass(frozen=True)
class TextChunk:
    """The lines that begin in a range of bytes. A gzipped file cannot be divided, and has no `stop`."""

    path: Location
    layout: TextLayout
    columns: ColumnMapping
    newline: bytes
    start: int
    stop: int | None
    may_start_mid_line: bool  # A line that contains `start` then belongs to the previous chunk.
    block_size: int  # The bytes of a gzipped file that are parsed at a time.

    def read(self) -> Iterator[Batch]:
        """Yield one batch for each block of lines."""
        with translate_read_errors(self.path, "text", OSError):
            for text in self._read_blocks():
                if text:
                    yield self.parse_block(text)

    def read_with_attributes(self, axes: str) -> Iterator[tuple[Batch, AttributeColumns]]:
        """Yield each batch with its columns other than `axes`, as text."""
        names = self.columns.get_attribute_names(axes)
        with translate_read_errors(self.path, "text", OSError):
            for text in filter(None, self._read_blocks()):
                batch = self.parse_block(text)
                assert batch.lines
                columns = _read_text_columns(text, self.layout, list(names), batch.lines)
                yield batch, dict(zip(names.values(), columns, strict=True))

    def _read_blocks(self) -> Iterator[bytes]:
        with _open_stream(self.path) as stream:
            if self.stop is None:
                stream.read(self.start)
                partial_line, compressed_size, decompressed_size = b"", self.path.stat().st_size, 0
                while block := stream.read(self.block_size):
                    check_expansion(
                        self.path, compressed_size, decompressed_size := decompressed_size + len(block)
                    )
                    _check_line_lengths(self.path, text := partial_line + block, self.newline)
                    end = text.rfind(self.newline) + 1
                    yield text[:end]
                    partial_line = text[end:]
                yield partial_line
                return
            start, stop = self.start, self.stop
            if self.may_start_mid_line:
                start = self._find_line_start(stream, start)
            yield stream.read_at(max(self._find_line_start(stream, stop) - start, 0), start)

    def _find_line_start(self, stream: pa.NativeFile, position: int) -> int:
        """Return the offset of the first line that begins at or after `position`."""
        lookahead = stream.read_at(MAX_LINE_BYTES + 2, position - 1)
        _check_line_lengths(self.path, lookahead, self.newline)
        return position - 1 + (lookahead.find(self.newline) + 1 or len(lookahead))

    def parse_block(self, text: bytes) -> Batch:
        """Parse the lines in `text`: directly as floats if all are valid, or else field by field."""
        _check_line_lengths(self.path, text, self.newline)
        if self.layout.delimiter == " ":
            text = collapse_whitespace(np.frombuffer(text, np.uint8)).tobytes()
        try:
            table, ragged_lines = self._read_table(text, pa.float64())
            values = [_to_numpy(column) for column in table.columns]
            is_skipped = np.zeros(len(table), bool)
            if all(column.null_count for column in table.columns):
                is_skipped = np.logical_and.reduce([column.is_null().to_numpy() for column in table.columns])
        except pa.ArrowInvalid:
            table, ragged_lines = self._read_table(text, pa.binary())
            values, is_skipped = self._parse_numbers(table.columns)
        row_count, comment_pattern = len(table) + len(ragged_lines), COMMENT_PATTERN.encode()
        if b'"' in text and row_count != text.count(self.newline) + (not text.endswith(self.newline)):
            # An unclosed quotation mark would merge the following lines into one field.
            ragged_lines, is_skipped = dict(enumerate(text.splitlines())), is_skipped[:0]
            values = [column[:0] for column in values]
        elif min(self.columns.positions.values()) and re.search(
            self.newline + comment_pattern, self.newline + text
        ):
            # A comment parses without error if its first column is not used.
            is_skipped |= np.delete(
                [bool(re.match(comment_pattern, line)) for line in text.splitlines()], list(ragged_lines)
            )
        if ragged_lines:
            lines = [line.decode(errors="replace") for line in ragged_lines.values()]
            fields = [
                pa.array(column, pa.binary())
                for column in zip(*map(self._split_ragged_line, lines), strict=True)
            ]
            indices = np.array(list(ragged_lines)) - np.arange(len(ragged_lines))
            values = [
                np.insert(a, indices, b) for a, b in zip(values, self._parse_numbers(fields)[0], strict=True)
            ]
            is_skipped = np.insert(is_skipped, indices, list(map(is_comment_or_blank, lines)))
        if is_skipped.any():
            values = [column[~is_skipped] for column in values]
        line_map = LineMap(len(is_skipped), np.flatnonzero(is_skipped))
        return self.columns.build_batch(
            values, line_map, lambda position: _read_text_columns(text, self.layout, [position], line_map)[0]
        )

    def _read_table(self, text: bytes, column_type: pa.DataType) -> tuple[pa.Table, dict[int, bytes]]:
        """Return a table of the lines with the expected field count, and the other lines by index."""
        ragged_indices = []

        def skip_row(row: csv.InvalidRow) -> str:
            ragged_indices.append(row.number - 1)
            return "skip"

        used = [str(position) for position in self.columns.positions.values()]
        names = [str(position) for position in range(len(self.layout.numeric))]
        table = csv.read_csv(
            # PyArrow must be able to decode a line to pass it to `skip_row`.
            pa.py_buffer(
                text
                if column_type == pa.float64() or text.isascii()
                else text.decode(errors="replace").encode()
            ),
            csv.ReadOptions(column_names=names, use_threads=False),
            csv.ParseOptions(
                delimiter=self.layout.delimiter,
                ignore_empty_lines=False,
                newlines_in_values=b'"' in text,
                invalid_row_handler=None if column_type == pa.float64() else skip_row,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(used, column_type),
                include_columns=used,
                null_values=[""],
                decimal_point=self.layout.decimal,
            ),
        )
        lines = text.splitlines() if ragged_indices else []
        return table, {index: lines[index] for index in ragged_indices}

    def _split_ragged_line(self, line: str) -> list[str]:
        """Return the used fields of a `line` that has an unexpected field count.

        They are blank if the fields may be shifted.
        """
        fields, numeric = split_fields(line, self.layout.delimiter), self.layout.numeric
        if len(fields) > len(numeric):
            is_shifted = numeric[-1] and is_number(fields[len(numeric)])
        else:
            is_shifted = self.layout.delimiter == " " and any(numeric[len(fields) :])
        usable_count = 0 if is_shifted or is_comment_or_blank(line) else len(fields)
        return [
            fields[position] if position < usable_count else ""
            for position in self.columns.positions.values()
        ]

    def _parse_numbers(self, columns: list[pa.Array]) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the numbers in text `columns`, NaN where invalid, and a mask of blank and comment rows."""
        decimal, group_mark = (r"\.", ",") if self.layout.decimal == "." else (",", r"\.")
        spacer = "(?: |'|\u00a0|\u202f|’|\ufffd)"
        thousands = rf"({spacer}\d{{3}})+|({group_mark}\d{{3}}){{2,}}|{group_mark}\d{{3}}{decimal}\d*"
        grouped = rf"^[-+]?\d{{1,3}}({thousands})({decimal}\d*)?$"
        values, is_blank, is_comment = [], np.ones(len(columns[0]), bool), np.zeros(len(columns[0]), bool)
        for column in columns:
            trimmed = pc.utf8_trim(column.cast(pa.string()), ' \t"\xa0\x1a')
            is_blank &= np.asarray(pc.equal(trimmed, ""))
            is_comment |= np.asarray(pc.match_substring_regex(trimmed, "^(# |#[-\\d]|//|[%>!])"))
            # Spreadsheets also write -5 as (5), 5- and −5.
            text = pc.replace_substring_regex(trimmed, r"^(?:\((.+)\)|(.+)-|−(.+))$", r"-\1\2\3")
            if pc.any(has_groups := pc.match_substring_regex(text, grouped)).as_py():
                text = pc.if_else(
                    has_groups, pc.replace_substring_regex(text, f"{spacer}|{group_mark}", ""), text
                )
            is_valid = pc.match_substring_regex(
                text, rf"^[-+]?(\d+{decimal}?\d*|{decimal}\d+)([eE][-+]?\d+)?$"
            )
            for field in pc.unique(trimmed.filter(pc.invert(is_valid))).to_pylist():
                if is_number(field) and field[-1].isdigit():
                    raise TerrafitError(
                        f"{self.path.name} writes decimals with {self.layout.decimal!r}, so the number "
                        f"{field!r} in it is ambiguous. Save it with one decimal mark and no thousands marks."
                    )
            values.append(
                _to_numpy(
                    pc.if_else(is_valid, pc.replace_substring(text, ",", "."), "nan").cast(pa.float64())
                )
            )
        return values, is_blank | is_comment


def _to_numpy(column: pa.ChunkedArray | pa.Array) -> np.ndarray:
    if column.null_count or not len(column) or isinstance(column, pa.Array):
        return np.asarray(column)
    # The default conversion imports pandas, which takes longer than reading a million rows.
    return np.concatenate([np.from_dlpack(chunk) for chunk in column.chunks])


def _open_stream(path: Location) -> pa.NativeFile:
    return pa.input_stream(
        to_arrow_source(path), compression="gzip" if path.suffix.lower() == ".gz" else None
    )


def _check_line_lengths(path: Location, text: bytes, newline: bytes) -> None:
    start = 0
    while len(text) - start > MAX_LINE_BYTES:
        if not (start := text.rfind(newline, start, start + MAX_LINE_BYTES + 1) + 1):
            raise TerrafitError(f"{path} has a line of over {MAX_LINE_BYTES:,} bytes. Give one point a line.")
