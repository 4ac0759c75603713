"""Tiles and windows, against sets of cells and loops over every tile."""

from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import ndimage

from pipeline.spatial.boxes import Box
from pipeline.spatial.tiling import TileGrid, Window

SEEDS, EDGES, SIZES = st.integers(0, 999), st.integers(-12, 12), st.integers(3, 11)
WINDOWS = st.builds(
    lambda shape, column, row: Window.from_shape(shape).translate(column, row),
    st.tuples(st.integers(0, 20), st.integers(0, 20)),
    EDGES,
    EDGES,
)
GRIDS = st.builds(
    TileGrid, SIZES, st.integers(0, 8), st.tuples(EDGES, EDGES), st.none(), height=st.none() | SIZES
)
ALL_TILES = [(column, row) for row, column in product(range(-16, 17), repeat=2)]


def list_cells(window):
    return list(product(window.columns, window.rows))


def make_points(seed, count=60):
    """Return points on multiples of 0.5, so that many lie exactly on a tile's edge."""
    return np.random.default_rng(seed).integers(-40, 40, (count, 2)) / 2


def group_by_box(points, get_box):
    """Return the indices of the points in each tile's half-open box."""
    boxes = {tile: get_box(tile) for tile in ALL_TILES}
    masks = {tile: ((points >= box[:2]) & (points < box[2:])).all(axis=1) for tile, box in boxes.items()}
    return {tile: np.flatnonzero(mask).tolist() for tile, mask in masks.items() if mask.any()}


@settings(max_examples=100)
@given(WINDOWS, WINDOWS)
def test_intersection_and_slices_select_the_common_cells(window, outer):
    common, expected = window.intersection(outer), set(list_cells(window)) & set(list_cells(outer))
    assert set(list_cells(common)) == expected and common.is_empty == (not expected)
    cells = np.dstack(np.meshgrid(outer.columns, outer.rows))
    assert set(map(tuple, cells[common.get_slices(outer)].reshape(-1, 2).tolist())) == expected


def test_a_box_includes_the_cells_on_its_far_edges():
    assert Window.from_box(Box(-0.5, 1.0, 2.0, 3.5)) == Window.from_ranges(range(1, 4), range(-1, 3))
    assert Window(-1, 1, 3, 4).to_box(2) == Box(-0.5, 0.5, 1.5, 2.0)


@given(GRIDS, SEEDS, st.sampled_from([0, 1, 60]))
def test_points_are_grouped_by_the_boxes_that_contain_them(grid, seed, count):
    points = make_points(seed, count)
    for group, get_box in (grid.group_points, grid.get_box), (grid.group_points_with_halo, grid.get_halo_box):
        assert {tile: indices.tolist() for tile, indices in group(*points.T)} == group_by_box(points, get_box)


@given(GRIDS, SEEDS, st.sampled_from([0, 0.5, 4]))
def test_tiles_found_for_boxes_are_those_that_intersect_them(grid, seed, distance):
    boxes, expected = np.sort(make_points(seed, 6).reshape(3, 2, 2), axis=1).reshape(3, 4), set()
    extents = np.array([grid.get_box(tile) for tile in ALL_TILES])
    for box in (Box(*edges).buffer(distance) for edges in boxes):
        intersects = ((extents[:, :2] <= box[2:]) & (extents[:, 2:] > box[:2])).all(axis=1)
        tiles = [ALL_TILES[index] for index in np.flatnonzero(intersects)]
        assert grid.find_tiles(box) == tiles  # Tile hashes depend on this order.
        expected.update(tiles)
    assert grid.find_tiles_near(boxes, distance) == expected


@given(GRIDS, SEEDS)
def test_fullest_tiles_do_not_depend_on_point_order(grid, seed):
    points = make_points(seed)
    counts = {tile: len(indices) for tile, indices in group_by_box(points, grid.get_box).items()}
    expected = sorted(sorted(counts), key=counts.get, reverse=True)[:4]
    assert grid.find_fullest_tiles(*points.T, 4) == grid.find_fullest_tiles(*points[::-1].T, 4) == expected


def test_points_outside_the_bounds_belong_to_the_nearest_tile():
    grid = TileGrid(4, origin=(1, 1), bounds=Window(1, 1, 10, 9))
    assert_array_equal(
        grid.locate_points(np.array([-50.0, 6, 50]), np.array([9.0, 0, 4])), [[0, 1, 2], [1, 0, 0]]
    )
    assert grid.get_window((2, 1)) == Window(9, 5, 10, 9)


@settings(max_examples=100)
@given(GRIDS, WINDOWS, st.none() | WINDOWS)
def test_split_windows_cover_each_cell_once_and_stay_in_one_tile(grid, window, bounds):
    parts = replace(grid, bounds=bounds).split_window(window)
    expected = set(list_cells(window)) & set(list_cells(bounds or window))
    assert Counter(cell for part in parts for cell in list_cells(part)) == Counter(expected)
    tiles = [tile for part in parts for tile, _ in grid.group_points(*np.transpose(list_cells(part)))]
    assert len(tiles) == len(set(tiles)) == len(parts)


@settings(max_examples=100)
@given(GRIDS, SEEDS, st.integers(0, 9))
def test_map_overlap_equals_one_pass_over_the_whole_array(grid, seed, inset):
    bounds = Window(-7, 3, 24, 26)
    values, window = np.random.default_rng(seed).random((2, *bounds.shape)), bounds.buffer(-inset)

    def filter_window(outer):
        part, size = values[:, *outer.get_slices(bounds)], 2 * grid.halo + 1
        return ndimage.maximum_filter(part, (1, size, size), mode="nearest"), part[0] > 0.5

    outputs = replace(grid, bounds=bounds).map_overlap(filter_window, window)
    for output, expected in zip(outputs, filter_window(bounds), strict=True):
        assert_array_equal(output, expected[..., *window.get_slices(bounds)], strict=True)
