"""The command line, its settings, and the equivalent Python calls."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose

import terrafit
from pipeline.settings import Settings
from pipeline.settings.job import read_job
from pipeline.workflows.write import get_output_operation
from tests.pipeline.support import (
    GRID,
    SOUTH,
    WEST,
    assert_is_plane,
    compute_plane,
    get_cli_error,
    grid_points,
    read_heights,
    run_cli,
    sample_regularly,
    write_npy,
)


@pytest.fixture
def npy_path(tmp_path):
    return write_npy(tmp_path / "a.npy", sample_regularly(compute_plane))


def test_demo_writes_raster_and_hillshade(tmp_path):
    run_cli("demo", tmp_path)
    heights, image = read_heights(tmp_path / "dem.tif"), imread(tmp_path / "hillshade.png")
    assert np.isfinite(heights).mean() > 0.99
    assert image.shape[:2] == heights.shape and image[..., :3].std() > 0.05


def test_ingest_fit_grid_and_predict_as_separate_commands(npy_path, tmp_path):
    store = tmp_path / "store"
    run_cli("ingest", store, npy_path, "--name", "spring", "--crs", "EPSG:32610")
    run_cli("fit", store, "--resolution", 1)
    run_cli("grid", store, "-o", tmp_path / "a.tif")
    run_cli(
        "predict",
        store,
        write_npy(tmp_path / "at.npy", sample_regularly(compute_plane)[::-97, :2]),
        "-o",
        tmp_path / "at.csv",
    )
    assert_is_plane(read_heights(tmp_path / "a.tif"))
    assert_allclose(
        np.loadtxt(tmp_path / "at.csv", delimiter=",", skiprows=1),
        sample_regularly(compute_plane)[::-97],
        rtol=1e-9,
    )
    info = json.loads(run_cli("info", store, "--json"))
    assert (info["points"], info["surveys"][0]["name"], info["crs"][:10]) == (40_000, "spring", "EPSG:32610")


def test_non_interactive_run_prints_plain_text_and_summary(npy_path):
    _, cli_output = grid_points(npy_path, "--spacing", 2, "--smoothing", 0.5, "--tension", 0.25, "--verbose")
    assert "\x1b" not in cli_output and "Stage 1 of 4, reading the inputs: 1 of 1 task" in cli_output
    parts = (
        "40,000 used",
        "200 x 200 cells of 0.5",
        "spacing 2, smoothing 0.5, tension 0.25",
        "RMS from all the fitted points",
        "seconds",
    )
    assert [part for part in parts if part not in cli_output] == []
    # The exact range is 100.075 to 129.925.
    assert re.search(r"Heights   100\.0[78] to 129\.9[23]", cli_output)


def test_the_help_puts_each_option_under_its_heading():
    sections = {part.partition(":")[0]: part for part in run_cli("run", "--help").split("\n\n")}
    assert "--smoothing" in sections["Tuning the fit"] and "--workers" in sections["Where it runs"]


def test_existing_output_requires_overwrite(npy_path):
    npy_path.with_suffix(".tif").write_text("precious")
    assert "--overwrite" in get_cli_error(npy_path)
    assert npy_path.with_suffix(".tif").read_text() == "precious"
    assert_is_plane(grid_points(npy_path, "--overwrite", *GRID)[0])


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--resolution", -1], "resolution"),
        (["--resolution", "nan"], "resolution"),
        (["--resolution", 1e-9], "too many"),
        (["--spacing", 1e-4], "--spacing"),
        (["--bounds", 9, 0, 0, 9], "west < east"),
        (["--max-gap", "wide"], "for max_gap (--max-gap): it takes a number."),
        (["--classify", "yes"], "it takes 'auto', 'always' or 'never'."),
        (["--tile-size", 32], "it must be at least 64."),
        (["--memory", "lots"], "it takes a size such as 4GB."),
        (["--layers", "colour"], "colour"),
        (["--crs", "EPSG:0"], "EPSG:0"),
        (["--config", "missing.toml"], "missing.toml"),
    ],
)
def test_error_names_invalid_setting(npy_path, flags, expected_message):
    assert expected_message in get_cli_error(npy_path, *flags)


@pytest.mark.parametrize("corrupt", [lambda data: data[:-9], lambda _: b"", lambda _: b"x,y,z\n1,2,3\n"])
def test_a_damaged_npy_is_refused(npy_path, corrupt):
    npy_path.write_bytes(corrupt(npy_path.read_bytes()))
    assert "a.npy is truncated, or is not" in get_cli_error(npy_path)


def test_an_array_of_the_wrong_shape_is_refused(npy_path):
    assert "(3, 40000)" in get_cli_error(write_npy(npy_path, sample_regularly(compute_plane).T))


def test_flags_override_config_file(npy_path, tmp_path):
    (tmp_path / "a.toml").write_bytes(b"\xef\xbb\xbfresolution = 5\r\nmax-gap = inf\r\n")
    heights, cli_output = grid_points(npy_path, "--config", tmp_path / "a.toml", "--resolution", 10)
    assert heights.shape == (10, 10) and "max gap inf" in cli_output
    (tmp_path / "a.toml").write_text("resolutoin = 5")
    assert "no setting called 'resolutoin'" in get_cli_error(npy_path, "--config", tmp_path / "a.toml")


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[3].glob("configs/*.toml")), ids=lambda path: path.name
)
def test_the_shipped_configs_load(path, tmp_path):
    (tmp_path / "separation.tif").touch()  # The dredging job refers to this file.
    path = Path(shutil.copy(path, tmp_path))
    if path.stem.endswith("_job"):
        settings = read_job(path, Settings.load(), None, (), get_output_operation).settings
    else:
        settings = Settings.load(path)
    assert settings.model_fields_set


def test_predict_preserves_shape_and_returns_nan_for_non_finite_xy():
    surface = terrafit.fit(sample_regularly(compute_plane))
    assert surface.predict(WEST + 50.5, SOUTH + 50.5).shape == ()
    assert surface.predict([], []).shape == (0,)
    heights = surface.predict([[WEST, np.nan], [np.inf, WEST + 1e7]], SOUTH, max_gap=np.inf)
    assert_allclose(heights, [[100, np.nan], [np.nan, 100 + 2e6]])
    with pytest.raises(terrafit.TerrafitError, match="one shape"):
        surface.predict([1, 2], [1, 2, 3])
