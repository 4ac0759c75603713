"""Read check points in input order, and infer their names and land cover from their attribute columns."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.crs.conversion import Conversion, flag_valid_rows
from pipeline.errors import TerrafitError
from pipeline.formats.classes import GROUND_CLASSES, NOISE, select_classes
from pipeline.formats.inputs import open_sources
from pipeline.formats.source import Batch, Source, concatenate_batches
from pipeline.formats.tables import extract_attributes, read_with_attributes
from pipeline.ingest.chunks import NO_DATA, NO_DATA_HEIGHTS
from pipeline.ingest.reading import plan_conversions
from pipeline.paths.locations import Location
from pipeline.products.prediction import MAX_QUERY_POINTS
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.spatial.columns import Z
from pipeline.store.reference import Reference

OPEN, VEGETATED, UNKNOWN = "open", "vegetated", "unknown"
ATTRIBUTE_ROLES = ("name", "cover")  # Additional roles that --columns accepts for check points.
# Patterns for normalized headings. Those for names are in order of preference.
NAME_HEADINGS = (
    r"(check|control)?(point|pt|station)?name",
    r"(check|control)?(point|pt|pnt|station|cp|gcp)?(id|no|nr|num|number|label)",
    r"(check|control)?(point|pt|pnt|station|cp|gcp|p)",
)
COVER_HEADING = r"(land|ground)?cover(type|class|category|code)?|nvavva|vvanva|veg(etation)?(type|class)?"
# Patterns for the headings of boolean columns, and the cover that a true value means.
FLAG_HEADINGS = {r"(is)?(veg|vegetated|vegetation|vva)": VEGETATED, r"(is)?(open|nva|nonvegetated)": OPEN}
TRUE_PATTERN, FALSE_PATTERN = r"y|yes|t|true|1(\.0*)?", r"n|no|f|false|0(\.0*)?"
# Short grass is open ground, as it is in lidar surveys.
VEGETATION_WORDS = (
    r"(vva|veg\w*|forest\w*|wood\w*|trees?|canopy|brush\w*|bush\w*|shrub\w*|scrub\w*|crops?|weeds?"
    r"|reeds?|marsh|swamp|orchard|(tall|high|long) ?grass\w*)"
)
OPEN_WORDS = (
    r"(open\w*|bare\w*|urban|built|hard\w*|paved|pavement|road|asphalt|concrete|gravel|sand|rock|dirt"
    r"|soil|lawn|(short|low|mown)? ?grass)"
)
# A negated term, with TERM for its words: "non-forest", "no tall trees or brush", "treeless", "tree-free".
NEGATION = (
    r"\b((non?|not|un|without|(free|clear|cleared|outside) of|outside) ?((under|in|a|any|tall|dense) )*TERM"
    r"( n?or TERM)*|TERM ?(less|free(?! of)))\b"
)
NEGATED_VEGETATION, NEGATED_OPEN = (
    NEGATION.replace("TERM", words) for words in (VEGETATION_WORDS, OPEN_WORDS)
)

AttributeTable = Mapping[str, np.ndarray]  # Columns of strings, by heading.


class CheckPoints(NamedTuple):
    """Check points, with one row for every input point. Strings are stored in object arrays."""

    points: np.ndarray  # Shape (n, 3), in the store's CRS, z unit and sign convention.
    names: np.ndarray  # Empty for an unnamed point.
    cover: np.ndarray  # OPEN, VEGETATED or UNKNOWN, or empty if the table has no cover column.
    exclusion_reasons: np.ndarray  # Why each point cannot be scored, or empty.
    attributes: dict[str, np.ndarray]  # The table's other columns, by heading.


def open_check_points(
    inputs: Any, settings: Settings, is_output: Callable[[Location], bool] = lambda _: False
) -> list[tuple[Source, Any]]:
    """Return a (source, DataFrame or None) pair for each of `inputs`, opened with `settings`.

    Only headers are read. `is_output` identifies the job's own outputs, so that they are not taken as inputs.
    """
    settings = _split_attribute_columns(settings)[0]
    dataframe = inputs if hasattr(inputs, "iloc") and not hasattr(inputs, "to_delayed") else None
    sources = open_sources(inputs, settings, is_output)
    if (row_count := sum(source.row_count for source in sources)) > MAX_QUERY_POINTS:
        raise TerrafitError(
            f"About {row_count:,} check points are too many: the limit is {MAX_QUERY_POINTS:,}. Give a "
            "sample of them, or add them as a survey and compare the two with --minus."
        )
    return [(source, dataframe) for source in sources]


def read_check_points(
    engine: Engine, inputs: list[tuple[Source, Any]], settings: Settings, store_reference: Reference
) -> CheckPoints:
    """Read `inputs`, from `open_check_points`, and convert them to `store_reference` with `settings`.

    Unlike a survey's points, they are never classified, cropped or tested for outliers.
    """
    settings, requested_columns = _split_attribute_columns(settings)
    _, conversions = plan_conversions(engine, [source for source, _ in inputs], settings, store_reference)
    parts = [
        part
        for (source, dataframe), convert in zip(inputs, conversions, strict=True)
        for part in _read_source(source, dataframe, convert, settings, requested_columns)
    ]
    if not parts:
        raise TerrafitError(f"{inputs[0][0].name} contains no points. Give check points with x, y and z.")
    attributes = {
        name: np.concatenate(
            [part.attributes.get(name, _create_empty_strings(len(part.points))) for part in parts]
        )
        for name in dict.fromkeys(name for part in parts for name in part.attributes)
    }
    points, names, cover, exclusion_reasons = (
        np.concatenate([part[field_index] for part in parts]) for field_index in range(4)
    )
    return CheckPoints(points, names, cover, exclusion_reasons, attributes)


def _split_attribute_columns(settings: Settings) -> tuple[Settings, dict[str, str]]:
    """Return `settings` without name= and cover= in --columns, and those two columns by role.

    The readers accept only the roles of numeric columns.
    """
    requested_columns, numeric_columns = {}, []
    for entry in settings.columns or ():
        role, _, column = (part.strip() for part in entry.partition("="))
        if column and role.lower() in ATTRIBUTE_ROLES:
            requested_columns[role.lower()] = column
        else:
            numeric_columns.append(entry)
    return settings.model_copy(update={"columns": tuple(numeric_columns) or None}), requested_columns


def _read_source(
    source: Source, dataframe: Any, convert: Conversion, settings: Settings, requested_columns: dict[str, str]
) -> Iterator[CheckPoints]:
    """Yield the check points of `source`, unless it is empty."""
    if not (batches := [pair for pair in read_with_attributes(source.chunks, "xyz") if len(pair[0].points)]):
        return
    batch = concatenate_batches([batch for batch, _ in batches])
    tables = (
        [attributes for _, attributes in batches]
        if dataframe is None
        else [extract_attributes(dataframe, settings)]
    )
    attributes = {
        heading: np.concatenate([table[heading].to_numpy(zero_copy_only=False) for table in tables])
        for heading in tables[0]
    }
    headings = {
        role: find_requested_column(attributes, role, column) for role, column in requested_columns.items()
    }
    name_heading, cover_heading = (
        headings.get("name") or detect_name_column(attributes),
        headings.get("cover"),
    )
    cover_heading = cover_heading or detect_cover_column(attributes)
    points, empty_strings = convert(batch.points), _create_empty_strings(len(batch.points))
    yield CheckPoints(
        points,
        attributes[name_heading] if name_heading else empty_strings,
        parse_cover_column(cover_heading, attributes[cover_heading]) if cover_heading else empty_strings,
        _find_exclusion_reasons(source, batch, points, settings),
        attributes,
    )


def _find_exclusion_reasons(
    source: Source, batch: Batch, points: np.ndarray, settings: Settings
) -> np.ndarray:
    """Return why each of `points` cannot be scored, or "". A table's classes apply only with --classes."""
    reasons = _create_empty_strings(len(points))
    if batch.classes is not None and (source.is_cloud or settings.classes):
        accepted_classes = set(np.unique(batch.classes).tolist()) - set(NOISE)
        if settings.classes or accepted_classes & GROUND_CLASSES:
            accepted_classes = select_classes(
                accepted_classes, settings.classes, is_legacy=source.has_legacy_classes
            )
        reasons[~np.isin(batch.classes, list(accepted_classes))] = "in other classes"
    if batch.withheld is not None:
        reasons[batch.withheld] = "withheld"
    reasons[np.isin(batch.points[:, Z], (*NO_DATA_HEIGHTS, *(settings.input_nodata or ())))] = NO_DATA
    reasons[~flag_valid_rows(points)] = "unreadable"
    return reasons


def _create_empty_strings(count: int) -> np.ndarray:
    return np.full(count, "", object)


def find_requested_column(table: AttributeTable, role: str, requested: str) -> str:
    """Return the heading in `table` that matches `requested`, the --columns name or number for `role`."""
    for name in table:
        if name.lower() in (requested.lower(), f"column {requested}"):
            return name
    raise TerrafitError(
        f"The check points have no column called {requested!r} for their {role}. "
        f"Besides x, y and z they have {', '.join(map(repr, table)) or 'none'}. Correct --columns."
    )


def detect_name_column(table: AttributeTable) -> str | None:
    """Return the heading of the point names in `table`, or None.

    This is the best match of `NAME_HEADINGS`, or else the first column whose values are unique.
    """
    heading_matches = (
        name for pattern in NAME_HEADINGS for name in table if re.fullmatch(pattern, _normalize_heading(name))
    )
    distinct = (name for name, values in table.items() if len(set(values)) == len(values) > 1)
    return next(heading_matches, None) or next(distinct, None)


def detect_cover_column(table: AttributeTable) -> str | None:
    """Return the heading of the land cover in `table`, or None.

    This is the first non-empty column with a known heading, or else the one with the largest majority of land
    cover terms.
    """
    headings = "|".join((COVER_HEADING, *FLAG_HEADINGS))
    if heading_matches := [
        name for name in table if re.fullmatch(headings, _normalize_heading(name)) and any(table[name])
    ]:
        return heading_matches[0]
    # A sample of at most 500 rows is enough to identify a column.
    recognized_fractions = {
        name: np.mean([_parse_cover(name, value) != UNKNOWN for value in values[:: len(values) // 500 + 1]])
        for name, values in table.items()
    }
    return max(
        (name for name in recognized_fractions if recognized_fractions[name] > 0.5),
        key=recognized_fractions.__getitem__,
        default=None,
    )


def parse_cover_column(heading: str, values: np.ndarray) -> np.ndarray:
    """Return OPEN, VEGETATED or UNKNOWN for each of `values`, the strings of the column `heading`.

    If all the non-empty values are vegetated, an empty value is open.
    """
    cover_by_value = {value: _parse_cover(heading, value) for value in set(values)}
    if {cover for value, cover in cover_by_value.items() if value} == {VEGETATED}:
        cover_by_value[""] = OPEN
    return np.array([cover_by_value[value] for value in values], object)


def _parse_cover(heading: str, value: str) -> str:
    for pattern, meaning in FLAG_HEADINGS.items():
        if re.fullmatch(pattern, _normalize_heading(heading)):
            if re.fullmatch(TRUE_PATTERN, value.lower()):
                return meaning
            if re.fullmatch(FALSE_PATTERN, value.lower()) or (
                value.lower() == "none" and meaning == VEGETATED
            ):
                return OPEN if meaning == VEGETATED else VEGETATED
    # Commas and numbers stay, because they end a negation, as in "No. 5, forest".
    words = " ".join(re.findall(r"[a-z]+|[,;\d]", value.lower()))
    # The standard's term for the class overrides any other word.
    if re.search(r"\b(nva|(non?|not|un) ?veg\w*)\b", words):
        return OPEN
    words, negation_count = re.subn(NEGATED_VEGETATION, ",", words)
    # "Not paved" does not say what covers the ground.
    words = re.sub(NEGATED_OPEN, ",", words)
    if re.search(rf"\b{VEGETATION_WORDS}\b", words):
        return VEGETATED
    return OPEN if negation_count or re.search(rf"\b{OPEN_WORDS}\b", words) else UNKNOWN


def _normalize_heading(heading: str) -> str:
    return re.sub("[^a-z]", "", heading.lower())
