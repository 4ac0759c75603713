"""The second pass of ingest, which turns spills into the parts of one point set."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.ingest.spills import (
    RowFormat,
    Spill,
    count_spills_per_box,
    delete_spills,
    read_points_in_box,
    read_spill,
    regroup_spills,
)
from pipeline.runtime.budget import check_disk_space
from pipeline.runtime.engine import Engine
from pipeline.spatial.boxes import Box
from pipeline.spatial.buckets import partition_plane
from pipeline.spatial.columns import WEIGHT, XYZ
from pipeline.spatial.sampling import compute_content_digest, sample_by_hash
from pipeline.store.arrays import read_array, write_array
from pipeline.store.files import Files
from pipeline.store.points import SAMPLE_SIZE, Attributes, Part, pack_line_ids, unpack_tags

# A set of a few chunks is divided further, so that several threads sort it, but not into parts under this
# many points. Neither depends on the threads, since a resumed job must make the same parts.
MIN_PART_COUNT, MIN_PART_SIZE = 4, 1 << 18
# Spills serve as parts if the area of one part would intersect at most this many. Reading a box from all of
# them then costs less than sorting them again. The costs were equal at about 45.
MAX_OVERLAPPING_SPILLS = 32
# Regroup if a part would read from more spills than this. A heuristic: at the default chunk size each read is
# then about 100 kB, below which the calls cost more than the extra pass.
MAX_SPILLS_PER_PART = 512


class StorageOptions(NamedTuple):
    """The conversion from spill rows to the stored rows of a point set."""

    row_format: RowFormat  # The format of the spills.
    typical_weight: float  # Weights are divided by this before they are stored.
    chunk_size: int  # The approximate maximum number of points in a part.
    may_overlap: bool = False  # Whether the spills themselves may serve as parts.

    @property
    def bytes_per_row(self) -> int:
        """The uncompressed size of a stored row."""
        return self.row_format.spill_bytes - 4 * self.row_format.has_tags

    def split_rows(self, rows: np.ndarray) -> tuple[np.ndarray, Attributes]:
        """Return the points (n, 3 or 4) and the attributes in the spill `rows`."""
        tag_column = self.row_format.tag_column
        attributes = unpack_tags(rows[:, tag_column]) if self.row_format.has_tags else {}
        if self.row_format.has_lines:
            attributes["line"] = pack_line_ids(rows[:, -1])[:, None]
        return np.ascontiguousarray(rows[:, :tag_column]), attributes


class PointSetSummary(NamedTuple):
    """The content digest and the sample (n, 3) of a point set, or of one part."""

    digest: int
    sample: np.ndarray


EMPTY_SUMMARY = PointSetSummary(0, np.empty((0, 3)))


def compute_typical_weight(spills: Sequence[Spill]) -> float:
    """Return the geometric mean weight in `spills`, rounded to be independent of the summation order."""
    total, count = np.sum([spill.log_weights for spill in spills], axis=0)
    return float(f"{np.exp(total / max(count, 1)):.6g}")


def distribute_spills(
    engine: Engine,
    files: Files,
    spills: Sequence[Spill],
    name: str,
    options: StorageOptions,
    extent: Box | None = None,
) -> PointSetSummary:
    """Store `spills` as the point set `name`, by renaming them if possible, and otherwise by sorting them.

    The digest and the sample are computed only if the survey's `extent` is passed, as it is for the fitted
    points.
    """
    files.make_directory(name)
    point_count = sum(spill.size for spill in spills)
    max_part_size = min(options.chunk_size, max(point_count / MIN_PART_COUNT, MIN_PART_SIZE))
    boxes = partition_plane(np.concatenate([spill.sample for spill in spills]), max_part_size)
    spills_per_box = count_spills_per_box(spills, boxes)
    # A part's rows have no other columns than its points, and object storage cannot rename.
    can_rename = all(spill.column_count == 3 for spill in spills) and isinstance(files.root, Path)
    if options.may_overlap and can_rename and spills_per_box <= MAX_OVERLAPPING_SPILLS:
        return _rename_spills(engine, files, spills, name, extent)
    remaining_count = point_count * (1 - len(files.list_names(name)) / len(boxes))
    if is_regrouped := min(spills_per_box, len(boxes)) > MAX_SPILLS_PER_PART:
        spills = regroup_spills(engine, files, spills, options.row_format.column_count, options.chunk_size)
    check_disk_space(files, remaining_count * options.bytes_per_row, "Sorting these points")
    names, extents = np.array([spill.name for spill in spills]), np.array([spill.extent for spill in spills])
    parts = [Part(files, f"{name}/{part_index}") for part_index in range(len(boxes))]
    futures = (
        engine.submit("sort", _write_part, part, names[box.intersects(extents)], box, options, extent)
        for part, box in zip(parts, boxes, strict=True)
    )
    summary, part_extents = EMPTY_SUMMARY, np.empty((len(boxes), 4))
    for index, result in engine.stream("sort" if extent else "sort other returns", futures, len(boxes)):
        part_extents[index], summary = result[0], _merge_summaries(summary, result[1], extent)
    write_array(files, f"{name}/parts", part_extents)
    if is_regrouped:
        delete_spills(engine, files, spills)
    return summary


def _rename_spills(
    engine: Engine, files: Files, spills: Sequence[Spill], name: str, extent: Box | None
) -> PointSetSummary:
    """Make each of `spills` a part of the set `name`. Until the renaming, a resumed job can reuse them."""
    summary = EMPTY_SUMMARY
    if extent:
        futures = (engine.submit("sort", _summarize_spill, files, spill.name, extent) for spill in spills)
        for _, spill_summary in engine.stream("sort", futures, len(spills)):
            summary = _merge_summaries(summary, spill_summary, extent)
    for index, spill in enumerate(spills):
        files.publish(spill.name, f"{name}/{index}")
    write_array(files, f"{name}/parts", np.array([spill.extent for spill in spills]))
    return summary


def _write_part(
    part: Part, spill_names: Sequence[str], box: Box, options: StorageOptions, survey_extent: Box | None
) -> tuple[Box, PointSetSummary]:
    if part.is_written:
        points = read_array(part.files, f"{part.name}/points")
    else:
        points = read_points_in_box(part.files, spill_names, box, options.row_format.column_count)
        if options.row_format.has_weights:
            points[:, WEIGHT] = np.nan_to_num(points[:, WEIGHT] / options.typical_weight, nan=1.0)
        points = part.write(points, options.split_rows)
    return Box.from_points(points), _summarize_points(points, survey_extent)


def _summarize_spill(files: Files, name: str, survey_extent: Box) -> PointSetSummary:
    return _summarize_points(read_spill(files, name), survey_extent)


def _summarize_points(points: np.ndarray, survey_extent: Box | None) -> PointSetSummary:
    if survey_extent is None:
        return EMPTY_SUMMARY
    sample = sample_by_hash(points, survey_extent, SAMPLE_SIZE)[:, XYZ]
    return PointSetSummary(compute_content_digest(points), sample)


def _merge_summaries(a: PointSetSummary, b: PointSetSummary, survey_extent: Box | None) -> PointSetSummary:
    if survey_extent is None:
        return EMPTY_SUMMARY
    sample = sample_by_hash(np.concatenate([a.sample, b.sample]), survey_extent, SAMPLE_SIZE)
    return PointSetSummary((a.digest + b.digest) % 2**64, sample)
