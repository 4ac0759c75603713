"""Compare the cost of a drone patch inside 1.5 km of airborne points with that of fitting each separately."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.scorecard import time_commands


def make_survey(rng, point_count, low, high, noise):
    """Return `point_count` points with x and y from `low` to `high`, and a height deviation of `noise`."""
    u, v = rng.uniform(low, high, (2, point_count))
    return np.column_stack([u, v, np.sin(u / 20) + np.cos(v / 31) + rng.normal(0, noise, point_count)])


def measure_fit(points, run_count):
    """Return the seconds and peak MB of the fastest of `run_count` runs of `terrafit fit`, without ingest."""
    results = []
    for _ in range(run_count):
        with tempfile.TemporaryDirectory() as directory:
            np.save(Path(directory) / "points.npy", points)
            time_commands([["terrafit", "ingest", "store", "points.npy"]], Path(directory))
            results.append(time_commands([["terrafit", "fit", "store"]], Path(directory)))
    return min(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="keep the fastest of this many")
    run_count, rng = parser.parse_args().runs, np.random.default_rng(0)
    airborne, drone = make_survey(rng, 90_000, 0, 1500, 0.05), make_survey(rng, 40_000, 740, 760, 0.01)
    *parts, combined = costs = [
        measure_fit(points, run_count) for points in (airborne, drone, np.vstack([airborne, drone]))
    ]
    for name, (seconds, megabytes) in zip(("airborne", "drone", "together"), costs, strict=True):
        print(f"{name:9} {seconds:.2f} s, {megabytes} MB")
    seconds, megabytes = np.transpose(parts)
    print(
        f"time over the parts' sum {combined[0] / seconds.sum():.2f}, "
        f"memory over their larger {combined[1] / megabytes.max():.2f}"
    )
