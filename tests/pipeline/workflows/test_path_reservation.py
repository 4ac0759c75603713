"""No command, job or Python call changes a file that it reads, or writes one path twice."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import geopandas
import laspy
import numpy as np
import pytest
import rasterio
import shapely

import terrafit
from pipeline.store.manifest import Manifest
from tests.pipeline.support import (
    SOUTH,
    WEST,
    compute_waves,
    invoke_cli,
    read_heights,
    run_cli,
    sample_randomly,
    write_las,
    write_text,
)

SURVEY_TEMPLATE = '[[survey]]\nname = "a"\ninputs = "{}"\n'
# Runs the command, and kills it just after the file named in the first argument appears.
KILL_AFTER_RENAME = """
import os, pathlib, signal, sys
from pipeline.cli import main
target, replace = sys.argv.pop(1), pathlib.Path.replace
def replace_and_kill(self, other):
    replace(self, other)
    if other.match(target):
        os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.replace = replace_and_kill
main()
"""


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    points = sample_randomly(compute_waves, 3000, 60, 0.02)
    write_las(directory / "site.laz", points)
    write_text(directory / "points.csv", points)
    write_text(directory / "checks.csv", sample_randomly(compute_waves, 20, 60, seed=1))
    piles = geopandas.GeoSeries([shapely.box(WEST + 10, SOUTH + 10, WEST + 40, SOUTH + 40)], crs="EPSG:32610")
    for name in ("piles.geojson", "piles.shp"):
        piles.to_file(directory / name)
    piles.to_file(directory / "site.gpkg", layer="piles")
    run_cli("run", directory / "site.laz", "-o", directory / "dem.tif", "--store", directory / "store")
    run_cli("grid", directory / "store", "-o", directory / "mosaic.vrt", "--tiles", 64)
    (directory / "link.tif").symlink_to("dem.tif")
    return directory


@pytest.fixture
def site_directory(template_directory, tmp_path, monkeypatch):
    shutil.copytree(template_directory, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_rejected(expected_message, *arguments):
    before = read_tree()
    result = invoke_cli(*arguments)
    assert result.exit_code == 1 and expected_message in result.stderr, result.output
    assert read_tree() == before


def run_job(*flags):
    result = invoke_cli("run", "job.toml", "--json", *flags)
    assert result.exit_code == 0, result.stderr
    summary = json.loads(result.stdout)
    return summary["surveys_read"], [output["path"] for output in summary["outputs"] if output["written"]]


def write_job(inputs, *outputs, top=""):
    Path("job.toml").write_text(
        top + SURVEY_TEMPLATE.format(inputs) + "".join(f"[[output]]\n{output}\n" for output in outputs)
    )


def write_foreign_raster(path, source):
    with rasterio.open(source) as raster, rasterio.open(path, "w", **raster.profile) as copy:
        copy.write(raster.read())


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
@pytest.mark.parametrize(
    "command",
    [
        "run dem.tif -o dem.tif",
        "run dem.tif -o link.tif",
        "run site.laz --like dem.tif -o dem.tif",
        "run site.laz --z-offset dem.tif -o dem.tif",
        "run mosaic.vrt -o mosaic.tif --tiles 32",
        "run site.laz -o x.zarr --store x.zarr",
        "run site.laz -o store/x.tif --store store",
        "run site.laz -o x.tif --tiles 32 --store x_tiles/store",
        "run site.laz -o x.tif --store store --performance-report store/x.html",
        "grid store -o store/tiles/out.tif",
        "grid store --minus dem.tif -o dem.tif",
        "grid store --minus mosaic.vrt -o mosaic.tif --tiles 32",
        "contours store --interval 1 --clip piles.geojson -o piles.geojson",
        "contours store --interval 1 --clip piles.shp -o piles.shp",
        "contours store --interval 1 --clip site.gpkg:piles -o site.gpkg",
        "predict store checks.csv -o checks.csv",
        "validate store checks.csv -o checks.csv",
        "volume store --minus 100 -o store/volumes.csv",
        "lines store -o store/lines.csv",
        "blunders store -o store/blunders.csv",
        "report store -o store/report.html",
        "classify site.laz -o site.laz",
    ],
)
@pytest.mark.usefixtures("site_directory")
def test_overlapping_paths_are_refused(command, flags):
    assert_rejected("overlap", *command.split(), *flags)


@pytest.mark.usefixtures("site_directory")
def test_an_input_inside_a_written_store_is_refused():
    shutil.copy("site.laz", "store/site.laz")
    assert_rejected("overlap", "ingest", "store", "store/site.laz")
    assert_rejected("overlap", "update", "store", "store/site.laz")
    with pytest.raises(terrafit.TerrafitError, match="overlap"):
        terrafit.fit("store/site.laz", "store", overwrite=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda surface: surface.write("dem.tif", minus="dem.tif", overwrite=True),
        lambda surface: surface.write("store/a.csv", minus=100, overwrite=True),
        lambda surface: surface.contours(1, output="piles.shp", clip="piles.shp", overwrite=True),
        lambda surface: surface.validate("checks.csv", output="checks.csv", overwrite=True),
    ],
)
@pytest.mark.usefixtures("site_directory")
def test_python_calls_reject_overlapping_paths(call):
    before = read_tree()
    with pytest.raises(terrafit.TerrafitError, match="overlap"):
        call(terrafit.open("store"))
    assert read_tree() == before


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        ("points.csv", ['path = "points.csv"\nminus = 100']),
        ("*.csv", ['path = "points.csv"\nminus = 100']),
        ("site.laz", ['path = "d.tif"\ntiles = 32', 'path = "d.vrt"\ntiles = 64']),
        ("site.laz", ['path = "a.tif"', 'path = "v.csv"\nminus = "a.tif"']),
        ("site.laz", ['path = "r.html"\ncheck_points = "checks.csv"', 'path = "checks.csv"\nminus = 1']),
    ],
)
@pytest.mark.usefixtures("site_directory")
def test_a_job_with_overlapping_paths_is_refused(inputs, outputs):
    write_job(inputs, *outputs)
    assert_rejected("overlap", "run", "job.toml", "--overwrite")


@pytest.mark.usefixtures("site_directory")
def test_foreign_sidecar_requires_overwrite():
    command = ("volume", "store", "--minus", 100, "-o", "table.csv")
    Path("table.csv.json").write_text("not terrafit's")
    assert_rejected("table.csv.json already exists", *command)
    run_cli(*command, "--overwrite")
    Path("table.csv").unlink()
    run_cli(*command)


@pytest.mark.parametrize("suffix", [".tif", ".nc", ".zarr", ".bag"])
@pytest.mark.usefixtures("site_directory")
def test_directory_search_skips_previous_output_and_rejects_foreign_file(suffix):
    Path("grids").mkdir()
    write_foreign_raster("grids/a.tif", "dem.tif")
    assert_rejected("overlap", "run", "grids", "-o", "grids/a.tif", "--overwrite")
    command = ("run", "grids", "-o", f"grids/out{suffix}", "--overwrite", "--json")
    first, second = (json.loads(invoke_cli(*command).stdout)["points"] for _ in range(2))
    assert first == second == np.isfinite(read_heights("dem.tif")).sum()


@pytest.mark.usefixtures("site_directory")
def test_job_excludes_its_output_raster_from_inputs():
    write_foreign_raster("survey.tif", "dem.tif")
    for name in ("dem.tif", "link.tif"):
        Path(name).unlink()
    write_job("*.tif", 'path = "dem.tif"')
    assert run_job() == (["a"], ["dem.tif"])
    assert run_job() == ([], [])
    write_job("*.tif", 'path = "renamed.tif"')
    assert run_job() == ([], ["renamed.tif"])


@pytest.mark.usefixtures("empty_directory")
def test_job_that_reads_its_output_directory_is_idempotent():
    write_text("points.csv", sample_randomly(compute_waves, 3000, 60, 0.02))
    write_job(".", 'path = "v.csv"\nminus = 100')
    assert run_job() == (["a"], ["v.csv"])
    assert run_job() == ([], [])


@pytest.mark.parametrize(
    ("output", "pattern"),
    [
        ('path = "a.tif"\ntiles = 32', "a_tiles/*.tif"),
        ('path = "a.tif"\ntiles = 32', "a.vrt"),
        ('path = "a.zarr"', "a.zarr/elevation/0.0"),
        ('path = "a.shp"\ninterval = 1', "a.shx"),
        ('path = "a.shp"\ninterval = 1', "a.shp"),
        ('path = "a.csv"\nminus = 100', "a.csv.json"),
    ],
)
@pytest.mark.usefixtures("site_directory")
def test_a_job_restores_any_deleted_file_and_keeps_any_edited_one(output, pattern):
    write_job("site.laz", output)
    expected = run_job()[1]
    (file := min(Path().glob(pattern))).unlink()
    assert run_job() == ([], expected) and file.exists()
    file.write_text("edited")
    assert_rejected("--overwrite", "run", "job.toml")


@pytest.mark.usefixtures("site_directory")
def test_a_sidecar_from_a_viewer_does_not_outdate_a_jobs_output():
    write_job("site.laz", 'path = "a.tif"', 'path = "a.shp"\ninterval = 1')
    run_job()
    for name in ("a.tif.aux.xml", "a.qix"):
        Path(name).write_text("statistics")
    assert run_job() == ([], [])


@pytest.mark.usefixtures("site_directory")
def test_a_store_with_the_scratch_name_is_kept():
    Path("store").rename("a.tif.work")
    assert_rejected("holds a store", "run", "points.csv", "-o", "a.tif", "--overwrite")


@pytest.mark.usefixtures("site_directory")
def test_points_copied_over_a_jobs_table_are_not_replaced():
    Path("in").mkdir()
    shutil.copy("points.csv", "in")
    write_job("in", 'path = "in/v.csv"\nminus = 100')
    run_job()
    shutil.copy("checks.csv", "in/v.csv")
    assert_rejected("overlap", "run", "job.toml", "--overwrite")


@pytest.mark.usefixtures("site_directory")
def test_an_input_tile_that_terrafit_wrote_is_not_replaced():
    tile = min(Path("mosaic_tiles").iterdir())
    assert_rejected("overlap", "run", "mosaic_tiles", "-o", tile, "--overwrite")


@pytest.mark.usefixtures("site_directory")
def test_a_file_added_to_a_jobs_zarr_is_kept():
    write_job("site.laz", 'path = "a.zarr"')
    run_job()
    Path("a.zarr/notes.txt").write_text("notes")
    write_job("site.laz", 'path = "a.zarr"\nresolution = 2')
    assert_rejected("--overwrite", "run", "job.toml")


@pytest.mark.usefixtures("site_directory")
def test_a_job_does_not_depend_on_the_working_directory(monkeypatch):
    write_job("*.laz", 'path = "a.tif"\nminus = "dem.tif"', top='exclude = "piles.shp"\n')
    Path("site [1]").mkdir()
    for path in (*Path().glob("piles.*"), "site.laz", "job.toml"):
        shutil.move(path, "site [1]")
    result = invoke_cli("run", "site [1]/job.toml")
    assert result.exit_code == 1 and "site [1]/dem.tif" in result.stderr
    shutil.move("dem.tif", "site [1]")
    run_cli("run", "site [1]/job.toml")
    monkeypatch.chdir("site [1]")
    assert run_job() == ([], [])


@pytest.mark.usefixtures("site_directory")
def test_a_job_replaces_its_own_performance_report():
    write_job("site.laz", 'path = "a.tif"', top='performance_report = "dask.html"\n')
    run_job()
    assert run_job() == ([], [])


@pytest.mark.usefixtures("site_directory")
def test_a_dangling_link_needs_overwrite_and_a_tilde_is_expanded(monkeypatch):
    Path("a.tif").symlink_to("absent.tif")
    assert_rejected("already exists", "grid", "store", "-o", "a.tif")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    run_cli("contours", "store", "--interval", 1, "-o", "~/lines.gpkg")
    assert Path("lines.gpkg").exists()


def kill_after_rename(pattern, *arguments):
    process = subprocess.run([sys.executable, "-c", KILL_AFTER_RENAME, pattern, *arguments], check=False)
    assert process.returncode == -signal.SIGKILL
    assert list(Path().rglob(".*terrafit*"))


@pytest.mark.slow
@pytest.mark.usefixtures("site_directory")
def test_killed_job_completes_on_rerun():
    write_job("site.laz", 'path = "a.tif"\ntiles = 32', 'path = "a.csv"\nminus = 100')
    kill_after_rename("a_tiles", "run", "job.toml")
    kill_after_rename("a.csv", "run", "job.toml")
    assert run_job() == ([], ["a.csv"])
    assert not list(Path().rglob(".*terrafit*"))


@pytest.mark.usefixtures("site_directory")
def test_a_file_that_was_edited_after_a_kill_is_kept():
    kill_after_rename("a.tif", "grid", "store", "-o", "a.tif")
    Path("a.tif").write_text("edited")
    assert_rejected("already exists", "grid", "store", "-o", "a.tif")


@pytest.mark.parametrize("output", ["classified", "raw/classified"])
@pytest.mark.usefixtures("empty_directory")
def test_killed_classification_completes_on_rerun(output):
    Path("raw").mkdir()
    for seed in range(3):
        write_las(f"raw/{seed}.laz", sample_randomly(compute_waves, 1000, 60, 0.02, seed))
    kill_after_rename("classified/*.laz", "classify", "raw", "-o", output)
    run_cli("classify", "raw", "-o", output)
    assert [len(laspy.read(path)) for path in Path(output).iterdir()] == [1000] * 3
    assert not list(Path().rglob(".*"))


def test_a_record_refuses_a_key_that_is_not_a_field():
    with pytest.raises(TypeError, match="surveyz"):
        Manifest().replace(surveyz=[])
