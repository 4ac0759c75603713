"""A run without a store streams its points, and gives the raster of a run with one."""

import json

import laspy
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose

from pipeline.store import resident
from pipeline.workflows import run
from tests.pipeline.support import SOUTH, WEST, invoke_cli, read_heights, run_cli, write_las


def write_forest(path, vegetation_class=5, ground_class=2, density=14, unit=1.0):
    """Write an irregular forest with an open lake, a depression under trees, and an edge without ground
    returns.
    """
    rng = np.random.default_rng(0)
    u, v = rng.random((2, int(density * 130**2))) * 130
    u, v = (axis[np.hypot(u - 65, v - 65) < 62 + 3 * np.sin(u / 3)] for axis in (u, v))
    lake, depression = np.hypot(u - 45, v - 60) - 12, np.hypot(u - 85, v - 60) - 10
    z = 100 + 0.15 * np.clip(np.minimum(lake, depression), 0, 15) + rng.normal(0, 0.02, len(u))
    is_ground = (rng.random(len(u)) < 0.2) & (depression > 0) & (v < 115)
    points = np.column_stack([WEST + u * unit, SOUTH + v * unit, z + ~is_ground * rng.uniform(2, 20, len(u))])
    crs = "EPSG:32610" if unit == 1 else "EPSG:2992+5703"
    return write_las(
        path, points[lake > 0], np.where(is_ground, ground_class, vegetation_class)[lake > 0], crs=crs
    )


def run_and_read_results(source, name, *flags):
    result = invoke_cli("run", source, "-o", source.with_name(name), "--json", *flags)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout), read_heights(source.with_name(name))


@pytest.mark.parametrize(
    ("scene", "flags"),
    [
        ({}, ()),
        ({"vegetation_class": 1}, ("--chunk-size", 30_000)),
        ({"vegetation_class": 1, "ground_class": 1}, ()),
        ({"density": 30}, ("--resolution", 0.3)),
        ({"unit": 1 / 0.3048}, ()),
        ({}, ("--max-gap", 1)),
    ],
)
def test_the_raster_is_the_same_with_and_without_a_store(tmp_path, scene, flags):
    source = write_forest(tmp_path / "wood.las", **scene)
    streamed, heights = run_and_read_results(source, "a.tif", *flags)
    stored, expected = run_and_read_results(source, "b.tif", "--store", tmp_path / "store", *flags)
    assert streamed["surveys"][0]["nonground"] == stored["surveys"][0]["nonground"]
    assert streamed["dropped"] == stored["dropped"]
    assert len(streamed["water"]) == len(stored["water"]) >= 1
    assert_allclose(heights, expected, rtol=0, atol=1e-4)


def make_sparse_stand_by_dense_ground(u, v, uniform_sample):
    is_stand = (u > 10) & (v > 5) & (v < 20)
    return (
        is_stand * (10 + 150 * uniform_sample),
        np.where(is_stand, 5, 2),
        ~is_stand | (uniform_sample < 0.033),
    )


def make_lowland_with_tree_belt(_u, v, uniform_sample):
    is_tree = (v < 6) & (uniform_sample > 0.04)
    return (
        np.where(is_tree, 10 * uniform_sample + 3, 0) - 2,
        np.where(is_tree, 5, 2),
        is_tree | (uniform_sample < 0.04),
    )


def make_partly_classified_forest(u, v, uniform_sample):
    classes = np.where(u > 120, 1, np.select([uniform_sample < 0.1, uniform_sample > 0.9], [2, 5], 1))
    return (
        np.where(uniform_sample < 0.1, 0, 20 * (uniform_sample - 0.1) ** 3) + np.sin(v / 2),
        classes,
        uniform_sample < 1,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scene", "side", "density"),
    [
        (make_sparse_stand_by_dense_ground, 25, 900),
        (make_lowland_with_tree_belt, 100, 175),
        (make_partly_classified_forest, 220, 8),
    ],
)
def test_classes_and_heights_are_the_same_with_and_without_a_store(tmp_path, scene, side, density):
    u, v, uniform_sample, noise = np.random.default_rng(0).random((4, side**2 * density)) * [
        [side],
        [side],
        [1],
        [0.05],
    ]
    z, classes, is_kept = scene(u, v, uniform_sample)
    points = np.column_stack([WEST + u, SOUTH + v, z + noise + 0.4 * (1 + np.sin(u / 5))])
    source = write_las(tmp_path / "a.las", points[is_kept], classes[is_kept])
    streamed, heights = run_and_read_results(source, "a.tif")
    stored, expected = run_and_read_results(source, "b.tif", "--store", tmp_path / "store")
    for name in ("points", "nonground", "found_ground", "soundings"):
        assert streamed["surveys"][0][name] == stored["surveys"][0][name]
    assert_allclose(heights, expected, rtol=0, atol=1e-4)


def list_stored_point_arrays(source, monkeypatch, *flags):
    """Stop a run as SIGKILL would before it writes its raster, and return its stored arrays of points."""

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(run, "write_raster", raise_interrupt)
        patch.setattr(run, "write_resident_arrays", lambda _files: None)
        invoke_cli("run", source, "-o", source.with_name("a.tif"), *flags)
    return list(source.with_name("a.tif.work").rglob("points"))


@pytest.mark.parametrize("max_bytes", [2_000_000, resident.MAX_RESIDENT_BYTES])
def test_only_points_beyond_the_memory_limit_are_written_and_a_resumed_run_is_equal(
    tmp_path, monkeypatch, max_bytes
):
    monkeypatch.setattr(resident, "MAX_RESIDENT_BYTES", max_bytes)
    source, flags = write_forest(tmp_path / "wood.las"), ("--chunk-size", 30_000, "--layers", "chm")
    written_bytes = sum(
        zarr.open(path).nbytes for path in list_stored_point_arrays(source, monkeypatch, *flags)
    )
    excess_bytes = max(24 * len(laspy.read(source)) - max_bytes, 0)
    assert excess_bytes <= written_bytes <= excess_bytes + 24 * 30_000 * (excess_bytes > 0)
    run_cli("run", source, "-o", tmp_path / "a.tif", *flags)
    run_cli("run", source, "-o", tmp_path / "b.tif", "--store", tmp_path / "store", *flags)
    assert np.nanmean(read_heights(tmp_path / "a.tif")) > 5
    assert_allclose(read_heights(tmp_path / "a.tif"), read_heights(tmp_path / "b.tif"), atol=1e-4)


@pytest.mark.parametrize(("chunk_size", "is_sorted"), [(30_000, False), (2_000, True)])
def test_points_are_sorted_again_only_if_many_chunks_overlap(tmp_path, monkeypatch, chunk_size, is_sorted):
    monkeypatch.setattr(resident, "MAX_RESIDENT_BYTES", 0)
    source = write_forest(tmp_path / "wood.las")
    list_stored_point_arrays(source, monkeypatch, "--chunk-size", chunk_size)
    (parts,) = tmp_path.glob("a.tif.work/surveys/*/fitted/parts")
    west, south, east, north = zarr.open(parts)[:].T
    assert (((east - west) * (north - south)).sum() < 130**2) == is_sorted
