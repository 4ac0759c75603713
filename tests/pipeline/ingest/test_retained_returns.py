"""What a store retains of a survey besides its fitted points: the other returns and the provenance."""

import hashlib
import json

import laspy
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import pipeline
import terrafit
from pipeline.spatial.columns import Z
from pipeline.store.store import Store
from pipeline.workflows import run
from tests.pipeline.support import compute_waves, invoke_cli, run_cli, sample_randomly, write_las, write_text


@pytest.fixture
def laz_path(tmp_path):
    """Return a file with ground, trees, roofs, noise, withheld returns and several returns per pulse."""
    rng, points = np.random.default_rng(0), sample_randomly(compute_waves, 9000, noise=0.02)
    classes = rng.choice([2, 2, 2, 5, 6, 7], len(points))
    points[:, Z] += (classes != 2) * rng.uniform(2, 20, len(points))
    las = laspy.read(
        write_las(tmp_path / "cloud.laz", points, classes, withheld=rng.random(len(points)) < 0.02)
    )
    las.number_of_returns = rng.integers(1, 16, len(points))
    las.return_number = rng.integers(0, 99, len(points)) % np.asarray(las.number_of_returns) + 1
    las.write(tmp_path / "cloud.laz")
    return tmp_path / "cloud.laz"


def sort_rows(rows):
    return rows[np.lexsort(rows.T)]


@pytest.mark.parametrize("chunk_size", [700, 100_000])
def test_zarr_alone_reads_every_return_back(laz_path, tmp_path, chunk_size):
    run_cli("ingest", tmp_path / "store", laz_path, "--chunk-size", chunk_size)
    parts = [path.parent for path in tmp_path.glob("store/surveys/*/*/*/points")]
    stored = [
        np.hstack([zarr.open(part / name, mode="r")[:] for name in ("points", "returns")]) for part in parts
    ]
    las = laspy.read(laz_path)
    expected = np.column_stack(
        [las.xyz, las.classification, las.return_number, las.number_of_returns, las.withheld]
    )
    assert {part.parent.name for part in parts} == {"fitted", "nonground", "excluded"}
    assert_array_equal(sort_rows(np.vstack(stored)), sort_rows(expected))


def test_a_run_that_keeps_no_store_stores_only_what_its_raster_needs(laz_path, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "write_raster", raise_interrupt)
    invoke_cli("run", laz_path, "-o", tmp_path / "a.tif")
    (survey,) = tmp_path.glob("a.tif.work/surveys/*")
    assert not list(survey.rglob("returns")) and not (survey / "excluded").exists()
    assert zarr.open(survey / "nonground/0/points", mode="r").shape[1] == 3


def test_ingesting_again_adds_the_returns_that_a_survey_lacks(laz_path, tmp_path):
    las = laspy.read(laz_path)
    las[np.asarray(las.classification) == 2].write(tmp_path / "ground.laz")
    surface = terrafit.fit(tmp_path / "ground.laz", tmp_path / "store", date="2024-05-31")
    before = Store.open(tmp_path / "store").manifest
    assert "It now has all returns" in run_cli("ingest", tmp_path / "store", laz_path)
    after = Store.open(tmp_path / "store").manifest
    (old,), (new,) = before.surveys, after.surveys
    assert (new.name, new.date, after.fit, after.is_fitted) == (old.name, old.date, before.fit, True)
    assert (old.nonground, new.nonground) == (
        0,
        np.sum(np.isin(las.classification, (5, 6)) & (las.withheld == 0)),
    )
    assert terrafit.open(tmp_path / "store").to_xarray()["count"].sum() == surface.info["points"]


def test_survey_records_provenance(laz_path, tmp_path):
    update_path = write_text(tmp_path / "later.csv", sample_randomly(compute_waves, 100, seed=1))
    run_cli("ingest", tmp_path / "store", laz_path, "--z-unit", "m")
    run_cli("ingest", tmp_path / "store", update_path, "--z-unit", "ft", "--z-offset", 0.5)
    first, second = (
        survey["provenance"]
        for survey in json.loads(run_cli("info", tmp_path / "store", "--json"))["surveys"]
    )
    (file,) = first["files"]
    assert (file["path"], file["size"]) == (str(laz_path), laz_path.stat().st_size)
    assert file["sha256"] == hashlib.sha256(laz_path.read_bytes()).hexdigest()
    assert (first["software"], first["adjustments"]) == (f"terrafit {pipeline.__version__}", [])
    assert second["options"] == {"z_unit": "ft", "z_offset": 0.5}
    assert [
        (adjustment["inputs"], adjustment["z_scale"], adjustment["z_offset"])
        for adjustment in second["adjustments"]
    ] == [(["later.csv"], 0.3048, 0.5)]
