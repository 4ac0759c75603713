"""A job file: several surveys with their own options, the settings that they share, and several outputs."""

import glob
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import TerrafitError
from pipeline.paths.locations import parse_location
from pipeline.paths.presence import is_file, split_layer
from pipeline.settings import (
    ChangeSettings,
    GridSettings,
    Settings,
    normalize_keys,
    read_toml,
)
from pipeline.settings.operations import (
    CLUSTER,
    JOB_SURFACE,
    JOB_SURVEY,
    REPORT,
    Operation,
    describe_scope,
    describe_setting,
)
from pipeline.settings.outputs import ContourSettings, MeshSettings

SURVEY_KEYS = set(JOB_SURVEY.names)
REPORT_SUFFIXES = (".html", ".htm")
# A key that is true in an [[output]] selects the command of that name, for a path with one of these suffixes.
OUTPUT_VARIANTS = {
    "lines": (".csv",),
    "mesh": (".dxf", ".xml", ".obj"),
    "water": (".gpkg", ".geojson", ".shp", ".dxf"),
}
REPORT_KEYS = {"check_points", "asprs", "iho", "title"}
OUTPUT_KEYS = {
    "resolution",
    "stable",
    *GridSettings.model_fields,
    *ChangeSettings.model_fields,
    *ContourSettings.model_fields,
    *MeshSettings.model_fields,
}
# These always name files. The others may instead hold a word, a number or WKT.
PATH_KEYS = {"inputs", "path", "store", "check_points", "like", "model", "performance_report"}
OPTIONAL_PATH_KEYS = {
    "clip",
    "minus",
    "z_offset",
    "centres",
    "water",
    "breaklines",
    "coastline",
    "contour_lines",
    "exclude",
    "keep",
    "stable",
    "tile_index",
}
INPUT_FILE_SETTINGS = ("like", "model", *sorted(OPTIONAL_PATH_KEYS))


class JobSurvey(NamedTuple):
    """One [[survey]] table, with the job's shared settings applied."""

    name: str
    inputs: list[str]
    settings: Settings


class JobOutput(NamedTuple):
    """One [[output]] table, with the job's shared settings applied."""

    path: Path
    settings: Settings
    report: dict[str, Any]  # The arguments that only a report takes.
    variant: str | None = None  # A key of OUTPUT_VARIANTS, if the suffix alone does not select the operation.


class JobFile(NamedTuple):
    """The checked contents of a job file."""

    path: Path
    store: str
    settings: Settings
    surveys: list[JobSurvey]
    outputs: list[JobOutput]


def read_job(
    path: Path,
    flags: Settings,
    store: str | Path | None,
    flag_names: Collection[str],
    get_operation: Callable[[Path, str | None], Operation],
) -> JobFile:
    """Read and check a job file. The `flags` that were set, and `store`, override the file's top-level keys.

    Each of `flag_names`, which were given explicitly, must take effect in some stage of the job.
    `get_operation` returns the operation that writes an output's path and variant.
    """
    if not is_file(path):
        raise TerrafitError(f"There is no job file {path}.")
    top_level = _resolve_paths(path, read_toml(path))
    surveys, outputs = (_read_tables(path, top_level.pop(kind, None), kind) for kind in ("survey", "output"))
    default_store = top_level.pop("store", path.with_suffix(".store"))
    shared = top_level | flags.model_dump(exclude_unset=True)
    job = JobFile(
        path,
        str(store or default_store),
        Settings.load(**shared),
        [_parse_survey(path, dict(table), shared) for table in surveys],
        [_parse_output(path, dict(table), shared, get_operation) for table in outputs],
    )
    for kind, names in (("survey", [s.name for s in job.surveys]), ("output", [o.path for o in job.outputs])):
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise TerrafitError(
                f"{path} has {count} [[{kind}]] tables for {str(name)!r}. Give each its own name."
            )
    stages = [
        (JOB_SURFACE, job.settings, {}),
        *((JOB_SURVEY, survey.settings, table) for survey, table in zip(job.surveys, surveys, strict=True)),
        *(
            (get_operation(output.path, output.variant), output.settings, table)
            for output, table in zip(job.outputs, outputs, strict=True)
        ),
    ]
    _check_effects(job, stages, flag_names)
    return job


def _check_effects(
    job: JobFile, stages: list[tuple[Operation, Settings, dict[str, Any]]], flag_names: Collection[str]
) -> None:
    """Refuse a table's key that has no effect on its stage, and a flag that has none on any stage."""
    unused_flags = list(flag_names)
    for operation, settings, table in stages:
        arguments = {
            "checkpoints": table.get("check_points"),
            "asprs": table.get("asprs"),
            "output": table.get("path"),
        }
        operation.check_settings(settings, [key for key in table if key in operation.names], **arguments)
        unused_flags = [
            name
            for name in unused_flags
            if name in table or operation.find_refusal(settings, name, **arguments)
        ]
    if unused_flags:
        raise TerrafitError(
            f"{describe_setting(job.settings, unused_flags[0])} has no effect on {job.path}: each survey and "
            "output either overrides it or does not use it. Remove the flag, or edit the job file. "
            f"{describe_scope(unused_flags[0])}"
        )


def _read_tables(path: Path, tables: Any, kind: str) -> list[dict[str, Any]]:
    if not (tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise TerrafitError(
            f"A job needs one or more [[{kind}]] tables, with two brackets, and {path} has none. "
            "A file of settings alone is given with --config."
        )
    return [_resolve_paths(path, normalize_keys(table)) for table in tables]


def _parse_survey(path: Path, table: dict[str, Any], shared: dict[str, Any]) -> JobSurvey:
    _check_keys(path, "survey", table, "inputs", {"name", *SURVEY_KEYS})
    inputs = _to_strings(table.pop("inputs"))
    name = table.pop("name", None) or parse_location(inputs[0]).name.removesuffix(".gz").rsplit(".", 1)[0]
    if glob.has_magic(str(name)):
        raise TerrafitError(f"The survey of {inputs[0]} in {path} needs a name. Give it one with name = ...")
    return JobSurvey(str(name), inputs, Settings.load(**shared | table).mark_explicit(table))


def _parse_output(
    path: Path,
    table: dict[str, Any],
    shared: dict[str, Any],
    get_operation: Callable[[Path, str | None], Operation],
) -> JobOutput:
    allowed: set[str] = set()
    variant = None
    if table.get("path"):
        suffix = Path(str(table["path"])).suffix.lower()
        for key, suffixes in OUTPUT_VARIANTS.items():
            if suffix in suffixes and isinstance(table.get(key, False), bool):
                allowed, variant = allowed | {key}, key if table.pop(key, False) else variant
        operation = get_operation(Path(str(table["path"])), variant)
        # Every output runs on the job's cluster, and is replaced by the job's rules.
        allowed |= set(operation.names) - {*CLUSTER, "overwrite"} | (
            REPORT_KEYS if operation is REPORT else set()
        )
    _check_keys(path, "output", table, "path", allowed)
    target, report = Path(str(table.pop("path"))), {key: table.pop(key) for key in REPORT_KEYS & set(table)}
    if "check_points" in report:
        report["check_points"] = _to_strings(report["check_points"])
    # A report's check points are an input of their own, and take none of the surveys' options.
    inherited = {key: value for key, value in shared.items() if key not in SURVEY_KEYS - OUTPUT_KEYS}
    return JobOutput(target, Settings.load(**inherited | table), report, variant)


def _check_keys(
    path: Path, kind: str, table: dict[str, Any], required_key: str, allowed: Collection[str]
) -> None:
    if not table.get(required_key):
        raise TerrafitError(
            f'A [[{kind}]] table in {path} has no {required_key}. Add {required_key} = "..." to it.'
        )
    if unknown := sorted(set(table) - {required_key, *allowed}):
        scope = f" {describe_scope(unknown[0])}" if unknown[0] in Settings.model_fields else ""
        raise TerrafitError(
            f"A [[{kind}]] table in {path} cannot have {unknown[0]}.{scope} A setting of the whole job "
            f"goes at the top, before any table. This one may have {', '.join(sorted(allowed))}."
        )


def _to_strings(value: Any) -> list[str]:
    return list(map(str, value if isinstance(value, list) else [value]))


def _resolve_paths(path: Path, table: dict[str, Any]) -> dict[str, Any]:
    """Return `table` with its relative paths resolved against the directory of the job file `path`."""

    def resolve_value(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [resolve_value(key, item) for item in value]
        if not (
            isinstance(value, str)
            and key in PATH_KEYS | OPTIONAL_PATH_KEYS
            and isinstance(parse_location(value), Path)
        ):
            return value
        # Input paths enter hashes, so they must not depend on the working directory.
        directory = path.parent if key in ("path", "store") else path.parent.resolve()
        if key in ("inputs", "check_points") and glob.has_magic(value):
            directory = Path(glob.escape(str(directory)))
        candidate = str(directory / Path(value).expanduser())
        # A file that exists only in the working directory is reported as missing, and not read.
        is_path = key in PATH_KEYS or any(is_file(split_layer(text)[0]) for text in (candidate, value))
        return candidate if is_path else value

    return {key: resolve_value(key, value) for key, value in table.items()}
