"""Multibeam surveys of a channel before and after dredging, with depths below the ellipsoid."""

from functools import partial
from pathlib import Path

import numpy as np
import shapely

from pipeline.products.demo.synthetic import (
    DemoSite,
    compute_box_distance,
    compute_smoothstep,
    generate_hills,
    sample_uniform_xy,
)

SITE = DemoSite(430_000, 5_118_000, "EPSG:6339")
BOX = (0, 0, 360, 160)
CHANNEL_SECTIONS = {"West reach": (30, 50, 180, 110), "East reach": (180, 50, 330, 110)}
DESIGN_DEPTH = 10.0
BOULDER_XY = (228.0, 71.0)


def compute_datum_separation(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the depth of chart datum below the ellipsoid at (`x`, `y`)."""
    separation: np.ndarray = 24.3 + 0.0004 * x - 0.0002 * y
    return separation


def compute_depth_before(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the true depth below chart datum at (`x`, `y`) while a sandbar crosses the channel."""
    bar = 2.4 * np.exp(-(((x - 150 - 0.5 * y) / 75) ** 2))
    sand_waves = 0.12 * np.sin(x / 2.6 + 2 * np.sin(y / 17))
    channel = 5.5 + (5.1 - bar) * compute_smoothstep(np.abs(y - 80), 75, 25)
    depth: np.ndarray = channel + sand_waves + 0.2 * generate_hills(x, y, 90, 12, seed=7)
    return depth


def compute_depth_after(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the true depth below chart datum at (`x`, `y`) after dredging.

    The cut is 0.3 m below `DESIGN_DEPTH`, has side slopes of 1 in 4, and exposes a boulder.
    """
    section_distance = np.minimum(*(compute_box_distance(x, y, box) for box in CHANNEL_SECTIONS.values()))
    cut = DESIGN_DEPTH + 0.3 + 0.06 * np.sin(y / 1.3) - section_distance / 4
    boulder = 0.95 * compute_smoothstep(np.hypot(x - BOULDER_XY[0], y - BOULDER_XY[1]), 2.6, 0.6)
    depth: np.ndarray = np.maximum(compute_depth_before(x, y), cut - boulder)
    return depth


def write_soundings(box: tuple[float, ...], seed: int, path: Path, *, is_dredged: bool) -> None:
    """Write one sounding per square metre of `box` to `path`, as depths below the ellipsoid.

    `seed` sets the positions and the noise, and `is_dredged` selects the seabed after dredging.
    """
    rng = np.random.default_rng(seed)
    x, y = sample_uniform_xy(rng, box, 1)
    depth = (compute_depth_after if is_dredged else compute_depth_before)(x, y) + rng.normal(0, 0.04, len(x))
    SITE.write_table(path, x, y, depth + compute_datum_separation(x, y), "depth")


def write_separation(path: Path) -> None:
    """Write the datum separation to the GeoTIFF `path`, with 50 m cells."""
    SITE.write_grid(
        path, compute_datum_separation(*np.meshgrid(np.arange(0, 401, 50), np.arange(0, 201, 50))), 50
    )


def write_channel_sections(path: Path) -> None:
    """Write the polygons of `CHANNEL_SECTIONS` to `path`."""
    SITE.write_polygons(path, {name: shapely.box(*box) for name, box in CHANNEL_SECTIONS.items()})


FILES = {
    "dredging/before.csv": partial(write_soundings, BOX, 1, is_dredged=False),
    "dredging/after.csv": partial(write_soundings, BOX, 2, is_dredged=True),
    "dredging/crossline.csv": partial(write_soundings, (118, 5, 122, 155), 3, is_dredged=True),
    "dredging/separation.tif": write_separation,
    "dredging/channel.gpkg": write_channel_sections,
}
