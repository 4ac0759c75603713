"""Decompression of the start of a command's first LAZ file, on the cores that are idle during imports.

It is only an optimization: the reader decompresses whatever is not ready, and reports any error in the file.
"""

import atexit
import threading
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from pathlib import Path
lazy import tempfile

lazy import laspy

lazy from pipeline.formats.laz_chunks import LazChunk, get_codec, read_chunk_table, start_decoder
lazy from terrafit_support.resources import count_cores

MAX_PREFETCH_BYTES = 100 << 20  # Slightly more than one core decompresses during the imports.


class _Prefetcher:
    """A decoder that writes the records of the first chunks of `path` to a temporary file."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        with path.open("rb") as file:
            header, position = laspy.LasHeader.read_from(file), 0
            # The start and the size in the temporary file of each chunk's records.
            self._spans: dict[LazChunk, tuple[int, int]] = {}
            for chunk in read_chunk_table(file, header):
                if position + (size := chunk.point_count * header.point_format.size) > MAX_PREFETCH_BYTES:
                    break
                self._spans[chunk], position = (position, size), position + size
            chunks = list(self._spans)
            file.seek(chunks[0].offset)
            compressed = file.read(sum(chunk.size for chunk in chunks))
        self._records = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the command)
        self._decoder = start_decoder(
            compressed, get_codec(header), chunks, self._records, max(count_cores() - 1, 1)
        )
        atexit.register(self._decoder.kill)

    def copy_records(self, chunk: LazChunk, out: memoryview) -> int:
        """Stop the decoder, copy the records of `chunk` to the start of `out`, and return their size.

        Return 0 if they are not ready.
        """
        with self._lock:
            self._decoder.kill()
            self._decoder.wait()
            start, size = self._spans.get(chunk, (0, 0))
            self._records.seek(start)
            return size if self._records.readinto(out[:size]) == size else 0


_prefetchers: list[_Prefetcher] = []


def start_prefetch(inputs: Sequence[str]) -> None:
    """Start to decompress the first of `inputs` that is a LAZ file, or a directory that contains one."""
    # The reader repeats any warning of laspy's.
    with suppress(Exception), redirect_stderr(None):
        paths = (min(path.glob("*.laz"), default=path) for path in map(Path, inputs))
        if path := next((path for path in paths if path.suffix.lower() == ".laz" and path.is_file()), None):
            _prefetchers.append(_Prefetcher(path.resolve()))


def copy_prefetched(path: object, chunks: Sequence[LazChunk], records: memoryview) -> tuple[int, int]:
    """Stop prefetching `path`, and copy the records of the first `chunks` that are ready to `records`.

    Return the number of those chunks, and their size in bytes.
    """
    count = position = 0
    for prefetcher in _prefetchers:
        while (
            prefetcher.path == path
            and count < len(chunks)
            and (size := prefetcher.copy_records(chunks[count], records[position:]))
        ):
            count, position = count + 1, position + size
    return count, position
