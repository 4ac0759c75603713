"""`CellIndex` against brute force and SciPy's k-d tree, on uniform and degenerate clouds."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from pipeline.spatial.boxes import Box
from pipeline.spatial.cell_index import (
    EDGE_SHIFT,
    SQUARED_DISTANCE,
    CellIndex,
    allocate_neighbours,
    compute_centroids,
    find_row_span,
    search_neighbours,
)
from pipeline.spatial.columns import XY, XYZ, X, Y, Z

LAYOUTS = ["uniform", "grid", "row", "column", "clusters", "stray", "duplicates", "projected", "single"]


@pytest.fixture(params=[(layout, seed) for layout in LAYOUTS for seed in range(2)], ids=str)
def cloud(request: pytest.FixtureRequest) -> tuple[np.ndarray, np.ndarray]:
    """Return points (n, 3), and queries (m, 3) that lie on them, near them and far from them."""
    layout, seed = request.param
    rng = np.random.default_rng(seed)
    points = rng.uniform(-10, 10, (400, 3))
    match layout:
        case "grid":
            points[:, XY] = np.indices((20, 20)).reshape(2, -1).T - 10
        case "row":
            points[:, Y] = 3
        case "column":
            points[:, X] = -3
        case "clusters":
            points[:, XY] = points[:, XY] / 100 + rng.uniform(-500, 500, (4, 2)).repeat(100, axis=0)
        case "stray":
            points[0, XY] = 3e6, -4e6
        case "duplicates":
            points[:, XY] = points[rng.integers(30, size=400), XY]
        case "projected":
            points += (5e5, 6e6, 0)
        case "single":
            points[:, XY] = 1.5
    offsets = rng.normal(size=(60, 3)) * np.repeat([0, 1, 300], 20)[:, None]
    return points, points[rng.integers(400, size=60)] + offsets


def find_expected_neighbours(points: np.ndarray, query: np.ndarray, count: int) -> np.ndarray:
    points = points[np.argsort(points[:, Z])]
    points = points[np.unique(points[:, XY], axis=0, return_index=True)[1]]
    squares = ((points[:, XY] - query[XY]) ** 2).sum(axis=1)
    rows = np.column_stack([points, squares])[np.argsort(squares, kind="stable")]
    return np.vstack([rows, np.full((count, 4), np.inf)])[:count]


@pytest.mark.parametrize("cell_size", [None, 0.01, 2.0, 1e4])
@pytest.mark.parametrize("count", [1, 17])
def test_neighbours_match_brute_force_in_any_point_order(cloud, cell_size, count):
    points, queries = cloud
    expected = [find_expected_neighbours(points, query, count) for query in queries]
    for ordered in (points, points[::-1]):
        index = CellIndex.from_points(ordered, cell_size, edge_shift=0)
        assert_array_equal(index.find_neighbours(queries, count), expected)


@pytest.mark.parametrize("max_distance", [0.7, 40.5, np.inf])
def test_nearest_rows_match_kd_tree(cloud, max_distance):
    points, queries = cloud
    xy = np.unique(points[:, XY], axis=0)[::-1]
    distances, rows = CellIndex.from_points(xy).find_nearest(queries, 5, max_distance)
    assert_allclose(distances, KDTree(xy).query(queries[:, XY], 5, distance_upper_bound=max_distance)[0])
    all_distances = np.column_stack([cdist(queries[:, XY], xy), np.full(len(queries), np.inf)])
    assert_allclose(np.take_along_axis(all_distances, rows, axis=1), distances)


def test_kernel_search_is_limited_to_cell_radius(cloud):
    points, queries = cloud
    index = CellIndex.from_points(points, 2.0, edge_shift=0)
    for query, neighbours in zip(queries, allocate_neighbours(len(queries), 41), strict=True):
        search_neighbours(index, query[X], query[Y], 1.0, neighbours)
        in_window = np.abs(points[:, XY] // 2 - query[XY] // 2).max(axis=1) <= 1
        assert_array_equal(neighbours, find_expected_neighbours(points[in_window], query, 41))


@pytest.mark.parametrize(("radius", "z_tolerance"), [(0, 0), (0.5, np.inf), (1, 2), (300, np.inf)])
def test_has_neighbour_matches_brute_force(cloud, radius, z_tolerance):
    points, queries = cloud
    is_near = cdist(queries[:, XY], points[:, XY]) <= radius
    expected = (is_near & (np.abs(queries[:, Z, None] - points[:, Z]) <= z_tolerance)).any(axis=1)
    for cell_size in (radius, 3.0):
        index = CellIndex.from_points(points, cell_size)
        assert_array_equal(index.has_neighbour(queries, radius, z_tolerance), expected)


@pytest.mark.parametrize("cell_size", [0.1, 1.5])
def test_cell_reductions_match_brute_force(cloud, cell_size):
    points, queries = cloud
    index = CellIndex.from_points(points, cell_size)
    cells, query_cells = (np.floor(rows[:, [Y, X]] / cell_size + EDGE_SHIFT) for rows in (points, queries))
    occupied, labels, counts = np.unique(cells, axis=0, return_inverse=True, return_counts=True)
    means, actual_counts = compute_centroids(points, cell_size)
    assert_array_equal(actual_counts, counts)
    assert_allclose(means, [points[labels == label].mean(axis=0) for label in range(len(counts))])
    values = points[:, Z] // 5
    ranking = np.lexsort((points[:, Z], values, labels))
    assert_array_equal(index.find_minima(values, points[:, Z]), ranking[np.cumsum(counts) - counts])
    matches = cdist(query_cells, occupied) == 0
    expected = np.where(matches.any(axis=1), matches.argmax(axis=1), -1)
    assert_array_equal(index.find_cells(queries[:, X], queries[:, Y]), expected)
    for radius in (0, 1, 3):
        in_window = cdist(cells, cells, "chebyshev") <= radius
        sums = index.sum_windows(points[:, Z], 1.0, radius=radius)
        assert_allclose(sums, [in_window @ points[:, Z], in_window.sum(axis=1)], atol=1e-10)


def test_row_spans_are_numbered_from_bounds():
    points = np.random.default_rng(0).uniform(0, 12, (200, 3))
    index = CellIndex.from_points(points, 2.0, edge_shift=0, bounds=Box(-4, -2, 14, 14))
    columns, rows = ((points[:, XY] - (-4, -2)) // 2).T
    for row in range(-2, 12):
        for first, last in [(-5, -2), (-1, 3), (4, 4), (6, 30), (20, 30)]:
            start, stop = find_row_span(index, row, first, last)
            expected = np.flatnonzero((rows == row) & (columns >= first) & (columns <= last))
            assert_array_equal(np.sort(index.order[start:stop]), expected)
    assert_array_equal(index.points[:, XYZ], points[index.order])


def test_empty_index_finds_nothing():
    index, queries = CellIndex.from_points(np.empty((0, 3))), np.zeros((2, 3))
    assert np.isinf(index.find_neighbours(queries, 3)).all()
    assert not index.has_neighbour(queries, 5).any()
    assert index.sum_windows(1.0).shape == (1, 0)
    assert index.compute_means().shape == (0, 3)


def test_non_finite_queries_find_nothing():
    index = CellIndex.from_points(np.eye(3))
    queries = np.array([[np.nan, 0], [0, np.nan], [np.inf, 0], [0, -np.inf]])
    assert np.isinf(index.find_neighbours(queries, 2)[..., SQUARED_DISTANCE]).all()
    assert not index.has_neighbour(queries, 5).any()
    assert_array_equal(index.find_cells(*queries.T), -1)


def test_point_outside_bounds_is_rejected():
    with pytest.raises(ValueError, match="outside `bounds`"):
        CellIndex.from_points(np.array([[9.0, 0.0]]), 1.0, bounds=Box(0, 0, 4, 4))
