"""Remove damaged derived data from a store, so that the next fit recomputes it."""

from collections.abc import Sequence

from pipeline.errors import DamagedStoreError, emit_notice
from pipeline.runtime.batches import split_rows
from pipeline.runtime.engine import SMALL_ITEMS_PER_TASK, Engine
from pipeline.store.arrays import read_array
from pipeline.store.files import DERIVED_DIRECTORIES, Files
from pipeline.store.manifest import Manifest
from pipeline.surface.bases import list_referenced_paths
from pipeline.surface.lattice.stored_tiles import read_page_text, verify_tile


def repair_store(engine: Engine, files: Files, manifest: Manifest) -> Manifest:
    """Remove the damaged tiles, summaries, pages and packs in `files`.

    Return `manifest`, without its fit if anything that the fit references is lost. The next fit finds the
    intact tiles by their keys, and solves only the others.
    """
    paths = [
        f"{directory}/{name}" for directory in DERIVED_DIRECTORIES for name in files.list_names(directory)
    ]
    batches = [paths[start:stop] for start, stop in split_rows(len(paths), SMALL_ITEMS_PER_TASK)]
    damaged = {
        name
        for batch_damaged in engine.map("verify", _remove_damaged, batches, files)
        for name in batch_damaged
    }
    referenced = list_referenced_paths(files, [manifest])
    if lost := damaged | referenced.difference(paths):
        emit_notice(
            f"Damaged or missing parts of the fit were dropped ({len(lost):,} in all), such as {min(lost)}."
        )
    return manifest.replace(fit=None) if lost & referenced else manifest


def _remove_damaged(paths: Sequence[str], files: Files) -> list[str]:
    damaged = []
    for path in paths:
        try:
            _verify_checksum(files, path)
        except DamagedStoreError:
            files.remove(path)
            damaged.append(path)
    return damaged


def _verify_checksum(files: Files, path: str) -> None:
    directory, key = path.split("/")
    if directory == "pages":
        read_page_text(files, key.removesuffix(".json"))
    elif directory == "tiles":
        verify_tile(files, path)
    else:
        read_array(files, path)
