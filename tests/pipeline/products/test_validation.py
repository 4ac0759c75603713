import json

import numpy as np
import pandas as pd
import pytest
import shapely
from numpy.testing import assert_allclose
from scipy.stats import median_abs_deviation

import terrafit
from pipeline.products.uncertainty import holdout_fits
from pipeline.products.validation.residuals import Scores, format_validation
from pipeline.products.validation.standards import EligiblePoints, evaluate_iho
from pipeline.spatial.columns import X, Y, Z
from pipeline.surface.shards import learning
from tests.pipeline.support import (
    SOUTH,
    WEST,
    compute_plane,
    compute_waves,
    invoke_cli,
    reproject_points,
    run_cli,
    sample_randomly,
    write_las,
    write_npy,
    write_text,
)

NOISE, US_FOOT = 0.05, 1200 / 3937


@pytest.fixture(scope="module")
def points():
    return sample_randomly(compute_waves, 8000, noise=NOISE)


@pytest.fixture(scope="module")
def store(points, tmp_path_factory):
    directory = tmp_path_factory.mktemp("validate")
    source, path = write_npy(directory / "points.npy", points), directory / "store"
    run_cli("ingest", path, source, "--crs", "EPSG:32610+5703")
    run_cli("fit", path)
    return path


@pytest.fixture
def check_points():
    return sample_randomly(compute_waves, 501, noise=NOISE, seed=1)


def run_validate(*arguments):
    result = invoke_cli("validate", *arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def get_command_error(*arguments):
    result = invoke_cli(*arguments)
    assert result.exit_code == 1
    return result.stderr


def test_check_point_statistics_match_numpy(store, check_points, tmp_path):
    check_points[:, Z] -= 0.02
    result = run_validate(store, write_npy(tmp_path / "checks.npy", check_points))
    heights, deviations = terrafit.open(store).predict(
        check_points[:, X], check_points[:, Y], uncertainty=True
    )
    errors = heights - check_points[:, Z]
    expected = {
        "count": 501,
        "bias": errors.mean(),
        "rmse": np.sqrt(np.mean(errors**2)),
        "nmad": median_abs_deviation(errors, scale="normal"),
        "p95": np.percentile(np.abs(errors), 95),
        "coverage95": np.mean(np.abs(errors) <= 1.96 * deviations),
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_check_points_are_converted_to_store_crs_unit_and_sign(store, check_points, tmp_path):
    native = run_validate(store, write_npy(tmp_path / "checks.npy", check_points))
    converted = reproject_points(check_points, "EPSG:32610", "EPSG:4326") / (1, 1, -US_FOOT)
    converted = run_validate(
        store, write_text(tmp_path / "other.csv", converted, "lon,lat,depth"), "--z-unit", "us-ft"
    )
    assert converted["rmse"] == pytest.approx(native["rmse"], rel=1e-3)


def test_fitted_and_distant_points_are_not_scored(store, points, check_points, tmp_path):
    remeasured = points[300:310] + np.array([0, 0, 0.1])
    mixed = np.vstack(
        [check_points, points[:300].round(2), remeasured, check_points[:7] + np.array([5000, 0, 0])]
    )
    result = run_validate(store, write_text(tmp_path / "mixed.csv", mixed))
    assert (result["count"], result["left_out"]) == (511, {"fitted": 300, "outside the surveys": 7})
    assert "8,000 are fitted" in get_command_error(
        "validate", store, write_npy(tmp_path / "same.npy", points)
    )


def test_cross_validation_detects_overfitting(tmp_path):
    unique_points = sample_randomly(compute_plane, 3000, noise=NOISE)
    surface = terrafit.fit(
        np.tile(unique_points, (2, 1)), tmp_path / "store", smoothing=1e-3, spacing=0.9, tension=1
    )
    check_points = sample_randomly(compute_plane, 5000, noise=NOISE, seed=1)
    true_error = np.sqrt(
        np.mean((surface.predict(check_points[:, X], check_points[:, Y]) - check_points[:, Z]) ** 2)
    )
    result = run_validate(tmp_path / "store")
    assert surface.info["fit"]["residual"] < NOISE / 2
    assert result["rmse"] == pytest.approx(true_error, rel=0.1)
    assert result["count"] <= 6000
    assert 0.93 < result["coverage95"] < 0.97


@pytest.mark.parametrize("hold_out", [holdout_fits.hold_out_points, holdout_fits.hold_out_blocks])
def test_the_splits_hold_out_each_point_once(hold_out):
    xy = np.random.default_rng(0).uniform(-200, 200, (5000, 2))
    holdout_masks = np.array([hold_out(xy, fold) for fold in range(holdout_fits.FOLD_COUNT)])
    assert (holdout_masks.sum(axis=0) == 1).all()
    assert holdout_masks.mean(axis=1) == pytest.approx(0.1, abs=0.02)


def test_asprs_classes_are_in_centimetres_whatever_the_heights_unit(points, check_points, tmp_path):
    terrafit.fit(points / (1, 1, US_FOOT), store := tmp_path / "store", crs="EPSG:26910+6360")
    file = write_npy(tmp_path / "checks.npy", check_points / (1, 1, US_FOOT))
    arguments = store, file, "--z-unit", "us-ft", "--asprs"
    cases = (7,), (4,), (7, "--accuracy", 0.06 / US_FOOT)
    verdicts = [run_validate(*arguments, *case)["standards"][0] for case in cases]
    assert [verdict["passed"] for verdict in verdicts] == [True, False, False]
    assert 5 < verdicts[0]["rmse_cm"] < 6.5


@pytest.mark.parametrize(
    ("order", "limit"), [("exclusive", 0.3354), ("special", 0.3905), ("1a", 0.7214), ("2", 1.3588)]
)
@pytest.mark.parametrize(("metres_per_unit", "z_sign"), [(1, 1), (US_FOOT, -1)])
def test_iho_limits_at_forty_metres(order, limit, metres_per_unit, z_sign):
    def is_passing(exceedance_count):
        errors = np.where(np.arange(100) < exceedance_count, -1.001, 0.999) * limit
        scores = Scores(
            np.full(100, -z_sign * 40 / metres_per_unit),
            errors / metres_per_unit,
            *np.ones((2, 100)),
            *np.indices((10, 10)).reshape(2, -1),
        )
        return evaluate_iho(EligiblePoints(scores, np.arange(100), str), metres_per_unit, z_sign, order)[
            "passed"
        ]

    assert is_passing(5) and not is_passing(6)


def test_standard_requires_z_unit_and_valid_class(store, points, tmp_path):
    terrafit.fit(points[:500], tmp_path / "bare")
    assert "--z-unit" in get_command_error("validate", tmp_path / "bare", "--asprs", 10)
    assert "1a, 1b" in get_command_error("validate", store, "--iho", "3")
    assert "centimetres" in get_command_error("validate", store, "--asprs", 0)


def test_scattered_centres_are_tested_at_check_points_only(points, check_points, tmp_path):
    surface = terrafit.fit(points, store := tmp_path / "store", basis="scattered", centres=300)
    result = surface.validate(check_points)
    assert result["rmse"] < 2 * NOISE and result["coverage95"] is None
    assert "check points" in get_command_error("validate", store)


def make_check_point_table(check_points, **columns):
    table = pd.DataFrame(check_points, columns=["x", "y", "z"])
    return table.assign(id=[f"{n:04}" for n in range(len(table))], **columns)


def test_verdict_requires_check_points(store):
    standards = run_validate(store, "--asprs", 10, "--iho", "1A")["standards"]
    assert [verdict["passed"] for verdict in standards] == [None, None]
    assert all("No check points" in verdict["reason"] for verdict in standards)


@pytest.mark.parametrize(
    ("count", "copy_count", "passed"),
    [(1, 1, [None, None]), (1, 40, [None, None]), (29, 1, [None, True]), (30, 1, [True, True])],
)
def test_verdict_requires_enough_distinct_check_points(store, check_points, count, copy_count, passed):
    result = terrafit.open(store).validate(np.tile(check_points[:count], (copy_count, 1)), asprs=10, iho=2)
    assert [verdict["passed"] for verdict in result["standards"]] == passed
    assert passed[0] or "at least 30" in result["standards"][0]["reason"]
    assert ("Not tested" in format_validation(result)) == (None in passed)


def test_inaccurate_check_points_give_no_verdict(store, check_points):
    (verdict,) = terrafit.open(store).validate(check_points, asprs=20, accuracy=0.11)["standards"]
    assert verdict["passed"] is None and verdict["rmse_cm"] < 20 and "twice" in verdict["reason"]


@pytest.mark.parametrize(
    ("heading", "open_ground", "vegetated", "columns"),
    [
        ("cover", "open", "vegetated", None),
        ("Type", "NVA", "VVA", None),
        ("Land Cover", "Non-vegetated", "Tall grass", None),
        ("classification", "Bare earth", "forest", None),
        ("vegetated", 0, 1, None),
        ("is_open", True, False, None),
        ("remark", "", "trees", "cover=remark"),
    ],
)
def test_only_open_ground_counts_towards_a_verdict(
    store, check_points, heading, open_ground, vegetated, columns
):
    check_points[40:, Z] -= 0.5
    table = make_check_point_table(check_points[:70], **{heading: [open_ground] * 40 + [vegetated] * 30})
    result = terrafit.open(store).validate(table, asprs=10, columns=columns)
    assert (result["open"]["count"], result["vegetated"]["count"]) == (40, 30)
    assert result["vegetated"]["bias"] == pytest.approx(0.5, abs=0.04)
    assert result["standards"][0]["passed"] is True
    assert result["standards"][0]["rmse_cm"] == pytest.approx(100 * result["open"]["rmse"])
    assert (
        terrafit.open(store).validate(table[20:], asprs=10, columns=columns)["standards"][0]["passed"] is None
    )


def test_unknown_cover_is_excluded_from_verdict(store, check_points):
    result = terrafit.open(store).validate(
        make_check_point_table(check_points[:40], cover=[3, 4] * 20), asprs=10
    )
    assert result["unknown_cover"] == 40 and result["standards"][0]["passed"] is None


def test_every_check_point_is_listed_with_its_name_and_error(store, check_points, tmp_path):
    check_points[17, Z] += 0.9
    check_points[3, X] += 5000
    check_points[5, Z] = np.nan
    table = make_check_point_table(check_points[:60], classification=7, error="=1+1")
    table.to_csv(source := tmp_path / "checks.csv", index=False)
    printed = run_cli("validate", store, source, "--asprs", 10, "-o", output := tmp_path / "errors.csv")
    assert "should be explained: 0017 (-0." in printed
    rows = pd.read_csv(output, dtype={"name": str, "id": str})
    assert list(rows.name) == list(rows.id) == list(table.id)
    expected = terrafit.open(store).predict(table.x[4:], table.y[4:]) - table.z[4:]
    assert_allclose(rows.error[4:], expected, atol=1e-6)
    assert dict(rows.status[rows.error.isna()]) == {3: "outside the surveys", 5: "unreadable"}
    assert set(rows.input_error) == {"'=1+1"}
    assert [point["name"] for point in run_validate(store, source)["points"]] == list(table.id)
    assert "overlaps the input" in get_command_error("validate", store, source, "-o", source, "--overwrite")


def test_classified_check_points_use_only_ground_class(store, check_points, tmp_path):
    cloud = write_las(
        tmp_path / "a.las", check_points, np.where(np.arange(501) < 100, 5, 2), crs="EPSG:32610+5703"
    )
    result = run_validate(store, cloud)
    assert (result["count"], result["left_out"]) == (401, {"in other classes": 100})


def compute_true_rmse(surface, check_points):
    return np.sqrt(
        np.mean((surface.predict(check_points[:, X], check_points[:, Y]) - check_points[:, Z]) ** 2)
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_folded", [False, True])
def test_cross_validation_includes_dense_update(is_folded, tmp_path, monkeypatch):
    # These ripples count as breaks of slope, which would be refitted and not held in shards.
    monkeypatch.setattr(
        learning, "SAMPLE_PARAMETERS", learning.SAMPLE_PARAMETERS._replace(min_break_deviations=np.inf)
    )

    def compute_ripples(u, v):
        return compute_plane(u, v) + 0.3 * np.sin(3 * u) * np.sin(3 * v)

    surface = terrafit.fit(sample_randomly(compute_plane, 1600, side=60, noise=0.02))
    surface.update(sample_randomly(compute_ripples, 3000, side=15, noise=0.02, seed=1), method="shards")
    assert surface.info["surveys"][1]["state"] == "in shards"
    if is_folded:
        surface.fold()
    surface.validate(output=tmp_path / "errors.csv")
    rows = pd.read_csv(tmp_path / "errors.csv").query("held_out == 'points'")
    errors = rows.error[(rows.x < WEST + 14) & (rows.y < SOUTH + 14)]
    true_error = compute_true_rmse(
        surface, sample_randomly(compute_ripples, 2000, side=14, noise=0.02, seed=2)
    )
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(true_error, rel=0.25)


def test_cross_validation_applies_breaklines_without_held_out_points():
    def compute_wall(u, v):
        return compute_plane(u, v) + 3 * (u > 20)

    line = shapely.LineString([(WEST + 20, SOUTH - 1), (WEST + 20, SOUTH + 41)])
    surface = terrafit.fit(
        sample_randomly(compute_wall, 1600, side=40, noise=NOISE), breaklines=line.wkt, outliers="keep"
    )
    true_error = compute_true_rmse(surface, sample_randomly(compute_wall, 4000, side=40, noise=NOISE, seed=1))
    assert surface.validate()["rmse"] == pytest.approx(true_error, rel=0.25)


def test_cross_validation_scores_the_level_of_water(tmp_path):
    lake = shapely.force_3d(shapely.box(WEST + 10, SOUTH + 10, WEST + 30, SOUTH + 30), 99.9)
    surface = terrafit.fit(
        sample_randomly(lambda u, _v: 100 + 0 * u, 1600, side=40, noise=NOISE), water=lake.wkt
    )
    surface.validate(output=tmp_path / "errors.csv")
    rows = pd.read_csv(tmp_path / "errors.csv")
    lake_rows = rows[shapely.contains_xy(lake, rows.x, rows.y)]
    assert len(lake_rows) > 100
    assert_allclose(lake_rows.surface, 99.9)
