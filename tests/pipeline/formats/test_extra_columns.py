"""Text columns are copied to CSV outputs unchanged, and cannot become formulas."""

import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import terrafit
from pipeline.formats.csv_output import write_csv
from tests.pipeline.support import SOUTH, WEST, compute_plane, run_cli, sample_randomly

TABLE = pd.DataFrame(
    {
        "id": ["007", "0010", "1e3", "12"],
        "x": WEST + np.array([10.0, 20, 30, 40]),
        "y": SOUTH + 10.0,
        "z": [-1.5, 2.5, 3.5, 4.5],
        "remark": ["=1+1", 'a, "b"', "Süd", ""],
    }
)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    terrafit.fit(
        sample_randomly(compute_plane, 300), path := tmp_path_factory.mktemp("columns") / "store", crs=32610
    )
    return path


def run_predict(store, query_path):
    run_cli("predict", store, query_path, "-o", output := query_path.with_name("out.csv"))
    return pd.read_csv(output, dtype=str, keep_default_na=False)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", lambda path: TABLE.to_csv(path, index=False)),
        ("a.csv.gz", lambda path: TABLE.to_csv(path, index=False)),
        ("windows.csv", lambda path: TABLE.to_csv(path, index=False, sep=";", encoding="cp1252")),
        ("a.parquet", TABLE.to_parquet),
    ],
)
def test_predict_keeps_the_other_columns(store, tmp_path, name, write):
    write(tmp_path / name)
    result = run_predict(store, tmp_path / name)
    assert list(result) == ["x", "y", "z", "id", "input_z", "remark"]
    assert_allclose(result.z.astype(float), [103, 105, 107, 109], atol=0.01)
    assert list(result.id) == list(TABLE.id)
    assert list(result.input_z) == ["-1.5", "2.5", "3.5", "4.5"]
    assert list(result.remark) == ["'=1+1", *TABLE.remark[1:]]


@pytest.mark.parametrize("delimiter", [",", " "])
def test_names_stay_aligned_despite_comments_and_malformed_lines(store, tmp_path, delimiter):
    lines = ["name x y code"]
    for n in range(90):
        lines.append(f"{n:04} {WEST + n} {SOUTH + 10} " + ("peg", "old peg", "peg")[n % 3])
        lines += [["# a remark"], [""], [f"lost{n} ? ? peg"], [], [], []][n % 6]
    (tmp_path / "a.txt").write_text("\n".join(lines).replace(" ", delimiter))
    result = run_predict(store, tmp_path / "a.txt")
    valid_rows = result[result.x != ""]
    assert list(valid_rows.name) == [f"{round(float(x) - WEST):04}" for x in valid_rows.x]
    assert len(valid_rows) == 90 and result.name[result.x == ""].str.startswith("lost").sum() == 15
    assert set(valid_rows.code) == {"peg", f"old{delimiter}peg"}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.text("=+-@\t\r\n \"',;a1é", min_size=1, max_size=5), min_size=1, max_size=6))
def test_no_text_can_run_as_a_formula(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    write_csv(path, [texts[0], "number"], [[texts, np.full(len(texts), -1.5)]])
    with path.open(newline="", encoding="utf-8") as file:
        cells, numbers = zip(*csv.reader(file), strict=True)
    assert set(numbers[1:]) == {"-1.5"}
    for cell, text in zip(cells, [texts[0], *texts], strict=True):
        assert cell in (text, f"'{text}")
        if cell.lstrip().startswith(tuple("=+-@")):
            assert np.isfinite(float(cell.replace(",", ".")))
