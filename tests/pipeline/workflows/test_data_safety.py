"""User errors and faults do not lose a survey or a finished fit, and corruption is detected."""

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import terrafit
from pipeline.spatial.columns import X, Y, Z
from pipeline.store import history
from pipeline.store.keys import SOLVER_VERSION
from pipeline.store.store import Store, open_files
from pipeline.surface.lattice import levels
from pipeline.surface.lattice import summaries as summary
from pipeline.surface.lattice.stored_tiles import StoredTiles
from pipeline.surface.shards import stored_packs as packs
from tests.pipeline.servers import SMALL_TILES, TERRAFIT
from tests.pipeline.support import (
    SOUTH,
    WEST,
    compute_waves,
    get_cli_error,
    invoke_cli,
    read_heights,
    run_cli,
    sample_randomly,
    to_local_xy,
    write_las,
)

POINTS = sample_randomly(compute_waves, 10_000, noise=0.03)
QUERY_XY = POINTS[:2000, X], POINTS[:2000, Y]


def make_patch(seed, count=100, side=10, z_offset=0.3):
    corner = np.random.default_rng(seed).random(2) * (100 - side)
    points = sample_randomly(lambda u, _v: 0 * u, count, side, 0.03, seed) + np.append(corner, z_offset)
    points[:, Z] += compute_waves(*to_local_xy(points))
    return points


def test_overwriting_never_loses_an_added_survey(tmp_path):
    run = ("run", write_las(tmp_path / "a.laz", POINTS), "-o", tmp_path / "a.tif", "--store", tmp_path / "s")
    run_cli(*run)
    run_cli(*run, "--overwrite", "--smoothing", 1)
    run_cli("update", tmp_path / "s", write_las(tmp_path / "june.laz", make_patch(1)))
    result = invoke_cli(*run, "--overwrite")
    assert result.exit_code == 1 and "'june'" in result.stderr
    with pytest.raises(terrafit.TerrafitError, match="'june'"):
        terrafit.fit(POINTS, tmp_path / "s", overwrite=True)
    assert [survey["name"] for survey in terrafit.open(tmp_path / "s").info["surveys"]] == ["a", "june"]


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (("--clip", "sight.gpkg"), "sight.gpkg"),
        (("--like", "other.tif"), "other.tif"),
        (("--to-crs", "EPSG:999999"), "999999"),
        (("--clip", "POLYGON ((0 0, 1 0, 1 1, 0 0))"), "miss the points"),
    ],
)
def test_output_settings_are_validated_before_the_fit(tmp_path, monkeypatch, flags, expected_message):
    monkeypatch.setattr(levels, "assemble_and_solve", None)
    assert expected_message in get_cli_error(write_las(tmp_path / "a.laz", POINTS), *flags)


@pytest.mark.parametrize("suffix", [".tif", ".nc", ".zarr"])
def test_run_resumes_after_raster_write_fails(tmp_path, monkeypatch, suffix):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    source, output = write_las(tmp_path / "a.laz", POINTS[:4000]), tmp_path / f"a{suffix}"
    command = ["run", str(source), "-o", str(output), "--resolution", "0.1", "--spacing", "2"]
    command += ["--layers", "elevation"]
    run_cli(*command[:3], tmp_path / f"whole{suffix}", *command[4:])  # This also compiles the kernels.
    failed = subprocess.run([*TERRAFIT, *command], preexec_fn=limit_file_size, capture_output=True, text=True)
    assert failed.returncode == 1 and "Traceback" not in failed.stderr and not output.exists()
    assert f"Cannot write {output}" in failed.stderr
    monkeypatch.setattr(levels, "assemble_and_solve", None)
    assert "reading the inputs" not in run_cli(*command, "--verbose")
    assert output.exists() and not Path(f"{output}.work").exists()


@pytest.mark.parametrize(
    "pattern", ["manifests/*.json", "surveys/*/fitted/0/points/c.0.0", "tiles/*/*/c.0.0"]
)
def test_truncated_work_files_are_recomputed(tmp_path, monkeypatch, pattern):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    source = write_las(tmp_path / "a.laz", POINTS)
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.workflows.run.write_raster", raise_interrupt)
        invoke_cli("run", source, "-o", tmp_path / "stopped.tif")
    work = shutil.copytree(tmp_path / "stopped.tif.work", tmp_path / "a.tif.work")
    max(work.glob(pattern)).write_bytes(b"")
    for name in ("a.tif", "stopped.tif"):
        run_cli("run", source, "-o", tmp_path / name)
    assert_allclose(
        read_heights(tmp_path / "a.tif"), read_heights(tmp_path / "stopped.tif"), rtol=0, atol=1e-4
    )


@pytest.fixture(scope="module")
def updated_store(tmp_path_factory):
    """Return a store with tiles, a blunder, non-ground returns and active shards, and its raster."""
    directory, points = tmp_path_factory.mktemp("updated"), POINTS.copy()
    points[0, Z] += 30
    source = write_las(directory / "a.laz", points, np.where(np.arange(len(points)) % 9 == 8, 5, 2))
    terrafit.fit(source, directory / "store", **SMALL_TILES).update(make_patch(1), method="shards")
    run_cli("grid", directory / "store", "-o", directory / "a.tif")
    return directory / "store", read_heights(directory / "a.tif")


def copy_with_bit_flip(store, pattern, destination):
    """Copy `store`, and flip one bit in the first file that matches `pattern`. Return its relative path."""
    path = min(shutil.copytree(store, destination).glob(pattern))
    data = bytearray(path.read_bytes())
    data[len(data) // 16 * 8 + 7] ^= 0x40 if path.suffix != ".json" else 1
    path.write_bytes(data)
    return str(path.relative_to(destination))


@pytest.mark.parametrize(
    "pattern",
    [
        "manifests/3.json",
        "manifests/2.json",
        "surveys/*/fitted/0/points/c.0.0",
        "surveys/*/fitted/0/points/zarr.json",
        "surveys/*/fitted/0/buckets/c.0.0",
        "surveys/*/fitted/parts/c.0.0",
    ],
)
def test_a_flipped_bit_in_the_points_or_a_manifest_is_refused(updated_store, tmp_path, pattern):
    name = copy_with_bit_flip(updated_store[0], pattern, tmp_path / "store")
    result = invoke_cli("grid", tmp_path / "store", "-o", tmp_path / "a.tif")
    assert result.exit_code == 1 and name in result.stderr and not (tmp_path / "a.tif").exists()


@pytest.mark.parametrize("pattern", ["pages/*", "packs/*/c.0.0", "tiles/{}/coefficients/*", "tiles/{}/*/c.*"])
def test_flipped_bit_in_the_fit_is_detected_and_repaired(updated_store, tmp_path, pattern):
    opened, store = Store.open(updated_store[0]), tmp_path / "store"
    tile = next(tile for tile in StoredTiles(opened.files, opened.manifest.fit.pages) if not tile.blunders)
    pattern = f"pages/{opened.manifest.fit.pages['0,0,0']}.json" if pattern == "pages/*" else pattern
    name = copy_with_bit_flip(updated_store[0], pattern.format(tile.key), store)
    result = invoke_cli("grid", store, "-o", tmp_path / "a.tif")
    assert result.exit_code == 1 and name in result.stderr and "terrafit fit" in result.stderr
    assert "Damaged" in run_cli("fit", store)
    folded = terrafit.open(shutil.copytree(updated_store[0], tmp_path / "intact")).fold()
    repaired = terrafit.open(shutil.copytree(store, tmp_path / "uncached"))
    assert_allclose(repaired.predict(*QUERY_XY), folded.predict(*QUERY_XY), rtol=0, atol=1e-3)


@pytest.mark.parametrize("pattern", ["tiles/*/tile.json", "summaries/*/c.0.0", "tiles/*/blunders/c.0.0"])
def test_fit_repairs_files_that_gridding_does_not_read(updated_store, tmp_path, pattern):
    name = copy_with_bit_flip(updated_store[0], pattern, tmp_path / "store")
    assert "/".join(name.split("/")[:2]) in run_cli("fit", tmp_path / "store")
    assert "Damaged" not in run_cli("fit", tmp_path / "store")
    assert len(terrafit.open(tmp_path / "store").blunders()) == 1


def test_manifest_bit_flips_are_detected(updated_store, tmp_path):
    path = shutil.copytree(updated_store[0], tmp_path / "store") / "manifests/3.json"
    original = path.read_bytes()
    for offset in [*range(70), *range(70, len(original), 41), len(original) - 1]:
        for bit in (1, 2, 0x20, 0x80):
            path.write_bytes(original[:offset] + bytes([original[offset] ^ bit]) + original[offset + 1 :])
            with pytest.raises(terrafit.TerrafitError, match=r"manifests/3\.json"):
                Store.open(tmp_path / "store")


@pytest.mark.slow
def test_store_size_grows_linearly_with_small_updates(tmp_path):
    def measure_store_size():
        return sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())

    surface = terrafit.fit(sample_randomly(compute_waves, 20_000, noise=0.03), tmp_path, crs="EPSG:32610")
    sizes, update_count = [measure_store_size()], 48
    for update_index in range(1, update_count + 1):
        surface.update(make_patch(update_index))
        if update_index % (update_count // 2) == 0:
            sizes.append(measure_store_size())
    assert sizes[2] - sizes[0] < 47e3 * update_count
    assert sizes[2] - sizes[1] < 1.3 * (sizes[1] - sizes[0])


def test_a_reader_keeps_its_heights_after_its_packs_are_replaced(updated_store, tmp_path):
    store = shutil.copytree(updated_store[0], tmp_path / "store")
    reader = terrafit.open(store).update(make_patch(1, 80, z_offset=1) + np.array([3, 0, 0]), method="shards")
    before, keys = reader.predict(*QUERY_XY), {path.name for path in store.glob("packs/*")}
    terrafit.open(store).fold()
    packs.read_samples.cache_clear()
    assert keys and not list(store.glob("packs/*"))
    assert_allclose(reader.predict(*QUERY_XY), before, rtol=0, atol=1e-7)


JSON_VALUES = st.recursive(
    st.none() | st.integers(2, 4) | st.sampled_from("ab"),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from("xyz"), inner),
)


@given(JSON_VALUES, JSON_VALUES)
def test_manifest_patch_round_trip(old, new):
    changes = json.dumps(list(history._compute_patch({"a": old}, {"a": new}, [])))
    chain = [{"patch": json.loads(changes)}, {"state": json.loads(json.dumps({"a": old}))}]
    assert history._apply_patches(chain) == {"a": new}


def test_file_system_without_links_or_directory_sync(tmp_path, monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    def open_unless_directory(path, *arguments, original_open=os.open, **options):
        if str(path).startswith(str(tmp_path)) and Path(path).is_dir() and "dir_fd" not in options:
            raise PermissionError(errno.EACCES, "Permission denied")
        return original_open(path, *arguments, **options)

    for name in ("link", "symlink"):
        monkeypatch.setattr(os, name, raise_permission_error)
    monkeypatch.setattr(os, "open", open_unless_directory)
    surface = terrafit.fit(POINTS, tmp_path / "store").update(make_patch(1))
    assert surface.predict(WEST + 20, SOUTH + 20) == pytest.approx(compute_waves(20, 20), abs=0.05)
    with Store.open_for_writing(open_files(tmp_path / "store")):
        assert "Another job is writing" in invoke_cli("fit", tmp_path / "store").stderr


def test_tiles_of_older_solver_version_are_refitted(tmp_path, monkeypatch):
    def list_solver_versions():
        store = Store.open(tmp_path)
        return sorted(tile.solver for tile in StoredTiles(store.files, store.manifest.fit.pages))

    surface, newer_version = terrafit.fit(POINTS, tmp_path, **SMALL_TILES), SOLVER_VERSION + 1
    for module in (levels, summary):
        monkeypatch.setattr(module, "SOLVER_VERSION", newer_version)
    surface.update(sample_randomly(compute_waves, 50, 5, 0.03, 1), method="refit")
    assert (list_solver_versions()[0], list_solver_versions()[-1]) == (SOLVER_VERSION, newer_version)
    surface.fold()
    assert set(list_solver_versions()) == {newer_version}
