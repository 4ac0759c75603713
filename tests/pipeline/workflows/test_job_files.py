"""A job file gives the same outputs as separate commands, and a rerun repeats only the changed steps."""

import json
import shutil
from pathlib import Path

import geopandas
import numpy as np
import pytest
import shapely
from numpy.testing import assert_allclose

import terrafit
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

JOB_TEMPLATE = """
resolution = 1
{top}

[[survey]]
inputs = "january.laz"
date = 2024-01-15

{surveys}

[[output]]
path = "dem.tif"

[[output]]
path = "lines.gpkg"
interval = {interval}
"""
JUNE_SURVEY = '[[survey]]\ninputs = ["june.laz"]\ndate = 2024-06-01\nz-offset = 1\n'


def compute_pile_surface(u, v):
    return compute_waves(u, v) + np.maximum(4 - np.hypot(u - 30, v - 30) / 3, 0)


class JobSite:
    def __init__(self, directory):
        self.directory, self.path = directory, directory / "site.toml"
        write_las(directory / "january.laz", sample_randomly(compute_waves, 8000, noise=0.02))
        write_las(directory / "june.laz", sample_randomly(compute_pile_surface, 4000, 60, 0.02, 1))

    def write(self, top="", surveys=JUNE_SURVEY, interval=2):
        self.path.write_text(JOB_TEMPLATE.format(top=top, surveys=surveys, interval=interval))
        return self.path

    def run(self, *flags, **parts):
        """Return the surveys that were read and the outputs that were written."""
        result = invoke_cli("run", self.write(**parts), "--json", *flags)
        assert result.exit_code == 0, result.stderr
        self.summary = json.loads(result.stdout)
        return self.summary["surveys_read"], [
            Path(output["path"]).name for output in self.summary["outputs"] if output["written"]
        ]

    def predict_height(self, u, v):
        return float(terrafit.open(self.directory / "site.store").predict(WEST + u, SOUTH + v))


@pytest.fixture
def site(tmp_path):
    return JobSite(tmp_path)


ALL_OUTPUTS = ["dem.tif", "lines.gpkg"]


def test_job_matches_separate_commands(site, tmp_path):
    assert site.run() == (["january", "june"], ALL_OUTPUTS)
    run_cli("ingest", tmp_path / "s", tmp_path / "january.laz", "--date", "2024-01-15")
    run_cli("ingest", tmp_path / "s", tmp_path / "june.laz", "--date", "2024-06-01", "--z-offset", 1)
    run_cli("fit", tmp_path / "s", "--resolution", 1)
    run_cli("grid", tmp_path / "s", "-o", tmp_path / "by_hand.tif")
    assert_allclose(
        read_heights(tmp_path / "dem.tif"), read_heights(tmp_path / "by_hand.tif"), rtol=0, atol=1e-4
    )


def test_rerun_repeats_only_changed_steps(site, tmp_path):
    site.run(surveys="")
    assert site.run(surveys="") == ([], [])
    assert site.run() == (["june"], ALL_OUTPUTS)
    assert site.predict_height(30, 45) == pytest.approx(compute_waves(30, 45) + 1, abs=0.05)
    assert site.run(interval=1) == ([], ["lines.gpkg"])
    (tmp_path / "dem.tif").unlink()
    assert site.run(interval=1) == ([], ["dem.tif"])
    write_las(tmp_path / "june.laz", sample_randomly(lambda u, v: compute_waves(u, v) + 2, 4000, 60, 0.02, 1))
    assert site.run() == (["june"], ALL_OUTPUTS)
    assert site.predict_height(30, 45) == pytest.approx(compute_waves(30, 45) + 3, abs=0.05)
    assert site.run(surveys=JUNE_SURVEY.replace("2024", "2023")) == ([], ALL_OUTPUTS)
    assert site.predict_height(30, 45) == pytest.approx(compute_waves(30, 45), abs=0.05)
    assert site.run(surveys="", top="smoothing = 1") == ([], ALL_OUTPUTS)
    assert (
        [survey["name"] for survey in site.summary["surveys"]],
        site.summary["settings"]["smoothing"],
    ) == (
        ["january"],
        1,
    )


def test_changed_polygon_file_is_detected(site, tmp_path):
    def run_with_pond(west):
        polygon = shapely.force_3d(
            shapely.box(WEST + west, SOUTH + 70, WEST + west + 15, SOUTH + 85), 108 + west / 4
        )
        geopandas.GeoSeries([polygon], crs="EPSG:32610").to_file(tmp_path / "pond.gpkg")
        return site.run(top='water = "pond.gpkg"', surveys="")

    run_with_pond(4)
    assert site.predict_height(12, 77) == pytest.approx(109)
    assert run_with_pond(24) == ([], ALL_OUTPUTS)
    assert (site.predict_height(12, 77), site.predict_height(32, 77)) == pytest.approx(
        (compute_waves(12, 77), 114), abs=0.05
    )
    site.run(surveys="")
    assert site.predict_height(32, 77) == pytest.approx(compute_waves(32, 77), abs=0.05)


@pytest.mark.usefixtures("skip_figures")
@pytest.mark.parametrize("check_points", ["checks", "checks/*.csv"])
def test_report_is_rewritten_when_check_point_directory_changes(site, tmp_path, check_points):
    (tmp_path / "checks").mkdir()
    report = f'[[output]]\npath = "report.html"\ncheck_points = "{check_points}"'
    for seed, expected in enumerate((["report.html", *ALL_OUTPUTS], ["report.html"])):
        write_text(tmp_path / f"checks/{seed}.csv", sample_randomly(compute_waves, 10, seed=seed + 5))
        assert site.run(surveys=report)[1] == expected


def test_job_preserves_edited_outputs_and_foreign_surveys(site, tmp_path):
    site.run(surveys="")
    (tmp_path / "dem.tif").write_text("edited by hand")
    assert "--overwrite" in invoke_cli("run", site.path).stderr
    run_cli("update", tmp_path / "site.store", tmp_path / "june.laz", "--name", "extra")
    assert "'extra'" in invoke_cli("run", site.path, "--overwrite").stderr
    assert (tmp_path / "dem.tif").read_text() == "edited by hand"


def test_job_rejects_foreign_survey_with_matching_name(site, tmp_path):
    site.run()
    run_cli("withdraw", tmp_path / "site.store", "june")
    write_las(
        tmp_path / "other.laz", sample_randomly(lambda u, v: compute_waves(u, v) + 2, 4000, 60, 0.02, 2)
    )
    run_cli("update", tmp_path / "site.store", tmp_path / "other.laz", "--name", "june")
    assert "holds 'june'" in invoke_cli("run", site.path).stderr
    assert site.predict_height(30, 45) == pytest.approx(compute_waves(30, 45) + 2, abs=0.05)
    site.run("--overwrite")
    assert site.predict_height(30, 45) == pytest.approx(compute_waves(30, 45) + 1, abs=0.05)


@pytest.mark.parametrize(
    ("parts", "expected_message"),
    [
        ({"surveys": JUNE_SURVEY + "smoothing = 1"}, "goes at the top"),
        ({"surveys": JUNE_SURVEY.replace("june", "july")}, "july.laz"),
        ({"surveys": JUNE_SURVEY + 'name = "january"'}, "its own name"),
        ({"surveys": '[[output]]\npath = "a.csv"'}, "needs a base"),
        ({"surveys": '[[output]]\npath = "a.png"'}, "a.png"),
        ({"surveys": '[[output]]\npath = "a.tif"\nclip = "sight.gpkg"'}, "sight.gpkg"),
        ({"top": "resolutoin = 2"}, "resolutoin"),
    ],
)
def test_invalid_job_is_rejected_before_any_work(site, tmp_path, parts, expected_message):
    result = invoke_cli("run", site.write(**parts))
    assert result.exit_code == 1 and expected_message in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"january.laz", "june.laz", "site.toml"}


@pytest.mark.usefixtures("site")
def test_the_shipped_stockpile_job(tmp_path):
    write_las(
        tmp_path / "june.laz",
        sample_randomly(lambda u, v: compute_pile_surface(u, v) + 0.1, 8000, 100, 0.02, 1),
    )
    piles = geopandas.GeoSeries([shapely.Point(WEST + 30, SOUTH + 30).buffer(14)], crs="EPSG:32610")
    piles.to_file(tmp_path / "piles.gpkg")
    job = shutil.copy(Path(__file__).parents[3] / "configs/stockpile_job.toml", tmp_path)
    outputs = json.loads(invoke_cli("run", job, "--json").stdout)["outputs"]
    assert outputs[-1]["result"][0]["net"] == pytest.approx(np.pi / 3 * 12**2 * 4, rel=0.02)
    assert "yard.tif was already up to date" in run_cli("run", job)
