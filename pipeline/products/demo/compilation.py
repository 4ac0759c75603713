"""Four heterogeneous surveys of one bay, and the job file that combines them."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pyproj

from pipeline.products.demo.synthetic import DemoSite, compute_smoothstep, generate_hills, sample_uniform_xy
from pipeline.store.reference import METRES_PER_Z_UNIT

SITE = DemoSite(424_000, 5_060_000, "EPSG:6339+5703")
WIDTH, HEIGHT = 1600, 1000
DATUM_BELOW_NAVD88 = 0.6  # The chart datum of the single-beam survey, in metres.


def compute_ground_height(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the true height at (`x`, `y`).

    The terrain is a hilly coast in the east, and a seabed with a channel and a reef.
    """
    inland = x - 1120 - 130 * np.sin(y / 170 - 1.2)
    z = 0.022 * inland + (22 + 1.6 * generate_hills(x, y, 420, 30, seed=8)) * compute_smoothstep(
        inland, 0, 330
    )
    z -= 7 * np.exp(-(((y - 480 - 70 * np.sin(x / 190)) / 70) ** 2)) * compute_smoothstep(inland, -50, -400)
    reef = compute_smoothstep(np.hypot(x - 620, y - 640), 150, 30)
    height: np.ndarray = z + reef * (5 + 2.5 * generate_hills(x, y, 70, 15, seed=9))
    return height


def write_regional(path: Path) -> None:
    """Write an old, coarse grid of the whole bay to `path`. Its errors are about 1 m."""
    x, y = np.meshgrid(np.arange(0, WIDTH + 1, 40), np.arange(0, HEIGHT + 1, 40))
    SITE.write_grid(path, compute_ground_height(x, y) + 0.12 * generate_hills(x, y, 600, 150, seed=10), 40)


def write_single_beam(path: Path) -> None:
    """Write track lines 50 m apart to `path`, as longitude, latitude and feet below chart datum."""
    rng = np.random.default_rng(11)
    x, y = (axis.ravel() for axis in np.meshgrid(np.arange(250, 1300, 4.0), np.arange(75, 950, 50.0)))
    y += 3 * np.sin(x / 60 + y)
    depth = -compute_ground_height(x, y) - DATUM_BELOW_NAVD88 + rng.normal(0, 0.15, len(x))
    to_degrees = pyproj.Transformer.from_crs("EPSG:6339", "EPSG:6318", always_xy=True)
    rows = np.column_stack(
        [*to_degrees.transform(x + SITE.west, y + SITE.south), depth / METRES_PER_Z_UNIT["ft"]]
    )[depth > 0.5]
    np.savetxt(path, rows, "%.7f,%.7f,%.1f", header="longitude,latitude,depth (ft)", comments="")


def write_multibeam(path: Path) -> None:
    """Write multibeam depths around the reef to the CSV file `path`."""
    rng = np.random.default_rng(12)
    x, y = sample_uniform_xy(rng, (430, 380, 900, 800), 0.15)
    SITE.write_table(path, x, y, -compute_ground_height(x, y) + rng.normal(0, 0.06, len(x)), "depth")


def write_lidar(south: int, path: Path) -> None:
    """Write the ground points on land to `path`, for the half of the site that starts at y = `south`."""
    rng = np.random.default_rng(south)
    x, y = sample_uniform_xy(rng, (950, south, WIDTH, south + HEIGHT / 2), 0.1)
    z = compute_ground_height(x, y) + rng.normal(0, 0.05, len(x))
    SITE.write_cloud(path, x[z > 0], y[z > 0], z[z > 0], classification=2)


FILES = {
    "compilation/regional.tif": write_regional,
    "compilation/single_beam.csv": write_single_beam,
    "compilation/multibeam.csv": write_multibeam,
    "compilation/lidar/south.laz": partial(write_lidar, 0),
    "compilation/lidar/north.laz": partial(write_lidar, HEIGHT // 2),
    "compilation/bay.toml": partial(shutil.copyfile, Path(__file__).with_name("bay.toml")),
}
