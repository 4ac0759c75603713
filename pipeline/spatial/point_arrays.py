"""Assembling arrays of points from columns or batches, and converting them to lattice units."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from pipeline.spatial.columns import WEIGHT, X, Y, Z
from terrafit_support.jit import exact_kernel

MIN_BATCH_ROWS = 1 << 19  # enough for all the points of a typical tile


@exact_kernel
def transform_to_lattice(
    points: np.ndarray, origin: tuple[float, float], spacing: float, plane: tuple[float, float, float]
) -> np.ndarray:
    """Return `points` as rows of (x, y, z, weight), with x and y in units of `spacing` from `origin`.

    The trend `plane` a + bx + cy, whose x and y are map units from `origin`, is subtracted from z. Points
    without a fourth column get a weight of 1.
    """
    out = np.empty((len(points), 4))
    for p in range(len(points)):
        x, y = points[p, X] - origin[0], points[p, Y] - origin[1]
        out[p, X], out[p, Y] = x / spacing, y / spacing
        out[p, Z] = points[p, Z] - (plane[0] + plane[1] * x + plane[2] * y)
        out[p, WEIGHT] = points[p, WEIGHT] if points.shape[1] > WEIGHT else 1.0
    return out


def allocate_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return zeros of `shape` and `dtype`.

    `np.zeros` holds the GIL while it clears reused memory, and `np.full` uses `memset` only for bytes.
    """
    array = np.empty(shape, dtype)
    array.ravel().view(np.uint8)[:] = 0
    return array


def coalesce_batches(batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the rows of `batches` in batches of at least MIN_BATCH_ROWS, except for the last."""
    pending: list[np.ndarray] = []
    for rows in batches:
        pending.append(rows)
        if sum(map(len, pending)) >= MIN_BATCH_ROWS:
            yield np.concatenate(pending)
            pending = []
    if pending:
        yield np.concatenate(pending)


@exact_kernel
def join_columns(x: np.ndarray, y: np.ndarray, z: np.ndarray, out: np.ndarray) -> None:
    """Copy `x`, `y` and `z`, each of shape (n,), into the first three columns of `out`."""
    for p in range(len(out)):
        out[p, X], out[p, Y], out[p, Z] = x[p], y[p], z[p]
