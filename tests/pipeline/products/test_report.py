from base64 import b64decode
from html.parser import HTMLParser
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from PIL import Image

import terrafit
from pipeline.products.report import overview
from pipeline.products.report.overview import render_relief
from pipeline.products.report.sections import redact_command
from tests.pipeline.support import (
    compute_waves,
    invoke_cli,
    read_heights,
    run_cli,
    sample_randomly,
    write_npy,
)

UNSAFE_NAME = '<script>alert("x")</script> & $x^$'
CRS = "EPSG:32610+5703"


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.images, self.text = set(), set(), {}, []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))
        if tag == "img":
            source = dict(attributes)["src"].removeprefix("data:image/png;base64,")
            self.images[dict(attributes)["alt"]] = Image.open(BytesIO(b64decode(source, validate=True)))

    def handle_data(self, data):
        self.text.append(data)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("private-directory")
    source = write_npy(directory / "<i>points.npy", sample_randomly(compute_waves, 2500, side=50, noise=0.03))
    run_cli("ingest", directory / "<b>store", source, "--name", UNSAFE_NAME, "--crs", CRS)
    run_cli("fit", directory / "<b>store")
    return directory / "<b>store"


def test_report_is_self_contained_and_escapes_names(store, tmp_path):
    check_points = pd.DataFrame(
        sample_randomly(compute_waves, 40, side=50, noise=0.03, seed=1), columns=["x", "y", "z"]
    )
    check_points["name"] = [UNSAFE_NAME, "測点", *(f"{n:03}" for n in range(38))]
    check_points.loc[0, "z"] += 0.5
    check_points.to_csv(source := tmp_path / "checks.csv", index=False)
    arguments = (
        "report",
        store,
        source,
        "-o",
        (output := tmp_path / "a.html"),
        "--asprs",
        10,
        "--title",
        UNSAFE_NAME,
    )
    printed = run_cli(*arguments)
    assert "Pass" in printed and "Glyph" not in printed
    page = ParsedPage(html := output.read_text(encoding="utf-8"))
    assert list(page.images) == ["Relief", "Errors", "Density and gaps", "Uncertainty", "Residuals"]
    assert {*check_points.name, "Pass", "large error", "Method"} <= set(page.text)
    assert html.index(">Pass<") < html.index("<img")
    assert not {"script", "i", "link", "a"} & page.tags
    assert page.attributes <= {"lang", "charset", "name", "content", "http-equiv", "class", "alt", "src"}
    assert "&lt;i&gt;points.npy" in html and "private-directory" not in html and str(tmp_path) not in html
    assert "--overwrite" in invoke_cli(*arguments).stderr


def test_several_surveys_get_volumes_and_no_verdict_without_check_points(tmp_path):
    def compute_stockpile(u, v):
        return compute_waves(u, v) + 2 * np.exp(-((u - 20) ** 2 + (v - 20) ** 2) / 50)

    surface = terrafit.fit(
        sample_randomly(compute_waves, 1600, side=40, noise=0.02), crs=CRS, date="2024-01-01"
    )
    surface.update(
        sample_randomly(compute_stockpile, 1600, side=40, noise=0.02, seed=1), "june", date="2024-06-01"
    )
    page = ParsedPage(surface.write(tmp_path / "a.html", asprs=10, title="Yard").read_text(encoding="utf-8"))
    assert {"Yard", "Not tested", "Held-out blocks"} <= set(page.text) and "Pass" not in page.text
    assert "Change" in page.images
    (row,) = [n for n, text in enumerate(page.text) if text == "From array to june"]
    assert float(page.text[row + 3]) == pytest.approx(100 * np.pi, rel=0.03)
    assert float(page.text[row + 3]) == pytest.approx(surface.volume("array").net[0], abs=0.05)


def test_report_is_written_without_validation(tmp_path):
    surface = terrafit.fit(
        sample_randomly(compute_waves, 600, side=30), basis="scattered", centres=100, crs=CRS
    )
    page = ParsedPage(surface.write(tmp_path / "a.html").read_text(encoding="utf-8"))
    assert list(page.images) == ["Relief", "Density and gaps", "Residuals"] and "Not tested" in page.text


def test_command_is_redacted_of_directories_and_credentials():
    url = "https://me:pw@example.com/a.csv?sig=1"
    command = f"terrafit report /home/me/site 'C:\\jobs\\a b.csv' {url} --clip=../x/p.gpkg"
    assert redact_command(command) == "terrafit report site 'a b.csv' https://example.com/a.csv --clip=p.gpkg"


@pytest.mark.parametrize("z_sign", [1, -1])
def test_relief_is_lit_from_the_north_west(z_sign):
    south, east = np.indices((21, 21)) - 10
    light = (
        render_relief(-z_sign * np.hypot(south, east), z_sign, is_seabed=z_sign < 0)
        .colours[..., :3]
        .sum(axis=2)
    )
    assert light[5, 5] > light[5, 15] > light[15, 15]


def test_thumbnail_of_large_store_matches_without_reading_points(store, monkeypatch):
    surface = terrafit.open(store)
    exact = ParsedPage(surface._repr_html_())
    assert "script" not in exact.tags and max(exact.images["Relief"].size) < 400
    monkeypatch.setattr(overview, "MAX_GRIDDED_POINTS", 0)
    monkeypatch.delattr("pipeline.store.points.Part.read")
    approximate = ParsedPage(surface._repr_html_())
    first, second = (np.array(page.images["Relief"], float) for page in (exact, approximate))
    is_opaque = first[..., 3] > 0
    assert is_opaque.mean() > 0.9 and np.abs(first - second)[is_opaque].mean() < 3


def test_write_infers_product_from_suffix(store, tmp_path):
    surface = terrafit.open(store)
    heights = read_heights(surface.write(tmp_path / "a.tif", resolution=2))
    assert_allclose(heights, surface.to_xarray(2).elevation, atol=1e-4)
    assert "LineString" in surface.write(tmp_path / "a.geojson", interval=2).read_text()
    check_points = write_npy(tmp_path / "checks.npy", sample_randomly(compute_waves, 30, side=50, seed=1))
    assert ">Pass<" in surface.write(tmp_path / "a.html", check_points=str(check_points), asprs=10).read_text(
        "utf-8"
    )
    with pytest.raises(terrafit.TerrafitError, match="already exists"):
        surface.write(tmp_path / "a.tif")


def test_layers_plot_with_short_labels_and_units(store):
    layers, labels = terrafit.open(store).to_xarray(5), {}
    for name in ("elevation", "slope", "count"):
        axes = Figure().add_subplot()
        labels[name] = layers[name].plot(ax=axes).colorbar.ax.get_ylabel()
    assert labels == {"elevation": "elevation [m]", "slope": "slope [degree]", "count": "points per cell"}
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Easting [metre]", "Northing [metre]")
