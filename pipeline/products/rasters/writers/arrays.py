"""Write Zarr and NetCDF rasters with CF metadata."""

import zlib
from functools import partial
from typing import Any

import numpy as np
lazy import netCDF4
lazy import numcodecs
lazy import zarr

from pipeline.paths.locations import fetch_concurrently
from pipeline.paths.outputs import Output, open_draft, open_draft_directory, write_file
from pipeline.products.provenance import encode_infinities
from pipeline.products.rasters.evaluation import Evaluation
from pipeline.products.rasters.product import CHUNK_SIDE, GRID_MAPPING, Product
from pipeline.products.rasters.writers.chunks import deflate_array, split_chunks
from pipeline.spatial.tiling import BLOCK_SIDE, TileGrid, Window


def write_zarr(path: Output, evaluation: Evaluation) -> None:
    """Write `evaluation` to `path` in Zarr format 2, which more versions of GDAL read than format 3.

    The tasks write their chunks directly, or return them if the workers cannot access the directory.
    """
    with open_draft_directory(path) as directory:
        shared_directory = directory if evaluation.engine.can_workers_access(directory) else None
        skipped_windows = set(TileGrid(BLOCK_SIDE).split_window(evaluation.product.raster.window))
        for window, chunks in evaluation.encode_blocks(partial(_encode_zarr_chunks, shared_directory)):
            _write_files(directory, chunks)
            skipped_windows.remove(window)
        _write_zero_chunks(directory, evaluation.product, skipped_windows)
        _write_files(directory, _encode_zarr_metadata(evaluation))


def _encode_zarr_chunks(
    directory: Output | None, product: Product, rows: range, columns: range, layers: list[np.ndarray]
) -> tuple[Window, dict[str, bytes]]:
    """Compress a block. Return its window and its chunks by name, or write the chunks to `directory`."""
    chunks, top, left = {}, rows.start // CHUNK_SIDE, columns.start // CHUNK_SIDE
    for layer, values in zip(product.layers, layers, strict=True):
        fill_value = product.get_fill_value(layer)
        for row, column, chunk in split_chunks(values, CHUNK_SIDE, 0 if fill_value is None else fill_value):
            if fill_value is None or not (np.isnan(chunk) | (chunk == fill_value)).all():
                chunks[f"{layer}/{top + row}.{left + column}"] = deflate_array(chunk)
    if directory is None:
        return Window.from_ranges(rows, columns), chunks
    _write_files(directory, chunks)
    return Window.from_ranges(rows, columns), {}


def _write_zero_chunks(directory: Output, product: Product, windows: set[Window]) -> None:
    """Write the chunks in `windows` of the integer layers, which have no fill value.

    Format 2 leaves a missing chunk undefined if `get_fill_value` is null, and xarray would read a fill value
    of 0 as NaN. So only a stored chunk is 0 for every reader.
    """
    for layer in product.layers:
        if product.get_fill_value(layer) is None and windows:
            data = zlib.compress(np.zeros((CHUNK_SIDE, CHUNK_SIDE), product.get_dtype(layer)).tobytes())
            names = [
                f"{layer}/{top // CHUNK_SIDE}.{left // CHUNK_SIDE}"
                for window in windows
                for top in window.rows[::CHUNK_SIDE]
                for left in window.columns[::CHUNK_SIDE]
            ]
            fetch_concurrently(partial(write_file, directory, data=data), names)


def _write_files(directory: Output, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        write_file(directory, name, data)


def _encode_zarr_metadata(evaluation: Evaluation) -> dict[str, bytes]:
    """Return the metadata and coordinate files by name, ending with those that a reader opens first."""
    product, compressor = evaluation.product, numcodecs.Zlib(1)
    files: dict[str, Any] = {}
    group = zarr.open_group(
        files, mode="w", zarr_format=2, attributes=encode_infinities(product.build_global_attributes())
    )
    for name, (dimensions, values, attributes) in product.build_coordinates().items():
        group.create_array(
            name,
            data=values,
            fill_value=None,
            compressors=compressor,
            attributes=attributes | {"_ARRAY_DIMENSIONS": dimensions},
            config={"write_empty_chunks": True},
        )
    common_attributes: dict[str, Any] = {"_ARRAY_DIMENSIONS": ("y", "x"), "coordinates": GRID_MAPPING}
    if product.reference.crs:
        common_attributes["_CRS"] = {"wkt": product.reference.crs}  # GDAL reads the CRS from this attribute.
    ranges = {
        layer: {"actual_range": extremes.tolist()} for layer, extremes in _compute_ranges(evaluation).items()
    }
    for layer in product.layers:
        group.create_array(
            layer,
            shape=product.raster.shape,
            chunks=(CHUNK_SIDE, CHUNK_SIDE),
            dtype=product.get_dtype(layer),
            fill_value=product.get_fill_value(layer),
            compressors=compressor,
            attributes=product.build_layer_attributes(layer) | common_attributes | ranges.get(layer, {}),
        )
    zarr.consolidate_metadata(group.store)
    return {name: files[name].to_bytes() for name in sorted(files, reverse=True)}


def write_netcdf(path: Output, evaluation: Evaluation) -> None:
    """Write `evaluation` to the compressed NetCDF-4 file `path`, one block at a time."""
    product = evaluation.product
    with open_draft(path, RuntimeError) as draft, netCDF4.Dataset(draft, "w") as file:
        file.setncatts(_encode_strings(product.build_global_attributes()))
        for axis, size in zip("yx", product.raster.shape, strict=True):
            file.createDimension(axis, size)
        for name, (dimensions, values, attributes) in product.build_coordinates().items():
            variable = file.createVariable(name, values.dtype, dimensions)
            variable.setncatts(_encode_strings(attributes))
            variable[...] = values
        options: dict[str, Any] = {"compression": "zlib", "complevel": 1}
        options["chunksizes"] = np.minimum(product.raster.shape, CHUNK_SIDE)
        for layer in product.layers:
            fill = product.get_fill_value(layer)
            variable = file.createVariable(
                layer, product.get_dtype(layer), ("y", "x"), fill_value=0 if fill is None else fill, **options
            )
            variable.setncatts(product.build_layer_attributes(layer) | {"coordinates": GRID_MAPPING})
        for rows, columns, layers in evaluation.compute_blocks():
            for layer, values in zip(product.layers, layers, strict=True):
                file[layer][rows.start : rows.stop, columns.start : columns.stop] = values
        for layer, extremes in _compute_ranges(evaluation).items():
            file[layer].actual_range = extremes
            if product.get_fill_value(layer) is None:
                # Unwritten cells still read as 0, which readers then treat as a count instead of nodata.
                file[layer].delncattr("_FillValue")


def _compute_ranges(evaluation: Evaluation) -> dict[str, np.ndarray]:
    """Return the minimum and maximum of each non-empty layer."""
    product = evaluation.product
    layer_statistics = zip(product.layers, evaluation.statistics.finalize(), strict=True)
    return {
        layer: np.array(statistics[:2], product.get_dtype(layer))
        for layer, statistics in layer_statistics
        if statistics
    }


def _encode_strings(attributes: dict[str, Any]) -> dict[str, Any]:
    """Encode the strings in `attributes` as UTF-8.

    Non-ASCII text, such as "120°W", would otherwise get a NetCDF type that GMT cannot read.
    """
    return {name: value.encode() if isinstance(value, str) else value for name, value in attributes.items()}
