"""Measure how often a volume's 95% interval contains the true net. See docs/volumes.md."""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path

import laspy
import numpy as np
import shapely

import terrafit
from benchmarks.pairs import (
    EVALUATION_FILES,
    TUNING_FILES,
    compute_cone_heights,
    read_local_ground_points,
    sample_square,
    split_points,
)
from pipeline.spatial.columns import XY, Z

REPEAT_PAIRS = [("fr_aveyron", 2017, 2022), ("fr_aveyron", 2021, 2022), ("fr_alps", 2019, 2021)]
SQUARE_SIDE, MAX_STABLE_CHANGE = (
    50,
    0.5,
)  # In metres. A square whose mean change is larger has really changed.
POINT_COUNT = 12_000  # Real ground points, from which the two surveys are sampled.
HeightFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


def make_synthetic_change(side: float, rng: np.random.Generator) -> HeightFunction:
    """Return a function of x and y that gives the height change in a square of this `side`.

    The change has up to three piles and pits and, with probability 0.5, a thin layer over some or all of the
    square.
    """
    cones = [
        (rng.uniform(0.2, 0.8, 2) * side, radius, radius * rng.uniform(-0.3, 0.3))
        for radius in rng.uniform(0.05, 0.2, rng.integers(4)) * side
    ]
    thickness, edge = rng.choice([0, rng.uniform(-0.1, 0.1)]), rng.uniform(-0.5, 0.7) * side
    return lambda x, y: sum(
        (compute_cone_heights(x, y, *parameters) for parameters in cones), thickness * (x > edge)
    )


def make_synthetic_pair(
    ground: np.ndarray, rng: np.random.Generator
) -> tuple[terrafit.Surface, HeightFunction, float]:
    """Return a surface of two surveys sampled from `ground`, the change between them, and their square's
    side.
    """
    points, side = sample_square(ground, POINT_COUNT, rng)
    surveys = split_points(points, np.exp(rng.uniform(np.log(0.06), np.log(0.5), 2)), rng)
    for survey in surveys:
        survey[:, Z] += rng.normal(0, np.exp(rng.uniform(np.log(0.01), np.log(0.3))), len(survey))
    change, settings = make_synthetic_change(side, rng), {}
    surveys[1][:, Z] += change(*surveys[1][:, XY].T)
    if rng.random() < 0.1:
        settings = {"accuracy": rng.uniform(0.005, 0.03)}
        surveys[1][:, Z] += rng.normal(0, settings["accuracy"])
    return terrafit.fit(surveys[0]).update(surveys[1], "later", **settings), change, side


def run_trial(ground: np.ndarray, rng: np.random.Generator) -> tuple[float, float]:
    """Return the net volume's error and its interval's half-width, per unit area of a random rectangle."""
    while True:
        surface, change, side = make_synthetic_pair(ground, rng)
        (west, south), (east, north) = rng.uniform(0.05, 0.3, 2) * side, rng.uniform(0.7, 0.95, 2) * side
        (row,) = surface.volume("array", shapely.box(west, south, east, north)).itertuples()
        # The true volume is known only for the whole rectangle.
        if row.measured > 0.9999:
            steps = (np.arange(1000) + 0.5) / 1000
            true_change = change(
                *np.meshgrid(west + steps * (east - west), south + steps * (north - south))
            ).mean()
            return row.net / row.area - true_change, row.net_95 / row.area


def measure_repeat_pair(earlier: Path, later: Path) -> str:
    """Describe how many of the intervals of squares hold zero, between two real surveys of one site."""
    surface = terrafit.fit(earlier).update(later, "later")
    with laspy.open(earlier) as reader:
        (west, south, _), (east, north, _) = reader.header.mins, reader.header.maxs
    x, y = np.mgrid[west:east:SQUARE_SIDE, south:north:SQUARE_SIDE].reshape(2, -1)
    rows = surface.volume(earlier.stem, shapely.box(x, y, x + SQUARE_SIDE, y + SQUARE_SIDE)).query(
        "measured > 0.5"
    )
    changes, half_widths = (rows[name].abs() / (rows.area * rows.measured) for name in ("net", "net_95"))
    is_held = (changes < half_widths)[changes < MAX_STABLE_CHANGE]
    return (
        f"{earlier.stem}: {is_held.mean():.0%} of {len(is_held)} squares hold zero, without "
        f"{len(rows) - len(is_held)} that changed; median half-width {half_widths.median():.2f} m"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory of public test data")
    parser.add_argument("--pairs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--tuning", action="store_true", help="use the file that the constants were chosen on"
    )
    parser.add_argument("--repeat-pairs", action="store_true", help="use the corpus's real repeat surveys")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.repeat_pairs:
        for site, *years in REPEAT_PAIRS:
            print(
                measure_repeat_pair(*(options.data / f"corpus/{site}_{year}.laz" for year in years)),
                flush=True,
            )
        return
    names, rng, rows = (
        TUNING_FILES if options.tuning else EVALUATION_FILES,
        np.random.default_rng(options.seed),
        [],
    )
    for name in names:
        ground = read_local_ground_points(options.data / name)
        rows.append([run_trial(ground, rng) for _ in range(options.pairs // len(names))])
        print_coverage(name, np.array(rows[-1]))
    print_coverage("all", np.concatenate(rows))


def print_coverage(name: str, rows: np.ndarray) -> None:
    """Print the coverage and relative width of the intervals in `rows`, of (error, half-width)."""
    errors, half_widths = rows.T
    ratio = 2 * np.median(half_widths) / np.ptp(np.quantile(errors, [0.025, 0.975]))
    print(
        f"{name:24} {len(rows):4} pairs  {np.mean(np.abs(errors) <= half_widths):6.1%} held  "
        f"median width {ratio:.2f} times the errors' 95% range",
        flush=True,
    )


if __name__ == "__main__":
    main()
