"""From points to a raster in one job, and the dry run that estimates its resources."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import DamagedStoreError, TerrafitError, format_count
from pipeline.formats.cropping import crop_sources
from pipeline.formats.inputs import open_sources
from pipeline.formats.source import Source
from pipeline.paths.reservation import OutputPaths
from pipeline.products.rasters.writing import plan_raster_output
from pipeline.products.summary import describe_store
from pipeline.runtime.budget import compute_spare_memory
from pipeline.runtime.engine import Engine
from pipeline.runtime.local_engines import ThreadEngine
from pipeline.runtime.progress import FIT, PREPARE, READ, SILENT, WRITE, Progress
from pipeline.settings import Settings
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.raster import Raster, round_resolution
from pipeline.store.arrays import write_resident_arrays
from pipeline.store.files import SCRATCH_MARKER, Files
from pipeline.store.points import PointSet
from pipeline.store.resident import hold_arrays
from pipeline.store.store import Store, open_files
from pipeline.workflows.fit import build_surface
from pipeline.workflows.grid import write_raster
from pipeline.workflows.reservation import (
    OutputFilter,
    list_source_files,
    reserve_workflow_paths,
)
from pipeline.workflows.store_policy import StorePolicy, claim_scratch_store
from pipeline.workflows.surveys import estimate_point_count
from terrafit_support import resources
lazy from pipeline.ingest.estimation import estimate_survey
lazy from pipeline.ingest.reading import select_row_format
lazy from pipeline.products.summary_text import format_labelled_lines
lazy from pipeline.runtime import budget


def run_pipeline(
    inputs: Any, output: Path, store: Path | None, settings: Settings, progress: Progress = SILENT
) -> dict[str, Any]:
    """Ingest `inputs`, fit them and write the raster `output`. Return the summary.

    If `store` is None, the run works in OUTPUT.work, which it deletes when it finishes.
    """
    sources, output_paths = open_run_sources(inputs, output, settings, has_store=store is not None)
    files = get_scratch_store(output) if store is None else open_files(store)
    with (
        reserve_workflow_paths(settings, list_source_files(sources), [output_paths], files),
        Engine.start(settings, progress, estimate_point_count(sources)) as engine,
    ):
        engine.progress.set_stages(READ, PREPARE, FIT, WRITE)
        if store is not None:
            return _run_in_store(
                engine, files, sources, output, settings, StorePolicy.create_persistent(settings)
            )
        policy, is_resumed = StorePolicy.create_scratch(settings), files.exists(SCRATCH_MARKER)
        try:
            summary = _run_in_store(engine, files, sources, output, settings, policy)
        except DamagedStoreError:
            # A killed run loses the points that it held in memory, so its store may be incomplete.
            if not is_resumed:
                raise
            files.remove("")
            summary = _run_in_store(engine, files, sources, output, settings, policy)
        files.remove("")
    return summary


def open_run_sources(
    inputs: Any, output: Path, settings: Settings, *, has_store: bool
) -> tuple[list[Source], OutputPaths]:
    """Return the sources of a run, which exclude its earlier output, and the paths of that output."""
    output_paths = plan_raster_output(output, settings)
    output_filter = OutputFilter([output_paths])
    sources = open_sources(inputs, settings, output_filter.is_output)
    output_filter.check_skipped_rasters(sources)
    return crop_sources(sources, settings, is_stored=has_store), output_paths


def get_scratch_store(output: Path) -> Files:
    """Return the store of a run without --store. It is never synced, as its checksums detect lost data."""
    return open_files(f"{output}.work").disable_sync()


def _run_in_store(
    engine: Engine,
    files: Files,
    sources: Sequence[Source],
    output: Path,
    settings: Settings,
    policy: StorePolicy,
) -> dict[str, Any]:
    is_scratch = policy.is_scratch
    # A job on threads is short, so it loses little by reading its inputs again after a crash.
    resident_bytes = compute_spare_memory(settings) if is_scratch and isinstance(engine, ThreadEngine) else 0
    with Store.open_for_writing(files) as store, hold_arrays(files.root, resident_bytes):
        if is_scratch:
            claim_scratch_store(store)
        try:
            build_surface(engine, store, sources, settings, policy, checks_layout=True)
            summary = describe_store(store) | write_raster(engine, store, output, settings)
        except BaseException as error:
            # A finished fit stays, so that the same command need only write the output.
            if isinstance(error, TerrafitError) and is_scratch and not store.manifest.fit:
                files.remove("")
            with suppress(OSError):
                write_resident_arrays(files)
            raise
        if is_scratch:
            # The workers delete the bulk of it.
            parts = PointSet.from_fitted(files, store.manifest.surveys).find_parts(UNBOUNDED_BOX)
            engine.remove_files(files, [part.name for part in parts], store.manifest.points)
        return summary


def estimate_run(
    inputs: Any, output: Path, store: Path | None, settings: Settings, progress: Progress = SILENT
) -> tuple[dict[str, Any], str]:
    """Return the estimates for `run_pipeline` with these arguments, as data and as text.

    No job is submitted to a queue.
    """
    sources, _ = open_run_sources(inputs, output, settings, has_store=store is not None)
    with Engine.start(settings.model_copy(update={"cluster": None}), progress) as engine:
        points, returns, extent, area_per_point, sample, is_exact = estimate_survey(engine, sources, settings)
    point_spacing = math.sqrt(area_per_point)
    resolution = settings.resolution or round_resolution(point_spacing)
    raster = (
        Raster.from_bounds(Box(*settings.bounds), resolution)
        if settings.bounds
        else Raster.from_extent(extent, resolution)
    )
    spacing = settings.spacing or max(resolution, point_spacing)
    tile_side, area = settings.tile_size * spacing, points * area_per_point
    tile_count = (
        len(np.unique((sample[:, :2] - extent[:2]) // tile_side, axis=0)) if is_exact else area / tile_side**2
    )
    row_format = select_row_format(sources, settings, every_return=store is not None)
    stored_bytes = returns * row_format.spill_bytes
    cell_count = min(area / resolution**2, raster.rows * raster.columns)
    disk_bytes = stored_bytes + max(
        stored_bytes, budget.estimate_fit_disk(area / spacing**2) + budget.RASTER_BYTES_PER_CELL * cell_count
    )
    files, format_size = open_files(store) if store else get_scratch_store(output), budget.format_bytes
    free_bytes = files.get_free_bytes()
    free_text = (
        ""
        if math.isinf(free_bytes)
        else f", and {format_size(free_bytes)} is free{'' if disk_bytes <= free_bytes else ': too little'}"
    )
    count_text = f"{points:,}" if is_exact else f"about {points:,}"
    lines = {
        "Points": f"{count_text} in {format_count(len(sources), 'input')}, {point_spacing:.2g} apart",
        "Grid": f"{raster.columns:,} x {raster.rows:,} cells of {resolution:g}",
        "Tiles": f"about {math.ceil(tile_count):,}, if the lattice's spacing is {spacing:.2g}",
        "Memory": _describe_memory(settings),
        "Disk": f"about {format_size(disk_bytes)} at {files.root}{free_text}",
    }
    figures = {"points": points, "exact": is_exact, "shape": raster.shape, "resolution": resolution}
    return figures | {"disk_bytes": round(disk_bytes), "free_bytes": free_bytes}, format_labelled_lines(
        lines.items()
    )


def _describe_memory(settings: Settings) -> str:
    format_size = budget.format_bytes
    if settings.has_remote_workers:
        task_bytes = budget.estimate_task_memory(settings)
        return f"up to {format_size(budget.PROCESS_BYTES)} a process and {format_size(task_bytes)} a thread"
    thread_count = budget.select_thread_count(settings)
    required = format_size(budget.estimate_local_memory(settings, thread_count))
    allowed = format_size(settings.memory or resources.get_memory_limit())
    return f"up to {required} on {format_count(thread_count, 'thread')}, of {allowed}"
