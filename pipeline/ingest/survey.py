"""The ingest of one survey, which runs both passes and builds the survey's record."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from pipeline import __version__
from pipeline.errors import TerrafitError, emit_notice, format_name_list
from pipeline.formats.classes import UNCLASSIFIED, WATER, select_classes
from pipeline.formats.source import Source
from pipeline.ingest.bathymetry import is_bathymetric, reclassify_sea_surface
from pipeline.ingest.distribute import StorageOptions, compute_typical_weight, distribute_spills
from pipeline.ingest.line_ids import LineCatalog
from pipeline.ingest.lines import measure_lines
from pipeline.ingest.provenance import build_provenance, start_hashing
from pipeline.ingest.reading import get_read_options, read_sources, select_row_format
from pipeline.ingest.spills import (
    EXCLUDED,
    Spill,
    SpilledSurvey,
    delete_spills,
    read_checkpoint,
    write_checkpoint,
)
from pipeline.paths.locations import get_version
from pipeline.paths.presence import is_file
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import Z
from pipeline.store.arrays import write_array
from pipeline.store.files import Files
from pipeline.store.keys import compute_key
from pipeline.store.manifest import FORMAT_VERSION
from pipeline.store.reference import Reference
from pipeline.store.survey import Survey


class GroundFilterResult(NamedTuple):
    """The result of running the ground filter on a survey."""

    spills: list[Spill]  # All spills of the survey, by their new classes.
    ground_count: int
    noise_count: int


class GroundFinder(Protocol):
    """The ground filter, as ingest calls it between its two passes."""

    def __call__(
        self,
        engine: Engine,
        survey: SpilledSurvey,
        settings: Settings,
        /,
        *,
        is_soundings: bool,
    ) -> GroundFilterResult | None:
        """Classify `survey`, or return None if no point needs classification."""


def assign_point_sets(
    engine: Engine,
    spilled: SpilledSurvey,
    filter_result: GroundFilterResult | None,
    settings: Settings,
    *,
    is_soundings: bool,
) -> tuple[set[int], dict[str, list[Spill]]]:
    """Return the fitted classes, and the spills of each point set by name.

    The spills come from `filter_result` if there is one, and otherwise from `spilled`. Water spills are in
    both the "water" and the "fitted" set.
    """
    spills = filter_result.spills if filter_result else spilled.spills
    present_classes = {spill.point_class for spill in spills if spill.point_class is not None} - {EXCLUDED}
    classes = select_classes(present_classes, settings.classes, is_legacy=spilled.has_legacy_classes)
    if settings.classes is None:
        spills = reclassify_sea_surface(
            engine, spilled.files, spills, classes, spilled.row_format.column_count
        )
        if classes and classes <= UNCLASSIFIED and not is_soundings:
            emit_notice(
                "No point is classed as ground, so the unclassified points were used, "
                "plants and buildings too."
            )
    sets: dict[str, list[Spill]] = {"fitted": [], "nonground": [], "excluded": []}
    for spill in spills:
        is_fitted = spill.point_class in (None, *classes)
        kind = "fitted" if is_fitted else "excluded" if spill.point_class == EXCLUDED else "nonground"
        sets[kind].append(spill)
    sets["water"] = [spill for spill in sets["fitted"] if spill.point_class == WATER]
    return classes & {spill.point_class for spill in sets["fitted"]}, sets


def get_source_versions(sources: Sequence[Source]) -> list[list[Any] | None]:
    """Return, for each of `sources`, a value that changes with its content, or None for an array."""
    return [source.get_version() for source in sources]


def compute_fingerprint(versions: Sequence[Any], settings: Settings) -> str | None:
    """Return a hash of the input `versions` and the read `settings`, or None if an input has no version."""
    if not all(versions):
        return None
    model = get_version(settings.model) if settings.model and is_file(settings.model) else None
    return compute_key(sorted(versions), get_read_options(settings), model, settings.shoal_safe)


def write_survey(
    engine: Engine,
    files: Files,
    sources: Sequence[Source],
    versions: Sequence[Any],
    settings: Settings,
    name: str | None,
    stored_reference: Reference | None = None,
    find_ground: GroundFinder | None = None,
    *,
    is_scratch: bool = False,
    unit_weight: float | None = None,
) -> Survey:
    """Write the arrays of the survey `name` from `sources`, and return its record for the caller to commit.

    `versions` come from `get_source_versions`. The points are converted to `stored_reference` if there is
    one. Without `find_ground`, no point is classified. If `is_scratch`, the survey serves one raster: it has
    no noise or classes, and its parts may overlap. A batch passes the `unit_weight` of its survey.
    """
    engine.require_shared_store(files)
    input_fingerprint, row_format = (
        compute_fingerprint(versions, settings),
        select_row_format(sources, settings, every_return=not is_scratch),
    )
    name = name or Path(sources[0].name.removesuffix(".gz")).stem
    key = input_fingerprint and compute_key(
        __version__,
        input_fingerprint,
        stored_reference and stored_reference.model_dump(),
        row_format,
        is_scratch,
        unit_weight,
    )
    if (
        key
        and (checkpoint := read_checkpoint(files, key))
        and files.exists(f"{checkpoint['folder']}/sample/zarr.json")
    ):
        return Survey.model_validate(checkpoint).replace(name=name)
    hash_futures = start_hashing(engine, sources)
    reference, results = read_sources(
        engine, files, sources, versions, settings, stored_reference, row_format
    )
    dropped: Counter[str] = sum((source.dropped for source in results), Counter())
    source_spills = [source.spills for source in results]
    spilled = SpilledSurvey.from_sources(files, sources, source_spills, row_format, reference)
    is_soundings = is_bathymetric(engine, sources, spilled, settings)
    filter_result = find_ground(engine, spilled, settings, is_soundings=is_soundings) if find_ground else None
    dropped += Counter(noise=filter_result.noise_count if filter_result else 0)
    classes, sets = assign_point_sets(engine, spilled, filter_result, settings, is_soundings=is_soundings)
    if not (fitted := sets["fitted"]):
        reasons = "".join(f", {count:,} dropped as {reason}" for reason, count in dropped.items())
        raise TerrafitError(f"Too few usable points in {sources[0].name}: 0{reasons}.")
    used_classes = {None, *classes, *(UNCLASSIFIED if filter_result else ())}
    if unused_names := [
        source.name
        for source, result in zip(sources, results, strict=True)
        if used_classes.isdisjoint(spill.point_class for spill in result.spills)
    ]:
        emit_notice(f"No points to fit came from {format_name_list(unused_names)}.")

    # The spills' names are unique, and a resumed job has the same ones.
    spills = [spill for members in sets.values() for spill in members]
    survey_id = compute_key([spill.name for spill in spills])
    draft = files.get_draft_path(f"surveys/{survey_id}", resumable=bool(key))
    extent = Box.union(np.array([spill.extent for spill in fitted]))
    has_sigmas = any(source.weight_role == "sigma" for source in sources)
    variance_scale = results[0].conversion.scale ** 2 if has_sigmas else 1.0
    unit_weight = unit_weight or compute_typical_weight(fitted) / variance_scale
    options = StorageOptions(row_format, unit_weight * variance_scale, settings.chunk_size, is_scratch)
    if sets["water"]:  # These spills are fitted too, so they are copied.
        distribute_spills(engine, files, sets["water"], f"{draft}/water", options._replace(may_overlap=False))
    digest, sample = distribute_spills(engine, files, fitted, f"{draft}/fitted", options, extent)
    for kind in filter(sets.get, ("nonground", "excluded")):
        distribute_spills(engine, files, sets[kind], f"{draft}/{kind}", options)
    write_array(files, f"{draft}/sample", sample)
    if reference.up_sign < 0 and sample[:, Z].max() < 0:
        emit_notice(
            "The depths are negative, which is above the datum. If they are heights, give --columns height=."
        )

    designs = [
        result.conversion(source.faces.reshape(-1, 3)).reshape(-1, 9)
        for source, result in zip(sources, results, strict=True)
        if source.faces is not None
    ]
    if face_count := sum(map(len, designs)) * (len(designs) == len(sources)):
        write_array(files, f"{draft}/faces", np.concatenate(designs))
    grid = sources[0].grid if len(sources) == 1 else None
    counts = {kind: sum(spill.size for spill in members) for kind, members in sets.items()}
    stored_attributes = {
        "labels": row_format.has_tags and filter_result,
        "line": row_format.has_lines,
        "returns": row_format.has_tags,
    }
    survey = Survey(
        name=name,
        id=survey_id,
        folder=f"surveys/{survey_id}",
        format=FORMAT_VERSION,
        inputs=[source.name for source in sources],
        provenance=build_provenance(
            engine, hash_futures, sources, [result.conversion for result in results], settings
        ),
        fingerprint=input_fingerprint,
        digest=f"{digest:016x}",
        points=counts["fitted"],
        nonground=counts["nonground"],
        water=counts["water"],
        excluded=counts["excluded"],
        found_ground=filter_result and filter_result.ground_count,
        has_every_return=not (is_scratch and classes),
        attributes=[name for name, is_stored in stored_attributes.items() if is_stored],
        unit_weight=unit_weight if row_format.has_weights else None,
        has_sigmas=has_sigmas,
        dropped=dropped,
        classes=sorted(classes) or None,
        soundings=is_soundings,
        extent=extent,
        face_count=face_count,
        reference=reference,
        grid=grid and grid.model_copy(update={"crs": settings.crs or sources[0].reference.crs}),
    )
    if row_format.has_lines:
        catalog = LineCatalog.from_notes([result.line_notes for result in results])
        lines = measure_lines(engine, files, survey.replace(folder=draft), catalog, settings)
        survey = survey.replace(lines=lines)
    if key:
        write_checkpoint(files, key, survey.model_dump(mode="json"))
    files.publish(draft, survey.folder)
    delete_spills(engine, files, [*spilled.spills, *spills])
    return survey
