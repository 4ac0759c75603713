"""Writing a store's surface as a raster."""

from pathlib import Path
from typing import Any

from pipeline.products.rasters.layers import LAYERS, list_available_layers
from pipeline.products.rasters.product import Product
from pipeline.products.rasters.writing import plan_raster_output, write_product
from pipeline.products.summary import describe_grid, describe_store
from pipeline.runtime.engine import Engine
from pipeline.runtime.progress import SILENT, Progress
from pipeline.settings import Settings
from pipeline.store.store import Store
from pipeline.surface.model import Model
from pipeline.workflows.reservation import (
    reserve_workflow_paths,
)
from pipeline.workflows.view import open_scratch_factory, plan_view


def export_raster(
    store: Store, output: Path, settings: Settings, progress: Progress = SILENT
) -> dict[str, Any]:
    """Write the surface of `store` to the raster `output`, and return the summary of both."""
    with (
        reserve_workflow_paths(settings, [store.files.root], [plan_raster_output(output, settings)]),
        Engine.start(settings, progress, store.manifest.points) as engine,
    ):
        return describe_store(store) | write_raster(engine, store, output, settings)


def write_raster(engine: Engine, store: Store, output: Path, settings: Settings) -> dict[str, Any]:
    """Write `output` on a running `engine`, and return the summary's `grid` and any `volume`."""
    suffix, default_layers = output.suffix.lower(), ["elevation"]
    if suffix in (".zarr", ".nc"):
        standard_layers = [
            name for name in list_available_layers(Model.from_store(store)) if LAYERS[name].is_default
        ]
        default_layers = ["elevation", "significant"] if settings.minus else standard_layers
    with open_scratch_factory(output, settings) as create_scratch:
        gridder, tags = plan_view(store, settings, engine, create_scratch)
        product = Product.from_gridder(gridder, settings.layers or default_layers, tags, settings.nodata)
        written = write_product(engine, gridder, product, output, settings)
    summary = {"grid": written | describe_grid(gridder) | {"clipped": bool(settings.clip)}}
    return summary | ({"volume": tags} if settings.minus else {})
