"""Sets of points in spatial order: parts that divide the plane, each with a table of its buckets."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from pipeline.spatial.boxes import Box
from pipeline.spatial.buckets import STOP, find_block_spans, get_bucket_edges, sort_into_buckets
from pipeline.spatial.columns import Z
from pipeline.store.arrays import BLOCK_ROWS, read_array, read_blocks, write_array
from pipeline.store.files import Files
from pipeline.store.history import read_checked_json, write_checked_json
from pipeline.store.survey import Line, Survey

# Blocks that are read at a time: 131,072 points, which stay in the processor's cache.
BATCH_BLOCKS = 128
# Parts of up to this many points are cached, since a stream of small updates reads the same ones repeatedly.
# This heuristic keeps the cache under 150 MB.
MAX_CACHED_PART_POINTS = 2048

SAMPLE_SIZE = 512  # points in a survey's sample, which is part of the format
CLASS, RETURN_NUMBER, NUMBER_OF_RETURNS, WITHHELD = range(4)  # the columns of a part's `returns`

# Given rows of (west, south, east, north), returns a mask of those that may contain points of interest.
type BoxFilter = Callable[[np.ndarray], np.ndarray]
type Attributes = dict[str, np.ndarray]  # Arrays of shape (n, k) with a row for each point, by name.


def pack_tags(classes: np.ndarray, returns: np.ndarray | None, withheld: np.ndarray | None) -> np.ndarray:
    """Pack `classes` (n,), `returns` (n, 2) and `withheld` (n,) into one integer tag for each point."""
    table = np.zeros((len(classes), 4), np.uint8)
    table[:, CLASS], table[:, WITHHELD] = classes, 0 if withheld is None else withheld
    table[:, RETURN_NUMBER : NUMBER_OF_RETURNS + 1] = 0 if returns is None else returns
    return table.view("<u4")[:, 0]


def add_labels(tags: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `tags` with `labels`, the classes that terrafit assigned, beside the supplied classes."""
    combined: np.ndarray = tags + labels * 2.0**32
    return combined


def unpack_tags(tags: np.ndarray) -> Attributes:
    """Return the `returns` (n, 4) and `labels` (n, 1) in `tags`. Labels are omitted if all are 0."""
    integers = tags.astype(np.int64)
    returns, labels = integers.astype("<u4").view(np.uint8).reshape(-1, 4), (integers >> 32).astype(np.uint8)
    return {"returns": returns} | ({"labels": labels[:, None]} if labels.any() else {})


def pack_line_ids(ids: np.ndarray) -> np.ndarray:
    """Return the non-negative integers `ids` (n,) as uint16 if they fit, and otherwise as uint64."""
    return ids.astype(np.uint16 if ids.max(initial=0) <= np.iinfo(np.uint16).max else np.uint64)


def find_runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the length of each run of equal `values` (n,)."""
    edges = np.concatenate([[0], (values[1:] != values[:-1]).nonzero()[0] + 1, [len(values)]])[
        : len(values) + 1
    ]
    return values[edges[:-1]], edges[1:] - edges[:-1]


@dataclass(frozen=True)
class LineTable:
    """A survey's lines, in order of their `ids`. They are numbered from 1, and 0 stands for no line."""

    lines: Sequence[Line]

    @classmethod
    def merge(cls, lines: Sequence[Line]) -> LineTable:
        """Return a table of `lines`, in which those that differ only in their point counts are combined."""
        counts: Counter[Line] = Counter()
        for line in lines:
            counts[line.replace(points=0)] += line.points
        return cls([line.replace(points=counts[line]) for line in sorted(counts, key=lambda line: line.ids)])

    def write(self, files: Files, directory: str) -> None:
        """Store the table in the survey's `directory`."""
        write_checked_json(files, f"{directory}/lines.json", [line.model_dump() for line in self.lines])

    def find_numbers(self, ids: np.ndarray) -> np.ndarray:
        """Return the line number for each of `ids` (n,), values of the attribute `line`."""
        first_ids, last_ids = self._ranges
        numbers = first_ids[1:].searchsorted(ids, "right")
        return np.where(ids <= last_ids[numbers], numbers, 0)

    @cached_property
    def corrections(self) -> np.ndarray:
        """What is added to z, by line number."""
        return np.array([0.0, *(line.correction for line in self.lines)])

    @cached_property
    def _ranges(self) -> np.ndarray:
        return np.array([(0, 0), *(line.ids for line in self.lines)], np.uint64).T.copy()


@lru_cache(maxsize=256)
def read_line_table(root: Path, directory: str) -> LineTable:
    """Return the lines of the survey in `directory` of the store at `root`."""
    return LineTable([Line(**row) for row in read_checked_json(Files(root), f"{directory}/lines.json")])


@dataclass(frozen=True)
class Part:
    """The stored points of one box of a point set, sorted into buckets."""

    files: Files
    name: str
    is_adjusted: bool = field(default=False, kw_only=True)  # Whether reading removes the lines' offsets.

    def write(
        self, rows: np.ndarray, split_rows: Callable[[np.ndarray], tuple[np.ndarray, Attributes]]
    ) -> np.ndarray:
        """Sort and store `rows`, and return the stored points.

        `split_rows` divides the sorted rows into points and attributes.
        """
        ordered, buckets = sort_into_buckets(rows)
        points, attributes = split_rows(ordered)
        draft = self.files.get_draft_path(self.name)
        for name, values in (attributes | {"points": points, "buckets": buckets}).items():
            write_array(self.files, f"{draft}/{name}", values)
        self.files.publish(draft, self.name)
        return points

    @property
    def is_written(self) -> bool:
        """Whether the part is completely stored."""
        return self.files.exists(f"{self.name}/buckets/zarr.json")

    @property
    def buckets(self) -> np.ndarray:
        """The table of buckets, with rows of (west, south, east, north, stop)."""
        return _read_cached_table(self.files.root, f"{self.name}/buckets")

    def read(self, box: Box, bucket_filter: BoxFilter | None = None) -> Iterator[np.ndarray]:
        """Yield the points in `box`, in batches. Buckets that `bucket_filter` rejects may be skipped."""
        if (buckets := self.buckets)[-1, STOP] <= MAX_CACHED_PART_POINTS:
            if len(
                rows := box.select(
                    _read_cached_points(self.files.root, self.name, is_adjusted=self.is_adjusted)
                )
            ):
                yield rows
            return
        bucket_mask = box.intersects(buckets)
        if bucket_filter:
            bucket_mask[bucket_mask] = bucket_filter(buckets[bucket_mask, :STOP])
        for spans in _split_batches(find_block_spans(buckets, bucket_mask, BLOCK_ROWS).tolist()):
            rows = self.read_spans(spans)
            if count := box.select_into(rows, rows):
                yield rows[:count]

    def read_buckets(self, bucket_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the points of the buckets in `bucket_mask`, and each bucket's start index among them."""
        buckets = self.buckets
        blocks, runs = (find_block_spans(buckets, bucket_mask, size) for size in (BLOCK_ROWS, 1))
        rows = self.read_spans(blocks.tolist())
        # The rows that were not read before each span of blocks.
        skipped = BLOCK_ROWS * np.cumsum(blocks[:, 0] - np.append(0, blocks[:-1, 1]))
        runs = runs - skipped[np.searchsorted(BLOCK_ROWS * blocks[:, 1], runs[:, 0], "right"), None]
        points = np.concatenate([rows[start:stop] for start, stop in runs.tolist()])
        return points, np.append(0, np.cumsum(np.diff(get_bucket_edges(buckets)) * bucket_mask))

    def read_spans(self, spans: Sequence[Sequence[int]]) -> np.ndarray:
        """Return the points in `spans`, which are ascending (start, stop) block indices."""
        rows = read_blocks(self.files, f"{self.name}/points", spans)
        if self.is_adjusted:
            table = read_line_table(self.files.root, self.name.rsplit("/", 2)[0])
            ids, lengths = find_runs(read_blocks(self.files, f"{self.name}/line", spans)[:, 0])
            rows[:, Z] += table.corrections[table.find_numbers(ids)].repeat(lengths)
        return rows

    def read_with_line_ids(self, bucket_mask: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield batches of unadjusted points and their line IDs that include the buckets in `bucket_mask`."""
        for spans in _split_batches(find_block_spans(self.buckets, bucket_mask, BLOCK_ROWS).tolist()):
            points, ids = (
                read_blocks(self.files, f"{self.name}/{name}", spans) for name in ("points", "line")
            )
            yield points, ids[:, 0]


def read_sample(files: Files, survey: Survey) -> np.ndarray:
    """Return a uniform sample of up to 512 fitted (x, y, z) of `survey`. Any prefix is uniform too."""
    if survey.segments:
        return read_pooled_sample(files, survey.segments, SAMPLE_SIZE)[:SAMPLE_SIZE]
    return read_array(files, survey.get_array_path("sample"))


def read_pooled_sample(files: Files, surveys: Sequence[Survey], count: int) -> np.ndarray:
    """Return a uniform sample of about `count` (x, y, z) of `surveys`. Any prefix is uniform too."""
    total = sum(survey.points for survey in surveys)
    # Hundreds of small surveys would each contribute a point, so the smallest are skipped.
    sampled_surveys = [survey for survey in surveys if survey.points * count >= total] or surveys[:count]
    samples = [read_sample(files, survey)[: -(-count * survey.points // total)] for survey in sampled_surveys]
    sort_keys = [
        (np.arange(len(sample)) + 0.5) / s.points for sample, s in zip(samples, sampled_surveys, strict=True)
    ]
    return np.concatenate(samples)[np.argsort(np.concatenate(sort_keys), kind="stable")]


@dataclass(frozen=True)
class PointSet:
    """The fitted points, or the non-ground returns, of some surveys."""

    files: Files
    names: tuple[str, ...]
    # The names of the sets whose lines' offsets are removed.
    adjusted: frozenset[str] = field(default=frozenset(), kw_only=True)

    @classmethod
    def from_surveys(cls, files: Files, surveys: Sequence[Survey], kind: str) -> PointSet:
        """Return the set `kind` of `surveys`: "fitted", "nonground", "water" or "excluded"."""
        surveys = [
            s for survey in surveys for s in survey.get_segments() if kind == "fitted" or getattr(s, kind)
        ]
        adjusted = frozenset(s.get_array_path(kind) for s in surveys if s.has_adjusted_lines)
        return cls(files, tuple(survey.get_array_path(kind) for survey in surveys), adjusted=adjusted)

    @classmethod
    def from_fitted(cls, files: Files, surveys: Sequence[Survey]) -> PointSet:
        """Return the fitted points of `surveys`."""
        return cls.from_surveys(files, surveys, "fitted")

    @classmethod
    def from_nonground(cls, files: Files, surveys: Sequence[Survey]) -> PointSet:
        """Return the non-ground returns of `surveys`."""
        return cls.from_surveys(files, surveys, "nonground")

    @property
    def extents(self) -> np.ndarray:
        """The extent of each part, as rows of (west, south, east, north)."""
        return np.concatenate([_read_cached_table(self.files.root, f"{name}/parts") for name in self.names])

    def find_parts(self, box: Box) -> list[Part]:
        """Return the parts whose extents intersect `box`."""
        return [
            Part(self.files, f"{name}/{index}", is_adjusted=name in self.adjusted)
            for name in self.names
            for index in np.flatnonzero(box.intersects(_read_cached_table(self.files.root, f"{name}/parts")))
        ]

    def read(self, box: Box, bucket_filter: BoxFilter | None = None) -> Iterator[np.ndarray]:
        """Yield the points in `box`, in batches. Buckets that `bucket_filter` rejects may be skipped."""
        for part in self.find_parts(box):
            yield from part.read(box, bucket_filter)


def _split_batches(spans: list[list[int]]) -> Iterator[list[list[int]]]:
    """Yield the (start, stop) `spans` of blocks in batches of up to BATCH_BLOCKS blocks."""
    batch, remaining_count = list[list[int]](), BATCH_BLOCKS
    for start, stop in spans:
        while start < stop:
            batch.append([start, end := min(stop, start + remaining_count)])
            start, remaining_count = end, remaining_count - (end - start)
            if not remaining_count:
                yield batch
                batch, remaining_count = [], BATCH_BLOCKS
    if batch:
        yield batch


@lru_cache(maxsize=2048)
def _read_cached_table(root: Path, name: str) -> np.ndarray:
    """Return the array `name`, cached by `root`, since caching `Files` would keep a temporary store alive."""
    return read_array(Files(root), name)


@lru_cache(maxsize=2048)
def _read_cached_points(root: Path, name: str, *, is_adjusted: bool) -> np.ndarray:
    part = Part(Files(root), name, is_adjusted=is_adjusted)
    return part.read_spans([(0, math.ceil(part.buckets[-1, STOP] / BLOCK_ROWS))])
