"""Solved tiles, each stored under a hash of its inputs, and the paged index that names them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from pipeline.spatial.tiling import Window
from pipeline.store.arrays import has_checksums, read_array, write_array
from pipeline.store.files import Files
from pipeline.store.history import encode_checked_json, read_checked_json
from pipeline.store.keys import compute_key
from pipeline.store.record import Record
from pipeline.surface.lattice.kernels.tiling import (
    TileIndex,
)

PAGE_SIDE = 16  # In tiles, so that a page is about 60 kB. It is part of the store format.


class Tile(Record):
    """The stored record of a solved tile."""

    index: TileIndex
    key: str
    window: Window
    points: int  # The rounded total weight of the points in the core, so that no point counts twice.
    mean_square_residual: float
    iterations: int
    converged: bool
    blunders: int = 0  # The number of blunders in the core.
    digest: str = ""  # The content digest of the points in the core and the halo.
    summary: str | None = None
    solver: int = 1  # The SOLVER_VERSION that solved the tile.
    drift: float = 0.0  # The movement of the boundary since the tile was solved, in height units.


_PAGE = TypeAdapter(list[Tile])


def write_tile(
    files: Files, tile: Tile, coefficients: np.ndarray, blunders: np.ndarray | None = None
) -> None:
    """Store `tile` atomically, with its `coefficients` and its `blunders` (x, y, z, weight)."""
    draft = files.get_draft_path(f"tiles/{tile.key}")
    write_array(files, f"{draft}/coefficients", coefficients)
    if blunders is not None and len(blunders):
        write_array(files, f"{draft}/blunders", blunders[np.lexsort(blunders.T)])
    files.write_directory(draft, {"tile.json": encode_checked_json(tile.model_dump(mode="json")).encode()})
    files.publish(draft, f"tiles/{tile.key}")


def read_blunders(files: Files, tile: Tile) -> np.ndarray:
    """Return the points that `tile` rejected, as rows of (x, y, z, weight) in its lattice's units."""
    return read_array(files, f"tiles/{tile.key}/blunders") if tile.blunders else np.empty((0, 4))


def verify_tile(files: Files, name: str) -> None:
    """Read the tile directory `name`, and raise DamagedStoreError if any of it is missing or changed."""
    entries = files.list_names(name)
    arrays = {entry for entry in entries if not entry.endswith(".json")}
    if "centres" in arrays or "fit.json" in entries:
        record, arrays = "fit.json", arrays | {"centres"}
    else:
        record, arrays = "tile.json", arrays | {"coefficients"}
    for array in arrays:
        read_array(files, f"{name}/{array}")
    # The records of format 1 have no checksum, and are never read again.
    if any(has_checksums(files, f"{name}/{array}") for array in arrays):
        read_checked_json(files, f"{name}/{record}")


def find_tile(files: Files, key: str) -> Tile | None:
    """Return the tile that is stored under `key`, the hash of its inputs, or None."""
    name = f"tiles/{key}/tile.json"
    return Tile.model_validate(read_checked_json(files, name)) if files.exists(name) else None


@dataclass(frozen=True)
class StoredTiles:
    """The tiles listed in a manifest's `pages`, and any `newer` ones that no page lists yet."""

    files: Files
    pages: Mapping[str, str] = field(default_factory=dict)
    newer: Mapping[TileIndex, Tile] = field(default_factory=dict)

    def get(self, index: TileIndex) -> Tile | None:
        """Return the tile at `index`, or None."""
        if index in self.newer:
            return self.newer[index]
        page = self.pages.get(_get_page_id(index))
        return _read_page(self.files.root, page).get(index) if page else None

    def __iter__(self) -> Iterator[Tile]:
        """Yield the tiles listed in `pages`."""
        for page in self.pages.values():
            yield from _read_page(self.files.root, page).values()

    def write_pages(self, dropped: Collection[TileIndex] = ()) -> dict[str, str]:
        """Write an index with the newer tiles and without `dropped`. Return each page's hash by its id."""
        pages, changes = dict(self.pages), defaultdict(list)
        for index in (*self.newer, *dropped):
            changes[_get_page_id(index)].append(index)
        for page_id, indexes in changes.items():
            existing = _read_page(self.files.root, pages.pop(page_id)) if page_id in pages else {}
            if members := [self.get(index) for index in sorted({*existing, *indexes}.difference(dropped))]:
                text = _PAGE.dump_json([tile for tile in members if tile]).decode()
                pages[page_id] = compute_key(text)
                self.files.create_text(f"pages/{pages[page_id]}.json", text)
        return dict(sorted(pages.items()))

    def get_window(self, tile: TileIndex) -> Window | None:
        """Return the nodes that `tile` solved for, or None if it does not exist."""
        return record.window if (record := self.get(tile)) else None

    def read_coefficients(self, tile: TileIndex) -> np.ndarray:
        """Return the coefficients of `tile`, in the shape of its window."""
        record = self.get(tile)
        assert record is not None
        return _read_coefficients(self.files.root, record.key)


def _get_page_id(index: TileIndex) -> str:
    return f"{index.level},{index.column // PAGE_SIDE},{index.row // PAGE_SIDE}"


def read_page_text(files: Files, page: str) -> str:
    """Return the JSON of `page`, after verifying it against its name, which is its checksum."""
    if compute_key(text := files.read_text(f"pages/{page}.json")) != page:
        raise files.make_damage_error(f"pages/{page}.json does not match its checksum")
    return text


@lru_cache(maxsize=256)
def _read_page(root: Path, page: str) -> dict[TileIndex, Tile]:
    return {tile.index: tile for tile in _PAGE.validate_json(read_page_text(Files(root), page))}


@lru_cache(maxsize=64)
def _read_coefficients(root: Path, key: str) -> np.ndarray:
    return read_array(Files(root), f"tiles/{key}/coefficients")
