"""Test errors against the vertical limits of the ASPRS and IHO standards. See docs/validation.md."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import format_count, format_name_list
from pipeline.products.validation.residuals import MAX_LISTED_POINTS, Scores

# The coefficients a, in metres, and b of S-44's maximum total vertical uncertainty, sqrt(a² + (b depth)²).
IHO_ORDERS = {
    "exclusive": (0.15, 0.0075),
    "special": (0.25, 0.0075),
    "1a": (0.5, 0.013),
    "1b": (0.5, 0.013),
    "2": (1.0, 0.023),
}
IHO_CONFIDENCE = 0.95
# S-44 sets no minimum count. With fewer points none may exceed the limit, so 95% cannot be measured.
IHO_MIN_POINTS = round(1 / (1 - IHO_CONFIDENCE))
# From edition 2: the minimum number of check points and, as multiples of the accuracy class, the maximum
# bias, error at one point, and error of the check points themselves.
ASPRS_MIN_POINTS, ASPRS_MAX_BIAS, ASPRS_MAX_POINT_ERROR, ASPRS_MAX_CHECK_ERROR = 30, 0.25, 3, 0.5
NO_CHECK_POINTS_TEXT = "No check points were given, and a verdict needs independent measurements."


class EligiblePoints(NamedTuple):
    """The check points that a standard accepts: independent ones, on open ground."""

    scores: Scores
    point_numbers: np.ndarray  # One-based, in input order.
    get_name: Callable[[int], str]  # Maps a point number to its name.
    has_cover: bool = False  # Whether the points were labelled as open or vegetated.

    def describe_shortage(self, min_count: int, prefix: str) -> str | None:
        """Return a sentence about the shortage if there are under `min_count` locations, or else None.

        The sentence starts with `prefix`. Points whose coordinates are equal after rounding to 0.01 map units
        count as one location.
        """
        location_count = len(np.unique(self.scores.x.round(2) + 1j * self.scores.y.round(2)))
        if location_count >= min_count:
            return None
        qualifier = " on open ground" * self.has_cover + " at different places" * (
            location_count < len(self.scores.x)
        )
        return f"{prefix} at least {min_count} check points{qualifier}, and {location_count} could be scored."

    def _sort_by_error(self, mask: np.ndarray) -> np.ndarray:
        """Return the indices where `mask` is true, by decreasing absolute error."""
        order = np.argsort(-np.abs(self.scores.errors[mask]), kind="stable")
        indices: np.ndarray = np.flatnonzero(mask)[order]
        return indices

    def list_point_numbers(self, mask: np.ndarray) -> list[int]:
        """Return up to `MAX_LISTED_POINTS` numbers of the points in `mask`, by decreasing absolute error."""
        return [int(self.point_numbers[index]) for index in self._sort_by_error(mask)[:MAX_LISTED_POINTS]]

    def format_errors(self, mask: np.ndarray, metres_per_unit: float) -> str:
        """Return the names and errors of the worst points in `mask`.

        `metres_per_unit` converts the errors to metres.
        """
        indices, errors = self._sort_by_error(mask), self.scores.errors * metres_per_unit
        return format_name_list(
            [f"{self.get_name(self.point_numbers[index])} ({errors[index]:+.2f} m)" for index in indices]
        )


def evaluate_asprs(
    eligible: EligiblePoints | None, metres_per_unit: float, class_cm: float, check_error: float
) -> dict[str, Any]:
    """Return the verdict on the RMSE of `eligible`, for the ASPRS vertical class of `class_cm` centimetres.

    `check_error`, the RMSE of the check points themselves in z units, is added in quadrature.
    `get_metre_factors` is the z unit's length. `eligible` is None if there are no check points.
    """
    verdict: dict[str, Any] = {"standard": f"ASPRS {class_cm:g} cm vertical class", "rmse_cm": None}
    if eligible is None:
        return _mark_untested(verdict, NO_CHECK_POINTS_TEXT)
    scores, cm_per_unit, notes = eligible.scores, 100 * metres_per_unit, []
    if len(scores.errors):
        verdict["rmse_cm"] = rmse = math.hypot(scores.rmse, check_error) * cm_per_unit
    if reason := eligible.describe_shortage(ASPRS_MIN_POINTS, "Edition 2 of the standard asks for"):
        return _mark_untested(verdict, reason)
    if rmse <= class_cm and check_error * cm_per_unit > ASPRS_MAX_CHECK_ERROR * class_cm:
        check_error_text = f"{check_error * cm_per_unit:.3g} cm"
        return _mark_untested(
            verdict, f"Check points must be twice as accurate as the class, and these are {check_error_text}."
        )
    if abs(bias := scores.compute_mean(scores.errors) * cm_per_unit) > ASPRS_MAX_BIAS * class_cm:
        notes.append(f"The bias of {bias:+.3g} cm is over a quarter of the class, and should be explained.")
    if (is_large := np.abs(scores.errors) * cm_per_unit > ASPRS_MAX_POINT_ERROR * class_cm).any():
        error_list = eligible.format_errors(is_large, metres_per_unit)
        notes.append(f"Errors over three times the class should be explained: {error_list}.")
    points = format_count(len(scores.errors), "check point") + " on open ground" * eligible.has_cover
    finding = f"RMSE {rmse:.3g} cm at {points}, where the limit is {class_cm:g} cm."
    return _mark_tested(
        verdict, finding, notes, eligible.list_point_numbers(is_large), passed=rmse <= class_cm
    )


def evaluate_iho(
    eligible: EligiblePoints | None, metres_per_unit: float, up: int, order: str
) -> dict[str, Any]:
    """Return the verdict on the errors of `eligible`, against the depth-dependent limit of the S-44 `order`.

    A point above the datum has the limit of depth 0. `get_metre_factors` is the z unit's length, and `up` is
    1 for heights or -1 for depths. `eligible` is None if there are no check points.
    """
    verdict: dict[str, Any] = {"standard": f"IHO S-44 order {order}", "within_limit": None}
    if eligible is None:
        return _mark_untested(verdict, NO_CHECK_POINTS_TEXT)
    if reason := eligible.describe_shortage(IHO_MIN_POINTS, f"A share of {IHO_CONFIDENCE:.0%} takes"):
        return _mark_untested(verdict, reason)
    scores, notes = eligible.scores, []
    (a, b), depths = IHO_ORDERS[order], np.maximum(-up * metres_per_unit * scores.heights, 0)
    exceeds_limit = np.abs(scores.errors) * metres_per_unit > np.hypot(a, b * depths)
    fraction_within = scores.compute_mean(~exceeds_limit)
    if exceeds_limit.any():
        notes.append(f"Beyond the limit: {eligible.format_errors(exceeds_limit, metres_per_unit)}.")
    if not depths.any():
        notes.append("No check point is below the datum, so all were given the limit of depth 0.")
    finding = (
        f"{np.sum(~exceeds_limit):,} of {format_count(len(exceeds_limit), 'check point')} "
        f"({fraction_within:.1%}) are within the vertical limit, where {IHO_CONFIDENCE:.0%} must be."
    )
    verdict["within_limit"] = fraction_within
    return _mark_tested(
        verdict,
        finding,
        notes,
        eligible.list_point_numbers(exceeds_limit),
        passed=fraction_within >= IHO_CONFIDENCE,
    )


def _mark_tested(
    verdict: dict[str, Any], finding: str, notes: list[str], large_error_numbers: list[int], *, passed: bool
) -> dict[str, Any]:
    return verdict | {
        "passed": passed,
        "reason": None,
        "finding": finding,
        "notes": notes,
        "large_errors": large_error_numbers,
    }


def _mark_untested(verdict: dict[str, Any], reason: str) -> dict[str, Any]:
    return verdict | {"passed": None, "reason": reason, "finding": reason, "notes": [], "large_errors": []}
