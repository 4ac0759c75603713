"""The store's layout, commits and error handling."""

import gc
import json
import shutil

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import terrafit
from pipeline.change.alignment import shift_survey
from pipeline.products.rasters.gridder import Gridder
from pipeline.runtime.local_engines import InlineEngine
from pipeline.spatial.columns import XY
from pipeline.store import garbage_collection
from pipeline.store.arrays import read_array, write_array
from pipeline.store.store import Store, open_files
from pipeline.store.survey import Shift
from pipeline.surface.lattice import levels
from tests.pipeline.support import (
    GRID,
    SOUTH,
    WEST,
    assert_is_plane,
    compute_plane,
    compute_waves,
    grid_points,
    invoke_cli,
    run_cli,
    sample_regularly,
    write_npy,
)


@pytest.fixture
def store(tmp_path):
    run_cli(
        "ingest",
        tmp_path / "store",
        write_npy(tmp_path / "a.npy", sample_regularly(compute_plane)),
        "--chunk-size",
        10_000,
    )
    return tmp_path / "store"


def run_failing_cli(*arguments):
    result = invoke_cli(*arguments)
    assert result.exit_code == 1
    return result.stderr


def test_zarr_alone_reads_the_points_back(store):
    stored = np.vstack([zarr.open(path, mode="r")[:] for path in store.glob("surveys/*/fitted/*/points")])
    assert_array_equal(stored[np.lexsort(stored[:, XY].T)], sample_regularly(compute_plane))


def test_error_names_missing_chunk(store):
    chunk = min(store.glob("surveys/*/fitted/*/points/c.*"))
    chunk.unlink()
    assert f"{chunk.relative_to(store)} is missing" in run_failing_cli("fit", store)


@pytest.mark.parametrize(
    "pattern", ["surveys/*/fitted/0/points/c.*", "surveys/*/sample/zarr.json", "manifests/*.json"]
)
def test_truncated_file_is_reported_as_damaged(store, pattern):
    path = min(store.glob(pattern))
    path.write_bytes(path.read_bytes()[:40])
    assert "is damaged" in run_failing_cli("fit", store)


def test_a_newer_format_is_refused(store):
    (store / "manifests/2.json").write_text(json.dumps({"version": 99}))
    assert "Upgrade terrafit" in run_failing_cli("info", store)


def test_a_second_writer_is_refused(store):
    with Store.open_for_writing(open_files(store)):
        assert "Another job is writing" in run_failing_cli("fit", store)
    run_cli("fit", store)


def test_conflicting_commit_is_rejected(store):
    first, second = Store.open(store), Store.open(store)
    with Store.open_for_writing(open_files(store)):
        first.commit(first.manifest)
        with pytest.raises(terrafit.TerrafitError, match="Another job changed"):
            second.commit(second.manifest)


def test_non_store_directory_is_not_modified(tmp_path):
    (tmp_path / "other/scratch").mkdir(parents=True)
    path, source = (
        write_npy(tmp_path / name, sample_regularly(compute_plane))
        for name in ("other/scratch/a.npy", "b.npy")
    )
    assert "is not a terrafit store" in run_failing_cli("ingest", tmp_path / "other", source)
    assert path.exists()


def test_the_same_points_are_not_added_twice(store, tmp_path):
    assert "already in the store" in run_cli(
        "ingest", store, write_npy(tmp_path / "b.npy", sample_regularly(compute_plane)[::-1])
    )
    assert json.loads(run_cli("info", store, "--json"))["points"] == 40_000


def test_first_fit_freezes_fit_parameters(store, tmp_path):
    run_cli("fit", store, "--spacing", 2)
    frame = Store.open(store).manifest.frame
    run_cli("ingest", store, write_npy(tmp_path / "b.npy", sample_regularly(compute_waves) - (900, 0, 0)))
    assert "not fitted yet" in run_failing_cli("grid", store, "-o", tmp_path / "a.tif")
    assert "--retune" in run_failing_cli("fit", store, "--spacing", 1)
    run_cli("fit", store)
    assert Store.open(store).manifest.frame == frame
    assert terrafit.open(store).predict(WEST - 850, SOUTH + 50) == pytest.approx(
        compute_waves(50, 50), abs=0.02
    )
    run_cli("fit", store, "--spacing", 1, "--retune")
    assert Store.open(store).manifest.frame.spacing == 1


def test_store_with_different_points_requires_overwrite(tmp_path):
    terrafit.fit(sample_regularly(compute_plane), tmp_path / "store")
    terrafit.fit(sample_regularly(compute_plane), tmp_path / "store")
    with pytest.raises(terrafit.TerrafitError, match="--overwrite"):
        terrafit.fit(sample_regularly(compute_waves), tmp_path / "store")
    assert terrafit.open(tmp_path / "store").predict(WEST + 50.5, SOUTH + 50.5) == pytest.approx(115.15)


@pytest.mark.parametrize("has_changed", [False, True])
def test_an_interrupted_run_resumes_unless_its_input_changed(tmp_path, monkeypatch, has_changed):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    path = write_npy(tmp_path / "a.npy", sample_regularly(compute_waves if has_changed else compute_plane))
    with monkeypatch.context() as patch:
        patch.setattr(Gridder, "plan", raise_interrupt)
        assert invoke_cli("run", path, "-o", tmp_path / "a.tif", *GRID).exit_code != 0
    assert {path.name for path in tmp_path.iterdir()} == {"a.npy", "a.tif.work"}
    if has_changed:
        write_npy(path, sample_regularly(compute_plane))
    else:
        monkeypatch.setattr(levels, "assemble_and_solve", None)
    heights, cli_output = grid_points(path, *GRID, "--verbose")
    assert_is_plane(heights)
    assert ("reading the inputs:" in cli_output) == has_changed
    assert not (tmp_path / "a.tif.work").exists()


def test_a_temporary_store_lasts_as_long_as_its_lazy_arrays():
    surface = terrafit.fit(sample_regularly(compute_plane))
    directory, lazy = surface._store.files.root, surface.to_xarray(1).elevation + 0
    del surface
    gc.collect()
    assert_is_plane(lazy.values)
    del lazy
    gc.collect()
    assert not directory.exists()


@pytest.fixture
def second_survey(store, tmp_path, monkeypatch):
    """Fit the store, add the survey "june" in state 3, and return its directory."""
    monkeypatch.setattr(garbage_collection, "GRACE_SECONDS", 0)
    run_cli("fit", store)
    run_cli(
        "ingest",
        store,
        write_npy(tmp_path / "june.npy", sample_regularly(compute_plane)[::3] + np.array([0.1, 0, 0])),
    )
    return store / Store.open(store).manifest.surveys[-1].folder


def test_a_survey_whose_manifest_is_deleted_is_reported_and_kept(store, second_survey, tmp_path):
    contents = {path: path.read_bytes() for path in second_survey.rglob("*") if path.is_file()}
    (store / "manifests/3.json").unlink()
    assert "The survey 'june' is not part of" in run_cli("info", store)
    # The ingest reuses the deleted manifest's number, and each fit deletes all unreferenced files that it
    # may.
    run_cli("ingest", store, write_npy(tmp_path / "july.npy", sample_regularly(compute_plane)[::5]))
    for _ in range(2):
        assert "The survey 'june' is not part of" in run_cli("fit", store)
    assert contents and {path: path.read_bytes() for path in contents} == contents


def test_deleting_an_orphaned_survey_ends_the_notice(store, second_survey):
    (store / "manifests/3.json").unlink()
    shutil.rmtree(second_survey)
    assert "june" not in run_cli("info", store)


def test_withdrawn_and_uncommitted_surveys_are_freed_without_a_notice(store, second_survey):
    uncommitted = shutil.copytree(second_survey, second_survey.with_name("uncommitted"))
    cli_output = run_cli("withdraw", store, "june") + run_cli("fit", store) + run_cli("fit", store)
    assert "is not part of" not in cli_output
    assert not second_survey.exists() and not uncommitted.exists()


def test_a_failed_job_keeps_the_survey_of_a_deleted_only_manifest(store):
    (store / "manifests/1.json").unlink()
    assert "the manifest that added 'a' is missing" in run_failing_cli("info", store)
    with pytest.raises(terrafit.TerrafitError, match="refused"), Store.open_for_writing(open_files(store)):
        raise terrafit.TerrafitError("refused")
    assert list(store.glob("surveys/*/fitted/0/points/c.*"))


def test_an_unknown_basis_is_refused(store):
    run_cli("fit", store)
    with Store.open_for_writing(open_files(store)) as opened:
        opened.commit(opened.manifest.replace(fit=opened.manifest.fit.replace(basis="b-spline")))
    assert "'b-spline', which is unknown" in run_failing_cli("grid", store, "-o", store.parent / "dem.tif")


def test_an_unknown_attribute_is_copied_with_its_points(store):
    with Store.open_for_writing(open_files(store)) as opened:
        files, (survey,) = opened.files, opened.manifest.surveys
        part = f"{survey.folder}/fitted/0"
        values = (read_array(files, f"{part}/points")[:, :1] * 100 % 60_000).astype(np.uint16)
        write_array(files, f"{part}/confidence", values)
        shift = Shift(x=1, y=2, z=3, z_deviation=0, unchanged=1, onto=survey.id)
        copy = shift_survey(InlineEngine(), files, survey.replace(attributes=["confidence"]), shift)
        opened.commit(opened.manifest.replace(surveys=[copy]))
    run_cli("fit", store)
    (record,) = terrafit.open(store).info["surveys"]
    assert record["attributes"] == ["confidence"]
    stored = zarr.open(store / record["folder"] / "fitted/0/confidence", mode="r")[:]
    assert_array_equal(stored, values, strict=True)
