"""Outputs on a local S3 server."""

import pyogrio
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from pipeline.paths.locations import parse_location, to_zarr_store
from pipeline.products.rasters.gridder import Gridder
from pipeline.products.rasters.writers import arrays
from tests.pipeline.paths.support import FIT_FLAGS, POINTS
from tests.pipeline.support import invoke_cli, read_heights, run_cli, write_las

pytestmark = pytest.mark.usefixtures("s3_port")


@pytest.fixture(scope="module")
def local_directory(tmp_path_factory):
    local_directory = tmp_path_factory.mktemp("local")
    survey = write_las(local_directory / "a.las", POINTS)
    run_cli("run", survey, "-o", local_directory / "a.tif", "--store", local_directory / "store", *FIT_FLAGS)
    return local_directory


def download(prefix, destination):
    """Download the files directly under `prefix` to `destination`. Return the names of all entries."""
    for url in parse_location(prefix).iterdir():
        if url.is_file():
            (destination / url.name).write_bytes(url.read_bytes())
    return sorted(url.name for url in parse_location(prefix).iterdir())


def test_run_leaves_only_its_output(local_directory, prefix, tmp_path):
    command = ("run", local_directory / "a.las", "-o", f"{prefix}/a.tif", *FIT_FLAGS)
    assert f"{prefix}/a.tif" in run_cli(*command)
    assert download(prefix, tmp_path) == ["a.tif"]
    assert_array_equal(read_heights(tmp_path / "a.tif"), read_heights(local_directory / "a.tif"))
    assert f"{prefix}/a.tif already exists" in invoke_cli(*command).stderr


def test_sidecar_is_written_and_removed_with_its_geotiff(local_directory, prefix, tmp_path):
    command = ("grid", local_directory / "store", "-o", f"{prefix}/a.tif")
    run_cli(*command, "--to-crs", "+proj=eqearth +lon_0=-123 +datum=WGS84")
    assert download(prefix, tmp_path) == ["a.tif", "a.tif.aux.xml"]
    run_cli(*command, "--overwrite")
    assert download(prefix, tmp_path) == ["a.tif"]


def test_an_unfinished_zarr_is_replaced_and_a_finished_one_is_kept(local_directory, prefix, monkeypatch):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    command = ("grid", local_directory / "store", "-o", f"{prefix}/a.zarr", "--resolution", 1, "--layers")
    with monkeypatch.context() as patch:
        patch.setattr(arrays, "_encode_zarr_metadata", raise_interrupt)
        assert invoke_cli(*command, "slope").exit_code == 130
    run_cli(*command, "elevation")
    assert not parse_location(f"{prefix}/a.zarr/slope").exists()
    with xr.open_zarr(to_zarr_store(parse_location(f"{prefix}/a.zarr")), chunks=None) as dataset:
        assert_array_equal(dataset.elevation, read_heights(local_directory / "a.tif"))
    assert "already exists" in invoke_cli(*command, "slope").stderr


@pytest.mark.parametrize(("name", "flags"), [("a.zarr", ()), ("a.vrt", ("--tiles", 64))])
def test_output_is_kept_until_its_replacement_is_complete(local_directory, prefix, monkeypatch, name, flags):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    def list_objects():
        return {
            url.removeprefix(f"{prefix}/"): (size, etag)
            for url, size, etag in parse_location(prefix).get_version()
        }

    command = (
        "grid",
        local_directory / "store",
        "-o",
        f"{prefix}/{name}",
        "--overwrite",
        *flags,
        "--resolution",
    )
    run_cli(*command, 0.5)
    before = list_objects()
    with monkeypatch.context() as patch:
        patch.setattr(Gridder, "compute_layers", raise_interrupt)
        assert invoke_cli(*command, 2).exit_code == 130
    assert before.items() <= list_objects().items()
    run_cli(*command, 2)
    after = list_objects()
    assert 0 < sum(size for size, _ in after.values()) < sum(size for size, _ in before.values()) / 2
    (fresh_command := list(command))[3] = f"{prefix}/new/{name}"
    run_cli(*fresh_command, 2)
    assert {f"new/{key}" for key in after} == list_objects().keys() - after.keys()


def test_vector_and_csv_outputs_include_sidecars(local_directory, prefix, tmp_path):
    run_cli("contours", local_directory / "store", "-o", f"{prefix}/a.shp", "--interval", 5)
    run_cli("predict", local_directory / "store", local_directory / "a.las", "-o", f"{prefix}/a.csv")
    assert {"a.csv", "a.csv.json", "a.shp", "a.shx", "a.dbf", "a.prj"} <= set(download(prefix, tmp_path))
    assert pyogrio.read_info(tmp_path / "a.shp")["features"] > 0


def test_http_output_url_is_rejected(local_directory):
    assert (
        "or s3://BUCKET/KEY"
        in invoke_cli("grid", local_directory / "store", "-o", "http://127.0.0.1:1/a.tif").stderr
    )
