"""LandXML and DXF designs, as bases of volumes and as inputs."""

import json

import ezdxf
import numpy as np
import pytest
import shapely
from ezdxf.render import MeshBuilder
from matplotlib.tri import LinearTriInterpolator, Triangulation
from numpy.testing import assert_allclose

import terrafit
from pipeline.formats import designs
from pipeline.settings import Settings
from pipeline.spatial.tin import compute_plan_areas, interpolate_faces
from terrafit import TerrafitError, TerrafitNotice
from tests.pipeline.shapes import CRS, read_cells
from tests.pipeline.support import SOUTH, WEST, reproject_points, run_cli, sample_randomly

ORIGIN = np.array([WEST, SOUTH, 0])
PAD = np.array([(0, 0, 100), (50, 0, 100.5), (50, 50, 100.5), (0, 50, 100)]) + ORIGIN
PILE_OUTLINE = shapely.box(WEST + 15, SOUTH + 15, WEST + 35, SOUTH + 35)
PILE_VOLUME = np.pi * 8**2 * 4 / 3
METRIC = '<Units><Metric linearUnit="meter"/></Units>'


def compute_pile(u, v):
    return 100 + 0.01 * u + np.clip(4 - 0.5 * np.hypot(u - 25, v - 25), 0, None)


def format_surface(vertices=PAD, faces="<F>1 2 3</F><F>1 3 4</F>", name="pad"):
    points = "".join(
        f'<P id="{i + 1}">{y!r} {x!r} {z!r}</P>' for i, (x, y, z) in enumerate(vertices.tolist())
    )
    return (
        f'<Surface name="{name}"><Definition surfType="TIN"><Pnts>{points}</Pnts><Faces>{faces}</Faces>'
        "</Definition></Surface>"
    )


def write_landxml(path, surfaces=None, header=METRIC, encoding="utf-8"):
    path.write_text(
        f'<?xml version="1.0" encoding="{encoding}"?>\n<LandXML xmlns="http://www.landxml.org/schema/LandXML-1.2">'
        f"{header}<Surfaces>{surfaces or format_surface()}</Surfaces></LandXML>",
        encoding,
    )
    return path


def write_dxf(path, kind="3dface", vertices=PAD, units=6, version="R2013", fmt="asc"):
    document, mesh = ezdxf.new(version, units=units), MeshBuilder()
    space = document.modelspace()
    mesh.add_face(vertices.tolist())
    match kind:
        case "3dface":
            space.add_3dface(vertices[:3].tolist())
            space.add_3dface(vertices[[0, 2, 3]].tolist())
            space.add_text("A label", dxfattribs={"insert": (0, 0)})
        case "polyface":
            mesh.render_polyface(space)
        case "mesh":
            mesh.render_mesh(space)
        case "block":
            document.blocks.new("pad").add_3dface(((vertices - vertices[0]) / 2).tolist())
            space.add_blockref("pad", vertices[0].tolist()).set_scale(2)
    document.saveas(path, fmt=fmt)
    return path


@pytest.fixture(scope="module")
def surface():
    return terrafit.fit(sample_randomly(compute_pile, 10_000, 50, 0.01), crs=CRS)


def measure_pile(surface, base):
    return surface.volume(base, PILE_OUTLINE).net[0]


@pytest.mark.parametrize("seed", range(3))
def test_interpolation_matches_matplotlib(seed):
    rng = np.random.default_rng(seed)
    vertices, (x, y) = rng.random((60, 3)), rng.uniform(-0.1, 1.1, (2, 2000))
    triangulation = Triangulation(*vertices.T[:2])
    triangulation.set_mask(rng.random(len(triangulation.triangles)) < 0.2)
    expected = LinearTriInterpolator(triangulation, vertices[:, 2])(x, y).filled(np.nan)
    faces = (vertices + ORIGIN)[rng.permuted(triangulation.get_masked_triangles(), axis=1)]
    assert_allclose(interpolate_faces(faces, x + WEST, y + SOUTH), expected, atol=1e-5)
    on_edges = (faces + np.roll(faces, 1, axis=1)).reshape(-1, 3) / 2
    assert_allclose(interpolate_faces(faces, *on_edges.T[:2]), on_edges[:, 2], atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "3dface"},
        {"kind": "3dface", "fmt": "bin"},
        {"kind": "polyface", "version": "R12"},
        {"kind": "mesh"},
        {"kind": "block"},
        {"vertices": PAD * 1000, "units": 4},
        {"units": 1},  # The inches of AutoCAD's template.
    ],
)
def test_volume_over_dxf_design(surface, tmp_path, options):
    assert measure_pile(surface, write_dxf(tmp_path / "pad.dxf", **options)) == pytest.approx(
        PILE_VOLUME, 0.01
    )


@pytest.mark.parametrize(
    ("vertices", "header", "encoding"),
    [
        (PAD, METRIC, "utf-16"),
        (PAD * 1000, '<Units><Metric linearUnit="millimeter"/></Units>', "iso-8859-1"),
        (PAD / 0.3048, '<Units><Imperial linearUnit="foot"/></Units>', "utf-8"),
        (PAD * 3937 / 1200, '<Units><Imperial linearUnit="USSurveyFoot"/></Units>', "utf-8"),
        (
            PAD / (0.3048, 0.3048, 1),
            '<Units><Imperial linearUnit="foot" elevationUnit="meter"/></Units>',
            "utf-8",
        ),
        (reproject_points(PAD, CRS, "EPSG:32611"), f'{METRIC}<CoordinateSystem epsgCode="32611"/>', "utf-8"),
    ],
)
def test_landxml_units_and_crs_are_converted(surface, tmp_path, vertices, header, encoding):
    path = write_landxml(tmp_path / "pad.xml", format_surface(vertices), header, encoding)
    x, y = WEST + np.array([5.0, 25, 45]), SOUTH + np.array([40.0, 25, 3])
    base = surface.predict(x, y) - surface.predict(x, y, minus=path)
    assert_allclose(base, 100 + 0.01 * (x - WEST), atol=1e-6)


def test_foot_of_landxml_is_that_of_its_map(tmp_path):
    header = '<Units><Imperial linearUnit="foot"/></Units><CoordinateSystem epsgCode="2227"/>'
    source = designs.open_design(write_landxml(tmp_path / "pad.xml", None, header), Settings.load())
    assert source.reference.z_unit == "us-ft"
    assert np.array_equal(np.unique(source.faces.reshape(-1, 3), axis=0), np.unique(PAD, axis=0))


def test_invisible_faces_are_not_measured(surface, tmp_path):
    path = write_landxml(
        tmp_path / "pad.xml", format_surface(faces='<F>1 2 3</F><F i="1" n="1 0 0">1 3 4</F>')
    )
    row = surface.volume(path, PILE_OUTLINE).iloc[0]
    assert (row.net, row.measured) == pytest.approx((PILE_VOLUME / 2, 0.5), 0.07)


def test_overlapping_surfaces_must_be_named(surface, tmp_path):
    surfaces = format_surface() + format_surface(PAD - (0, 0, 1), name="sub &amp; base")
    path = write_landxml(tmp_path / "site.xml", surfaces)
    with pytest.raises(TerrafitError, match=r"'pad', 'sub & base', which overlap.*site.xml:NAME"):
        measure_pile(surface, path)
    with pytest.raises(TerrafitError, match="no surface 'road', only 'pad'"):
        measure_pile(surface, f"{path}:road")
    assert measure_pile(surface, f"{path}:sub & base") == pytest.approx(PILE_VOLUME + 400, 0.01)


@pytest.mark.parametrize(("name", "encoding"), [("計画", "Shift_JIS"), ("Road 1: Top", "utf-8")])
def test_surface_names_may_have_any_characters(surface, tmp_path, name, encoding):
    path = write_landxml(tmp_path / "a:b.xml", format_surface(name=name), encoding=encoding)
    assert measure_pile(surface, f"{path}:{name}") == pytest.approx(PILE_VOLUME, 0.01)


def test_escapes_in_dxf_layer_names_are_decoded(tmp_path):
    document = ezdxf.new("R2000")
    document.modelspace().add_3dface(PAD.tolist(), dxfattribs={"layer": "Łąka"})
    document.saveas(tmp_path / "pad.dxf")
    assert len(designs.read_design(tmp_path / "pad.dxf", "Łąka").faces) == 2


def test_dwg_is_not_called_damaged(surface, tmp_path):
    (path := tmp_path / "pad.dwg").write_bytes(b"AC1032" + bytes(200))
    for read in terrafit.fit, surface.volume:
        with pytest.raises(TerrafitError, match=r"proprietary CAD format.*Export it as DXF"):
            read(path)


def test_adjacent_surfaces_are_one_design(surface, tmp_path):
    surfaces = format_surface(faces="<F>1 2 3</F>") + format_surface(faces="<F>1 3 4</F>")
    with pytest.warns(TerrafitNotice, match="read as one"):
        volume = measure_pile(surface, write_landxml(tmp_path / "site.xml", surfaces))
    assert volume == pytest.approx(PILE_VOLUME, 0.01)


def test_concave_faces_keep_their_area(tmp_path):
    document, mesh = ezdxf.new(), MeshBuilder()
    dart, hook = [(0, 0), (2, 1), (4, 0), (2, 3)], [(5, 0), (9, 0), (9, 4), (8, 4), (8, 1), (5, 1)]
    document.modelspace().add_3dface(dart)
    document.modelspace().add_3dface(hook[:3], dxfattribs={"invisible": 1})
    document.paperspace().add_3dface(hook[:3])
    mesh.add_face(hook)
    mesh.render_mesh(document.modelspace())
    document.saveas(tmp_path / "concave.dxf")
    faces = designs.read_design(tmp_path / "concave.dxf", None).faces
    assert np.abs(compute_plan_areas(faces)).sum() == shapely.Polygon(dart).area + shapely.Polygon(hook).area


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "<LandXML",
            '<!DOCTYPE LandXML [<!ENTITY a SYSTEM "other.txt">]><LandXML',
            "entities are not expanded",
        ),
        ("</Faces></Definition></Surface></Surfaces></LandXML>", "", "truncated, damaged or not a LandXML"),
        ("<LandXML", "<Other><LandXML", "root element is Other"),
        ("<F>1 3 4", "<F>1 3 9", "undefined point 9"),
        ("<F>1 3 4", "<F>1 3", "Line 2 .* three or four ids"),
        ('id="4"', 'id="3"', "same id"),
        ("100.5", "100,5", "Line 2 .* an elevation"),
        ("100.5", "NaN", "not a finite coordinate"),
        ("<F>", '<F i="1">', "no visible faces"),
        ('"meter"', '"furlong"', "unknown unit 'furlong'"),
        ("41000", "42000", "misses the surveys"),
    ],
)
def test_invalid_landxml_is_refused(surface, tmp_path, old, new, message):
    path = write_landxml(tmp_path / "pad.xml")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(TerrafitError, match=message):
        measure_pile(surface, path)


def test_swapped_axes_are_diagnosed(surface, tmp_path):
    with pytest.raises(TerrafitError, match="northings and eastings are swapped"):
        measure_pile(surface, write_landxml(tmp_path / "pad.xml", format_surface(PAD[:, [1, 0, 2]])))


@pytest.mark.parametrize("line_ending", [b"\r\n", b"\r", b"  \n"])
def test_dxf_line_endings_change_nothing(tmp_path, line_ending):
    path = write_dxf(tmp_path / "pad.dxf", "polyface")
    (other_path := tmp_path / "other.dxf").write_bytes(path.read_bytes().replace(b"\n", line_ending))
    assert np.array_equal(designs.read_design(other_path, None).faces, designs.read_design(path, None).faces)


def test_invalid_dxf_is_refused(surface, tmp_path):
    path = write_dxf(tmp_path / "pad.dxf")
    path.write_bytes(path.read_bytes().partition(b"AcDbFace")[0])
    with pytest.raises(TerrafitError, match="truncated, damaged or not a DXF"):
        measure_pile(surface, path)


def test_oversized_designs_are_refused(surface, tmp_path, monkeypatch):
    document = ezdxf.new()
    document.blocks.new("pad").add_3dface(PAD.tolist())
    document.modelspace().add_blockref("pad", (0, 0)).grid((30_000, 30_000), (50, 50))
    document.saveas(tmp_path / "array.dxf")
    with pytest.raises(TerrafitError, match="over 20,000,000 faces"):
        measure_pile(surface, tmp_path / "array.dxf")
    monkeypatch.setattr(designs, "MAX_FACE_COUNT", 1)
    for path in write_landxml(tmp_path / "pad.xml"), write_dxf(tmp_path / "pad.dxf"):
        with pytest.raises(TerrafitError, match="limit for a design"):
            measure_pile(surface, path)


def test_design_input_is_exact_on_its_faces_and_empty_outside(tmp_path, monkeypatch):
    monkeypatch.setattr(designs, "MIN_SAMPLE_COUNT", 2000)
    pyramid = np.vstack([PAD * (1, 1, 0) + (0, 0, 100), np.array([25, 25, 125]) + ORIGIN]) / 0.3048
    faces = '<F>1 2 5</F><F>2 3 5</F><F>3 4 5</F><F i="1">4 1 5</F>'
    surfaces = format_surface() + format_surface(pyramid, faces, "pyramid")
    path = write_landxml(tmp_path / "site.xml", surfaces, '<Units><Imperial linearUnit="foot"/></Units>')
    options = "--crs", CRS, "--input-layer", "pyramid", "--resolution", 0.5, "--store", tmp_path / "store"
    run_cli("run", path, "-o", tmp_path / "out.tif", *options)
    u, v, z = read_cells(tmp_path / "out.tif")
    expected = np.where(25 - u > np.abs(v - 25), np.nan, 125 - np.maximum(np.abs(u - 25), np.abs(v - 25)))
    assert_allclose(z, expected, atol=2e-5)
    assert_allclose(terrafit.open(tmp_path / "store").predict(u + WEST, v + SOUTH), expected, atol=1e-6)


def test_hole_in_a_design_is_not_filled_as_water(tmp_path, monkeypatch):
    monkeypatch.setattr(designs, "MIN_SAMPLE_COUNT", 10_000)
    square = np.array([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)])
    vertices = np.vstack([square * 100 + np.array([0, 0, 5]), square * 70]) + ORIGIN
    faces = "<F>1 2 6 5</F><F>2 3 7 6</F><F>3 4 8 7</F><F>4 1 5 8</F>"
    surface = terrafit.fit(write_landxml(tmp_path / "basin.xml", format_surface(vertices, faces)), crs=CRS)
    assert_allclose(surface.predict(WEST + np.array([0, 69, 85]), SOUTH), [np.nan, np.nan, 2.5])
    assert np.isnan(surface.to_xarray(layers="elevation").elevation.sel(x=WEST, y=SOUTH, method="nearest"))


def test_design_input_is_the_base_of_a_later_survey(tmp_path, monkeypatch):
    monkeypatch.setattr(designs, "MIN_SAMPLE_COUNT", 2000)
    surface = terrafit.fit(write_dxf(tmp_path / "pad.dxf"), tmp_path / "store", crs=CRS, date="2024-01-01")
    surface.update(sample_randomly(compute_pile, 10_000, 50, 0.01), date="2024-06-01")
    assert surface.predict(WEST + 29, SOUTH + 25) == pytest.approx(compute_pile(29, 25), abs=0.05)
    output = run_cli("volume", tmp_path / "store", "--minus", "pad", "--clip", PILE_OUTLINE.wkt, "--json")
    assert json.loads(output[output.index("[") :])[0]["net"] == pytest.approx(PILE_VOLUME, 0.01)


@pytest.mark.parametrize("column", ["z", "depth"])
def test_lowest_base_is_the_lowest_level_of_the_edge(column):
    points = sample_randomly(compute_pile, 10_000, 50, 0.002) * (1, 1, 1 if column == "z" else -1)
    surface = terrafit.fit(points + np.array([0, 0, 200]), crs=CRS, columns=f"x=1,y=2,{column}=3")
    # The pad rises by 0.2 m across the polygon.
    assert measure_pile(surface, "lowest") == pytest.approx(PILE_VOLUME + 400 * 0.1, 0.01)
    with pytest.raises(TerrafitError, match="Give the polygons with --clip"):
        surface.volume("lowest")


@pytest.mark.parametrize(("low", "high"), [(2.5, 12.5), (2.2, 9.4), (2.7, 12.9)])
@pytest.mark.parametrize("is_clipped", [False, True])
def test_volume_is_exact_at_the_outline_of_a_design(surface, tmp_path, low, high, is_clipped):
    u, v = np.array([(low, high, high, low), (low, low, high, high)])
    vertices = np.column_stack([u, v, compute_pile(u, v) - 2]) + ORIGIN
    design = write_landxml(tmp_path / "a.xml", format_surface(vertices))
    (row,) = surface.volume(design, shapely.Polygon(vertices) if is_clipped else None).itertuples()
    assert row.net == pytest.approx(2 * (high - low) ** 2, rel=0.004)


def test_a_stray_face_does_not_hide_the_points_of_a_dxf(tmp_path):
    document = ezdxf.new()
    document.modelspace().add_3dface(PAD[:3].tolist())
    for point in sample_randomly(compute_pile, 200, 50):
        document.modelspace().add_point(point.tolist())
    document.saveas(tmp_path / "a.dxf")
    with pytest.raises(TerrafitError, match="200 points and lines, and 1 face"):
        terrafit.fit(tmp_path / "a.dxf", crs=CRS)
    assert terrafit.fit(tmp_path / "a.dxf", crs=CRS, input_layer="0").predict(
        WEST + 40, SOUTH + 10
    ) == pytest.approx(100.4)
