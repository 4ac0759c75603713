"""Classes, damage and coordinate systems in LAS files."""

import struct
import subprocess
import sys

import laspy
import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import terrafit
from pipeline.formats.inputs import open_sources
from pipeline.settings import Settings
from pipeline.spatial.columns import Z
from tests.pipeline.support import (
    GRID,
    PROBE,
    assert_is_plane,
    compute_plane,
    compute_waves,
    get_cli_error,
    grid_points,
    read_points,
    run_cli,
    sample_randomly,
    sample_regularly,
    to_local_xy,
    write_las,
)


def sample_offset_plane(z_offset, seed):
    return sample_randomly(lambda u, v: compute_plane(u, v) + z_offset, 200, seed=seed)


@pytest.mark.parametrize("ground_class", [2, 1])
def test_noise_classes_are_dropped(tmp_path, ground_class):
    points = np.vstack(
        [sample_regularly(compute_plane), sample_offset_plane(-30, 1), sample_offset_plane(80, 2)]
    )
    classes = np.repeat([ground_class, 7, 18], [40_000, 200, 200])
    heights, cli_output = grid_points(write_las(tmp_path / "a.las", points, classes), *GRID)
    assert_is_plane(heights)
    assert "400 dropped (400 noise)" in cli_output


@pytest.mark.parametrize(("point_format", "name"), [(1, "a.las"), (6, "a.las"), (6, "a.laz")])
def test_withheld_points_are_dropped(tmp_path, point_format, name):
    points, withheld = (
        np.vstack([sample_regularly(compute_plane), sample_offset_plane(25, 1)]),
        np.arange(40_200) >= 40_000,
    )
    heights, cli_output = grid_points(
        write_las(tmp_path / name, points, 2, withheld=withheld, point_format=point_format), *GRID
    )
    assert_is_plane(heights)
    assert "200 dropped (200 withheld)" in cli_output


def test_unclassified_points_are_classified_with_a_notice(tmp_path):
    heights, cli_output = grid_points(
        write_las(tmp_path / "a.las", sample_regularly(compute_plane), 0), *GRID
    )
    assert_is_plane(heights)
    assert "ground was found by terrafit: 40,000 of 40,000 points" in cli_output


def test_water_class_constrains_lake_level(tmp_path):
    points = sample_regularly(lambda u, v: 100 + 0.3 * np.maximum(np.hypot(u - 50.5, v - 50.5) - 12, 0))
    heights, _ = grid_points(
        write_las(tmp_path / "a.las", points, np.where(points[:, Z] == 100, 9, 2)), *GRID
    )
    assert_allclose(heights[PROBE], 100, atol=0.1)


def test_seabed_class_takes_precedence_over_water(tmp_path):
    points, classes = (
        np.vstack([sample_regularly(compute_plane), sample_offset_plane(20, 1)]),
        np.repeat([40, 9], [40_000, 200]),
    )
    assert_is_plane(grid_points(write_las(tmp_path / "a.las", points, classes), *GRID)[0])


def test_water_returns_beside_a_quay_are_not_seabed(tmp_path):
    """The laser misses the seabed in the quay's shadow, which is 1.5 m wide."""
    ground = sample_randomly(lambda u, _v: np.where(u < 50, -5, 2), 10_000)
    ground = ground[np.abs(to_local_xy(ground)[0] - 49.25) > 0.75]
    water = sample_randomly(lambda u, _v: 0 * u, 10_000, seed=1)
    water = water[to_local_xy(water)[0] < 50]
    classes = np.append(np.where(ground[:, Z] < 0, 40, 2), np.full(len(water), 9))
    surface = terrafit.fit(write_las(tmp_path / "a.las", np.vstack([ground, water]), classes))
    assert surface.info["surveys"][0]["points"] - len(ground) < 0.002 * len(water)


def test_ground_is_interpolated_under_building(tmp_path):
    points = sample_regularly(compute_plane)
    is_roof = (np.abs(np.array(to_local_xy(points)) - 50) < 20).all(axis=0)
    points[is_roof, Z] += 8
    assert_is_plane(grid_points(write_las(tmp_path / "a.las", points, np.where(is_roof, 6, 2)), *GRID)[0])


def test_classes_are_decided_once_for_all_files(tmp_path):
    unclassified = write_las(tmp_path / "b.las", sample_offset_plane(9, 1), 1)
    assert_is_plane(
        grid_points(write_las(tmp_path / "a.las", sample_regularly(compute_plane)), unclassified, *GRID)[0]
    )


def test_classes_without_ground_must_be_named(tmp_path):
    path = write_las(tmp_path / "a.las", sample_regularly(compute_plane), 6)
    assert "--classes" in get_cli_error(path)
    assert "has classes 6" in get_cli_error(path, "--classes", "2,9")
    assert_is_plane(grid_points(path, "--classes", 6, *GRID)[0])


@pytest.mark.parametrize("extra_bytes", [0, 5])
def test_a_truncated_las_is_refused(tmp_path, extra_bytes):
    path = write_las(tmp_path / "short.las", sample_regularly(compute_plane))
    with laspy.open(path) as reader:
        byte_count = (
            reader.header.offset_to_point_data + 30_000 * reader.header.point_format.size + extra_bytes
        )
    path.write_bytes(path.read_bytes()[:byte_count])
    message = get_cli_error(path)
    assert all(part in message for part in ("short.las", "truncated", "40,000", "30,000"))


@pytest.mark.parametrize("fraction", [0, 0.001, 0.02, 0.5, 0.999])
def test_a_truncated_laz_is_refused(tmp_path, fraction):
    path = write_las(tmp_path / "short.laz", sample_randomly(compute_waves, 120_000))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    assert "short.laz is truncated" in get_cli_error(path)


def test_missing_crs_gives_warning_and_raster_without_crs(tmp_path):
    heights, cli_output = grid_points(
        write_las(tmp_path / "a.las", sample_regularly(compute_plane), crs=None), *GRID
    )
    assert_is_plane(heights)
    assert "Warning: The input has no coordinate system" in cli_output
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert raster.crs is None


@pytest.mark.parametrize("point_format", range(11))
def test_every_field_of_every_point_format_is_read_as_laspy_reads_it(point_format):
    rng, header = (
        np.random.default_rng(point_format),
        laspy.LasHeader(point_format=point_format, version="1.4"),
    )
    header.add_extra_dim(laspy.ExtraBytesParams("odd", "u1"))
    header.scales, header.offsets = [0.01, 0.001, 0.25], [5e5, -4e6, 7]
    records = np.frombuffer(rng.bytes(500 * header.point_format.size), header.point_format.dtype())
    cloud = laspy.LasData(header, laspy.PackedPointRecord(records, header.point_format))
    (batch,) = open_sources(cloud, Settings.load())[0].chunks
    assert_array_equal(batch.points, cloud.xyz)
    for actual, name in zip(
        (*batch.returns.T, batch.classes, batch.withheld),
        ("return_number", "number_of_returns", "classification", "withheld"),
        strict=True,
    ):
        assert_array_equal(actual, np.asarray(cloud[name]))


@pytest.mark.parametrize("declared_count", [50_000, 100_000, 119_000, 120_000])
def test_a_laz_is_read_up_to_the_count_in_its_header(tmp_path, declared_count):
    path = write_las(tmp_path / "a.laz", sample_randomly(compute_waves, 120_000))
    expected, content = laspy.read(path).xyz[:declared_count], bytearray(path.read_bytes())
    content[247:255] = declared_count.to_bytes(8, "little")
    path.write_bytes(content)
    assert_array_equal(read_points(path, chunk_size=60_000), expected)


@pytest.mark.parametrize("declared_count", [50_001, 10**13])
def test_a_laz_count_beyond_its_chunks_is_refused(tmp_path, declared_count):
    content = bytearray((path := write_las(tmp_path / "a.laz", sample_regularly(compute_plane))).read_bytes())
    content[247:255] = declared_count.to_bytes(8, "little")
    path.write_bytes(content)
    assert f"declares {declared_count:,} points, and its chunks hold at most 50,000" in get_cli_error(path)


@pytest.mark.parametrize("stated_chunk_size", [0, 50_000, 2**32 - 1])
def test_a_pointwise_laz_is_read_and_classified(tmp_path, stated_chunk_size):
    """Compressor type 1 writes the content of one chunk, without the chunk table and its offset."""
    path = write_las(tmp_path / "a.laz", sample_randomly(compute_waves, 3000), point_format=1)
    expected, content = laspy.read(path).xyz, bytearray(path.read_bytes())
    (start,) = struct.unpack_from("<I", content, 96)
    (table_offset,) = struct.unpack_from("<q", content, start)
    codec_offset = content.index(b"laszip encoded") + 52
    struct.pack_into("<H", content, codec_offset, 1)
    struct.pack_into("<I", content, codec_offset + 12, stated_chunk_size)
    path.write_bytes(content[:start] + content[start + 8 : table_offset])
    assert_array_equal(read_points(path), expected)
    (source,) = open_sources(path, Settings(chunk_size=1200))
    assert [len(batch.points) for chunk in source.chunks for batch in chunk.read()] == [1200, 1200, 600]
    run_cli("classify", path, "-o", tmp_path / "b.laz", "--chunk-size", 1200)
    assert_array_equal(laspy.read(tmp_path / "b.laz").xyz, expected)
    path.write_bytes(path.read_bytes()[:-2000])
    assert "a.laz is truncated" in get_cli_error(path)


@pytest.mark.parametrize("name", ["a.las", "a.tif"])
def test_geokeys_in_an_unusual_unit_print_nothing(tmp_path, name):
    """PROJ prints from C, so a subprocess reads the file. Unit 9005 is Clarke's foot."""
    keys = [
        1,
        1,
        0,
        5,
        1024,
        0,
        1,
        1,
        2048,
        0,
        1,
        4326,
        3072,
        0,
        1,
        32767,
        3074,
        0,
        1,
        16010,
        3076,
        0,
        1,
        9005,
    ]
    if name == "a.las":
        record = laspy.VLR("LASF_Projection", 34735, "", np.array(keys, "<u2").tobytes())
        write_las(tmp_path / name, sample_regularly(compute_plane), point_format=1, crs=None, vlrs=[record])
    else:
        tags = {34735: tuple(keys), 33550: (1.0, 1.0, 0.0), 33922: (0.0, 0.0, 0.0, 5e5, 4e6, 0.0)}
        Image.new("F", (9, 9)).save(tmp_path / name, tiffinfo=tags)
    script = """
import os, sys, pyproj
from pipeline.formats.inputs import open_sources
from pipeline.settings import Settings
environment = dict(os.environ)
print(pyproj.CRS(open_sources(sys.argv[1], Settings())[0].reference.crs).axis_info[0].unit_conversion_factor)
assert os.environ.get("PROJ_DATA") == environment.get("PROJ_DATA")
"""
    process = subprocess.run([sys.executable, "-c", script, tmp_path / name], capture_output=True, text=True)
    assert process.stderr == ""
    assert float(process.stdout) == pytest.approx(0.3047972654, rel=1e-9)
