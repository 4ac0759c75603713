"""The description of a raster that every writer receives, and its CF metadata."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.crs.systems import ELLIPSOID, MEAN_SEA_LEVEL, get_horizontal_crs, parse_crs
from pipeline.products.provenance import build_view_tags
from pipeline.products.rasters.gridder import Gridder
from pipeline.products.rasters.layers import HEIGHT, HEIGHT_DIFFERENCE, HEIGHT_RATE, LAYERS
from pipeline.products.rasters.writers.overviews import Resampling
from pipeline.spatial.raster import Raster
from pipeline.store.reference import Reference

GRID_MAPPING = "spatial_ref"
CF_UNITS = {"m": "m", "ft": "ft", "us-ft": "US_survey_foot"}
CHUNK_SIDE = 512  # In cells, for every format. It is the default of GDAL's COG driver.
# GDAL masks a 32-bit value within four epsilons of nodata, relatively. Real values keep twice as far.
NODATA_CLEARANCE = 8 * float(np.finfo(np.float32).eps)
# CF's names for heights and depths from a datum that it knows.
STANDARD_NAMES = {
    (ELLIPSOID, 1): "height_above_reference_ellipsoid",
    (ELLIPSOID, -1): "sea_floor_depth_below_reference_ellipsoid",
    (MEAN_SEA_LEVEL, 1): "height_above_mean_sea_level",
    (MEAN_SEA_LEVEL, -1): "sea_floor_depth_below_mean_sea_level",
}

# Rows, columns and one array for each layer. Blocks come in any order, and omitted cells are empty.
Blocks = Iterable[tuple[range, range, list[np.ndarray]]]


class CfVariable(NamedTuple):
    """A CF variable, in the order of the arguments of `xarray.Variable`."""

    dimensions: tuple[str, ...]
    values: np.ndarray
    attributes: dict[str, Any]


def move_off_nodata(values: np.ndarray, nodata: float, up: int) -> None:
    """Move the `values` that GDAL would mask as `nodata` just above it, in place. `up` is -1 for depths."""
    clearance = max(NODATA_CLEARANCE * abs(nodata), float(np.finfo(np.float32).tiny))
    values[np.abs(values - np.float32(nodata)) < clearance] = nodata + up * clearance


@dataclass(frozen=True)
class Product:
    """The grid, spatial reference, layer names, metadata tags and nodata value of a raster output."""

    raster: Raster
    reference: Reference
    layers: tuple[str, ...]
    tags: Mapping[str, Any]
    nodata: float = np.nan

    @classmethod
    def from_gridder(
        cls, gridder: Gridder, layers: Iterable[str], tags: Mapping[str, Any], nodata: float | None = None
    ) -> Product:
        """Return the product with `layers` on the raster of `gridder`.

        `tags` gain the view and the resolution, and lose entries that are None. `nodata` defaults to NaN.
        """
        tags = {
            name: value if type(value) in (int, float) else str(value)
            for name, value in {**tags, **build_view_tags(gridder.layout.view)}.items()
            if value is not None
        }
        tags |= {"resolution": gridder.raster.resolution, "shoal_safe": int(gridder.shoal_safe)}
        fill_value = float(np.float32(np.nan if nodata is None else nodata))
        return cls(gridder.raster, gridder.reference, tuple(dict.fromkeys(layers)), tags, fill_value)

    def get_dtype(self, layer: str) -> np.dtype:
        """Return the data type of `layer` in a file."""
        return np.dtype(np.float32 if LAYERS[layer].dtype is np.float64 else LAYERS[layer].dtype)

    def get_fill_value(self, layer: str) -> float | None:
        """Return the value of empty cells in `layer`, or None for an integer layer."""
        return self.nodata if self.get_dtype(layer).kind == "f" else None

    def get_resampling(self, layer: str) -> Resampling:
        """Return the resampling method for the overviews of `layer`. Depths swap "max" and "min"."""
        method = LAYERS[layer].resampling
        if self.reference.up_sign < 0 and method in ("max", "min"):
            return "min" if method == "max" else "max"
        return method

    def encode(self, layers: list[np.ndarray]) -> list[np.ndarray] | None:
        """Return a block's `layers` with the file's data types and nodata, or None if all cells are empty."""
        stored = [
            values.astype(self.get_dtype(name)) for name, values in zip(self.layers, layers, strict=True)
        ]
        floats = [values for values in stored if values.dtype.kind == "f"]
        if len(floats) == len(stored) and all(np.isnan(values).all() for values in floats):
            return None
        for values in floats if not np.isnan(self.nodata) else ():
            move_off_nodata(values, self.nodata, self.reference.up_sign)
            values[np.isnan(values)] = self.nodata
        return stored

    def get_title(self, layer: str) -> str:
        """Return the band title of `layer`. The layer "elevation" may contain depths, or a change."""
        if layer != "elevation":
            return layer
        return "change" if "minus" in self.tags else "depth" if self.reference.up_sign < 0 else layer

    def build_layer_attributes(self, layer: str) -> dict[str, Any]:
        """Return the CF attributes of `layer`."""
        definition, z_unit, title = LAYERS[layer], self.reference.z_unit, self.get_title(layer)
        quantity = "depth" if self.reference.up_sign < 0 else "elevation"
        descriptions = {
            "elevation": "elevation at the cell's centre",
            "depth": "depth at the cell's centre",
            "change": f"change in {quantity}: the surface minus {self.tags.get('minus')}",
        }
        is_absolute_height = layer == "elevation" and title != "change"
        height_unit = z_unit and CF_UNITS[z_unit]
        units = {
            HEIGHT: height_unit,
            HEIGHT_DIFFERENCE: height_unit,
            HEIGHT_RATE: z_unit and f"{height_unit} year-1",
        }
        attributes = {
            "long_name": descriptions.get(
                title, definition.description.replace("elevation", self.get_title("elevation"))
            ),
            "standard_name": is_absolute_height
            and STANDARD_NAMES.get((self.reference.datum or "", self.reference.up_sign)),
            "units": units.get(definition.unit, definition.unit),
            "positive": (self.reference.positive or "up") if definition.unit == HEIGHT else None,
            "grid_mapping": GRID_MAPPING,
        }
        return {name: value for name, value in attributes.items() if value}

    def build_global_attributes(self) -> dict[str, Any]:
        """Return the file's CF attributes, including the tags."""
        # Without node_offset, GMT takes the values for those of the cells' corners.
        return {"Conventions": "CF-1.8", "node_offset": 1, **self.tags}

    def build_coordinates(self) -> dict[str, CfVariable]:
        """Return the CF variables for y, x and the grid mapping, by name."""
        raster, crs = self.raster, self.reference.crs
        axes = {
            axis: {"axis": axis.upper(), "standard_name": f"projection_{axis}_coordinate"} for axis in "xy"
        }
        width, _, west, _, height, north = raster.transform
        mapping = {
            "GeoTransform": " ".join(repr(float(value)) for value in (west, width, 0, north, 0, height))
        }
        if crs:
            cf_axes = {axis.get("axis"): axis for axis in get_horizontal_crs(crs).cs_to_cf()}
            axes = {axis: cf_axes.get(axis.upper(), default) for axis, default in axes.items()}
            mapping |= parse_crs(crs).to_cf() | {"spatial_ref": crs}
        centres = {"y": raster.compute_y(range(raster.rows)), "x": raster.compute_x(range(raster.columns))}
        return {
            axis: CfVariable(
                (axis,), values, axes[axis] | {"actual_range": [float(values.min()), float(values.max())]}
            )
            for axis, values in centres.items()
        } | {GRID_MAPPING: CfVariable((), np.array(0, np.int32), mapping)}
