"""The `classify` command changes the classes of unclassified points, and preserves all other data."""

import json

import laspy
import numpy as np
import pytest
from laspy.vlrs.vlrlist import VLRList
from numpy.testing import assert_allclose, assert_array_equal

from pipeline.spatial.columns import Z
from tests.pipeline.classification.support import (
    assert_equal_except_classes,
    get_classify_error,
    run_classify,
)
from tests.pipeline.scenes import compute_terrain, make_village
from tests.pipeline.support import invoke_cli, run_cli, to_local_xy, write_las, write_text


@pytest.mark.parametrize("point_format", [1, 7])
def test_only_unclassified_points_change_class(tmp_path, point_format):
    (points, is_ground), rng = make_village(60), np.random.default_rng(0)
    input_classes, withheld = (
        rng.choice([0, 1, 1, 1, 1, 6, 7, 9], len(points)),
        rng.random(len(points)) < 0.02,
    )
    note = laspy.VLR("surveyor", 7, "a note", b"kept")
    cloud = laspy.read(
        write_las(
            tmp_path / "a.laz",
            points,
            input_classes,
            withheld=withheld,
            point_format=point_format,
            vlrs=[note],
        )
    )
    cloud.add_extra_dim(laspy.ExtraBytesParams("range", "f4"))
    cloud.range, cloud.gps_time = rng.random((2, len(points)))
    cloud.synthetic = rng.random(len(points)) < 0.5
    cloud.evlrs = VLRList([note]) if point_format > 5 else None
    cloud.write(tmp_path / "a.laz")
    result = run_classify(tmp_path / "a.laz", "--chunk-size", 1000, "--height-above-ground")
    assert_equal_except_classes(result, cloud)
    assert [v.record_data for v in [*result.vlrs, *(result.evlrs or [])] if v.user_id == "surveyor"] == [
        b"kept"
    ] * (1 + (point_format > 5))
    is_unclassified, classes = (input_classes < 2) & ~withheld, np.asarray(result.classification)
    assert_array_equal(classes[~is_unclassified], input_classes[~is_unclassified])
    expected = np.select([is_ground, to_local_xy(points)[1] > 30], [2, 5], 6)
    assert np.mean(classes[is_unclassified] != expected[is_unclassified]) < 0.01


def test_heights_above_ground_are_in_the_files_unit(tmp_path):
    points = make_village()[0]
    path = write_las(tmp_path / "a.las", points * [1, 1, 1 / 0.3048], 1)
    heights = run_classify(path, "--height-above-ground", "--z-unit", "ft").HeightAboveGround
    assert_allclose(0.3048 * heights, points[:, Z] - compute_terrain(*to_local_xy(points)), atol=0.25)


def test_supplied_ground_is_kept_unless_always(tmp_path):
    points, is_ground = make_village(60)
    path = write_las(tmp_path / "a.las", points, 2)
    assert (run_classify(path).classification == 2).all()
    assert np.mean((run_classify(path, "--classify", "always").classification == 2) != is_ground) < 0.01


def test_four_tiles_match_classes_of_merged_file(tmp_path):
    points = make_village()[0]
    expected = np.asarray(run_classify(write_las(tmp_path / "whole.laz", points, 0)).classification)
    quadrants = (np.array(to_local_xy(points)) > [[30], [62]]).T @ [1, 2]
    (tmp_path / "in/north").mkdir(parents=True)
    names = ["0.laz", "1.las", "north/2.laz", "north/3.laz"]
    for index, name in enumerate(names):
        write_las(tmp_path / "in" / name, points[quadrants == index], 0)
    summary = json.loads(invoke_cli("classify", tmp_path / "in", "-o", tmp_path / "tiles", "--json").stdout)
    assert (summary["points"], summary["ground"]) == (len(points), np.sum(expected == 2))
    for index, name in enumerate(names):
        assert_array_equal(laspy.read(tmp_path / "tiles" / name).classification, expected[quadrants == index])
    assert_array_equal(
        run_classify(tmp_path / "in").classification, expected[np.argsort(quadrants, kind="stable")]
    )


def test_table_is_converted_to_classified_laz(tmp_path):
    points, is_ground = make_village(60)
    result = run_classify(write_text(tmp_path / "a.csv", points), "--crs", "EPSG:32610")
    assert_allclose(result.xyz, points, atol=1e-3, rtol=0)
    assert (
        result.header.parse_crs().to_epsg() == 32610
        and np.mean((result.classification == 2) != is_ground) < 0.01
    )


@pytest.mark.parametrize(
    "name", ["v10_pf1.laz", "v13_pf4.las", "v14_pf7.copc.laz", "extrabytes.las", "v12_pf0_lonlat.las"]
)
def test_real_files_keep_their_fields(data, tmp_path, name):
    run_cli("classify", data / "formats" / name, "-o", tmp_path / "a.laz", "--classify", "always")
    assert_equal_except_classes(laspy.read(tmp_path / "a.laz"), laspy.read(data / "formats" / name))


@pytest.mark.parametrize(("training_side", "min_recall"), [(100, 0.7), (200, 0.9)])
def test_saved_model_transfers_supplier_convention_to_another_survey(tmp_path, training_side, min_recall):
    """The recall grows with the training area, since its samples are weighed against the shipped model's.

    That model rejects every point 0.6 m above the ground. One hectare is meant to override it only in part
    (recall 0.81), so the bound of 0.9 applies to four hectares (0.95).
    """

    def write_tussock_survey(name, side, seed, *, is_classified):
        points, is_ground = make_village(side, seed=seed)
        is_tussock = is_ground & (np.arange(len(points)) % 10 == 0)
        points[is_tussock, Z] += 0.6
        return write_las(tmp_path / name, points, 1 + is_ground * is_classified), is_tussock, is_ground

    run_classify(
        write_tussock_survey("a.las", training_side, 0, is_classified=True)[0],
        "--save-model",
        tmp_path / "trained.npz",
    )
    path, is_tussock, is_ground = write_tussock_survey("b.las", 100, 5, is_classified=False)
    before, after = (
        run_classify(path, *flags).classification for flags in ((), ("--model", tmp_path / "trained.npz"))
    )
    assert np.mean(before[is_tussock] == 2) < 0.2 and np.mean(after[is_tussock] == 2) > min_recall
    assert np.mean(after[~is_ground] == 2) < 0.01
    assert "learns from supplied ground" in get_classify_error(
        path, "-o", tmp_path / "c.las", "--save-model", tmp_path / "n.npz"
    )


def test_invalid_output_is_rejected_without_modifying_files(tmp_path):
    points = make_village(30)[0]
    first, second = (
        write_las(tmp_path / "a.laz", points, 1),
        write_las(tmp_path / "b.laz", points, 1, point_format=7),
    )
    (tmp_path / "link.las").symlink_to(first)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for output in (first, tmp_path, tmp_path / "link.las"):
        assert "overlaps the input" in get_classify_error(first, "-o", output, "--overwrite")
    assert "already exists" in get_classify_error(first, "-o", second)
    assert "must end in .laz" in get_classify_error(first, "-o", tmp_path / "a.tif")
    assert "Give a directory" in get_classify_error(first, second, "-o", tmp_path / "c.laz")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
