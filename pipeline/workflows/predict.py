"""Tables from a store: its heights at points or along a line, its blunders, and its survey lines."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import dask.array as da
lazy import pandas as pd
lazy import xarray as xr

from pipeline.errors import TerrafitError
from pipeline.formats.inputs import open_file
from pipeline.formats.source import to_float64
from pipeline.products.input_coordinates import compute_input_coordinates
from pipeline.products.prediction import (
    PointTransform,
    Predictor,
    compute_stations,
    read_line,
    report_outside_points,
)
from pipeline.products.provenance import build_provenance_tags, plan_csv_output, write_provenance_sidecar
from pipeline.products.rasters.layout import compute_default_cell_size
from pipeline.runtime.progress import SILENT, Progress
from pipeline.settings import Settings
from pipeline.store.reference import Reference
from pipeline.store.store import Store
from pipeline.surface.model import Model
from pipeline.workflows.reservation import (
    reserve_workflow_paths,
)
from pipeline.workflows.view import create_predictor
lazy from pipeline.formats import csv_output
lazy from pipeline.formats.labelled_arrays import find_coordinate_crs
lazy from pipeline.formats.tables import append_attributes, read_with_attributes
lazy from pipeline.products.lines import LineRow, list_lines, require_lines
lazy from pipeline.products.rasters.product import CF_UNITS


def export_predictions(
    path: Path,
    points_path: Path,
    output: Path,
    settings: Settings,
    progress: Progress = SILENT,
    *,
    uncertainty: bool = False,
) -> int:
    """Write the height at each point in `points_path` to the CSV file `output`, in order.

    `path` is the store. With `uncertainty`, a column holds each standard deviation. The table's other columns
    follow, unchanged. Return the row count.
    """
    output_paths = plan_csv_output(output)
    store = Store.open(path)
    model, source = Model.from_store(store), open_file(points_path, settings, needs_heights=False)
    with reserve_workflow_paths(settings, [store.files.root, *source.files], [output_paths]):
        transform = PointTransform(model, settings, source.reference)
        predictor, outside_counts = create_predictor(model, settings), []

        names = ["x", "y", "z", *["uncertainty"] * uncertainty]

        def predict_batch(points: np.ndarray) -> dict[str, np.ndarray]:
            x, y = points[:, 0].copy(), points[:, 1].copy()
            columns, outside_count = transform.predict_columns(predictor, x, y, uncertainty=uncertainty)
            outside_counts.append(outside_count)
            return dict(zip(names, [points[:, 0], points[:, 1], *columns], strict=True))

        batches = read_with_attributes(progress.track("predict", source.chunks, len(source.chunks)), "xy")
        tables = (append_attributes(predict_batch(batch.points), others) for batch, others in batches)
        row_count = csv_output.write_tables(output, tables, names)
        write_provenance_sidecar(
            output, build_provenance_tags(store.manifest, settings.max_gap, transform.view, settings)
        )
    report_outside_points(sum(outside_counts))
    return row_count


def predict_arrays(
    model: Model, settings: Settings, predictor: Predictor, x: Any, y: Any, *, uncertainty: bool
) -> tuple[Any, ...]:
    """Return the heights at `x` and `y` and, with `uncertainty`, their standard deviations.

    Each result has the broadcast shape of `x` and `y`. It is a DataArray if either of them is, and lazy if
    either is a Dask collection. `settings.crs` overrides the coordinate system of a grid's coordinates.
    """
    is_labelled = any(hasattr(axis, "dims") for axis in (x, y))
    transform = PointTransform(
        model, settings, Reference(crs=find_coordinate_crs(x, y) if is_labelled else None)
    )
    query = _ArrayQuery(transform, predictor, ("elevation", "uncertainty")[: 1 + uncertainty])
    return query.predict_labelled(x, y) if is_labelled else query.predict(x, y)


class _ArrayQuery(NamedTuple):
    """Predicts the layers `names` at coordinates in arrays of any kind."""

    transform: PointTransform
    predictor: Predictor
    names: tuple[str, ...]

    def predict_labelled(self, x: Any, y: Any) -> tuple[xr.DataArray, ...]:
        """Return a DataArray for each layer. The dimensions of `y` come first, as in a raster."""

        def predict_values(y: Any, x: Any) -> Any:
            layers = self.predict(x, y)
            return layers if len(layers) > 1 else layers[0]

        try:
            results = xr.apply_ufunc(
                predict_values,
                y,
                x,
                output_core_dims=[()] * len(self.names),
                dask="allowed",
                keep_attrs="drop_conflicts",
            )
        except TerrafitError:
            raise
        except ValueError as error:
            raise TerrafitError(f"x and y must agree in the dimensions that they share: {error}") from None
        layers = dict(zip(self.names, results if len(self.names) > 1 else [results], strict=True))
        reference = self.transform.view.reference
        attributes = {"units": CF_UNITS[reference.z_unit]} if reference.z_unit else {}
        return tuple(
            layer.drop_attrs(deep=False).assign_attrs(attributes).rename(name)
            for name, layer in layers.items()
        )

    def predict(self, x: Any, y: Any) -> tuple[Any, ...]:
        """Return a NumPy array for each layer, or a Dask array if `x` or `y` is a Dask collection."""
        is_lazy = any(hasattr(axis, "__dask_graph__") for axis in (x, y))
        try:
            if is_lazy:
                # Arithmetic broadcasts and aligns the chunks, even if their sizes are unknown.
                xy = da.asanyarray(x).astype(float) + 1j * da.asanyarray(y).astype(float)
            else:
                x, y = np.broadcast_arrays(*(to_float64(np.asanyarray(axis)) for axis in (x, y)))
        except (TypeError, ValueError) as error:
            raise TerrafitError(f"x and y must be numbers in arrays of one shape: {error}") from None
        if is_lazy:
            chunks, meta = ((len(self.names),), *xy.chunks), np.empty((0,) * (xy.ndim + 1))
            return tuple(
                xy.map_blocks(self._predict_chunk, token="predict", chunks=chunks, new_axis=0, meta=meta)
            )
        layers, outside_count = self._predict_layers(x, y)
        report_outside_points(outside_count)
        return layers

    def _predict_chunk(self, xy: np.ndarray) -> np.ndarray:
        return np.stack(self._predict_layers(to_float64(xy.real), to_float64(xy.imag))[0])

    def _predict_layers(self, x: np.ndarray, y: np.ndarray) -> tuple[tuple[np.ndarray, ...], int]:
        columns, outside_count = self.transform.predict_columns(
            self.predictor, x.ravel(), y.ravel(), uncertainty=len(self.names) > 1
        )
        return tuple(values.reshape(x.shape) for values in columns), outside_count


def compute_profile(model: Model, predictor: Predictor, line: Any, step: float | None) -> pd.DataFrame:
    """Return the distance, x, y, elevation and uncertainty at stations along `line`.

    Stations are `step` map units apart, or one default cell of `model` apart if `step` is None.
    """
    manifest = model.manifest
    step = compute_default_cell_size(model.points.files, manifest) if step is None else step
    distance, x, y = compute_stations(read_line(line, manifest.crs), step, manifest.crs)
    (heights, *deviations), outside_count = predictor.predict_columns(
        x, y, uncertainty=model.basis.supports_holdout_fits
    )
    report_outside_points(outside_count)
    uncertainty = deviations[0] if deviations else np.nan
    return pd.DataFrame(
        {"distance": distance, "x": x, "y": y, "elevation": heights, "uncertainty": uncertainty}
    )


def write_blunders(path: Path, output: Path, settings: Settings) -> int:
    """Write each blunder of the store at `path` to the CSV file `output`, and return their count.

    Each row has the blunder's x, y and z and the surface's height there, in the store's units.
    """
    store = Store.open(path)
    with reserve_workflow_paths(settings, [store.files.root], [plan_csv_output(output)]):
        model = Model.from_store(store)
        points = model.read_blunders()
        x, y, z = points.round(6).T.copy()
        columns = {"x": x, "y": y, "z": z, "surface": model.evaluate(x, y)} | compute_input_coordinates(
            model.manifest, points
        )
        row_count = csv_output.write_csv(output, list(columns), [list(columns.values())])
        write_provenance_sidecar(output, build_provenance_tags(model.manifest))
    return row_count


def export_lines(store: Store, output: Path | None, settings: Settings) -> list[LineRow]:
    """Return a row for each flight line or track of `store`, and write them to any CSV file `output`."""
    require_lines(store.manifest, "The table of lines")
    rows = list_lines(store.files, store.manifest)
    if output:
        with reserve_workflow_paths(settings, [store.files.root], [plan_csv_output(output)]):
            columns = {key: [row[key] for row in rows] for key in rows[0]}
            if any(isinstance(name, str) for name in columns["line"]):
                columns["line"] = list(map(str, columns["line"]))
            csv_output.write_tables(output, [columns])
            write_provenance_sidecar(output, build_provenance_tags(store.manifest))
    return rows
