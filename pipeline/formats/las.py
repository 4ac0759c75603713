"""Points in LAS, LAZ and COPC files, and in laspy's LasData."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import laspy
import lazrs
import numpy as np
from laspy import copc
from laspy.compression import compressed_id_to_uncompressed

from pipeline.errors import TerrafitError, emit_notice
from pipeline.formats.kernels import unpack_records
from pipeline.formats.las_crs import read_las_reference, read_vertical_reference
from pipeline.formats.laz_chunks import (
    DECOMPRESSED_FIELDS,
    LazChunk,
    decompress_chunks,
    get_codec,
    has_chunk_table,
    read_chunk_table,
)
from pipeline.formats.read_ahead import copy_prefetched
from pipeline.formats.source import Batch, InputChunk, ReadWindow, Source, translate_read_errors
from pipeline.paths.locations import Location, fetch_concurrently, read_range
from pipeline.runtime.batches import group_by_size, split_rows
from pipeline.settings import InputSettings
from pipeline.spatial.boxes import Box
from pipeline.store.reference import Reference

_ERRORS = (laspy.LaspyException, lazrs.LazrsError, ValueError)
_BIT_FIELDS = ("return_number", "number_of_returns", "classification", "withheld")
# The layer count of a chunk in each COPC point format. The layers of DECOMPRESSED_FIELDS come first, but for
# that of the point source ID.
LAYER_COUNTS, USED_LAYER_COUNT, SOURCE_ID_LAYER = {6: 9, 7: 10, 8: 11}, 4, 7
# The bytes fetched to read a chunk's layer sizes. A heuristic: small chunks need no second request.
CHUNK_PREFIX_BYTES = 1 << 12
# The header's byte for the point format. LAZ sets its two highest bits.
POINT_FORMAT_OFFSET = 104


@dataclass(frozen=True)
class LasChunk:
    """Points `start` to `stop` of a LAS or LAZ file, which laspy reads."""

    path: Location
    start: int
    stop: int
    batch_size: int

    def read(self) -> Iterator[Batch]:
        """Yield the points in batches of at most `batch_size`."""
        with _open_reader(self.path) as reader:
            reader.header.point_count = max(reader.header.point_count, self.stop)
            if self.start:
                reader.seek(self.start)
            for start in range(self.start, self.stop, self.batch_size):
                records = reader.read_points(count := min(self.batch_size, self.stop - start))
                if len(records) < count:
                    raise _make_truncation_error(self.path, reader.header.point_count, start + len(records))
                yield _decode_records(records)


@dataclass(frozen=True)
class LazChunkGroup:
    """Whole chunks of a LAZ file. laspy seeks slowly, and incorrectly if chunks vary in size as COPC's do.

    It has the header fields that it needs, so that only its chunks are fetched.
    """

    path: Location
    codec: bytes
    point_format: laspy.PointFormat
    scales: np.ndarray
    offsets: np.ndarray
    laz_chunks: list[LazChunk]  # In file order.
    skips_unused_layers: bool = False  # This fetches fewer bytes, in more requests.

    def read(self) -> Iterator[Batch]:
        """Yield the points of all the chunks as one batch."""
        decompressed = np.empty(
            sum(chunk.point_count for chunk in self.laz_chunks) * self.point_format.size, np.uint8
        )
        prefetched_count, position = copy_prefetched(self.path, self.laz_chunks, decompressed.data)
        remaining = self.laz_chunks[prefetched_count:]
        if self.skips_unused_layers:
            compressed = b"".join(fetch_concurrently(self._fetch_used_layers, remaining))
        else:
            compressed = b"".join(
                read_range(self.path, start, stop - start) for start, stop in _merge_byte_ranges(remaining)
            )
        with translate_read_errors(self.path, "LAS", *_ERRORS):
            decompress_chunks(compressed, self.codec, remaining, decompressed[position:])
        array = np.frombuffer(decompressed, self.point_format.dtype())
        yield _decode_records(
            laspy.ScaleAwarePointRecord(array, self.point_format, self.scales, self.offsets)
        )

    def _fetch_used_layers(self, chunk: LazChunk) -> bytes:
        """Return a COPC `chunk` with zeros for intensities, times and colours, which are never decompressed.

        A chunk contains its first point, its point count, the size of each layer of fields, and then the
        layers.
        """
        point_format, compressed = (
            self.point_format,
            read_range(self.path, chunk.offset, min(chunk.size, CHUNK_PREFIX_BYTES)),
        )
        layer_count = LAYER_COUNTS.get(point_format.id, 0) + point_format.num_extra_bytes
        start = point_format.size + 4 + 4 * layer_count
        sizes = np.frombuffer(
            compressed[point_format.size + 4 : start].ljust(4 * layer_count), "<u4"
        ).tolist()
        edges, spans = list(accumulate(sizes, initial=start)), [(0, chunk.size)]
        if edges[-1] == chunk.size:
            spans = [(0, edges[USED_LAYER_COUNT]), (edges[SOURCE_ID_LAYER], edges[SOURCE_ID_LAYER + 1])]
        for first, stop in spans:
            compressed = compressed.ljust(first, b"\0")
            compressed += read_range(
                self.path, chunk.offset + len(compressed), max(stop - len(compressed), 0)
            )
            if len(compressed) < stop:
                return compressed
        return compressed.ljust(chunk.size, b"\0")


def _merge_byte_ranges(chunks: list[LazChunk]) -> list[list[int]]:
    """Return the start and stop of each run of adjacent chunks."""
    ranges: list[list[int]] = []
    for chunk in chunks:
        if not ranges or ranges[-1][1] != chunk.offset:
            ranges.append([chunk.offset, chunk.offset])
        ranges[-1][1] += chunk.size
    return ranges


def decode_las(path: Location, content: bytes) -> Batch:
    """Return all the points in `content`, the bytes of the small LAS or LAZ file at `path`."""
    with translate_read_errors(path, "LAS", *_ERRORS):
        return _decode_records(laspy.read(content, decompression_selection=DECOMPRESSED_FIELDS).points)


def has_legacy_classes(path: Location) -> bool:
    """Return whether the point format of `path` is 0 to 5, reading only that field of its header."""
    with translate_read_errors(path, "LAS", IndexError):
        return bool(compressed_id_to_uncompressed(read_range(path, POINT_FORMAT_OFFSET, 1)[0]) < 6)


def _decode_records(records: laspy.ScaleAwarePointRecord) -> Batch:
    array, count = np.ascontiguousarray(records.array), len(records)
    points, returns = np.empty((count, 3)), np.empty((count, 2), np.uint8)
    classes, withheld = np.empty(count, np.uint8), np.empty(count, bool)
    bit_fields = tuple(_locate_bit_field(name, records.point_format) for name in _BIT_FIELDS)
    table = np.require(array.view(np.uint8).reshape(count, array.itemsize), requirements="W")
    scales, offsets = (tuple(map(float, values)) for values in (records.scales, records.offsets))
    unpack_records(table, scales, offsets, bit_fields, points, returns, classes, withheld)
    return Batch(points, classes, withheld, returns=returns, line_ids=array["point_source_id"].copy())


def _locate_bit_field(name: str, point_format: laspy.PointFormat) -> tuple[int, int, int]:
    """Return the byte index, mask and shift of the field `name` in a record of `point_format`."""
    record = laspy.PackedPointRecord.zeros(1, point_format)
    record[name] = [point_format.dimension_by_name(name).max]
    ((byte, mask),) = ((index, value) for index, value in enumerate(record.array.tobytes()) if value)
    return byte, mask, (mask & -mask).bit_length() - 1


def _group_laz_chunks(
    path: Location,
    header: laspy.LasHeader,
    chunks: list[LazChunk],
    max_points: int,
    *,
    skips_unused_layers: bool = False,
) -> list[InputChunk]:
    chunks = sorted(chunk for chunk in chunks if chunk.point_count)
    layout = get_codec(header), header.point_format, header.scales, header.offsets
    partitions = group_by_size([chunk.point_count for chunk in chunks], max_points) if chunks else []
    return [
        LazChunkGroup(path, *layout, chunks[partition.start : partition.stop], skips_unused_layers)
        for partition in partitions
    ]


def _has_variable_chunks(header: laspy.LasHeader) -> bool:
    return has_chunk_table(header) and lazrs.LazVlr(get_codec(header)).uses_variable_size_chunks()


def _list_laz_chunks(path: Location, header: laspy.LasHeader, max_points: int) -> list[LazChunk]:
    """Return the LAZ chunks to read in groups of `max_points`, or none if the file is read by point index."""
    # A remote file that fits one input chunk is not worth another request.
    if not (_has_variable_chunks(header) or isinstance(path, Path) or header.point_count > max_points):
        return []
    with path.open("rb") as file:
        chunks = read_chunk_table(file, header)
    return (
        chunks
        if _has_variable_chunks(header) or all(chunk.point_count <= max_points for chunk in chunks)
        else []
    )


def _select_copc_chunks(
    path: Location, header: laspy.LasHeader, max_points: int, window: ReadWindow
) -> list[InputChunk]:
    """Return input chunks for the octree nodes that intersect `window`, using laspy's query."""
    bounds = copc.Bounds(np.array([*window.box[:2], -np.inf]), np.array([*window.box[2:], np.inf]))
    with translate_read_errors(path, "COPC", *_ERRORS), path.open("rb") as file:
        reader = copc.CopcReader(file, close_fd=False)
        # laspy would loop forever on a page that lies past the end of the file.
        info, size = reader.copc_info, path.stat().st_size
        pages = [(info.hierarchy_root_offset, info.hierarchy_root_size)]
        pages += [(entry.offset, entry.byte_size) for entry in reader.root_page.entries.values()]
        if max(map(sum, pages)) > size:
            raise ValueError("its hierarchy is cut short")
        nodes = copc.load_octree_for_query(file, info, reader.root_page, bounds)
    chunks = [
        LazChunk(node.offset, node.point_count, node.byte_size)
        for node in nodes
        if window.intersects(Box(*node.bounds.mins[:2], *node.bounds.maxs[:2]))
    ]
    return _group_laz_chunks(path, header, chunks, max_points, skips_unused_layers=not isinstance(path, Path))


def open_las(path: Location, settings: InputSettings) -> Source:
    """Open the LAS, LAZ or COPC file at `path`."""
    chunk_size = settings.chunk_size
    with _open_reader(path) as reader:
        header = reader.header
        laz_chunks = _list_laz_chunks(path, header, chunk_size)
    chunks = _group_laz_chunks(path, header, laz_chunks, chunk_size) if laz_chunks else []
    count = sum(chunk.point_count for chunk in laz_chunks) if laz_chunks else header.point_count
    if not header.are_points_compressed:
        start, size = header.offset_to_point_data, path.stat().st_size
        trailers = header.start_of_first_evlr, header.start_of_waveform_data_packet_record
        end = min([size, *(offset for offset in trailers if offset >= start)])
        stored_count, remainder = divmod(max(end - start, 0), header.point_format.size)
        # laspy only logs a short file.
        if stored_count < count:
            raise _make_truncation_error(path, count, stored_count)
        if (
            stored_count > count
            and not remainder
            and not _is_zero_padded(path, end, header.point_format.size)
        ):
            emit_notice(
                f"The header of {path.name} declares {count:,} points, but all {stored_count:,} in it were "
                "read."
            )
            count = stored_count
    if not chunks:
        is_seekable = has_chunk_table(header) or not header.are_points_compressed
        points_per_chunk = chunk_size if is_seekable else max(count, 1)
        chunks = [LasChunk(path, *span, chunk_size) for span in split_rows(count, points_per_chunk)]
    extent = header.x_min, header.y_min, header.x_max, header.y_max
    is_copc = (
        bool(laz_chunks) and _has_variable_chunks(header) and isinstance(header.vlrs[0], copc.CopcInfoVlr)
    )
    reference = _read_reference(header, path.name, reads_crs=settings.crs is None)
    return Source(
        path.name,
        chunks,
        reference,
        path,
        row_count=count,
        extent=extent,
        select_chunks=partial(_select_copc_chunks, path, header, chunk_size) if is_copc else lambda _: chunks,
        is_octree=is_copc,
        **_get_source_flags(header),
    )


def open_las_data(cloud: laspy.LasData, settings: InputSettings) -> Source:
    """Open `cloud`, whose points laspy has in memory."""
    chunks = [
        _decode_records(cloud.points[start:stop])
        for start, stop in split_rows(len(cloud), settings.chunk_size)
    ]
    reference = _read_reference(cloud.header, "the LasData given", reads_crs=settings.crs is None)
    return Source("cloud", chunks, reference, row_count=len(cloud), **_get_source_flags(cloud.header))


def _get_source_flags(header: laspy.LasHeader) -> dict[str, Any]:
    is_legacy = header.point_format.id < 6
    return {"has_classes": True, "has_line_ids": True, "has_legacy_classes": is_legacy, "is_cloud": True}


def _read_reference(header: laspy.LasHeader, name: str, *, reads_crs: bool) -> Reference:
    reference = read_las_reference(header, name) if reads_crs else read_vertical_reference(header)
    return reference.model_copy(update={"positive": "up"})


def _is_zero_padded(path: Location, end: int, size: int) -> bool:
    """Return whether the record of `size` bytes before `end` is zero padding."""
    return not any(read_range(path, end - size, size))


@contextmanager
def _open_reader(path: Location) -> Iterator[laspy.LasReader]:
    with (
        translate_read_errors(path, "LAS", *_ERRORS),
        path.open("rb") as file,
        laspy.open(file, closefd=False, decompression_selection=DECOMPRESSED_FIELDS) as reader,
    ):
        yield reader


def _make_truncation_error(path: Location, declared_count: int, stored_count: int) -> TerrafitError:
    return TerrafitError(
        f"{path} is truncated: its header declares {declared_count:,} points and {stored_count:,} are "
        "present. Copy or export it again."
    )
