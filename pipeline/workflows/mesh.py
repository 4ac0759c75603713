"""Triangulating a store's surface, into a file or arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import TerrafitError, emit_notice
from pipeline.paths.outputs import locate_output
from pipeline.products.meshes.mesher import Mesh, Mesher
from pipeline.products.meshes.writing import MeshHeader, plan_mesh_output, write_mesh
from pipeline.products.rasters.layout import check_layout_inputs
from pipeline.runtime.engine import Engine
from pipeline.runtime.progress import SILENT, Progress
from pipeline.settings import Settings
from pipeline.store.store import Store
from pipeline.workflows.reservation import reserve_workflow_paths
from pipeline.workflows.view import open_scratch_factory, plan_view


def export_mesh(
    store: Store, output: Path, settings: Settings, progress: Progress = SILENT
) -> dict[str, Any]:
    """Write the mesh of `store` to `output`, and return its path, its size and the metadata."""
    with (
        reserve_workflow_paths(settings, [store.files.root], [plan_mesh_output(output)]),
        _triangulate_store(store, settings, progress, output) as (batches, header),
    ):
        counts = write_mesh(output, batches, header)
    return {"path": str(locate_output(output)), **counts, **header.tags}


def create_mesh(store: Store, settings: Settings) -> Mesh:
    """Return the whole mesh of `store` in memory."""
    with _triangulate_store(store, settings, SILENT, None) as (batches, _):
        return Mesh(*map(np.concatenate, zip(*batches, strict=True)))


@contextmanager
def _triangulate_store(
    store: Store, settings: Settings, progress: Progress, output: Path | None
) -> Iterator[tuple[Iterator[Mesh], MeshHeader]]:
    """Yield the batches of the mesh, and its header. Scratch files go beside any `output`."""
    # A job file or a `Surface` may have these as defaults for its other outputs.
    if names := [name for name in ("minus", "shoal_safe") if getattr(settings, name)]:
        emit_notice(f"A mesh shows the fitted surface, so it was made without {' and '.join(names)}.")
        settings = settings.model_copy(update={"minus": None, "shoal_safe": False})
    settings = settings.model_copy(update={"layers": None})
    check_layout_inputs(settings)
    with (
        Engine.start(settings, progress, store.manifest.points) as engine,
        open_scratch_factory(output, settings) as create_scratch,
    ):
        engine.require_shared_store(store.files)
        gridder, tags = plan_view(store, settings, engine, create_scratch)
        mesher = Mesher.plan(gridder, settings.max_error)
        tags |= {
            "max_error": mesher.max_error,
            "z_unit": gridder.reference.z_unit,
            "resolution": gridder.raster.resolution,
        }
        tags = {name: value for name, value in tags.items() if value is not None}
        yield (
            _require_faces(mesher.generate_batches(engine)),
            MeshHeader(output.stem if output else "", gridder.reference, mesher.decimals, tags),
        )


def _require_faces(batches: Iterator[Mesh]) -> Iterator[Mesh]:
    if (first := next(batches, None)) is None:
        raise TerrafitError(
            "No cell has a height, so there is no mesh. Check --bounds, --clip and --max-gap."
        )
    yield first
    yield from batches
