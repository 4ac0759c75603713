"""Map projections: selecting one for geographic points, its area of use, and its scale on the ground.

A projection distorts lengths. Web Mercator, for example, doubles them at 60° N.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
lazy from pyproj import CRS
lazy from pyproj.crs import BoundCRS, ProjectedCRS
lazy from pyproj.crs.coordinate_operation import StereographicConversion, UTMConversion

from pipeline.crs.systems import get_horizontal_crs, get_transformer
from pipeline.errors import TerrafitError
from pipeline.spatial.columns import XY, XYZ, X, Y

# The maximum RMS distance of points from their mean, in degrees. Uniform points within the first fit in about
# one UTM zone of 6°. At the second, a stereographic projection stretches lengths by a third.
MAX_UTM_SPREAD, MAX_SPREAD = 2.0, 60.0
# The latitude of the polar circles, and the projections in which polar data is usually published.
POLAR_LATITUDE, POLAR_CRS = 66.56, {"N": "EPSG:3413", "S": "EPSG:3031"}
# The tolerance around an area of use, in degrees. A heuristic: a zone is often used slightly beyond its edge.
AREA_OF_USE_MARGIN = 2.0
# The counts that follow x, y and z in the result of `sum_directions`.
VALID_COUNT, OUT_OF_RANGE_COUNT, EAST_OF_180_COUNT = range(3, 6)
EMPTY_DIRECTION_SUMS = np.zeros(EAST_OF_180_COUNT + 1)


# The scale is computed at nodes this many metres apart, and interpolated between them. It changes over
# lengths like the Earth's radius R, so the error is about (spacing / R)^2 / 8, under one part in a million.
NODE_SPACING = 10_000.0
# The finite-difference step in metres: far above PROJ's rounding error, and far below NODE_SPACING.
DIFFERENCE_STEP = 10.0

MapStep = tuple[np.ndarray, np.ndarray]  # A displacement (dx, dy) in map coordinates.


def sum_directions(points: np.ndarray) -> np.ndarray:
    """Sum the geocentric unit vectors of `points` (n, 2 or more), given as longitude and latitude in degrees.

    Return shape (6,): the sum's x, y and z, and the counts of points that are valid, out of range, and east
    of 180°.
    """
    is_finite = np.isfinite(points[:, X]) & np.isfinite(points[:, Y])
    is_valid = (np.abs(points[:, X]) <= 360) & (np.abs(points[:, Y]) <= 90)
    longitude, latitude = np.radians(points[is_valid, XY].T)
    cos_latitude = np.cos(latitude)
    sums = cos_latitude @ np.cos(longitude), cos_latitude @ np.sin(longitude), np.sin(latitude).sum()
    return np.array([*sums, is_valid.sum(), (is_finite & ~is_valid).sum(), (longitude > np.pi).sum()])


def compute_spherical_mean(name: str, sums: np.ndarray) -> tuple[float, float, float]:
    """Return the mean longitude, mean latitude and RMS spread of points, in degrees.

    `sums` comes from `sum_directions`, and `name` identifies the input in error messages.
    """
    if sums[OUT_OF_RANGE_COUNT] > sums[VALID_COUNT]:
        raise TerrafitError(
            f"{name} should contain longitude and latitude, but {sums[OUT_OF_RANGE_COUNT]:,.0f} points are "
            "out of their range. Give the real coordinate system with --crs, or the columns' order with "
            "--columns."
        )
    x, y, z = sums[XYZ] / sums[VALID_COUNT] if sums[VALID_COUNT] else (1, 0, 0)
    spread = math.degrees(math.acos(min(math.hypot(x, y, z), 1)))
    # Round, so that the order of summation cannot decide between two zones.
    longitude, latitude = (
        round(math.degrees(a), 6) for a in (math.atan2(y, x), math.atan2(z, math.hypot(x, y)))
    )
    return longitude, latitude, spread


def select_local_projection(name: str, geographic: str, sums: np.ndarray) -> str:
    """Return the WKT of the points' UTM zone, or of a stereographic projection if no zone suits them.

    Within the polar circles that is the standard polar one. `geographic` is their CRS, `sums` comes from
    `sum_directions`, and `name` identifies the input in error messages.
    """
    longitude, latitude, spread = compute_spherical_mean(name, sums)
    if spread > MAX_SPREAD:
        raise TerrafitError(f"{name} spans too much of the globe for one map. Divide it into regions.")
    source = get_horizontal_crs(geographic)
    base = source.source_crs if source.is_bound and source.source_crs else source
    zone, hemisphere = int((longitude + 180) // 6) % 60 + 1, "N" if latitude >= 0 else "S"
    is_wgs84 = base.equals("EPSG:4326", ignore_axis_order=True)
    has_zone = spread <= MAX_UTM_SPREAD and -80 <= latitude <= 84
    if not has_zone and abs(latitude) > POLAR_LATITUDE:
        polar = CRS(POLAR_CRS[hemisphere])
        if is_wgs84:
            return polar.to_wkt()
        title = f"{base.name} / {polar.name.partition(' / ')[2]}"
        crs = ProjectedCRS(polar.coordinate_operation, title, geodetic_crs=base)
    elif not has_zone:
        title = f"{base.name} / Stereographic about {round(longitude)}, {round(latitude)}"
        crs = ProjectedCRS(
            StereographicConversion(round(latitude), round(longitude)), title, geodetic_crs=base
        )
    elif is_wgs84:
        return CRS.from_epsg((32600 if latitude >= 0 else 32700) + zone).to_wkt()
    else:
        title = f"{base.name} / UTM zone {zone}{hemisphere}"
        crs = ProjectedCRS(UTMConversion(str(zone), hemisphere), title, geodetic_crs=base)
    if source.is_bound:  # Preserve the datum shift from +towgs84 or +nadgrids.
        return BoundCRS(crs, source.target_crs, source.coordinate_operation).to_wkt()
    # PROJ would match an unnamed datum to any that has its ellipsoid.
    epsg_crs = CRS.from_epsg(code) if (code := crs.to_epsg()) else crs
    return (epsg_crs if epsg_crs.datum == crs.datum else crs).to_wkt()


def is_outside_area_of_use(crs: str, x: float, y: float, point_crs: str) -> bool:
    """Return whether (`x`, `y`), in `point_crs`, is over AREA_OF_USE_MARGIN outside the area of `crs`."""
    if (area := _get_area_of_use(crs)) is None:
        return False
    west, south, east, north, geographic_crs = area
    longitude, latitude = get_transformer(point_crs, geographic_crs).transform(x, y)
    return not (
        south - AREA_OF_USE_MARGIN <= latitude <= north + AREA_OF_USE_MARGIN
        and (longitude - west + AREA_OF_USE_MARGIN) % 360
        <= ((east - west) % 360 or 360) + 2 * AREA_OF_USE_MARGIN
    )


@lru_cache(maxsize=64)
def _get_area_of_use(text: str) -> tuple[float, float, float, float, str] | None:
    """Return the west, south, east and north limits of the CRS `text`, and the CRS that they are in."""
    crs = get_horizontal_crs(text)
    area, base = crs.area_of_use, crs.geodetic_crs
    if area is None and (code := crs.to_epsg()):
        area = CRS.from_epsg(code).area_of_use
    if area is None or base is None:
        return None
    is_greenwich_degrees = base.axis_info[0].unit_name == "degree" and not (
        base.prime_meridian and base.prime_meridian.longitude
    )
    return *area.bounds, base.to_wkt() if is_greenwich_degrees else "EPSG:4326"


class GroundScale(NamedTuple):
    """The metric tensor at each point: a map step has ground length sqrt(xx dx^2 + 2 xy dx dy + yy dy^2).

    Ground lengths are in the CRS's horizontal unit, such as feet, so a projection that is true to scale has
    (1, 0, 1).
    """

    xx: np.ndarray
    xy: np.ndarray
    yy: np.ndarray

    @property
    def area(self) -> np.ndarray:
        """The ground area of a unit of map area."""
        area: np.ndarray = np.sqrt(self.xx * self.yy - self.xy**2)
        return area

    def compute_length(self, dx: ArrayLike, dy: ArrayLike) -> np.ndarray:
        """Return the ground length of the short map step (`dx`, `dy`)."""
        step = np.asarray(dx), np.asarray(dy)
        return np.sqrt(self.compute_dot_product(step, step))

    def compute_dot_product(self, first: MapStep, second: MapStep) -> np.ndarray:
        """Return the dot product on the ground of the map steps `first` and `second`."""
        (ax, ay), (bx, by) = first, second
        product: np.ndarray = self.xx * ax * bx + self.xy * (ax * by + ay * bx) + self.yy * ay * by
        return product

    def compute_gradient(
        self, steps: tuple[MapStep, MapStep], rises: tuple[np.ndarray, np.ndarray]
    ) -> MapStep:
        """Return the east and north ground slopes, from the height `rises` over east and north `steps`.

        The east slope is perpendicular on the ground to the north step, although the east step may not be.
        """
        east_length, north_length = self.compute_length(*steps[0]), self.compute_length(*steps[1])
        cosine, north = (
            self.compute_dot_product(*steps) / (east_length * north_length),
            rises[1] / north_length,
        )
        return (rises[0] / east_length - north * cosine) / np.sqrt(1 - cosine**2), north


def compute_ground_scale(crs: str | None, x: ArrayLike, y: ArrayLike) -> GroundScale:
    """Return the scale of `crs` at the coordinates `x` and `y`, in their broadcast shape.

    The ground is the datum's ellipsoid. Without a map projection, as on a site grid, the scale is 1.
    """
    x, y = np.broadcast_arrays(np.asarray(x, float), np.asarray(y, float))
    is_finite = np.isfinite(x) & np.isfinite(y)
    if crs is None or not get_horizontal_crs(crs).is_projected or not is_finite.any():
        return GroundScale(np.ones(x.shape), np.zeros(x.shape), np.ones(x.shape))
    spacing = NODE_SPACING / get_horizontal_crs(crs).axis_info[0].unit_conversion_factor
    u, v = (np.where(is_finite, values, values[is_finite][0]) / spacing for values in (x, y))
    columns, rows = (np.arange(np.floor(values.min()), np.floor(values.max()) + 2) for values in (u, v))
    nodes = _compute_node_scales(crs, *np.meshgrid(columns * spacing, rows * spacing))
    (x_fraction, column), (y_fraction, row) = np.modf(u - columns[0]), np.modf(v - rows[0])
    corner = (row * len(columns) + column).astype(np.intp)

    def interpolate(values: np.ndarray) -> np.ndarray:
        south, north = (
            values.take(west) * (1 - x_fraction) + values.take(west + 1) * x_fraction
            for west in (corner, corner + len(columns))
        )
        return np.where(is_finite, south + (north - south) * y_fraction, np.nan)

    return GroundScale(*map(interpolate, nodes))


def _compute_node_scales(crs: str, x: np.ndarray, y: np.ndarray) -> GroundScale:
    """Compute the scale by differencing geocentric positions, which is valid at the poles and at 180°."""
    projected = get_horizontal_crs(crs)
    base, geod = projected.geodetic_crs, projected.get_geod()
    assert base and geod
    step, radians = (
        DIFFERENCE_STEP / projected.axis_info[0].unit_conversion_factor,
        base.axis_info[0].unit_conversion_factor,
    )

    def to_geocentric(dx: float, dy: float) -> np.ndarray:
        longitude, latitude = np.multiply(
            get_transformer(crs, base.to_wkt()).transform(x + dx, y + dy), radians
        )
        radius = geod.a / np.sqrt(1 - geod.es * np.sin(latitude) ** 2)
        parallel_radius = radius * np.cos(latitude)
        return np.array(
            [
                parallel_radius * np.cos(longitude),
                parallel_radius * np.sin(longitude),
                radius * (1 - geod.es) * np.sin(latitude),
            ]
        )

    with np.errstate(invalid="ignore"):
        east = (to_geocentric(step, 0) - to_geocentric(-step, 0)) / (2 * DIFFERENCE_STEP)
        north = (to_geocentric(0, step) - to_geocentric(0, -step)) / (2 * DIFFERENCE_STEP)
    scale = GroundScale((east * east).sum(0), (east * north).sum(0), (north * north).sum(0))
    # Where the projection is not defined the system is mislabelled, and ingest has warned of that.
    is_defined = np.isfinite(scale.xx + scale.yy) & (scale.xx * scale.yy > scale.xy**2)
    return GroundScale(
        *(np.where(is_defined, v, identity) for v, identity in zip(scale, (1, 0, 1), strict=True))
    )
