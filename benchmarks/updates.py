"""Time updates against refitting, and score them on pits and on Mount St Helens. See docs/updates.md."""

import argparse
import itertools
import shutil
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import rasterio
from scipy.ndimage import map_coordinates

import terrafit
from benchmarks.scorecard import NOISE, compute_synthetic_heights, make_synthetic_case


def time_call(function, *arguments, **settings):
    """Return the wall seconds of one call of `function`."""
    start = time.perf_counter()
    function(*arguments, **settings)
    return time.perf_counter() - start


def run_cli(*arguments):
    """Run the terrafit command with `arguments` in a new process."""
    subprocess.run(["terrafit", *map(str, arguments)], check=True, capture_output=True)


def make_patch(grid, corner, point_count, rise, rng):
    """Return `point_count` points in the 50 m square at `corner` of `grid`, raised by `rise` metres."""
    x, y = rng.random((2, point_count)) * 50 + np.reshape(corner, (2, 1))
    return np.c_[
        x + grid.west,
        y + grid.south,
        compute_synthetic_heights(x, y, 0) + rise + rng.normal(0, NOISE, point_count),
    ]


def measure_speed(directory):
    """Print the times of small updates and of whole fits, on stores in `directory`."""
    rng = np.random.default_rng(0)
    terrafit.fit(make_synthetic_case(10_000, 100, 0)[0]).update(
        make_synthetic_case(500, 20, 0)[0], method="shards"
    )
    for point_count, side in ((1_600_000, 1265), (16_000_000, 4000)):
        points, _, grid = make_synthetic_case(point_count, side, 0)
        store = directory / str(point_count)
        fit_seconds = time_call(terrafit.fit, points, store)
        np.save(directory / "all.npy", points)
        command_fit_seconds = time_call(run_cli, "ingest", directory / "again", directory / "all.npy")
        command_fit_seconds += time_call(run_cli, "fit", directory / "again")
        shutil.rmtree(directory / "again")
        surface, corners = (
            terrafit.open(store),
            iter([(100 + 170 * i, 100 + 170 * j) for i in range(6) for j in range(6)]),
        )
        for rise in (0, 1):
            update_seconds = np.median(
                [
                    time_call(surface.update, make_patch(grid, next(corners), 1000, rise, rng))
                    for _ in range(7)
                ]
            )
            np.save(directory / "new.npy", make_patch(grid, next(corners), 1000, rise, rng))
            command_seconds = time_call(run_cli, "update", store, directory / "new.npy")
            print(
                f"{point_count:,} points, ground up {rise} m: update {update_seconds:.3f} s, "
                f"{fit_seconds / update_seconds:.0f}x the fit's {fit_seconds:.1f} s; "
                f"command {command_seconds:.2f} s, "
                f"{command_fit_seconds / command_seconds:.1f}x of {command_fit_seconds:.1f} s"
            )
    for rise, step in ((0, 0), (0, 20), (1, 0), (1, 20)):
        start = (1300 + 700 * rise, 1300 + 30 * step)
        times = [
            time_call(surface.update, make_patch(grid, (start[0], start[1] + step * n), 100, rise, rng))
            for n in range(40)
        ]
        print(
            f"40 batches of 100, {step} m apart, ground up {rise} m: median {np.median(times):.3f} s, "
            f"longest {max(times):.3f} s, {np.sum(np.array(times) > 0.1)} over 0.1 s"
        )


def score_pits(directory, seed):
    """Print the RMSE of updates with synthetic pits, relative to that of the later survey fitted alone.

    The surveys have one point per square metre and 3 cm of noise.
    """
    rng, corner = np.random.default_rng(seed), np.array([500_000, 4_100_000, 0])
    beds = {
        "smooth bed": lambda u, v: 0.4 * np.sin(u / 20) + 0.2 * np.cos(v / 23),
        "hills": lambda u, v: 0.2 * u + 0.1 * v + 2 * np.sin(u / 8) * np.cos(v / 8),
    }
    depths = {
        "bell": lambda u, v: 3 * np.exp(-(u**2 + v**2) / 50),
        "bowl": lambda u, v: 4 * np.maximum(1 - (u**2 + v**2) / 15**2, 0) ** 2,
        "cone": lambda u, v: 3 * np.maximum(1 - np.hypot(u, v) / 12, 0),
        "trench": lambda u, v: 2 * np.clip((12 - np.maximum(abs(u), abs(v))) / 3, 0, 1),
    }

    def make_survey(bed, depth, half_side):
        u, v = rng.uniform(-half_side, half_side, (2, 4 * half_side**2))
        return np.c_[u, v, bed(u, v) - depth(u, v) + rng.normal(0, 0.03, len(u))] + corner

    def compute_rmse(surface, truth):
        return np.sqrt(np.mean((surface.predict(u + corner[0], v + corner[1]) - truth) ** 2))

    u, v = np.meshgrid(*[np.arange(-15.8, 16, 0.5)] * 2)
    for (bed_name, bed), (shape, depth) in itertools.product(beds.items(), depths.items()):
        ratios, truth = [], bed(u, v) - depth(u, v)
        for trial_index in range(5):
            surface = terrafit.fit(
                make_survey(bed, lambda _u, _v: 0, 60), directory / f"{bed_name} {shape} {trial_index}"
            )
            reference_rmse = compute_rmse(terrafit.fit(later := make_survey(bed, depth, 30)), truth)
            shard_rmse = compute_rmse(surface.update(later, method="shards"), truth)
            ratios.append((shard_rmse / reference_rmse, compute_rmse(surface.fold(), truth) / reference_rmse))
        print("{}, {}: {:.2f}x in shards, {:.2f}x refitted".format(bed_name, shape, *np.mean(ratios, axis=0)))


def score_st_helens(data_directory, directory):
    """Print the errors of height and volume after updates with the St Helens grids in `data_directory`.

    Each survey has one point per cell at random locations, interpolated bicubically from its grid.
    """
    rng, grids = np.random.default_rng(0), []
    for path in sorted((data_directory / "st_helens").glob("*.tif")):
        with rasterio.open(path) as raster:
            grids.append(raster.read(1).astype(float))
            transform = raster.transform

    def sample_points(grid, point_count, low=(0, 0), high=None):
        cells = rng.uniform(low, high or np.subtract(grid.shape, 1), (point_count, 2)).T
        return np.c_[
            *(transform * (cells[1] + 0.5, cells[0] + 0.5)), map_coordinates(grid, cells, mode="nearest")
        ]

    rows, columns = np.indices(grids[0].shape)
    x, y = transform * (columns + 0.5, rows + 0.5)
    is_changed = np.abs(grids[2] - grids[0]) > 0.01
    change_bounds = [
        (np.argwhere(is_changed).min(axis=0) - 3).tolist(),
        (np.argwhere(is_changed).max(axis=0) + 3).tolist(),
    ]
    first, second = (sample_points(grid, grid.size) for grid in grids[:2])
    cases = {
        "as dense": sample_points(grids[2], grids[2].size),
        "16x as dense": sample_points(
            grids[2], 16 * int(np.prod(np.subtract(*change_bounds[::-1]))), *change_bounds
        ),
    }
    volume = (grids[2] - grids[0]).sum()
    for case, third in cases.items():
        reference_rmse = np.sqrt(np.mean((terrafit.fit(third).predict(x, y) - grids[2])[is_changed] ** 2))
        for method in ("shards", "refit"):
            surface = terrafit.fit(first, directory / f"{case} {method}")
            before = surface.predict(x, y)
            surface.update(second, method=method)
            if case != "as dense":
                # Otherwise the dense survey would overlap coarser shards, and be refitted in the tiles.
                surface.fold()
            surface.update(third, method=method)
            for stage in (surface.info["surveys"][-1]["state"], "folded"):
                heights = (surface.fold() if stage == "folded" else surface).predict(x, y)
                rmse = np.sqrt(np.mean((heights - grids[2])[is_changed] ** 2))
                print(
                    f"{case}, {method}, {stage}: RMSE {rmse:.3f} m, {rmse / reference_rmse:.2f}x "
                    f"the last survey alone; volume off by {(heights - before).sum() / volume - 1:+.2%}"
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="score on st_helens/ in this directory, and time nothing")
    parser.add_argument("--pits", type=int, metavar="SEED", help="score on synthetic pits, and time nothing")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", terrafit.TerrafitNotice)
    with tempfile.TemporaryDirectory() as directory:
        if arguments.pits is not None:
            score_pits(Path(directory), arguments.pits)
        elif arguments.data:
            score_st_helens(arguments.data, Path(directory))
        else:
            measure_speed(Path(directory))
