"""Shards: online LS-SVMs on the residuals of small overlapping squares, blended into one correction.

Lengths are in shard spacings, which are close to the spacing of the points that the shards hold.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lssvm.kernels import matern32
from pipeline.change.kernels.change_field import BLEND_WIDTH, LENGTH_SCALE, PATCH_HALO
from pipeline.spatial.columns import XY
from pipeline.spatial.tiling import TileGrid, TilePosition
from terrafit_support.jit import fast_kernel

# With its halo, a shard has about 170 samples, which factorise quickly. Stored packs depend on all these
# constants.
SHARD_SIDE = 8
TAPER_START, TAPER_END = 2.0, 4.0  # The correction fades out between these distances from the nearest sample.
PACK_SIDE = 8  # Shards along the side of a pack, which is the unit of storage.
SHARDS, PACKS = TileGrid(SHARD_SIDE, PATCH_HALO), TileGrid(PACK_SIDE * SHARD_SIDE, PATCH_HALO)

# The columns of `Pack.samples`.
SHARD, SAMPLE_X, SAMPLE_Y, TARGET, SAMPLE_WEIGHT, ALPHA, BIAS = range(7)


class Pack(NamedTuple):
    """The state of a square of shards, which are indexed in row-major order."""

    samples: np.ndarray  # Rows of (shard, x, y, target, weight, alpha, bias), sorted by shard.
    factors: dict[int, np.ndarray]  # The cached packed Cholesky factors, by shard index.

    @classmethod
    def empty(cls) -> Pack:
        """Return a pack with no samples."""
        return cls(np.empty((0, 7)), {})

    def split_by_shard(self) -> list[np.ndarray]:
        """Return each shard's samples."""
        return [
            self.samples[start:stop] for start, stop in pairwise(_find_shard_starts(self.samples).tolist())
        ]


def find_packs_near(points: np.ndarray, margin: float) -> set[TilePosition]:
    """Return the positions of the packs within `margin` of any of `points`, and possibly a few more."""
    boxes = [SHARDS.get_box(shard) for shard, _ in SHARDS.group_points(*points[:, XY].T)]
    return PACKS.find_tiles_near(np.reshape(boxes, (-1, 4)), margin)


def evaluate_correction(
    samples: np.ndarray, position: TilePosition, x: np.ndarray, y: np.ndarray
) -> np.ndarray:
    """Return the correction at `x` and `y`, of shape (n,), from the `samples` of the pack at `position`.

    The contributions of adjacent packs must be summed.
    """
    west, south, _, _ = PACKS.get_box(position)
    return _blend_shards(
        np.ascontiguousarray(samples.T), _find_shard_starts(samples), float(west), float(south), x, y
    )


def _find_shard_starts(samples: np.ndarray) -> np.ndarray:
    return np.searchsorted(samples[:, SHARD], np.arange(PACK_SIDE**2 + 1))


@fast_kernel
def _evaluate_smoothstep(t: float) -> float:
    t = min(max(t, 0.0), 1.0)
    return t * t * (3 - 2 * t)


@fast_kernel
def _blend_shards(
    columns: np.ndarray, starts: np.ndarray, west: float, south: float, x: np.ndarray, y: np.ndarray
) -> np.ndarray:
    out = np.zeros(len(x))
    for p in range(len(x)):
        u, v = x[p] - west, y[p] - south
        for i in range(
            max(int((v - BLEND_WIDTH) // SHARD_SIDE), 0),
            min(int((v + BLEND_WIDTH) // SHARD_SIDE) + 1, PACK_SIDE),
        ):
            for j in range(
                max(int((u - BLEND_WIDTH) // SHARD_SIDE), 0),
                min(int((u + BLEND_WIDTH) // SHARD_SIDE) + 1, PACK_SIDE),
            ):
                first, last = starts[i * PACK_SIDE + j], starts[i * PACK_SIDE + j + 1]
                if first == last:
                    continue
                xs, ys, alpha = (
                    columns[SAMPLE_X, first:last],
                    columns[SAMPLE_Y, first:last],
                    columns[ALPHA, first:last],
                )
                targets, value, nearest = columns[TARGET, first:last], columns[BIAS, first], TAPER_END
                for k in range(last - first):
                    value += alpha[k] * matern32(
                        np.sqrt((xs[k] - x[p]) ** 2 + (ys[k] - y[p]) ** 2) / LENGTH_SCALE
                    )
                for k in range(last - first):
                    # Anchors, whose target is zero, do not count as the nearest sample.
                    distance = np.sqrt((xs[k] - x[p]) ** 2 + (ys[k] - y[p]) ** 2)
                    nearest = min(nearest, distance if targets[k] else TAPER_END)
                value *= _evaluate_smoothstep((TAPER_END - nearest) / (TAPER_END - TAPER_START))
                for edge_distance in (
                    SHARD_SIDE / 2 - abs(u - (j + 0.5) * SHARD_SIDE),
                    SHARD_SIDE / 2 - abs(v - (i + 0.5) * SHARD_SIDE),
                ):
                    value *= _evaluate_smoothstep(0.5 + edge_distance / (2 * BLEND_WIDTH))
                out[p] += value
    return out
