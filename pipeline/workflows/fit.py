"""Fitting a store, or inputs from start to end."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from pipeline.errors import TerrafitError
from pipeline.formats.cropping import crop_sources
from pipeline.formats.inputs import open_sources
from pipeline.formats.source import Source
from pipeline.ingest.statistics import CloudStatistics, measure_cloud
from pipeline.products.rasters.layout import compute_default_cell_size, derive_fit_settings, plan_layout
from pipeline.runtime.engine import Engine
from pipeline.runtime.progress import FIT, PREPARE, READ, SILENT, Progress
from pipeline.settings import FitSettings, Settings
from pipeline.store.files import Files
from pipeline.store.garbage_collection import collect_garbage, free_packs
from pipeline.store.manifest import Manifest
from pipeline.store.points import PointSet
from pipeline.store.store import Store
from pipeline.surface.bases import create_basis, fit_surveys, list_referenced_paths
from pipeline.surface.frame import tune_fit_parameters
from pipeline.surface.repair import repair_store
from pipeline.workflows.constraints import add_constraints, read_constraints
from pipeline.workflows.ingest import read_survey
from pipeline.workflows.reservation import (
    list_source_files,
    reserve_workflow_paths,
)
from pipeline.workflows.store_policy import StorePolicy, discard_on_refusal, find_resumable_manifest
from pipeline.workflows.surveys import append_survey, apply_survey_settings, estimate_point_count
lazy from pipeline.formats.labelled_arrays import split_by_time


def fit_store(
    files: Files, settings: Settings, progress: Progress = SILENT, *, retune: bool = False
) -> Store:
    """Fit the surveys of the store `files`, with the parameters of its first fit unless `retune` is true."""
    create_basis(settings.basis).validate_settings(settings)
    constraints = read_constraints(settings)
    with (
        reserve_workflow_paths(settings, written_store=files),
        Engine.start(settings, progress, Store(files).manifest.points) as engine,
        Store.open_for_writing(files) as store,
    ):
        engine.require_shared_store(files)
        manifest = repair_store(engine, files, add_constraints(engine, store, store.manifest, constraints))
        if (frame := manifest.frame) is None or retune:
            manifest = select_fit_parameters(engine, files, manifest, settings)
        else:
            for name, value in settings.dump_group(FitSettings).items():
                frozen_values = (frame.requested[name], getattr(frame, name, None))
                if name in settings.model_fields_set and value not in frozen_values:
                    raise TerrafitError(
                        f"The first fit of {files.root} froze its {name}. Give --retune to make it {value}."
                    )
        commit_fit(store, fit_surveys(engine, files, manifest))
    return store


def select_fit_parameters(engine: Engine, files: Files, manifest: Manifest, settings: Settings) -> Manifest:
    """Return `manifest` with fit parameters selected for all its surveys, and with no fit."""
    cloud = measure_cloud(engine, files, manifest.surveys)
    return _tune_manifest(engine, files, manifest, cloud, resolve_fit_settings(settings, manifest))


def resolve_fit_settings(settings: Settings, manifest: Manifest) -> Settings:
    """Return `settings` in the store's units, with a raster's cell size if that is the only survey."""
    first = manifest.surveys[0]
    return derive_fit_settings(settings, first if len(manifest.surveys) == 1 else first.replace(grid=None))


def fit_source(source: Any, files: Files, settings: Settings) -> Store:
    """Fit `source`, which is anything that `terrafit.fit` takes, into the store `files`.

    The first of several dated grids selects the fit's parameters, as if the others were updates.
    """
    (sources, first_settings), *later_surveys = _open_surveys(source, settings)
    with (
        reserve_workflow_paths(settings, list_source_files(sources), written_store=files),
        Engine.start(settings, SILENT, estimate_point_count(sources)) as engine,
        Store.open_for_writing(files) as store,
    ):
        engine.progress.set_stages(READ, PREPARE, FIT)
        later_names = tuple(later_sources[0].name for later_sources, _ in later_surveys)
        policy = StorePolicy.create_persistent(settings)._replace(later_names=later_names)
        build_surface(engine, store, sources, first_settings, policy)
        for later_sources, later_settings in later_surveys:
            survey = read_survey(engine, store, later_sources, later_settings, None)
            store.commit(append_survey(store, survey, None, later_settings))
        if later_surveys:
            commit_fit(store, fit_surveys(engine, files, store.manifest))
    return store


def _open_surveys(source: Any, settings: Settings) -> list[tuple[Sequence[Source], Settings]]:
    """Return the inputs and the settings of each survey: one, or one for each date of an xarray stack."""
    if not (grids := hasattr(source, "dims") and split_by_time(source)):
        return [(crop_sources(open_sources(source, settings), settings, is_stored=True), settings)]
    if settings.is_explicit("date"):
        raise TerrafitError(f"The array's times date its surveys, so leave out date = {settings.date}.")
    return [
        (
            [replace(open_sources(grid, settings)[0], name=date)],
            settings.model_copy(update={"date": datetime.fromisoformat(date)}),
        )
        for date, grid in grids.items()
    ]


def build_surface(
    engine: Engine,
    store: Store,
    sources: Sequence[Source],
    settings: Settings,
    policy: StorePolicy,
    *,
    checks_layout: bool = False,
) -> None:
    """Commit a fit of `sources` alone to `store`, reusing what an interrupted run left in it.

    `policy` decides what may be replaced and what is kept. With `checks_layout`, a raster that cannot be laid
    out with these `settings` is refused before the fit.
    """
    create_basis(settings.basis).validate_settings(settings)
    before, files, constraints = store.manifest, store.files, read_constraints(settings)
    policy.check_additions(store, constraints)
    survey = read_survey(
        engine, store, sources, settings, None, is_standalone=True, is_scratch=policy.is_scratch
    )
    cropped_to = settings.bounds if any(source.window for source in sources) else None
    survey = apply_survey_settings(survey, settings).replace(cropped_to=cropped_to)
    store_settings = derive_fit_settings(settings, survey)
    with discard_on_refusal(store, survey):
        requested = add_constraints(engine, store, Manifest(surveys=[survey]), constraints)
        if (manifest := find_resumable_manifest(before, requested, store_settings)) is None:
            policy.check_replacement(store, requested)
            cloud = measure_cloud(engine, files, requested.surveys)
            if checks_layout:
                cell_size = store_settings.resolution or compute_default_cell_size(files, requested)
                plan_layout(files, requested, settings.resolution, cell_size, settings)
            manifest = _tune_manifest(engine, files, requested, cloud, store_settings)
    manifest = repair_store(engine, files, manifest)
    # The points are committed for a resumed run to find, unless that would hide a finished surface.
    if manifest != before and not before.fit:
        store.commit(manifest)
    commit_fit(store, fit_surveys(engine, files, manifest, policy.region))


def commit_fit(store: Store, manifest: Manifest) -> None:
    """Commit `manifest` to `store`, and delete the files that no state needs any more."""
    before = store.manifest
    if manifest != before:
        store.commit(manifest)
        free_packs(store.files, before, manifest)
    collect_garbage(
        store,
        thorough=before.fit is not None and manifest.fit is not None and manifest.fit.folded,
        list_fit_paths=list_referenced_paths,
    )


def _tune_manifest(
    engine: Engine, files: Files, manifest: Manifest, cloud: CloudStatistics, settings: Settings
) -> Manifest:
    """Return `manifest` with fit parameters tuned on the statistics `cloud`, and with no fit."""
    frame = tune_fit_parameters(engine, PointSet.from_fitted(files, manifest.surveys), cloud, settings)
    largest = max(manifest.surveys, key=lambda survey: survey.points)
    return manifest.replace(
        frame=frame,
        framed_for=[survey.digest for survey in manifest.surveys],
        unit_accuracy=largest.accuracy or frame.tolerance / settings.tolerance,
        fit=None,
    )
