"""Selection of a common spatial reference for several inputs, and conversion of their points to it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from pipeline.crs.operations import ProjOperation, find_best_operation, is_location_dependent
from pipeline.crs.systems import (
    ELLIPSOID,
    build_metric_3d_crs,
    combine_crs,
    complete_reference,
    get_height_unit,
    get_horizontal_crs,
    get_horizontal_unit,
    has_same_horizontal_datum,
    is_dynamic,
    is_same_horizontal_crs,
)
from pipeline.errors import TerrafitError, emit_notice
from pipeline.settings import InputSettings
from pipeline.spatial.columns import XY, XYZ, X, Y, Z
from pipeline.store.reference import UNIT_NAMES, Reference, find_z_unit
lazy from pipeline.crs.bilinear import NODES, interpolate_function

NamedReference = tuple[str, Reference]
Position = tuple[float, float]

# Height shifts are interpolated in cells of this side, in metres. A heuristic: a cell contains a thousand
# points of a sparse LiDAR survey, and is far smaller than any geoid model's cell.
SHIFT_CELL_SIZE = 32.0
# The maximum error at a test node, in metres: a tenth of the millimetre that the manual promises.
SHIFT_TOLERANCE = 1e-4
# In metres. One test node is this high, because a datum's scale factor stretches heights.
SHIFT_TEST_HEIGHT = 5000.0


class Separation(Protocol):
    """A vertical offset that varies with location."""

    def bind_to_points(self, crs: str | None, locate: Callable[[], Position]) -> Separation:
        """Return a copy prepared for points in `crs`, near the position that `locate` returns."""
        ...

    def compute_offsets(self, points: np.ndarray, z_unit: float | None) -> np.ndarray:
        """Return the offsets (n,) at `points` (n, 3), in a unit of `z_unit` metres."""
        ...


@dataclass(frozen=True)
class Conversion:
    """A callable that converts points between two spatial references. The default is the identity."""

    crs_pair_2d: tuple[str, str] | None = None  # The source and target CRS, if they differ horizontally.
    scale: float = 1.0  # The factor that converts the unit and sign of heights.
    offset: float = 0.0  # Added to heights last, in the target's unit and sign.
    # The source and target CRS with heights in metres, if the vertical datum changes.
    crs_pair_3d: tuple[str, str] | None = None
    separation: Separation | None = None
    target: Reference | None = None  # Gives the unit and sign for `crs_pair_3d` or `separation`.
    epoch: float | None = None
    # For `crs_pair_3d`, or else `crs_pair_2d`. See `select_operation`.
    operation: ProjOperation | None = None
    # Whether the source's longitudes are known to run from 0 to 360. Used only for provenance.
    is_0_to_360: bool = False

    @classmethod
    def from_references(cls, source: Reference, target: Reference, *, use_proj: bool = True) -> Conversion:
        """Return the conversion from `source` to `target`. A property that either omits is assumed equal.

        Unless `use_proj`, a difference in vertical datum is left for an offset to correct.
        """
        source_unit, target_unit = get_height_unit(source), get_height_unit(target)
        scale = (
            source_unit / target_unit
            if source_unit and target_unit and not math.isclose(source_unit, target_unit, rel_tol=1e-7)
            else 1.0
        )
        scale *= source.up_sign * target.up_sign if source.positive else 1
        if not target.crs:
            return cls(scale=scale)
        source_crs = source.crs or target.crs
        crs_pair_2d = None if is_same_horizontal_crs(source_crs, target.crs) else (source_crs, target.crs)
        epoch = _choose_epoch(source.replace(crs=source_crs), target)
        changes_ellipsoid = source.datum == target.datum == ELLIPSOID and not has_same_horizontal_datum(
            source_crs, target.crs
        )
        if not (changes_ellipsoid or (use_proj and has_different_vertical_datum(source, target))):
            return cls(crs_pair_2d, scale, epoch=epoch if crs_pair_2d else None)
        crs_pair_3d = build_metric_3d_crs(source_crs, source), build_metric_3d_crs(target.crs, target)
        return cls(crs_pair_2d, scale, crs_pair_3d=crs_pair_3d, target=target, epoch=epoch)

    def select_operation(self, locate: Callable[[], Position]) -> Conversion:
        """Return a copy whose PROJ operation is fixed for the source position that `locate` returns.

        `locate` is called only if the operation depends on location. Without a fixed operation, each call
        selects one for its own points.
        """
        if (crs_pair := self.crs_pair_3d or self.crs_pair_2d) is None:
            return self
        with_heights = self.crs_pair_3d is not None
        xy = locate() if is_location_dependent(*crs_pair, with_heights=with_heights) else (0.0, 0.0)
        return replace(
            self, operation=find_best_operation(*crs_pair, xy, with_heights=with_heights, epoch=self.epoch)
        )

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Return `points` (n, 2 or more) in the target reference, without modifying the argument."""
        if self == Conversion() or not len(points):
            return points
        operation = self.operation
        if (
            operation is None
            and (self.crs_pair_3d or self.crs_pair_2d)
            and np.isfinite(points[:, XY]).all(axis=1).any()
        ):
            operation = self.select_operation(lambda: compute_median_xy(points)).operation
            assert operation
            operation.check_accuracy("these locations", math.inf, None)
        result, has_heights = points.astype(float), points.shape[1] > 2
        if has_heights and self.scale != 1:
            result[:, Z] *= self.scale
        if operation and self.crs_pair_3d and has_heights:
            self._change_datum(operation, points, result)
        elif operation and self.crs_pair_2d:
            result[:, X], result[:, Y] = operation(points[:, X], points[:, Y])
        if operation and operation.grids and has_heights:
            _check_grid_coverage(operation, points, result)
        if has_heights and self.offset:
            result[:, Z] += self.offset
        if has_heights and self.separation and self.target:
            result[:, Z] += self.target.up_sign * self.separation.compute_offsets(
                points, get_height_unit(self.target)
            )
        return result

    def _change_datum(self, operation: ProjOperation, points: np.ndarray, result: np.ndarray) -> None:
        """Transform `points` into `result`, whose heights already have the target's unit and sign."""
        assert self.crs_pair_3d and self.target
        unit = self.target.up_sign * (get_height_unit(self.target) or 1.0)
        if self.crs_pair_2d:
            # A point without a finite height must still be reprojected.
            metres = np.nan_to_num(result[:, Z] * unit, posinf=0, neginf=0)
            result[:, X], result[:, Y], target_metres = operation(points[:, X], points[:, Y], metres)
            result[:, Z] += (target_metres - metres) / unit
        else:
            shifts = compute_height_shifts(
                operation, result, get_horizontal_unit(self.crs_pair_3d[0]) or 1.0, unit
            )
            result[:, Z] += shifts if unit == 1 else shifts / unit


def _choose_epoch(source: Reference, target: Reference) -> float | None:
    """Return the decimal year of the transformation. Raise TerrafitError if two epochs conflict.

    Between a dynamic frame and a plate-fixed one, only the dynamic frame's epoch applies.
    """
    references = [reference for reference in (source, target) if is_dynamic(str(reference.crs))]
    references = references or [source, target]
    epochs = {reference.epoch for reference in references if reference.epoch}
    if len(epochs) > 1:
        source_name, target_name = (get_horizontal_crs(str(reference.crs)).name for reference in references)
        raise TerrafitError(
            f"Cannot convert {source_name} at epoch {source.epoch} to {target_name} at epoch {target.epoch}: "
            "the ground moves by up to 0.1 m a year, and terrafit has no model of its velocity. Convert "
            "through a plate-fixed system such as GDA2020, or give both the same epoch to ignore the motion."
        )
    return epochs.pop() if epochs else source.epoch


def compute_median_xy(points: np.ndarray) -> Position:
    """Return the lower median x and y of `points` (n, 2 or more), so that 179° and -179° do not give 0°."""
    x, y = np.quantile(points[np.isfinite(points[:, XY]).all(axis=1), XY], 0.5, axis=0, method="lower")
    return float(x), float(y)


def apply_overrides(stated: Reference, settings: InputSettings) -> Reference:
    """Return an input's `stated` reference, overridden by --crs and --z-unit from `settings`."""
    if settings.crs:
        override = complete_reference(Reference(crs=settings.crs))
        stated = stated.replace(crs=settings.crs, z_unit=override.z_unit or stated.z_unit)
    return complete_reference(stated.replace(z_unit=settings.z_unit) if settings.z_unit else stated)


def resolve_common_reference(
    inputs: Sequence[NamedReference], stored: Reference | None, project: Callable[[str], str]
) -> Reference:
    """Return the reference in which to store `inputs`.

    Each property comes from the first reference that states it, starting with `stored`. If every CRS is
    geographic, `project` maps the first to a projected CRS.
    """
    references = list(dict.fromkeys([*([stored] if stored else []), *(reference for _, reference in inputs)]))
    if stored and references[1:] in ([], [Reference()]):
        return stored
    systems = [reference.crs for reference in references if reference.crs]
    crs = next((crs for crs in systems if not get_horizontal_crs(crs).is_geographic), None)
    if systems and crs is None:
        if stored:
            raise TerrafitError(
                f"{inputs[0][0]} is in longitude and latitude, but the store has no coordinate system to "
                "project it into. Ingest the store's points again with --crs."
            )
        crs = project(systems[0])
    if crs is None and stored is None:
        emit_notice("The input has no coordinate system, so the output has none. Give one with --crs.")
    metres = next(filter(None, map(get_height_unit, references)), None)
    z_unit = find_z_unit(metres) if metres and any(reference.z_unit for reference in references) else None
    positive = next((reference.positive for reference in references if reference.positive), None)
    if stored and positive:
        positive = stored.positive or "up"
    with_datum = next((reference for reference in references if reference.datum), Reference())
    on_same_datum = (
        reference
        for reference in references
        if reference.crs and crs and has_same_horizontal_datum(reference.crs, crs)
    )
    epoch = next((reference.epoch for reference in on_same_datum if reference.epoch), None)
    heights = Reference(
        crs=with_datum.crs, datum=with_datum.datum, z_unit=z_unit, positive=positive, epoch=epoch
    )
    return heights.replace(crs=crs and combine_crs(crs, heights))


def build_conversions(
    inputs: Sequence[NamedReference], target: Reference, z_offset: float | Separation | None
) -> list[Conversion]:
    """Return the conversion of each of `inputs` to `target`.

    `z_offset` replaces PROJ's vertical transformation for the inputs on another vertical datum. If there are
    none, it is added to every input.
    """
    names_by_datum = {
        complete_reference(source).datum: name
        for name, source in inputs
        if has_different_vertical_datum(source, target)
    }
    if len(names_by_datum) > 1 if z_offset is not None else names_by_datum and not target.crs:
        datum, name = next(iter(names_by_datum.items()))
        raise TerrafitError(
            f"The heights in {name} are on the vertical datum {datum}, and the rest on {target.datum}. Give "
            "--z-offset to raise the first onto the second, in one command for each datum."
        )
    by_reference: dict[Reference, Conversion] = {}
    for name, reference in inputs:
        if reference in by_reference:
            continue
        convert = Conversion.from_references(reference, target, use_proj=z_offset is None)
        _report_assumptions(name, reference, target, convert)
        if z_offset and (not names_by_datum or has_different_vertical_datum(reference, target)):
            convert = (
                replace(convert, offset=z_offset * target.up_sign)
                if isinstance(z_offset, int | float)
                else replace(convert, separation=z_offset, target=target)
            )
        by_reference[reference] = convert
    return [by_reference[reference] for _, reference in inputs]


def _report_assumptions(name: str, source: Reference, target: Reference, convert: Conversion) -> None:
    if target.crs and not source.crs and name != "array":
        emit_notice(
            f"{name} has no coordinate system, so it is taken to be in {get_horizontal_crs(target.crs).name}."
        )
    if target.up_sign < 0 and not source.positive:
        emit_notice(f"{name} does not say which way is up, so its values are taken as depths like the rest.")
    if abs(convert.scale) != 1 and not source.z_unit and (unit := find_z_unit(get_height_unit(source) or 0)):
        emit_notice(f"The height unit of {name} is taken to be its map's: {UNIT_NAMES[unit]}. See --z-unit.")


def has_different_vertical_datum(first: Reference, second: Reference) -> bool:
    """Return whether `first` and `second` both state a vertical datum, and the two differ."""
    # A format 1 store has the datum name from its input file, which `complete_reference` replaces with
    # EPSG's.
    return (
        bool(first.datum and second.datum)
        and complete_reference(first).datum != complete_reference(second).datum
    )


def _check_grid_coverage(operation: ProjOperation, points: np.ndarray, result: np.ndarray) -> None:
    """Raise TerrafitError if a valid row of `points` has no finite `result`, being outside a grid."""
    if np.isfinite(result).all():
        return
    if (is_outside := flag_valid_rows(points) & ~np.isfinite(result[:, XYZ]).all(axis=1)).any():
        x, y = points[is_outside.argmax(), XY]
        raise TerrafitError(
            f"The location ({x:.10g}, {y:.10g}) is outside the grid {' and '.join(operation.grids)}, which "
            f"{operation.name} needs. Check --crs, or leave out the points beyond the grid."
        )


def flag_valid_rows(points: np.ndarray) -> np.ndarray:
    """Return a mask (n,) of the `points` (n, 3) that contain no NaN or no-data marker such as 3.4e38."""
    return (np.abs(points[:, XYZ]) < 1e12).all(axis=1)


def compute_height_shifts(
    operation: ProjOperation, points: np.ndarray, xy_unit: float, z_unit: float
) -> np.ndarray:
    """Return the height shift in metres that `operation` applies to `points` (n, 3), or NaN if undefined.

    `xy_unit` and `z_unit` are the points' units in metres. `z_unit` is negative for depths.

    PROJ takes about 0.3 microseconds for a projected point, mostly to invert and reapply the projection. A
    geoid is smooth, so PROJ is evaluated at the nodes of the occupied cells, and interpolated where that is
    within SHIFT_TOLERANCE. The cells are fixed in the CRS, so a point's result does not depend on the others.
    """
    node_heights = SHIFT_TEST_HEIGHT * (np.arange(len(NODES)) == len(NODES) - 1)
    (shifts,) = interpolate_function(
        lambda x, y: [_compute_exact_shifts(operation, x, y, np.tile(node_heights, (len(x), 1)))],
        points,
        SHIFT_CELL_SIZE / xy_unit,
        absolute_tolerance=SHIFT_TOLERANCE,
    )
    if (needs_exact := np.isnan(shifts)).any():
        x, y, z = points[needs_exact, XYZ].T
        shifts[needs_exact] = _compute_exact_shifts(operation, x, y, z * z_unit)
    return shifts


def _compute_exact_shifts(
    operation: ProjOperation, x: np.ndarray, y: np.ndarray, z: np.ndarray
) -> np.ndarray:
    target_z = operation(x, y, z)[Z]
    shifts: np.ndarray = np.where(np.isfinite(target_z), target_z, np.nan) - z
    return shifts
