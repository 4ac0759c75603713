"""xarray and Dask collections as the arguments and results of the Python interface."""

import gc
import warnings

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyproj
import pytest
import xarray as xr
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal

import terrafit
from pipeline.crs.projections import select_local_projection, sum_directions
from pipeline.formats.inputs import open_sources
from pipeline.formats.source import read_coordinates
from pipeline.settings import Settings
from terrafit import TerrafitError, TerrafitNotice
from tests.pipeline.support import SOUTH, WEST, compute_plane, sample_randomly

CRS = "EPSG:32610"
POINTS = sample_randomly(compute_plane, 1500, 40)


def refuse_computation(*_arguments, **_options):
    raise AssertionError("A lazy result was computed.")


def create_geographic_grid(dem):
    """Return the true heights on a grid of degrees over `dem`."""
    grid = dem.rio.reproject("EPSG:4326")
    x, y = pyproj.Transformer.from_crs(4326, CRS, always_xy=True).transform(*np.meshgrid(grid.x, grid.y))
    return grid.copy(data=compute_plane(x - WEST, y - SOUTH))


@pytest.fixture(scope="module")
def surface():
    return terrafit.fit(tuple(POINTS.T), crs=CRS, soundings=False)


@pytest.fixture(scope="module")
def dem(surface):
    """A grid inside the survey, with coordinates that are not exact in binary."""
    bounds = WEST + 5.1, SOUTH + 5.1, WEST + 36.3, SOUTH + 31.1
    return surface.to_xarray(1.3, bounds).elevation.compute()


@pytest.fixture(scope="module", params=["north up", "ascending", "transposed", "degrees"])
def template(request, dem):
    if request.param == "degrees":
        return create_geographic_grid(dem).rename(x="lon", y="lat")
    return {"north up": dem, "ascending": dem.sortby("y"), "transposed": dem.T[::-1]}[request.param]


def test_predict_broadcasts_data_arrays_by_dimension(surface, dem):
    heights, deviations = surface.predict(dem.x, dem.y[:7], uncertainty=True)
    assert heights.dims == deviations.dims == ("y", "x") and heights.rio.crs == CRS
    assert (heights.name, deviations.name) == ("elevation", "uncertainty") and "axis" not in heights.attrs
    assert_allclose(heights, dem[:7], atol=1e-4)
    assert_array_equal(surface.predict(dem.x, float(dem.y[0])), heights[0])
    with pytest.raises(TerrafitError, match="must agree"):
        surface.predict(dem.x, dem.x[:3])


def test_predict_takes_the_crs_of_coordinates_but_not_of_derived_arrays(surface, dem):
    grid = create_geographic_grid(dem)
    assert_allclose(surface.predict(grid.x, grid.y), grid, atol=0.01)
    x, y = grid.x * 0 + WEST + 20, grid.y * 0 + SOUTH + 20
    assert_allclose(surface.predict(x, y), compute_plane(20, 20), atol=0.01)


def test_predict_is_lazy_for_dask_collections(surface, dem):
    x, y = da.from_array(POINTS[:, 0], 400), da.from_array(POINTS[:, 1], 700)
    table = dd.from_pandas(pd.DataFrame(POINTS, columns=[*"xyz"]), npartitions=2)
    with dask.config.set(scheduler=refuse_computation):
        heights, deviations = surface.predict(x, y, uncertainty=True)
        column = surface.predict(table.x, table.y)
        grid = surface.predict(*(axis.chunk(10) for axis in xr.broadcast(dem.x, dem.y)))
    expected = surface.predict(*POINTS[:, :2].T, uncertainty=True)
    assert_allclose(dask.compute(heights, deviations, column), [*expected, expected[0]])
    assert grid.chunks and float(abs(grid - dem).max()) < 1e-4


def test_lazy_results_compute_on_a_distributed_client(surface, dem):
    x, y = da.from_array(POINTS[:, :2].T, (1, 500))
    heights, change = surface.predict(x, y), surface.to_xarray(like=dem.chunk(15), minus=dem - 1).elevation
    assert change.chunks == dem.chunk(15).chunks
    gc.collect()
    with Client(processes=False, n_workers=1, dashboard_address=None) as client:
        heights, change = client.gather(client.compute([heights, change]))
    assert_allclose(heights, POINTS[:, 2], atol=0.01)
    assert_allclose(change, 1, atol=1e-3)


def test_like_gives_the_axes_of_a_data_array(surface, template):
    heights = surface.to_xarray(like=template).elevation
    assert heights.dims == template.dims and heights.rio.crs == template.rio.crs
    assert (heights - template).shape == template.shape
    assert float(abs(heights - template).max()) < 0.01


def test_minus_measures_from_a_data_array(surface, template):
    base = template - 1
    assert float(surface.to_xarray(minus=base).elevation.median()) == pytest.approx(1, abs=1e-3)
    assert surface.predict(WEST + 12, SOUTH + 25, minus=base) == pytest.approx(1, abs=0.01)
    assert surface.predict(WEST + 12, SOUTH + 25, minus=base.chunk(9) - 1) == pytest.approx(2, abs=0.01)


def test_minus_converts_depths_in_feet_and_leaves_gaps_empty(surface, dem, tmp_path):
    base = (-(dem - 1) / 0.3048).where(dem.x < WEST + 20).assign_attrs(units="ft", positive="down")
    del base.attrs["long_name"]
    (row,) = surface.volume(base).itertuples()
    assert row.net == pytest.approx(int(base.count()) * 1.3**2, rel=0.05)
    assert surface.write(tmp_path / "change.nc", minus=base, like=dem).exists()
    assert surface.predict(WEST + 9, SOUTH + 9, minus=dem.min()) == pytest.approx(
        compute_plane(9, 9) - dem.min().item(), abs=0.01
    )


def test_like_ignores_values_and_other_dimensions(surface, dem):
    for template in ((dem > 0).expand_dims(band=[1, 2]), dem.to_dataset().assign(other=dem)):
        assert surface.to_xarray(like=template).elevation.shape == dem.shape


@pytest.mark.parametrize("setting", ["like", "minus"])
def test_an_array_that_is_no_regular_grid_is_refused(surface, dem, setting):
    for array, message in ((dem[0], "needs two"), (dem.isel(x=[0, 1, 5]), "evenly spaced")):
        with pytest.raises(TerrafitError, match=message):
            surface.to_xarray(**{setting: array})


def test_chunks_set_the_dask_chunks(surface):
    expected = surface.to_xarray(1).elevation
    for chunks, sizes in ((16, (16, 16)), ({"x": 7}, (40, 7)), (-1, (40, 40)), ("auto", (40, 40))):
        heights = surface.to_xarray(1, chunks=chunks).elevation
        assert heights.data.chunksize == sizes and float(abs(heights - expected).max()) < 1e-4
    for chunks in ({"z": 4}, "wide", 0):
        with pytest.raises(TerrafitError, match="Cannot use chunks"):
            surface.to_xarray(chunks=chunks)


@pytest.mark.parametrize(
    "convert",
    [np.ma.asarray, list, pd.Series, xr.DataArray, da.from_array, lambda column: column.reshape(30, 50)],
)
def test_three_arrays_are_x_y_and_z(convert):
    (source,) = open_sources([convert(column.copy()) for column in POINTS.T], Settings.load())
    assert_array_equal(np.concatenate(list(read_coordinates(source.chunks))), POINTS)


def test_three_arrays_keep_their_labels(dem):
    table = pd.DataFrame(np.ones((5, 3)), columns=["lon", "lat", "depth"])
    with pytest.warns(TerrafitNotice, match="EPSG:4326"):
        for frame in (table, dd.from_pandas(table), table.to_xarray()):
            (source,) = open_sources((frame.lon, frame.lat, frame.depth), Settings.load())
            assert (source.reference.crs, source.reference.positive) == ("EPSG:4326", "down")
    (source,) = open_sources((dem.x, dem.y, dem), Settings.load())
    assert source.grid.rows == len(dem.y) and pyproj.CRS(source.reference.crs) == CRS


def test_three_inputs_are_not_columns_and_unequal_columns_are_refused(dem):
    for item in (POINTS, dem):
        assert len(open_sources([item] * 3, Settings.load())) == 3
    with pytest.raises(TerrafitError, match=r"shapes are \(1500,\) and \(9,\)"):
        terrafit.fit((POINTS[:, 0], POINTS[:, 1], POINTS[:9, 2]))


def test_a_time_dimension_gives_dated_surveys(dem, tmp_path):
    times = pd.to_datetime(["2024-06-01", "2024-01-01", "2024-03-01"])
    stack = xr.concat([dem + 2, dem, dem * np.nan], pd.Index(times, name="time")).transpose("y", "time", "x")
    for _ in range(2):
        with pytest.warns(TerrafitNotice, match="2024-03-01 have no heights"):
            surface = terrafit.fit(stack, tmp_path / "store", overwrite=True)
    assert [survey["date"][:10] for survey in surface.info["surveys"]] == ["2024-01-01", "2024-06-01"]
    assert_allclose(surface.to_xarray().history, stack.isel(time=[1, 0]).transpose("time", ...), atol=0.01)


def test_unusable_times_are_refused(dem):
    for times in ([1, 2], pd.to_datetime(["2024-01-01"] * 2), ["May", "June"]):
        with pytest.raises(TerrafitError, match="a different date for each grid"):
            terrafit.fit(dem.expand_dims(time=times))
    with pytest.raises(TerrafitError, match="leave out date"):
        terrafit.fit(dem.expand_dims(time=["2024-01-01"]), date="2024-05-31")


@pytest.mark.parametrize(
    ("name", "true_value", "false_value"),
    [
        ("soundings", "yes", "no"),
        ("classify", "always", "never"),
        ("adjust_lines", "auto", "no"),
        ("water", ("auto",), ("none",)),
    ],
)
def test_yes_or_no_settings_take_booleans(name, true_value, false_value):
    for value, expected in ((True, true_value), (False, false_value), (np.False_, false_value)):
        assert getattr(Settings.load(**{name: value}), name) == expected


@pytest.mark.parametrize(
    ("latitude", "width", "code"),
    [(87, 1, 3413), (-85, 1, 3031), (-72, 40, 3031), (-77, 1, 32731), (55, 40, None)],
)
def test_polar_data_gets_the_standard_projection(latitude, width, code):
    points = np.column_stack([np.linspace(1, 1 + width), np.full(50, latitude)])
    assert pyproj.CRS(select_local_projection("a", "EPSG:4326", sum_directions(points))).to_epsg(100) == code


@pytest.mark.parametrize("geographic", ["EPSG:4326", "EPSG:9000"])
def test_a_survey_around_the_pole_is_fitted_on_its_own_datum(geographic):
    x, y = (POINTS[:, :2] - (WEST + 20, SOUTH + 20)).T
    longitude, latitude = pyproj.Transformer.from_crs(3031, 4326, always_xy=True).transform(x, y)
    with warnings.catch_warnings(action="ignore"):
        surface = terrafit.fit((longitude, latitude, POINTS[:, 2]), crs=geographic)
    heights = surface.to_xarray().elevation
    assert pyproj.CRS(heights.spatial_ref.crs_wkt).datum == pyproj.CRS(geographic).datum
    assert (heights.x.axis, heights.y.axis) == ("X", "Y")
    assert_allclose(surface.predict(x, y), POINTS[:, 2], atol=0.01)


def test_named_columns_are_taken_by_their_names():
    table = pd.DataFrame(POINTS, columns=["easting", "northing", "height"])
    (source,) = open_sources((table.northing, table.easting, table.height), Settings.load())
    assert_array_equal(np.concatenate(list(read_coordinates(source.chunks))), POINTS)


def test_times_of_another_variable_do_not_date_the_heights(dem):
    rain = (0 * dem).expand_dims(time=pd.to_datetime(["2024-01-01", "2024-06-01"]))
    surface = terrafit.fit(xr.Dataset({"rain": rain, "elevation": dem}))
    assert [survey["date"] for survey in surface.info["surveys"]] == [None]
