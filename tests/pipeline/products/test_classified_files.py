"""The header, records and reference of the files that `classify` writes, as laspy reads them."""

import struct

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.vlrlist import VLRList
from numpy.testing import assert_allclose, assert_array_equal

from pipeline.crs.conversion import apply_overrides
from pipeline.formats.inputs import open_sources
from pipeline.settings import Settings
from tests.pipeline.classification.support import (
    assert_equal_except_classes,
    get_classify_error,
    run_classify,
)
from tests.pipeline.scenes import make_village
from tests.pipeline.support import run_cli, write_las, write_text

POINTS = make_village(30)[0]


def read_reference(path, **keywords):
    settings = Settings.load(**keywords)
    return apply_overrides(open_sources(path, settings)[0].reference, settings)


def get_descriptors(cloud):
    return cloud.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs


def write_with_extra_bytes(path, no_data=-1):
    """Write the field `echo`, whose descriptor states a no-data value and the range 3 to 8."""
    cloud = laspy.read(write_las(path, POINTS, 1))
    cloud.add_extra_dim(laspy.ExtraBytesParams("echo", "i2", no_data=[no_data]))
    cloud.echo = np.resize([no_data, 3, 8], len(POINTS))
    cloud.write(path)
    content = bytearray(path.read_bytes())
    struct.pack_into("<q16xq", content, content.index(b"echo") + 60, 3, 8)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("heading", "crs", "sign", "z_unit", "datum"),
    [
        ("depth", "EPSG:32610", -1, None, None),
        ("Elev (ft)", "EPSG:32610", 1, "ft", None),
        ("Depth (ftUS)", "EPSG:32610", -1, "us-ft", None),
        ("Elev (m)", "EPSG:2992", 1, "m", None),
        ("Elev (ft)", None, 1, "ft", None),
        ("depth", "EPSG:32610+5715", -1, "m", "Mean Sea Level"),
        ("z", "EPSG:32610+6360", 1, "us-ft", "North American Vertical Datum 1988"),
    ],
)
def test_a_table_keeps_its_sign_unit_and_datum(tmp_path, heading, crs, sign, z_unit, datum):
    path = write_text(tmp_path / "a.csv", POINTS, f"x,y,{heading}")
    cloud = run_classify(path, *(("--crs", crs) if crs else ()))
    assert_allclose(cloud.xyz, POINTS * (1, 1, sign), rtol=0, atol=1e-3)
    reference = read_reference(tmp_path / "out.laz")
    assert (reference.positive, reference.z_unit, reference.datum) == ("up", z_unit, datum)
    (record,) = cloud.vlrs.get("WktCoordinateSystemVlr")
    assert record.string.startswith(("PROJCS[", "COMPD_CS[", "VERT_CS[")) and cloud.header.global_encoding.wkt
    if z_unit:
        axis = cloud.header.parse_crs().axis_info[-1]
        metres_per_unit = {"m": 1, "ft": 0.3048, "us-ft": 1200 / 3937}[z_unit]
        assert (axis.direction, axis.unit_conversion_factor) == (
            "up",
            pytest.approx(metres_per_unit, rel=1e-9),
        )
    if not crs:
        assert read_reference(tmp_path / "out.laz", crs="EPSG:32610").z_unit == z_unit


@pytest.mark.parametrize(
    "crs", ["EPSG:32610@2020.5", pyproj.CRS(32610).to_3d().to_wkt()], ids=["epoch", "ellipsoid"]
)
def test_a_table_keeps_its_epoch_and_ellipsoidal_heights(tmp_path, crs):
    cloud = run_classify(path := write_text(tmp_path / "a.csv", POINTS), "--crs", crs)
    expected, actual = read_reference(path, crs=crs), read_reference(tmp_path / "out.laz")
    assert (actual.epoch, actual.datum) == (expected.epoch, expected.datum) != (None, None)
    assert cloud.header.parse_crs().to_2d().to_epsg() == 32610


def test_heights_above_ground_of_depths_are_positive_up(tmp_path):
    points, is_ground = make_village(60)
    path = write_text(tmp_path / "a.csv", points * (1, 1, -1), "x,y,depth")
    heights = run_classify(path, "--classify", "always", "--height-above-ground").HeightAboveGround
    assert np.median(np.abs(heights[is_ground])) < 0.05 and np.median(heights[~is_ground]) > 7


@pytest.mark.parametrize("flags", [(), ("--height-above-ground",)])
def test_extra_bytes_keep_their_descriptors(tmp_path, flags):
    path = write_with_extra_bytes(tmp_path / "a.las")
    original, copy = laspy.read(path), run_classify(path, *flags)
    assert_equal_except_classes(copy, original)
    echo, *added = get_descriptors(copy)
    assert bytes(echo) == bytes(get_descriptors(original)[0])
    assert (echo.no_data, echo.min, echo.max) == (-1, 3, 8)
    assert [(field.name, field.min, field.max) for field in added] == [
        (b"HeightAboveGround", None, None)
    ] * len(flags)


def test_merged_extra_bytes_omit_range_and_require_equal_no_data(tmp_path):
    paths = [write_with_extra_bytes(tmp_path / f"{n}.las", no_data) for n, no_data in enumerate((-1, -1, 0))]
    run_cli("classify", *paths[:2], "-o", tmp_path / "out.laz")
    (echo,) = get_descriptors(laspy.read(tmp_path / "out.laz"))
    assert (echo.no_data, echo.min, echo.max) == (-1, None, None)
    assert "no-data values" in get_classify_error(*paths[1:], "-o", tmp_path / "other.laz")


def test_undocumented_extra_bytes_do_not_displace_the_heights(tmp_path):
    path = write_with_extra_bytes(tmp_path / "a.las")
    expected = run_classify(path, "--height-above-ground")
    path.write_bytes(path.read_bytes().replace(b"LASF_Spec", b"surveyors"))
    actual = run_classify(path, "--height-above-ground")
    assert_array_equal(actual.HeightAboveGround, expected.HeightAboveGround)
    assert actual.ExtraBytes.tobytes() == expected.echo.tobytes()


@pytest.mark.parametrize("name", ["out.las", "out.laz"])
@pytest.mark.parametrize("version", ["1.3", "1.4"])
def test_the_waveform_record_is_kept(tmp_path, version, name):
    cloud = laspy.convert(
        laspy.read(write_las(tmp_path / "a.las", POINTS, 1, point_format=1)),
        point_format_id=4,
        file_version=version,
    )
    cloud.header.global_encoding.waveform_data_packets_internal = True
    samples = bytes(range(256))
    record = struct.pack("<2x16sHQ32s", b"LASF_Spec", 65535, len(samples), b"") + samples
    if version == "1.4":
        cloud.evlrs = VLRList(
            [laspy.VLR("surveyor", 7, "", b"note"), laspy.VLR("LASF_Spec", 65535, "", samples)]
        )
    cloud.write(path := tmp_path / "a.las")
    content = bytearray(path.read_bytes() + record * (version == "1.3"))
    struct.pack_into("<Q", content, 227, len(content) - len(record))
    path.write_bytes(content)
    copy = run_classify(path, "--height-above-ground", name=name)
    assert_equal_except_classes(copy, cloud)
    assert (tmp_path / name).read_bytes()[copy.header.start_of_waveform_data_packet_record :] == record
    assert [evlr.record_data for evlr in copy.evlrs or []] == [b"note", samples] * (version == "1.4")
    (tmp_path / "b.las").write_bytes(content)
    assert "waveform" in get_classify_error(path, tmp_path / "b.las", "-o", tmp_path / "joined.laz")


@pytest.mark.parametrize("point_format", [1, 6])
def test_legacy_counts_are_set_only_for_legacy_point_formats(tmp_path, point_format):
    cloud = laspy.read(write_las(tmp_path / "a.las", POINTS, 1, point_format=point_format))
    cloud = laspy.convert(cloud, file_version="1.4")
    cloud.return_number = np.resize([1, 1, 2], len(POINTS))
    cloud.write(tmp_path / "a.las")
    assert run_classify(tmp_path / "a.las").header.point_count == 1800
    expected = (1800, 1200, 600, 0, 0, 0) if point_format < 6 else (0,) * 6
    assert struct.unpack_from("<6I", (tmp_path / "out.laz").read_bytes(), 107) == expected


def test_merge_rejects_mixed_gps_time_types(tmp_path):
    week_path, standard_path = (write_las(tmp_path / name, POINTS, 1) for name in ("a.las", "b.las"))
    cloud = laspy.read(standard_path)
    cloud.header.global_encoding.gps_time_type = laspy.header.GpsTimeType.STANDARD
    cloud.write(standard_path)
    assert "GPS week time" in get_classify_error(week_path, standard_path, "-o", tmp_path / "out.laz")
    assert not (tmp_path / "out.laz").exists()
