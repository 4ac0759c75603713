"""The default coverage mask and resolution, and the region in which `predict` returns a height."""

import json
import re

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import ndimage

import terrafit
from pipeline.products.rasters import coverage
from pipeline.spatial.cell_counts import CellCounts
from pipeline.spatial.columns import X, Y
from tests.pipeline.support import SOUTH, WEST, compute_plane, invoke_cli, run_cli, write_las, write_text

# The coverage rule depends only on x and y, so a coarse, fast fit is sufficient.
COARSE_SETTINGS = {"spacing": 8, "smoothing": 0.01, "tension": 0.01, "crs": "EPSG:32610"}


def sample_box(spacing, west, south, east, north, seed=0):
    count = int((east - west) * (north - south) / spacing**2)
    return np.random.default_rng(seed).uniform((west, south), (east, north), (count, 2))


def sample_lines(line_spacing, point_spacing, length=400, width=600):
    u, v = (
        axis.ravel()
        for axis in np.meshgrid(np.arange(0, width + 1, line_spacing), np.arange(0, length, point_spacing))
    )
    return np.column_stack([u + np.sin(v / 30 + u), v])


def remove_disc(xy, u, v, radius):
    return xy[np.hypot(*(xy - (u, v)).T) > radius]


def rotate_xy(xy, angle):
    return xy @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def project_onto_plane(xy):
    return np.column_stack([xy + np.array([WEST, SOUTH]), compute_plane(*xy.T)])


def make_coverage_query(surface, angle=0.0, **settings):
    """Return a function that computes the filled fraction of a box, which is rotated by `angle` radians."""
    grid = surface.to_xarray(**settings).elevation.compute()
    u, v = rotate_xy(np.stack(np.meshgrid(grid.x - WEST, grid.y - SOUTH), -1), -angle).transpose(2, 0, 1)
    return lambda w, s, e, n: np.isfinite(grid.values[(u > w) & (u < e) & (v > s) & (v < n)]).mean()


@pytest.mark.parametrize("max_points_read", [10**6, 0], ids=["from the points", "from the counts"])
def test_dense_patch_does_not_mask_surrounding_sparse_points(monkeypatch, max_points_read):
    monkeypatch.setattr(coverage, "MAX_POINTS_READ", max_points_read)
    surface = terrafit.fit(
        project_onto_plane(np.vstack([sample_box(5, 0, 0, 400, 400), sample_box(0.1, 200, 200, 220, 220)])),
        **COARSE_SETTINGS,
    )
    assert surface.to_xarray().rio.resolution()[0] == 0.5
    assert make_coverage_query(surface, resolution=1)(25, 25, 375, 375) == 1


def test_gap_limit_is_per_survey():
    dense, sparse = remove_disc(sample_box(0.5, 0, 0, 300, 100), 50, 50, 30), sample_box(10, 300, 0, 800, 500)
    get_coverage = make_coverage_query(
        terrafit.fit(project_onto_plane(np.vstack([dense, sparse])), soundings="yes", **COARSE_SETTINGS),
        resolution=2,
    )
    assert (
        get_coverage(35, 35, 65, 65),
        get_coverage(200, 10, 750, 90),
        get_coverage(350, 50, 750, 450),
    ) == (0, 1, 1)
    assert get_coverage(0, 110, 150, 500) == 0


@pytest.mark.parametrize(
    ("line_spacing", "point_spacing", "angle"), [(15, 1, 0.2), (60, 0.5, 0), (100, 0.2, 0.7)]
)
def test_only_area_between_lines_is_filled(line_spacing, point_spacing, angle):
    get_coverage = make_coverage_query(
        terrafit.fit(
            project_onto_plane(rotate_xy(sample_lines(line_spacing, point_spacing), angle)), **COARSE_SETTINGS
        ),
        angle,
        resolution=2,
    )
    assert get_coverage(5, line_spacing / 2, 595, 400 - line_spacing / 2) == 1
    assert not np.nan_to_num(get_coverage(-200, 0, -4, 400) if angle else 0)


def test_an_island_among_sounding_lines_stays_empty():
    surface = terrafit.fit(
        project_onto_plane(remove_disc(sample_lines(12, 0.5), 300, 200, 50)),
        soundings="yes",
        **COARSE_SETTINGS,
    )
    get_coverage = make_coverage_query(surface, resolution=2)
    assert (get_coverage(280, 180, 320, 220), get_coverage(10, 20, 230, 380)) == (0, 1)


def test_cross_sections_form_continuous_strip():
    sections = np.mgrid[0:1001:50, -30:31:1.5].reshape(2, -1).T
    surface = terrafit.fit(project_onto_plane(rotate_xy(sections, 0.5)), **COARSE_SETTINGS)
    get_coverage = make_coverage_query(surface, 0.5)
    assert (get_coverage(5, -15, 995, 15), get_coverage(0, 35, 1000, 200)) == (1, 0)
    assert surface.to_xarray().rio.resolution()[0] == 2


def test_area_between_two_distant_lines_stays_empty():
    lines = np.mgrid[0:401:400, 0:400:0.05].reshape(2, -1).T
    surface = terrafit.fit(project_onto_plane(lines), **COARSE_SETTINGS)
    assert make_coverage_query(surface, resolution=4)(20, 0, 380, 400) == 0


def test_gaps_between_clusters_and_isolated_points_stay_empty():
    clusters = [sample_box(1, west, south, west + 60, south + 60) for west in (0, 130) for south in (0, 130)]
    isolated_xy = np.array([[95.0, 95], [400, 100], [400, 300], [100, 400]])
    get_coverage = make_coverage_query(
        terrafit.fit(project_onto_plane(np.vstack([*clusters, isolated_xy])), **COARSE_SETTINGS)
    )
    assert (get_coverage(65, 0, 125, 80), get_coverage(195, 0, 395, 400), get_coverage(3, 3, 57, 57)) == (
        0,
        0,
        1,
    )


@pytest.mark.parametrize("resolution", [1, 0.2])
def test_a_narrow_enclosed_hole_is_filled_on_land_only(resolution):
    xy = remove_disc(remove_disc(sample_box(0.7, 0, 0, 260, 100), 40, 50, 22), 120, 50, 30)
    is_in_bay = (np.abs(xy[:, X] - 205) < 15) & (xy[:, Y] > 40)
    land = terrafit.fit(project_onto_plane(xy[~is_in_bay]), **COARSE_SETTINGS)
    get_coverage = make_coverage_query(land, resolution=resolution)
    assert (get_coverage(10, 20, 70, 80), get_coverage(110, 40, 130, 60), get_coverage(200, 60, 210, 95)) == (
        1,
        0,
        0,
    )
    assert make_coverage_query(land, resolution=1, max_gap=20)(35, 45, 45, 55) == 0
    assert (
        make_coverage_query(
            terrafit.fit(project_onto_plane(xy), soundings="yes", **COARSE_SETTINGS), resolution=1
        )(35, 45, 45, 55)
        == 0
    )


def test_coverage_is_independent_of_survey_order():
    dense, sparse = (
        project_onto_plane(sample_box(0.5, 0, 0, 100, 100)),
        project_onto_plane(sample_box(20, 100, 0, 600, 500)),
    )
    dense_first_mask, sparse_first_mask = (
        terrafit.fit(first, **COARSE_SETTINGS).update(second).to_xarray().elevation.notnull()
        for first, second in ((dense, sparse), (sparse, dense))
    )
    assert_array_equal(dense_first_mask, sparse_first_mask)
    assert dense_first_mask.sel(x=slice(WEST + 150, WEST + 550), y=slice(SOUTH + 450, SOUTH + 50)).all()


@pytest.mark.parametrize("resolution", [None, 0.5, 1.4])
def test_single_raster_input_keeps_its_empty_cells(tmp_path, resolution):
    heights = np.fromfunction(lambda row, column: row + column / 2, (60, 60), dtype="f4")
    heights[20:24, 20:24] = heights[45, 45] = np.nan
    profile = {"height": 60, "width": 60, "count": 1, "dtype": "float32", "crs": "EPSG:32610"}
    with rasterio.open(
        tmp_path / "a.tif", "w", transform=rasterio.Affine(2, 0, WEST, 0, -2, SOUTH + 120), **profile
    ) as raster:
        raster.write(heights, 1)
    surface = terrafit.fit(tmp_path / "a.tif")
    get_coverage = make_coverage_query(surface, resolution=resolution)
    assert (get_coverage(42, 74, 46, 78), get_coverage(3, 3, 80, 60)) == (0, 1)
    if resolution is None:
        assert_array_equal(surface.to_xarray().elevation.isnull(), np.isnan(heights))


def test_predict_has_no_height_far_outside(tmp_path):
    ring = remove_disc(sample_box(1, 0, 0, 200, 200), 100, 100, 70)
    arm, trees = sample_box(1, 200, 0, 600, 20), sample_box(1, -100, 0, 0, 30)
    classes = np.repeat([2, 5], [len(ring) + len(arm), len(trees)])
    surface = terrafit.fit(
        write_las(tmp_path / "a.las", project_onto_plane(np.vstack([ring, arm, trees])), classes),
        tmp_path / "s",
        **COARSE_SETTINGS,
    )
    near, far = [[100, 100], [100, 220], [590, 10], [-95, 15]], [[400, 100], [100, 260], [3.6e6, -3.6e6]]
    xy = project_onto_plane(np.array(near + far, float))
    with pytest.warns(terrafit.TerrafitNotice, match="3 locations"):
        heights, deviations = surface.predict(xy[:, X], xy[:, Y], uncertainty=True)
    assert np.isfinite(heights).tolist() == np.isfinite(deviations).tolist() == [True] * 4 + [False] * 3
    assert np.isfinite(surface.predict(xy[:, X], xy[:, Y], max_gap=np.inf)).all()
    assert np.isfinite(surface.predict(xy[:, X], xy[:, Y], max_gap=100)).sum() == 6
    command = "predict", tmp_path / "s", write_text(tmp_path / "at.csv", xy), "-o", tmp_path / "z.csv"
    assert "3 locations outside" in run_cli(*command)
    assert_array_equal(
        np.isnan(np.genfromtxt(command[-1], delimiter=",", skip_header=1)[:, 2]), np.isnan(heights)
    )
    assert "outside" not in run_cli(*command, "--overwrite", "--max-gap", "inf")


@pytest.mark.parametrize("case", ["hole among trees", "distant sites"])
def test_predict_has_a_height_in_every_filled_cell_and_none_beyond_the_gap_limit(tmp_path, case):
    xy = remove_disc(sample_box(0.3, 0, 0, 90, 70), 55, 35, 22)
    classes = (
        np.where(np.abs(xy[:, 0] - 50) < 34, 5, 2) if case == "hole among trees" else np.full(len(xy), 2)
    )
    if case == "distant sites":
        xy, classes = np.vstack([xy, sample_box(0.3, 20_000, 0, 20_006, 6)]), np.append(classes, [2] * 400)
    surface = terrafit.fit(
        write_las(tmp_path / "a.las", project_onto_plane(xy), classes), tmp_path / "s", **COARSE_SETTINGS
    )
    bounds = WEST - 30, SOUTH - 30, WEST + 120, SOUTH + 100
    grid = surface.to_xarray(resolution=0.5, bounds=bounds).elevation.compute()
    is_filled = grid.notnull().values
    assert grid.sel(x=WEST + 55, y=SOUTH + 35, method="nearest").notnull()
    with pytest.warns(terrafit.TerrafitNotice, match="outside the surveys"):
        has_height = np.isfinite(surface.predict(*np.meshgrid(grid.x, grid.y)))
    # The gap limit is 30 spacings, or 9 m.
    distances = ndimage.distance_transform_edt(~is_filled, 0.5)
    assert has_height[distances < 7].all() and not has_height[distances > 14].any()


@given(st.integers(0, 1000), st.integers(1, 7), st.integers(5, 300))
def test_counts_do_not_depend_on_order_or_chunks(seed, chunk_count, max_cell_count):
    rng = np.random.default_rng(seed)
    points = rng.normal(0, 10.0 ** rng.integers(0, 4, (500, 1)), (500, 2))
    expected = CellCounts.from_points(points, 0.1, max_cell_count)
    merged = CellCounts.merge(
        [
            CellCounts.from_points(p, 0.1, max_cell_count)
            for p in np.array_split(rng.permutation(points), chunk_count)
        ],
        max_cell_count,
    )
    assert merged.side == expected.side
    assert_array_equal(merged.cells, expected.cells)
    assert_array_equal(
        expected.cells[:, 2], np.unique(points[:, ::-1] // expected.side, axis=0, return_counts=True)[1]
    )


@pytest.mark.parametrize("tiles", [(), ("--tiles", 64)])
def test_summary_reports_enclosed_empty_area(tmp_path, tiles):
    source = write_las(
        tmp_path / "a.las", project_onto_plane(remove_disc(sample_box(0.7, 0, 0, 200, 200), 100, 100, 40))
    )
    command = "run", source, "-o", tmp_path / "a.tif", "--resolution", 1, "--spacing", 8, *tiles
    assert re.search("about 5,[01]00 square metres of enclosed gaps. A larger --max-gap", run_cli(*command))
    grid = json.loads(invoke_cli(*command, "--overwrite", "--json").stdout)["grid"]
    with rasterio.open(grid["path"]) as raster:
        heights = raster.read(1)
    assert grid["empty_enclosed"] == pytest.approx(np.pi * 40**2 / 200**2, rel=0.03)
    assert grid["heights"] == pytest.approx([np.nanmin(heights), np.nanmax(heights)], abs=1e-4)


def test_gaps_between_repeatedly_measured_stations_are_filled():
    xy = np.repeat(sample_box(1, 0, 0, 20, 20), 200, axis=0)
    xy += np.random.default_rng(1).normal(0, 0.01, xy.shape)
    points = np.column_stack([xy + np.array([WEST, SOUTH]), compute_plane(*xy.T)])
    heights = terrafit.fit(points, **COARSE_SETTINGS).to_xarray(layers="elevation", resolution=0.25).elevation
    assert np.isfinite(heights.values[8:-8, 8:-8]).all()


@pytest.mark.parametrize("seed", range(2))
def test_skipping_buckets_changes_no_cell(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    ground = np.vstack([sample_box(0.7, 0, 0, 200, 200, seed), sample_box(4, 200, 0, 500, 200, seed)])
    trees = sample_box(0.7, 0, 0, 200, 200, seed + 9)
    for u, v in rng.uniform(20, 180, (3, 2)):
        ground, trees = remove_disc(ground, u, v, 30), remove_disc(trees, u + 12, v, 14)
    classes = np.repeat([2, 5], [len(ground), len(trees)])
    cloud = write_las(tmp_path / "a.las", project_onto_plane(np.vstack([ground, trees])), classes)
    surface = terrafit.fit(cloud, **COARSE_SETTINGS)
    flag_boxes, flags = coverage.flag_boxes_near_cells, []

    def find_empty_cells(*, skips_buckets):
        def record_flags(*arguments):
            flags.append(flag_boxes(*arguments))
            return flags[-1] | (not skips_buckets)

        monkeypatch.setattr(coverage, "flag_boxes_near_cells", record_flags)
        return surface.to_xarray(resolution=1).elevation.isnull().values

    # Holes are filled by a separate rule, which would hide a difference.
    monkeypatch.setattr(coverage, "MAX_HOLE_WIDTH", 0)
    actual = find_empty_cells(skips_buckets=True)
    assert 0.1 < np.concatenate(flags).mean() < 0.9
    assert 0 < actual[10:-10, 10:190].mean() < 0.2
    assert_array_equal(actual, find_empty_cells(skips_buckets=False))
