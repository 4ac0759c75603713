"""Adding a survey's points to a store."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.change.alignment import shift_survey
from pipeline.classification.ingest import find_ground
from pipeline.formats.inputs import open_sources
from pipeline.formats.source import Source
from pipeline.ingest.spacing import record_spacing
from pipeline.ingest.survey import compute_fingerprint, get_source_versions, write_survey
from pipeline.runtime.engine import Engine
from pipeline.runtime.progress import PREPARE, READ, SILENT, Progress
from pipeline.settings import Settings
from pipeline.store.store import Store, open_files
from pipeline.store.survey import Survey
from pipeline.workflows.reservation import (
    list_source_files,
    reserve_workflow_paths,
)
from pipeline.workflows.surveys import append_survey, estimate_point_count
lazy from pipeline.workflows.constraints import add_constraints, read_constraints

FIELDS_KEPT_ON_REINGEST = ("name", "id", "date", "accuracy", "priority", "reference", "grid")


def ingest_survey(
    path: Path, inputs: Any, name: str | None, settings: Settings, progress: Progress = SILENT
) -> Store:
    """Add `inputs` as one survey called `name` to the store at `path`, which is created if need be."""
    sources, constraints = open_sources(inputs, settings), read_constraints(settings)
    files = open_files(path)
    with (
        reserve_workflow_paths(settings, list_source_files(sources), written_store=files),
        Engine.start(settings, progress, estimate_point_count(sources)) as engine,
        Store.open_for_writing(files) as store,
    ):
        engine.progress.set_stages(READ, PREPARE)
        survey = read_survey(engine, store, sources, settings, name)
        manifest = append_survey(store, survey, name, settings)
        since = survey.id if store.manifest.surveys and survey not in store.manifest.surveys else None
        if (manifest := add_constraints(engine, store, manifest, constraints, since)) is not store.manifest:
            store.commit(manifest)
    return store


def read_survey(
    engine: Engine,
    store: Store,
    sources: Sequence[Source],
    settings: Settings,
    name: str | None,
    *,
    is_standalone: bool = False,
    is_scratch: bool = False,
    unit_weight: float | None = None,
) -> Survey:
    """Return the survey of `sources`: the existing one if `store` has the same points, or a new one.

    A new survey is written but not committed, in the store's reference unless `is_standalone`. If the
    existing one lacks returns that `sources` have, it is returned with them, under its old name and ID.
    `is_scratch` and `unit_weight` are as for `write_survey`.
    """
    surveys, versions = store.manifest.surveys, get_source_versions(sources)
    input_fingerprint = compute_fingerprint(versions, settings)
    existing = next(
        (survey for survey in surveys if input_fingerprint and survey.fingerprint == input_fingerprint), None
    )
    if existing and (existing.has_every_return or is_scratch):
        return existing
    reference = surveys[-1].reference if surveys and not is_standalone else None
    if reference and (frame := store.manifest.frame):
        # A datum change is checked against this cell size.
        settings = settings.replace(resolution=frame.resolution)
    new = write_survey(
        engine,
        store.files,
        sources,
        versions,
        settings,
        name,
        reference,
        find_ground,
        is_scratch=is_scratch,
        unit_weight=unit_weight,
    )
    duplicates = (
        old for old in surveys if old.digest == new.digest and (reference or _is_read_alike(old, new))
    )
    if (existing := next(duplicates, None)) is None:
        return record_spacing(engine, store.files, new)
    if (new.nonground, new.has_every_return) > (existing.nonground, existing.has_every_return):
        if shift := existing.provenance and existing.provenance.shift:
            new = shift_survey(engine, store.files, new, shift)
        else:
            new = record_spacing(engine, store.files, new)
        if new.has_adjusted_lines and not existing.has_adjusted_lines:
            new = new.replace(lines=None)  # The fit is kept, so the heights must not change.
        return new.replace(**{field: getattr(existing, field) for field in FIELDS_KEPT_ON_REINGEST})
    store.files.remove(new.folder)
    return existing


def _is_read_alike(old: Survey, new: Survey) -> bool:
    """Return whether two surveys of the same points give the same heights. Earlier formats had no lines."""
    is_adjusted_alike = old.format < new.format or old.has_adjusted_lines == new.has_adjusted_lines
    return old.reference == new.reference and is_adjusted_alike
