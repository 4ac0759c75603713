"""The Python interface."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike
lazy import dask.array as da
lazy import pandas as pd
lazy import xarray as xr
lazy from geopandas import GeoDataFrame

from pipeline.errors import TerrafitError
from pipeline.products.prediction import Predictor
from pipeline.products.summary import describe_store
from pipeline.settings import RunSettings, Settings, operations
from pipeline.store.files import Files
from pipeline.store.store import Store, open_files
from pipeline.surface.model import Model
from pipeline.workflows.view import create_predictor, open_view, select_chunks
lazy from pipeline.products.meshes.mesher import Mesh
lazy from pipeline.products.report.overview import render_notebook_view
lazy from pipeline.products.shorelines import create_water_frame
lazy from pipeline.settings import keywords
lazy from pipeline.settings.job import REPORT_SUFFIXES, JobOutput
lazy from pipeline.surface.interface import UpdateMethod
lazy from pipeline.workflows.classify import classify_points
lazy from pipeline.workflows.contours import create_contour_frame, export_contours, export_water
lazy from pipeline.workflows.fit import fit_source, fit_store
lazy from pipeline.workflows.mesh import create_mesh, export_mesh
lazy from pipeline.workflows.predict import compute_profile, export_lines, predict_arrays
lazy from pipeline.workflows.update import update_store, withdraw_from_store
lazy from pipeline.workflows.validate import AccuracyTest, validate_surface
lazy from pipeline.workflows.volume import compute_volumes
lazy from pipeline.workflows.write import get_output_operation, write_output


class Surface:
    """A fitted terrain surface. It does not see what other surfaces or jobs commit to its store."""

    def __init__(self, store: Store, settings: Settings) -> None:
        # `crs` describes the input of one call, so it is not a default for the points given to `predict`.
        self._settings, self._query_settings = settings, settings.model_copy(update={"crs": None})
        self._set_store(store)

    @property
    def info(self) -> dict[str, Any]:
        """What `terrafit info --json` prints: the surveys, the settings and how well they fit."""
        return describe_store(self._store)

    @overload
    def predict[Array: (xr.DataArray, da.Array)](
        self,
        x: Array,
        y: Array,
        uncertainty: Literal[False] = False,  # noqa: FBT002
        max_gap: float | None = None,
        **settings: Unpack[keywords.PredictKeywords],
    ) -> Array: ...

    @overload
    def predict(
        self,
        x: ArrayLike,
        y: ArrayLike,
        uncertainty: Literal[False] = False,  # noqa: FBT002
        max_gap: float | None = None,
        **settings: Unpack[keywords.PredictKeywords],
    ) -> np.ndarray: ...

    @overload
    def predict(
        self,
        x: ArrayLike,
        y: ArrayLike,
        uncertainty: Literal[True],
        max_gap: float | None = None,
        **settings: Unpack[keywords.PredictKeywords],
    ) -> tuple[np.ndarray, np.ndarray]: ...

    def predict(
        self,
        x: ArrayLike,
        y: ArrayLike,
        uncertainty: bool = False,  # noqa: FBT001, FBT002
        max_gap: float | None = None,
        **settings: Unpack[keywords.PredictKeywords],
    ) -> Any:
        """Return the heights at (`x`, `y`), in their broadcast shape. Enclosed gaps are filled, however wide.

        `x` and `y` are in the store's coordinate system, or in the `crs` given to this call, with longitude
        as `x`. Heights are in the store's height unit, or in that of `crs` if both have a vertical datum.
        A point farther outside the surveys than `max_gap` map units, or than the gap that is usual there,
        gives NaN. With `uncertainty`, return the heights and their standard deviations, in the same shape and
        unit. `as_of`, `minus`, `clip` and `shoal_safe` apply as to a grid, whether given here or to `open`.

        DataArrays are broadcast by dimension and give DataArrays, and a grid's own coordinates bring its
        coordinate system. Dask arrays give lazy results.
        """
        resolved, predictor = self._get_predictor(operations.PREDICT_ARRAYS, {"max_gap": max_gap, **settings})
        results = predict_arrays(self._model, resolved, predictor, x, y, uncertainty=uncertainty)
        return results if uncertainty else results[0]

    def blunders(self) -> np.ndarray:
        """Return the points that the fit left out as blunders: (N, 3) of x, y and z in the store's units."""
        return self._model.read_blunders()

    def lines(self) -> pd.DataFrame:
        """Return a row for each flight line or track, with the columns of `terrafit lines`."""
        return pd.DataFrame(export_lines(self._store, None, Settings.load()))

    @overload
    def water(self, output: None = None) -> GeoDataFrame: ...

    @overload
    def water(self, output: str | Path, *, overwrite: bool = False) -> Path: ...

    def water(self, output: str | Path | None = None, *, overwrite: bool | None = None) -> Any:
        """Return the flattened water as a GeoDataFrame of 3-D polygons, with the fields of `terrafit water`.

        With `output`, write the polygons to that file and return its path. `overwrite` replaces a file.
        """
        if output is None:
            return create_water_frame(self._model)
        settings = self._load_settings(operations.WATER, {"overwrite": overwrite})
        export_water(self._store, path := Path(output).expanduser(), settings)
        return path

    def to_xarray(
        self,
        resolution: float | None = None,
        bounds: tuple[float, float, float, float] | None = None,
        max_gap: float | None = None,
        *,
        chunks: int | str | Mapping[str, Any] | None = None,
        **settings: Unpack[keywords.DatasetKeywords],
    ) -> xr.Dataset:
        """Return a lazy Dataset of elevation(y, x) and the other layers. Defaults are the fit's.

        `resolution` is the cell size and `bounds` the outer edges (west, south, east, north), both in the
        output's map units. Gaps narrower than `max_gap` map units are filled. The other settings are those
        of `terrafit grid`, except `tiles`, `tile_index`, `nodata` and `overwrite`. `like` and `minus` may be
        DataArrays, and the result then has the axes of `like`. `chunks` sets the Dask chunks: a size in cells
        or "auto", for both axes or by dimension. Without it, the result uses Dask unless those arrays are in
        memory.
        """
        values = {"resolution": resolution, "bounds": bounds, "max_gap": max_gap, **settings}
        resolved = self._load_settings(operations.DATASET, values)
        return open_view(self._store, resolved, select_chunks(resolved) if chunks is None else chunks)

    def volume(
        self, minus: Any = None, clip: Any = None, **settings: Unpack[keywords.VolumeKeywords]
    ) -> pd.DataFrame:
        """Return cut, fill and net volume over a base, with a row for each polygon of `clip` or one for all.

        `minus` is the base: a survey's name, a date, a level in height units, a raster, a LandXML or DXF
        design, "toe" or "lowest". `clip` is a vector file, WKT, a GeoDataFrame or Shapely polygons. The
        settings and the columns are those of `terrafit volume`, and the column `unit` gives their unit.
        """
        resolved = self._load_settings(operations.VOLUME_TABLE, {"minus": minus, **settings})
        return pd.DataFrame(compute_volumes(self._store, resolved, polygons=clip))

    def profile(
        self, line: Any, step: float | None = None, **settings: Unpack[keywords.ProfileKeywords]
    ) -> pd.DataFrame:
        """Return distance, x, y, elevation and uncertainty along a line, every `step` or else every cell.

        `line` is (N, 2) of x and y, a Shapely line, WKT, a GeoSeries or a vector file. `step` and the
        distances are in the store's map units. The settings are those of `predict`, except `crs`.
        """
        return compute_profile(self._model, self._get_predictor(operations.PROFILE, settings)[1], line, step)

    @overload
    def contours(
        self,
        interval: float | None = None,
        output: None = None,
        **settings: Unpack[keywords.ContoursKeywords],
    ) -> GeoDataFrame: ...

    @overload
    def contours(
        self,
        interval: float | None = None,
        *,
        output: str | Path,
        **settings: Unpack[keywords.ContoursKeywords],
    ) -> Path: ...

    def contours(
        self,
        interval: float | None = None,
        output: str | Path | None = None,
        **settings: Unpack[keywords.ContoursKeywords],
    ) -> Any:
        """Return the contours as a GeoDataFrame of `elevation`, `is_index`, `depression` and 3-D lines.

        `interval` is the height between contours, in the output's height unit.
        With `output`, write them to that file in bounded memory, and return its path.
        The settings are those of `terrafit contours`.
        """
        resolved = self._load_settings(operations.CONTOURS, {"interval": interval, **settings})
        if output is None:
            return create_contour_frame(self._store, resolved)
        export_contours(self._store, path := Path(output).expanduser(), resolved)
        return path

    @overload
    def mesh(
        self, output: None = None, max_error: float | None = None, **settings: Unpack[keywords.MeshKeywords]
    ) -> Mesh: ...

    @overload
    def mesh(
        self, output: str | Path, max_error: float | None = None, **settings: Unpack[keywords.MeshKeywords]
    ) -> Path: ...

    def mesh(
        self,
        output: str | Path | None = None,
        max_error: float | None = None,
        **settings: Unpack[keywords.MeshKeywords],
    ) -> Any:
        """Return a TIN of the surface: `vertices` (n, 3) and `faces` (m, 3).

        It is within `max_error` height units of the surface at the centre of each cell of `resolution`.
        The vertices are x, y and the elevation in the map's unit, and each face has three zero-based indices.
        With `output`, a .xml (LandXML), .dxf or .obj file, write it in bounded memory and return its path.
        The settings are those of `terrafit mesh`.
        """
        resolved = self._load_settings(operations.MESH, {"max_error": max_error, **settings})
        if output is None:
            return create_mesh(self._store, resolved)
        export_mesh(self._store, path := Path(output).expanduser(), resolved)
        return path

    def validate(
        self,
        check_points: Any = None,
        asprs: float | None = None,
        iho: str | None = None,
        output: str | Path | None = None,
        **settings: Unpack[keywords.ValidateKeywords],
    ) -> dict[str, Any]:
        """Return what `terrafit validate --json` prints: the errors' statistics, the verdicts and the points.

        `check_points` is anything that `fit` takes, and settings such as `crs` describe it. Without it, the
        surface is cross-validated. `asprs` is a vertical class in centimetres, and `iho` an S-44 order.
        `output` names a CSV file for each point's error. Errors are in the store's height unit.
        """
        path = Path(output).expanduser() if output else None
        resolved = self._load_job_settings(
            operations.VALIDATE, settings, checkpoints=check_points, asprs=asprs
        )
        return validate_surface(self._store, AccuracyTest(check_points, asprs, iho), resolved, output=path)

    def write(
        self,
        path: str | Path,
        *,
        check_points: Any = None,
        asprs: float | None = None,
        iho: str | None = None,
        title: str | None = None,
        **settings: Unpack[keywords.WriteKeywords],
    ) -> Path:
        """Write a raster, contours, a mesh, volumes or the report, by the suffix of `path`, and return it.

        The settings are those of `terrafit grid`, `contours`, `mesh`, `volume` or `report`, whichever writes
        that suffix. A .dxf gets contours. Only a report takes a `title`, and `check_points`, `asprs` and
        `iho` as `validate` does.
        """
        output = Path(path).expanduser()
        operation = get_output_operation(output)
        arguments = {"check_points": check_points, "asprs": asprs, "iho": iho, "title": title}
        report_arguments = {name: value for name, value in arguments.items() if value is not None}
        if operation is operations.REPORT:
            resolved = self._load_job_settings(operation, settings, checkpoints=check_points, asprs=asprs)
        elif report_arguments:
            raise TerrafitError(
                f"{next(iter(report_arguments))} applies only to a report, and not to {output}. Remove it, "
                f"or give a path that ends in {REPORT_SUFFIXES[0]}."
            )
        else:
            resolved = self._load_settings(operation, settings, output=output)
        write_output(self._store, JobOutput(output, resolved, report_arguments))
        return output

    def update(
        self,
        source: Any = None,
        name: str | None = None,
        method: UpdateMethod = "auto",
        *,
        append: bool = False,
        **settings: Unpack[keywords.UpdateKeywords],
    ) -> Self:
        """Add the survey `source`, given as `fit` takes it, to the store and to this surface, as `name`.

        `method` is "shards", "refit", or "auto" for the cheaper. Settings such as `date` and `accuracy`
        describe this survey alone. Without a source, add only `breaklines`, `water` and the like.
        With `append`, the points become a batch of the survey `name` if it exists.
        """
        resolved = self._load_job_settings(operations.UPDATE, settings, inputs=source)
        return self._set_store(
            update_store(self._store.files, source, name, method, resolved, appends=append)
        )

    def withdraw(self, name: str, **settings: Unpack[keywords.WithdrawKeywords]) -> Self:
        """Take the survey, lines or polygons called `name` out of the store and out of this surface."""
        return self._set_store(
            withdraw_from_store(
                self._store.files, name, self._load_job_settings(operations.WITHDRAW, settings)
            )
        )

    def fold(self, **settings: Unpack[keywords.FoldKeywords]) -> Self:
        """Fold the updates into the lattice, as `terrafit fit` does and with its settings."""
        return self._set_store(
            fit_store(self._store.files, self._load_job_settings(operations.FIT, settings))
        )

    def _load_settings(
        self, operation: operations.Operation, values: Mapping[str, Any], **arguments: Any
    ) -> Settings:
        return operation.load_settings(values, self._settings.model_dump(exclude_unset=True), **arguments)

    def _load_job_settings(
        self, operation: operations.Operation, values: Mapping[str, Any], **arguments: Any
    ) -> Settings:
        """Return the settings of a later job, which inherits the cluster settings but no input settings."""
        inherited_names = set(RunSettings.model_fields) - {"performance_report", *values}
        return operation.load_settings(
            values, self._settings.model_dump(include=inherited_names), **arguments
        )

    def _set_store(self, store: Store) -> Self:
        self._store, self._model = store, Model.from_store(store)
        self._last_predictor: tuple[Settings, Predictor] | None = None
        return self

    def _get_predictor(
        self, operation: operations.Operation, values: Mapping[str, Any]
    ) -> tuple[Settings, Predictor]:
        """Return the resolved settings and their predictor. The last is cached, as `as_of` requires a fit."""
        resolved = self._query_settings
        if any(value is not None for value in values.values()):
            resolved = operation.load_settings(values, resolved.model_dump(exclude_unset=True))
        if not (cached := self._last_predictor) or cached[0] != resolved:
            cached = self._last_predictor = resolved, create_predictor(self._model, resolved)
        return cached

    def __repr__(self) -> str:
        manifest = self._store.manifest
        return f"<Surface of {manifest.points:,} points in {self._store.files.root}>"

    def _repr_html_(self) -> str:
        return render_notebook_view(self._model, self.info)


def fit(source: Any, store: str | Path | None = None, **settings: Unpack[keywords.FitKeywords]) -> Surface:
    """Fit a surface to files, directories or globs, or to a NumPy, pandas, xarray or Dask collection.

    `source` as an array has the shape (N, 3), for x, y and z in the units of `crs`, or it is a tuple of three
    arrays. A DataArray with a time dimension gives a dated survey for each time. `store` is where the fit is
    kept. Without it, a temporary one lasts as long as the surface or any lazy array made from it.
    The settings are those of `terrafit run` and of `open`, and `config` names a TOML file of them.
    """
    resolved = operations.FIT_SOURCE.load_settings(settings)
    files = Files.create_temporary() if store is None else open_files(store)
    return Surface(fit_source(source, files, resolved), resolved)


def open(store: str | Path, **settings: Unpack[keywords.OpenKeywords]) -> Surface:
    """Open the fitted store at the path or URL `store`.

    The settings are those of `terrafit grid` and `terrafit contours`, as defaults for the surface's methods.
    """
    return Surface(Store.open(store), operations.OPEN_STORE.load_settings(settings))


def classify(
    points: Any, *, ground_only: bool = False, **settings: Unpack[keywords.ClassifyKeywords]
) -> np.ndarray:
    """Return the LAS class of each point, in order.

    The classes are 2 for ground and water, 3 to 5 for vegetation, 6 for buildings, 17 for bridges, 7 or 18
    for noise, and 1 for the rest. With `ground_only`, all objects are in class 1.

    `points` is anything that `fit` takes, such as an array of shape (N, 3), and the result has the shape
    (N,). Classes that it already has are kept, as the command keeps them.
    """
    return classify_points(
        points, operations.CLASSIFY_POINTS.load_settings(settings), ground_only=ground_only
    )
