"""Delimited text files in varied layouts and encodings."""

import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import terrafit
from pipeline.formats.text import MAX_LINE_BYTES
from pipeline.spatial.columns import Y, Z
from terrafit import TerrafitError, TerrafitNotice
from tests.pipeline.support import (
    GRID,
    PROBE,
    SOUTH,
    WEST,
    assert_is_plane,
    compute_plane,
    get_cli_error,
    grid_points,
    read_points,
    run_cli,
    sample_randomly,
    sample_regularly,
    write_text,
)

POINTS = sample_randomly(compute_plane, 300).round(3)


def write_rows(directory, prefix, row_format, suffix="", name="a.csv"):
    rows = (row_format.format(x=x, y=y, z=z, n=n) for n, (x, y, z) in enumerate(POINTS, 1))
    (directory / name).write_text(prefix + "\n".join(rows) + suffix, encoding="utf-8")
    return directory / name


@given(
    delimiter=st.sampled_from([",", ", ", ";", "\t", " ", "    ", "|"]),
    has_decimal_commas=st.booleans(),
    names=st.sampled_from([None, ("x", "y", "z"), ("Easting", "NORTHING", "Elev (m)"), ("E", "N", "Höhe")]),
    order=st.permutations(range(3)),
    title=st.sampled_from(["", "Survey of Müller's field, 3 May 2021\n\n", "# made 1 2 3\n"]),
    separator_line=st.sampled_from(["", "\n", "# line 2, é\n"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252"]),
    name=st.sampled_from(["a.txt", "a.csv.gz"]),
    chunk_size=st.sampled_from([100, 10_000]),
)
def test_all_dialects_give_same_points(
    tmp_path_factory,
    delimiter,
    has_decimal_commas,
    names,
    order,
    title,
    separator_line,
    newline,
    encoding,
    name,
    chunk_size,
):
    order = order if names else range(3)
    rows = [delimiter.join(f"{point[axis]:.3f}" for axis in order) + "\n" for point in POINTS]
    rows = [line.replace(".", ",") for line in rows] if has_decimal_commas and "," not in delimiter else rows
    header = delimiter.join(names[axis] for axis in order) + "\n" if names else ""
    text = (
        "".join([title, header, *rows[:99], separator_line, *rows[99:]])
        .replace("\n", newline)
        .encode(encoding)
    )
    path = tmp_path_factory.mktemp("text") / name
    path.write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    assert_array_equal(read_points(path, chunk_size=chunk_size), POINTS)


@pytest.mark.parametrize(
    ("prefix", "row_format", "suffix"),
    [
        ("Point,Northing,Easting,Elevation,Code\n", "{n},{y},{x},{z},kerb", "\n,,,,\n"),
        ('"x","y","z","note"\n', '"{x}","{y}","{z}","a, ""b"""', ""),
        ("x,y,z,note\n", '{x},{y},{z},"unclosed', ""),
        ("x y z note\n", "  {x}\t{y} {z} top of bank  ", "\n"),
        ("# x y z\n", "{x} {y} {z}", ""),
        ("//X,Y,Z\n300\n", "{x},{y},{z},", ""),
        ("x,y,z\nm,m,m\n", "{x},{y},{z}", ""),
        (",x,y,z,z_error\n", "{n},{x},{y},{z},0.1", "\n#9,1,2,3,4"),
        ("id,x,y,z\n", "P{n},{x},{y},{z}", "\nTotal,9e9,9e9,9e4"),
        ("0,1,2\n", "{x},{y},{z}", ""),
        ("x,y,z\n", '"{x:,}","{y:,}",{z:e}', ""),
        ("lon,lat,x,y,z\n", "-123,37,{x},{y},{z}", ""),
        ("", "{x} {y} {z} 17", ""),
        ("", "{x},{y},{z},", ""),
        ("", "{x:.18e} {y:.18e} {z:.18e} {n:.18e}", ""),
    ],
)
def test_column_layouts_are_detected(tmp_path, prefix, row_format, suffix):
    assert_allclose(read_points(write_rows(tmp_path, prefix, row_format, suffix)), POINTS, rtol=1e-12)


@pytest.mark.parametrize(
    ("prefix", "row_format", "columns"),
    [
        ("", "{n},{y},{x},{z}", "3,2,4"),
        ("", "P{n},{y},{x},{z}", "id,y,x,z"),
        ("", "7,{y},{x},{z},kerb", "3,2,4"),
        ("", "{n}.5,{y},{x},{z},1", "3,2,4"),
        ("", "{y},{x},{z},kerb", "2,1,3"),
        ("", "{y},{x},{z},12", "2,1,3"),
        ("", "36{n}.25 {x} {y} {z}", "2,3,4"),
        ("a,b,c\n", "{z},{x},{y}", "b,c,a"),
        ("x,y,height,elevation\n", "{x},{y},0,{z}", "z=Elevation"),
    ],
)
def test_ambiguous_layout_requires_columns_setting(tmp_path, prefix, row_format, columns):
    path = write_rows(tmp_path, prefix, row_format)
    with pytest.raises(TerrafitError, match="--columns"):
        read_points(path)
    assert_array_equal(read_points(path, columns=columns), POINTS)


@pytest.mark.parametrize("name", ["a.csv", "a.xyz"])
@pytest.mark.parametrize("irregular_id", ["299", "CP1"])
@pytest.mark.parametrize("xy_format", ["{y},{x}", "5{n}.5,1{n}.5"])
def test_id_column_with_one_irregular_value_is_not_read_as_x(tmp_path, name, irregular_id, xy_format):
    path = write_rows(
        tmp_path, "", "{n}," + xy_format + ",{z},3", f"\n{irregular_id},{SOUTH},{WEST},100,3", name
    )
    assert "--columns" in get_cli_error(path)


def test_pts_suffix_allows_local_coordinates(tmp_path):
    assert read_points(write_rows(tmp_path, "300\n", "1.5 {n}.5 {z} -9 1 2 3", name="a.pts"))[0, Y] == 1.5


@pytest.mark.parametrize("text", ["(5.5)", "5.5-", "−5.5"])
def test_spreadsheet_negative_formats_are_parsed(tmp_path, text):
    assert read_points(write_rows(tmp_path, "x,y,z\n", "{x},{y},{z}", f"\n1,2,{text}"))[-1, Z] == -5.5


def test_a_second_decimal_mark_is_refused(tmp_path):
    assert "'1,234'" in get_cli_error(
        write_rows(tmp_path, "x;y;z\n", "{x};{y};{z}", "\n500001.5;4100001.5;1,234")
    )


@pytest.mark.parametrize(("name", "chunk_size"), [("a.csv", 100), ("a.csv", 9999), ("a.csv.gz", 100)])
def test_dropped_rows_are_counted_from_their_first_line(tmp_path, name, chunk_size):
    lines = write_rows(tmp_path, "title\nx,y,z\n", "{x},{y},{z}").read_bytes().split(b"\n")
    lines[20], lines[199] = b"", b"# remark"
    lines[200], lines[250], lines[260] = b"500001,4100001,n/a", b"500001,4100001", b"500001,5,4100001,5,100,2"
    (tmp_path / name).write_bytes((gzip.compress if name.endswith("gz") else bytes)(b"\n".join(lines)))
    heights, cli_output = grid_points(tmp_path / name, "--chunk-size", chunk_size, "--max-gap", "inf", *GRID)
    assert_is_plane(heights)
    assert "3 rows" in cli_output and "line 201" in cli_output and "295 used" in cli_output


def test_malformed_first_row_is_counted(tmp_path):
    cli_output = grid_points(write_rows(tmp_path, "n/a,4100001,100\n", "{x},{y},{z}"), *GRID)[1]
    assert "1 row of" in cli_output and "line 1." in cli_output


def test_class_column_is_used_only_when_mapped(tmp_path):
    points = np.vstack([np.c_[POINTS, [2] * 300], np.c_[POINTS + 0.5, [5] * 300]])
    path = write_text(tmp_path / "a.csv", points, "x,y,z,kind")
    with pytest.warns(TerrafitNotice, match="Not used: kind.*--columns.*class"):
        read_points(path)
    assert_is_plane(grid_points(path, "--columns", "class=kind", "--max-gap", "inf", *GRID)[0])


def test_a_no_data_marker_is_not_a_height(tmp_path):
    points = sample_regularly(compute_plane)
    points[::50, Z] = -9999
    heights, cli_output = grid_points(write_text(tmp_path / "a.xyz", points, ""), *GRID)
    assert_is_plane(heights)
    assert "800 no data" in cli_output


@pytest.mark.parametrize(("role", "values"), [("weight", (9e4, 1e4)), ("sigma", (0.01, 0.03))])
def test_weights_give_weighted_mean_of_conflicting_heights(tmp_path, role, values):
    low, high = (
        np.c_[sample_regularly(compute_plane) + np.array([0, 0, z]), np.full(40_000, v)]
        for z, v in enumerate(values)
    )
    path = write_text(tmp_path / "a.csv", np.vstack([low[::7], high[::7]]), "x,y,z,q")
    assert_allclose(grid_points(path, "--columns", f"{role}=q", *GRID)[0][PROBE], 115.25, atol=0.01)


@pytest.mark.parametrize("rows_before", [0, 30_000])
def test_overlong_line_is_rejected(tmp_path, rows_before):
    (tmp_path / "a.csv").write_text("500000,4100000,100\n" * rows_before + "1," * MAX_LINE_BYTES)
    assert "100,000 bytes" in get_cli_error(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.csv", b"", "no rows"),
        ("a.csv", b"x,y,z\n", "no rows"),
        ("a.csv", "x,y,z\n1,2,3".encode("utf-16"), "UTF-16"),
        ("a.csv", b"x,y,z\n" + b"1,5,2,5,3,5\n" * 9, "semicolons"),
        ("a.csv.gz", gzip.compress(b"1,2,3\n" * 99_999)[:-99], "truncated"),
    ],
    ids=["empty", "header", "utf-16", "commas", "cut"],
)
def test_text_without_points_is_refused(tmp_path, name, content, expected_message):
    (tmp_path / name).write_bytes(content)
    assert expected_message in get_cli_error(tmp_path / name)


def test_predict_reads_xy_from_text_in_order(tmp_path):
    terrafit.fit(POINTS, tmp_path / "store")
    (tmp_path / "at.csv").write_text(
        f"Name;North;East\na;{SOUTH + 10};{WEST}\nb;?;?\n\nc;{SOUTH};{WEST + 10}\n"
    )
    run_cli("predict", tmp_path / "store", tmp_path / "at.csv", "-o", tmp_path / "out.csv")
    assert_allclose(np.genfromtxt(tmp_path / "out.csv", delimiter=",")[1:, 2], [101, np.nan, 102], atol=0.01)


def test_surveys_with_and_without_weights_share_a_store(tmp_path):
    weighted = write_text(tmp_path / "a.csv", np.c_[POINTS, np.arange(300) + 1], "x,y,z,w")
    run_cli("ingest", tmp_path / "store", weighted, "--columns", "weight=w")
    run_cli(
        "ingest",
        tmp_path / "store",
        write_text(tmp_path / "b.csv", sample_randomly(compute_plane, 300, seed=1)),
    )
    run_cli("fit", tmp_path / "store")
    assert_allclose(terrafit.open(tmp_path / "store").predict(WEST + 50.5, SOUTH + 50.5), 115.15, atol=0.01)


@pytest.mark.parametrize(
    ("heading", "metres_per_unit"),
    [("Elev (cm)", 0.01), ("z in mm", 0.001), ("depth_fathoms", 1.8288), ("z_50_cm", 1)],
)
def test_heights_are_converted_from_the_unit_in_their_heading(tmp_path, heading, metres_per_unit):
    path = write_rows(tmp_path, f"x,y,{heading}\n", "{x},{y},{z}")
    assert_allclose(np.sort(read_points(path)[:, Z]), np.sort(POINTS[:, Z]) * metres_per_unit)
