"""The integer IDs under which flight lines and tracks are stored, and the lines that they stand for.

A line's own number is its ID. Any other name is hashed. In a table of tracks without IDs, each row gets its
position in the inputs, and a track is a range of those. Every ID is exact in a float64.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from pipeline.formats.source import Batch
from pipeline.ingest.line_offsets import LINE_PARAMETERS
from pipeline.spatial.columns import XY
from pipeline.store.points import find_runs, pack_line_ids

# Numbers lie below the ID of points without a line. Hashes follow it, and then positions.
NO_LINE = 1 << 51


class LineNotes(NamedTuple):
    """What one chunk adds to its points' IDs. Each field is JSON-compatible."""

    names: list[tuple[int, str]]  # Each hashed name, after its ID.
    track_starts: list[int]  # The ID of the first row of each track that starts inside a batch.
    batch_ends: list[Any]  # The (x, y, ID) of each batch's first three and last three rows.


class LineEncoder(NamedTuple):
    """The source of the line IDs of the chunk at `chunk_index` among all inputs."""

    chunk_index: int
    has_track_order: bool

    def encode_batch(
        self, batch: Batch, points: np.ndarray, is_usable: np.ndarray, notes: LineNotes
    ) -> np.ndarray:
        """Return the IDs (n,) for `batch`, and extend the chunk's `notes`.

        `points` (n, 3) are its converted points, of which `is_usable` masks the valid ones.
        """
        if batch.line_ids is not None:
            is_encoded = batch.line_ids.dtype == np.uint16
            return batch.line_ids if is_encoded else _encode_names(batch.line_ids, notes)
        if not (self.has_track_order and is_usable.any()):
            return np.full(len(points), NO_LINE, np.uint64)
        last_id = (
            notes.batch_ends[-1][1][-1][-1] if notes.batch_ends else 2 * NO_LINE + (self.chunk_index << 32)
        )
        ids: np.ndarray = int(last_id) + np.cumsum(is_usable)
        rows = np.column_stack([points[:, XY], ids]).compress(is_usable, axis=0)
        notes.track_starts.extend(_find_track_starts(rows))
        notes.batch_ends.append((rows[:3].tolist(), rows[-3:].tolist()))
        return ids.astype(np.uint64)


def _encode_names(names: np.ndarray, notes: LineNotes) -> np.ndarray:
    """Return the IDs of `names` (n,), numbers or strings, and add those that are hashed to `notes`."""
    values, lengths = find_runs(names)
    values, indices = np.unique(values, return_inverse=True)
    ids = []
    for name in (str(value).removesuffix(".0") for value in values.tolist()):
        if name in ("", "nan"):
            ids.append(NO_LINE)
        elif name.isdecimal() and len(name) < len(str(NO_LINE)):
            ids.append(int(name))
        else:
            ids.append(NO_LINE + 1 + xxh3_64_intdigest(name.encode()) % (NO_LINE - 1))
            notes.names.append((ids[-1], name))
    return pack_line_ids(np.array(ids))[indices].repeat(lengths)


def _find_track_starts(rows: np.ndarray) -> list[int]:
    """Return the IDs of the consecutive `rows` of (x, y, ID) that follow a jump, but for the outer ones."""
    steps = np.hypot(*np.diff(rows[:, XY], axis=0).T)
    adjacent = np.maximum(steps[:-2], steps[2:])
    is_jump = (steps[1:-1] > LINE_PARAMETERS.min_jump_ratio * adjacent) & (adjacent > 0)
    return [int(line_id) for line_id in rows[2:-1, -1][is_jump]]


class LineCatalog(NamedTuple):
    """The hashed `names` by ID, and the first and last ID of each of the `tracks`, of shape (n, 2)."""

    names: dict[int, str]
    tracks: np.ndarray

    @classmethod
    def from_notes(cls, notes_by_source: Sequence[Sequence[LineNotes]]) -> LineCatalog:
        """Combine the notes of each source's chunks, in order. The tracks do not depend on the chunks."""
        tracks: list[tuple[int, int]] = []
        for chunks in notes_by_source:
            starts, tail = {start for notes in chunks for start in notes.track_starts}, list[Any]()
            for first_rows, last_rows in (ends for notes in chunks for ends in notes.batch_ends):
                starts.update(
                    _find_track_starts(np.array(tail + first_rows)) if tail else [first_rows[0][-1]]
                )
                tail = (tail + last_rows)[-3:]
            if tail:
                edges = np.array([*sorted(starts), tail[-1][-1] + 1], np.int64)
                tracks += zip(edges[:-1], edges[1:] - 1, strict=True)
        names = dict(pair for chunks in notes_by_source for notes in chunks for pair in notes.names)
        return cls(names, np.array(tracks, np.uint64).reshape(-1, 2))
