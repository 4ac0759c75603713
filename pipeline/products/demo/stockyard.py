"""Two raw drone surveys of a stockyard, the outlines of its three piles, and its floor's design."""

from functools import partial
from pathlib import Path

import numpy as np
import shapely

from pipeline.products.demo.synthetic import DemoSite, compute_box_distance, generate_hills, sample_uniform_xy
from pipeline.products.meshes.mesher import Mesh
from pipeline.products.meshes.writing import MeshHeader, write_mesh
from pipeline.store.reference import Reference

SITE = DemoSite(531_000, 5_052_000, "EPSG:6339+5703")
BOX = (0, 0, 130, 80)
REPOSE_SLOPE = 0.65  # The tangent of the material's angle of repose.
# Each pile's crest, as a box, and its height in each month.
PILES = {
    "Gravel": ((28, 50, 28, 50), {"january": 7.0, "june": 9.5}),
    "Sand": ((66, 54, 104, 54), {"january": 7.0, "june": 7.0}),
    "Crushed rock": ((72, 20, 84, 22), {"january": 5.0, "june": 5.0}),
}
LOADER_BOXES = {"january": (40, 16, 48, 19), "june": (108, 26, 111, 34)}
GNSS_BIAS = {"january": 0.0, "june": 0.08}


def compute_ground_height(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the true height of the ground under the piles at (`x`, `y`)."""
    z: np.ndarray = 42 + 0.012 * x + 0.005 * y + 0.05 * generate_hills(x, y, 60, 6, seed=5)
    return z


def compute_pile_height(name: str, month: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the true height above the ground, at (`x`, `y`), of the pile `name` in `month`."""
    crest, heights = PILES[name]
    height = (
        heights[month]
        - REPOSE_SLOPE * np.hypot(compute_box_distance(x, y, crest), 1)
        + generate_hills(x, y, 14, 3, seed=6)
    )
    if (name, month) == ("Sand", "june"):  # Its east end has been excavated.
        height = np.minimum(height, 0.8 * (np.hypot(x - 112, y - 47) - 20))
    clipped_height: np.ndarray = np.maximum(height, 0)
    return clipped_height


def write_flight(month: str, path: Path) -> None:
    """Write the point cloud of `month` to `path`. It includes a parked loader and a GNSS bias."""
    rng = np.random.default_rng(list(LOADER_BOXES).index(month))
    x, y = sample_uniform_xy(rng, BOX, 6)
    z = compute_ground_height(x, y) + sum(compute_pile_height(name, month, x, y) for name in PILES)
    z += 3.2 * (compute_box_distance(x, y, LOADER_BOXES[month]) == 0)
    SITE.write_cloud(path, x, y, z + GNSS_BIAS[month] + rng.normal(0, 0.025, len(z)))


def write_outlines(path: Path) -> None:
    """Write a polygon for each pile to `path`, 2 m outside its widest toe."""
    outlines = {
        name: shapely.MultiPoint([crest[:2], crest[2:]]).convex_hull.buffer(
            heights["june"] / REPOSE_SLOPE + 2, 4
        )
        for name, (crest, heights) in PILES.items()
    }
    SITE.write_polygons(path, outlines)


def write_floor(path: Path) -> None:
    """Write the true ground under the piles to the LandXML file `path`, with a vertex every 5 m."""
    x, y = np.meshgrid(*(np.arange(0.0, side + 1, 5) for side in BOX[2:]))
    south_west, row_size = np.arange(x.size).reshape(x.shape)[:-1, :-1].reshape(-1, 1), x.shape[1]
    faces = np.vstack(
        [south_west + np.array([0, 1, row_size]), south_west + np.array([1, row_size + 1, row_size])]
    )
    x, y = x.ravel(), y.ravel()
    mesh = Mesh(np.column_stack([x + SITE.west, y + SITE.south, compute_ground_height(x, y)]), faces)
    write_mesh(path, [mesh], MeshHeader("Floor", Reference(crs=SITE.crs), (3, 3, 3), {}))


FILES = {
    "stockyard/january.laz": partial(write_flight, "january"),
    "stockyard/june.laz": partial(write_flight, "june"),
    "stockyard/piles.gpkg": write_outlines,
    "stockyard/floor.xml": write_floor,
}
