"""Raster tiles that are cut and named by a client's polygons."""

import json

import ezdxf
import numpy as np
import pytest
import shapely
from numpy.testing import assert_allclose

import terrafit
from terrafit import TerrafitError, TerrafitNotice
from tests.pipeline.shapes import CRS, read_cells, write_shapes
from tests.pipeline.support import SOUTH, WEST, compute_plane, read_heights, sample_randomly

WEST_HALF, EAST_HALF = shapely.box(0, 0, 20, 40), shapely.box(20, 0, 50, 40)


@pytest.fixture(scope="module")
def surface():
    return terrafit.fit(sample_randomly(compute_plane, 3000, 40), crs=CRS, resolution=1, max_gap=np.inf)


def write_tiles(surface, directory, *polygons, crs=CRS, **fields):
    index = write_shapes(directory / "index.gpkg", *polygons, crs=crs, **fields)
    surface.write(
        directory / "dem.tif", tile_index=index, overwrite=True, nodata=-9999 if crs != CRS else None
    )
    return sorted(path.name for path in (directory / "dem_tiles").iterdir())


def test_tiles_have_the_extents_and_names_of_the_index(surface, tmp_path):
    polygons, fields = (
        [WEST_HALF, EAST_HALF, shapely.box(90, 0, 99, 9)],
        {"id": [1, 2, 3], "TILE": list("ABC")},
    )
    assert write_tiles(surface, tmp_path, *polygons, **fields) == ["A.tif", "B.tif"]
    u, v, z = read_cells(tmp_path / "dem_tiles" / "B.tif")
    assert (u.min(), u.max(), v.min(), v.max()) == (20.5, 49.5, 0.5, 39.5)
    assert_allclose(z, np.where(u < 40, compute_plane(u, v), np.nan), atol=0.01)
    assert write_tiles(surface, tmp_path, WEST_HALF, name=["renamed"]) == ["renamed.tif"]
    (tmp_path / "dem_tiles" / "notes.tif").touch()
    with pytest.raises(TerrafitError, match="more than earlier tiles"):
        write_tiles(surface, tmp_path, WEST_HALF, name=["renamed"])


@pytest.mark.parametrize("crs", [CRS, "EPSG:4326"])
def test_oblique_tiles_partition_the_raster(surface, tmp_path, crs):
    corners = np.array([(-1, -1), (42, -1), (42, 41.3), (-1, 41.3)])
    write_tiles(surface, tmp_path, *shapely.polygons(corners[[[0, 1, 2], [0, 2, 3]]]), crs=crs)
    expected = read_heights(surface.write(tmp_path / "whole.tif"))
    assert np.array_equal(read_heights(tmp_path / "dem.vrt"), expected)
    assert sum((read_heights(path) > 0).sum() for path in (tmp_path / "dem_tiles").iterdir()) == expected.size


def test_dxf_tiles_are_named_by_the_text_inside_them(surface, tmp_path):
    document = ezdxf.new()
    for name, polygon in ("A1", WEST_HALF), ("A2", EAST_HALF):
        corners = shapely.get_coordinates(polygon)[:-1] + np.array([WEST, SOUTH])
        document.modelspace().add_lwpolyline(corners.tolist(), close=True)
        document.modelspace().add_text(name, dxfattribs={"insert": corners.mean(axis=0).tolist()})
    document.saveas(tmp_path / "index.dxf")
    surface.write(tmp_path / "dem.tif", tile_index=tmp_path / "index.dxf")
    assert sorted(path.name for path in (tmp_path / "dem_tiles").iterdir()) == ["A1.tif", "A2.tif"]
    assert read_heights(tmp_path / "dem_tiles/A2.tif").shape == (40, 30)


@pytest.mark.filterwarnings("ignore:Non closed ring")
def test_unclosed_polygon_is_reported(surface, tmp_path):
    rings = [shapely.get_coordinates(half) + np.array([WEST, SOUTH]) for half in (WEST_HALF, EAST_HALF)]
    features = [
        {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring.tolist()]}}
        for ring in (rings[0], rings[1][:-1])
    ]
    (path := tmp_path / "index.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "features": features})
    )
    with pytest.warns(TerrafitNotice, match="not closed. The first is feature 2"):
        surface.write(tmp_path / "dem.tif", tile_index=path)


def test_names_stay_in_the_directory(surface, tmp_path):
    names = ["../../up", "/root", r"C:\survey\NW 7.laz", "12/34 <&>"]
    files = write_tiles(surface, tmp_path, *[WEST_HALF] * 4, name=names)
    assert files == ["12_34 ___.tif", "NW 7.tif", "_.._up.tif", "_root.tif"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dem.vrt", "dem_tiles", "index.gpkg"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/b", "A_B"], "'a/b' and 'A_B' .* would both be written"),
        (["..", "b"], "cannot name a file"),
        (["NUL", "b"], "cannot name a file"),
        (["a" * 300, "b"], "cannot name a file"),
    ],
)
def test_unusable_names_are_refused(surface, tmp_path, names, message):
    with pytest.raises(TerrafitError, match=message):
        write_tiles(surface, tmp_path, WEST_HALF, EAST_HALF, name=names)
    assert [path.name for path in tmp_path.iterdir()] == ["index.gpkg"]


@pytest.mark.parametrize(
    ("polygon", "message"),
    [(shapely.box(90, 0, 99, 9), "No polygon"), (shapely.box(0, 0, 1e5, 1e5), "far more than the grid")],
)
def test_unusable_polygons_are_refused(surface, tmp_path, polygon, message):
    with pytest.raises(TerrafitError, match=message):
        write_tiles(surface, tmp_path, polygon)
