"""The manual's examples run, the walkthroughs' numbers are correct, links resolve, and the reference is
current.

Blocks marked `sh` or `python` run in order, in a directory of synthetic files. Other blocks need resources
that the tests lack.
"""

import csv
import json
import re
import runpy
import shutil
from pathlib import Path
from typing import Unpack, get_type_hints

import geopandas
import numpy as np
import pytest
import rasterio
import shapely

from pipeline.products.demo import compilation, dredging, drone, stockyard
from pipeline.settings import keywords
from pipeline.spatial.columns import Z
from tests.examples import extract_examples, run_commands
from tests.pipeline.support import (
    compute_waves,
    grid_points,
    run_cli,
    sample_randomly,
    write_las,
    write_npy,
    write_text,
)

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WALKTHROUGHS = ROOT / "docs/walkthroughs"
DEMO_COMMAND = "terrafit demo demo\n"


def run_examples(page, skipped_prefix=""):
    """Run the examples in `page`, omitting `skipped_prefix` from each block. Return the joined output."""
    namespace, outputs = {}, []
    for language, code in extract_examples(page):
        if language == "python":
            exec(code, namespace)
        else:
            outputs.append(run_commands(code.removeprefix(skipped_prefix)))
    return "".join(outputs)


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    write_las(directory / "survey.laz", sample_randomly(compute_waves, 10_000, noise=0.03))
    write_las(
        directory / "june.laz", sample_randomly(lambda u, v: compute_waves(u, v) + 1, 400, 20, 0.03, seed=1)
    )
    write_text(directory / "checks.csv", sample_randomly(compute_waves, 50, noise=0.01, seed=2))
    write_npy(
        directory / "centres.npy", np.ascontiguousarray(sample_randomly(compute_waves, 100, seed=3)[:, :2])
    )
    run_cli("ingest", directory / "store", directory / "survey.laz")
    run_cli("fit", directory / "store")
    return directory


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_examples(page)], ids=lambda page: page.stem
)
def test_examples_run(page, example_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "work"))
    run_examples(page)


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    run_cli("demo", directory)
    return directory


@pytest.fixture
def run_walkthrough(demo_directory, tmp_path, monkeypatch):
    """Return a function that runs a walkthrough in a copy of `demo_directory`."""
    shutil.copytree(demo_directory, tmp_path / "demo")
    monkeypatch.chdir(tmp_path)
    return lambda name: run_examples(WALKTHROUGHS / f"{name}.md", DEMO_COMMAND)


def read_site_band(path, site, band=1):
    """Return the cell centres' x and y relative to the corner of `site`, and the values of `band`."""
    with rasterio.open(path) as raster:
        x, y = np.reshape(raster.xy(*np.indices(raster.shape)), (2, *raster.shape))
        return x - site.west, y - site.south, raster.read(band)


def read_csv_column(path, name):
    with Path(path).open(encoding="utf-8-sig") as table:
        return {row["name"]: float(row[name]) for row in csv.DictReader(table)}


def compute_rms(errors):
    return np.sqrt(np.nanmean(errors**2))


@pytest.mark.slow
def test_the_drone_walkthrough(run_walkthrough):
    run_walkthrough("drone")
    x, y, heights = read_site_band("terrain.tif", drone.SITE)
    assert (
        np.isfinite(heights).mean() > 0.99 and compute_rms(heights - drone.compute_ground_height(x, y)) < 0.05
    )
    pond = heights[drone.compute_pond_distance(x, y) < -2]
    assert np.ptp(pond) < 0.001 and pond[0] == pytest.approx(drone.POND_LEVEL, abs=0.1)
    assert np.nanmax(read_site_band("canopy.tif", drone.SITE, 2)[2]) == pytest.approx(22, abs=1.5)
    result = json.loads(run_commands("terrafit validate farm checks.csv --asprs 5 --json"))
    assert [standard["passed"] for standard in result["standards"]] == [True]


@pytest.mark.slow
def test_the_stockpile_walkthrough(run_walkthrough):
    run_walkthrough("stockpile")
    x, y = np.meshgrid(np.arange(0.25, 130, 0.5), np.arange(0.25, 80, 0.5))
    stock = {name: stockyard.compute_pile_height(name, "june", x, y).sum() / 4 for name in stockyard.PILES}
    assert read_csv_column("stock.csv", "net") == pytest.approx(stock, rel=0.015)
    stock = {name: stockyard.compute_pile_height(name, "january", x, y).sum() / 4 for name in stockyard.PILES}
    assert read_csv_column("january.csv", "net") == pytest.approx(stock, rel=0.005)
    assert read_csv_column("moved.csv", "net") == pytest.approx(
        {"Gravel": 1280, "Sand": -1380, "Crushed rock": 0}, abs=8
    )


@pytest.mark.slow
def test_the_dredging_walkthrough_and_its_job_file(run_walkthrough):
    run_walkthrough("dredging")
    command_volumes = read_csv_column("dredged.csv", "cut")
    assert sum(command_volumes.values()) == pytest.approx(14_700, abs=100)
    estimate = run_commands("terrafit volume channel --as-of before --minus 10 --clip channel.gpkg --json")
    assert sum(section["fill"] for section in json.loads(estimate)) == pytest.approx(11_100, abs=100)
    boulder = shapely.Point(np.add(dredging.BOULDER_XY, dredging.SITE[:2]))
    assert geopandas.read_file("depths.gpkg").within(boulder.buffer(5)).sum() == 1
    x, y, heights = read_site_band("after.bag", dredging.SITE)
    is_near = np.hypot(x - dredging.BOULDER_XY[0], y - dredging.BOULDER_XY[1]) < 5
    assert heights[is_near].max() == pytest.approx(-9.3, abs=0.15)

    run_cli("run", shutil.copy(ROOT / "configs/dredging_job.toml", "."), "--overwrite")
    assert read_csv_column("dredged.csv", "cut") == pytest.approx(command_volumes, rel=0.001)
    assert read_csv_column("remaining.csv", "fill") == {
        "West reach": pytest.approx(0, abs=0.1),
        "East reach": pytest.approx(4, abs=2),
    }


@pytest.mark.slow
def test_the_compilation_walkthrough(run_walkthrough, monkeypatch):
    # The report's figures are not checked here, and at full size its trial fits take half of the time.
    monkeypatch.setattr("pipeline.products.validation.cross_validation.WINDOW_COUNT", 2)
    monkeypatch.setattr("pipeline.workflows.report.MAX_EPOCH_PAIRS", 1)
    monkeypatch.setattr("pipeline.workflows.report.MAP_CELL_COUNT", 100)
    assert "bay.tif was already up to date" in run_walkthrough("compilation")
    page = (WALKTHROUGHS / "compilation.md").read_text(encoding="utf-8")
    assert Path("bay.toml").read_text(encoding="utf-8") in page
    x, y, heights = read_site_band("bay.tif", compilation.SITE)
    errors, surveys = (
        heights - compilation.compute_ground_height(x, y),
        read_site_band("bay.tif", compilation.SITE, 3)[2],
    )
    assert np.isfinite(heights).mean() > 0.97
    # The regional grid, the single-beam lines, the LiDAR and the multibeam, in order of date.
    for survey_id, limit in enumerate([1, 0.3, 0.1, 0.1], 1):
        assert compute_rms(errors[surveys == survey_id]) < limit


def test_bathymetry_config_keeps_isolated_shoal(tmp_path):
    soundings = sample_randomly(lambda u, _v: 20 + 0.01 * u, 5000, noise=0.05)
    soundings[0, Z] = 4
    source = write_text(tmp_path / "a.csv", soundings, "x,y,depth")
    depths, _ = grid_points(source, "--config", ROOT / "configs/bathymetry.toml")
    assert np.nanmin(depths) == pytest.approx(4, abs=0.001)


@pytest.mark.parametrize("page", [*PAGES, *sorted(WALKTHROUGHS.glob("*.md"))], ids=lambda page: page.stem)
def test_links_resolve_to_files_and_headings(page):
    def is_valid_link(name, anchor):
        target = page.parent / (name or page.name)
        if not (anchor and target.is_file()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
        return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not is_valid_link(*link)] == []


def test_the_keyword_types_are_current():
    script = runpy.run_path(str(ROOT / "docs/write_keywords.py"))
    expected = script["format_module"]()
    assert script["MODULE"].read_text(encoding="utf-8") == expected, "Run docs/write_keywords.py"
    for class_name, (function, _) in script["CALLS"].items():
        assert get_type_hints(function)["settings"] == Unpack[getattr(keywords, class_name)]


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/write_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["format_reference"](), (
        "Run docs/write_reference.py"
    )
