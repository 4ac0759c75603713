"""Time a volume in one small polygon, in stores of increasing size. See docs/volumes.md."""

import argparse
import time
import warnings

import shapely

import terrafit
from benchmarks.scorecard import make_synthetic_case

RADIUS = 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sides", type=int, nargs="+", default=[1000, 2000, 3000], help="of stores, in metres"
    )
    warnings.simplefilter("ignore")
    for side in parser.parse_args().sides:
        points, _, grid = make_synthetic_case(2 * side**2, side, 0)
        surface = terrafit.fit(points[::2]).update(points[1::2], "later")
        polygon = shapely.Point(grid.west + side / 2, grid.south + side / 2).buffer(RADIUS)
        timings = []
        for base in ("toe", "array"):
            surface.volume(base, polygon)  # Warm up, to exclude imports and compilation.
            start, cpu_start = time.perf_counter(), time.process_time()
            surface.volume(base, polygon)
            timings.append(
                f"{time.perf_counter() - start:.2f} s ({time.process_time() - cpu_start:.2f} s of CPU)"
            )
        print(
            f"{len(points):>11,} points: {timings[0]} over the toe, {timings[1]} between surveys", flush=True
        )


if __name__ == "__main__":
    main()
