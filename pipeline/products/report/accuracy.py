"""The report's verdicts, and its sections on errors and check points."""

from collections.abc import Iterator

from pipeline.change.kernels.significance import SIGNIFICANCE_PARAMETERS
from pipeline.errors import format_count
from pipeline.products.report import markup
from pipeline.products.report.figures import Marker, draw_histogram
from pipeline.products.uncertainty.error_model import MIN_ERROR_COUNT
from pipeline.products.validation.check_points import OPEN, UNKNOWN, VEGETATED
from pipeline.products.validation.residuals import (
    COVER_LABELS,
    EXCLUSION_LABELS,
    EXPORT_TOLERANCE,
    SCORED,
    VERDICT_LABELS,
    Residuals,
    Scores,
    ValidationResult,
    format_exclusions,
    generate_notes,
    list_groups,
)

VERDICT_CSS_CLASSES = {True: "pass", False: "fail", None: "untested"}
STATISTIC_LABELS = {"bias": "Bias", "rmse": "RMSE", "nmad": "NMAD", "p95": "95th percentile"}
SIGN_CONVENTION_TEXT = "An error is the surface minus the point, so it is positive where the surface is {}."
STATISTICS_TEXT = (
    "The bias is the mean error, and the RMSE is the root of the mean squared error. "
    "The NMAD is a spread that a few large errors do not change."
)
VERDICT_SCOPE_TEXT = "Only the vertical limit was tested, and not a standard's other requirements."


def render_verdicts(result: ValidationResult, unit: str) -> str:
    """Return HTML for the verdicts of `result`, or else for its RMSE. `unit` is the z unit's name."""
    boxes = [
        markup.render_verdict(
            VERDICT_CSS_CLASSES[verdict["passed"]],
            VERDICT_LABELS[verdict["passed"]],
            verdict["standard"],
            [verdict["finding"], *verdict["notes"]],
        )
        for verdict in result["standards"]
    ]
    if _has_verdict(result):
        return "".join(boxes)
    if "rmse" not in result:
        return "".join(boxes) or markup.render_verdict(
            "untested", "Not tested", "no check points were given", []
        )
    statistics = result.get(OPEN) or result
    rmse_text = f"RMSE {statistics['rmse']:.3f} {unit}"
    if result["method"] == "check points":
        points = format_count(statistics["count"], "independent check point") + " on open ground" * (
            statistics is not result
        )
        bias, p95 = f"{statistics['bias']:+.3f} {unit}", f"{statistics['p95']:.3f} {unit}"
        spread = f"The bias is {bias}, and 95% of the errors are within {p95}."
        return "".join(boxes) + markup.render_verdict("", "Accuracy", f"{rmse_text} at {points}", [spread])
    caution = (
        "No independent check points were used, so an error that the whole survey shares would not show."
    )
    return "".join(boxes) + markup.render_verdict(
        "", "Internal consistency", f"{rmse_text} by cross-validation", [caution]
    )


def render_errors_section(
    result: ValidationResult, scores: Scores, residuals: Residuals | None, unit: str, up: int
) -> str:
    """Return HTML for the statistics of `result` and a histogram of `scores`.

    `residuals` is None for cross-validation. `unit` is the z unit's name, and `up` is 1 for heights or -1 for
    depths.
    """
    rows = [
        [
            label,
            f"{group['count']:,}",
            *(f"{group[key]:{'+' * (key == 'bias')}.3f}" for key in STATISTIC_LABELS),
        ]
        for label, group in list_groups(result)
    ]
    headings = ["Scored on", "Points", *(f"{name} ({unit})" for name in STATISTIC_LABELS.values())]
    scores_by_label = {"": scores}
    if residuals and any(residuals.check_points.cover):
        indices_by_cover = {
            COVER_LABELS[OPEN]: residuals.open_ground_indices,
            COVER_LABELS[VEGETATED]: residuals.find_scored_indices(VEGETATED),
        }
        indices_by_cover["Cover not known"] = residuals.find_scored_indices(UNKNOWN)
        scores_by_label = {
            label: residuals.select_scores(indices)
            for label, indices in indices_by_cover.items()
            if len(indices)
        }
    png, is_clipped = draw_histogram(scores_by_label, f"Surface minus point ({unit})")
    caption = "At the check points." if residuals else "At single points that were held out of the fit."
    caption += " The outer bars take in all the errors beyond them." * is_clipped
    return (
        markup.render_table(headings, rows, range(1, 6))
        + markup.render_paragraph(
            SIGN_CONVENTION_TEXT.format("higher" if up > 0 else "deeper"),
            STATISTICS_TEXT,
            *_generate_remarks(result),
        )
        + markup.render_figures([markup.CaptionedImage("Errors", caption, png)], is_main=True)
    )


def _generate_remarks(result: ValidationResult) -> Iterator[str]:
    if result["method"] != "check points":
        yield "Single held-out points show the error between neighbours, and blocks show it across gaps."
    if result.get(VEGETATED):
        yield "Vegetated ground is reported, but does not count towards a verdict."
    if result["left_out"]:
        yield f"Not scored: {format_exclusions(result)}."
    yield from generate_notes(result)
    if _has_verdict(result):
        yield VERDICT_SCOPE_TEXT


def render_check_points_section(result: ValidationResult, map_unit: str, unit: str) -> str:
    """Return an HTML table of the check points in `result`, or "" if it has none.

    `map_unit` and `unit` are the names of the horizontal and z units.
    """
    if not (points := result.get("points")):
        return ""
    has_cover, large_indices = any(point["cover"] for point in points), _find_large_errors(result)
    headings = [
        "Name",
        f"X ({map_unit})",
        f"Y ({map_unit})",
        *(f"{label} ({unit})" for label in ("Measured", "Surface", "Error")),
    ]
    formats = {"x": ".2f", "y": ".2f", "z": ".3f", "surface": ".3f", "error": "+.3f"}
    rows = [
        [
            point["name"],
            *(
                "" if point[key] is None else format(point[key], format_spec)
                for key, format_spec in formats.items()
            ),
            *[point["cover"] or ""] * has_cover,
            "large error" * (index in large_indices)
            if point["status"] == SCORED
            else f"not scored: {EXCLUSION_LABELS.get(point['status'], point['status'])}",
        ]
        for index, point in enumerate(points)
    ]
    rule = (
        "noted in the verdict"
        if _has_verdict(result)
        else f"over {SIGNIFICANCE_PARAMETERS.single_threshold:g} times the NMAD, besides the bias"
    )
    total_count = result["count"] + sum(result["left_out"].values())
    return markup.render_paragraph(
        f"These are the {len(points):,} of {total_count:,} with the largest errors."
        * (total_count > len(points)),
        f"Errors are marked as large if they are {rule}." * bool(large_indices),
    ) + markup.render_table([*headings, *["Cover"] * has_cover, "Remark"], rows, range(1, 6), large_indices)


def build_markers(result: ValidationResult) -> list[Marker]:
    """Return a map marker for each check point in `result`, with the largest errors first."""
    points, large_indices, markers = result.get("points", []), _find_large_errors(result), []
    for index in sorted(
        range(len(points)), key=lambda index: (index not in large_indices, -abs(points[index]["error"] or 0))
    ):
        point = points[index]
        kind = "In vegetation" if point["cover"] == VEGETATED else "Check point"
        kind = (
            "Large error" if index in large_indices else kind if point["status"] == SCORED else "Not scored"
        )
        if point["x"] is not None and point["y"] is not None:
            # The map's font has Latin, Greek and Cyrillic letters. The table has every name in full.
            label = "".join(
                character if character.isprintable() and ord(character) < 0x500 else "·"
                for character in point["name"]
            )
            markers.append(Marker(point["x"], point["y"], label, kind))
    return markers


def _has_verdict(result: ValidationResult) -> bool:
    return any(verdict["passed"] is not None for verdict in result["standards"])


def _find_large_errors(result: ValidationResult) -> set[int]:
    """Return the indices in `result["points"]` of the errors that a verdict lists, or else of outliers."""
    points = result.get("points", ())
    if _has_verdict(result):
        point_numbers = {
            point_number for verdict in result["standards"] for point_number in verdict["large_errors"]
        }
        return {index for index, point in enumerate(points) if point["number"] in point_numbers}
    large_indices = set()
    for index, point in enumerate(points):
        statistics = result.get(point["cover"]) or result
        limit = max(SIGNIFICANCE_PARAMETERS.single_threshold * statistics["nmad"], EXPORT_TOLERANCE) + abs(
            statistics["bias"]
        )
        if statistics["count"] >= MIN_ERROR_COUNT and abs(point["error"] or 0) > limit:
            large_indices.add(index)
    return large_indices
