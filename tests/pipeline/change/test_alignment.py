"""Aligning a survey with the earlier surface, and detecting an offset that suggests --align."""

import json
import warnings

import numpy as np
import pytest
import shapely
from numpy.testing import assert_allclose

import terrafit
from benchmarks.pairs import compute_cone_heights, read_local_ground_points, split_points
from pipeline.change.kernels.shift import find_common_offset
from pipeline.spatial.boxes import UNBOUNDED_BOX
from pipeline.spatial.columns import XY, Z
from terrafit import TerrafitError, TerrafitNotice
from tests.pipeline.support import (
    SOUTH,
    WEST,
    compute_plane,
    compute_waves,
    run_cli,
    sample_randomly,
    to_local_xy,
    write_las,
)


def get_shift(surface):
    shift = surface.info["surveys"][-1]["provenance"]["shift"]
    return np.array([shift[axis] for axis in "xyz"])


def make_surface_and_resurvey(compute_ground, offset, compute_change=lambda _u, _v: 0):
    later = sample_randomly(
        lambda u, v: compute_ground(u, v) + compute_change(u, v), 10_000, noise=0.03, seed=1
    )
    return terrafit.fit(sample_randomly(compute_ground, 10_000, noise=0.03)), later + offset


@pytest.mark.parametrize("thickness", [0.06, -2])
def test_shift_of_two_spacings_is_recovered_with_third_of_area_changed(thickness):
    surface, later = make_surface_and_resurvey(
        compute_waves, (1.6, -1.2, 0.25), lambda u, _v: thickness * (u < 30)
    )
    surface.update(later, align=True)
    assert (np.abs(get_shift(surface) + np.array([1.6, -1.2, 0.25])) < (0.07, 0.07, 0.01)).all()
    assert_allclose(surface.predict(WEST + 70, SOUTH + 50), compute_waves(70, 50), atol=0.05)


@pytest.mark.parametrize("compute_ground", [lambda u, _v: 0 * u, compute_plane])
def test_planar_terrain_is_shifted_vertically_only(compute_ground):
    surface, later = make_surface_and_resurvey(compute_ground, (0, 0, 0.08))
    with pytest.warns(TerrafitNotice, match="height only"):
        surface.update(later, align=True)
    assert get_shift(surface).tolist() == [0, 0, pytest.approx(-0.08, abs=0.003)]


def test_parallel_ridges_constrain_only_perpendicular_shift():
    surface, later = make_surface_and_resurvey(lambda u, _v: np.sin(u / 5), (0.5, 0.7, 0))
    with pytest.warns(TerrafitNotice, match="one way"):
        surface.update(later, align=True)
    assert_allclose(get_shift(surface), (-0.5, 0, 0), atol=0.03)


def test_stable_ground_aligns_a_survey_that_mostly_changed():
    surface, later = make_surface_and_resurvey(compute_waves, (0, 0, 0.25), lambda u, _v: 0.5 * (u > 30))
    with pytest.raises(TerrafitError, match="within --stable"):
        surface.update(later, align=True, stable=shapely.box(0, 0, 1, 1))
    with pytest.raises(TerrafitError, match="no effect without align"):
        surface.update(later, stable=(stable := shapely.box(WEST, SOUTH, WEST + 28, SOUTH + 100)))
    assert get_shift(surface.update(later, align=True, stable=stable))[2] == pytest.approx(-0.25, abs=0.01)


def test_aligning_disjoint_survey_fails_without_adding_files(tmp_path):
    surface = terrafit.fit(points := sample_randomly(compute_waves, 2000), tmp_path / "store")
    before = set((tmp_path / "store" / "surveys").iterdir())
    with pytest.raises(TerrafitError, match="without --align"):
        surface.update(points + np.array([500, 0, 0]), align=True)
    assert set((tmp_path / "store" / "surveys").iterdir()) == before


def test_align_flag_shifts_all_returns_once(tmp_path):
    store = tmp_path / "store"
    terrafit.fit(
        write_las(tmp_path / "may.las", sample_randomly(compute_waves, 10_000)), store, accuracy=0.05
    )
    points = sample_randomly(compute_waves, 12_000, seed=1) + np.array([0.4, 0, 0.1])
    is_tree = np.arange(len(points)) % 6 == 0
    points[is_tree, Z] += 10
    june = write_las(tmp_path / "june.las", points, np.where(is_tree, 5, 2))
    assert "by -0.40" in run_cli("update", store, june, "--align", "--accuracy", 0.05)
    assert "already in the store" in run_cli("update", store, june, "--align")
    surface = terrafit.open(store)
    assert len(json.loads(run_cli("info", store, "--json"))["surveys"]) == 2
    trees = np.concatenate(list(surface._model.nonground.read(UNBOUNDED_BOX)))
    assert_allclose(trees[:, Z], compute_waves(*to_local_xy(trees)) + 10, atol=0.01)
    # The two surveys now have a common bias, which cancels in their difference but not in a volume above a
    # constant level.
    change_volume, level_volume = (surface.volume(base).iloc[0] for base in ("may", 0))
    assert change_volume.net_95 < 20 and level_volume.net_95 == pytest.approx(
        1.96 * 0.05 * level_volume.area, rel=0.02
    )
    assert len(surface.withdraw("june").info["surveys"]) == 1


def test_shift_is_reused_when_nonground_returns_are_added(tmp_path):
    surface, later = make_surface_and_resurvey(compute_waves, (0, 0, 0.5))
    surface.update(write_las(tmp_path / "ground.las", later), align=True)
    all_returns = np.vstack([later, later[:100] + np.array([0, 0, 10])])
    surface.update(write_las(tmp_path / "all.las", all_returns, np.repeat([2, 5], [len(later), 100]))).fold()
    assert surface.info["surveys"][-1]["nonground"] == 100 and get_shift(surface)[2] == pytest.approx(
        -0.5, abs=0.01
    )
    assert abs(surface.volume("array").net[0]) < 30


def test_common_offset_is_reported_but_not_applied_without_align():
    surface, later = make_surface_and_resurvey(
        compute_waves, (0, 0, 0.08), lambda u, v: compute_cone_heights(u, v, (30, 30), 10, 3)
    )
    with pytest.warns(TerrafitNotice, match=r"0\.0[78]\d higher.*--align"):
        surface.update(later, "biased")
    assert surface.info["surveys"][-1]["provenance"]["shift"] is None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        surface.withdraw("biased").update(
            make_surface_and_resurvey(compute_waves, 0, lambda u, _v: 0.5 * (u < 55))[1]
        ).volume("array")
    assert not [warning for warning in caught if "--align" in str(warning.message)]


def test_noise_is_not_detected_as_common_offset():
    rng = np.random.default_rng(0)
    assert not any(find_common_offset(rng.normal(size=(512, 3))) for _ in range(100))


@pytest.mark.parametrize(("offset", "tilt"), [(0.8, 0), (10, 4)])
def test_common_offset_is_detected_despite_noise_or_tilt(offset, tilt):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-0.5, 0.5, (2, 512))
    differences = np.column_stack([x, y, rng.normal(offset + tilt * x)])
    assert find_common_offset(differences) == pytest.approx(offset, abs=0.4)


@pytest.mark.slow
def test_aligned_resurvey_of_real_terrain_recovers_cut_and_fill(data):
    compute_ground = read_local_ground_points(data / "clouds/hawaii_quarter.laz")
    earlier, later = split_points(
        compute_ground[(compute_ground[:, :2] < 250).all(axis=1)], (0.5, 0.5), np.random.default_rng(1)
    )
    u, v = later[:, XY].T
    later[:, Z] += compute_cone_heights(u, v, (80, 80), 15, 3) - compute_cone_heights(u, v, (170, 160), 12, 2)
    surface = terrafit.fit(earlier).update(later + np.array([0.2, 0, 0.08]), align=True)
    (row,) = surface.volume("array").itertuples()
    fill, cut = np.pi / 3 * 15**2 * 3, np.pi / 3 * 12**2 * 2
    assert row.fill == pytest.approx(fill, rel=0.1) and row.cut == pytest.approx(cut, rel=0.15)
    assert abs(row.net - fill + cut) < 1.5 * row.net_95
