"""A surface's residuals at points that it was not fitted to: their statistics, as JSON, CSV and text."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.spatial import KDTree

from pipeline.change.kernels.significance import NMAD_FACTOR
from pipeline.formats.tables import append_attributes
from pipeline.products.prediction import Predictor
from pipeline.products.summary_text import format_labelled_lines, replace_unprintable
from pipeline.products.uncertainty.deviations import predict_deviations
from pipeline.products.uncertainty.error_model import Z95, compute_weighted_quantile
from pipeline.products.validation.check_points import OPEN, CheckPoints
from pipeline.runtime.engine import Engine
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY, XYZ, Z
from pipeline.spatial.tiling import BLOCK_SIDE, TileGrid
from pipeline.surface.model import Model

# The error of a coordinate that was exported with two decimals, in map or z units. A check point this near a
# fitted point is a duplicate of it.
EXPORT_TOLERANCE = 0.01
SCORED, FITTED, OUTSIDE = "scored", "fitted", "outside the surveys"


MAX_LISTED_POINTS = 1000  # Applies to the JSON and the report, where it is about 25 printed pages.

ValidationResult = dict[str, Any]

METHOD_LABELS = {"check points": "Check points", "points": "Held-out points", "blocks": "Held-out blocks"}
COVER_LABELS = {"open": "Open ground", "vegetated": "Vegetated"}
VERDICT_LABELS = {True: "Pass", False: "Fail", None: "Not tested"}
STATISTIC_TEMPLATES = {
    "bias": "bias {:+.3f}",
    "rmse": "RMSE {:.3f}",
    "nmad": "NMAD {:.3f}",
    "p95": "95th percentile {:.3f}",
}
EXCLUSION_LABELS = {
    "blunders": "left out of the fit",
    "fitted": "used in the fit",
    "no data": "with no height",
}
CROSS_VALIDATION_CAVEAT = "Cross-validation cannot see an error that all the points share. Check points can."
MAX_PRINTED_ERRORS = 5  # Keeps a result within one screen.


class Scores(NamedTuple):
    """Errors, as surface minus point, in the store's z unit and sign convention.

    Each field has shape (n,).
    """

    heights: np.ndarray
    errors: np.ndarray
    deviations: np.ndarray  # The predicted standard deviation, or NaN if there is none.
    weights: np.ndarray  # The number of points that each sample represents.
    x: np.ndarray
    y: np.ndarray

    @classmethod
    def concatenate(cls, parts: Iterable[Scores]) -> Scores:
        """Return the concatenation of `parts`, which may be empty."""
        return cls(*np.concatenate([np.empty((len(cls._fields), 0)), *parts], axis=1))

    def compute_mean(self, values: np.ndarray) -> float:
        """Return the weighted mean of `values`, of shape (n,)."""
        return float(np.average(values, weights=self.weights))

    @property
    def rmse(self) -> float:
        """The weighted root mean square error."""
        return float(self.compute_mean(self.errors**2) ** 0.5)

    def compute_statistics(self) -> dict[str, Any]:
        """Return the count, and the weighted bias, RMSE, NMAD and 95th percentile of the absolute errors.

        "coverage95" is the fraction of errors within 1.96 predicted standard deviations, or None if any of
        those is missing.
        """
        magnitudes, median = np.abs(self.errors), compute_weighted_quantile(self.errors, 0.5, self.weights)
        return {
            "count": len(magnitudes),
            "bias": self.compute_mean(self.errors),
            "rmse": self.rmse,
            "nmad": NMAD_FACTOR * compute_weighted_quantile(np.abs(self.errors - median), 0.5, self.weights),
            "p95": compute_weighted_quantile(magnitudes, 0.95, self.weights),
            "coverage95": None
            if np.isnan(self.deviations).any()
            else self.compute_mean(magnitudes <= Z95 * self.deviations),
        }


class Residuals(NamedTuple):
    """The surface's height and standard deviation at each check point. Each array has shape (n,)."""

    check_points: CheckPoints
    surface: np.ndarray  # The surface's height at each scored point, and NaN at the others.
    deviations: np.ndarray
    status: np.ndarray  # SCORED, or the reason for exclusion.

    @classmethod
    def from_check_points(cls, engine: Engine, model: Model, check_points: CheckPoints) -> Residuals:
        """Evaluate `model` at `check_points`, excluding those outside the surveys or used in the fit."""
        status, predictions = (
            check_points.exclusion_reasons.copy(),
            np.full((2, len(check_points.points)), np.nan),
        )
        usable = np.flatnonzero(status == "")
        # Distant points, such as those in a wrong CRS, are assigned to the tasks along the boundary.
        task_size = BLOCK_SIDE * model.frame.point_spacing
        task_bounds = Box(*model.manifest.extent).buffer(task_size)
        xy = np.clip(check_points.points[usable, XY], task_bounds[:2], task_bounds[2:])
        groups = [usable[indices] for _, indices in TileGrid(task_size).group_points(*xy.T)]
        predictor = Predictor(model, None)
        tasks = (
            engine.submit_data("check", _predict_at_points, check_points.points[indices], predictor)
            for indices in groups
        )
        for indices, (values, group_status) in zip(
            groups, engine.gather("check", tasks, len(groups)), strict=True
        ):
            predictions[:, indices], status[indices] = values, group_status
        return cls(check_points, predictions[0], predictions[1], status)

    @property
    def errors(self) -> np.ndarray:
        """Surface minus point, in z units, or NaN at an unscored point."""
        errors: np.ndarray = self.surface - self.check_points.points[:, Z]
        return errors

    @property
    def exclusion_counts(self) -> dict[str, int]:
        """The number of unscored points for each reason."""
        return dict(Counter(self.status[self.status != SCORED]))

    def find_scored_indices(self, *covers: str) -> np.ndarray:
        """Return the indices of the scored points whose cover is in `covers`, or of all if it is empty."""
        mask = np.isin(self.check_points.cover, covers) if covers else True
        return np.flatnonzero((self.status == SCORED) & mask)

    @property
    def open_ground_indices(self) -> np.ndarray:
        """The indices of the points that verdicts use. Without a cover column, all points count as open."""
        return self.find_scored_indices(OPEN, "")

    def select_scores(self, indices: np.ndarray) -> Scores:
        """Return the scores of the points at `indices`, with unit weights."""
        x, y, z = self.check_points.points[indices].T
        return Scores(z, self.errors[indices], self.deviations[indices], np.ones(len(indices)), x, y)

    def get_name(self, point_number: int) -> str:
        """Return the name of the point with the one-based `point_number`, or a default name."""
        return self.check_points.names[point_number - 1] or f"point {point_number}"

    def to_records(self) -> list[dict[str, Any]]:
        """Return JSON records of the points in input order, limited to the `MAX_LISTED_POINTS` worst."""
        errors = self.errors
        indices = np.sort(np.argsort(-np.abs(errors), kind="stable")[:MAX_LISTED_POINTS])
        numeric_columns = np.column_stack(
            [self.check_points.points[indices], self.surface[indices], errors[indices]]
        )
        return [
            {"number": int(index) + 1, "name": self.get_name(index + 1)}
            | dict(zip(("x", "y", "z", "surface", "error"), values, strict=True))
            | {"cover": self.check_points.cover[index] or None, "status": self.status[index]}
            for index, values in zip(indices, np.ma.masked_invalid(numeric_columns).tolist(), strict=True)
        ]

    def to_columns(self) -> dict[str, Any]:
        """Return the columns of the CSV file. The check points' attributes come last, unchanged."""
        check_points, (x, y, z) = self.check_points, self.check_points.points.T
        columns: dict[str, Any] = {"name": [self.get_name(index + 1) for index in range(len(x))]}
        columns |= build_residual_columns(x, y, z, self.errors, self.deviations) | {"status": self.status}
        if any(check_points.cover):
            columns["counted_as"] = check_points.cover
        attributes = {
            name: values
            for name, values in check_points.attributes.items()
            if name.lower() != "name" or (values != check_points.names).any()
        }
        return append_attributes(columns, attributes)


def build_residual_columns(
    x: np.ndarray, y: np.ndarray, z: np.ndarray, errors: np.ndarray, deviations: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the numeric columns of a residual table, rounded to six decimals to remove rounding error.

    `x`, `y`, `z`, `errors` (surface minus point) and `deviations` each have shape (n,).
    """
    columns = {"x": x, "y": y, "z": z, "surface": z + errors, "error": errors, "uncertainty": deviations}
    return {name: values.round(6) for name, values in columns.items()}


def _predict_at_points(points: np.ndarray, predictor: Predictor) -> tuple[np.ndarray, np.ndarray]:
    """Return the heights and standard deviations at `points`, with shape (2, n), and each point's status.

    The values are those that `predict` gives.
    """
    model, (x, y, _) = predictor.model, points.T.copy()
    (heights,), _ = predictor.predict_columns(x, y, uncertainty=False)
    status, is_inside = np.full(len(x), OUTSIDE, object), np.isfinite(heights)
    if is_inside.any():
        status[is_inside] = np.where(_match_fitted_points(points[is_inside], model), FITTED, SCORED)
    predictions, is_scored = np.full((2, len(x)), np.nan), status == SCORED
    predictions[0, is_scored] = heights[is_scored]
    if model.basis.supports_holdout_fits and is_scored.any():
        predictions[1, is_scored] = predict_deviations(model, x[is_scored], y[is_scored])
    return predictions, status


def _match_fitted_points(points: np.ndarray, model: Model) -> np.ndarray:
    """Return a mask of the `points`, of shape (n, 3), that duplicate a stored point of `model`."""
    radius = min(EXPORT_TOLERANCE, model.frame.point_spacing / 4)
    is_fitted, scale = np.zeros(len(points), bool), np.array([radius, radius, EXPORT_TOLERANCE])
    for batch in model.points.read(Box.from_points(points).buffer(radius)):
        tree = KDTree(batch[:, XYZ] / scale, balanced_tree=False, compact_nodes=False)
        is_fitted |= np.isfinite(tree.query(points / scale, p=np.inf, distance_upper_bound=1)[0])
    return is_fitted


def list_groups(result: ValidationResult) -> list[tuple[str, ValidationResult]]:
    """Return a (label, statistics) pair for `result` as a whole, and for each of its subsets."""
    labels = {"blocks": METHOD_LABELS["blocks"], **COVER_LABELS}
    return [
        (METHOD_LABELS[result["method"]], result),
        *((labels[key], result[key]) for key in labels if result.get(key)),
    ]


def format_exclusions(result: ValidationResult) -> str:
    """Return the number of unscored points in `result` for each reason, as comma-separated text."""
    return ", ".join(
        f"{count:,} {EXCLUSION_LABELS.get(reason, reason)}" for reason, count in result["left_out"].items()
    )


def generate_notes(result: ValidationResult) -> Iterator[str]:
    """Yield the caveats that apply to the whole of `result`."""
    if unknown_count := result.get("unknown_cover"):
        yield (
            f"The cover of {unknown_count:,} of the check points is not marked as open or as vegetated, "
            "so no verdict rests on them."
        )
    if result["method"] != "check points":
        yield CROSS_VALIDATION_CAVEAT


def format_validation(result: ValidationResult) -> str:
    """Return `result` as the text that `terrafit validate` prints."""
    return format_labelled_lines([*format_verdicts(result), *_format_statistics(result)])


def format_verdicts(result: ValidationResult) -> Iterator[tuple[str, str]]:
    """Yield (label, text) pairs for each verdict in `result` and its notes."""
    for verdict in result["standards"]:
        yield VERDICT_LABELS[verdict["passed"]], f"{verdict['standard']}: {verdict['finding']}"
        yield from (("Note", replace_unprintable(note)) for note in verdict["notes"])


def _format_statistics(result: ValidationResult) -> Iterator[tuple[str, str]]:
    unit = result["z_unit"] or "height units"
    for label, statistics in list_groups(result):
        text = ", ".join(
            f"{template.format(statistics[key])} {unit}" for key, template in STATISTIC_TEMPLATES.items()
        )
        yield label, f"{statistics['count']:,} scored: {text}"
    if result["left_out"]:
        yield "Not scored", format_exclusions(result)
    points = [point for point in result.get("points", ()) if point["error"] is not None]
    if largest := sorted(points, key=lambda point: -abs(point["error"]))[:MAX_PRINTED_ERRORS]:
        yield (
            "Largest errors",
            ", ".join(f"{replace_unprintable(p['name'])} {p['error']:+.3f} {unit}" for p in largest),
        )
    if result["coverage95"] is not None:
        yield "Uncertainty", f"{result['coverage95']:.1%} of the errors are within 1.96 standard deviations"
    yield from (("Note", note) for note in generate_notes(result))
    if "path" in result:
        yield "Output", result["path"]
