"""Footprints against SciPy's morphology and labelling of a whole raster."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

from pipeline.spatial.cell_index import EDGE_SHIFT
from pipeline.spatial.footprint import Footprint, compute_closing, find_narrow_holes
from pipeline.spatial.lookup import flag_boxes_on_mask
from pipeline.spatial.tiling import TileGrid, Window

RASTER = Window(-60, -60, 140, 140)  # which leaves a wide border around the points


def make_disc(column_radius, row_radius):
    rows, columns = np.ogrid[-20:21, -20:21]
    disc = (columns / column_radius) ** 2 + (rows / row_radius) ** 2 <= 1
    return disc[ndimage.find_objects(disc.astype(int))[0]]


def make_cells(seed, count=1500):
    """Return the (column, row) of random points in 80 x 80 cells, without those in six random discs."""
    rng = np.random.default_rng(seed)
    cells = rng.integers(0, 80, (count, 2))
    for centre, radius in zip(rng.uniform(0, 80, (6, 2)), rng.uniform(3, 14, 6), strict=True):
        cells = cells[np.hypot(*(cells - centre).T) > radius]
    return cells


def rasterize(cells, window, factor=1):
    columns, rows = (cells // factor - window[:2]).T
    edges = [np.arange(size + 1) - 0.5 for size in window.shape]
    return np.histogram2d(rows, columns, edges)[0] > 0


def assemble_tiles(compute_tile, tile_size):
    mask = np.zeros(RASTER.shape, bool)
    for window in TileGrid(tile_size).split_window(RASTER):
        mask[window.get_slices(RASTER)] = compute_tile(window)
    return mask


@pytest.mark.parametrize("seed", range(8))
def test_from_points_is_a_dilation_and_then_a_closing(seed):
    rng = np.random.default_rng(seed)
    cell_size, buffer_radius, gap_radius = rng.uniform((0.1, 0.1, 1), (9, 3, 9))
    points, queries = rng.uniform(0, 80, (150, 2)) * cell_size, rng.uniform(-50, 130, (20_000, 2)) * cell_size
    cells, query_cells = (np.floor(xy / cell_size + EDGE_SHIFT).astype(int) for xy in (points, queries))
    expected = ndimage.binary_dilation(rasterize(cells, RASTER), make_disc(buffer_radius, buffer_radius))
    expected = ndimage.binary_closing(expected, make_disc(gap_radius, gap_radius))
    footprint = Footprint.from_points(
        points, cell_size, buffer_width=buffer_radius * cell_size, gap_radius=gap_radius * cell_size
    )
    assert_array_equal(footprint.contains(queries), expected[*(query_cells - RASTER[:2]).T[::-1]])


def test_an_empty_footprint_and_a_point_that_is_not_finite_match_nothing():
    queries = np.array([[0, 0], [np.nan, 0], [0, np.inf], [1e300, -1e300]])
    assert not Footprint.from_points(queries[:0], 1.0, gap_radius=3).contains(queries).any()
    assert Footprint.from_points(queries[:1], 1.0).contains(queries).tolist() == [True, False, False, False]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("factor", [1, 3])
def test_the_closing_of_each_tile_is_that_of_the_whole_raster(seed, factor):
    cells, radii = make_cells(seed, 500), np.random.default_rng(seed).uniform(3.01, 4, 2) * factor
    coarse = Window(*(-(-edge // factor) for edge in RASTER))
    expected = ndimage.binary_closing(rasterize(cells, coarse, factor), make_disc(*radii / factor))
    expected = expected.repeat(factor, 0).repeat(factor, 1)[: RASTER.shape[0], : RASTER.shape[1]]
    compute_tile = partial(compute_closing, partial(rasterize, cells), factor=1, radii=radii, max_radius=4)
    assert_array_equal(assemble_tiles(compute_tile, 37), expected)


@pytest.mark.parametrize("seed", range(6))
def test_narrow_holes_are_enclosed_and_contain_no_disc_and_no_excluded_cell(seed):
    cells, radii = make_cells(seed, 12_000), np.random.default_rng(seed).uniform(5, 10, 2)
    excluded = np.random.default_rng(seed + 1).integers(0, 80, (40, 2))
    is_empty = ~rasterize(cells, RASTER)
    labels, _ = ndimage.label(is_empty)
    is_open = ndimage.binary_erosion(is_empty, make_disc(*radii)) | rasterize(excluded, RASTER)
    expected = is_empty & ~np.isin(labels, labels[is_open])
    rasterizers = partial(rasterize, cells), partial(rasterize, excluded)
    assert expected.any()
    assert_array_equal(assemble_tiles(partial(find_narrow_holes, *rasterizers, radii=radii), 37), expected)


@pytest.mark.parametrize("seed", range(3))
def test_boxes_on_a_mask_match_a_test_of_every_cell(seed):
    rng = np.random.default_rng(seed)
    mask, corners = rng.random((30, 40)) < 0.02, rng.uniform(-15, 50, (200, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0, 12, (200, 2))])
    cells = np.argwhere(mask)[:, ::-1]
    expected = ((cells + 1 > boxes[:, None, :2]) & (cells <= boxes[:, None, 2:])).all(axis=2).any(axis=1)
    assert_array_equal(flag_boxes_on_mask(mask, boxes), expected)
