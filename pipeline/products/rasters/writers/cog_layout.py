"""The byte layout of a cloud-optimised GeoTIFF: its directories, then its chunks, coarsest level first.

GDAL cannot accept chunks that are already compressed, so this module arranges them as its COG driver does.
All the tags that describe the raster still come from GDAL, through a one-cell template file.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from PIL.TiffTags import ASCII, DOUBLE, LONG, LONG8, SHORT, TAGS

TAG_NUMBERS = {name: number for number, name in TAGS.items() if isinstance(number, int)}
OFFSETS, BYTE_COUNTS = TAG_NUMBERS["TileOffsets"], TAG_NUMBERS["TileByteCounts"]
NODATA = TAG_NUMBERS["GDAL_NODATA"]
TYPE_BYTES = {ASCII: 1, SHORT: 2, LONG: 4, DOUBLE: 8, LONG8: 8}
MAX_CLASSIC_TIFF_BYTES = 1 << 32  # A larger file must be a BigTIFF.
# A chunk is preceded by its length, and followed by a copy of as many of its last bytes.
CHUNK_LEADER = struct.Struct("<I")
# GDAL reads this to detect a cloud-optimised file. The final space leaves room to change NO to YES.
_STRUCTURAL_METADATA = (
    b"LAYOUT=IFDS_BEFORE_DATA\nBLOCK_ORDER=ROW_MAJOR\nBLOCK_LEADER=SIZE_AS_UINT4\n"
    b"BLOCK_TRAILER=LAST_4_BYTES_REPEATED\nKNOWN_INCOMPATIBLE_EDITION=NO\n "
)
PREAMBLE = b"GDAL_STRUCTURAL_METADATA_SIZE=%06d bytes\n%s" % (len(_STRUCTURAL_METADATA), _STRUCTURAL_METADATA)

Tags = dict[int, tuple[int, bytes]]  # The type and encoded value of each tag, by tag number.


class CogLevel(NamedTuple):
    """One resolution level: its (rows, columns), and the sizes of its chunks."""

    shape: tuple[int, int]
    chunk_sizes: np.ndarray  # The bytes in each framed chunk, in row-major order, or 0 for an omitted chunk.


def add_chunk_framing(chunk: bytes) -> bytes:
    """Return the compressed `chunk` with the leader and trailer that GDAL's COG layout requires."""
    return b"".join([CHUNK_LEADER.pack(len(chunk)), chunk, chunk[-CHUNK_LEADER.size :]])


def parse_tags(template: bytes) -> Tags:
    """Return the tags of `template`, a classic little-endian TIFF. Raise struct.error if it is truncated."""
    (directory_offset,) = struct.unpack_from("<I", template, 4)
    tags = {}
    for entry in range(
        directory_offset + 2,
        directory_offset + 2 + 12 * struct.unpack_from("<H", template, directory_offset)[0],
        12,
    ):
        tag, tag_type, count, offset = struct.unpack_from("<HHII", template, entry)
        size = count * TYPE_BYTES[tag_type]
        tags[tag] = tag_type, struct.unpack_from(f"{size}s", template, offset if size > 4 else entry + 8)[0]
    return tags


def build_header(tags: Tags, levels: Sequence[CogLevel]) -> bytes:
    """Return the bytes before the first chunk of a file with `tags` and `levels`, full resolution first."""
    data_size = sum(int(level.chunk_sizes.sum()) for level in levels)
    is_bigtiff = len(_encode_header(tags, levels, 0, is_bigtiff=False)) + data_size >= MAX_CLASSIC_TIFF_BYTES
    return _encode_header(
        tags, levels, len(_encode_header(tags, levels, 0, is_bigtiff=is_bigtiff)), is_bigtiff=is_bigtiff
    )


def _encode_header(tags: Tags, levels: Sequence[CogLevel], start: int, *, is_bigtiff: bool) -> bytes:
    """Return the header for chunks that begin at byte `start`. Its length does not depend on `start`."""
    overview_tags = {
        tag: value for tag, value in tags.items() if tag <= TAG_NUMBERS["SampleFormat"] or tag == NODATA
    }
    directories: list[Tags] = []
    for index, ((rows, columns), sizes) in reversed(list(enumerate(levels))):
        offsets = np.where(sizes, start + np.cumsum(sizes) - sizes + CHUNK_LEADER.size, 0)
        level_tags = {
            TAG_NUMBERS["ImageWidth"]: _encode_integers(columns),
            TAG_NUMBERS["ImageLength"]: _encode_integers(rows),
            OFFSETS: _encode_integers(offsets, is_bigtiff=is_bigtiff),
        }
        level_tags[BYTE_COUNTS] = _encode_integers(np.where(sizes, sizes - 2 * CHUNK_LEADER.size, 0))
        directories.insert(
            0,
            (overview_tags | {TAG_NUMBERS["NewSubfileType"]: _encode_integers(1)} if index else tags)
            | level_tags,
        )
        start += int(sizes.sum())
    return _encode_directories(directories, is_bigtiff=is_bigtiff)


def _encode_directories(directories: list[Tags], *, is_bigtiff: bool) -> bytes:
    """Return the signature, the `directories`, and their out-of-line values, with the chunk index last."""
    signature, count_format, pointer_format = (
        (b"II+\0\x08\0\0\0", "Q", "Q") if is_bigtiff else (b"II*\0", "H", "I")
    )
    pointer_size, preamble = struct.calcsize(pointer_format), _pad_to_even(PREAMBLE)
    formats = [
        f"<{count_format}{f'HH{pointer_format}{pointer_size}s' * len(tags)}{pointer_format}"
        for tags in directories
    ]
    *starts, end = accumulate(
        map(struct.calcsize, formats), initial=len(signature) + pointer_size + len(preamble)
    )
    fields, long_values = {}, bytearray()
    entries = [(index, tag) for index, tags in enumerate(directories) for tag in tags]
    for index, tag in sorted(entries, key=lambda entry: entry[1] in (OFFSETS, BYTE_COUNTS)):
        tag_type, value = directories[index][tag]
        field = (
            value if len(value) <= pointer_size else struct.pack(f"<{pointer_format}", end + len(long_values))
        )
        fields[index, tag] = tag, tag_type, len(value) // TYPE_BYTES[tag_type], field
        long_values += _pad_to_even(value) if len(value) > pointer_size else b""
    tables = (
        struct.pack(
            struct_format,
            len(tags),
            *(item for tag in sorted(tags) for item in fields[index, tag]),
            next_offset,
        )
        for index, (struct_format, tags, next_offset) in enumerate(
            zip(formats, directories, [*starts[1:], 0], strict=True)
        )
    )
    return b"".join([signature, struct.pack(f"<{pointer_format}", starts[0]), preamble, *tables, long_values])


def _encode_integers(values: int | np.ndarray, *, is_bigtiff: bool = False) -> tuple[int, bytes]:
    return LONG8 if is_bigtiff else LONG, np.asarray(values).astype("<u8" if is_bigtiff else "<u4").tobytes()


def _pad_to_even(data: bytes) -> bytes:
    """Pad `data` to an even length, because each item in a TIFF header starts at an even offset."""
    return data + b"\0" * (len(data) % 2)
