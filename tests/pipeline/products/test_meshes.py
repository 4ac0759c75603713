"""Meshes: their tolerance, topology, breaklines, water and files."""

from xml.etree import ElementTree

import ezdxf
import geopandas
import numpy as np
import pytest
import shapely
from matplotlib.tri import LinearTriInterpolator, Triangulation
from numpy.testing import assert_allclose

import terrafit
from pipeline.products.meshes import mesher
from terrafit import TerrafitError, TerrafitNotice
from tests.pipeline.formats.test_designs import PILE_OUTLINE, compute_pile
from tests.pipeline.shapes import (
    CRS,
    make_lake_survey,
    make_survey,
    sample_disc,
    sample_uniform_xy,
    write_shapes,
)
from tests.pipeline.support import SOUTH, WEST, compute_waves, invoke_cli, run_cli, sample_randomly, write_npy


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("pile") / "store"
    terrafit.fit(sample_randomly(compute_pile, 20_000, 50, 0.01), path, crs=CRS)
    return path


def interpolate_mesh(mesh, u, v):
    """Return the heights of `mesh` by Matplotlib, which refuses overlapping faces and duplicate vertices."""
    (x, y, z), faces = mesh[0].T, mesh[1]
    return LinearTriInterpolator(Triangulation(x - WEST, y - SOUTH, faces), z)(u, v).filled(np.nan)


def compute_cell_errors(surface, mesh, **settings):
    """Return the errors of `mesh` at the filled cells, and assert that it covers those and no others."""
    expected = surface.to_xarray(layers="elevation", **settings).elevation.compute()
    heights = interpolate_mesh(mesh, *np.meshgrid(expected.x - WEST, expected.y - SOUTH))
    assert np.array_equal(np.isnan(heights), np.isnan(expected))
    return (heights - expected.values)[np.isfinite(heights)]


def assert_has_no_cracks(mesh):
    """Assert that the faces are anticlockwise, and that only the edges of their union have a single face."""
    triangles = shapely.polygons(mesh.vertices[mesh.faces])
    assert shapely.is_ccw(shapely.get_exterior_ring(triangles)).all()
    edges = np.sort(np.stack([mesh.faces, np.roll(mesh.faces, 1, axis=1)], axis=2).reshape(-1, 2))
    edges, counts = np.unique(edges, axis=0, return_counts=True)
    assert counts.max() == 2
    length = shapely.length(shapely.linestrings(mesh.vertices[edges[counts == 1]])).sum()
    assert length == pytest.approx(shapely.union_all(triangles).buffer(1e-4).buffer(-1e-4).length, 1e-3)


def read_landxml(path):
    root = ElementTree.parse(path)
    vertices = {element.get("id"): element.text.split() for element in root.iterfind(".//{*}P")}
    faces = [[vertices[name] for name in element.text.split()] for element in root.iterfind(".//{*}F")]
    return np.array(faces, float)[..., [1, 0, 2]]


def read_dxf(path):
    return np.array([[tuple(p) for p in face.wcs_vertices()] for face in ezdxf.readfile(path).modelspace()])


def read_obj(path):
    rows = [line.split() for line in path.read_text().splitlines()]
    vertices, faces = ([row[1:] for row in rows if row[0] == kind] for kind in "vf")
    return np.array(vertices, float)[np.array(faces, int) - 1]


def test_mesh_keeps_its_tolerance_with_few_faces(store):
    surface = terrafit.open(store)
    mesh = surface.mesh(max_error=0.05)
    errors = compute_cell_errors(surface, mesh)
    assert np.abs(errors).max() <= 0.05
    assert np.sqrt(np.mean(errors**2)) < 0.02
    assert len(mesh.faces) < 1000
    assert len(surface.mesh(max_error=0.5).faces) < len(mesh.faces) / 3


@pytest.mark.parametrize(
    ("name", "read"), [("a.xml", read_landxml), ("a.dxf", read_dxf), ("a.obj", read_obj)]
)
def test_file_reads_back_with_the_same_volume(store, tmp_path, name, read):
    run_cli("mesh", store, "-o", tmp_path / name, "--clip", PILE_OUTLINE.wkt)
    surface, faces = terrafit.open(store), read(tmp_path / name)
    mesh = surface.mesh(clip=PILE_OUTLINE.wkt)
    assert_allclose(faces, mesh.vertices[mesh.faces], rtol=0, atol=1e-5)
    areas, expected = shapely.area(shapely.polygons(faces)), surface.volume(100, PILE_OUTLINE).net[0]
    assert areas.sum() == pytest.approx(PILE_OUTLINE.area)
    assert areas @ (faces[..., 2].mean(axis=1) - 100) == pytest.approx(expected, 0.005)
    if name != "a.obj":
        assert abs(surface.volume(tmp_path / name, PILE_OUTLINE).net[0]) < 0.005 * expected
    if name == "a.dxf":
        assert geopandas.read_file(tmp_path / name).area.sum() == pytest.approx(PILE_OUTLINE.area)


@pytest.mark.parametrize("seed", range(2))
def test_tiles_join_around_voids_breaklines_and_a_clip(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(mesher, "TILE_SIDE", 16)
    rng, (u, v) = np.random.default_rng(seed), sample_uniform_xy(seed, 4000, 0, 0, 60, 60)
    # The first line lies on a seam.
    lines = shapely.linestrings([[(16, 5), (16, 50)], *rng.uniform(-5, 65, (3, 2, 2))])
    surface = terrafit.fit(
        make_survey(compute_waves, u, v), crs=CRS, breaklines=write_shapes(tmp_path / "lines.gpkg", *lines)
    )
    clip = shapely.Point(WEST + 30, SOUTH + 30).buffer(27 + seed).wkt if seed else None
    settings = {"resolution": 1, "max_gap": 0, "clip": clip}
    mesh = surface.mesh(max_error=0.05, **settings)
    assert np.abs(compute_cell_errors(surface, mesh, **settings)).max() <= 0.05
    assert_has_no_cracks(mesh)


def test_breaklines_are_edges_and_walls_stay_vertical(tmp_path):
    def compute_height(u, v):
        return 100 - 0.3 * np.abs(u - 0.4 * v - 10.3) + 2 * (u > 45.1)

    lines = shapely.LineString([(10.3, 0, 100), (30.3, 50, 100)]), shapely.LineString([(45.1, 0), (45.1, 50)])
    paths = [write_shapes(tmp_path / f"{index}.gpkg", line) for index, line in enumerate(lines)]
    points = make_survey(compute_height, *sample_uniform_xy(0, 6000, 0, 0, 60, 50), noise=0.005)
    mesh, v = terrafit.fit(points, crs=CRS, breaklines=paths).mesh(max_error=0.2), np.linspace(3, 47, 200)
    assert_allclose(interpolate_mesh(mesh, 10.3 + 0.4 * v, v), 100, atol=0.002)
    for u in 45.09 + 0 * v, 45.11 + 0 * v:
        assert_allclose(interpolate_mesh(mesh, u, v), compute_height(u, v), atol=0.2)
    assert len(mesh.faces) < 1000


@pytest.mark.parametrize("has_polygon", [False, True])
def test_water_stays_level(tmp_path, monkeypatch, has_polygon):
    monkeypatch.setattr(mesher, "TILE_SIDE", 100)
    water = write_shapes(tmp_path / "lake.gpkg", shapely.Point(0, 0).buffer(60)) if has_polygon else None
    surface = terrafit.fit(make_lake_survey(60), crs=CRS, water=water)
    mesh = surface.mesh(max_error=0.5)
    heights = interpolate_mesh(mesh, *sample_disc(55))
    assert_allclose(heights, surface.predict(WEST, SOUTH), atol=1e-4)
    assert (np.hypot(*(mesh.vertices[:, :2] - (WEST, SOUTH)).T) < 55).sum() < 30


def test_landxml_states_its_reference_and_escapes_names(tmp_path):
    points = sample_randomly(compute_waves, 2000, 40) * (1, 1, 0.3)
    surface = terrafit.fit(write_npy(tmp_path / "a<b>&\x01.npy", points), crs="EPSG:2227", z_unit="m")
    with pytest.warns(TerrafitNotice, match="elevations in the map's unit"):
        path = surface.mesh(tmp_path / '"><x a="&.xml', 0.01)
    root = ElementTree.parse(path)
    assert root.find(".//{*}Surface").get("name") == path.stem
    assert root.find(".//{*}Imperial").get("linearUnit") == "USSurveyFoot"
    assert root.find("{*}CoordinateSystem").get("epsgCode") == "2227"
    assert np.nanmax(np.abs(surface.to_xarray(minus=path, layers="elevation").elevation)) <= 0.01


def test_small_and_negative_coordinates_are_written_exactly(tmp_path):
    points = sample_randomly(compute_waves, 500, 20) - np.array([WEST + 10, SOUTH + 10, 103])
    surface = terrafit.fit(points)
    vertices, faces = surface.mesh()
    assert_allclose(read_obj(surface.mesh(tmp_path / "a.obj")), vertices[faces], rtol=0, atol=1e-5)


def test_job_file_writes_meshes_and_contours(tmp_path):
    write_npy(tmp_path / "a.npy", sample_randomly(compute_waves, 2000, 40))
    (tmp_path / "job.toml").write_text(
        f'crs = "{CRS}"\nmax_error = 0.2\n[[survey]]\ninputs = "a.npy"\n[[output]]\npath = "a.xml"\n'
        '[[output]]\npath = "a.dxf"\nmesh = true\n[[output]]\npath = "b.dxf"\ninterval = 1\n'
    )
    run_cli("run", tmp_path / "job.toml")
    assert np.array_equal(read_landxml(tmp_path / "a.xml"), read_dxf(tmp_path / "a.dxf"))
    assert {entity.dxftype() for entity in ezdxf.readfile(tmp_path / "b.dxf").modelspace()} == {"POLYLINE"}


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("a.stl", [], ".xml, .dxf or .obj"),
        ("a.xml", ["--max-error", 0], "at least 0.001"),
        ("a.obj", ["--to-crs", "EPSG:4326"], "needs a map projection"),
        (
            "a.dxf",
            [
                "--max-gap",
                0,
                "--resolution",
                0.001,
                "--bounds",
                WEST + 9,
                SOUTH + 9,
                WEST + 9.002,
                SOUTH + 9.002,
            ],
            "no mesh",
        ),
    ],
)
def test_refusal_leaves_no_files(store, tmp_path, name, flags, message):
    result = invoke_cli("mesh", store, "-o", tmp_path / name, *flags)
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert message in " ".join(result.stderr.split())


def test_failure_keeps_the_earlier_mesh(store, tmp_path, monkeypatch):
    surface, triangulate = terrafit.open(store), mesher.Mesher.triangulate_tile
    content = surface.mesh(tmp_path / "a.xml").read_bytes()

    def fail_after_first_row(self, window, breaklines):
        if window.row_start:
            raise TerrafitError("A worker failed.")
        return triangulate(self, window, breaklines)

    monkeypatch.setattr(mesher, "TILE_SIDE", 32)
    monkeypatch.setattr(mesher.Mesher, "triangulate_tile", fail_after_first_row)
    with pytest.raises(TerrafitError, match="A worker failed"):
        surface.mesh(tmp_path / "a.xml", overwrite=True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]
