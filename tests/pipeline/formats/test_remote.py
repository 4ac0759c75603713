"""Inputs on a web server, and reads that are cropped to the bounds."""

import gzip
import json
import os
import pickle
import shutil
import time

import laspy
import numpy as np
import pandas as pd
import pytest
import rasterio
from numpy.testing import assert_allclose, assert_array_equal

import terrafit
from pipeline.formats.cropping import crop_sources
from pipeline.formats.inputs import open_sources
from pipeline.formats.source import read_coordinates
from pipeline.paths import web
from pipeline.paths.locations import parse_location
from pipeline.paths.redaction import redact_message
from pipeline.settings import Settings
from pipeline.spatial.columns import XY, X
from tests.pipeline.formats.support import (
    POINT_LAYER,
    write_ept,
    write_plane_raster,
    write_ply,
    write_zip,
)
from tests.pipeline.servers import find_free_port
from tests.pipeline.support import (
    SOUTH,
    WEST,
    compute_waves,
    get_cli_error,
    invoke_cli,
    read_heights,
    read_points,
    reproject_points,
    run_cli,
    sample_randomly,
    write_las,
    write_npy,
    write_text,
)
from tests.pipeline.web_server import serve_directory

POINTS = sample_randomly(compute_waves, 3000).round(3)
WIDE_POINTS = sample_randomly(compute_waves, 60_000, 400).round(3)
CORNER_BOUNDS = (WEST + 10, SOUTH + 10, WEST + 40, SOUTH + 40)
FIXED_FIT_FLAGS = ("--resolution", 1, "--spacing", 2, "--smoothing", 0.01, "--tension", 0.01)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (tmp_path / "site").mkdir()
    with serve_directory(tmp_path / "site") as server:
        yield server


def sort_rows(points):
    return points[np.lexsort(points.round(3).T)]


def read_window(inputs, *, is_stored=False, **keywords):
    settings = Settings.load(**keywords)
    sources = crop_sources(open_sources(inputs, settings), settings, is_stored=is_stored)
    return np.concatenate([rows for source in sources for rows in read_coordinates(source.chunks)]), sources[
        0
    ].window


@pytest.mark.parametrize("has_ranges", [True, False])
def test_each_format_is_read_by_url(server, has_ranges):
    directory, server.has_ranges = server.directory, has_ranges
    POINT_LAYER.to_file(directory / "a.shp")
    POINT_LAYER.to_parquet(directory / "a.parquet")
    (tiles := directory / "tiles").mkdir()
    paths = [
        write(directory / name, POINTS) for write, name in ((write_las, "a b+ü.laz"), (write_text, "a.csv"))
    ]
    paths += [write_npy(directory / "a.npy", POINTS), write_ply(directory / "a.ply", POINTS, "ascii")]
    paths += [
        write_plane_raster(directory / "a.tif"),
        write_plane_raster(directory / "b.asc", "AAIGrid"),
        write_plane_raster(directory / "a.vrt", "VRT"),
    ]
    shutil.copy(paths[0], tiles)
    for path in [*paths, directory / "a.shp", directory / "a.parquet", write_zip(directory / "a.zip", tiles)]:
        url = f"{server.url}/{path.name}"
        assert_array_equal(read_points(url, chunk_size=2000), read_points(path, chunk_size=2000))
        assert open_sources(url, Settings())[0].reference == open_sources(path, Settings())[0].reference


@pytest.mark.parametrize("data_type", ["laszip", "binary", "zstandard"])
def test_an_ept_set_gives_all_its_points(tmp_path, data_type):
    path = write_ept(tmp_path / "set", WIDE_POINTS[:3000], data_type)
    for source in (path, tmp_path):
        assert_allclose(
            sort_rows(read_points(source, chunk_size=999)), sort_rows(WIDE_POINTS[:3000]), rtol=0, atol=1e-6
        )


@pytest.mark.parametrize(
    ("page", "expected_message"),
    [
        ({"../../a": 5}, "DEPTH-X-Y-Z"),
        ({"URL/a": -1}, "DEPTH-X-Y-Z"),
        ({"0-0-0-0": -1}, "refers back"),
        ({"1-0-0-0": 5}, "1-0-0-0.laz is missing"),
        ({"0-0-0-0": 5}, "declares 5"),
    ],
)
def test_malformed_ept_set_is_rejected(tmp_path, server, page, expected_message):
    path = write_ept(tmp_path / "set", WIDE_POINTS[:500])
    (tmp_path / "set/ept-hierarchy/0-0-0-0.json").write_text(json.dumps(page).replace("URL", server.url))
    assert expected_message in get_cli_error(path) and not server.requests


def test_window_fetches_only_nearby_nodes_and_gives_same_surface(tmp_path, server):
    path, flags = (
        write_ept(server.directory / "set", WIDE_POINTS),
        ("--bounds", *CORNER_BOUNDS, *FIXED_FIT_FLAGS),
    )
    run_cli("run", f"{server.url}/set/ept.json", "-o", tmp_path / "part.tif", *flags)
    # The set has 17 nodes.
    assert len({request for request in server.requests if request.endswith(".laz")}) == 5
    cli_output = run_cli("run", path, "-o", tmp_path / "whole.tif", "--store", tmp_path / "store", *flags)
    assert "60,000 used" in cli_output and "cropped" not in cli_output
    assert_allclose(read_heights(tmp_path / "part.tif"), read_heights(tmp_path / "whole.tif"), atol=0.01)


def test_a_small_window_has_the_heights_of_a_wide_one(tmp_path):
    path = write_ept(tmp_path / "set", sample_randomly(compute_waves, 90_000, 300, 0.02))
    heights = []
    for margin in (0, 90):
        bounds = (WEST + 145 - margin, SOUTH + 145 - margin, WEST + 155 + margin, SOUTH + 155 + margin)
        run_cli("run", path, "-o", tmp_path / f"{margin}.tif", "--resolution", 1, "--bounds", *bounds)
        heights.append(read_heights(tmp_path / f"{margin}.tif")[margin : margin + 10, margin : margin + 10])
    expected = compute_waves(*np.meshgrid(np.arange(145.5, 155), np.arange(154.5, 145, -1)))
    small_error, wide_error = (np.sqrt(np.mean((values - expected) ** 2)) for values in heights)
    assert small_error < 1.2 * wide_error
    assert_allclose(*heights, rtol=0, atol=0.02)


def test_a_small_window_reads_its_margin_at_full_density(tmp_path):
    """The margin intersects 100 m nodes outside the bounds. The root node has only every 50th point."""
    points, bounds = (
        sample_randomly(compute_waves, 400_000, 400).round(3),
        (WEST + 145, SOUTH + 145, WEST + 155, SOUTH + 155),
    )
    path = write_ept(tmp_path / "set", points)
    window_points, window = read_window(path, bounds=bounds)
    assert window.box.west < WEST + 100
    assert_allclose(
        sort_rows(window_points), sort_rows(points[window.box.contains(points)]), rtol=0, atol=1e-6
    )


@pytest.mark.parametrize(("point_format", "expected_classes"), [(1, [2]), (6, [2, 11])])
def test_ept_classes_and_withheld_flags_count_as_in_a_laz_file(tmp_path, point_format, expected_classes):
    """Class 11 is a road surface only from point format 6 on."""
    index = np.arange(len(POINTS))
    classes, withheld = np.where(index % 7, 2, 11), index % 11 == 0
    points = POINTS + np.outer(withheld, [0, 0, 20])
    ept_path = write_ept(
        tmp_path / "set", points, "laszip", classes, withheld=withheld, point_format=point_format
    )
    laz_path = write_las(tmp_path / "a.laz", points, classes, withheld=withheld, point_format=point_format)
    run_cli("classify", ept_path, "-o", copy_path := tmp_path / "copy.laz")
    copy = laspy.read(copy_path)
    assert_allclose(
        sort_rows(copy.xyz[np.array(copy.withheld, bool)]), sort_rows(points[withheld]), rtol=0, atol=1e-6
    )
    for path in (laz_path, ept_path, copy_path):
        summary = json.loads(
            invoke_cli("run", path, "-o", tmp_path / "a.tif", "--overwrite", "--json").stdout
        )
        assert summary["surveys"][0]["classes"] == expected_classes
        assert summary["points"] == np.sum(np.isin(classes, expected_classes) & ~withheld)


def test_cropped_survey_is_reported_and_is_not_a_duplicate_of_full_survey(tmp_path, server):
    write_ept(server.directory / "set", WIDE_POINTS)
    url, store = f"{server.url}/set/ept.json", tmp_path / "store"
    with pytest.warns(terrafit.TerrafitNotice, match="cropped"):
        terrafit.fit(url, store, bounds=CORNER_BOUNDS)
    assert "cropped" in run_cli("info", store)
    assert "60,000 points" in run_cli("ingest", store, url, "--name", "whole")


def test_reprojected_and_disjoint_bounds(tmp_path):
    path = write_ept(tmp_path / "set", WIDE_POINTS)
    corners = reproject_points(np.reshape(CORNER_BOUNDS, (2, 2)), 32610, 4326).ravel().tolist()
    windows = read_window(path, bounds=CORNER_BOUNDS)[1], read_window(path, bounds=corners, to_crs=4326)[1]
    assert_allclose(windows[0].box, windows[1].box, rtol=0, atol=1)
    assert read_window(path, bounds=CORNER_BOUNDS, max_gap=500)[1] is None
    assert "miss the points" in get_cli_error(path, "--bounds", 0, 0, 9, 9)


@pytest.mark.parametrize("name", ["v14_pf7.copc.laz", "ept/ept.json"])
def test_a_window_of_a_real_octree_has_every_point_in_it(data, server, name, monkeypatch):
    monkeypatch.setattr("pipeline.formats.cropping.MAX_HOLE_WIDTH", 0)
    monkeypatch.setattr("pipeline.formats.cropping.GAP_HALO_SPACINGS", 1)
    server.directory, all_points = data / "formats", read_points(data / "formats" / name)
    bounds = np.quantile(all_points[:, XY], [0.2, 0.4], axis=0).ravel().tolist()
    points, window = read_window(f"{server.url}/{name}", bounds=bounds)
    assert 0 < len(points) < len(all_points) / 2
    assert_array_equal(sort_rows(points), sort_rows(all_points[window.box.contains(all_points)]))


def test_remote_tiles_and_blocks_outside_the_bounds_are_not_fetched(server):
    tiles = [
        write_las(server.directory / f"{n}.las", WIDE_POINTS + np.array([400 * n, 0, 0])) for n in range(2)
    ]
    read_window([f"{server.url}/{tile.name}" for tile in tiles], bounds=CORNER_BOUNDS)
    assert sum(server.sent_sizes) < 1.1 * tiles[0].stat().st_size
    profile = {
        "transform": rasterio.Affine(1, 0, WEST, 0, -1, SOUTH + 1024),
        "tiled": True,
        "dtype": "float32",
    }
    with rasterio.open(path := server.directory / "a.tif", "w", "GTiff", 1024, 1024, 1, **profile) as raster:
        raster.write(np.ones((1024, 1024)), 1)
    server.sent_sizes.clear()
    assert len(read_window(f"{server.url}/a.tif", bounds=CORNER_BOUNDS)[0]) == 100 * 100
    assert sum(server.sent_sizes) < 0.1 * path.stat().st_size


def test_remote_row_groups_outside_the_bounds_are_not_fetched(server):
    points = WIDE_POINTS[np.argsort(WIDE_POINTS[:, X])]
    pd.DataFrame(points, columns=list("xyz")).to_parquet(
        path := server.directory / "a.parquet", row_group_size=3000
    )
    fetched, window = read_window(f"{server.url}/a.parquet", bounds=CORNER_BOUNDS)
    assert_array_equal(fetched, points[window.box.contains(points)])
    assert sum(server.sent_sizes) < 0.5 * path.stat().st_size


@pytest.mark.parametrize("fault", [500, 503, 429, "cut"])
def test_transient_fault_is_retried(server, fault):
    write_npy(server.directory / "a.npy", POINTS)
    server.fault = lambda _request: fault if len(server.requests) % 2 else None
    assert_array_equal(read_points(f"{server.url}/a.npy"), POINTS)


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize(("is_chunked", "encoding"), [(True, None), (False, "gzip"), (True, "gzip")])
def test_chunked_and_compressed_responses_are_read(server, has_ranges, is_chunked, encoding):
    server.has_ranges, server.is_chunked, server.content_encoding = has_ranges, is_chunked, encoding
    for path in (
        write_las(server.directory / "a.laz", POINTS),
        write_text(server.directory / "a.csv", POINTS),
    ):
        url = f"{server.url}/{path.name}"
        assert_array_equal(read_points(url, chunk_size=2000), read_points(path, chunk_size=2000))
        assert parse_location(url).read_bytes() == path.read_bytes()


def test_a_gz_file_with_a_gzip_encoding_is_decompressed_once(server):
    path, server.content_encoding = write_text(server.directory / "a.csv", POINTS), "label"
    (server.directory / "a.csv.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert_array_equal(read_points(f"{server.url}/a.csv.gz"), read_points(path))


def test_an_empty_file_has_no_bytes(server):
    (server.directory / "a.prj").touch()
    assert parse_location(f"{server.url}/a.prj").open().read() == b""


@pytest.mark.parametrize(
    ("has_ranges", "header"), [(True, "ETag"), (False, "ETag"), (True, "Last-Modified"), (True, "size")]
)
def test_a_file_that_changes_between_requests_is_refused(server, has_ranges, header):
    server.has_ranges, server.has_etags = has_ranges, header == "ETag"
    path = write_npy(server.directory / "a.npy", POINTS)
    os.utime(path, (1e9, 1e9))
    (source,) = pickle.loads(pickle.dumps(open_sources(f"{server.url}/a.npy", Settings())))
    write_npy(path, WIDE_POINTS if header == "size" else POINTS + 1)
    os.utime(path, (1e9, 1e9 + 60 * (header == "Last-Modified")))
    with pytest.raises(
        terrafit.TerrafitError, match=rf"a\.npy changed while it was being read: its {header}"
    ):
        list(read_coordinates(source.chunks))


def test_a_request_that_times_out_is_retried(server, monkeypatch):
    monkeypatch.setattr(web, "TIMEOUT_SECONDS", 0.5)
    (server.directory / "a.bin").write_bytes(b"0123")
    server.fault = lambda _request: time.sleep(2) if len(server.requests) == 1 else None
    assert parse_location(f"{server.url}/a.bin").read_bytes() == b"0123"
    assert len(server.requests) >= 2


@pytest.mark.usefixtures("server")
def test_a_closed_port_is_reported_without_the_query(monkeypatch):
    monkeypatch.setattr(web, "RETRY_DELAYS", (0, 0))
    with pytest.raises(ConnectionError, match=r"a\.laz: .*Connection refused") as caught:
        parse_location(f"http://127.0.0.1:{find_free_port()}/a.laz?signature=SECRET").read_bytes()
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize("status", [401, 403, 404])
def test_client_error_is_not_retried_and_redacts_secrets(server, status):
    server.fault = lambda _request: status
    url = server.url.replace("//", "//me:SECRET@") + "/a.laz?signature=SECRET"
    with pytest.raises((ConnectionError, terrafit.TerrafitError), match=f"{server.url}/a.laz") as caught:
        terrafit.fit(url)
    assert "SECRET" not in str(caught.value) and len(server.requests) == 1


def test_http_error_is_not_reported_as_damaged_raster(server):
    write_plane_raster(server.directory / "a.tif")
    (source,) = open_sources(f"{server.url}/a.tif", Settings())
    server.fault = lambda request: 403 if "a.tif" in request.path else None
    with pytest.raises(ConnectionError, match=r"a\.tif"):
        list(read_coordinates(source.chunks))


def test_an_interrupted_fetch_resumes_with_a_new_signature_and_keeps_no_secret(tmp_path, server):
    write_npy(server.directory / "a.npy", WIDE_POINTS[:9000])
    credentials, store = set(), tmp_path / "store"

    def reject_expired_signature(request):
        credentials.add((request.headers["Authorization"], request.path))
        return (
            403 if "old" in request.path and int(request.headers["Range"].split("-")[1]) > 200_000 else None
        )

    server.fault, url = (
        reject_expired_signature,
        server.url.replace("//", "//me:SECRET@") + "/a.npy?key=SECRET//a%2B/",
    )
    flags = ("-o", tmp_path / "a.tif", "--store", store, "--chunk-size", 1000)
    failed = invoke_cli("run", f"{url}old", *flags)
    cli_output = failed.output + run_cli("run", f"{url}new", *flags)
    assert failed.exit_code == 1 and "of 9 chunks are already read" in cli_output
    assert credentials == {("Basic bWU6U0VDUkVU", f"/a.npy?key=SECRET//a%2B/{age}") for age in ("old", "new")}
    stored_bytes = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"SECRET" not in stored_bytes + cli_output.encode()
    assert "SECRET" not in repr(pickle.loads(pickle.dumps(parse_location(url))))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "No file https:/me:p@ss@host/a.tif?X-Amz=1&b=2. Correct it.",
            "No file https:/host/a.tif. Correct it.",
        ),
        (
            "'/vsicurl/http://host/a?sig=a%2F', and s3://k:s@b/a?.las",
            "'/vsicurl/http://host/a', and s3://b/a?.las",
        ),
        ("tiles/a?.laz of me@example.org", "tiles/a?.laz of me@example.org"),
    ],
)
def test_redact_message_removes_secrets(text, expected):
    assert redact_message(text) == expected
