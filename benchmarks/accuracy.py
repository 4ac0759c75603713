"""Measure accuracy at default settings, against the best peer and on difficult data. See docs/accuracy.md."""

import argparse
import warnings
from pathlib import Path

import numpy as np

import terrafit
from benchmarks.peers import METHODS
from benchmarks.scorecard import CASE_HELP, compute_errors, load_case, load_peer_errors
from pipeline.spatial.columns import X, Y, Z

PEERS = [method for method in METHODS if method != "terrafit"]


def compute_terrafit_errors(points, check_points, grid):
    """Return the errors of the scorecard's `terrafit` method, computed in this process, and the blunder
    count.
    """
    surface = terrafit.fit(points, resolution=grid.resolution)
    raster = surface.to_xarray(grid.resolution, grid.bounds, np.inf).elevation.values[::-1]
    return compute_errors(raster.astype(float), grid, check_points), surface.info["fit"]["blunders"]


def compute_rms(values):
    """Return the root mean square along the last axis of `values`, ignoring NaN."""
    return np.sqrt(np.nanmean(values**2, axis=-1))


def compute_geometric_mean(values):
    """Return the geometric mean of positive `values`."""
    return np.exp(np.mean(np.log(values)))


def compare_with_peers(name, seeds, peers, cache_directory):
    """Return the RMSE and the median absolute error on the case `name`, where every method has a height.

    Both arrays have a row for each of `seeds`, and a column for each of `peers` and then for terrafit.
    """
    rmses, medians = [], []
    for seed in seeds:
        case = load_case(name, seed)
        case_errors = np.array(
            [
                *(load_peer_errors(name, seed, peer, case, cache_directory) for peer in peers),
                compute_terrafit_errors(*case)[0],
            ]
        )
        case_errors = case_errors[:, np.isfinite(case_errors).all(axis=0)]
        rmses.append(compute_rms(case_errors))
        medians.append(np.median(np.abs(case_errors), axis=1))
    return np.array(rmses), np.array(medians)


def print_peers(names, seeds, peers, cache_directory):
    """Print terrafit's RMSE relative to the best of `peers`, for each case in `names`."""
    ratios = []
    for name in names:
        rmses, medians = compare_with_peers(name, seeds, peers, cache_directory)
        ratios.append(np.mean(rmses[:, -1] / rmses[:, :-1].min(axis=1)))
        means = ", ".join(
            f"{method} {rmse:.4g} ({median:.3g})"
            for method, rmse, median in zip([*peers, "terrafit"], rmses.mean(0), medians.mean(0), strict=True)
        )
        print(
            f"{Path(name).name:22} over each seed's best {ratios[-1]:.3f}; RMSE (median): {means}", flush=True
        )
    print(f"geometric mean {compute_geometric_mean(ratios):.3f}")


def print_blunders(names, seeds):
    """Print the change in RMSE when 0.5% of each case's points move up or down by 5 to 50 height units."""
    ratios = []
    for name in names:
        rows = []
        for seed in seeds:
            (points, check_points, grid), rng = load_case(name, seed), np.random.default_rng([seed, 1])
            clean_errors, clean_blunder_count = compute_terrafit_errors(points, check_points, grid)
            moved_indices = rng.choice(len(points), len(points) // 200, replace=False)
            points[moved_indices, Z] += rng.uniform(5, 50, len(moved_indices)) * rng.choice(
                [-1, 1], len(moved_indices)
            )
            corrupted_errors, corrupted_blunder_count = compute_terrafit_errors(points, check_points, grid)
            rows.append(
                (
                    compute_rms(corrupted_errors) / compute_rms(clean_errors),
                    len(moved_indices),
                    corrupted_blunder_count,
                    clean_blunder_count,
                )
            )
        ratio, *counts = np.mean(rows, axis=0)
        ratios.append(ratio)
        count_text = "moved {:.0f}, found {:.0f}, found in the clean run {:.0f}".format(*counts)
        print(f"{Path(name).name:22} over the clean run {ratio:.3f}; {count_text}", flush=True)
    print(f"geometric mean {compute_geometric_mean(ratios):.3f}")


def print_coverage(names, seeds):
    """Print the fraction of each case's held-out points within 1.96 standard deviations of the surface."""
    for name in names:
        fractions = []
        for seed in seeds:
            points, check_points, grid = load_case(name, seed)
            surface = terrafit.fit(points, resolution=grid.resolution)
            heights, deviations = surface.predict(check_points[:, X], check_points[:, Y], uncertainty=True)
            fractions.append(np.mean(np.abs(heights - check_points[:, Z]) <= 1.96 * deviations))
        print(f"{Path(name).name:22} {np.mean(fractions):.1%}", flush=True)


def print_steps(seeds, side=200, step_height=10):
    """Print the overshoot at a vertical step of `step_height` metres, at a random angle in a square.

    The square has a `side` in metres, one point per square metre and 3 cm of noise.
    """
    query_xy = np.indices((2 * side, 2 * side)).reshape(2, -1).T / 2 + 0.25
    for slope in (0, 0.3, 1):
        overshoot = blunder_count = 0
        for seed in seeds:
            rng = np.random.default_rng(seed)
            step_normal, uphill = (
                np.array([np.cos(angle), np.sin(angle)]) for angle in rng.random(2) * 2 * np.pi
            )
            xy = rng.random((side**2, 2)) * side
            z = (
                slope * xy @ uphill
                + step_height * ((xy - side / 2) @ step_normal > 0)
                + rng.normal(0, 0.03, len(xy))
            )
            surface = terrafit.fit(np.column_stack([xy, z]), resolution=1)
            detrended = surface.predict(*query_xy.T) - slope * query_xy @ uphill
            overshoot = max(overshoot, detrended.max() - step_height, -detrended.min())
            blunder_count += surface.info["fit"]["blunders"]
        print(
            f"slope {slope}: overshoot {overshoot:.3f} m, "
            f"{blunder_count} blunders in {side**2 * len(seeds):,}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["peers", "blunders", "coverage", "steps"])
    parser.add_argument("cases", nargs="*", help=CASE_HELP)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--cache", type=Path, help="a directory that caches the peers' errors between runs")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The input has no coordinate system")
    if arguments.measure == "peers":
        print_peers(arguments.cases, arguments.seeds, arguments.peers, arguments.cache)
    elif arguments.measure == "blunders":
        print_blunders(arguments.cases, arguments.seeds)
    elif arguments.measure == "coverage":
        print_coverage(arguments.cases, arguments.seeds)
    else:
        print_steps(arguments.seeds)
