"""What a store shows of its flight lines and tracks: their table, their separation and their errors."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pipeline.errors import TerrafitError
from pipeline.ingest.line_offsets import LINE, LINE_PARAMETERS
from pipeline.ingest.lines import read_line_points
from pipeline.ingest.spacing import get_spacing
from pipeline.products.summary_text import format_table
from pipeline.products.uncertainty.error_model import Z95
from pipeline.spatial.boxes import Box
from pipeline.spatial.cell_index import CellIndex
from pipeline.spatial.columns import X, Y, Z
from pipeline.spatial.tiling import BLOCK_SIDE, TileGrid
from pipeline.store.files import Files
from pipeline.store.manifest import Manifest
from pipeline.store.points import LineTable, PointSet, read_line_table
from pipeline.store.survey import Survey
from pipeline.surface.model import Model

type LineRow = dict[str, Any]


def list_lines(files: Files, manifest: Manifest) -> list[LineRow]:
    """Return a row for each line of each survey of `manifest`. Heights are in the store's unit.

    `offset` is positive if the line lay above the others. The errors are None if it overlaps no other line.
    """
    return [
        {"survey": survey.name}
        | line.model_dump(include={"line", "points", "offset"})
        | {"offset_95": line.deviation and round(Z95 * line.deviation, 5)}
        | line.model_dump(include={"rmsd_before", "rmsd_after", "removed"})
        for survey in manifest.sort_surveys_by_date()
        for line in LineTable.merge(
            [
                line
                for s in survey.get_segments()
                if s.lines
                for line in read_line_table(files.root, s.folder).lines
            ]
        ).lines
    ]


def require_lines(manifest: Manifest, purpose: str) -> None:
    """Raise TerrafitError unless a survey of `manifest` has lines. `purpose` starts the message."""
    if not any(survey.lines for survey in manifest.surveys):
        raise TerrafitError(
            f"{purpose} needs flight lines or tracks, and no survey has any. Name a table's column of them "
            "with --columns line=NAME. A survey that version 0.2 stored must be ingested into a new store."
        )


def format_line_cells(rows: Sequence[LineRow], unit: str) -> list[list[str]]:
    """Return the headings, and then the text of each of `rows`, whose heights are in `unit`."""
    headings = [
        "Survey",
        "Line",
        "Points",
        f"Offset ({unit})",
        "±95%",
        "RMSD before",
        "RMSD after",
        "Removed",
    ]
    return [headings] + [
        [
            *(str(row[key]) for key in ("survey", "line")),
            f"{row['points']:,}",
            "no overlap" if row["offset_95"] is None else f"{row['offset']:+z.3f}",
            *(
                "" if row[key] is None else f"{row[key]:.3f}"
                for key in ("offset_95", "rmsd_before", "rmsd_after")
            ),
            "yes" if row["removed"] else "no",
        ]
        for row in rows
    ]


def format_line_table(rows: Sequence[LineRow], unit: str) -> str:
    """Return `rows`, whose heights are in `unit`, as aligned text."""
    return format_table(format_line_cells(rows, unit))


def compute_separation(model: Model, min_cell_size: float, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return how far the highest line lay above the lowest at `x` and `y` (n,), or NaN without two lines.

    A line's height is its median distance from the surface, as measured, in a cell of at least
    `min_cell_size` map units. Lines are compared within their survey. The result is in the store's z unit.
    """
    separation = np.full(len(x), np.nan)
    for points, cell_size in _read_lines_near(model, x, y, min_cell_size):
        index = CellIndex.from_points(points, cell_size)
        cells, lines = np.arange(len(index.keys)).repeat(index.counts), index.points[:, LINE]
        residuals = index.points[:, Z] - model.evaluate(index.points[:, X].copy(), index.points[:, Y].copy())
        order = np.lexsort((residuals, lines, cells))
        starts = np.flatnonzero(np.diff(cells, prepend=-1) | (np.diff(lines[order], prepend=-1) != 0))
        last_ranks = starts + np.append(starts[1:], len(order)) - 1
        medians = (residuals[order[last_ranks // 2]] + residuals[order[(last_ranks + 1) // 2]]) / 2
        firsts = np.searchsorted(starts, index.starts)
        ranges = np.maximum.reduceat(medians, firsts[:-1]) - np.minimum.reduceat(medians, firsts[:-1])
        ranges = np.append(np.where(np.diff(firsts) > 1, ranges, np.nan), np.nan)
        separation = np.fmax(separation, ranges[index.find_cells(x, y)])
    return separation


def find_offset_deviations(files: Files, survey: Survey, xy: np.ndarray) -> np.ndarray:
    """Return the standard error (n,) of the offset of the line of `survey` nearest each of `xy` (n, 2).

    It is in the store's z unit, and is 0 beyond the survey's gaps or if that line overlaps no other.
    """
    deviations = np.zeros(len(xy))
    for segment in survey.get_segments():
        if not segment.has_overlapping_lines:
            continue
        spacing, table = get_spacing(files, segment), read_line_table(files.root, segment.folder)
        by_number = np.array([0.0, *(line.deviation or 0.0 for line in table.lines)])
        radius = LINE_PARAMETERS.neighbour_count * spacing.along + spacing.across
        for _, rows in TileGrid(BLOCK_SIDE * spacing.along).group_points(*xy.T):
            box = Box.from_points(xy[rows]).buffer(radius)
            points = read_line_points(PointSet.from_fitted(files, [segment]), table, box)
            nearest = CellIndex.from_points(points).find_nearest(xy[rows], 1, radius)[1][:, 0]
            numbers = np.append(points[:, LINE], 0).astype(int)[nearest]
            deviations[rows] = np.maximum(deviations[rows], by_number[numbers])
    return deviations


def _read_lines_near(
    model: Model, x: np.ndarray, y: np.ndarray, min_cell_size: float
) -> Iterator[tuple[np.ndarray, float]]:
    """Yield the (x, y, z, line) near `x` and `y`, and a cell size, for each survey with overlapping lines."""
    files, box = model.points.files, Box.from_points(np.column_stack([x, y]))
    for survey in (segment for whole in model.manifest.surveys for segment in whole.get_segments()):
        if survey.has_overlapping_lines:
            spacing = get_spacing(files, survey).along
            cell_size = max(min_cell_size, math.sqrt(LINE_PARAMETERS.neighbour_count) * spacing)
            table = read_line_table(files.root, survey.folder)
            points = read_line_points(PointSet.from_fitted(files, [survey]), table, box.buffer(cell_size))
            if len(points := points[points[:, LINE] > 0]):
                yield points, cell_size
