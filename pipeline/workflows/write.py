"""Writing a surface in the form that a file's suffix selects, as job files and `Surface.write` do."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import TerrafitError
from pipeline.paths.reservation import OutputPaths, plan_file
from pipeline.products.meshes.writing import MESH_WRITERS, plan_mesh_output
from pipeline.products.provenance import plan_csv_output
from pipeline.products.rasters.layout import check_layout_inputs
from pipeline.products.rasters.writing import WRITERS, plan_raster_output
from pipeline.products.vector_files import FORMATS, plan_vector_output
from pipeline.runtime.progress import SILENT, Progress
from pipeline.settings import operations
from pipeline.settings.job import REPORT_SUFFIXES, JobOutput
from pipeline.store.store import Store
from pipeline.workflows.contours import export_contours, export_water
from pipeline.workflows.grid import export_raster
from pipeline.workflows.predict import export_lines
from pipeline.workflows.validate import AccuracyTest
from pipeline.workflows.volume import compute_volumes
lazy from pipeline.workflows.mesh import export_mesh
lazy from pipeline.workflows.report import export_report


class OutputKind(NamedTuple):
    """A kind of output: how to check it and list its paths, and how to write it and describe the result."""

    plan: Callable[[JobOutput], OutputPaths]
    write: Callable[[Store, JobOutput, Progress], Any]
    operation: operations.Operation


def plan_output(output: JobOutput) -> OutputPaths:
    """Return the paths of `output`. Refuse one that cannot be written, or that names an unreadable file."""
    paths = _get_kind(output.path, output.variant).plan(output)
    check_layout_inputs(output.settings)
    return paths


def write_output(store: Store, output: JobOutput, progress: Progress = SILENT) -> Any:
    """Write `output` as a raster, contours, a mesh, a table or the report, and return its summary."""
    return _get_kind(output.path, output.variant).write(store, output, progress)


def get_output_operation(path: Path, variant: str | None = None) -> operations.Operation:
    """Return the operation that writes `path` as any `variant`, which defines its settings."""
    return _get_kind(path, variant).operation


def _get_kind(path: Path, variant: str | None) -> OutputKind:
    if variant:
        return {"lines": LINES, "mesh": MESH, "water": WATER}[variant]
    if (suffix := path.suffix.lower()) not in KINDS:
        raise TerrafitError(f"Cannot write {path}: an output's name ends in {', '.join(KINDS)}.")
    return KINDS[suffix]


def _plan_volume(output: JobOutput) -> OutputPaths:
    if output.settings.minus is None:
        raise TerrafitError(f"{output.path} is a table of volumes, which needs a base. Give it minus = ...")
    return plan_csv_output(output.path)


def _write_report(store: Store, output: JobOutput, progress: Progress) -> Any:
    return export_report(store, output.path, AccuracyTest(**output.report), output.settings, progress)


RASTER = OutputKind(
    lambda output: plan_raster_output(output.path, output.settings),
    lambda store, output, progress: export_raster(store, output.path, output.settings, progress)["grid"],
    operations.GRID,
)
CONTOURS = OutputKind(
    lambda output: plan_vector_output(output.path),
    lambda store, output, progress: export_contours(store, output.path, output.settings, progress),
    operations.CONTOURS,
)
MESH = OutputKind(
    lambda output: plan_mesh_output(output.path),
    lambda store, output, progress: export_mesh(store, output.path, output.settings, progress),
    operations.MESH,
)
VOLUMES = OutputKind(
    _plan_volume,
    lambda store, output, progress: compute_volumes(store, output.settings, output.path, progress),
    operations.VOLUME,
)
LINES = OutputKind(
    lambda output: plan_csv_output(output.path),
    lambda store, output, _: {"lines": export_lines(store, output.path, output.settings)},
    operations.LINES,
)
WATER = OutputKind(
    CONTOURS.plan,
    lambda store, output, _: export_water(store, output.path, output.settings),
    operations.WATER,
)
KINDS = {
    **dict.fromkeys((*WRITERS, ".vrt"), RASTER),
    **dict.fromkeys(MESH_WRITERS, MESH),
    **dict.fromkeys(FORMATS, CONTOURS),  # A DXF has contours unless its variant is a mesh.
    ".csv": VOLUMES,
    **dict.fromkeys(
        REPORT_SUFFIXES,
        OutputKind(lambda output: plan_file(output.path, REPORT_SUFFIXES), _write_report, operations.REPORT),
    ),
}
