"""A lazy xarray Dataset of a raster's layers, and of its heights after each epoch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import rioxarray  # noqa: F401  (gives Dataset its `rio`)
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from pipeline.crs.systems import get_height_unit
from pipeline.errors import TerrafitError
from pipeline.formats.labelled_arrays import Labelled, find_axes
from pipeline.products.rasters.gridder import Gridder
from pipeline.products.rasters.layers import LAYERS
from pipeline.products.rasters.product import GRID_MAPPING, Product
from pipeline.runtime.local_engines import InlineEngine
from pipeline.settings import Layer
from pipeline.spatial.tiling import BLOCK_SIDE
from pipeline.store.files import Files
from pipeline.store.keys import compute_key
from pipeline.store.reference import find_z_unit
from pipeline.store.survey import Survey
from pipeline.surface.epochs import fit_subset, group_by_epoch, select_surveys
from pipeline.surface.model import Model

HISTORY_VARIABLE = "history"

type Chunks = int | str | Mapping[str, Any]
CHUNKS = {"time": 1, "y": BLOCK_SIDE, "x": BLOCK_SIDE}
# xarray labels a plot with `long_name`, so a layer with a long description gets a short label.
LABELS = {
    "uncertainty": "standard deviation",
    "count": "points per cell",
    "slope": "slope",
    "aspect": "aspect",
    "hillshade": "hillshade",
    "survey": "survey number",
    "dsm": "top surface",
    "chm": "height above ground",
    "significant": "fill (1) or cut (-1)",
    "rate": "change per year",
    "rate_uncertainty": "standard deviation per year",
}


@dataclass(frozen=True)
class EpochHistory:
    """The surface after each epoch, on one raster. Earlier epochs are fitted only where they are read."""

    gridder: Gridder
    full_model: Model
    epochs: list[list[Survey]]
    max_gap: float | None

    @classmethod
    def from_gridder(cls, gridder: Gridder, full_model: Model, max_gap: float | None) -> EpochHistory:
        """Return the history of the surveys in `gridder`. `full_model` has all the store's surveys.

        `max_gap` is the gap limit in map units, or None for the default.
        """
        return cls(
            gridder, full_model, group_by_epoch(gridder.model.manifest.sort_surveys_by_date()), max_gap
        )

    @property
    def names(self) -> np.ndarray:
        """The name of each epoch's last survey."""
        return np.array([epoch[-1].name for epoch in self.epochs])

    @property
    def times(self) -> np.ndarray:
        """The epochs' dates. If one is undated, all are strings that --as-of accepts: a date or a name."""
        dates = [epoch[0].date for epoch in self.epochs]
        if all(dates):
            return np.array(dates, "datetime64[us]")
        return np.array(
            [
                date.removesuffix("T00:00:00") if date else name
                for date, name in zip(dates, self.names, strict=True)
            ]
        )

    def compute_heights(self, epoch_index: int, rows: range, columns: range) -> np.ndarray:
        """Return the heights that --as-of gives for epoch `epoch_index`, in `rows` and `columns`."""
        layout, surveys = (
            self.gridder.layout,
            [survey for epoch in self.epochs[: epoch_index + 1] for survey in epoch],
        )
        box = layout.view.convert_box_to_store(layout.raster.crop(rows, columns).bounds)
        model = fit_subset(
            InlineEngine(),
            self.full_model,
            select_surveys(self.full_model.manifest, surveys),
            box,
            Files.create_temporary(),
        )
        return Gridder.from_layout(
            model, layout, self.max_gap, shoal_safe=self.gridder.shoal_safe
        ).compute_layers(["elevation"], rows, columns)[0]


def chunk_dataset(dataset: xr.Dataset, gridder: Gridder, chunks: Chunks) -> xr.Dataset:
    """Return the lazy `dataset` of `gridder` backed by Dask arrays.

    `chunks` is a size or "auto", for both map axes or by dimension. Other dimensions get the default.
    """
    sizes: dict[Any, Any] = {name: CHUNKS.get(str(name), BLOCK_SIDE) for name in dataset.dims}
    sizes |= chunks if isinstance(chunks, Mapping) else dict.fromkeys(sizes.keys() - {"time"}, chunks)
    try:
        chunked = dataset.chunk(
            sizes, name_prefix="", token=compute_key(repr(gridder), repr(dataset.indexes))
        )
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise TerrafitError(
            f"Cannot use chunks={chunks!r}: {str(error).rstrip('.')}. Give a positive size, or one "
            f"for each of {', '.join(map(str, dataset.dims))}."
        ) from None
    return chunked.assign_coords(dataset.coords)


def match_template(dataset: xr.Dataset, template: Labelled) -> xr.Dataset:
    """Return `dataset`, which has the cells of `template`, with the same axes in the same order.

    Arithmetic between the two drops any cell whose coordinates differ in the last bit.
    """
    names = dict(zip("yx", find_axes(template, "like"), strict=True))
    for axis, name in names.items():
        coordinate = template[name].variable
        if (coordinate[0] < coordinate[-1]) != (axis == "x"):
            dataset = dataset.isel({axis: slice(None, None, -1)})
            # rioxarray would prefer this to the coordinates.
            dataset[GRID_MAPPING].attrs.pop("GeoTransform", None)
        dataset = dataset.assign_coords(
            {axis: (axis, coordinate.values, dataset[axis].attrs | coordinate.attrs)}
        )
    dimensions = template.dims if isinstance(template, xr.DataArray) else names.values()
    order = [name for name in dimensions if name in names.values()]
    return dataset.rename({axis: name for axis, name in names.items() if axis != name}).transpose(..., *order)


def build_lazy_dataset(
    gridder: Gridder,
    layers: Sequence[Layer],
    attributes: Mapping[str, Any],
    history: EpochHistory | None = None,
) -> xr.Dataset:
    """Return a Dataset of the `layers` of `gridder`, which computes only the cells that are read.

    `attributes` become its global attributes. `history` adds a variable with dimensions (time, y, x).
    """
    product, shape = Product.from_gridder(gridder, layers, attributes), gridder.raster.shape
    variables = {
        layer: _build_variable(product, layer, ("y", "x"), shape, partial(_compute_layer, gridder, layer))
        for layer in product.layers
    }
    coordinates = {name: xr.Variable(*variable) for name, variable in product.build_coordinates().items()}
    for axis in "xy":
        # A window of the dataset would keep the whole raster's range.
        del coordinates[axis].attrs["actual_range"]
        coordinates[axis].attrs.setdefault("long_name", axis)
    if history:
        history_shape = (len(history.epochs), *shape)
        variables[HISTORY_VARIABLE] = _build_variable(
            product, "elevation", ("time", "y", "x"), history_shape, history.compute_heights
        )
        variables[HISTORY_VARIABLE].attrs["comment"] = "surface at the cell's centre after each epoch"
        coordinates |= {
            "time": xr.Variable("time", history.times),
            "epoch": xr.Variable("time", history.names),
        }
    return xr.Dataset(variables, coordinates, product.build_global_attributes())


def _compute_layer(gridder: Gridder, layer: Layer, rows: range, columns: range) -> np.ndarray:
    return gridder.compute_layers([layer], rows, columns)[0]


def _build_plot_attributes(product: Product, layer: Layer) -> dict[str, Any]:
    """Return the attributes of `layer` with a short `long_name`. The full description becomes `comment`."""
    attributes = product.build_layer_attributes(layer)
    label = LABELS.get(layer, attributes["long_name"].removesuffix(" at the cell's centre"))
    if attributes.get("units") == "1":
        del attributes["units"]
    elif (
        "units" not in attributes
        and (unit_metres := get_height_unit(product.reference))
        and find_z_unit(unit_metres)
    ):
        label += f" [{find_z_unit(unit_metres)}, assumed]"
    return attributes | {"long_name": label, "comment": attributes["long_name"]}


def _build_variable(
    product: Product,
    layer: Layer,
    dimensions: tuple[str, ...],
    shape: tuple[int, ...],
    compute: Callable[..., np.ndarray],
) -> xr.Variable[Any, Any, str]:
    attributes = _build_plot_attributes(product, layer)
    encoding = {
        "grid_mapping": attributes.pop("grid_mapping"),
        "preferred_chunks": {name: CHUNKS[name] for name in dimensions},
    }
    if product.get_fill_value(layer) is not None:
        encoding["_FillValue"] = np.nan
    values = indexing.LazilyIndexedArray(_LazyArray(shape, LAYERS[layer].dtype, compute))
    return xr.Variable(dimensions, values, attributes, encoding)


class _LazyArray(BackendArray):
    """An array that calls `compute` with an index on any leading axis, then ranges of rows and columns."""

    def __init__(self, shape: tuple[int, ...], dtype: type, compute: Callable[..., np.ndarray]) -> None:
        self.shape, self.dtype, self.compute = shape, np.dtype(dtype), compute

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        values: np.ndarray = indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.OUTER, self._read
        )
        return values

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        selections = [np.arange(size)[indexer] for size, indexer in zip(self.shape, key, strict=True)]
        *leading, rows, columns = (np.atleast_1d(selection) for selection in selections)
        shape = tuple(size for selection in selections for size in selection.shape)
        if not leading:
            return self._compute_cells(self.compute, rows, columns).reshape(shape)
        grids = [
            self._compute_cells(partial(self.compute, int(index)), rows, columns) for index in leading[0]
        ]
        return np.array(grids, self.dtype).reshape(shape)

    def _compute_cells(
        self, compute: Callable[..., np.ndarray], rows: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        """Compute `rows` and `columns` one block at a time, which bounds the memory of a sparse selection."""
        values = np.empty((len(rows), len(columns)), self.dtype)
        for row_group in _group_by_block(rows):
            for column_group in _group_by_block(columns):
                requested = rows[row_group], columns[column_group]
                block = compute(*(range(int(indices.min()), int(indices.max()) + 1) for indices in requested))
                is_whole_block = all(
                    np.array_equal(indices, np.arange(indices[0], indices[0] + size))
                    for indices, size in zip((rows, columns), block.shape, strict=True)
                )
                if is_whole_block:
                    return block
                values[np.ix_(row_group, column_group)] = block[
                    np.ix_(*(indices - indices.min() for indices in requested))
                ]
        return values


def _group_by_block(indices: np.ndarray) -> list[np.ndarray]:
    """Return the positions in `indices` that belong to each block."""
    return [np.flatnonzero(indices // BLOCK_SIDE == block) for block in np.unique(indices // BLOCK_SIDE)]
