"""Mapping of a table's columns to roles such as x, y and z, from their names or from --columns."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.errors import TerrafitError, emit_notice
from pipeline.formats.source import Batch, LineMap
from pipeline.settings import InputSettings
from pipeline.settings.inputs import parse_unit
from pipeline.spatial.columns import Z
from pipeline.spatial.point_arrays import join_columns
from pipeline.store.reference import Reference, get_stored_unit_factor
lazy from pipeline.crs.systems import parse_crs
lazy from pipeline.formats.tables import make_unique_name

# Matched against a name's words in ASCII, so "Höhe" is "hhe" in any encoding.
ROLE_PATTERNS = {
    "x": r"x|e|east|eastings?|rechtswert|ost|xcoord(inate)?|coordx|pointx|utm[xe]|xutm",
    "y": r"y|n|north|northings?|hochwert|nord|ycoord(inate)?|coordy|pointy|utm[yn]|yutm",
    "lon": r"lon|long|lng|longitude",
    "lat": r"lat|latitude",
    "z": r"z|h|el|elev|elevation|height|ht|alt|altitude|level|rl|h(oe)?he|zcoord(inate)?|coordz|pointz"
    r"|bathymetry|topography|topo|dem|contour",
    "depth": r"depths?|tiefe|profondeur",
    "class": r"classification",
}
# The whole names of a column of line IDs, in order of preference.
LINE_PATTERNS = tuple(
    rf"({stem})(id|name|no|num|number)?" for stem in ("(flight|survey)?line|pointsource", "track", "cruise")
)
# A name with one of these words, such as "z error", describes another column.
QUALIFIER_WORDS = {
    "sd",
    "std",
    "stdev",
    "sigma",
    "err",
    "error",
    "acc",
    "accuracy",
    "uncertainty",
    "rms",
    "flag",
}
# The slot, or component of a point, that each role in --columns fills.
ROLE_SLOTS = {"height": "z", "lon": "x", "lat": "y", "depth": "z"} | {
    role: role for role in ("x", "y", "z", "class", "weight", "sigma", "line")
}
COLUMNS_HINT = (
    "Name them with --columns, such as x=2,y=3,z=4; it also takes depth=, class=, line=, weight= and sigma=."
)
DEFAULT_GEOGRAPHIC_CRS = "EPSG:4326"


@dataclass(frozen=True)
class ColumnMapping:
    """The zero-based column position of each slot that a table has: x, y, z, class, line, weight, sigma."""

    positions: Mapping[str, int]
    reference: Reference
    names: tuple[str, ...] = ()  # The names of all the table's columns.
    z_factor: float = 1.0  # Converts to metres from a unit that a store does not support.
    # The position of a column of line names, which is text and therefore not among `positions`.
    line_name_position: int | None = None

    def get_attribute_names(self, axes: str) -> dict[int, str]:
        """Return a unique name for each column other than `axes` ("xy" or "xyz"), by position."""
        axis_positions, attribute_names = {self.positions.get(axis) for axis in axes}, dict[int, str]()
        for position, name in enumerate(self.names):
            if position not in axis_positions:
                attribute_names[position] = make_unique_name(name, attribute_names.values())
        return attribute_names

    @property
    def has_classes(self) -> bool:
        """Whether the table has a class column."""
        return "class" in self.positions

    @property
    def weight_role(self) -> str | None:
        """The role of the column that gives the weights: "sigma", "weight" or None."""
        return next((role for role in ("sigma", "weight") if role in self.positions), None)

    @property
    def has_line_ids(self) -> bool:
        """Whether the table has a column of line numbers or names."""
        return "line" in self.positions or self.line_name_position is not None

    def build_batch(
        self,
        values: Sequence[Any],
        lines: LineMap | None = None,
        read_text: Callable[[int], Any] | None = None,
    ) -> Batch:
        """Return a batch from `values`: one array of shape (N,) for each entry of `positions`, in that order.

        `lines` maps the rows to lines of text. A point whose class is outside 0 to 255 gets a height of NaN.
        `read_text(position)` returns a column as strings, for line names.
        """
        by_slot = dict(zip(self.positions, values, strict=True))
        heights = by_slot["z"] if "z" in by_slot else np.full(len(by_slot["x"]), np.nan)
        points = np.empty((len(heights), 3))
        x, y, z = (np.ascontiguousarray(axis, float) for axis in (by_slot["x"], by_slot["y"], heights))
        join_columns(x, y, z, points)
        if self.z_factor != 1:
            points[:, Z] *= self.z_factor
        classes, weights = by_slot.get("class"), by_slot.get("weight")
        if classes is not None:
            is_valid_class = (classes >= 0) & (classes <= 255)
            points[~is_valid_class, Z] = np.nan
            classes = np.where(is_valid_class, classes, 0).astype(np.uint8)
        if "sigma" in by_slot:
            weights = np.where(by_slot["sigma"] > 0, by_slot["sigma"], np.nan) ** -2.0
        line_ids = by_slot.get("line")
        if read_text and self.line_name_position is not None:
            line_ids = np.asarray(read_text(self.line_name_position), object)
        return Batch(points, classes, None, weights, lines, line_ids=line_ids)


def infer_role(name: str) -> str | None:
    """Return the role that a column's `name` implies, or None. For example, "Elev (m)" gives "z"."""
    words = _split_words(name)
    if QUALIFIER_WORDS.intersection(words):
        return None
    for stem in ("".join(words), "".join(words[:2]), *words[:1], *words[-1:]):
        # A lone letter among other words, as in "n returns", is a name only before a unit.
        if len(stem) > 1 or len(words) == 1 or parse_unit(words[1:]) or words[:1] in (["x"], ["y"], ["z"]):
            for role, pattern in ROLE_PATTERNS.items():
                if re.fullmatch(pattern, stem):
                    return role
    return None


def infer_slot(name: str) -> str | None:
    """Return the slot that a column's `name` implies, or None. For example, "lon" gives "x"."""
    return ROLE_SLOTS.get(infer_role(name) or "")


def map_columns(
    table_name: str,
    header: Sequence[str] | None,
    numeric: Sequence[bool],
    settings: InputSettings,
    *,
    needs_heights: bool = True,
    stated: Reference | None = None,
    reads_text: bool = False,
) -> ColumnMapping:
    """Assign roles to the columns of `table_name`, or raise `TerrafitError` if they are ambiguous.

    `header` has the column names, if any, and `numeric` tells whether each column is numeric. z is optional
    unless `needs_heights`. `stated` is the reference in the table's metadata. Line IDs may be names if the
    reader `reads_text`.
    """
    requested = settings.columns or ()
    if header is None and requested and not any("=" in entry or entry.isdecimal() for entry in requested):
        header, requested = [*requested, *[""] * len(numeric)][: len(numeric)], ()
    names = [name or f"column {index + 1}" for index, name in enumerate(header or [""] * len(numeric))]
    roles = _parse_requested_roles(table_name, names, requested)
    guesses = [infer_role(name) for name in header] if header else ["x", "y", "z"][: len(names)]
    if header and not requested and settings.columns:
        guesses = [
            name if name in ("class", "weight", "sigma") else guess
            for name, guess in zip(header, guesses, strict=True)
        ]
    for group in (("x", "lon"), ("y", "lat"), ("z", "depth"), ("class",)):
        if roles.keys() & group or (group[0] in ("z", "class") and not needs_heights):
            continue
        candidates = [
            index for index, guess in enumerate(guesses) if guess in group and index not in roles.values()
        ]
        if len(candidates) > 1 and group[0] in "xy":
            expected_role = group[_is_geographic(settings.crs or (stated and stated.crs))]
            candidates = [index for index in candidates if guesses[index] == expected_role] or candidates
        candidates = [index for index in candidates if numeric[index]] or (
            candidates if group[0] != "class" else []
        )
        if len(candidates) > 1:
            conflicting = " and ".join(repr(names[index]) for index in candidates)
            raise TerrafitError(f"In {table_name}, {conflicting} could each be {group[0]}. {COLUMNS_HINT}")
        roles |= {str(guesses[index]): index for index in candidates}
    roles |= {guess: index for index, guess in enumerate(guesses) if guess in ("weight", "sigma")}
    candidates = [
        index
        for pattern in LINE_PATTERNS
        for index, name in enumerate(names)
        if re.fullmatch(pattern, "".join(_split_words(name))) and (reads_text or numeric[index])
    ]
    line = roles.pop("line", next((index for index in candidates if index not in roles.values()), None))
    if line is not None and not (reads_text or numeric[line]):
        raise TerrafitError(
            f"The line column {names[line]!r} of {table_name} is text. Give numbers, or a CSV file."
        )
    unassigned = [
        index for index in range(len(names)) if numeric[index] and index not in (line, *roles.values())
    ]
    if needs_heights and len(roles) == 2 and len(unassigned) == 1 and not roles.keys() & {"z", "depth"}:
        roles["z"] = unassigned.pop()
        emit_notice(f"The column {names[roles['z']]!r} was taken as the height. --columns can name another.")
    positions = {ROLE_SLOTS[role]: position for role, position in roles.items()}
    if missing := [slot for slot in "xyz"[: 2 + needs_heights] if slot not in positions]:
        listing = ", ".join(map(repr, names[:20]))
        raise TerrafitError(
            f"Cannot tell which columns of {table_name} hold {', '.join(missing)}: it has {listing}. "
            f"{COLUMNS_HINT}"
        )
    if unassigned and needs_heights and not settings.columns:
        used = ", ".join(f"{role}={names[position]}" for role, position in roles.items())
        unused = ", ".join(names[index] for index in unassigned[:20])
        emit_notice(
            f"Columns used: {used}. Not used: {unused}. --columns can name others, or a class column."
        )
    height_name = names[positions["z"]] if header and "z" in positions else None
    reference = _infer_reference(roles, height_name, stated or Reference(), settings)
    # Only a name such as "Depth (cm)" gives the unit. In "dem_50_cm" it is that of the cells.
    unit = " ".join(_split_words(height_name or "")[1:]).removeprefix("in ")
    factor = 1.0 if settings.z_unit or reference.z_unit else get_stored_unit_factor(unit)
    columns = ColumnMapping(
        positions, reference if factor == 1 else reference.replace(z_unit="m"), tuple(names), factor
    )
    if line is None or not needs_heights:
        return columns
    if numeric[line]:
        return replace(columns, positions=positions | {"line": line})
    return replace(columns, line_name_position=line)


def _parse_requested_roles(table_name: str, names: Sequence[str], requested: Sequence[str]) -> dict[str, int]:
    """Return the position of each role that --columns names."""
    roles: dict[str, int] = {}
    for order, entry in enumerate(requested):
        role, separator, column = (part.strip() for part in entry.rpartition("="))
        role = role.lower() if separator else ("x", "y", "z", "class", "")[min(order, 4)]
        if role not in ROLE_SLOTS:
            raise TerrafitError(f"Cannot use {entry!r} in --columns: the roles are {', '.join(ROLE_SLOTS)}.")
        matches = [index for index, name in enumerate(names) if name == column] or [
            index
            for index, name in enumerate(names)
            if _split_words(name) == _split_words(column) or str(index + 1) == column
        ]
        if len(matches) != 1:
            raise TerrafitError(
                f"{table_name} has {len(matches) or 'no'} columns called {column!r}: it has "
                f"{', '.join(map(repr, names[:20]))}. Correct --columns, where numbers count from 1."
            )
        # "x=Longitude" and "z=Depth" still mean degrees and depths.
        if (implied_role := infer_role(names[matches[0]])) and ROLE_SLOTS[implied_role] == role:
            role = implied_role
        role = "z" if role == "height" else role
        if matches[0] in roles.values() or ROLE_SLOTS[role] in map(ROLE_SLOTS.get, roles):
            raise TerrafitError(f"--columns uses a column or a role twice, at {entry!r}.")
        roles[role] = matches[0]
    return roles


def _infer_reference(
    roles: Mapping[str, int], height_name: str | None, stated: Reference, settings: InputSettings
) -> Reference:
    """Return the CRS, sign and unit that the column names imply. `stated` metadata takes precedence."""
    inferred: dict[str, Any] = {"positive": "down" if "depth" in roles else "up" if height_name else None}
    if "z" in roles and _split_words(height_name or "") == ["z"] and stated.crs:
        inferred["positive"] = None
    if {"lon", "lat"} <= roles.keys() and not (settings.crs or stated.crs):
        emit_notice(
            f"Longitude and latitude were assumed to be in {DEFAULT_GEOGRAPHIC_CRS}. --crs can name another."
        )
        inferred["crs"] = DEFAULT_GEOGRAPHIC_CRS
    words = _split_words(height_name or "")[1:]
    phrases = ("".join(words[start : start + size]) for size in (3, 2, 1) for start in range(len(words)))
    inferred["z_unit"] = next(filter(None, map(parse_unit, phrases)), None)
    return Reference(**inferred | stated.model_dump(exclude_none=True))


def _split_words(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", name.encode("ascii", "ignore").decode().lower())


def _is_geographic(crs: Any) -> bool:
    return bool(crs) and parse_crs(crs).is_geographic
