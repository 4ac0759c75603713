"""Tables of numbers, each a Zarr array of one uncompressed chunk, with a checksum for each block of rows.

Such a chunk is the rows end to end, so any of them can be read straight from it. The Zarr library reads
whole chunks, copies them twice, and takes milliseconds for each call.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_digest

from pipeline.paths.locations import Location
from pipeline.store.files import Files
from pipeline.store.resident import get_resident_arrays

CHUNK, METADATA = "c.0.0", "zarr.json"
# Rows are read and checked in whole blocks. A block of points is 24 kB, which takes about as long to hash as
# a call takes to make. It is part of the format.
BLOCK_ROWS = 1024
DIGEST_BYTES = xxh3_64().digest_size


class _Header(NamedTuple):
    rows: int
    columns: int
    dtype: str
    checksums: bytes  # of each block in turn. Arrays of format 1 have none.


def write_array(files: Files, name: str, values: np.ndarray) -> None:
    """Write and sync the non-empty 2-D `values` as the array `name`, in float64 unless they are unsigned."""
    dtype = values.dtype.newbyteorder("<") if values.dtype.kind == "u" else "<f8"
    values = np.ascontiguousarray(values, dtype)
    header = _Header(len(values), values.shape[1], values.dtype.name, _compute_checksums(values))
    files.write_directory(name, {CHUNK: values.data, METADATA: json.dumps(_build_metadata(header)).encode()})


def read_array(files: Files, name: str) -> np.ndarray:
    """Return the whole array `name`. Raise DamagedStoreError if a checksum is wrong."""
    if (resident := get_resident_arrays(files.root).get(name)) is not None:
        return resident
    header = _read_header(files, name)
    return _read_spans(files, name, header, [(0, -(-header.rows // BLOCK_ROWS))])


def read_blocks(files: Files, name: str, spans: Sequence[Sequence[int]]) -> np.ndarray:
    """Return the rows in `spans`, ascending (start, stop) block indices, of the immutable array `name`."""
    if (resident := get_resident_arrays(files.root).get(name)) is not None:
        return np.concatenate([resident[first * BLOCK_ROWS : stop * BLOCK_ROWS] for first, stop in spans])
    return _read_spans(files, name, _read_cached_header(files.root, name), spans)


def read_rows(files: Files, name: str, spans: Sequence[tuple[int, int]], out: np.ndarray) -> None:
    """Fill `out` with the (start, stop) `spans` of rows of the array `name`, without verifying checksums."""
    if (resident := get_resident_arrays(files.root).get(name)) is not None:
        np.concatenate([resident[start:stop] for start, stop in spans], out=out)
    else:
        files.read_rows(f"{name}/{CHUNK}", spans, out)


def read_layout(files: Files, name: str) -> tuple[int, np.dtype]:
    """Return the column count and the data type of the immutable array `name`."""
    if (resident := get_resident_arrays(files.root).get(name)) is not None:
        return resident.shape[1], resident.dtype
    header = _read_cached_header(files.root, name)
    return header.columns, np.dtype(header.dtype).newbyteorder("<")


def has_array(files: Files, name: str) -> bool:
    """Return whether `files` has the array `name`."""
    return get_resident_arrays(files.root).get(name) is not None or files.exists(f"{name}/{METADATA}")


def write_resident_arrays(files: Files) -> None:
    """Write the arrays that `files` holds in memory, and hold no more."""
    resident = get_resident_arrays(files.root)
    resident.max_bytes = 0
    for name, values in resident.pop_directory("").items():
        write_array(files, name, values)


def has_checksums(files: Files, name: str) -> bool:
    """Return whether the array `name` has checksums. Those of format 1 have none."""
    return bool(_read_header(files, name).checksums)


def _read_spans(files: Files, name: str, header: _Header, spans: Sequence[Sequence[int]]) -> np.ndarray:
    rows = [(first * BLOCK_ROWS, min(stop * BLOCK_ROWS, header.rows)) for first, stop in spans]
    shape = sum(stop - start for start, stop in rows), header.columns
    values = np.empty(shape, np.dtype(header.dtype).newbyteorder("<"))
    files.read_rows(f"{name}/{CHUNK}", rows, values)
    expected = b"".join(header.checksums[first * DIGEST_BYTES : stop * DIGEST_BYTES] for first, stop in spans)
    if header.checksums and _compute_checksums(values) != expected:
        raise files.make_damage_error(f"{name}/{CHUNK} does not match the checksums in {name}/{METADATA}")
    return values


def _compute_checksums(values: np.ndarray) -> bytes:
    data, size = values.data.cast("B"), BLOCK_ROWS * values[0].nbytes
    return b"".join([xxh3_64_digest(data[start : start + size]) for start in range(0, len(data), size)])


def _build_metadata(header: _Header) -> dict[str, object]:
    shape = [header.rows, header.columns]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": header.dtype,
        "fill_value": "NaN" if np.dtype(header.dtype).kind == "f" else 0,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        **({"attributes": {"xxh3_64": header.checksums.hex()}} if header.checksums else {}),
    }


def _read_header(files: Files, name: str) -> _Header:
    """Parse the metadata of `name`. It needs no checksum, as it must equal what its header would write."""
    text = files.read_text(f"{name}/{METADATA}")
    try:
        metadata = json.loads(text)
        checksums = bytes.fromhex(metadata.get("attributes", {}).get("xxh3_64", ""))
        header = _Header(metadata["shape"][0], metadata["shape"][1], metadata["data_type"], checksums)
        if _build_metadata(header) == metadata:
            return header
    except ValueError, LookupError, TypeError, AttributeError:
        pass
    raise files.make_damage_error(f"{name}/{METADATA} is unreadable")


@lru_cache(maxsize=1024)
def _read_cached_header(root: Location, name: str) -> _Header:
    return _read_header(Files(root), name)
