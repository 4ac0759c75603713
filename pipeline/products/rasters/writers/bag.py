"""Write the hydrographic Bathymetric Attributed Grid (BAG): elevation and uncertainty, in metres."""

import io
import json
import math
from collections.abc import Buffer
from contextlib import ExitStack
from dataclasses import replace
from typing import override

import numpy as np
import rasterio
from rasterio.windows import Window

from pipeline.crs.systems import (
    ELLIPSOID,
    build_metric_3d_crs,
    get_height_unit,
    get_horizontal_crs,
    get_vertical_crs,
)
from pipeline.errors import TerrafitError, emit_notice
from pipeline.paths.outputs import Output, open_draft
from pipeline.products.provenance import encode_infinities
from pipeline.products.rasters.evaluation import Evaluation
from pipeline.products.rasters.product import Product
from pipeline.products.rasters.writers.geotiff import configure_gdal
from pipeline.settings import Settings

BAG_LAYERS = ("elevation", "uncertainty")
BAG_NODATA = 1_000_000.0  # Prescribed by the format.


def check_settings(settings: Settings) -> None:
    """Raise TerrafitError if `settings` cannot produce a BAG, and report the settings that a BAG ignores."""
    if settings.minus:
        raise TerrafitError("A BAG holds a surface, not a change. Write --minus to .tif, .nc or .zarr.")
    if settings.to_crs:
        _check_map_unit(settings.to_crs)
    if set(settings.layers or ()) - set(BAG_LAYERS) or settings.nodata not in (None, BAG_NODATA):
        emit_notice(
            f"A BAG has elevation and uncertainty, and {BAG_NODATA:,.0f} in empty cells, "
            "whatever the options say."
        )


def convert_product(product: Product) -> Product:
    """Return `product` with a BAG's layers and NaN as nodata. Raise TerrafitError for an unsuitable CRS."""
    if not product.reference.crs:
        raise TerrafitError("A BAG must have a coordinate system, and the points have none. Give --crs.")
    _check_map_unit(product.reference.crs)
    return replace(product, layers=BAG_LAYERS, nodata=float("nan"))


def _check_map_unit(crs: str) -> None:
    """Raise TerrafitError if the BAG specification does not allow the horizontal unit of `crs`."""
    system = get_horizontal_crs(crs)
    unit = system.axis_info[0]
    if not math.isclose(unit.unit_conversion_factor, math.radians(1) if system.is_geographic else 1):
        raise TerrafitError(
            f"A BAG's coordinates must be in metres or degrees, and the unit of {system.name} is the "
            f"{unit.unit_name}. Give --to-crs with a system in metres, such as the UTM zone."
        )


class _WriteMonitor:
    """Opens GDAL's files and intercepts their write errors, which HDF5 would lose or be corrupted by."""

    def __init__(self) -> None:
        self._errors: list[OSError] = []

    def open_file(self, path: str, mode: str = "rb") -> io.FileIO:
        """Open `path` in `mode`, as a file that records its write errors instead of raising them."""
        self.raise_error()  # HDF5 must not reopen a truncated file.
        errors = self._errors

        class MonitoredFile(io.FileIO):
            @override
            def write(self, data: Buffer, /) -> int:
                remaining = view = memoryview(data).cast("B")
                try:
                    while remaining:
                        remaining = remaining[super().write(remaining) :]
                except OSError as error:
                    errors.append(error)
                return len(view)

            @override
            def truncate(self, size: int | None = None, /) -> int:
                try:
                    return super().truncate(size)
                except OSError as error:
                    errors.append(error)
                    return size or 0

        return MonitoredFile(path, mode)

    def raise_error(self) -> None:
        """Raise the first write error, if there was one."""
        if self._errors:
            raise self._errors[0]


def write_bag(path: Output, evaluation: Evaluation) -> None:
    """Write `evaluation`, whose product is from `convert_product`, to `path` in metres, positive up."""
    product = evaluation.product
    reference, crs = product.reference, str(product.reference.crs)
    metres_per_unit = get_height_unit(reference) or 1.0
    vertical_crs = get_vertical_crs(build_metric_3d_crs(crs, reference)) if reference.datum else None
    # GDAL interprets a vertical CRS with no axis as depths.
    datum_name = "ellipsoid" if reference.datum == ELLIPSOID else "unknown"
    fallback_wkt = f'VERT_CS["{datum_name}",VERT_DATUM["{datum_name}",2000],UNIT["metre",1],AXIS["Up",UP]]'
    options = {
        "VAR_VERT_WKT": vertical_crs.to_wkt("WKT1_GDAL") if vertical_crs else fallback_wkt,
        # The specification's other types each name a method, such as CUBE's or NOAA's, that is not this one.
        "VAR_VERTICAL_UNCERT_CODE": "unknown",
        "VAR_ABSTRACT": f"Made by {product.tags.get('software')}. The uncertainty is one standard deviation.",
        # GDAL would expand ${...} in a file's name, so the dollar is written as JSON's escape for it.
        "VAR_PROCESS_STEP_DESCRIPTION": json.dumps(encode_infinities(product.tags)).replace("$", "\\u0024"),
    }
    raster = product.raster
    profile = {
        "width": raster.columns,
        "height": raster.rows,
        "count": 2,
        "dtype": "float32",
        "nodata": BAG_NODATA,
    }
    georeference = {"crs": get_horizontal_crs(crs).to_wkt(), "transform": rasterio.Affine(*raster.transform)}
    monitor = _WriteMonitor()
    with open_draft(path) as draft, configure_gdal(), ExitStack() as stack:
        stack.callback(monitor.raise_error)  # Runs after the file is closed, and supersedes any later error.
        output = stack.enter_context(
            rasterio.open(draft, "w", "BAG", opener=monitor.open_file, **profile, **georeference, **options)
        )
        for rows, columns, (z, deviation) in evaluation.compute_blocks():
            bands = np.nan_to_num(
                np.array([z * (metres_per_unit * reference.up_sign), deviation * metres_per_unit]),
                nan=BAG_NODATA,
            )
            output.write(bands, window=Window(columns.start, rows.start, len(columns), len(rows)))
            monitor.raise_error()
