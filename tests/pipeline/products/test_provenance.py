"""Every output records its provenance, with credentials redacted."""

import hashlib
import html
import json
import shlex

import pytest
import rasterio
import xarray as xr

import terrafit
from pipeline.paths.redaction import redact_secrets
from pipeline.runtime.process import get_command_line, record_invocation
from tests.pipeline.support import compute_plane, run_cli, sample_randomly, write_las, write_text


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("provenance")
    first_path = write_las(
        directory / "mai é <&> ${X}.las", sample_randomly(compute_plane, 2000), crs="EPSG:26910"
    )
    run_cli("ingest", directory / "store", first_path, "--date", "2024-05-31", "--accuracy", 0.05)
    run_cli("fit", directory / "store")
    second_path = write_text(directory / "june.csv", sample_randomly(compute_plane, 100, seed=1))
    run_cli("update", directory / "store", second_path, "--crs", 32610, "--z-offset", 0.25)
    return directory


def read_tags(path):
    if path.suffix in (".nc", ".zarr"):
        return xr.open_dataset(path).attrs
    with rasterio.open(path) as raster:
        if path.suffix != ".bag":
            return raster.tags()
    text = path.read_bytes().decode(errors="replace")
    return json.JSONDecoder().raw_decode(html.unescape(text[text.index('{"software"') :]))[0]


def assert_sources_recorded(sources, project_directory):
    first, second = sources
    (file,) = first["files"]
    assert file["sha256"] == hashlib.sha256(next(project_directory.glob("*.las")).read_bytes()).hexdigest()
    assert file["path"].endswith("mai é <&> ${X}.las")
    assert (first["date"], first["accuracy"]) == ("2024-05-31T00:00:00", 0.05)
    (adjustment,) = second["adjustments"]
    assert (adjustment["z_offset"], adjustment["transformation"]["accuracy"]) == (0.25, 4)
    assert second["command"].startswith("terrafit update") and second["options"]["z_offset"] == 0.25


@pytest.mark.parametrize("name", ["a.tif", "a.nc", "a.zarr", "a.vrt", "a.bag"])
def test_raster_tags_record_provenance(project_directory, tmp_path, name):
    arguments = ["grid", project_directory / "store", "-o", tmp_path / name, "--to-crs", 26911]
    arguments += ["--tiles", 64] * (name == "a.vrt")
    run_cli(*arguments)
    for path in (tmp_path / name, *tmp_path.glob("a_tiles/*")):
        tags = read_tags(path)
        assert shlex.split(tags["command"]) == ["terrafit", *map(str, arguments)]
        assert tags["software"] == f"terrafit {terrafit.__version__}"
        assert "UTM zone 11N" in json.loads(tags["transformations"])[0]["name"]
        assert_sources_recorded(json.loads(tags["sources"]), project_directory)


def test_table_has_provenance_sidecar(project_directory, tmp_path):
    run_cli(
        "predict",
        project_directory / "store",
        project_directory / "june.csv",
        "-o",
        tmp_path / "a.csv",
        "--max-gap",
        "inf",
    )
    run_cli("blunders", project_directory / "store", "-o", tmp_path / "b.csv")
    for name, command in (("a.csv", "predict"), ("b.csv", "blunders")):
        assert (tmp_path / name).read_text().startswith("x,y,z")
        provenance = json.loads((tmp_path / f"{name}.json").read_text(), parse_constant=pytest.fail)
        assert provenance["command"].startswith(f"terrafit {command}")
        assert_sources_recorded(provenance["sources"], project_directory)


def test_python_records_its_options(project_directory):
    attributes = terrafit.open(project_directory / "store").to_xarray(2, shoal_safe=True).attrs
    assert attributes["command"] == "Python"
    assert json.loads(attributes["options"]) == {"resolution": 2, "shoal_safe": True}


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("https://host/a.laz?X-Amz-Signature=hush&X-Amz-Credential=hush", "https://host/a.laz"),
        ("https:/me:hush@host/a.laz?hush", "https:/host/a.laz"),
        ("--scheduler=tls://me:hu@sh@host:8786", "--scheduler=tls://host:8786"),
        ("s3://key:hu/sh@bucket/tile?.laz", "s3://bucket/tile?.laz"),
        ("s3://bucket/a.laz?Signature=hush", "s3://bucket/a.laz"),
        ("/vsicurl?url=hush", "/vsicurl"),
        ("PG:host=db password='hu sh' user=me", "PG:host=db password=... user=me"),
        ("https://host/june@2x.laz", "https://host/june@2x.laz"),
        ("EPSG:7912@2024.4", "EPSG:7912@2024.4"),
        ("surveys/what?=#1.laz", "surveys/what?=#1.laz"),
    ],
)
def test_credentials_are_redacted(argument, expected):
    assert redact_secrets({"clip": [argument, 1]}) == {"clip": [expected, 1]}
    with record_invocation(["run", argument]):
        assert shlex.split(get_command_line()) == ["terrafit", "run", expected]
    assert get_command_line() is None
