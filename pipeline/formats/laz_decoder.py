"""The script that decompresses LAZ chunks from standard input to standard output.

It runs in a child process, since lazrs holds the GIL and would stall every other task. It imports only lazrs,
from the directory in its first argument, so that it starts quickly.
"""

import marshal
import os
import sys


def write_decompressed_chunks() -> None:
    """Serve the request of `start_decoder` in `laz_chunks.py`. An error ends the process."""
    import lazrs

    codec, table, field_names, thread_count = marshal.load(sys.stdin.buffer)
    compressed, os.environ["RAYON_NUM_THREADS"] = sys.stdin.buffer.read(), str(thread_count)
    fields = lazrs.DecompressionSelection(
        sum(getattr(lazrs, f"SELECTIVE_DECOMPRESS_{name}") for name in field_names)
    )
    groups = [table[first : first + thread_count] for first in range(0, len(table), thread_count)]
    record_size, start = lazrs.LazVlr(codec).item_size(), 0
    buffer = memoryview(bytearray(record_size * max(sum(count for count, _ in group) for group in groups)))
    for group in groups:
        point_count, size = map(sum, zip(*group, strict=True))
        records = buffer[: point_count * record_size]
        lazrs.decompress_points_with_chunk_table(
            compressed[start : start + size], codec, records, group, fields
        )
        sys.stdout.buffer.write(records)
        start += size


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    write_decompressed_chunks()
