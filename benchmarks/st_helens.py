"""Skala's experiment: 6,743,176 points on Mount St Helens, fitted with 10,000 scattered centres.

Run from the repository's root: python -m benchmarks.st_helens DEM.tif [--placement even] [--map OUT.png]
"""

import argparse
import resource
import time
from pathlib import Path

import numpy as np
import rasterio
from scipy.interpolate import RectBivariateSpline

import terrafit
from pipeline.spatial.columns import X, Y, Z

POINT_COUNT, CENTRE_COUNT = 6_743_176, 10_000


def read_dem(path: Path) -> tuple[np.ndarray, np.ndarray, RectBivariateSpline]:
    """Return the ascending x and y of the cell centres at `path`, and a bicubic spline of the heights."""
    with rasterio.open(path) as raster:
        x = raster.bounds.left + raster.res[0] * (np.arange(raster.width) + 0.5)
        y = raster.bounds.bottom + raster.res[1] * (np.arange(raster.height) + 0.5)
        return x, y, RectBivariateSpline(x, y, raster.read(1)[::-1].T)


def sample_points(
    x: np.ndarray, y: np.ndarray, spline: RectBivariateSpline, point_count: int, seed: int
) -> np.ndarray:
    """Return `point_count` random points on `spline`, within the range of `x` and `y`."""
    xy = np.random.default_rng(seed).uniform((x[0], y[0]), (x[-1], y[-1]), (point_count, 2))
    return np.column_stack([xy, spline.ev(*xy.T)])


def draw_map(x: np.ndarray, y: np.ndarray, heights: np.ndarray, errors: np.ndarray, path: Path) -> None:
    """Save a hillshade of `heights` and a map of `errors`, both of shape (len(y), len(x)), to `path`."""
    from matplotlib.colors import LightSource
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    layout = {"origin": "lower", "extent": (0, (x[-1] - x[0]) / 1000, 0, (y[-1] - y[0]) / 1000)}
    shade = LightSource().hillshade(heights[::-1], dx=x[1] - x[0], dy=y[1] - y[0])[::-1]
    left.imshow(shade, cmap="gray", **layout)
    left.set(title="Fitted surface", xlabel="km east", ylabel="km north")
    image = right.imshow(errors, cmap="RdBu_r", vmin=-8, vmax=8, **layout)
    right.set(title="Fitted minus true height", xlabel="km east")
    figure.colorbar(image, label="m", extend="both")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dem", type=Path)
    parser.add_argument("--placement", default="rough")
    parser.add_argument("--kernel", default="wendland")
    parser.add_argument("--map", type=Path)
    arguments = parser.parse_args()
    x, y, spline = read_dem(arguments.dem)
    points = sample_points(x, y, spline, POINT_COUNT, seed=0)

    start = time.perf_counter()
    settings = {"centres": CENTRE_COUNT, "placement": arguments.placement, "kernel": arguments.kernel}
    surface = terrafit.fit(points, basis="scattered", crs="EPSG:26910", **settings)
    seconds, peak_bytes = (
        time.perf_counter() - start,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    )

    print(f"{seconds:.1f} s, peak {peak_bytes / 1e9:.2f} GB, {surface.info['fit']}")
    for name, check_points in ("fitted", points), ("new", sample_points(x, y, spline, 1_000_000, seed=1)):
        errors = surface.predict(check_points[:, X], check_points[:, Y]) - check_points[:, Z]
        print(
            f"At the {name} points: RMSE {np.sqrt(np.mean(errors**2)):.3f}, maximum {abs(errors).max():.1f}"
        )
    if arguments.map:
        heights = surface.predict(x, y[:, None])
        draw_map(x, y, heights, heights - spline(x, y).T, arguments.map)


if __name__ == "__main__":
    main()
