"""Spatial sorting of points into buckets.

A bucket is a run of sorted points that share a square cell. A table of buckets has one row of (west, south,
east, north, stop) for each: its points' exact extent, and the index after its last point.
"""

import math

import numpy as np

from pipeline.spatial.boxes import UNBOUNDED_BOX, Box, compute_extent
from pipeline.spatial.cell_counts import COUNT
from pipeline.spatial.columns import X, Y
from terrafit_support.jit import exact_kernel

WEST, SOUTH, EAST, NORTH, STOP = range(5)  # The columns of a bucket table.

# These sizes are heuristics. Smaller buckets let a reader skip more points, but lengthen the table.
TARGET_BUCKET_POINTS = 256  # the mean number of points in a bucket that a sort aims for
MAX_BUCKET_POINTS = 16_384  # a bucket with more is divided again
MAX_BITS = 6  # one pass makes at most 2^6 buckets along each axis; keys have 16 bits, so 8 is the limit


def sort_into_buckets(points: np.ndarray, ids: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return `points` in Z order over square buckets, and the table of those buckets.

    A bucket's side is a power of two, and its corner a multiple of that, so the buckets of separate calls
    align. Buckets with over MAX_BUCKET_POINTS are subdivided. Any `ids` (n,) are reordered in place.
    """
    extent = Box.from_points(points).longer_side
    bits = min(MAX_BITS, max(2, math.ceil(math.log(len(points) / TARGET_BUCKET_POINTS, 4))))
    side = 2.0 ** math.ceil(math.log2(max(extent, 1e-30) / (2**bits - 1)))
    ordered, keys = np.empty_like(points), np.empty(len(points), np.uint16)
    ids = np.empty(0, np.uint16) if ids is None else ids
    table = _sort_z_order(points, side, bits, keys, ordered, ids)
    starts = get_bucket_starts(table)
    is_oversized = (table[:, STOP] - starts > MAX_BUCKET_POINTS) & (table[:, 2:4] - table[:, :2] > 1e-9).any(
        axis=1
    )
    # Go backwards, so that inserting rows does not move those that are still to be divided.
    for row in np.flatnonzero(is_oversized)[::-1] if len(table) > 1 else ():
        bucket = slice(starts[row], int(table[row, STOP]))
        ordered[bucket], finer = sort_into_buckets(ordered[bucket], ids[bucket])
        finer[:, STOP] += bucket.start
        table = np.concatenate([table[:row], finer, table[row + 1 :]])
    return ordered, table


def get_bucket_edges(table: np.ndarray) -> np.ndarray:
    """Return the start index of each bucket in `table`, followed by the last one's stop index."""
    return np.append(0, table[:, STOP]).astype(np.int64)


def get_bucket_starts(table: np.ndarray) -> np.ndarray:
    """Return the start index of each bucket in `table`."""
    return get_bucket_edges(table)[:-1]


@exact_kernel
def find_block_spans(table: np.ndarray, bucket_mask: np.ndarray, block_rows: int) -> np.ndarray:
    """Return the (start, stop), with shape (k, 2), of each run of blocks that contain selected rows.

    A block has `block_rows` rows, and `bucket_mask` selects the buckets of `table`.
    """
    spans, count = np.empty((len(table), 2), np.int64), 0
    for bucket in range(len(table)):
        if bucket_mask[bucket]:
            start = int(table[bucket - 1, STOP]) // block_rows if bucket else 0
            if not count or start > spans[count - 1, 1]:
                spans[count, 0] = start
                count += 1
            spans[count - 1, 1] = (int(table[bucket, STOP]) - 1) // block_rows + 1
    return spans[:count]


def partition_plane(sample: np.ndarray, max_points: float, box: Box = UNBOUNDED_BOX) -> list[Box]:
    """Divide `box` into boxes of about `max_points` points or fewer.

    `sample` has rows of (x, y, number of points that the row represents). Each cut leaves 30% to 70% of the
    sample on either side, and falls on a multiple of a large power of two, so that it runs between buckets.
    """
    if sample[:, COUNT].sum() <= max_points or (extent := Box.from_points(sample)).longer_side == 0:
        return [box]
    axis = int(extent.north - extent.south > extent.east - extent.west)
    coordinates, ranks = sample[:, axis], [round(fraction * (len(sample) - 1)) for fraction in (0.3, 0.7)]
    low, high = np.partition(coordinates, ranks)[ranks].tolist()
    cut = _find_aligned_cut(low, high) if low < high else _find_aligned_cut(extent[axis], extent[axis + 2])
    (west, south, east, north), is_below = box, coordinates < cut
    first = Box(west, south, east, cut) if axis else Box(west, south, cut, north)
    second = Box(west, cut, east, north) if axis else Box(cut, south, east, north)
    return partition_plane(sample.compress(is_below, 0), max_points, first) + partition_plane(
        sample.compress(~is_below, 0), max_points, second
    )


def _find_aligned_cut(low: float, high: float) -> float:
    """Return the multiple of the largest power of two in (low, high]."""
    step = 2.0 ** math.ceil(math.log2(max(abs(low), abs(high))))
    while (cut := math.floor(high / step) * step) <= low:
        step /= 2
    return cut


@exact_kernel
def _sort_z_order(
    points: np.ndarray, side: float, bits: int, keys: np.ndarray, out: np.ndarray, ids: np.ndarray
) -> np.ndarray:
    """Counting-sort the points into `out` by Z-order key, and return the table.

    `keys` is scratch space. `ids` are reordered in place, unless they are empty.
    """
    input_ids = ids.copy()
    spread = np.zeros(1 << bits, np.uint16)
    for index in range(1 << bits):
        for bit in range(bits):
            spread[index] |= (index >> bit & 1) << 2 * bit
    counts, inverse_side, mask = np.zeros(1 << 2 * bits, np.int64), 1 / side, (1 << bits) - 1
    for p in range(len(points)):
        column, row = (
            np.int64(np.floor(points[p, X] * inverse_side)),
            np.int64(np.floor(points[p, Y] * inverse_side)),
        )
        keys[p] = spread[column & mask] | spread[row & mask] << 1
        counts[keys[p]] += 1
    cursor, stop = np.empty_like(counts), 0
    for key in range(len(counts)):
        cursor[key], stop = stop, stop + counts[key]
    for p in range(len(points)):
        target = np.uint64(cursor[keys[p]])
        cursor[keys[p]] += 1
        for axis in range(points.shape[1]):
            out[target, axis] = points[p, axis]
        if len(ids):
            ids[target] = input_ids[p]
    table, bucket_count = np.empty((len(counts), 5)), 0
    for key in range(len(counts)):
        if counts[key]:
            row = table[bucket_count]
            row[0], row[1], row[2], row[3] = compute_extent(out[cursor[key] - counts[key] : cursor[key]])
            row[STOP] = cursor[key]
            bucket_count += 1
    return table[:bucket_count]
