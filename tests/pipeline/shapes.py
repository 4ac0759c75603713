"""Synthetic sites and vector files for the tests of water and breaklines.

The coordinates `u` and `v` are in metres from (WEST, SOUTH).
"""

import warnings

import geopandas
import numpy as np
import rasterio
from shapely.affinity import translate

from tests.pipeline.support import SOUTH, WEST

CRS = "EPSG:32610"


def sample_uniform_xy(seed, count, west, south, east, north):
    rng = np.random.default_rng(seed)
    return rng.uniform(west, east, count), rng.uniform(south, north, count)


def make_survey(compute_height, u, v, noise=0.03):
    errors = np.random.default_rng(len(u)).normal(size=len(u)) * noise
    return np.column_stack([WEST + u, SOUTH + v, compute_height(u, v) + errors])


def make_basin(radius):
    """Return a height function that is 100 within `radius`, with banks of slope 0.5 around it."""
    return lambda u, v: 100 + np.clip((np.hypot(u, v) - radius) / 2, 0, 5)


def make_lake_survey(radius, seed=0):
    """Return one point per square metre around a lake of `radius`, and none on the water."""
    side = radius + 30
    u, v = sample_uniform_xy(seed, 4 * side**2, -side, -side, side, side)
    return make_survey(make_basin(radius), *(axis[np.hypot(u, v) > radius] for axis in (u, v)))


def predict_local(surface, u, v):
    return surface.predict(WEST + np.asarray(u), SOUTH + np.asarray(v))


def sample_disc(radius, count=2000):
    """Return `count` evenly distributed positions (u, v) within `radius` of the origin."""
    angles, radii = np.arange(count) * 2.39996, radius * np.sqrt(np.arange(count) / count)
    return radii * np.cos(angles), radii * np.sin(angles)


def write_shapes(path, *shapes, crs=CRS, **fields):
    frame = geopandas.GeoDataFrame(fields, geometry=[translate(s, WEST, SOUTH) for s in shapes], crs=CRS)
    with warnings.catch_warnings(action="ignore"):  # Writing a file without a CRS gives a warning.
        (frame.to_crs(crs) if crs else frame.set_crs(None, allow_override=True)).to_file(path)
    return path


def read_cells(path, band=1):
    """Return the cell centres (u, v) of a raster, and the values of `band`."""
    with rasterio.open(path) as raster:
        x, y = np.reshape(raster.xy(*np.indices(raster.shape)), (2, *raster.shape))
        return x - WEST, y - SOUTH, raster.read(band).astype(float)
