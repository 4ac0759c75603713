"""Planning which surface an output shows, for files, for xarray and for heights at points alike."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
lazy import xarray as xr

from pipeline.errors import TerrafitError, emit_notice, format_name_list
from pipeline.paths.outputs import get_draft_prefix, locate_output
from pipeline.products.prediction import Predictor
from pipeline.products.provenance import build_provenance_tags
from pipeline.products.rasters.gridder import Gridder
from pipeline.products.rasters.layers import list_available_layers
from pipeline.runtime.engine import Engine
from pipeline.runtime.progress import SILENT
from pipeline.settings import GridSettings, Settings
from pipeline.settings.outputs import RATE_LAYERS, ArrayRaster
from pipeline.spatial.boxes import Box
from pipeline.store.files import Files
from pipeline.store.store import Store
from pipeline.surface.model import Model
from pipeline.workflows.surveys import select_surveys_as_of
lazy from pipeline.formats.labelled_arrays import find_axes
lazy from pipeline.products.rasters.dataset import (
    HISTORY_VARIABLE,
    Chunks,
    EpochHistory,
    build_lazy_dataset,
    chunk_dataset,
    match_template,
)
lazy from pipeline.products.volumes.comparison import ChangePredictor
lazy from pipeline.surface.epochs import fit_subset, group_by_epoch, select_epoch_parameters, select_surveys
lazy from pipeline.workflows.volume import compare_full_extent, plan_change_map


def plan_view(
    store: Store,
    settings: Settings,
    engine: Engine | None = None,
    create_scratch: Callable[[], Files] = Files.create_temporary,
) -> tuple[Gridder, dict[str, Any]]:
    """Return the gridder and the metadata of an output of `store`.

    A surface that --as-of, --minus or a rate requires is fitted on `engine`, into a store from
    `create_scratch`.
    """
    # Every view lies on the whole store's grid, so that they can be compared.
    gridder = Gridder.plan(Model.from_store(store), store.manifest, settings.resolution, settings)
    view = gridder.layout.view
    if RATE_LAYERS.intersection(settings.layers or ()):
        with _ensure_engine(engine, gridder.model, settings) as active_engine:
            gridder = replace(gridder, epochs=_fit_epochs(active_engine, gridder, settings, create_scratch))
    if not (settings.as_of or settings.minus):
        return gridder, build_provenance_tags(store.manifest, gridder.max_gap, view, settings)

    visible_manifest = select_surveys(store.manifest, select_surveys_as_of(store.manifest, settings.as_of))
    tags = build_provenance_tags(visible_manifest, gridder.max_gap, view, settings) | {
        "as_of": settings.as_of,
        "minus": settings.minus and str(settings.minus),
    }
    with _ensure_engine(engine, gridder.model, settings) as active_engine:
        if settings.minus:
            gridder, volumes = plan_change_map(active_engine, gridder, settings, create_scratch)
            return gridder, tags | volumes
        model = _fit_as_of(
            active_engine,
            gridder.model,
            settings,
            view.convert_box_to_store(gridder.raster.bounds),
            create_scratch(),
        )
    as_of = Gridder.from_layout(model, gridder.layout, settings.max_gap, shoal_safe=settings.shoal_safe)
    return replace(as_of, epochs=gridder.epochs), tags


def create_predictor(store_model: Model, settings: Settings) -> Predictor:
    """Return a predictor of the surface that a grid of `store_model` with these `settings` would show."""
    model = store_model
    clip_layout = (
        Gridder.plan(store_model, store_model.manifest, settings.resolution, settings).layout
        if settings.clip
        else None
    )
    if settings.minus:
        with _ensure_engine(None, store_model, settings) as engine:
            return ChangePredictor(compare_full_extent(engine, store_model, settings), clip_layout)
    if settings.as_of:
        with _ensure_engine(None, store_model, settings) as engine:
            model = _fit_as_of(engine, store_model, settings, None, Files.create_temporary())
    if not settings.shoal_safe:
        return Predictor(model, settings.max_gap, clip_layout=clip_layout)
    # Query points are in the store's coordinate system, whatever the layout of its grids.
    grid_settings = GridSettings.model_validate({"shoal_safe": True})
    gridder = Gridder.plan(
        store_model, store_model.manifest, None if settings.to_crs else settings.resolution, grid_settings
    )
    return Predictor(model, settings.max_gap, replace(gridder, model=model), clip_layout)


def select_chunks(settings: Settings) -> Chunks | None:
    """Return the default chunks of a Dataset, which follow any arrays in `settings`, as arithmetic would.

    They are those of a template, or None if all the arrays are in memory.
    """
    arrays = [value.data for value in (settings.like, settings.minus) if isinstance(value, ArrayRaster)]
    if arrays and not any(array.chunksizes for array in arrays):
        return None
    if not isinstance(settings.like, ArrayRaster):
        return {}
    sizes = settings.like.data.chunksizes
    return {axis: sizes[axis] for axis in find_axes(settings.like.data, "like") if axis in sizes}


def open_view(store: Store, settings: Settings, chunks: Chunks | None = None) -> xr.Dataset:
    """Return a lazy Dataset of `store`, backed by Dask arrays if `chunks` are given.

    With several epochs and no choice of layers, it includes their history.
    """
    requested_layers = settings.layers
    layers = [name for name in requested_layers or () if name != HISTORY_VARIABLE]
    gridder, tags = plan_view(store, settings.model_copy(update={"layers": tuple(layers) or None}))
    history = EpochHistory.from_gridder(gridder, Model.from_store(store), settings.max_gap)
    if not requested_layers:
        layers = list_available_layers(gridder.model) + ["significant"] * bool(settings.minus)
    has_history = (
        HISTORY_VARIABLE in requested_layers
        if requested_layers
        else len(history.epochs) > 1 and not settings.minus
    )
    dataset = build_lazy_dataset(gridder, layers, tags, history if has_history else None)
    if isinstance(settings.like, ArrayRaster):
        dataset = match_template(dataset, settings.like.data)
    return dataset if chunks is None else chunk_dataset(dataset, gridder, chunks)


@contextmanager
def open_scratch_factory(output: Path | None, settings: Settings) -> Iterator[Callable[[], Files]]:
    """Yield a function that creates scratch stores, which are deleted when the block ends.

    They lie beside `output`. Without one they lie in the working directory if the workers are remote, since
    those may not share the temporary directory.
    """
    anchor_path = output or (Path("terrafit") if settings.has_remote_workers else None)
    parent = anchor_path and locate_output(anchor_path).absolute().parent
    with ExitStack() as stack:

        def create_scratch() -> Files:
            files = Files.create_temporary(
                parent, get_draft_prefix(anchor_path.name) if anchor_path else "terrafit-"
            )
            stack.callback(files.remove, "")
            return files

        yield create_scratch


def _fit_epochs(
    engine: Engine, gridder: Gridder, settings: Settings, create_scratch: Callable[[], Files]
) -> tuple[tuple[float, Gridder], ...]:
    """Fit each dated epoch alone under the raster of `gridder`, and return it with its time in years."""
    store_model, layout = gridder.model, gridder.layout
    surveys = select_surveys_as_of(store_model.manifest, settings.as_of)
    if len(epochs := group_by_epoch([survey for survey in surveys if survey.date])) < 2:
        raise TerrafitError(
            f"A rate needs surveys of at least two dates, and there are surveys of {len(epochs)}. Give each "
            "survey a --date when it is added."
        )
    if undated := [repr(survey.name) for survey in surveys if not survey.date]:
        emit_notice(f"The rate leaves out the surveys without a date: {format_name_list(undated)}.")
    box = layout.view.convert_box_to_store(layout.raster.bounds)
    results = []
    for epoch in epochs:
        if box.intersects(np.array([survey.extent for survey in epoch])).any():
            manifest = select_epoch_parameters(engine, store_model, epoch)
            model = fit_subset(engine, store_model, manifest, box, create_scratch())
            year = (datetime.fromisoformat(str(epoch[0].date)) - datetime.min) / timedelta(days=365.25)
            results.append((year, Gridder.from_layout(model, layout, settings.max_gap)))
    return tuple(results)


def _fit_as_of(
    engine: Engine, store_model: Model, settings: Settings, region: Box | None, scratch: Files
) -> Model:
    manifest = select_surveys(
        store_model.manifest, select_surveys_as_of(store_model.manifest, settings.as_of)
    )
    return fit_subset(engine, store_model, manifest, region, scratch)


def _ensure_engine(
    engine: Engine | None, store_model: Model, settings: Settings
) -> AbstractContextManager[Engine]:
    return nullcontext(engine) if engine else Engine.start(settings, SILENT, store_model.manifest.points)
