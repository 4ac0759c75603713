"""Batches that are appended to a survey."""

from functools import partial

import laspy
import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_allclose

import terrafit
from pipeline.spatial.columns import XY, Z
from pipeline.store import garbage_collection
from pipeline.store.store import Store
from tests.pipeline.support import SOUTH, WEST, compute_waves, invoke_cli, run_cli, sample_randomly, write_las


def sample_batch(index, rise=0.0):
    """Return 80 points in the square of 8 m at position `index` along a row."""
    west = 10 + 8 * index
    points = sample_randomly(lambda u, v: compute_waves(u + west, v + 30) + rise, 80, 8, 0.02, seed=index)
    return points + np.array([west, 30, 0])


@pytest.mark.parametrize("method", ["shards", "refit"])
def test_batches_make_one_survey_that_can_be_folded_and_withdrawn(tmp_path, method):
    base, batches = sample_randomly(compute_waves, 6000, 80, 0.02), [sample_batch(n, 1) for n in range(6)]
    surface, whole = (terrafit.fit(base, store=tmp_path / name) for name in "ab")
    points = np.concatenate(batches)
    query = points[np.abs(points[:, XY] - points[:, XY].mean(axis=0)).max(axis=1) < 20, XY].T
    before, expected = surface.predict(*query), whole.update(points, method=method).predict(*query)
    for batch in batches:
        surface.update(batch, "dredger", method, append=True)
    record = surface.info["surveys"][-1]
    assert (len(surface.info["surveys"]), record["points"], record["batches"]) == (2, 480, 6)
    assert record["state"] == whole.info["surveys"][-1]["state"]
    assert [segment.batches for segment in Store.open(tmp_path / "a").manifest.surveys[1].segments] == [
        1,
        4,
        1,
    ]
    assert np.median(np.abs(surface.predict(*query) - expected)) < 0.01
    folded = terrafit.open(tmp_path / "a").fold().predict(*query)
    assert np.median(np.abs(folded - whole.fold().predict(*query))) < 0.01
    assert_allclose(
        terrafit.open(tmp_path / "a").withdraw("dredger").predict(*query), before, rtol=0, atol=0.01
    )


def test_merged_batches_keep_their_attributes_and_are_not_added_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(garbage_collection, "GRACE_SECONDS", 0)
    store, expected = tmp_path / "store", []
    terrafit.fit(
        write_las(tmp_path / "site.laz", sample_randomly(compute_waves, 2000, 40, 0.02)), store=store
    )
    for index in range(2):
        points, classes = sample_batch(4 + index), np.resize([2, 2, 2, 8, 5], 80)
        points[:, Z] += 10 * (classes == 5)
        cloud = laspy.read(path := write_las(tmp_path / f"{index}.laz", points, classes))
        cloud.point_source_id[:] = 3 + index
        cloud.write(path)
        expected.append(
            np.column_stack([cloud.x, cloud.y, cloud.z, classes, cloud.point_source_id])[classes != 5]
        )
        run_cli("update", store, path, "--append", "--name", "site")
    assert "already in the survey" in run_cli(
        "update", store, tmp_path / "0.laz", "--append", "--name", "site"
    )
    assert "2,128 points" in run_cli("fit", store)
    (survey,) = Store.open(store).manifest.surveys
    assert {f"surveys/{path.name}" for path in store.glob("surveys/*")} == {s.folder for s in survey.segments}
    part = store / survey.segments[1].folder / "fitted/0"
    points, returns, lines = (zarr.open(part / name, mode="r")[:] for name in ("points", "returns", "line"))
    stored = np.hstack([points, returns[:, :1], lines])
    assert_allclose(np.unique(stored, axis=0), np.unique(np.vstack(expected), axis=0), rtol=0, atol=1e-9)
    surface = terrafit.open(store)
    assert_allclose(surface.predict(*points[:, XY].T), points[:, Z], rtol=0, atol=0.15)
    assert surface.lines()[["line", "points"]].to_numpy().tolist() == [[0, 2000], [3, 64], [4, 64]]
    assert surface.to_xarray(layers="count")["count"].sum() == 2128

    for arguments, message in [
        (("update", store, path, "--append"), "--name"),
        (("update", store, path, "--append", "--name", "site", "--date", "2024-01-01"), "Leave out --date"),
        (
            ("run", path, "-o", tmp_path / "a.tif", "--store", store, "--overwrite"),
            "batches appended to site",
        ),
    ]:
        assert message in invoke_cli(*arguments).stderr


@pytest.mark.parametrize("has_first_sigmas", [True, False])
def test_batches_keep_their_stated_sigmas_and_relative_weights(has_first_sigmas):
    def make_table(west, sigma, rise=0.0, unit=1.0):
        x, y, z = sample_randomly(lambda u, _: 0 * u + rise, 600, 20, 0.01, seed=west + int(100 * sigma)).T
        return pd.DataFrame({"x": x + west, "y": y, "z": z / unit, "tvu": sigma / unit})

    surface = terrafit.fit(
        make_table(0, 0.1), columns="sigma=tvu" if has_first_sigmas else None, z_unit="m", classify="never"
    )
    append = partial(
        surface.update, name=surface.info["surveys"][0]["name"], append=True, columns="sigma=tvu"
    )
    append(make_table(20, 0.5, rise=0.03, unit=0.3048), z_unit="ft")
    append(make_table(40, 0.5))
    append(make_table(20, 0.05))
    x, y = WEST + np.array([10.0, 30, 50]), np.full(3, SOUTH + 10.0)
    _, deviations = surface.predict(x, y, uncertainty=True)
    assert deviations[2] == pytest.approx(0.5, rel=0.05)
    assert (deviations[0] > 0.09) == has_first_sigmas
    assert abs(surface.predict(x[1] + np.linspace(-8, 8, 50), np.full(50, y[1])).mean()) < 0.005
