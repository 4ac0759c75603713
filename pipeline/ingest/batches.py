"""Appending a batch of points to a survey, at a cost that does not grow with the earlier batches.

A batch is ingested like a survey, and becomes the survey's last segment. Small segments are merged like the
digits of a binary counter, so n batches leave about log2(n) segments, and a point is copied that many times.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.ingest.distribute import MIN_PART_SIZE
from pipeline.ingest.spacing import measure_spacing, record_spacing
from pipeline.runtime.engine import Engine
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.sampling import sample_by_hash
from pipeline.store.arrays import has_array, read_array, read_layout, write_array
from pipeline.store.files import Files
from pipeline.store.history import read_checked_json, write_checked_json
from pipeline.store.keys import compute_key
from pipeline.store.points import SAMPLE_SIZE, Attributes, LineTable, Part, PointSet, read_line_table
from pipeline.store.survey import POINT_SETS, LineSummary, Survey


def contains_batch(files: Files, survey: Survey, batch: Survey) -> bool:
    """Return whether the points of `batch` are one of the batches of `survey`."""
    return any(
        np.uint64(int(batch.digest, 16)) in _read_digests(files, part) for part in survey.get_segments()
    )


def append_batch(engine: Engine, files: Files, survey: Survey, batch: Survey) -> Survey:
    """Return the record of `survey` with the stored `batch`. It keeps its name, ID and date."""
    segments, merged = list(survey.get_segments()), [batch]
    while len(segments) > 1 and _can_merge(files, segments[-1], merged):
        merged.insert(0, segments.pop())
    segments.append(_merge_segments(engine, files, merged) if merged[1:] else batch)
    appended = _sum_records(survey, batch).replace(segments=segments)
    # Measuring reads every point, so it is repeated only as their count doubles.
    if appended.points.bit_length() > survey.points.bit_length():
        appended = appended.replace(spacing=measure_spacing(engine, files, appended).spacing)
    return appended


def _can_merge(files: Files, earlier: Survey, later: Sequence[Survey]) -> bool:
    """Return whether `earlier` and the `later` segments are alike, and small enough for one part."""
    segments = [earlier, *later]
    layouts = {
        (
            read_layout(files, f"{segment.get_array_path('fitted')}/0/points")[0],
            "returns" in segment.attributes,
            not segment.lines,
        )
        for segment in segments
    }
    return (
        earlier.batches <= sum(segment.batches for segment in later)
        and sum(segment.points + segment.nonground + segment.excluded for segment in segments)
        <= MIN_PART_SIZE
        and len(layouts) == 1
        and not any(segment.has_overlapping_lines for segment in segments)
    )


def _sum_records(first: Survey, second: Survey) -> Survey:
    """Return `first` with the totals of both records."""
    summaries = [survey.lines for survey in (first, second) if survey.lines]
    counts = ("batches", "points", "nonground", "water", "excluded")
    return first.replace(
        **{name: getattr(first, name) + getattr(second, name) for name in counts},
        digest=f"{(int(first.digest, 16) + int(second.digest, 16)) % 2**64:016x}",
        found_ground=(first.found_ground or 0) + (second.found_ground or 0) or None,
        attributes=sorted({*first.attributes, *second.attributes}),
        unit_weight=first.unit_weight or second.unit_weight,
        has_sigmas=first.has_sigmas or second.has_sigmas,
        lines=LineSummary.merge(summaries) if summaries else None,
        dropped=dict(Counter(first.dropped) + Counter(second.dropped)),
        classes=sorted({*(first.classes or ()), *(second.classes or ())}) or None,
        extent=tuple(Box.union(np.array([first.extent, second.extent]))),
        grid=None,
        face_count=0,
    )


def _merge_segments(engine: Engine, files: Files, segments: Sequence[Survey]) -> Survey:
    """Copy `segments` into one new directory, with one part for each set, and return its record."""
    merged, key = segments[0], compute_key([segment.folder for segment in segments])
    for segment in segments[1:]:
        merged = _sum_records(merged, segment)
    draft = files.get_draft_path(f"surveys/{key}")
    for kind in POINT_SETS:
        if parts := PointSet.from_surveys(files, segments, kind).find_parts(UNBOUNDED_BOX):
            files.make_directory(f"{draft}/{kind}")
            points = _merge_parts(parts, merged.attributes, Part(files, f"{draft}/{kind}/0"))
            write_array(files, f"{draft}/{kind}/parts", np.array([Box.from_points(points)]))
            if kind == "fitted":
                write_array(
                    files, f"{draft}/sample", sample_by_hash(points, Box(*merged.extent), SAMPLE_SIZE)[:, :3]
                )
    write_array(files, f"{draft}/digests", np.concatenate([_read_digests(files, part) for part in segments]))
    write_checked_json(
        files, f"{draft}/provenance.json", [row for part in segments for row in _read_provenance(files, part)]
    )
    if merged.lines:
        lines = [line for segment in segments for line in read_line_table(files.root, segment.folder).lines]
        LineTable.merge(lines).write(files, draft)
    files.publish(draft, f"surveys/{key}")
    return record_spacing(
        engine, files, merged.replace(id=key, folder=f"surveys/{key}", inputs=[], provenance=None)
    )


def _merge_parts(parts: Sequence[Part], attribute_names: Sequence[str], target: Part) -> np.ndarray:
    """Write the points and the named attributes of `parts` as the part `target`, and return the points."""
    files, attributes = target.files, {}
    points = [read_array(files, f"{part.name}/points") for part in parts]
    for name in attribute_names:
        paths = [f"{part.name}/{name}" for part in parts]
        if arrays := {path: read_array(files, path) for path in paths if has_array(files, path)}:
            column_count = next(iter(arrays.values())).shape[1]
            attributes[name] = np.concatenate(
                [
                    arrays.get(path, np.zeros((len(rows), column_count), np.uint8))
                    for path, rows in zip(paths, points, strict=True)
                ]
            )

    def split_rows(rows: np.ndarray) -> tuple[np.ndarray, Attributes]:
        order = rows[:, -1].astype(np.int64)
        return np.ascontiguousarray(rows[:, :-1]), {
            name: values[order] for name, values in attributes.items()
        }

    rows = np.concatenate(points)
    return target.write(np.column_stack([rows, np.arange(len(rows))]), split_rows)


def _read_digests(files: Files, segment: Survey) -> np.ndarray:
    """Return the digest of each batch of `segment`, with shape (n, 1)."""
    if segment.batches > 1:
        return read_array(files, f"{segment.folder}/digests")
    return np.array([[int(segment.digest, 16)]], np.uint64)


def _read_provenance(files: Files, segment: Survey) -> list[Any]:
    """Return the provenance of each batch of `segment`, as JSON values."""
    if segment.batches > 1:
        return list(read_checked_json(files, f"{segment.folder}/provenance.json"))
    return [segment.provenance and segment.provenance.model_dump(mode="json")]
