"""Every command, Python call and job table either uses or rejects each setting."""

import inspect
import json
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import geopandas
import numpy as np
import pytest
import shapely
import typer
import xarray as xr
from distributed import Client
from numpy.testing import assert_allclose

import pipeline
import pipeline.api
import terrafit
from pipeline.classification.weights import DEFAULT_WEIGHTS_PATH
from pipeline.cli.app import app
from pipeline.cli.command import SETTINGS_WITHOUT_FLAG
from pipeline.runtime.dask_engine import DaskEngine
from pipeline.settings import FitSettings, Settings, operations
from pipeline.settings.run import ClusterSettings
from terrafit import TerrafitError
from terrafit.xarray_backend import TerrafitBackend
from tests.pipeline import support
from tests.pipeline.support import (
    SOUTH,
    WEST,
    compute_plane,
    reproject_points,
    run_cli,
    sample_randomly,
    write_las,
    write_text,
)

PACKAGE = Path(pipeline.__file__).parent
CRS = "EPSG:32610"
X, Y = WEST + 15, SOUTH + 15


def format_box(low, high):
    return shapely.box(WEST + low, SOUTH + low, WEST + high, SOUTH + high).wkt


# Each scenario contains compatible settings, all with non-default values.
SCENARIOS = [
    {
        "crs": CRS,
        "z_unit": "m",
        "z_offset": 0.01,
        "transform_accuracy": 5.0,
        "columns": "x=x,y=y,z=z,class=code",
        "adjust_lines": "no",
        "input_layer": "points",
        "input_nodata": -99,
        "chunk_size": 5000,
        "classes": "all",
        "soundings": "no",
        "date": "2024-05-31",
        "accuracy": 0.05,
        "priority": 1,
        "water": "none",
        "breaklines": f"LINESTRING ({WEST + 3} {SOUTH + 3}, {WEST + 8} {SOUTH + 3})",
        "coastline": format_box(-5, 60),
        "exclude": format_box(20, 22),
        "keep": format_box(24, 26),
        "contour_lines": "contour_lines.gpkg",
        "height_field": "height",
        "resolution": 2.0,
        "spacing": 3.0,
        "smoothing": 0.5,
        "tension": 0.1,
        "outliers": "keep",
        "tolerance": 0.01,
        "tile_size": 64,
        "bounds": (WEST, SOUTH, WEST + 30, SOUTH + 30),
        "max_gap": 20.0,
        "layers": "elevation,count",
        "to_crs": CRS,
        "clip": format_box(2, 28),
        "tiles": 16,
        "nodata": -1.0,
        "shoal_safe": True,
        "interval": 2.0,
        "base_contour": 0.5,
        "index_every": 2,
        "max_error": 0.1,
        "min_length": 1.0,
        "simplify": 0.1,
        "overwrite": True,
    },
    {
        "classify": "always",
        "model": str(DEFAULT_WEIGHTS_PATH),
        "like": "like.tif",
        "levels": 104,
        "tile_index": format_box(0, 20),
        "as_of": "second",
    },
    {"basis": "scattered", "centres": 30, "placement": "even", "kernel": "gaussian", "polynomial": 2},
    {"minus": "like.tif", "transform_accuracy": 5.0, "align": True, "stable": format_box(0, 30)},
    {"crs": "EPSG:26910", "transform_accuracy": 5.0},  # The limit is read only for a change of datum.
    *(
        {name: value, "as_of": "first"}
        for name, value in {
            "client": "a client",
            "scheduler": "scheduler.json",
            "workers": 2,
            "cluster": {"kind": "local"},
        }.items()
    ),
    {"memory": "64GB", "dashboard": "0", "performance_report": "dask.html", "as_of": "first"},
]
VALUES = {name: value for scenario in reversed(SCENARIOS) for name, value in scenario.items()}


class EntryPoint(NamedTuple):
    """An interface to an operation. `call` takes settings, and raises TerrafitError if it rejects them."""

    accepted: set[str]
    call: Callable[[dict], object]
    unreachable: tuple[str, ...] = ()  # Settings that have no syntax here, or are explicit arguments.


def add_required_settings(operation, settings):
    """Return `settings` with those that `operation` cannot run without."""
    if operation is operations.CONTOURS and "levels" not in settings:
        return {"interval": 1.0} | settings
    return {"minus": "101"} | settings if operation is operations.VOLUME else settings


def run_command(arguments, settings):
    flags = []
    for name, value in settings.items():
        values = () if value is True else value if isinstance(value, tuple) else (value,)
        flags += [f"--{name.replace('_', '-')}", *values]
    result = support.invoke_cli(*arguments, *flags)
    if result.exit_code:
        raise TerrafitError(result.stderr)


def define_command(line):
    arguments = line.split()
    operation = operations.COMMANDS.get(arguments[0])
    return EntryPoint(
        set(operation.names if operation else ()),
        lambda settings: run_command(arguments, add_required_settings(operation, settings)),
        SETTINGS_WITHOUT_FLAG,
    )


def define_method(operation, name, *arguments, **keywords):
    def call(settings):
        method = getattr(terrafit.open("store"), name)
        required = operations.VOLUME if name == "volume" else operation
        return method(*arguments, **keywords, **add_required_settings(required, settings))

    return EntryPoint(set(operation.names), call)


def format_toml(settings):
    return "".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items() if name != "cluster")


def run_job(survey=None, output=None, flags=None, top_level=None):
    Path("job.toml").write_text(
        f"{format_toml(top_level or {})}[[survey]]\ninputs = 'first.las'\n"
        f"[[survey]]\n{format_toml({'name': 'second', 'inputs': 'third.gpkg'} | (survey or {}))}"
        f"[[output]]\n{format_toml(output or {'path': 'out.tif'})}"
    )
    run_command(["run", "job.toml"], flags or {})


def define_job_output(operation, **table):
    return EntryPoint(
        set(operation.names) - {*operations.CLUSTER, "overwrite"},
        lambda settings: run_job(
            {"inputs": "second.las"}, table | add_required_settings(operation, settings)
        ),
        ("cluster",),
    )


def use_defaults(surface, settings):
    """Run the later calls for which `fit` and `open` keep their settings."""
    surface.write("out.tif")
    if settings.keys() & {"interval", "levels"}:
        surface.contours()
    if "max_error" in settings:
        surface.mesh()


def fit_and_use_defaults(settings):
    # A survey is named after its file, and `as_of` names a survey.
    source = shutil.copy("third.gpkg", f"{settings['as_of']}.gpkg") if "as_of" in settings else "third.gpkg"
    use_defaults(terrafit.fit(source, **settings), settings)


REPORT_ARGUMENTS = {"check_points": "third.gpkg", "asprs": 10}
ENTRY_POINTS = {
    **{
        line.split()[0]: define_command(line)
        for line in (
            "demo demo",
            "run third.gpkg -o out.tif",
            "ingest store third.gpkg",
            "fit store --retune",
            "update store third.gpkg --method refit",
            "withdraw store first",
            "grid store -o out.tif",
            "predict store third.gpkg -o out.csv",
            "contours store -o out.gpkg",
            "mesh store -o out.xml",
            "volume store -o out.csv",
            "validate store third.gpkg --asprs 10 -o out.csv",
            "report store third.gpkg --asprs 10 -o out.html",
            "lines store -o out.csv",
            "water store -o out.gpkg",
            "blunders store -o out.csv",
            "classify third.gpkg nad83.las -o classified",
            "info store",
        )
    },
    "terrafit.fit": EntryPoint(set(operations.FIT_SOURCE.names), fit_and_use_defaults),
    "terrafit.open": EntryPoint(
        set(operations.OPEN_STORE.names),
        lambda settings: use_defaults(terrafit.open("store", **settings), settings),
    ),
    "terrafit.classify": EntryPoint(
        set(operations.CLASSIFY_POINTS.names),
        lambda settings: terrafit.classify(["third.gpkg", "nad83.las"], **settings),
    ),
    "Surface.predict": define_method(operations.PREDICT_ARRAYS, "predict", X, Y),
    "Surface.profile": define_method(operations.PROFILE, "profile", [(X, Y), (X + 5, Y)]),
    "Surface.to_xarray": define_method(operations.DATASET, "to_xarray"),
    "Surface.volume": define_method(operations.VOLUME_TABLE, "volume")._replace(unreachable=("clip",)),
    "Surface.contours": define_method(operations.CONTOURS, "contours", output="out.gpkg"),
    "Surface.mesh": define_method(operations.MESH, "mesh", "out.dxf"),
    "Surface.validate": define_method(operations.VALIDATE, "validate", output="out.csv", **REPORT_ARGUMENTS),
    "Surface.update": define_method(operations.UPDATE, "update", "third.gpkg", method="refit"),
    "Surface.withdraw": define_method(operations.WITHDRAW, "withdraw", "first"),
    "Surface.fold": define_method(operations.FIT, "fold"),
    "Surface.write raster": define_method(operations.GRID, "write", "out.tif"),
    "Surface.write contours": define_method(operations.CONTOURS, "write", "out.gpkg"),
    "Surface.write mesh": define_method(operations.MESH, "write", "out.obj"),
    "Surface.write volumes": define_method(operations.VOLUME, "write", "out.csv"),
    "Surface.write report": define_method(operations.REPORT, "write", "out.html", **REPORT_ARGUMENTS),
    "xarray": EntryPoint(
        set(operations.DATASET.names),
        lambda settings: xr.open_dataset("store", engine=TerrafitBackend, **settings),
    ),
    "job flags": EntryPoint(
        set(operations.RUN.names), lambda flags: run_job(flags=flags), SETTINGS_WITHOUT_FLAG
    ),
    "job survey": EntryPoint(set(operations.JOB_SURVEY.names), run_job, ("cluster",)),
    "job raster": define_job_output(operations.GRID, path="out.tif"),
    "job contours": define_job_output(operations.CONTOURS, path="out.gpkg"),
    "job mesh": define_job_output(operations.MESH, path="out.dxf", mesh=True),
    "job volumes": define_job_output(operations.VOLUME, path="out.csv"),
    "job report": define_job_output(operations.REPORT, path="out.html", **REPORT_ARGUMENTS),
}


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("settings")

    def compute_height(u, v):
        return compute_plane(u, v) + np.sin(u / 3) * np.cos(v / 3)

    first, second, third = (sample_randomly(compute_height, 900, 30, 0.01, seed) for seed in range(3))
    surface = terrafit.fit(write_las(directory / "first.las", first), directory / "store")
    surface.update(write_las(directory / "second.las", second)).fold().write(directory / "like.tif")
    geopandas.GeoDataFrame(
        dict(zip("xyz", third.T, strict=True)) | {"code": 2}, geometry=shapely.points(third), crs=CRS
    ).to_file(directory / "third.gpkg", layer="points")
    write_las(directory / "nad83.las", second, crs="EPSG:26910")
    line = shapely.LineString([(WEST + 10, SOUTH + 20), (WEST + 11, SOUTH + 18)])
    geopandas.GeoDataFrame({"height": [104.0]}, geometry=[line], crs=CRS).to_file(
        directory / "contour_lines.gpkg"
    )
    return directory


@pytest.fixture
def enter_copy(template_directory, tmp_path_factory, monkeypatch):
    """Enter a new copy of the template, and return a function that does so again."""

    def enter_new_copy():
        monkeypatch.chdir(
            shutil.copytree(template_directory, tmp_path_factory.mktemp("work"), dirs_exist_ok=True)
        )

    enter_new_copy()
    return enter_new_copy


class DaskRequestedError(Exception):
    """Stops a workflow when it requests a Dask cluster. test_cluster.py covers the later steps."""


@pytest.fixture
def setting_reads(monkeypatch):
    """Record (name, value) for each setting that the pipeline reads outside validation and provenance.

    Provenance and cache keys use `model_dump`, which does not go through `__getattribute__`.
    """
    recorded, names = [], set(Settings.model_fields)
    dump_group, settings_directory = Settings.dump_group, str(PACKAGE / "settings")

    def get_attribute(self, name):
        value = object.__getattribute__(self, name)
        if name in names:
            caller = sys._getframe(1).f_code.co_filename
            if caller.startswith(str(PACKAGE)) and not caller.startswith(settings_directory):
                recorded.append((name, value))
        return value

    def record_group(self, group):
        # The solvers read the fit settings from FitParameters, and a fitted store compares them with its
        # stored values.
        if group is FitSettings and sys._getframe(1).f_code.co_name in ("tune_fit_parameters", "fit_store"):
            recorded.extend((name, getattr(self, name)) for name in group.model_fields)
        return dump_group(self, group)

    def record_connection(settings, _progress):
        recorded.extend((name, getattr(settings, name)) for name in ClusterSettings.model_fields)
        raise DaskRequestedError

    monkeypatch.setattr(Settings, "__getattribute__", get_attribute)
    monkeypatch.setattr(Settings, "dump_group", record_group)
    monkeypatch.setattr(DaskEngine, "open_cluster", record_connection)
    return recorded


def test_tables_cover_every_entry_point_and_setting():
    functions = {
        f"terrafit.{name}": member for name, member in vars(pipeline.api).items() if name in terrafit.__all__
    }
    functions |= {
        f"Surface.{name}": member for name, member in vars(terrafit.Surface).items() if name[0] != "_"
    }
    expected = {
        name
        for name, function in functions.items()
        if inspect.isfunction(function) and function.__code__.co_flags & inspect.CO_VARKEYWORDS
    }
    assert expected | set(typer.main.get_command(app).commands) <= {
        title.split()[0] for title in ENTRY_POINTS
    }
    assert VALUES.keys() == Settings.model_fields.keys()


@pytest.mark.slow
@pytest.mark.parametrize("title", ENTRY_POINTS)
@pytest.mark.usefixtures("skip_figures")
def test_each_accepted_setting_is_read(title, enter_copy, setting_reads, monkeypatch):
    entry_point = ENTRY_POINTS[title]
    if title == "demo":
        monkeypatch.setattr(
            "pipeline.workflows.demo.FILES",
            {"survey.laz": lambda path: write_las(path, sample_randomly(compute_plane, 900, 30))},
        )
    unread = entry_point.accepted - set(entry_point.unreachable)
    for scenario in SCENARIOS:
        requested = {name: value for name, value in scenario.items() if name in entry_point.accepted}
        if not unread & requested.keys():
            continue
        enter_copy()
        setting_reads.clear()
        try:
            with suppress(DaskRequestedError):
                entry_point.call(requested)
        except TerrafitError as error:
            # `fold` has no `retune`, so it refuses a fit setting that differs from the store's.
            if not (title == "Surface.fold" and "froze its" in str(error)):
                raise
        # A job file makes its input paths absolute.
        paths = {name: str(Path(requested[name]).resolve()) for name in {"like", "minus"} & requested.keys()}
        expected = Settings.load(
            **requested | (paths if title.startswith("job ") and title != "job flags" else {})
        )
        unread -= {
            name for name, value in setting_reads if name in requested and value == getattr(expected, name)
        }
    assert not unread


@pytest.mark.parametrize("title", ENTRY_POINTS)
@pytest.mark.usefixtures("enter_copy")
def test_each_unsupported_setting_is_rejected(title):
    entry_point = ENTRY_POINTS[title]
    before = set(Path().iterdir())
    for name in VALUES.keys() - entry_point.accepted - set(entry_point.unreachable):
        # Settings that are valid only in combination are passed together, and the first is rejected.
        extra = {"basis": "scattered"} if name in SCENARIOS[2] else {}
        pattern = "(basis|centres|placement|kernel|polynomial)" if extra else name.replace("_", ".")
        with pytest.raises(TerrafitError, match=f"(The setting |cannot have |No such option: --){pattern}"):
            entry_point.call({name: VALUES[name]} | extra)
    assert set(Path().iterdir()) - {Path("job.toml")} == before


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("grid store -o out.tif --workers 2 --scheduler scheduler.json", "workers"),
        ("grid store -o out.tif --dashboard 0 --scheduler scheduler.json", "dashboard"),
        ("grid store -o out.tif --like like.tif --resolution 2", "resolution"),
        ("contours store -o out.gpkg --levels 104 --index-every 2", "index_every"),
        ("run first.las -o out.tif --height-field height --water auto", "height_field"),
        ("run first.las -o out.tif --model a.npz --classify never", "model"),
        ("update store --water none --date 2024-05-31", "date"),
        ("predict store first.las -o out.csv --resolution 2", "resolution"),
        ("predict store first.las -o out.csv --workers 2", "workers"),
        ("grid store -o out.bag --layers slope", "layers"),
        ("run first.las -o out.bag --nodata 0", "nodata"),
        ("run first.las -o out.tif --basis scattered --tile-size 64", "tile_size"),
        ("run like.tif -o out.tif --classes 9", "classes"),
        ("run first.las -o out.tif --columns x=2,y=1,z=3", "columns"),
        ("predict store first.las -o out.csv --input-layer points", "input_layer"),
        ("validate store --crs EPSG:32610", "crs"),
        ("report store third.gpkg -o out.html --accuracy 0.1", "accuracy"),
    ],
)
@pytest.mark.usefixtures("enter_copy")
def test_setting_disabled_by_other_settings_is_rejected(line, name):
    with pytest.raises(TerrafitError, match=f"The setting {name} .* has no effect"):
        run_command(line.split(), {})


@pytest.mark.usefixtures("enter_copy")
def test_dashboard_is_rejected_with_default_client():
    with Client(processes=False, dashboard_address=None), pytest.raises(TerrafitError, match="has no effect"):
        terrafit.open("store").write("out.tif", dashboard="0")


@pytest.mark.usefixtures("enter_copy")
def test_error_lists_operations_that_accept_the_setting():
    surface = terrafit.open("store")
    with pytest.raises(TerrafitError, match=r"layers .* does not apply to volume\..* applies to run, grid\."):
        surface.write("out.csv", minus=100, layers="slope")
    with pytest.raises(TerrafitError, match="title applies only to a report"):
        surface.write("out.tif", title="North")


@pytest.mark.usefixtures("enter_copy")
def test_a_job_refuses_a_flag_that_no_stage_uses():
    with pytest.raises(TerrafitError, match=r"nodata .* has no effect on job\.toml"):
        run_job(output={"path": "out.gpkg", "interval": 1}, flags={"nodata": 0})
    with pytest.raises(TerrafitError, match=r"nodata .* has no effect on job\.toml"):
        run_job(output={"path": "out.tif", "nodata": -1}, flags={"nodata": 0})
    run_job(
        top_level={"contour_lines": "contour_lines.gpkg", "interval": 1}, flags={"height_field": "height"}
    )


@pytest.mark.usefixtures("enter_copy")
def test_config_file_may_contain_settings_of_other_operations():
    Path("shared.toml").write_text("interval = 1\nresolution = 5\nsoundings = 'no'\n")
    run_cli("volume", "store", "--minus", 100, "--config", "shared.toml")
    surface = terrafit.open("store", resolution=2)
    assert np.diff(surface.to_xarray().x)[0] == 2
    assert np.diff(surface.to_xarray(config="shared.toml").x)[0] == 5
    assert np.diff(surface.to_xarray(3, config="shared.toml").x)[0] == 3


def test_predict_does_not_inherit_crs_argument_of_fit():
    points = sample_randomly(compute_plane, 900, 30)
    surface = terrafit.fit(reproject_points(points, CRS, "EPSG:4326"), crs="EPSG:4326")
    longitude, latitude = reproject_points(np.array([[X, Y]]), CRS, "EPSG:4326")[0]
    assert_allclose(surface.predict(longitude, latitude, crs="EPSG:4326"), compute_plane(15, 15), atol=0.01)
    assert_allclose(surface.predict(X, Y), compute_plane(15, 15), atol=0.01)
    with pytest.raises(TerrafitError, match="has no coordinate system"):
        terrafit.fit(points).predict(X, Y, crs=CRS)


@pytest.mark.usefixtures("enter_copy")
def test_a_small_update_writes_its_performance_report():
    run_cli("update", "store", "third.gpkg", "--method", "shards", "--performance-report", "dask.html")
    assert Path("dask.html").stat().st_size


@pytest.mark.parametrize("write", [write_las, write_text], ids=["las", "csv"])
def test_a_small_ingest_starts_no_dashboard(write, tmp_path):
    source = write(
        tmp_path / ("a.las" if write is write_las else "a.csv"), sample_randomly(compute_plane, 40)
    )
    assert "dashboard" not in run_cli("ingest", tmp_path / "store", source)


@pytest.mark.usefixtures("enter_copy")
def test_the_summary_labels_the_residual_and_gives_heights_only_with_a_range():
    for line in ("update store third.gpkg", "grid store -o count.tif --layers count"):
        cli_output = run_cli(*line.split())
        assert "\nResidual  0." in cli_output and "Accuracy" not in cli_output
        assert "\nZ unit    m, positive up" in cli_output and "Heights" not in cli_output
    assert "\nHeights   10" in run_cli("grid", "store", "-o", "out.tif")


@pytest.mark.parametrize("opening", ["[", "{a = "])
def test_a_deeply_nested_job_file_is_refused(opening, tmp_path):
    (tmp_path / "job.toml").write_text("a = " + opening * 5000)
    with pytest.raises(TerrafitError, match=r"job\.toml nests arrays or tables too deeply"):
        run_command(["run", tmp_path / "job.toml"], {})
