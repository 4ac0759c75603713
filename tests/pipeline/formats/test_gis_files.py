"""Rasters and vector layers that GDAL opens, and zip archives."""

import gzip
import json
import zipfile

import geopandas
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import shapely
from numpy.testing import assert_allclose, assert_array_equal

from pipeline.formats import gdal
from pipeline.formats.inputs import open_sources
from pipeline.paths import archives
from pipeline.settings import Settings
from pipeline.spatial.columns import X, Y, Z
from terrafit import TerrafitError, TerrafitNotice
from tests.pipeline.formats.support import (
    PLANE_POINTS,
    POINT_LAYER,
    write_plane_raster,
    write_ply,
    write_zip,
)
from tests.pipeline.support import (
    CELL_U,
    CELL_V,
    GRID,
    SOUTH,
    WEST,
    assert_is_plane,
    compute_plane,
    get_cli_error,
    grid_points,
    read_crs,
    read_points,
    write_las,
    write_text,
)
from tests.pipeline.web_server import serve_directory

CELLS = np.column_stack(
    [WEST + CELL_U.ravel(), SOUTH + CELL_V.ravel(), compute_plane(CELL_U, CELL_V).ravel()]
)
FILLED_GRID = (*GRID, "--max-gap", "inf")


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "delivery").mkdir()
    return tmp_path / "delivery"


@pytest.mark.parametrize(
    ("name", "driver"),
    [
        *((name, "AAIGrid") for name in ("a.asc", "a.txt", "a.grd")),
        *(("a.grd", driver) for driver in ("GSAG", "GS7BG")),
        ("a.bag", "BAG"),
        ("a.vrt", "VRT"),
        ("a.img", "HFA"),
        ("a.bil", "EHdr"),
        ("a.gpkg", "GPKG"),
        ("a.pix", "PCIDSK"),
    ],
)
def test_any_raster_gives_its_cells(tmp_path, name, driver):
    path = write_plane_raster(tmp_path / name, driver)
    cells = read_points(path, chunk_size=3000)
    assert_allclose(cells[np.lexsort((cells[:, X], -cells[:, Y]))], CELLS[1:], rtol=0, atol=0.001)
    (source,) = open_sources(path, Settings())
    assert (source.grid.west, source.grid.rows, source.grid.width) == (WEST, 100, 1)


def test_an_ascii_grid_of_three_columns_is_not_a_table(tmp_path):
    text = b"NCOLS 3\nNROWS 2\nXLLCENTER 10\nYLLCENTER 20\nCELLSIZE 1\n1.5 2.5 3.5\n4.5 5.5 6.5\n"
    (tmp_path / "a.txt").write_bytes(text)
    assert read_points(tmp_path / "a.txt")[[0, -1]].tolist() == [[10, 21, 1.5], [12, 20, 6.5]]
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(text))
    assert "is a grid" in get_cli_error(tmp_path / "a.txt.gz")


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [("1 2 3\nn/a 5 6", "'n/a'"), ("1 2 3 0\n4 5 6 0\n", "8 values"), ("1 2 3\n4", "4 values")],
)
def test_malformed_ascii_grid_is_rejected(tmp_path, body, expected_message):
    (tmp_path / "a.asc").write_text(f"ncols 3\nnrows 2\nxllcorner 10\nyllcorner 20\ncellsize 1\n{body}")
    assert expected_message in get_cli_error(tmp_path / "a.asc")


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD])
def test_zip_is_read_and_damage_reported_for_each_compression(tmp_path, method):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", method) as archive:
        archive.write(write_text(tmp_path / "a.xyz", PLANE_POINTS), "a.xyz")
    assert_allclose(read_points(path), PLANE_POINTS)
    content = path.read_bytes()
    path.write_bytes(content[:60] + b"\xff" * 140 + content[200:])
    assert "damaged" in get_cli_error(path)


def test_a_truncated_shapefile_is_refused(tmp_path):
    POINT_LAYER.to_file(path := tmp_path / "a.shp")
    path.write_bytes(path.read_bytes()[:20_000])
    assert "truncated" in get_cli_error(path)


@pytest.mark.parametrize("options", [{}, {"VAR_VERT_WKT": 'VERT_CS["MLLW",VERT_DATUM["MLLW",2000]]'}])
def test_bag_values_are_elevations(tmp_path, options):
    rasterio.shutil.copy(write_plane_raster(tmp_path / "a.tiff"), tmp_path / "a.bag", driver="BAG", **options)
    heights, cli_output = grid_points(tmp_path / "a.bag", "--max-gap", "inf")
    assert_is_plane(heights)
    assert "positive up" in cli_output


def test_table_with_asc_suffix_is_read(tmp_path):
    assert_array_equal(read_points(write_text(tmp_path / "a.asc", PLANE_POINTS)), PLANE_POINTS)


def test_ascii_grid_round_trip(tmp_path):
    heights, _ = grid_points(write_plane_raster(tmp_path / "a.asc", "AAIGrid"), "--max-gap", "inf")
    assert_is_plane(heights)
    assert read_crs(tmp_path / "a.tif").to_epsg() == 32610


def format_raster_vrt(source):
    return f"""<VRTDataset rasterXSize="9" rasterYSize="9"><GeoTransform>5,1,0,9,0,-1</GeoTransform>
        <VRTRasterBand dataType="Float32" band="1"><SimpleSource>
        <SourceFilename relativeToVRT="1">{source}</SourceFilename>
        </SimpleSource></VRTRasterBand></VRTDataset>"""


def format_layer_vrt(source):
    layer = f'<OGRVRTLayer name="a"><SrcDataSource>{source}</SrcDataSource></OGRVRTLayer>'
    return f"<OGRVRTDataSource>{layer}</OGRVRTDataSource>"


@pytest.mark.parametrize(
    "text",
    [
        format_raster_vrt("/vsicurl/URL/a.tiff?key=SECRET"),
        format_raster_vrt("URL/a.tiff"),
        format_raster_vrt('NETCDF:"URL/a.nc":z'),
        format_raster_vrt("inner.tif"),
        format_layer_vrt("/vsicurl/URL/a.gpkg"),
        "<WCS_GDAL><ServiceURL>URL/?</ServiceURL><CoverageName>a</CoverageName></WCS_GDAL>",
    ],
    ids=["vsicurl", "url", "opendap", "nested", "layer", "service"],
)
def test_local_file_with_network_reference_is_rejected(tmp_path, text):
    with serve_directory(tmp_path) as server:
        (tmp_path / "inner.tif").write_text(format_raster_vrt(f"/vsicurl/{server.url}/a.tiff"))
        (tmp_path / "a.vrt").write_text(text.replace("URL", server.url))
        message = get_cli_error(tmp_path / "a.vrt")
    assert ("network" in message or "web service" in message) and "SECRET" not in message
    assert not server.requests


@pytest.mark.parametrize(
    "text",
    [
        format_raster_vrt("/vsicurl/URL/a.tiff"),
        format_raster_vrt("URL/a.tiff"),
        format_layer_vrt("URL/a.json"),
    ],
)
def test_gdal_stays_offline_if_link_detection_fails(tmp_path, text, monkeypatch):
    monkeypatch.setattr(gdal, "_LINK_TAGS", ())
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    with serve_directory(tmp_path) as server, pytest.raises(TerrafitError):
        (tmp_path / "a.vrt").write_text(text.replace("URL", server.url))
        read_points(tmp_path / "a.vrt")
    assert not server.requests


def test_sidecar_change_updates_input_version(tmp_path):
    POINT_LAYER.to_file(tmp_path / "a.shp")
    for path, sidecar in (("a.shp", "a.dbf"), (write_plane_raster(tmp_path / "a.vrt", "VRT"), ".plain.tif")):
        (source,) = open_sources(tmp_path / path, Settings())
        before = source.get_version()
        (tmp_path / sidecar).write_bytes(b"other")
        assert source.get_version() != before


@pytest.mark.parametrize("name", ["a.gpkg", "a.shp", "a.geojson", "a.gdb"])
@pytest.mark.parametrize("z_location", ["geometry", "field", "field and zeros", "text"])
def test_point_layer_is_read(tmp_path, name, z_location):
    shapes = POINT_LAYER
    if z_location != "geometry":
        shapes = POINT_LAYER.set_geometry(
            POINT_LAYER.force_2d().force_3d() if "zeros" in z_location else POINT_LAYER.force_2d()
        )
        shapes = shapes.assign(ELEV=PLANE_POINTS[:, Z].astype(str if z_location == "text" else float))
    shapes.astype({"id": "int32"}).to_file(tmp_path / name, driver="OpenFileGDB" if name == "a.gdb" else None)
    assert_allclose(read_points(tmp_path / name, chunk_size=300), PLANE_POINTS, rtol=0, atol=1e-3)
    assert "32610" in open_sources(tmp_path / name, Settings())[0].reference.crs


def test_null_heights_are_dropped_and_counted(tmp_path):
    shapes = POINT_LAYER.set_geometry(POINT_LAYER.force_2d()).assign(height=PLANE_POINTS[:, Z])
    shapes.loc[:9, "height"], shapes.loc[20:21, "geometry"] = None, None
    shapes.to_file(tmp_path / "a.gpkg")
    heights, cli_output = grid_points(tmp_path / "a.gpkg", *FILLED_GRID)
    assert_is_plane(heights)
    assert "988 used" in cli_output and "12 not finite" in cli_output


@pytest.mark.parametrize("is_z_in_field", [False, True])
def test_lines_constrain_surface_between_vertices(tmp_path, is_z_in_field):
    levels = 100 + 3 * np.sin(np.arange(0, 101, 5) / 20)
    lines = [[(WEST + 5 * n, SOUTH + v, z) for v in (0, 100)] for n, z in enumerate(levels)]
    shapes = geopandas.GeoDataFrame({"Contour": levels}, geometry=shapely.linestrings(lines), crs=32610)
    (shapes.set_geometry(shapes.force_2d()) if is_z_in_field else shapes[["geometry"]]).to_file(
        tmp_path / "a.shp"
    )
    assert_allclose(grid_points(tmp_path / "a.shp", *GRID)[0], 100 + 3 * np.sin(CELL_U / 20), atol=0.05)


def test_layers_that_are_ambiguous_are_refused(tmp_path):
    POINT_LAYER.set_geometry(POINT_LAYER.force_2d()).to_file(tmp_path / "flat.shp")
    assert "--columns" in get_cli_error(tmp_path / "flat.shp")
    POINT_LAYER.set_geometry(POINT_LAYER.buffer(1)).to_file(path := tmp_path / "a.gpkg", layer="plots")
    assert "polygons" in get_cli_error(path)
    POINT_LAYER.to_file(path, layer="spots")
    assert len(read_points(path)) == 1000
    POINT_LAYER[:9].to_file(path, layer="checks")
    assert "--input-layer" in get_cli_error(path)
    assert len(read_points(path, input_layer="checks")) == 9


def test_geojson_in_map_units_has_no_crs(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"type": "MultiPoint", "coordinates": PLANE_POINTS.tolist()}))
    assert open_sources(tmp_path / "a.json", Settings())[0].reference.crs is None


def test_point_files_take_precedence_unless_other_files_are_named(directory):
    write_ply(directory / "mesh.ply", PLANE_POINTS[:7])
    POINT_LAYER[:5].to_file(directory / "index.shp")
    (directory / "README.txt").write_text("Flown in May.\n")
    write_plane_raster(directory / "old.txt", "AAIGrid")
    assert len(read_points(directory)) == len(CELLS) - 1
    write_las(directory / "a.las", PLANE_POINTS)
    write_zip(directory.parent / "copy.zip", directory).rename(directory / "copy.zip")
    with pytest.warns(TerrafitNotice, match=r"Grids.*left out \(4 in all\)"):
        assert len(read_points(directory)) == len(PLANE_POINTS)
    assert (
        len(read_points([directory, directory / "mesh.ply", directory / "*.shp"])) == len(PLANE_POINTS) + 12
    )


def test_zip_of_tiles_is_read(directory):
    for index, part in enumerate(np.array_split(PLANE_POINTS, 4)):
        (write_las if index % 2 else write_text)(directory / f"{index}.{'laz' if index % 2 else 'xyz'}", part)
    (directory / "README.txt").write_text("Flown in May.\n")
    path = write_zip(directory.parent / "a.zip", directory)
    assert_allclose(read_points(path, chunk_size=100), PLANE_POINTS, rtol=0, atol=1e-6)
    heights, cli_output = grid_points(path, *FILLED_GRID)
    assert_is_plane(heights)
    assert "1,000 used" in cli_output and "EPSG:32610" in cli_output


@pytest.mark.parametrize("name", ["a.shp", "a.bil", "a.asc", "a.ply"])
def test_zip_matches_its_directory(directory, name):
    if name in ("a.bil", "a.asc"):
        write_plane_raster(directory / name, "EHdr" if name == "a.bil" else "AAIGrid")
    else:
        POINT_LAYER.to_file(directory / name) if name == "a.shp" else write_ply(
            directory / name, PLANE_POINTS
        )
    path = write_zip(directory.parent / "a.zip", directory)
    assert_array_equal(read_points(path, chunk_size=400), read_points(directory))
    assert open_sources(path, Settings())[0].reference == open_sources(directory, Settings())[0].reference


def test_oversized_damaged_and_nested_archives_are_rejected(directory, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 100_000)
    path, rows = directory.parent / "a.zip", b"1,2,3\n" * 100_000
    (directory / "a.xyz").write_bytes(rows)
    assert "unpacks to 600,000" in get_cli_error(write_zip(path, directory))
    (directory.parent / "a.xyz.gz").write_bytes(gzip.compress(rows))
    assert "100 times its size" in get_cli_error(directory.parent / "a.xyz.gz")
    write_text(directory / "a.xyz", PLANE_POINTS)
    content = write_zip(path, directory).read_bytes()
    path.write_bytes(content[:-30])
    assert "truncated" in get_cli_error(path)
    path.write_bytes(content[:5000] + bytes(9) + content[5009:])
    assert "damaged" in get_cli_error(path)
    (directory / "inner.zip").write_bytes(content)
    assert "nested" in get_cli_error(write_zip(path, directory))


def test_archive_member_path_cannot_escape_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("../..\\b.xyz", "1 2 3\n4 5 6\n")
    assert str(open_sources(tmp_path / "a.zip", Settings())[0].path) == str(tmp_path / "a.zip/b.xyz")
    assert len(read_points(tmp_path / "a.zip")) == 2
