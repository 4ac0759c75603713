"""Points grouped by square cell: sums by cell, and searches for neighbours.

Distances are horizontal, in the unit of x and y. A `CellIndex` can be passed to a Numba kernel, which queries
it through `locate_cell`, `find_row_span` and `search_neighbours`.

An array of neighbours has rows of (x, y, z, squared distance), in order of distance, then of x and y. Of
points with the same x and y it holds only the lowest, so it does not depend on the order of the points. Rows
for which no point was found are infinite.
"""

import math
from typing import NamedTuple

import numpy as np

from pipeline.spatial.boxes import Box
from pipeline.spatial.cells import group_by_key
from pipeline.spatial.columns import XY, X, Y, Z
from terrafit_support.jit import exact_kernel

SQUARED_DISTANCE = Z + 1  # the last column of an array of neighbours
# Default offset of the cell edges, in cells. It is irrational, so that gridded points do not lie on an edge,
# where rounding would select the cell. Searches also use it as their margin for rounding error.
EDGE_SHIFT = math.pi / 1000
MAX_CELLS_PER_AXIS = 2**30  # so that a key fits in 64 bits
MAX_SLOTS_PER_POINT = 8  # bounds the memory of the directory
# The default cell size is the median distance to this neighbour, at this many points. On a uniform cloud it
# gives three points per cell.
CELL_SIZE_SAMPLE = 9


class CellIndex(NamedTuple):
    """Points sorted by cell, row by row. Memory is proportional to their count, whatever their extent.

    A cell's key is `row * column_count + column`, with row 0 in the south and column 0 in the west.
    """

    points: np.ndarray  # (n, 2 or more), sorted by cell and otherwise in input order
    order: np.ndarray  # (n,) input row of each sorted point
    keys: np.ndarray  # (c,) ascending keys of the occupied cells
    starts: np.ndarray  # (c + 1,) first sorted point of each occupied cell, then n
    directory: np.ndarray  # first occupied cell for each value of `key >> key_shift`
    key_shift: int
    cell_size: float
    edge_shift: float
    first_row: float  # floor(y / cell_size + edge_shift) in row 0
    first_column: float
    row_count: int
    column_count: int

    @classmethod
    def from_points(
        cls,
        points: np.ndarray,
        cell_size: float | None = None,
        *,
        edge_shift: float = EDGE_SHIFT,
        bounds: Box | None = None,
    ) -> CellIndex:
        """Index `points`, of shape (n, 2 or more), whose x and y are finite.

        Cell edges lie `edge_shift` cells before the multiples of `cell_size`, whatever the points'
        extent. The default `cell_size` suits nearest-neighbour searches. Any size is raised to 2^-30
        of the extent. Rows and columns are numbered from the corner of `bounds`, which must contain the
        points.
        """
        points = np.ascontiguousarray(points, np.float64)
        bounds = bounds or (Box.from_points(points) if len(points) else Box(0, 0, 0, 0))
        cell_size = _estimate_cell_size(points) if cell_size is None else cell_size
        cell_size = float(max(cell_size, bounds.longer_side / MAX_CELLS_PER_AXIS) or 1)
        west, south, east, north = np.floor(np.divide(bounds, cell_size) + edge_shift).tolist()
        row_count, column_count = int(north - south) + 1, int(east - west) + 1
        grid = cell_size, float(edge_shift), south, west, row_count, column_count
        keys, key_count = _compute_keys(points, *grid), row_count * column_count
        key_shift = (key_count // (MAX_SLOTS_PER_POINT * (len(points) + 1))).bit_length()
        order = np.argsort(keys, kind="stable") if key_shift else group_by_key(keys, key_count)[0]
        keys, starts, directory = _build_tables(keys, order, key_count, key_shift)
        return cls(points.take(order, axis=0), order, keys, starts, directory, key_shift, *grid)

    @property
    def counts(self) -> np.ndarray:
        """The number of points in each occupied cell, of shape (c,)."""
        return np.diff(self.starts)

    def find_cells(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the index in `keys` of the cell at each `x` and `y` (of one shape), or -1 if it is empty."""
        return _find_cells(self, x.astype(np.float64).ravel(), y.astype(np.float64).ravel()).reshape(x.shape)

    def compute_means(self) -> np.ndarray:
        """Return the mean of each column in each occupied cell, of shape (c, columns)."""
        return _compute_means(self.points, self.starts)

    def find_minima(self, values: np.ndarray, tie_breakers: np.ndarray) -> np.ndarray:
        """Return the input row (c,) with the least of `values` in each cell, then of `tie_breakers`.

        Both have shape (n,), in input order, and are finite.
        """
        ranks, firsts = (values + 1j * tie_breakers)[self.order], self.starts[:-1]
        minima = np.flatnonzero(ranks == np.minimum.reduceat(ranks, firsts).repeat(self.counts))
        return np.asarray(self.order[minima[minima.searchsorted(firsts)]])

    def sum_windows(self, *values: np.ndarray | float, radius: int = 1) -> np.ndarray:
        """Return the sum of each of `values` over the cells within `radius` rows and columns of each point.

        Each value is a scalar, or has shape (n,) in input order. The result has shape (len(values), n).
        """
        table = np.empty((len(self.order), len(values)))
        for column, value in enumerate(values):
            table[:, column] = value
        _sum_windows(self, radius, table)
        return table.T

    def has_neighbour(self, queries: np.ndarray, radius: float, z_tolerance: float = math.inf) -> np.ndarray:
        """Return a mask (m,) of the `queries` (m, 2 or more) that have a point at most `radius` away.

        With a finite `z_tolerance`, that point's z must also differ from the query's by at most that much.
        The search is fastest when `cell_size` is about `radius`.
        """
        queries = np.ascontiguousarray(queries, np.float64)
        return _has_neighbour(self, queries, float(radius), float(z_tolerance))

    def find_neighbours(self, queries: np.ndarray, count: int, max_distance: float = math.inf) -> np.ndarray:
        """Return the `count` nearest neighbours of `queries` (m, 2 or more), of shape (m, count, 4).

        The points must have a z. Those beyond `max_distance` are ignored.
        """
        neighbours = allocate_neighbours(len(queries), count)
        queries = np.ascontiguousarray(queries[:, XY], np.float64)
        _find_neighbours(self, queries, max_distance / self.cell_size + 1, neighbours)
        if max_distance < math.inf:
            neighbours[neighbours[..., SQUARED_DISTANCE] > max_distance**2] = np.inf
        return neighbours

    def find_nearest(
        self, queries: np.ndarray, count: int = 1, max_distance: float = math.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and the input rows of the neighbours of `queries`, each of shape (m, count).

        Of points with the same x and y, only the first row is returned. A neighbour that is missing or beyond
        `max_distance` has an infinite distance and row n.
        """
        numbered = self._replace(points=np.column_stack([self.points[:, XY], self.order]))
        neighbours = numbered.find_neighbours(queries, count, max_distance)
        rows = np.minimum(neighbours[..., Z], len(self.order)).astype(np.int64)
        return np.sqrt(neighbours[..., SQUARED_DISTANCE]), rows


def compute_centroids(points: np.ndarray, cell_size: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean (c, columns) and the count (c,) of `points` in each occupied cell of `cell_size`."""
    index = CellIndex.from_points(points, cell_size)
    return index.compute_means(), index.counts


def allocate_neighbours(query_count: int, count: int) -> np.ndarray:
    """Return an array of shape (query_count, count, 4) in which no neighbour has been found yet."""
    return np.full((query_count, count, SQUARED_DISTANCE + 1), np.inf)


@exact_kernel
def insert_neighbours(
    points: np.ndarray, start: int, stop: int, x: float, y: float, neighbours: np.ndarray
) -> None:
    """Merge `points[start:stop]`, which start with x, y and z, into the `neighbours` (k, 4) of (x, y)."""
    # Unsigned indices avoid Numba's checks for negative ones. Only the `filled` rows are searched and moved.
    count, one = np.uint64(len(neighbours)), np.uint64(1)
    filled = count
    while filled and neighbours[filled - one, SQUARED_DISTANCE] == np.inf:
        filled -= one
    for p in range(start, stop):
        east, north, z = points[p, X], points[p, Y], points[p, Z]
        square = (east - x) ** 2 + (north - y) ** 2
        if square > neighbours[count - one, SQUARED_DISTANCE]:
            continue
        rank = filled
        while rank and neighbours[rank - one, SQUARED_DISTANCE] >= square:
            rank -= one
        while (
            rank < count
            and neighbours[rank, SQUARED_DISTANCE] == square
            and (neighbours[rank, X], neighbours[rank, Y]) < (east, north)
        ):
            rank += one
        if rank == count:
            continue
        if neighbours[rank, X] == east and neighbours[rank, Y] == north:
            z = min(z, neighbours[rank, Z])
        else:
            row = min(filled, count - one)
            filled = row + one
            while row > rank:
                for column in range(SQUARED_DISTANCE + 1):
                    neighbours[row, column] = neighbours[row - one, column]
                row -= one
        neighbours[rank, X], neighbours[rank, Y], neighbours[rank, Z] = east, north, z
        neighbours[rank, SQUARED_DISTANCE] = square


@exact_kernel
def locate_cell(index: CellIndex, x: float, y: float) -> tuple[int, int]:
    """Return the row and column of (x, y). Beyond the grid they are -1, or the count of rows or columns."""
    row = np.floor(y / index.cell_size + index.edge_shift) - index.first_row
    column = np.floor(x / index.cell_size + index.edge_shift) - index.first_column
    return (
        int(min(row, index.row_count)) if row >= 0 else -1,
        int(min(column, index.column_count)) if column >= 0 else -1,
    )


@exact_kernel
def find_row_span(index: CellIndex, row: int, first_column: int, last_column: int) -> tuple[int, int]:
    """Return the start and stop in `index.points` of a run of cells in `row`, which may leave the grid."""
    first, stop = _find_row_cells(index, row, first_column, last_column)
    return index.starts[first], index.starts[stop]


@exact_kernel
def search_neighbours(
    index: CellIndex, x: float, y: float, cell_radius: float, neighbours: np.ndarray
) -> None:
    """Merge the points within `cell_radius` rows and columns of (x, y) into its `neighbours` (k, 4).

    Occupied rows are visited outward from the query, and so are the occupied cells of each row, until they
    are farther than the last neighbour. Empty cells cost nothing.
    """
    points, keys, starts, directory = index.points, index.keys, index.starts, index.directory
    width, shift, cell_area = index.column_count, index.key_shift, index.cell_size**2
    u = x / index.cell_size + index.edge_shift - index.first_column
    v = y / index.cell_size + index.edge_shift - index.first_row
    row, column = locate_cell(index, x, y)
    north = _bisect_keys(keys, directory, shift, max(row, 0) * width)
    south = north - 1
    while True:
        north_gap = (
            _compute_squared_gap(keys[north] // width, v, cell_radius) if north < len(keys) else np.inf
        )
        south_gap = _compute_squared_gap(keys[south] // width, v, cell_radius) if south >= 0 else np.inf
        row_gap = min(north_gap, south_gap)
        if not row_gap * cell_area < neighbours[-1, SQUARED_DISTANCE]:
            return
        row_key = keys[north if north_gap <= south_gap else south] // width * width
        first = _bisect_keys(keys, directory, shift, row_key)
        stop = _bisect_keys(keys, directory, shift, row_key + width)
        north, south = max(north, stop), min(south, first - 1)
        east = _bisect_keys(keys, directory, shift, row_key + max(column, 0))
        west = east - 1
        while True:
            east_gap = _compute_squared_gap(keys[east] - row_key, u, cell_radius) if east < stop else np.inf
            west_gap = _compute_squared_gap(keys[west] - row_key, u, cell_radius) if west >= first else np.inf
            if not (row_gap + min(east_gap, west_gap)) * cell_area < neighbours[-1, SQUARED_DISTANCE]:
                break
            cell = east if east_gap <= west_gap else west
            east, west = max(east, cell + 1), min(west, cell - 1)
            insert_neighbours(points, starts[cell], starts[cell + 1], x, y, neighbours)


def _estimate_cell_size(points: np.ndarray) -> float:
    """Return a typical distance between near neighbours, or 0 if the points have a single position."""
    queries = points[:: len(points) // CELL_SIZE_SAMPLE + 1]
    xyz = points if points.shape[1] > Z else points.take([X, Y, Y], axis=1)
    neighbours = allocate_neighbours(len(queries), CELL_SIZE_SAMPLE + 1)
    for query, query_neighbours in zip(queries, neighbours, strict=True):
        insert_neighbours(xyz, 0, len(xyz), query[X], query[Y], query_neighbours)
    squares = np.nan_to_num(neighbours[..., SQUARED_DISTANCE], posinf=0).max(axis=1)
    return math.sqrt(np.median(squares)) if len(points) else 0.0


@exact_kernel
def _compute_keys(
    points: np.ndarray,
    cell_size: float,
    edge_shift: float,
    first_row: float,
    first_column: float,
    row_count: int,
    column_count: int,
) -> np.ndarray:
    keys = np.empty(len(points), np.int64)
    for p in range(len(points)):
        row = np.floor(points[p, Y] / cell_size + edge_shift) - first_row
        column = np.floor(points[p, X] / cell_size + edge_shift) - first_column
        if not (0 <= row < row_count and 0 <= column < column_count):
            raise ValueError("Cannot index a point whose x or y is not finite, or is outside `bounds`.")
        keys[p] = int(row) * column_count + int(column)
    return keys


@exact_kernel
def _build_tables(
    point_keys: np.ndarray, order: np.ndarray, key_count: int, key_shift: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `keys`, `starts` and `directory` of an index."""
    keys, starts = np.empty(len(order), np.int64), np.empty(len(order) + 1, np.int64)
    directory, count, previous = np.zeros((key_count >> key_shift) + 2, np.int64), 0, -1
    for p in range(len(order)):
        key = point_keys[order[p]]
        keys[count], starts[count] = key, p
        directory[(key >> key_shift) + 1] += key != previous
        count, previous = count + (key != previous), key
    starts[count] = len(order)
    for slot in range(1, len(directory)):
        directory[slot] += directory[slot - 1]
    return keys[:count], starts[: count + 1], directory


@exact_kernel
def _bisect_keys(keys: np.ndarray, directory: np.ndarray, key_shift: int, key: int) -> int:
    """Return the number of `keys` that are less than `key`."""
    low, high = directory[key >> key_shift], directory[(key >> key_shift) + 1]
    while key_shift and low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return int(low)


@exact_kernel
def _find_row_cells(index: CellIndex, row: int, first_column: int, last_column: int) -> tuple[int, int]:
    """Return the start and stop in `index.keys` of a run of cells in `row`."""
    width, is_inside = index.column_count, 0 <= row < index.row_count
    first = (row * width + min(max(first_column, 0), width)) * is_inside
    stop = (row * width + min(max(last_column + 1, 0), width)) * is_inside
    return (
        _bisect_keys(index.keys, index.directory, index.key_shift, first),
        _bisect_keys(index.keys, index.directory, index.key_shift, stop),
    )


@exact_kernel
def _compute_squared_gap(cell: int, position: float, cell_radius: float) -> float:
    """Return a lower bound on the squared distance from `position` to `cell` along one axis, in cells."""
    gap = max(max(cell - position, position - cell - 1) - EDGE_SHIFT, 0.0)
    return gap * gap if abs(cell - np.floor(position)) <= cell_radius else np.inf


@exact_kernel
def _find_cells(index: CellIndex, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    cells = np.empty(len(x), np.int64)
    for q in range(len(x)):
        row, column = locate_cell(index, x[q], y[q])
        first, stop = _find_row_cells(index, row, column, column)
        cells[q] = first if first < stop else -1
    return cells


@exact_kernel
def _compute_means(points: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Update each mean incrementally, so that the mean of equal values is exact."""
    means = np.zeros((len(starts) - 1, points.shape[1]))
    for cell in range(len(means)):
        for p in range(starts[cell], starts[cell + 1]):
            fraction = 1 / (p - starts[cell] + 1)
            for column in range(points.shape[1]):
                means[cell, column] += (points[p, column] - means[cell, column]) * fraction
    return means


@exact_kernel
def _sum_windows(index: CellIndex, radius: int, values: np.ndarray) -> None:
    """Replace each row of `values` (n, columns) by its window's sum."""
    order, starts, value_count = index.order, index.starts, values.shape[1]
    sums, total = np.zeros((len(index.keys), value_count)), np.zeros(value_count)
    for cell in range(len(sums)):
        for p in range(starts[cell], starts[cell + 1]):
            for k in range(value_count):
                sums[cell, k] += values[order[p], k]
    for cell in range(len(sums)):
        row, column = divmod(index.keys[cell], index.column_count)
        for k in range(value_count):
            total[k] = 0.0
        for other_row in range(row - radius, row + radius + 1):
            first, stop = _find_row_cells(index, other_row, column - radius, column + radius)
            for k in range(value_count):
                subtotal = 0.0
                for other in range(first, stop):
                    subtotal += sums[np.uint64(other), k]
                total[k] += subtotal
        for p in range(starts[cell], starts[cell + 1]):
            for k in range(value_count):
                values[order[p], k] = total[k]


@exact_kernel
def _has_neighbour(index: CellIndex, queries: np.ndarray, radius: float, z_tolerance: float) -> np.ndarray:
    mask, points = np.zeros(len(queries), np.bool_), index.points
    margin = radius * (1 + EDGE_SHIFT)
    for q in range(len(queries)):
        x, y = queries[q, X], queries[q, Y]
        row, first_column = locate_cell(index, x - margin, y - margin)
        last_row, last_column = locate_cell(index, x + margin, y + margin)
        while row <= last_row and not mask[q]:
            start, stop = find_row_span(index, row, first_column, last_column)
            for p in range(start, stop):
                if (points[p, X] - x) ** 2 + (points[p, Y] - y) ** 2 <= radius * radius and (
                    z_tolerance == np.inf or abs(points[p, Z] - queries[q, Z]) <= z_tolerance
                ):
                    mask[q] = True
                    break
            row += 1
    return mask


@exact_kernel
def _find_neighbours(
    index: CellIndex, queries: np.ndarray, cell_radius: float, neighbours: np.ndarray
) -> None:
    for q in range(len(queries)):
        search_neighbours(index, queries[q, X], queries[q, Y], cell_radius, neighbours[q])
