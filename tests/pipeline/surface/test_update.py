"""Adding surveys to a fitted surface, and withdrawing them."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import terrafit
from lssvm import cholesky
from pipeline.store import garbage_collection
from pipeline.store.history import list_chain_numbers, list_state_numbers
from pipeline.store.store import Store, open_files
from pipeline.surface.lattice import levels
from pipeline.surface.lattice.stored_tiles import StoredTiles
from pipeline.surface.shards import learning
from tests.pipeline.support import (
    SOUTH,
    WEST,
    compute_waves,
    run_cli,
    sample_randomly,
    sample_regularly,
    write_npy,
)

SIDE, NOISE = 300, 0.05
U, V = (axis.ravel() for axis in np.meshgrid(*[np.arange(0.3, SIDE, 0.9)] * 2))
METHODS = ["shards", "refit"]


def compute_mound(u, v):
    return compute_waves(u, v) + 4 * np.maximum(1 - ((u - 60) ** 2 + (v - 60) ** 2) / 18**2, 0) ** 2


def make_raised_waves(height):
    return lambda u, v: compute_waves(u, v) + height


def sample_patch(compute_height, corner=(35, 35), side=50, count=2500, seed=1, noise=NOISE):
    moved = sample_randomly(
        lambda u, v: compute_height(u + corner[0], v + corner[1]), count, side, noise, seed
    )
    return moved + np.array([*corner, 0])


def predict_grid(surface):
    return surface.predict(WEST + U, SOUTH + V)


def make_square_mask(low, high):
    return (np.minimum(U, V) > low) & (np.maximum(U, V) < high)


def compute_rmse(surface, compute_height, mask):
    return np.sqrt(np.mean((predict_grid(surface) - compute_height(U, V))[mask] ** 2))


def get_survey_states(surface):
    return [survey["state"] for survey in surface.info["surveys"]]


@pytest.fixture(scope="module")
def original_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "store"
    terrafit.fit(sample_randomly(compute_waves, 90_000, SIDE, NOISE), path, spacing=1, tile_size=128)
    return path


@pytest.fixture
def store(original_store, tmp_path):
    return shutil.copytree(original_store, tmp_path / "store")


@pytest.fixture
def surface(store):
    return terrafit.open(store)


@pytest.mark.parametrize("method", METHODS)
def test_later_survey_supersedes_earlier_in_changed_area(surface, store, method):
    before, separate = predict_grid(surface), terrafit.fit(sample_patch(compute_mound))
    surface.update(sample_patch(compute_mound), method=method)
    assert get_survey_states(surface)[1] == {"shards": "in shards", "refit": "in tiles"}[method]
    assert compute_rmse(surface, compute_mound, make_square_mask(45, 75)) < 1.3 * compute_rmse(
        separate, compute_mound, make_square_mask(45, 75)
    )
    assert_array_equal(
        predict_grid(surface)[np.maximum(U, V) > 85 + 128 + 2 * 32],
        before[np.maximum(U, V) > 85 + 128 + 2 * 32],
    )
    assert_array_equal(predict_grid(terrafit.open(store)), predict_grid(surface))
    grid = surface.to_xarray(1).elevation
    assert grid.sel(x=WEST + 60.5, y=SOUTH + 60.5) == pytest.approx(compute_mound(60.5, 60.5), abs=0.1)
    assert compute_rmse(surface.fold(), compute_mound, make_square_mask(45, 75)) < 1.1 * compute_rmse(
        separate, compute_mound, make_square_mask(45, 75)
    )


@pytest.mark.parametrize("method", METHODS)
def test_consistent_surveys_both_contribute(surface, method):
    before = compute_rmse(surface, compute_waves, make_square_mask(40, 80))
    assert (
        compute_rmse(
            surface.update(sample_patch(compute_waves), method=method),
            compute_waves,
            make_square_mask(40, 80),
        )
        < 0.9 * before
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("count", [150, 1000, 2500])
def test_change_is_confined_to_survey_footprint_at_any_density(surface, method, count):
    surface.update(sample_patch(make_raised_waves(1), count=count), method=method)
    assert compute_rmse(surface, make_raised_waves(1), make_square_mask(43, 77)) < 0.1
    assert (get_survey_states(surface)[1] == "in shards") == (method == "shards")
    assert compute_rmse(surface, compute_waves, make_square_mask(20, 100) & ~make_square_mask(31, 89)) < 0.05


def test_sparse_batches_track_change_without_refit(surface):
    for seed in range(1, 9):
        surface.update(sample_patch(make_raised_waves(1), count=100, seed=seed))
    before = predict_grid(surface)
    assert get_survey_states(surface)[1:] == ["in shards"] * 8
    assert compute_rmse(surface, make_raised_waves(1), make_square_mask(40, 80)) < 0.07
    surface.update(sample_patch(make_raised_waves(2), (70, 70), count=100), "last").withdraw("last")
    assert_allclose(predict_grid(surface), before, rtol=0, atol=1e-3)


def test_shards_leave_no_seam(surface):
    u = np.arange(20, 100, 0.01)
    heights = surface.update(sample_patch(compute_mound), method="shards").predict(
        WEST + u, SOUTH + 50 + 0.2 * u
    )
    assert np.abs(np.diff(heights, 2)).max() < 1e-3


@pytest.mark.parametrize("method", METHODS)
def test_a_denser_survey_keeps_its_detail(surface, method):
    def compute_ripples(u, v):
        return compute_waves(u, v) + 0.3 * np.sin(4 * u) * np.sin(3 * v)

    dense = sample_patch(compute_ripples, side=25, count=10_000, noise=0.01)
    before, separate = (
        predict_grid(surface),
        compute_rmse(terrafit.fit(dense), compute_ripples, make_square_mask(37, 58)),
    )
    assert compute_rmse(surface.update(dense, method=method), compute_ripples, make_square_mask(37, 58)) < 0.1
    assert compute_rmse(surface.fold(), compute_ripples, make_square_mask(37, 58)) < 1.3 * separate
    assert_allclose(
        predict_grid(surface)[~make_square_mask(23, 72)], before[~make_square_mask(23, 72)], rtol=0, atol=0.01
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("corner", [(280, 100), (-5000, 40_000)])
def test_points_beyond_the_extent_extend_the_surface(surface, method, corner):
    surface.update(sample_patch(make_raised_waves(3), corner), method=method)
    u, v = corner[0] + 40.5, corner[1] + 25.5
    grid = surface.to_xarray(1, (WEST + u - 5.5, SOUTH + v - 5.5, WEST + u + 4.5, SOUTH + v + 4.5)).elevation
    assert_allclose(grid, compute_waves(*np.meshgrid(grid.x - WEST, grid.y - SOUTH)) + 3, rtol=0, atol=0.2)


@pytest.mark.parametrize("method", METHODS)
def test_dates_override_update_order(surface, method):
    surface.update(sample_patch(make_raised_waves(2)), "june", method, date="2024-06-01")
    surface.update(sample_patch(make_raised_waves(1), seed=2), "may", method, date="2024-05-01")
    assert [survey["name"] for survey in surface.info["surveys"]] == ["array", "may", "june"]
    assert compute_rmse(surface, make_raised_waves(2), make_square_mask(40, 80)) < 0.06
    assert compute_rmse(surface.withdraw("june"), make_raised_waves(1), make_square_mask(40, 80)) < 0.06


@pytest.mark.parametrize("method", METHODS)
def test_inaccurate_survey_is_downweighted_and_not_treated_as_change(surface, method):
    surface.update(sample_patch(make_raised_waves(0.3), noise=0.5), method=method, accuracy=0.5)
    assert compute_rmse(surface, compute_waves, make_square_mask(40, 80)) < 0.06


@pytest.mark.parametrize(("method", "is_folded"), [("shards", False), ("shards", True), ("refit", False)])
def test_withdrawing_undoes_an_update(surface, method, is_folded):
    before = predict_grid(surface)
    surface.update(sample_patch(compute_mound), "mound", method)
    if is_folded:
        surface.fold()
    assert_allclose(predict_grid(surface.withdraw("mound")), before, rtol=0, atol=1e-3)
    assert not surface._store.manifest.packs


def test_stored_shards_are_extended_and_shrunk_without_factorising_again(store, monkeypatch):
    first = predict_grid(terrafit.open(store).update(sample_patch(compute_mound), "first", "shards"))
    added_counts, extend = [], cholesky.extend
    monkeypatch.setattr(
        cholesky, "extend", lambda *arguments: added_counts.append(len(arguments[3])) or extend(*arguments)
    )
    monkeypatch.setattr(levels, "assemble_and_solve", None)
    second = terrafit.open(store).update(sample_patch(compute_mound, (50, 50), 10, 30, seed=2), "second")
    assert 30 <= sum(added_counts) <= 4 * 30
    assert np.abs(predict_grid(second) - first).max() > 0.005
    assert_allclose(predict_grid(terrafit.open(store).withdraw("second")), first, rtol=0, atol=1e-6)


def test_full_shard_triggers_refit_of_its_tile_only(surface, monkeypatch):
    monkeypatch.setattr(learning, "MAX_SHARD_SAMPLES", 260)
    surface.update(sample_patch(make_raised_waves(1), (60, 35)), "across two tiles", "shards")
    surface.update(sample_patch(make_raised_waves(2), (255, 255)), "far", "shards")
    far = predict_grid(surface)[make_square_mask(250, 300)]
    surface.update(sample_patch(make_raised_waves(1), (58, 45), 14, 300, seed=3), "full", "shards")
    assert get_survey_states(surface) == [
        "in tiles",
        "in tiles and shards",
        "in shards",
        "in tiles and shards",
    ]
    assert compute_rmse(surface, make_raised_waves(1), (np.abs(U - 85) < 21) & (np.abs(V - 60) < 21)) < 0.05
    assert_array_equal(predict_grid(surface)[make_square_mask(250, 300)], far)


def test_auto_method_selects_shards_for_few_points_and_refit_for_many(surface):
    surface.update(sample_patch(compute_waves, side=10, count=100)).update(
        sample_patch(compute_waves, (200, 200), 90, 8000)
    )
    assert get_survey_states(surface)[1:] == ["in shards", "in tiles"]


def test_a_fold_solves_only_the_tiles_that_need_it(surface):
    def get_tile_keys():
        return {
            tile.key
            for tile in StoredTiles(surface._store.files, surface._store.manifest.fit.pages)
            if tile.index.level == 0
        }

    before = get_tile_keys()
    surface.update(sample_patch(compute_mound, (10, 10), 20, 400), method="shards").fold()
    assert len(before) == 9 and 1 <= len(get_tile_keys() - before) <= 4
    assert get_survey_states(surface) == ["in tiles"] * 2


SURVEYS = [
    sample_patch(compute_mound),
    sample_patch(make_raised_waves(-1), (60, 50), seed=2),
    sample_patch(compute_waves, (20, 70), 30, 500, seed=3),
    sample_patch(make_raised_waves(1), (70, 70), 8, 1000, seed=4),
    sample_patch(make_raised_waves(2), (-30, 60), seed=5),
    sample_patch(make_raised_waves(0.5), (40, 20), 110, 300, seed=6),
]


@pytest.mark.slow
@settings(max_examples=3)
@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([*METHODS, "fold"])), min_size=4, max_size=7))
def test_any_history_once_folded_equals_a_fresh_store(original_store, tmp_path_factory, steps):
    directory = tmp_path_factory.mktemp("history")
    surface, active = terrafit.open(shutil.copytree(original_store, directory / "store")), []
    for index, method in steps:
        if method == "fold":
            surface.fold()
        elif index in active:
            surface.withdraw(str(index))
            active.remove(index)
        else:
            surface.update(SURVEYS[index], str(index), method)
            active.append(index)
    fresh = directory / "fresh"
    for index, points in enumerate(
        [sample_randomly(compute_waves, 90_000, SIDE, NOISE), *(SURVEYS[n] for n in active)]
    ):
        run_cli("ingest", fresh, write_npy(directory / f"{index}.npy", points))
    with Store.open_for_writing(open_files(fresh)) as store:
        store.commit(Store.open(original_store).manifest.replace(surveys=store.manifest.surveys, fit=None))
    run_cli("fit", fresh)
    assert_allclose(predict_grid(surface.fold()), predict_grid(terrafit.open(fresh)), rtol=0, atol=1e-3)


def test_update_and_withdraw_commands_are_idempotent(store, tmp_path):
    path = write_npy(tmp_path / "mound.npy", sample_patch(compute_mound))
    run_cli("update", store, path, "--date", "2024-05-31", "--accuracy", 0.05, "--method", "shards")
    assert "already in the store" in run_cli(
        "update", store, write_npy(tmp_path / "copy.npy", sample_patch(compute_mound)[::-1])
    )
    listed = json.loads(run_cli("info", store, "--json"))["surveys"]
    assert [(s["name"], s["points"], s["date"], s["accuracy"]) for s in listed[1:]] == [
        ("mound", 2500, "2024-05-31T00:00:00", 0.05)
    ]
    run_cli("withdraw", store, "mound")
    assert "already withdrawn" in run_cli("withdraw", store, "mound")


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda surface: surface.withdraw("nothing"), "It has 'array'"),
        (lambda surface: surface.withdraw("array"), "only survey"),
        (lambda surface: surface.update(sample_patch(compute_mound), "array"), "another --name"),
        (
            lambda surface: surface.update(sample_patch(compute_mound), method="magic"),
            "auto, shards or refit",
        ),
        (lambda surface: surface.update(sample_patch(compute_mound), date="01/02/2024"), "for date"),
        (lambda surface: surface.update(sample_patch(compute_mound) * np.nan), "Too few usable points"),
    ],
)
def test_rejected_operation_leaves_store_unchanged(surface, store, operation, message):
    before = set(store.rglob("*"))
    with pytest.raises(terrafit.TerrafitError, match=message):
        operation(surface)
    assert set(store.rglob("*")) == before


def test_single_point_update_is_accepted(surface):
    surface.update([[WEST + 50, SOUTH + 50, compute_waves(50, 50)]])
    assert compute_rmse(surface, compute_waves, make_square_mask(45, 55)) < NOISE


def test_scattered_centres_cannot_be_updated():
    surface = terrafit.fit(sample_regularly(compute_waves)[::7], basis="scattered", centres=50)
    with pytest.raises(terrafit.TerrafitError, match="scattered centres"):
        surface.update(sample_patch(compute_mound))


def test_superseded_data_is_freed_only_after_the_grace_period(surface, store, original_store, monkeypatch):
    def count_entries(path):
        return {
            directory: len(list((path / directory).iterdir()))
            for directory in ("surveys", "packs", "summaries")
        }

    before, reader = (
        predict_grid(surface),
        terrafit.open(store).update(sample_patch(compute_mound), "mound", "shards"),
    )
    surface.fold().withdraw("mound")
    assert compute_rmse(reader, compute_mound, make_square_mask(45, 75)) < 0.05
    monkeypatch.setattr(garbage_collection, "GRACE_SECONDS", 0)
    surface.fold()
    assert count_entries(store) == count_entries(original_store)
    assert list_state_numbers(files := open_files(store)) == sorted(
        list_chain_numbers(files, Store(files).state_number)
    )
    assert_allclose(
        predict_grid(terrafit.open(shutil.copytree(store, store.with_name("copy")))), before, atol=1e-3
    )
