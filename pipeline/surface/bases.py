"""Fit a surface on any basis, and derive its water. A new basis needs a `Basis` and an entry in BASES."""

from collections.abc import Callable

import numpy as np

from pipeline.errors import TerrafitError
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.columns import X, Y
from pipeline.store.files import Files
from pipeline.store.fit_record import FitRecord
from pipeline.store.manifest import Manifest
from pipeline.store.regions import Regions
from pipeline.store.survey import Survey
from pipeline.surface.interface import Basis, UpdateMethod
lazy from pipeline.runtime.engine import Engine
lazy from pipeline.surface.constraints.water.search import update_water
lazy from pipeline.surface.lattice_basis import LatticeBasis
lazy from pipeline.surface.scattered.basis import ScatteredBasis

# Factories, so that each basis is imported only on use: scattered centres need SciPy.
BASES: dict[str, Callable[[], Basis]] = {
    "lattice": lambda: LatticeBasis(),
    "scattered": lambda: ScatteredBasis(),
}


def create_basis(name: str) -> Basis:
    """Return the basis called `name`. Raise TerrafitError if there is none."""
    if name not in BASES:
        raise TerrafitError(f"Cannot use {name!r} for basis. Give {' or '.join(BASES)}.")
    return BASES[name]()


def get_basis(manifest: Manifest) -> Basis:
    """Return the basis of the fit in `manifest`, or without one, the basis that its parameters request."""
    assert manifest.frame is not None
    name = manifest.fit.basis if manifest.fit else manifest.frame.requested["basis"]
    if name not in BASES:
        raise TerrafitError(f"The store is fitted on the basis {name!r}, which is unknown. Upgrade terrafit.")
    return create_basis(name)


def fit_surveys(
    engine: Engine,
    files: Files,
    manifest: Manifest,
    region: Box | None = None,
    output_files: Files | None = None,
) -> Manifest:
    """Return `manifest` with a fit of all its surveys, which folds in any updates.

    See `Basis.fit` for `region` and `output_files`, which defaults to `files`.
    """
    engine.require_shared_store(output_files or files)
    fit = get_basis(manifest).fit(engine, files, manifest, region, output_files or files)
    fitted = manifest.replace(fit=fit, water=[], has_new_constraints=False)
    return _finalize_fit(lambda: engine, files, output_files or files, fitted, region or UNBOUNDED_BOX)


def add_survey(
    get_engine: Callable[[], Engine], files: Files, manifest: Manifest, survey: Survey, method: UpdateMethod
) -> Manifest:
    """Return `manifest`, which already lists `survey`, with its fit and water updated near it by `method`."""
    # Only a refit records its outliers, which --keep needs in order to restore them.
    if Regions.from_manifest(files, manifest, "keep").compute_digest(Box(*survey.extent)):
        method = "refit"
    fit = get_basis(manifest).add_survey(get_engine, files, manifest, survey, method)
    return _finalize_fit(get_engine, files, files, manifest.replace(fit=fit), Box(*survey.extent))


def add_batch(
    get_engine: Callable[[], Engine], files: Files, manifest: Manifest, batch: Survey, method: UpdateMethod
) -> Manifest:
    """Return `manifest` with its fit and water updated near `batch`, by `method` where that is possible.

    `batch` has the ID of the fitted survey in `manifest` that it was appended to. Shards can only extend a
    survey that is in no tile, at its scale.
    """
    fit = manifest.lattice[1]
    manifest = manifest.replace(
        fit=fit.replace(surveys=[other for other in fit.surveys if other != batch.id])
    )
    if (buffered := fit.buffered.get(batch.id)) and not buffered.folded_tiles:
        updated = add_survey(get_engine, files, manifest, batch, method)
        if updated.lattice[1].buffered[batch.id].scale == buffered.scale:
            return updated
    return add_survey(get_engine, files, manifest, batch, "refit")


def remove_survey(
    get_engine: Callable[[], Engine], files: Files, manifest: Manifest, survey: Survey
) -> Manifest:
    """Return `manifest`, which no longer lists `survey`, with its fit and water updated near it."""
    fit = get_basis(manifest).remove_survey(get_engine, files, manifest, survey)
    return _finalize_fit(get_engine, files, files, manifest.replace(fit=fit), Box(*survey.extent))


def _finalize_fit(
    get_engine: Callable[[], Engine], files: Files, output_files: Files, manifest: Manifest, changed_box: Box
) -> Manifest:
    """Derive the water in `changed_box`, and recount the blunders outside the --keep regions."""
    terms = get_basis(manifest).load_terms(output_files, manifest)
    if keep_regions := Regions.from_manifest(files, manifest, "keep"):
        blunders = np.concatenate([term.read_blunders() for term in terms])
        blunder_count = int((~keep_regions.contains(blunders[:, X], blunders[:, Y])).sum())
        manifest = manifest.replace(fit=manifest.lattice[1].replace(blunders=blunder_count))
    return update_water(get_engine, files, output_files, manifest, terms, changed_box)


def list_referenced_paths(files: Files, manifests: list[Manifest]) -> set[str]:
    """Return the directories and files in `files` that the fits and water of `manifests` reference."""
    fits: dict[type[Basis], list[FitRecord]] = {}
    for manifest in manifests:
        if manifest.fit:
            fits.setdefault(type(get_basis(manifest)), []).append(manifest.fit)
    paths = {
        path
        for basis_type, basis_fits in fits.items()
        for path in basis_type().list_referenced_paths(files, basis_fits)
    }
    return paths | {path for manifest in manifests for water in manifest.water for path in water.array_paths}
