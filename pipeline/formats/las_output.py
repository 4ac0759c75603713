"""Writing of LAS and LAZ files that copy their inputs with new classes.

Variable-length records (VLRs and EVLRs) are copied as raw bytes, because laspy rewrites those that it parses:
it drops the no-data values of extra bytes and miscomputes their ranges. It does not read the waveform record
of LAS 1.3 at all.
"""

import copy
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import laspy
import lazrs
import numpy as np
from laspy.extradims import get_id_for_extra_dim_type
from laspy.header import LAS_HEADERS_SIZE
from laspy.vlrs.known import ExtraBytesStruct

from pipeline import __version__
from pipeline.crs.systems import get_horizontal_crs
from pipeline.errors import TerrafitError
from pipeline.formats.las_crs import create_projection_records
from pipeline.formats.source import Batch, translate_read_errors
from pipeline.paths.locations import Location
from pipeline.paths.outputs import open_draft
from pipeline.store.reference import Reference

# The user ID, the record ID, the length of the data, and the description.
VLR_HEADER, EVLR_HEADER = struct.Struct("<2x16sHH32s"), struct.Struct("<2x16sHQ32s")
# The header's size and its count of VLRs, at their offsets in the header.
VLR_LAYOUT = struct.Struct("<94xH4xI")
# A copy's points are compressed afresh, so these users' records would no longer describe them.
LAYOUT_USER_IDS = ("copc", "laszip encoded")
EXTRA_BYTES_ID, WAVEFORM_RECORD_ID = ("LASF_Spec", 4), 65535
UNDOCUMENTED_TYPE, FLOAT32_TYPE = 0, get_id_for_extra_dim_type(np.dtype(np.float32))


HEIGHT_DIMENSION = "HeightAboveGround"  # The name that PDAL and most viewers use.
# The scale of a new file's coordinates: a millimetre, or about that in degrees.
COORDINATE_SCALE, DEGREE_SCALE = 1e-3, 1e-8
MAX_INTEGER_COORDINATE = 2**31 - 1
LEGACY_COUNTS_OFFSET = 107  # The header's offset of the 32-bit counts of points.
# Versions 1.3 and 1.4 each added one of these fields at the end of the previous version's header.
WAVEFORM_START_OFFSET, EVLR_START_OFFSET = LAS_HEADERS_SIZE["1.2"], LAS_HEADERS_SIZE["1.3"]
MAX_LEGACY_COUNT = 2**32 - 1
COPY_BLOCK_BYTES = 1 << 24


class RecordSpan(NamedTuple):
    """The position of an EVLR, with its header, in a file."""

    offset: int
    size: int
    is_waveform: bool


def read_vlrs(file: IO[bytes]) -> list[laspy.VLR]:
    """Return the VLRs of `file` that a copy keeps, unparsed."""
    file.seek(0)
    header_size, record_count = VLR_LAYOUT.unpack(file.read(VLR_LAYOUT.size))
    file.seek(header_size)
    records = []
    for _ in range(record_count):
        user_id, record_id, size, description = VLR_HEADER.unpack(file.read(VLR_HEADER.size))
        records.append(
            laspy.VLR(_decode_text(user_id), record_id, _decode_text(description), file.read(size))
        )
    return [record for record in records if record.user_id not in LAYOUT_USER_IDS]


def locate_evlrs(file: IO[bytes], header: laspy.LasHeader) -> list[RecordSpan]:
    """Return the EVLRs of `file` that a copy keeps.

    In LAS 1.3, only the waveform offset in `header` points to one.
    """
    spans, offset = [], header.start_of_first_evlr
    waveform_offset = header.start_of_waveform_data_packet_record
    for _ in range(header.number_of_evlrs):
        file.seek(offset)
        user_id, _, size, _ = EVLR_HEADER.unpack(file.read(EVLR_HEADER.size))
        if _decode_text(user_id) not in LAYOUT_USER_IDS:
            spans.append(RecordSpan(offset, EVLR_HEADER.size + size, offset == waveform_offset))
        offset += EVLR_HEADER.size + size
    if waveform_offset and not any(span.is_waveform for span in spans):
        file.seek(waveform_offset)
        _, record_id, size, _ = EVLR_HEADER.unpack(file.read(EVLR_HEADER.size).ljust(EVLR_HEADER.size))
        # A program that drops the waveforms may leave their offset in the header.
        if record_id == WAVEFORM_RECORD_ID:
            spans.append(RecordSpan(waveform_offset, EVLR_HEADER.size + size, is_waveform=True))
    return spans


def get_descriptors(header: laspy.LasHeader) -> list[ExtraBytesStruct]:
    """Return a copy of the descriptors of the extra bytes in `header`."""
    if not header.point_format.num_extra_bytes:
        return []
    records = (record for record in header.vlrs if (record.user_id, record.record_id) == EXTRA_BYTES_ID)
    content = next((record.record_data_bytes() for record in records), b"")
    size = ExtraBytesStruct.size()
    return [ExtraBytesStruct.from_buffer_copy(content, size * index) for index in range(len(content) // size)]


def set_descriptors(header: laspy.LasHeader, descriptors: Collection[ExtraBytesStruct]) -> None:
    """Store `descriptors` of extra bytes in `header`, as a record that laspy writes unchanged."""
    header.vlrs[:] = [
        record for record in header.vlrs if (record.user_id, record.record_id) != EXTRA_BYTES_ID
    ]
    if descriptors:
        header.vlrs.append(
            laspy.VLR(*EXTRA_BYTES_ID, "Extra Bytes Record", b"".join(map(bytes, descriptors)))
        )


def clear_range(descriptor: ExtraBytesStruct) -> ExtraBytesStruct:
    """Return a copy of `descriptor` that states no minimum or maximum."""
    content = bytearray(descriptor)
    if descriptor.data_type != UNDOCUMENTED_TYPE:  # For that type, `options` is the size in bytes.
        content[3] &= ~(descriptor.MIN_BIT_MASK | descriptor.MAX_BIT_MASK)
        content[64:112] = bytes(48)  # Three minima and three maxima, of 8 bytes each.
    return ExtraBytesStruct.from_buffer_copy(content)


def _decode_text(field: bytes) -> str:
    """Decode `field` as ASCII, which is all that the specification allows and laspy writes."""
    return field.partition(b"\0")[0].decode("ascii", "replace").replace("\ufffd", "?")


def merge_headers(paths: Sequence[Location]) -> laspy.LasHeader:
    """Return the header for one file of all the points in `paths`, with the first file's VLRs."""
    header, *others = map(_read_header, paths)
    for path, other in zip(paths[1:], others, strict=True):
        if conflict := _find_conflict(header, other):
            raise TerrafitError(
                f"{paths[0].name} and {path.name} {conflict}, so one file cannot hold both unchanged. Give a "
                "directory as the output."
            )
    if others:  # The first file's ranges do not cover the others' values.
        set_descriptors(header, list(map(clear_range, get_descriptors(header))))
    if header.version.minor == 0:
        # It has the same layout, and is the oldest that laspy writes.
        header.version = laspy.header.Version(1, 1)
    return header


@contextmanager
def _open_input(path: Location) -> Iterator[IO[bytes]]:
    with (
        translate_read_errors(path, "LAS", laspy.LaspyException, lazrs.LazrsError, ValueError, struct.error),
        path.open("rb") as file,
    ):
        yield file


def _read_header(path: Location) -> laspy.LasHeader:
    with _open_input(path) as file:
        header = laspy.LasHeader.read_from(file)
        header.vlrs[:] = read_vlrs(file)
    return header


def _find_conflict(header: laspy.LasHeader, other: laspy.LasHeader) -> str | None:
    """Return why the points of `other` would change their meaning under `header`, or None."""
    shifts = (other.offsets - header.offsets) / header.scales
    max_coordinate = np.abs((np.array([other.mins, other.maxs]) - header.offsets) / header.scales).max()
    has_same_layout = other.point_format == header.point_format and (other.scales == header.scales).all()
    if not (
        has_same_layout
        and np.allclose(shifts, np.rint(shifts), rtol=0, atol=1e-3)
        and max_coordinate < MAX_INTEGER_COORDINATE
    ):
        return "differ in their point format, scale or offset"
    pair = header, other
    no_data = [[str(field.no_data) for field in get_descriptors(item) if field.data_type] for item in pair]
    if no_data[0] != no_data[1]:
        return "differ in the no-data values of their extra bytes"
    time_bases = {(item.global_encoding.gps_time_type, item.gps_time_offset) for item in pair}
    if len(time_bases) > 1 and "gps_time" in header.point_format.dimension_names:
        return "differ in their time base (GPS week time, standard GPS time or a time offset)"
    if header.point_format.has_waveform_packet and any(
        item.global_encoding.waveform_data_packets_internal
        or item.global_encoding.waveform_data_packets_external
        for item in pair
    ):
        return "have points that refer to their own file's waveform data"
    return None


def create_header(extent: np.ndarray, reference: Reference, *, is_legacy: bool) -> laspy.LasHeader:
    """Return a LAS 1.4 header in `reference` for `extent`, of shape (2, 3): the minimum and maximum x, y, z.

    If `has_legacy_classes`, the classes follow the table of point formats 0 to 5, so format 0 is used to keep
    their meaning.
    """
    header = laspy.LasHeader(point_format=0 if is_legacy else 6, version="1.4")
    header.generating_software = f"terrafit {__version__}"
    xy_scale = (
        DEGREE_SCALE
        if reference.crs and get_horizontal_crs(reference.crs).is_geographic
        else COORDINATE_SCALE
    )
    min_scales = np.ptp(extent, axis=0) / MAX_INTEGER_COORDINATE
    header.scales = 10 ** np.ceil(np.log10(np.maximum([xy_scale, xy_scale, COORDINATE_SCALE], min_scales)))
    header.offsets = np.round(extent.mean(axis=0))
    header.vlrs.extend(create_projection_records(reference))
    header.global_encoding.wkt = True
    return header


def add_height_dimension(header: laspy.LasHeader) -> laspy.LasHeader:
    """Return a copy of `header` whose points have `HEIGHT_DIMENSION`, with no stated range."""
    header, name, description = copy.deepcopy(header), HEIGHT_DIMENSION.encode(), "Height above ground"
    descriptors = get_descriptors(header)
    if HEIGHT_DIMENSION not in header.point_format.extra_dimension_names:
        # Descriptors locate their fields by their order, so any undocumented bytes need one too.
        if size := header.point_format.num_extra_bytes - sum(field.dtype().itemsize for field in descriptors):
            descriptors.append(ExtraBytesStruct(b"ExtraBytes", (UNDOCUMENTED_TYPE, size)))
        descriptors.append(ExtraBytesStruct(name, FLOAT32_TYPE, description.encode()))
        header.point_format.add_extra_dimension(
            laspy.ExtraBytesParams(HEIGHT_DIMENSION, np.float32, description)
        )
    set_descriptors(header, [clear_range(field) if field.name == name else field for field in descriptors])
    return header


def copy_records(
    path: Location, batch_sizes: Sequence[int], header: laspy.LasHeader
) -> Iterator[laspy.ScaleAwarePointRecord]:
    """Yield the points of `path` with every field, in batches of `batch_sizes`, in the layout of `header`."""
    with _open_input(path) as file, laspy.open(file, closefd=False, read_evlrs=False) as reader:
        reader.header.point_count = sum(batch_sizes)
        shifts = np.rint((reader.header.offsets - header.offsets) / header.scales).astype(np.int64)
        for size in batch_sizes:
            original = reader.read_points(size).array
            records = laspy.ScaleAwarePointRecord.zeros(size, header=header)
            # Any new dimension comes last, so the rest is copied as it is.
            rows = records.array.view(np.uint8).reshape(size, -1)
            rows[:, : original.itemsize] = original.view(np.uint8).reshape(size, -1)
            for name, shift in zip("XYZ", shifts, strict=True):
                if shift:
                    records.array[name] = original[name] + shift
            yield records


def create_records(batch: Batch, header: laspy.LasHeader, z_sign: int) -> laspy.ScaleAwarePointRecord:
    """Return the finite points of `batch`, which has classes, as records in the layout of `header`.

    `z_sign` is -1 for depths and 1 for heights.
    """
    assert batch.classes is not None
    is_finite = np.isfinite(batch.points).all(axis=1)
    records = laspy.ScaleAwarePointRecord.zeros(int(is_finite.sum()), header=header)
    records.x, records.y, records.z = (batch.points[is_finite] * (1, 1, z_sign)).T
    records.classification = batch.classes[is_finite]
    if batch.withheld is not None:
        records.withheld = batch.withheld[is_finite]
    returns = np.ones((len(records), 2), np.uint8) if batch.returns is None else batch.returns[is_finite]
    records.return_number, records.number_of_returns = returns.T
    return records


def write_las(
    path: Path,
    header: laspy.LasHeader,
    batches: Iterable[laspy.ScaleAwarePointRecord],
    evlr_source: Location | None,
) -> None:
    """Write `header`, `batches` and the EVLRs of `evlr_source` to `path` atomically. A .laz is compressed."""
    with open_draft(path, laspy.LaspyException, lazrs.LazrsError) as draft:
        with laspy.open(draft, "w", header=header, do_compress=path.suffix.lower() == ".laz") as writer:
            for records in batches:
                writer.write_points(records)
        with draft.open("r+b") as output:
            _write_legacy_counts(output, writer.header)
            if evlr_source and header.version.minor >= 3:
                _append_evlrs(output, evlr_source)


def _write_legacy_counts(output: IO[bytes], header: laspy.LasHeader) -> None:
    """Write the counts that older readers need for point formats 0 to 5. laspy leaves them 0 in LAS 1.4."""
    if header.version.minor == 4 and header.point_format.id < 6 and header.point_count <= MAX_LEGACY_COUNT:
        output.seek(LEGACY_COUNTS_OFFSET)
        output.write(struct.pack("<6I", header.point_count, *header.number_of_points_by_return[:5]))


def _append_evlrs(output: IO[bytes], source: Location) -> None:
    """Copy the EVLRs of `source` in blocks, since waveforms can exceed memory, and update the offsets."""
    first_offset, waveform_offset = output.seek(0, 2), 0
    with _open_input(source) as file:
        header = laspy.LasHeader.read_from(file)
        spans = locate_evlrs(file, header)
        for span in spans:
            waveform_offset = output.tell() if span.is_waveform else waveform_offset
            file.seek(span.offset)
            for start in range(0, span.size, COPY_BLOCK_BYTES):
                size = min(COPY_BLOCK_BYTES, span.size - start)
                if output.write(file.read(size)) < size:
                    raise ValueError(f"it ends inside its record of {span.size:,} bytes at {span.offset:,}")
    output.seek(WAVEFORM_START_OFFSET)
    output.write(struct.pack("<Q", waveform_offset))
    if spans and header.version.minor >= 4:
        output.seek(EVLR_START_OFFSET)
        output.write(struct.pack("<QI", first_offset, len(spans)))
