"""Adding a survey to a fitted store, and withdrawing one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, get_args

from pipeline.change.alignment import align_survey, check_offset
from pipeline.errors import TerrafitError, emit_notice
from pipeline.formats.inputs import open_sources
from pipeline.formats.source import Source
from pipeline.ingest.batches import append_batch, contains_batch
from pipeline.runtime.engine import Engine
from pipeline.runtime.local_engines import InlineEngine
from pipeline.runtime.progress import FIT, PREPARE, READ, SILENT, Progress
from pipeline.settings import Settings
from pipeline.store.files import Files
from pipeline.store.manifest import Manifest
from pipeline.store.store import Store
from pipeline.store.survey import Survey
from pipeline.surface.bases import add_batch, add_survey, fit_surveys, get_basis, remove_survey
from pipeline.surface.interface import UpdateMethod
from pipeline.surface.model import Model
from pipeline.workflows.constraints import add_constraints, read_constraints, remove_constraint
from pipeline.workflows.fit import commit_fit
from pipeline.workflows.ingest import read_survey
from pipeline.workflows.reservation import (
    list_source_files,
    reserve_workflow_paths,
)
from pipeline.workflows.surveys import (
    append_survey,
    apply_survey_settings,
    estimate_point_count,
    get_survey,
    read_stable_ground,
)
from terrafit_support.process_settings import limit_blas_threads


def update_store(
    files: Files,
    inputs: Any,
    name: str | None,
    method: UpdateMethod,
    settings: Settings,
    progress: Progress = SILENT,
    *,
    appends: bool = False,
) -> Store:
    """Add `inputs` to the store `files` as the survey `name`, and change the surface only near it.

    `method` is "shards", "refit" or "auto". If `inputs` is None, only the constraints in `settings` are
    added. If `appends` and the survey `name` exists, the inputs become a batch of it.
    """
    if appends and (inputs is None or not name):
        raise TerrafitError("--append needs the points to add, and their survey's --name.")
    if method not in get_args(UpdateMethod):
        raise TerrafitError(f"Cannot update by the method {method!r}. Give auto, shards or refit.")
    constraints = read_constraints(settings, name if inputs is None else None)
    if inputs is None and not constraints:
        raise TerrafitError(
            "There is nothing to add. Give a survey's files, or an option such as --breaklines."
        )
    sources = [] if inputs is None else open_sources(inputs, settings)
    progress.set_stages(READ, PREPARE, FIT)
    with (
        reserve_workflow_paths(settings, list_source_files(sources), written_store=files),
        Store.open_for_writing(files) as store,
        _defer_engine(
            settings, progress, store.manifest.points + estimate_point_count(sources)
        ) as get_engine,
    ):
        before = store.manifest
        if before.fit is None:
            raise TerrafitError(
                f"The store {files.root} has no fit to update. Run `terrafit fit {files.root}`."
            )
        if not sources:
            manifest = add_constraints(get_engine(), store, before, constraints)
            commit_fit(store, manifest if manifest.is_fitted else fit_surveys(get_engine(), files, manifest))
            return store
        get_basis(before).check_updatable(files)
        if settings.align and not before.is_fitted:
            raise TerrafitError(f"--align needs the earlier surface. Run `terrafit fit {files.root}` first.")
        read_engine = InlineEngine(progress) if _is_single_task(sources, settings) else get_engine()
        if appends and name and name in before.names:
            manifest, batch = _read_batch(read_engine, store, sources, get_survey(before, name), settings)
            manifest = add_constraints(read_engine, store, manifest, constraints)
            if not manifest.is_fitted:
                manifest = fit_surveys(get_engine(), files, manifest)
            elif batch:
                manifest = add_batch(get_engine, files, manifest, batch, method)
            commit_fit(store, manifest)
            return store
        manifest = append_survey(
            store, read_survey(read_engine, store, sources, settings, name), name, settings
        )
        if len(manifest.surveys) > len(before.surveys):
            manifest = _align_last_survey(read_engine, store, manifest, settings)
        elif settings.align:
            emit_notice("To align a survey that is already in the store, withdraw it and add it again.")
        since = manifest.surveys[-1].id if len(manifest.surveys) > len(before.surveys) else None
        manifest = add_constraints(read_engine, store, manifest, constraints, since)
        if manifest.has_new_constraints or not before.is_fitted:
            manifest = fit_surveys(get_engine(), files, manifest)
        elif since:
            manifest = add_survey(get_engine, files, manifest, manifest.surveys[-1], method)
        commit_fit(store, manifest)
    return store


def withdraw_from_store(files: Files, name: str, settings: Settings, progress: Progress = SILENT) -> Store:
    """Remove the survey or constraint called `name` from the store `files`.

    A survey that is only in the shards is removed from them. Otherwise the remaining surveys are refitted.
    """
    with (
        reserve_workflow_paths(settings, written_store=files),
        Store.open_for_writing(files) as store,
        _defer_engine(settings, progress, store.manifest.points) as get_engine,
    ):
        before = store.manifest
        if manifest := remove_constraint(before, name):
            commit_fit(store, fit_surveys(get_engine(), files, manifest) if before.is_fitted else manifest)
            return store
        if name in before.withdrawn and all(survey.name != name for survey in before.surveys):
            emit_notice(f"The survey {name!r} was already withdrawn.")
            return store
        survey = get_survey(before, name)
        if not (remaining := [other for other in before.surveys if other is not survey]):
            raise TerrafitError(f"{name!r} is the store's only survey. Delete {files.root} to be rid of it.")
        # The last survey carries all that is known of the store's coordinate system.
        remaining[-1] = remaining[-1].replace(reference=before.reference)
        # Breaklines that came with the survey go with it.
        constraints = [constraint for constraint in before.constraints if constraint.since != survey.id]
        manifest = before.replace(
            surveys=remaining, constraints=constraints, withdrawn=sorted({*before.withdrawn, name})
        )
        if before.fit and survey.id in before.fit.surveys:
            manifest = remove_survey(get_engine, files, manifest, survey)
        commit_fit(store, manifest)
    return store


def _read_batch(
    engine: Engine, store: Store, sources: Sequence[Source], survey: Survey, settings: Settings
) -> tuple[Manifest, Survey | None]:
    """Return the manifest of `store` with `sources` appended to `survey`, and the batch under its ID.

    The batch is None if the store already has its points.
    """
    requested, manifest = apply_survey_settings(survey, settings), store.manifest
    for name in settings.model_fields_set & {"date", "accuracy", "priority"}:
        if getattr(requested, name) != getattr(survey, name):
            raise TerrafitError(
                f"A batch has the {name} of its survey {survey.name!r}, which is {getattr(survey, name)}. "
                f"Leave out --{name}, or add the points as another survey."
            )
    if settings.align or survey.is_contours:
        subject = "with --align" if settings.align else f"to the contour lines {survey.name!r}"
        raise TerrafitError(f"Cannot append {subject}. Add the points as another survey.")
    # The IDs of tracks are positions in the inputs, which every batch would repeat.
    sources = [replace(source, has_track_order=False) for source in sources]
    batch = read_survey(engine, store, sources, settings, survey.name, unit_weight=survey.unit_weight)
    is_stored = any(other.id == batch.id for other in manifest.surveys)
    if is_stored or contains_batch(store.files, survey, batch):
        emit_notice(f"These points are already in the survey {batch.name!r}. Nothing was added.")
        return manifest, None
    appended = append_batch(engine, store.files, survey, batch)
    surveys = [appended if other is survey else other for other in manifest.surveys]
    surveys[-1] = surveys[-1].replace(reference=batch.reference)
    shared = {
        name: getattr(appended, name) for name in ("id", "accuracy", "priority", "spacing", "soundings")
    }
    return manifest.replace(surveys=surveys), batch.replace(**shared)


def _align_last_survey(engine: Engine, store: Store, manifest: Manifest, settings: Settings) -> Manifest:
    """Return `manifest`, with its last survey aligned if `settings.align` is true.

    Otherwise only report any vertical offset.
    """
    *others, survey = manifest.surveys
    if not settings.align:
        if store.manifest.is_fitted:
            check_offset(Model.from_store(store), survey)
        return manifest
    try:
        stable = read_stable_ground(settings, manifest.crs)
        return manifest.replace(
            surveys=[*others, align_survey(engine, Model.from_store(store), survey, stable)]
        )
    finally:
        store.files.remove(survey.folder)


@contextmanager
def _defer_engine(
    settings: Settings, progress: Progress, point_count: float
) -> Iterator[Callable[[], Engine]]:
    with ExitStack() as stack:
        stack.enter_context(limit_blas_threads())
        get_engine = cache(lambda: stack.enter_context(Engine.start(settings, progress, point_count)))
        if settings.performance_report:
            get_engine()  # The engine writes the report, so it must start even if it gets no task.
        yield get_engine


def _is_single_task(sources: Sequence[Source], settings: Settings) -> bool:
    """Return whether `sources` are too small to start Dask for. Lazy data may be held on a cluster."""
    chunk_count = sum(len(source.chunks) for source in sources)
    return chunk_count <= 1 and not any(source.is_lazy for source in sources) and not settings.scheduler
