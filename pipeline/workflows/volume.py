"""Cut, fill and net volume in polygons, or over all the ground that was compared."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import shapely

from pipeline.errors import TerrafitError, emit_notice, format_name_list
from pipeline.products.provenance import build_provenance_tags, plan_csv_output, write_provenance_sidecar
from pipeline.products.rasters.gridder import Gridder
from pipeline.products.volumes.bases import Site, Toe, ToeSet
from pipeline.products.volumes.comparison import ChangeGridder, Comparison
from pipeline.products.volumes.sides import MIN_UNCOVERED_FRACTION
from pipeline.products.volumes.sites import build_output_sites, cluster_by_distance, read_sites
from pipeline.products.volumes.sums import (
    Volume,
    build_volume_rows,
    build_volume_tags,
    compute_site_volumes,
    create_unmeasured_volume,
    write_table,
)
from pipeline.runtime.engine import Engine
from pipeline.runtime.progress import SILENT, Progress
from pipeline.settings import Settings
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.store.files import Files
from pipeline.store.store import Store
from pipeline.surface.model import Model
from pipeline.workflows.comparison import LOWEST, ComparisonRequest
from pipeline.workflows.reservation import (
    list_dataset_files,
    reserve_workflow_paths,
)
from pipeline.workflows.view import open_scratch_factory

OVERALL_ROW_NAME = "all"  # The name of the only row when there are no polygons.


class NoOverlapError(TerrafitError):
    """A surface and a base that do not overlap."""


def compute_volumes(
    store: Store,
    settings: Settings,
    output: Path | None = None,
    progress: Progress = SILENT,
    polygons: Any = None,
) -> list[dict[str, Any]]:
    """Return a row for each polygon, or one for the whole overlap, and write them to any CSV `output`.

    `polygons` replace --clip, and may be in memory. The store is only read.
    """
    polygons = settings.clip if polygons is None else polygons
    inputs = [
        store.files.root,
        *(list_dataset_files(str(polygons)) if isinstance(polygons, str | Path) else []),
    ]
    with reserve_workflow_paths(settings, inputs, [plan_csv_output(output)] if output else []):
        table = _compute_table(store, settings, output, progress, polygons)
        if output:
            write_table(output, table)
            tags = build_provenance_tags(store.manifest, settings=settings)
            write_provenance_sidecar(output, tags | {"as_of": settings.as_of, "minus": settings.minus})
    return table


def _compute_table(
    store: Store, settings: Settings, output: Path | None, progress: Progress, polygons: Any
) -> list[dict[str, Any]]:
    has_polygons = polygons is not None
    request, manifest = (
        ComparisonRequest.from_settings(Model.from_store(store), settings, has_polygons=has_polygons),
        store.manifest,
    )
    sites = read_sites(polygons, manifest.crs) if has_polygons else [Site(OVERALL_ROW_NAME, None)]
    site_volumes = [create_unmeasured_volume(site, manifest.crs) for site in sites]
    point_count = (
        request.estimate_point_count(shapely.bounds([site.polygon for site in sites]))
        if has_polygons
        else manifest.points
    )
    with Engine.start(settings, progress, point_count) as engine:
        for indices in (
            cluster_by_distance([site.polygon for site in sites], request.margin) if has_polygons else [[0]]
        ):
            cluster_sites = [sites[index] for index in indices]
            box = (
                Box(*shapely.total_bounds([site.polygon for site in cluster_sites]))
                if has_polygons
                else UNBOUNDED_BOX
            )
            with open_scratch_factory(output, settings) as create_scratch:
                if comparison := request.compare(engine, box, create_scratch):
                    _, _, rows = _measure_sites(engine, request, comparison, cluster_sites, create_scratch)
                    for index, row in zip(indices, rows, strict=True):
                        site_volumes[index] = row
    if not any(row.measured for row in site_volumes):
        raise _create_overlap_error(settings)
    _report_unmeasured(site_volumes)
    return build_volume_rows(site_volumes, manifest.crs)


def plan_change_map(
    engine: Engine, gridder: Gridder, settings: Settings, create_scratch: Callable[[], Files]
) -> tuple[ChangeGridder, dict[str, Any]]:
    """Return the gridder of a change map on the cells of `gridder`, and the volumes for its metadata."""
    request, layout = _create_map_request(gridder.model, settings), gridder.layout
    sites = build_output_sites(
        layout, gridder.model.manifest.crs, settings.clip if request.toe_kind else None
    )
    box = Box(*shapely.total_bounds([site.polygon for site in sites]))
    if not (comparison := request.compare(engine, box, create_scratch)):
        raise _create_overlap_error(settings)
    comparison, sites, rows = _measure_sites(engine, request, comparison, sites, create_scratch)
    if request.toe_kind:
        comparison = replace(comparison, base=ToeSet.from_sites(sites, comparison.raster.resolution))
    return ChangeGridder.from_gridder(gridder, comparison), build_volume_tags(rows, comparison.manifest.crs)


def compare_full_extent(engine: Engine, model: Model, settings: Settings) -> Comparison:
    """Return a comparison that covers all of `model`. Its scratch fits last as long as it does."""
    request = _create_map_request(model, settings)
    if not (comparison := request.compare(engine, UNBOUNDED_BOX, Files.create_temporary)):
        raise _create_overlap_error(settings)
    if request.toe_kind and settings.clip:
        sites = _attach_toes(request, comparison, read_sites(settings.clip, model.manifest.crs))
        return replace(comparison, base=ToeSet.from_sites(sites, comparison.raster.resolution))
    return comparison


def _create_map_request(model: Model, settings: Settings) -> ComparisonRequest:
    if settings.shoal_safe:
        raise TerrafitError("A difference has no shoal side. Leave out --shoal-safe or --minus.")
    return ComparisonRequest.from_settings(model, settings, has_polygons=bool(settings.clip))


def _measure_sites(
    engine: Engine,
    request: ComparisonRequest,
    comparison: Comparison,
    sites: list[Site],
    create_scratch: Callable[[], Files],
) -> tuple[Comparison, list[Site], list[Volume]]:
    comparison = replace(
        comparison, shared_errors=request.estimate_errors(engine, comparison, create_scratch)
    )
    if request.toe_kind:
        sites = _attach_toes(request, comparison, sites)
    return comparison, sites, compute_site_volumes(engine, comparison, sites)


def _attach_toes(request: ComparisonRequest, comparison: Comparison, sites: Sequence[Site]) -> list[Site]:
    toes = [Toe.from_polygon(site.polygon, comparison) for site in sites]
    if request.toe_kind == LOWEST:
        toes = [toe.flatten(comparison.manifest.reference.up_sign) for toe in toes]
    sites = [site._replace(toe=toe) for site, toe in zip(sites, toes, strict=True)]
    if partial_names := [
        site.name for site in sites if site.toe and site.toe.measured_fraction < 1 - MIN_UNCOVERED_FRACTION
    ]:
        emit_notice(
            f"The edge of {_format_names(partial_names)} leaves the measured ground. There the toe runs "
            "evenly between the nearest measured heights, and with none there is no volume."
        )
    return sites


def _report_unmeasured(rows: Sequence[Volume]) -> None:
    if partial_names := [row.name for row in rows if row.measured < 1 - MIN_UNCOVERED_FRACTION]:
        emit_notice(
            f"Part of {_format_names(partial_names)} was not measured. The volumes cover only the measured "
            "share."
        )


def _format_names(names: Sequence[str]) -> str:
    return format_name_list(list(map(repr, names)))


def _create_overlap_error(settings: Settings) -> NoOverlapError:
    return NoOverlapError(
        f"The surface and the base {settings.minus!r} have no measured ground in common here. "
        "Check where they and any polygons lie, and their coordinate systems."
    )
