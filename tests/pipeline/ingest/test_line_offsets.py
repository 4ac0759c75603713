"""Flight lines and tracks: their IDs, their offsets, and what shows them."""

import json
import os
from pathlib import Path

import laspy
import numpy as np
import pandas as pd
import pytest
import shapely
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import terrafit
from pipeline.ingest.line_offsets import Ties, find_ties, solve_offsets
from pipeline.products.lines import find_offset_deviations
from pipeline.spatial.columns import XY, X, Z
from tests.pipeline.support import (
    GRID,
    SOUTH,
    WEST,
    compute_plane,
    compute_waves,
    grid_points,
    invoke_cli,
    read_heights,
    run_cli,
    sample_randomly,
    sample_regularly,
    to_local_xy,
    write_las,
    write_text,
)


def compute_seabed(u, v):
    return -20 - 0.002 * u + 0.5 * np.sin(u / 150) * np.cos(v / 200)


def sample_tide_errors(seed, side=1000):
    """Return a table of lines 50 m apart with cross lines, and each line's offset of about 15 cm."""
    rng, along = np.random.default_rng(seed), np.arange(0, side, 2.0)
    lines = [(along, rng.normal(offset, 0.5, len(along))) for offset in range(0, side + 1, 50)]
    lines += [(rng.normal(offset, 0.5, len(along)), along) for offset in range(100, side, 200)]
    (u, v), ids = np.hstack(lines), np.arange(len(lines)).repeat(len(along))
    offsets = rng.normal(0, 0.15, len(lines))
    z = compute_seabed(u, v) + offsets[ids] + rng.normal(0, 0.03, len(u))
    return pd.DataFrame({"x": WEST + u, "y": SOUTH + v, "z": z, "line": ids}), offsets - offsets.mean()


def write_swaths(path, classes=2, pit_depth=0.0):
    """Write and return swaths 7 and 8, which overlap from u = 40 to 60. Swath 8 is 0.3 too high."""
    points = sample_randomly(compute_waves, 24_000, noise=0.02)
    u, v = to_local_xy(points)
    is_raised = u > np.random.default_rng(1).choice([40, 60], len(u))
    points[:, Z] += is_raised * (0.3 - pit_depth * (v < 30))
    cloud = laspy.read(write_las(path, points, classes))
    cloud.point_source_id = 7 + is_raised
    cloud.write(path)
    return cloud


def compute_step(heights):
    """Return how much higher the east of the raster `heights` lies over the true waves than its west."""
    errors = heights - compute_waves(*np.meshgrid(np.arange(100) + 0.5, np.arange(100)[::-1] + 0.5))
    return np.nanmedian(errors[:60, 70:]) - np.nanmedian(errors[:60, :30])


@pytest.mark.parametrize("seed", range(2))
def test_tide_errors_leave_no_stripes(seed):
    table, expected = sample_tide_errors(seed)
    surface = terrafit.fit(table)
    u, v = np.meshgrid(*[np.arange(10, 990, 7.0)] * 2)
    errors = surface.predict(WEST + u, SOUTH + v) - compute_seabed(u, v)
    assert errors.std() < 0.015
    assert np.abs(errors - errors.mean()).max() < 0.08
    lines = surface.lines()
    assert lines.line.tolist() == list(range(26))
    assert np.mean(np.abs(lines.offset - expected) < lines.offset_95) > 0.85
    assert lines.offset_95.max() < 0.03


@pytest.mark.skipif("TERRAFIT_TEST_DATA" not in os.environ, reason="needs the public data")
def test_raised_real_flight_line_leaves_no_step(tmp_path):
    cloud = laspy.read(Path(os.environ["TERRAFIT_TEST_DATA"]) / "corpus/fr_aveyron_2021.laz")
    cloud.points = cloud.points[np.isin(cloud.classification, [2, 9])]
    cloud.write(tmp_path / "given.las")
    cloud.z = np.array(cloud.z) + 0.25 * (cloud.point_source_id == 1070)
    cloud.write(tmp_path / "raised.las")
    before, _ = grid_points(tmp_path / "given.las", "--resolution", 1)
    after, _ = grid_points(tmp_path / "raised.las", "--resolution", 1, "--store", tmp_path / "store")
    assert np.nanstd(after - before) < 0.03
    offsets = terrafit.open(tmp_path / "store").lines().set_index("line").offset
    assert offsets[1070] - offsets[1069] == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("classes", [2, 1], ids=["classified", "raw"])
def test_runs_with_and_without_a_store_remove_the_same_offset_despite_real_change(tmp_path, classes):
    write_swaths(source := tmp_path / "a.laz", classes, pit_depth=0.2)
    heights, summary = grid_points(source, *GRID, "--chunk-size", 7000)
    assert "2 offsets removed" in summary
    assert compute_step(heights) == pytest.approx(0, abs=0.02)
    stored_heights, _ = grid_points(source, *GRID, "--overwrite", "--store", tmp_path / "store")
    assert_allclose(stored_heights, heights, rtol=0, atol=1e-3)


def test_stored_points_stay_as_given_and_every_product_shows_the_lines(tmp_path):
    cloud, store = write_swaths(tmp_path / "a.laz"), tmp_path / "store"
    heights, _ = grid_points(tmp_path / "a.laz", *GRID, "--store", store, "--adjust-lines", "no")
    assert compute_step(heights) == pytest.approx(0.3, abs=0.01)
    assert not terrafit.open(store).lines().removed.any()
    excluded = shapely.box(WEST, SOUTH, WEST + 5, SOUTH + 5).wkt
    heights, _ = grid_points(
        tmp_path / "a.laz", *GRID, "--store", store, "--overwrite", "--exclude", excluded
    )
    assert compute_step(heights) == pytest.approx(0, abs=0.01)

    surface = terrafit.open(store)
    part = store / surface.info["surveys"][0]["folder"] / "fitted/0"
    stored = np.hstack([zarr.open(part / name, mode="r")[:] for name in ("points", "line")])
    expected = np.column_stack([cloud.x, cloud.y, cloud.z, cloud.point_source_id])
    assert_allclose(np.unique(stored, axis=0), np.unique(expected, axis=0), rtol=0, atol=1e-9)

    rows = json.loads(invoke_cli("lines", store, "--json", "-o", tmp_path / "lines.csv").stdout)
    assert (
        pd.read_csv(tmp_path / "lines.csv").to_dict("records") == rows == surface.lines().to_dict("records")
    )
    assert [row["points"] for row in rows] == np.bincount(cloud.point_source_id)[7:].tolist()
    assert_allclose([row["offset"] for row in rows], [-0.15, 0.15], atol=0.01)
    assert_allclose([(row["rmsd_before"], row["rmsd_after"]) for row in rows], [(0.3, 0)] * 2, atol=0.015)
    assert f"{rows[1]['offset']:+.3f}" in run_cli("lines", store)

    run_cli("grid", store, "-o", tmp_path / "separation.tif", *GRID, "--layers", "separation")
    separation = read_heights(tmp_path / "separation.tif")
    assert_allclose(np.nanquantile(separation[:, 43:57], [0.02, 0.98]), 0.3, atol=0.03)
    assert np.isnan(separation[:, np.r_[:35, 65:100]]).all()
    assert "The fit removed 2 offsets." in surface.write(tmp_path / "report.html").read_text()


def test_aligned_survey_of_a_job_keeps_its_lines(tmp_path):
    write_las(tmp_path / "first.laz", sample_randomly(compute_waves, 10_000, noise=0.02, seed=2))
    write_swaths(tmp_path / "second.laz")
    (tmp_path / "job.toml").write_text(
        '[[survey]]\ninputs = "first.laz"\n[[survey]]\ninputs = "second.laz"\nalign = true\n'
        '[[output]]\npath = "lines.csv"\nlines = true\n'
    )
    run_cli("run", tmp_path / "job.toml")
    table = pd.read_csv(tmp_path / "lines.csv")
    assert table[["survey", "line"]].to_numpy().tolist() == [["first", 0], ["second", 7], ["second", 8]]
    assert_allclose(table.offset, [0, -0.15, 0.15], atol=0.01)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_named_lines_of_depths_have_offsets_that_are_positive_up(tmp_path, suffix):
    table, expected = sample_tide_errors(0, side=400)
    table = pd.DataFrame(
        {"x": table.x, "y": table.y, "depth": -table.z, "Pass": [f"P {n:02}" for n in table.line]}
    )
    path, shuffled = tmp_path / f"a{suffix}", table.sample(frac=1, random_state=0)
    (shuffled.to_csv if suffix == ".csv" else shuffled.to_parquet)(path, index=False)
    lines = terrafit.fit(path, columns="line=Pass", chunk_size=1000).lines().sort_values("line")
    assert_allclose(lines.offset, expected, atol=0.04)
    ordered = terrafit.fit(table.rename(columns={"Pass": "Cruise"})).lines().sort_values("line")
    assert_array_equal(lines.drop(columns="survey"), ordered.drop(columns="survey"))


def test_tracks_come_from_the_order_of_rows_whatever_the_chunks(tmp_path):
    table, _ = sample_tide_errors(0, side=400)
    expected, path = terrafit.fit(table).lines(), write_text(tmp_path / "a.csv", table[["x", "y", "z"]])
    # Chunks of 199 rows end at several positions near a jump between tracks of 200.
    for source, chunk_size in (path, 1000), (table.drop(columns="line"), 199):
        lines = terrafit.fit(source, chunk_size=chunk_size).lines()
        assert lines.line.tolist() == [f"track {number + 1}" for number in expected.line]
        assert_allclose(lines[["points", "offset"]], expected[["points", "offset"]], atol=1e-3)


def test_rows_of_a_grid_are_not_tracks(tmp_path):
    run_cli("ingest", tmp_path / "store", write_text(tmp_path / "a.csv", sample_regularly(compute_plane)))
    assert "--columns line=" in invoke_cli("lines", tmp_path / "store").stderr


@pytest.mark.parametrize("shape", ["parallel", "rings", "contours"])
def test_lines_side_by_side_on_a_slope_have_no_ties(shape):
    rng = np.random.default_rng(0)
    steps, lines = np.tile(np.arange(40.0), 3), np.arange(1, 4).repeat(40)
    x, y = steps, 2 * lines + rng.normal(0, 0.3 if shape == "contours" else 0.05, len(lines))
    if shape == "rings":
        x, y = (y + 2) * np.cos(steps * np.pi / 20), (y + 2) * np.sin(steps * np.pi / 20)
    z = lines + rng.normal(0, 0.01, len(lines)) * (shape != "contours")
    assert not len(find_ties(np.column_stack([x, y, z, lines]), 5.7, 0.01).weights)


def test_lines_without_offsets_are_not_moved():
    points = sample_randomly(compute_waves, 20_000, noise=0.03)
    table = pd.DataFrame(points, columns=[*"xyz"]).assign(line=(points[:, X] + np.arange(20_000) % 20) // 10)
    surface = terrafit.fit(table)
    assert surface.lines().offset_95.notna().all()
    query = points[:100, XY].T
    assert_array_equal(surface.predict(*query), terrafit.fit(points).predict(*query))


@pytest.mark.parametrize("line_count", [40, 3000])
def test_solution_recovers_the_offsets_of_each_group_despite_blunders(line_count):
    rng = np.random.default_rng(line_count)
    # The even lines and the odd lines form two groups, and line 0 stands for no line.
    first = rng.integers(1, line_count - 12, 30 * line_count)
    second, expected = first + 2 * rng.integers(1, 7, len(first)), rng.normal(0, 0.2, line_count)
    counts = rng.integers(100, 1000, line_count) * (np.arange(line_count) > 0)
    differences = expected[first] - expected[second] + rng.normal(0, 0.01, len(first))
    differences[::20] += 3
    solution = solve_offsets(
        Ties(0 * first, 0 * first, first, second, differences, np.full(len(first), 1e4)), counts
    )
    for group in np.s_[1::2], np.s_[2::2]:
        assert np.average(solution.offsets[group], weights=counts[group]) == pytest.approx(0, abs=1e-9)
        errors = (
            solution.offsets[group] - expected[group] + np.average(expected[group], weights=counts[group])
        )
        assert np.diff(errors).std() < 0.004
        assert np.mean(np.abs(errors) < 1.96 * solution.deviations[group]) > 0.85
    assert np.diff((solution.offsets + solution.corrections)[1::2]).std() < 0.004


def test_block_of_raised_lines_is_lowered_as_a_whole():
    first = np.arange(1, 12).repeat(10)
    ties = Ties(0 * first, 0 * first, first, first + 1, -0.2 * (first == 6), np.full(len(first), 1e4))
    corrections = solve_offsets(ties, np.append(0, np.full(12, 100))).corrections
    assert_allclose(np.diff(corrections[1:]), -0.2 * (np.arange(11) == 5), atol=0.01)


def test_uncertainty_includes_the_error_of_the_nearest_offset():
    table, _ = sample_tide_errors(0, side=200)
    surface = terrafit.fit(table)
    x, y = WEST + np.array([40.0, 40.0, 1e6]), SOUTH + np.array([55.0, 140.0, 0.0])
    expected = [*surface.lines().offset_95[[1, 3]] / 1.96, 0]
    deviations = find_offset_deviations(surface._store.files, surface._store.manifest.surveys[0], np.c_[x, y])
    assert_allclose(deviations, expected, atol=1e-5)
    assert (surface.predict(x[:2], y[:2], uncertainty=True)[1] > deviations[:2]).all()
