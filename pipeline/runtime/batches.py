"""Partitioning of rows among tasks."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

MAX_POINTS_IN_MEMORY = 2_000_000  # A task processes up to this many at a time, which takes at most 400 MB.


def split_rows(row_count: int, max_rows: int) -> list[tuple[int, int]]:
    """Split `row_count` rows evenly into (start, stop) spans of at most `max_rows` rows."""
    span_count = -(-row_count // max_rows)
    return [
        (row_count * index // span_count, row_count * (index + 1) // span_count)
        for index in range(span_count)
    ]


def group_by_size(sizes: Sequence[int], target_rows: int) -> list[range]:
    """Group consecutive parts with row counts `sizes` into index ranges of about `target_rows` rows."""
    starts = np.unique((np.cumsum(sizes) - sizes) // target_rows, return_index=True)[1].tolist()
    return [range(start, stop) for start, stop in pairwise([*starts, len(sizes)])]
