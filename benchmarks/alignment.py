"""Measure how closely --align recovers a known shift when 30% of the ground changed. See docs/volumes.md."""

import argparse
import warnings
from pathlib import Path

import numpy as np

import terrafit
from benchmarks.pairs import (
    EVALUATION_FILES,
    TUNING_FILES,
    compute_cone_heights,
    read_local_ground_points,
    sample_square,
    split_points,
)
from pipeline.spatial.columns import X, Y, Z

MAX_POINT_COUNT = 60_000  # Real ground points, divided equally between the two surveys.
CHANGED_FRACTION, MAX_SHIFT = 0.3, 2.0  # A fraction of the area, and a length in point spacings.


def make_synthetic_change(
    kind: int, x: np.ndarray, y: np.ndarray, side: float, rng: np.random.Generator
) -> np.ndarray:
    """Return height changes at `x` and `y` that affect 30% of the points in a square of this `side`.

    `kind` is 0 for a layer on one side, 1 for one wide mound, and 2 for nine piles and pits.
    """
    if kind == 0:
        return rng.choice([-1, 1]) * rng.uniform(0.1, 1) * (x < np.quantile(x, CHANGED_FRACTION))
    centres = np.array([[0.5, 0.5]] if kind == 1 else np.mgrid[1:6:2, 1:6:2].reshape(2, -1).T / 6) * side
    radius = np.quantile(
        np.hypot(x[:, None] - centres[:, X], y[:, None] - centres[:, Y]).min(axis=1), CHANGED_FRACTION
    )
    return sum(
        compute_cone_heights(x, y, centre, radius, rng.choice([-1, 1]) * rng.uniform(1, 4))
        for centre in centres
    )


def run_trial(ground: np.ndarray, kind: int, rng: np.random.Generator) -> tuple[float, float, float]:
    """Align two surveys sampled from `ground`, with a random shift and a change of this `kind` between them.

    Return the horizontal error in point spacings, the vertical error, and its reported standard deviation.
    """
    points, side = sample_square(ground, min(MAX_POINT_COUNT, len(ground) * 3 // 4), rng)
    earlier, later = split_points(points, np.array([0.5, 0.5]), rng)
    later[:, Z] += make_synthetic_change(kind, later[:, X], later[:, Y], side, rng)
    surface = terrafit.fit(earlier)
    spacing, angle = surface.info["settings"]["point_spacing"], rng.uniform(0, 2 * np.pi)
    length = spacing * MAX_SHIFT * rng.choice([1, rng.random()])
    true_shift = np.array([length * np.cos(angle), length * np.sin(angle), rng.uniform(-0.3, 0.3)])
    estimated_shift = surface.update(later - true_shift, "later", align=True).info["surveys"][-1][
        "provenance"
    ]["shift"]
    errors = np.array([estimated_shift[axis] for axis in "xyz"]) - true_shift
    return np.hypot(*errors[:2]) / spacing, errors[2], estimated_shift["z_deviation"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory of public test data")
    parser.add_argument("--trials", type=int, default=9, help="for each file")
    parser.add_argument(
        "--tuning", action="store_true", help="use the file that the constants were chosen on"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    for name in TUNING_FILES if options.tuning else EVALUATION_FILES:
        ground = read_local_ground_points(options.data / name)
        xy_errors, z_errors, z_deviations = np.array(
            [run_trial(ground, index % 3, rng) for index in range(options.trials)]
        ).T
        print(
            f"{name:24} {np.sum((xy_errors <= 0.1) & (np.abs(z_errors) <= 0.01))} "
            f"of {len(z_errors)} within the target; "
            f"median and worst: {np.median(xy_errors):.3f} and {xy_errors.max():.3f} spacings, "
            f"{1000 * np.median(np.abs(z_errors)):.1f} and {1000 * np.abs(z_errors).max():.1f} mm; "
            f"height errors are {np.sqrt(np.mean((z_errors / z_deviations) ** 2)):.1f} times those stated",
            flush=True,
        )


if __name__ == "__main__":
    main()
