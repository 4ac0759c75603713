"""The standard deviation of a surface's heights. It is calibrated on first use, and never stored."""

from dataclasses import dataclass
from threading import Lock

import numpy as np
lazy from scipy.ndimage import map_coordinates

from pipeline.change.source_attribution import compute_change_deviations, find_source_surveys
from pipeline.errors import emit_notice
from pipeline.ingest.spacing import get_spacing
from pipeline.ingest.statistics import find_stored_neighbours
from pipeline.products.lines import find_offset_deviations
from pipeline.products.uncertainty.error_model import MIN_ERROR_COUNT, ErrorModel
from pipeline.products.uncertainty.features import FEATURE_RADIUS, MAX_GAP, ErrorFeatures, NeighbourhoodSums
from pipeline.products.uncertainty.holdout_fits import HoldOutFit, HoldOutPlanner, hold_out_points_and_discs
from pipeline.spatial.boxes import Box
from pipeline.spatial.cell_index import SQUARED_DISTANCE, CellIndex, compute_centroids
from pipeline.spatial.columns import WEIGHT, XY
from pipeline.spatial.tiling import BLOCK_SIDE, TileGrid
from pipeline.store.keys import compute_key
from pipeline.store.points import PointSet
from pipeline.store.regions import select_fitted_points
from pipeline.surface.model import Model

HOLD_OUT_FIT_COUNT = 16  # A heuristic compromise between a stable calibration and its run time.
MAX_DISTANCE = 2.0**40  # In spacings from the points. The deviation is NaN beyond it.
# Above FAR_GAP, the gap blends into the distance to the nearest point, which is computed at nodes
# FEATURE_RADIUS apart.
FAR_GAP = 0.75 * MAX_GAP
MAX_CACHED_CALIBRATIONS = 1024  # A rate needs one for each epoch, and each is under a kilobyte.

_calibrations: dict[str, Calibration | None] = {}
_calibration_lock = Lock()


@dataclass(frozen=True)
class Calibration:
    """A zone's error model, and the mean squares that normalize its features."""

    typical_squares: np.ndarray  # The zone's mean of each sum in `NeighbourhoodSums.compute_squares`.
    error_model: ErrorModel

    def predict_held_out_deviations(self, fit: HoldOutFit) -> np.ndarray:
        """Return the standard deviation of the surface of `fit` at each of its held-out points."""
        return self.error_model.predict_deviations(_compute_held_out_features(fit, self.typical_squares))


def get_calibration(planner: HoldOutPlanner) -> Calibration | None:
    """Return the calibration of the zone of `planner`, or None if it has too few points.

    The result is cached, and is the same in every process.
    """
    model = planner.model
    key = compute_key(
        planner.frame.model_dump(),
        [(s.id, s.digest, s.date, s.accuracy, s.priority) for s in model.manifest.surveys],
    )
    with _calibration_lock:
        if key not in _calibrations:
            if len(_calibrations) >= MAX_CACHED_CALIBRATIONS:
                del _calibrations[next(iter(_calibrations))]
            _calibrations[key] = _calibrate(planner)
        calibration = _calibrations[key]
    if calibration is None:
        point_count = planner.zone.points or model.manifest.points
        emit_notice(f"{point_count} points are too few to calibrate the uncertainty, so it is left empty.")
    return calibration


def predict_deviations(model: Model, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the standard deviations of `model`, in height units, at map coordinates `x` and `y`.

    All three arrays have shape (n,). A coordinate that is not finite gives NaN.
    """
    files, manifest = model.points.files, model.manifest
    rows = Box(*manifest.extent).buffer(MAX_DISTANCE * model.frame.spacing).find_points(x, y)
    surveys, sources = manifest.surveys, np.zeros(len(rows), int)
    if len({survey.accuracy or 0.0 for survey in surveys}) > 1 or any(
        survey.has_sigmas or survey.has_overlapping_lines for survey in surveys
    ):
        sources = find_source_surveys(files, manifest, x[rows], y[rows])
    deviations, survey_deviations = _compute_interpolation_deviations(model, x, y), np.zeros(len(x))
    deviations[rows] = np.maximum(deviations[rows], _find_stated_sigmas(model, x[rows], y[rows], sources))
    survey_deviations[rows] = _compute_survey_deviations(model, x[rows], y[rows], sources)
    return np.asarray(np.hypot(model.constrain_deviations(x, y, deviations), survey_deviations))


def _find_stated_sigmas(model: Model, x: np.ndarray, y: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Return the stated standard deviation of the nearest points of each survey in `sources`, or 0.

    It is a lower limit and is not added, since hold-out errors already include the part of it that is noise.
    """
    files, manifest, sigmas = model.points.files, model.manifest, np.zeros(len(x))
    for index, survey in enumerate(manifest.sort_surveys_by_date()):
        if not (survey.has_sigmas and survey.unit_weight):
            continue
        points = select_fitted_points(files, manifest, [survey])
        survey_rows = np.flatnonzero(sources == index)
        spacing = get_spacing(files, survey)
        cell_size = max(spacing.along, model.frame.spacing / 2)
        for _, group in TileGrid(BLOCK_SIDE * cell_size).group_points(x[survey_rows], y[survey_rows]):
            xy = np.column_stack([x[survey_rows[group]], y[survey_rows[group]]])
            max_distance = FEATURE_RADIUS * cell_size + spacing.across
            batches = points.read(Box.from_points(xy).buffer(max_distance + cell_size))
            weighted = (batch for batch in batches if len(batch) and batch.shape[1] > WEIGHT)
            if cells := [compute_centroids(batch, cell_size)[0] for batch in weighted]:
                centroids = np.concatenate(cells)
                nearest = CellIndex.from_points(centroids).find_nearest(xy, 1, max_distance)[1][:, 0]
                sigmas[survey_rows[group]] = 1 / np.sqrt(
                    survey.unit_weight * np.append(centroids[:, WEIGHT], np.inf)[nearest]
                )
    return sigmas


def _compute_survey_deviations(model: Model, x: np.ndarray, y: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Return the errors that hold-out fits cannot measure: accuracy, line offsets and change between lines.

    A stated accuracy may be a bias, so it does not decrease with the number of points.
    """
    files, manifest, surveys = model.points.files, model.manifest, model.manifest.sort_surveys_by_date()
    accuracies = np.array([survey.accuracy or 0.0 for survey in surveys])
    deviations: np.ndarray = np.hypot(accuracies[sources], compute_change_deviations(files, manifest, x, y))
    for index, survey in enumerate(surveys):
        if survey.has_overlapping_lines and (mask := sources == index).any():
            offset_deviations = find_offset_deviations(files, survey, np.column_stack([x[mask], y[mask]]))
            deviations[mask] = np.hypot(deviations[mask], offset_deviations)
    return deviations


def _compute_interpolation_deviations(model: Model, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the error of interpolating between the points, as calibrated by hold-out fits."""
    deviations = np.full(len(x), np.nan)
    for planner in HoldOutPlanner.create_for_zones(model):
        u, v = (
            (values - origin) / planner.unit
            for values, origin in zip((x, y), model.frame.origin, strict=True)
        )
        zone_rows = np.flatnonzero((np.abs(u) < MAX_DISTANCE) & (np.abs(v) < MAX_DISTANCE))
        zone_rows = zone_rows[planner.compare_zones(u[zone_rows], v[zone_rows]) == 0]
        if len(zone_rows) and (calibration := get_calibration(planner)):
            u, v = u[zone_rows], v[zone_rows]
            for _, rows in TileGrid(BLOCK_SIDE, origin=(u.min(), v.min())).group_points(u, v):
                deviations[zone_rows[rows]] = _predict_tile_deviations(planner, calibration, u[rows], v[rows])
    return deviations


def _calibrate(planner: HoldOutPlanner) -> Calibration | None:
    fits = [
        fit
        for window in planner.select_windows(HOLD_OUT_FIT_COUNT)
        for fit in planner.fit_folds(window, hold_out_points_and_discs)
    ]
    if sum(len(fit.errors) for fit in fits) < MIN_ERROR_COUNT:
        return None
    # Heights are only solved to the tolerance.
    min_deviation = planner.frame.tolerance
    sums = np.sum([fit.squares.sum(axis=(0, 1)) for fit in fits], axis=0)
    typical_squares = sums[1:] / sums[0] + min_deviation**2
    features = ErrorFeatures(
        *map(
            np.concatenate,
            zip(*(_compute_held_out_features(fit, typical_squares) for fit in fits), strict=True),
        )
    )
    errors, weights = np.concatenate([(fit.errors, fit.weights) for fit in fits], axis=1)
    return Calibration(typical_squares, ErrorModel.fit(features, errors, weights, min_deviation))


def _compute_held_out_features(fit: HoldOutFit, typical_squares: np.ndarray) -> ErrorFeatures:
    return fit.neighbourhood_sums.compute_features(
        fit.squares, typical_squares, fit.scored_points[:, 0], fit.scored_points[:, 1]
    )


def _predict_tile_deviations(
    planner: HoldOutPlanner, calibration: Calibration, x: np.ndarray, y: np.ndarray
) -> np.ndarray:
    box = Box(x.min(), y.min(), x.max(), y.max()).buffer(FEATURE_RADIUS)
    sums = NeighbourhoodSums(box, planner.evaluate_detrended)
    for points in planner.read_points(box):
        sums.add_points(points)
    features = sums.compute_features(sums.compute_squares(), calibration.typical_squares, x, y)
    if len(far_rows := np.flatnonzero(features.gap > FAR_GAP)):
        excess = np.maximum(_interpolate_nearest_distances(planner, x[far_rows], y[far_rows]) - MAX_GAP, 0)
        features.gap[far_rows] += excess * (features.gap[far_rows] - FAR_GAP) / (MAX_GAP - FAR_GAP)
    return calibration.error_model.predict_deviations(features)


def _interpolate_nearest_distances(planner: HoldOutPlanner, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the distance to the nearest point, interpolated between a few nodes."""
    grid_xy = np.array([x, y]) / FEATURE_RADIUS
    first_node = np.floor(grid_xy.min(axis=1, keepdims=True))
    grid_xy -= first_node
    is_needed = np.zeros(grid_xy.max(axis=1).astype(int) + 2, bool)
    columns, rows = grid_xy.astype(int)
    for column_offset, row_offset in np.ndindex(2, 2):
        is_needed[columns + column_offset, rows + row_offset] = True
    queries = np.zeros((is_needed.sum(), 3))
    queries[:, XY] = (
        np.argwhere(is_needed) + first_node.T
    ) * FEATURE_RADIUS * planner.unit + planner.model.frame.origin
    points = PointSet.from_fitted(planner.model.points.files, planner.model.manifest.surveys)
    distances = np.zeros(is_needed.shape)
    distances[is_needed] = (
        np.sqrt(find_stored_neighbours(queries, points)[:, 0, SQUARED_DISTANCE]) / planner.unit
    )
    interpolated: np.ndarray = map_coordinates(distances, grid_xy, order=1)
    return interpolated
