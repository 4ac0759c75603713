"""Shapes that the made-up sites are built from. Lengths are in metres."""

from pathlib import Path
from typing import NamedTuple

import laspy
import numpy as np
import pyogrio.raw
import pyproj
import rasterio
import shapely


def generate_hills(
    x: np.ndarray, y: np.ndarray, max_wavelength: float, min_wavelength: float, seed: int
) -> np.ndarray:
    """Return the heights at (`x`, `y`) of random ridges, with a mean near 0 and slopes of about 1 in 10.

    Their wavelengths range from `max_wavelength` to `min_wavelength`, and `seed` sets their directions and
    phases.
    """
    rng, z = np.random.default_rng(seed), np.zeros(np.shape(x), np.float32)
    x, y = np.asarray(x, np.float32), np.asarray(y, np.float32)  # Sines are much faster in float32.
    for wavelength in np.geomspace(max_wavelength, min_wavelength, 12).tolist():
        angle, phase = (rng.random(2) * 2 * np.pi).tolist()
        east, north = float(np.cos(angle)) / wavelength, float(np.sin(angle)) / wavelength
        along, across = x * east + y * north, y * east - x * north
        z += wavelength / 60 * (0.64 - np.abs(np.sin(np.pi * along + np.sin(1.7 * across) + phase)))
    return z.astype(float)


def compute_smoothstep(value: np.ndarray, start: float, end: float) -> np.ndarray:
    """Return a smooth step, from 0 where `value` is `start` to 1 where it is `end`."""
    fraction = np.clip((value - start) / (end - start), 0, 1)
    step: np.ndarray = fraction**2 * (3 - 2 * fraction)
    return step


def compute_box_distance(x: np.ndarray, y: np.ndarray, box: tuple[float, ...]) -> np.ndarray:
    """Return the distance from (`x`, `y`) to `box`, (west, south, east, north), or 0 inside it."""
    west, south, east, north = box
    distance: np.ndarray = np.hypot(x - np.clip(x, west, east), y - np.clip(y, south, north))
    return distance


def sample_uniform_xy(rng: np.random.Generator, box: tuple[float, ...], density: float) -> np.ndarray:
    """Return random x and y in `box`, with shape (2, n). `density` is in points per square metre."""
    west, south, east, north = box
    count = round((east - west) * (north - south) * density)
    return rng.uniform((west, south), (east, north), (count, 2)).T


class DemoSite(NamedTuple):
    """The origin and CRS of a synthetic site. Its methods take coordinates in metres from that origin."""

    west: float
    south: float
    crs: str

    def write_cloud(self, path: Path, x: np.ndarray, y: np.ndarray, z: np.ndarray, **fields: object) -> None:
        """Write `x`, `y` and `z`, each of shape (n,), to the LAS or LAZ file `path`.

        `fields` are laspy dimensions. By default, each point is an unclassified single return.
        """
        header = laspy.LasHeader(point_format=6)
        header.scales, header.offsets = np.full(3, 0.001), np.array([self.west, self.south, 0])
        header.add_crs(pyproj.CRS(self.crs))
        cloud = laspy.LasData(header)
        cloud.x, cloud.y, cloud.z = x + self.west, y + self.south, z
        for name, values in ({"return_number": 1, "number_of_returns": 1} | fields).items():
            cloud[name] = np.full(len(z), values, np.uint8)
        cloud.write(path)

    def write_table(self, path: Path, x: np.ndarray, y: np.ndarray, z: np.ndarray, z_name: str) -> None:
        """Write `x`, `y` and `z`, each of shape (n,), to the CSV file `path`, with `z` headed `z_name`."""
        rows = np.column_stack([x + self.west, y + self.south, z])
        np.savetxt(path, rows, "%.3f", ",", header=f"easting,northing,{z_name}", comments="")

    def write_grid(self, path: Path, values: np.ndarray, cell_size: float) -> None:
        """Write `values`, whose rows run northward, to the GeoTIFF `path`.

        The cells are `cell_size` metres wide, and the first is centred on the site's origin.
        """
        rows, columns = values.shape
        transform = rasterio.Affine(
            cell_size, 0, self.west - cell_size / 2, 0, -cell_size, self.south + (rows - 0.5) * cell_size
        )
        with rasterio.open(path, "w", "GTiff", columns, rows, 1, self.crs, transform, "float32") as raster:
            raster.write(values[::-1], 1)

    def write_polygons(self, path: Path, polygons: dict[str, shapely.Geometry]) -> None:
        """Write `polygons` to the vector file `path`, with their keys in the field "name"."""
        shapes = shapely.transform(list(polygons.values()), lambda xy: np.add(xy, (self.west, self.south)))
        names = np.array(list(polygons), object)
        pyogrio.raw.write(
            path, shapely.to_wkb(shapes), [names], ["name"], geometry_type="Polygon", crs=self.crs
        )
