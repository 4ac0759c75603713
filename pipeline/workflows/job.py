"""Running a job file: several surveys and several outputs. Running it again does only what changed."""

from collections.abc import Callable, Sequence
from copy import copy
from itertools import chain
from typing import Any

from pipeline import __version__
from pipeline.change.alignment import align_survey
from pipeline.errors import TerrafitError, format_name_list
from pipeline.formats.inputs import open_sources
from pipeline.formats.source import Source
from pipeline.ingest.survey import compute_fingerprint, get_source_versions
from pipeline.paths.locations import Location
from pipeline.paths.outputs import remove_drafts
from pipeline.paths.reservation import OutputPaths, plan_file
from pipeline.products.summary import describe_store
from pipeline.products.validation.check_points import open_check_points
from pipeline.runtime.engine import Engine
from pipeline.runtime.progress import SILENT, Progress
from pipeline.settings import ConstraintSettings, FitSettings, RunSettings, Settings, SurveySettings
from pipeline.settings.inputs import DatumSettings
from pipeline.settings.job import OUTPUT_KEYS, JobFile, JobOutput, JobSurvey
from pipeline.store.keys import SOLVER_VERSION, compute_key
from pipeline.store.manifest import Manifest
from pipeline.store.store import Store, open_files
from pipeline.store.survey import Survey
from pipeline.surface.bases import create_basis, fit_surveys
from pipeline.surface.model import Model
from pipeline.surface.repair import repair_store
from pipeline.workflows.constraints import ConstraintInputs, add_constraints, read_constraints
from pipeline.workflows.fit import commit_fit, resolve_fit_settings, select_fit_parameters
from pipeline.workflows.ingest import read_survey
from pipeline.workflows.job_state import JobState, get_state_path, hash_file_versions
from pipeline.workflows.reservation import (
    OutputFilter,
    list_setting_files,
    list_source_files,
    reserve_workflow_paths,
)
from pipeline.workflows.surveys import apply_survey_settings, estimate_point_count, read_stable_ground
from pipeline.workflows.validate import AccuracyTest
from pipeline.workflows.write import plan_output, write_output


def run_job(job: JobFile, progress: Progress = SILENT) -> dict[str, Any]:
    """Bring the store and the outputs of `job` up to date. Return the store's summary, with what was done."""
    state, files = JobState.read(job.path), open_files(job.store)
    output_paths = [state.mark_replaceable(plan_output(output)) for output in job.outputs]
    output_filter = OutputFilter(output_paths)

    def is_output(path: Location) -> bool:
        return state.is_unmodified_output(path) or output_filter.is_output(path)

    create_basis(job.settings.basis).validate_settings(job.settings)
    sources = [open_sources(survey.inputs, survey.settings, is_output) for survey in job.surveys]
    output_filter.check_skipped_rasters(list(chain(*sources)))
    outputs, output_inputs = zip(*(_resolve_inputs(output, is_output) for output in job.outputs), strict=True)
    inputs = [job.path, *chain(*output_inputs), *list_source_files(chain(*sources))]
    inputs += [file for survey in job.surveys for file in list_setting_files(survey.settings)]
    state_path = get_state_path(job.path)
    constraints, read_names, written = read_constraints(job.settings), [], {}
    report = job.settings.performance_report
    reports = [state.mark_replaceable(plan_file(report, [".html"]))] if report else []
    written_paths = [*output_paths, *reports, OutputPaths([state_path], [state_path])]
    with reserve_workflow_paths(
        job.settings.model_copy(update={"performance_report": None}), inputs, written_paths, files
    ):
        with Engine.start(job.settings, progress, sum(map(estimate_point_count, sources))) as engine:
            if state.surface != _hash_surface_inputs(job, _hash_surveys(job, sources), Store(files)):
                with Store.open_for_writing(files) as store:
                    read_names = _build_job_surface(engine, store, job, sources, constraints, state)
            for output, paths, named_files in zip(outputs, output_paths, output_inputs, strict=True):
                key = _hash_output_inputs(output, named_files, state)
                if not state.is_current(paths, key):
                    # Outputs share the job's cluster, so that a queue is asked for workers only once.
                    overrides = {"client": getattr(engine, "client", None), "performance_report": None}
                    output = output._replace(settings=output.settings.model_copy(update=overrides))
                    written[output.path] = write_output(Store(files), output, progress)
                    state.record_output(paths, key)
                    state.write(job.path)
                    remove_drafts([*paths.paths, state_path])
        for paths in reports:
            state.record_output(paths, "")
            state.write(job.path)
    output_summaries = [
        {"path": str(o.path), "written": o.path in written, "result": written.get(o.path)} for o in outputs
    ]
    return describe_store(Store(files)) | {"surveys_read": read_names, "outputs": output_summaries}


def _resolve_inputs(
    output: JobOutput, is_output: Callable[[Location], bool]
) -> tuple[JobOutput, list[Location]]:
    """Return `output` with its check points as a list of files, and all the input files that it names."""
    files = list_setting_files(output.settings, OUTPUT_KEYS | {"z_offset"})
    if not (test := AccuracyTest(**output.report)).has_check_points:
        return output, files
    sources = [source for source, _ in open_check_points(test.check_points, output.settings, is_output)]
    check_points = list(dict.fromkeys(source.files[0] for source in sources))
    return output._replace(report=output.report | {"check_points": check_points}), files + list_source_files(
        sources
    )


def _hash_output_inputs(output: JobOutput, named_files: list[Location], state: JobState) -> str:
    options = output.settings.model_dump(mode="json", exclude=set(RunSettings.model_fields))
    report = {name: value for name, value in output.report.items() if name != "check_points"}
    report |= {output.variant: True} if output.variant else {}
    return compute_key(__version__, state.surface, options, report, hash_file_versions(named_files))


def _hash_surveys(job: JobFile, sources: Sequence[Sequence[Source]]) -> list[str]:
    """Return, for each survey of `job`, a hash of what its stored points depend on.

    `sources` has each survey's inputs. Each survey is stored in the first one's coordinate system, and an
    aligned one depends on all before it, and on its stable ground.
    """
    keys: list[str] = []
    for survey, survey_sources in zip(job.surveys, sources, strict=True):
        first_reference = [
            [source.reference.model_dump() for source in sources[0]],
            job.surveys[0].settings.dump_group(DatumSettings),
        ]
        previous_keys = list(keys) if survey.settings.align else None
        if previous_keys and (stable := read_stable_ground(survey.settings, None)):
            previous_keys.append(stable.wkb_hex)
        keys.append(
            compute_key(
                compute_fingerprint(get_source_versions(survey_sources), survey.settings),
                first_reference,
                previous_keys,
                not keys,
            )
        )
    return keys


def _hash_surface_inputs(job: JobFile, keys: Sequence[str], store: Store) -> str:
    """Return a hash of what the surface of `job` depends on, and of the state of `store`.

    `keys` comes from `_hash_surveys`.
    """
    survey_attributes = [(survey.name, survey.settings.dump_group(SurveySettings)) for survey in job.surveys]
    constraint_versions = (
        job.settings.dump_group(ConstraintSettings),
        hash_file_versions(list_setting_files(job.settings, Settings.model_fields.keys() - OUTPUT_KEYS)),
    )
    store_state = [survey.id for survey in store.manifest.surveys], store.state_number
    return compute_key(
        SOLVER_VERSION,
        keys,
        survey_attributes,
        constraint_versions,
        job.settings.dump_group(FitSettings),
        store_state,
    )


def _build_job_surface(
    engine: Engine,
    store: Store,
    job: JobFile,
    sources: Sequence[Sequence[Source]],
    constraints: ConstraintInputs,
    state: JobState,
) -> list[str]:
    """Commit a fit of the surveys of `job` to `store`, and record it in `state`.

    `sources` has each survey's inputs. Return the names of the surveys that were read.
    """
    before, keys, read_names = store.manifest, _hash_surveys(job, sources), []
    _check_foreign_contents(store, job, constraints, state)
    state.added = set(_list_contents(before))
    surveys_by_key = {state.surveys.get(survey.id): survey for survey in before.surveys}
    keeps_parameters = (
        keys[0] in surveys_by_key
        and before.frame
        and before.frame.requested == _dump_fit_settings(job, before)
    )
    manifest = (before if keeps_parameters else Manifest()).replace(surveys=[], constraints=[])
    for entry, survey_sources, key in zip(job.surveys, sources, keys, strict=True):
        if (survey := surveys_by_key.get(key)) is None:
            if entry.settings.align:
                manifest = _fit_manifest(engine, store, manifest, job)
            survey = _read_job_survey(engine, store, manifest, entry, survey_sources)
            state.surveys[survey.id] = key
            state.added.add(survey.id)
            state.write(job.path)
            read_names.append(entry.name)
        if duplicate := next((other for other in manifest.surveys if other.id == survey.id), None):
            raise TerrafitError(
                f"{entry.name!r} has the same points as {duplicate.name!r}. Take one out of {job.path}."
            )
        manifest = manifest.replace(
            surveys=[
                *manifest.surveys,
                apply_survey_settings(survey, entry.settings).replace(name=entry.name),
            ]
        )
        # The points are committed for a resumed job to find, unless that would hide a finished surface.
        if entry.name in read_names and not before.surveys:
            store.commit(manifest)
    manifest = add_constraints(engine, store, manifest.replace(finds_water=True), constraints)
    manifest = manifest.replace(has_new_constraints=manifest.has_new_constraints or bool(before.constraints))
    # Recorded before the commit, in case the job is killed just after it.
    state.added.update(_list_contents(manifest))
    state.write(job.path)
    commit_fit(store, _fit_manifest(engine, store, repair_store(engine, store.files, manifest), job))
    state.surveys = {survey.id: key for survey, key in zip(store.manifest.surveys, keys, strict=False)}
    state.added, state.surface = set(_list_contents(store.manifest)), _hash_surface_inputs(job, keys, store)
    state.write(job.path)
    return read_names


def _check_foreign_contents(
    store: Store, job: JobFile, constraints: ConstraintInputs, state: JobState
) -> None:
    """Refuse a store that holds anything that the job did not add, since that may be its only copy."""
    job_names = {survey.name for survey in job.surveys} | {layer.name for layer in constraints.layers}
    foreign = [name for key, name in _list_contents(store.manifest).items() if key not in state.added]
    if unlisted := [repr(name) for name in foreign if not (job.settings.overwrite and name in job_names)]:
        raise TerrafitError(
            f"The store {store.files.root} holds {format_name_list(unlisted)}, which {job.path} did not put "
            "there. Name them in the job and give --overwrite, withdraw them, or give the job another "
            "store."
        )


def _list_contents(manifest: Manifest) -> dict[str, str]:
    """Return the names of a store's surveys, lines and polygons, each under a hash of what it holds."""
    constraint_names = {
        f"{constraint.kind} {constraint.digest}": constraint.name for constraint in manifest.constraints
    }
    return {survey.id: survey.name for survey in manifest.surveys} | constraint_names


def _dump_fit_settings(job: JobFile, manifest: Manifest) -> dict[str, Any]:
    return resolve_fit_settings(job.settings, manifest).dump_group(FitSettings)


def _fit_manifest(engine: Engine, store: Store, manifest: Manifest, job: JobFile) -> Manifest:
    if not manifest.surveys:
        raise TerrafitError(f"The first survey in {job.path} has nothing to be aligned to. Remove its align.")
    if manifest.frame is None:
        manifest = select_fit_parameters(engine, store.files, manifest, job.settings)
    return fit_surveys(engine, store.files, manifest)


def _read_job_survey(
    engine: Engine, store: Store, before: Manifest, entry: JobSurvey, sources: Sequence[Source]
) -> Survey:
    """Read a survey as if the store held only the surveys `before` it."""
    earlier_store = copy(store)
    earlier_store.manifest = before
    survey = read_survey(engine, earlier_store, sources, entry.settings, entry.name)
    if not entry.settings.align or survey in before.surveys:
        return survey
    try:
        return align_survey(
            engine,
            Model.from_store(earlier_store),
            apply_survey_settings(survey, entry.settings),
            read_stable_ground(entry.settings, before.crs),
        )
    finally:
        store.files.remove(survey.folder)
