"""The first pass of ingest, which locates the inputs and reads them into spills in one reference."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline import __version__
from pipeline.crs.conversion import (
    Conversion,
    Position,
    Separation,
    apply_overrides,
    build_conversions,
    compute_median_xy,
    flag_valid_rows,
    resolve_common_reference,
)
from pipeline.crs.operations import NoTransformationError
from pipeline.crs.projections import (
    EAST_OF_180_COUNT,
    EMPTY_DIRECTION_SUMS,
    VALID_COUNT,
    compute_spherical_mean,
    is_outside_area_of_use,
    select_local_projection,
    sum_directions,
)
from pipeline.crs.systems import WGS84, get_horizontal_crs, get_horizontal_unit, get_transformer
from pipeline.errors import TerrafitError, emit_notice, format_count, format_name_list
from pipeline.formats.source import INSPECTED_ROW_COUNT, Batch, Source, read_batches
from pipeline.ingest.chunks import ChunkResult, spill_chunk
from pipeline.ingest.line_ids import LineEncoder, LineNotes
from pipeline.ingest.no_data import drop_no_data_markers
from pipeline.ingest.spills import RowFormat, Spill, SpillWriter, resume_tasks
from pipeline.paths.locations import get_version as file_version
from pipeline.runtime.budget import check_disk_space
from pipeline.runtime.engine import Engine, Future
from pipeline.settings import InputSettings, Settings
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY
from pipeline.store.files import Files
from pipeline.store.keys import compute_key
from pipeline.store.reference import Reference
lazy from pipeline.formats.separation import SeparationGrid

# A header extent wider than this, in metres, may be due to an isolated point, so its centre may lie in
# another country. A heuristic.
MAX_HEADER_EXTENT = 100_000


# The client partitions the plane by the spills' samples, so a job with very many spills keeps smaller
# samples. The total limits them to tens of megabytes, and the range for one spill is a heuristic.
TOTAL_SAMPLE_SIZE, SPILL_SAMPLE_SIZE_RANGE = 1 << 20, (32, 256)


class SourceLocator:
    """The approximate location of `sources` that share `crs`, from at most one pass over their chunks.

    `run_pass(task, sources, get_arguments)` runs that pass. The first rows alone would not give the centre.
    """

    def __init__(
        self, sources: Sequence[Source], crs: str | None, run_pass: Callable[..., list[np.ndarray]]
    ) -> None:
        self.sources, self.crs, self._run_pass = sources, crs, run_pass

    @cached_property
    def direction_sums(self) -> np.ndarray:
        """The result of `sum_directions` for all points."""
        projection = None if get_horizontal_crs(str(self.crs)).is_geographic else self.crs
        return sum(
            self._run_pass(_sum_chunk_directions, self.sources, lambda *_: (projection,)),
            EMPTY_DIRECTION_SUMS,
        )

    @property
    def is_0_to_360(self) -> bool:
        """Whether an earlier pass found longitudes over 180°. This property never starts a pass."""
        return "direction_sums" in vars(self) and bool(self.direction_sums[EAST_OF_180_COUNT])

    def find_centre(self) -> Position:
        """Return a central position of the points, in the sources' CRS."""
        name, crs = self.sources[0].name, str(self.crs)
        if get_horizontal_crs(crs).is_geographic:
            return compute_spherical_mean(name, self.direction_sums)[:2]
        if all(source.extent for source in self.sources):
            box = Box.union(np.array([source.extent for source in self.sources]))
            if 0 < box.longer_side * (get_horizontal_unit(crs) or 1.0) < MAX_HEADER_EXTENT:
                return (box.west + box.east) / 2, (box.south + box.north) / 2
        if not self.direction_sums[VALID_COUNT]:
            raise TerrafitError(f"No point of {name} can be in {get_horizontal_crs(crs).name}. Check --crs.")
        return get_transformer(WGS84, crs).transform(*compute_spherical_mean(name, self.direction_sums)[:2])


def _sum_chunk_directions(chunk: Any, projection: str | None) -> np.ndarray:
    """Return `sum_directions` for `chunk`. For speed, projected points count as their batch's median."""
    sums = EMPTY_DIRECTION_SUMS.copy()
    for batch in read_batches(chunk):
        if projection is None:
            sums += sum_directions(batch.points)
        elif flag_valid_rows(
            sample := batch.points[:: len(batch.points) // INSPECTED_ROW_COUNT + 1, XY]
        ).any():
            median = get_transformer(projection, WGS84).transform(*compute_median_xy(sample))
            sums += sum_directions(np.array([median])) * len(batch.points)
    return sums


class SourceResult(NamedTuple):
    """The spills of one input, its dropped row counts by reason, and the conversion that was applied."""

    spills: list[Spill]
    dropped: Counter[str]
    conversion: Conversion
    line_notes: list[LineNotes]  # One for each chunk.


def plan_conversions(
    engine: Engine, sources: Sequence[Source], settings: Settings, stored_reference: Reference | None
) -> tuple[Reference, list[Conversion]]:
    """Return the survey's reference, and the conversion of each of `sources` into it.

    `stored_reference` is the reference of an existing store. Sources that share a reference share one
    transformation, so that there is no seam between them.
    """
    inputs = [(source.name, apply_overrides(source.reference, settings)) for source in sources]
    groups: dict[Reference, list[Source]] = defaultdict(list)
    for source, (_, source_reference) in zip(sources, inputs, strict=True):
        groups[source_reference].append(source)
    run_pass = partial(map_chunks, engine, "locate")
    locators = {
        source_reference: SourceLocator(group, source_reference.crs, run_pass)
        for source_reference, group in groups.items()
    }

    def select_projection(geographic: str) -> str:
        sums = (locator.direction_sums for locator in locators.values() if locator.crs)
        return select_local_projection(sources[0].name, geographic, sum(sums, EMPTY_DIRECTION_SUMS))

    reference = resolve_common_reference(inputs, stored_reference, select_projection)
    conversions = build_conversions(
        [(group[0].name, source_reference) for source_reference, group in groups.items()],
        reference,
        _load_z_offset(settings),
    )
    # With --to-crs, the resolution is in the output's unit.
    resolution = None if settings.to_crs else settings.resolution
    cell_size = resolution and resolution * (get_horizontal_unit(reference.crs) or 1.0)
    bound_conversions = {}
    for (source_reference, group), conversion in zip(groups.items(), conversions, strict=True):
        bound_conversions[source_reference] = _bind_conversion(
            conversion,
            locators[source_reference]
            if source_reference.crs
            else SourceLocator(group, reference.crs, run_pass),
        )
        if operation := bound_conversions[source_reference].operation:
            operation.check_accuracy(group[0].name, cell_size, settings.transform_accuracy)
    return reference, [bound_conversions[source_reference] for _, source_reference in inputs]


def _bind_conversion(conversion: Conversion, locator: SourceLocator) -> Conversion:
    """Return `conversion` with its transformations selected for the position that `locator` finds."""
    try:
        grid = conversion.separation and conversion.separation.bind_to_points(
            locator.crs, locator.find_centre
        )
        conversion = conversion.select_operation(locator.find_centre)
    except NoTransformationError as error:
        raise TerrafitError(f"Cannot convert {locator.sources[0].name}. {error}") from None
    return replace(conversion, separation=grid, is_0_to_360=locator.is_0_to_360)


def _load_z_offset(settings: InputSettings) -> float | Separation | None:
    if not isinstance(settings.z_offset, Path):
        return settings.z_offset
    return SeparationGrid.open(settings.z_offset)


def get_read_options(settings: Settings) -> dict[str, Any]:
    """Return the values in `settings` that determine which points are read from a file."""
    grid = {"z_offset": file_version(settings.z_offset)} if isinstance(settings.z_offset, Path) else {}
    return settings.dump_group(InputSettings) | grid


def read_sources(
    engine: Engine,
    files: Files,
    sources: Sequence[Source],
    versions: Sequence[Any],
    settings: Settings,
    stored_reference: Reference | None,
    row_format: RowFormat,
) -> tuple[Reference, list[SourceResult]]:
    """Write the spills of every chunk of `sources`. Return the reference and each source's result.

    Chunks that an interrupted job read from the same `versions` of the inputs are reused.
    """
    chunk_count = sum(len(source.chunks) for source in sources)
    reference, conversions = plan_conversions(engine, sources, settings, stored_reference)
    # The IDs of tracks depend on the position of their chunk among all sources.
    track_versions = versions if any(source.has_track_order for source in sources) else None
    common_hash = compute_key(
        __version__, get_read_options(settings), reference.model_dump(), row_format, track_versions
    )
    keys = [
        [compute_key(common_hash, file_hash, index) for index in range(len(source.chunks))] if version else []
        for source, version, conversion in zip(sources, versions, conversions, strict=True)
        for file_hash in [compute_key(version, conversion.operation and conversion.operation.pipeline)]
    ]
    if completed_count := resume_tasks(files, [key for source_keys in keys for key in source_keys]):
        engine.progress.log_message(f"resuming: {completed_count} of {chunk_count} chunks are already read")
    check_disk_space(
        files,
        estimate_ingest_bytes(sources, row_format) * (1 - completed_count / max(chunk_count, 1)),
        "Ingesting these points",
    )
    sample_size = int(np.clip(TOTAL_SAMPLE_SIZE // max(chunk_count, 1), *SPILL_SAMPLE_SIZE_RANGE))

    first_chunk_indices = list(accumulate((len(source.chunks) for source in sources), initial=0))

    def get_arguments(source_index: int, chunk_index: int) -> tuple[object, ...]:
        return (
            conversions[source_index],
            row_format,
            SpillWriter(
                files,
                sample_size,
                keys[source_index][chunk_index] if keys[source_index] else None,
                row_format.has_weights,
            ),
            settings.input_nodata or (),
            LineEncoder(
                first_chunk_indices[source_index] + chunk_index, sources[source_index].has_track_order
            )
            if row_format.has_lines
            else None,
        )

    chunks = map_chunks(engine, "read", spill_chunk, sources, get_arguments)
    filtered_chunks = iter(drop_no_data_markers(engine, files, chunks, row_format))
    results = [
        _combine_chunk_results(source, list(islice(filtered_chunks, len(source.chunks))), conversion)
        for source, conversion in zip(sources, conversions, strict=True)
    ]
    if reference.crs and (
        misplaced_names := [
            source.name
            for source, (spills, *_) in zip(sources, results, strict=True)
            if _is_outside_crs_area(spills, apply_overrides(source.reference, settings).crs, reference.crs)
        ]
    ):
        emit_notice(
            f"The points of {format_name_list(misplaced_names)} lie far outside their coordinate system's "
            "area of use, so the system or its unit may be wrong. --crs can correct it."
        )
    return reference, results


def select_row_format(sources: Sequence[Source], settings: Settings, *, every_return: bool) -> RowFormat:
    """Return the spill columns for `sources`. Tags are needed only to retain `every_return`."""
    has_tags = every_return and any(source.has_classes for source in sources)
    needs_lines = settings.adjust_lines == "auto" or every_return or "separation" in (settings.layers or ())
    has_lines = needs_lines and any(source.has_line_ids or source.has_track_order for source in sources)
    return RowFormat(any(source.weight_role for source in sources), has_tags, has_lines)


def estimate_ingest_bytes(sources: Sequence[Source], row_format: RowFormat) -> int:
    """Estimate the disk space for both the spills and the parts of `sources`, from their headers."""
    return 2 * row_format.spill_bytes * sum(source.row_count for source in sources)


def map_chunks(
    engine: Engine,
    stage: str,
    task: Callable[..., Any],
    sources: Sequence[Source],
    get_arguments: Callable[[int, int], tuple[object, ...]],
) -> list[Any]:
    """Return `task(chunk, *get_arguments(source_index, chunk_index))` for each chunk of `sources`."""

    def submit_tasks() -> Iterator[Future]:
        for source_index, source in enumerate(sources):
            if source.is_lazy:
                chunk_arguments = [
                    get_arguments(source_index, chunk_index) for chunk_index in range(len(source.chunks))
                ]
                yield from engine.submit_lazy(stage, task, source.chunks, chunk_arguments)
                continue
            for chunk_index, chunk in enumerate(source.chunks):
                submit = engine.submit_data if isinstance(chunk, np.ndarray | Batch) else engine.submit
                yield submit(stage, task, chunk, *get_arguments(source_index, chunk_index))

    return engine.gather(stage, submit_tasks(), sum(len(source.chunks) for source in sources))


def _combine_chunk_results(
    source: Source, chunks: Sequence[ChunkResult], conversion: Conversion
) -> SourceResult:
    dropped: Counter[str] = sum((chunk.dropped for chunk in chunks), Counter())
    line = source.first_line
    for chunk in chunks:
        if chunk.first_invalid_line is not None:
            count, line = (
                dropped.total() - dropped["noise"],
                line + chunk.first_invalid_line,
            )
            emit_notice(f"Dropped {format_count(count, 'row')} of {source.name}, starting at line {line}.")
            break
        line += chunk.line_count
    return SourceResult(
        [spill for chunk in chunks for spill in chunk.spills],
        dropped,
        conversion,
        [chunk.line_notes for chunk in chunks],
    )


def _is_outside_crs_area(spills: Sequence[Spill], source_crs: str | None, stored_crs: str) -> bool:
    if not spills or not source_crs:
        return False
    x, y = np.median(np.concatenate([spill.sample for spill in spills])[:, XY], axis=0)
    return is_outside_area_of_use(source_crs, x, y, stored_crs)
