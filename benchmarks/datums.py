"""Compare CRS conversions with PROJ's cs2cs, and measure the cost of a geoid conversion in a whole run.

python -m benchmarks.datums agree
python -m benchmarks.datums speed [--points 1e7]

Both need EGM96 in a PROJ data directory, and `agree` needs cs2cs and the grids of Debian's proj-data.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import laspy
import numpy as np
import pyproj

import terrafit
from pipeline.crs.operations import DEFAULT_GRID_DIRECTORIES
from pipeline.crs.view import View
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.columns import XY, X, Y, Z
from pipeline.store.points import PointSet
from pipeline.store.store import Store

# The source CRS, the target CRS, a longitude and a latitude. A code after + that is not a vertical CRS means
# ellipsoidal heights.
CRS_PAIRS = [
    ("4979", "32610+5773", -123, 37),
    ("32610+4979", "32610+5773", -122.3, 46.2),
    ("32645+5773", "32645+4979", 86.9, 28),  # the Himalaya, where the geoid is steepest
    ("2227+6360", "26910+5703", -122, 37.5),  # US survey feet
    ("2992+8228", "26910+6360", -123, 44),  # international feet
    ("32611+5715", "32612+5714", -114, 30),  # depths
    ("32617+6358", "32617+5703", -81, 26),  # depths in feet
    ("25832+5799", "25833+5799", 12, 55.6),  # a vertical ensemble
    ("25832+4937", "32632+5773", 10, 56),  # two horizontal ensembles
    ("4979", "32660+5773", 180, 52),  # the antimeridian
    ("32601+4979", "3832+5773", 180, -17),
    ("7912", "6339+6319", -122, 38),  # ITRF2014 to NAD83(2011)
    ("31467", "25832", 9, 50),  # an NTv2 grid
    ("27200", "2193", 175, -41),
    ("27700+5773", "32630+4979", -2, 53),  # a Helmert shift and a geoid
    ("4979", "3031+5773", 100, -89.99),
]


def run_cs2cs(source, target, points):
    """Convert `points`, rows of (x, y, z), from the CRS `source` to `target`. cs2cs uses each CRS's axis
    order.
    """

    def reorder_axes(rows, crs):
        is_north_first = [axis.direction for axis in pyproj.CRS(crs).axis_info[:2]] == ["north", "east"]
        return rows[:, [1, 0, 2]] if is_north_first else rows

    install_prefix = Path(subprocess.check_output(["which", "cs2cs"], text=True).strip()).resolve().parents[1]
    search_path = os.pathsep.join([str(install_prefix / "share/proj"), *DEFAULT_GRID_DIRECTORIES])
    text = "\n".join(" ".join(f"{value:.12f}" for value in row) for row in reorder_axes(points, source))
    output = subprocess.check_output(
        ["cs2cs", "--no-ballpark", "-d", "12", source, target],
        input=text,
        text=True,
        env=os.environ | {"PROJ_DATA": search_path, "PROJ_NETWORK": "OFF"},
    )
    return reorder_axes(np.loadtxt(output.splitlines()), target)


def compute_max_errors(actual, expected, crs):
    """Return the maximum horizontal and vertical differences of `actual` from `expected`, in millimetres."""
    axes, errors = pyproj.CRS(crs).axis_info, actual - expected
    if pyproj.CRS(crs).is_geographic:
        horizontal_errors = pyproj.Geod(ellps="WGS84").inv(*actual[:, XY].T, *expected[:, XY].T)[2]
    else:
        horizontal_errors = np.hypot(*errors[:, XY].T) * axes[0].unit_conversion_factor
    return 1000 * horizontal_errors.max(), 1000 * np.abs(errors[:, Z]).max() * axes[-1].unit_conversion_factor


def check_agreement():
    """Return whether input and output conversions are within 1 mm of cs2cs for every pair of CRSs.

    2,000 points over 2 km are converted into a store by `update`, and from the store's CRS as an output is.
    """
    warnings.simplefilter("ignore")
    rng, max_error = np.random.default_rng(0), 0.0
    print(f"{'From':12}{'To':12}   In: xy, z (mm)   Out: xy, z (mm)")
    for source_code, target_code, longitude, latitude in CRS_PAIRS:
        source, target = f"EPSG:{source_code}", f"EPSG:{target_code}"
        local_crs = f"+proj=aeqd +lon_0={longitude} +lat_0={latitude} +datum=WGS84"
        u, v = rng.uniform(-1000, 1000, (2, 2000))
        x, y = pyproj.Transformer.from_crs(local_crs, source, always_xy=True).transform(u, v)
        points = np.column_stack([x, y, 300 + u / 10 + v / 20])
        expected = run_cs2cs(source, target, points)
        with tempfile.TemporaryDirectory() as directory:
            surface = terrafit.fit(expected[:200], f"{directory}/store", crs=target)
            surface.update(points, "later", crs=source, transform_accuracy=10)
            store = Store.open(f"{directory}/store")
            later = PointSet.from_fitted(store.files, store.manifest.surveys[1:])
            stored = np.concatenate(list(later.read(UNBOUNDED_BOX)))[:, :3]
        nearest = np.linalg.norm(stored[:, None, XY] - expected[:, XY], axis=2).argmin(axis=1)
        view = View.from_reference(store.manifest.reference, source, longitude, Box(*store.manifest.extent))
        inverse_expected = run_cs2cs(target, source, expected)
        x, y = view.to_store(inverse_expected[:, X], inverse_expected[:, Y], lambda *_, z=expected[:, Z]: z)
        errors = (
            *compute_max_errors(stored, expected[nearest], target),
            compute_max_errors(np.column_stack([x, y, expected[:, Z]]), expected, target)[0],
            compute_max_errors(
                np.column_stack([inverse_expected[:, XY], view.convert_heights(expected[:, Z], x, y)]),
                inverse_expected,
                source,
            )[1],
        )
        max_error = max(max_error, *errors)
        print(f"{source_code:12}{target_code:12}" + "".join(f"{error:9.3f}" for error in errors))
    print(f"The largest difference is {max_error:.3f} mm.")
    return max_error < 1


def write_cloud(path, point_count, side, crs):
    """Write `point_count` ground points in a square of `side` metres as LAS, and return its `path`."""
    rng = np.random.default_rng(0)
    u, v = rng.random((2, point_count)) * side
    cloud = laspy.create(point_format=6)
    cloud.header.scales, cloud.header.offsets = [0.001] * 3, [500_000, 4_100_000, 0]
    cloud.header.vlrs.append(laspy.VLR("LASF_Projection", 2112, "", pyproj.CRS(crs).to_wkt().encode()))
    cloud.x, cloud.y = 500_000 + u, 4_100_000 + v
    cloud.z = 100 + 20 * np.sin(u / 90) * np.cos(v / 70) + rng.normal(0, 0.05, point_count)
    cloud.classification = np.full(point_count, 2)
    cloud.write(path)
    return path


def time_command(*arguments):
    """Return the wall and CPU seconds of the terrafit command with these `arguments`."""

    def read_clocks():
        return np.array([time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])])

    start = read_clocks()
    command = [sys.executable, "-c", "from pipeline.cli import main; main()", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)
    return read_clocks() - start


def measure_speed(point_count, run_count):
    """Time runs on `point_count` shuffled points, ten per square metre, with and without a geoid."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        cloud = write_cloud(directory / "gnss.las", point_count, (point_count / 10) ** 0.5, "EPSG:32610+4979")
        # One noise point on the geoid comes first, so that the cloud is converted to its datum.
        first = laspy.read(write_cloud(directory / "first.las", 1, 1, "EPSG:32610+5773"))
        first.classification = [7]
        first.write(directory / "first.las")
        common_flags = "-o", directory / "dem.tif", "--resolution", 1, "--overwrite"
        cases = {
            "no conversion": [cloud],
            "on output": [cloud, "--to-crs", "EPSG:32610+5773"],
            "on input": [directory / "first.las", cloud],
        }
        times = [
            [time_command("run", *case, *common_flags) for case in cases.values()] for _ in range(run_count)
        ]
    min_times = np.min(times, axis=0)
    for label, (wall, cpu), (wall_overhead, cpu_overhead) in zip(
        cases, min_times, min_times / min_times[0] - 1, strict=True
    ):
        print(f"{label:15}{wall:6.2f} s ({wall_overhead:+.0%}), CPU {cpu:6.2f} s ({cpu_overhead:+.0%})")
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["agree", "speed"])
    parser.add_argument("--points", type=float, default=1e7)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    sys.exit(
        not (
            check_agreement() if options.part == "agree" else measure_speed(int(options.points), options.runs)
        )
    )
