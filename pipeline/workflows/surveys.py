"""The surveys of a store: adding one, and selecting them by name or date as --as-of and --minus do."""

import datetime as dt
import math
from collections.abc import Sequence
from typing import Any

lazy import shapely

from pipeline.change.source_attribution import find_more_accurate_survey
from pipeline.errors import TerrafitError, emit_notice
from pipeline.formats.source import Source
from pipeline.settings import AlignSettings, SurveySettings
from pipeline.store.manifest import Manifest
from pipeline.store.store import Store
from pipeline.store.survey import Survey
lazy from pipeline.formats.shapes import read_polygon_union


def apply_survey_settings(survey: Survey, settings: SurveySettings) -> Survey:
    """Return `survey` with the date, accuracy and priority in `settings`."""
    date = settings.date and settings.date.isoformat()
    return survey.replace(date=date, accuracy=settings.accuracy, priority=settings.priority)


def read_stable_ground(settings: AlignSettings, crs: str | None) -> Any | None:
    """Return the Shapely union of the polygons of `settings.stable` in `crs`, or None if there are none."""
    if not settings.stable:
        return None
    return shapely.union_all([read_polygon_union(source, "--stable", crs)[0] for source in settings.stable])


def append_survey(store: Store, survey: Survey, name: str | None, settings: SurveySettings) -> Manifest:
    """Return the manifest of `store` with the newly read `survey`, unless it already has those points.

    `name` is the name that the user chose, if any, which must be unused.
    """
    manifest = store.manifest
    if survey in manifest.surveys:
        emit_notice(
            f"These points are already in the store, as the survey {survey.name!r}. Nothing was added."
        )
        return manifest
    if any(other.id == survey.id for other in manifest.surveys):
        emit_notice(
            f"These points are already in the store, as the survey {survey.name!r}. It now has all returns."
        )
        return manifest.replace(
            surveys=[survey if other.id == survey.id else other for other in manifest.surveys]
        )
    if name in manifest.names:
        store.files.remove(survey.folder)
        raise TerrafitError(f"The store already has a survey called {name!r}. Give another --name.")
    survey = apply_survey_settings(survey, settings).replace(name=manifest.make_unique_name(survey.name))
    _warn_of_lower_accuracy(store, survey)
    return manifest.replace(surveys=[*manifest.surveys, survey])


def _warn_of_lower_accuracy(store: Store, survey: Survey) -> None:
    """Emit a notice if `survey` overlaps a far more accurate one, and so will seem to have no effect."""
    if (accurate_survey := find_more_accurate_survey(store.files, store.manifest, survey)) is not None:
        emit_notice(
            f"The survey {survey.name!r} is at least three times less accurate than "
            f"{accurate_survey.name!r}. Where they overlap it gives way, unless it is later and differs by "
            "over three times its own accuracy. To make it count there, give --priority "
            f"{accurate_survey.priority + 1}."
        )


def get_survey(manifest: Manifest, name: str) -> Survey:
    """Return the survey called `name`, or raise TerrafitError."""
    for survey in manifest.surveys:
        if survey.name == name:
            return survey
    raise TerrafitError(f"The store has no survey called {name!r}. It has {format_survey_names(manifest)}.")


def format_survey_names(manifest: Manifest) -> str:
    """Return the survey names of `manifest` for a message: all of them, or the first and last six."""
    names = [repr(survey.name) for survey in manifest.surveys]
    return ", ".join(names if len(names) <= 12 else [*names[:6], "...", *names[-6:]])


def estimate_point_count(sources: Sequence[Source]) -> float:
    """Return the point count in the headers of `sources`, or infinity if one is lazy or states none."""
    rows = (
        source.row_count or (source.grid and source.grid.rows * source.grid.columns) for source in sources
    )
    return math.inf if any(source.is_lazy for source in sources) else sum(count or math.inf for count in rows)


def select_surveys_as_of(manifest: Manifest, when: str | None) -> list[Survey]:
    """Return the surveys up to `when`, a name or a date, in date order. None selects all."""
    surveys = manifest.sort_surveys_by_date() if when is None else find_surveys_until(manifest, when)
    if surveys is None:
        raise TerrafitError(
            f"The store has no survey called {when!r}, and that is not a date such as 2024-05-31. "
            f"It has {format_survey_names(manifest)}."
        )
    return surveys


def find_surveys_until(manifest: Manifest, when: str) -> list[Survey] | None:
    """Return the surveys up to a name or a date, or None if `when` is neither. A name comes first."""
    ordered = manifest.sort_surveys_by_date()
    if when in (names := [survey.name for survey in ordered]):
        return ordered[: names.index(when) + 1]
    if (timestamp := _parse_timestamp(when)) is None:
        return None
    dates_by_index = {index: survey.date for index, survey in enumerate(ordered) if survey.date}
    if earlier_indices := [index for index, date in dates_by_index.items() if date <= timestamp]:
        return ordered[: earlier_indices[-1] + 1]
    if not dates_by_index:
        raise TerrafitError(
            f"No survey has a date to compare with {when}. Name one of {format_survey_names(manifest)}."
        )
    if (first_index := min(dates_by_index)) == 0:
        date = dates_by_index[0].removesuffix("T00:00:00")
        raise TerrafitError(f"The first survey is of {date}, which is after {when}. Give a later date.")
    emit_notice(
        f"The survey {ordered[first_index - 1].name!r} has no date, and was taken to be from before {when}."
    )
    return ordered[:first_index]


def _parse_timestamp(text: str) -> str | None:
    """Return `text` as an ISO 8601 time in UTC, or None if it is not a date. A day means its last instant."""
    try:
        return dt.datetime.combine(dt.date.fromisoformat(text), dt.time.max).isoformat()
    except ValueError:
        pass
    try:
        timestamp = dt.datetime.fromisoformat(text)
    except ValueError:
        return None
    return (timestamp.astimezone(dt.UTC).replace(tzinfo=None) if timestamp.tzinfo else timestamp).isoformat()
