"""Read and write packs of shards, and evaluate them as a term of a surface."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import override

import numpy as np

from pipeline.change.kernels.change_field import BLEND_WIDTH
from pipeline.errors import DamagedStoreError
from pipeline.spatial.boxes import Box
from pipeline.spatial.tiling import TilePosition
from pipeline.store.arrays import read_array, write_array
from pipeline.store.files import Files
from pipeline.store.fit_record import FitParameters
from pipeline.store.manifest import Manifest
from pipeline.store.store import Store
from pipeline.surface.interface import Term
from pipeline.surface.shards.shard_grid import PACKS, Pack, evaluate_correction
lazy from pipeline.surface.shards.sync import rebuild_samples

# Cholesky factors are about ten times the size of their samples, so they are not stored. Those of the most
# recent packs, a few megabytes each, are cached for a stream of updates. Other shards are factorised when
# they change.
MAX_CACHED_PACKS = 16
_factor_cache: dict[str, dict[int, np.ndarray]] = {}
_factor_cache_lock = Lock()


def format_pack_name(scale: int, position: TilePosition) -> str:
    """Return the name in the manifest of the pack at `scale` and `position`."""
    return f"{scale},{position[0]},{position[1]}"


def parse_pack_name(name: str) -> tuple[int, TilePosition]:
    """Return the scale and position of the pack called `name`."""
    scale, column, row = map(int, name.split(","))
    return scale, (column, row)


def write_pack(files: Files, pack: Pack) -> str:
    """Write `pack` to `files` and return its key, or "" if it is empty.

    It needs no draft, because nothing references it until the commit.
    """
    if not len(pack.samples):
        return ""
    key = uuid.uuid4().hex
    write_array(files, f"packs/{key}", pack.samples)
    with _factor_cache_lock:
        _factor_cache[key] = pack.factors
        if len(_factor_cache) > MAX_CACHED_PACKS:
            del _factor_cache[next(iter(_factor_cache))]
    return key


def read_pack(files: Files, key: str | None) -> Pack:
    """Return the pack `key` in `files` with its cached factors, or an empty pack if `key` is None."""
    if key is None:
        return Pack.empty()
    with _factor_cache_lock:
        factors = _factor_cache.pop(key, {})
    return Pack(read_samples(files.root, key), factors)


@lru_cache(maxsize=64)
def read_samples(root: Path, key: str) -> np.ndarray:
    """Return the samples of the pack `key` in the store at `root`, which suffice to evaluate it."""
    return read_array(Files(root), f"packs/{key}")


def get_shard_spacing(frame: FitParameters, scale: int) -> float:
    """Return the unit of length of shards at `scale`, a base-2 exponent, in the lattice units of `frame`."""
    return 2.0**scale * max(frame.point_spacing / frame.spacing, 0.5)


@dataclass(frozen=True)
class ShardTerm(Term):
    """The stored shards of `manifest` as a term: a correction to the lattice, zero away from them."""

    files: Files
    manifest: Manifest

    @override
    def evaluate(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        frame, heights = self.manifest.lattice[0], np.zeros(len(x))
        for rows, values in self._evaluate_packs(frame, x / frame.spacing, y / frame.spacing):
            heights[rows] += values
        return heights

    def _evaluate_packs(
        self, frame: FitParameters, x: np.ndarray, y: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the indices of `x` and `y`, in lattice units, near each pack, and its correction there."""
        by_scale: dict[int, dict[TilePosition, str]] = {}
        for name, key in self.manifest.packs.items():
            scale, position = parse_pack_name(name)
            by_scale.setdefault(scale, {})[position] = key
        for scale, packs in by_scale.items():
            unit = get_shard_spacing(frame, scale)
            extent = Box.union(np.array([PACKS.get_box(position) for position in packs])).buffer(BLEND_WIDTH)
            nearby_indices = extent.scale(unit).find_points(x, y)
            u, v = x[nearby_indices] / unit, y[nearby_indices] / unit
            for _, rows in PACKS.group_points(u, v):
                us, vs = u[rows], v[rows]
                for position in PACKS.find_tiles(
                    Box(us.min(), vs.min(), us.max(), vs.max()).buffer(BLEND_WIDTH)
                ):
                    if position in packs:
                        yield (
                            nearby_indices[rows],
                            evaluate_correction(
                                self.read_samples(scale, position, packs[position]), position, us, vs
                            ),
                        )

    def read_samples(self, scale: int, position: TilePosition, key: str) -> np.ndarray:
        """Read the pack `key`, or rebuild it from `scale` and `position` if a later commit has deleted it."""
        try:
            return read_samples(self.files.root, key)
        except DamagedStoreError:
            if key in Store(self.files).manifest.packs.values():
                raise
        return rebuild_samples(self.files, self.manifest, scale, position)
