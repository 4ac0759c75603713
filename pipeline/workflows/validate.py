"""Measuring the accuracy of a store's surface."""

import math
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.crs.systems import get_height_unit
from pipeline.errors import TerrafitError
from pipeline.formats import csv_output
from pipeline.formats.source import Source
from pipeline.paths.outputs import locate_output
from pipeline.products.provenance import build_provenance_tags, plan_csv_output, write_provenance_sidecar
from pipeline.products.uncertainty import holdout_fits
from pipeline.products.validation.check_points import (
    OPEN,
    UNKNOWN,
    VEGETATED,
    open_check_points,
    read_check_points,
)
from pipeline.products.validation.cross_validation import cross_validate
from pipeline.products.validation.residuals import Residuals, Scores, build_residual_columns
from pipeline.products.validation.standards import IHO_ORDERS, EligiblePoints, evaluate_asprs, evaluate_iho
from pipeline.runtime.engine import Engine
from pipeline.runtime.progress import SILENT, Progress
from pipeline.settings import Settings
from pipeline.store.reference import METRES_PER_Z_UNIT, find_z_unit
from pipeline.store.store import Store
from pipeline.surface.model import Model
from pipeline.workflows.reservation import (
    list_source_files,
    reserve_workflow_paths,
)

HOLD_OUTS = {"points": holdout_fits.hold_out_points, "blocks": holdout_fits.hold_out_blocks}


class TooFewPointsError(TerrafitError):
    """A surface that has too few points to hold some out."""


@dataclass(frozen=True)
class AccuracyTest:
    """What a surface is tested against. Without check points, it is cross-validated."""

    check_points: Any = ()  # Files, or anything else that `fit` takes.
    asprs: float | None = None  # A vertical class, in centimetres.
    iho: str | int | None = None  # An S-44 order.
    title: str | None = None  # The report's heading.

    def __post_init__(self) -> None:
        is_number = isinstance(self.asprs, Real) and not isinstance(self.asprs, bool)
        if self.asprs is not None and not (is_number and 0 < self.asprs < math.inf):
            raise TerrafitError(
                f"Cannot use {self.asprs!r} for --asprs. Give a class in centimetres, such as 10."
            )
        if self.iho is not None and self.order not in IHO_ORDERS:
            raise TerrafitError(f"S-44 has no order {self.iho!r}. The orders are {', '.join(IHO_ORDERS)}.")

    @property
    def order(self) -> str:
        """The S-44 order, as a key of IHO_ORDERS."""
        return str(self.iho).lower()

    @property
    def has_check_points(self) -> bool:
        """Whether check points were supplied."""
        check_points = self.check_points
        return bool(check_points) if isinstance(check_points, list | tuple) else check_points is not None

    def open_sources(self, settings: Settings) -> list[Source]:
        """Return the sources of the check points, if there are any. Only their headers are read."""
        return (
            [source for source, _ in open_check_points(self.check_points, settings)]
            if self.has_check_points
            else []
        )


class Assessment(NamedTuple):
    """The result of an accuracy test, with the scores and residuals behind it."""

    result: dict[str, Any]  # What `terrafit validate --json` prints.
    scores: dict[str, Scores]  # By method. The first gives the top level of `result`.
    residuals: Residuals | None  # None without check points.


def validate_surface(
    store: Store,
    test: AccuracyTest,
    settings: Settings,
    progress: Progress = SILENT,
    output: Path | None = None,
) -> dict[str, Any]:
    """Return the statistics and verdicts of `test` on `store`. Write each point's error to any `output`."""
    sources, outputs = test.open_sources(settings), [plan_csv_output(output)] if output else []
    with reserve_workflow_paths(settings, [store.files.root, *list_source_files(sources)], outputs):
        model = Model.from_store(store)
        with Engine.start(settings, progress, model.manifest.points) as engine:
            engine.require_shared_store(store.files)
            result, scores, residuals = assess_accuracy(engine, model, test, settings)
        if not output:
            return result
        held_out_tables = (
            build_residual_columns(
                method_scores.x,
                method_scores.y,
                method_scores.heights,
                method_scores.errors,
                method_scores.deviations,
            )
            | {"held_out": np.full(len(method_scores.x), method, object), "weight": method_scores.weights}
            for method, method_scores in scores.items()
            if len(method_scores.x)
        )
        csv_output.write_tables(output, [residuals.to_columns()] if residuals else held_out_tables)
        names = [source.name for source in sources]
        write_provenance_sidecar(
            output, build_provenance_tags(model.manifest, settings=settings) | {"check_points": names or None}
        )
    return result | {"path": str(locate_output(output))}


def assess_accuracy(engine: Engine, model: Model, test: AccuracyTest, settings: Settings) -> Assessment:
    """Score `model` at the check points of `test`, or by cross-validation, and judge it by the standards."""
    metres = get_metres_per_unit(model, test, settings)
    result, scores, residuals = (
        _assess_at_check_points(engine, model, test, settings)
        if test.has_check_points
        else _assess_by_cross_validation(engine, model)
    )
    result |= {
        "z_unit": metres and find_z_unit(metres),
        "standards": evaluate_standards(model, test, settings, residuals),
    }
    return Assessment(result, scores, residuals)


def get_metres_per_unit(model: Model, test: AccuracyTest, settings: Settings) -> float | None:
    """Return the height unit of `model` in metres, or None if it is unknown and `test` names no standard."""
    metres = get_height_unit(model.manifest.reference) or (
        METRES_PER_Z_UNIT[settings.z_unit] if settings.z_unit else None
    )
    if metres is None and (test.asprs or test.iho):
        raise TerrafitError(
            "The store does not state the unit of its heights, and a standard's limits are in metres. "
            "Give it with --z-unit."
        )
    return metres


def evaluate_standards(
    model: Model, test: AccuracyTest, settings: Settings, residuals: Residuals | None
) -> list[dict[str, Any]]:
    """Return a verdict for each standard in `test`. Only the `residuals` on open ground count."""
    metres, evidence, results = get_metres_per_unit(model, test, settings), None, []
    if residuals:
        rows = residuals.open_ground_indices
        evidence = EligiblePoints(
            residuals.select_scores(rows), rows + 1, residuals.get_name, any(residuals.check_points.cover)
        )
    if metres and test.asprs:
        results.append(evaluate_asprs(evidence, metres, test.asprs, settings.accuracy or 0.0))
    if metres and test.iho:
        results.append(evaluate_iho(evidence, metres, model.manifest.reference.up_sign, test.order))
    return results


def _assess_at_check_points(
    engine: Engine, model: Model, test: AccuracyTest, settings: Settings
) -> Assessment:
    inputs = open_check_points(test.check_points, settings)
    # A datum change is checked against this cell size.
    settings = settings.replace(resolution=model.frame.resolution)
    residuals = Residuals.from_check_points(
        engine, model, read_check_points(engine, inputs, settings, model.manifest.reference)
    )
    if not len(rows := residuals.find_scored_indices()):
        reasons = " and ".join(
            f"{count:,} are {reason}" for reason, count in residuals.exclusion_counts.items()
        )
        raise TerrafitError(
            f"No check point in {inputs[0][0].name} can be scored: {reasons}. Give independent points on the "
            "surface, with --crs if theirs differs, or give none to cross-validate."
        )
    scores = residuals.select_scores(rows)
    result = {"method": "check points", **scores.compute_statistics(), "left_out": residuals.exclusion_counts}
    for cover in (OPEN, VEGETATED):
        cover_rows = residuals.find_scored_indices(cover)
        result[cover] = residuals.select_scores(cover_rows).compute_statistics() if len(cover_rows) else None
    result |= {"unknown_cover": len(residuals.find_scored_indices(UNKNOWN)), "points": residuals.to_records()}
    return Assessment(result, {"check points": scores}, residuals)


def _assess_by_cross_validation(engine: Engine, model: Model) -> Assessment:
    scores = {method: cross_validate(engine, model, hold_out) for method, hold_out in HOLD_OUTS.items()}
    points, blocks = scores.values()
    if not len(points.errors):
        raise TooFewPointsError(
            f"{model.manifest.points} points are too few to cross-validate. Give check points."
        )
    result = {
        "method": "points",
        **points.compute_statistics(),
        "blocks": {"method": "blocks", **blocks.compute_statistics()} if len(blocks.errors) else None,
        "left_out": {"blunders": model.fit.blunders} if model.fit.blunders else {},
    }
    return Assessment(result, scores, None)
