"""The chunks of a LAZ file, each of which is compressed independently."""

import marshal
import subprocess
import sys
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple

import laspy
import lazrs

from pipeline.formats import laz_decoder
from terrafit_support.resources import count_cores

# Only x, y, z, returns, class, flags and the point source ID are decompressed.
DECOMPRESSED_FIELDS = (
    laspy.DecompressionSelection.base().decompress_z().decompress_classification().decompress_flags()
).decompress_point_source_id()
# The start of the LASzip record for compressor type 1, which writes all points as one stream.
POINTWISE_COMPRESSOR = b"\x01\x00"
# Each running task has a decoder, so this bounds their threads. A file of a few tasks still uses many cores.
MAX_DECODER_THREADS = 4


class LazChunk(NamedTuple):
    """An entry of the chunk table. `offset` and `size` are in bytes."""

    offset: int
    point_count: int
    size: int


def get_codec(header: laspy.LasHeader) -> bytes:
    """Return the data of the LASzip record in `header`, which describes the compression."""
    return bytes(header.vlrs[header.vlrs.index("LasZipVlr")].record_data)


def has_chunk_table(header: laspy.LasHeader) -> bool:
    """Return whether the points of `header` are compressed in chunks, which allows seeking."""
    return header.are_points_compressed and not get_codec(header).startswith(POINTWISE_COMPRESSOR)


def read_chunk_table(file: IO[bytes], header: laspy.LasHeader) -> list[LazChunk]:
    """Return the chunks of `file`, or none if it has no chunk table or `header` implies fewer chunks.

    Raise ValueError if `header` declares more points than the chunks can contain.
    """
    if not has_chunk_table(header):
        return []
    codec = lazrs.LazVlr(get_codec(header))
    file.seek(header.offset_to_point_data)
    table, start = lazrs.read_chunk_table(file, codec), file.tell()
    offsets = accumulate((size for _, size in table), initial=start)
    chunks = [LazChunk(offset, *entry) for offset, entry in zip(offsets, table, strict=False)]
    if codec.uses_variable_size_chunks():
        return chunks
    # A table of fixed-size chunks has no point counts.
    chunk_size, count = codec.chunk_size(), header.point_count
    if count > (capacity := len(chunks) * chunk_size):
        raise ValueError(f"its header declares {count:,} points, and its chunks hold at most {capacity:,}")
    if count <= capacity - chunk_size:
        return []
    return [
        chunk._replace(point_count=min(chunk_size, count - chunk_size * index))
        for index, chunk in enumerate(chunks)
    ]


def start_decoder(
    compressed: bytes, codec: bytes, chunks: Sequence[LazChunk], output: IO[bytes] | int, thread_count: int
) -> subprocess.Popen[bytes]:
    """Start a process that writes the records of `chunks` to `output`, a file or `subprocess.PIPE`.

    `compressed` has the concatenated bytes of the chunks, and `codec` is the result of `get_codec`.
    """
    table = [(chunk.point_count, chunk.size) for chunk in chunks]
    if len(compressed) < sum(chunk.size for chunk in chunks):
        raise ValueError("it ends before its last chunk")
    request = (
        codec,
        table,
        [field.name for field in DECOMPRESSED_FIELDS],
        min(thread_count, MAX_DECODER_THREADS),
    )
    decoder = subprocess.Popen(
        [sys.executable, "-I", "-S", laz_decoder.__file__, Path(lazrs.__file__).parents[1]],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.PIPE,
        process_group=0,  # Ctrl-C stops the job, which then stops this process.
    )
    assert decoder.stdin
    with decoder.stdin:
        marshal.dump(request, decoder.stdin)
        decoder.stdin.write(compressed)
    return decoder


def decompress_chunks(compressed: bytes, codec: bytes, chunks: Sequence[LazChunk], records: Any) -> None:
    """Fill the byte array `records` on several cores. The other arguments are as for `start_decoder`.

    Raise ValueError if a chunk is invalid.
    """
    if not chunks:
        return
    if lazrs.LazVlr(codec).item_size() * sum(chunk.point_count for chunk in chunks) != len(records):
        raise ValueError("its LASzip record and its header give different point sizes")
    decoder: Any = start_decoder(compressed, codec, chunks, subprocess.PIPE, count_cores())
    with decoder:
        if decoder.stdout.readinto(records) == len(records):
            return
        if error_lines := decoder.stderr.read().decode(errors="replace").splitlines():
            raise ValueError(error_lines[-1])
    raise ChildProcessError(f"The LAZ decoder ended with status {decoder.returncode}.")
