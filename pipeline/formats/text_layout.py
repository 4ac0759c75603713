"""Detection of a text file's delimiter, decimal mark and header from its first lines."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from statistics import median

from pipeline.errors import TerrafitError
from pipeline.formats.column_mapping import infer_role

# Matches the start of a comment, or of a spreadsheet's row of totals.
COMMENT_PATTERN = (
    r"""[ \t"]*(?:[#%>!]|//|(?i:(?:grand |sub)?totals?|sum|mean|average):?"?(?:[,;\t|]| +[-\d]))"""
)
# In order of preference, when several fit equally well.
DELIMITERS = ";\t|, "
# The rows examined to choose the delimiter, the decimal mark and the header: enough to tolerate a few
# irregular rows, and few enough to split in Python once for each delimiter.
SAMPLE_ROWS = 200
# A column with at least this median is assumed to be a map coordinate. No height in metres, and few in feet,
# are as large.
MAX_HEIGHT = 20_000
_NUMBER = re.compile(
    r"[-+−]?(\d[\d.,' \xa0\u202f\ufffd’]*|[.,]\d+)([eE][-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE
)
_DECIMAL_COMMA = re.compile(
    r"[-+−]?(\d{4,},\d+|\d+,(\d{1,2}|\d{4,})|0,\d+|\d+(\D\d{3})+(?<!,\d{3}),\d+)([eE].*)?"
)


class NoTableError(TerrafitError):
    """A text file, such as a README, contains no rows of numbers."""


@dataclass(frozen=True)
class TextLayout:
    """The syntax and the columns of a delimited text file."""

    delimiter: str  # A space means any run of spaces and tabs.
    decimal: str
    header: tuple[str, ...] | None
    numeric: tuple[bool, ...]  # Whether each column is numeric.
    first_row: int  # The zero-based line index of the first data row.
    is_xyz: bool  # Whether the first columns can be assumed to be x, y and z without a header.


def split_fields(line: str, delimiter: str) -> list[str]:
    """Return the stripped fields of `line`. A space as `delimiter` matches any run of whitespace."""
    if delimiter == " ":
        line = " ".join(line.split())
    return [
        field.strip() for field in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    ]


def is_number(field: str) -> bool:
    """Return whether `field` is a number, with any decimal mark and digit grouping."""
    return _NUMBER.fullmatch(field) is not None


def is_comment_or_blank(line: str) -> bool:
    """Return whether `line` is a comment or has only empty fields."""
    return not line.strip(DELIMITERS + '"\x1a') or re.match(COMMENT_PATTERN, line) is not None


def detect_layout(name: str, lines: list[str]) -> TextLayout:
    """Return the layout of a file from its first `lines`. `name` is the file's name."""
    content_indices = [index for index, line in enumerate(lines) if not is_comment_or_blank(line)]
    # The end of the sample is past any titles.
    late_lines = [lines[index] for index in content_indices[len(content_indices) // 2 :][-SAMPLE_ROWS:]]
    delimiter = max(DELIMITERS, key=lambda delimiter: _score_delimiter(late_lines, delimiter))
    rows = [fields for line in late_lines if _count_numbers(fields := split_fields(line, delimiter)) >= 2]
    if not rows or 2 * len(rows) < len(late_lines) - 2:
        raise NoTableError(
            f"{name} holds no rows of numbers. Give one point a line, with x, y and z separated by "
            "commas, semicolons, tabs or spaces."
        )
    column_count = Counter(map(len, rows)).most_common(1)[0][0]
    numeric = [
        2 * _count_numbers([row[position] for row in rows if position < len(row)]) > len(rows)
        for position in range(column_count)
    ]
    leading = [position for position in range(column_count) if numeric[position]][:3]

    def is_data_row(fields: list[str]) -> bool:
        return sum(position < len(fields) and is_number(fields[position]) for position in leading) >= max(
            len(leading), 2
        )

    first = next(
        (index for index in content_indices if is_data_row(split_fields(lines[index], delimiter))),
        content_indices[-1],
    )
    header, header_line = _find_header(lines[:first], delimiter, numeric)
    if header is None and split_fields(lines[first], delimiter) in (list("012"), ["", *"012"]):
        first += 1  # Skip the header that pandas writes for unnamed columns.
    elif header is None:
        # A first row with one invalid field is a data row, and not a title.
        while first and len(previous_fields := split_fields(lines[first - 1], delimiter)) == column_count > 2:
            if _count_numbers(previous_fields) < max(sum(numeric) - 1, 2) or is_comment_or_blank(
                lines[first - 1]
            ):
                break
            first -= 1
    else:
        # Invalid rows below the header are data rows, but a row of units is not.
        first = next(
            position
            for position in content_indices
            if position >= first
            or (position > header_line and _count_numbers(split_fields(lines[position], delimiter)))
        )
    early_rows = [
        split_fields(lines[index], delimiter) for index in content_indices[:SAMPLE_ROWS] if index >= first
    ]
    has_decimal_commas = any(
        _DECIMAL_COMMA.fullmatch(row[position])
        for row in early_rows + rows
        for position in leading
        if position < len(row)
    )
    if header and delimiter == "," and len(header) < column_count and sum(numeric) > len(header):
        raise TerrafitError(
            f"The header of {name} names {len(header)} columns, but line {first + 1} has {column_count}. If "
            "commas also stand inside its numbers, save it again with semicolons or with decimal points."
        )
    names = tuple([*header, *[""] * column_count][:column_count]) if header else None
    # A delimiter at the end of each line makes a last column with nothing in it.
    used_count = max(
        position + 1 for row in rows for position, field in enumerate(row[:column_count]) if field
    )
    decimal = "," if has_decimal_commas else "."
    is_xyz = not header and _is_unambiguous_xyz(name, rows, numeric[:used_count], decimal)
    return TextLayout(delimiter, decimal, names, tuple(numeric), first, is_xyz)


def _count_numbers(fields: list[str]) -> int:
    return sum(map(is_number, fields))


def _score_delimiter(lines: list[str], delimiter: str) -> int:
    """Return how many numbers, up to 3, a delimiter splits a typical line into."""
    counts = []
    for line in lines[-20:]:
        fields = split_fields(line, delimiter)
        # In "1,5 2,5 3,5" and "1, 2, 3", the wrong delimiter leaves parts of two numbers in a field.
        mismatch_pattern = r"\d +\d" if delimiter == "," and '"' not in line else r",$"
        counts.append(
            0
            if any(is_number(f) and re.search(mismatch_pattern, f) for f in fields)
            else min(_count_numbers(fields), 3)
        )
    return sorted(counts)[len(counts) // 2] if counts else 0


def _find_header(lines: list[str], delimiter: str, numeric: list[bool]) -> tuple[list[str] | None, int]:
    """Return the columns' names and their line, or (None, -1).

    It is the last line that names x and y, even in a comment, or else the last with a name for each column.
    """
    candidates = []
    for index in range(len(lines) - 1, max(len(lines) - SAMPLE_ROWS, 0) - 1, -1):
        text = lines[index].lstrip("#/%!> ")
        if delimiter == " ":
            text = re.sub(r"\s+(?=[(\[])", "", text)  # "Elev (m)" is one name
        for separator in dict.fromkeys(delimiter + DELIMITERS[:-1]):
            names = split_fields(text, separator)
            if separator == " " and len(spaced := re.split(r"\s{2,}|\t", text.strip())) == len(numeric):
                names = spaced
            roles = set(map(infer_role, names))
            is_eligible = len(names) == len(numeric) or not is_comment_or_blank(lines[index])
            if is_eligible and roles & {"x", "lon"} and roles & {"y", "lat"}:
                if separator == " " and len(names) > len(numeric) and not _count_numbers(names):
                    names = [""] * len(numeric)  # names with spaces cannot be matched to columns
                return names, index
            if (
                len(names) == len(numeric)
                and all(names[1:])
                and not (_count_numbers(names) or is_comment_or_blank(lines[index]))
            ):
                candidates.append((names, index))
    return candidates[0] if candidates else (None, -1)


def _is_unambiguous_xyz(name: str, rows: list[list[str]], numeric: list[bool], decimal: str) -> bool:
    """Return whether a table without a header can only start with x, y and z.

    With more than three columns, it could also be a surveyor's point number, northing, easting, height and
    code, or a log that starts with the time.
    """
    if len(numeric) <= 3:
        return numeric[0]
    values = [[_parse_magnitude(field, decimal) for field in row[:3]] for row in rows if len(row) > 2]
    first, second, third = map(median, zip(*values, strict=True))
    if not all(numeric) or third >= MAX_HEIGHT:
        return False
    # An easting has no more digits than its northing, in UTM and most national grids.
    if first >= MAX_HEIGHT and len(str(int(first))) <= len(str(int(second))):
        return True
    # These names state the order, but they are also given to lists that start with whole point numbers.
    has_xyz_suffix = name.lower().removesuffix(".gz").endswith((".xyz", ".pts"))
    return has_xyz_suffix and 4 * sum(row[0] % 1 > 0 for row in values) > len(values)


def _parse_magnitude(field: str, decimal: str) -> float:
    """Return the absolute value of `field`, or 0 if it is not a number."""
    digits = re.sub(rf"[^\deE+\-{decimal}]", "", field).replace(",", ".")
    return abs(float(digits)) if re.fullmatch(r"[-+]?\d+\.?\d*([eE][-+]?\d\d?)?", digits) else 0.0
