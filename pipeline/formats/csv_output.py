"""The writer of every CSV file. It escapes text that a spreadsheet would evaluate as a formula."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow.csv import WriteOptions
from pyarrow.csv import write_csv as write_rows
lazy import pyarrow.compute as pc

from pipeline.paths.outputs import open_draft

# Text that a spreadsheet would evaluate, and signed numbers, which are not formulas and are not escaped.
FORMULA_PATTERN, SIGNED_NUMBER_PATTERN = (
    r"^([\s\x{feff}\x{a0}]*[-=+@＝＋－＠]|[\t\r])",
    r"^ *[-+](\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)? *$",
)


def write_csv(path: Path, names: Sequence[str], batches: Iterable[Sequence[Any]]) -> int:
    """Write `batches` of columns to `path` under the header `names`, and return the row count.

    NaN becomes an empty field. Text that a spreadsheet would evaluate is prefixed with an apostrophe, in the
    header too.
    """
    header, row_count = StringIO(), 0
    is_plain = all(name.isidentifier() for name in names)
    csv.writer(
        header, lineterminator="\n", quoting=csv.QUOTE_MINIMAL if is_plain else csv.QUOTE_ALL
    ).writerow(names if is_plain else _escape_formulas(pa.array(names)).to_pylist())
    with open_draft(path) as draft, draft.open("wb") as file:
        file.write(header.getvalue().encode())
        for columns in batches:
            table = pa.table(list(map(_to_arrow_column, columns)), names=list(names))
            write_rows(table, file, WriteOptions(include_header=False))
            row_count += len(table)
    return row_count


def write_tables(path: Path, tables: Iterable[Mapping[str, Any]], names: Sequence[str] = ()) -> int:
    """Write `tables`, which have the same columns, to `path`, and return the row count.

    `names` is the header if there is no table.
    """
    remaining = iter(tables)
    first = next(remaining, None)
    all_tables = chain([first], remaining) if first else ()
    return write_csv(path, list(first or names), (list(table.values()) for table in all_tables))


def _to_arrow_column(values: Any) -> pa.Array:
    column = values if isinstance(values, pa.Array) else pa.array(values, mask=_compute_nan_mask(values))
    return _escape_formulas(column) if pa.types.is_string(column.type) else column


def _compute_nan_mask(values: Any) -> np.ndarray | None:
    return np.isnan(values) if isinstance(values, np.ndarray) and values.dtype.kind == "f" else None


def _escape_formulas(text: pa.Array) -> pa.Array:
    is_formula = pc.and_not(
        pc.match_substring_regex(text, FORMULA_PATTERN), pc.match_substring_regex(text, SIGNED_NUMBER_PATTERN)
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
