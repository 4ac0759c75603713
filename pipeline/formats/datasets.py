"""Points and grids in xarray objects, NetCDF files and Zarr stores, read through Dask.

The attributes of the CF conventions give the variables' roles, units, valid ranges and datum.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from dask.delayed import delayed
lazy import pyproj
lazy import zarr

from pipeline.crs.systems import ELLIPSOID, MEAN_SEA_LEVEL, get_horizontal_crs, get_horizontal_unit
from pipeline.errors import TerrafitError
from pipeline.formats.arrays import open_dask_array
from pipeline.formats.column_mapping import ROLE_SLOTS, ColumnMapping, map_columns
from pipeline.formats.source import Batch, Source, translate_read_errors
from pipeline.paths.locations import Location, to_zarr_store
from pipeline.settings import InputSettings
from pipeline.settings.inputs import parse_unit
from pipeline.store.reference import Reference, get_metres_per_unit, get_stored_unit, get_stored_unit_factor
from pipeline.store.survey import Grid

CRS_ATTRIBUTES = ("crs_wkt", "spatial_ref", "crs", "epsg")
STANDARD_NAMES = {
    "x": "projection_x_coordinate",
    "y": "projection_y_coordinate",
    "lon": "longitude",
    "lat": "latitude",
    "depth": r"sea_floor_depth(_below_\w+)?|depth(_below_geoid)?",
    "height": r"(surface_|bedrock_|ground_level_)?altitude|(surface_)?height_above_(mean_sea_level|geoid"
    r"|reference_ellipsoid|geopotential_datum)",
}
DEGREE_UNITS = {"lon": r"degrees?_?(east|e)", "lat": r"degrees?_?(north|n)"}
DATUM_SUFFIXES = {"mean_sea_level": MEAN_SEA_LEVEL, "reference_ellipsoid": ELLIPSOID}


class _VariableDecoder(NamedTuple):
    """Converts a variable's values to a column: scaled, with NaN outside the valid range."""

    scale: float = 1.0
    low: float = -np.inf  # The valid range, before scaling.
    high: float = np.inf

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if self == _VariableDecoder():
            return values
        return np.where(
            (values >= self.low) & (values <= self.high), values.astype(float) * self.scale, np.nan
        )


def _parse_cf_reference(attributes: Mapping[Any, Any]) -> Reference:
    """Return the reference in `attributes`: those of a height variable, merged with its dataset's."""
    crs = next((attributes[key] for key in CRS_ATTRIBUTES if key in attributes), None)
    positive: Any = str(attributes.get("positive")).lower()
    standard_name, units = str(attributes.get("standard_name")), attributes.get("units")
    role = infer_cf_role(attributes)
    datum = (
        next((datum for suffix, datum in DATUM_SUFFIXES.items() if standard_name.endswith(suffix)), None)
        if role
        else None
    )
    if positive not in ("up", "down"):
        positive = {"depth": "down", "height": "up"}.get(role or "")
    return Reference(
        crs=None if crs is None else str(crs),
        datum=datum,
        z_unit=get_stored_unit(units),
        positive=positive,
    )


def find_grid_mapping(dataset: xr.Dataset) -> str | None:
    """Return the coordinate system of the grid mapping of `dataset`. A rotated pole gives none."""
    referenced = {
        v.attrs.get("grid_mapping", v.encoding.get("grid_mapping")) for v in dataset.variables.values()
    }
    ranked = sorted(dataset.variables.items(), key=lambda item: item[0] not in referenced)
    for attributes in (variable.attrs for _, variable in ranked if not variable.ndim):
        if attributes.get("grid_mapping_name") == "rotated_latitude_longitude":
            return None
        if crs := _parse_cf_reference(attributes).crs:
            return crs
        if "grid_mapping_name" in attributes:
            return _convert_grid_mapping(dataset, attributes)
    return None


def _find_cf_roles(dataset: xr.Dataset, crs: str | None) -> dict[str, str]:
    """Return the names of the variables that CF attributes mark as coordinates and heights, by role.

    Projected coordinates are used if `crs` is projected, and otherwise longitude and latitude.
    """
    names_by_role: dict[str, list[str]] = {}
    for name, variable in dataset.variables.items():
        if variable.ndim and (role := infer_cf_role(variable.attrs)):
            names_by_role.setdefault(role, []).append(str(name))
    is_projected = bool(crs) and not get_horizontal_crs(str(crs)).is_geographic
    pairs = [("x", "y")] if is_projected else [("lon", "lat"), ("x", "y")]
    pair = next((pair for pair in pairs if all(len(names_by_role.get(role, ())) == 1 for role in pair)), ())
    roles = {role: names_by_role[role][0] for role in pair}
    # A coordinate of depth levels is not the sea floor.
    heights = [
        (role, name)
        for role in ("height", "depth")
        for name in names_by_role.get(role, ())
        if name not in dataset.dims
    ]
    return roles | (dict(heights) if len(heights) == 1 else {})


def _create_decoder(
    variable: xr.DataArray, slot: str, crs: str | None, z_unit: str | None = None
) -> _VariableDecoder:
    """Return the decoder of the `variable` that fills `slot`, such as "x". `z_unit` overrides its unit."""
    attributes, packing = variable.attrs, variable.encoding
    metres = get_metres_per_unit(attributes.get("units"))
    if slot in ("x", "y") and metres and not (crs and get_horizontal_crs(crs).is_geographic):
        # Without a coordinate system, only a unit that heights cannot have needs converting.
        unit = get_horizontal_unit(crs) or (metres if parse_unit(attributes["units"]) else 1.0)
        # Writers use "feet" for either foot, and the CRS determines which.
        scale = 1.0 if np.isclose(metres, unit, rtol=1e-5) else metres / unit
    else:
        scale = get_stored_unit_factor(attributes.get("units")) if slot == "z" and not z_unit else 1.0
    if slot != "z":
        # Files often give longitudes a range of -180 to 180 and then run past it.
        return _VariableDecoder(scale)
    valid_range = attributes.get(
        "valid_range", (attributes.get("valid_min", -np.inf), attributes.get("valid_max", np.inf))
    )
    try:
        low, high = (float(np.squeeze(limit)) for limit in valid_range)
    except TypeError, ValueError:
        raise TerrafitError(
            f"The valid range of {variable.name}, {valid_range}, is not two numbers. Correct it."
        ) from None
    step, is_packed = packing.get("scale_factor", 1), np.dtype(packing.get("dtype", float)).kind in "iu"
    limits = [attributes[key] for key in ("valid_range", "valid_min", "valid_max") if key in attributes]
    # Limits of the packed type are packed values. Half a step more allows for rounding as they are unpacked.
    if is_packed and all(np.asarray(limit).dtype.kind in "iu" for limit in limits):
        low, high = sorted(
            float(limit * step + packing.get("add_offset", 0)) for limit in (low - 0.5, high + 0.5)
        )
    return _VariableDecoder(scale, low, high)


def infer_cf_role(attributes: Mapping[Any, Any]) -> str | None:
    """Return the role, such as "lon" or "depth", that a variable's CF `attributes` give it, or None."""
    for table, key in ((STANDARD_NAMES, "standard_name"), (DEGREE_UNITS, "units")):
        for role, pattern in table.items():
            if re.fullmatch(pattern, str(attributes.get(key)).strip().lower()):
                return role
    return (
        {"X": "x", "Y": "y"}.get(str(attributes.get("axis"))) if "standard_name" not in attributes else None
    )


def _convert_grid_mapping(dataset: xr.Dataset, attributes: Mapping[Any, Any]) -> str:
    """Return the WKT of CF `attributes`. Their false origin is in the unit of x, but pyproj takes metres."""
    x = next(
        (v for name, v in dataset.variables.items() if infer_cf_role(v.attrs) == "x" or name == "x"), None
    )
    metres = (x is not None and get_metres_per_unit(x.attrs.get("units"))) or 1.0
    origin = {
        key: attributes[key] * metres for key in ("false_easting", "false_northing") if key in attributes
    }
    try:
        return pyproj.CRS.from_cf({**attributes, **origin}).to_wkt()
    except (pyproj.exceptions.CRSError, KeyError) as error:
        raise TerrafitError(f"The dataset's grid mapping cannot be used ({error}). Give --crs.") from None


def open_netcdf(path: Location, settings: InputSettings) -> Source:
    """Open the points or the grid in the local NetCDF file at `path`."""
    if not isinstance(path, Path):
        raise TerrafitError(f"Cannot read NetCDF by URL: {path}. Copy it to a disk, or save it as Zarr.")
    with translate_read_errors(path, "NetCDF", OSError, ValueError):
        dataset = xr.open_dataset(path, engine="netcdf4", decode_times=False, chunks={})
    return replace(open_xarray(dataset, settings, path.name), path=path)


def open_zarr(path: Location, settings: InputSettings) -> Source:
    """Open the Zarr store at `path`: one (N, 3) array, a group of columns, or an xarray dataset."""
    with translate_read_errors(path, "Zarr", OSError, ValueError):
        root = zarr.open(to_zarr_store(path), mode="r")
        arrays = {path.name: root} if isinstance(root, zarr.Array) else dict(root.arrays())
    has_dimension_names = all(
        "_ARRAY_DIMENSIONS" in array.attrs
        or getattr(array.metadata, "dimension_names", None)
        or not array.ndim
        for array in arrays.values()
    )
    tables = [array for array in arrays.values() if array.ndim == 2]
    if len(arrays) == len(tables) == 1:
        _check_missing_chunks(path, tables[0])
        points = da.from_zarr(tables[0])
        source = open_dask_array(points, settings.chunk_size)
        return replace(
            source,
            name=path.name,
            path=path,
            reference=_read_array_reference({**root.attrs, **tables[0].attrs}),
        )
    if has_dimension_names:
        dataset = xr.open_zarr(to_zarr_store(path), consolidated=False, decode_times=False)
    else:
        columns = {
            name: (f"rows-{array.shape[0]}", da.from_zarr(array), dict(array.attrs))
            for name, array in arrays.items()
            if array.ndim == 1
        }
        dataset = xr.decode_cf(xr.Dataset(columns, attrs=dict(root.attrs)), decode_times=False)
    source, variable_names = _open_dataset(dataset, settings, path.name)
    for name in variable_names:
        _check_missing_chunks(path, arrays[name])
    return replace(source, path=path)


def open_xarray(data: xr.Dataset | xr.DataArray, settings: InputSettings, name: str = "dataset") -> Source:
    """Open `data`, which is an (N, 3) array, columns of equal length, or a grid. Messages call it `name`."""
    if isinstance(data, xr.DataArray):
        if data.ndim == 2 and data.shape[1] == 3 and not set(data.dims) <= set(data.coords):
            return replace(
                open_dask_array(data.chunk().data, settings.chunk_size),
                reference=_read_array_reference(data.attrs),
            )
        data = data.to_dataset(name=data.name or "z")
    return _open_dataset(data, settings, name)[0]


def _open_dataset(dataset: xr.Dataset, settings: InputSettings, name: str) -> tuple[Source, list[str]]:
    """Return the source, and the variables that it reads."""
    dataset = dataset.squeeze()
    names = [str(key) for key, variable in dataset.variables.items() if variable.ndim]
    numeric = [dataset[key].dtype.kind in "iuf" for key in names]
    attributes = dict(dataset.attrs)
    if not settings.crs and (mapping := find_grid_mapping(dataset)):
        attributes["crs_wkt"] = mapping
    dataset_reference = _parse_cf_reference(attributes)
    roles = _find_cf_roles(dataset, settings.crs or dataset_reference.crs)
    columns = map_columns(
        name, names or [""], numeric or [False], _add_cf_roles(settings, roles), stated=dataset_reference
    )
    used = [names[position] for position in columns.positions.values()]
    x, y, z = (dataset[names[columns.positions[axis]]] for axis in "xyz")
    if (
        z.ndim > 2
        or {*x.dims, *y.dims} != set(z.dims)
        or any(set(dataset[key].dims) - set(z.dims) for key in used)
    ):
        raise TerrafitError(
            f"In {name}, {z.name} has dimensions {dict(z.sizes)}, {x.name} has {dict(x.sizes)} and {y.name} "
            f"has {dict(y.sizes)}. Give columns of one length, or a single grid of heights."
        )
    stated = _parse_cf_reference({**attributes, **z.attrs}).model_dump(exclude_none=True)
    reference = columns.reference.model_copy(update=stated)
    if "z_unit" in stated:
        columns = replace(columns, z_factor=1.0)  # The attribute overrides a unit in the variable's name.
    crs = settings.crs or reference.crs
    decoders = [
        _create_decoder(dataset[key], slot, crs, settings.z_unit)
        for slot, key in zip(columns.positions, used, strict=True)
    ]
    block_length = settings.chunk_size if z.ndim == 1 else math.isqrt(settings.chunk_size)
    blocks = []
    for key in used:
        variable = dataset[key].variable.to_base_variable().chunk(block_length)
        variable = variable.set_dims(dict(z.sizes))  # type: ignore[no-untyped-call]
        blocks.append(variable.transpose(*z.dims).data.rechunk(block_length).to_delayed().ravel())
    convert = delayed(partial(_convert_blocks, columns, decoders), traverse=False)
    chunks = [convert(*values) for values in zip(*blocks, strict=True)]
    grid = None
    if z.ndim == 2 and x.ndim == y.ndim == 1:
        grid = _infer_grid(
            _create_decoder(x, "x", crs)(x.values), _create_decoder(y, "y", crs)(y.values), reference.crs
        )
    row_count = z.size if z.ndim == 1 else 0  # A grid may be mostly empty.
    return Source(
        name,
        chunks,
        reference,
        None,
        grid,
        columns.weight_role,
        row_count=row_count,
        has_classes=columns.has_classes,
        has_line_ids=columns.has_line_ids,
    ), used


def _add_cf_roles(settings: InputSettings, roles: Mapping[str, str]) -> InputSettings:
    """Return `settings` with the CF `roles` added to --columns, except slots and variables that it names."""
    requested = [entry.partition("=") for entry in settings.columns or ()]
    if not roles or not all(equals for _, equals, _ in requested):
        return settings
    slots, requested_names = (
        {ROLE_SLOTS.get(role.strip().lower()) for role, *_ in requested},
        {name.strip() for *_, name in requested},
    )
    added = [
        f"{role}={name}"
        for role, name in roles.items()
        if ROLE_SLOTS[role] not in slots and name not in requested_names
    ]
    return settings.model_copy(update={"columns": (*(settings.columns or ()), *added)})


def _convert_blocks(
    columns: ColumnMapping, decoders: Sequence[_VariableDecoder], *blocks: np.ndarray
) -> Batch:
    values = [decode(column) for decode, column in zip(decoders, blocks, strict=True)]
    heights = values[list(columns.positions).index("z")]
    # A grid's empty cells are not faulty points.
    selection = ~np.isnan(heights) if heights.ndim == 2 else slice(None)
    return columns.build_batch([column[selection] for column in values])


def _read_array_reference(attributes: Mapping[Any, Any]) -> Reference:
    """Return what the attributes of one (N, 3) array state."""
    if (
        attributes.get("units")
        and not parse_unit(attributes["units"])
        and _parse_cf_reference(attributes).z_unit
    ):
        raise TerrafitError(
            f"An array of x, y and z has the unit {attributes['units']!r}, which could be that "
            "of all three or of the heights. Convert it to metres, or save a variable for each."
        )
    return _parse_cf_reference(attributes)


def _infer_grid(x: np.ndarray, y: np.ndarray, crs: str | None) -> Grid | None:
    """Return the cells centred on these coordinates, or None if they are not evenly spaced."""
    x, y = x.astype(float), y.astype(float)
    width, height = (float(np.ptp(axis)) / (len(axis) - 1) for axis in (x, y))
    if not all(
        np.allclose(np.abs(np.diff(axis)), step, rtol=0.01, atol=0)
        for axis, step in ((x, width), (y, height))
    ):
        return None
    west, north = float(x.min()) - width / 2, float(y.max()) + height / 2
    return Grid(crs=crs, west=west, north=north, width=width, height=height, rows=len(y), columns=len(x))


def _check_missing_chunks(path: Location, array: Any) -> None:
    """Raise if `array` lacks chunks. Zarr reads them as the fill value, which could be a valid coordinate."""
    fill = array.fill_value
    is_nodata = array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in array.attrs and fill is not None
    if (
        is_nodata
        or (fill is not None and np.isnan(fill))
        or array.attrs.get("_FillValue") == fill is not None
    ):
        return
    if (missing_count := array.nchunks - array.nchunks_initialized) > 0:
        raise TerrafitError(
            f"{path} lacks {missing_count:,} of the {array.nchunks:,} chunks of "
            f"{array.basename or 'its array'}, which would read as {fill or 0}. Copy it again or, if those "
            "values are real, write it with write_empty_chunks=True."
        )
