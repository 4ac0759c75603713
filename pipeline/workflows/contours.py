"""Tracing a store's contours or its shorelines, into a file or a data frame."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

lazy from geopandas import GeoDataFrame

from pipeline.errors import emit_notice
from pipeline.paths.outputs import locate_output
from pipeline.products.contours.contourer import Contourer, ContourLevels
from pipeline.products.contours.features import (
    FIELD_TYPES,
    ContourFeatures,
    generate_contour_features,
    to_geodataframe,
)
from pipeline.products.provenance import build_provenance_tags
from pipeline.products.rasters.layout import check_layout_inputs
from pipeline.products.vector_files import FeatureLayer, plan_vector_output, write_features
from pipeline.runtime.engine import Engine
from pipeline.runtime.progress import SILENT, Progress
from pipeline.settings import Settings
from pipeline.store.store import Store
from pipeline.surface.model import Model
from pipeline.workflows.reservation import (
    reserve_workflow_paths,
)
from pipeline.workflows.view import open_scratch_factory, plan_view
lazy from pipeline.products.shorelines import WATER_FIELD_TYPES, generate_water_features

# The time to contour a fitted surface, as a fraction of a whole run on its points. It is an estimate, which
# only decides whether Dask is worth starting.
RELATIVE_COST = 0.25


def export_contours(
    store: Store, output: Path, settings: Settings, progress: Progress = SILENT
) -> dict[str, Any]:
    """Write the contours of `store` to `output`, and return its path, the line count and the metadata."""
    with (
        reserve_workflow_paths(settings, [store.files.root], [plan_vector_output(output)]),
        _trace_contours(store, settings, progress, output) as (batches, crs, tags),
    ):
        line_count = write_features(
            output, FeatureLayer("contours", "LineString Z", FIELD_TYPES, batches), crs, tags
        )
    if not line_count:
        emit_notice(
            f"The surface crosses none of the levels, so {output} has no lines. Give a smaller --interval."
        )
    return {"path": str(locate_output(output)), "lines": line_count, **tags}


def create_contour_frame(store: Store, settings: Settings) -> GeoDataFrame:
    """Return the contours of `store` as a GeoDataFrame."""
    with _trace_contours(store, settings, SILENT, None) as (batches, crs, tags):
        return to_geodataframe(batches, crs, tags)


def export_water(store: Store, output: Path, settings: Settings) -> dict[str, Any]:
    """Write the flattened water of `store` to `output` as 3-D polygons. Return its path and their count."""
    with reserve_workflow_paths(settings, [store.files.root], [plan_vector_output(output)]):
        model = Model.from_store(store)
        layer = FeatureLayer("water", "Polygon Z", WATER_FIELD_TYPES, generate_water_features(model))
        count = write_features(output, layer, model.manifest.crs, build_provenance_tags(model.manifest))
    if not count:
        emit_notice(f"The surface has no flattened water, so {output} has no polygons.")
    return {"path": str(locate_output(output)), "polygons": count}


@contextmanager
def _trace_contours(
    store: Store, settings: Settings, progress: Progress, output: Path | None
) -> Iterator[tuple[Iterator[ContourFeatures], str | None, dict[str, Any]]]:
    """Yield the batches of contours, their CRS and their metadata. Scratch files go beside any `output`."""
    ContourLevels.from_settings(settings)  # Invalid levels fail before any fit.
    check_layout_inputs(settings)
    point_count = store.manifest.points * (1 if settings.as_of or settings.minus else RELATIVE_COST)
    with (
        Engine.start(settings, progress, point_count) as engine,
        open_scratch_factory(output, settings) as create_scratch,
    ):
        engine.require_shared_store(store.files)
        gridder, tags = plan_view(store, settings, engine, create_scratch)
        contourer = Contourer.plan(gridder, settings)
        metadata = {name: value for name, value in (tags | contourer.tags).items() if value is not None}
        spool_directory = output.parent if output and isinstance(locate_output(output), Path) else None
        with closing(generate_contour_features(engine, contourer, spool_directory)) as batches:
            yield batches, gridder.reference.crs, metadata
