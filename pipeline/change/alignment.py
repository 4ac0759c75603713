"""Align a new survey to an earlier surface, store the shifted copy, and report a suspected vertical bias."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
lazy import shapely

from pipeline.change.kernels import shift
from pipeline.change.kernels.shift import ShiftEstimate, estimate_shift, find_common_offset
from pipeline.errors import TerrafitError, emit_notice
from pipeline.ingest.spacing import get_spacing, record_spacing
from pipeline.runtime.budget import check_disk_space
from pipeline.runtime.engine import Engine
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY, XYZ
from pipeline.spatial.sampling import hash_positions, restrict_sample
from pipeline.spatial.tiling import TileGrid
from pipeline.store.arrays import read_array, write_array
from pipeline.store.files import Files
from pipeline.store.fit_record import FitParameters
from pipeline.store.keys import compute_key
from pipeline.store.manifest import Manifest
from pipeline.store.points import PointSet, read_line_table, read_sample
from pipeline.store.reference import Reference
from pipeline.store.regions import select_fitted_points
from pipeline.store.survey import Shift, Survey

BYTES_PER_RETURN = 36  # x, y, z, a weight and a tag


class AlignmentParameters(NamedTuple):
    """The thresholds of sampling an overlap. Lengths are in point spacings."""

    # Points are sampled in windows this wide, which contain a few patches each.
    window_size: int = 16
    max_window_points: int = 400
    # A point must share a cell of this size with an earlier point. Farther away the surface is extrapolated,
    # and its slopes are unreliable.
    proximity_cell_size: float = 1.5
    # Points this near the boundary of the earlier surveys' extent could be shifted outside it.
    edge_margin: float = 3.0
    # The windows used for a shift, which bound its cost. A height error of 1 mm is 1 m³ per 1,000 m², so
    # there are more than the horizontal shift needs.
    shift_window_count: int = 256
    # A survey with fewer points is checked for an offset on its stored sample alone, in a few milliseconds.
    # For a larger one, `offset_window_count` windows are read.
    small_survey_points: int = 20_000
    offset_window_count: int = 48
    # A notice is emitted if a smaller fraction of the ground agrees on the shift.
    min_unchanged_fraction: float = 0.5


ALIGNMENT_PARAMETERS = AlignmentParameters()


def shift_survey(engine: Engine, files: Files, survey: Survey, shift: Shift) -> Survey:
    """Copy `survey`, translated by `shift`, to a new directory and return its record.

    Its digest is unchanged, so the same inputs are still recognised. A translation preserves the order of
    coordinates, so the parts and buckets need no sorting.
    """
    survey_id, translation = (
        compute_key(survey.id, shift.x, shift.y, shift.z),
        np.array([shift.x, shift.y, shift.z]),
    )
    directory = f"surveys/{survey_id}"
    draft = files.get_draft_path(directory)
    check_disk_space(
        files, (survey.points + survey.nonground + survey.excluded) * BYTES_PER_RETURN, "Aligning"
    )
    parts = []
    for kind in (
        name for name in files.list_names(survey.folder) if files.exists(f"{survey.folder}/{name}/parts")
    ):
        boxes = read_array(files, f"{survey.folder}/{kind}/parts")
        write_array(files, f"{draft}/{kind}/parts", boxes + translation[[0, 1, 0, 1]])
        parts += [f"{kind}/{index}" for index in range(len(boxes))]
    engine.map("align", _shift_part, parts, files, survey.folder, draft, translation)
    write_array(files, f"{draft}/sample", read_array(files, survey.get_array_path("sample")) + translation)
    if survey.lines:
        read_line_table(files.root, survey.folder).write(files, draft)
    files.publish(draft, directory)
    assert survey.provenance is not None
    copy = survey.replace(
        id=survey_id,
        folder=directory,
        extent=tuple((survey.extent + translation[[0, 1, 0, 1]]).tolist()),
        face_count=0,
        grid=None if shift.x or shift.y else survey.grid,
        provenance=survey.provenance.replace(shift=shift),
    )
    return record_spacing(engine, files, copy)


def _shift_part(part: str, files: Files, source: str, target: str, translation: np.ndarray) -> None:
    draft = files.get_draft_path()
    for name in files.list_names(f"{source}/{part}"):
        values = read_array(files, f"{source}/{part}/{name}")
        if name == "points":
            values[:, XYZ] += translation[: values.shape[1]]
        elif name == "buckets":
            values[:, :4] += translation[[0, 1, 0, 1]]
        write_array(files, f"{draft}/{name}", values)
    files.publish(draft, f"{target}/{part}")


class ReferenceSurface(Protocol):
    """The fitted surface that a survey is aligned to."""

    @property
    def manifest(self) -> Manifest:
        """The manifest of the fitted surveys."""

    @property
    def frame(self) -> FitParameters:
        """The parameters of the fit."""

    @property
    def points(self) -> PointSet:
        """The fitted points."""

    def evaluate(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the heights at `x` and `y`, of shape (n,), in map units."""


class OverlapSampler:
    """A bounded, unbiased sampler of the points of `survey` that lie on the measured ground of `earlier`.

    If `stable`, a Shapely area in map units, is given, `read_points` keeps to it.
    """

    def __init__(self, earlier: ReferenceSurface, survey: Survey, stable: Any | None = None) -> None:
        self.stable = stable
        self.earlier, self.survey, self.files = earlier, survey, earlier.points.files
        surveys = earlier.manifest.sort_surveys_by_date()
        intersects = Box(*survey.extent).intersects(np.array([other.extent for other in surveys]))
        self.overlapped_surveys = [
            other for other, is_overlapped in zip(surveys, intersects, strict=True) if is_overlapped
        ]

    @property
    def spacing(self) -> float:
        """The point spacing of the sparser side, in map units."""
        finest = min(get_spacing(self.files, other).along for other in self.overlapped_surveys)
        return max(get_spacing(self.files, self.survey).along, finest)

    def read_stored_sample(self) -> np.ndarray:
        """Return the (x, y, z) of the survey's stored sample that lie in an earlier survey's extent."""
        sample = read_sample(self.files, self.survey)
        boxes, xy = (
            np.array([other.extent for other in self.overlapped_surveys]).reshape(-1, 4),
            sample[:, None, XY],
        )
        is_inside = np.all((xy >= boxes[:, :2]) & (xy <= boxes[:, 2:]), axis=2)
        return sample[np.any(is_inside, axis=1)]

    def read_points(self, window_count: int) -> np.ndarray:
        """Return (x, y, z) rows that have earlier points nearby, from up to `window_count` windows."""
        new_points, batches = PointSet.from_fitted(self.files, [self.survey]), [np.empty((0, 3))]
        old_points = select_fitted_points(self.files, self.earlier.manifest, self.overlapped_surveys)
        for box, cell_size in self._iterate_windows() if self.overlapped_surveys else ():
            old, new = (_read_xyz(points, box) for points in (old_points, new_points))
            if self.stable:
                new = new[shapely.contains_xy(self.stable, new[:, XY])]
            if len(old) and len(new):
                new = new[
                    np.argsort(hash_positions(new, box), kind="stable")[
                        : ALIGNMENT_PARAMETERS.max_window_points
                    ]
                ]
                batches.append(new[np.isin(*(rows[:, XY] // cell_size @ (1, 1j) for rows in (new, old)))])
            if len(batches) > window_count:
                break
        return np.concatenate(batches)

    def _iterate_windows(self) -> Iterator[tuple[Box, float]]:
        """Yield each window that contains sample points, in sample order, with the proximity cell size."""
        grid = TileGrid(ALIGNMENT_PARAMETERS.window_size * self.spacing)
        cell_size = ALIGNMENT_PARAMETERS.proximity_cell_size * max(
            get_spacing(self.files, other).along for other in self.overlapped_surveys
        )
        interior = Box.union(np.array([other.extent for other in self.overlapped_surveys])).buffer(
            -ALIGNMENT_PARAMETERS.edge_margin * self.spacing
        )
        sample = self.read_stored_sample()
        if self.stable:
            overlap = shapely.box(*interior).intersection(shapely.box(*self.survey.extent))
            sample = restrict_sample(sample, self.stable.intersection(overlap))
        columns, rows = grid.locate_points(*interior.select(sample)[:, XY].T)
        for tile in dict.fromkeys(zip(columns.tolist(), rows.tolist(), strict=True)):
            yield grid.get_box(tile).intersection(interior), cell_size


def _read_xyz(points: PointSet, box: Box) -> np.ndarray:
    return np.concatenate([np.empty((0, 3)), *(rows[:, XYZ] for rows in points.read(box))])


def align_survey(
    engine: Engine, earlier: ReferenceSurface, survey: Survey, stable: Any | None = None
) -> Survey:
    """Store a copy of `survey` shifted onto the surface `earlier`, and return its uncommitted record.

    `stable` is the Shapely area, in map units, that is known not to have changed. None uses all the overlap.
    """
    overlap = OverlapSampler(earlier, survey, stable)
    points = overlap.read_points(ALIGNMENT_PARAMETERS.shift_window_count)
    estimate = (
        estimate_shift(points, earlier.evaluate, overlap.spacing, earlier.frame.tolerance)
        if len(points)
        else None
    )
    if estimate is None:
        raise TerrafitError(
            f"Cannot align {survey.name!r}: too few of its points lie on the earlier surveys' ground"
            + (" within --stable. Enlarge its polygons, or add" if stable else ". Add")
            + " the survey without --align, or correct it with --z-offset."
        )
    _report_limitations(estimate, survey.name)
    x, y, z = estimate.shift.tolist()
    reference_id = overlap.overlapped_surveys[-1].id
    shift = Shift(
        x=x,
        y=y,
        z=z,
        z_deviation=estimate.z_deviation,
        unchanged=estimate.unchanged_fraction,
        onto=reference_id,
    )
    return shift_survey(engine, overlap.files, survey, shift)


def check_offset(earlier: ReferenceSurface, survey: Survey) -> None:
    """Emit a notice if `survey` seems vertically biased against the surface `earlier`.

    The survey is not shifted, since a uniform layer of silt is indistinguishable from a bias.
    """
    if survey.points < shift.OFFSET_PARAMETERS.min_point_count:
        return
    overlap = OverlapSampler(earlier, survey)
    x, y, z = (
        overlap.read_stored_sample()
        if survey.points < ALIGNMENT_PARAMETERS.small_survey_points
        else overlap.read_points(ALIGNMENT_PARAMETERS.offset_window_count)
    ).T.copy()
    offset = find_common_offset(np.column_stack([x, y, z - earlier.evaluate(x, y)]))
    if offset is not None and abs(offset) > earlier.frame.tolerance:
        report_offset(offset, survey.name, earlier.manifest.reference)


def report_offset(offset: float, name: str, reference: Reference) -> None:
    """Emit a notice that the survey `name` lies `offset` from the earlier surface.

    `offset` has the vertical unit and sign of `reference`.
    """
    size = f"{abs(offset):.3f} {reference.z_unit or ''}".rstrip()
    direction = "higher" if offset * reference.up_sign > 0 else "lower"
    emit_notice(
        f"Nearly all the ground compared is {size} {direction} in the survey {name!r} than before. If that "
        "is a bias and not real change, withdraw the survey and add it again with --align."
    )


def _report_limitations(estimate: ShiftEstimate, name: str) -> None:
    if estimate.direction_count == 0:
        emit_notice(
            f"The ground is too flat or even to show a horizontal shift, so {name!r} moved in height only."
        )
    elif estimate.direction_count == 1:
        emit_notice(
            f"The ground is too flat to show a horizontal shift one way, so {name!r} moved only across it."
        )
    if estimate.unchanged_fraction < ALIGNMENT_PARAMETERS.min_unchanged_fraction:
        emit_notice(
            f"Only {estimate.unchanged_fraction:.0%} of the ground under {name!r} agrees on its shift. "
            "Check the shift, since it assumes that most of the ground did not change."
        )
