"""The classes of vegetation, buildings and bridges."""

import json

import laspy
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import terrafit
from pipeline.classification import plan
from pipeline.classification.weights import deserialize_classifier, read_weights, serialize_classifier
from pipeline.spatial.columns import Z
from tests.pipeline.classification.support import run_classify
from tests.pipeline.scenes import compute_terrain, make_village
from tests.pipeline.support import invoke_cli, sample_randomly, to_local_xy, write_las


@pytest.mark.parametrize(("density", "unit", "crs"), [(1, 1, "EPSG:32610"), (4, 0.3048, "EPSG:2992")])
def test_roofs_and_crowns_get_classes_6_and_5(density, unit, crs):
    points, is_ground = make_village(density=density)
    classes, is_north = terrafit.classify(points / unit, crs=crs), to_local_xy(points)[1] > 50
    for mask, expected in (is_ground, 2), (~is_ground & is_north, 5), (~is_ground & ~is_north, 6):
        assert np.mean(classes[mask] == expected) > 0.97


def test_vegetation_is_divided_by_height_in_metres():
    points, rng = sample_randomly(compute_terrain, 20_000, 50, 0.02), np.random.default_rng(1)
    heights = rng.uniform(0.3, 5, len(points)) * (rng.random(len(points)) < 0.6)
    classes = terrafit.classify((points + np.outer(heights, [0, 0, 1])) / 0.3048, crs="EPSG:2992")
    for low, high, expected in (0.3, 0.45, 3), (0.6, 1.9, 4), (2.1, 5, 5):
        assert np.mean(classes[(heights > low) & (heights < high)] == expected) > 0.9


def test_bridge_over_river_is_class_17():
    points = sample_randomly(lambda u, _v: 100 - np.clip(16 - 0.5 * np.abs(u - 60), 0, 7), 30_000, 120, 0.02)
    u, v = to_local_xy(points)
    is_deck = (np.abs(v - 60) < 5) & (points[:, Z] < 99.9)
    is_high, is_water = is_deck & (points[:, Z] < 97), ~is_deck & (np.abs(u - 60) < 18)
    points[is_deck, Z] = 100
    has_return = ~is_water | (np.arange(len(points)) % 3 == 0)
    classes = np.zeros(len(points))
    classes[has_return] = terrafit.classify(points[has_return])
    assert np.mean(classes[is_high] == 17) > 0.9
    assert np.mean(classes[~is_deck & ~is_water] == 2) > 0.98


def test_ground_only_merges_the_other_classes(tmp_path):
    path = write_las(tmp_path / "a.las", make_village(60)[0], 0)
    summary = json.loads(invoke_cli("classify", path, "-o", tmp_path / "b.las", "--json").stdout)
    classes = np.asarray(laspy.read(tmp_path / "b.las").classification, int)
    assert summary["buildings"] == np.sum(classes == 6) > 0
    assert summary["vegetation"] == np.isin(classes, (3, 4, 5)).sum() > 0
    expected = np.where(np.isin(classes, (2, 7, 18)), classes, 1)
    assert_array_equal(run_classify(path, "--ground-only").classification, expected)


def test_return_numbers_are_used_and_tiles_leave_no_seams(data, monkeypatch):
    cloud = laspy.read(data / "corpus/nl_delft.laz")
    is_building, cloud.classification[:] = np.asarray(cloud.classification) == 6, 0
    classes = terrafit.classify(cloud)
    without_returns = terrafit.classify(cloud.xyz)
    assert (classes != without_returns).any()
    assert all(np.mean((found == 6) != is_building) < 0.04 for found in (classes, without_returns))
    monkeypatch.setattr(plan, "MAX_TILE_SIZE", 30)
    assert np.mean(terrafit.classify(cloud) != classes) < 0.01


def test_model_without_object_rounds_uses_the_shipped_ones(tmp_path):
    ground_model = deserialize_classifier(read_weights(None))._replace(object_rounds=())
    (tmp_path / "old.npz").write_bytes(serialize_classifier(ground_model))
    points = make_village(60)[0]
    assert_array_equal(terrafit.classify(points, model=tmp_path / "old.npz"), terrafit.classify(points))
