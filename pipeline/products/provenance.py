"""Provenance metadata: the software, settings and sources that produced an output."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline import __version__
from pipeline.crs.view import View
from pipeline.formats.source import UnreadableFileError
from pipeline.ingest.provenance import describe_transformation
from pipeline.paths.outputs import check_output, locate_output, open_draft
from pipeline.paths.presence import is_file
from pipeline.paths.redaction import redact_secrets
from pipeline.paths.reservation import OutputPaths
from pipeline.products.summary import get_selected_settings
from pipeline.runtime.process import get_command_line
from pipeline.settings import RunSettings, Settings
from pipeline.store.manifest import Manifest
from pipeline.store.survey import Survey
lazy from pipeline.formats.rasters import open_raster_dataset

# Matches the software tag in every output format.
SIZE_TAG = "size_bytes"
SOFTWARE_TAG_PATTERN = re.compile(r"software\W+terrafit \d")
SURVEY_FIELDS = {"name", "date", "accuracy", "priority", "points", "classes"}
CONSTRAINT_FIELDS = {"name", "kind", "source", "digest"}
# Tags whose values are JSON text.
JSON_TAGS = ("surveys", "sources", "constraints", "transformations", "options")


def build_provenance_tags(
    manifest: Manifest,
    max_gap: float | None = None,
    view: View | None = None,
    settings: Settings | None = None,
) -> dict[str, Any]:
    """Return the tags of an output of the store that `manifest` describes.

    Each value is a string or a number, so every format can store it. `max_gap` is in map units, and `view`
    gives the output's CRS and vertical reference. `settings` are recorded in addition to the command line,
    which omits those of a TOML file or a Python call.
    """
    surveys = manifest.sort_surveys_by_date()
    options = settings and settings.model_dump(
        mode="json", exclude_defaults=True, exclude=set(RunSettings.model_fields)
    )
    constraints = [
        constraint.model_dump(mode="json", include=CONSTRAINT_FIELDS) for constraint in manifest.constraints
    ]
    tags = {
        "software": f"terrafit {__version__}",
        "command": get_command_line() or "Python",
        "options": _encode_json(encode_infinities(redact_secrets(options))) if options else None,
        **{name: value for name, value in get_selected_settings(manifest).items() if name != "resolution"},
        "max_gap": max_gap,
        "surveys": _encode_json([survey.name for survey in surveys]),
        "sources": _encode_json([_describe_source(survey) for survey in surveys]),
        "constraints": _encode_json(redact_secrets(constraints)) if constraints else None,
    }
    tags |= build_view_tags(view or View(manifest.reference))
    return {name: value for name, value in tags.items() if value is not None}


def build_view_tags(view: View) -> dict[str, Any]:
    """Return tags for the vertical datum and epoch of `view`, and the transformations that it applies."""
    transformations = [
        describe_transformation(operation).model_dump(exclude_none=True) for operation in view.operations
    ]
    return {
        "vertical_datum": view.reference.datum,
        "coordinate_epoch": view.reference.epoch,
        "transformations": _encode_json(transformations) if transformations else None,
        "z_scale": view.z_scale if view.z_scale != 1 else None,
    }


def write_provenance_sidecar(output: Path, tags: Mapping[str, Any]) -> None:
    """Write `tags` to OUTPUT.json, for an `output` whose format has no metadata, such as CSV."""
    nested = {
        name: json.loads(value) if name in JSON_TAGS else value
        for name, value in encode_infinities(tags).items()
    }
    nested[SIZE_TAG] = locate_output(output).stat().st_size
    with open_draft(_get_sidecar_path(output)) as draft:
        draft.write_text(
            json.dumps(nested, indent=2, ensure_ascii=False, default=str) + "\n", encoding="utf-8"
        )


def plan_csv_output(path: Path) -> OutputPaths:
    """Return the paths of the CSV file `path` and its sidecar, which is replaceable if terrafit wrote it."""
    output = check_output(path, [".csv"])
    sidecar = _get_sidecar_path(output)
    return OutputPaths([output, sidecar], [sidecar] if _read_tagged_text(sidecar) else [])


def read_provenance(path: Any) -> str:
    """Return the metadata of the table or raster at `path` as text, or "" unless terrafit wrote that file."""
    if path.suffix.lower() == ".csv":
        text = _read_tagged_text(_get_sidecar_path(path))
        # A sidecar outlives its table if another file is copied over that.
        return text if re.search(rf'"{SIZE_TAG}": {path.stat().st_size}\b', text) else ""
    if path.suffix.lower() == ".zarr":
        return _read_tagged_text(path / ".zattrs")
    try:
        with open_raster_dataset(path) as raster:
            text = " ".join(f"{k}={v}" for ns in (None, "xml:BAG") for k, v in raster.tags(ns=ns).items())
    except UnreadableFileError:
        return ""
    return text if SOFTWARE_TAG_PATTERN.search(text) else ""


def _get_sidecar_path(output: Any) -> Any:
    return output.with_name(f"{output.name}.json")


def _read_tagged_text(path: Any) -> str:
    text = path.read_bytes().decode(errors="replace") if is_file(path) else ""
    return text if SOFTWARE_TAG_PATTERN.search(text) else ""


def encode_infinities(tags: Mapping[str, Any]) -> dict[str, Any]:
    """Return `tags` with infinity replaced by "inf". JSON has no infinity, and `max_gap` may be infinite."""
    return {name: "inf" if value == float("inf") else value for name, value in tags.items()}


def _describe_source(survey: Survey) -> dict[str, Any]:
    """Return the provenance of `survey`. Store format 1 records only the names of its files."""
    provenance = survey.provenance.model_dump(mode="json") if survey.provenance else {"inputs": survey.inputs}
    return survey.model_dump(mode="json", include=SURVEY_FIELDS) | provenance


def _encode_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
