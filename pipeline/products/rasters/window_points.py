"""Reading and counting the stored points in a window of an output's cells."""

from collections.abc import Iterable, Iterator

import numpy as np

from pipeline.products.rasters.binning import Bins, add_to_counts
from pipeline.products.rasters.layout import RasterLayout
from pipeline.spatial.boxes import Box
from pipeline.spatial.footprint import Footprint
from pipeline.spatial.lookup import flag_boxes_on_mask
from pipeline.spatial.point_arrays import allocate_zeros
from pipeline.store.points import BoxFilter, PointSet


def make_bins(layout: RasterLayout, rows: range, columns: range, factor: int = 1) -> Bins:
    """Return the bins for `rows` and `columns`, on cells `factor` times as wide as those of `layout`.

    The window may extend beyond the raster.
    """
    raster = layout.raster
    west, north = float(raster.west), float(raster.north)
    width, height = float(raster.resolution * factor), float(raster.cell_height * factor)
    shape = -(-raster.rows // factor), -(-raster.columns // factor)
    return Bins(west, north, width, height, *shape, rows.start, columns.start)


def compute_store_box(layout: RasterLayout, rows: range, columns: range, factor: int = 1) -> Box:
    """Return a box in the store's coordinates that contains `rows` and `columns`, with a small buffer.

    Their cells are `factor` times as wide as those of `layout`.
    """
    bins = make_bins(layout, rows, columns, factor)
    west, north = bins.west + columns.start * bins.width, bins.north - rows.start * bins.height
    box = Box(west, north - len(rows) * bins.height, west + len(columns) * bins.width, north)
    box = box.buffer(bins.width / 2)
    if not layout.view.crs_pair_2d:
        return box
    # Far from the points, the store's projection may not be defined.
    valid_extent = layout.data_extent.buffer(layout.data_extent.longer_side / 2)
    if not valid_extent.intersects(np.array([box]))[0]:
        return Box(np.inf, np.inf, -np.inf, -np.inf)
    box = layout.view.convert_box_to_store(box.intersection(valid_extent))
    return box.buffer(box.longer_side / 100)


def read_point_sets(
    point_sets: Iterable[PointSet], box: Box, bucket_filter: BoxFilter | None = None
) -> Iterator[np.ndarray]:
    """Yield batches of the points of `point_sets` in `box`, as `PointSet.read` does with `bucket_filter`."""
    for points in point_sets:
        yield from points.read(box, bucket_filter)


def flag_boxes_near_cells(
    layout: RasterLayout, cells: Footprint, distance: float, boxes: np.ndarray
) -> np.ndarray:
    """Return a mask of the `boxes` within `distance` of `cells`, whose size is in the cells of `layout`.

    `boxes` (n, 4) and `distance` are in the store's map units.
    """
    if layout.view.crs_pair_2d:  # A box is no box in the output's projection.
        return np.ones(len(boxes), bool)
    bins = make_bins(layout, *cells.window.ranges, int(cells.cell_size))
    size, margin = (bins.width, bins.height), distance + max(bins.width, bins.height) / 2
    offsets = (boxes[:, [[0, 3], [2, 1]]] - (bins.west, bins.north)) * (1, -1) + [[-margin], [margin]]
    positions = offsets / size - (bins.first_column, bins.first_row)
    return flag_boxes_on_mask(cells.mask, positions.reshape(-1, 4))


def count_points(
    layout: RasterLayout, batches: Iterable[np.ndarray], rows: range, columns: range, factor: int = 1
) -> np.ndarray:
    """Return the number of points per cell of `rows` and `columns`, from `batches` in store coordinates.

    The cells are `factor` times as wide as those of `layout`.
    """
    counts, bins = (
        allocate_zeros((len(rows), len(columns)), np.uint32),
        make_bins(layout, rows, columns, factor),
    )
    for points in batches:
        add_to_counts(layout.view.convert_xy(points), bins, counts)
    return counts
