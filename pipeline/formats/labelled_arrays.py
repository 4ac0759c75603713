"""xarray objects as a template grid, as a base surface, and as a series of dated surveys."""

from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
lazy import rasterio

from pipeline.errors import TerrafitError, emit_notice, format_name_list
from pipeline.formats.column_mapping import infer_slot
from pipeline.formats.datasets import CRS_ATTRIBUTES, find_grid_mapping, infer_cf_role, open_xarray
from pipeline.formats.source import Source, read_coordinates
from pipeline.settings import InputSettings
from pipeline.spatial.columns import X, Y, Z
from pipeline.store.reference import Reference
from pipeline.store.survey import Grid

type Labelled = xr.DataArray | xr.Dataset


def find_axes(data: Labelled, setting: str) -> tuple[str, str]:
    """Return the names of the y and x dimensions of `data`, which was given as `setting`."""
    names = {
        infer_slot(infer_cf_role(data[name].attrs) or str(name)): str(name)
        for name in data.dims
        if name in data.coords and data.sizes[name] > 1
    }
    if not {"x", "y"} <= names.keys():
        raise TerrafitError(
            f"The array given as {setting} has the dimensions {dict(data.sizes)}. It needs two with "
            "coordinates and at least two cells, such as x and y, or lon and lat."
        )
    return names["y"], names["x"]


def find_coordinate_crs(x: Any, y: Any) -> str | None:
    """Return the CRS of the grid whose dimension coordinates are `x` and `y`, or else None.

    An array that was computed from a coordinate keeps its grid mapping, which may no longer describe it.
    """
    is_coordinate = all(
        isinstance(axis, xr.DataArray) and axis.name in axis.indexes and np.array_equal(axis, axis[axis.name])
        for axis in (x, y)
    )
    return find_grid_mapping(x.coords.to_dataset()) if is_coordinate else None


def read_template_grid(data: Labelled) -> Grid:
    """Return the cells of `data`, whose values and other dimensions are ignored."""
    axes = find_axes(data, "like")
    dataset = data.to_dataset(name="z") if isinstance(data, xr.DataArray) else data
    attributes = {name: data.attrs[name] for name in CRS_ATTRIBUTES if name in data.attrs}
    attributes |= {"crs_wkt": crs} if (crs := find_grid_mapping(dataset)) else {}
    zeros = np.broadcast_to(np.int8(0), [data.sizes[axis] for axis in axes])
    template = xr.DataArray(zeros, {axis: data[axis].variable for axis in axes}, axes, attrs=attributes)
    return _open_grid(template, "like")[1]


def write_base_raster(data: Labelled, path: Path) -> Reference:
    """Write the heights in `data` to the GeoTIFF `path`, one chunk at a time, and return their reference.

    Tasks then read only the window that they need, as they do from a base that was a file to begin with.
    """
    find_axes(data, "minus")
    source, grid = _open_grid(data, "minus")
    transform = rasterio.Affine(grid.width, 0, grid.west, 0, -grid.height, grid.north)
    profile = {"crs": grid.crs, "transform": transform, "dtype": "float64", "nodata": np.nan, "tiled": True}
    with rasterio.open(path, "w", "GTiff", grid.columns, grid.rows, 1, **profile) as raster:
        # The reader has applied the axes' order and direction, the units and the valid range.
        for points in filter(len, read_coordinates(source.chunks)):
            columns, rows = (axis.astype(int) for axis in ~transform @ (points[:, X], points[:, Y]))
            heights = np.full((np.ptp(rows) + 1, np.ptp(columns) + 1), np.nan)
            heights[rows - rows.min(), columns - columns.min()] = points[:, Z]
            raster.write(heights, 1, ((rows.min(), rows.max() + 1), (columns.min(), columns.max() + 1)))
    return source.reference


def _open_grid(data: Labelled, setting: str) -> tuple[Source, Grid]:
    source = open_xarray(data, InputSettings.model_validate({}), f"the array given as {setting}")
    if source.grid is None:
        raise TerrafitError(
            f"The array given as {setting} does not have evenly spaced coordinates. Interpolate it to a grid."
        )
    return source, source.grid


def split_by_time(data: Labelled) -> dict[str, Labelled]:
    """Return each grid along the time dimension of `data` by its ISO date, in order, or else nothing.

    Grids without values are left out, with a notice.
    """
    arrays = [data] if isinstance(data, xr.DataArray) else list(data.data_vars.values())
    arrays = [array for array in arrays if infer_slot(str(array.name)) == "z"] or arrays
    if not (stacks := [array for array in arrays if array.ndim > 2]):
        return {}
    stack = stacks[0]
    time = next((name for name in stack.dims if name == "time" or stack[name].dtype.kind == "M"), None)
    if time is None:
        return {}
    # Dates in other calendars, and text, print in the same form.
    texts = np.datetime_as_string(data[time], "s") if data[time].dtype.kind == "M" else data[time].values
    try:
        times = np.array([str(text).replace(" ", "T") for text in texts], "datetime64[s]")
    except ValueError:
        times = np.array(["NaT"], "datetime64[s]")
    if data[time].dtype.kind in "iufm" or np.isnat(times).any() or len(np.unique(times)) < len(times):
        raise TerrafitError(
            f"The dimension {time} must have a different date for each grid, and has "
            f"{data[time].values!r:.120}. Give it a coordinate of dates, or select one grid."
        )
    dates = [date.removesuffix("T00:00:00") for date in np.datetime_as_string(times).tolist()]
    has_values = stack.notnull().any([name for name in stack.dims if name != time]).values
    if not has_values.any():
        raise TerrafitError(f"The array has no heights at any {time}. Check its missing values.")
    if empty_dates := [date for date, is_used in zip(dates, has_values, strict=True) if not is_used]:
        emit_notice(f"The grids of {format_name_list(empty_dates)} have no heights, and were left out.")
    # Other labels of the time steps would be taken for columns.
    return {
        dates[index]: data.isel({time: index}, drop=True) for index in times.argsort() if has_values[index]
    }
