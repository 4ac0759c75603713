"""Measure the time that water detection and breaklines add to a run, and water's effect on errors in voids.

See docs/water.md.
"""

import argparse
import resource
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pyogrio
import shapely

import terrafit
from benchmarks.scorecard import compute_synthetic_heights, load_case, make_synthetic_case
from pipeline.spatial.columns import XY, Z

POINT_COUNT, SIDE, CRS = 2_000_000, 1414, "EPSG:32610"
LINE_COUNT, SEGMENTS_PER_LINE = 1000, 100


def compare_variants(source: Path, run_count: int, **variants: list) -> str:
    """Time `terrafit run` on `source` with the flags of each of `variants`, and describe the minimum times.

    The variants alternate for `run_count` rounds, and each is compared with the first.
    """
    min_times = dict.fromkeys(variants, np.full(2, np.inf))
    for _ in range(run_count):
        for name, flags in variants.items():
            command = [
                "terrafit",
                "run",
                source,
                "-o",
                source.with_suffix(".tif"),
                "--overwrite",
                "--crs",
                CRS,
            ]
            start = np.array([time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])])
            subprocess.run([*command, *flags], check=True, capture_output=True)
            end = np.array([time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])])
            min_times[name] = np.minimum(min_times[name], end - start)
    baseline = next(iter(min_times.values()))
    return "; ".join(
        f"{name} {wall:.2f} s ({wall / baseline[0] - 1:+.0%}), "
        f"{cpu:.2f} s of CPU ({cpu / baseline[1] - 1:+.0%})"
        for name, (wall, cpu) in min_times.items()
    )


def measure_water(directory: Path, run_count: int) -> None:
    """Time water detection on dry terrain, and on terrain whose lowest 3% is flooded and has no returns."""
    points = make_synthetic_case(POINT_COUNT, SIDE, 0)[0]
    for name, rows in {
        "dry": points,
        "lakes": points[points[:, Z] > np.quantile(points[:, Z], 0.03)],
    }.items():
        np.save(source := directory / f"{name}.npy", rows)
        print(f"{name}: {compare_variants(source, run_count, none=['--water', 'none'], auto=[])}", flush=True)


def measure_breaklines(directory: Path, run_count: int) -> None:
    """Time a run with winding 3-D breaklines of 1 m segments, which cover the site and cross each other."""
    points, _, grid = make_synthetic_case(POINT_COUNT, SIDE, 0)
    np.save(source := directory / "site.npy", points)
    rng = np.random.default_rng(1)
    headings = rng.uniform(0, 2 * np.pi, (LINE_COUNT, 1)) + rng.normal(
        0, 0.1, (LINE_COUNT, SEGMENTS_PER_LINE + 1)
    ).cumsum(1)
    vertices = np.exp(1j * headings).cumsum(1) + rng.uniform(0, SIDE, (LINE_COUNT, 2)) @ [[1], [1j]]
    z = compute_synthetic_heights(vertices.real.ravel(), vertices.imag.ravel(), 0).reshape(vertices.shape)
    lines = shapely.linestrings(np.stack([vertices.real + grid.west, vertices.imag + grid.south, z], axis=2))
    pyogrio.raw.write(
        directory / "lines.gpkg", shapely.to_wkb(lines), [], [], geometry_type="LineString Z", crs=CRS
    )
    print(
        compare_variants(source, run_count, plain=[], breaklines=["--breaklines", directory / "lines.gpkg"]),
        flush=True,
    )


def score_voids(files: list[Path], seed_count: int) -> None:
    """Print the scorecard's RMSE in voids for each of `files`, without and with water detection."""
    for name in (f"{file}:{kind}" for file in files for kind in ("voids", "wide")):
        mean_squares, water_body_count = np.zeros(2), 0
        for seed in range(seed_count):
            points, check_points, _ = load_case(name, seed)
            surface = terrafit.fit(points, water="none")
            for index in range(2):
                mean_squares[index] += (
                    np.mean((surface.predict(*check_points[:, XY].T) - check_points[:, Z]) ** 2) / seed_count
                )
                water_body_count += len(surface.info["water"])
                surface.update(water="auto")
        without_water, with_water = np.sqrt(mean_squares)
        print(
            f"{Path(name).name}: RMSE {without_water:.4f}, "
            f"and {with_water:.4f} with {water_body_count} area(s) of water"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["water", "breaklines", "voids"])
    parser.add_argument("files", type=Path, nargs="*", help="of real ground, for voids")
    parser.add_argument("--runs", type=int, default=3, help="or seeds, for voids")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.part == "voids":
        score_voids(arguments.files, arguments.runs)
        return
    with tempfile.TemporaryDirectory() as directory:
        {"water": measure_water, "breaklines": measure_breaklines}[arguments.part](
            Path(directory), arguments.runs
        )


if __name__ == "__main__":
    main()
