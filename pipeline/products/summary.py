"""Summaries of a store and of an output, as the dictionaries that `--json` prints."""

from collections import Counter
from functools import lru_cache
from typing import Any

lazy import pyproj

from pipeline.store.manifest import Manifest
from pipeline.store.reference import UNIT_NAMES, Reference
from pipeline.store.store import Store
from pipeline.store.survey import Survey
lazy from pipeline.products.rasters.gridder import Gridder

SELECTED_PARAMETERS = {"resolution", "spacing", "smoothing", "tension", "point_spacing"}
# Fields of a fit that only describe the storage layout.
INTERNAL_FIT_FIELDS = {
    "surveys",
    "pages",
    "top_level",
    "choices",
    "state",
    "zones",
    "buffered",
    "packs",
    "stiffness",
}
INTERNAL_SURVEY_FIELDS = {"format", "fingerprint", "digest", "reference", "grid", "segments"}


def _describe_constraints(manifest: Manifest) -> dict[str, Any]:
    """Return the `constraints` and the `water` of a summary. A river's `level` is its upstream one."""
    return {
        "constraints": [
            constraint.model_dump(include={"name", "kind", "source", "shapes"})
            for constraint in manifest.constraints
        ],
        "water": [
            {
                "kind": "river" if water.gauges or water.profile else "lake",
                "level": water.levels[0],
                "downstream_level": water.levels[1],
                "area": water.area,
                "x": water.inside[0],
                "y": water.inside[1],
                "extent": list(water.extent),
                "source": water.polygon[0] if water.polygon else None,
            }
            for water in manifest.water
            if water.area
        ],
    }


def describe_store(store: Store) -> dict[str, Any]:
    """Return the summary of `store`: its reference system, surveys, constraints, settings and fit."""
    manifest = store.manifest
    dropped: Counter[str] = sum((Counter(survey.dropped) for survey in manifest.surveys), Counter())
    dropped["other classes"] = sum(survey.nonground for survey in manifest.surveys)
    return {
        "format_version": manifest.version,
        **_describe_reference(manifest.reference),
        "points": manifest.points,
        "dropped": dict(+dropped),
        "extent": list(manifest.extent),
        "surveys": [_describe_survey(survey, manifest) for survey in manifest.sort_surveys_by_date()],
        **_describe_constraints(manifest),
        "fitted": manifest.is_fitted,
        "settings": get_selected_settings(manifest) or None,
        "zones": _describe_zones(manifest),
        "fit": manifest.fit and manifest.fit.model_dump(exclude=INTERNAL_FIT_FIELDS),
    }


def describe_grid(gridder: Gridder) -> dict[str, Any]:
    """Return the bounds, shape, resolution, maximum gap and units of the raster of `gridder`."""
    raster = gridder.raster
    cells = {"bounds": raster.bounds, "shape": raster.shape, "resolution": raster.resolution}
    return cells | {"max_gap": gridder.max_gap} | _describe_reference(gridder.reference)


def _describe_survey(survey: Survey, manifest: Manifest) -> dict[str, Any]:
    fit = manifest.fit
    state = "not fitted" if not fit or survey.id not in fit.surveys else "in tiles"
    if fit and (buffered := fit.buffered.get(survey.id)):
        state = "in tiles and shards" if buffered.folded_tiles else "in shards"
    return survey.model_dump(mode="json", exclude=INTERNAL_SURVEY_FIELDS) | {"state": state}


def get_selected_settings(manifest: Manifest) -> dict[str, Any]:
    """Return the fit parameters that `manifest` records, or an empty dictionary if it has none."""
    if manifest.frame is None:
        return {}
    if manifest.fit and manifest.fit.choices:
        shared = manifest.frame.model_dump(include={"resolution", "point_spacing"})
        return {"basis": manifest.frame.requested["basis"]} | manifest.fit.choices | shared
    return manifest.frame.model_dump(include=SELECTED_PARAMETERS)


def _describe_zones(manifest: Manifest) -> list[dict[str, Any]]:
    """Return the parameters of each point-spacing zone, or an empty list if the fit is not zoned."""
    return [
        zone.model_dump(include={"points", "bounds"})
        | zone.frame.model_dump(include=SELECTED_PARAMETERS - {"resolution"} | {"noise"})
        for zone in (manifest.fit.zones if manifest.fit else ())
        if zone.level is not None
    ]


@lru_cache(maxsize=64)
def _label_crs(text: str) -> str:
    """Return the name of the CRS `text`, after its code if it has one. The search for a code is slow."""
    crs = pyproj.CRS(text)
    code = crs.to_authority(min_confidence=100)
    return f"{':'.join(code)} ({crs.name})" if code else crs.name


def _describe_reference(reference: Reference) -> dict[str, Any]:
    """Return the CRS label, the abbreviated units and the positive z direction of `reference`."""
    system = {
        "crs": None,
        "map_unit": None,
        "z_unit": reference.z_unit,
        "positive": reference.positive or "up",
    }
    if reference.crs is None:
        return system
    unit = pyproj.CRS(reference.crs).axis_info[0].unit_name
    return system | {
        "crs": _label_crs(reference.crs),
        "map_unit": {name: abbreviation for abbreviation, name in UNIT_NAMES.items()}.get(unit, unit),
    }
