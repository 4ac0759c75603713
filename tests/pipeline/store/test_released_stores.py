"""Every later release must fully open the stores that earlier releases wrote. Never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import terrafit
from pipeline.spatial.boxes import UNBOUNDED_BOX
from pipeline.store.arrays import read_array
from pipeline.store.files import Files
from pipeline.store.manifest import FORMAT_VERSION
from pipeline.store.points import PointSet
from pipeline.store.store import Store
from tests.pipeline.support import SOUTH, WEST, compute_waves, run_cli, sample_randomly

RELEASE_DIRECTORIES = sorted((Path(__file__).parents[1] / "released").glob("format-*"))


def read_heights(path):
    return {name: np.array(values) for name, values in json.loads(path.read_text()).items()}


@pytest.fixture(params=RELEASE_DIRECTORIES[:2], ids=lambda path: path.name)
def released_store(request, tmp_path):
    """Return a copy of the store, and its released heights with and without the second survey."""
    store = shutil.copytree(request.param / "store", tmp_path / "store")
    return store, read_heights(request.param / "heights.json")


@pytest.fixture(params=RELEASE_DIRECTORIES[1:], ids=lambda path: path.name)
def lake_store(request, tmp_path):
    """Return a copy of a store with a detected lake, a refitted pit and a mound in shards, and its heights.

    That of format 2 was written by version 0.2.0.
    """
    store = shutil.copytree(request.param / "lake", tmp_path / "store")
    return store, read_heights(request.param / "lake_heights.json")


def test_every_format_has_a_released_store():
    assert [path.name for path in RELEASE_DIRECTORIES] == [f"format-{n + 1}" for n in range(FORMAT_VERSION)]


def test_released_store_keeps_surveys_and_heights(released_store):
    store, expected = released_store
    surface = terrafit.open(store)
    surveys = [
        (survey["name"], survey["points"], survey["date"], survey["state"])
        for survey in surface.info["surveys"]
    ]
    assert surveys == [("array", 900, None, "in tiles"), ("mound", 60, "2024-06-01T00:00:00", "in shards")]
    assert_allclose(surface.predict(expected["x"], expected["y"]), expected["both"], rtol=0, atol=1e-8)
    opened = Store.open(store)
    assert (
        sum(map(len, PointSet.from_fitted(opened.files, opened.manifest.surveys).read(UNBOUNDED_BOX))) == 960
    )


def test_survey_can_be_withdrawn_from_released_shards(released_store):
    store, expected = released_store
    heights = terrafit.open(store).withdraw("mound").predict(expected["x"], expected["y"])
    assert_allclose(heights, expected["first"], rtol=0, atol=1e-8)
    assert np.abs(expected["both"] - expected["first"]).max() > 0.5


def test_released_shards_can_be_updated_and_folded(released_store):
    store, expected = released_store
    update_points = sample_randomly(
        lambda u, values: compute_waves(u + 5, values + 5) + 2, 300, 18, 0.03
    ) + np.array([5, 5, 0])
    surface, x, y = terrafit.open(store).update(update_points, method="shards"), expected["x"], expected["y"]
    assert surface.info["surveys"][-1]["state"] == "in shards"
    assert_allclose(surface.predict(x, y), compute_waves(x - WEST, y - SOUTH) + 2, rtol=0, atol=0.1)
    assert_allclose(surface.fold().predict(x, y), compute_waves(x - WEST, y - SOUTH) + 2, rtol=0, atol=0.1)


def test_zarr_reads_every_array(released_store):
    store, _ = released_store
    names = [str(path.parent.relative_to(store)) for path in store.rglob("zarr.json")]
    assert {name.partition("/")[0] for name in names} >= {"surveys", "tiles", "packs"}
    for name in names:
        assert_array_equal(zarr.open(store / name, mode="r")[:], read_array(Files(store), name))


@pytest.fixture
def format_1(tmp_path):
    """Return the directory and heights of two more format 1 stores: one classified and refined, one
    scattered.
    """
    directory = shutil.copytree(RELEASE_DIRECTORIES[0], tmp_path / "format-1")
    return directory, read_heights(directory / "more_heights.json")


@pytest.mark.parametrize("name", ["classified", "scattered"])
def test_format_1_keeps_its_heights_and_can_be_fitted_again(format_1, name):
    directory, expected = format_1
    surface, query_xy = terrafit.open(directory / name), (expected["x"], expected["y"])
    assert_allclose(surface.predict(*query_xy), expected[name], rtol=0, atol=1e-8)
    assert surface.info["fit"]["basis"] == ("scattered" if name == "scattered" else "lattice")
    assert len(surface.blunders()) == (name == "classified")
    assert np.isfinite(surface.to_xarray().elevation).mean() > 0.9
    assert "Damaged" not in run_cli("fit", directory / name)
    assert_allclose(terrafit.open(directory / name).predict(*query_xy), expected[name], rtol=0, atol=0.15)


def test_format_1_gains_its_returns_when_the_survey_is_ingested_again(format_1):
    directory, expected = format_1
    store = directory / "classified"
    with pytest.raises(terrafit.TerrafitError, match=r"'classified'.*terrafit ingest STORE classified\.laz"):
        Store.open(store).manifest.surveys[0].require_every_return("The dsm layer")
    run_cli("ingest", store, directory / "classified.laz")
    surveys = Store.open(store).manifest.surveys
    assert [(survey.name, survey.has_every_return) for survey in surveys] == [
        ("classified", True),
        ("patch", True),
    ]
    assert_allclose(
        terrafit.open(store).predict(expected["x"], expected["y"]), expected["classified"], rtol=0, atol=1e-8
    )


def test_format_2_keeps_its_returns_its_breakline_and_its_pond(tmp_path):
    surface = terrafit.open(shutil.copytree(RELEASE_DIRECTORIES[1] / "store", tmp_path / "store"))
    constraints = [(constraint["name"], constraint["kind"]) for constraint in surface.info["constraints"]]
    assert constraints == [("track", "breaklines"), ("pond", "water")]
    distances = np.linspace(2, 28, 27)
    assert_allclose(
        surface.predict(WEST + 27 + 0 * distances, SOUTH + distances),
        compute_waves(27, distances),
        rtol=0,
        atol=0.01,
    )
    assert np.ptp(surface.predict(WEST + np.linspace(1.5, 3.5, 5), SOUTH + np.linspace(26, 28, 5))) < 1e-6
    # A quarter of the returns stand 8 m above the ground.
    canopy = surface.withdraw("mound").to_xarray(layers="chm", resolution=3).chm
    assert np.nanmedian(canopy.values) == pytest.approx(8, abs=0.3)


def test_lake_store_keeps_its_surveys_water_and_heights(lake_store):
    store, expected = lake_store
    surface, query_xy = terrafit.open(store), (expected["x"], expected["y"])
    assert [
        (row["name"], row["state"], "returns" in row["attributes"]) for row in surface.info["surveys"]
    ] == [
        ("lake", "in tiles", True),
        ("pit", "in tiles", False),
        ("mound", "in shards", False),
    ]
    assert [water["level"] for water in surface.info["water"]] == [pytest.approx(100, abs=0.05)]
    assert_allclose(surface.predict(*query_xy), expected["all"], rtol=0, atol=1e-8)
    # A withdrawal finds the water again, at the level that this release measures.
    heights = surface.withdraw("mound").predict(*query_xy)
    is_dry = expected["without_mound"] > 100.2
    assert_allclose(heights[is_dry], expected["without_mound"][is_dry], rtol=0, atol=1e-8)
    assert_allclose(heights, expected["without_mound"], rtol=0, atol=0.05)


@pytest.mark.parametrize("method", ["shards", "refit"])
def test_lake_store_is_updated_in_the_current_format(lake_store, method):
    store, expected = lake_store
    before, x, y = terrafit.open(store), expected["x"], expected["y"]
    points = sample_randomly(compute_waves, 400, 20) + np.array([5, 57, 0])
    points[:, 2] = before.predict(points[:, 0], points[:, 1]) + 1
    after = terrafit.open(store).update(points, method=method)
    assert (after.info["format_version"], len(after.info["water"])) == (FORMAT_VERSION, 1)
    distances = np.maximum(np.abs(x - WEST - 15), np.abs(y - SOUTH - 67))
    for surface in (after, terrafit.open(store).fold()):
        change = surface.predict(x, y) - expected["all"]
        assert_allclose(change[distances < 6], 1, rtol=0, atol=0.05)
        assert_allclose(change[distances > 16], 0, rtol=0, atol=0.1)
