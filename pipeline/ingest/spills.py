"""Spills: the temporary files that the first pass of ingest writes and the second pass reads.

A spill contains points of one class in spatial order. Each task of the second pass reads only the rows in its
box, so input in random order costs a few large reads instead of many small ones. A spill has the arrays of a
part, so that a run without a store can use it as one.

A task that has a key writes a checkpoint that lists its spills, so that a resumed job can reuse them. Spills
are not synced to disk, which would slow every job. A spill that fails its checksums after a system crash, or
that was held in memory, is written again.
"""

import math
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.crs.systems import get_metre_factors
from pipeline.errors import DamagedStoreError
from pipeline.formats.classes import WATER
from pipeline.formats.source import Source
from pipeline.runtime.budget import check_disk_space
from pipeline.runtime.engine import Engine
from pipeline.spatial.boxes import Box
from pipeline.spatial.buckets import (
    find_block_spans,
    partition_plane,
    sort_into_buckets,
)
from pipeline.spatial.columns import WEIGHT, XYZ, Z
from pipeline.store.arrays import has_array, read_array, read_layout, read_rows, write_array
from pipeline.store.files import PENDING, Files
from pipeline.store.history import encode_checked_json, read_checked_json
from pipeline.store.keys import compute_key
from pipeline.store.points import Part, pack_line_ids
from pipeline.store.reference import Reference
from pipeline.store.resident import get_resident_arrays

EXCLUDED = -1  # The pseudo-class of noise and withheld returns.
# The third column of a spill's sample is the number of points that each sampled row represents.
MULTIPLICITY = Z


class RowFormat(NamedTuple):
    """The columns of a spill's rows: x, y and z, and optionally a weight, a packed tag and a line ID.

    A spill may store the line IDs as an attribute, so that it can serve as a part.
    """

    has_weights: bool
    has_tags: bool
    has_lines: bool = False

    @property
    def tag_column(self) -> int:
        """The index of the tag in a row, which is also the number of columns in a stored point."""
        return WEIGHT + self.has_weights

    @property
    def column_count(self) -> int:
        """The number of float64 values in a row."""
        return 3 + self.has_weights + self.has_tags + self.has_lines

    @property
    def spill_bytes(self) -> int:
        """The usual size of a spilled row, in which a line ID is a uint16."""
        return 8 * (self.tag_column + self.has_tags) + 2 * self.has_lines


class Spill(NamedTuple):
    """The metadata of a spill of `size` rows."""

    name: str
    point_class: int | None
    size: int
    extent: Box
    sample: np.ndarray  # Rows of (x, y, multiplicity).
    log_weights: tuple[float, int]  # The sum and the count of the weights' logarithms.
    negative_count: int  # The number of points whose z is negative.
    column_count: int = 3  # The number of columns in its array of points.


class SpilledSurvey(NamedTuple):
    """The state of a survey between the two passes."""

    files: Files
    spills: list[Spill]
    row_format: RowFormat
    reference: Reference
    # Spills from LAS and PLY inputs, which may contain vegetation and buildings.
    cloud_spill_names: frozenset[str]
    table_spill_names: frozenset[str]  # Spills from tables and arrays. All others are from rasters.
    has_legacy_classes: bool  # Whether any input has the classes of point formats 0 to 5.

    @classmethod
    def from_sources(
        cls,
        files: Files,
        sources: Sequence[Source],
        spills: Sequence[Sequence[Spill]],
        row_format: RowFormat,
        reference: Reference,
    ) -> SpilledSurvey:
        """Combine `spills`, which has one sequence for each of `sources`."""
        pairs = [
            (source, spill)
            for source, source_spills in zip(sources, spills, strict=True)
            for spill in source_spills
        ]
        cloud_names = frozenset(spill.name for source, spill in pairs if source.is_cloud)
        table_names = frozenset(spill.name for source, spill in pairs if not (source.is_cloud or source.grid))
        is_legacy = any(source.has_legacy_classes for source in sources)
        return cls(
            files, [spill for _, spill in pairs], row_format, reference, cloud_names, table_names, is_legacy
        )

    @property
    def usable_spills(self) -> list[Spill]:
        """The spills other than those of noise and withheld returns."""
        return [spill for spill in self.spills if spill.point_class != EXCLUDED]

    @property
    def metre_factors(self) -> np.ndarray:
        """The factors, of shape (3,), from stored (x, y, z) to metres with z up."""
        return get_metre_factors(self.reference)


class SpillWriter(NamedTuple):
    """The writer of one task's spills and checkpoint."""

    files: Files
    sample_size: int  # The maximum number of rows in each spill's sample.
    key: str | None = None  # A hash of all inputs of the spills, or None if the task cannot be resumed.
    has_weights: bool = False
    splits_line_ids: bool = False  # Whether to store the last column of the points as their line IDs.

    def write_spill(
        self, point_class: int | None, points: np.ndarray, line_ids: np.ndarray | None = None
    ) -> Spill:
        """Sort `points` (n, columns) and any `line_ids` (n,), and write them as a spill of `point_class`."""
        if self.splits_line_ids:
            points, line_ids = np.ascontiguousarray(points[:, :-1]), pack_line_ids(points[:, -1])
        line_ids = None if line_ids is None else line_ids.copy()
        sorted_points, table = sort_into_buckets(points, line_ids)
        arrays = {"points": sorted_points}
        if line_ids is not None and len(line_ids):
            arrays["line"] = line_ids.reshape(-1, 1)
        name = f"{PENDING}/{self.key}-{uuid.uuid4().hex}" if self.key else self.files.get_draft_path()
        unsynced = self.files.disable_sync()
        for array_name, values in arrays.items():
            if not get_resident_arrays(self.files.root).add(f"{name}/{array_name}", values):
                write_array(unsynced, f"{name}/{array_name}", values)
        write_array(unsynced, f"{name}/buckets", table)
        return self._describe_spill(name, point_class, sorted_points, table)

    def save_checkpoint(self, spills: Sequence[Spill], metadata: Any = None) -> None:
        """Record that the task wrote `spills`, with JSON-compatible `metadata`, if it has a key."""
        if self.key:
            entries = [
                (spill.name, spill.point_class, has_array(self.files, f"{spill.name}/line"))
                for spill in spills
            ]
            write_checkpoint(self.files, self.key, [entries, metadata])

    def load_checkpoint(self) -> tuple[list[Spill], Any] | None:
        """Return the spills and metadata of a completed task with this key, or None unless all are intact."""
        if not (self.key and (checkpoint := read_checkpoint(self.files, self.key))):
            return None
        spills = []
        for name, point_class, has_line_array in checkpoint[0]:
            try:
                table, sorted_points = read_array(self.files, f"{name}/buckets"), read_spill(self.files, name)
                if has_line_array:
                    read_array(self.files, f"{name}/line")
            except DamagedStoreError:
                return None
            spills.append(self._describe_spill(name, point_class, sorted_points, table))
        return spills, checkpoint[1]

    def _describe_spill(
        self, name: str, point_class: int | None, sorted_points: np.ndarray, table: np.ndarray
    ) -> Spill:
        sample = sorted_points[:: -(-len(sorted_points) // self.sample_size), XYZ].copy()
        sample[:, MULTIPLICITY] = len(sorted_points) / len(sample)
        weights = sorted_points[:, WEIGHT : WEIGHT + self.has_weights]
        weights = weights[~np.isnan(weights)]
        log_weights = float(np.log(weights).sum()), len(weights)
        negative_count = int(np.count_nonzero(sorted_points[:, Z] < 0))
        return Spill(
            name,
            point_class,
            len(sorted_points),
            Box.union(table),
            sample,
            log_weights,
            negative_count,
            sorted_points.shape[1],
        )


def write_checkpoint(files: Files, key: str, content: Any) -> None:
    """Write `content` as checksummed JSON under `key`."""
    files.write_bytes(f"{PENDING}/{key}.json", encode_checked_json(content).encode())


def read_checkpoint(files: Files, key: str) -> Any:
    """Return the content of the checkpoint `key`, or None if it is missing or corrupt."""
    try:
        return read_checked_json(files, f"{PENDING}/{key}.json")
    except DamagedStoreError:
        return None


def resume_tasks(files: Files, keys: Sequence[str]) -> int:
    """Return how many tasks in `keys` an earlier job completed, and delete that job's stale files."""
    names, current_keys = set(files.list_names(PENDING)), set(keys)
    # If every task completed, the other files may be reusable results of the second pass.
    if (completed_count := sum(f"{key}.json" in names for key in keys)) < len(keys) or not keys:
        for name in names:
            if name.partition("-")[0].removesuffix(".json") not in current_keys:
                files.remove(f"{PENDING}/{name}")
    return completed_count


def read_points_in_box(files: Files, names: Sequence[str], box: Box, column_count: int) -> np.ndarray:
    """Return the rows of the spills `names` that lie in `box`, with shape (n, `column_count`)."""
    # The east and north edges belong to the adjacent boxes.
    half_open_box = box._replace(east=np.nextafter(box.east, -np.inf), north=np.nextafter(box.north, -np.inf))
    reads = []
    for name in names:
        table = Part(files, name).buckets
        if spans := find_block_spans(table, half_open_box.intersects(table), 1).tolist():
            reads.append((name, spans, sum(stop - start for start, stop in spans)))
    points, count = np.empty((sum(size for *_, size in reads), column_count)), 0
    for name, spans, size in reads:
        rows = points[count : count + size]
        if read_layout(files, f"{name}/points")[0] == column_count:
            read_rows(files, f"{name}/points", spans, rows)
        else:
            for array_name, columns in (("points", rows[:, :-1]), ("line", rows[:, -1:])):
                values = np.empty(columns.shape, read_layout(files, f"{name}/{array_name}")[1])
                read_rows(files, f"{name}/{array_name}", spans, values)
                columns[:] = values
        count += box.select_into(rows, rows)
    return points[:count]


def find_intersecting_spills(spills: Sequence[Spill], box: Box) -> list[str]:
    """Return the names of the `spills` whose extents intersect `box`."""
    is_intersecting = box.intersects(np.reshape([spill.extent for spill in spills], (-1, 4)))
    return [spills[index].name for index in np.flatnonzero(is_intersecting).tolist()]


def read_spill(files: Files, name: str) -> np.ndarray:
    """Return the array of points of the spill `name`, which the caller must not modify."""
    return read_array(files, f"{name}/points")


def count_spills_per_box(spills: Sequence[Spill], boxes: Sequence[Box]) -> float:
    """Return the mean number of `spills` that intersect one of `boxes`, from a sample of the boxes."""
    extents = np.array([spill.extent for spill in spills])
    return float(np.mean([box.intersects(extents).sum() for box in boxes[:: len(boxes) // 64 + 1]]))


def plan_regrouping(spills: Sequence[Spill], chunk_size: int) -> list[tuple[list[str], Box]]:
    """Return the source spill names and the box of each new spill of about `chunk_size` rows."""
    group_size, tasks = math.isqrt(len(spills)) + 1, []
    for start in range(0, len(spills), group_size):
        group = spills[start : start + group_size]
        names = [spill.name for spill in group]
        tasks += [
            (names, box)
            for box in partition_plane(np.concatenate([member.sample for member in group]), chunk_size)
        ]
    return tasks


def regroup_spills(
    engine: Engine, files: Files, spills: Sequence[Spill], column_count: int, chunk_size: int
) -> list[Spill]:
    """Rewrite `spills` as spills of about `chunk_size` rows that each cover a smaller area.

    This extra pass is for very many points in no spatial order. If each of n spills spans the whole area, n
    parts need n² small reads. Sorting groups of √n spills first, into spills that each span 1/√n of the area,
    takes 2n√n larger reads in total.
    """
    tasks, is_resumable = plan_regrouping(spills, chunk_size), spills[0].name.startswith(PENDING)
    writers = [SpillWriter(files, 1, compute_key(*task) if is_resumable else None) for task in tasks]
    existing_names = set(files.list_names(PENDING))
    remaining_fraction = np.mean([f"{writer.key}.json" not in existing_names for writer in writers])
    check_disk_space(
        files,
        8 * column_count * sum(spill.size for spill in spills) * remaining_fraction,
        "Sorting these points",
    )
    futures = (
        engine.submit("regroup", _merge_spills, *arguments, column_count, task_writer)
        for arguments, task_writer in zip(tasks, writers, strict=True)
    )
    merged = engine.gather("regroup", futures, len(tasks))
    if not is_resumable:
        # Water is sorted a second time, into a set of its own.
        delete_spills(engine, files, [spill for spill in spills if spill.point_class != WATER])
    return merged


def delete_spills(engine: Engine, files: Files, spills: Sequence[Spill]) -> None:
    """Delete the files of `spills`."""
    sizes = {spill.name: spill.size for spill in spills}
    engine.remove_files(files, list(sizes), sum(sizes.values()))


def _merge_spills(names: Sequence[str], box: Box, column_count: int, writer: SpillWriter) -> Spill:
    if completed := writer.load_checkpoint():
        return completed[0][0]
    spill = writer.write_spill(None, read_points_in_box(writer.files, names, box, column_count))
    writer.save_checkpoint([spill])
    return spill
