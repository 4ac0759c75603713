"""Writing an HTML report on a store's surface and its accuracy."""

from itertools import pairwise
from pathlib import Path
from typing import Any

from pipeline.paths.outputs import locate_output, open_draft
from pipeline.paths.reservation import plan_file
from pipeline.products.lines import list_lines
from pipeline.products.rasters.gridder import Gridder
from pipeline.products.report import accuracy, markup, sections
from pipeline.products.report.maps import ReportMaps
from pipeline.products.report.overview import compute_layers, compute_overview, plan_map
from pipeline.products.report.sections import VolumeChanges, render_changes_section
from pipeline.products.summary import describe_store
from pipeline.products.summary_text import get_height_unit, get_length_unit
from pipeline.products.volumes.comparison import ChangeGridder
from pipeline.runtime.engine import Engine
from pipeline.runtime.progress import SILENT, Progress
from pipeline.settings import Settings
from pipeline.settings.job import REPORT_SUFFIXES
from pipeline.spatial.boxes import Box
from pipeline.store.store import Store
from pipeline.store.survey import Survey
from pipeline.surface.epochs import group_by_epoch
from pipeline.surface.model import Model
from pipeline.workflows.reservation import (
    list_source_files,
    reserve_workflow_paths,
)
from pipeline.workflows.validate import (
    AccuracyTest,
    Assessment,
    TooFewPointsError,
    assess_accuracy,
    evaluate_standards,
)
from pipeline.workflows.view import open_scratch_factory
from pipeline.workflows.volume import NoOverlapError, compute_volumes, plan_change_map

MAP_CELL_COUNT = 800  # Along the longer side.
MAX_EPOCH_PAIRS = 4  # Each pair of consecutive epochs takes two fits.


def export_report(
    store: Store, output: Path, test: AccuracyTest, settings: Settings, progress: Progress = SILENT
) -> dict[str, Any]:
    """Write the report on `store` and `test` to `output`. Return its path, its verdicts and its volumes."""
    inputs = [store.files.root, *list_source_files(test.open_sources(settings))]
    with reserve_workflow_paths(settings, inputs, [plan_file(output, REPORT_SUFFIXES)]):
        return _write_report(store, output, test, settings, progress)


def _write_report(
    store: Store, output: Path, test: AccuracyTest, settings: Settings, progress: Progress
) -> dict[str, Any]:
    model, summary = Model.from_store(store), describe_store(store)
    gridder = plan_map(model, MAP_CELL_COUNT, model.frame.point_spacing / 4, settings.bounds)
    polygon_rows = _compute_polygon_volumes(store, settings, progress)
    with Engine.start(settings, progress, model.manifest.points) as engine:
        engine.require_shared_store(store.files)
        result, scores, residuals = _try_assess(engine, model, test, settings)
        changes = _compute_changes(engine, gridder, settings, output)
        maps = ReportMaps(gridder, compute_overview(engine, gridder), summary)
    changes, unit = changes._replace(rows=[*changes.rows, *polygon_rows]), get_height_unit(summary)
    unit = result.get("z_unit") or unit
    opening = (
        accuracy.render_verdicts(result, unit)
        + markup.render_figures([maps.draw_relief(accuracy.build_markers(result))], is_main=True)
        + markup.render_properties(sections.list_main_properties(maps))
    )
    html_by_heading = {
        "Volumes and change": render_changes_section(changes, maps),
        "Accuracy": accuracy.render_errors_section(
            result, scores[result["method"]], residuals, unit, gridder.reference.up_sign
        )
        if scores
        else "",
        "Coverage": markup.render_figures(maps.draw_coverage_maps()),
        "Flattened water": sections.render_water_section(summary),
        "Surveys": sections.render_surveys_section(summary),
        "Lines": sections.render_lines_section(list_lines(store.files, model.manifest), summary),
        "Method": sections.render_method_section(model, summary),
        "What the fit chose": sections.render_fit_section(maps),
        "Check points": accuracy.render_check_points_section(result, get_length_unit(summary), unit),
    }
    # A temporary store's name means nothing.
    title = str(test.title or "Surface report" + f": {store.files.root.name}" * store.files.durable)
    with open_draft(output) as draft:
        draft.write_text(
            markup.render_page(title, sections.format_subtitle(summary), opening, html_by_heading),
            encoding="utf-8",
        )
    return {"path": str(locate_output(output)), "standards": result["standards"], "volumes": changes.rows}


def _try_assess(engine: Engine, model: Model, test: AccuracyTest, settings: Settings) -> Assessment:
    """Assess the surface, or return only the verdicts if it cannot be cross-validated."""
    try:
        if test.has_check_points or model.basis.supports_holdout_fits:
            return assess_accuracy(engine, model, test, settings)
    except TooFewPointsError:
        pass
    return Assessment({"standards": evaluate_standards(model, test, settings, None)}, {}, None)


def _list_comparisons(model: Model, settings: Settings) -> list[tuple[str, Settings]]:
    """Return each comparison's title and settings: --minus, or else the first epoch and the latest pairs."""
    if settings.minus:
        return [(f"Over the base {sections.redact_path(settings.minus)}", settings)]
    epochs = group_by_epoch(model.manifest.sort_surveys_by_date())
    if not (epoch_pairs := list(pairwise(epochs))[-MAX_EPOCH_PAIRS:]):
        return []
    return [
        (
            f"From {_get_epoch_name(earlier)} to {_get_epoch_name(later)}",
            settings.replace(minus=earlier[-1].name, as_of=later[-1].name),
        )
        for earlier, later in [(epochs[0], epochs[-1])] + epoch_pairs * (len(epochs) > 2)
    ]


def _compute_changes(engine: Engine, gridder: Gridder, settings: Settings, output: Path) -> VolumeChanges:
    rows, grid, comparisons = [], None, _list_comparisons(gridder.model, settings)
    # The map ends at the outermost points, and `terrafit volume` reaches a little beyond them.
    box = Box(*gridder.model.manifest.extent)
    volume_gridder = (
        gridder
        if settings.bounds
        else plan_map(gridder.model, MAP_CELL_COUNT, 0, box.buffer(box.longer_side / 10))
    )
    for name, comparison_settings in comparisons:
        with open_scratch_factory(output, settings) as create_scratch:
            try:
                change, totals = plan_change_map(engine, volume_gridder, comparison_settings, create_scratch)
            except NoOverlapError:
                if settings.minus:
                    raise
                continue
            rows.append({"name": name} | totals)
            if grid is None:
                map_gridder = ChangeGridder.from_gridder(gridder, change.comparison)
                grid = compute_layers(engine, map_gridder, ["elevation"])["elevation"]
    has_no_overlap = bool(comparisons) and not rows
    return VolumeChanges(
        rows, grid, "The surveys compared have no measured ground in common." * has_no_overlap
    )


def _compute_polygon_volumes(store: Store, settings: Settings, progress: Progress) -> list[dict[str, Any]]:
    """Return the first comparison's volumes in each polygon of --clip."""
    if not settings.clip:
        return []
    _, first_settings = next(iter(_list_comparisons(Model.from_store(store), settings)), ("", settings))
    rows = compute_volumes(store, first_settings, None, progress)
    return [
        row | {"name": f"In {row['name']}", "compared_area": row["area"] * row["measured"]} for row in rows
    ]


def _get_epoch_name(epoch: list[Survey]) -> str:
    return epoch[0].name if len(epoch) == 1 else str(epoch[0].date)[:10]
